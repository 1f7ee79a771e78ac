"""One variable's consecutive snapshots, to bytes and back. docs/codec.md has the method."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from thinstream import threads
from thinstream.algebra.arrays import Array, namespace
from thinstream.compression import encoding, pieces, shrinking
from thinstream.compression.budget import Balance, Promise, reference, tolerance
from thinstream.compression.buffer import SINGLE_FROM, Buffer, as_real_array, type_beside
from thinstream.compression.layout import LONGEST
from thinstream.compression.moments import Moments
from thinstream.compression.wire import Reader
from thinstream.errors import ArchiveError, InputError
from thinstream.settings import positive_number

SEGMENT_MEMORY = 192_000_000
VERSION = 1
_SMALL_SEGMENT = 1 << 20  # values; tiny snapshots may pass LONGEST steps to reach this
_LONG_ENOUGH = 64  # steps; a longer segment gains too little to pay for shrinking


class EncodedSegment(NamedTuple):
    """Coded snapshots, and their figures over the `count` cells that are not masked."""

    data: bytes
    steps: int
    ranks: tuple[int, ...]  # of the core, time first; () if there is none
    count: int  # type: ignore[assignment]
    mean: float
    std: float
    rms_error: float  # an upper bound


class SegmentEncoder:
    """Collects one variable's snapshots and codes them to a promised error.

    The decoded values M, in `dtype`, satisfy `||X - M|| <= tol ||X - mean(X)||` over the cells that
    are not NaN (`tol ||X||` if `relative_to` is "norm"), and `|X - M| <= max_error` in each.
    Snapshots take about `memory` bytes on the device they came from, and `finish` as much again.
    `whole` says that floating-point values are whole numbers, and must come back so.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        tol: float,
        relative_to: str = "spread",
        max_error: float | None = None,
        memory: int = SEGMENT_MEMORY,
        whole: bool = False,
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype).newbyteorder("=")
        if self.dtype.kind not in "biuf" or self.dtype.itemsize > 8:
            raise InputError(f"only real numbers of up to 64 bits can be coded, not {self.dtype}")
        if max_error is not None:
            max_error = positive_number("max_error", max_error)
        whole = whole or self.dtype.kind != "f"
        self._promise = Promise(
            self.dtype, tolerance(tol), reference(relative_to), max_error, whole
        )
        tiles = _SMALL_SEGMENT // LONGEST // max(1, math.prod(self.shape))
        self._longest = LONGEST * min(max(1, tiles), 128)
        single = tol >= SINGLE_FROM and max_error is None
        self._buffer = Buffer(self.shape, self.dtype, single, memory, self._longest)
        self._values = memory // (4 if single else 8)  # that the memory holds
        self.clear()

    def __len__(self) -> int:
        return len(self._buffer) + (self._shrunk.steps if self._shrunk else 0)

    def clear(self) -> None:
        """Start the next segment."""
        self._shrunk: shrinking.Shrunk | None = None
        self._stuck = False  # the buffer would not shrink
        self._buffer.clear()

    def append(self, snapshot: Array) -> None:
        """Copy a snapshot; NaN marks a masked cell. One that is refused changes nothing."""
        self.extend(as_real_array(snapshot)[None, ...])

    def extend(self, block: Array) -> None:
        """`append` up to `room` snapshots, time first. If one is refused, none is kept."""
        if tuple(block.shape[1:]) != self.shape:
            raise InputError(f"the snapshot has shape {tuple(block.shape[1:])}, not {self.shape}")
        if block.dtype != type_beside(block, self.dtype):
            block = _cast(block, self.dtype)
        before = len(self._buffer)
        try:
            self._buffer.extend(block)
        except InputError:
            self._buffer.truncate(before)
            raise

    @property
    def _most_steps(self) -> int:
        """Shrunk snapshots are arranged a buffer at a time, so their time axis cannot be folded."""
        return LONGEST if self._shrunk else self._longest

    @property
    def room(self) -> int:
        """How many more snapshots may come before `is_full` has to be asked."""
        return min(self._most_steps - len(self), self._buffer.capacity - len(self._buffer))

    def can_truncate(self, steps: int) -> bool:
        """Whether no later snapshot has been shrunk together with the first `steps`."""
        return steps == 0 or steps >= len(self) - len(self._buffer)

    def truncate(self, steps: int) -> None:
        """Keep only the first `steps` snapshots."""
        if not self.can_truncate(steps):
            raise InputError(f"the first {steps} snapshots cannot be parted from later ones")
        if steps == 0:
            self.clear()
        else:
            self._buffer.truncate(steps - (len(self) - len(self._buffer)))

    def is_full(self) -> bool:
        """Whether it is time to `finish`. If shrinking what is held makes room, it is not."""
        if len(self) >= self._most_steps:
            return True
        if len(self._buffer) < self._buffer.capacity:
            return False
        if self._stuck or (self._shrunk is None and len(self) >= _LONG_ENOUGH):
            return True
        with threads.reserved():
            shrunk = shrinking.add(self._shrunk, self._buffer, self._promise, self._values // 2)
        if shrunk is None:
            self._stuck = True
            return True
        self._shrunk = shrunk
        self._buffer.clear(shrunk.frame.offset)
        following = min(self._buffer.capacity, self._most_steps - shrunk.steps)
        return shrunk.cells * (1 + following / shrunk.steps) > self._values // 2

    @property
    def moments(self) -> Moments:
        """Of the snapshots held."""
        return (self._shrunk.moments if self._shrunk else Moments()).join(self._buffer.moments)

    def finish(self, grid: Moments | None = None, balance: Balance | None = None) -> EncodedSegment:
        """Code the snapshots held, which stay held until `clear`.

        If they are one block of a larger grid, `grid` may be all the blocks' `moments` joined. The
        bound then holds for the blocks together, in fewer bytes. `balance` is called at most once.
        """
        buffer, promise, shrunk = self._buffer, self._promise, self._shrunk
        pending = len(buffer) > 0
        if shrunk and pending and not self._stuck and len(self) <= LONGEST:
            joined = shrinking.add(shrunk, buffer, promise, self._values)
            shrunk, pending = joined or shrunk, joined is None
        promise = promise._replace(grid=grid, balance=balance)
        coded = [shrinking.encode(shrunk, buffer, promise, self._values)] if shrunk else []
        if pending:
            coded.append(
                encoding.encode(buffer, promise._replace(balance=None) if shrunk else promise)
            )
        moments = self.moments
        cells = max(moments.cells, 1)
        error = math.hypot(*(p.rms_error * math.sqrt(p.moments.cells / cells) for p in coded))
        data = bytes([VERSION]) + b"".join(piece.data for piece in coded)
        ranks = max((piece.ranks for piece in coded), key=math.prod, default=())
        return EncodedSegment(data, len(self), ranks, *moments[:3], error)


def _cast(snapshot: Array, dtype: np.dtype[Any]) -> Array:
    """`snapshot` as `dtype`, if that changes no value."""
    xp = namespace(snapshot)
    with np.errstate(all="ignore"):
        cast = xp.astype(snapshot, type_beside(snapshot, dtype))
        same = (xp.astype(cast, snapshot.dtype) == snapshot) & ((cast < 0) == (snapshot < 0))
    if not xp.all(same | (xp.isnan(snapshot) & xp.isnan(cast))):
        raise InputError(f"the snapshot has {snapshot.dtype} values that {dtype} cannot hold")
    return cast


def decode_blocks(
    data: bytes,
    shape: Sequence[int],
    dtype: DTypeLike,
    box: Sequence[slice] = (),
    held: pieces.Held | None = None,
) -> Iterator[NDArray[Any]]:
    """The cells in `box` of a segment of `shape`, time first, a few snapshots at a time.

    `box` has a slice with a positive step for each of the leading axes. A small box leaves its
    decoded cores in `held`, where the next call finds them.
    """
    cells, kind = _ranges(shape, box), np.dtype(dtype)
    reader = Reader(data)
    if (version := reader.whole(255)) != VERSION:
        raise ArchiveError(
            f"a segment has codec version {version}, and this release reads {VERSION}; "
            "it is damaged, or thinstream needs upgrading"
        )
    if not all(cells):
        yield np.empty(tuple(map(len, cells)), kind)
        return
    for steps, piece in pieces.records_in(reader, shape[0]):
        if times := pieces.within(cells[0], steps):
            sizes = (len(steps), *shape[1:])
            native = kind.newbyteorder("=")
            for block in pieces.read(piece, sizes, native, [times, *cells[1:]], held):
                yield block.astype(kind, copy=False)


def decode(
    data: bytes, shape: Sequence[int], dtype: DTypeLike, box: Sequence[slice] = ()
) -> NDArray[Any]:
    """The blocks of `decode_blocks` as one array."""
    result, start = np.empty(tuple(map(len, _ranges(shape, box))), dtype), 0
    for block in decode_blocks(data, shape, dtype, box):
        result[start : start + len(block)] = block
        start += len(block)
    return result


def _ranges(shape: Sequence[int], box: Sequence[slice]) -> list[range]:
    parts = [*box, *[slice(None)] * (len(shape) - len(box))]
    cells = [range(size)[part] for size, part in zip(shape, parts, strict=True)]
    if any(part.step < 0 for part in cells):
        raise InputError("a box's slices must have positive steps")
    return cells
