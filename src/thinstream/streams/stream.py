"""A model whose ids have labels, fed from tables and files."""

import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from thinstream import settings
from thinstream.algebra import Events, Outer
from thinstream.algebra.arrays import Floats
from thinstream.algebra.results import SVD
from thinstream.errors import InputError
from thinstream.formats.ahead import reading_ahead
from thinstream.formats.buffers import text_array, to_arrow
from thinstream.formats.events import EventFiles, Path, bad_rows_file, in_batches
from thinstream.formats.frames import arrow_column, as_labels, table_rows
from thinstream.formats.layout import TextOptions
from thinstream.formats.ordering import in_slice_order
from thinstream.formats.rows import Rows
from thinstream.formats.schema import Schema, find_columns
from thinstream.formats.spelling import Spelling
from thinstream.streams.hashing import Numbers
from thinstream.streams.labels import Labels
from thinstream.streams.slices import Slicer

Label = str | int

_LEAST_BATCH, _LARGEST_BATCH = 1 << 17, 1 << 22  # rows
_FIRST_SWEEP = 4096  # labels in a mode
_SWEEP_GROWTH = 1.25  # a sweep costs O(labels + cells), so it waits for this much growth


class Member(NamedTuple):
    """A label and its entry in a component, whose entries have a norm of 1."""

    label: Label
    loading: float


