"""The retained tensor as a refresh sees it: something to multiply by."""

from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.products import mode_dot, unfold
from thinstream.tracking.dense import DensePart
from thinstream.tracking.scatter import SparseCells


class Operand:
    """Cells plus a dense part, indexed by slot, in NumPy or CuPy as `xp`.

    `rows[mode]` is the slot of each of the dense part's ids, and `under` its value at each cell.
    """

    def __init__(
        self,
        shape: list[int],
        places: Integers,
        values: Floats,
        dense: tuple[DensePart, list[Integers], Floats] | None,
        xp: Any,
    ) -> None:
        self.shape = shape
        self.cells: Any
        if xp is np:
            self.cells = SparseCells(places, values)
        else:
            from thinstream.tracking.cuda import DeviceCells

            self.cells = DeviceCells(places, values)
        values = self.cells.values
        self._squares = values * values
        self.gross2 = self.norm2 = float(self._squares.sum())
        self.core = None
        if dense is not None:
            part, rows, under = dense
            self.core, self.rows = xp.asarray(part.core), list(map(xp.asarray, rows))
            self.factors = [None if f is None else xp.asarray(f) for f in part.factors]
            self._squares += 2 * values * xp.asarray(under)
            dense2 = float(xp.vdot(self.core, self.core))
            self.gross2 += dense2  # what rounding errors are relative to
            self.norm2 = max(float(self._squares.sum()) + dense2, 0.0)
        self.size = len(values) + (0 if self.core is None else self.core.size)

    def energies(self, mode: int) -> Array:
        """The squared norm of each slice along `mode`."""
        out = self.cells.sums(mode, self.shape[mode], self._squares)
        if self.core is not None:
            matrix, factor = unfold(self.core, mode), self.factors[mode]
            if factor is None:
                out[self.rows[mode]] += np.einsum("ij,ij->i", matrix, matrix)
            else:
                out[self.rows[mode]] += ((factor @ (matrix @ matrix.T)) * factor).sum(axis=1)
        return out

    def contract(self, mode: int, bases: list[Array], band: slice | None = None) -> Array:
        """The unfolding along `mode`, or a `band` of its rows, with the other modes projected."""
        others = [axis for axis in range(len(bases)) if axis != mode]
        first, end = (band.start, band.stop) if band else (0, self.shape[mode])
        out = self.cells.contract(mode, first, end, {axis: bases[axis] for axis in others})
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
