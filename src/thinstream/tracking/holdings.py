"""What the default rule retains of the data, and what it gives up to stay within its budget."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import CP, Tucker
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.compiling import kernel
from thinstream.errors import InputError
from thinstream.tracking import layout as at
from thinstream.tracking.cells import MAX_CELLS, Cells
from thinstream.tracking.dense import DensePart, pad
from thinstream.tracking.operand import Operand
from thinstream.tracking.sketch import Sketch

_FADED = 0.01  # cells that together hold this share of the error may be dropped under decay
_FEWEST_PRUNED = 1024


@kernel(reorder=True)
def _count_within(values: Array, cutoff: float) -> int:
    count = 0
    for index in range(len(values)):
        count += abs(values[index]) <= cutoff
    return count


class Holdings:
    """A = cells + dense part + low-rank terms + what was dropped, all in stored units.

    Dropping cells frees slots. `moved_from` then has, for each mode, the former slot of each slot
    that remains, until the model has followed.
    """

    def __init__(self, tally: Any, modes: Integers, memory: float, id_bytes: int) -> None:
        order = len(modes)
        self.tally, self.modes, self.memory, self._id_bytes = tally, modes, memory, id_bytes
        self._cell_bytes = 2 * (4 * order + 40)  # tables are half empty at worst
        self.cells = Cells(tally, modes)
        self.dense = DensePart.empty(order)
        self.dense_slots: list[Integers] = [np.empty(0, np.int64)] * order
        self.terms: list[list[Floats]] = []  # low-rank updates not yet in `dense`
        self.lost = 0.0  # summed norms of all that was dropped
        self.truncated2 = 0.0  # summed squares of what was cut from the dense part
        self._sketch: Sketch | None = None
        self.moved_from: list[Integers] | None = None

    @property
    def sketch(self) -> Sketch:
        """Of the cells that were dropped."""
        if self._sketch is None:
            self._sketch = Sketch()
        return self._sketch

    def estimates(self, model: Tucker, ids: list[Integers]) -> tuple[float, float]:
        """What the dropped data adds to the squared norms of A and of its distance from `model`."""
        cells = Sketch().add_cells(np.column_stack(self.cells.coords()), self.cells.values)
        dropped2 = self.sketch.norm() ** 2 + self.truncated2
        overlap = 2 * self.sketch.inner(cells)
        residual = cells.add(Sketch().add_factored(model, ids), -1)
        return dropped2 + overlap, dropped2 + 2 * self.sketch.inner(residual)

    def admit(self, shape: tuple[int, ...]) -> None:
        """Give slots to the ids of a dense update."""
        sizes = [max(size, len(slots)) for size, slots in zip(shape, self.dense_slots, strict=True)]
        if (needed := 2 * self._id_bytes * sum(sizes)) > self.memory:
            raise InputError(
                f"a dense update of shape {shape} needs memory of at least {needed / 1e6:,.1f}MB"
            )
        for mode, size in enumerate(shape):
            if size > len(self.dense_slots[mode]):
                self.dense_slots[mode] = self.cells.claim(mode, np.arange(size))
        self.tally["has_dense"] = self.tally["signed"] = True

    def add_dense(self, part: DensePart) -> None:
        if self.dense.nbytes_with(part) > self._dense_budget:
            self.dense, part = self._within_budget(self.dense), self._within_budget(part)
        self.dense = self.dense.plus(part)

    def whole_dense(self) -> DensePart:
        if not self.terms:
            return self.dense
        factors = []
        for columns in zip(*self.terms, strict=True):
            size = max(map(len, columns))
            factors.append(np.hstack([pad(column, (size,)) for column in columns]))
        return self.dense.plus(CP(np.ones(factors[0].shape[1]), factors))

    def merge_terms(self) -> None:
        self.dense, self.terms = self.whole_dense(), []
        if self.dense.nbytes > self._dense_budget:
            self.dense = self._within_budget(self.dense)

    def _within_budget(self, part: DensePart) -> DensePart:
        if part.nbytes <= self._dense_budget / 2 and all(f is not None for f in part.factors):
            return part
        kept, lost = part.truncated(int(self._dense_budget / 2))
        self.lost, self.truncated2 = self.lost + lost, self.truncated2 + lost * lost
        self.tally["dense_inside"] = math.inf
        return kept

    def multiply(self, factor: float) -> None:
        self.cells.weights[:, : len(self.cells)] *= factor
        self.dense = self.dense.scaled(factor)
        self.terms = [[first * factor, *rest] for first, *rest in self.terms]
        self.lost, self.truncated2 = self.lost * factor, self.truncated2 * factor * factor
        if self._sketch is not None:
            self._sketch.scale(factor)

    def clear(self) -> None:
        """Set everything to zero, and keep the slots."""
        self.cells.values[:] = 0
        self.dense, self.terms = DensePart.empty(len(self.modes)), []
        self.dense_slots = [slots[:0] for slots in self.dense_slots]
        self.tally["has_dense"], self.tally["dense_inside"] = False, math.inf

    def forget(self, mode: int, ids: Integers) -> bool:
        """Set the slices with these ids to zero; False if they had no slots."""
        doomed = np.isin(self.cells.numbers()[mode], ids)
        if doomed.any():
            self.dense, self.terms = self.whole_dense().without(mode, ids), []
            self.keep(~doomed[self.cells.places[:, mode]])
        return bool(doomed.any())

    def peak(self) -> float:
        return max(np.abs(part).max(initial=0) for part in (self.cells.values, self.dense.core))

    def operand(self) -> Operand:
        cells, extra = self.cells, None
        if self.tally["has_dense"]:
            dense = self.whole_dense()
            under = dense.at(cells.coords()) if len(cells) else np.empty(0)
            rows = [slots[:size] for slots, size in zip(self.dense_slots, dense.shape, strict=True)]
            extra = dense, rows, under
        return Operand(self.modes[:, at.SLOTS].tolist(), cells.places, cells.values, extra)

    # Memory

    @property
    def _dense_budget(self) -> float:
        return self.memory / 4  # a sum is formed beside its two terms

    @property
    def nbytes(self) -> int:
        """What counts against the budget, with the work space of a refresh."""
        size = len(self.cells) * self._cell_bytes + int(self.tally["ids"]) * self._id_bytes
        if self.tally["has_dense"]:
            size += 2 * (self.dense.nbytes + sum(f.nbytes for term in self.terms for f in term))
        return size

    def over(self, share: float = 1.0) -> bool:
        return self.nbytes > share * min(self.memory, MAX_CELLS * self._cell_bytes)

    def keep(self, wanted: NDArray[np.bool_]) -> None:
        """Drop the other cells. The model has no rows until it is refreshed."""
        remaining = self.cells.keep(wanted, self.dense_slots)
        self.dense_slots = list(map(np.searchsorted, remaining, self.dense_slots))
        if self.moved_from is not None:
            pairs = zip(self.moved_from, remaining, strict=True)
            remaining = [earlier[slots[slots < len(earlier)]] for earlier, slots in pairs]
        self.moved_from = remaining
        self.modes[:, at.FITTED], self.tally["dense_inside"] = 0, math.inf

    def _drop(self, doomed: NDArray[np.bool_]) -> None:
        values = self.cells.values[doomed]
        if size := float(np.linalg.norm(values)):
            self.lost += size
            self.sketch.add_cells(np.column_stack(self.cells.coords())[doomed], values)
        self.keep(~doomed)

    def shrink(self) -> None:
        """Drop the smallest cells, the oldest first among equals, until there is room to grow."""
        self.merge_terms()
        while len(self.cells) and self.over(0.75):
            sizes = np.abs(self.cells.values)
            count = max(1, int(len(sizes) * max(0.1, 1 - 0.7 * self.memory / self.nbytes)))
            cutoff = np.partition(sizes, count - 1)[count - 1]
            doomed = sizes < cutoff
            doomed[np.flatnonzero(sizes == cutoff)[: count - doomed.sum()]] = True
            self._drop(doomed)

    def prune(self, error2: float) -> None:
        """Drop the cells that are negligible beside `error2`, once they are a quarter of all."""
        values = self.cells.values
        if len(values) >= _FEWEST_PRUNED:
            cutoff = _FADED * math.sqrt(error2 / len(values))
            if 4 * _count_within(values, cutoff) >= len(values):
                self._drop(np.abs(values) <= cutoff)

    # Saving

    def to_state(self) -> dict[str, Any]:
        cells = self.cells
        return {
            "ids": cells.numbers(),
            "cell_slots": cells.places,
            "cell_weights": cells.weights[: at.PENDING, : len(cells)],
            "dense_core": self.dense.core,
            "dense_factors": self.dense.factors,
            "dense_slots": self.dense_slots,
            "terms": self.terms,
            "lost": self.lost,
            "truncated2": self.truncated2,
            "sketch": self._sketch and self._sketch.counters,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take a saved state, checking every index that a kernel will trust."""
        ids = [np.ascontiguousarray(numbers, np.int64) for numbers in state["ids"]]
        counts, places = [len(numbers) for numbers in ids], state["cell_slots"]
        if (
            [numbers.ndim for numbers in ids] != [1] * len(self.modes)
            or any(((numbers < 0) | (numbers > at.MAX_ID)).any() for numbers in ids)
            or not ((places >= 0) & (places < counts)).all()
        ):
            raise ValueError("its tables disagree")
        self.cells.assign(ids, places, state["cell_weights"])
        if self.modes[:, at.SLOTS].tolist() != counts:
            raise ValueError("an id is repeated")
        self.dense = DensePart(state["dense_core"], list(state["dense_factors"]))
        self.dense_slots, self.terms = list(state["dense_slots"]), list(state["terms"])
        self.lost, self.truncated2 = float(state["lost"]), float(state["truncated2"])
        self._sketch = None if state["sketch"] is None else Sketch(state["sketch"])
