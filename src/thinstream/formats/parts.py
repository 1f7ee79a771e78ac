"""Consecutive rows of one table on their way to a model, with their place in its ledger."""

from collections.abc import Iterable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from thinstream.formats.buffers import to_arrow, to_numpy
from thinstream.formats.chunks import BadRow, Chunk
from thinstream.formats.ledger import Entry, Sample
from thinstream.formats.rows import Rows


class Pause(Enum):
    """Nothing has come for a moment, so the rows at hand should not wait for a full batch."""

    SHORT = "the input may be a finite one that is slow"
    LIVE = "the input is a live feed, so rows cannot wait to be sorted either"


class Part(NamedTuple):
    """Good rows and the bad ones among them. It no longer holds their text."""

    rows: Rows
    bad: list[BadRow]
    gaps: NDArray[Any]  # how many good rows come before each bad one
    entry: Entry  # once all of them are taken
    first: Sample | None  # the anchor until then

    def split(self, count: int) -> tuple[Part, Part]:
        """Before and after the first `count` good rows."""
        bad = int(np.searchsorted(self.gaps, count))
        rest = Part(self.rows.part(count), self.bad[bad:], self.gaps[bad:] - count, *self[3:])
        taken = self.entry.taken - rest.rows.size - len(rest.bad)
        entry = self.entry._replace(taken=taken, anchor=self.first)
        head = Part(self.rows.part(0, count), self.bad[:bad], self.gaps[:bad], entry, self.first)
        return (head if taken < self.entry.taken else self), rest

    @property
    def nbytes(self) -> int:
        size: int = self.rows.table.get_total_buffer_size()
        return 2000 + size + sum(300 + len(row.text) for row in self.bad)


class Piece(NamedTuple):
    """A part that still knows each row's line and text, and so can refuse more of them."""

    chunk: Chunk
    rows: Rows
    entry: Entry

    @classmethod
    def empty(cls, entry: Entry) -> Piece:
        nothing = Rows(pa.Table.from_arrays([], []))
        return cls(Chunk(entry.name, {}, np.empty(0, np.int64), str, []), nothing, entry)

    def refusing(self, rows: NDArray[Any], column: str | None, reasons: Iterable[str]) -> Piece:
        faults = {row: (column, reason) for row, reason in zip(rows.tolist(), reasons, strict=True)}
        kept = to_arrow(np.delete(np.arange(self.rows.size), rows))
        table = self.rows.table.take(kept)
        return Piece(self.chunk.refusing(faults), Rows(table, self.rows.dated), self.entry)

    def again(self, first_slice: int) -> Piece:
        """What an interrupted run had yet to give its model. It had counted all the rows."""
        kept = np.flatnonzero(to_numpy(self.rows.table["slice"]) >= first_slice)
        rows = Rows(self.rows.table.take(to_arrow(kept)), self.rows.dated)
        return Piece(self.chunk.taking(kept)._replace(refused=[]), rows, self.entry)

    def split(self, count: int) -> tuple[Piece, Piece]:
        """Before and after the first `count` rows, good or bad."""
        head, rest = self.chunk.split(count)
        entry, good = self.entry, len(head.lines)
        if not entry.unfinished:  # else they are here again, and the entry is as it was
            start = entry.taken - self.chunk.size
            entry = entry._replace(anchor=None).after(head, start)
        return Piece(head, self.rows.part(0, good), entry), Piece(
            rest, self.rows.part(good), self.entry
        )

    def part(self, before: int | None) -> Part:
        """With `before`, rows are numbered on from it in a column of their own."""
        chunk, rows, gaps = self.chunk, self.rows, self.chunk.gaps()
        if before is not None and rows.size:
            numbers = np.arange(before + 1, before + 1 + chunk.size)
            numbers = np.delete(numbers, gaps + np.arange(len(gaps)))
            rows = Rows(rows.table.append_column("row", to_arrow(numbers)), rows.dated)
        first = Sample.of(self.entry.taken - chunk.size, chunk.row_text(0)) if chunk.size else None
        return Part(rows, chunk.refused, gaps, self.entry, first)
