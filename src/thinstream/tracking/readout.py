"""From a tracker's model, which has rows only for the ids in use, to what a caller reads."""

from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra import Tucker, small
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.products import unfold
from thinstream.tracking import higher
from thinstream.tracking.changes import Cells
from thinstream.tracking.dense import pad
from thinstream.tracking.scatter import SparseCells

_BAND = 1 << 15  # numbers that stay in the cache


def _canonical(model: Tucker, ranks: tuple[int, ...]) -> Tucker:
    """The core in HOSVD form, of shape `ranks`, and each factor's rotation, at most that wide."""
    rotations, core = higher.diagonalise(model.core)
    turns = [rotation[:, :rank] for rotation, rank in zip(rotations, ranks, strict=True)]
    return Tucker(pad(higher.leading(core, ranks), ranks), turns)


def _place(rows: Floats, turn: Floats, ids: Integers, out: Floats) -> None:
    """out[ids] = rows @ turn. NumPy moves a row much faster as one item than as several."""
    if not out.size:
        return
    item, step = np.dtype((np.void, out[0].nbytes)), max(_BAND // out.shape[1], 256)

    def fill(span: slice) -> None:
        for first in range(span.start, span.stop, step):
            band = slice(first, min(first + step, span.stop))
            turned = (rows[band] @ turn).astype(out.dtype, copy=False)
            out.view(item)[:, 0][ids[band]] = turned.view(item)[:, 0]

    threads.each(fill, threads.spans(len(rows), 8 * step))


def spread(
    model: Tucker, ids: list[Integers], ranks: tuple[int, ...], shape: tuple[int, ...], dtype: Any
) -> Tucker:
    """The model in HOSVD form, with a row for every id and orthonormal factors."""
    core, rotations = _canonical(model, ranks)
    factors = []
    for rows, turn, numbers, size, rank in zip(
        model.factors, rotations, ids, shape, ranks, strict=True
    ):
        live, factor = turn.shape[1], np.zeros((size, rank), dtype)
        _place(rows, pad(turn, (0, rank)), numbers, factor)
        if live < rank:  # vectors on the first `rank` ids have room to be orthogonal to the rest
            factor[:rank, live:] = np.linalg.qr(factor[:rank, :live], mode="complete").Q[:, live:]
        factors.append(factor)
    return Tucker(core.astype(dtype), factors)


def projected(cells: Cells, mode: int, factors: list[Floats], ids: list[Integers]) -> Floats:
    """The cells with every mode but `mode` projected on its factor, whose rows have these `ids`."""
    places, bases = cells.coords.astype(np.int32), dict[int, Floats]()
    for axis, (factor, numbers) in enumerate(zip(factors, ids, strict=True)):
        if axis != mode:
            wanted, inverse = np.unique_inverse(cells.coords[:, axis])
            _, found, rows = np.intersect1d(wanted, numbers, True, return_indices=True)
            bases[axis] = np.zeros((len(wanted), max(factor.shape[1], 1)))
            bases[axis][found, : factor.shape[1]], places[:, axis] = factor[rows], inverse
    size = cells.shape[mode]
    shape = [len(bases[axis]) if axis in bases else size for axis in range(len(factors))]
    unfolding = SparseCells(shape, places, cells.values.astype(float)).unfolding(mode, bases)
    tensor = unfolding(slice(0, size)).reshape(size, *(basis.shape[1] for basis in bases.values()))
    tensor = higher.leading(tensor, [size, *(factors[axis].shape[1] for axis in bases)])
    return np.moveaxis(tensor, 0, mode)


def fold_in(
    model: Tucker, ids: list[Integers], ranks: tuple[int, ...], mode: int, cells: Cells
) -> Floats:
    """For each slice of `cells` along `mode`, the least-squares row of that mode's factor."""
    core, turns = _canonical(model, ranks)
    factors = list(map(np.matmul, model.factors, turns))
    core = higher.leading(core, [factor.shape[1] for factor in factors])
    left, values, right = small.svd(unfold(core, mode))
    rank = np.count_nonzero(values > 1e-12 * values.max(initial=0))
    rows = unfold(projected(cells, mode, factors, ids), mode) @ right[:rank].T / values[:rank]
    return pad(rows @ left[:, :rank].T, (0, ranks[mode]))
