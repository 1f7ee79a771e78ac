"""What `Compressor.append` is given, as fields: an array, a mapping or an xarray object."""

import datetime
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, namespace, to_host
from thinstream.errors import InputError
from thinstream.formats.fields import conventions, labelled, time_dims
from thinstream.formats.fields.layout import TIME, UNNAMED, Fields, Variable, name_dims, storable

_SOURCE = "the snapshot"
_DTYPES = ["float32", "float64", "float16", "bool", "complex64", "complex128"]
_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def as_fields(snapshot: Any, time: Any, time_dim: str | None) -> Fields:
    """`time_dim` is the run's name for time, if it has one yet."""
    if isinstance(snapshot, os.PathLike) or (
        isinstance(snapshot, str) and os.path.exists(snapshot)
    ):
        raise InputError(f"{snapshot} is a path and no snapshot; add_files takes files")
    xr = sys.modules.get("xarray")  # whoever holds an xarray object has imported it
    if xr is not None and isinstance(snapshot, xr.DataArray):
        snapshot = {UNNAMED if snapshot.name is None else snapshot.name: snapshot}
    if xr is not None and isinstance(snapshot, xr.Dataset):
        fields = _from_dataset(snapshot, time_dim)
    elif xr is not None and _all_of(snapshot, xr.DataArray):
        fields = _from_dataset(xr.Dataset(snapshot), time_dim)
    else:
        named = snapshot if isinstance(snapshot, Mapping) else {UNNAMED: snapshot}
        fields = _from_arrays(named, time_dim or TIME)
    if not fields.varying:
        raise InputError("the snapshot has no variables")
    return fields if time is None else _with_time(fields, time)


def plain(snapshot: Any, time: Any, time_dim: str) -> dict[str, NDArray[Any]]:
    """What `as_fields` would read, if only shapes and types need a check; or else nothing."""
    arrays = snapshot.copy() if type(snapshot) is dict else {UNNAMED: snapshot}
    if time is not None:
        if not isinstance(time, int | float) or not abs(time) < 2**62 or time_dim in arrays:
            return {}
        arrays[time_dim] = time
    for name, value in arrays.items():
        if type(value) is not np.ndarray:
            if not isinstance(value, int | float | np.number):
                return {}
            arrays[name] = np.asarray(value)
    return arrays


def _all_of(snapshot: Any, kind: type) -> bool:
    return isinstance(snapshot, Mapping) and all(isinstance(v, kind) for v in snapshot.values())


def dtype_of(array: Array, name: str) -> np.dtype[Any]:
    if isinstance(array.dtype, np.dtype):
        return storable(array.dtype, name)
    xp = namespace(array)
    for kind in _DTYPES:
        if hasattr(xp, kind) and array.dtype == getattr(xp, kind):
            return np.dtype(kind)
    raise InputError(f"{name} has the type {array.dtype}, which NumPy lacks; give float32")


def _as_array(value: Any, name: str) -> Array:
    """An array of any library stays where it is; anything else becomes a NumPy array."""
    if isinstance(value, np.ndarray):
        return value if np.ma.isMaskedArray(value) else np.asarray(value)
    if hasattr(value, "__dlpack__") and hasattr(value, "device"):
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is no array: {error}") from None


def _from_arrays(named: Mapping[Any, Any], time_dim: str) -> Fields:
    if odd := [name for name in named if not isinstance(name, str) or not name]:
        raise InputError(f"a variable's name must be text, not {odd[0]!r}")
    arrays = {name: _as_array(value, name) for name, value in named.items()}
    dims = name_dims({name: tuple(array.shape) for name, array in arrays.items()})
    variables = {}
    for name, array in arrays.items():
        dtype = dtype_of(array, name)
        masked = np.ma.isMaskedArray(array) and dtype.kind in "iu"
        variables[name] = Variable(dims[name], tuple(array.shape), dtype, 0, masked=masked)
    return Fields(_SOURCE, time_dim, 1, variables, lambda name, _: arrays[name][None, ...])


