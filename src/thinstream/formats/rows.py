"""Columns, from a file or from memory, as labelled events."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, text_parts, to_arrow, to_numpy
from thinstream.formats.dates import Times
from thinstream.formats.numbers import read_numbers
from thinstream.formats.schema import Schema, shortened
from thinstream.formats.spelling import Ambiguous, Spelling, Witnesses
from thinstream.formats.times import (
    YEAR_1985,
    bin_numbers,
    derived_labels,
    derived_numbers,
    in_seconds,
    read_times,
)

_LARGEST_WEIGHT = 1e200
_IN_RANGE = f"within the limit of {_LARGEST_WEIGHT:g}"
_DOMAINS: dict[str, tuple[str, Callable[[NDArray[np.float64]], NDArray[np.bool_]]]] = {
    "real": ("a finite number", np.isfinite),
    "nonnegative": ("0 or more, as the loss requires", lambda weights: weights >= 0),
    "positive": ("above 0, as the loss requires", lambda weights: weights > 0),
    "binary": ("0 or 1, as the loss requires", lambda weights: (weights == 0) | (weights == 1)),
}


class Rows(NamedTuple):
    """Events that are fit for a model once their labels have ids.

    The table has a column of text or integers for each mode, named "0", "1", ..., and where the
    schema calls for them the numbers "time", "slice" and "weight", and for scores, "row". It
    holds no nulls.
    """

    table: pa.Table
    dated: bool = False  # "time" is in seconds since 1970

    @property
    def size(self) -> int:
        return int(self.table.num_rows)

    def labels(self, mode: int) -> list[pa.Array]:
        return list(self.table.column(str(mode)).iterchunks())

    def numbers(self, name: str) -> NDArray[Any] | None:
        index = self.table.schema.get_field_index(name)
        return to_numpy(self.table.column(index)) if index >= 0 else None

    def part(self, start: int, stop: int | None = None) -> Rows:
        return Rows(self.table[start:stop], self.dated)

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        tables = [part.table for part in parts if part.size] or [parts[0].table]
        if len({table.num_columns for table in tables}) > 1:  # a tensor has weights unasked
            tables = list(map(_weighted, tables))
        return cls(pa.concat_tables(tables), any(part.dated for part in parts))


def _weighted(table: pa.Table) -> pa.Table:
    if "weight" not in table.column_names:
        table = table.append_column("weight", to_arrow(np.ones(table.num_rows)))
    return table.select(sorted(table.column_names))


class Fault(NamedTuple):
    """Why a row is no event."""

    row: int
    column: str
    reason: str


class Unsettled(InputError):
    """A column that could be read two ways. No row is at fault, so none can be set aside."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.reason)
        self.fault = fault


