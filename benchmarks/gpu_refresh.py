"""A large refresh on a GPU beside one on all the cores, transfers included."""

import argparse
import copy

import numpy as np

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table, seconds
from thinstream import threads


def main(argv):
    parser = argparse.ArgumentParser("gpu_refresh", description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000)
    count = parser.parse_args(argv).events

    def rows():
        for ranks, events in (((10, 10), count), ((50, 50), count), ((10, 10, 10), count // 4)):
            coords = flows(300_000, events, seed=1, order=len(ranks))
            model = ts.StreamingTucker(ranks, memory="16GB").update(ts.Events(coords))
            spent, errors = [], []
            for device in ("cpu", "cuda"):
                copies = [copy.deepcopy(model) for _ in range(2)]
                for one in copies:
                    one.device = device
                spent.append(min(seconds(one.refresh, 1) for one in copies))
                errors.append(copies[0].error)
            np.testing.assert_allclose(*errors, rtol=1e-3)
            times = [f"{value:.3f}" for value in spent]
            yield ranks, f"{model.cells:,}", *times, f"{spent[0] / spent[1]:.1f}"

    print_table(["ranks", "cells", f"{threads.count()} cores: s", "GPU: s", "ratio"], rows())
