"""Rows put in the order of their time slices, through a temporary file when they are many."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from thinstream.formats.buffers import to_arrow, to_numpy
from thinstream.formats.events import in_batches
from thinstream.formats.rows import Rows

RUN_ROWS = 1 << 19
_PIECES_A_RUN = 256


class _Piece(NamedTuple):
    first_slice: int
    offset: int
    length: int


def in_slice_order(parts: Iterable[Rows], run_rows: int = RUN_ROWS) -> Iterator[Rows]:
    """An external merge sort. Memory holds about one run, and a 256th of each other run.

    Sorted runs are written in pieces. Read back in the order of their first slices, the pieces
    complete every slice before the first of the next piece.
    """
    with tempfile.SpooledTemporaryFile(32 << 20) as spill:
        pieces, dated, schema = [], False, None
        for run in in_batches(parts, lambda: run_rows):
            table, dated = _sorted(_decoded(run.table)), dated or run.dated
            schema = table.schema
            for batch in table.to_batches(max(run_rows // _PIECES_A_RUN, 1)):
                offset = spill.tell()
                pieces.append(
                    _Piece(batch["slice"][0].as_py(), offset, spill.write(batch.serialize()))
                )
        pieces.sort()
        pool, fresh = [], 0
        for piece, following in zip(pieces, [*pieces[1:], None], strict=False):
            pool.append(_read(spill, piece, schema))
            fresh += pool[-1].num_rows
            if following is None:
                yield Rows(_sorted(pa.concat_tables(pool)), dated)
            elif fresh >= run_rows // 4:
                table = _sorted(pa.concat_tables(pool))
                slices = to_numpy(table["slice"])
                ready = np.searchsorted(slices, following.first_slice)
                if not ready and len(slices) > run_rows:  # a slice too large to pass on whole
                    ready = np.searchsorted(slices, following.first_slice, "right")
                yield Rows(table[:ready], dated)
                pool, fresh = [table[ready:]], 0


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


def _read(spill: IO[bytes], piece: _Piece, schema: pa.Schema) -> pa.Table:
    spill.seek(piece.offset)
    batch = pa.ipc.read_record_batch(pa.py_buffer(spill.read(piece.length)), schema)
    return pa.Table.from_batches([batch])
