"""A round of the higher-order orthogonal iteration, for tensors of order 3 and above."""

from typing import Any

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats, Integers, beside, namespace, to_host
from thinstream.algebra.lanes import padded
from thinstream.algebra.products import khatri_rao, mode_dot, unfold
from thinstream.tracking import tall
from thinstream.tracking.concentration import concentrate
from thinstream.tracking.dense import pad
from thinstream.tracking.unfolding import Contractible, Unfolding

PROBES = 2
_FEW = 64  # cells, among which the choice of components is a puzzle with many poor optima


def columns_for(rank: int, order: int) -> int:
    """How many columns a refresh works on. A cell costs the product of those of the other modes."""
    columns = rank + max({2: 6, 3: 4, 4: 4, 5: 3}.get(order, PROBES), rank // 4)
    return padded(columns) if order <= 3 else columns


def sweep(
    data: Contractible, start: Any, live: Integers, ranks: Any, probing: bool, seed: int
) -> tuple[list[Array], Floats]:
    """New bases and their core, with one power step from the old basis in place of each SVD.

    A pattern that is new in every mode shows in no mode's unfolding. So a probe starts as noise
    in the later modes and as a badly fitted slice in the first, and each mode in turn continues
    it with the fibre that the others' probes select: a round of rank-one ALS on the residual. The
    modes take turns to be first. That can miss a single cell, so a large one takes a probe's place.
    """
    bases, order = list(start), len(start)
    xp, widths = namespace(bases[0]), [basis.shape[1] for basis in bases]
    used = [min(columns_for(rank, order), width) for rank, width in zip(ranks, widths, strict=True)]
    kept = [min(count, most - PROBES) for count, most in zip(live, used, strict=True)]
    sizes = list(map(max, live, map(min, used, data.shape)))  # later columns are zero
    picks: list[Any] = [None] * order  # each probe's coordinates, less the kept columns
    held = [basis[:, :count] for basis, count in zip(bases, kept, strict=True)]
    cell = data.missed_cell(held) if probing else None

    def install(mode: int, block: Array) -> None:
        if cell is not None:
            block[:, -PROBES] = 0.0
            block[int(cell[mode]), -PROBES] = 1.0
        probes = xp.asarray(block[:, -PROBES:], copy=True)
        block[:, used[mode] - PROBES : -PROBES] = 0.0
        bases[mode], live[mode] = tall.orthonormalise(block)
        picks[mode] = to_host(bases[mode].T @ probes)[: sizes[mode]]
        picks[mode][: min(kept[mode], live[mode] - 1)] *= 1e-3  # all there is, if the mode is full

    first, *later = sequence = np.roll(range(order), seed).tolist()
    for mode in later if probing else ():
        block = xp.asarray(bases[mode], copy=True)
        for column in range(1, PROBES + 1):
            block[:, -column] = tall.noise(block, seed + order * column + mode)
        install(mode, block)
    for mode in sequence:
        unfolding = Unfolding(data, mode, [b[:, :n] for b, n in zip(bases, sizes, strict=True)])
        rows, known = tall.orthonormalise(unfolding.transposed_times(bases[mode]))
        for column in range(known, used[mode]):  # faint, so as not to hide the residual
            rows[:, column] = 1e-6 * tall.noise(rows, seed + column)
        rows[:, -PROBES:] = xp.asarray(rows[:, used[mode] - PROBES : used[mode]], copy=True)
        rows[:, used[mode] - PROBES : -PROBES] = 0.0
        if probing and mode != first:
            fibres = khatri_rao([pick for axis, pick in enumerate(picks) if axis != mode])
            rows[:, -PROBES:] = beside(rows, fibres)
        block = unfolding.times(rows)
        if probing and mode == first:
            block = tall.probe(block, data.energies(mode), widths[mode] - PROBES, seed)
        install(mode, block)
    core = to_host(unfolding.transposed_times(bases[mode]))
    core = np.moveaxis(core.reshape(*np.delete(sizes, mode), -1), -1, mode)
    core = pad(leading(core, sizes), tuple(rank + 1 for rank in ranks))
    turns, core = concentrate(core, live, ranks, data.norm2, seed if data.size <= _FEW else None)
    return [
        tall.times(b, pad(t, (b.shape[1],) * 2)) for b, t in zip(bases, turns, strict=True)
    ], core


def leading(core: Floats, ranks: Any) -> Floats:
    return core[tuple(map(slice, ranks))]


def diagonalise(core: Floats) -> tuple[list[Floats], Floats]:
    """The HOSVD of a small core: a square rotation for each mode, and the rotated core.

    Each new direction keeps the sign of the old one that it most resembles.
    """
    if core.ndim == 2:
        left, values, right = small.svd(core, full_matrices=True)
        signs = small.leading_signs(left)
        right[: len(values)] *= signs[: len(values), np.newaxis]
        return [left * signs, right.T], pad(np.diag(values), core.shape)
    rotations = [_directions(unfold(core, mode)) for mode in range(core.ndim)]
    for mode, rotation in enumerate(rotations):
        core = mode_dot(core, rotation.T, mode)
    return rotations, core


def _directions(matrix: Floats) -> Floats:
    left = small.svd(matrix, full_matrices=matrix.shape[0] > matrix.shape[1])[0]
    return left * small.leading_signs(left)
