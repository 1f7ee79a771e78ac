"""Whole numbers, floats and byte strings in a row, and the coded arrays built from them."""

import math
import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import ArchiveError


def pack(*fields: int | float | bytes) -> bytes:
    """An int as LEB128, a float as little-endian float64, bytes after their length."""
    out = bytearray()
    for field in fields:
        if isinstance(field, float):
            out += struct.pack("<d", field)
            continue
        number = len(field) if isinstance(field, bytes) else int(field)
        while number > 127:
            out.append(number & 127 | 128)
            number >>= 7
        out.append(number)
        if isinstance(field, bytes):
            out += field
    return bytes(out)


def damaged(cause: str) -> ArchiveError:
    return ArchiveError(f"a segment is damaged: {cause}")


class Reader:
    """Reads what `pack` wrote."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise damaged("it ends early")
        return bytes(self._data[start : self._at])

    def whole(self, most: int) -> int:
        number = 0
        for shift in range(0, 64, 7):
            byte = self._take(1)[0]
            number |= (byte & 127) << shift
            if byte < 128:
                break
        if number > most:
            raise damaged(f"it has {number} where at most {most} can be")
        return number

    def real(self) -> float:
        (value,) = struct.unpack("<d", self._take(8))
        if not math.isfinite(value):
            raise damaged(f"it has {value} for a number")
        return float(value)

    def blob(self) -> bytes:
        return self._take(self.whole(len(self._data)))


def inflate(data: bytes, size: int) -> NDArray[np.uint8]:
    """The `size` bytes that raw deflate `data` holds."""
    try:
        raw = zlib.decompressobj(-15).decompress(data, size + 1)
    except zlib.error as error:
        raise damaged(str(error)) from None
    if len(raw) != size:
        raise damaged(f"a part holds {len(raw)} bytes, not {size}")
    return np.frombuffer(raw, np.uint8)


def encode_exact(block: NDArray[Any]) -> bytes:
    """Each snapshot's bit patterns less the last one's, zigzagged, in byte planes, deflated."""
    width = block.dtype.itemsize
    bits = np.ascontiguousarray(block, block.dtype.newbyteorder("<")).view(f"<i{width}")
    changes = bits.copy()
    changes[1:] -= bits[:-1]
    changes = (changes << 1) ^ (changes >> (8 * width - 1))
    planes = changes.astype(bits.dtype, copy=False).view(np.uint8).reshape(-1, width).T
    return zlib.compress(planes.tobytes(), 1, -15)


def decode_exact(data: bytes, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    width = dtype.itemsize
    planes = inflate(data, math.prod(shape) * width).reshape(width, -1)
    zigzag = np.ascontiguousarray(planes.T).view(f"<u{width}").reshape(shape)
    bits = np.cumsum((zigzag >> 1) ^ -(zigzag & 1), axis=0, dtype=f"u{width}")
    return bits.view(dtype)
