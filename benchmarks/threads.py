"""SVD and Tucker models of large batches on two threads, beside one. The best of three runs."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table, seconds
from benchmarks.hosvd_peers import planted


def _fit(ranks: tuple[int, ...], changes: list[object]) -> None:
    model = ts.StreamingTucker(ranks, memory="8GB")
    for change in changes:
        model.update(change)
    model.refresh().result()


def _rows(options: argparse.Namespace) -> Iterator[list[object]]:
    def events(order: int, count: int) -> list[object]:
        coords = flows(131_731, count, options.seed, order=order)
        return list(map(ts.Events, np.array_split(coords, 10)))

    for name, ranks, make in (
        ("3 million flows", (10, 10), partial(events, 2, 3_000_000)),
        ("1 million flows", (50, 50), partial(events, 2, 1_000_000)),
        ("1 million flows", (10, 10, 10), partial(events, 3, 1_000_000)),
        ("3 dense 4000 x 3000", (20, 20), lambda: [planted((4000, 3000), 60, k) for k in range(3)]),
    ):
        job, times = partial(_fit, ranks, make()), {1: [], 2: []}
        for count in (1, 2) * options.repeats:
            ts.set_threads(count)
            times[count].append(seconds(job, 1))
        one, two = map(min, times.values())
        yield [name, ranks, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=3)
    header = ["input", "ranks", "s, 1 thread", "s, 2 threads", "speed-up"]
    print_table(header, _rows(parser.parse_args(argv)))
