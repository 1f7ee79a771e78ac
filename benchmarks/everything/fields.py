"""Compression and HOSVD from Python, xarray, the command line and MPI."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import thinstream as ts
from benchmarks.compression import PEERS, compress, tune
from benchmarks.everything.case import SCALES, Case
from benchmarks.hosvd_peers import pyttb_job
from benchmarks.runs import measure

_TOL = 1e-2


def _turbulence(shape: tuple[int, ...], seed: int, dtype: str = "f8") -> Any:
    """Noise whose power falls with the frequency along every axis, time included."""
    axes = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
    power = sum(axis**2 for axis in np.meshgrid(*axes, indexing="ij", sparse=True)) + 4e-4
    noise = np.fft.rfftn(np.random.default_rng(seed).standard_normal(shape, "f4"))
    noise *= power ** -(0.8 + len(shape) / 4)
    return np.fft.irfftn(noise, shape, range(len(shape))).astype(dtype)


def _hosvd(field: Any) -> None:
    model = ts.StreamingHOSVD(10 * _TOL)
    for snapshot in field:
        model.update(snapshot)
    model.result()


def _whole(path: Path, index: Any = ...) -> None:
    with ts.open(path) as run:
        np.asarray(run["u"][index])


def _arrays(size: float, seed: int, path: Path) -> Iterator[Case]:
    side = round(160 * size ** (1 / 3))
    shapes = {
        "cube": (side, side, side),
        "float32": (side, side, side),
        "masked": (side, side, side),
        "many small snapshots": (int(16_000 * size), 16, 16),
        "few large snapshots": (6, *[round(800 * size**0.5)] * 2),
        "3-D snapshots": (round(45 * size**0.25),) * 4,
        "unstructured mesh": (side, side * side + 1),
    }
    encode, decode = PEERS["SPERR"]
    for name, shape in shapes.items():
        field = _turbulence(shape, seed, "f4" if name == "float32" else "f8")
        volume = field.reshape(-1, *shape[-2:]).squeeze().copy()
        piece = volume[:64, :200, :200].copy() if volume.ndim == 3 else volume[:, :3000].copy()
        knob = tune("SPERR", piece, [piece], _TOL * field.std())
        if name == "masked":
            field[:, field[0] > np.quantile(field[0], 0.7)] = np.nan
        ours = partial(compress, {"u": field}, path, _TOL, "spread")
        yield Case("compress", "Python", name, ours, "SPERR", partial(encode, volume, knob))
        ours()
        back = partial(decode, encode(volume, knob), volume)
        yield Case("extract", "Python", name, partial(_whole, path), "SPERR", back)
        if name == "cube":
            yield Case("one snapshot", "Python", name, partial(_whole, path, 5), "SPERR", back)
            point = partial(_whole, path, np.s_[:, 3, 4])
            yield Case("one cell's series", "Python", name, point, "SPERR", back)
        if name != "masked" and max(shape) < 4000:
            yield Case(
                "StreamingHOSVD", "Python", name, partial(_hosvd, field),
                "pyttb, batch", pyttb_job(field, {"tol": 10 * _TOL}),
            )  # fmt: skip


def _python(code: str) -> None:
    subprocess.run([sys.executable, "-c", code], check=True)


def _files(size: float, seed: int, path: Path) -> Iterator[Case]:
    """Beside NetCDF's own zlib, which keeps every bit in many times the bytes."""
    side, source = round(128 * size ** (1 / 3)), path.with_name("source.nc")
    dims, zlib = ("time", "y", "x"), {"zlib": True, "complevel": 1}
    fields = {name: _turbulence((side,) * 3, seed + n, "f4") for n, name in enumerate("uvw")}
    dataset = xr.Dataset({name: (dims, x) for name, x in fields.items()}, {"time": range(side)})
    dataset.to_netcdf(source)
    zipped, name = path.with_name("zipped.nc"), "3 variables"
    to_zlib = partial(dataset.to_netcdf, zipped, encoding=dict.fromkeys(fields, zlib))

    def append() -> None:
        with ts.Compressor(path, _TOL, mode="w") as out:
            out.append(dataset)

    yield Case("compress", "xarray", name, append, "NetCDF zlib", to_zlib)
    append(), to_zlib()
    ours, peer = (partial(xr.load_dataset, file) for file in (path, zipped))
    yield Case("extract", "xarray", name, ours, "NetCDF zlib", peer)
    copy = "import xarray; xarray.load_dataset({!r}).to_netcdf({!r}, encoding={!r})".format
    peer = partial(_python, copy(str(source), str(zipped), dict.fromkeys(fields, zlib)))
    for interface, ranks in (("command", 1), ("MPI, 2 ranks", 2)):
        ours = partial(measure, "compress", source, "--tol", _TOL, "-o", path, ranks=ranks)
        yield Case("compress", interface, name, ours, "NetCDF zlib", peer)
    back = path.with_name("back.nc")
    peer = partial(_python, copy(str(zipped), str(back), {name: {} for name in fields}))
    yield Case(
        "extract", "command", name, partial(measure, "extract", path, "-o", back),
        "NetCDF zlib", peer,
    )  # fmt: skip


def cases(scale: str, seed: int) -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as folder:
        for group in (_arrays, _files):
            yield from group(SCALES[scale], seed, Path(folder, "run.thin"))
