"""The refresh: warm subspace iteration (HOOI for a tensor) with a few spare columns.

Tall arrays stay in their own library and on their own device; only small ones visit the host.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats, beside, namespace, to_host
from thinstream.algebra.products import khatri_rao, mode_dot, unfold
from thinstream.compiling import kernel
from thinstream.tracking.dense import pad
from thinstream.tracking.kernels import ROUNDING_ALLOWANCE
from thinstream.tracking.unfolding import Contractible, Unfolding

PROBES, TENSOR_PROBES = 4, 2
MAX_ROUNDS = 300


class Fit(NamedTuple):
    """`core` is the data projected on `bases`, whose columns run from strongest to weakest.

    In each mode the first `core.shape[mode]` columns are orthonormal and the rest are zero.
    """

    bases: list[Array]
    core: Floats


@kernel()
def whiten(gram: Array) -> tuple[Array, int, float]:
    """Cholesky QR: from G = Y'Y, the T for which Y T is orthonormal. O(width^3).

    Columns that depend on earlier ones are skipped, so T has `live` columns and then zeros. Also
    returns the smallest relative pivot: Y T is orthonormal to about eps over that.
    """
    width = len(gram)
    columns, overlaps = np.zeros((width, width)), np.zeros((width, width))  # T' and T'G
    live, smallest = 0, 1.0
    for new in range(width):
        pivot = gram[new, new]
        for old in range(live):
            pivot -= overlaps[old, new] * overlaps[old, new]
        if not pivot > 1e-12 * gram[new, new] + 1e-250:
            continue
        smallest = min(smallest, pivot / gram[new, new])
        scale = 1 / math.sqrt(pivot)
        columns[live, new] = scale
        for index in range(width):
            overlaps[live, index] = gram[new, index] * scale
        for old in range(live):
            share = overlaps[old, new] * scale
            for index in range(width):
                columns[live, index] -= share * columns[old, index]
                overlaps[live, index] -= share * overlaps[old, index]
        live += 1
    return columns.T, live, smallest


def _orthonormalise(block: Array) -> tuple[Array, Floats, Floats, int]:
    """Return (B, T, B'B, live), where B T is an orthonormal basis of `block`.

    The last product is left to the caller, who may have a rotation to fold into it.
    """
    while True:
        gram = to_host(block.T @ block)
        transform, live, pivot = whiten(gram)
        if pivot > 1e-2:
            return block, transform, gram, live
        block = block @ beside(block, transform)


@cache
def _noise_table() -> Floats:
    # Its mean favours what counts hide, a block of one sign; its spread finds anything else.
    return 1 + np.random.default_rng(0).standard_normal(1 << 17)


def _noise(block: Array, seed: int, column: int) -> Array:
    """A random column for `block`."""
    count, first = block.shape[0], (seed * 7919 + column * 4099) % (len(_noise_table()) // 2)
    noise = beside(block, _noise_table()[first : first + count])
    if noise.shape[0] < count:
        noise = namespace(block).tile(noise, (count // noise.shape[0] + 1,))[:count]
    return noise


def _probe(block: Array, residual: Array, start: int, seed: int) -> None:
    """Overwrite the columns from `start` with directions in which the model may be wrong.

    Most are unit vectors, at the rows with most `residual` energy. The rest are random, weighted
    by the residual; the last also takes up the columns it replaces, so that a faint, spread-out
    direction goes on growing from round to round.
    """
    xp = namespace(block)
    count, width = block.shape
    residual = xp.maximum(residual, beside(block, np.zeros(())))
    carried = block[:, start:] @ beside(block, np.cos(seed + np.arange(width - start) * 2.4))
    block[:, start:] = 0.0
    randoms = max(1, (width - start) // 3)
    weight = xp.sqrt(residual)
    for column in range(width - randoms, width):
        block[:, column] = weight * _noise(block, seed, column)
    fresh = block[:, width - 1]
    if (size := float(carried @ carried)) > 0:
        block[:, width - 1] = fresh + carried * math.sqrt(float(fresh @ fresh) / size)
    for column in range(start, min(width - randoms, start + count)):
        row = int(xp.argmax(residual))
        block[row, column] = 1.0
        residual[row] = -1.0


def diagonalise(core: Floats) -> tuple[list[Floats], Floats]:
    """The HOSVD of a small core: a square rotation for each mode, and the rotated core.

    Each new direction keeps the sign of the old one that it most resembles.
    """
    if core.ndim == 2:
        left, values, right = small.svd(core, full_matrices=True)
        signs = small.leading_signs(left)
        right[: len(values)] *= signs[: len(values), np.newaxis]
        core = np.zeros(core.shape)
        np.fill_diagonal(core, values)
        return [left * signs, right.T], core
    rotations = [_directions(unfold(core, mode)) for mode in range(core.ndim)]
    return rotations, _rotate(core, rotations)


def _directions(matrix: Floats) -> Floats:
    left = small.svd(matrix, full_matrices=matrix.shape[0] > matrix.shape[1])[0]
    return left * small.leading_signs(left)


def _rotate(core: Floats, rotations: list[Floats]) -> Floats:
    for mode, rotation in enumerate(rotations):
        core = mode_dot(core, rotation.T, mode)
    return core


def leading(core: Floats, ranks: tuple[int, ...]) -> Floats:
    return core[tuple(slice(rank) for rank in ranks)]


def _concentrate(core: Floats, ranks: tuple[int, ...]) -> tuple[list[Floats], Floats]:
    """Rotations that gather as much of `core` as they can in its leading `ranks`."""
    rotations, rotated = diagonalise(core)
    if core.ndim == 2:
        return rotations, rotated
    # A truncated HOSVD is not the best Tucker model, so continue with HOOI from the better start.
    if np.linalg.norm(leading(core, ranks)) > np.linalg.norm(leading(rotated, ranks)):
        rotations, rotated = [np.eye(size) for size in core.shape], core
    for _ in range(2):
        for mode in range(core.ndim):
            slab = leading(rotated, (*ranks[:mode], core.shape[mode], *ranks[mode + 1 :]))
            turn = _directions(unfold(slab, mode))
            rotations[mode], rotated = rotations[mode] @ turn, mode_dot(rotated, turn.T, mode)
    return rotations, rotated


class Sweep(NamedTuple):
    """Orthonormal bases `blocks[mode] @ transforms[mode]`, and the data projected on them."""

    blocks: list[Array]
    transforms: list[Floats]
    core: Floats


def _matrix_sweep(data: Contractible, fit: Fit, energy: Array | None, seed: int) -> Sweep:
    left = data.contract(0, fit.bases)
    if energy is not None:
        kept = min(*fit.core.shape, left.shape[1] - PROBES)
        _probe(left, energy - namespace(left).vecdot(left, left), kept, seed)
    left, to_left, _, rows = _orthonormalise(left)
    left = left @ beside(left, to_left)
    right = product = data.contract(1, [left, None])
    right, to_right, overlap, columns = _orthonormalise(product)
    if right is not product:
        overlap = to_host(right.T @ product)
    core = overlap.T @ to_right
    return Sweep([left, right], [np.eye(len(core)), to_right], core[:rows, :columns])


def _tensor_sweep(data: Contractible, fit: Fit, energy: Array | None, seed: int) -> Sweep:
    """A round of HOOI, with one power step from the old basis in place of each SVD.

    A pattern that is new in every mode shows in no mode's unfolding. So a probe starts as noise
    in the later modes and as a badly fitted slice in the first, and each mode in turn continues
    it with the fibre that the others' probes select: a round of rank-one ALS on the residual.
    """
    bases, live = list(fit.bases), list(fit.core.shape)
    xp, order = namespace(bases[0]), len(bases)
    kept = [min(n, basis.shape[1] - TENSOR_PROBES) for n, basis in zip(live, bases, strict=True)]
    picks: list[Any] = [None] * order  # each probe's coordinates, less the kept columns

    def install(mode: int, block: Array) -> None:
        probes = block[:, -TENSOR_PROBES:]
        block, transform, _, live[mode] = _orthonormalise(block)
        bases[mode] = block @ beside(block, transform)
        picks[mode] = to_host(bases[mode].T @ probes)
        picks[mode][: min(kept[mode], live[mode] - 1)] *= 1e-3  # all there is, if the mode is full

    for mode in range(1, order if energy is not None else 0):
        block = xp.asarray(bases[mode], copy=True)
        for column in range(-TENSOR_PROBES, 0):
            block[:, column] = _noise(block, seed + mode, column)
        install(mode, block)
    for mode in range(order):
        unfolding = Unfolding(data, mode, bases)
        rows, transform, _, _ = _orthonormalise(unfolding.transposed_times(bases[mode]))
        rows = rows @ beside(rows, transform)
        if energy is not None and mode:
            fibres = khatri_rao([pick for axis, pick in enumerate(picks) if axis != mode])
            rows[:, -TENSOR_PROBES:] = beside(rows, fibres)
        block, captured = unfolding.times(rows, energy is not None and not mode)
        if captured is not None:
            _probe(block, energy - captured, block.shape[1] - TENSOR_PROBES, seed)
        install(mode, block)
    widths = [basis.shape[1] for basis in bases]
    core = to_host(unfolding.transposed_times(bases[-1])).reshape(widths)
    return Sweep(bases, [np.eye(width) for width in widths], leading(core, tuple(live)))


def iterate(
    data: Contractible, fit: Fit, ranks: tuple[int, ...], seed: int, probing_rounds: int
) -> Iterator[Fit]:
    """Yield a better fit after each round, which costs one contraction a mode."""
    sweep = _matrix_sweep if len(ranks) == 2 else _tensor_sweep
    energy = data.energies(0)
    for count in itertools.count():
        blocks, transforms, core = sweep(
            data, fit, energy if count < probing_rounds else None, seed + count
        )
        rotations, core = _concentrate(core, ranks)
        bases = []
        for block, transform, rotation in zip(blocks, transforms, rotations, strict=True):
            turn = pad(transform[:, : len(rotation)] @ rotation, transform.shape)
            bases.append(block @ beside(block, turn))
        fit = Fit(bases, core)
        yield fit


Finish = Callable[[Contractible, Fit, tuple[int, ...], int], Fit]
TUNE = [0.02, 0.1, 0.005]


def caught_up(captured: float, outside2: float) -> Finish:
    """Iterate until a round gains little: one round after a small drift, and otherwise more.

    The stale model had the squared norm `captured`, and `outside2` of the change lay outside it.
    """

    def finish(data: Contractible, fit: Fit, ranks: tuple[int, ...], seed: int) -> Fit:
        floor, before = ROUNDING_ALLOWANCE * data.gross2, captured
        for count, better in enumerate(iterate(data, fit, ranks, 7 * seed, MAX_ROUNDS), 1):
            core = leading(better.core, ranks)
            after = float(np.vdot(core, core))
            gain, error2, before = after - before, max(data.norm2 - after, 0.0), after
            if count == 1:
                settled = gain < TUNE[0] * error2 and outside2 < TUNE[1] * error2
            else:
                settled = gain < TUNE[2] * error2 + floor
            if settled or error2 <= floor or count == MAX_ROUNDS:
                break
        return better

    return finish


def converged(data: Contractible, fit: Fit, ranks: tuple[int, ...], seed: int) -> Fit:
    """Iterate until the singular values stand still, more exactly where rounds are cheap."""
    tolerance, before = min(1e-5, 1e-13 + (1e-7 * data.size) ** 2), np.zeros(ranks[0])
    for count, better in enumerate(iterate(data, fit, ranks, 7 * seed, 4), 1):
        values = pad(np.linalg.norm(unfold(leading(better.core, ranks), 0), axis=1), ranks[:1])
        still = np.abs(values - before) <= tolerance * values + 1e-14 * values[0]
        if (count > 4 and still.all()) or count == MAX_ROUNDS:
            break
        before = values
    return better
