"""The processes that write one run: the ranks of an MPI communicator, or just this one.

Whatever can fail on one rank runs inside `agreeing`, so all ranks always take the same path.
"""

import sys
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import mpi
from thinstream.errors import InputError

GRACE = 10.0  # seconds that a rank which has failed waits for the others


class Ranks:
    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Iallreduce"):
            raise InputError(f"comm must be an mpi4py communicator, not {comm!r}")
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self.comm: Any = comm.Dup() if self.size > 1 else None  # apart from the caller's messages
        # A rank that fails in the middle of a call meets here, where no other reduction can match.
        self._lobby: Any = comm.Dup() if self.size > 1 else None

    def free(self) -> None:
        if self.comm is not None and not self.ended():
            self.comm.Free()
            self._lobby.Free()
        self.comm = None

    def ended(self) -> bool:
        """Whether the program has shut MPI down."""
        return self.size > 1 and bool(sys.modules["mpi4py.MPI"].Is_finalized())

    def gathered[Item](self, item: Item) -> list[Item]:
        """Every rank's `item`, on each of them."""
        return [item] if self.comm is None else self.comm.allgather(item)

    def from_root[Item](self, job: Callable[[], Item]) -> Item:
        """Run `job` on rank 0, and give every rank its result or its error."""
        with self.agreeing():
            result = job() if self.rank == 0 else None
        return result if self.comm is None else self.comm.bcast(result)  # type: ignore[return-value]

    def agreeing(self, votes: int = 0) -> AbstractContextManager[NDArray[np.int64]]:
        """Yield zeros, which are summed over the ranks after the block; an error is raised on all.

        That takes one reduction. The block itself must not communicate.
        """
        if self.comm is None:
            return nullcontext(np.zeros(votes, np.int64))
        return self._voting(np.zeros(1 + votes, np.int64))

    @contextmanager
    def _voting(self, ballot: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
        failure = None
        try:
            yield ballot[1:]
        except Exception as error:
            failure, ballot[0] = error, 1
        ballot[:] = self.total(ballot)
        if ballot[0]:
            mpi.roll_call(self.comm, failure)

    def meet(self, call: str, failure: BaseException | None = None) -> list[str]:
        """Begin a collective call. Unless all ranks began the same one, return each rank's.

        The others may be waiting for this rank somewhere else, such as in a halo exchange. So if it
        comes with a `failure` and they do not turn up, it ends the whole job.
        """
        if self.comm is None:
            return []
        if isinstance(failure, KeyboardInterrupt):  # it may have cut a reduction short
            self.comm.Abort(130)
        code = zlib.crc32(call.encode(errors="replace")) >> 12
        total, squares = self._sum(self._lobby, np.array([code, code**2]), failure).tolist()
        return [] if total**2 == self.size * squares else self.gathered(call)

    def total(self, own: NDArray[Any]) -> NDArray[Any]:
        """The sum of `own` over the ranks."""
        return self._sum(self.comm, own, None)

    def _sum(self, comm: Any, own: NDArray[Any], failure: BaseException | None) -> NDArray[Any]:
        summed, began = np.empty_like(own), time.monotonic()
        request = comm.Iallreduce(own, summed)
        while not request.Test():  # MPI's own wait spins, on a core that another rank may need
            waited = time.monotonic() - began
            if failure is not None and waited > GRACE:
                traceback.print_exception(failure)
                print(f"thinstream: rank {self.rank} failed; ending all ranks", file=sys.stderr)
                sys.stderr.flush()
                self.comm.Abort(1)
            if waited > 1e-4:
                time.sleep(min(waited / 16, 1e-3))
        return summed
