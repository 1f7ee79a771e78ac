"""The retained tensor as a refresh sees it: something to multiply by, on the host or a GPU."""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers, namespace
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel
from thinstream.tracking.dense import DensePart
from thinstream.tracking.lanes import LANES, add_scaled

_CHUNK = 1 << 22  # Kronecker weights held at once


@kernel()
def scatter(out: Array, places: Array, mode: int, weights: Array, other: int, basis: Array) -> None:
    """out[places[c, mode], p, :] += weights[c, p] * basis[places[c, other], :] for each cell c."""
    count, width = weights.shape[1], basis.shape[1]
    if count == 1 and width == 2 * LANES:  # a matrix at the usual ranks, with no inner loop
        for cell in range(len(places)):
            to, start = places[cell, mode] * width, places[cell, other] * width
            weight = weights[cell, 0]
            add_scaled(out, to, weight, basis, start)
            add_scaled(out, to + LANES, weight, basis, start + LANES)
        return
    for cell in range(len(places)):
        to, start = places[cell, mode] * count * width, places[cell, other] * width
        for fibre in range(count):
            weight = weights[cell, fibre]
            for lane in range(0, width, LANES):
                add_scaled(out, to + fibre * width + lane, weight, basis, start + lane)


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
        self._scatter, self._accumulate = scatter, accumulate
        if xp is not np:
            from thinstream.tracking import cuda

            self._scatter, self._accumulate = cuda.scatter, cuda.accumulate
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
        self._accumulate(out, self.places, mode, self._squares)
        if self.core is not None:
            matrix, factor = unfold(self.core, mode), self.factors[mode]
            if factor is None:
                out[self.rows[mode]] += self.xp.einsum("ij,ij->i", matrix, matrix)
            else:
                out[self.rows[mode]] += ((factor @ (matrix @ matrix.T)) * factor).sum(axis=1)
        return out

    def contract(self, mode: int, bases: list[Array]) -> Array:
        """The unfolding along `mode`, after projecting every other mode on its basis."""
        others = [axis for axis in range(len(bases)) if axis != mode]
        *leading, last = others
        count = math.prod(bases[axis].shape[1] for axis in leading)
        out = self.xp.zeros((self.shape[mode], count * bases[last].shape[1]))
        step = max(1, _CHUNK // count if leading else len(self.values))
        for start in range(0, len(self.values), step):
            places = self.places[start : start + step]
            weights = self.values[start : start + step, None]
            for axis in leading:
                rows = bases[axis].take(places[:, axis], axis=0)
                weights = (weights[:, :, None] * rows[:, None, :]).reshape(len(places), -1)
            self._scatter(out, places, mode, weights, last, bases[last])
        if self.core is not None:
            core = self.core
            for axis in others:
                basis, factor = bases[axis][self.rows[axis]].T, self.factors[axis]
                core = mode_dot(core, basis if factor is None else basis @ factor, axis)
            matrix, factor = unfold(core, mode), self.factors[mode]
            out[self.rows[mode]] += matrix if factor is None else factor @ matrix
        return out
