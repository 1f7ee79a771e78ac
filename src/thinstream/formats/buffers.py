"""Arrow arrays to and from NumPy, by way of their buffers.

`pyarrow.array` and `to_numpy` import pandas wherever it is installed, which takes longer than
reading a few million rows. So do Arrow's compute functions when given a Python scalar.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TEXT = pa.large_string()


def one_array(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The chunks of `array` joined, with no copy if there is just one."""
    if not isinstance(array, pa.ChunkedArray):
        return array
    if array.num_chunks > 1:
        return array.combine_chunks()
    return array.chunk(0) if array.num_chunks else pa.nulls(0, array.type)


def to_numpy(array: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Integers, floats or booleans without nulls, read-only and not copied where possible."""
    array = one_array(array)
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(np.bool_)
    kind = "f" if pa.types.is_floating(array.type) else str(array.type)[0]
    dtype = np.dtype(f"{kind}{array.type.bit_width // 8}")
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
    ends = _view(offsets, np.dtype(np.int64), text.offset, len(text) + 1)
    return ends, _view(data, np.dtype(np.uint8), 0, int(ends[-1]))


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
    coded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
    return coded.dictionary, to_numpy(coded.indices)


def looked_up(text: pa.Array, meaning: Callable[[str], float]) -> NDArray[np.float64]:
    """`meaning` of every row of a column that has few distinct values."""
    values, positions = distinct(text)
    return np.array([meaning(value) for value in values.to_pylist()], np.float64)[positions]


def _view(buffer: Any, dtype: np.dtype[Any], start: int, count: int) -> NDArray[Any]:
    memory = memoryview(buffer if count else b"").toreadonly()
    return np.frombuffer(memory, dtype, count, start * dtype.itemsize if count else 0)
