"""`Compressor`: write a run to a .thin file as its snapshots arrive."""

import atexit
import os
import sys
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from thinstream.algebra.arrays import to_host
from thinstream.archive import log
from thinstream.compression import SEGMENT_MEMORY
from thinstream.errors import InputError
from thinstream.formats.fields.joining import open_fields
from thinstream.formats.fields.layout import TIME, Fields
from thinstream.formats.fields.overlap import ahead
from thinstream.runs import feeding, options, placing, snapshots
from thinstream.runs.ranks import Ranks
from thinstream.runs.resuming import already_held
from thinstream.runs.sealing import RunFile
from thinstream.settings import byte_count, whole_number

_MEMORY_A_RANK = SEGMENT_MEMORY // 4  # by default, at least this


class Compressor:
    """Compress snapshots so that each variable has ||X - M|| <= tol ||X - mean(X)||.

    The bound is over a variable's unmasked cells in the whole run, for the values that are read
    back. Memory does not grow with the run, and a kill loses only what came after the last seal.

    Args:
        path: The .thin file.
        tol: Above 0 and below 1. With `mode="a"`, settings that are left out are the file's.
        relative_to: "spread" (the default), or "norm" for ||X - M|| <= tol ||X||.
        mode: "x" refuses an existing file, "w" replaces it and "a" continues it.
        max_error: Also bound every single value's error, in the variables' own units.
        variable_axis: A snapshot's axis, or dimension, whose indices each get the tolerance.
        time_dim: The name of time, where xarray objects do not make it plain.
        memory: What the open segment may hold, on all ranks together. More makes longer segments
            and smaller files.
        comm: An mpi4py communicator. Every rank then makes every call, and appends its own block.
        split_axis: The axis, or dimension, along which the blocks follow in rank order.
        offset: Or, for any other decomposition, the indices at which this rank's block begins.
    """

    _file: RunFile | None = None
    _usual: tuple[object, list[Any], feeding.Batch] | None = None

    def __init__(
        self,
        path: str | os.PathLike[str],
        tol: float | None = None,
        relative_to: Literal["spread", "norm"] | None = None,
        *,
        mode: log.Mode = "x",
        max_error: float | None = None,
        variable_axis: int | str | None = None,
        time_dim: str | None = None,
        memory: int | str | None = None,
        comm: Any = None,
        split_axis: int | str = 0,
        offset: placing.Offset | None = None,
    ) -> None:
        self._ranks = ranks = Ranks(comm)
        self._time_dim, self._split_axis, self._offset = time_dim, split_axis, offset
        self._path, self._process, self._length = os.fspath(path), os.getpid(), 0
        try:
            with ranks.agreeing():
                if mode not in ("x", "w", "a"):
                    raise InputError(f'mode must be "x", "w" or "a", not {mode!r}')
                asked = options.checked(tol, relative_to, max_error, variable_axis)
                if tol is None and not (mode == "a" and (ranks.rank or os.path.exists(path))):
                    raise InputError("a new run needs a tolerance, such as tol=1e-2")
                default = max(SEGMENT_MEMORY, ranks.size * _MEMORY_A_RANK)
                memory = byte_count("memory", default if memory is None else memory)
            if calls := ranks.meet(repr((self._path, mode, asked, split_axis))):
                other = next(rank for rank, call in enumerate(calls) if call != calls[0])
                raise InputError(f"rank 0 has the settings {calls[0]}, rank {other} {calls[other]}")
            self._file = RunFile(ranks, path, mode, asked, memory)
        except BaseException:
            ranks.free()
            raise
        # Garbage is not collected on all ranks at once, so a shared run is kept until the exit.
        _OPEN[self] = self if ranks.size > 1 else None

    def __len__(self) -> int:
        """The number of snapshots in the run, sealed or not."""
        return self._length if self._file is None else len(self._file)

    def __repr__(self) -> str:
        return f"<Compressor {self._path!r}: {len(self)} snapshots>"

    def append(self, snapshot: Any, time: Any = None) -> None:
        """Add a copy of an array, a mapping of names to arrays, or an xarray object.

        NaN and masked cells are missing. `time` is a number or a date, given always or never.
        An xarray object with a time dimension adds all its snapshots.
        """
        file, ranks = self._called("append"), self._ranks
        time_dim = file.layout.time_dim if file.layout else self._time_dim
        # Checking a small snapshot takes longer than storing it, so one like the last skips that.
        plain = snapshots.plain(snapshot, time, time_dim or TIME) if ranks.size < 2 else {}
        kind = [(name, values.shape, values.dtype) for name, values in plain.items()]
        if self._usual is not None and self._usual[:2] == (file.open, kind):
            assert file.open is not None
            if not file.open.wait(plain):
                usual = self._usual[2]
                values = {name: usual.match.convert(name, v[None]) for name, v in plain.items()}
                with file.adding():
                    file.take(usual._replace(values=values), [], from_file=False)
                if usual.match.changes_nothing:
                    file.open.set_tray(plain)
            return
        with ranks.agreeing(2) as lengths:
            fields = snapshots.as_fields(snapshot, time, time_dim)
            lengths[:] = fields.length, fields.length**2
        if int(lengths[0]) ** 2 != ranks.size * int(lengths[1]):
            raise InputError("the ranks appended different numbers of snapshots")
        if not fields.length:
            return
        with file.adding():
            if file.open is None:
                shared = ranks.size > 1
                place = (ranks, fields, self._split_axis, self._offset)
                file.begin(fields, placing.of_snapshots(*place) if shared else None)
            assert file.layout is not None
            last = self._take(file, feeding.batches(file.layout, file.placement, [(fields, 0)]))
        self._usual = (file.open, kind, last) if plain and last else None

    def add_files(
        self,
        files: Sequence[str | os.PathLike[str]] | Sequence[Fields],
        progress: Callable[[int], None] = lambda _: None,
    ) -> int:
        """Add the snapshots of `files` that the run lacks, and return how many it already held.

        Every rank opens the same files and reads its own share. After each block, `progress` is
        told how many of their snapshots the run holds.
        """
        inputs: Any = [files] if isinstance(files, str | os.PathLike) else list(files)
        if inputs and not isinstance(inputs[0], Fields):
            with self._ranks.agreeing():
                inputs = open_fields(list(map(Path, inputs)), self._time_dim)
        file = self._called(f"add_files with {sum(fields.length for fields in inputs)} snapshots")
        held = already_held(self._ranks, file.contents, inputs)
        before = len(file)
        if rest := feeding.remaining(inputs, held):
            with file.adding():
                if file.open is None:
                    file.begin(rest[0][0], None)
                assert file.layout is not None
                batches = feeding.batches(file.layout, file.placement, rest)
                with ahead(batches, rest[0][0].snapshot_bytes // self._ranks.size) as ready:
                    self._take(file, ready, lambda: progress(held + len(file) - before))
        return held

    def _take(
        self,
        file: RunFile,
        batches: Iterator[feeding.Batch],
        progress: Callable[[], None] | None = None,
    ) -> feeding.Batch | None:
        """Returns the last batch. Those with `progress` are from files, and noted for a resume."""
        assert file.layout is not None
        names, last = list(file.layout.variables), None
        while True:
            with self._ranks.agreeing(2 * len(names)) as votes:
                if (batch := next(batches, None)) is not None:
                    votes[:] = [vote for name in names for vote in _votes(file, batch, name)]
            if batch is None:
                return last
            for index in np.flatnonzero(votes[1::2]):
                raise InputError(
                    f"the ranks give different values for the same cells of {names[index]}"
                )
            changed = [names[index] for index in np.flatnonzero(votes[::2])]
            file.take(last := batch, changed, from_file=progress is not None)
            if progress is not None:
                progress()

    def flush(self) -> None:
        """Seal the open segment: all snapshots so far then survive a kill, and readers see them.

        Short segments compress less well, so flush at the simulation's checkpoints only.
        """
        self._called("flush").seal(closed=False)

    def truncate(self, step: int) -> None:
        """Keep the first `step` snapshots, for a simulation that restarts from a checkpoint."""
        file, self._usual = self._called(f"truncate({step})"), None
        with self._ranks.agreeing():
            step = whole_number("step", step, low=0, high=len(self))
        file.truncate(step)

    def close(self) -> None:
        """Seal the open segment and release the file. If that fails, it can be tried again."""
        self._leave(None)

    def _leave(self, failure: BaseException | None) -> None:
        if isinstance(failure, SystemExit) and not failure.code:
            failure = None
        call = _CLOSE if failure is None else f"{_FAILED}{type(failure).__name__}: {failure}"
        if self._file is not None:
            self._meet(call, failure)
            self._finish()

    def _called(self, call: str) -> RunFile:
        if (file := self._file) is None:
            raise InputError('the compressor is closed; open the run again with mode="a"')
        self._meet(call, None)
        if lost := file.mend():
            raise InputError(
                f"an append was interrupted, so the {lost} unsealed snapshots are lost; "
                f"continue from snapshot {len(self)}"
            )
        return file

    def _meet(self, call: str, failure: BaseException | None) -> None:
        """If any rank is leaving, all seal what they have and leave with it."""
        if not (calls := self._ranks.meet(call, failure)):
            return
        if any(other.startswith((_CLOSE, _FAILED)) for other in calls):
            self._finish()
        if failure is not None:
            return
        for rank, other in enumerate(calls):
            if other.startswith(_FAILED):
                raise RuntimeError(f"rank {rank} {other}")
        rank = next(rank for rank, other in enumerate(calls) if other != calls[0])
        raise RuntimeError(f"rank 0 called {calls[0]} while rank {rank} called {calls[rank]}")

    def _finish(self) -> None:
        if (file := self._file) is None:
            return
        file.mend()
        file.seal(closed=True)
        self._release()
        for (name, _), error in file.over_tolerance().items():
            warnings.warn(
                f"{name} was truncated inside a sealed segment, and too little has been appended "
                f"since to prove the tolerance: its error is at most {error:.3g}. A flush() at "
                "each checkpoint avoids this",
                RuntimeWarning,
                stacklevel=4,
            )

    def _release(self) -> None:
        if self._file is not None:
            self._length = len(self._file)
            self._file.release()
            self._ranks.free()
        self._file = self._usual = None
        _OPEN.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if not self._ranks.ended():
                self._leave(error)
            elif self._file is not None:
                warnings.warn(f"MPI ended before {self!r} was closed", RuntimeWarning, stacklevel=2)
        finally:
            self._release()

    def __del__(self) -> None:
        if self._file is not None and self._process == os.getpid():  # not in a forked child
            self.__exit__(None, getattr(sys, "last_value", None), None)


_CLOSE, _FAILED = "close", "failed with "
_OPEN: weakref.WeakKeyDictionary[Compressor, Compressor | None] = weakref.WeakKeyDictionary()


@atexit.register
def _close_forgotten() -> None:
    for compressor in list(_OPEN):
        compressor.__del__()


def _votes(file: RunFile, batch: feeding.Batch, name: str) -> tuple[bool, int]:
    """Whether a fixed variable begins to vary here, and a checksum of cells that ranks share."""
    changes = batch.opens and name in file.fixed and batch.match.changes(name, file.fixed[name])
    if not (copies := file.placement.copies.get(name)):
        return changes, 0
    values = batch.values[name] if name in batch.values else batch.match.constant[name]
    return changes, copies * zlib.crc32(to_host(values).tobytes())
