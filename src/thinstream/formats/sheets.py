"""A sheet of an Excel workbook as the lines of a CSV file, which is then read like any other."""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from thinstream.errors import InputError
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.layout import SAMPLE_LINES
from thinstream.formats.schema import Schema, listed, name_key
from thinstream.formats.sources import Blocks, Source, damage_named

MOST_CELLS = 30_000_000  # in the rectangle that a sheet uses, all of which is held in memory
MOST_BYTES = 1 << 30  # of a workbook's XML


def sheet_lines(source: Source, schema: Schema, options: ReadOptions) -> Blocks:
    """Line n is row n of the sheet that was named, or of the one that has the wanted columns."""
    from python_calamine import CalamineWorkbook

    with source.seekable() as file, damage_named(source.name):
        _check_size(source.name, file)
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
        names = [
            name
            for name in book.sheet_names
            if options.sheet is None or name_key(name) == name_key(options.sheet)
        ]
        if not names:
            raise InputError(
                f"{source.name} has no sheet {options.sheet!r}, only {listed(book.sheet_names)}"
            )
        wanted = set() if options.header is False else set(map(name_key, schema.columns))
        chosen, most, matching = None, -1, []
        for name in names:
            sheet = book.get_sheet_by_name(name, load_merged_cells=False)
            top = islice(_rows(sheet), SAMPLE_LINES)
            found = max((len(wanted & {name_key(str(c)) for c in row}) for row in top), default=-1)
            chosen, most = (sheet, found) if found > most else (chosen, most)
            matching += [name] * (found == len(wanted))
        if len(matching) > 1:
            raise InputError(f"{source.name} has the sheets {listed(matching)}; give --sheet")
        rows = _rows(chosen)
        while batch := list(islice(rows, 20_000)):
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(batch)
            yield text.getvalue().encode()
            source.input.check()


def _rows(sheet: Any) -> Iterator[list[Any]]:
    """A whole number is stored as a float, and a line break in a cell would shift the lines."""
    for row in sheet.iter_rows() if sheet is not None and sheet.height else ():
        yield [
            int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 1e18
            else " ".join(cell.splitlines()) if type(cell) is str and not cell.isprintable()
            else cell
            for cell in row
        ]  # fmt: skip


def _check_size(name: str, file: IO[bytes]) -> None:
    archive = zipfile.ZipFile(file)
    if "xl/workbook.xml" not in archive.namelist():
        raise InputError(f"{name} is no .xlsx workbook; save it as one, or as CSV")
    if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
        raise InputError(f"{name} expands to over {MOST_BYTES >> 30} GiB; save it as CSV")
    for member in archive.namelist():
        rows, columns, before = 0, 1, b""
        with archive.open(member) as xml:
            for block in iter(lambda: xml.read(1 << 20), b""):
                if "sheets/" in member:
                    cells = re.findall(rb""" r=["']([A-Z]{1,7})([0-9]{1,12})""", before + block)
                    letters, numbers = map(set, zip(*chain([(b"A", b"1")], cells), strict=True))
                    rows = max(rows, *map(int, numbers))
                    columns = max(columns, *map(_column_number, letters))
                    before = block[-24:]
        if rows * columns > MOST_CELLS:
            raise InputError(
                f"{name} has a sheet of {rows:,} x {columns:,} cells, and the limit is "
                f"{MOST_CELLS:,}; save it as CSV"
            )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))
