"""The temporal factor, which gains a row with every slice."""

import math

import numpy as np

from thinstream.algebra.arrays import Floats


class Timeline:
    """The rows of slices `first` to `end - 1`. Past `limit` rows, the oldest are dropped."""

    def __init__(self, rank: int, limit: int | None) -> None:
        self.limit, self.end = limit, 0
        self._buffer, self._used = np.empty((16, rank + 1)), 0

    @property
    def rows(self) -> Floats:
        """A view of the rows kept."""
        return self._kept[:, :-1]

    @property
    def misfits(self) -> Floats:
        """What the solver reported for each of these rows, or NaN."""
        return self._kept[:, -1]

    @property
    def first(self) -> int:
        return self.end - len(self._kept)

    @property
    def _kept(self) -> Floats:
        return self._buffer[max(0, self._used - (self.limit or self._used)) : self._used]

    def append(self, row: Floats | float, misfit: float = math.nan) -> None:
        if self._used == len(self._buffer):
            kept = self._kept
            self._buffer, self._used = np.concatenate([kept, np.empty_like(kept)]), len(kept)
        self._buffer[self._used, :-1], self._buffer[self._used, -1] = row, misfit
        self._used += 1
        self.end += 1

    def extend(self, rows: Floats, misfits: Floats | float = math.nan) -> None:
        added = np.column_stack([rows, np.broadcast_to(misfits, len(rows))])
        self._buffer = np.concatenate([self._kept, added, self._buffer[:1]])
        self._used = len(self._buffer) - 1
        self.end += len(rows)
