"""`Stream` on tables in memory, and the commands for events as whole processes.

None has a peer. A table stands beside hashing each of its columns once in Arrow, and a command
beside a process that only reads its file.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv

import thinstream as ts
from benchmarks.command import BARE_READ, COMMAND, cost
from benchmarks.everything.case import SCALES, Case

READ = "one read"
LIBRARIES = {"Arrow": pa.table, "pandas": pa.Table.to_pandas, "Polars": pl.from_arrow}
CALLS = 50
BARE_LOAD = "import sys, numpy; [numpy.fromfile(path, 'u1') for path in sys.argv[1:]]"


def _flows(rows: int, hosts: int, rng: np.random.Generator) -> pa.Table:
    """Pairs of Zipf popularity, except that every source occurs. Times run over 100 hours."""
    src, dst = rng.zipf(1.3, (2, rows)) * np.array([[7919], [104_729]]) % hosts
    src[rng.permutation(rows)[:hosts]] = np.arange(min(hosts, rows))
    when = pa.array(1_700_000_000 + np.arange(rows) * 360_000 // rows, pa.timestamp("s"))
    return pa.table({"src": src, "dst": dst, "when": when})


def _columns(flows: pa.Table) -> dict[str, pa.Table]:
    text = {name: flows[name].cast(pa.string()) for name in ("src", "dst")}
    return {
        "integers": flows.select(["src", "dst"]),
        "text": pa.table(text),
        "categories": pa.table({name: each.dictionary_encode() for name, each in text.items()}),
        "text and dates": pa.table(text | {"when": flows["when"]}),
    }


def _stream(table: Any, **options: Any) -> ts.Stream:
    time = "when" if "when" in pa.table(table[:1]).column_names else None
    return ts.Stream(ts.StreamingSVD(10), ["src", "dst"], time, **options).update(table)


def _hash(table: Any) -> None:
    for column in pa.table(table).columns:
        column.unique()


def _a_call(job: Callable[[Any], object], batches: Iterator[Any]) -> float:
    chosen, start = list(islice(batches, CALLS)), time.perf_counter()
    for batch in chosen:
        job(batch)
    return (time.perf_counter() - start) / CALLS


def _calls(
    feature: str, interface: str, name: str, job: Callable[[Any], object], table: Any, size: int
) -> Case:
    batches = cycle(table[start : start + size] for start in range(0, len(table), size))
    ours, peer = (partial(_a_call, each, batches) for each in (job, _hash))
    return Case(feature, interface, f"{name}, {size} a call", ours, READ, peer)


def _tables(size: float, rng: np.random.Generator) -> Iterator[Case]:
    rows = int(100_000 * size)
    flows = _flows(2 * rows, max(rows // 50, 20), rng)
    for name, whole in _columns(flows).items():
        for library, convert in LIBRARIES.items():
            past, later = convert(whole[:rows]), convert(whole[rows:])
            yield Case(
                "Stream.update",
                library,
                f"{name}, {rows:,} at once",
                partial(_stream, past),
                READ,
                partial(_hash, past),
            )
            for count in (1, 100):
                yield _calls("Stream.update", library, name, _stream(past).update, later, count)
    many = _columns(_flows(3 * rows, rows, rng))["text"]
    past, later, name = many[: 2 * rows], many[2 * rows :], f"{rows:,} labels"
    yield Case("Stream.update", "Arrow", name, partial(_stream, past), READ, partial(_hash, past))
    for option in ("shared_labels", "scores"):
        stream = _stream(past, **{option: True})
        yield _calls(f"Stream.update, {option}", "Arrow", name, stream.update, later, 1)
    for method in ("predict", "score"):
        yield _calls(f"Stream.{method}", "Arrow", name, getattr(stream, method), later, 1)
    cp = ts.Stream(ts.StreamingCP(10), ["src", "dst"], "when", every="1h").update(flows[:rows])
    batches = (flows[rows + k : rows + k + 1] for k in range(rows))
    ours, peer = (partial(_a_call, each, batches) for each in (cp.update, _hash))
    yield Case("Stream.update, CP", "Arrow", "integers and dates, 1 a call", ours, READ, peer)


def _wall(*arguments: object) -> float:
    return cost(list(arguments)).wall


def _commands(size: float, rng: np.random.Generator, folder: Path) -> Iterator[Case]:
    rows, hosts = int(500_000 * size), int(50_000 * size)
    log, model, other = folder / "flows.csv", folder / "a.thin", folder / "b.thin"
    csv.write_csv(_flows(rows, hosts, rng), log)
    name, read = (
        f"{rows:,} rows of CSV",
        partial(_wall, sys.executable, "-c", BARE_READ, log, False),
    )
    for line in (
        "svd --modes src,dst",
        "tucker --modes src,dst,when:hour",
        "cp --modes src,dst --time when --every 1h",
    ):
        ours = partial(_wall, *COMMAND, *line.split(), log, "-o", folder / "out.thin")
        yield Case(line.split()[0], "command", name, ours, READ, read)
    for path in (model, other):
        ts.save(_stream(_flows(rows, hosts, rng)), path)
    for feature, *options in (
        ["info"],
        ["query", "--similar", 0],
        ["export", "-o", folder / "factors.csv"],
        ["report"],
        ["merge", other, "-o", folder / "out.thin"],
    ):
        ours = partial(_wall, *COMMAND, feature, model, *options)
        read = partial(_wall, sys.executable, "-c", BARE_LOAD, model, *[other] * (other in options))
        yield Case(feature, "command", f"an SVD of {hosts:,} sources", ours, READ, read)


def cases(scale: str, seed: int) -> Iterator[Case]:
    rng = np.random.default_rng(seed)
    yield from _tables(SCALES[scale], rng)
    with tempfile.TemporaryDirectory() as folder:
        yield from _commands(SCALES[scale], rng, Path(folder))
