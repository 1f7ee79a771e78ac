"""Which cells are missing, stored exactly. A mask that does not change is stored once."""

import math
import zlib

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, beside, namespace, to_host
from thinstream.compression.layout import index
from thinstream.compression.wire import Reader, damaged, inflate, pack


def encode(missing: Array | None, steps: int) -> bytes:
    """One record for `steps` snapshots, of which None misses nothing. Records can be joined."""
    if missing is None:
        return pack(steps, b"")
    xp = namespace(missing)
    rows = xp.reshape(missing, (steps, -1))
    changed = np.r_[True, to_host(xp.any(rows[1:, :] != rows[:-1, :], axis=1))]
    distinct = to_host(xp.take(rows, beside(rows, np.flatnonzero(changed)), axis=0))
    edges = distinct.copy()  # a shore is shorter than the land behind it
    edges[:, 1:] ^= distinct[:, :-1]
    flags, masks = np.packbits(changed).tobytes(), np.packbits(edges, axis=1).tobytes()
    return pack(steps, pack(len(edges), zlib.compress(flags + masks, 6, -15)))


class Masks:
    """The masks of joined records, for snapshots of `shape[1:]`."""

    def __init__(self, data: bytes, shape: tuple[int, ...]) -> None:
        self._shape, self._records, start = shape[1:], [], 0
        reader = Reader(data)
        while reader:
            steps, record = reader.whole(shape[0] - start), reader.blob()
            if record:
                self._records.append((range(start, start + steps), record))
            start += steps

    def __bool__(self) -> bool:
        return bool(self._records)

    def blank(self, block: NDArray[np.floating], box: list[range]) -> None:
        """Write NaN to the missing cells of `block`, which holds the cells in `box`."""
        cells = math.prod(self._shape)
        crop = index(box[1:])
        for steps, record in self._records:
            wanted = [(row, t - steps.start) for row, t in enumerate(box[0]) if t in steps]
            if not wanted:
                continue
            reader, width, flags = Reader(record), -(-cells // 8), -(-len(steps) // 8)
            count = reader.whole(len(steps))
            raw = inflate(reader.blob(), flags + count * width)
            which = np.cumsum(np.unpackbits(raw[:flags], count=len(steps)), dtype=np.int64) - 1
            if which[0] != 0 or which[-1] != count - 1:
                raise damaged("its mask does not fit its values")
            rows, times = np.array(wanted).T
            needed, inverse = np.unique(which[times], return_inverse=True)
            edges = np.unpackbits(raw[flags:].reshape(count, width)[needed], axis=1, count=cells)
            masks = np.bitwise_xor.accumulate(edges, axis=1).view(bool)
            masks = masks.reshape(-1, *self._shape)[:, *crop]
            missing = masks if needed.size == 1 else masks[inverse]
            np.copyto(block[rows[0] : rows[-1] + 1], np.nan, where=missing)
