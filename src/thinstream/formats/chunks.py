"""What the reader of a format is given, and what it hands on."""

import codecs
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.buffers import to_arrow

BLANKS = " "  # as a separator: any run of spaces and tabs
FORMATS = (
    *("csv", "tsv", "xlsx", "parquet", "arrow", "jsonl"),
    *("zeek", "nfdump", "argus", "snap", "tns", "ttb", "mtx"),
)
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": BLANKS}


@dataclass(frozen=True)
class ReadOptions:
    """What a file cannot always tell. None leaves each to the reader."""

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    format: str | None = None
    sheet: str | None = None
    missing: str | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , not {self.decimal!r}")
        if any(len(s) != 1 or not s.isascii() or s in '"\r\n\0' for s in self.separators):
            raise InputError(
                f"--separator must be one character, tab or space, not {self.separator!r}"
            )
        if self.missing is not None and not (self.missing.strip() and self.missing.isprintable()):
            raise InputError(f"--missing must be a label, such as none, not {self.missing!r}")
        if self.encoding is not None:
            try:
                "".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except LookupError, ValueError:
                raise InputError(
                    f"unknown encoding {self.encoding!r}; try utf-8, utf-16 or cp1252"
                ) from None

    @property
    def separators(self) -> tuple[str, ...]:
        if self.separator is None:
            return ("\t",) if self.format == "tsv" else ("\t", ";", ",", "|", BLANKS)
        return (_SEPARATOR_NAMES.get(self.separator.lower(), self.separator),)


class BadRow(NamedTuple):
    """A row that cannot become an event."""

    file: str
    line: int
    column: str | None
    reason: str
    text: str

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column}"
        return f"{self.file}, line {self.line}{column}: {self.reason}"


class Chunk(NamedTuple):
    """Consecutive rows of one table: the columns as they were written, and the rows refused."""

    file: str
    columns: dict[str, pa.Array]  # under the names that were asked for, labels as coded text
    lines: NDArray[Any]  # of each row, ascending
    text: Callable[[int], str]  # of a row
    refused: list[BadRow]  # in order, and not among the columns
    decimal: str | None = None  # "." if the format says so, and "," if that is likely
    weight: str | None = None  # the column of a tensor's values

    @property
    def size(self) -> int:
        """How many rows, the refused ones too, as `row_text` and `split` count them."""
        return len(self.lines) + len(self.refused)

    def gaps(self) -> NDArray[np.intp]:
        """How many good rows come before each refused one."""
        return np.searchsorted(self.lines, np.array([row.line for row in self.refused], np.int64))

    def row_number(self, good: int) -> int:
        return good + int(np.searchsorted(self.gaps(), good, "right"))

    def row_text(self, number: int) -> str:
        bad = self._refused_before(number)
        if self._refused_before(number + 1) > bad:
            return self.refused[bad].text
        return self.text(number - bad)

    def split(self, count: int) -> tuple[Chunk, Chunk]:
        count = min(max(count, 0), self.size)
        bad = self._refused_before(count)
        return self._from(0, count - bad, self.refused[:bad]), self._from(
            count - bad, None, self.refused[bad:]
        )

    def _refused_before(self, number: int) -> int:
        return int(np.searchsorted(self.gaps() + np.arange(len(self.refused)), number))

    def _from(self, start: int, stop: int | None, refused: list[BadRow]) -> Chunk:
        return self._replace(
            columns={name: column[start:stop] for name, column in self.columns.items()},
            lines=self.lines[start:stop],
            text=lambda row: self.text(start + row),
            refused=refused,
        )

    def taking(self, rows: NDArray[Any]) -> Chunk:
        positions = to_arrow(rows)
        return self._replace(
            columns={name: column.take(positions) for name, column in self.columns.items()},
            lines=self.lines[rows],
            text=lambda row: self.text(int(rows[row])),
        )

    def refusing(self, faults: Mapping[int, tuple[str | None, str]]) -> Chunk:
        """With these rows refused, each with its column and reason."""
        if not faults:
            return self
        refused = self.refused + [self.bad_row(row, *fault) for row, fault in faults.items()]
        kept = self.taking(np.delete(np.arange(len(self.lines)), list(faults)))
        return kept._replace(refused=sorted(refused, key=lambda row: row.line))

    def bad_row(self, row: int, column: str | None, reason: str) -> BadRow:
        return BadRow(self.file, int(self.lines[row]), column, reason, self.text(row))


Chunks = Iterator[Chunk | None]  # None is a pause
