"""The one place that recognises a format and chooses its reader."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from thinstream.errors import InputError
from thinstream.formats.chunks import Chunk, Chunks, ReadOptions
from thinstream.formats.delimited import read_delimited
from thinstream.formats.logs import Table, Zeek
from thinstream.formats.schema import Schema
from thinstream.formats.sources import STANDARD_INPUT, Input, Source, can_be_read_twice, sources
from thinstream.formats.text import LONGEST_ROW, BadText, whole_lines

_BINARY = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff" * 4: "arrow", b"PK\3\4": "xlsx"}
_NO_TABLES = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook; save it as .xlsx or CSV",
    b"\x89HDF": "an HDF5 file, which is for thinstream compress",
    b"\x93NUMPY": "a NumPy file, which is for thinstream compress",
    b"\xd4\xc3\xb2\xa1": "a packet capture; have Zeek or Argus make a log of it",
    b"\x0c\xa5\x01\x00": "an nfcapd file; pipe in what nfdump -o csv makes of it",
}
_TEXT = {
    rb"#(separator |set_separator|fields\t)": "zeek",
    rb"(?i:%%MatrixMarket)": "mtx",
    rb"((sp|k)?tensor|(fac)?matrix)( +indices-\S+)? *\n\s*(\d+ *\n|//|\Z)": "ttb",
    rb'\{ *["}]': "jsonl",
}
_FLOW_TIMES = {  # by the columns of a flow's two ends
    ("id.orig_h", "id.resp_h"): ["ts"],
    ("sa", "da"): ["ts"],
    ("SrcAddr", "DstAddr"): ["StartTime", "firstSeen"],
}


def read_chunks(source: Source, schema: Schema, options: ReadOptions) -> Chunks:
    """The schema's columns. Readers are imported as needed, since some are slow to load."""
    name = source.name
    for magic, description in _NO_TABLES.items():
        if source.start.startswith(magic):
            raise InputError(f"{name} is {description}")
    kind = options.format or next((k for m, k in _BINARY.items() if source.start.startswith(m)), "")
    if kind in ("parquet", "arrow"):
        from thinstream.formats.columnar import read_arrow, read_parquet

        yield from (read_arrow if kind == "arrow" else read_parquet)(source, schema, options)
        return
    if kind == "xlsx":
        from thinstream.formats.sheets import sheet_lines

        table = Table(name, schema, replace(options, separator=","))
        yield from read_delimited(sheet_lines(source, schema, options), table)
        return
    blocks, start = whole_lines(source, options.encoding), b""
    try:
        for block in blocks:
            if block is None:
                yield None
            elif not (start := start + block).isspace() or len(start) > LONGEST_ROW:
                break
    except BadText as error:
        raise InputError(f"{name}, line {len(start.splitlines()) + 1}: {error}") from None
    blocks, found = chain([start], blocks), _recognised(name, start, options)
    if kind == "jsonl" or (found == "jsonl" and kind in ("", "zeek")):
        from thinstream.formats.jsonlines import read_json_lines

        yield from read_json_lines(name, blocks, schema, bool(options.missing))
    elif (kind := kind or found) in ("tns", "ttb", "mtx"):
        from thinstream.formats import tensors

        dialect = {"tns": tensors.Tensor, "ttb": tensors.Toolbox, "mtx": tensors.MatrixMarket}[kind]
        yield from tensors.read_tensor(blocks, dialect(name, schema, options))
    else:
        yield from read_delimited(
            blocks, (Zeek if kind == "zeek" else Table)(name, schema, options)
        )


def _recognised(name: str, start: bytes, options: ReadOptions) -> str:
    start = start[:1000].lstrip() or start.lstrip()
    if not options.format and re.match(rb"\[\s*(\{|\Z)|\{\s*\n", start):
        raise InputError(
            f"{name} is one JSON value; write it an object a line, as jq -c '.[]' does"
        )
    found = next((kind for form, kind in _TEXT.items() if re.match(form, start)), "csv")
    return "tns" if found == "csv" and re.search(r"\.tns(\.\w+)?$", name.lower()) else found


def file_chunks(given: Input, schema: Schema, options: ReadOptions) -> Iterator[Chunk]:
    """Of every table in a file."""
    for source in filter(None, sources(given)):
        yield from filter(None, read_chunks(source, schema, options))


def _first_chunk(path: str, columns: tuple[str, ...], options: ReadOptions) -> Chunk | None:
    given = Input(path)
    given.block_bytes = 1 << 16
    return next(file_chunks(given, Schema(columns), replace(options, missing=None)), None)


def usual_modes(path: str, options: ReadOptions) -> tuple[str, ...]:
    """A flow log's two addresses, an edge list's two ends, or a tensor's indices."""
    known, without_rows = "", []
    if path != STANDARD_INPUT:
        os.stat(path)
    for modes in [*_FLOW_TIMES, ("1", "2")] if can_be_read_twice(path) else ():
        try:
            if chunk := _first_chunk(path, modes, options):
                return tuple(map(str, range(1, int(chunk.weight)))) if chunk.weight else modes
            without_rows.append(modes)
        except InputError as error:
            match = re.search(r"(?:its columns are|its first row:) (.*)", str(error))
            if match is None:
                raise
            known = known or f"; the columns of {path} are {match[1]}"
    if known and without_rows:  # a header that has only these
        return without_rows[0]
    if not known and can_be_read_twice(path):
        raise InputError(f"there are no rows in {path}, so give --modes, the columns of labels")
    raise InputError(f"give --modes, the columns of labels{known}")


def usual_time(path: str, options: ReadOptions) -> str | None:
    """The column that says when a flow began, if `path` is a flow log."""
    for modes, names in _FLOW_TIMES.items() if can_be_read_twice(path) else ():
        for name in names:
            with suppress(InputError):
                if _first_chunk(path, (*modes, name), options):
                    return name
    return None
