"""The commands as whole processes: time beside a bare PyArrow read, peak memory, and the demo."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import DATA, print_table, seconds

COMMAND = [sys.executable, "-m", "thinstream"]
FADING = {
    "svd": "--modes src,dst",
    "tucker": "--modes src,dst,when:hour",
    "cp": "--modes src,dst --every 10min --max-slices 100",
}
BARE_READ = """
import sys
from pyarrow import csv
csv.read_csv(sys.argv[1], csv.ReadOptions(autogenerate_column_names=sys.argv[2] == "True"))
"""
# A child's peak memory starts from its parent's, so this process leaves the data to other ones.
WRITE_DRIFTING = """
import sys
import numpy as np
import pyarrow as pa
from pyarrow import csv
rng, rows, writer = np.random.default_rng(0), int(sys.argv[2]), None
for start in range(0, rows, 500_000):
    tick = np.arange(start, min(start + 500_000, rows))
    src, dst = tick // 20 - np.minimum(rng.zipf(1.2, (2, len(tick))), 2000)
    when = pa.array(1_700_000_000 + tick // 10, pa.timestamp("s"))
    table = pa.table({"when": when, "src": src, "dst": dst, "bytes": rng.integers(1, 9, len(tick))})
    writer = writer or csv.CSVWriter(sys.argv[1], table.schema)
    writer.write(table)
writer.close()
"""


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def cost(arguments: list[object], **environment: str) -> Cost:
    """Run a process to its end."""
    start = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.DEVNULL, env=os.environ | environment
    )
    _, status, usage = os.wait4(process.pid, 0)
    wall = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(wall, usage.ru_utime + usage.ru_stime, peak / 1e6)


def drifting(folder: Path, rows: int) -> Path:
    """A log whose labels change for ever: a new source and destination every 20 rows."""
    path = folder / f"drifting-{rows}.csv"
    if not path.exists():
        cost([sys.executable, "-c", WRITE_DRIFTING, path, rows])
    return path


def speed_rows(data: Path, folder: Path, repeats: int) -> Iterator[list[object]]:
    path = data / "streams" / "darpa1998.csv.gz"
    if not path.exists():
        print(f"skipped: {path} is missing")
        return
    for options in ("--rank 10", "--time 3 --half-life 1d"):
        line = f"svd --no-header --modes 1,2 {options}"
        ours = [*COMMAND, *line.split(), path, "-o", folder / "model.thin"]
        ours += ["--bad-rows", folder / "bad.csv"] * ("--time" in line)
        bare = [sys.executable, "-c", BARE_READ, path, True]
        cost(ours)  # compiles
        runs = [(cost(ours), cost(bare)) for _ in range(repeats)]
        us, them = (min(side) for side in zip(*runs, strict=True))
        yield [
            f"`{line}`",
            f"{us.wall:.2f} ({us.cpu:.2f})",
            f"{them.wall:.2f} ({them.cpu:.2f})",
            f"{us.wall / them.wall:.2f} ({us.cpu / them.cpu:.2f})",
            f"{max(run[0].megabytes for run in runs):.0f}",
        ]


def memory_rows(folder: Path, rows: int, model: str) -> Iterator[list[object]]:
    line = f"{model} {FADING[model]} --time when --weight bytes --half-life 1h"
    ours, first = [*COMMAND, *line.split(), "-o", folder / "model.thin"], None
    cost([*ours, drifting(folder, 300_000)])  # compiles
    for count in (rows, 10 * rows):
        used = cost([*ours, drifting(folder, count)])
        first = first or used
        ratio = f"{used.megabytes / first.megabytes:.2f}"
        rates = f"{count / used.wall:,.0f} ({count / used.cpu:,.0f})"
        yield [model, f"{count:,}", f"{used.megabytes:.0f}", ratio, rates]


def demo_rows(folder: Path, repeats: int) -> Iterator[list[object]]:
    cache = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    yield ["first, compiling", f"{cost([*COMMAND, 'demo'], **cache).wall:.1f}"]
    yield ["later", f"{seconds(lambda: cost([*COMMAND, 'demo'], **cache), repeats):.2f}"]


def help_rows(repeats: int) -> Iterator[list[object]]:
    lines = [*COMMAND, "--help"], [sys.executable, "-c", "import numpy"]
    us, them = (min(cost(line).wall for _ in range(repeats)) for line in lines)
    yield [f"{us:.3f}", f"{them:.3f}", f"{us / them:.2f}"]


def label_rows(repeats: int) -> Iterator[list[object]]:
    import numpy as np
    import pyarrow as pa

    from thinstream.streams.labels import Labels

    rng = np.random.default_rng(0)
    for count in (1_000, 1_000_000):
        numbers = pa.array(10**11 + rng.integers(0, count, 4_000_000))
        column = numbers.cast(pa.large_string())
        batches = [column[start : start + 131_072] for start in range(0, len(column), 131_072)]

        def ours(batches: list[pa.Array] = batches) -> None:
            labels = Labels()
            for batch in batches:
                labels.entries([batch], add=True)

        def by_dict(batches: list[pa.Array] = batches) -> None:
            ids: dict[str, int] = {}
            for batch in map(pa.Array.dictionary_encode, batches):
                known = [ids.setdefault(label, len(ids)) for label in batch.dictionary.to_pylist()]
                np.array(known)[batch.indices.to_numpy()]

        us, them = seconds(ours, repeats), seconds(by_dict, 1)
        yield [f"{count:,}", f"{4 / us:.1f}", f"{4 / them:.1f}", f"{them / us:.1f}"]


def main(argv: list[str]) -> None:
    parts = ["speed", "memory", "demo", "help", "labels"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the shorter stream")
    parser.add_argument("--models", choices=FADING, nargs="+", default=list(FADING))
    parser.add_argument("--folder", type=Path, help="keep the files here, and reuse them")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        folder = args.folder or Path(name)
        if "speed" in args.only:
            header = ["command", "seconds (CPU)", "bare read (CPU)", "ratio (CPU)", "peak MB"]
            print_table(header, speed_rows(args.data, folder, args.repeats))
        if "memory" in args.only:
            header = [
                "model",
                "rows, labels ever changing",
                "peak MB",
                "ratio",
                "rows a second (CPU)",
            ]
            print_table(
                header, (row for m in args.models for row in memory_rows(folder, args.rows, m))
            )
        if "demo" in args.only:
            print_table(["demo", "seconds"], demo_rows(folder, args.repeats))
        if "help" in args.only:
            print_table(["--help, seconds", "import numpy", "ratio"], help_rows(args.repeats))
        if "labels" in args.only:
            header = ["labels", "million rows a second", "a dict of each batch's labels", "ratio"]
            print_table(header, label_rows(args.repeats))
