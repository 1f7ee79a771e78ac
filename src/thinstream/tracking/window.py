"""Hard downdating: a log of the updates in the window, each taken back when it leaves."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import Events
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.compiling import kernel
from thinstream.errors import InputError
from thinstream.tracking import layout as at
from thinstream.tracking.changes import Block, Cells, Change, Terms, check_events
from thinstream.tracking.dense import renumber
from thinstream.tracking.retained import Retained
from thinstream.tracking.tracker import Tracker

_CANCELLATION = 1e4  # taking back a value this far above the norm leaves too few digits


class Window:
    """Keeps a tracker's A equal to the sum of the updates whose key is within `length` of the last.

    The key is the time or, if `counts`, the number of arrival. The log has a row a cell, sorted by
    key. A dense or low-rank update has one row, whose first id is minus its number in `wholes`.
    """

    _rows: NDArray[Any]
    _views: tuple[Floats, Integers]  # of `_rows`, for `_slide`
    _start: int
    _end: int

    def __init__(self, order: int, length: float, counts: bool, memory: int) -> None:
        self.order, self.length, self.counts, self.memory = order, length, counts, memory
        fields = [("key", "f8"), ("time", "f8"), ("value", "f8"), ("coords", "i8", (order,))]
        self._assign(np.empty(0, fields))
        self.wholes: dict[int, Block | Terms] = {}
        self.last = 0.0 if counts else -math.inf
        self.expired, self.expired_peak = 0, 0.0  # since the tracker was last built from the log

    @property
    def log(self) -> NDArray[Any]:
        return self._rows[self._start : self._end]

    @property
    def nbytes(self) -> int:
        return 2 * self.log.nbytes + sum(map(_nbytes, self.wholes.values()))

    def add_events(self, tracker: Tracker, coords: Integers, values: Floats, times: Floats) -> None:
        """Empty `values` are ones, and empty `times` are ticks."""
        now = tracker.now if tracker.now > -math.inf else 0.0
        rows = self._end - self._start + len(coords)
        if not self.wholes and 2 * rows * self._rows.itemsize + tracker.nbytes <= self.memory:
            ends, clock = (self._start, self._end), (now, self.last, float(self.length))
            last, peak, change = _slide(
                *self._views, ends, clock, self.counts, coords, values, times
            )
            if (old := len(change[1]) - len(coords)) >= 0:
                self._start, self._end, self.last = self._start + old, self._end + len(coords), last
                self._follow(tracker, change, old, peak)
                return
        check_events(
            Events(coords, *(part if len(part) else None for part in (values, times))), self.order
        )
        steps = np.arange(1.0, len(coords) + 1)
        times = times if len(times) else steps + now
        keys = self.last + steps if self.counts else times
        self._add(tracker, self._new_rows(keys, times, values if len(values) else 1.0, coords))

    def add(self, tracker: Tracker, change: Change, time: float) -> None:
        """Add an update that counts as one event."""
        key = self.last + 1 if self.counts else time
        if not isinstance(change, Cells):
            rows = self._new_rows(key, time, change.peak, np.zeros((1, self.order), np.int64))
            self._add(tracker, rows, _moved(change, [None] * self.order))
        elif len(change.coords):
            self._add(tracker, self._new_rows(key, time, change.values, change.coords))
        else:  # an array of zeros is an event, and a batch of no events is none
            self.last = max(self.last, key) if change.shape or not self.counts else self.last
            self._advance(tracker, self._rows[:0])
        tracker.extend(change.shape, time)

    def _new_rows(self, keys: Any, times: Any, values: Any, coords: Integers) -> NDArray[Any]:
        rows: Any = np.empty(len(coords), self._rows.dtype)
        rows["key"], rows["time"], rows["value"], rows["coords"] = keys, times, values, coords
        return rows

    def _add(
        self, tracker: Tracker, rows: NDArray[Any], whole: Block | Terms | None = None
    ) -> None:
        last = max(self.last, float(rows["key"].max()))
        inside = last - rows["key"] < self.length
        kept = rows if inside.all() else rows[inside]
        growth = 0
        if whole is not None and len(kept):
            old = self.log[: self._count_expired(last)]["coords"][:, 0]
            growth = _nbytes(whole) - sum(_nbytes(self.wholes[-n]) for n in old[old < 0].tolist())
        self.require_room(tracker, len(kept) - self._count_expired(last), growth)
        self.last = last
        if whole is not None and len(kept):
            kept["coords"][0, 0] = -self._store(whole)
        self._advance(tracker, kept)
        if kept is not rows:
            tracker.extend(tuple(rows["coords"].max(axis=0) + 1), rows["time"].max())

    def require_room(self, tracker: Tracker, rows: int, extra: int = 0) -> None:
        growth = 2 * rows * self._rows.itemsize + extra
        if growth > 0 and (needed := self.nbytes + growth + tracker.nbytes) > self.memory:
            raise InputError(
                f"the window needs over {needed / 1e6:,.1f}MB, and memory is "
                f"{self.memory / 1e6:,.1f}MB: give more memory or a shorter window"
            )

    def _store(self, whole: Block | Terms) -> int:
        number = max(self.wholes, default=0) + 1
        self.wholes[number] = whole
        return number

    def _count_expired(self, last: float) -> int:
        # Bisection by hand, as searchsorted would copy the whole strided column.
        keys, low, high = self._rows["key"], self._start, self._start
        while high < self._end and last - keys[high] >= self.length:
            low, high = high + 1, high + (high - self._start) + 1
        found = last - keys[low : min(high, self._end)] >= self.length
        return low - self._start + int(np.count_nonzero(found))

    def _advance(self, tracker: Tracker, new: NDArray[Any]) -> None:
        """Log the `new` rows, and bring the tracker up to date."""
        old = self.log[: self._count_expired(self.last)].copy()
        self._start += len(old)
        self._insert(new)
        peak = float(np.abs(old["value"]).max(initial=0))
        self._follow(tracker, _columns(new, old), len(old), peak)
        for number in old["coords"][old["coords"][:, 0] < 0, 0].tolist() if self.wholes else ():
            del self.wholes[-number]

    def _follow(self, tracker: Tracker, change: Any, expired: int, peak: float) -> None:
        self.expired, self.expired_peak = self.expired + expired, max(self.expired_peak, peak)
        exact = isinstance(tracker, Retained)
        # Sums of floats do not cancel exactly, so the default rule starts over once a window.
        if not (anew := exact and self.expired > max(self._end - self._start, 256)):
            self._send(tracker, change)
            anew = exact and expired > 0 and self.expired_peak > _CANCELLATION * tracker.norm()
        if anew:
            self.expired, self.expired_peak = 0, 0.0
            self._send(tracker, _columns(self.log, self.log[:0]), anew=True)

    def _send(self, tracker: Tracker, columns: Any, anew: bool = False) -> None:
        together: AbstractContextManager[None] = nullcontext()
        if isinstance(tracker, Retained) and (anew or self.wholes):
            together = tracker.together(anew)
        with together:
            if self.wholes:
                whole = columns[0][:, 0] < 0
                for coords, sign, time in zip(*(column[whole] for column in columns), strict=True):
                    self.wholes[-coords[0]].add_to(tracker, time, math.copysign(1, sign))
                columns = [column[~whole] for column in columns]
            if len(columns[0]):
                tracker.add_events(*map(np.ascontiguousarray, columns))

    def _insert(self, new: NDArray[Any]) -> None:
        if self._end + len(new) > len(self._rows):
            self._assign(self.log, len(new))
        start, self._end = self._end, self._end + len(new)
        self._rows[start : self._end] = new
        keys = self._rows["key"]
        tail = keys[max(start - 1, self._start) : self._end]
        if (tail[1:] < tail[:-1]).any():  # late events: sort only as far back as they reach
            earliest, reach = tail.min(), 1
            while start - reach > self._start and keys[start - reach] > earliest:
                reach *= 2
            rows = self._rows[max(start - reach, self._start) : self._end]
            rows[:] = rows[np.argsort(rows["key"], kind="stable")]

    def _assign(self, log: NDArray[Any], room: int = 0) -> None:
        self._rows = np.empty((len(log) + room) * 3 // 2, log.dtype)
        self._rows[: len(log)] = log
        self._start, self._end = 0, len(log)
        table = self._rows.view(np.int64).reshape(-1, 3 + self.order)
        self._views = table.view(float), table

    def held(self, mode: int) -> Integers:
        ids = self.log["coords"]
        size = max((whole.shape[mode] for whole in self.wholes.values()), default=0)
        return np.concatenate([ids[ids[:, 0] >= 0, mode], np.arange(size)])

    def forget(self, mode: int, ids: Integers) -> None:
        coords = self.log["coords"]
        self._assign(self.log[(coords[:, 0] < 0) | ~np.isin(coords[:, mode], ids)])
        for whole in self.wholes.values():
            rows = (
                whole.array.swapaxes(0, mode) if isinstance(whole, Block) else whole.factors[mode]
            )
            rows[ids[ids < len(rows)]] = 0

    def add_shard(self, other: Window, ids: list[Integers | None]) -> None:
        """Join the logs. `expire` must follow."""
        log = other.log.copy()
        coords = log["coords"]
        cells = coords[:, 0] >= 0
        for mode, new in enumerate(ids):
            if new is not None:
                coords[cells, mode] = new[coords[cells, mode]]
        for row in np.flatnonzero(~cells):
            coords[row, 0] = -self._store(_moved(other.wholes[-coords[row, 0]], ids))
        if self.counts:  # arrivals are numbered again, by time
            log["key"] += self.last
        log = np.concatenate([self.log, log])
        log = log[np.argsort(log["time"], kind="stable")]
        if self.counts:
            log["key"] = np.cumsum(np.diff(log["key"], prepend=-1) != 0)
        self.last = float(log["key"].max(initial=0)) if self.counts else max(self.last, other.last)
        self.expired += other.expired
        self.expired_peak = max(self.expired_peak, other.expired_peak)
        self._assign(log)

    def expire(self, tracker: Tracker) -> None:
        self._advance(tracker, self._rows[:0])

    def to_state(self) -> dict[str, Any]:
        columns = {name: self.log[name] for name in self._rows.dtype.names or ()}
        return columns | {
            "wholes": [[number, *whole] for number, whole in self.wholes.items()],
            "counters": [self.last, self.expired, self.expired_peak],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._assign(self._new_rows(*(state[name] for name in ("key", "time", "value", "coords"))))
        self.last, self.expired, self.expired_peak = state["counters"]
        for number, part, peak in state["wholes"]:
            whole = Terms(part, peak) if isinstance(part, list) else Block(part, peak)
            self.wholes[number] = _moved(whole, [None] * self.order)
        ids = self.log["coords"]
        if sorted(-ids[ids < 0]) != sorted(self.wholes) or ids.max(initial=0) > at.MAX_ID:
            raise ValueError("its window's log has an invalid id")


@kernel()
def _slide(
    floats: Array, integers: Array, ends: Any, clock: Any, counts: bool, coords: Array,
    values: Array, times: Array,
) -> tuple[float, float, Any]:  # fmt: skip
    """The usual step: valid events in order, within the window, for which the log has room.

    The first two arrays view the log's rows. Returns the last key, the largest value that has left,
    and the `_columns` of the change; these are empty if the step is not the usual one.
    """
    (start, end), (now, last, length), (count, order) = ends, clock, coords.shape
    usual = end + count <= len(floats) and order == floats.shape[1] - 3
    for row in range(count * usual):
        time = times[row] if len(times) else now + (row + 1)
        key, value = clock[1] + (row + 1) if counts else time, values[row] if len(values) else 1.0
        usual &= key >= last and math.isfinite(time) and abs(value) <= at.MAX_VALUE
        floats[end + row, 0], floats[end + row, 1], floats[end + row, 2] = key, time, value
        for mode in range(order):
            integers[end + row, 3 + mode] = coords[row, mode]
            usual &= 0 <= coords[row, mode] <= at.MAX_ID
        last = key
    old, peak = 0, 0.0
    usual = usual and last - floats[end, 0] < length
    while usual and last - floats[start + old, 0] >= length:
        old, peak = old + 1, max(peak, abs(floats[start + old, 2]))
    size = (count + old) * usual
    cells, signed, dated = np.empty((size, order), np.int64), np.empty(size), np.empty(size)
    for index in range(size):
        row, sign = (end + index, 1) if index < count else (start + index - count, -1)
        dated[index], signed[index] = floats[row, 1], sign * floats[row, 2]
        for mode in range(order):
            cells[index, mode] = integers[row, 3 + mode]
    return last, peak, (cells, signed, dated)


def _columns(new: NDArray[Any], old: NDArray[Any]) -> list[NDArray[Any]]:
    """The coordinates, values and times that add the `new` rows and take back the `old`."""
    columns = [np.concatenate([new[name], old[name]]) for name in ("coords", "value", "time")]
    columns[1][len(new) :] *= -1
    return columns


def _nbytes(whole: Block | Terms) -> int:
    return whole.array.nbytes if isinstance(whole, Block) else sum(f.nbytes for f in whole.factors)


def _moved(whole: Block | Terms, ids: list[Integers | None]) -> Block | Terms:
    """A copy, with new ids where they are given."""
    if isinstance(whole, Terms):
        pairs = zip(whole.factors, ids, strict=True)
        return Terms([renumber(factor, 0, new).copy() for factor, new in pairs], whole.peak)
    array = whole.array.copy()
    for mode, new in enumerate(ids):
        array = renumber(array, mode, new)
    return Block(array, whole.peak)
