"""Whatever a log's form, and however it grows between runs, each of its rows is taken once."""

import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from thinstream.formats import sources
from thinstream.formats.events import EventFiles
from thinstream.formats.ledger import Ledger
from thinstream.formats.schema import Schema


def lines(header, form, rows):
    return (header + "".join(form.format(*row) for row in rows)).encode()


def as_parquet(rows):
    table, file = pa.table(list(zip(*rows, strict=True)), ["a", "b"]), pa.BufferOutputStream()
    parquet.write_table(table, file, row_group_size=7)
    return file.getvalue().to_pybytes()


WRITERS = [
    lambda rows: lines("a,b\n", '"{}",{}\n', rows),
    lambda rows: gzip.compress(lines("Title\r\n\r\nA;B\r\n", "{};{}\r\n", rows)),
    lambda rows: lines("", '{{"a": "{}", "b": "{}"}}\n', rows),
    lambda rows: lines("#separator \\x09\n#fields\ta\tb\n", "{}\t{}\n", rows) + b"#close\n",
    as_parquet,
]
label = st.sampled_from(["7", "007", "NA", "é", "x y"])


@given(
    st.lists(st.lists(st.tuples(label, label | st.just("")), min_size=1, max_size=30), max_size=4),
    st.sampled_from(WRITERS),
    st.sampled_from([11, 100, 1 << 20]),
)
def test_a_growing_log_gives_each_row_once(tmp_path_factory, additions, write, block):
    path, state = tmp_path_factory.mktemp("log") / "log", Ledger().to_state()
    written, taken, bad = [], [], 0
    for rows in additions:
        written += rows
        path.write_bytes(write(written))
        for _ in range(2):  # the second run finds nothing new
            ledger = Ledger.from_state(json.loads(json.dumps(state)))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(sources, "BLOCK_BYTES", block)
                files = EventFiles(
                    [path], Schema(("a", "b")), ledger=ledger, resume=True, tolerant=True
                )
                for part in files:
                    taken += [tuple(row.values()) for row in part.rows.table.to_pylist()]
                    bad += len(part.bad)
                    ledger.record(part.entry)
            state = ledger.to_state()
        assert taken == [row for row in written if row[1]]
        assert len(taken) + bad == ledger.rows == len(written)
