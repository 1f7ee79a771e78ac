"""The time and the size of the report of a model with a million labels, and of a query."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table, seconds


def fitted(labels):
    """A scored rank-10 SVD. Every label occurs once, among as many rows of communities."""
    rng, half = np.random.default_rng(0), labels // 2
    once = np.column_stack([rng.permutation(half), rng.permutation(half)])
    coords = np.insert(flows(half, labels), rng.integers(0, labels, half), once, axis=0)
    names = pa.array([f"10.{n >> 16}.{n >> 8 & 255}.{n & 255}" for n in range(half)])
    stream = ts.Stream(ts.StreamingSVD(10), ["src", "dst"], scores=True)
    for part in np.array_split(coords, 3):
        stream.update({"src": names.take(part[:, 0]), "dst": names.take(part[:, 1])})
    return stream


def main(argv):
    parser = argparse.ArgumentParser(prog="python -m benchmarks report", description=__doc__)
    parser.add_argument("--labels", type=int, default=1_000_000, help="in both modes together")
    parser.add_argument("--model", type=Path, help="use this file, or keep the model in it")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args(argv)

    def timed(*arguments):
        command = [sys.executable, "-m", "thinstream", *arguments]
        return seconds(
            lambda: subprocess.run(command, check=True, capture_output=True), options.repeats
        )

    with tempfile.TemporaryDirectory() as folder:
        model, page = options.model or Path(folder, "model.thin"), Path(folder, "page.html")
        if not model.exists():
            ts.save(fitted(options.labels), model)
        times = timed("report", model, "-o", page), timed("query", model, "--component", "1")
        sizes = (f"{path.stat().st_size / 1e6:.2f}" for path in (model, page))
        row = f"{sum(ts.load(model).shape):,}", *sizes, *(f"{time:.2f}" for time in times)
    print_table(["labels", "model, MB", "page, MB", "report, s", "query, s"], [row])
