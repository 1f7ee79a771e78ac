"""Batch ST-HOSVD beside pyttb and TensorLy, at the same ranks or tolerance and an equal fit.

TensorLy has no tolerance, so it is given our ranks. It runs with each of its SVDs, as the plain
HOSVD and with one round of HOOI; its time is the least among those within 2% of our error, or else
that of its best fit. Converting the tensor to a peer's own type and layout is not timed. Times
are CPU times, so run it on one thread.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from time import process_time
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks import combustion
from benchmarks.harness import print_table
from thinstream.algebra.results import Tucker


def planted(shape: tuple[int, ...], rank: int, seed: int, dtype: str = "f8") -> Any:
    """A Tucker tensor whose spectra fall a hundredfold, with 0.5% of noise."""
    rng = np.random.default_rng(seed)
    ranks = [min(size, rank) for size in shape]
    factors = [
        np.linalg.qr(rng.standard_normal((size, r)))[0] * np.logspace(0, -2, r)
        for size, r in zip(shape, ranks, strict=True)
    ]
    tensor = Tucker(rng.standard_normal(ranks), factors).to_dense()
    return (tensor + 0.005 * tensor.std() * rng.standard_normal(shape)).astype(dtype)


def cases(seed: int) -> dict[str, tuple[Callable[[], Any], dict[str, Any]]]:
    def burning() -> Any:
        return np.stack(list(combustion.snapshots(128, 8, 100, seed)), axis=-1)

    return {
        "combustion": (burning, {"tol": 1e-2}),
        "cube": (partial(planted, (200, 200, 200), 30, seed), {"tol": 2e-2}),
        "ranks": (partial(planted, (200, 200, 200), 30, seed), {"ranks": (10, 10, 10)}),
        "float32": (partial(planted, (200, 200, 200), 30, seed, "f4"), {"tol": 2e-2}),
        "tight": (partial(planted, (150, 150, 150), 30, seed), {"tol": 1e-4}),
        "tall": (partial(planted, (3000, 40, 30), 20, seed), {"tol": 2e-2}),
        "wide": (partial(planted, (30, 40, 3000), 20, seed), {"ranks": (10, 10, 10)}),
        "flat": (partial(planted, (1200, 1200, 4), 20, seed), {"ranks": (15, 15, 3)}),
        "order6": (partial(planted, (13,) * 6, 6, seed), {"tol": 2e-2}),
        "tiny": (partial(planted, (10, 12, 14), 5, seed), {"tol": 2e-2}),
    }


def measured(job: Callable[[], Any], tensor: Any) -> tuple[float, float, Tucker]:
    """The least CPU time of a few runs, the relative error and the model."""
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.6:
        start, result = process_time(), job()
        times.append(process_time() - start)
    model = Tucker(*result)
    error = np.linalg.norm(model.to_dense() - tensor) / np.linalg.norm(tensor)
    return min(times), float(error), model


def pyttb_job(tensor: Any, target: dict[str, Any]) -> Callable[[], Any]:
    import pyttb

    own = pyttb.tensor(np.asfortranarray(tensor, np.float64))

    def job() -> Any:
        ranks = np.array(target["ranks"]) if "ranks" in target else None
        result = pyttb.hosvd(own, target.get("tol", 1), verbosity=0, ranks=ranks)
        return result.core.data, result.factor_matrices

    return job


def with_tensorly(tensor: Any, ranks: tuple[int, ...], error: float) -> tuple[float, float]:
    from tensorly.decomposition import tucker

    runs = []
    methods = ["randomized_svd", *(["symeig_svd"] if tensor.size < 10_000 else [])]
    for svd in [*methods, "truncated_svd"]:
        if runs and min(runs)[0] > 0.1 and min(e for _, e in runs) <= 1.02 * error:
            break  # the full SVD takes many times as long
        for rounds in (0, 1):
            job = partial(tucker, tensor, list(ranks), n_iter_max=rounds, svd=svd, random_state=0)
            runs.append(measured(job, tensor)[:2])
            if runs[-1][1] <= 1.02 * error:
                break
    return min(runs, key=lambda run: (max(run[1], 1.02 * error), run[0]))


def rows(options: argparse.Namespace) -> Iterator[list[object]]:
    for name, (make, target) in cases(options.seed).items():
        if options.cases and name not in options.cases:
            continue
        tensor = make()
        ts.st_hosvd(tensor[..., :2], 0.1)  # loads the compiled code
        time, error, model = measured(partial(ts.st_hosvd, tensor, **target), tensor)
        peers = [
            measured(pyttb_job(tensor, target), tensor)[:2],
            with_tensorly(tensor, model.core.shape, error),
        ]
        yield [
            name, " x ".join(map(str, tensor.shape)), model.core.shape, f"{error:.3e}",
            f"{1e3 * time:.2f}", *(f"{t / time:.1f} / {e / error:.3f}" for t, e in peers),
        ]  # fmt: skip


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases(0), help="default: all")
    parser.add_argument("--seed", type=int, default=0)
    header = ["case", "shape", "ranks", "error", "ms"]
    header += [f"{peer} over ours: time / error" for peer in ("pyttb", "TensorLy")]
    print_table(header, rows(parser.parse_args(argv)))
