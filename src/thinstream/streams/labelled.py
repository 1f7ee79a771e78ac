"""The half of a Stream that gives a model's results their labels."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from thinstream import settings
from thinstream.algebra.arrays import Floats
from thinstream.algebra.results import SVD
from thinstream.errors import InputError
from thinstream.formats.buffers import text_array, to_arrow
from thinstream.formats.frames import arrow_column, as_labels, table_rows
from thinstream.formats.schema import Schema, find_columns
from thinstream.formats.spelling import Spelling
from thinstream.streams.hashing import Numbers
from thinstream.streams.labels import Labels
from thinstream.streams.slices import Slicer

Label = str | int


class Member(NamedTuple):
    """A label and its entry in a component, whose entries have a norm of 1."""

    label: Label
    loading: float


def core_and_factors(result: Any) -> tuple[Floats, list[Floats]]:
    """Of any result. The core of an SVD or a CP is just its diagonal."""
    core, factors = (result.s, [result.U, result.Vt.T]) if isinstance(result, SVD) else result
    return core, list(factors)


class Labelled:
    """A model and the labels of its ids."""

    model: Any
    schema: Schema
    slicer: Slicer | None
    dated: bool  # whether the clock counts seconds since 1970
    _sets: list[Labels]
    _set_of: list[int]  # mode m has the labels `_sets[_set_of[m]]`
    _spellings: dict[str, Spelling]

    @property
    def modes(self) -> tuple[str, ...]:
        return self.schema.modes

    @property
    def shape(self) -> tuple[int, ...]:
        """How many labels each mode has."""
        return tuple(len(self._sets[index]) for index in self._set_of)

    def labels(self, mode: int | str) -> list[Label | None]:
        """The label of each id of `mode`, which is a row of its factor. A free id has None."""
        mode = self._mode(mode)
        labels = self._sets[self._set_of[mode]]
        size = max(int(labels.ids.max(initial=-1)) + 1, self._model_shape()[mode])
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
        sliced = self.slicer and mode in (self.schema.time or "slice", len(self.modes))
        mode = len(self.modes) if sliced else self._mode(mode)
        name, labels, rows = self._labelled(mode, self._factors()[mode])
        names = [name, *(f"component_{k + 1}" for k in range(rows.shape[1]))]
        return pa.Table.from_arrays([labels, *map(to_arrow, rows.T)], names)

    def strongest(self, count: int = 5) -> dict[str, list[list[Member]]]:
        """For each mode and each of its components, the `count` labels of largest magnitude."""
        return self._strongest(self._factors(), settings.whole_number("count", count))

    def _strongest(self, factors: list[Floats], count: int) -> dict[str, list[list[Member]]]:
        members: dict[str, list[list[Member]]] = {name: [] for name in self.modes}
        for mode, (name, factor) in enumerate(zip(self.modes, factors, strict=False)):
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
        numbers = self._slice_numbers()
        return self.slicer.names(numbers, self.dated) if self.slicer else []

    def _slice_numbers(self) -> Numbers:
        if self.slicer is None:
            raise InputError("only a stream with a StreamingCP has slices")
        end = len(self.model) if self.slicer.next is None else self.slicer.next
        return np.arange(end - len(self._factors()[-1]), end)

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
        return core_and_factors(self.model.result())[1]

    def _labelled(self, mode: int, factor: Floats) -> tuple[str, pa.Array, Floats]:
        """The mode's name, and its labels beside their rows of `factor`."""
        if mode == len(self.modes):
            return self.schema.time or "slice", text_array(self.slices()), factor
        entries, rows = self._loadings(mode, factor)
        return self.modes[mode], self._sets[self._set_of[mode]].at(entries), rows

    def _loadings(self, mode: int, factor: Floats) -> tuple[Numbers, Floats]:
        """The entries that have a row in `factor`, in the order of their ids, and those rows."""
        ids = self._sets[self._set_of[mode]].ids
        entries = np.argsort(ids, kind="stable")[: np.count_nonzero(ids < len(factor))]
        return entries, factor if len(entries) == len(factor) else factor[ids[entries]]
