"""The retained tensor as a refresh sees it: something to multiply by."""

import math
from collections.abc import Callable

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.products import mode_dot, unfold
from thinstream.tracking.dense import DensePart
from thinstream.tracking.scatter import BAND, SparseCells

_SHARE = 0.02
_ROW_COST = 4.0  # multiplying by a row of an unfolding, in cells added to it


class Operand:
    """Cells plus a dense part, indexed by slot.

    `rows[mode]` is the slot of each of the dense part's ids, and `under` its value at each cell.
    """

    def __init__(
        self,
        shape: list[int],
        places: Integers,
        values: Floats,
        dense: tuple[DensePart, list[Integers], Floats] | None,
    ) -> None:
        self.shape = shape
        self.cells, self._squares = SparseCells(shape, places, values), values * values
        self.gross2 = self.norm2 = float(self._squares.sum())
        self.core = None
        if dense is not None:
            part, rows, under = dense
            self.core, self.rows = part.core, rows
            self.factors = part.factors
            self._squares += 2 * values * under
            dense2 = float(np.vdot(self.core, self.core))
            self.gross2 += dense2  # what rounding errors are relative to
            self.norm2 = max(float(self._squares.sum()) + dense2, 0.0)
        self.size = len(values) + (0 if self.core is None else self.core.size)

    def energies(self, mode: int) -> Array:
        """The squared norm of each slice along `mode`."""
        out = self.cells.sums(mode, self._squares)
        if self.core is not None:
            matrix, factor = unfold(self.core, mode), self.factors[mode]
            if factor is None:
                out[self.rows[mode]] += np.einsum("ij,ij->i", matrix, matrix)
            else:
                out[self.rows[mode]] += ((factor @ (matrix @ matrix.T)) * factor).sum(axis=1)
        return out

    def missed_cell(self, bases: list[Array]) -> Integers | None:
        """The slots of a cell that alone puts a large share of the data outside `bases`."""
        large = np.flatnonzero(self._squares > _SHARE * self.norm2)
        if not len(large):
            return None
        rows = zip(bases, self.cells.places[large].T, strict=True)
        inside = math.prod(np.sum(basis[slots] ** 2, axis=1) for basis, slots in rows)
        missed = self._squares[large] * (1 - inside)
        worst = missed.argmax()
        return self.cells.places[large[worst]] if missed[worst] > _SHARE * self.norm2 else None

    def product(self, mode: int, basis: Array, out: Array) -> Array:
        """A matrix, or for mode 1 its transpose, times `basis`, written to `out`."""
        self.cells.product(mode, basis, out)
        if self.core is not None:
            matrix, factor = self._projected_core(mode, [basis, basis]), self.factors[mode]
            out[self.rows[mode]] += matrix if factor is None else factor @ matrix
        return out

    def shares(self, mode: int, columns: int) -> list[list[slice]]:
        """For each thread, the bands in which to form an unfolding and multiply by it."""
        # Small bands do not repay dealing few cells to them, nor searching a dense part for each.
        few = self.core is not None or self.shape[mode] * columns <= 64 * BAND
        numbers = 128 * BAND if few else BAND
        return self.cells.shares(mode, columns, _ROW_COST, max(numbers // columns, 16))

    def unfolding(self, mode: int, bases: list[Array]) -> Callable[[slice], Array]:
        """What gives a band of the unfolding along `mode`, with the other modes projected."""
        of_cells = self.cells.unfolding(mode, {k: b for k, b in enumerate(bases) if k != mode})
        if self.core is None:
            return of_cells
        matrix, factor, slots = (
            self._projected_core(mode, bases),
            self.factors[mode],
            self.rows[mode],
        )

        def with_dense(band: slice) -> Array:
            out, inside = of_cells(band).copy(), (slots >= band.start) & (slots < band.stop)
            part = matrix[inside] if factor is None else factor[inside] @ matrix
            out[slots[inside] - band.start] += part
            return out

        return with_dense

    def _projected_core(self, mode: int, bases: list[Array]) -> Array:
        core = self.core
        for axis, (basis, factor) in enumerate(zip(bases, self.factors, strict=True)):
            if axis != mode:
                rows = basis[self.rows[axis]].T
                core = mode_dot(core, rows if factor is None else rows @ factor, axis)
        return unfold(core, mode)
