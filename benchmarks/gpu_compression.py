"""Compression of snapshots that are on a GPU, beside the same on all the machine's cores.

Each side starts with its snapshots in its own memory and takes the better of two runs. The share of
bandwidth is the input's bytes, read once, over what a device-to-device copy moves in that time.
"""

import argparse
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks import combustion
from benchmarks.harness import print_table, seconds
from thinstream.algebra.products import mode_dot


def decompose(snapshots: list[Any], tol: float, memory: str) -> Any:
    model = ts.StreamingHOSVD(tol, memory=memory)
    for snapshot in snapshots:
        model.update(snapshot)
    result = model.result()
    float(result.core.sum())  # waits for the device
    return result


def compress(snapshots: list[Any], tol: float, memory: str, path: Path) -> None:
    with ts.Compressor(path, tol=tol, relative_to="norm", mode="w", memory=memory) as out:
        for snapshot in snapshots:
            out.append({"x": snapshot})


def true_error(tucker: Any, snapshots: list[Any]) -> float:
    *space, time = tucker.factors
    lost = energy = 0.0
    for row, snapshot in zip(time, snapshots, strict=True):
        model = tucker.core @ row
        for mode, factor in enumerate(space):
            model = mode_dot(model, factor, mode)
        lost += float(((model - snapshot) ** 2).sum())
        energy += float((snapshot**2).sum())
    return float(np.sqrt(lost / energy))


def rows(cupy: Any, options: argparse.Namespace, bandwidth: float) -> Iterator[list[object]]:
    for size in options.sizes:
        device = list(combustion.snapshots(size, 12, options.steps, xp=cupy))
        host = [snapshot.get() for snapshot in device]
        volume = sum(snapshot.nbytes for snapshot in host)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "run.thin"
            jobs = {"StreamingHOSVD": decompose, "Compressor": partial(compress, path=path)}
            for name, job in jobs.items():
                cpu = seconds(partial(job, host, options.tol, options.memory), 2)
                gpu = seconds(partial(job, device, options.tol, options.memory), 2)
                if job is decompose:
                    tucker = decompose(device, options.tol, options.memory)
                    result = f"{tucker.core.shape}, error {true_error(tucker, device):.2e}"
                else:
                    with ts.open(path) as run:
                        pairs = list(zip(np.asarray(run["x"][::20]), host[::20], strict=True))
                    lost = sum(((back - given) ** 2).sum() for back, given in pairs)
                    error = np.sqrt(lost / sum((given**2).sum() for _, given in pairs))
                    result = f"{path.stat().st_size / 1e6:.2f} MB, sampled error {error:.2e}"
                yield [
                    f"12 x {size} x {size} x {options.steps}", f"{volume / 1e9:.1f}", name,
                    f"{cpu:.2f}", f"{gpu:.3f}", f"{cpu / gpu:.1f}", f"{volume / gpu / 1e9:.0f}",
                    f"{volume / gpu / bandwidth:.1%}", result,
                ]  # fmt: skip


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[192, 512, 1024])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tol", type=float, default=1e-2)
    parser.add_argument("--memory", default="4GB", help="for both sides")
    options = parser.parse_args(argv)
    import cupy

    source = cupy.random.default_rng(0).random(1 << 28)
    bandwidth = 2 * source.nbytes / seconds(lambda: float(source.copy()[0]), 5)
    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{name}: a copy moves {bandwidth / 1e9:.0f} GB/s, reading and writing.")
    header = [
        "field",
        "GB",
        "model",
        "CPU s",
        "GPU s",
        "CPU / GPU",
        "GB/s",
        "of bandwidth",
        "result",
    ]
    print_table(header, rows(cupy, options, bandwidth))
