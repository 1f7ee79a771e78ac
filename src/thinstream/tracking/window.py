"""Hard downdating: a log of the updates in the window, each taken back when it leaves."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats, Integers
from thinstream.errors import InputError
from thinstream.tracking import layout as at
from thinstream.tracking.changes import Block, Cells, Change, Terms
from thinstream.tracking.dense import renumber
from thinstream.tracking.retained import Retained
from thinstream.tracking.tracker import Tracker

_CANCELLATION = 1e4  # taking back a value this far above the norm leaves too few digits


class Window:
    """Keeps a tracker's A equal to the sum of the updates whose key is within `length` of the last.

    The key is the time or, if `counts`, the number of arrival. The log has a row a cell, sorted by
    key. A dense or low-rank update has one row, whose first id is minus its number in `wholes`.
    """

    def __init__(self, order: int, length: float, counts: bool, memory: int) -> None:
        self.order, self.length, self.counts, self.memory = order, length, counts, memory
        fields = [("key", "f8"), ("time", "f8"), ("value", "f8"), ("coords", "i8", (order,))]
        self._rows = np.empty(0, fields)
        self._start = self._end = 0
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
        """Add checked events. Empty `values` are ones, and empty `times` are ticks."""
        steps = np.arange(1.0, len(coords) + 1)
        if not len(times):
            times = steps + (tracker.now if tracker.now > -math.inf else 0.0)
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
        elif time > tracker.now:
            self.last = key
            self._advance(tracker, self._rows[:0])
        tracker.extend(change.shape, time)

    def _new_rows(self, keys: Any, times: Any, values: Any, coords: Integers) -> NDArray[Any]:
        rows = np.empty(len(coords), self._rows.dtype)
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
        self.expired += len(old)
        self.expired_peak = max(self.expired_peak, float(np.abs(old["value"]).max(initial=0)))
        exact = isinstance(tracker, Retained)
        # Sums of floats do not cancel exactly, so the default rule starts over once a window.
        if not (anew := exact and self.expired > max(len(self.log), 256)):
            self._send(tracker, new, old)
            anew = exact and len(old) > 0 and self.expired_peak > _CANCELLATION * tracker.norm()
        for number in old["coords"][old["coords"][:, 0] < 0, 0].tolist() if self.wholes else ():
            del self.wholes[-number]
        if anew:
            self.expired, self.expired_peak = 0, 0.0
            self._send(tracker, self.log, old[:0], anew=True)

    def _send(self, tracker: Tracker, new: Any, old: Any, anew: bool = False) -> None:
        columns = [np.concatenate([new[name], old[name]]) for name in ("coords", "value", "time")]
        columns[1][len(new) :] *= -1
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
