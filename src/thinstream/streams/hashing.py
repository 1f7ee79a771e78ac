"""A hash table of byte strings, which reads Arrow's buffers in place."""

import numpy as np
from numpy.typing import NDArray

from thinstream.compiling import kernel

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)


@kernel(inline=True)
def _word(data: Bytes, start: int, stop: int) -> np.uint64:
    """Up to eight bytes from `start`. The fixed count lets the compiler make it one load."""
    word = np.uint64(0)
    if stop - start >= 8:
        for k in range(8):
            word |= np.uint64(data[np.uint64(start) + np.uint64(k)]) << np.uint64(8 * k)
    else:
        for k in range(stop - start):
            word |= np.uint64(data[np.uint64(start + k)]) << np.uint64(8 * k)
    return word


@kernel(inline=True)
def _hash(data: Bytes, start: int, stop: int, seed: np.uint64) -> np.uint64:
    value = seed + np.uint64(stop - start)
    for at in range(start, stop, 8):
        value = (value ^ _word(data, at, stop)) * _ODD
        value ^= value >> _HALF
    return value * _ODD >> _HALF


@kernel(inline=True)
def _equal(one: Bytes, start: int, other: Bytes, other_start: int, length: int) -> bool:
    for k in range(0, length, 8):
        word = _word(one, start + k, start + length)
        if word != _word(other, other_start + k, other_start + length):
            return False
    return True


@kernel()
def find_or_add(
    slots: NDArray[np.uint64],
    ends: Numbers,
    text: Bytes,
    count: int,
    seed: np.uint64,
    offsets: Numbers,
    data: Bytes,
    positions: NDArray[np.int32],
    known: Numbers,
    out: Numbers,
    first: int,
    add: bool,
) -> tuple[int, int]:
    """Set `out[i]` to the entry that holds string `positions[i]` of `data`, for i from `first`.

    Entry e is `text[ends[e]:ends[e + 1]]`, and `count` are in use. A slot holds 32 bits of hash
    above e + 1, or 0; there are a power of two of them, at most half in use. A string that is not
    there becomes the next entry if `add`, and is -1 otherwise. `known` remembers each position's
    entry, and is -2 before. Returns the row at which room ran out, or the end, and the new count.
    A row costs O(1), and each distinct position O(its length) more.
    """
    mask = np.uint64(len(slots) - 1)
    for row in range(first, len(out)):
        position = np.uint32(positions[row])
        if known[position] == -2:
            start, stop = offsets[position], offsets[position + np.uint32(1)]
            code = _hash(data, start, stop, seed)
            slot, entry = code & mask, np.int64(-1)
            while slots[slot] and entry < 0:
                if slots[slot] >> _HALF == code:
                    other = np.int64(slots[slot] & _LOW) - 1
                    same_length = ends[other + 1] - ends[other] == stop - start
                    if same_length and _equal(data, start, text, ends[other], stop - start):
                        entry = other
                slot = (slot + np.uint64(1)) & mask
            if entry < 0 and add:
                if count + 1 == len(ends) or ends[count] + stop - start > len(text):
                    return row, count
                for k in range(stop - start):
                    text[np.uint64(ends[count] + k)] = data[np.uint64(start + k)]
                ends[count + 1] = ends[count] + stop - start
                entry, count = np.int64(count), count + 1
                slots[slot] = code << _HALF | np.uint64(count)
            known[position] = entry
        out[row] = known[position]
    return len(out), count
