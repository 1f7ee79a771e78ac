"""Sparse HOOI beside pyttb and TensorLy, in CPU seconds on one thread. GenTen has no HOOI.

A peer runs from a random start, its quickest, for the fewest rounds that come within 0.1% of our
error, or else for 8. TensorLy gets the dense tensor, where that fits. Conversions are not timed.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyttb
from tensorly.decomposition import tucker

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table
from benchmarks.streams import exact, stream


def _timed(job: Callable[[], Any], norm2: float) -> tuple[float, float]:
    """The seconds and the error of a `job` that returns its core."""
    start = time.process_time()
    core = job()
    return time.process_time() - start, math.sqrt(1 - np.sum(core**2) / norm2)


def _until(job: Callable[[int], Any], norm2: float, ours: tuple[float, float]) -> str:
    for rounds in (1, 2, 3, 5, 8):
        took, error = _timed(lambda count=rounds: job(count), norm2)
        if error <= 1.001 * ours[1] or took > 100 * ours[0]:
            break
    return f"{took / ours[0]:.1f} / {error / ours[1]:.4f}"


def _row(name: str, coords: Any, ranks: tuple[int, ...]) -> list[object]:
    tensor = exact(coords)
    norm2, cells = tensor.data @ tensor.data, np.column_stack(tensor.coords)
    ours = min(_timed(lambda: ts.hooi(tensor, ranks).core, norm2) for _ in range(3))
    own = pyttb.sptensor(cells, tensor.data[:, None], tuple(map(int, tensor.shape)))

    def with_pyttb(rounds: int) -> Any:
        return pyttb.tucker_als(own, list(ranks), maxiters=rounds, printitn=0)[0].core.data

    def with_tensorly(rounds: int) -> Any:
        options = {"init": "random", "svd": "randomized_svd", "random_state": 0}
        return tucker(dense, list(ranks), n_iter_max=rounds, **options)[0]

    dense = tensor.toarray() if math.prod(tensor.shape) < 1e8 else None
    return [
        name, " x ".join(map(str, tensor.shape)), f"{tensor.nnz:,}", ranks, f"{1e3 * ours[0]:.0f}",
        _until(with_pyttb, norm2, ours),
        "too large" if dense is None else _until(with_tensorly, norm2, ours),
    ]  # fmt: skip


def _rows(seed: int) -> Iterator[list[object]]:
    yield _row("email-Eu", stream("email-Eu", 3)[:100_000] % [1000, 1000, 80], (5, 5, 5))
    yield _row("Chicago", stream("Chicago", 3)[:300_000], (10, 10, 10))
    yield _row("flows", flows(3000, 100_000, seed, order=3) % [3000, 3000, 50], (8, 8, 4))
    yield _row("flows", flows(200, 100_000, seed, order=4) % [200, 200, 24, 7], (5, 5, 4, 3))
    yield _row("flows", flows(30, 1000, seed, order=3), (3, 3, 3))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    peers = [f"{peer} over ours: time / error" for peer in ("pyttb", "TensorLy")]
    header = ["stream", "shape", "nonzeros", "ranks", "ms", *peers]
    print_table(header, _rows(parser.parse_args(argv).seed))
