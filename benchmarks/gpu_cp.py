"""The sampled CP solver on a GPU beside the CPU: where the GPU starts to pay.

Both devices draw the same samples, so they do the same work and reach the same model.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import thinstream as ts
from benchmarks.cp_streams import Stream, planted_counts
from benchmarks.harness import print_table, seconds
from thinstream import threads
from thinstream.algebra.devices import library


def _static(tensor: Any, init: ts.CP, samples: int, steps: int, device: str) -> ts.CP:
    half = samples // 2
    solver = ts.Adam(samples=half, value_samples=half, epochs=1, steps=steps, device=device)
    return ts.static_gcp(tensor, len(init.weights), init=init, solver=solver)


def _on_each(job: Callable[[str], float]) -> list[str]:
    """Milliseconds on one core, on all and on the GPU, and the GPU's lead over the faster CPU."""
    cores, times = threads.count(), []
    for count, device in ((1, "cpu"), (cores, "cpu"), (cores, "cuda")):
        ts.set_threads(count)
        times.append(job(device))
    return [*(f"{t * 1e3:.3g}" for t in times), f"{min(times[:2]) / times[2]:.1f}"]


def _step_seconds(tensor: Any, init: ts.CP, samples: int, device: str) -> float:
    """The difference between a long and a short fit, which leaves out reading the tensor."""
    work = samples + sum(map(len, init.factors))
    extra = 300 if device == "cuda" else max(8, 3_000_000 // work)
    short, long = (
        seconds(partial(_static, tensor, init, samples, steps, device), 2)
        for steps in (1, 1 + extra)
    )
    return (long - short) / extra


def _steps(streams: list[Stream]) -> Iterator[list[object]]:
    for stream in streams:
        tensor = stream.tensor(2)
        init = ts.CP(
            stream.truth.weights,
            [f[:n] for f, n in zip(stream.truth.factors, tensor.shape, strict=True)],
        )
        for samples in (2_000, 64_000, 1_000_000):
            times = _on_each(partial(_step_seconds, tensor, init, samples))
            yield [stream.name, stream.rank, f"{tensor.nnz:,}", f"{samples:,}", *times]


def _slices(stream: Stream) -> list[object]:
    losses = []

    def slice_seconds(device: str | None) -> float:
        solver = ts.Adam(device=device) if device else None
        model = ts.StreamingCP(stream.rank, init=stream.truth, solver=solver)
        best = min(seconds(partial(model.update, x), 1) for x in stream.slices)
        losses.append(model.local_loss(stream.slices[-1]))
        return best

    times, default = _on_each(slice_seconds), f"{slice_seconds(None) * 1e3:.3g}"
    differs = f"{abs(losses[2] / losses[0] - 1):.0e}"
    return [stream.name, f"{len(stream.slices[-1]):,}", *times, differs, default]


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(prog="benchmarks gpu_cp", description=__doc__).parse_args(argv)
    cupy = library("cuda")
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    streams = [
        planted_counts((24, 77, 32), 1000, 50, count=4),
        planted_counts((20_000, 20_000, 50), 20_000, 16, count=4),
        planted_counts((100_000, 100_000, 50), 200_000, 16, count=3),
    ]
    sides = ["ms on 1 core", f"on {threads.count()}", "on the GPU", "its lead"]
    print_table(["a static step", "rank", "nonzeros", "samples", *sides], _steps(streams))
    header = ["a slice under ts.Adam()", "nonzeros", *sides, "loss differs by"]
    print_table([*header, "default solver, CPU"], map(_slices, streams))
