"""The sampled CP solver on a GPU beside one CPU core: where the GPU starts to pay.

Both devices draw the same samples, so they do the same work and reach the same model.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks.cp_streams import Stream, planted_counts
from benchmarks.harness import print_table, seconds
from thinstream.algebra.devices import library


def _static(tensor: Any, init: ts.CP, samples: int, steps: int, device: str) -> ts.CP:
    solver = ts.Adam(samples=samples // 2, value_samples=samples // 2, epochs=1, steps=steps)
    return ts.static_gcp(tensor, len(init.weights), init=init, solver=solver, device=device)


def _step_seconds(tensor: Any, init: ts.CP, samples: int, device: str) -> float:
    """The difference between a long and a short fit, which leaves out reading the tensor."""
    work = samples + sum(map(len, init.factors))
    extra, repeats = (400, 2) if device == "cuda" else (max(5, 3_000_000 // work), 1)
    short, long = (
        seconds(partial(_static, tensor, init, samples, steps, device), repeats)
        for steps in (1, 1 + extra)
    )
    return (long - short) / extra


def _steps(streams: list[Stream]) -> Iterator[list[object]]:
    for stream in streams:
        tensor = stream.tensor()
        _static(tensor, stream.truth, 2000, 1, "cpu")  # compile
        for samples in (2_000, 8_000, 64_000, 1_000_000):
            cpu, gpu = (_step_seconds(tensor, stream.truth, samples, d) for d in ("cpu", "cuda"))
            times = f"{cpu * 1e3:.3f}", f"{gpu * 1e3:.3f}", f"{cpu / gpu:.1f}"
            yield [stream.name, stream.rank, f"{tensor.nnz:,}", f"{samples:,}", *times]


def _slices(streams: list[Stream]) -> Iterator[list[object]]:
    for stream in streams:
        times, losses = [], []
        for device in ("cpu", "cuda"):
            model = ts.StreamingCP(stream.rank, init=stream.truth, solver=ts.Adam(), device=device)
            model.update(stream.slices[0])
            times.append(min(seconds(partial(model.update, x), 1) for x in stream.slices[1:]))
            losses.append(model.local_loss(stream.slices[-1]))
        default = ts.StreamingCP(stream.rank, init=stream.truth)
        plain = min(seconds(partial(default.update, x), 1) for x in stream.slices)
        yield [
            stream.name,
            f"{np.mean(list(map(len, stream.slices))):,.0f}",
            *(f"{t * 1e3:.1f}" for t in times),
            f"{times[0] / times[1]:.1f}",
            f"{abs(losses[1] / losses[0] - 1):.0e}",
            f"{plain * 1e3:.2f}",
        ]


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="benchmarks gpu_cp", description=__doc__).parse_args(argv)
    try:
        cupy = library("cuda")
    except ts.InputError as error:
        print(f"skipped: {error}")
        return
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    streams = [
        planted_counts((24, 77, 32), 1000, 50, count=4),
        planted_counts((20_000, 20_000, 50), 20_000, 16, count=4),
        planted_counts((100_000, 100_000, 50), 200_000, 16, count=3),
    ]
    header = ["static fit", "rank", "nonzeros", "samples", "CPU ms a step", "GPU", "ratio"]
    print_table(header, _steps(streams))
    header = ["ts.Adam() stream", "nonzeros", "CPU ms a slice", "GPU", "ratio", "loss differs by"]
    print_table([*header, "default solver, CPU"], _slices(streams))
