"""The leading right singular vectors of a stack M of rows, from its smaller Gram matrix."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from thinstream.algebra.arrays import Floats
from thinstream.integrations.pca import eigen
from thinstream.integrations.pca.eigen import Pairs

# Shares of the largest eigenvalue of a Gram matrix, whose rounding is about 1e-16 of it.
_ORTHOGONAL = 1e-5  # vectors above this need no second pass to be orthonormal
_RESOLVED = 1e-10  # pairs below this are found again, with the stronger ones projected out
_PRESENT = 1e-14
_DATA_NOISE = 1e-28  # the rounding of M itself


class Sketch(NamedTuple):
    """The rows `values[i] * vectors[i]`, strongest first, whose scatter stands for the data's."""

    values: Floats
    vectors: Floats

    @property
    def orthogonal(self) -> bool:
        """Whether all `vectors` are orthonormal. Very weak spare ones need not be."""
        return not len(self.values) or (self.values[-1] / self.values[0]) ** 2 > _ORTHOGONAL


# (count, needed, known, noise) -> the leading squared singular values and right vectors of M,
# without its part along the orthonormal rows `known`.
Solver = Callable[[int, int, Floats | None, float], Pairs]


def leading(solve: Solver, count: int, needed: int) -> Sketch:
    """Up to `count` rows. The first `needed` are orthonormal, and as accurate as an SVD's."""
    squares, vectors = solve(count, needed, None, 0.0)
    if len(squares) >= needed and squares[needed - 1] > _ORTHOGONAL * squares[0]:
        return Sketch(np.sqrt(squares), vectors)
    found = Sketch(squares[:0], vectors[:0])
    noise = _DATA_NOISE * squares.sum()
    while len(squares) and squares[0] > noise:
        have = len(found.values)
        resolved = int(np.count_nonzero(squares > max(_RESOLVED * squares[0], noise)))
        done = have + resolved >= needed
        taken = len(squares) if done else resolved
        found = Sketch(
            np.concatenate([found.values, np.sqrt(squares[:taken])]),
            np.vstack([found.vectors, vectors[:taken]]) if have else vectors[:taken],
        )
        # Rows that are to be projected out must be orthonormal to the last digit.
        strong = int(np.count_nonzero(squares > _ORTHOGONAL * squares[0])) if done else 0
        _orthonormalise(found, have or strong, min(needed, have + taken))
        if done:
            break
        have += taken
        squares, vectors = solve(count - have, needed - have, found.vectors, float(noise))
    return found


def _orthonormalise(sketch: Sketch, start: int, end: int) -> None:
    """Gram-Schmidt in place on the rows from `start` to `end`, which are nearly orthonormal."""
    if start < end:
        rows = sketch.vectors[:end]
        gram = np.eye(end)
        gram[start:] = rows[start:] @ rows.T
        inverse = lapack.dtrtri(lapack.dpotrf(gram, lower=True)[0], lower=True)[0]
        rows[start:] = inverse[start:] @ rows


def present(squares: Floats, vectors: Floats) -> Pairs:
    """The pairs that stand out from a Gram matrix's rounding."""
    least = max(_PRESENT * squares[0], 1e-290)
    if squares[-1] > least:
        return squares, vectors
    count = np.count_nonzero(squares > least)
    return squares[:count], vectors[:count]


def without(rows: Floats, known: Floats | None) -> Floats:
    """`rows`, less their part along the orthonormal rows `known`."""
    return rows if known is None else rows - (rows @ known.T) @ known


def nothing(width: int) -> Pairs:
    return np.empty(0), np.empty((0, width))


def dense(stack: Floats) -> Solver:
    """For a stack held whole."""
    if len(stack) >= stack.shape[1]:
        return tall(lambda: [stack])
    return partial(_solve_wide, stack)


def _solve_wide(
    stack: Floats, count: int, needed: int, known: Floats | None, noise: float
) -> Pairs:
    rest = without(stack, known)
    if known is not None and np.vdot(rest, rest) <= noise:
        return nothing(stack.shape[1])
    squares, left = present(*eigen.of_matrix(rest @ rest.T, count, needed))
    left /= np.sqrt(squares)[:, np.newaxis]
    return squares, left @ rest


def tall(blocks: Callable[[], Iterable[Floats]]) -> Solver:
    """For a stack of more rows than columns, which `blocks` yields a part at a time."""

    def solve(count: int, needed: int, known: Floats | None, noise: float) -> Pairs:
        gram: Any = None
        for block in blocks():
            rest = without(block, known)
            gram = rest.T @ rest if gram is None else np.add(gram, rest.T @ rest, out=gram)
        if known is not None and gram.trace() <= noise:
            return nothing(len(gram))
        return present(*eigen.of_matrix(gram, count, needed))

    return solve
