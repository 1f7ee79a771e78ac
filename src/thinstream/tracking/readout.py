"""From a tracker's model, which has rows only for the ids in use, to what a caller reads."""

from typing import Any

import numpy as np

from thinstream.algebra import Tucker, small
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import padded
from thinstream.algebra.products import unfold
from thinstream.tracking import hooi
from thinstream.tracking.changes import Cells
from thinstream.tracking.dense import pad
from thinstream.tracking.operand import Operand


def _canonical(model: Tucker, ranks: tuple[int, ...]) -> Tucker:
    """The HOSVD form. The core has the shape `ranks`, and a factor may lack its last columns."""
    rotations, core = hooi.diagonalise(model.core)
    triples = zip(model.factors, rotations, ranks, strict=True)
    factors = [factor @ rotation[:, :rank] for factor, rotation, rank in triples]
    return Tucker(pad(hooi.leading(core, ranks), ranks), factors)


def spread(
    model: Tucker, ids: list[Integers], ranks: tuple[int, ...], shape: tuple[int, ...], dtype: Any
) -> Tucker:
    """The model in HOSVD form, with a row for every id and orthonormal factors."""
    core, blocks = _canonical(model, ranks)
    factors = []
    for rows, numbers, size, rank in zip(blocks, ids, shape, ranks, strict=True):
        live, factor = rows.shape[1], np.zeros((size, rank), dtype)
        factor[numbers, :live] = rows
        if live < rank:  # vectors on the first `rank` ids have room to be orthogonal to the rest
            factor[:rank, live:] = np.linalg.qr(factor[:rank, :live], mode="complete").Q[:, live:]
        factors.append(factor)
    return Tucker(core.astype(dtype), factors)


def fold_in(
    model: Tucker, ids: list[Integers], ranks: tuple[int, ...], mode: int, cells: Cells
) -> Floats:
    """For each slice of `cells` along `mode`, the least-squares row of that mode's factor."""
    core, factors = _canonical(model, ranks)
    places, bases = cells.coords.astype(np.int32), []
    for axis, (factor, numbers, rank) in enumerate(zip(factors, ids, ranks, strict=True)):
        bases.append(pad(factor, (len(factor) + 1, padded(rank))))  # a zero row for unknown ids
        if axis != mode:
            wanted, inverse = np.unique(cells.coords[:, axis], return_inverse=True)
            _, found, rows = np.intersect1d(wanted, numbers, True, return_indices=True)
            slots = np.full(len(wanted), len(factor))
            slots[found] = rows
            places[:, axis] = slots[inverse]
    data = Operand(np, list(cells.shape), places, cells.values.astype(float))
    left, values, right = small.svd(
        unfold(pad(core, tuple(map(padded, ranks))), mode)[: ranks[mode]]
    )
    rank = np.count_nonzero(values > 1e-12 * values.max(initial=0))
    return (data.contract(mode, bases) @ right[:rank].T / values[:rank]) @ left[:, :rank].T
