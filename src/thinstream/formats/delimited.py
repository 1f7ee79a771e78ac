"""CSV, TSV and whitespace-separated text, a block at a time.

Arrow splits the cells. This module cuts the text into whole records first, so that every row keeps
its line number and its text, and a stray quote cannot swallow the rows after it.
"""

import re
from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, one_array, to_arrow, trimmed
from thinstream.formats.chunks import BLANKS, BadRow, Chunk, Chunks, ReadOptions
from thinstream.formats.layout import SAMPLE_LINES, Layout, is_empty
from thinstream.formats.schema import Schema
from thinstream.formats.sources import Blocks
from thinstream.formats.text import LONGEST_ROW, BadText

_LINE_FEED, _QUOTE, _SPACE, _TAB = b'\n" \t'
_PATIENCE = 10  # lines of a slow feed that may yet turn out to be a title
Positions = NDArray[np.intp]


class Dialect:
    """What sets one kind of delimited text apart. An instance reads one table."""

    quoted = True

    def __init__(self, name: str, schema: Schema, options: ReadOptions) -> None:
        self.name, self.schema, self.options = name, schema, options

    def layout(self, lines: Sequence[str]) -> Layout | None:
        """What the first lines show, or None if they hold no table."""
        raise NotImplementedError

    def section_end(self, data: bytes) -> int:
        """Where in these lines the layout ceases to hold."""
        return len(data)

    def is_coded(self, name: str) -> bool:
        """Labels repeat, so what follows works on their distinct values. Times may not."""
        return name in self.schema.label_columns

    def not_data(self, records: Records) -> set[int]:
        """The records that are empty, comments or the header again."""
        layout = records.layout
        filler = b' \t"\n' + layout.separator.encode()
        found = set(records.starting_with([b"\n"]))
        found.update(
            record
            for record in records.starting_with([filler.replace(b"\n", b""), filler, filler])
            if is_empty(records.text(record), layout.separator)
        )
        if layout.commented:
            found.update(records.starting_with([b"#%", b"#% \n"]))
        if layout.header is not None:
            header = layout.header.encode() + b"\n"
            for form in {header, _single_spaces(header)}:
                for start in (b"", "\ufeff".encode()):
                    found.update(records.starting_with([bytes([byte]) for byte in start + form]))
        return found

    def finished(self, chunk: Chunk) -> Chunk:
        return chunk

    def end(self) -> None:
        """Refuse a table that ends too soon."""


def read_delimited(blocks: Blocks, dialect: Dialect) -> Chunks:
    """The layout's columns as trimmed text."""
    layout, line, rest = None, 1, b""
    try:
        for block in chain((block for block in blocks if block != b""), [b""]):
            data, rest, last = rest + block if block else rest, b"", block == b""
            while data:
                if layout is None:
                    sample = [text.decode() for text in data.split(b"\n", SAMPLE_LINES)[:-1]]
                    if last or len(sample) == SAMPLE_LINES or len(data) >= LONGEST_ROW:
                        layout = dialect.layout(sample)
                    elif block is not None or not (layout := _early_layout(sample, dialect)):
                        rest = data
                        break
                    skip = layout.skip if layout else len(sample)
                    data, line = data.split(b"\n", skip)[-1], line + skip
                    if layout is None and data.strip():
                        raise InputError(f"{dialect.name} has no table in its first {skip} lines")
                if layout is None:
                    line += data.count(b"\n")
                    break
                if end := dialect.section_end(data):
                    records = Records(data[:end], layout, dialect, line, last)
                    if len(records.starts):
                        yield dialect.finished(records.chunk())
                    line, rest = records.next_line, records.unfinished
                if data := data[end:]:
                    layout = None
            if block is None:
                yield None
    except BadText as error:
        line += rest.count(b"\n")
        raise InputError(f"{dialect.name}, line {line}: {error}") from None
    dialect.end()


def _early_layout(sample: list[str], dialect: Dialect) -> Layout | None:
    """A slow feed cannot wait for a whole sample, so its first row has to do."""
    try:
        layout = dialect.layout(sample)
    except InputError:
        if len(sample) < _PATIENCE:
            return None
        raise
    return layout if layout and "".join(sample[layout.skip :]).strip() else None


