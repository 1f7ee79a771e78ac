"""A box of a variable, put together from the tiles that it meets. No other tile is read."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.formats.fields.layout import BLOCK_BYTES, Box
from thinstream.runs import exact
from thinstream.runs.contents import Contents, Segment
from thinstream.runs.gaps import Gaps, read_sides
from thinstream.runs.records import Cells, Tile

Blocks = Iterator[NDArray[Any]]


def fixed(contents: Contents, name: str, box: Box = ()) -> NDArray[Any]:
    """The value that a variable has until it begins to vary."""
    assert contents.head is not None
    return next(blocks(contents, name, contents.head, range(1), box))[0, ...]


def blocks(
    contents: Contents, name: str, segment: Segment, steps: range, box: Box = (), held: Any = None
) -> Blocks:
    """The `steps` of a segment as they are stored, time first, a few snapshots at a time."""
    variable = contents.layout.variables[name]
    box += (slice(None),) * (len(variable.shape) - len(box))
    wanted = tuple(range(size)[part] for size, part in zip(variable.shape, box, strict=True))
    shape, dtype = tuple(map(len, wanted)), segment.series.get(name, variable.dtype)
    most = max(1, BLOCK_BYTES // max(1, math.prod(shape) * dtype.itemsize))
    if name not in segment.plan:
        value = fixed(contents, name, box)
        for first in range(0, len(steps), most):
            yield np.repeat(value[None, ...], len(steps[first : first + most]), 0)
        return
    places, sources = [], []
    for tile in segment.plan[name]:
        if met := _meeting(wanted, tile.cells):
            places.append(met[0])
            sources.append(decoded(contents, name, segment, tile, steps, met[1], held))
    pending = [next(source) for source in sources]
    if len(sources) == 1 and pending[0].shape[1:] == shape:
        yield pending.pop()
        yield from sources[0]
        return
    left = len(steps)
    while left:  # the tiles' own blocks may differ in length
        count = min(most, left, *map(len, pending))
        masked = variable.masked and name in contents.layout.coded
        out: Any = (np.ma.zeros if masked else np.zeros)((count, *shape), dtype)
        for k, place in enumerate(places):
            out[:, *place], pending[k] = pending[k][:count], pending[k][count:]
            if not len(pending[k]):
                pending[k] = next(sources[k], pending[k])
        left -= count
        yield out


def _meeting(wanted: Cells, cells: Cells) -> tuple[Box, Box] | None:
    """Where the cells that are in both lie: among the `wanted`, and in the tile."""
    outer, inner = [], []
    for want, own in zip(wanted, cells, strict=True):
        first, stop = (len(range(want.start, end, want.step)) for end in (own.start, own.stop))
        if not (both := want[first:stop]):
            return None
        outer.append(slice(first, first + len(both)))
        inner.append(slice(both[0] - own.start, both[-1] + 1 - own.start, both.step))
    return tuple(outer), tuple(inner)


def decoded(
    contents: Contents,
    name: str,
    segment: Segment,
    tile: Tile,
    steps: range,
    box: Box = (),
    held: Any = None,
) -> Blocks:
    """A box of one tile. `held` is for `decode_blocks`."""
    layout, data = contents.layout, contents.read(segment, name, tile.blob)
    times, shape = slice(steps.start, steps.stop, steps.step), tuple(map(len, tile.cells))
    box = box or (slice(None),) * len(shape)
    with contents.checked():
        if name in segment.series:
            values = exact.unpack(
                data, (segment.stored, *shape) if segment.stored else shape, segment.series[name]
            )
            yield (values if segment.stored else values[None, ...])[times, *box]
            return
        from thinstream.compression import decode_blocks

        gaps, axis = Gaps(layout.variables[name]), layout.coded[name]
        sides = contents.read(segment, name, tile.blob + 1) if gaps.sided else b""
        shape = layout.coded_shape(name, tile.cells)
        box = tuple(part for k, part in enumerate(box) if k != axis)
        for block in decode_blocks(data, (segment.stored, *shape), gaps.dtype, (times, *box), held):
            own, steps = steps[: len(block)], steps[len(block) :]
            far = read_sides(sides, segment.stored, own, shape)[:, *box] if sides else None
            block = gaps.restore(block, far)
            yield block if axis is None else np.expand_dims(block, axis + 1)
