"""Snapshots waiting to be compressed, on the device they came from."""

import math
from typing import Any, NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, beside, namespace, to_host
from thinstream.compression.moments import Moments, measure, power_of_two, running
from thinstream.compression.passes import empty, leading_spans
from thinstream.errors import InputError

SINGLE_FROM = 1e-4  # the least tolerance for which float32 arithmetic is good enough
SAFE_RANGE = 1e12  # squares of values up to this, and down to its reciprocal, sum well in float32


class Frame(NamedTuple):
    """Work is done on `(x - offset) / scale`; `scale` is a power of two."""

    offset: float = 0.0
    scale: float = 1.0

    def enter(self, values: Array) -> Array:
        """`values` in this frame, as float64. Scaling first cannot overflow."""
        xp = namespace(values)
        values = xp.astype(values, xp.float64, copy=False)
        return (values if self.scale == 1 else values * (1 / self.scale)) - self.offset / self.scale


def as_real_array(values: Any, name: str = "the snapshot") -> Array:
    """`values` as an array of real numbers, on its own device. A masked entry becomes NaN."""
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    if np.ma.is_masked(values):
        kind = values.dtype if values.dtype.kind == "f" else np.float64
        values = values.astype(kind).filled(np.nan)
    foreign = hasattr(values, "__array_namespace__") or hasattr(values, "__cuda_array_interface__")
    if isinstance(values, np.ndarray | np.generic) or not foreign:
        try:
            values = np.asarray(values)
        except ValueError:
            raise InputError(f"{name} must be a rectangular array of numbers") from None
        real = values.dtype.kind in "biuf"
    else:
        real = namespace(values).isdtype(values.dtype, ("bool", "integral", "real floating"))
    if not real:
        raise InputError(f"{name} must hold real numbers, not {values.dtype}")
    return values


def flat_floats(values: Array) -> Array:
    """`values` as one contiguous row: float32 stays, and any other type becomes float64."""
    xp = namespace(values)
    kind = xp.float32 if values.dtype == xp.float32 else xp.float64
    if xp is np:
        return np.ascontiguousarray(values, kind).reshape(-1)
    return xp.reshape(xp.astype(values, kind, copy=False), (-1,))


def moved(values: Array, home: Array) -> Array:
    """`values` on the device of `home`."""
    if type(values) is type(home) and values.device == home.device:
        return values
    return beside(home, to_host(values))


def type_beside(array: Array, dtype: np.dtype[Any]) -> Any:
    """What the library of `array` calls NumPy's `dtype`."""
    return dtype if isinstance(array, np.ndarray) else getattr(namespace(array), dtype.name)


