"""Compressed size and time beside SPERR, SZ3 and zfp, at equal true error, on one thread.

Each variable is held to the tolerance. A peer gets each variable as a whole volume, with masked
cells filled in as thinstream fills them, and its knob is tuned until the error over the unmasked
cells is just under the tolerance. Neither the filling nor the tuning is timed, and a peer's bytes
hold no mask. Ours are the whole .thin file; our time runs from the first append to its closing.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import xarray as xr

import thinstream as ts
from benchmarks import combustion
from benchmarks.harness import DATA, print_table, seconds
from thinstream.compression.infill import infill

# Each encoder takes a knob that is roughly the root mean square error it will make.
PEERS: dict[str, tuple[Callable[[Any, float], bytes], Callable[[bytes, Any], Any]]] = {
    "SPERR": (
        lambda x, knob: imagecodecs.sperr_encode(
            x,
            level=max(20 * math.log10(np.ptp(x) / knob), 0.01),
            mode="psnr",
            chunks=x.shape[::-1] if x.ndim == 3 else None,
            numthreads=1,
        ),
        lambda data, x: imagecodecs.sperr_decode(data).reshape(x.shape),
    ),
    "SZ3": (
        lambda x, knob: imagecodecs.sz3_encode(x, mode="abs", abs=2 * knob),
        lambda data, x: imagecodecs.sz3_decode(data, x.shape, x.dtype),
    ),
    "zfp": (
        lambda x, knob: imagecodecs.zfp_encode(x, mode="accuracy", level=20 * knob),
        lambda data, x: imagecodecs.zfp_decode(data),
    ),
}


def fields(options: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each field's variables, time first."""
    folder = options.data / "fields"

    def netcdf(*paths: Path) -> dict[str, Any]:
        return {
            f"{path.stem}_{name}": variable.values
            for path in paths
            for name, variable in xr.load_dataset(path, decode_times=False).data_vars.items()
            if variable.ndim == 3
        }

    def climate() -> dict[str, Any]:
        import iris_sample_data

        return netcdf(Path(iris_sample_data.path) / "E1_north_america.nc")

    def buildings() -> dict[str, Any]:
        data = np.load(folder / "openfoam_buildings.npz")["data"]
        return {f"v{index}": data[..., index].copy() for index in range(data.shape[-1])}

    storms = [folder / "ncl_storm" / f"{name}storm.cdf" for name in "P T U V U500 V500".split()]  # noqa: SIM905
    loaders = {
        "piv_jet": partial(netcdf, folder / "piv_jet.nc"),
        "ersst": partial(netcdf, folder / "ersst_v3b_1987_2016.nc"),
        "ncl_storm": partial(netcdf, *storms),
        "openfoam": buildings,
        "E1": climate,
        "combustion": lambda: {"all": combustion.field(options)},
    }
    for name in options.fields or loaders:
        try:
            yield name, loaders[name]()
        except (OSError, ImportError) as error:
            print(f"Skipped {name}: {error}")


def rms(values: Any) -> float:
    return math.sqrt(np.nanmean(np.square(values), dtype=np.float64))


def volumes(variable: Any) -> list[Any]:
    """What a peer is given: no NaN, and three axes at most."""
    missing = np.isnan(variable)
    filled = infill(variable, missing) if missing.any() else variable
    parts = np.moveaxis(filled, 1, 0) if filled.ndim == 4 else [filled]
    return [np.ascontiguousarray(part) for part in parts]


