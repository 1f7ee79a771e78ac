"""A stream's past, in a fixed amount of memory: a sample of its rows, and its error over time."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Integers
from thinstream.formats.rows import Rows

if TYPE_CHECKING:
    from thinstream.streams.stream import Stream

MOST_ROWS = 8192
_MOST_ERRORS = 512
_MOST_OPEN = 1024  # slices that wait for late rows, and are not yet the model's


def _scatter(numbers: Any) -> Any:
    """Fixed numbers that look random, so that a sample does not beat with periodic data."""
    return (numbers * (numbers + 40_503) * 2_654_435_761 >> 20) & 0xFFFFFFFFFF


class Activity:
    """`sample` has one row from each run of `stride`: its time, its weight and its ids.

    `errors` has pairs of a time and the model's error. A row's time is its number if it has none.
    A CP model has a past of its own, so it gets only `volumes`: each slice's sum of magnitudes,
    from the slice `first`.
    """

    def __init__(self) -> None:
        self.stride, self.next_error = 1, 0
        self.first: int | None = None
        self.errors: list[list[float]] = []
        self.volumes = np.zeros(0)
        self._parts: list[NDArray[np.float64]] = []

    @property
    def sample(self) -> NDArray[np.float64]:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0] if self._parts else np.empty((0, 2))

    def add(self, stream: Stream, rows: Rows, coords: Integers) -> None:
        """Note `rows`, which the stream has just taken."""
        if stream.slicer:
            self._add_volumes(stream, rows)
            return
        start = stream.rows - rows.size
        while stream.rows > MOST_ROWS * self.stride:
            pairs = np.arange(len(self.sample) // 2)
            self._parts = [self.sample[2 * pairs + _scatter(pairs) % 2]] if len(pairs) else []
            self.stride *= 2
        if len(chosen := self._chosen(start, stream.rows)):
            times, weights = (_picked(rows, name, chosen) for name in ("time", "weight"))
            part = np.empty((len(chosen), 2 + coords.shape[1]))
            part[:, 0] = start + chosen + 1 if times is None else times
            part[:, 1], part[:, 2:] = 1 if weights is None else weights, coords[chosen]
            self._parts.append(part)
        if stream.rows >= self.next_error:
            self.errors.append([stream.model.now, stream.model.error_estimate])
            if len(self.errors) == _MOST_ERRORS:
                del self.errors[::2]
            self.next_error = stream.rows + stream.rows // _MOST_ERRORS * 2

    def _chosen(self, start: int, stop: int) -> Any:
        """Which of these rows are in the sample, counted from `start`."""
        first, last = start // self.stride, (stop - 1) // self.stride
        if first == last:  # as with a row at a time, where arrays would take most of the time
            row = first * self.stride + _scatter(first) % self.stride
            return np.array([row - start]) if start <= row < stop else ()
        runs = np.arange(first, last + 1)
        rows = runs * self.stride + _scatter(runs) % self.stride
        return rows[(rows >= start) & (rows < stop)] - start

    def _add_volumes(self, stream: Stream, rows: Rows) -> None:
        slices, weights = rows.numbers("slice"), rows.numbers("weight")
        if slices is None:
            slices = np.full(rows.size, len(stream.model) - 1)
        if not rows.size:
            return
        low = int(slices.min())
        sums = np.bincount(slices - low, None if weights is None else np.abs(weights))
        first = low if self.first is None else self.first
        before, after = first - low, low + len(sums) - first - len(self.volumes)
        if before > 0 or after > 0:  # it grows by a quarter, so that a slice costs O(1)
            after = after + len(self.volumes) // 4 if after > 0 else 0
            self.volumes = np.pad(self.volumes, (max(before, 0), after))
        self.first = min(first, low)
        self.volumes[low - self.first :][: len(sums)] += sums
        limit = stream.model.max_rows
        if limit and low - self.first > 4 * limit + _MOST_OPEN:
            excess = low - self.first - limit - _MOST_OPEN
            self.volumes, self.first = self.volumes[excess:].copy(), self.first + excess

    def volumes_of(self, numbers: NDArray[np.int64]) -> NDArray[np.float64]:
        """The sum of magnitudes in each of these slices."""
        places = numbers - (self.first or 0)
        known = (places >= 0) & (places < len(self.volumes))
        return np.append(self.volumes, 0)[np.where(known, places, -1)]

    def forget(self, mode: int, ids: Integers) -> None:
        """These ids will mean other labels, so sampled rows with them get -1."""
        if len(self.sample):
            column = self.sample[:, 2 + mode]
            column[np.isin(column, ids)] = -1

    def to_state(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "next_error": self.next_error,
            "first": self.first,
            "errors": np.reshape(self.errors, (-1, 2)),
            "volumes": np.trim_zeros(self.volumes, "b").copy(),
            "sample": self.sample.copy(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        activity = cls()
        activity.stride, activity.next_error = max(int(state["stride"]), 1), state["next_error"]
        activity.first, activity.volumes = state["first"], state["volumes"].copy()
        activity.errors = state["errors"].tolist()
        activity._parts = [state["sample"].copy()] if len(state["sample"]) else []
        return activity


def _picked(rows: Rows, name: str, chosen: NDArray[np.int64]) -> NDArray[np.float64] | None:
    return None if (numbers := rows.numbers(name)) is None else numbers[chosen]
