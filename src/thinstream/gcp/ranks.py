"""Sums over MPI ranks that no failure can leave waiting. `comm` is None for one process.

A rank can fail between any two exchanges. So every exchange begins with a roll call, and a rank
that has failed answers the next one with its error.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import mpi


class _Told(Exception):
    """Its cause is an error that every rank has heard of."""


def roll_call(comm: Any) -> None:
    try:
        with mpi.together(comm):
            pass
    except Exception as error:
        raise _Told from error


@contextmanager
def all_or_none(comm: Any) -> Iterator[None]:
    """Raise on every rank if the block fails on any. It may exchange, after a `roll_call`."""
    try:
        yield
        roll_call(comm)
    except _Told as told:
        raise told.__cause__ or told from None
    except Exception:
        with mpi.together(comm):
            raise


def summed(comm: Any, part: Any) -> Any:
    """The sum of a number or an array over the ranks."""
    if comm is None:
        return part
    part = np.asarray(part, order="C")
    total = np.empty_like(part)
    roll_call(comm)
    comm.Allreduce(part, total)
    return total[()]


def joined(comm: Any, rows: NDArray[Any]) -> NDArray[Any]:
    """Every rank's `rows`, one below the other."""
    roll_call(comm)
    sizes = comm.allgather(rows.size)
    whole = np.empty(sum(sizes), rows.dtype)
    roll_call(comm)
    comm.Allgatherv(rows, (whole, sizes))
    return whole.reshape(-1, *rows.shape[1:])


def exchanged(comm: Any, rows: NDArray[Any], bounds: NDArray[Any]) -> NDArray[Any]:
    """Send `rows[bounds[r] : bounds[r + 1]]` to each rank r, and return what arrives."""
    sent = (np.diff(bounds) * rows[:1].size).tolist()
    roll_call(comm)
    sizes = comm.alltoall(sent)
    received = np.empty(sum(sizes), rows.dtype)
    roll_call(comm)
    comm.Alltoallv((rows, sent), (received, sizes))
    return received.reshape(-1, *rows.shape[1:])
