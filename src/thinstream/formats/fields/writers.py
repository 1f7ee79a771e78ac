"""Write fields as NetCDF, Zarr, .npy or .npz, a block at a time and all at once or not at all."""

import errno
import json
import os
import secrets
import shutil
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from thinstream.archive.atomic import replacing
from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.joining import is_zarr
from thinstream.formats.fields.labelled import require_zarr
from thinstream.formats.fields.layout import Fields, Variable, blocks
from thinstream.formats.fields.overlap import ahead

Progress = Callable[[int], None]
Convert = Callable[[NDArray[Any]], NDArray[Any]]

_CHUNK_BYTES = 2_000_000
_CACHED_BYTES = 16_000_000
_TIME_UNITS = {"D": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "milliseconds"}
_TIME_UNITS |= {"us": "microseconds", "ns": "nanoseconds"}


def write(fields: Fields, path: Path, progress: Progress = lambda _: None) -> None:
    """Write in the format that the suffix names. `progress` is told the bytes read so far."""
    writers = {".nc": _netcdf, ".nc4": _netcdf, ".zarr": _zarr, ".npy": _npy, ".npz": _npz}
    if path.suffix.lower() not in writers:
        raise InputError(f"{path} must end in .nc, .zarr, .npy or .npz")
    groups = [key.rpartition("/")[0] for key in fields.attrs]
    for name in [*fields.variables, *filter(None, groups)]:  # each becomes a path
        pieces = name.replace("\\", "/").split("/")
        if path.suffix.lower() != ".npy" and ({"", ".", ".."} & set(pieces) or "\0" in name):
            raise InputError(f"{name!r} cannot be a name in a {path.suffix} file; .npy takes any")
    writer, done = writers[path.suffix.lower()], 0

    def read(name: str, times: slice) -> NDArray[Any]:
        nonlocal done
        values = fields.read(name, times)
        if done % _CACHED_BYTES + values.nbytes >= _CACHED_BYTES and done > 4 * _CACHED_BYTES:
            _uncache(temporary)
        progress(done := done + values.nbytes)
        return values

    with _replacing_store(path) if writer is _zarr else replacing(path) as temporary:
        writer(replace(fields, read=read), temporary)


def _uncache(path: Path) -> None:
    """Start writing the file out, and give back the cache of what is written.

    Reusing those pages is several times faster than filling the machine's memory with new ones.
    """
    if sys.platform == "linux":
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(OSError):  # it is only advice
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


