"""Files of events, read one after another into parts that a model can take."""

import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from threading import Event
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thinstream.errors import InputError
from thinstream.formats.buffers import relabelled, to_numpy, with_default
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.ledger import Ledger, Recogniser, Unseen
from thinstream.formats.outputs import Path
from thinstream.formats.parts import Part, Piece
from thinstream.formats.readers import file_chunks, read_chunks
from thinstream.formats.rows import Rows, Unsettled, plain, to_rows
from thinstream.formats.schema import Schema
from thinstream.formats.sources import STANDARD_INPUT, Input, can_be_read_twice, rotated, sources
from thinstream.formats.spelling import Spelling, Witnesses
from thinstream.formats.times import bin_labels, time_text, wild_times

_SLOW_ROWS = 10_000  # between two pauses of a pipe
_LONG_PAUSES = 25


class Pause(Enum):
    """Nothing has come for a moment, so the rows at hand should not wait for a full batch."""

    SHORT = "the input may be a finite one that is slow"
    LIVE = "the input is a live feed, so rows cannot wait to be sorted either"


class Clock(NamedTuple):
    """What the model's clock asks of the times to come."""

    horizon: float | None = None  # a leap that would wipe the model out
    latest: float = -math.inf
    first_slice: float = -math.inf  # that is not closed

    @classmethod
    def under(cls, half_life: float | None, window: float | None, now: float | None) -> Clock:
        horizon = min(filter(None, [10 * (half_life or 0), window]), default=None)
        return cls(horizon, -math.inf if now is None else now)


