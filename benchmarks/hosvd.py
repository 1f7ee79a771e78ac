"""The poster's table on the combustion field: batch ST-HOSVD beside the streaming one.

Streaming starts empty, or from a batch of the first snapshots. Memory is the peak of NumPy's
allocations in a second, untimed run, plus the snapshots that the method needs at once.
"""

import argparse
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks import combustion
from benchmarks.harness import print_table
from thinstream.algebra.results import Tucker


def streamed(tensor: Any, tol: float, start: int) -> Tucker:
    model = ts.StreamingHOSVD(tol, init=np.moveaxis(tensor[:start], 0, -1))
    for snapshot in tensor[start:]:
        model.update(snapshot)
    return model.result()


def true_error(tucker: Tucker, tensor: Any) -> float:
    *space, time_factor = tucker.factors
    lost = 0.0
    for row, snapshot in zip(time_factor, tensor, strict=True):
        lost += np.linalg.norm(Tucker(tucker.core @ row, space).to_dense() - snapshot) ** 2
    return math.sqrt(lost) / np.linalg.norm(tensor)


def peak_bytes(job: Callable[[], object]) -> int:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def rows(options: argparse.Namespace) -> Iterator[list[object]]:
    tensor = combustion.field(options)
    time_last = np.ascontiguousarray(np.moveaxis(tensor, 0, -1))
    streamed(tensor[:2], 0.1, 0)  # loads the compiled code
    for tol in options.tols:
        jobs = [("batch", len(tensor), partial(ts.st_hosvd, time_last, tol))]
        jobs += [(f"streaming ({n})", n, partial(streamed, tensor, tol, n)) for n in options.starts]
        for method, held, job in jobs:
            start = time.perf_counter()
            tucker = job()
            elapsed = time.perf_counter() - start
            memory = peak_bytes(job) + max(held, 1) * tensor[0].nbytes
            error = true_error(tucker, tensor)
            yield [
                f"{tol:.0e}",
                method,
                tucker.core.shape,
                f"{memory / 1e6:.0f}",
                f"{elapsed:.2f}",
                f"{error:.2e}",
            ]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tols", type=float, nargs="+", default=[1e-1, 1e-2, 1e-3])
    parser.add_argument("--starts", type=int, nargs="+", default=[0, 20, 60])
    combustion.add_arguments(parser)
    header = ["tol", "method", "ranks (variable, y, x, time)", "MB", "seconds", "error"]
    print_table(header, rows(parser.parse_args(argv)))
