"""A running sketch of the scatter of rows, about their mean or about zero."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from thinstream.algebra.arrays import Array, Floats
from thinstream.compiling import kernel
from thinstream.errors import InputError
from thinstream.integrations.pca import moments as at
from thinstream.integrations.pca import stacks
from thinstream.integrations.pca.sparse import SparseStack
from thinstream.integrations.pca.stacks import Sketch

MAX_VALUE = 1e140
_NARROW = 32  # columns, up to which nothing is ever truncated
_WAITING = 512  # rows that such a sketch collects before it takes them in
_BLOCK = 1 << 16  # numbers centred at a time, so that they stay in the cache


class Scatter:
    """Incremental SVD with spare directions, which let a slowly rising one get into the lead.

    The sketch's scatter never exceeds the data's, so `values` are lower bounds, and exact until
    something is truncated. A call that raises changes nothing.
    """

    def __init__(self, width: int, rank: int, half_life: float | None, centred: bool) -> None:
        self.width, self.rank, self.centred = width, rank, centred
        self.root = 1.0 if half_life is None else 2 ** (-0.5 / half_life)
        self.kept = rank + 6 + rank // 16
        if width <= max(_NARROW, 1.25 * self.kept):
            self.kept = width
        self.moments: Floats = np.zeros((5, width))
        self.sketch = Sketch(np.empty(0), np.empty((0, width)))
        self.values, self.components = self.sketch.values, self.sketch.vectors
        self._waiting: list[Floats] = []
        self._waiting_rows = 0

    def add(self, rows: Any) -> None:
        """Take in one or more rows: an array of real numbers, or canonical float64 CSR."""
        count = rows.shape[0]
        if isinstance(rows, np.ndarray) and self.kept == self.width and count < _WAITING:
            # With nothing truncated, when rows are taken in has no bearing on the result.
            rows = np.array(rows, np.float64, order="C")
            if not np.vdot(rows, rows) < MAX_VALUE**2:
                refuse(rows)
            if self._waiting_rows + count < min(_WAITING, self.moments[at.WEIGHT, 0] / 8):
                self._waiting.append(rows)
                self._waiting_rows += count
            else:
                self._fold(np.concatenate([*self._waiting, rows]))
        else:
            self.settle()._fold(rows)

    def settle(self) -> Scatter:
        """Take in the rows that wait. Call this before reading anything."""
        if waiting := self._waiting:
            self._fold(waiting[0] if len(waiting) == 1 else np.concatenate(waiting))
        return self

    def _fold(self, rows: Any) -> None:
        count, top = rows.shape[0], self.sketch
        if self.root < 1:
            top = Sketch(top.values * self.root**count, top.vectors)
        moments = self.moments.copy()
        solve: stacks.Solver
        if not isinstance(rows, np.ndarray) and 4 * rows.nnz < count * self.width:
            if not np.vdot(rows.data, rows.data) < MAX_VALUE**2:
                refuse(rows)
            moved, roots, centre = at.centre_sparse(moments, rows, self.root)
            if not self.centred:
                moved, centre = rows, np.zeros(self.width)
            # PCA is held to an exact SVD's accuracy, and text to a randomised one's.
            solve = SparseStack(top, moved, roots, centre, rough=not self.centred)
        elif count > max(self.width, _BLOCK // self.width):
            solve = stacks.tall(lambda: self._blocks(top, rows, moments))
        else:
            stack = np.empty((len(top.values) + count, self.width))
            np.multiply(top.vectors, top.values[:, np.newaxis], out=stack[:-count])
            self._centre(moments, rows, slice(None), stack[-count:])
            solve = stacks.dense(stack)
        whole = self.width <= min(count, 128)  # every direction then comes at little cost
        self._commit(moments, stacks.leading(solve, self.width if whole else self.kept, self.rank))

    def _centre(self, moments: Floats, rows: Any, part: slice, out: Floats) -> None:
        block = rows[part] if isinstance(rows, np.ndarray) else rows[part].toarray()
        block = np.ascontiguousarray(block, None if block.dtype == np.float32 else np.float64)
        block.flags.writeable = False  # on our own view, so that one kernel serves read-only maps
        if not at.centre_dense(moments, block, self.root, out) < 1e20 * MAX_VALUE**2:
            refuse(rows)
        if not self.centred:
            np.multiply(block, at.root_weights(len(block), self.root)[:, np.newaxis], out=out)

    def _blocks(self, top: Sketch, rows: Any, moments: Floats) -> Iterator[Floats]:
        """The stack in parts. Each pass through it leaves `moments` with all the rows added."""
        moments[:] = self.moments
        yield top.vectors * top.values[:, np.newaxis]
        count, step = rows.shape[0], max(2048, _BLOCK // self.width)
        space = np.empty((min(step, count), self.width))
        for start in range(0, count, step):
            block = space[: count - start]
            self._centre(moments, rows, slice(start, start + step), block)
            if self.root < 1:
                block *= self.root ** (count - start - len(block))
            yield block

    def absorb(self, others: Sequence[Scatter]) -> None:
        """Take in all the rows of sketches that do not forget."""
        moments, rows = self.settle().moments.copy(), []
        for other in others:
            theirs = other.settle().moments
            added, centre = theirs[at.WEIGHT, 0], theirs[at.CARRY] * theirs[at.WEIGHT, 0]
            at.advance(moments, theirs[at.MEAN].copy(), centre, added, 1.0)
            between = math.sqrt(added) * (theirs[at.CARRY] - centre)  # the means' own scatter
            rows += [between] * self.centred
            moments[at.SQUARES] += theirs[at.SQUARES] + between**2
            moments[at.WEIGHT2] += theirs[at.WEIGHT2]
        rows += [each.sketch.vectors * each.sketch.values[:, None] for each in (self, *others)]
        self._commit(moments, stacks.leading(stacks.dense(np.vstack(rows)), self.kept, self.rank))

    def _commit(self, moments: Floats, sketch: Sketch) -> None:
        values, components = _completed(sketch, self.rank)
        _orient(components, self.components, int(np.count_nonzero(self.values)))
        self.moments, self.sketch = moments, sketch
        self.values, self.components = values, components
        self._waiting, self._waiting_rows = [], 0


def refuse(rows: Any) -> NoReturn:
    """Name the first NaN or infinity in `rows`, or else their largest value."""
    dense = isinstance(rows, np.ndarray)
    numbers = rows if dense else rows.data
    index = np.nan_to_num(np.abs(numbers), nan=np.inf, posinf=np.inf).argmax()
    place = (
        np.unravel_index(index, rows.shape) if dense else [c[index] for c in rows.tocoo().coords]
    )
    value = float(numbers.flat[index])
    found = "NaN" if math.isnan(value) else f"{value:g}"
    raise InputError(
        f"X[{place[0]}, {place[1]}] is {found}; a batch must be finite, "
        f"with a norm below {MAX_VALUE:g}"
    )


def _completed(sketch: Sketch, rank: int) -> tuple[Floats, Floats]:
    """The first `rank` values and vectors, with orthonormal ones of value 0 where data has none."""
    values, vectors = sketch.values[:rank], sketch.vectors[:rank]
    if (live := len(values)) < rank:  # the first `rank` columns have room for the rest
        values, vectors = np.zeros(rank), np.zeros((rank, vectors.shape[1]))
        values[:live], vectors[:live] = sketch
        vectors[live:, :rank] = np.linalg.qr(vectors[:live, :rank].T, "complete").Q.T[live:]
    return values, vectors


@kernel(reorder=True)
def _orient(new: Array, old: Array, live: int) -> None:
    """Give each row of `new` the sign of its forerunner among the first `live` rows of `old`.

    That is the row in its place, unless they have changed places. A row without one gets
    scikit-learn's sign, which makes its largest entry positive.
    """
    width = new.shape[1]
    for i in range(len(new)):
        best = 0.0
        for step in range(5):
            other = i + (step + 1) // 2 * (-1) ** step
            if 0 <= other < live and abs(best) < 0.3:
                overlap = 0.0
                for j in range(width):
                    overlap += new[i, j] * old[other, j]
                if step == 0 or abs(overlap) > 0.7:
                    best = overlap
        if abs(best) < 1e-9:
            for j in range(width):
                best = new[i, j] if abs(new[i, j]) > abs(best) else best
        if best < 0:
            for j in range(width):
                new[i, j] = -new[i, j]