class EventFiles:
    """The rows of some files that a `ledger` lacks, in order. The last file can be followed."""

    def __init__(
        self,
        paths: Sequence[Path],
        schema: Schema,
        options: ReadOptions | None = None,
        clock: Clock | None = None,
        ledger: Ledger | None = None,
        *,
        resume: bool = False,
        follow: bool = False,
        tolerant: bool = False,  # of bad rows, which otherwise end the reading
    ) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self.schema, self.options, self.clock = schema, options or ReadOptions(), clock or Clock()
        self.follow, self.tolerant, self.live = follow, tolerant, False
        ledger = ledger or Ledger()
        self.known = Recogniser(ledger, resume)
        self.stop = Event()
        self.numbered = False  # whether rows get the column "row", which counts on from `skipped`
        self.skipped = self.rows_read = ledger.rows
        self._sizes = [0 if p == STANDARD_INPUT else os.stat(p).st_size for p in self.paths]
        self.rereadable = all(map(can_be_read_twice, self.paths))
        self.total_bytes = sum(self._sizes) if self.rereadable and not follow else None
        self.bytes_read = 0
        saved = ledger.notes.get("spellings") or [{}] * len(schema.columns)
        self.spellings = {n: Spelling(**s) for n, s in zip(schema.columns, saved, strict=True)}
        self.first_slice_left = -math.inf  # of the rows after a bad one that ended the reading

    def __iter__(self) -> Iterator[Part | Pause]:
        pieces = self._timed(self._pieces())
        if self.schema.time and (self.clock.horizon or self.schema.step):
            pieces = self._without_wild_times(pieces)
        if self.schema.step:
            pieces = self._without_late_rows(pieces)
        number = self.skipped
        for piece in pieces:
            if isinstance(piece, Pause):
                yield piece
                continue
            fatal = piece.chunk.refused[0] if piece.chunk.refused and not self.tolerant else None
            if fatal:
                piece, rest = piece.split(int(piece.chunk.gaps()[0]))
            yield piece.part(number if self.numbered else None)
            number += piece.chunk.size
            if fatal:
                if self.schema.step and self.rereadable and not self.live:
                    self._look_past(piece, rest, pieces)
                raise InputError(f"{fatal}; --bad-rows FILE sets such rows aside")

    def _look_past(self, last: Piece, rest: Piece, pieces: Iterator[Piece | Pause]) -> None:
        """Slices that the rows after a bad one belong to must stay open for a resumed run."""
        with suppress(InputError):
            first = math.inf
            for rows in (last.rows.part(max(last.rows.size - 1, 0)), rest.rows):
                first = min(first, _first_slice(rows))
            for piece in pieces:
                if not isinstance(piece, Pause):
                    first = min(first, _first_slice(piece.rows))
                elif self.follow:
                    break
            self.first_slice_left = first

    # Each stage below passes pauses on.

    def _pieces(self) -> Iterator[Piece | None]:
        for index, path in enumerate(self.paths):
            if self.follow and index == len(self.paths) - 1 and can_be_read_twice(path):
                yield from self._followed(index)
            else:
                yield from self._read(Input(path, stop=self.stop), index, "unclaimed")

    def _followed(self, index: int) -> Iterator[Piece | None]:
        """For ever. What was rotated away unread, even between two runs, is read first."""
        path, before = self.paths[index], None
        while True:
            given, entry = Input(path, True, self.stop), self.known.last_named(self.paths[index])
            matches = self.known.matches
            for other in rotated(path, entry.modified) if entry else ():
                with suppress(FileNotFoundError):
                    status = os.stat(other)
                    if before and not before.truncated and os.path.samestat(status, before.status):
                        matches = -1  # it was read to its end under its old name
                    elif not os.path.samestat(status, given.status):
                        among = "known" if self.known.matches == matches else "any"
                        yield from self._read(Input(other, stop=self.stop), index, among)
            yield from self._read(given, index, "none" if before else "unclaimed")
            before = given

    def _read(self, given: Input, index: int, among: str) -> Iterator[Piece | None]:
        for source in sources(given):
            if source is None:
                yield None
                continue
            # Each table is settled by itself where it can be: one export may differ from the next.
            spellings: dict[str, Spelling] = {}
            chunks = read_chunks(source, self.schema, self.options)
            for unseen in self.known.unseen(source, chunks, among):
                self.bytes_read = sum(self._sizes[:index]) + given.position()
                yield unseen and self._parsed(unseen, spellings, given.path, index)

    def _parsed(self, unseen: Unseen, spellings: dict[str, Spelling], path: str, at: int) -> Piece:
        chunk, schema = unseen.chunk, self.schema
        if chunk is None:
            return Piece.empty(unseen.entry)
        if chunk.weight and not schema.weight and chunk.weight not in schema.columns:
            schema = replace(schema, weight=chunk.weight)
        mark = self.options.decimal or (chunk.decimal if chunk.decimal == "." else None)
        for name in schema.columns:
            spellings.setdefault(name, Spelling(decimal_comma=mark == "," if mark else None))
        columns = dict(chunk.columns)
        if self.options.missing:
            defaults = {schema.weight or "": "0"} | dict.fromkeys(
                schema.label_columns, self.options.missing
            )
            for name in defaults.keys() & columns.keys():
                columns[name] = relabelled(columns[name], partial(with_default, defaults[name]))

        def witnesses(name: str) -> Witnesses:
            return Witnesses(
                partial(self._scan, [path], name),
                self.spellings.get(name, Spelling()),
                partial(self._scan, self.paths[at + 1 :], name),
                chunk.decimal == ",",
            )

        try:
            rows, faults = to_rows(columns, schema, spellings, witnesses)
        except Unsettled as doubt:
            raise InputError(str(chunk.bad_row(*doubt.fault))) from None
        except InputError as error:
            raise InputError(
                str(error) if chunk.file in str(error) else f"{chunk.file}: {error}"
            ) from None
        found = {row: (name, reason) for row, name, reason in faults}
        for name, earlier in self.spellings.items():
            known = {
                key: value for key, value in vars(spellings[name]).items() if value is not None
            }
            self.spellings[name] = replace(earlier, **known)
        return Piece(chunk._replace(columns={}).refusing(found), rows, unseen.entry)

    def _scan(self, paths: Sequence[str], name: str) -> Iterator[pa.Array]:
        for path in filter(can_be_read_twice, paths):
            for chunk in file_chunks(path, self.schema, self.options):
                if (column := plain(chunk.columns[name])).type == pa.large_string():
                    yield column

    def _timed(self, pieces: Iterable[Piece | None]) -> Iterator[Piece | Pause]:
        """A pipe is taken for a live feed once it has trickled for a moment, or lagged for long."""
        rows, slow, pauses = None, 0, 0
        for piece in pieces:
            if piece is not None:
                rows = (rows or 0) + piece.chunk.size
                yield piece
                continue
            if rows is not None:
                rows, slow, pauses = 0, (slow + 1) * (rows < _SLOW_ROWS), pauses + 1
            self.live |= self.follow or slow > 1 or pauses > _LONG_PAUSES
            yield Pause.LIVE if self.live else Pause.SHORT

    def _without_wild_times(self, pieces: Iterator[Piece | Pause]) -> Iterator[Piece | Pause]:
        """A last row that leaps ahead waits for the next, which shows if the clock came back."""
        latest, arrived = self.clock.latest, time.monotonic()
        held: list[Piece] = []  # the row that waits, and the pieces without rows since
        try:
            for piece in pieces:
                if isinstance(piece, Pause):
                    if held and latest == -math.inf:  # the first row, with nothing to wipe out
                        latest = _times(held[0])[0]
                        yield from _emptied(held)
                    yield piece
                    continue
                if not piece.rows.size:
                    held.append(piece)
                    if not held[0].rows.size:
                        yield held.pop()
                    continue
                horizon, times = self._horizon(), _times(piece)
                if self.live and piece.rows.dated:  # the wall clock accounts for this much
                    horizon, arrived = horizon + time.monotonic() - arrived, time.monotonic()
                if held:
                    if wild_times(_times(held[0]), latest, times[:100], horizon)[0]:
                        held[0] = self._refused_as_wild(held[0], np.zeros(1, np.intp))
                    latest = _times(held[0]).max(initial=latest)
                    yield from _emptied(held)
                wild = wild_times(times, latest, times[:0], horizon)
                if wild.any():
                    piece = self._refused_as_wild(piece, np.flatnonzero(wild))
                    times = times[~wild]
                latest = times[:-1].max(initial=latest)
                if times[-1] - latest > horizon:
                    piece, last = piece.split(piece.chunk.row_number(len(times) - 1))
                    held.append(last)
                else:
                    latest = max(latest, times[-1])
                yield piece
        except Exception:
            if not self.rereadable:
                yield from held
            raise
        yield from held

    def _horizon(self) -> float:
        if step := self.schema.step:  # in a live feed, any leap closes slices
            return step.length * (self.schema.late_slices + 1 if self.live else 100)
        return self.clock.horizon or math.inf

    def _refused_as_wild(self, piece: Piece, rows: np.ndarray) -> Piece:
        texts = (time_text(value, piece.rows.dated) for value in _times(piece)[rows].tolist())
        reasons = (f"{text} is far ahead of the rows around it" for text in texts)
        return piece.refusing(rows, self.schema.time, reasons)

    def _without_late_rows(self, pieces: Iterator[Piece | Pause]) -> Iterator[Piece | Pause]:
        """A slice that the model has taken cannot be taken again."""
        step, late = self.schema.step, self.schema.late_slices
        assert step is not None
        first = closed = self.clock.first_slice
        for piece in pieces:
            if not isinstance(piece, Pause) and piece.entry.unfinished:
                piece = piece.again(piece.entry.unfinished[1])
            if not isinstance(piece, Pause) and piece.rows.size:
                slices = to_numpy(piece.rows.table["slice"])
                if self.live:
                    limits = np.maximum(np.maximum.accumulate(slices) - late, closed)
                closed = max(closed, slices.max() - late)
                if (rows := np.flatnonzero(slices < (limits if self.live else first))).size:
                    reasons = (
                        f"its slice, {name}, is closed (--lateness keeps slices open for longer)"
                        for name in bin_labels(slices[rows], step, piece.rows.dated)
                    )
                    piece = piece.refusing(rows, self.schema.time, reasons)
            yield piece


def _times(piece: Piece) -> np.ndarray:
    return to_numpy(piece.rows.table["time"])


def _first_slice(rows: Rows) -> float:
    return float(to_numpy(rows.table["slice"]).min()) if rows.size else math.inf


def _emptied(held: list[Piece]) -> Iterator[Piece]:
    while held:
        yield held.pop(0)
