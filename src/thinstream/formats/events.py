"""Files of events, read one after another into parts that a model can take."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event

import pyarrow as pa

from thinstream.errors import InputError
from thinstream.formats.buffers import relabelled, to_numpy, with_default
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.clock import Clock, Guard, Pieces, without_late_rows
from thinstream.formats.ledger import Ledger, Recogniser, Unseen
from thinstream.formats.outputs import Path
from thinstream.formats.parts import Part, Pause, Piece
from thinstream.formats.readers import file_chunks, read_chunks
from thinstream.formats.rows import Rows, Unsettled, plain, to_rows
from thinstream.formats.schema import Schema
from thinstream.formats.sources import (
    STANDARD_INPUT,
    Input,
    Stopped,
    can_be_read_twice,
    rotated,
    sources,
)
from thinstream.formats.spelling import Spelling, Witnesses

_SLOW_ROWS = 10_000  # between two pauses of a pipe
_LONG_PAUSES = 25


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
            pieces = without_late_rows(pieces, self.schema, self.clock.first_slice)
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

    def _look_past(self, last: Piece, rest: Piece, pieces: Pieces) -> None:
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
            for chunk in file_chunks(Input(path), self.schema, self.options):
                if (column := plain(chunk.columns[name])).type == pa.large_string():
                    yield column

    def _timed(self, pieces: Iterable[Piece | None]) -> Pieces:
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

    def _without_wild_times(self, pieces: Pieces) -> Pieces:
        guard = Guard(self.schema, self.clock, self.skipped, self.known.remarks.append)
        try:
            yield from guard.checked(pieces)
        except Exception as error:
            if not (self.rereadable and isinstance(error, Stopped)):  # else they will come again
                yield from guard.released(waiting=int(self.rereadable))
            raise


def _first_slice(rows: Rows) -> float:
    return float(to_numpy(rows.table["slice"]).min()) if rows.size else math.inf
