"""JSON Lines, which Zeek writes too: an object a line, whose nested keys go by paths like a.b."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from thinstream.errors import InputError
from thinstream.formats import jsonscan
from thinstream.formats.buffers import (
    relabelled,
    text_array,
    text_bytes,
    text_from_parts,
    text_parts,
    trimmed,
)
from thinstream.formats.chunks import Chunk, Chunks
from thinstream.formats.layout import SAMPLE_LINES
from thinstream.formats.schema import Schema, find_columns, name_key
from thinstream.formats.sources import Blocks
from thinstream.formats.text import BadText

MOST_KEYS = 200  # a line's status has one byte


def read_json_lines(name: str, blocks: Blocks, schema: Schema, lenient: bool) -> Chunks:
    """Unless `lenient`, a key that the whole first block lacks is taken for a mistake."""
    keys, line = None, 1
    try:
        for block in blocks:
            if block is None:
                yield None
                continue
            keys = keys or _keys(name, block, schema.columns, lenient)
            chunk, count = _chunk(name, block, line, keys, schema)
            line += count
            yield chunk
    except BadText as error:
        raise InputError(f"{name}, line {line}: {error}") from None


def _keys(name: str, block: bytes, wanted: list[str], lenient: bool) -> list[str]:
    """Each wanted key as the file spells it: plainly, and then with escapes for all but ASCII."""
    if len(wanted) > MOST_KEYS:
        raise InputError(f"at most {MOST_KEYS} keys can be read from {name}")
    paths: dict[str, None] = {}
    for number, line in enumerate(block.split(b"\n")):
        with suppress(ValueError, RecursionError):
            paths |= dict.fromkeys(_paths(json.loads(line)))
        if number % SAMPLE_LINES == 0 and set(map(name_key, wanted)) <= set(map(name_key, paths)):
            break
    names = list(paths)
    if lenient or not names:
        names += [key for key in wanted if name_key(key) not in map(name_key, paths)]
    found = [names[position] for position in find_columns(wanted, names, name)]
    return [json.dumps(key, ensure_ascii=form)[1:-1] for form in (False, True) for key in found]


def _paths(value: Any, prefix: str = "") -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _paths(item, f"{prefix}{key}.") if isinstance(item, dict) else [prefix + key]


def _chunk(
    name: str, block: bytes, line: int, keys: list[str], schema: Schema
) -> tuple[Chunk, int]:
    """The rows of `block`, and how many lines it has."""
    data, wanted = np.frombuffer(block + bytes(8), np.uint8), schema.columns
    count = int(np.count_nonzero(data == ord("\n")))
    key_ends, key_text = text_parts(text_array([*keys, " " * 8]))
    ends, status = np.empty(count, np.int64), np.empty(count, np.uint8)
    offsets = np.zeros((len(wanted), count + 1), np.int64)
    text = np.empty((len(wanted), len(data)), np.uint8)
    jsonscan.scan(data, key_text, key_ends[:-1], ends, status, offsets, text)

    def line_text(row: int) -> str:
        return block[ends[row - 1] + 1 if row else 0 : ends[row]].decode()

    columns = {}
    for index, key in enumerate(wanted):
        column = text_from_parts(offsets[index], text[index, : offsets[index, -1]])
        if key in schema.label_columns:
            column = column.dictionary_encode()
        columns[key] = trimmed(relabelled(column, _unescaped))
    chunk = Chunk(name, columns, np.arange(line, line + count), line_text, [], ".")
    if status.any():
        rows = np.flatnonzero(status != jsonscan.EMPTY)
        chunk, status = chunk.taking(rows), status[rows]
        faults = np.flatnonzero(status).tolist()
        chunk = chunk.refusing(
            {row: _fault(status[row], chunk.text(row), wanted) for row in faults}
        )
    return chunk, count


def _fault(status: int, text: str, wanted: list[str]) -> tuple[str | None, str]:
    if status >= jsonscan.COMPOUND:
        return wanted[status - jsonscan.COMPOUND], "the value is a list or an object"
    if status == jsonscan.TOO_DEEP:
        return None, f"the object is nested over {jsonscan.DEEPEST} deep"
    detail = ""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        detail = f" ({error.msg.removesuffix(' at')} at character {error.colno})"
    except ValueError, RecursionError:
        pass
    return None, f"the line is not one JSON object{detail}"


def _unescaped(text: pa.Array) -> pa.Array:
    if b"\\" not in text_bytes(text):
        return text

    def decoded(value: str) -> str:
        with suppress(ValueError):  # an escape that JSON lacks stays as it is
            value = json.loads(f'"{value}"', strict=False) if "\\" in value else value
        return value.encode(errors="backslashreplace").decode()

    return text_array(map(decoded, text.to_pylist()))
