"""Large batches of events with the refreshes on a GPU, beside the same on all the machine's cores.

The events start on the host. Each side takes the better of two runs.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table, seconds


def _fit(coords: np.ndarray, ranks: tuple[int, ...], device: str) -> ts.StreamingTucker:
    model = ts.StreamingTucker(ranks, memory="16GB", device=device)
    for batch in np.array_split(coords, 5):
        model.update(ts.Events(batch))
    return model


def _rows(events: int) -> Iterator[list[object]]:
    for ranks in ((10, 10), (100, 100), (10, 10, 10)):
        coords = flows(1_000_000, events, order=len(ranks))
        times, errors = [], []
        for device in ("cpu", "cuda"):
            model = _fit(coords, ranks, device)
            times += [seconds(partial(_fit, coords, ranks, device), 1), seconds(model.refresh, 2)]
            errors.append(f"{model.error:.6f}")
        yield [
            ranks, f"{model.cells:,}", *(f"{t:.2f}" for t in times),
            f"{times[0] / times[2]:.1f}", f"{times[1] / times[3]:.1f}", " and ".join(errors),
        ]  # fmt: skip


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    sides = [f"{side}: {job} s" for side in ("CPU", "GPU") for job in ("5 batches", "refresh")]
    header = ["ranks", "cells", *sides, "batches, CPU / GPU", "refresh, CPU / GPU", "errors"]
    print_table(header, _rows(parser.parse_args(argv).events))
