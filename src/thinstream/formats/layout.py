"""Where the table in a text file starts, what separates its cells, and which columns to read."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from thinstream.errors import InputError
from thinstream.formats.chunks import BLANKS, ReadOptions
from thinstream.formats.schema import find_columns, listed, name_key

MOST_COLUMNS = 16_384
SAMPLE_LINES = 200

_COMMENT = re.compile(r"(?:#+|%+)(?: |$)")
_EDGE = re.compile(r"\s*\d+\s+\d+(\s+[-+.\deE]+)*\s*")  # no header looks like this
_QUOTED = re.compile(r'"[^"]*"')
_COMMA_BETWEEN_CELLS = re.compile(r"(?<!\d),(?! )|,(?![\d ])")


class Layout(NamedTuple):
    separator: str
    skip: int  # lines before the first row
    width: int  # cells in a row
    positions: dict[str, int]  # of the wanted columns
    header: str | None = None  # as written, to know it again in files that were joined
    names: Sequence[str] = ()
    commented: bool = False  # comments above the table, so perhaps within it too
    padded: bool = False  # a space follows each separator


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
    name: str, lines: Sequence[str], wanted: Sequence[str], options: ReadOptions
) -> Layout | None:
    """The layout that a file's first `lines` show, or None if they hold nothing."""
    filled = {i: line for i, line in enumerate(lines) if not is_empty(line, ",;")}
    rows = {
        i: line
        for i, line in filled.items()
        if not _COMMENT.match(line) and not re.fullmatch(r'"?sep=.?"?', line)
    }
    limit_columns(name, max((line.count(s) for line in rows.values() for s in ",;\t"), default=0))
    by_position = options.header is False or (
        options.header is None
        and all(column.strip().isdecimal() for column in wanted)
        and (options.format == "snap" or bool(_EDGE.fullmatch(next(iter(rows.values()), "0 0"))))
    )
    if not filled or (by_position and not rows):
        return None
    if by_position:
        separator, width, start = _shape(name, rows, options.separators)
        positions = numbered(name, wanted, width)
        skip, header, names = min(rows), None, list[str]()
        first = rows[start]
    else:
        at, separator, names = _header(name, filled, rows, wanted, options)
        at = lines.index(lines[at])  # a header that is repeated counts from its first line
        positions = dict(zip(wanted, find_columns(wanted, names, name), strict=True))
        skip, header = at + 1, lines[at]
        first = next((line for i, line in rows.items() if i > at), header)
        width = max(_width(names, cells(first, separator)), max(positions.values()) + 1)
    limit_columns(name, width)
    commented = any(_COMMENT.match(line) for line in lines[:skip])
    padded = separator != BLANKS and f"{separator} " in _QUOTED.sub("", first)
    return Layout(separator, skip, width, positions, header, names, commented, padded)


def limit_columns(name: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise InputError(f"{name} has more than {MOST_COLUMNS:,} columns")


def _header(
    name: str,
    filled: dict[int, str],
    rows: dict[int, str],
    wanted: Sequence[str],
    options: ReadOptions,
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
    separator, width, at = _shape(name, rows, options.separators)
    # A spreadsheet pads its title to the table's width.
    full = (i for i in rows if i >= at and 2 * sum(map(bool, cells(rows[i], separator))) > width)
    at = min(rows) if numbers else next(full, at)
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


def numbered(name: str, wanted: Sequence[str], width: int) -> dict[str, int]:
    limit_columns(name, width)
    numbers = [str(position + 1) for position in range(width)]
    for column in wanted:
        if column.strip() not in numbers:
            raise InputError(
                f"{name} has no column {column!r}; by position its columns are {listed(numbers)}"
            )
    return {column: int(column) - 1 for column in wanted}
