"""A model whose ids have labels, fed from tables and files."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from thinstream.algebra import Events, Outer
from thinstream.errors import InputError
from thinstream.formats.ahead import reading_ahead
from thinstream.formats.chunks import ReadOptions
from thinstream.formats.clock import Clock
from thinstream.formats.events import EventFiles
from thinstream.formats.frames import table_rows
from thinstream.formats.ledger import Ledger
from thinstream.formats.outputs import BadRowsFile, Path, refuse_overwriting
from thinstream.formats.rows import Rows
from thinstream.formats.schema import Schema
from thinstream.formats.spelling import Spelling
from thinstream.formats.times import bin_starts
from thinstream.streams import queries
from thinstream.streams.activity import Activity
from thinstream.streams.feeding import Feeder
from thinstream.streams.labelled import Labelled
from thinstream.streams.labels import Labels
from thinstream.streams.scores import Scores
from thinstream.streams.slices import Slicer

_FIRST_SWEEP = 4096  # labels in a mode
_SWEEP_GROWTH = 1.25  # a sweep costs O(labels + cells), so it waits for this much growth


class Stream(Labelled):
    """Turns the rows of tables into events for `model`, which must be empty.

    `modes` names a column for each of the model's modes. "when:hour", "when:weekday", "when:month"
    and "when:1h" derive one from a column of times. `weight` names each row's value, 1 by default.
    With `shared_labels` the first two modes have one set of ids, as a graph needs.

    `time` names the clock. Dates count in seconds, so that is the unit of the model's half-life.
    Numbers count as they are, unless `epoch` says that they are Unix times, in seconds or any
    thousandth of them. Text is read by the strptime pattern `time_format`, or in any common
    spelling. A `StreamingCP` takes a slice for each length `every` of time, or without it, for
    each update. Slices stay open for `lateness`, a length or a count, behind the latest.

    Under decay or a window, labels that have faded away are forgotten, and their ids reused.
    With `scores`, the counts behind `score` are kept from the first row, not from its first call.

    >>> import thinstream as ts
    >>> stream = ts.Stream(ts.StreamingSVD(rank=1), modes=["who", "what"])
    >>> stream.update({"who": ["ann", "ann", "bo"], "what": ["tea", "tea", "rum"]}).rows
    3
    >>> stream.predict({"who": ["ann", "cy"], "what": ["tea", "tea"]}).round(6)
    array([2., 0.])
    """

    def __init__(
        self,
        model: Any,
        modes: Sequence[str],
        time: str | None = None,
        weight: str | None = None,
        *,
        shared_labels: bool = False,
        every: str | float | None = None,
        time_format: str | None = None,
        epoch: bool = False,
        lateness: str | float | None = None,
        scores: bool = False,
    ) -> None:
        if isinstance(modes, str) or not isinstance(modes, Iterable):
            raise InputError(f"modes must be a list of column names, not {modes!r}")
        schema = Schema(tuple(modes), time, weight, every, time_format, epoch, lateness)
        self._attach(model, schema, bool(shared_labels))
        self.scores.wanted = bool(scores)
        if len(model) if self.slicer else any(model.shape):
            raise InputError("the model already has ids, which have no labels; give an empty one")

    def _attach(self, model: Any, schema: Schema, shared_labels: bool) -> None:
        order = len(schema.modes)
        self.slicer = None
        if hasattr(model, "loss"):
            if schema.time and not schema.step:
                raise InputError("a StreamingCP with a time column needs every, such as '1d'")
            schema = replace(schema, domain=model.loss.domain)
            self.slicer = Slicer(model, order, schema.step, schema.late_slices)
        elif not hasattr(model, "faded") or isinstance(model, type):
            raise InputError(f"a Stream needs a model of events, not a {type(model).__name__}")
        elif schema.step:
            raise InputError(f"every is for a StreamingCP; use a mode such as '{schema.time}:1h'")
        elif model.order != order:
            raise InputError(f"the model has {model.order} modes, but modes names {order}")
        if shared_labels and order < 2:
            raise InputError("shared labels need two modes")
        self.model, self.schema, self.shared_labels = model, schema, shared_labels
        self.rows = 0
        self.dated = False
        self.ledger, self.activity, self.scores = Ledger(), Activity(), Scores()
        self._set_of = [max(mode - shared_labels, 0) for mode in range(order)]
        self._sets = [Labels() for _ in range(order - shared_labels)]
        self._sweep_at = [_FIRST_SWEEP] * len(self._sets)
        self._spellings = {name: Spelling() for name in schema.columns}

    @property
    def fades(self) -> bool:
        """Whether old rows drop out of the model, so that labels can be forgotten."""
        names = ("half_life", "window", "window_events")
        return any(getattr(self.model, name, None) not in (None, math.inf) for name in names)

    score, alerts, slice_scores = queries.score, queries.alerts, queries.slice_scores
    members, similar, partners = queries.members, queries.similar, queries.partners

    # Rows in

    def update(self, table: Any) -> Self:
        """Add the rows of a pandas, Polars or Arrow table, or of a dict of columns.

        If any row is refused, the labels and the model stay as they were.
        """
        rows, spellings = table_rows(table, self.schema, self._spellings)
        self._add(rows)
        self._spellings = spellings
        return self

    def read(
        self,
        paths: Path | Sequence[Path],
        *,
        bad_rows: Path | None = None,
        resume: bool = False,
        **options: Any,
    ) -> Self:
        """Add the rows of files in any format that the commands read, in bounded memory.

        The `options` are theirs too: format, header, separator, encoding, decimal, sheet, missing.
        A bad row goes to the file `bad_rows`, or else stops the reading, with the rows before it
        taken. With `resume`, rows that this stream has read before are left out.
        """
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        known = ReadOptions.__dataclass_fields__
        if unknown := options.keys() - known:
            raise InputError(f"read has no option {min(unknown)}; it has {', '.join(known)}")
        given = (paths, self.schema, ReadOptions(**options), self.clock(), self.ledger)
        files = EventFiles(*given, resume=resume, tolerant=bad_rows is not None)
        with ExitStack() as stack:
            aside, note = None, self.ledger.notes.get("aside") if resume else None
            if bad_rows is not None:
                refuse_overwriting(bad_rows, paths)
                aside = stack.enter_context(BadRowsFile(bad_rows, note))
            Feeder(self, files, aside).run(stack.enter_context(reading_ahead(files)))
        return self

    def clock(self) -> Clock:
        """What a reader must know to refuse wild times and rows of closed slices."""
        if self.slicer is None:
            return Clock.under(self.model.half_life, self.model.window, self.model.now)
        first, step = self.slicer.first_open, self.schema.step
        if self.slicer.next is None or step is None:
            return Clock()
        latest = float(bin_starts(np.array(max(self.slicer.open, default=self.slicer.next)), step))
        return Clock(None, latest, -math.inf if first is None else first)

    def flush(self) -> Self:
        """Close a StreamingCP's open slices for good, which otherwise wait for a later row."""
        if self.slicer:
            self.slicer.flush(self.dated)
        return self

    def refresh(self) -> Self:
        """Bring the model up to date: it converges, or takes its open slices as they are so far."""
        if self.slicer:
            self.slicer.flush(self.dated, provisional=True)
        else:
            self.model.refresh()
        return self

    def _add(self, rows: Rows) -> None:
        if not rows.size and not (self.slicer and not self.schema.step):
            return
        self.scores.prepare(self)
        marks = [labels.mark() for labels in self._sets]
        weights, slices = rows.numbers("weight"), rows.numbers("slice")
        try:
            coords = np.empty((rows.size, len(self.modes)), np.int64)
            for index, labels in enumerate(self._sets):
                modes = self._modes_of(index)
                entries = labels.entries([c for mode in modes for c in rows.labels(mode)], add=True)
                if slices is not None:
                    labels.sort_new(marks[index], entries, np.tile(slices, len(modes)))
                coords.T[modes[0] : modes[-1] + 1] = labels.ids[entries].reshape(len(modes), -1)
            if self.slicer:
                self.slicer.add(coords, weights, slices, rows.dated)
            else:
                self.model.update(Events(coords, weights, rows.numbers("time")))
        except Exception:  # after an interrupt the model may hold the new ids, so they stay
            for labels, mark in zip(self._sets, marks, strict=True):
                labels.undo(mark)
            raise
        self.rows += rows.size
        self.dated |= rows.dated
        self.activity.add(self, rows, coords)
        self.scores.add(self, rows)
        if not self.slicer:
            self._keep_square()
        for index, labels in enumerate(self._sets):
            if len(labels) >= self._sweep_at[index] and self.fades and any(self._model_shape()):
                self._sweep(index)

    def _modes_of(self, index: int) -> list[int]:
        return [mode for mode, other in enumerate(self._set_of) if other == index]

    def _keep_square(self) -> None:
        """With shared labels, give both modes every id, by adding a product of no columns."""
        if self.shared_labels and (shape := self.model.shape)[0] != shape[1]:
            sizes = (max(shape[:2]),) * 2 + shape[2:]
            nothing = Outer(*(np.empty((size, 0), self.model.dtype) for size in sizes))
            self.model.update(nothing, time=self.model.now)

    def _sweep(self, index: int) -> None:
        """Forget the labels of which the model retains nothing."""
        labels, modes = self._sets[index], self._modes_of(index)
        held = [np.flatnonzero(~self.model.faded(mode)) for mode in modes]
        held += [self.slicer.open_ids(mode) for mode in modes] if self.slicer else []
        doomed = np.isin(labels.ids, np.concatenate(held), invert=True, kind="table")
        if doomed.any():
            for mode in modes:
                ids = labels.ids[doomed]
                self.model.forget(mode, ids[ids < self.model.shape[mode]])
                self.activity.forget(mode, ids)
                if self.slicer and self.slicer.audit:
                    self.slicer.audit.forget(mode, ids)
            labels.forget(doomed)
        self._sweep_at[index] = max(_FIRST_SWEEP, int(_SWEEP_GROWTH * len(labels)))

    # Saving

    def to_state(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "schema": asdict(self.schema),
            "shared_labels": self.shared_labels,
            "rows": self.rows,
            "dated": self.dated,
            "labels": [labels.to_state() for labels in self._sets],
            "sweep_at": list(self._sweep_at),
            # A list, since the keys of a dict would become the names of members in the archive.
            "spellings": [asdict(self._spellings[name]) for name in self.schema.columns],
            "activity": self.activity.to_state(),
            "scores": self.scores.to_state(),
            "ledger": self.ledger.to_state(),
            "slices": self.slicer and self.slicer.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        stream = cls.__new__(cls)
        schema = Schema(**{**state["schema"], "modes": tuple(state["schema"]["modes"])})
        stream._attach(state["model"], schema, state["shared_labels"])
        stream.rows, stream.dated = state["rows"], state["dated"]
        stream.activity = Activity.from_state(state["activity"])
        stream.scores = Scores.from_state(state["scores"])
        stream.ledger = Ledger.from_state(state["ledger"])
        for index in range(len(stream._sets)):
            stream._sets[index] = Labels.from_state(state["labels"][index])
            stream._sweep_at[index] = state["sweep_at"][index]
        for name, spelling in zip(schema.columns, state["spellings"], strict=True):
            stream._spellings[name] = Spelling(**spelling)
        if stream.slicer:
            stream.slicer.restore(state["slices"])
        return stream

    def __repr__(self) -> str:
        modes = " x ".join(f"{n:,} {name}" for n, name in zip(self.shape, self.modes, strict=True))
        return f"<Stream: {self.rows:,} rows, {modes}, in a {type(self.model).__name__}>"
