"""One variable's consecutive snapshots, to bytes and back. This version stores them exactly."""

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from thinstream.algebra.arrays import Array, to_host
from thinstream.errors import InputError

SEGMENT_MEMORY = 192_000_000


class EncodedSegment(NamedTuple):
    data: bytes
    steps: int
    ranks: tuple[int, ...]
    count: int  # type: ignore[assignment]
    mean: float
    std: float
    rms_error: float


class SegmentEncoder:
    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        tol: float,
        relative_to: str = "spread",
        max_error: float | None = None,
        memory: int = SEGMENT_MEMORY,
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._capacity = max(1, min(512, memory // max(1, 4 * math.prod(shape))))
        self._held: list[NDArray[Any]] = []

    def __len__(self) -> int:
        return len(self._held)

    def append(self, snapshot: Array) -> None:
        values = np.array(to_host(snapshot), self.dtype)
        if values.shape != self.shape:
            raise InputError(f"the snapshot has shape {values.shape}, not {self.shape}")
        if np.isinf(values).any():
            raise InputError("the snapshot holds an infinity")
        self._held.append(values)

    def undo(self) -> None:
        self._held.pop()

    def is_full(self) -> bool:
        return len(self) >= self._capacity

    def clear(self) -> None:
        self._held = []

    def finish(self) -> EncodedSegment:
        values = np.stack(self._held)
        valid = values[~np.isnan(values)].astype(float)
        mean, std = (float(valid.mean()), float(valid.std())) if valid.size else (0.0, 0.0)
        data = zlib.compress(values.tobytes(), 1)
        return EncodedSegment(data, len(self), (), valid.size, mean, std, 0.0)


def decode(
    data: bytes, shape: Sequence[int], dtype: DTypeLike, box: Sequence[slice] = ()
) -> NDArray[Any]:
    return np.frombuffer(zlib.decompress(data), dtype).reshape(shape)[tuple(box)].copy()


def decode_blocks(
    data: bytes, shape: Sequence[int], dtype: DTypeLike, box: Sequence[slice] = ()
) -> Iterator[NDArray[Any]]:
    yield decode(data, shape, dtype, box)
