"""Open the files of one run, and put them in order: side by side, and one after another."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.archive.log import MAGIC
from thinstream.errors import InputError
from thinstream.formats.fields import binary, conventions, labelled
from thinstream.formats.fields.layout import Fields

_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zmetadata")


def open_fields(
    paths: Sequence[Path],
    time_dim: str | None = None,
    one_per_file: bool = False,
    raw_shape: Sequence[int] | None = None,
    raw_dtype: str = "float64",
) -> list[Fields]:
    """The consecutive stretches of the run that `paths` hold. No snapshot is read yet."""
    paths = _by_number(list(paths))
    if raw_shape is not None:
        if headed := next((path for path in paths if _format(path)), None):
            raise InputError(f"{headed} has a header of its own; --shape is for raw files")
        sizes = [*raw_shape, len(paths)] if one_per_file else raw_shape
        return binary.open_raw(paths, sizes, _number_type(raw_dtype))
    files = [_open(path, time_dim, one_per_file, len(paths) > 1) for path in paths]
    columns: dict[frozenset[str], list[Fields]] = {}
    for file in files:
        columns.setdefault(frozenset(_data_names(file)), []).append(file)
    ordered = [_unpack_if_mixed(_by_time(column)) for column in columns.values()]
    if len(ordered) == 1:
        return ordered[0]
    _check_disjoint(ordered)
    ordered = _split_namesakes(ordered)
    if len({tuple(file.length for file in column) for column in ordered}) > 1:
        counts = "; ".join(
            f"{', '.join(_data_names(c[0]))}: {' + '.join(str(file.length) for file in c)}"
            for c in ordered
        )
        raise InputError(f"the variables' files differ in their numbers of snapshots ({counts})")
    return [_side_by_side(row) for row in zip(*ordered, strict=True)]


def is_zarr(path: Path) -> bool:
    return any((path / marker).is_file() for marker in _ZARR_MARKERS)


def _format(path: Path) -> str | None:
    if path.is_dir():
        if not is_zarr(path):
            raise InputError(f"{path} is a folder but no Zarr group; name the files in it")
        return "zarr"
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device; compress reads files")
    with path.open("rb") as file:
        start = file.read(8)
    if start == MAGIC:
        raise InputError(f"{path} is already a compressed run")
    if start.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05")):
        return "netcdf4"
    # The NetCDF library crashes on some plain HDF5 files, which may begin with a user block.
    if start.startswith(b"\x89HDF") or path.suffix.lower() in (".h5", ".hdf5"):
        return "netcdf4" if re.search(r"\.(nc|cdf|netcdf)", path.name.lower()) else "h5netcdf"
    return "npy" if start.startswith(b"\x93NUMPY") else "npz" if start[:4] == b"PK\3\4" else None


def _open(path: Path, time_dim: str | None, one_per_file: bool, several: bool) -> Fields:
    kind = _format(path)
    if kind is None:
        raise InputError(
            f"{path} is no NetCDF, HDF5, Zarr, .npy or .npz file; for a raw file give --shape"
        )
    if kind in ("npy", "npz"):
        fields = binary.open_numpy(path, kind == "npz", time_dim, one_per_file)
    else:
        fields = labelled.open_labelled(path, kind, time_dim, one_per_file, several)
    return labelled.one_snapshot(fields) if one_per_file or not fields.varying else fields


def _number_type(name: str) -> np.dtype[Any]:
    try:
        if np.dtype(name).kind in "fiu":
            return np.dtype(name)
    except TypeError, ValueError, SyntaxError:
        pass
    raise InputError(f"--dtype must be a type of number, such as float32 or >f8, not {name!r}")


def _data_names(fields: Fields) -> list[str]:
    skipped = conventions.descriptive(fields.variables, fields.attrs) | {fields.time_dim}
    return [name for name, v in fields.varying.items() if name not in skipped and v.shape]


def _by_number(paths: list[Path]) -> list[Path]:
    """Undo a shell's order 1, 10, 2. Any other order is the user's own."""
    names = [str(path) for path in paths]
    in_text_order = names in (
        sorted(names),
        sorted(names, key=lambda name: re.sub(r"[\W_]", "", name).lower()),
    )
    if not in_text_order or len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return paths
    number = (
        r"\d+\.\d+" if all(len(re.findall(r"\d+\.\d+", p.name)) == 1 for p in paths) else r"\d+"
    )
    return sorted(paths, key=lambda path: [float(n) for n in re.findall(number, str(path))])


def times_of(fields: Fields, units: dict[str, Any]) -> Array | None:
    """The time coordinate counted in `units`, if there is one that can be."""
    variable = fields.varying.get(fields.time_dim)
    if variable is None or variable.shape or variable.dtype.kind not in "fiuMm":
        return None
    times, own = fields.whole(fields.time_dim), conventions.clock(fields.variables, fields.time_dim)
    fields.release()
    if own == units or not (own and units):
        return times
    try:
        return conventions.to_numbers(conventions.to_dates(times, own), units)
    except ValueError, TypeError, OverflowError:
        return None


def _by_time(files: list[Fields]) -> list[Fields]:
    first = files[0]
    if len(files) == 1 or first.time_dim not in first.variables:
        return files
    units = conventions.clock(first.variables, first.time_dim)
    files = [file for file in files if file.length] or files[:1]
    starts = []
    for file in files:
        times = times_of(file, units)
        if times is None or not len(times) or times[-1] < times[0]:
            return files
        starts.append(times[0])
    return [files[index] for index in np.argsort(starts, kind="stable")]


def _unpack_if_mixed(files: list[Fields]) -> list[Fields]:
    """Files that each have their own scale and offset share none, so their values are unpacked."""
    mixed = {
        name
        for name in _data_names(files[0])
        if len({conventions.packing(file.variables[name]) for file in files}) > 1
    }

    def unpacked(file: Fields) -> Fields:
        def read(name: str, *where: Any) -> Array:
            values = file.read(name, *where)
            return conventions.decode(file.variables[name], values) if name in mixed else values

        changed = {name: conventions.decoded(file.variables[name]) for name in mixed}
        return replace(file, variables=file.variables | changed, read=read)

    return [unpacked(file) for file in files] if mixed else files


def _check_disjoint(columns: list[list[Fields]]) -> None:
    owners: dict[str, Fields] = {}
    for file in (column[0] for column in columns):
        for name in _data_names(file):
            if (other := owners.setdefault(name, file)) is not file:
                odd = sorted(set(_data_names(file)) ^ set(_data_names(other)))
                raise InputError(
                    f"{other.source} and {file.source} both hold {name}, but only one of them "
                    f"holds {', '.join(odd)}"
                )


def _split_namesakes(columns: list[list[Fields]]) -> list[list[Fields]]:
    """Beside variables in one file each, several files of one name and time are other variables."""
    if min(map(len, columns)) > 1:
        return columns
    lone = min(columns, key=len)[0]

    def beside_lone(file: Fields) -> bool:
        times = times_of(file, {})
        return times is not None and np.array_equal(times, times_of(lone, {}))  # type: ignore[arg-type]

    split = []
    for column in columns:
        if len(column) > 1 and all(map(beside_lone, column)):
            split += [[_renamed(file, _data_names(file))] for file in column]
        else:
            split.append(column)
    return split


def _renamed(file: Fields, names: Sequence[str]) -> Fields:
    new = {name: f"{name}_{Path(file.source).stem}" for name in names}
    old = {value: key for key, value in new.items()}
    return replace(
        file,
        variables={new.get(name, name): variable for name, variable in file.variables.items()},
        read=lambda name, *where: file.read(old.get(name, name), *where),
    )


def _side_by_side(files: Sequence[Fields]) -> Fields:
    owners: dict[str, Fields] = {}
    sizes: dict[str, int] = {}
    for file in files:
        if file.time_dim != files[0].time_dim:
            raise InputError(f"{files[0].source} and {file.source} name their time differently")
        for name, variable in file.variables.items():
            other = owners.setdefault(name, file)
            if other is not file and (name in _data_names(file) or not _same(other, file, name)):
                raise InputError(f"{other.source} and {file.source} disagree about {name}")
            for dim, size in zip(variable.dims, variable.shape, strict=True):
                if sizes.setdefault(dim, size) != size:
                    raise InputError(
                        f"{dim} has the size {size} in {file.source}, but {sizes[dim]} before it"
                    )

    def release() -> None:
        for file in files:
            file.release()

    release()
    return Fields(
        " + ".join(file.source for file in files),
        files[0].time_dim,
        files[0].length,
        {name: file.variables[name] for name, file in owners.items()},
        lambda name, *where: owners[name].read(name, *where),
        {key: value for file in reversed(files) for key, value in file.attrs.items()},
        release,
    )


def _same(one: Fields, other: Fields, name: str) -> bool:
    if conventions.clock(one.variables, name) != conventions.clock(other.variables, name):
        return False
    values = one.whole(name)
    return np.array_equal(values, other.whole(name), equal_nan=values.dtype.kind == "f")