def _from_dataset(dataset: Any, time_dim: str | None) -> Fields:
    """A dataset with a time dimension is several snapshots; without, it is one."""
    found = {str(name): variable for name, variable in dataset.variables.items()}
    if time_dim is None:
        dims = [str(dim) for dim in dataset.dims if time_dims.is_time(str(dim), found.get(dim))]
        if len(dims) > 1:
            raise InputError(f"any of {', '.join(dims)} could be time; give Compressor time_dim=")
        time_dim = dims[0] if dims else time_dims.scalar_time(found) or TIME
    extra = [str(name) for name in dataset.coords if name not in dataset.dims and name != time_dim]
    variables, dates = {}, {}
    for name, given in found.items():
        attrs, dtype = dict(given.attrs), storable(given.dtype, name)
        if dtype.kind in "MO":
            dates[name], units = _dates(given.values, given.encoding)
            attrs, dtype = attrs | units, storable(dates[name].dtype, name)
        elif dtype.kind == "f" and np.dtype(given.encoding.get("dtype", dtype)).kind == "f":
            attrs |= _kept(given.encoding, conventions.FILLS)
        attrs |= _kept(given.encoding, ("bounds", "grid_mapping"))
        own = [other for other in extra if set(found[other].dims) <= set(given.dims)]
        if own and name in dataset.data_vars:
            attrs.setdefault("coordinates", " ".join(own))
        sizes = {str(dim): size for dim, size in given.sizes.items() if dim != time_dim}
        axis = given.dims.index(time_dim) if time_dim in given.dims else None
        variables[name] = Variable(tuple(sizes), tuple(sizes.values()), dtype, axis, attrs)

    def read(name: str, times: slice) -> Array:
        axis = variables[name].time_axis
        given = found[name] if name not in dates else found[name].to_base_variable()
        if name in dates:
            given = given.copy(data=dates[name])
        if axis is not None:
            given = given.isel({time_dim: times}).transpose(time_dim, ...)
        return _as_array(given.data, name)

    attrs = dict(dataset.attrs)
    if unlisted := set(extra) - conventions.descriptive(variables, attrs):
        attrs["coordinates"] = " ".join(sorted(unlisted))
    fields = Fields(_SOURCE, time_dim, dataset.sizes.get(time_dim, 1), variables, read, attrs)
    return fields if time_dim in dataset.dims else labelled.one_snapshot(fields)


def _kept(encoding: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: encoding[key] for key in keys if encoding.get(key) is not None}


def _dates(values: NDArray[Any], encoding: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Dates as numbers and their units, where they came from a file or have another calendar."""
    first = values.flat[0] if values.size else None
    units = _kept(encoding, conventions.CLOCK) if conventions.counts_dates(encoding) else {}
    if hasattr(first, "calendar"):
        units = {"units": "microseconds since 1970-01-01"} | units
        units.setdefault("calendar", first.calendar)  # type: ignore[union-attr]
    elif isinstance(first, datetime.datetime):
        moments = [m.astimezone(datetime.UTC) if m.tzinfo else m for m in values.flat]
        naive = [np.datetime64(moment.replace(tzinfo=None), "us") for moment in moments]
        values = np.array(naive).reshape(values.shape)
    elif isinstance(first, datetime.date | datetime.timedelta):
        values = values.astype("M8[D]" if isinstance(first, datetime.date) else "m8[us]")
    elif values.dtype.kind != "M":
        return values, {}
    if not units:
        return values, {}
    numbers = conventions.to_numbers(values, units)
    return conventions.narrowed(numbers, encoding.get("dtype", numbers.dtype)), units


def _with_time(fields: Fields, time: Any) -> Fields:
    name = fields.time_dim
    if name in fields.variables:
        raise InputError(f"the snapshot has its own {name}, so leave out time=")
    values, units = _dates(to_host(_as_array(time, "time")).reshape(-1), {})
    if values.dtype.kind not in "fiuMm":
        raise InputError(f"time must be a number, a date or a duration, not {time!r}")
    if len(values) != fields.length:
        raise InputError(f"time has {len(values)} values for {fields.length} snapshots")
    if not np.isfinite(values).all():
        raise InputError(f"time must be finite, not {time!r}")
    return replace(
        fields,
        variables=fields.variables | {name: Variable((), (), values.dtype, 0, units)},
        read=lambda key, times: values[times] if key == name else fields.read(key, times),
    )
