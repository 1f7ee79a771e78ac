"""A hash table of byte strings, which reads Arrow's buffers in place."""

import numpy as np
from numpy.typing import NDArray

from thinstream.compiling import kernel
from thinstream.formats.addresses import load

Bytes = NDArray[np.uint8]
Numbers = NDArray[np.int64]

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio
_HALF = np.uint64(32)
_LOW = np.uint64(0xFFFFFFFF)


# The helpers take addresses, since Numba counts references to an array at every call.


@kernel(inline=True)
def _last_word(start: int, length: int) -> np.uint64:
    """A string's last eight bytes, or all of a shorter one, with no read outside it."""
    if length >= 8:
        return load(start + length - 8, np.uint64(0))
    if length >= 4:
        low, high = load(start, np.uint32(0)), load(start + length - 4, np.uint32(0))
        return np.uint64(high) << _HALF | np.uint64(low)
    word = np.uint64(0)
    for k in range(length):
        word = word << np.uint64(8) | np.uint64(load(start + k, np.uint8(0)))
    return word


@kernel(inline=True)
def _hash(start: int, length: int, seed: np.uint64) -> np.uint64:
    value = (seed + np.uint64(length)) * _ODD
    for k in range(0, length - 8, 8):
        value = (value ^ load(start + k, np.uint64(0))) * _ODD
        value ^= value >> _HALF
    value = (value ^ _last_word(start, length)) * _ODD
    return (value ^ value >> _HALF) * _ODD >> _HALF


@kernel(inline=True)
def _equal(one: int, other: int, length: int) -> bool:
    for k in range(0, length - 8, 8):
        if load(one + k, np.uint64(0)) != load(other + k, np.uint64(0)):
            return False
    return _last_word(one, length) == _last_word(other, length)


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
    stored, given = np.int64(text.ctypes.data), np.int64(data.ctypes.data)
    for row in range(first, len(out)):
        position = np.uint32(positions[row])
        if known[position] == -2:
            start = offsets[position]
            length = offsets[position + np.uint32(1)] - start
            code = _hash(given + start, length, seed)
            slot, entry = code & mask, np.int64(-1)
            while slots[slot] and entry < 0:
                if slots[slot] >> _HALF == code:
                    other = np.int64(slots[slot] & _LOW) - 1
                    same_length = ends[other + 1] - ends[other] == length
                    if same_length and _equal(given + start, stored + ends[other], length):
                        entry = other
                slot = (slot + np.uint64(1)) & mask
            if entry < 0 and add:
                if count + 1 == len(ends) or ends[count] + length > len(text):
                    return row, count
                for k in range(length):
                    text[np.uint64(ends[count] + k)] = data[np.uint64(start + k)]
                ends[count + 1] = ends[count] + length
                entry, count = np.int64(count), count + 1
                slots[slot] = code << _HALF | np.uint64(count)
            known[position] = entry
        out[row] = known[position]
    return len(out), count
