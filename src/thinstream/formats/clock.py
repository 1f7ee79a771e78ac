"""Rows whose time would harm a model are refused: wild ones, and those of closed slices."""

import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats
from thinstream.formats.buffers import to_numpy
from thinstream.formats.parts import Pause, Piece
from thinstream.formats.schema import Schema
from thinstream.formats.times import bin_labels, time_text

_GROUP = 64  # rows, whose median no run of half as many wild times can move
_FAR_BEHIND = 100  # rows in a row

Pieces = Iterator[Piece | Pause]


class Clock(NamedTuple):
    """What the model's clock asks of the times to come."""

    horizon: float | None = None  # a leap that would wipe the model out
    latest: float = -math.inf
    first_slice: float = -math.inf  # that is not closed

    @classmethod
    def under(cls, half_life: float | None, window: float | None, now: float | None) -> Clock:
        horizon = min(filter(None, [10 * (half_life or 0), window]), default=None)
        return cls(horizon, -math.inf if now is None else now)


def wild_times(times: Floats, latest: float, horizon: float, seen: int) -> NDArray[np.bool_]:
    """Which times leap past the clock by `horizon`, only for most later rows to come back.

    The result ends before the first leap that has not come back. A leap must also dwarf the usual
    step, which is long where rows are in no order, and a run of them be short beside the rest:
    those here and the `seen` before, whose clock is `latest`.
    """
    if not (np.diff(times) < -horizon).any():  # nothing comes back, so only the end is in doubt
        skipped = max(len(times) - 2 * _GROUP, 0)
        latest = float(times[:skipped].max(initial=latest))
        leaps = np.flatnonzero(times[skipped:] > _ceiling(times[skipped:], latest) + horizon)
        return np.zeros(skipped + leaps[0] if len(leaps) else len(times), np.bool_)
    high = times > _ceiling(times, latest) + horizon
    rows = np.flatnonzero(high)
    highs_after = np.arange(len(rows))[::-1]
    doubtful = rows[len(times) - 1 - rows - highs_after < np.maximum(highs_after, 1)]
    end = doubtful[0] if len(doubtful) else len(times)
    others = times[~high]
    longest = np.diff(np.flatnonzero(np.concatenate([[True], ~high[:end], [True]]))).max() - 1
    if longest > 1 + (seen + len(others)) // 4:
        return np.zeros(end, np.bool_)
    step = np.abs(np.diff(others)).mean() if len(others) > 1 else 0
    least = others.max(initial=latest) + max(horizon, 100 * longest * step)
    return np.asarray(times[:end] > least)


