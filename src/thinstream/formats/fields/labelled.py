"""NetCDF, HDF5 and Zarr files as fields."""

import mmap
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array
from thinstream.errors import InputError
from thinstream.formats.fields import conventions, time_dims
from thinstream.formats.fields.layout import TIME, Box, Fields
from thinstream.formats.fields.staging import Stored, stored_fields, unnamed_dims

_DECODERS = ["mask_and_scale", "concat_characters"]
_DECODERS += ["decode_times", "decode_timedelta", "decode_coords"]
_CHUNK_CACHE = 1 << 20
_UNWRITTEN = 9.969209968386869e36  # what NetCDF leaves in float cells that were never written


def open_labelled(
    path: Path, engine: str, time_dim: str | None, one_snapshot: bool, several: bool
) -> Fields:
    """A file's variables as they are stored. One in a group is named `group/variable`.

    Among `several` files, one with only a scalar time is taken to be a snapshot.
    """
    file = _File(path, engine)
    try:
        variables, dims, attrs = _flatten(file.groups())
        if not variables:
            raise InputError(f"{path} holds no variables")
        arrays = {name: file.stored(name) for name in variables}
        if all(dim.startswith("phony_dim_") for names in dims.values() for dim in names):
            dims = unnamed_dims(str(path), arrays, _axis_of(time_dim, dims), one_snapshot)
            found = TIME
        elif one_snapshot:
            found = time_dim or time_dims.scalar_time(variables) or TIME
        else:
            unlimited = file.groups()["/"].encoding.get("unlimited_dims", ())
            found = time_dims.find(str(path), variables, dims, unlimited, time_dim, several)
        if found in arrays and len(arrays[found].shape) < 2:  # saves opening it again to sort files
            times = arrays[found].read(())
            arrays[found] = replace(arrays[found], read=lambda box: times[box], chunks=None)
        fields = stored_fields(str(path), found, arrays, dims, attrs, file.close)
        return _without_unwritten(fields) if engine == "netcdf4" else fields
    finally:
        file.close()


class _File:
    """A file that is opened on demand. Closed, it holds nothing, so a run can have very many."""

    def __init__(self, path: Path, engine: str) -> None:
        self._path, self._engine = path, engine
        self._groups: dict[str, Any] = {}

    def groups(self) -> dict[str, Any]:
        self._groups = self._groups or _open_groups(self._path, self._engine)
        return self._groups

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def stored(self, name: str) -> Stored:
        group, _, last = name.rpartition("/")

        def read(box: Box) -> NDArray[Any]:
            dataset = self.groups()[f"/{group}"]
            try:
                return np.asarray(dataset.variables[last][box].values)
            except (OSError, RuntimeError, ValueError, LookupError) as error:
                message = f"{self._path}: {name} is damaged or cannot be read: {error}"
                raise InputError(message) from None

        variable = self.groups()[f"/{group}"].variables[last]
        chunks = variable.encoding.get("chunksizes") or variable.encoding.get("chunks")
        regular = chunks and all(isinstance(size, int) for size in chunks)
        return Stored(variable.shape, variable.dtype, read, tuple(chunks) if regular else None)


def _open_groups(path: Path, engine: str) -> dict[str, Any]:
    import xarray as xr

    # One by one, because open_groups ignores decode_cf=False.
    options: dict[str, Any] = dict.fromkeys(_DECODERS, False) | {"engine": engine, "cache": False}
    if engine == "zarr":
        require_zarr()
    elif engine == "h5netcdf":
        options |= {"phony_dims": "sort", "driver_kwds": {"rdcc_nbytes": _CHUNK_CACHE}}
    else:
        import netCDF4

        # Each chunk is read once, and the default cache takes up to 64 MB a variable.
        netCDF4.set_chunk_cache(_CHUNK_CACHE)
        options["auto_complex"] = True
        _check_classic_length(path)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            groups = xr.open_groups(path, **options)
    except (OSError, ValueError, KeyError, RuntimeError, TypeError, AttributeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} is damaged or cannot be read: {reason}") from None
    for warning in caught:
        if "skipping" in str(warning.message):
            raise InputError(f"{path} cannot be read in full: {warning.message}")
    return groups


def _check_classic_length(path: Path) -> None:
    """Past the end of a cut NetCDF-3 file the library reads zeros; in memory it refuses."""
    import netCDF4

    with path.open("rb") as file:
        if file.read(3) != b"CDF":
            return
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # It also refuses some whole files that are nearly all header. The real opening judges those.
    with suppress(OSError), netCDF4.Dataset(str(path), memory=mapped) as dataset:
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        for name, variable in dataset.variables.items():
            try:
                if variable.size:
                    variable[(-1,) * variable.ndim or ...]
            except RuntimeError, OSError:
                raise InputError(f"{path} is damaged: it ends before all of {name}") from None


def require_zarr() -> Any:
    try:
        import zarr
    except ImportError:
        raise InputError("Zarr needs an extra: pip install 'thinstream[zarr]'") from None
    return zarr


def _flatten(
    groups: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, tuple[str, ...]], dict[str, dict[str, Any]]]:
    variables, dims, sizes = {}, {}, dict[str, int]()
    attrs: dict[str, dict[str, Any]] = {"": {}}
    for group, dataset in groups.items():
        prefix = f"{group.strip('/')}/".lstrip("/")
        attrs[""] |= {prefix + key: value for key, value in dataset.attrs.items()}
        for name, variable in dataset.variables.items():
            variables[prefix + name] = variable
            attrs[prefix + name] = dict(variable.attrs)
            dims[prefix + name] = tuple(
                dim if sizes.setdefault(dim, size) == size else f"{dim}_{size}"
                for dim, size in zip(variable.dims, variable.shape, strict=True)
            )
    return variables, dims, attrs


def _without_unwritten(fields: Fields) -> Fields:
    """Cells that were never written are missing, or their size would swamp the tolerance."""
    names = {
        name
        for name, variable in fields.varying.items()
        if variable.dtype.kind == "f" and variable.shape and "_FillValue" not in variable.attrs
    } - conventions.descriptive(fields.variables, fields.attrs)

    def read(name: str, *where: Any) -> NDArray[Any]:
        values = fields.read(name, *where)
        if name in names and (unwritten := values == _UNWRITTEN).any():
            return np.where(unwritten, values.dtype.type(np.nan), values)
        return values

    return replace(fields, read=read)


def _axis_of(time_dim: str | None, dims: Mapping[str, tuple[str, ...]]) -> str | None:
    """The NetCDF library's name for an unnamed dimension, as an axis."""
    owners = sorted((names for names in dims.values() if time_dim in names), key=len)
    return str(owners[-1].index(str(time_dim))) if owners else time_dim


def one_snapshot(fields: Fields) -> Fields:
    """Fields without a time dimension, as one snapshot: all but their coordinates vary."""
    if fields.varying:
        raise InputError(f"{fields.source} has the dimension {fields.time_dim}: it is no snapshot")
    fixed = conventions.descriptive(fields.variables, fields.attrs) - {fields.time_dim}
    if clock := fields.variables.get(fields.time_dim):
        fixed.discard(str(clock.attrs.get("bounds")))
    variables = {
        name: variable if name in fixed else replace(variable, time_axis=0)
        for name, variable in fields.variables.items()
    }

    def read(name: str, *where: Any) -> Array:
        values = fields.read(name, *where)
        return values if variables[name].time_axis is None else values[None, ...]

    return replace(fields, length=1, variables=variables, read=read)
