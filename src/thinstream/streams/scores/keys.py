"""Labels and cells as 64-bit keys, so that scores need no ids and outlast forgotten ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from thinstream.compiling import kernel
from thinstream.formats.buffers import spelled, text_parts
from thinstream.streams.scores.layout import Keys

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def hash_labels(chunks: Sequence[pa.Array]) -> Keys:
    """A key for each row's label. As in `Labels`, 7 and "7" are one."""
    parts = [np.empty(0, np.uint64)]
    for text, positions in map(spelled, filter(len, chunks)):
        keys = _hash_texts(*text_parts(text))
        parts.append(keys if positions is None else keys.take(positions))
    return np.concatenate(parts)


@kernel(inline=True, inner=True)
def _mixed(key: Any, part: Any) -> Any:
    key = (key ^ np.uint64(part)) * _ODD
    return key ^ key >> _HALF


@kernel()
def _hash_texts(offsets: NDArray[np.int64], data: NDArray[np.uint8]) -> Keys:
    """A 64-bit key for each string, which is the same in every process."""
    keys = np.empty(len(offsets) - 1, np.uint64)
    for row in range(len(keys)):
        key = word = np.uint64(offsets[row + 1] - offsets[row])
        for at in range(offsets[row], offsets[row + 1]):
            word = word << np.uint64(8) | np.uint64(data[np.uint64(at)])
            if (at - offsets[row]) & 7 == 6:
                key, word = _mixed(key, word), np.uint64(0)
        keys[row] = _mixed(_mixed(key, word), 0)
    return keys


@kernel()
def subject_keys(labels: Keys) -> Keys:
    """From (order, n) hashed labels, (n, order + 2) keys: the cell, its labels, and its mirror.

    The mirror has the first two labels exchanged, as a reply does.
    """
    order, count = labels.shape
    keys = np.empty((count, order + 2), np.uint64)
    for row in range(count):
        cell = mirror = _ODD
        for mode in range(order):
            keys[row, mode + 1] = _mixed(labels[mode, row], mode)
            cell = _mixed(cell, labels[mode, row])
            mirror = _mixed(mirror, labels[1 - mode if mode < 2 <= order else mode, row])
        keys[row, 0], keys[row, order + 1] = cell, mirror
    return keys