def _ceiling(times: Floats, latest: float) -> float:
    """A time that the clock surely reaches: the highest median of a group of rows."""
    size = _GROUP if latest > -math.inf else min(_GROUP, len(times))
    groups, middle = times[: len(times) // size * size].reshape(-1, size), (size - 1) // 2
    return float(np.partition(groups, middle)[:, middle].max(initial=latest))


class Guard:
    """Refuses wild times. Rows from a leap on wait for those that show if the clock came back."""

    def __init__(
        self, schema: Schema, clock: Clock, seen: int, remark: Callable[[str], None]
    ) -> None:
        self.schema, self.clock, self.seen, self.remark = schema, clock, seen, remark
        self.latest, self.held = clock.latest, list[Piece]()
        self._live = self._dated = False
        self._arrived, self._idle, self._behind = time.monotonic(), 0.0, 0.0

    def checked(self, pieces: Pieces) -> Pieces:
        for piece in pieces:
            if isinstance(piece, Pause):
                self._live = piece is Pause.LIVE
                yield from self.released(waiting=1)
                yield piece
                continue
            self.held.append(piece)
            if piece.rows.size:
                now, self._dated = time.monotonic(), piece.rows.dated
                self._idle, self._arrived = now - self._arrived, now
            yield from self.released(waiting=math.inf)
        yield from self.released(waiting=0)

    def released(self, waiting: float) -> Iterator[Piece]:
        """The rows that are settled. A leap is believed if over `waiting` rows would wait."""
        wild = self._judged(waiting)
        while self.held and (piece := self.held[0]).rows.size <= len(wild):
            del self.held[0]
            yield self._without(piece, wild[: piece.rows.size])
            wild = wild[piece.rows.size :]
        if self.held and (count := piece.chunk.row_number(len(wild))):
            head, self.held[0] = piece.split(count)
            yield self._without(head, wild)

    def _judged(self, waiting: float) -> NDArray[np.bool_]:
        parts = [_times(piece) for piece in self.held if piece.rows.size]
        times, wild = np.concatenate([[], *parts]), np.zeros(0, np.bool_)
        if self.latest == -math.inf and len(times) < 3 * _GROUP and waiting == math.inf:
            return wild  # there is no clock yet to set these beside
        horizon = self._horizon()
        while len(rest := times[len(wild) :]):
            found = wild_times(rest, self.latest, horizon, self.seen)
            wild = np.concatenate([wild, found])
            self._advance(rest[: len(found)][~found], horizon)
            if len(times) - len(wild) <= waiting:
                break
            leap = times[len(wild)]
            if waiting and self._dated and self.latest <= time.time() < leap - horizon:
                break  # a date in the future is worth waiting out
            self.latest = leap
        return wild

    def _horizon(self) -> float:
        horizon = self.clock.horizon or math.inf
        if step := self.schema.step:  # in a live feed, any leap closes slices
            horizon = step.length * (self.schema.late_slices + 1 if self._live else 100)
        return horizon + self._idle * (self._live and self._dated)  # the wall clock went on too

    def _advance(self, times: Floats, horizon: float) -> None:
        """A run of wild times that is too long passes for a gap, and must not do so in silence."""
        self.latest, self.seen = float(times.max(initial=self.latest)), self.seen + len(times)
        if (times[-_FAR_BEHIND:] < self.latest - horizon).all():
            self._behind += len(times)
        elif self._behind > -math.inf:
            self._behind = 0
        if self._behind >= _FAR_BEHIND and not self.schema.step:
            self._behind = -math.inf  # once a run
            then, now = (time_text(value, self._dated) for value in (times[-1], self.latest))
            self.remark(f"warning: rows of {then} count for next to nothing after one of {now}")

    def _without(self, piece: Piece, wild: NDArray[np.bool_]) -> Piece:
        if not len(rows := np.flatnonzero(wild)):
            return piece
        texts = (time_text(value, piece.rows.dated) for value in _times(piece)[rows].tolist())
        reasons = (f"{text} is far ahead of the rows around it" for text in texts)
        return piece.refusing(rows, self.schema.time, reasons)


def without_late_rows(pieces: Pieces, schema: Schema, first: float) -> Pieces:
    """A slice that the model has taken cannot be taken again. It has those before `first`."""
    step, late, closed, live = schema.step, schema.late_slices, first, False
    assert step is not None
    for piece in pieces:
        if isinstance(piece, Pause):
            live = piece is Pause.LIVE
            yield piece
            continue
        if piece.entry.unfinished:
            piece = piece.again(piece.entry.unfinished[1])
        if piece.rows.size:
            slices = to_numpy(piece.rows.table["slice"])
            limits = np.maximum(np.maximum.accumulate(slices) - late, closed) if live else first
            closed = max(closed, slices.max() - late)
            if (rows := np.flatnonzero(slices < limits)).size:
                reasons = (
                    f"its slice, {name}, is closed (--lateness keeps slices open for longer)"
                    for name in bin_labels(slices[rows], step, piece.rows.dated)
                )
                piece = piece.refusing(rows, schema.time, reasons)
        yield piece


def _times(piece: Piece) -> Floats:
    return to_numpy(piece.rows.table["time"])
