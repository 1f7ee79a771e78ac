"""What the distributed models share. `comm` is an mpi4py communicator, or None for one process."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from thinstream.errors import InputError


def total[Summed: np.ndarray[Any, Any]](comm: Any, array: Summed) -> Summed:
    """The sum of `array` over the ranks, on each of them."""
    if comm is None:
        return array
    part = np.asarray(array, order="C")
    summed = np.empty_like(part)
    comm.Allreduce(part, summed)
    return summed  # type: ignore[return-value]


@contextmanager
def together(comm: Any) -> Iterator[None]:
    """Raise on every rank if the block fails on any. The block itself must not communicate."""
    if comm is None:
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    if not total(comm, np.array([failure is not None], np.int32))[0]:
        return
    failures = comm.allgather(failure and _portable(failure))
    rank, first = next((rank, error) for rank, error in enumerate(failures) if error)
    if isinstance(first, InputError):
        raise type(first)(f"on rank {rank}: {first}") from failure
    first.add_note(f"This happened on rank {rank}.")
    raise first from failure


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
