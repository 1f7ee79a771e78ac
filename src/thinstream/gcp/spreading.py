"""Reading a slice of which each MPI rank brings a part. The slice is the sum of the parts."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from thinstream import mpi
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.updates import Events
from thinstream.errors import InputError
from thinstream.gcp import cells, reading
from thinstream.gcp.losses import Loss
from thinstream.gcp.reading import Reading
from thinstream.gcp.tensors import Shape, pays_to_spread, widen


class _Part(NamedTuple):
    """What each rank tells the others of its model and its cells."""

    settings: dict[str, Any]
    shape: Shape
    size: int
    masked: bool
    dtype: Any  # of the values, or None for bare events
    ends: list[list[int]] | None  # the first and the last cell, if they ascend


def read(
    comm: Any, data: Any, mask: Any, loss: Loss, shape: Shape | None, settings: dict[str, Any]
) -> Reading:
    """This rank's share of the slice, or all of it if spreading would not pay.

    `settings` must be equal on every rank.
    """
    coords, values, missing, part = _local(data, mask, shape, settings)
    mpi.roll_call(comm)
    parts: list[_Part] = comm.allgather(part)
    for name, value in parts[0].settings.items():
        if settings[name] != value:
            raise InputError(f"{name} is {settings[name]!r}, but on rank 0 it is {value!r}")
    shapes = [each.shape for each in parts if each.shape]
    if not shapes:
        return reading.read(Events([]), None, loss, shape)
    for other in shapes:
        if len(other) != len(shapes[0]):
            raise InputError(f"the slice has order {len(other)}, but elsewhere {len(shapes[0])}")
    sizes = tuple(map(max, zip(*shapes, strict=True)))
    coords, missing = (ids.reshape(-1, len(sizes)) for ids in (coords, missing))
    dtypes = [each.dtype for each in parts if each.size and each.dtype is not None]
    if dtypes:
        values = np.ones(len(coords)) if values is None else values.astype(np.float64, copy=False)
    else:
        values = None
    masked = any(each.masked for each in parts)
    count = sum(each.size for each in parts)
    spread = pays_to_spread(count, sizes) and not masked and loss.domain != "positive"
    if not spread:
        coords, missing = mpi.joined(comm, coords), mpi.joined(comm, missing)
        values = None if values is None else mpi.joined(comm, values)
    elif not _ascend(parts):  # each cell goes to one rank, where its repeats add up
        coords, values, bounds = cells.deal(coords, values, comm.size)
        coords = mpi.exchanged(comm, coords, bounds)
        values = None if values is None else mpi.exchanged(comm, values, bounds)
    hidden = Events(missing) if masked else None
    x, squared_norm, _ = reading.read(Events(coords, values), hidden, loss, sizes)
    x = widen(x, tuple(map(max, sizes, shape or sizes)), loss)
    if spread:
        x, squared_norm = x.sparse()._replace(comm=comm), mpi.summed(comm, squared_norm)
    return Reading(x, squared_norm, set(dtypes) == {np.float32})


def _local(
    data: Any, mask: Any, shape: Shape | None, settings: dict[str, Any]
) -> tuple[Integers, Floats | None, Integers, _Part]:
    if isinstance(data, Events) and mask is None:
        coords, sizes, ascending = reading.surveyed(data, shape, None)
        values, missing = data.values, coords[:0]
        dtype = None if values is None else values.dtype.type
    else:
        x, single = reading.unchecked(data, mask, False, shape)
        sizes, values, coords, missing, _ = x.sparse()
        ascending, dtype = cells.extent(coords, sizes)[2], np.float32 if single else np.float64
    ends = coords[[0, -1]].tolist() if ascending and len(coords) else None
    part = _Part(settings, sizes, len(coords), len(missing) > 0, dtype, ends)
    return coords, values, missing, part


def _ascend(parts: list[_Part]) -> bool:
    """Whether the cells ascend from rank to rank, so that none is repeated."""
    ends = [part.ends for part in parts if part.size]
    return all(ends) and all(a and b and a[1] < b[0] for a, b in pairwise(ends))
