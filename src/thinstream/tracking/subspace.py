"""The refresh: warm subspace iteration with a few spare columns, until it has gained enough.

A small sparse matrix is refreshed within one kernel, `refit_cells`. Anything else runs the same
code from Python, where tall arrays stay on their own device and only small ones visit the host.
"""

from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.products import unfold
from thinstream.compiling import compiled_as, kernel, shared
from thinstream.tracking import higher, tall
from thinstream.tracking.kernels import ROUNDING_ALLOWANCE
from thinstream.tracking.layout import MAX_LEVEL
from thinstream.tracking.scatter import scatter_matrix
from thinstream.tracking.square import cholesky, directions, transposed

PROBES = 4
MAX_ROUNDS = 300
SMALLEST = 4.0**-MAX_LEVEL  # squared norm

Round = tuple[Any, Floats, Floats, Floats]


@kernel()
def _contract_cells(data: Any, mode: int, out: Array, basis: Array) -> Array:
    out.reshape(-1)[:] = 0.0
    scatter_matrix(out, data[0], data[1], mode, basis)
    return out


@compiled_as(_contract_cells)
def _contract(data: Any, mode: int, out: Array, basis: Array) -> Array:
    """A times the other mode's `basis`. `out` may be overwritten."""
    return data.contract(mode, [basis, basis])


@kernel()
def _cancels(gram: Array, step: Array, rotated: Array) -> bool:
    """Whether a rotation took away a column's leading digits. Clears columns of pure rounding."""
    cancels = False
    for column in range(len(gram)):
        bulk = 0.0
        for row in range(len(gram)):
            bulk += step[row, column] ** 2 * gram[row, row]
        cancels |= rotated[column, column] + 1e-32 * rotated[0, 0] < 1e-4 * bulk
        if rotated[column, column] < 1e-28 * rotated[0, 0]:
            rotated[column, column] = 0.0
    return cancels


@kernel()
def _strengths(core: Array, rank: int) -> Array:
    out = np.zeros(rank)
    for row in range(rank):
        for column in range(rank):
            out[row] += core[row, column] ** 2
    return out


@kernel()
def _promotion(gram: Array, kept: int) -> Array:
    """The swap, if any, that saves the best of the last probes in place of the weakest kept column.

    A probe ranks by one row's norm at first. Only now, multiplied again, does it show its block's.
    """
    best = kept - 1
    for column in range(kept, len(gram)):
        if gram[column, column] > gram[best, best]:
            best = column
    if best < kept or not kept:
        return np.zeros((0, 0))
    swap = np.zeros(gram.shape)
    for column in range(len(swap)):
        swap[column, column] = column != best and column != kept - 1
    swap[best, kept - 1] = swap[kept - 1, best] = 1.0
    return swap


@shared
def _matrix_round(
    data: Any, bases: Any, live: Integers, ranks: Any, energy: Array, seed: int
) -> Round:
    """U = orth(A V), and the SVD of A'U from its Gram matrix, repeated if that loses digits."""
    left = _contract(data, 0, bases[0], bases[1])
    if energy.shape[0]:
        kept = min(live[0], live[1], left.shape[1] - PROBES)
        swap = _promotion(tall.gram(left), kept)
        if len(swap):
            left = tall.times(left, swap)
        left = tall.probe(left, energy, kept, seed)
    left, live[0] = tall.orthonormalise(left)
    right = _contract(data, 1, bases[1], left)
    for attempt in range(4):
        gram = tall.gram(right)
        step = directions(cholesky(gram)[1], live[0])[0]
        rotated = tall.times(tall.times(transposed(step), gram), step)
        if not _cancels(gram, step, rotated) or attempt == 3:
            break
        left, right = tall.times(left, step), tall.times(right, step)
    transform, core, live[1], _ = cholesky(rotated)
    right = tall.times(right, tall.times(step.copy(), transform))
    return (left, right), step, core, _strengths(core, ranks[0])


@compiled_as(_matrix_round)
def _round(data: Any, bases: Any, live: Integers, ranks: Any, energy: Array, seed: int) -> Round:
    """One contraction a mode, with probes unless `energy` is empty.

    Returns the bases, a rotation that the first still needs, the core, and the energy of each
    component of the first mode.
    """
    if len(ranks) == 2:
        return _matrix_round(data, bases, live, ranks, energy, seed)
    bases, core = higher.sweep(data, bases, live, ranks, energy.shape[0] > 0, seed)
    matrix = unfold(higher.leading(core, ranks), 0)
    return bases, np.eye(len(core)), core, np.vecdot(matrix, matrix)


@kernel()
def _settled(count: int, now: Array, before: Array, norms: Any, goal: Any, order: int) -> bool:
    (norm2, gross2), (captured, outside2, tolerance) = norms, goal
    gain, error2, still = -captured if count == 1 else 0.0, norm2, True
    for index in range(len(now)):
        gain, error2 = gain + now[index] - before[index], error2 - now[index]
        still &= abs(now[index] - before[index]) <= 2 * tolerance * now[index] + 1e-26 * now[0]
    if tolerance:
        return still and count > 4
    floor = ROUNDING_ALLOWANCE * gross2
    # The weakest singular value should be right too, even where the error would hardly notice.
    scale = min(error2, max(5 * now[-1], 0.1 * error2)) if order == 2 else error2
    if count == 1:
        # A probe shows its worth only in the next round, so go on if much change is unexplained.
        explained = outside2 < 0.1 * scale and outside2 - gain < 0.015 * error2
        return error2 <= floor or (gain < 0.02 * scale and explained)
    return error2 <= floor or gain < 0.005 * scale + floor


@shared
def refit(
    data: Any, bases: Any, live: Any, ranks: Any, energy: Array, norms: Any, goal: Any, seed: int
) -> tuple[Array, Any, Floats]:
    """Better bases, strongest columns first, and the data projected on them.

    Returns the first basis, a sequence that has the others from index 1, and the core.

    `live` counts each basis's nonzero columns, and is kept current. `energy` is the squared norm of
    each slice of the first mode, and `norms` that of the data and of its parts. `goal` is the stale
    model's squared norm, that of the change outside it, and a tolerance. With a tolerance, iterate
    until the singular values stand that still. Without, until a round gains little: once after a
    small drift.
    """
    before = np.zeros(ranks[0])
    for count in range(1, MAX_ROUNDS + 1):
        probing = energy[: 0 if goal[2] and count > 4 else energy.shape[0]]
        bases, turn, core, strengths = _round(data, bases, live, ranks, probing, seed + count)
        if _settled(count, strengths, before, norms, goal, len(ranks)):
            break
        before = strengths
    first = tall.times(bases[0], turn)
    return first, bases, core


@kernel()
def refit_cells(
    places: Array, values: Array, left: Array, right: Array, live: Array, rank: int, goal: Any,
    seed: int,
) -> tuple[Array, float]:  # fmt: skip
    """`refit` of a sparse matrix, in place: its core and squared norm.

    Nothing is done if that norm is below `SMALLEST`.
    """
    energy, norm2 = np.zeros(len(left)), 0.0
    for cell in range(len(values)):
        energy[np.uint32(places[cell, 0])] += values[cell] ** 2
    for row in range(len(energy)):
        norm2 += energy[row]
    if norm2 < SMALLEST:
        return np.zeros((0, 0)), norm2
    data, norms = (places, values), (norm2, norm2)
    return refit(data, (left, right), live, (rank, rank), energy, norms, goal, seed)[2], norm2
