"""How time and messages grow with the number of MPI ranks, or with --ids the number of ids.

Every rank appends the same block to a `Compressor`.
Real ranks are timed where there are cores for them. For any number, rank 0 is also run alone on a
stand-in communicator that repeats its messages, which measures all its work but the network's.
"""

import argparse
import json
import os
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks.combustion import snapshots
from benchmarks.harness import print_table, seconds

SIDE, VARIABLES, STEPS = 128, 12, 100


class Echo:
    """Rank 0 of `size` ranks that all say the same. It counts the bytes that one of them sends."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self.counts, self.blobs = 0, size, Counter[str](), b""

    def Get_rank(self) -> int:
        return 0

    def Get_size(self) -> int:
        return self.size

    def Dup(self) -> Echo:
        return self

    def Free(self) -> None:
        pass

    def Iallreduce(self, own: np.ndarray, total: np.ndarray) -> SimpleNamespace:
        self.counts.update(calls=1, reduced=own.nbytes)
        total[...] = own * self.size
        return SimpleNamespace(Test=lambda: True)

    Allreduce = Iallreduce

    def allreduce(self, item: object, op: Callable[[Any, Any], object]) -> object:
        self.counts.update(calls=1, reduced=len(pickle.dumps(item)))
        return reduce(op, [item] * self.size)

    def allgather(self, item: object) -> list[object]:
        data, self.last = pickle.dumps(item), item
        self.counts.update(calls=1, gathered=len(data))
        return [pickle.loads(data) for _ in range(self.size)]

    def bcast(self, item: object) -> object:
        self.counts.update(calls=1, broadcast=len(pickle.dumps(item)))
        return item

    def recv(self, source: int) -> list[bytes]:
        return pickle.loads(self.blobs)[: self.last]  # as many as rank 0 has just announced


def one_segment(path: Path, comm: object, data: np.ndarray, tol: float) -> dict[str, float]:
    """The seconds, and under `Echo` the messages, of the appends and the seal of a later one."""
    counts = getattr(comm, "counts", Counter[str]())
    options = {"variable_axis": 0, "split_axis": 1, "memory": "1TB", "comm": comm}
    with ts.Compressor(path, tol, mode="w", **options) as out:
        out.append(data[0])
        out.flush()
        counts.clear()
        start = time.perf_counter()
        for snapshot in data:
            out.append(snapshot)
        found = {f"append {key}": value / len(data) for key, value in counts.items()}
        counts.clear()
        middle = time.perf_counter()
        out.flush()
        found |= {"appends": middle - start, "seal": time.perf_counter() - middle, **counts}
    return found


def fastest(path: Path, comm: object, data: np.ndarray, tol: float) -> dict[str, float]:
    repeats = 1 if getattr(comm, "size", 1) > 100 else 3  # each rank adds a megabyte to the file
    runs = [one_segment(path, comm, data, tol) for _ in range(repeats)]
    return min(runs, key=lambda found: found["appends"] + found["seal"])


def hosvd_messages(size: int, data: np.ndarray, tol: float) -> list[object]:
    """The calls and bytes of a mean update, and of a read."""
    comm, row = Echo(size), list[object]([size])
    model = ts.StreamingHOSVD(tol, comm=comm, split_axis=1)
    for job, count in (lambda: list(map(model.update, data)), len(data)), (model.result, 1):
        comm.counts.clear()
        job()
        calls = comm.counts.pop("calls")
        row += [f"{calls / count:.1f}", f"{comm.counts.total() / count:,.0f}"]
    return row


def with_ids(ids: int) -> list[str]:
    """A rank-10 SVD with this many ids in each mode and as many cells, then 100,000 more events."""
    rng = np.random.default_rng(0)
    svd = ts.StreamingSVD(rank=10, memory="1TB")

    def popular(count: int) -> np.ndarray:
        return (ids * rng.random(count) ** 4).astype(np.int64)

    svd.update(ts.Events(np.stack([np.arange(ids), rng.permutation(ids)], 1)))
    svd.update(ts.Events(np.stack([popular(ids // 10), popular(ids // 10)], 1)))
    batches = [ts.Events(np.stack([popular(100), popular(100)], 1)) for _ in range(1000)]
    update = np.median([seconds(partial(svd.update, batch), 1) for batch in batches])
    refresh = seconds(svd.refresh, 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # it only grows, as ids do
    return [f"{ids:,}", f"{update * 1e6:.0f}", f"{refresh:.2f}", f"{peak / 1e6:.0f}"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks scale", description=__doc__)
    parser.add_argument("--tol", type=float, default=1e-2)
    parser.add_argument("--real", type=int, nargs="*", default=[2], help="numbers of real ranks")
    parser.add_argument("--ids", type=int, nargs="+", help="numbers of ids, ascending")
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.ids:
        header = ["ids a mode", "100 events, us", "refresh, s", "peak MB"]
        print_table(header, map(with_ids, options.ids))
        return
    from mpi4py import MPI

    if options.as_rank:
        data = np.load(options.as_rank.with_suffix(".npy"))
        found = fastest(options.as_rank, MPI.COMM_WORLD, data, options.tol)
        if MPI.COMM_WORLD.rank == 0:
            print(json.dumps(found))
        return
    with tempfile.TemporaryDirectory() as folder:
        path, data = Path(folder, "run.thin"), np.array(list(snapshots(SIDE, VARIABLES, STEPS)))
        np.save(path.with_suffix(".npy"), data)
        results = {"1": fastest(path, None, data, options.tol)}
        stored = ts.open(path).contents
        last = stored.segments[-1].record
        blobs = [stored.log.read(last.blob(index), "") for index in range(last.blobs)]
        for size in options.real:
            line = ["mpiexec", "-n", str(size), sys.executable, "-m", "benchmarks", "scale"]
            line += ["--tol", str(options.tol), "--as-rank", str(path)]
            results[f"{size}, real"] = json.loads(subprocess.check_output(line, env=os.environ))
        for size in sorted({*options.real, 10, 100, 1000}):
            comm = Echo(size)
            comm.blobs = pickle.dumps(blobs)
            results[f"{size}, stand-in"] = fastest(path, comm, data, options.tol)
    print(f"A block is {data.nbytes:,} bytes a segment, and {sum(map(len, blobs)):,} compressed.")
    header = ["StreamingHOSVD, ranks", "calls an update", "their bytes", "calls a read", "bytes"]
    print_table(header, [hosvd_messages(size, data, options.tol) for size in (2, 4)])
    keys = ["appends", "seal", "append calls", "append reduced", "calls", "reduced", "gathered"]
    header = ["ranks", "appends, s", "seal, s", "calls an append", "their bytes", "calls a seal"]
    header += ["bytes reduced", "bytes gathered", "bytes broadcast"]
    cells = [
        [f"{r[k]:.4g}" if k in r else "" for k in [*keys, "broadcast"]] for r in results.values()
    ]
    print_table(header, [[name, *row] for name, row in zip(results, cells, strict=True)])
