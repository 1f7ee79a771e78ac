"""CSV, TSV and whitespace-separated text, a block at a time.

Arrow splits the cells. This module cuts the text into whole records first, so that every row keeps
its line number and its text, and a stray quote cannot swallow the rows after it.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, one_array, text_array, text_bytes, to_arrow
from thinstream.formats.chunks import BadRow, Chunk
from thinstream.formats.layout import (
    BLANKS,
    SAMPLE_LINES,
    Layout,
    TextOptions,
    find_layout,
    is_empty,
)
from thinstream.formats.schema import Schema
from thinstream.formats.text import TextFile, UndecodableText

LONGEST_ROW = 4 << 20  # bytes

_LINE_FEED, _QUOTE, _SPACE, _TAB = b'\n" \t'
Positions = NDArray[np.intp]


def read_delimited(path: str, schema: Schema, options: TextOptions) -> Iterator[Chunk]:
    """The schema's columns as trimmed text. Empty rows, comments and repeated headers are gone."""
    with TextFile(path, options.encoding) as file:
        layout, line, rest = None, 1, b""
        try:
            for block in chain(file, [None]):
                last = block is None
                data, rest = _whole_lines(rest, b"\n" * bool(rest) if block is None else block)
                if layout is None and data:
                    sample = data.split(b"\n", SAMPLE_LINES)[:-1]
                    if len(sample) < SAMPLE_LINES and len(data) < LONGEST_ROW and not last:
                        rest = data + rest
                        data = b""
                    else:
                        lines = [text.decode() for text in sample]
                        layout = find_layout(file.name, lines, schema.columns, options)
                        skip = layout.skip if layout else len(sample)
                        data, line = data.split(b"\n", skip)[-1], line + skip
                        if layout is None and data.strip():
                            raise InputError(f"{file.name} has no table in its first {skip} lines")
                if layout and data:
                    records = _Records(data, layout, line, last)
                    if len(records.starts):
                        yield records.chunk(file, schema)
                    line, rest = records.next_line, records.unfinished + rest
                if len(rest) - rest.rfind(b"\n") > LONGEST_ROW:
                    line += rest.count(b"\n")
                    raise InputError(f"{file.name}, line {line} is over {LONGEST_ROW >> 20} MiB")
        except UndecodableText as error:
            line += rest.count(b"\n")
            raise InputError(f"{file.name}, line {line}: {error}") from None


def _whole_lines(before: bytes, block: bytes) -> tuple[bytes, bytes]:
    """`before + block`, cut after the last line that `block` ends, with one copy."""
    cut = block.rfind(b"\n") + 1
    return (before + memoryview(block)[:cut], block[cut:]) if cut else (b"", before + block)


class _Records:
    """Whole lines, grouped into records: a record has several lines if a quoted cell does."""

    def __init__(self, data: bytes, layout: Layout, first_line: int, last: bool) -> None:
        self.layout = layout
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
        if b'"' in data:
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

    def chunk(self, file: TextFile, schema: Schema) -> Chunk:
        """Split the records into cells."""
        layout = self.layout
        unclosed = np.searchsorted(self.starts, self.unclosed).tolist()
        table, ragged = self._split(unclosed, schema)
        records = np.arange(len(self.starts))
        if ragged:
            records = np.delete(records, list(ragged))
        if len(records) != table.num_rows:
            raise InputError(f"{file.name}: a quote after line {self.lines[0]} is never closed")
        reasons = {
            record: f"the row has {count} cell{'s' * (count != 1)}, not {layout.width}"
            for record, count in ragged.items()
        } | dict.fromkeys(unclosed, "a quote is never closed")
        skipped = self._not_data() | {
            record for record in ragged if is_empty(self.text(record), layout.separator)
        }
        if skipped or unclosed:
            kept = ~np.isin(records, [*skipped, *unclosed])
            table, records = table.filter(to_arrow(kept)), records[kept]
        return Chunk(
            file.name,
            {
                name: _trimmed(one_array(table[str(position)]))
                for name, position in zip(schema.columns, layout.positions, strict=True)
            },
            lambda row: (int(self.lines[records[row]]), self.text(records[row])),
            [
                BadRow(file.name, int(self.lines[record]), None, reason, self.text(record))
                for record, reason in sorted(reasons.items())
                if record not in skipped
            ],
            file.position(),
            layout.separator == ";",
        )

    def _split(self, unclosed: list[int], schema: Schema) -> tuple[pa.Table, dict[int, int]]:
        """The wanted columns, and the number of cells in each record that has the wrong number."""
        data = self.bytes[: self.stop]
        if unclosed:
            data = data.copy()
            for record in unclosed:
                data[self.starts[record] : self.ends[record]] = _SPACE
        # Labels repeat, so what follows works on their distinct values. Times and weights may not.
        types = {
            str(position): pa.dictionary(pa.int32(), TEXT) if name in schema.label_columns else TEXT
            for name, position in zip(schema.columns, self.layout.positions, strict=True)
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
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=types, include_columns=list(types)),
        )
        return table, ragged

    def _not_data(self) -> set[int]:
        """The records that are empty, comments or the header again."""
        layout = self.layout
        filler = b' \t"\n' + layout.separator.encode()
        found = {
            record
            for record in self._starting_with([filler] * 3)
            if is_empty(self.text(record), layout.separator)
        }
        if layout.commented:
            found.update(self._starting_with([b"#%", b"#% \n"]))
        if layout.header is not None:
            header = layout.header.encode() + b"\n"
            for form in {header, _single_spaces(header)}:
                for start in (b"", "\ufeff".encode()):
                    found.update(self._starting_with([bytes([byte]) for byte in start + form]))
        return found

    def _starting_with(self, choices: Sequence[bytes]) -> list[int]:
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
    text = np.frombuffer(data.replace(b"\t", b" "), np.uint8)
    spare = text == _SPACE
    spare[1:] &= spare[:-1] | (text[:-1] == _LINE_FEED)
    if spare.any():
        text = text[~spare]
    spare = np.append((text[:-1] == _SPACE) & (text[1:] == _LINE_FEED), False)
    return (text[~spare] if spare.any() else text).tobytes()


def _trimmed(column: pa.Array) -> pa.Array:
    """Without spaces around a value, and with each accent in its one composed form."""
    if pa.types.is_dictionary(column.type):
        values = _trimmed(column.dictionary)
        return pa.DictionaryArray.from_arrays(column.indices, values, safe=False)
    content = text_bytes(column)
    if content.isascii():
        return pc.ascii_trim_whitespace(column)
    if not unicodedata.is_normalized("NFC", content.decode()):
        column = text_array(unicodedata.normalize("NFC", value) for value in column.to_pylist())
    return pc.utf8_trim_whitespace(column)
