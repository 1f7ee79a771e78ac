"""The retained cells: a sparse tensor in hash tables, which grow and shrink."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Integers
from thinstream.tracking import kernels, tables
from thinstream.tracking import layout as at

MAX_CELLS = 2**29  # cell numbers and slots are 32-bit
_ROOM = kernels.BLOCK


def _capacity(count: int) -> int:
    """A power of two with room for `count` entries and a block of new ones."""
    return 1 << (count + _ROOM).bit_length()


class Cells:
    """Owns the tables that `kernels.absorb` fills.

    Cells and slots keep their order of arrival, so no result depends on a table's capacity.
    """

    def __init__(self, tally: Any, modes: Integers) -> None:
        self.tally, self.modes = tally, modes
        order = len(modes)
        self.assign([np.empty(0, np.int64)] * order, np.empty((0, order)), np.empty((2, 0)))

    def __len__(self) -> int:
        return int(self.tally["cells"])

    @property
    def values(self) -> NDArray[np.float64]:
        return self.weights[at.VALUE, : len(self)]

    @property
    def places(self) -> NDArray[np.int32]:
        """(cells, order) slots."""
        return self.slots[: len(self)]

    def numbers(self) -> list[NDArray[np.int64]]:
        """For each mode, the id in each slot."""
        ends, ordered = np.cumsum(self.modes[:, at.SLOTS]), np.empty(self.tally["ids"], np.int64)
        tables.list_ids(self.ids, ends - self.modes[:, at.SLOTS], ordered)
        return np.split(ordered, ends[:-1])

    def coords(self) -> list[Integers]:
        """For each mode, the id of each cell."""
        return [ids[slots] for ids, slots in zip(self.numbers(), self.places.T, strict=True)]

    def claim(self, mode: int, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """The slots of these ids, new ones included."""
        if 4 * (self.tally["ids"] + len(numbers)) > len(self.ids):
            self._index_ids(self.numbers(), len(numbers))
        return tables.claim_slots(self.ids, self.modes, self.tally, mode, numbers)

    def make_room(self) -> None:
        """Enlarge whichever table is full."""
        if 4 * (self.tally["ids"] + _ROOM * len(self.modes)) > len(self.ids):
            self._index_ids(self.numbers())
        if len(self) + _ROOM > len(self.slots):
            self._index_cells(self.places, self.weights[: at.PENDING, : len(self)])

    def assign(self, numbers: list[Any], places: NDArray[Any], weights: NDArray[Any]) -> None:
        """Replace the contents: the ids by slot, and each cell's slots, value and movement."""
        self._index_ids(numbers)
        self._index_cells(places, weights)

    def keep(self, wanted: NDArray[np.bool_], pinned: list[Integers]) -> list[Integers]:
        """Drop the other cells, and the slots that no cell uses and are not `pinned`.

        Returns, for each mode, the old slots that remain.
        """
        places = self.places.compress(wanted, axis=0)
        numbers = self.numbers()
        remaining: list[Integers] = []
        for mode, column in enumerate(places.T):
            used = np.zeros(len(numbers[mode]), bool)
            used[column] = used[pinned[mode]] = True
            column[:] = (np.cumsum(used) - 1)[column]
            remaining.append(np.flatnonzero(used))
            numbers[mode] = numbers[mode][used]
        self.assign(numbers, places, self.weights[: at.PENDING, : len(self)].compress(wanted, 1))
        return remaining

    def _index_ids(self, numbers: list[Any], extra: int = 0) -> None:
        count = sum(map(len, numbers)) + extra + _ROOM * len(numbers)
        self.ids = np.full((4 * _capacity(count), 2), -1)
        self.tally["ids"] = self.modes[:, at.SLOTS] = 0
        for mode, ordered in enumerate(numbers):
            tables.claim_slots(self.ids, self.modes, self.tally, mode, ordered)

    def _index_cells(self, places: NDArray[Any], weights: NDArray[Any]) -> None:
        count = self.tally["cells"] = len(places)
        self.table = np.full(4 * _capacity(count), -1, np.int32)
        self.slots = np.empty((len(self.table) // 4, len(self.modes)), np.int32)
        self.weights = np.zeros((3, len(self.slots)))
        self.work = np.empty(
            (_ROOM + len(self.slots) // len(self.modes), len(self.modes) + 1), "u4"
        )
        self.slots[:count], self.weights[: at.PENDING, :count] = places, weights
        tables.index_cells(self.table, self.slots, count)
