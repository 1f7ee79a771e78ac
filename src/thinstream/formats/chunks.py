"""What the reader of a format hands on: columns as they were written, and the rows it refused."""

from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa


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
    """Consecutive rows of one file."""

    file: str
    columns: dict[str, pa.Array]  # under the names that were asked for
    origin: Callable[[int], tuple[int, str]]  # a row's line number and text
    refused: list[BadRow]  # in order, and not among the columns
    position: int  # stored bytes read so far
    comma_is_likely: bool = False  # as the decimal mark, as in a table with semicolons
