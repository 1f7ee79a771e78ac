"""The compress command on threads and on MPI ranks, beside the bare codec.

Each command is a whole process, with its compiled code cached; each rank has one thread. Counts
above the machine's cores show the memory and the size, but not the speed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import thinstream as ts
from benchmarks.harness import print_table
from benchmarks.runs import generate, measure, true_error
from thinstream.compression import SegmentEncoder


def bare_codec(source: Path, tol: float) -> tuple[float, int]:
    """The seconds and bytes of the codec alone, on snapshots that are already in memory."""
    data = np.load(source)
    encoder, size = SegmentEncoder(data.shape[1:], data.dtype, tol), 0
    start = time.perf_counter()
    for step, snapshot in enumerate(data, 1):
        encoder.append(snapshot)
        if encoder.is_full() or step == len(data):
            size += len(encoder.finish().data)
            encoder.clear()
    return time.perf_counter() - start, size


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks runs_scale", description=__doc__)
    parser.add_argument("--tol", type=float, default=1e-3)
    parser.add_argument("--seeds", type=int, default=1, help="runs of 708 MB, end to end")
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 3, 4])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--scratch", type=Path, help="keep the input here, and reuse it")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        source = (options.scratch or Path(temporary)) / f"combustion_{options.seeds}x200.npy"
        run, rows = Path(temporary) / "run.thin", []
        generate(source, options.seeds, 200)
        for ranks, threads in [(1, 1), (1, 2), *((count, 1) for count in options.ranks)]:
            line = ["compress", source, "--tol", options.tol, "-o", run, "--threads", threads]
            took, peak = min(measure(*line, ranks=ranks) for _ in range(options.repeats))
            error = true_error(source, iter(ts.open(run)["data"])) / options.tol
            rows.append(
                (f"{ranks} x {threads}", took, run.stat().st_size, f"{peak:.0f}", f"{error:.3f}")
            )
        ts.set_threads(1)
        rows.append(
            (
                "codec alone",
                *min(bare_codec(source, options.tol) for _ in range(options.repeats)),
                "",
                "",
            )
        )
    _, took, size, *_ = rows[0]
    print_table(
        ["ranks x threads", "s", "speed-up", "bytes", "size", "peak MB a rank", "error / tol"],
        [
            (n, f"{s:.2f}", f"{took / s:.2f}", f"{b:,}", f"{b / size:.4f}", *rest)
            for n, s, b, *rest in rows
        ],
    )
