"""Files that a run writes beside its model."""

import csv
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from thinstream.errors import InputError
from thinstream.formats.chunks import BadRow

Path = str | os.PathLike[str]

# What a spreadsheet would run. Arrow's \s is ASCII only, so the other spaces are spelled out.
FORMULA = "^([\t\r]|[\\s\v\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028-\u202f\u205f\u3000]*[=+@-])"


class BadRowsFile:
    """A CSV file of the rows that were set aside, with where each was and why.

    `note` is a path and a length. If it is this file's, a resumed run keeps that much of it.
    """

    def __init__(self, path: Path, note: Sequence[Any] | None = None) -> None:
        if os.fspath(path).lower() in ("skip", "ignore", "drop", "warn", "error"):
            raise InputError(f"--bad-rows takes the name of a file, such as bad.csv, not {path}")
        length = note[1] if note and note[0] == os.path.realpath(path) else 0
        self.path = path
        self._file = open(path, "a", encoding="utf-8", errors="backslashreplace", newline="")  # noqa: SIM115
        self._writer = csv.writer(self._file, lineterminator="\n")
        if self.length() > length:
            self._file.truncate(length)
        if not self.length():
            self._writer.writerow(BadRow._fields)

    def write(self, row: BadRow) -> None:
        with naming(self.path):
            self._writer.writerow(map(never_a_formula, row))

    def length(self) -> int:
        """Flush, and count the bytes."""
        with naming(self.path):
            self._file.flush()
        return os.fstat(self._file.fileno()).st_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with naming(self.path):
            self._file.close()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails does not say to which file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def refuse_overwriting(output: Path, others: Sequence[Path]) -> None:
    """Refuse an output that is one of the `others`, under whatever name."""
    for other in others:
        both_exist = os.path.exists(output) and os.path.exists(other)
        if os.path.realpath(output) == os.path.realpath(other) or (
            both_exist and os.path.samefile(output, other)
        ):
            raise InputError(f"{output} would overwrite {other}; choose another name")


def never_a_formula(cell: object) -> object:
    """`cell`, behind an apostrophe if a spreadsheet would run it."""
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell
