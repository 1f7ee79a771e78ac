"""What a run keeps exactly: attributes as JSON, and arrays as deflated differences."""

import math
import re
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields.layout import MOST_ITEM_BYTES, storable

_SMALL = 1 << 20
_TYPE = re.compile(r"[<>|]([biufcSUV]\d+|[Mm]8(\[\d*[A-Za-z]+\])?|O)")


def dtype_to_json(dtype: np.dtype[Any]) -> Any:
    return np.lib.format.dtype_to_descr(dtype)


def dtype_from_json(text: Any, kinds: str = "biufcMmSUVO") -> np.dtype[Any]:
    if not isinstance(text, str):
        dtype = np.dtype([(name, dtype_from_json(t), *map(tuple, rest)) for name, t, *rest in text])
    elif _TYPE.fullmatch(text):
        dtype = np.dtype(text)
    else:
        raise ValueError(f"{text[:20]} is no type")
    if dtype.kind not in kinds or dtype.itemsize > MOST_ITEM_BYTES:
        raise ValueError(f"the type {dtype.str} is out of place")
    if dtype.hasobject and dtype.names is not None:
        raise ValueError("a record holds objects")
    return dtype


def attrs_to_json(attrs: Mapping[Any, Any], owner: str) -> dict[str, Any]:
    """A NumPy value becomes `{dtype: value}`, so that it comes back in its own type."""

    def convert(value: Any, key: str) -> Any:
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes):
            return {"bytes": value.decode("latin-1")}
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind in "biuf" and value.itemsize <= 8:
                return {value.dtype.str: value.tolist()}
            if value.dtype.kind not in "fcMm":  # text
                return convert(value.tolist(), key)
            return {value.dtype.str: np.asarray(value).astype(str).tolist()}
        if isinstance(value, Mapping):
            return {"mapping": attrs_to_json(value, owner)}
        if isinstance(value, list | tuple):
            return [convert(item, key) for item in value]
        if value is None or isinstance(value, int | float):
            return value
        raise InputError(f"the attribute {key} of {owner} is a {type(value).__name__}; give text")

    return {str(key): convert(value, key) for key, value in attrs.items()}


def attrs_from_json(attrs: Mapping[str, Any]) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "bytes":
            return content.encode("latin-1")
        if kind == "mapping":
            return attrs_from_json(content)
        return np.array(content, dtype_from_json(kind, "biufcMm"))[()]

    return {key: convert(value) for key, value in attrs.items()}


def fixed_width(values: NDArray[Any], name: str) -> NDArray[Any]:
    """`values`, with text of varying length padded to one width."""
    if values.dtype.kind not in "OT":
        return values
    items = values.ravel().tolist()
    for kind in (str, bytes):
        if all(isinstance(item, kind) for item in items):
            padded = np.array(items, kind).reshape(values.shape)
            return padded.astype(storable(padded.dtype, name), copy=False)
    raise InputError(f"{name} holds Python objects other than text, which cannot be stored")


def pack(values: NDArray[Any]) -> bytes:
    """Differences along axis 0 of the values' bits, split into byte planes and deflated.

    First or second differences are taken, whichever do better on the leading rows.
    """
    words = np.ascontiguousarray(values).reshape(-1).view(_word(values.dtype))
    rows = words.reshape(len(values) if values.ndim and words.size else 1, -1)
    sample = rows if rows.nbytes <= _SMALL else rows[:64, : _SMALL // 512]
    best = min((_deflated(sample, order) for order in (1, 2)), key=len)
    return best if sample is rows else _deflated(rows, best[0])


def _deflated(rows: NDArray[Any], order: int) -> bytes:
    for _ in range(order):
        rows = np.concatenate([rows[:1], np.diff(rows, axis=0)])
    planes = rows.reshape(-1, 1).view(np.uint8).T.tobytes()
    return bytes([order]) + zlib.compress(planes, 6 if len(planes) <= _SMALL else 1, wbits=-15)


def unpack(data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    word, size = _word(dtype), math.prod(shape) * dtype.itemsize
    if not size:
        return np.empty(shape, dtype)
    if data[0] > 2:
        raise ValueError(f"differences of order {data[0]}")
    planes = np.frombuffer(zlib.decompressobj(-15).decompress(data[1:], size), np.uint8)
    rows = (
        planes.reshape(word.itemsize, -1).T.copy().view(word).reshape(shape[0] if shape else 1, -1)
    )
    for _ in range(data[0]):
        np.cumsum(rows, axis=0, dtype=word, out=rows)
    if dtype.kind == "U" and rows.reshape(-1).view(np.uint32).max() > sys.maxunicode:
        raise ValueError("a text has a character that does not exist")
    return rows.reshape(-1).view(dtype).reshape(shape)


def _word(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"<u{math.gcd(dtype.itemsize, 8)}")
