"""Fuzz the readers of tables, logs and tensors: python fuzz/tables.py [-max_total_time=SECONDS].

An input is three bytes of options and then a file. Reading it may only succeed or raise InputError,
within libFuzzer's limits on time and memory, and what it yields must be fit for a model.
"""

import atexit
import gzip
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np

# Kernels are compiled apart from the usual cache, so that an index out of bounds raises.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), "thinstream-fuzz-kernels")
import thinstream.formats.jsonscan  # noqa: F401  Numba cannot compile instrumented code

with atheris.instrument_imports(include=["thinstream"]):
    from thinstream import InputError
    from thinstream.formats import jsonlines, sources, tensors  # noqa: F401
    from thinstream.formats.chunks import ReadOptions
    from thinstream.formats.clock import Clock
    from thinstream.formats.events import EventFiles
    from thinstream.formats.parts import Part
    from thinstream.formats.schema import Schema

FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)
SCHEMAS = [
    Schema(("a", "b"), "t", "w"),
    Schema(("a", "t:hour"), "t", "w", every="1h"),
    Schema(("a", "t:1d"), "t", epoch=True),
    Schema(("1", "2")),
    Schema(("1", "2"), "3", every=1),
    Schema(("sa", "da"), "ts", "ibyt"),
    Schema(("SrcAddr", "DstAddr"), "StartTime"),
    Schema(("a", "b.c"), "t", time_format="%d %b %Y %I:%M %p %z"),
]
OPTIONS = [{}, {"header": False}, {"format": "tns"}, {"missing": "none"}, {"decimal": ","}]
BLOCKS = [1 << 20, 16, 61]
SEEDS = [  # a schema, options and a file
    (0, 0, b'a,b,t,w\nx,"y,\n""z",2024-01-31T17:05:00.25+01:00,1e3\nx,y,2024-02-01,"1,234.5"\n'),
    (1, 0, "Title\r\n\r\nA; b;t;w\r\né;y;31.01.24 5:05 PM;1.234,5\r\n".encode("utf-16")),
    (2, 3, b"a\tt\nx\t1706720700000\n\t1706720700001\nx\t9e12\nx\t1706720700002\n"),
    (2, 0, gzip.compress(b"a|t\nx|31/Jan/2024:17:05:00 +0100\n", mtime=0)),
    (0, 0, b'{"a":"x\\u00e9","b":7,"t":1.5,"w":-2e1,"n":[{},null]}\n{"a":true}\n'),
    (7, 0, b'{"a":"x","b":{"c":"y"},"t":"31 Jan 2024 05:05 PM +0100"}\n'),
    (0, 3, b"#separator \\x09\n#unset_field\t-\n#fields\tt\ta\tb\tw\n1.5\tx\\x09\t-\t3\n#close\n"),
    (5, 0, b"ts,sa,da,ibyt\n2024-01-31 17:05:00,x,y,3\nSummary\nflows,bytes,packets,a\n1,3,1,0\n"),
    (6, 0, b"StartTime,Proto,SrcAddr,DstAddr\n2011/08/10 09:46:53.04, tcp,x,y\n1,man,0,0\n"),
    (3, 0, b"# FromNodeId\tToNodeId\n0\t1\n2  3\n"),
    (4, 2, b"# cells\n1 2 1 0.5\n2 1 3 -1\n"),
    (3, 0, b"sptensor indices-start-at-zero\n2\n2 2\n1\n0 1 1.5\n"),
    (3, 0, b"tensor\n2\n2 1\n1\n2\n"),
    (3, 0, b"ktensor\n2\n1 2\n1\n3\nmatrix\n2\n1 1\n1\nmatrix\n2\n2 1\n1\n2\n"),
    (3, 0, b"%%MatrixMarket matrix coordinate real skew-symmetric\n2 2 1\n2 1 4\n"),
    (3, 0, b"%%MatrixMarket matrix array real symmetric\n2 2\n1\n2\n3\n"),
]


def one_input(data):
    if len(data) < 3:
        return
    schema, options, sources.BLOCK_BYTES = (
        choices[byte % len(choices)]
        for choices, byte in zip((SCHEMAS, OPTIONS, BLOCKS), data, strict=False)
    )
    (path := FOLDER / "table").write_bytes(data[3:])
    files = EventFiles([path], schema, ReadOptions(**options), Clock(1e4), tolerant=True)
    count = 0
    with suppress(InputError):
        for part in files:
            assert isinstance(part, Part)
            part.rows.table.validate(full=True)
            assert not any(column.null_count for column in part.rows.table.columns)
            for numbers in map(part.rows.numbers, ("time", "weight")):
                assert numbers is None or np.isfinite(numbers).all()
            count += part.rows.size + len(part.bad)
            assert count == part.entry.taken, "a row was lost, or counted twice"


if __name__ == "__main__":
    (corpus := FOLDER / "corpus").mkdir()
    for index, (schema, options, content) in enumerate(SEEDS):
        (corpus / str(index)).write_bytes(bytes([schema, options, 0]) + content)
    limits = ["-rss_limit_mb=1500", "-timeout=20", "-max_len=400"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:], str(corpus)], one_input)
    atheris.Fuzz()
