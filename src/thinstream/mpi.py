"""Exchanges among MPI ranks that no failure can leave waiting. `comm` is None for one process.

A rank can fail between any two exchanges. So every exchange begins with a roll call, and a rank
that has failed inside `all_or_none` answers the next one with its error.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError

_TOLD = "heard_by_all_ranks"  # an attribute of such an error


def checked(comm: Any) -> Any:
    """`comm`, for a model that will wait on it."""
    if comm is not None:
        if not hasattr(comm, "Allreduce"):
            raise InputError(f"comm must be an mpi4py communicator, not {comm!r}")
        if comm.size > 1:
            _abort_if_uncaught()
    return comm


@cache
def _abort_if_uncaught() -> None:
    """End the job when this rank dies of an exception, or the others would wait for it for ever."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def hook(*error: Any) -> None:
        report(*error)
        set_abort_status(1)

    sys.excepthook = hook


def roll_call(comm: Any, failure: Exception | None = None) -> None:
    """Raise on every rank if any comes with a `failure`."""
    if comm is None:
        return
    failed = np.zeros(1, np.int32)
    comm.Allreduce(np.array([failure is not None], np.int32), failed)
    if not failed[0]:
        return
    failures = comm.allgather(failure and _portable(failure))
    rank, first = next((rank, error) for rank, error in enumerate(failures) if error)
    if isinstance(first, InputError):
        first = type(first)(f"on rank {rank}: {first}")
    else:
        first.add_note(f"This happened on rank {rank}.")
    setattr(first, _TOLD, True)
    raise first from failure


@contextmanager
def all_or_none(comm: Any) -> Iterator[None]:
    """Raise on every rank if the block fails on any. It may exchange, after a `roll_call`."""
    try:
        yield
    except Exception as error:
        if comm is None or hasattr(error, _TOLD):
            raise
        roll_call(comm, error)
    roll_call(comm)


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


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
