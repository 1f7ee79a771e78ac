"""Slices and whole tensors as the solvers see them: sparse or dense.

Their arrays may be the caller's: never write to them, and keep only what `own` returns.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from thinstream import mpi, threads
from thinstream.algebra.arrays import Floats, Integers
from thinstream.gcp import cells
from thinstream.gcp.losses import Loss

Shape = tuple[int, ...]
_AS_IT_IS = nullcontext()
LEAST_SPREAD = 20_000  # nonzeros


class Sparse(NamedTuple):
    """Distinct cells with nonzero `values`. `missing` lists other cells, whose value is unknown.

    With `comm`, it is one MPI rank's share of a tensor that has no missing cells.
    """

    shape: Shape
    values: Floats
    coords: Integers
    missing: Integers
    comm: Any = None

    def sparse(self) -> Sparse:
        return self

    def dense(self) -> Dense:
        values = np.zeros(self.shape)
        values[tuple(self.coords.T)] = self.values
        return Dense(self.shape, values, self.missing)


class Dense(NamedTuple):
    """`values` is zero at the `missing` cells."""

    shape: Shape
    values: Floats
    missing: Integers
    comm: None = None

    def sparse(self) -> Sparse:
        count = np.count_nonzero(self.values != 0)
        coords, values = np.empty((count, len(self.shape)), np.int64), np.empty(count)
        if count:
            flat = np.require(self.values, np.float64, "W").reshape(-1)
            cells.nonzeros(flat, np.array(self.shape), coords, values)
        return Sparse(self.shape, values, coords, self.missing)

    def dense(self) -> Dense:
        return self


Tensor = Sparse | Dense


def widen(tensor: Tensor, shape: Shape, loss: Loss) -> Tensor:
    """`tensor` in a larger `shape`. The added cells are zero, or missing where zero is no value."""
    if tensor.shape == shape:
        return tensor
    if loss.domain != "positive" or not tensor.values.any():
        return tensor.sparse()._replace(shape=shape)
    values = np.pad(
        tensor.dense().values,
        [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)],
    )
    return Dense(shape, values, cells_where(values == 0))


def without(tensor: Tensor, mode: int, ids: Integers, loss: Loss) -> Tensor:
    """`tensor` as `widen` would give it, had it lacked these ids of `mode`."""
    shape, values, coords, missing, _ = tensor.sparse()
    gone = np.isin(coords[:, mode], ids)
    if loss.domain == "positive":
        missing = np.concatenate([missing, coords[gone]])
    return Sparse(shape, values[~gone], coords[~gone], missing)


def own(tensor: Tensor) -> Tensor:
    """`tensor` in a form to keep, which shares no memory with the caller's array."""
    if isinstance(tensor, Sparse):
        x = gathered(tensor).sparse()
        return x._replace(values=x.values.copy(), coords=x.coords.copy())
    return (
        tensor.sparse() if density(tensor) < 0.1 else tensor._replace(values=tensor.values.copy())
    )


def pays_to_spread(count: int, shape: Shape) -> bool:
    """Shares send a number per factor entry, and a gathered tensor a few per nonzero."""
    return count >= max(LEAST_SPREAD, sum(shape))


def share_of(tensor: Sparse, comm: Any) -> Sparse:
    """This rank's share of a tensor that every rank has, or all of it if that is quicker."""
    shape, values, coords, missing, _ = tensor
    if comm is None or len(missing) or not pays_to_spread(len(values), shape):
        return tensor
    span = slice(*(len(values) * rank // comm.size for rank in (comm.rank, comm.rank + 1)))
    return Sparse(shape, values[span], coords[span], missing, comm)


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be spread over ranks."""
    if isinstance(tensor, Dense) or tensor.comm is None:
        return tensor
    shape, values, coords, missing, comm = tensor
    return Sparse(shape, mpi.joined(comm, values), mpi.joined(comm, coords), missing)


def stack(slices: Sequence[Tensor]) -> Tensor:
    """Slices of one shape as one tensor, with time as its last mode."""
    shape = (*slices[0].shape, len(slices))
    missing = _with_times([x.missing for x in slices])
    if all(isinstance(x, Dense) for x in slices):
        return Dense(shape, np.stack([x.values for x in slices], axis=-1), missing)
    parts = [x.sparse() for x in slices]
    coords = _with_times([x.coords for x in parts])
    return Sparse(shape, np.concatenate([x.values for x in parts]), coords, missing)


def _with_times(parts: Sequence[Integers]) -> Integers:
    timed = np.empty((sum(map(len, parts)), parts[0].shape[1] + 1), np.int64)
    end = 0
    for time, coords in enumerate(parts):
        rows, end = timed[end : end + len(coords)], end + len(coords)
        for k, ids in enumerate(coords.T):  # NumPy is slow to copy rows this short
            rows[:, k] = ids
        rows[:, -1] = time
    return timed


def compact(tensor: Sparse) -> tuple[Sparse, list[Integers]]:
    """`tensor` without the ids that it does not use, and each mode's ids that remain."""
    coords = np.concatenate([tensor.coords, tensor.missing])
    used = [cells.renumber(coords, mode, size) for mode, size in enumerate(tensor.shape)]
    count = len(tensor.values)
    return Sparse(tuple(map(len, used)), tensor.values, coords[:count], coords[count:]), used


def along_longest(tensor: Sparse) -> Sparse:
    """`tensor` with its cells in the order of the longest mode, whose rows then stay cached."""
    if max(tensor.shape) < 2000:
        return tensor
    order = tensor.coords[:, np.argmax(tensor.shape)].argsort(kind="stable")
    return tensor._replace(values=tensor.values[order], coords=tensor.coords.take(order, axis=0))


def reserving(tensor: Tensor, loss: Loss) -> AbstractContextManager[Any]:
    """Keep the cores from BLAS where the passes over `tensor` are ours, and large."""
    ours = isinstance(tensor, Sparse) or loss.name != "gaussian"
    return threads.reserved() if ours and tensor.values.size > 20_000 else _AS_IT_IS


def nnz(tensor: Tensor) -> int:
    if isinstance(tensor, Sparse):
        return int(mpi.summed(tensor.comm, len(tensor.values)))
    return int(np.count_nonzero(tensor.values != 0))


def squared_norm(tensor: Tensor) -> float:
    return float(mpi.summed(tensor.comm, np.vdot(tensor.values, tensor.values)))


def density(tensor: Tensor) -> float:
    return nnz(tensor) / max(math.prod(tensor.shape) - len(tensor.missing), 1)


def cells_where(flags: Any) -> Integers:
    return np.ascontiguousarray(np.argwhere(flags), np.int64)
