"""`open` and `Run`: read parts of a compressed run, decoding only the segments that they touch."""

import bisect
import math
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.archive import log
from thinstream.errors import ArchiveError, InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import Box, Variable, box_shape
from thinstream.runs import assembling
from thinstream.runs.contents import Contents
from thinstream.runs.selecting import select
from thinstream.runs.summary import summarise


def open(path: str | os.PathLike[str], salvage: bool = False) -> Run:
    """Open a compressed run. It shows the snapshots that were sealed at this moment.

    With `salvage`, a damaged file gives the snapshots before the first damage.
    """
    contents = Contents(log.scan(path, salvage))
    for index, segment in enumerate(contents.segments if salvage else ()):
        try:
            contents.verify_record(segment)
        except ArchiveError as error:
            contents.log.damage = str(error)
            del contents.segments[index:]
            break
    return Run(contents)


class Run:
    """A compressed run. `run["u"][5, :10]` reads part of a variable; `len(run)` counts snapshots.

    It holds no file open, and can be shared by threads and pickled.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.time_dim = contents.layout.time_dim
        self.attrs = contents.layout.attrs
        self.variables = {
            name: RunVariable(contents, name, variable)
            for name, variable in contents.variables().items()
        }

    def __len__(self) -> int:
        return len(self.contents)

    def __contains__(self, name: object) -> bool:
        return name in self.variables

    def __getitem__(self, key: Any) -> Any:
        """A variable by name; or, if just one is compressed, a part of that one."""
        if not isinstance(key, str):
            return self._only()[key]
        if key not in self.variables:
            raise InputError(f"the run has no variable {key!r}; it has {', '.join(self.variables)}")
        return self.variables[key]

    def _only(self) -> RunVariable:
        names = self.data_names()
        if len(names) != 1:
            raise InputError(
                f"name one of the run's variables: {', '.join(names) or 'it is empty'}"
            )
        return self.variables[names[0]]

    def data_names(self) -> list[str]:
        """The compressed variables or, if there are none, all that vary but the coordinates."""
        stored = {name: variable.stored for name, variable in self.variables.items()}
        skipped = conventions.descriptive(stored, self.attrs) | {self.time_dim}
        varying = [n for n, v in stored.items() if v.time_axis is not None and n not in skipped]
        return list(self.contents.layout.coded) or varying

    @property
    def times(self) -> NDArray[Any]:
        """Each snapshot's time, as dates where its units say so; without times, its index."""
        if self.time_dim not in self.variables:
            return np.arange(len(self))
        variable = self.variables[self.time_dim]
        units = conventions.clock({self.time_dim: variable.stored}, self.time_dim)
        try:
            return conventions.to_dates(variable[...], units)
        except ValueError:
            return variable[...]

    def to_xarray(self, *names: str, decode_times: bool = True, **box: slice) -> Any:
        """Load variables (default: all) and their coordinates. `box` slices dimensions by name."""
        from thinstream.runs.datasets import as_dataset

        chosen = select(self, names, box).variables
        return as_dataset(self, chosen, decode_times=decode_times).isel(box).load()

    def summary(self) -> dict[str, Any]:
        """Sizes, settings, and each variable's ranks and achieved error; nothing is decoded."""
        return summarise(self)

    def verify(self) -> None:
        """Check every checksum, raising `ArchiveError` at the first that fails."""
        self.contents.verify()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop what is decoded. Nothing is held open, and the run can still be read."""
        for variable in self.variables.values():
            vars(variable).pop("_held", None)

    def __repr__(self) -> str:
        names = ", ".join(self.data_names())
        return (
            f"<Run {str(self.contents.log.path)!r}: {len(self)} snapshots of {names or 'nothing'}>"
        )


class RunVariable:
    """A lazy array, indexed like NumPy's with integers and slices, in the source's own axis order.

    Indexing gives unpacked values with NaN for fill values; `raw` gives them as stored. After a
    small read within one segment, that segment's cores are kept for the next.
    """

    _held: tuple[int, Any] = (0, None)  # a segment's number, and its cores

    def __init__(self, contents: Contents, name: str, stored: Variable) -> None:
        self._contents, self.name, self.stored = contents, name, stored
        plain = stored if stored.masked else conventions.decoded(stored)
        self.dims: tuple[str, ...] = stored.with_time(stored.dims, contents.layout.time_dim)
        self.shape: tuple[int, ...] = stored.with_time(stored.shape, len(contents))
        self.ndim, self.dtype, self.attrs = len(self.shape), plain.dtype, plain.attrs

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_held"}

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {size}" for dim, size in zip(self.dims, self.shape, strict=True))
        return f"<RunVariable {self.name} ({sizes}) {self.dtype}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(conventions.decode(self.stored, np.asanyarray(self.raw(...))), dtype)

    def __iter__(self) -> Iterator[Any]:
        """Along axis 0; where that is time, each segment is decoded once."""
        if self.stored.time_axis != 0:
            return iter(self[...])
        return (row for block in self.blocks(range(len(self))) for row in self._plain(block))

    def __getitem__(self, key: Any) -> Any:
        return self._plain(self.raw(key))[()] if self.ndim else self._plain(self.raw(key))

    def _plain(self, values: Any) -> Any:
        values = np.asanyarray(values)
        return values if self.stored.masked else conventions.decode(self.stored, values)

    def raw(self, key: Any) -> NDArray[Any]:
        """The stored values at `key`: still packed, and with their fill values."""
        ranges, after = _parse(key, self.shape, self.name)
        axis = self.stored.time_axis
        times = range(0) if axis is None else ranges.pop(axis)
        values = self.read(times, tuple(slice(r.start, r.stop, r.step) for r in ranges))
        if axis:
            values = values.transpose(*range(1, axis + 1), 0, *range(axis + 1, values.ndim))
        return values[*after, ...]

    def read(self, times: range, box: Box) -> NDArray[Any]:
        """Stored values with time on axis 0. All steps are positive."""
        if self.stored.time_axis is None:
            with self._contents.checked():
                return assembling.fixed(self._contents, self.name, box).astype(self.stored.dtype)
        shape = (len(times), *box_shape(box, self.stored.shape))
        out = (np.ma.empty if self.stored.masked else np.empty)(shape, self.stored.dtype)
        at = 0
        for block in self.blocks(times, box) if math.prod(shape) else ():
            out[at : at + len(block)] = block
            at += len(block)
        return out

    def blocks(self, times: range, box: Box = ()) -> Iterator[NDArray[Any]]:
        """What `read` returns, in consecutive blocks of bounded size."""
        segments, wanted = self._contents.segments, len(times)
        while times:
            segment = segments[bisect.bisect(segments, times[0], key=lambda s: s.start) - 1]
            own = range(
                times[0] - segment.start, min(times.stop - segment.start, segment.steps), times.step
            )
            number, held = self._held
            if number != segment.number:
                held = {} if len(own) == wanted else None
                self._held = (0, None) if held is None else (segment.number, held)
            with self._contents.checked():
                for block in assembling.blocks(self._contents, self.name, segment, own, box, held):
                    yield block.astype(self.stored.dtype, copy=False)
            times = times[len(own) :]


def _parse(key: Any, shape: tuple[int, ...], name: str) -> tuple[list[range], list[Any]]:
    """The ascending range to read on each axis, and the index that turns those into the result."""
    keys = list(key) if isinstance(key, tuple) else [key]
    dots = next((k for k, item in enumerate(keys) if item is Ellipsis), None)
    if dots is None:
        keys, dots = [*keys, ...], len(keys)
    if len(keys) - 1 > len(shape):
        raise IndexError(f"{name} has only {len(shape)} dimensions")
    keys[dots : dots + 1] = [slice(None)] * (len(shape) - len(keys) + 1)
    ranges, after = [], list[Any]()
    for item, size in zip(keys, shape, strict=True):
        if isinstance(item, bool) or not isinstance(item, slice | int | np.integer):
            raise IndexError(f"{name} takes integers, slices and ..., not {item!r}")
        if not isinstance(item, slice) and not -size <= item < size:
            raise IndexError(f"index {item} is outside a dimension of {name} of size {size}")
        chosen = range(size)[item]
        if isinstance(chosen, int):
            ranges.append(range(chosen, chosen + 1))
            after.append(0)
        else:
            ranges.append((chosen if chosen.step > 0 else chosen[::-1]) or range(0))
            after.append(slice(None, None, 1 if chosen.step > 0 else -1))
    return ranges, after
