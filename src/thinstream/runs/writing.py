"""One log that all ranks write to, through rank 0."""

import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

from thinstream.archive import log
from thinstream.runs.ranks import Ranks


class Writer:
    """A `log.Writer` on rank 0, whose list of records every rank has a copy of."""

    def __init__(self, ranks: Ranks, path: str | os.PathLike[str], mode: log.Mode) -> None:
        def opened() -> log.Log:
            try:
                self._writer = log.Writer(path, mode)
            except FileExistsError as error:
                hint = 'it exists; mode="a" continues it and mode="w" replaces it'
                raise FileExistsError(error.errno, hint, os.fspath(path)) from None
            return self._writer.log

        self._ranks = ranks
        copy = ranks.from_root(opened)
        self.log = copy if ranks.rank else self._writer.log

    def append(self, note: Any, blobs: Sequence[bytes] = ()) -> log.Record:
        """Add every rank's blobs in rank order. Rank 0 holds only one other's at a time."""
        ranks, comm = self._ranks, self._ranks.comm
        count = sum(ranks.gathered(len(blobs)))
        others = (blob for rank in range(1, ranks.size) for blob in comm.recv(source=rank))

        def write() -> log.Record:
            try:
                return self._writer.append(note, chain(blobs, others), count)
            finally:
                for _ in others:  # after a failure, the ranks that are still sending
                    pass

        if ranks.rank:
            comm.send(list(blobs), dest=0)
        record = ranks.from_root(write)
        if ranks.rank:
            self.log.records.append(record)
        return record

    def keep(self, count: int) -> None:
        """Drop all but the first `count` records, durably."""
        del self.log.records[count:]
        self.commit()

    def commit(self, closed: bool = False) -> None:
        self._ranks.from_root(lambda: self._writer.commit(closed))

    def release(self) -> None:
        if self._ranks.rank == 0:
            self._writer.release()
