"""A mode's orthonormal factor: a fixed transform, turned by as many learned vectors as pay.

Learned vector j is stored as integers over the n - j directions that the earlier ones left, and
applied as a Householder reflection. So the factor is orthonormal however coarse the integers are,
and the directions that were not learned stay close to the fixed transform's.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats
from thinstream.compiling import kernel

_PANEL = 32  # reflections applied as one product


class Fixed(IntEnum):
    IDENTITY = 0
    COSINE = 1
    MEYER = 2
    HAAR = 3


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
    """`columns` after the reflections of `learned`, first row first."""
    if not len(learned):
        return columns
    result, (normals, weights) = np.array(columns, order="C"), np.zeros((2, *learned.shape))
    _panels(np.ascontiguousarray(learned), normals, weights)
    normals, weights = (part.astype(result.dtype, copy=False) for part in (normals, weights))
    for start in range(0, len(learned), _PANEL):
        panel = np.s_[start : start + _PANEL, start:]
        result[start:] -= normals[panel].T @ (weights[panel] @ result[start:])
    return result


@kernel(inline=True)
def _to_normal(vector: Any, squares: float) -> Any:
    """Turn `vector` into the normal that reflects it on axis 0. Returns half its squared length."""
    length, pivot = np.sqrt(squares), vector[0]
    vector[0] += -length if pivot < 0 else length
    return squares + abs(pivot) * length


@kernel(reorder=True)
def _panels(learned: Any, normals: Any, weights: Any) -> None:
    """Fill zeroed V and W (k, n), so that each `_PANEL` of reflections is I - V'W in its rows."""
    count, size = learned.shape
    for j in range(count):
        normal, weight, squares = normals[j, j:], weights[j], 0.0
        for i in range(size - j):
            normal[i] = learned[j, j + i]
            squares += normal[i] * normal[i]
        scale = 1 / np.sqrt(_to_normal(normal, squares))
        for i in range(size - j):
            weight[j + i] = normal[i] = normal[i] * scale
        for earlier in range(j - j % _PANEL, j):
            other, overlap = normals[earlier, j:], 0.0
            for i in range(size - j):
                overlap += normal[i] * other[i]
            for i in range(size):
                weight[i] -= overlap * weights[earlier, i]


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
        half = _to_normal(normal, squares)
        for later in range(j + 1, count):
            vector, overlap = vectors[later, j:], 0.0
            for i in range(size - j):
                overlap += normal[i] * vector[i]
            overlap /= half
            for i in range(size - j):
                vector[i] -= overlap * normal[i]
    return count


@lru_cache(maxsize=64)
def fixed_matrix(fixed: Fixed, size: int, single: bool = False) -> Floats:
    """The orthonormal rows of a fixed transform, coarse to fine, in float64 or float32."""
    builders: list[Callable[[int], Floats]] = [np.eye, _cosine, _meyer, _haar]
    matrix = fixed_matrix(fixed, size).astype(np.float32) if single else builders[fixed](size)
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


def _meyer(size: int) -> Floats:
    """Meyer-like wavelets: the DCT's frequencies cut into overlapping bands, each turned back.

    Bands are 5/8 as high as the last, which codes smooth fields better than octaves do.
    """
    matrix, edges = _cosine(size), [size]
    while edges[-1] >= 8:
        edges.append((5 * edges[-1] + 4) // 8)
    for edge in edges[1:]:
        reach = np.arange(3 * edge // 13)
        way = (reach[:, np.newaxis] + 0.5) / reach.size
        angle = np.pi / 4 * (1 + 0.7 * way + 0.3 * np.sin(np.pi / 2 * way))
        high, low = matrix[edge + reach], matrix[edge - 1 - reach]
        matrix[edge + reach] = np.sin(angle) * high + np.cos(angle) * low
        matrix[edge - 1 - reach] = np.sin(angle) * low - np.cos(angle) * high
    for stop, start in pairwise(edges):
        odd = 2 * np.arange(stop - start) + 1
        band = np.sqrt(2 / odd.size) * _cosines(np.outer(odd, odd), 4 * odd.size)  # the DCT-IV
        matrix[start:stop] = band @ matrix[start:stop]
    return matrix


def _haar(size: int) -> Floats:
    """Haar wavelets, for steps and for points in no smooth order. An odd row waits a level."""
    matrix = np.eye(size)
    while size >= 2:
        paired = size - size % 2
        even, odd = matrix[0:paired:2] / np.sqrt(2), matrix[1:paired:2] / np.sqrt(2)
        matrix[:size] = np.vstack([even + odd, matrix[paired:size], even - odd])
        size = (size + 1) // 2
    return matrix