def to_rows(
    columns: Mapping[str, pa.Array],
    schema: Schema,
    spellings: Mapping[str, Spelling],
    witnesses: Callable[[str], Witnesses] = lambda name: Witnesses(),
    labels: Mapping[str, pa.Array] | None = None,
) -> tuple[Rows, Iterator[Fault]]:
    """The good rows of `columns`, which hold no nulls, and a fault for each other row, in order.

    `labels` has the label columns as text or integers, where `columns` has them otherwise.
    """
    checks: list[tuple[str, str, NDArray[np.bool_]]] = []

    def checked(name: str, kind: str, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        if not (finite := np.isfinite(numbers)).all():
            checks.append((name, kind, ~finite))
        return numbers

    times, weights = _parse(columns, schema, spellings, witnesses)
    as_time = f"a time in the format {schema.time_format}" if schema.time_format else "a time"
    events = {}
    for index, (name, part) in enumerate(schema.parsed_modes):
        if part is None:
            events[str(index)] = (labels or columns)[name]
            if (empty := _empty(events[str(index)])) is not None:
                checks.append((name, "a label", empty))
        else:
            numbers = checked(name, as_time, derived_numbers(times[name], part))
            events[str(index)] = derived_labels(numbers, part, times[name].dated)
    dated = False
    if schema.time:
        clock, step = times[schema.time], schema.step
        dated = clock.dated
        if schema.clock_has_units:
            clock = in_seconds(clock)
            dated |= bool((clock.values > YEAR_1985).any())
        events["time"] = to_arrow(checked(schema.time, as_time, clock.values))
        if step:
            slices = checked(schema.time, as_time, bin_numbers(clock, step))
            events["slice"] = to_arrow(np.nan_to_num(slices).astype(np.int64))
    if schema.weight and weights is not None:
        events["weight"] = to_arrow(checked(schema.weight, "a finite number", weights))
        if len(weights) and not max(weights.max(), -weights.min()) <= _LARGEST_WEIGHT:
            checks.append((schema.weight, _IN_RANGE, np.abs(weights) > _LARGEST_WEIGHT))
        kind, allowed = _DOMAINS[schema.domain]
        if not (fits := allowed(weights)).all():
            checks.append((schema.weight, kind, ~fits))
    table = pa.Table.from_arrays(list(events.values()), list(events))
    if not checks:
        return Rows(table, dated), iter(())
    bad = np.logical_or.reduce([mask for _, _, mask in checks])
    return Rows(table.filter(to_arrow(~bad)), dated), _faults(columns, checks, bad, spellings)


def _parse(
    columns: Mapping[str, pa.Array],
    schema: Schema,
    spellings: Mapping[str, Spelling],
    witnesses: Callable[[str], Witnesses],
) -> tuple[dict[str, Times], NDArray[np.float64] | None]:
    """The columns of times, and the weights."""
    derived = {mode.column for mode in schema.parsed_modes if mode.part is not None}
    times, weights, name = {}, None, ""
    try:
        for name in schema.time_columns:
            times[name] = read_times(
                plain(columns[name]),
                schema.time_format,
                spellings[name],
                witnesses(name),
                schema.clock_has_units or name in derived,
            )
        if schema.weight:
            name = schema.weight
            column = plain(columns[name])
            if column.type == TEXT:
                weights = read_numbers(column, spellings[name], witnesses(name))
            else:
                weights = to_numpy(column.cast(pa.float64(), safe=False))
    except Ambiguous as doubt:
        raise Unsettled(Fault(doubt.index, name, doubt.question)) from None
    except pa.ArrowNotImplementedError:
        kind = "numbers" if name == schema.weight else "times"
        raise InputError(f"column {name} holds {columns[name].type}, not {kind}") from None
    return times, weights


def plain(column: pa.Array) -> pa.Array:
    """`column` with a value in every row, in place of a position in a dictionary."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def shown(column: pa.Array, row: int) -> str:
    """One cell as text. Arrow spells times that Python cannot hold."""
    try:
        return column[row : row + 1].cast(TEXT)[0].as_py() or ""
    except pa.ArrowException:
        return str(column.type)


def _empty(labels: pa.Array) -> NDArray[np.bool_] | None:
    """Which labels are empty, or None if none is."""
    coded = pa.types.is_dictionary(labels.type)
    values = labels.dictionary if coded else labels
    if values.type != TEXT:
        return None
    ends = text_parts(values)[0]
    if not np.count_nonzero(empty := ends[1:] == ends[:-1]):
        return None
    return empty[to_numpy(labels.indices)] if coded else empty


def _faults(
    columns: Mapping[str, pa.Array],
    checks: list[tuple[str, str, NDArray[np.bool_]]],
    bad: NDArray[np.bool_],
    spellings: Mapping[str, Spelling],
) -> Iterator[Fault]:
    for row in np.flatnonzero(bad).tolist():
        name, kind = next((name, kind) for name, kind, mask in checks if mask[row])
        value = shown(columns[name], row)
        reason = f"{shortened(value)!r} is not {kind}" if value else "the cell is empty"
        if not value and kind in ("a label", "a finite number"):
            reason += " (--missing LABEL takes such cells)"
        elif value and (day_first := spellings[name].day_first) is not None:
            reason += f" (this column has the {'day' if day_first else 'month'} first)"
        elif value and kind == "a time":
            reason += " (for another spelling, give --time-format)"
        yield Fault(row, name, reason)
