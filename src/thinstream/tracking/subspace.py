"""The refresh: warm subspace iteration with a few spare columns, until it has gained enough.

A small sparse matrix is refreshed within one kernel, `refit_cells`. Anything else runs the same
code from Python, where tall arrays stay on their own device and only small ones visit the host.
"""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers, namespace
from thinstream.algebra.products import unfold
from thinstream.compiling import compiled_as, kernel, shared
from thinstream.tracking import higher, tall
from thinstream.tracking.layout import MAX_LEVEL
from thinstream.tracking.scatter import scatter_matrix
from thinstream.tracking.square import cholesky, directions, transposed
from thinstream.tracking.staleness import ROUNDING_ALLOWANCE

PROBES = 4
MAX_ROUNDS = 300
SMALLEST = 4.0**-MAX_LEVEL  # squared norm
_PROBING = 4  # rounds of a refresh that is to converge
_DEGREE, _DIGITS = 6, math.log(1e6)  # of `_filtered`, at most

Round = tuple[Any, Floats, Floats, Floats]


@kernel()
def _contract_cells(data: Any, mode: int, out: Array, basis: Array) -> Array:
    out.reshape(-1)[:] = 0.0
    scatter_matrix(out, data[0], data[1], mode, basis)
    return out


@compiled_as(_contract_cells)
def _contract(data: Any, mode: int, out: Array, basis: Array) -> Array:
    """A times the other mode's `basis`. The result is written to `out`."""
    return data.product(mode, basis, out)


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


@shared
def _matrix_round(
    data: Any, bases: Any, live: Integers, ranks: Any, energy: Array, seed: int
) -> Round:
    """U = orth(A V), and the SVD of A'U from its Gram matrix, repeated if that loses digits."""
    left = _contract(data, 0, bases[0], bases[1])
    if energy.shape[0]:
        kept = min(live[0], live[1], left.shape[1] - PROBES)
        if kept:
            left = tall.promote(left, kept - 1)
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
    return bases, np.eye(bases[0].shape[1]), core, np.vecdot(matrix, matrix)


@kernel()
def _as_it_is(data: Any, bases: Any, core: Array, rank: int) -> Any:
    return bases


@compiled_as(_as_it_is)
def _filtered(data: Any, bases: Any, core: Array, rank: int) -> Any:
    """A matrix's right basis times a Chebyshev polynomial of A'A, small below the spare values.

    On a flat spectrum, degree d gains as much as 2 d^2 rounds. The degree is as high as leaves the
    weak columns some digits beside the strongest. What one kernel refreshes is too small to gain.
    """
    values = np.vecdot(core, core)
    if len(bases) > 2 or (edge := values[rank + 1]) <= 0.2 * values[rank - 1]:
        return bases
    growth = math.acosh(max(2 * values[0] / edge - 1, 1.0))
    (left, now), before, xp = bases, None, namespace(bases[0])
    for _ in range(int(_DIGITS / max(growth, _DIGITS / _DEGREE))):
        after = data.product(1, data.product(0, now, left), xp.empty_like(now))
        after *= 2 / edge
        after -= now
        if before is not None:
            after *= 2
            after -= before
        before, now = now, after
    return left, now


@kernel()
def _settled(count: int, now: Array, before: Array, norms: Any, goal: Any, order: int) -> bool:
    (norm2, gross2), (captured, outside2, tolerance) = norms, goal
    gain, error2, still = -captured if count == 1 else 0.0, norm2, True
    for index in range(len(now)):
        gain, error2 = gain + now[index] - before[index], error2 - now[index]
        still &= abs(now[index] - before[index]) <= 2 * tolerance * now[index] + 1e-26 * now[0]
    if tolerance:
        # On noise a tensor's components wander for ever, and none of them matters to the error.
        return count > _PROBING and (still or (order > 2 and gain < 0.02 * tolerance * error2))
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
        probing = energy[: 0 if goal[2] and count > _PROBING else energy.shape[0]]
        bases, turn, core, strengths = _round(data, bases, live, ranks, probing, seed + count)
        if _settled(count, strengths, before, norms, goal, len(ranks)):
            break
        before = strengths
        if goal[2] and _PROBING < count < MAX_ROUNDS:
            bases = _filtered(data, bases, core, ranks[0])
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
