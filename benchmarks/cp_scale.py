"""Streaming CP of large slices on several threads, and on several MPI ranks, beside one core.

A rank gets every n-th event of a slice. Raw events are shuffled and repeat cells; sorted ones are
distinct, and a rank gets a block of them.
"""

import argparse
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks.cp_streams import Stream, planted_counts, planted_gaussian
from benchmarks.harness import print_table, seconds
from thinstream import threads


class Metered:
    """A communicator that counts the bytes of the arrays that this rank hands to it."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.bytes = comm, 0

    def __getattr__(self, name: str) -> Any:
        def call(sent: Any, *others: Any) -> None:
            self.bytes += (sent[0] if isinstance(sent, tuple) else sent).nbytes
            found(sent, *others)

        found = getattr(self.comm, name)
        return call if name.startswith("All") else found


def _raw(stream: Stream) -> list[ts.Events]:
    rng = np.random.default_rng(0)
    cells = (np.repeat(x.coords, x.values.astype(int), axis=0) for x in stream.slices)
    return [ts.Events(each[rng.permutation(len(each))]) for each in cells]


def _each_slice(init: ts.CP, slices: list[Any], **options: Any) -> float:
    model = ts.StreamingCP(len(init.weights), init=init, **options)
    return min(seconds(partial(model.update, x), 1) for x in 4 * slices)


def _formula(init: ts.CP, slices: list[ts.Events], ranks: int) -> int:
    """The bytes that a rank sends for a slice, less its flags and temporal rows."""
    shape, events = [len(a) for a in init.factors[:-1]], np.mean(list(map(len, slices)))
    raw = slices[0].values is None
    cells = 8 * (len(shape) + (not raw)) * events / ranks
    if events < max(20_000, sum(shape)):
        return round(cells)
    return round(raw * cells + 8 * len(init.weights) * sum(shape) + 4 * len(shape) * max(shape))


def _on_ranks(job: Path) -> None:
    from mpi4py import MPI

    comm, results = Metered(MPI.COMM_WORLD), []
    for init, slices, options in pickle.loads(job.read_bytes()):
        if slices[0].values is None:
            parts = [ts.Events(x.coords[comm.rank :: comm.size]) for x in slices]
        else:
            split = ([np.array_split(a, comm.size) for a in (x.coords, x.values)] for x in slices)
            parts = [ts.Events(coords[comm.rank], values[comm.rank]) for coords, values in split]
        comm.bytes = 0
        each = _each_slice(init, parts, comm=comm, **options)
        results.append((each, comm.bytes // (4 * len(slices))))
    if comm.rank == 0:
        job.write_bytes(pickle.dumps(results))


def _spread(cases: list[Any], ranks: int) -> list[tuple[float, int]]:
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps(cases))
        command = [mpiexec, "-n", str(ranks), sys.executable, "-m", "benchmarks.cp_scale", job]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        return pickle.loads(job.read_bytes())


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks cp_scale", description=__doc__)
    parser.add_argument("--cores", type=int, default=2)
    cores = parser.parse_args(argv).cores

    def on_threads(job: Any) -> list[Any]:
        times = []
        for count in (1, cores, 1, cores):
            ts.set_threads(count)
            times.append(job())
        ts.set_threads(1)
        return [min(times[::2]), min(times[1::2])]

    cases, rows = {}, []
    for size, events in ((100, 1000), (2000, 200_000), (20_000, 1_000_000)):
        stream = planted_counts((size, size, 50), events, count=2, spread=0.2)
        name = f"{size:,} x {size:,} x 50, {events:,} events"
        cases[f"{name}, raw"] = stream.truth, _raw(stream), {}
        cases[f"{name}, sorted"] = stream.truth, stream.slices, {}
    cases[f"{name}, sorted, gaussian"] = stream.truth, stream.slices, {"loss": "gaussian"}
    for (label, (init, slices, options)), (spread, sent) in zip(
        cases.items(), _spread(list(cases.values()), cores), strict=True
    ):
        one, many = on_threads(partial(_each_slice, init, slices, **options))
        times = (f"{t * 1e3:.3g} ({one / t:.2f} x)" for t in (many, spread))
        sizes = f"{sent:,}", f"{_formula(init, slices, cores):,}"
        rows.append([label, f"{one * 1e3:.3g}", *times, *sizes])
    header = ["a slice at rank 16", "ms on 1 core", f"{cores} threads", f"{cores} ranks"]
    print_table([*header, "bytes that a rank sends", "by the formula"], rows)

    dense = planted_gaussian((1500, 1500), 16, count=2)
    positive = planted_gaussian((600, 600), 16, count=2)
    adam = ts.Adam(samples=100_000, value_samples=100_000, epochs=1, steps=2)
    fit = partial(ts.static_gcp, stream.tensor(1), 16, max_iterations=5)
    waves = np.ones((2, 50_000))
    jobs = {
        "the machine's own limit: independent sines": partial(
            seconds, partial(threads.each, lambda row: [np.sin(row) for _ in range(40)], waves)
        ),
        "a dense 1,500 x 1,500 slice, gaussian": partial(
            _each_slice, dense.truth, dense.slices, loss="gaussian"
        ),
        "a dense 600 x 600 slice, gamma": partial(
            _each_slice, positive.truth, list(map(np.abs, positive.slices[:1])), loss="gamma"
        ),
        "ts.Adam with 200,000 samples": partial(
            _each_slice, stream.truth, stream.slices[:1], solver=replace(adam, temporal=adam)
        ),
        "a short static fit of 1,000,000 events": partial(seconds, fit, 1),
    }
    pairs = ((label, *on_threads(job)) for label, job in jobs.items())
    rows = [[label, f"{a * 1e3:.3g}", f"{b * 1e3:.3g} ({a / b:.2f} x)"] for label, a, b in pairs]
    print_table(["other work", *header[1:3]], rows)


if __name__ == "__main__":
    _on_ranks(Path(sys.argv[1]))
