"""CP-ALS and static GCP beside pyttb, TensorLy and GenTen.

Each peer runs to its own stopping rule. Its time is set beside that of our shortest fit whose loss
is within 0.1% of the peer's, or lower. The loss is the relative error, or else the mean deviance.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks import cp_streams
from benchmarks.cp_genten import apart
from benchmarks.cp_streams import Stream, planted_counts, planted_dense, planted_gaussian
from benchmarks.harness import DATA, print_table
from thinstream.gcp import evaluation, reading

Fit = Callable[[Any, int, str], tuple[ts.CP, float]]


def _start(tensor: Any, rank: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.random((size, rank)) for size in tensor.shape]


def _timed(fit: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the best time of up to five runs within a third of a second."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < 0.3:
        began, result = time.perf_counter(), fit()
        times.append(time.perf_counter() - began)
    return result, min(times)


def genten(tensor: Any, rank: int, loss: str) -> tuple[ts.CP, float]:
    import pygenten as gt

    dense = isinstance(tensor, np.ndarray)
    if dense:
        x = gt.Tensor(np.asfortranarray(tensor, float), copy=True)
    else:
        coords = np.column_stack(tensor.coords).astype(np.uint64)
        x = gt.Sptensor(tensor.shape, coords, tensor.data[:, np.newaxis], copy=True)
    options: dict[str, Any] = {"rank": rank, "printitn": 0, "seed": 1}
    if dense:
        options["mttkrp-method"] = "phan"
    if loss == "gaussian":
        fit = partial(gt.cp_als, x, maxiters=200, tol=1e-5, **options)
    elif dense:
        fit = partial(gt.gcp_opt, x, type=loss, maxiters=300, **options)
    else:
        samples = {"gnzs": 2000, "gzs": 2000, "fnzs": 20_000, "fzs": 20_000, "epochiters": 100}
        steps = {"sampling": "semi-stratified", "fuse": True, "rate": 0.01, "fails": 2, "eps": 1e-5}
        fit = partial(gt.gcp_sgd, x, type=loss, maxiters=10, **samples, **steps, **options)
    (model, *_), seconds = _timed(fit)
    return ts.CP(np.array(model.weights), list(map(np.array, model.factor_matrices))), seconds


def pyttb(tensor: Any, rank: int, loss: str) -> tuple[ts.CP, float]:
    import pyttb as ttb
    from pyttb.gcp import handles, optimizers

    if isinstance(tensor, np.ndarray):
        x = ttb.tensor(np.asfortranarray(tensor, float))
    else:
        x = ttb.sptensor(np.column_stack(tensor.coords), tensor.data[:, None], tensor.shape)
    options = {"init": ttb.ktensor(_start(tensor, rank)), "printitn": 0}
    if loss == "gaussian":
        fit = partial(ttb.cp_als, x, rank, maxiters=200, stoptol=1e-5, **options)
    elif loss == "poisson":
        fit = partial(ttb.cp_apr, x, rank, maxiters=30, stoptime=2, **options)
    else:
        objective = handles.Objectives[loss.upper().replace("-", "_")]
        fit = partial(ttb.gcp_opt, x, rank, objective, optimizers.LBFGSB(maxiter=300), **options)
    (model, *_), seconds = _timed(fit)
    return ts.CP(model.weights, list(model.factor_matrices)), seconds


def tensorly(tensor: Any, rank: int, loss: str) -> tuple[ts.CP, float]:
    from tensorly.decomposition import parafac

    start = (np.ones(rank, tensor.dtype), [a.astype(tensor.dtype) for a in _start(tensor, rank)])
    model, seconds = _timed(
        lambda: parafac(tensor, rank, 200, copy.deepcopy(start), tol=1e-5, linesearch=True)
    )
    return ts.CP(*model), seconds


def _single(stream: Stream) -> Stream:
    stream.slices = [x.astype(np.float32) for x in stream.slices]
    return stream


ALL, SPARSE = (genten, pyttb, tensorly), (genten, pyttb)
# name: (the data, the loss if not its own, the peers that take it)
CASES: dict[str, tuple[Callable[[Path], Stream], str | None, tuple[Fit, ...]]] = {
    "tiny": (lambda data: planted_gaussian((8, 9), 3, 10), None, ALL),
    "cube": (lambda data: planted_gaussian((120, 120), 10, 120), None, ALL),
    "float32": (lambda data: _single(planted_gaussian((200, 150), 8, 100)), None, ALL),
    "order-6": (lambda data: planted_gaussian((9,) * 5, 5, 9), None, ALL),
    "rank-100": (lambda data: planted_gaussian((70, 70), 100, 70), None, ALL),
    "taxi-als": (cp_streams.taxi, "gaussian", ALL),
    "chicago-als": (partial(cp_streams.chicago, rank=16, days=100), "gaussian", SPARSE),
    "sparse-als": (lambda data: planted_counts(count=5), "gaussian", SPARSE),
    "million-als": (lambda data: planted_counts((10**6, 999), rank=4, count=5), "gaussian", SPARSE),
    "taxi": (partial(cp_streams.taxi, hours=300), None, SPARSE),
    "flights": (partial(cp_streams.flights, days=100), None, SPARSE),
    "sparse": (lambda data: planted_counts((2000, 2000, 50), 5000, 8, 8), None, (genten,)),
    "chicago": (partial(cp_streams.chicago, rank=16, days=100), None, (genten,)),
    "gamma": (lambda data: planted_dense((50, 60), 5, 40, "gamma", 0), None, SPARSE),
    "logit": (lambda data: planted_dense((50, 60), 5, 40, "bernoulli-logit", 0), None, (pyttb,)),
}


def misfit(tensor: Any, loss: str, model: ts.CP) -> float:
    named = ts.Loss.named(loss)
    x, squared_norm, _ = reading.read(tensor, None, named)
    *factors, last = (np.ascontiguousarray(factor, float) for factor in model.factors)
    total, values = evaluation.total_loss(named, x, [*factors, last * model.weights]), x.values
    if loss == "gaussian":
        return (total / squared_norm) ** 0.5
    values = values[values != 0]
    return 2 * (total - (0 if named.binary else named.value(values, values).sum())) / len(values)


def compare(tensor: Any, rank: int, loss: str, peers: dict[str, Any]) -> list[object]:
    """The row for the peer that we lead by least. `peers` has each one's loss and seconds."""
    ts.static_gcp(tensor, rank, loss, max_iterations=1)  # compile
    ours = []
    for limit in (3, 6, 9, 12, 18, 25, 50, 100, 200, 500):
        if limit == 500 or not ours or ours[-1][0] > 1.001 * min(peers.values())[0]:
            model, seconds = _timed(
                partial(ts.static_gcp, tensor, rank, loss, max_iterations=limit)
            )
            ours.append((misfit(tensor, loss, model), seconds))

    def lead(peer: str) -> float:
        value, seconds = peers[peer]
        return seconds / min((s for found, s in ours if found <= 1.001 * value), default=np.inf)

    peer = min(peers, key=lead)
    figures = *peers[peer], *ours[-1]
    return [peer, *(f"{figure:.4g}" for figure in figures), f"{lead(peer):.1f}"]


def _rows(names: list[str], data: Path) -> Iterator[list[object]]:
    for name in names:
        build, loss, fits = CASES[name]
        try:
            stream = build(data)
        except (FileNotFoundError, ImportError) as error:
            print(f"skipped {name}: {error}")
            continue
        tensor, loss, peers = stream.tensor(), loss or stream.loss, {}
        for fit in fits:
            model, seconds = apart(fit, tensor, stream.rank, loss)
            peers[fit.__name__] = misfit(tensor, loss, model), seconds
        shape = " x ".join(map(str, tensor.shape))
        yield [name, shape, loss, stream.rank, *compare(tensor, stream.rank, loss, peers)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks cp_static", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args(argv)
    header = ["tensor", "shape", "loss", "rank", "closest peer", "its loss", "its seconds"]
    header += ["our loss at the defaults", "our seconds", "our lead at its loss"]
    print_table(header, _rows(args.cases, args.data))
