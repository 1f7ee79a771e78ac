"""The retained tensor as a refresh sees it: something to multiply by, on the host or a GPU."""

import math
import sys
from importlib import import_module
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers, namespace
from thinstream.algebra.lanes import WIDTH, add_scaled, load, padded_zeros, spread, store
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel
from thinstream.tracking.dense import DensePart


@kernel()
def scatter_matrix(out: Array, places: Array, values: Array, mode: int, basis: Array) -> None:
    """out[places[c, mode]] += values[c] * basis[places[c, 1 - mode]] for each cell c."""
    width = basis.shape[1]
    if width == 2 * WIDTH:  # the usual ranks, with no inner loop
        for cell in range(len(places)):
            to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
            value = values[cell]
            add_scaled(out, to, value, basis, start)
            add_scaled(out, to + WIDTH, value, basis, start + WIDTH)
        return
    for cell in range(len(places)):
        to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
        for lane in range(0, width, WIDTH):
            add_scaled(out, to + lane, values[cell], basis, start + lane)


@kernel()
def scatter_tensor(
    out: Array, first: int, places: Array, values: Array, mode: int, others: Array, rows: Array
) -> None:
    """Add to `out[places[c, mode] - first]`, where that exists, values[c] times the Kronecker
    product of the cell's rows in the other modes.

    `others` has, for each of those, its number, and where its basis starts in `rows`, and its width.
    """
    length, width = out.shape[1], others[-1, 2]
    weights, flat = np.empty((1, length // width + WIDTH)), rows.reshape(1, -1)
    for cell in range(len(places)):
        row = places[cell, mode] - first
        if not 0 <= row < len(out):
            continue
        weights[0, 0], count = values[cell], 1
        for other in range(len(others) - 1):
            size = others[other, 2]
            start = others[other, 1] + places[cell, others[other, 0]] * size
            for index in range(count - 1, -1, -1):
                weight = spread(weights[0, index])
                for lane in range(0, size, WIDTH):
                    store(weights, 0, index * size + lane, weight * load(flat, 0, start + lane))
            count *= size
        start = others[-1, 1] + places[cell, others[-1, 0]] * width
        for lane in range(0, width, WIDTH):
            to = row * length + lane
            for fibre in range(count):
                add_scaled(out, to + fibre * width, weights[0, fibre], rows, start + lane)


@kernel()
def accumulate(out: Array, places: Array, mode: int, values: Array) -> None:
    """out[places[c, mode]] += values[c] for each cell c."""
    for cell in range(len(places)):
        out[places[cell, mode]] += values[cell]


class Operand:
    """Cells plus a dense part, indexed by slot.

    `rows[mode]` is the slot of each of the dense part's ids, and `under` its value at each cell.
    """

    def __init__(
        self,
        xp: Any,
        shape: list[int],
        places: Integers,
        values: Floats,
        dense: tuple[DensePart, list[Integers], Floats] | None = None,
    ) -> None:
        self.shape = shape
        self.places, self.values = xp.asarray(places), xp.asarray(values)
        self.xp = namespace(self.values)
        self._kernels = sys.modules[__name__]
        if xp is not np:
            self._kernels = import_module("thinstream.tracking.cuda")
        self._squares = self.values * self.values
        self.gross2 = self.norm2 = float(self._squares.sum())
        self.core = None
        if dense is not None:
            part, rows, under = dense
            self.core = xp.asarray(part.core)
            self.factors = [None if f is None else xp.asarray(f) for f in part.factors]
            self.rows = [xp.asarray(slots) for slots in rows]
            self._squares += 2 * self.values * xp.asarray(under)
            dense2 = float(xp.vdot(self.core, self.core))
            self.gross2 += dense2  # what rounding errors are relative to
            self.norm2 = max(float(self._squares.sum()) + dense2, 0.0)
        self.size = len(values) + (0 if self.core is None else self.core.size)

    def energies(self, mode: int) -> Array:
        """The squared norm of each slice along `mode`."""
        out = self.xp.zeros(self.shape[mode])
        self._kernels.accumulate(out, self.places, mode, self._squares)
        if self.core is not None:
            matrix, factor = unfold(self.core, mode), self.factors[mode]
            if factor is None:
                out[self.rows[mode]] += self.xp.einsum("ij,ij->i", matrix, matrix)
            else:
                out[self.rows[mode]] += ((factor @ (matrix @ matrix.T)) * factor).sum(axis=1)
        return out

    def contract(self, mode: int, bases: list[Array], band: slice | None = None) -> Array:
        """The unfolding along `mode`, or a `band` of its rows, with the other modes projected."""
        others = [axis for axis in range(len(bases)) if axis != mode]
        widths = [bases[axis].shape[1] for axis in others]
        first, end = (band.start, band.stop) if band else (0, self.shape[mode])
        out = (padded_zeros if self.xp is np else lambda *shape: self.xp.zeros(shape))(
            end - first, math.prod(widths)
        )
        if len(self.values) and len(others) == 1:
            self._kernels.scatter_matrix(out, self.places, self.values, mode, bases[others[0]])
        elif len(self.values):
            starts = np.cumsum([0, *(bases[axis].size for axis in others[:-1])])
            rows = self.xp.concat([bases[axis].ravel() for axis in others])
            layout = np.column_stack([others, starts, widths])
            self._kernels.scatter_tensor(out, first, self.places, self.values, mode, layout, rows)
        if self.core is not None:
            core = self.core
            for axis in others:
                basis, factor = bases[axis][self.rows[axis]].T, self.factors[axis]
                core = mode_dot(core, basis if factor is None else basis @ factor, axis)
            matrix, factor = unfold(core, mode), self.factors[mode]
            slots = self.rows[mode]
            inside = (slots >= first) & (slots < end) if band else slice(None)
            out[slots[inside] - first] += (
                matrix[inside] if factor is None else factor[inside] @ matrix
            )
        return out
