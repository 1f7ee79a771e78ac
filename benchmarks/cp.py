"""Streaming CP beside GenTen, and its accuracy, scaling and memory.

Both sides continue the same warm start, and one function computes both sides' loss.
"""

import argparse
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks import cp_genten, cp_streams
from benchmarks.cp_streams import Stream, match_score, planted_counts, planted_gaussian
from benchmarks.harness import DATA, print_table, seconds

Rows = Iterator[list[object]]
STREAMS: dict[str, Callable[[Path], Stream]] = {
    "flights": cp_streams.flights,
    "chicago": cp_streams.chicago,
    "taxi": cp_streams.taxi,
    "flights-presence": partial(cp_streams.flights, loss="bernoulli", rank=25, days=200),
    "flights-aircraft": partial(cp_streams.flights, modes=("tailnum", "dest"), rank=12, days=200),
    "chicago-counts": partial(cp_streams.chicago, loss="poisson", rank=16, days=200, skip=10**6),
    "taxi-busy": partial(cp_streams.taxi, hours=200, busy=3),
    "email": cp_streams.email,
    "large": lambda data: planted_counts(),
    "gaussian": lambda data: planted_gaussian(),
}


def load(names: list[str], data: Path) -> Iterator[tuple[str, Stream]]:
    for name in names:
        try:
            stream = STREAMS[name](data)
        except (FileNotFoundError, ImportError) as error:
            print(f"skipped {name}: {error}")
        else:
            yield name, stream


def warm_start(stream: Stream, count: int = 10) -> ts.CP:
    model = ts.StreamingCP(stream.rank, stream.loss, shape=stream.shape, warmup=count)
    for x in stream.slices[:count]:
        model.update(x)
    return model.result()


def follow(stream: Stream, repeats: int = 1, **options: Any) -> tuple[ts.CP, float]:
    """The model of the slices that `init` does not cover, and the least seconds a slice."""
    times = []
    for _ in range(repeats):
        model = ts.StreamingCP(stream.rank, stream.loss, shape=stream.shape, **options)
        slices = stream.slices[len(model) :]
        began = time.perf_counter()
        for x in slices:
            model.update(x)
        times.append((time.perf_counter() - began) / len(slices))
    return model.result(), min(times)


def _against_genten(stream: Stream, settings: cp_genten.Settings, **options: Any) -> list[Any]:
    init = warm_start(stream)
    theirs, slow = cp_genten.run(stream, init, settings)
    ours, fast = follow(stream, init=init, **options)
    losses = (f"{stream.global_loss(model, start=10):.5g}" for model in (theirs, ours))
    return [stream.name, round(slow * 1e3, 2), f"{fast * 1e3:.3g}", f"{slow / fast:.1f}", *losses]


def default(names: list[str], data: Path) -> None:
    def rows() -> Rows:
        for name, stream in load(names, data):
            row = _against_genten(stream, cp_genten.TUNED[name], repeats=3)
            model, each = follow(stream, repeats=3)
            cold = f"{row[1] / each / 1e3:.1f}", f"{stream.global_loss(model, start=10):.5g}"
            yield [name, *row[1:], len(stream.slices), *cold]

    header = ["default solver", "tuned GenTen, ms a slice", "ours", "ratio", "its loss", "ours"]
    print_table([*header, "slices", "ratio with our warm-up counted", "loss then"], rows())


def published(names: list[str], data: Path) -> None:
    def rows() -> Rows:
        for name, stream in load(
            [name for name in names if name in ("flights", "chicago", "taxi", "large")], data
        ):
            few = {
                "notebook": 2 if name == "large" else 20,
                "tuned": 20 if name == "large" else 200,
            }
            for label, count in few.items():
                settings = cp_genten.TUNED[name] if label == "tuned" else cp_genten.NOTEBOOK
                short = replace(stream, slices=stream.slices[: 10 + count])
                solver = cp_genten.as_adam(settings)
                yield [label, count, *_against_genten(short, settings, repeats=2, solver=solver)]

    header = ["settings", "slices", "ts.Adam", "GenTen, ms a slice", "ours", "ratio"]
    print_table([*header, "its loss", "ours"], rows())


