"""StreamingPCA beside scikit-learn's IncrementalPCA, on the same batches.

Each cell is how many times faster StreamingPCA is, and then its reconstruction error over
IncrementalPCA's. "read" takes `components_` after every batch. Both sides start a `partial_fit`
run with one untimed batch of n_components rows, the least that IncrementalPCA accepts.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.decomposition import IncrementalPCA

from benchmarks.harness import print_table
from thinstream.sklearn import StreamingPCA

SPECTRA = ("power", "flat", "steep", "low-rank", "drift")
# columns: (rows for fit, {rows a batch: batches})
RUNS = {
    24: (20_000, {1: 200, 20: 200, 500: 50, 20_000: 4}),
    700: (4_000, {1: 100, 20: 40, 100: 12, 1_000: 3}),
    9_000: (500, {1: 30, 20: 10, 100: 4, 400: 2}),
}


def table(spectrum: str, count: int, width: int, rng: np.random.Generator) -> Any:
    """Rows about a mean of 5, whose singular values fall as `spectrum` says."""
    if spectrum == "flat":
        return 5 + rng.standard_normal((count, width))
    depth = min(width, 200)
    ranks = np.arange(depth)
    scales = {"steep": 0.5**ranks, "low-rank": 1.0 * (ranks < 3)}.get(spectrum, 1 / (1 + ranks))
    scores = rng.standard_normal((count, depth)) * scales
    if spectrum == "drift":  # the strong directions turn into the weak ones
        angle = np.linspace(0, np.pi / 2, count)[:, np.newaxis]
        scores = np.cos(angle) * scores + np.sin(angle) * scores[:, ::-1] + angle * scales
    return 5 + scores @ np.linalg.qr(rng.standard_normal((width, depth))).Q.T


def error(model: Any, rows: Any) -> float:
    """Relative to the spread of the rows. Below 1e-12, or 1e-5 in float32, all is rounding."""
    centred, basis = rows - rows.mean(axis=0, dtype=float), model.components_.astype(float)
    rest = centred - centred @ basis.T @ basis
    floor = 1e-12 if rows.dtype == float else 1e-5
    return max(float(np.linalg.norm(rest) / np.linalg.norm(centred)), floor)


def compare(rows: Any, rank: int, size: int | None, read: bool, clock: Any) -> str:
    best, errors = {}, {}
    for kind in (StreamingPCA, IncrementalPCA):
        started, spent, times = kind(rank).partial_fit(rows[:rank]), 0.0, []
        while len(times) < 5 and spent < 0.1:
            model, start = copy.deepcopy(started), clock()
            if size is None:
                model.fit(rows)
            for first in range(rank, len(rows), size) if size else ():
                model.partial_fit(rows[first : first + size])
                _ = read and model.components_
            _ = model.components_
            times.append(clock() - start)
            spent += times[-1]
        best[kind], errors[kind] = min(times), error(model, rows)
    speed, ratio = (
        best[IncrementalPCA] / best[StreamingPCA],
        errors[StreamingPCA] / errors[IncrementalPCA],
    )
    return f"{speed:.1f}x, {ratio:.4f}"


def lines(options: argparse.Namespace) -> Iterator[list[object]]:
    rng = np.random.default_rng(options.seed)
    clock = time.process_time if options.cpu_time else time.perf_counter
    for width in options.columns:
        rank = min(options.rank, width)
        whole, batches = RUNS[min(RUNS, key=lambda known: abs(np.log(known / width)))]
        runs = [("fit", whole, None, False)]
        for size, count in batches.items():
            # Only a sketch that truncates nothing puts work off until it is read.
            for read in (False, True) if width <= 32 and size < 512 else (True,):
                runs.append((f"{size:,} a batch{', read' * read}", rank + size * count, size, read))
        most = max(run[1] for run in runs)
        data = [table(name, most, width, rng).astype(options.dtype) for name in options.spectra]
        for name, count, size, read in runs:
            parts = (np.ascontiguousarray(rows[:: most // count][:count]) for rows in data)
            yield [f"{width:,}", name, *(compare(rows, rank, size, read, clock) for rows in parts)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=list(RUNS))
    parser.add_argument("--spectra", nargs="+", choices=SPECTRA, default=SPECTRA)
    parser.add_argument("--rank", type=int, default=10)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    options = parser.parse_args(argv)
    print_table(["columns", "call", *options.spectra], lines(options))