class Records:
    """Whole lines, grouped into records: a record has several lines if a quoted cell does."""

    def __init__(
        self, data: bytes, layout: Layout, dialect: Dialect, first_line: int, last: bool
    ) -> None:
        self.layout, self.dialect = layout, dialect
        if layout.separator == BLANKS:
            data = _single_spaces(data)
        elif layout.padded and b'"' in data:  # Arrow sees a quote only at the start of a cell
            separator = re.escape(layout.separator.encode())
            data = re.sub(b'(?<=%b) +(?=")' % separator, b"", data)
        self.data, self.bytes = data, np.frombuffer(data, np.uint8)
        ends = np.flatnonzero(self.bytes == _LINE_FEED)
        starts = np.concatenate([[0], ends[:-1] + 1])
        self.unclosed: list[int] = []  # where the records start whose quote is never closed
        self.stop, self.lines = len(data), np.arange(first_line, first_line + len(ends))
        self.next_line = first_line + len(ends)
        if dialect.quoted and b'"' in data:
            begins = self._join_quoted_lines(starts, ends, last)
            self.next_line = first_line + int(np.searchsorted(ends, self.stop))
            starts, self.lines = starts[begins], self.lines[begins]
            ends = np.append(starts[1:], self.stop)[: len(starts)] - 1
        self.unfinished = data[self.stop :]
        self.starts, self.ends = starts, ends

    def text(self, record: int) -> str:
        return self.data[self.starts[record] : self.ends[record]].decode()

    def _join_quoted_lines(
        self, starts: Positions, ends: Positions, last: bool
    ) -> NDArray[np.bool_]:
        """Which lines begin a record. Only a line with an odd number of quotes is looked into."""
        quotes = np.searchsorted(np.flatnonzero(self.bytes == _QUOTE), ends)
        separator = re.escape(self.layout.separator.encode())
        cell = b'(?:"(?:[^"]++|"")*+" *+|[^"%b\\n][^%b\\n]*+|)' % (separator, separator)
        whole = re.compile(b"(?:%b%b)*+%b\\n" % (cell, separator, cell))
        cut_short = re.compile(b'(?:%b%b)*+"(?:[^"]++|"")*+\\Z' % (cell, separator))
        begins = np.ones(len(starts), np.bool_)
        for line in np.flatnonzero(np.diff(quotes, prepend=0) % 2).tolist():
            start = int(starts[line])
            if not begins[line]:
                continue
            if match := whole.match(self.data, start, start + LONGEST_ROW):
                begins[line + 1 : np.searchsorted(starts, match.end())] = False
            elif not last and self.stop - start < LONGEST_ROW and cut_short.match(self.data, start):
                begins[line:], self.stop = False, start
                break
            else:
                self.unclosed.append(start)
        return begins

    def chunk(self) -> Chunk:
        """Split the records into cells."""
        layout = self.layout
        unclosed = np.searchsorted(self.starts, self.unclosed).tolist()
        table, ragged = self._split(unclosed)
        records = np.arange(len(self.starts))
        if ragged:
            records = np.delete(records, list(ragged))
        if len(records) != table.num_rows:
            raise InputError(
                f"{self.dialect.name}: a quote after line {self.lines[0]} is never closed"
            )
        reasons = {
            record: f"the row has {count} cell{'s' * (count != 1)}, not {layout.width}"
            for record, count in ragged.items()
        } | dict.fromkeys(unclosed, "a quote is never closed")
        skipped = self.dialect.not_data(self) | {
            record for record in ragged if is_empty(self.text(record), layout.separator)
        }
        if skipped or unclosed:
            kept = ~np.isin(records, [*skipped, *unclosed])
            table, records = table.filter(to_arrow(kept)), records[kept]
        return Chunk(
            self.dialect.name,
            {
                name: trimmed(one_array(table[str(position)]))
                for name, position in layout.positions.items()
            },
            self.lines if len(records) == len(self.lines) else self.lines[records],
            lambda row: self.text(records[row]),
            [
                BadRow(self.dialect.name, int(self.lines[record]), None, reason, self.text(record))
                for record, reason in sorted(reasons.items())
                if record not in skipped
            ],
            "," if layout.separator == ";" else None,
        )

    def _split(self, unclosed: list[int]) -> tuple[pa.Table, dict[int, int]]:
        """The wanted columns, and the number of cells in each record that has the wrong number."""
        data = self.bytes[: self.stop]
        if unclosed:
            data = data.copy()
            for record in unclosed:
                data[self.starts[record] : self.ends[record]] = _SPACE
        positions = self.layout.positions
        labels = {positions[name] for name in filter(self.dialect.is_coded, positions)}
        types = {
            str(position): pa.dictionary(pa.int32(), TEXT) if position in labels else TEXT
            for position in positions.values()
        }
        ragged = {}

        def set_aside(row: csv.InvalidRow) -> str:
            ragged[row.number - 1] = row.actual_columns
            return "skip"

        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                column_names=[str(position) for position in range(self.layout.width)],
            ),
            csv.ParseOptions(
                delimiter=self.layout.separator,
                quote_char='"' if self.dialect.quoted else False,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
        return table, ragged

    def starting_with(self, choices: Sequence[bytes]) -> list[int]:
        """The records whose byte k is among `choices[k]`, a line feed repeating past their end."""
        records = None
        for k, choice in enumerate(choices):
            allowed = np.zeros(256, np.bool_)
            allowed[list(choice)] = True
            if records is None:
                records = np.flatnonzero(allowed.take(self.bytes.take(self.starts)))
            elif len(records):
                at = np.minimum(self.starts[records] + k, self.ends[records])
                records = records[allowed[self.bytes[at]]]
        return [] if records is None else records.tolist()


def _single_spaces(data: bytes) -> bytes:
    """Whole lines with one space for each run of blanks, and none at either end of a line."""
    data = data.replace(b"\t", b" ")
    text = np.frombuffer(data, np.uint8)
    blank = text <= _SPACE
    if not blank[0] and not (blank[1:] & blank[:-1]).any():
        return data
    spare = text == _SPACE
    spare[1:] &= spare[:-1] | (text[:-1] == _LINE_FEED)
    if spare.any():
        text = text[~spare]
    spare = np.append((text[:-1] == _SPACE) & (text[1:] == _LINE_FEED), False)
    return (text[~spare] if spare.any() else text).tobytes()
