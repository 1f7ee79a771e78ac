"""The compress command on threads and on MPI ranks, and both models on threads in one process.

Each command is a whole process, with its compiled code cached; each rank has one thread. Counts
above the machine's cores show the memory and the size, but not the speed.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import thinstream as ts
from benchmarks.compression import compress
from benchmarks.harness import print_table, seconds
from benchmarks.runs import generate, measure, true_error


def in_process(source: Path, run: Path, tol: float, repeats: int) -> Iterator[list[str]]:
    """On snapshots that are in memory, with one and two threads in turn."""
    data = np.load(source)

    def hosvd() -> None:
        model = ts.StreamingHOSVD(tol)
        for snapshot in data:
            model.update(snapshot)
        model.result()

    def timed(job: Callable[[], None], threads: int) -> float:
        ts.set_threads(threads)
        return seconds(job, 1)

    jobs = {
        "Compressor": partial(compress, {"u": data}, run, tol, "spread"),
        "StreamingHOSVD": hosvd,
    }
    for name, job in jobs.items():
        one, two = np.min([[timed(job, 1), timed(job, 2)] for _ in range(repeats)], axis=0)
        yield [name, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks runs_scale", description=__doc__)
    parser.add_argument("--tol", type=float, default=1e-3)
    parser.add_argument("--seeds", type=int, default=1, help="runs of 708 MB, end to end")
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 3, 4])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", type=Path, help="keep the input here, and reuse it")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        source = (options.scratch or Path(temporary)) / f"combustion_{options.seeds}x200.npy"
        run, rows = Path(temporary) / "run.thin", []
        generate(source, options.seeds, 200)
        for ranks, threads in [(1, 1), (1, 2), *((count, 1) for count in options.ranks)]:
            repeats = options.repeats if ranks <= (os.cpu_count() or 1) else 1
            line = ["compress", source, "--tol", options.tol, "-o", run, "--threads", threads]
            took, peak = min(measure(*line, ranks=ranks) for _ in range(repeats))
            error = true_error(source, iter(ts.open(run)["data"])) / options.tol
            rows.append(
                (f"{ranks} x {threads}", took, run.stat().st_size, f"{peak:.0f}", f"{error:.3f}")
            )
        header = ["in one process", "1 thread, s", "2 threads, s", "speed-up"]
        print_table(header, in_process(source, run, options.tol, options.repeats))
    _, took, size, *_ = rows[0]
    print_table(
        ["ranks x threads", "s", "speed-up", "bytes", "size", "peak MB a rank", "error / tol"],
        [
            (n, f"{s:.2f}", f"{took / s:.2f}", f"{b:,}", f"{b / size:.4f}", *rest)
            for n, s, b, *rest in rows
        ],
    )
