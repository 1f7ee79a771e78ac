"""Shards: the error of a merge, what a shard costs, and two Dask workers beside one."""

import argparse
import os
import pickle
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy import sparse
from scipy.sparse.linalg import svds

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import DATA, print_table, seconds


def streams(events: int) -> Iterator[tuple[str, Any]]:
    yield "flows", flows(events=events)
    if (path := DATA / "streams" / "email-Eu-core-temporal.txt.gz").exists():
        yield "email-Eu", np.loadtxt(path, np.int64)[:, :2]


def empty(order: int = 2) -> Any:
    model = ts.StreamingSVD(10) if order == 2 else ts.StreamingTucker((4,) * order)
    return ts.Stream(model, list("abc"[:order]))


def table(coords: Any) -> pa.Table:
    return pa.table(dict(zip("abc", coords.T, strict=False)))


def merges(events: int) -> Iterator[list[object]]:
    """The best SVD is ARPACK's of the whole. For Tucker it is one converged fit of all rows."""
    for name, coords in [*streams(events), ("flows, Tucker", flows(events=events, order=3))]:
        order = coords.shape[1]
        best = empty(order).update(table(coords)).refresh().model.error
        if order == 2:
            matrix = sparse.csr_array((np.ones(len(coords)), tuple(coords.T)))
            best = np.sqrt(1 - np.sum(svds(matrix, 10)[1] ** 2) / np.sum(matrix.data**2))
        for count in (4, 64):
            start = time.perf_counter()
            shards = [empty(order).update(table(part)) for part in np.array_split(coords, count)]
            fitting = (time.perf_counter() - start) / count
            cells = np.mean([shard.model.cells for shard in shards])
            size = np.mean([len(pickle.dumps(shard)) for shard in shards])
            merging = seconds(partial(ts.merge, shards), 2)
            ratio = ts.merge(shards).model.error / best
            costs = [f"{cells:,.0f}", f"{size / 1e6:.2f}", f"{1e3 * fitting:.0f}"]
            yield [name, count, f"{ratio:.6f}", *costs, f"{1e3 * merging:.0f}"]


def log(name: str, rows: int) -> pa.Table:
    """DARPA, repeated if need be, has few distinct cells. In flows a fifth of the rows are new."""
    if name == "flows":
        return table(flows(events=rows))
    names = pyarrow.csv.ReadOptions(column_names=["a", "b", "when", "label"])
    once = pyarrow.csv.read_csv(DATA / "streams" / "darpa1998.csv.gz", names)
    return pa.concat_tables([once] * (rows // len(once) + 1))


def pin(dask_worker: Any) -> None:
    """Give a worker one core, as it would have one machine. Linux only."""
    pa.set_cpu_count(1)
    core = sorted(os.sched_getaffinity(0))[dask_worker.name]
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})


def workers(name: str, files: int, rows: int) -> Iterator[list[object]]:
    from distributed import Client, LocalCluster

    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.csv") for number in range(files)]
        whole = log(name, files * rows)
        for number, path in enumerate(paths):
            pyarrow.csv.write_csv(whole.slice(number * rows, rows), path)
        times = {}
        with LocalCluster(n_workers=2, threads_per_worker=1, **where) as cluster:
            client = Client(cluster)
            client.run(pin)
            for count in (2, 1):
                cluster.scale(count)
                while len(client.nthreads()) != count:
                    time.sleep(0.1)
                ts.fit_shards(empty(), paths[:2], client)  # loads the compiled code
                times[count] = seconds(partial(ts.fit_shards, empty(), paths, client), 2)
            client.close()
    ratio = f"{times[1] / times[2]:.2f}"
    yield [name, f"{files} x {rows:,}", f"{times[1]:.2f}", f"{times[2]:.2f}", ratio]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["merge", "dask"])
    parser.add_argument("--events", type=int, default=1_000_000, help="in all, or in a Dask file")
    parser.add_argument("--stream", choices=["darpa", "flows"], default="darpa", help="for Dask")
    parser.add_argument("--files", type=int, default=16)
    options = parser.parse_args(argv)
    if options.part == "merge":
        costs = ["cells a shard", "MB a shard", "ms to fit one", "ms to merge all"]
        print_table(["stream", "shards", "error / best", *costs], merges(options.events))
    else:
        header = ["stream", "files x rows", "s, 1 worker", "s, 2 workers", "speed-up"]
        print_table(header, workers(options.stream, options.files, options.events))
