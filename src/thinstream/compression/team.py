"""The MPI ranks that share one decomposition, and where each one's block lies in the grid."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from thinstream import mpi
from thinstream.errors import InputError
from thinstream.settings import whole_number


class Team:
    """The reductions of a decomposition. Without a communicator each returns what it is given."""

    def __init__(self, comm: Any = None) -> None:
        self.comm = mpi.checked(comm)

    def guarded(self) -> AbstractContextManager[None]:
        """Raise on every rank if the block, which may use this team, fails on any."""
        return mpi.all_or_none(self.comm)

    def total(self, part: Any) -> Any:
        """The sum of a number or a NumPy array over the ranks."""
        return part if self.comm is None else mpi.summed(self.comm, np.asarray(part, np.float64))

    def joined[Value](self, part: Value, join: Callable[[Value, Value], Value]) -> Value:
        """Every rank's `part`, joined in rank order along a tree."""
        if self.comm is None:
            return part
        mpi.roll_call(self.comm)
        return self.comm.allreduce(part, op=join)

    def agreed[Value](self, value: Value) -> Value:
        """The first rank's `value`: on another processor, LAPACK may pick other signs."""
        if self.comm is None:
            return value
        mpi.roll_call(self.comm)
        return self.comm.bcast(value)


ALONE = Team()


class Block(NamedTuple):
    """One rank's part of the grid."""

    grid: tuple[int, ...]
    offset: tuple[int, ...]
    split: tuple[int, ...] = ()  # the axes along which some rank holds only a part


def locate(team: Team, shape: tuple[int, ...], axis: int, offset: Sequence[int] | None) -> Block:
    """Place blocks at their `offset`, or else one after another along `axis`, in rank order."""
    order = len(shape)
    if team.comm is None:
        return Block(shape, (0,) * order)
    if not order:
        raise InputError("a single number cannot be split over ranks")
    axis = whole_number("split_axis", axis, -order, order - 1) % order
    if offset is not None:
        if np.ndim(offset) != 1 or len(offset) != order:
            raise InputError(f"offset must have a number for each of {order} axes, not {offset!r}")
        offset = [whole_number("an offset", cell, 0) for cell in offset]
    shapes, axes, offsets = zip(*team.joined([(shape, axis, offset)], list.__add__), strict=True)
    if len({(len(s), a, o is None) for s, a, o in zip(shapes, axes, offsets, strict=True)}) > 1:
        raise InputError("the ranks differ in their number of axes, split_axis or use of offset")
    sizes, rank = np.array(shapes), team.comm.rank
    starts = np.zeros_like(sizes) if offset is None else np.array(offsets)
    if offset is None:
        starts[:, axis] = np.cumsum(sizes[:, axis]) - sizes[:, axis]
    stops = starts + sizes
    grid = stops.max(axis=0)
    shared = (np.minimum(stops, stops[rank]) > np.maximum(starts, starts[rank])).all(axis=1)
    if shared.sum() > 1 or sum(map(math.prod, shapes)) != math.prod(grid.tolist()):
        raise InputError(
            f"the ranks' blocks overlap or leave gaps in a grid of {tuple(grid.tolist())}; "
            f"this one has shape {shape} and starts at {tuple(starts[rank].tolist())}"
        )
    split = np.flatnonzero((sizes < grid).any(axis=0))
    return Block(*(tuple(part.tolist()) for part in (grid, starts[rank], split)))
