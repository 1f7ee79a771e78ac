"""A mode's orthonormal factor: a fixed transform, turned by as many learned vectors as pay.

Learned vector j is stored as integers over the n - j directions that the earlier ones left, and
applied as a Householder reflection. So the factor is orthonormal however coarse the integers are,
and the directions that were not learned stay close to the fixed transform's.
"""

from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats
from thinstream.compiling import kernel


class Fixed(IntEnum):
    IDENTITY = 0
    COSINE = 1
    WAVELET = 2
    MEYER = 3
    HAAR = 4


class Factor(NamedTuple):
    fixed: Fixed
    learned: NDArray[np.int64]  # (k, n), zero left of the diagonal

    @property
    def is_identity(self) -> bool:
        return self.fixed == Fixed.IDENTITY and not len(self.learned)

    def matrix(self) -> Floats:
        """The n x n transform: a row per basis vector, the learned ones first."""
        return reflect(self.learned, fixed_matrix(self.fixed, self.learned.shape[1]))


def reflect(learned: NDArray[np.int64], columns: Floats) -> Floats:
    """Apply the reflections of `learned`, first row first, in their compact WY form."""
    count = len(learned)
    if not count:
        return columns
    normals = learned / np.linalg.norm(learned, axis=1, keepdims=True)
    normals[np.diag_indices(count)] += np.where(learned.diagonal() < 0, -1.0, 1.0)
    overlaps = np.tril(normals @ normals.T)
    overlaps[np.diag_indices(count)] /= 2
    back = np.linalg.solve(overlaps.T, normals).T.astype(columns.dtype)
    return columns - back @ (normals.astype(columns.dtype) @ columns)


@kernel(reorder=True)
def quantise_vectors(vectors: Any, gains: Any, learned: Any) -> int:
    """Round row j of `vectors` (k, n), times `gains[j]`, into the zeroed `learned`.

    Each is first reflected by the rounded ones before it, so errors do not pile up. Returns how
    many were not rounded to nothing. Overwrites `vectors`; costs 2 k^2 n.
    """
    count, size = vectors.shape
    for j in range(count):
        normal = vectors[j, j:]
        squares = 0.0
        for i in range(size - j):
            normal[i] = np.sign(normal[i]) * np.floor(abs(normal[i]) * gains[j] + 0.45)
            learned[j, j + i] = normal[i]
            squares += normal[i] * normal[i]
        if squares == 0:
            return j
        length, pivot = np.sqrt(squares), normal[0]
        normal[0] += -length if pivot < 0 else length
        for later in range(j + 1, count):
            vector, overlap = vectors[later, j:], 0.0
            for i in range(size - j):
                overlap += normal[i] * vector[i]
            overlap /= squares + abs(pivot) * length
            for i in range(size - j):
                vector[i] -= overlap * normal[i]
    return count


@lru_cache(maxsize=32)
def fixed_matrix(fixed: Fixed, size: int) -> Floats:
    """The orthonormal rows of a fixed transform, coarse to fine."""
    matrix = [np.eye, _cosine, _wavelet, _meyer, _haar][fixed](size)
    matrix[np.abs(matrix) < 1e-18] = 0  # subnormal float32 products would be slow
    matrix.flags.writeable = False
    return matrix


def _cosines(numerators: NDArray[np.integer], denominator: int) -> Floats:
    """cos(pi numerators / denominator), with the angle reduced exactly."""
    return np.cos(np.arange(2 * denominator) * (np.pi / denominator))[
        numerators % (2 * denominator)
    ]


def _cosine(size: int) -> Floats:
    """The DCT-II."""
    index = np.arange(size)
    matrix = np.sqrt(2 / size) * _cosines(np.outer(index, 2 * index + 1), 2 * size)
    matrix[0] /= np.sqrt(2)
    return matrix


def _wavelet(size: int) -> Floats:
    """The orthonormal matrix nearest each level of the CDF 9/7 wavelet, with mirrored ends."""
    matrix = np.eye(size)
    while size >= 8:
        level = np.eye(size)
        lifts = (-1.586134342059924, -0.052980118572961, 0.882911075530934, 0.443506852043971)
        for step, weight in enumerate(lifts):
            rows = np.arange(1 - step % 2, size, 2)
            level[rows] += weight * (level[abs(rows - 1)] + level[size - 1 - abs(size - 2 - rows)])
        level = np.vstack([level[::2] * 1.149604398860241, level[1::2] / 1.149604398860241])
        values, vectors = np.linalg.eigh(level @ level.T)
        matrix[:size] = (vectors / np.sqrt(values)) @ vectors.T @ level @ matrix[:size]
        size = (size + 1) // 2
    matrix[:size] = _cosine(size) @ matrix[:size]
    return matrix


def _haar(size):
    matrix = np.eye(size)
    while size >= 2:
        h = size // 2
        a, b = matrix[0 : 2 * h : 2], matrix[1 : 2 * h : 2]
        matrix[:size] = np.vstack([(a + b) / 2**0.5, matrix[2 * h : size], (a - b) / 2**0.5])
        size = (size + 1) // 2
    return matrix


import os

MEYER = [float(v) for v in os.environ.get("MEYER", "2,1,0").split(",")]


def _meyer(size: int) -> Floats:
    """Meyer wavelets: the DCT's frequencies cut into overlapping octaves, each turned back."""
    matrix = _cosine(size)
    edges = [size]
    while edges[-1] >= 8:
        edges.append(round(edges[-1] / MEYER[0]))
    for edge in edges[1:]:
        reach = int(edge * (MEYER[0] - 1) / (MEYER[0] + 1) * MEYER[1])
        if not reach:
            continue
        t = (np.arange(reach) + 0.5) / reach
        if MEYER[2]:
            t = (1 - MEYER[2]) * t + MEYER[2] * np.sin(np.pi / 2 * t)
        angle = np.pi / 4 * (1 + t)[:, np.newaxis]
        above, below = edge + np.arange(reach), edge - 1 - np.arange(reach)
        high, low = matrix[above], matrix[below]
        matrix[above] = np.sin(angle) * high + np.cos(angle) * low
        matrix[below] = np.sin(angle) * low - np.cos(angle) * high
    for stop, start in zip(edges, edges[1:]):
        odd = 2 * np.arange(stop - start) + 1
        band = np.sqrt(2 / odd.size) * _cosines(np.outer(odd, odd), 4 * odd.size)
        matrix[start:stop] = band @ matrix[start:stop]
    return matrix
