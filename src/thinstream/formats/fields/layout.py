"""What every source and every output has in common: named variables, read a range of time at once.

Values are as a NetCDF file stores them, so fill values and packing are still in the attributes.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.errors import InputError

BLOCK_BYTES = 8_000_000
MOST_ITEM_BYTES = 1 << 24
TIME = "time"
UNNAMED = "data"

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Variable:
    """`dims` and `shape` describe one snapshot; time goes in at `time_axis`, if it varies.

    `masked` marks integers whose missing cells are a NumPy mask and not a fill value.
    """

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    time_axis: int | None
    attrs: dict[str, Any] = field(default_factory=dict)
    masked: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def with_time(self, items: tuple[Any, ...], time: Any) -> tuple[Any, ...]:
        """One item per dimension of a snapshot, with `time` put in its place."""
        if self.time_axis is None:
            return items
        return (*items[: self.time_axis], time, *items[self.time_axis :])


@dataclass(frozen=True)
class Fields:
    """`length` snapshots of `variables`.

    `read(name, times)` has time on axis 0, or ignores `times` if the variable does not vary.
    A file's also takes `read(name, times, box)`, for just that box of each snapshot.
    `release()` frees what reading holds; a later read takes it again.
    """

    source: str
    time_dim: str
    length: int
    variables: dict[str, Variable]
    read: Callable[..., Array]
    attrs: dict[str, Any] = field(default_factory=dict)
    release: Callable[[], None] = lambda: None

    @property
    def varying(self) -> dict[str, Variable]:
        return {name: v for name, v in self.variables.items() if v.time_axis is not None}

    @property
    def snapshot_bytes(self) -> int:
        return sum(variable.nbytes for variable in self.varying.values())

    def whole(self, name: str) -> Array:
        return self.read(name, slice(0, self.length))


def blocks(start: int, stop: int, snapshot_bytes: int, limit: int = BLOCK_BYTES) -> Iterator[slice]:
    """Ranges of time of at most `limit` bytes, or of one snapshot if that is larger."""
    count = max(1, limit // max(1, snapshot_bytes))
    return (slice(first, min(first + count, stop)) for first in range(start, stop, count))


def box_shape(box: Box, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(len(range(size)[part]) for part, size in zip(box, shape, strict=True))


def name_dims(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[str, ...]]:
    """Name the axes of plain arrays `dim_0`, `dim_1`, ..., with a suffix where sizes clash."""
    sizes: dict[str, int] = {}

    def name(axis: int, size: int) -> str:
        plain = f"dim_{axis}"
        return plain if sizes.setdefault(plain, size) == size else f"{plain}_{size}"

    # The largest array gets the plain names, whatever the order of the mapping.
    order = sorted(shapes, key=lambda key: (-math.prod(shapes[key]), key))
    return {key: tuple(name(*pair) for pair in enumerate(shapes[key])) for key in order}


def storable(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    """`dtype` in this machine's byte order. Text of varying length is `object`."""
    if dtype.kind in "OT":
        return np.dtype(object)
    if dtype.hasobject:
        raise InputError(f"{what} holds Python objects, which cannot be stored")
    if dtype.itemsize > MOST_ITEM_BYTES:
        raise InputError(f"{what} has a value of more than {MOST_ITEM_BYTES:,} bytes")
    return np.dtype(dtype.newbyteorder("=").str) if dtype.names is None else dtype
