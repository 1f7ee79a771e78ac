"""The temporal factor, which gains a row with every slice."""

import numpy as np

from thinstream.algebra.arrays import Floats


class Timeline:
    """The rows of slices `first` to `end - 1`. Past `limit` rows, the oldest are dropped."""

    def __init__(self, rank: int, limit: int | None, first: int = 0) -> None:
        self.limit, self.end = limit, first
        self._buffer, self._used = np.empty((16, rank)), 0

    @property
    def rows(self) -> Floats:
        """A view of the rows kept."""
        return self._buffer[max(0, self._used - (self.limit or self._used)) : self._used]

    @property
    def first(self) -> int:
        return self.end - len(self.rows)

    def append(self, row: Floats | float) -> None:
        if self._used == len(self._buffer):
            kept = self.rows
            self._buffer, self._used = np.concatenate([kept, np.empty_like(kept)]), len(kept)
        self._buffer[self._used] = row
        self._used += 1
        self.end += 1

    def extend(self, rows: Floats) -> None:
        self._buffer = np.concatenate([self.rows, rows, self._buffer[:1]])
        self._used = len(self._buffer) - 1
        self.end += len(rows)