class Stream:
    """Turns the rows of tables into events for `model`, which must be empty.

    `modes` names a column for each of the model's modes. "when:hour", "when:weekday", "when:month"
    and "when:1h" derive one from a column of times. `weight` names each row's value, 1 by default.
    With `shared_labels` the first two modes have one set of ids, as a graph needs.

    `time` names the clock. Dates count in seconds, so that is the unit of the model's half-life.
    Numbers count as they are, unless `epoch` says that they are Unix times, in seconds or any
    thousandth of them. Text is read by the strptime pattern `time_format`, or in any common
    spelling. A `StreamingCP` takes a slice for each length `every` of time, or without it, for
    each update.

    Under decay, labels of which the model retains nothing are forgotten, and their ids reused.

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
    ) -> None:
        if isinstance(modes, str) or not isinstance(modes, Iterable):
            raise InputError(f"modes must be a list of column names, not {modes!r}")
        schema = Schema(tuple(modes), time, weight, every, time_format, epoch)
        self._attach(model, schema, bool(shared_labels))
        if len(model) if self.slicer else any(model.shape):
            raise InputError("the model already has ids, which have no labels; give an empty one")

    def _attach(self, model: Any, schema: Schema, shared_labels: bool) -> None:
        order = len(schema.modes)
        self.slicer = None
        if hasattr(model, "loss"):
            if schema.time and not schema.step:
                raise InputError("a StreamingCP with a time column needs every, such as '1d'")
            schema = replace(schema, domain=model.loss.domain)
            self.slicer = Slicer(model, order, schema.step)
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
        self.dated = False  # whether the clock counts seconds since 1970
        # Mode m has the labels `_sets[_set_of[m]]`.
        self._set_of = [max(mode - shared_labels, 0) for mode in range(order)]
        self._sets = [Labels() for _ in range(order - shared_labels)]
        self._sweep_at = [_FIRST_SWEEP] * len(self._sets)
        self._spellings = {name: Spelling() for name in schema.columns}

    @property
    def modes(self) -> tuple[str, ...]:
        return self.schema.modes

    @property
    def shape(self) -> tuple[int, ...]:
        """How many labels each mode has."""
        return tuple(len(self._sets[index]) for index in self._set_of)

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
        header: bool | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        bad_rows: Path | None = None,
    ) -> Self:
        """Add the rows of CSV or TSV files, in bounded memory. The options are the command's.

        A bad row goes to the file `bad_rows`, or else stops the reading, when `rows` says how many
        the model has taken.
        """
        paths = [paths] if isinstance(paths, str | os.PathLike) else paths
        options = TextOptions(header, separator, encoding, decimal)
        files = EventFiles(
            paths, self.schema, options, None if self.slicer else self.model.half_life
        )
        with ExitStack() as stack:
            if bad_rows:
                files.on_bad_row = stack.enter_context(bad_rows_file(bad_rows, paths))
            return self.feed(stack.enter_context(reading_ahead(files)))

    def feed(self, parts: Iterable[Rows]) -> Self:
        """The one loop: batch, encode and update, until the reader of `parts` runs out."""
        if self.slicer and not self.schema.step:
            raise InputError("a StreamingCP reads files only with time and every")
        for batch in in_slice_order(parts) if self.slicer else in_batches(parts, self._batch_size):
            self._add(batch)
        return self

    def _batch_size(self) -> int:
        """A batch can set off a refresh of all the cells, so it grows with them to stay linear."""
        # Under decay a batch's labels and cells can outnumber the model's, and set the memory.
        least = _LEAST_BATCH if self.model.half_life else 4 * _LEAST_BATCH
        return min(max(self.model.cells, least), _LARGEST_BATCH)

    def flush(self) -> Self:
        """Give a StreamingCP its latest slice, which otherwise waits for a later row."""
        if self.slicer:
            self.slicer.flush(self.dated)
        return self

    def refresh(self) -> Self:
        """End the input: close the open slice, or have the model converge."""
        if self.slicer:
            return self.flush()
        self.model.refresh()
        return self

    def _add(self, rows: Rows) -> None:
        if not rows.size and not (self.slicer and not self.schema.step):
            return
        marks = [labels.mark() for labels in self._sets]
        weights, slices = rows.numbers("weight"), rows.numbers("slice")
        try:
            coords = np.empty((rows.size, len(self.modes)), np.int64)
            for index, labels in enumerate(self._sets):
                modes = self._modes_of(index)
                entries = labels.entries([c for mode in modes for c in rows.labels(mode)], add=True)
                if slices is not None:
                    labels.sort_new(marks[index], entries, np.tile(slices, len(modes)))
                for mode, part in zip(modes, entries.reshape(len(modes), -1), strict=True):
                    coords[:, mode] = labels.ids.take(part)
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
        if not self.slicer:
            self._keep_square()
            for index, labels in enumerate(self._sets):
                if self.model.half_life is not None and len(labels) >= self._sweep_at[index]:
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
        faded = np.logical_and.reduce([self.model.faded(mode) for mode in modes])
        doomed = np.isin(labels.ids, np.flatnonzero(faded), kind="table")
        if doomed.any():
            for mode in modes:
                self.model.forget(mode, labels.ids[doomed])
            labels.forget(doomed)
        self._sweep_at[index] = max(_FIRST_SWEEP, int(_SWEEP_GROWTH * len(labels)))

    # Labels out

    def labels(self, mode: int | str) -> list[Label | None]:
        """The label of each id of `mode`, which is a row of its factor. A free id has None."""
        mode = self._mode(mode)
        labels = self._sets[self._set_of[mode]]
        size = max(labels.ids.max(initial=-1) + 1, self._model_shape()[mode])
        by_id = np.full(size, None)
        by_id[labels.ids] = labels.at(np.arange(len(labels))).to_pylist()
        return list(by_id)

    def ids(self, mode: int | str, labels: Any) -> Numbers:
        """The id of each of `labels` in `mode`, or -1."""
        return self._ids(self._mode(mode), [as_labels("labels", arrow_column("labels", labels))])

    def predict(self, table: Any) -> Floats:
        """The model at each row's labels, and 0 at a new one. A StreamingCP's latest slice."""
        schema = Schema(self.modes, time_format=self.schema.time_format)
        rows, _ = table_rows(table, schema, self._spellings)
        modes = range(len(self.modes))
        coords = np.column_stack([self._ids(mode, rows.labels(mode)) for mode in modes])
        known = ((coords >= 0) & (coords < self._model_shape())).all(axis=1)
        values = np.zeros(rows.size)
        if known.any():
            values[known] = self.model.predict(coords[known])
        return values

    def factor(self, mode: int | str) -> pa.Table:
        """An Arrow table of `mode`'s labels and of their loadings: component_1, component_2, ...

        For a StreamingCP, the time column's name, or the next number, gives the slices.
        """
        factors = self._factors()
        if self.slicer and mode in (self.schema.time or "slice", len(self.modes)):
            name, labels, rows = self.schema.time or "slice", text_array(self.slices()), factors[-1]
        else:
            mode = self._mode(mode)
            entries, rows = self._loadings(mode, factors[mode])
            name, labels = self.modes[mode], self._sets[self._set_of[mode]].at(entries)
        names = [name, *(f"component_{k + 1}" for k in range(rows.shape[1]))]
        return pa.Table.from_arrays([labels, *map(to_arrow, rows.T)], names)

    def strongest(self, count: int = 5) -> dict[str, list[list[Member]]]:
        """For each mode and each of its components, the `count` labels of largest magnitude."""
        count = settings.whole_number("count", count)
        members: dict[str, list[list[Member]]] = {name: [] for name in self.modes}
        for mode, (name, factor) in enumerate(zip(self.modes, self._factors(), strict=False)):
            entries, rows = self._loadings(mode, factor)
            for column in rows.T:
                sizes = -np.abs(column)
                top = np.argpartition(sizes, min(count, len(sizes)) - 1)[:count]
                top = top[np.lexsort((top, sizes[top]))]
                labels = self._sets[self._set_of[mode]].at(entries[top]).to_pylist()
                members[name].append(list(map(Member, labels, column[top].tolist())))
        return members

    def slices(self) -> list[str]:
        """When each row of a StreamingCP's time factor begins."""
        if self.slicer is None:
            raise InputError("only a stream with a StreamingCP has slices")
        count = len(self._factors()[-1]) if len(self.model) else 0
        end = len(self.model) if self.slicer.next is None else self.slicer.next
        return self.slicer.names(np.arange(end - count, end), self.dated)

    def _mode(self, mode: int | str) -> int:
        if isinstance(mode, str):
            return find_columns([mode], self.modes, "the stream")[0]
        return settings.whole_number("mode", mode, 0, len(self.modes) - 1)

    def _model_shape(self) -> tuple[int, ...]:
        return tuple(self.model.shape or (0,) * len(self.modes))

    def _ids(self, mode: int, chunks: list[pa.Array]) -> Numbers:
        labels = self._sets[self._set_of[mode]]
        entries = labels.entries(chunks, add=False)
        entries[entries >= 0] = labels.ids[entries[entries >= 0]]
        return entries

    def _factors(self) -> list[Floats]:
        if self.slicer and not len(self.model):
            return [np.empty((0, 0))] * (len(self.modes) + 1)
        result = self.model.result()
        return [result.U, result.Vt.T] if isinstance(result, SVD) else list(result.factors)

    def _loadings(self, mode: int, factor: Floats) -> tuple[Numbers, Floats]:
        """The entries that have a row in `factor`, in the order of their ids, and those rows."""
        ids = self._sets[self._set_of[mode]].ids
        entries = np.argsort(ids, kind="stable")[: np.count_nonzero(ids < len(factor))]
        return entries, factor if len(entries) == len(factor) else factor[ids[entries]]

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
            "slices": self.slicer and self.slicer.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        stream = cls.__new__(cls)
        schema = Schema(**{**state["schema"], "modes": tuple(state["schema"]["modes"])})
        stream._attach(state["model"], schema, state["shared_labels"])
        stream.rows, stream.dated = state["rows"], state["dated"]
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