@contextmanager
def _in_blocks(
    fields: Fields, name: str, convert: Convert, span: int = 1
) -> Iterator[Iterator[tuple[slice, NDArray[Any]]]]:
    """Blocks of whole `span`s of snapshots, time first, decoded while earlier ones are written."""
    variable = fields.variables[name]
    length = 1 if variable.time_axis is None else fields.length
    spans = blocks(0, -(-length // span), span * variable.nbytes, _CHUNK_BYTES)
    ranges = (slice(part.start * span, min(part.stop * span, length)) for part in spans)
    read = ((times, convert(fields.read(name, times))) for times in ranges)
    with ahead(read, variable.nbytes) as ready:
        yield ready


def _npy(fields: Fields, path: Path) -> None:
    (name,) = fields.variables
    with path.open("wb") as file:
        _write_array(fields, name, file)


def _npz(fields: Fields, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name in fields.variables:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                _write_array(fields, name, member)


def _write_array(fields: Fields, name: str, file: IO[bytes]) -> None:
    """A .npy array has no attributes, so it is unpacked, with NaN for missing cells."""
    variable = fields.variables[name]
    if variable.dtype.hasobject:
        text = fields.whole(name)
        np.lib.format.write_array(file, np.array(text.tolist()), allow_pickle=False)
        return
    shape = variable.shape if variable.time_axis is None else (fields.length, *variable.shape)
    descr = np.lib.format.dtype_to_descr(conventions.decoded(variable).dtype)
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    with _in_blocks(fields, name, partial(conventions.decode, variable)) as ready:
        for _, block in ready:
            file.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)


def _fill(fields: Fields, name: str, target: Any, convert: Convert, span: int = 1) -> None:
    """Copy a variable into an array on disk whose chunks are `span` snapshots long."""
    variable = fields.variables[name]
    if not variable.nbytes:
        return
    if variable.time_axis is None:
        target[...] = convert(fields.whole(name))
        return
    everything = (slice(None),) * len(variable.shape)
    with _in_blocks(fields, name, convert, span) as ready:
        for times, block in ready:
            target[variable.with_time(everything, times)] = np.moveaxis(
                block, 0, variable.time_axis
            )


def _chunks(variable: Variable, length: int) -> tuple[int, tuple[int, ...]]:
    """The snapshots in a chunk, and the shape of a chunk of about _CHUNK_BYTES."""
    sides, size = [max(1, side) for side in variable.shape], max(1, variable.nbytes)
    span = max(1, min(length, _CHUNK_BYTES // size))
    for axis, side in enumerate(sides):
        sides[axis] = min(side, max(1, side * _CHUNK_BYTES // size))
        size = size // side * sides[axis]
    return span, variable.with_time(tuple(sides), span)


def _portable(variable: Variable, name: str) -> tuple[Variable, Convert]:
    """The variable in a type that NetCDF and Zarr have, written so that xarray restores it."""
    dtype, attrs = variable.dtype, dict(variable.attrs)
    if variable.masked:
        return conventions.decoded(variable), lambda values: conventions.decode(variable, values)
    if dtype.kind in "Mm":
        unit = np.datetime_data(dtype)[0]
        unit = unit if unit in _TIME_UNITS else "D" if unit in "YMW" else "ns"
        counted = np.dtype(f"{dtype.kind}8[{unit}]")
        if dtype.kind == "M":
            attrs["units"] = f"{_TIME_UNITS[unit]} since 1970-01-01"
            attrs["calendar"] = "proleptic_gregorian"
        else:
            attrs |= {"units": _TIME_UNITS[unit], "dtype": "timedelta64[ns]"}
        portable = replace(variable, dtype=np.dtype("i8"), attrs=attrs)
        return portable, lambda values: values.astype(counted).astype("i8")
    if dtype.kind == "b":
        dtype, attrs["dtype"] = np.dtype("i1"), "bool"
    elif dtype.kind == "U" or (dtype.kind == "S" and dtype.itemsize > 1):
        dtype = np.dtype(object)
    elif dtype == np.float16:
        dtype = np.dtype("f4")
    elif dtype.kind == "V" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InputError(f"{name} has the type {dtype}, which only .npy and .npz can hold")
    portable = replace(variable, dtype=dtype, attrs=attrs)
    return portable, _text if dtype.hasobject else lambda values: values.astype(dtype, copy=False)


def _text(values: NDArray[Any]) -> NDArray[Any]:
    items = [
        v.decode(errors="replace") if isinstance(v, bytes) else v for v in values.ravel().tolist()
    ]
    return np.array(items, object).reshape(values.shape)


def _netcdf(fields: Fields, path: Path) -> None:
    import netCDF4

    try:
        with netCDF4.Dataset(path, "w", auto_complex=True) as file:
            file.set_fill_off()
            for name in fields.variables:
                _netcdf_variable(fields, name, file)
            for key, value in fields.attrs.items():
                group, _, last = key.rpartition("/")
                _set_attrs(file.createGroup(group) if group else file, {last: value})
    except (RuntimeError, AttributeError) as error:  # how the library reports a full disk, too
        raise OSError(errno.EIO, f"cannot be written: {error}", str(path)) from None


def _netcdf_variable(fields: Fields, name: str, file: Any) -> None:
    variable, convert = _portable(fields.variables[name], name)
    dims = variable.with_time(variable.dims, fields.time_dim)
    for dim, size in zip(dims, variable.with_time(variable.shape, fields.length), strict=True):
        if dim not in file.dimensions:
            file.createDimension(dim, size)
    attrs, fills = dict(variable.attrs), conventions.fill_values(variable)
    fill = attrs.pop("_FillValue", None)
    # In one piece, a variable whose time is not its first axis would be written in tiny runs.
    span, chunks = _chunks(variable, fields.length) if variable.time_axis else (1, None)
    target = file.createVariable(
        name,
        str if variable.dtype.hasobject else variable.dtype,
        dims,
        fill_value=fill if variable.dtype.kind not in "iu" or fills else None,
        chunksizes=chunks,
        chunk_cache=_CHUNK_BYTES,
    )
    target.set_auto_maskandscale(False)
    target.set_auto_chartostring(False)
    _set_attrs(target, attrs)
    _fill(fields, name, target, convert, span)


def _set_attrs(target: Any, attrs: Mapping[str, Any]) -> None:
    for key, value in attrs.items():
        try:
            target.setncattr(key, value)
        except TypeError, ValueError:  # true, null and nested values exist in Zarr only
            target.setncattr(key, json.dumps(value, default=lambda v: np.asarray(v).tolist()))


def _zarr(fields: Fields, path: Path) -> None:
    zarr = require_zarr()
    from xarray.backends.zarr import FillValueCoder, encode_zarr_attr_value

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return (
            value.decode(errors="replace")
            if isinstance(value, bytes)
            else encode_zarr_attr_value(value)
        )

    with warnings.catch_warnings(action="ignore"):
        root = zarr.open_group(path, mode="w", zarr_format=3)
        for name in fields.variables:
            variable, convert = _portable(fields.variables[name], name)
            span, chunks = _chunks(variable, fields.length)
            attrs, dtype = dict(variable.attrs), variable.dtype
            if (fill := attrs.pop("_FillValue", None)) is not None and dtype.kind in "fiu":
                attrs["_FillValue"] = FillValueCoder.encode(np.ravel(fill)[0], dtype)
            target = root.create_array(
                name,
                shape=variable.with_time(variable.shape, fields.length),
                dtype=str if dtype.hasobject else dtype,
                chunks=chunks,
                compressors=zarr.codecs.BloscCodec(
                    cname="lz4"
                ),  # the default is slower than we are
                dimension_names=variable.with_time(variable.dims, fields.time_dim),
                attributes=plain(attrs),
            )
            _fill(fields, name, target, convert, span)
        for key, value in fields.attrs.items():
            group, _, last = key.rpartition("/")
            (root.require_group(group) if group else root).attrs[last] = plain(value)
        zarr.consolidate_metadata(path)


@contextmanager
def _replacing_store(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of the store at `path` if the block succeeds."""
    target = path.resolve()
    if target.exists() and not (target.is_dir() and (is_zarr(target) or not any(target.iterdir()))):
        raise InputError(f"{path} exists and is no Zarr store, so it is not replaced")
    new, old = (target.with_name(f".{secrets.token_hex(6)}.{end}") for end in ("tmp", "old"))
    try:
        new.mkdir()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        yield new
        if target.exists():
            shutil.copymode(target, new)
            os.rename(target, old)
        os.rename(new, target)
    finally:
        if old.exists() and not target.exists():
            os.rename(old, target)
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
