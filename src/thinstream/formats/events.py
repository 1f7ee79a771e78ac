"""Files of events, read one after another into batches of rows."""

import csv
import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thinstream.errors import InputError
from thinstream.formats.buffers import to_arrow, to_numpy
from thinstream.formats.chunks import BadRow, Chunk
from thinstream.formats.delimited import read_delimited
from thinstream.formats.layout import TextOptions
from thinstream.formats.rows import Fault, Rows, Unsettled, plain, to_rows
from thinstream.formats.schema import Schema
from thinstream.formats.spelling import Spelling, Witnesses
from thinstream.formats.text import STANDARD_INPUT, can_be_read_twice
from thinstream.formats.times import time_text, wild_times

Path = str | os.PathLike[str]


def _refuse(row: BadRow) -> None:
    raise InputError(f"{row}; --bad-rows FILE sets such rows aside")


class _Parsed(NamedTuple):
    chunk: Chunk
    rows: Rows
    faults: Iterable[Fault]


class EventFiles:
    """The good rows of some files, in order. Every other row goes to `on_bad_row`.

    With a `half_life`, so does a row whose wild time would decay the model away.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        schema: Schema,
        options: TextOptions | None = None,
        half_life: float | None = None,
    ) -> None:
        self.paths = [os.fspath(path) for path in paths]
        self.schema, self.options, self.half_life = schema, options or TextOptions(), half_life
        self.on_bad_row: Callable[[BadRow], None] = _refuse
        self._sizes = [0 if p == STANDARD_INPUT else os.stat(p).st_size for p in self.paths]
        self.total_bytes = sum(self._sizes) if all(map(can_be_read_twice, self.paths)) else None
        self.bytes_read = 0
        self.bad_rows = 0

    def __iter__(self) -> Iterator[Rows]:
        parsed = self._parse()
        if self.half_life and self.schema.time:
            parsed = _without_wild_times(parsed, self.schema.time, self.half_life)
        for chunk, rows, faults in parsed:
            located = map(partial(_located, chunk), faults)
            for row in heapq.merge(chunk.refused, located, key=lambda row: row.line):
                self.on_bad_row(row)
                self.bad_rows += 1
            yield rows

    def _parse(self) -> Iterator[_Parsed]:
        comma = None if self.options.decimal is None else self.options.decimal == ","
        earlier = {name: Spelling() for name in self.schema.columns}
        for index, path in enumerate(self.paths):
            # Each file is settled by itself where it can be: one export may differ from the next.
            spellings = {name: Spelling(decimal_comma=comma) for name in self.schema.columns}
            for chunk in read_chunks(path, self.schema, self.options):
                self.bytes_read = sum(self._sizes[:index]) + chunk.position
                witnesses = partial(self._witnesses, index, earlier, chunk.comma_is_likely)
                try:
                    rows, faults = to_rows(chunk.columns, self.schema, spellings, witnesses)
                except Unsettled as doubt:
                    raise InputError(str(_located(chunk, doubt.fault))) from None
                yield _Parsed(chunk, rows, faults)
            for name, spelling in spellings.items():
                known = {key: value for key, value in vars(spelling).items() if value is not None}
                earlier[name] = replace(earlier[name], **known)

    def _witnesses(
        self, index: int, earlier: dict[str, Spelling], comma_is_likely: bool, name: str
    ) -> Witnesses:
        return Witnesses(
            lambda: self._scan(self.paths[index : index + 1], name),
            earlier[name],
            lambda: self._scan(self.paths[index + 1 :], name),
            comma_is_likely,
        )

    def _scan(self, paths: Sequence[str], name: str) -> Iterator[pa.Array]:
        for path in filter(can_be_read_twice, paths):
            for chunk in read_chunks(path, self.schema, self.options):
                yield plain(chunk.columns[name])


def _located(chunk: Chunk, fault: Fault) -> BadRow:
    line, text = chunk.origin(fault.row)
    return BadRow(chunk.file, line, fault.column, fault.reason, text)


def _without_wild_times(
    parsed: Iterable[_Parsed], name: str, half_life: float
) -> Iterator[_Parsed]:
    """Each part waits for the next, whose first row shows whether the clock came back."""
    latest = -np.inf
    for this, following in pairwise(chain(parsed, [None])):
        assert this is not None
        chunk, rows, faults = this
        times = to_numpy(rows.table["time"])
        after = to_numpy(following.rows.table["time"][:1]) if following else times[:0]
        wild = wild_times(times, latest, after, half_life)
        if wild.any():
            faults = list(faults)
            origins = np.delete(np.arange(len(times) + len(faults)), [f.row for f in faults])
            for row, time in zip(origins[wild].tolist(), times[wild].tolist(), strict=True):
                reason = f"{time_text(time, rows.dated)} is far ahead of the rows around it"
                faults.append(Fault(row, name, reason))
            rows, faults = Rows(rows.table.filter(to_arrow(~wild)), rows.dated), sorted(faults)
        latest = times.max(initial=latest, where=~wild)
        yield _Parsed(chunk, rows, faults)


def read_chunks(path: str, schema: Schema, options: TextOptions) -> Iterator[Chunk]:
    """The one place that chooses the reader of a file's format."""
    return read_delimited(path, schema, options)


def in_batches(parts: Iterable[Rows], next_size: Callable[[], int]) -> Iterator[Rows]:
    """Cut by the count of rows alone, so that a result does not depend on how files are split."""
    held: list[Rows] = []
    count, size = 0, next_size()
    for part in parts:
        while count + part.size >= size:
            yield Rows.join([*held, part.part(0, size - count)])
            part, held, count, size = part.part(size - count), [], 0, next_size()
        if part.size:
            held.append(part)
            count += part.size
    if held:
        yield Rows.join(held)


@contextmanager
def bad_rows_file(path: Path, inputs: Sequence[Path]) -> Iterator[Callable[[BadRow], None]]:
    """Yield a function that writes a bad row to a CSV file, with where it was and why."""
    refuse_overwriting(path, inputs)
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(BadRow._fields)
        yield lambda row: writer.writerow(map(_never_a_formula, row))


def refuse_overwriting(output: Path, others: Sequence[Path]) -> None:
    """Refuse an output that is one of the `others`, under whatever name."""
    for other in others:
        both_exist = os.path.exists(output) and os.path.exists(other)
        if os.path.realpath(output) == os.path.realpath(other) or (
            both_exist and os.path.samefile(output, other)
        ):
            raise InputError(f"{output} would overwrite {other}; choose another name")


def _never_a_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
