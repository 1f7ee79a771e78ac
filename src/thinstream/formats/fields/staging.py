"""Read stored arrays along time, in bounded memory and in one pass, however they are laid out."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields.layout import TIME, Box, Fields, Variable, name_dims, storable

STAGE_BYTES = 32_000_000
_WORTH_A_SEEK = 32_768


@dataclass(frozen=True)
class Stored:
    """An array in a file. `chunks` is None if it is one piece, in C order or, if `fortran`, F."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[Box], NDArray[Any]]
    chunks: tuple[int, ...] | None = None
    fortran: bool = False

    def cropped(self, crop: Box) -> Stored:
        def read(box: Box) -> NDArray[Any]:
            pairs = zip(box, crop, strict=True)
            return self.read(tuple(slice(b.start + c.start, b.stop + c.start) for b, c in pairs))

        return replace(self, shape=tuple(part.stop - part.start for part in crop), read=read)

    def chunks_along(self, axis: int) -> tuple[int, ...]:
        """The smallest box that is cheap to read, when time is `axis`."""
        if self.chunks is not None:
            return tuple(map(min, self.chunks, self.shape))
        order = list(range(len(self.shape)))[:: -1 if self.fortran else 1]
        slower, faster = order[: order.index(axis)], order[order.index(axis) + 1 :]
        row = math.prod(self.shape[k] for k in faster) * self.dtype.itemsize
        scattered = math.prod(self.shape[k] for k in slower) > 1 and 0 < row < _WORTH_A_SEEK
        span = min(self.shape[axis], STAGE_BYTES // row) if scattered else 1
        return tuple(
            span if k == axis else 1 if k in slower else n for k, n in enumerate(self.shape)
        )


class AlongTime:
    """Ranges of time of a stored array, with time on axis 0.

    A chunk that spans many snapshots would be read again for each of them. So one span of chunks
    is read once, tile by tile, and kept in memory if small, or else in a temporary file.
    """

    def __init__(self, stored: Stored, axis: int, memory: int) -> None:
        self._stored, self._axis, self._memory = stored, axis, memory
        chunks = stored.chunks_along(axis)
        self._span, self._length = chunks[axis], stored.shape[axis]
        self._shape = stored.shape[:axis] + stored.shape[axis + 1 :]
        self._chunks = chunks[:axis] + chunks[axis + 1 :]
        self._stage: IO[bytes] | None = None
        self._staged = range(0)

    def read(self, times: slice) -> NDArray[Any]:
        plain = self._span <= 1 or self._stored.dtype.hasobject or not math.prod(self._shape)
        if plain or times.stop - times.start == self._length:
            return self._read(times, tuple(slice(0, size) for size in self._shape))
        out = np.empty((times.stop - times.start, *self._shape), self._stored.dtype)
        at = times.start
        while at < times.stop:
            stage = self._stage_for(at)
            count, offset = min(times.stop, self._staged.stop) - at, 0
            for tile in self._tiles():
                part = out[at - times.start : at - times.start + count, *tile]
                row = part[0].nbytes
                stage.seek(offset + (at - self._staged.start) * row)
                part[...] = np.frombuffer(stage.read(count * row), out.dtype).reshape(part.shape)
                offset += len(self._staged) * row
            at += count
        return out

    def release(self) -> None:
        if self._stage is not None:
            self._stage.close()
        self._stage, self._staged = None, range(0)

    def _read(self, times: slice, box: Box) -> NDArray[Any]:
        values = self._stored.read((*box[: self._axis], times, *box[self._axis :]))
        return np.moveaxis(values, self._axis, 0)

    def _stage_for(self, step: int) -> IO[bytes]:
        if self._stage is None or step not in self._staged:
            self.release()
            first = step - step % self._span
            times = slice(first, min(first + self._span, self._length))
            self._stage = tempfile.SpooledTemporaryFile(self._memory)  # noqa: SIM115
            for tile in self._tiles():
                self._stage.write(self._read(times, tile).astype(self._stored.dtype).tobytes())
            self._staged = range(times.start, times.stop)
        return self._stage

    def _tiles(self) -> Iterator[Box]:
        """Boxes of whole chunks that cover a snapshot, each of about STAGE_BYTES over a span."""
        sides = list(self._chunks)
        room = STAGE_BYTES // (self._span * self._stored.dtype.itemsize)
        for k in list(range(len(sides)))[:: 1 if self._stored.fortran else -1]:
            sides[k] = min(self._shape[k], sides[k] * max(1, room // math.prod(sides)))
        return itertools.product(
            *(
                [slice(start, min(start + side, size)) for start in range(0, size, side)]
                for side, size in zip(sides, self._shape, strict=True)
            )
        )


def stored_fields(
    source: str,
    time_dim: str,
    arrays: Mapping[str, Stored],
    dims: Mapping[str, tuple[str, ...]],
    attrs: Mapping[str, dict[str, Any]],
    close: Callable[[], None],
) -> Fields:
    """`attrs` has each variable's attributes, and under the empty name the file's."""
    variables, length = {}, 0
    readers: dict[str, tuple[Box, AlongTime]] = {}
    for name, stored in arrays.items():
        names, shape, axis = list(dims[name]), list(stored.shape), None
        if names.count(time_dim) > 1:
            raise InputError(f"{source}: {name} has the dimension {time_dim} twice")
        if time_dim in names:
            axis = names.index(time_dim)
            del names[axis]
            length = shape.pop(axis)
        dtype = storable(stored.dtype, f"{source}: {name}")
        variables[name] = Variable(tuple(names), tuple(shape), dtype, axis, attrs.get(name, {}))

    def read(name: str, times: slice, box: Box = ()) -> NDArray[Any]:
        variable = variables[name]
        box = box or tuple(slice(0, size) for size in variable.shape)
        if variable.time_axis is None:
            return np.asarray(arrays[name].read(box), variable.dtype)
        if name not in readers or readers[name][0] != box:
            stored = arrays[name].cropped(variable.with_time(box, slice(0, length)))
            memory = max(1, 2 * STAGE_BYTES // len(arrays))
            readers[name] = box, AlongTime(stored, variable.time_axis, memory)
        return np.asarray(readers[name][1].read(times), variable.dtype)

    def release() -> None:
        while readers:
            readers.popitem()[1][1].release()
        close()

    return Fields(source, time_dim, length, variables, read, attrs.get("", {}), release)


def axis_number(source: str, text: str, ndim: int) -> int:
    """Read --time-dim as the number of an axis."""
    if not text.removeprefix("-").isdecimal() or not -ndim <= int(text) < ndim:
        raise InputError(
            f"{source} has {ndim} unnamed dimensions, so --time-dim must be an axis "
            f"from 0 to {ndim - 1}, not {text!r}"
        )
    return int(text) % ndim


def unnamed_dims(
    source: str, arrays: Mapping[str, Stored], time_dim: str | None, one_snapshot: bool
) -> dict[str, tuple[str, ...]]:
    """Dimensions for plain arrays. Those as long in time as the largest array vary with it."""
    largest = max((stored.shape for stored in arrays.values()), key=math.prod, default=())
    if not largest:
        raise InputError(f"{source} holds no array with a dimension")
    if one_snapshot:
        return name_dims({name: stored.shape for name, stored in arrays.items()})
    axis = axis_number(source, "0" if time_dim in (None, TIME) else str(time_dim), len(largest))
    places, shapes = {}, {}
    for name, stored in arrays.items():
        shape = list(stored.shape)
        place = len(shape) - 1 if axis and axis == len(largest) - 1 else axis
        if 0 <= place < len(shape) and shape[place] == largest[axis]:
            places[name] = place
            del shape[place]
        shapes[name] = tuple(shape)
    return {
        name: (*dims[: places[name]], TIME, *dims[places[name] :]) if name in places else dims
        for name, dims in name_dims(shapes).items()
    }
