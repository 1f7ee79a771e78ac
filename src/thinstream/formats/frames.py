"""The columns of a pandas, Polars or Arrow table, or of a dict, as Arrow arrays."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, one_array, text_array, to_numpy
from thinstream.formats.rows import Rows, Unsettled, to_rows
from thinstream.formats.schema import Schema, find_columns
from thinstream.formats.spelling import Spelling

_OTHER_TEXT = (pa.string(), pa.string_view(), pa.null())


def table_rows(
    table: Any, schema: Schema, spellings: Mapping[str, Spelling]
) -> tuple[Rows, dict[str, Spelling]]:
    """All of `table` as events, and what `spellings` become once it has been read."""
    columns = table_columns(table, schema.columns)
    labels = {name: as_labels(name, columns[name]) for name in schema.label_columns}
    spellings = {name: Spelling(**vars(spelling)) for name, spelling in spellings.items()}
    try:
        rows, faults = to_rows(columns, schema, spellings, labels=labels)
    except Unsettled as doubt:
        faults = iter([doubt.fault])
    for row, name, reason in faults:
        # The reasons speak of the command's options.
        reason = re.sub(r"--decimal .*", "the column as numbers", reason)
        reason = reason.partition(" (--missing")[0]
        raise InputError(f"row {row}, column {name}: {reason.replace('--time-', 'time_')}")
    return rows, spellings


def table_columns(table: Any, wanted: Sequence[str]) -> dict[str, pa.Array]:
    """The wanted columns alone, so that the others may hold anything. Nulls are refused."""
    kind = type(table)  # to ask a pandas table itself for an attribute is slow
    if isinstance(table, Mapping):
        names = list(table)
    elif not hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "dtype"):
        raise InputError(
            "a Stream takes a pandas, Polars or Arrow table, or a dict of columns, "
            f"not a {kind.__name__}"
        )
    elif hasattr(kind, "dtypes"):  # pandas and Polars
        names = list(table.columns)
    else:
        table = table if kind in (pa.Table, pa.RecordBatch) else pa.table(table)
        names = table.column_names
    positions = find_columns(wanted, [str(name) for name in names], "the table")
    columns = {
        name: arrow_column(name, table[names[position]])
        for name, position in zip(wanted, positions, strict=True)
    }
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"the columns must have one length, but {lengths}")
    return columns


def arrow_column(name: str, values: Any) -> pa.Array:
    """One array, with text of any kind as `TEXT`. Nulls, and NaN from pandas, are refused."""
    try:
        if isinstance(values, str | bytes):
            raise TypeError("it is one string")
        if hasattr(type(values), "to_arrow"):  # Polars
            values = values.to_arrow()
        elif hasattr(type(values), "array") and hasattr(held := values.array, "__arrow_array__"):
            values = held.__arrow_array__()  # what `pa.array` does for pandas, after slow checks
        elif type(values) is list and 0 < len(values) < 100 and set(map(type, values)) == {str}:
            values = text_array(values)  # which spares the import of pandas
        elif not isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.array(values, from_pandas=True)
        column = simplified(values)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"column {name} must be a sequence of one type: {error}") from None
    if column.null_count:
        row = np.argmax(to_numpy(column.is_null()))
        raise InputError(f"row {row}, column {name}: the value is missing")
    return column


def simplified(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if values.type in _OTHER_TEXT:
        values = values.cast(TEXT)
    values = one_array(values)
    if not pa.types.is_dictionary(values.type):
        return values
    # Categories stay coded where they are text and fewer than the rows.
    if len(values.dictionary) > len(values) and values.type.value_type != pa.string_view():
        return simplified(values.dictionary_decode())
    categories = simplified(values.dictionary)
    if categories.type != TEXT or categories.null_count:
        return categories.take(values.indices)
    return pa.DictionaryArray.from_arrays(values.indices.cast(pa.int32()), categories)


def as_labels(name: str, column: pa.Array) -> pa.Array:
    """Text or integers. Whole floats, which pandas makes of integers, are integers."""
    kind = column.type
    if kind == TEXT or pa.types.is_integer(kind) or pa.types.is_dictionary(kind):
        return column
    if pa.types.is_floating(kind):
        numbers = to_numpy(column)
        if not (finite := np.isfinite(numbers)).all():
            row = int(np.argmin(finite))
            raise InputError(f"row {row}, column {name}: {numbers[row]} is not a label")
        if (np.abs(numbers) <= 2**53).all() and (numbers == np.floor(numbers)).all():
            return column.cast(pa.int64())
    try:
        return column.cast(TEXT)
    except pa.ArrowException:
        raise InputError(f"column {name} holds {kind}, which cannot be labels") from None
