"""The compress and extract commands on a short and a long run: peak memory and time.

Each figure is a whole process, with its compiled code cached. The long run is ten short ones with
different seeds, end to end. It needs about 9 GB in the scratch folder.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.combustion import snapshots
from benchmarks.harness import print_table

SIDE, VARIABLES, LONGER = 192, 12, 10
_WATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def generate(path: Path, seeds: int, steps: int) -> None:
    if path.exists():
        return
    shape = (seeds * steps, VARIABLES, SIDE, SIDE)
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for seed in range(seeds):
            for snapshot in snapshots(SIDE, VARIABLES, steps, seed):
                file.write(snapshot.data)
    unfinished.rename(path)


def measure(*arguments: object, ranks: int = 1) -> tuple[float, float]:
    """The seconds of one command, and the peak resident megabytes of its largest process."""
    command = [sys.executable, "-m", "thinstream", *map(str, arguments)]
    if ranks > 1:
        command = ["mpiexec", "-n", str(ranks), *command, "--mpi"]
    # A child's peak starts from its parent's, so the command's parent is a small one.
    took, peak = subprocess.check_output([sys.executable, "-S", "-c", _WATCH, *command]).split()
    return float(took), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e6


def true_error(original: Path, restored: Iterable[np.ndarray]) -> float:
    """Relative to the spread. Mapping a snapshot at a time keeps this process small."""
    count = total = squares = error = 0.0
    for x, y in zip(each_snapshot(original), restored, strict=True):
        x, difference = x.ravel(), (x - y).ravel()
        count, total, squares = count + x.size, total + x.sum(), squares + x @ x
        error += difference @ difference
    return float(np.sqrt(error / (squares - total**2 / count)))


def each_snapshot(path: Path) -> Iterator[np.ndarray]:
    return (np.load(path, mmap_mode="r")[t] for t in range(len(np.load(path, mmap_mode="r"))))


def one_run(source: Path, steps: int, tol: float) -> dict[str, float]:
    run, back = source.with_suffix(".thin"), source.with_name("back.npy")
    found = {"input, MB": source.stat().st_size / 1e6}
    run.unlink(missing_ok=True)
    found["compress, s"], found["compress, peak MB"] = measure(
        "compress", source, "--tol", tol, "-o", run
    )
    found["output, MB"] = run.stat().st_size / 1e6
    found["extract, s"], found["extract, peak MB"] = measure("extract", run, "-o", back)
    found["true error / tolerance"] = true_error(source, each_snapshot(back)) / tol
    back.unlink()
    found["one snapshot, s"] = measure("extract", run, "--time", steps // 2, "-o", back)[0]
    back.unlink()
    found["extract / compress"] = found["extract, s"] / found["compress, s"]
    found["one snapshot / extract"] = found["one snapshot, s"] / found["extract, s"]
    return found


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks runs", description=__doc__)
    parser.add_argument("--tol", type=float, default=1e-2)
    parser.add_argument("--megabytes", type=float, default=400, help="the short run's size")
    parser.add_argument("--scratch", type=Path, help="keep the inputs here, and reuse them")
    options = parser.parse_args(argv)
    steps = max(2, round(options.megabytes * 1e6 / (8 * VARIABLES * SIDE**2)))
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.scratch or Path(temporary)
        sources = {seeds: folder / f"combustion_{seeds}x{steps}.npy" for seeds in (1, LONGER)}
        for seeds, source in sources.items():
            generate(source, seeds, steps)
        one_run(sources[1], steps, options.tol)  # compiles
        short, long = (one_run(path, seeds * steps, options.tol) for seeds, path in sources.items())
    rows = [
        (key, f"{short[key]:.4g}", f"{long[key]:.4g}", f"{long[key] / short[key]:.2f}")
        for key in short
    ]
    print_table([f"tolerance {options.tol:g}", "short run", "long run", "long / short"], rows)