def tune(peer: str, variable: Any, parts: list[Any], allowed: float) -> float:
    """The largest knob found, one for all the parts, that keeps the error under `allowed`."""
    encode, decode = PEERS[peer]
    originals = np.moveaxis(variable, 1, 0) if variable.ndim == 4 else [variable]
    knob, low, high, last = allowed, 0.0, math.inf, (0.0, 0.0)
    if len(parts) > 1:  # one part gives a cheap first guess
        knob = tune(peer, originals[0], parts[:1], allowed) or allowed
    for attempt in range(30):
        back = (decode(encode(part, knob), part) for part in parts)
        error = rms([rms(y - x) for x, y in zip(originals, back, strict=True)])
        low, high = (knob, high) if error <= allowed else (low, knob)
        close = 0.99 * allowed < error <= allowed or high < (1.5 if peer == "zfp" else 1.005) * low
        if close or (low and attempt >= 7):  # zfp's error moves in octaves
            break
        power = 1.2
        if error and last[1] and error != last[1]:  # a secant step in logarithms
            power = min(max(math.log(knob / last[0]) / math.log(error / last[1]), 0.7), 3)
        last = knob, error
        knob *= min(0.996 * allowed / max(error, 1e-300), 3) ** power
        knob = knob if low < knob < high else math.sqrt(low * high)
    return low


def compress(variables: dict[str, Any], path: Path, tol: float, relative_to: str) -> None:
    with ts.Compressor(path, tol=tol, relative_to=relative_to, mode="w") as out:
        for snapshots in zip(*variables.values(), strict=True):
            out.append(dict(zip(variables, snapshots, strict=True)))


def rows(options: argparse.Namespace, ratios: list[float]) -> Iterator[list[object]]:
    knobs = json.loads(options.knobs.read_text()) if options.knobs.exists() else {}
    for field, variables in fields(options):
        given = {name: volumes(variable) for name, variable in variables.items()}
        sizes = {
            name: rms(x - np.nanmean(x, dtype=float) if options.relative_to == "spread" else x)
            for name, x in variables.items()
        }
        repeats = 1 if field == "combustion" else 3
        for tol in options.tols:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "run.thin"
                time = seconds(partial(compress, variables, path, tol, options.relative_to), 3)
                size = path.stat().st_size
                with ts.open(path) as run:
                    worst = max(
                        rms(np.asarray(run[n]) - x) / sizes[n] for n, x in variables.items()
                    )
            row: list[object] = [
                field,
                f"{tol:.0e}",
                f"{worst / tol:.3f}",
                f"{size:,}",
                f"{time:.3f}",
            ]
            for peer in options.peers:
                coded: dict[tuple[str, int], bytes] = {}
                total = 0.0
                for name, parts in given.items():
                    key = f"{peer} {field} {name} {parts[0].shape} {tol * sizes[name]:.9e}"
                    if key not in knobs:
                        knobs[key] = tune(peer, variables[name], parts, tol * sizes[name])
                        options.knobs.write_text(json.dumps(knobs))
                    for index, part in enumerate(parts):
                        job = partial(PEERS[peer][0], part, knobs[key])
                        total += seconds(partial(keep, coded, (name, index), job), repeats)
                theirs = sum(map(len, coded.values()))
                row.append(f"{theirs / size:.2f} / {total / time:.2f}")
                if peer == "SPERR":
                    ratios.append(theirs / size)
            yield row


def keep(results: dict[Any, bytes], key: object, job: Callable[[], bytes]) -> None:
    results[key] = job()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--fields", nargs="+", help="default: all")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--tols", type=float, nargs="+", default=[1e-1, 1e-2, 1e-3])
    parser.add_argument("--relative-to", default="spread", choices=["spread", "norm"])
    cache = Path(tempfile.gettempdir()) / "thinstream-peer-knobs.json"
    parser.add_argument("--knobs", type=Path, default=cache, help="where tuned knobs are kept")
    combustion.add_arguments(parser)
    options = parser.parse_args(argv)
    ratios: list[float] = []
    header = ["field", "tol", "worst error / tol", "bytes", "seconds"]
    header += [f"{peer} over ours: bytes / time" for peer in options.peers]
    print_table(header, rows(options, ratios))
    if ratios:
        mean = math.exp(np.log(ratios).mean())
        print(f"\nSPERR's bytes over ours: geometric mean {mean:.2f}, least {min(ratios):.2f}.")
