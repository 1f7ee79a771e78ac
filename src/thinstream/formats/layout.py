"""Where the table in a text file starts, what separates its cells, and which columns to read."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thinstream.errors import InputError
from thinstream.formats.schema import find_columns, listed, name_key

BLANKS = " "  # as a separator: any run of spaces and tabs
MOST_COLUMNS = 16_384
SAMPLE_LINES = 200

_SEPARATORS = ("\t", ";", ",", "|", BLANKS)
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": BLANKS}
_COMMENT = re.compile(r"(?:#+|%+)(?: |$)")
_QUOTED = re.compile(r'"[^"]*"')
_COMMA_BETWEEN_CELLS = re.compile(r"(?<!\d),(?! )|,(?![\d ])")


@dataclass(frozen=True)
class TextOptions:
    """What a file cannot always tell. None leaves each to the reader."""

    header: bool | None = None
    separator: str | None = None
    encoding: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , not {self.decimal!r}")
        if any(len(s) != 1 or not s.isascii() or s in '"\r\n\0' for s in self.separators):
            raise InputError(
                f"--separator must be one character, tab or space, not {self.separator!r}"
            )

    @property
    def separators(self) -> tuple[str, ...]:
        if self.separator is None:
            return _SEPARATORS
        return (_SEPARATOR_NAMES.get(self.separator.lower(), self.separator),)


class Layout(NamedTuple):
    separator: str
    skip: int  # lines before the first row
    width: int  # cells in a row
    positions: list[int]  # of the wanted columns
    header: str | None  # as written, to know it again in files that were joined
    commented: bool  # comments above the table, so perhaps within it too
    padded: bool  # a space follows each separator


def cells(line: str, separator: str) -> list[str]:
    """Split one line, as well as a line alone allows."""
    if separator == BLANKS:
        line = " ".join(line.split())
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # a cell longer than the csv module takes
        return line.split(separator)


def is_empty(line: str, separator: str) -> bool:
    return not line.strip(f' \t"\x1a{separator}')


def find_layout(
    name: str, lines: Sequence[str], wanted: Sequence[str], options: TextOptions
) -> Layout | None:
    """The layout that a file's first `lines` show, or None if they hold nothing."""
    filled = {i: line for i, line in enumerate(lines) if not is_empty(line, ",;")}
    rows = {
        i: line
        for i, line in filled.items()
        if not _COMMENT.match(line) and not re.fullmatch(r'"?sep=.?"?', line)
    }
    if any(line.count(s) > MOST_COLUMNS for line in rows.values() for s in ",;\t"):
        raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns")
    if not filled or (options.header is False and not rows):
        return None
    if options.header is False:
        separator, width, start = _shape(name, rows, options.separators)
        positions = _numbered(name, wanted, width)
        skip, header = min(rows), None
        first = rows[start]
    else:
        at, separator, names = _header(name, filled, rows, wanted, options)
        at = lines.index(lines[at])  # a header that is repeated counts from its first line
        positions = find_columns(wanted, names, name)
        skip, header = at + 1, lines[at]
        first = next((line for i, line in rows.items() if i > at), header)
        width = max(_width(names, cells(first, separator)), max(positions) + 1)
    commented = any(_COMMENT.match(line) for line in lines[:skip])
    padded = separator != BLANKS and f"{separator} " in _QUOTED.sub("", first)
    return Layout(separator, skip, width, positions, header, commented, padded)


def _header(
    name: str,
    filled: dict[int, str],
    rows: dict[int, str],
    wanted: Sequence[str],
    options: TextOptions,
) -> tuple[int, str, list[str]]:
    """The line that names every wanted column, its separator and its names.

    Whatever stands above that line is a title. Without such a line, this is the likeliest header.
    """
    keys = {name_key(column) for column in wanted}
    numbers = all(key.isdigit() for key in keys)  # any row of data might hold these
    found: list[tuple[bool, int, int, str, list[str]]] = []
    folded = {} if numbers else {at: name_key(line) for at, line in filled.items()}
    likely = {at: filled[at] for at, line in folded.items() if all(key in line for key in keys)}
    for separator in options.separators:
        for at, line in likely.items():
            for names in (cells(line.lstrip("#% "), separator), cells(line, separator)):
                if keys <= set(map(name_key, names)):
                    below = cells(next((r for i, r in rows.items() if i > at), line), separator)
                    fits = _width(names, below) == len(below)
                    found.append((not fits, len(found), at, separator, names))
    if found:
        return min(found)[2:]
    rows = rows or filled
    separator, _, at = _shape(name, rows, options.separators)
    at = min(rows) if numbers else at
    names = cells(rows[at], separator)
    if numbers and not options.header:
        raise InputError(
            f"{name}: columns go by position only with --no-header; "
            f"otherwise name them from its first row: {listed(names)}"
        )
    return at, separator, names


def _width(names: list[str], row: list[str]) -> int:
    """The header's width, or the row's where only separators at the end of one set them apart."""
    extra = names[len(row) :] + row[len(names) :]
    return len(names) if "".join(extra).strip() else len(row)


def _shape(name: str, rows: dict[int, str], separators: Sequence[str]) -> tuple[str, int, int]:
    """The separator that gives most rows one width, that width, and the first such row."""
    bare = {i: _QUOTED.sub("x", line) for i, line in rows.items()}
    shapes = {}
    for separator in separators:
        widths = {i: len(cells(line, separator)) for i, line in bare.items()}
        counts = Counter(width for width in widths.values() if width > 1)
        for width, count in counts.most_common(1):
            shapes[separator] = (count, width, next(i for i in widths if widths[i] == width))
    if not shapes:
        return separators[0], 1, min(rows)
    # Labels and dates hold spaces, so blanks separate only where nothing else does.
    marks = [s for s in shapes if s != BLANKS and 2 * shapes[s][0] >= len(rows)]
    best = max(marks or shapes, key=lambda separator: shapes[separator][0])
    count, width, _ = shapes[best]
    commas, blanks = (shapes.get(separator, (0, 0, 0)) for separator in (",", BLANKS))
    within_cells = not any(_COMMA_BETWEEN_CELLS.search(line) for line in bare.values())
    if best == ";" and commas[0] == count and not within_cells:
        raise InputError(f"{name}: commas or semicolons could separate its cells; give --separator")
    if best == "," and blanks[0] >= count and blanks[1] > width and _only_decimal_commas(bare):
        raise InputError(f"{name}: commas or spaces could separate its cells; give --separator")
    return best, *shapes[best][1:]


def _only_decimal_commas(rows: dict[int, str]) -> bool:
    words = (word for line in rows.values() for word in line.split() if "," in word)
    return all(re.fullmatch(r"[+-]?[\d.]+,\d+", word) for word in words)


def _numbered(name: str, wanted: Sequence[str], width: int) -> list[int]:
    numbers = [str(position + 1) for position in range(width)]
    for column in wanted:
        if column.strip() not in numbers:
            raise InputError(
                f"{name} has no column {column!r}; with --no-header its columns are "
                f"{listed(numbers)}"
            )
    return [int(column) - 1 for column in wanted]
