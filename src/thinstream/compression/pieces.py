"""A piece: consecutive snapshots that are coded together. Its byte layout, and its decoding."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, Floats, namespace
from thinstream.compression import core
from thinstream.compression.buffer import Frame, type_beside
from thinstream.compression.layout import Layout, index
from thinstream.compression.masks import Masks
from thinstream.compression.moments import Moments
from thinstream.compression.passes import spans
from thinstream.compression.wire import Reader, damaged, decode_exact, pack

EXACT, SINGLE, DOUBLE = range(3)
_BIAS = 1000  # of the scale's exponent
_ROUNDED = 1 << 18  # values at a time, so that they reach the reader while still in the cache

Held = dict[Any, tuple[Floats, list[Floats]]]  # cores and factors, by what they were read from


class Piece(NamedTuple):
    data: bytes
    moments: Moments
    ranks: tuple[int, ...]
    rms_error: float


def write_exact(steps: int, records: bytes) -> bytes:
    """`records` are (count of snapshots, `encode_exact` of them), packed and joined."""
    return pack(steps, pack(EXACT) + records)


class Output(NamedTuple):
    """How values leave the frame. Clipping to the data's range can only bring them closer."""

    frame: Frame
    low: float
    high: float
    whole: bool

    def round(self, values: Array, dtype: np.dtype[Any]) -> Array:
        """`values`, which this may overwrite, in the data's units and type."""
        xp, (offset, scale) = namespace(values), self.frame
        kind = type_beside(values, dtype)
        with np.errstate(over="ignore"):
            if values.dtype != kind or scale != 1 or float(dtype.type(offset)) != offset:
                values = xp.astype(values, xp.float64, copy=False)
            values += offset / scale
            if scale != 1:
                values *= scale
        if self.whole:
            values = xp.round(values)
        if xp is np:
            return values.clip(self.low, self.high, out=values).astype(kind, copy=False)
        return xp.astype(xp.clip(values, self.low, self.high), kind, copy=False)


def write_transformed(
    steps: int, single: bool, output: Output, masks: bytes, coded: bytes, corrections: bytes = b""
) -> bytes:
    """`corrections` are a step, then (count of snapshots, `write_levels` of them), packed."""
    (offset, scale), low, high, whole = output
    head = pack(SINGLE if single else DOUBLE, offset, math.frexp(scale)[1] - 1 + _BIAS)
    return pack(steps, head + pack(low, high, whole, masks, coded, corrections))


def read(
    data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any], box: list[range], held: Held | None
) -> Iterator[NDArray[Any]]:
    """The non-empty `box` of a piece of `shape`, in consecutive blocks of snapshots."""
    reader = Reader(data)
    kind = reader.whole(DOUBLE)
    if kind == EXACT:
        for steps, record in records_in(reader, shape[0]):
            if wanted := within(box[0], steps):
                block = decode_exact(record, (len(steps), *shape[1:]), dtype)
                yield block[index([wanted, *box[1:]])]
        return
    frame = Frame(reader.real(), math.ldexp(1.0, reader.whole(2 * _BIAS) - _BIAS))
    output = Output(frame, reader.real(), reader.real(), bool(reader.whole(1)))
    masks, layout = Masks(reader.blob(), shape), Layout(shape)
    if masks and dtype.kind != "f":
        raise damaged("it has a mask, but its values cannot be missing")
    key = reader.blob(), layout.shape, kind == SINGLE
    tensor, matrices = (held or {}).get(key) or core.read(*key)
    if held is not None and 2 * math.prod(map(len, box)) < math.prod(shape):
        tensor.flags.writeable, held[key] = False, (tensor, matrices)
    extra = Reader(reader.blob())
    step, corrections = (extra.real(), list(records_in(extra, shape[0]))) if extra else (0.0, [])
    for times, block in core.expand(tensor, matrices, layout, box):
        row = 0
        for steps, record in corrections:
            if wanted := within(times, steps):
                levels = core.read_levels(record, (len(steps), *shape[1:]))
                block[row : row + len(wanted)] += step * levels[index([wanted, *box[1:]])]
                row += len(wanted)
        masks.blank(block, [times, *box[1:]])
        for rows in spans(len(block), _ROUNDED // block[0].size):
            yield output.round(block[rows], dtype)


def within(times: range, steps: range) -> range:
    """The `times` that are among `steps`, counted from the first of those."""
    first, stop = (
        max(0, -((times.start - end) // times.step)) for end in (steps.start, steps.stop)
    )
    inside = times[first:stop]
    return range(inside.start - steps.start, inside.stop - steps.start, inside.step)


def records_in(reader: Reader, total: int) -> Iterator[tuple[range, bytes]]:
    start = 0
    while start < total:
        stop = start + reader.whole(total - start)
        yield range(start, stop), reader.blob()
        start = stop
