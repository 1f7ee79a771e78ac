"""`Compressor`: write a run to a .thin file as its snapshots arrive."""

import atexit
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.archive import log
from thinstream.compression import SEGMENT_MEMORY, decode_blocks
from thinstream.errors import InputError
from thinstream.formats.fields.layout import Fields, blocks
from thinstream.runs import matching, snapshots
from thinstream.runs.contents import Contents, Layout, Segment, Settings, cut_note, head_record
from thinstream.runs.figures import Figures, after_cut
from thinstream.runs.filling import OpenSegment
from thinstream.runs.gaps import Gaps
from thinstream.runs.resuming import Stretch
from thinstream.settings import byte_count, positive_number, whole_number

_FEWEST_REPAYING = 16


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
        memory: What the open segment may hold. More makes longer segments and smaller files.
    """

    _writer: log.Writer | None = None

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
        memory: int | str = SEGMENT_MEMORY,
    ) -> None:
        if mode not in ("x", "w", "a"):
            raise InputError(f'mode must be "x", "w" or "a", not {mode!r}')
        asked = _checked(tol, relative_to, max_error, variable_axis)
        if tol is None and not (mode == "a" and os.path.exists(path)):
            raise InputError("a new run needs a tolerance, such as tol=1e-2")
        self._memory, self._time_dim = byte_count("memory", memory), time_dim
        try:
            writer = log.Writer(path, mode)
        except FileExistsError as error:
            hint = 'it exists; mode="a" continues it and mode="w" replaces it'
            raise FileExistsError(error.errno, hint, os.fspath(path)) from None
        try:
            self.contents = Contents(writer.log)
            self.contents.verify()
            self._settings = _agreed(asked, self.contents)
            self._start()
        except BaseException:
            writer.release()
            raise
        self._writer, self._process = writer, os.getpid()
        _OPEN.add(self)

    def _start(self) -> None:
        """Take up the run as it is on disk."""
        contents = self.contents
        self._layout = contents.layout if contents.segments else None
        varying = {name for segment in contents.segments for name in segment.series}
        self._fixed = {name: contents.read_exact(name) for name in contents.fixed.keys() - varying}
        self._stretch: Stretch | None = None
        self._strict = self._over_tolerance()
        self._open = None if self._layout is None else self._new_segment(self._layout)

    def _new_segment(self, layout: Layout) -> OpenSegment:
        segment = OpenSegment(self._settings, layout, self._memory, self._strict.keys())
        if self._strict:  # strictness costs bytes, so look again soon, at doubling intervals
            cut = max(s.start for s in self.contents.segments if s.steps < s.stored)
            segment.longest = max(_FEWEST_REPAYING, len(self.contents) - cut)
        return segment

    def _over_tolerance(self) -> dict[tuple[str, int], float]:
        if all(segment.steps == segment.stored for segment in self.contents.segments):
            return {}
        errors = {part: self.contents.error(part) for part in self.contents.layout.parts()}
        return {part: error for part, error in errors.items() if error > self._settings.tol}

    def __len__(self) -> int:
        """The number of snapshots in the run, sealed or not."""
        return len(self.contents) + (self._open.steps if self._open else 0)

    def __repr__(self) -> str:
        return f"<Compressor {str(self.contents.log.path)!r}: {len(self)} snapshots>"

    def append(self, snapshot: Any, time: Any = None) -> None:
        """Add a copy of an array, a mapping of names to arrays, or an xarray object.

        NaN and masked cells are missing. `time` is a number or a date, given always or never.
        An xarray object with a time dimension adds all its snapshots.
        """
        time_dim = self._layout.time_dim if self._layout else self._time_dim
        self.extend(snapshots.as_fields(snapshot, time, time_dim), from_file=False)

    def extend(
        self,
        fields: Fields,
        start: int = 0,
        progress: Callable[[], None] = lambda: None,
        from_file: bool = True,
    ) -> None:
        """Add the snapshots of `fields` from `start`, a block at a time."""
        self._require_open()
        try:
            if start < fields.length:
                self._extend(fields, start, progress, from_file)
        finally:
            fields.release()
            self._end_stretch()
            if not len(self) and self._layout is not None:  # a refused first snapshot sets nothing
                self._start()

    def _extend(
        self, fields: Fields, start: int, progress: Callable[[], None], from_file: bool
    ) -> None:
        if self._layout is None:
            self._begin(fields)
        assert self._layout is not None and self._open is not None
        match = matching.Match(self._layout, self._fixed, fields)
        where = f" of {fields.source}" if from_file else ""
        for times in blocks(start, fields.length, fields.snapshot_bytes):
            count = times.stop - times.start
            given = {name: fields.read(name, times) for name in fields.varying}
            block = {name: match.convert(name, values) for name, values in given.items()}
            for name in [name for name in match.changed if name in self._fixed]:
                self._open.start_series(name, self._fixed.pop(name))
            for name in match.constant.keys() - self._fixed.keys():
                block[name] = np.broadcast_to(value := match.constant[name], (count, *value.shape))
            at = 0
            while at < count:
                if self._open.full:  # only after a seal that failed
                    self.flush()
                before = self._open.steps
                first = times.start + at if from_file else len(self)
                try:
                    self._open.take(block, range(at, count), first, where)
                finally:
                    if from_file and self._open.steps > before:
                        self._stretch = self._stretch or Stretch(fields.source, given, at)
                        self._stretch.grow(given, at, self._open.steps - before)
                at += self._open.steps - before
                if self._open.full:
                    self.flush()
            progress()

    def _begin(self, fields: Fields) -> None:
        layout = matching.first_layout(fields, self._settings.variable_axis)
        fixed: dict[str, NDArray[Any]] = {
            name: matching.exact_values(fields.whole(name), name)
            for name in fields.variables
            if name not in fields.varying
        }
        self._head = head_record(self._settings, layout, fixed)
        self._open = self._new_segment(layout)
        self._layout, self._fixed = layout, fixed

    def _end_stretch(self) -> None:
        if self._stretch is not None and self._open is not None:
            self._open.inputs.append(self._stretch.entry())
        self._stretch = None

    def flush(self) -> None:
        """Seal the open segment: all snapshots so far then survive a kill, and readers see them.

        Short segments compress less well, so flush at the simulation's checkpoints only.
        """
        self._seal(self._require_open(), closed=False)

    def _seal(self, writer: log.Writer, closed: bool) -> None:
        self._end_stretch()
        if self._open is not None and self._open.steps:
            record = self._open.record()
            if not self.contents.segments:
                self._rewind(writer, 0)
                self.contents.add(writer.append(*self._head))
            self.contents.add(writer.append(*record))
            self._open.clear()
            if self._strict:
                self._strict = self._over_tolerance()
                self._open = self._new_segment(self.contents.layout)
        elif not writer.log.records:
            self.contents.add(writer.append(*head_record(self._settings, Layout(), {})))
        writer.commit(closed)

    def _rewind(self, writer: log.Writer, records: int) -> None:
        if records < len(writer.log.records):
            writer.keep(records)
            self.contents = Contents(writer.log)

    def truncate(self, step: int) -> None:
        """Keep the first `step` snapshots, for a simulation that restarts from a checkpoint."""
        writer = self._require_open()
        step = whole_number("step", step, low=0, high=len(self))
        if step == len(self):
            return
        if step > len(self.contents):
            assert self._open is not None
            self._open.truncate(step - len(self.contents))
            if step == len(self):
                return
            self.flush()
        kept = [segment for segment in self.contents.segments if segment.start < step]
        if len(kept) < len(self.contents.segments):
            self._rewind(writer, self.contents.segments[len(kept)].record if kept else 0)
        if step < len(self.contents):
            last = self.contents.segments[-1]
            figures = [self._cut(last, part, step - last.start) for part in last.coded]
            self.contents.add(writer.append(cut_note(step - last.start, figures)))
            writer.commit()
        self._start()

    def _cut(self, segment: Segment, part: tuple[str, int], kept: int) -> Figures:
        layout, name = self.contents.layout, part[0]
        data = self.contents.read(segment.coded[part], name, segment)
        shape, dtype = (
            (segment.stored, *layout.part_shape(name)),
            Gaps(layout.variables[name]).dtype,
        )
        decoded = decode_blocks(data, shape, dtype, (slice(0, kept),))
        return after_cut(segment.figures[part], decoded)

    def close(self) -> None:
        """Seal the open segment and release the file. If that fails, it can be tried again."""
        if self._writer is None:
            return
        if self._open is not None and self._open.torn:
            self._start()
        self._seal(self._writer, closed=True)
        self._release()
        for (name, _), error in self._over_tolerance().items():
            warnings.warn(
                f"{name} was truncated inside a sealed segment, and too little has been appended "
                f"since to prove the tolerance: its error is at most {error:.3g}. A flush() at "
                "each checkpoint avoids this",
                RuntimeWarning,
                stacklevel=2,
            )

    def _release(self) -> None:
        if self._writer is not None:
            self._writer.release()
        self._writer = None

    def _require_open(self) -> log.Writer:
        if self._writer is None:
            raise InputError('the compressor is closed; open the run again with mode="a"')
        if self._open is not None and self._open.torn:
            lost = self._open.steps
            self._start()
            raise InputError(
                f"an append was interrupted, so the {lost} unsealed snapshots are lost; "
                f"continue from snapshot {len(self)}"
            )
        return self._writer

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close()
        finally:
            self._release()

    def __del__(self) -> None:
        if self._writer is not None and self._process == os.getpid():  # not in a forked child
            self.__exit__(None, None, None)


_OPEN: weakref.WeakSet[Compressor] = weakref.WeakSet()


@atexit.register
def _close_forgotten() -> None:
    for compressor in list(_OPEN):
        compressor.__del__()


def _checked(tol: Any, relative_to: Any, max_error: Any, variable_axis: Any) -> dict[str, Any]:
    """The settings that were given, under their names in `Settings`."""
    asked: dict[str, Any] = {}
    if tol is not None:
        if not isinstance(tol, Real) or not 0 < float(tol) < 1:
            raise InputError(f"the tolerance tol must be above 0 and below 1, not {tol!r}")
        asked["tol"] = float(tol)
    if relative_to is not None:
        if relative_to not in ("spread", "norm"):
            raise InputError(f'relative_to must be "spread" or "norm", not {relative_to!r}')
        asked["relative_to"] = relative_to
    if max_error is not None:
        asked["max_error"] = positive_number("max_error", max_error)
    if isinstance(variable_axis, str):
        asked["variable_axis"] = variable_axis
    elif isinstance(variable_axis, Integral) and not isinstance(variable_axis, bool):
        asked["variable_axis"] = int(variable_axis)
    elif variable_axis is not None:
        raise InputError(f"variable_axis must be an axis or a name, not {variable_axis!r}")
    return asked


def _agreed(asked: dict[str, Any], contents: Contents) -> Settings:
    stored = contents.settings
    if stored is None:
        if "tol" not in asked:
            raise InputError("a new run needs a tolerance, such as tol=1e-2")
        stored = Settings(asked["tol"], "spread", None, None)
    for key, value in asked.items() if contents.segments else ():
        if value != getattr(stored, key):
            raise InputError(
                f"{contents.log.path} was started with {key}={getattr(stored, key)}, and cannot "
                f"be continued with {key}={value}"
            )
    return replace(stored, **asked)
