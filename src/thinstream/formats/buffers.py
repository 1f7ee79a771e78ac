"""Arrow arrays to and from NumPy, by way of their buffers.

`pyarrow.array` and `to_numpy` import pandas wherever it is installed, which takes longer than
reading a few million rows. So do Arrow's compute functions when given a Python scalar.
"""

import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

TEXT = pa.large_string()

_INT64, _BYTE = np.dtype(np.int64), np.dtype(np.uint8)
_NUMBERS = map(np.dtype, "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split())  # noqa: SIM905
_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in _NUMBERS}
_DTYPES |= dict.fromkeys([pa.timestamp("s").id, pa.duration("s").id], _INT64)


def one_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The chunks of `array` joined, with no copy if there is just one."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks > 1:
        return array.combine_chunks()
    return array.chunk(0) if array.num_chunks else pa.nulls(0, array.type)


def to_numpy(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Numbers, ticks of time or booleans without nulls, read-only and not copied where possible."""
    array = one_array(array)
    if (dtype := _DTYPES.get(array.type.id)) is None:
        return to_numpy(array.cast(pa.uint8())).view(np.bool_)
    return _view(array.buffers()[1], dtype, array.offset, len(array))


def to_arrow(values: NDArray[Any]) -> pa.Array:
    """A vector of integers, floats or booleans."""
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    buffer = pa.py_buffer(np.ascontiguousarray(data))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def text_parts(text: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Read-only `offsets` and `data`, such that value i is `data[offsets[i]:offsets[i + 1]]`."""
    _, offsets, data = text.buffers()
    if len(text) == 0:
        offsets, text = pa.py_buffer(bytes(8)), text_array([])
    ends = _view(offsets, _INT64, text.offset, len(text) + 1)
    return ends, _view(data, _BYTE, 0, int(ends[-1]))


def text_from_parts(offsets: NDArray[np.int64], data: NDArray[np.uint8] | bytes) -> pa.Array:
    """The inverse of `text_parts`. It shares their memory."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(TEXT, len(offsets) - 1, buffers)


def text_array(values: Iterable[str]) -> pa.Array:
    """An array of a few strings."""
    encoded = [value.encode() for value in values]
    return text_from_parts(np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded))


def text_bytes(text: pa.Array) -> bytes:
    """All the values, run together."""
    offsets, data = text_parts(text)
    return data[offsets[0] :].tobytes()


def distinct(array: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """Values, and for each row of an array without nulls, the position of its value."""
    array = array.dictionary_encode()
    return array.dictionary, to_numpy(array.indices)


def coded(positions: pa.Array, values: pa.Array) -> pa.Array:
    """The column whose rows are these positions in `values`."""
    return pa.DictionaryArray.from_arrays(positions, values, safe=False)


def spelled(column: pa.Array) -> tuple[pa.Array, NDArray[np.int32] | None]:
    """A column of labels as text, and if it is coded, each row's position in that text."""
    if len(column) > 1000 and pa.types.is_integer(column.type):  # spell a number only once
        column = column.dictionary_encode()
    positions = None
    if pa.types.is_dictionary(column.type):
        column, positions = column.dictionary, to_numpy(column.indices)
    return column if column.type == TEXT else column.cast(TEXT), positions


def relabelled(column: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """`change(column)`, which for a coded column works on its distinct values alone."""
    if pa.types.is_dictionary(column.type):
        return coded(column.indices, change(column.dictionary))
    return change(column)


def with_default(default: str, text: pa.Array) -> pa.Array:
    """`default` in place of each empty value."""
    if text.type != TEXT:
        return text
    return pc.if_else(pc.binary_length(text).cast(pa.bool_()), text, text_array([default])[0])


def trimmed(column: pa.Array) -> pa.Array:
    """Without spaces around a value, and with each accent in its one composed form."""
    if pa.types.is_dictionary(column.type):
        return relabelled(column, trimmed)
    if column.type != TEXT:
        return column
    data = text_parts(column)[1]
    if data.view(np.int8).min(initial=127) > ord(" "):  # ASCII without a space
        return column
    if data.max() < 128:
        return pc.ascii_trim_whitespace(column)
    if not unicodedata.is_normalized("NFC", text_bytes(column).decode()):
        column = text_array(unicodedata.normalize("NFC", value) for value in column.to_pylist())
    return pc.utf8_trim_whitespace(column)


def looked_up(text: pa.Array, meaning: Callable[[str], float]) -> NDArray[np.float64]:
    """`meaning` of every row of a column that has few distinct values."""
    values, positions = distinct(text)
    return np.array([meaning(value) for value in values.to_pylist()], np.float64)[positions]


def _view(buffer: Any, dtype: np.dtype[Any], start: int, count: int) -> NDArray[Any]:
    memory = memoryview(buffer if count else b"").toreadonly()
    return np.frombuffer(memory, dtype, count, start * dtype.itemsize if count else 0)