class Buffer:
    """Up to `capacity` snapshots, a row each.

    While it is `narrow`, a row is the float32 difference from one offset, which is half the memory
    and ready to transform. Data that this would harm, such as a mean that jumps by many spreads or
    an extreme scale, turns the rows into exact copies.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], single: bool, memory: int, most: int
    ) -> None:
        """`single` allows float32 work. Rows and their work copy take `2 * memory` bytes."""
        self.shape, self.dtype, self.single = shape, dtype, single
        fitting = 2 * memory // max(1, math.prod(shape))
        widths = dtype.itemsize + (8 if single else 16), 8  # of an exact value, and a narrow one
        self._capacities = [max(1, min(most, fitting // width)) for width in widths]
        self.rows: Array = None
        self.clear()

    def clear(self, offset: float | None = None) -> None:
        """Forget the rows but keep their memory. A narrow buffer then subtracts `offset`."""
        self._history = [Moments()]  # of the first 0, 1, 2... rows
        self._offset = offset
        self._narrowed = 0  # how many rows have been through float32
        self.narrow = self.single and self.dtype in (np.float32, np.float64)

    def __len__(self) -> int:
        return len(self._history) - 1

    @property
    def moments(self) -> Moments:
        return self._history[-1]

    @property
    def capacity(self) -> int:
        return self._capacities[self.narrow]

    @property
    def storage_error(self) -> float:
        """A bound on the root mean square change that holding the snapshots has made."""
        narrowed = self._history[min(len(self), self._narrowed)]
        share = narrowed.cells / max(self.moments.cells, 1)
        return 2.0**-23 * narrowed.rms(self._offset or 0.0) * math.sqrt(share) if share else 0.0

    def append(self, snapshot: Array) -> None:
        """Copy `snapshot`, which has the buffer's shape and type. An infinity changes nothing."""
        count = len(self._history) - 1
        usual = count and type(snapshot) is np.ndarray is type(self.rows) and count < len(self.rows)
        if count and not usual:
            snapshot = moved(snapshot, self.rows)
        values = flat_floats(snapshot)
        offset = self._offset
        if offset is None:
            first = measure(values, 0.0)
            offset = float(self.dtype.type(first.mean)) if self.narrow else first.mean
        if not usual:
            self._make_room(snapshot)
        out = self.rows[count, :] if self.narrow else None
        moments = self._history[-1].join(measure(values, offset, out))
        size = moments.rms(offset) if moments.cells else 0.0
        if self.narrow and size and not 1 / SAFE_RANGE < size < min(32 * moments.std, SAFE_RANGE):
            originals = self.originals(slice(0, count))
            self.narrow, self.rows = False, None
            self._make_room(snapshot)
            self.rows[:count, :] = namespace(values).reshape(originals, (count, values.shape[0]))
        if not self.narrow:
            self.rows[count, :] = namespace(values).reshape(snapshot, (-1,))
        self._narrowed = count + 1 if self.narrow else min(self._narrowed, count)
        if moments.cells:
            self._offset = offset
        self._history.append(moments)

    def extend(self, block: Array) -> None:
        """`append` each snapshot of `block`: in one pass if they are ordinary and on the host."""
        first = int(not self.moments.cells)  # it sets the offset
        if first:
            self.append(block[0, ...])
        count, left = len(self), block.shape[0] - first
        stop, hosted = count + left, type(block) is np.ndarray is type(self.rows)
        if left > 3 and hosted and self.moments.cells and stop <= len(self.rows):
            rows, target = flat_floats(block[first:]).reshape(left, -1), self.rows[count:stop]
            out = target if self.narrow else np.empty((left, 0), np.float32)
            if found := running(self.moments, rows, self._offset or 0.0, out):
                if not self.narrow:
                    target[...] = block[first:].reshape(left, -1)
                self._narrowed = stop if self.narrow else min(self._narrowed, count)
                self._history += found
                return
        for step in range(first, block.shape[0]):
            self.append(block[step, ...])

    def truncate(self, count: int) -> None:
        del self._history[count + 1 :]
        if not self.moments.cells:
            self._offset = None

    def _make_room(self, snapshot: Array) -> None:
        count, rows = len(self), self.rows
        kind = type_beside(snapshot, np.dtype(np.float32) if self.narrow else self.dtype)
        fits = type(rows) is type(snapshot) and rows.device == snapshot.device
        if fits and rows.dtype == kind and count < rows.shape[0]:
            return
        length = self.capacity if count < self.capacity else count + 1 + count // 8
        grown = empty(snapshot, (length, math.prod(self.shape)), kind)
        if count and rows is not None:
            grown[:count, :] = rows[:count, :]
        self.rows = grown

    def _block(self, span: slice) -> Array:
        rows = self.rows[span, :]
        return namespace(rows).reshape(rows, (rows.shape[0], *self.shape))

    def originals(self, span: slice) -> Array:
        """These snapshots in their own type, time first. Not to be written to."""
        block = self._block(span)
        if not self.narrow:
            return block
        kind = type_beside(block, self.dtype)
        return namespace(block).astype(block, kind, copy=False) + (self._offset or 0.0)

    def frame(self) -> Frame:
        """A frame in which the snapshots are centred and of moderate size."""
        if self.narrow:
            return Frame(self._offset or 0.0)
        mean, std = self.moments.mean, self.moments.std
        return Frame(mean, 1.0 if not std or 1e-6 < std < 1e6 else power_of_two(std))

    def tensor(self, frame: Frame, single: bool, span: slice | None = None) -> Array:
        """These snapshots, or all, in `frame` as float32 or float64. Not to be written to."""
        span = span or slice(0, len(self))
        block = self._block(span)
        if self.narrow and single and frame == self.frame():
            return block
        xp = namespace(block)
        result = empty(block, block.shape, xp.float32 if single else xp.float64)
        for rows in leading_spans(block):
            steps = range(len(self))[span][rows]
            values = self.originals(slice(steps[0], steps[-1] + 1, steps.step))
            result[rows, ...] = xp.astype(frame.enter(values), result.dtype, copy=False)
        return result