def _deviance(stream: Stream, model: ts.CP) -> float:
    """Twice the loss above that of a model that equals the data."""
    values = [x[x != 0] if isinstance(x, np.ndarray) else x.values for x in stream.slices]
    loss = stream.losses(model) @ [x @ x for x in values]
    if stream.loss == "poisson":
        loss -= sum(x.sum() - x @ np.log(x) for x in values)
    return 2 * loss


def steady(names: list[str], data: Path) -> None:
    def rows() -> Rows:
        for stream in (
            planted_counts((40, 60, 24), 1500, 12, count=300, seed=11),
            planted_counts((500, 300, 10), 5000, 8, count=200, seed=12),
            planted_counts((50, 80, 30), 1500, 10, count=200, loss="bernoulli", seed=13),
            planted_counts((24, 77, 32), 1000, 50, count=300, seed=14),
            planted_counts(count=30, seed=15),
            planted_gaussian(count=100, seed=16),
            planted_gaussian((40, 30, 20), 6, count=200, seed=17),
        ):
            model, _ = follow(stream)
            # The better of two converged fits: from a random start, and from the stream's result.
            fit = partial(ts.static_gcp, stream.tensor(), stream.rank, stream.loss)
            static = min(fit(), fit(init=model), key=partial(_deviance, stream))
            ratio = _deviance(stream, model) / _deviance(stream, static)
            scores = (f"{match_score(stream.truth, each):.3f}" for each in (model, static))
            yield [stream.name, stream.loss, stream.rank, f"{ratio:.4f}", *scores]

    header = ["steady stream", "loss", "rank", "deviance / static", "match score", "static's"]
    print_table(header, rows())


def sizes(names: list[str], data: Path) -> None:
    def cost(loss: str, size: int, events: int) -> float:
        rng, shape = np.random.default_rng(0), (size, size, 50)
        cells = (np.unique(rng.integers(shape, size=(events, 3)), axis=0) for _ in range(41))
        first, *slices = map(ts.Events, cells)
        model = ts.StreamingCP(16, loss, init=(None, [rng.random((n, 16)) for n in (*shape, 1)]))
        model.update(first)
        return float(np.median([seconds(partial(model.update, x), 1) for x in slices]))

    def rows() -> Rows:
        for loss in ("poisson", "bernoulli", "gaussian"):
            for size, events in ((2000, 2000), (20000, 19000)):
                small, large = cost(loss, size, events), cost(loss, 100 * size, events)
                times = f"{small * 1e3:.3f}", f"{large * 1e3:.3f}", f"{large / small:.2f}"
                yield [loss, f"{size:,}", f"{events:,}", *times]

    header = ["loss", "n, of n x n x 50", "nonzeros", "ms a slice", "at 100 n", "ratio"]
    print_table(header, rows())


def memory(names: list[str], data: Path) -> None:
    def rows() -> Rows:
        slices = planted_counts((40, 60, 24), 500, 16, count=100).slices
        for cap in (None, 100):
            model, sizes = ts.StreamingCP(16, max_rows=cap), []
            for count in (1000, 10_000):
                while len(model) < count:
                    model.update(slices[len(model) % 100])
                sizes.append(f"{len(pickle.dumps(model.to_state())):,}")
            yield [cap, *sizes]

    print_table(["max_rows, at rank 16", "bytes of state after 1,000 slices", "10,000"], rows())


def main(argv: list[str]) -> None:
    tables = {table.__name__: table for table in (default, published, steady, sizes, memory)}
    parser = argparse.ArgumentParser(prog="benchmarks cp", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    args = parser.parse_args(argv)
    for solver in (None, ts.Adam(steps=1)):  # compile outside the timings
        follow(planted_counts((9, 9, 9), 600, 1, count=12), solver=solver)
    for name in args.tables:
        tables[name](args.streams, args.data)
