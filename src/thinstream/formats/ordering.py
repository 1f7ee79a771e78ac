"""Rows put in the order of their time slices, through a temporary file when they are many."""

import math
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from thinstream.formats.buffers import to_arrow, to_numpy
from thinstream.formats.outputs import naming
from thinstream.formats.rows import Rows

RUN_ROWS = 1 << 19
_PIECES_A_RUN = 256


class _Piece(NamedTuple):
    first_slice: int
    offset: int
    length: int
    schema: pa.Schema


class Sorter:
    """A stable external merge sort. Memory holds about one run, and a 256th of each other run.

    Sorted runs are written in pieces. Read back in the order of their first slices, the pieces
    complete every slice before the first of the next piece.
    """

    def __init__(self, run_rows: int = RUN_ROWS) -> None:
        self._run_rows, self._dated = run_rows, False
        self._spill = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self._pieces: list[_Piece] = []
        self._held: list[Rows] = []
        self._held_rows = 0
        self.last_slice = -math.inf

    def add(self, rows: Rows) -> None:
        self.last_slice = max(self.last_slice, int(to_numpy(rows.table["slice"]).max()))
        self._held.append(rows)
        self._held_rows += rows.size
        if self._held_rows >= self._run_rows:
            self._write()

    def _write(self) -> None:
        """If the disk is full, the rows are still held."""
        run, pieces = Rows.join(self._held), []
        table, self._dated = _sorted(_decoded(run.table)), self._dated or run.dated
        with naming(f"{tempfile.gettempdir()} (TMPDIR, where rows are sorted)"):
            for batch in table.to_batches(max(self._run_rows // _PIECES_A_RUN, 1)):
                offset, length = self._spill.tell(), self._spill.write(batch.serialize())
                pieces.append(_Piece(batch["slice"][0].as_py(), offset, length, table.schema))
            self._spill.flush()
        self._pieces, self._held, self._held_rows = self._pieces + pieces, [], 0

    def __iter__(self) -> Iterator[Rows]:
        """Once, in parts that may end within a slice."""
        if self._held_rows:
            self._write()
        pieces = sorted(self._pieces, key=lambda piece: piece[:2])
        pool: dict[int, Rows] = {}  # by offset, which keeps the order of the input
        fresh = 0
        with self._spill:
            for piece, following in zip(pieces, [*pieces[1:], None], strict=False):
                pool[piece.offset] = rows = self._read(piece)
                fresh += rows.size
                if following and fresh < self._run_rows // 4:
                    continue
                ready = self._ready(pool, following)
                if ready:
                    yield Rows(_sorted(Rows.join(ready).table), self._dated)
                fresh = 0

    def _ready(self, pool: dict[int, Rows], following: _Piece | None) -> list[Rows]:
        """Take from `pool` the rows that come before the first of the `following` piece."""
        ready = []
        for offset in sorted(pool):
            rows, count = pool.pop(offset), None
            if following:
                limit = following.first_slice + (offset < following.offset)
                count = int(np.searchsorted(to_numpy(rows.table["slice"]), limit))
                if count < rows.size:
                    pool[offset] = rows.part(count)
            if count != 0:
                ready.append(rows.part(0, count))
        return ready

    def _read(self, piece: _Piece) -> Rows:
        self._spill.seek(piece.offset)
        data = pa.py_buffer(self._spill.read(piece.length))
        return Rows(pa.Table.from_batches([pa.ipc.read_record_batch(data, piece.schema)]))


def _decoded(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type):
            chunks = [chunk.dictionary_decode() for chunk in table[index].chunks]
            table = table.set_column(index, field.name, pa.chunked_array(chunks))
    return table


def _sorted(table: pa.Table) -> pa.Table:
    table = table.combine_chunks()
    slices = to_numpy(table["slice"])
    if (slices[1:] >= slices[:-1]).all():
        return table
    return table.take(to_arrow(np.argsort(slices, kind="stable")))
