"""A kernel that checks lines of JSON and copies out the values of a few keys, as written.

Arrow's reader is several times slower, takes no column that mixes 7 and "7", and gives up on a
block at its first bad line. The helpers take addresses, and rely on the line feed that ends a line
to stop them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.compiling import kernel
from thinstream.formats.addresses import load, store, trailing_zeros

GOOD, EMPTY, INVALID, TOO_DEEP, COMPOUND = range(5)  # a line; COMPOUND + c if column c is no scalar
DEEPEST = 62
_LONGEST_PATH = 1024
_signed: Any = np.int64
_ONES, _HIGH = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_LINE_FEED, _QUOTE, _BACKSLASH, _COMMA, _COLON, _POINT, _MINUS, _PLUS, _ZERO = b'\n"\\,:.-+0'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST = b"{}[]"
_TRUE, _FALSE, _NULL, _NAN, _INFINITY = (
    np.uint64(int.from_bytes(word, "little"))
    for word in (b"true", b"false", b"null", b"NaN", b"Infinity")
)


@kernel(inline=True)
def _byte(at: int) -> int:
    return load(at, np.uint8(0))


@kernel(inline=True)
def _word(at: int) -> np.uint64:
    return load(at, np.uint64(0))


@kernel(inline=True)
def _first_bytes(word: np.uint64, count: int) -> np.uint64:
    return word if count >= 8 else word & ((np.uint64(1) << np.uint64(8 * count)) - np.uint64(1))


@kernel(inline=True)
def _marks(word: np.uint64, byte: int) -> np.uint64:
    """The high bit of the first byte of `word` that equals `byte`, and perhaps of later ones."""
    other = word ^ (_ONES * np.uint64(byte))
    return (other - _ONES) & ~other & _HIGH


@kernel(inline=True)
def _copy(start: int, stop: int, to: int) -> int:
    """Eight bytes at a time, so both sides have that much room to spare. Returns the length."""
    for k in range(0, stop - start, 8):
        store(to + k, _word(start + k))
    return stop - start


@kernel(inline=True)
def _same(one: int, other: int, length: int) -> bool:
    difference = np.uint64(0)
    for k in range(0, length, 8):
        difference |= _first_bytes(_word(one + k) ^ _word(other + k), length - k)
    return difference == 0


@kernel(inline=True)
def _past_blanks(at: int) -> int:
    while _byte(at) == 32 or _byte(at) == 9:
        at += 1
    return at


@kernel(inline=True)
def _string_end(at: int) -> int:
    """The closing quote of the string whose text begins at `at`, or else the line feed."""
    while True:
        word = _word(at)
        found = _marks(word, _QUOTE) | _marks(word, _BACKSLASH) | _marks(word, _LINE_FEED)
        if not found:
            at += 8
            continue
        at += _signed(trailing_zeros(found)) >> 3
        if _byte(at) != _BACKSLASH:
            return at
        at += 1 + (_byte(at + 1) != _LINE_FEED)


@kernel(inline=True)
def _past_digits(at: int) -> int:
    while True:
        word = _word(at) ^ (_ONES * np.uint64(_ZERO))
        others = (((word & ~_HIGH) + _ONES * np.uint64(0x76)) | word) & _HIGH
        if others:
            return at + (_signed(trailing_zeros(others)) >> 3)
        at += 8


@kernel(inline=True)
def _scalar_end(start: int) -> int:
    """The end of a number or a word such as true, or `start` if there is none."""
    first = start + (_byte(start) == _MINUS)
    at = _past_digits(first)
    if at == first:
        word = _word(first)
        if word == _INFINITY:  # as Python writes it
            return first + 8
        if first == start and (_first_bytes(word, 4) == _TRUE or _first_bytes(word, 4) == _NULL):
            return start + 4
        if first == start and _first_bytes(word, 5) == _FALSE:
            return start + 5
        return start + 3 if first == start and _first_bytes(word, 3) == _NAN else start
    if _byte(at) == _POINT:
        first, at = at + 1, _past_digits(at + 1)
    if at > first and _byte(at) | 32 == ord("e"):
        first = at + 1 + (_byte(at + 1) == _MINUS or _byte(at + 1) == _PLUS)
        at = _past_digits(first)
    return at if at > first else start


@kernel()
def scan(
    data: NDArray[np.uint8],
    keys: NDArray[np.uint8],
    key_ends: NDArray[np.int64],
    ends: NDArray[np.int64],
    status: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    text: NDArray[np.uint8],
) -> None:
    """Read the `len(ends)` lines of `data`. Both it and `keys` end in 8 spare bytes.

    Key k is `keys[key_ends[k]:key_ends[k + 1]]`, with points between the names of nested objects,
    and fills column `k % len(text)`. Line i ends at `ends[i]` and has a `status[i]`. Its value in
    column c is `text[c, offsets[c, i]:offsets[c, i + 1]]`: a string without its quotes, a number
    as written, or nothing for null. A row of `text` is as long as `data`. O(len(data)).
    """
    columns, origin, names = len(text), _signed(data.ctypes.data), _signed(keys.ctypes.data)
    lengths = np.zeros(_LONGEST_PATH + 1, np.bool_)  # whether any key is this long
    for k in range(len(key_ends) - 1):
        lengths[min(key_ends[k + 1] - key_ends[k], _LONGEST_PATH)] = True
    path, prefixes = np.zeros(_LONGEST_PATH + 16, np.uint8), np.zeros(DEEPEST + 2, np.int64)
    joined, at = _signed(path.ctypes.data), origin
    for line in range(len(ends)):
        for c in range(columns):
            offsets[c, line + 1] = offsets[c, line]
        at = _past_blanks(at)
        state = EMPTY if _byte(at) == _LINE_FEED else GOOD if _byte(at) == _OPEN else INVALID
        depth, lists, column, length = 0, 0, -1, 0  # bit d of `lists` is set if level d is a list
        while state == GOOD:
            # A value
            first, opened = _byte(at), False
            if first == _OPEN or first == _OPEN_LIST:  # noqa: SIM109
                if column >= 0 or depth == DEEPEST:
                    state = COMPOUND + column if column >= 0 else TOO_DEEP
                    break
                depth, opened = depth + 1, True
                lists |= (first == _OPEN_LIST) << depth
                prefixes[depth] = _LONGEST_PATH if lists else length + (depth > 1)
                path[length] = _POINT
                at += 1
            else:
                start = at + (first == _QUOTE)
                stop = _string_end(start) if first == _QUOTE else _scalar_end(start)
                if _byte(stop) != _QUOTE if first == _QUOTE else stop == start:
                    state = INVALID
                    break
                at = stop + (first == _QUOTE)
                if column >= 0:
                    to = _signed(text.ctypes.data) + column * text.shape[1] + offsets[column, line]
                    null = first == ord("n") or first == ord("N")
                    offsets[column, line + 1] = offsets[column, line] + _copy(
                        start, start if null else stop, to
                    )
            # What closes after it, and the comma
            at = _past_blanks(at)
            while depth and _byte(at) == (_CLOSE_LIST if lists >> depth else _CLOSE):
                lists &= ~(1 << depth)
                depth, opened, at = depth - 1, False, _past_blanks(at + 1)
            if not depth or not (opened or _byte(at) == _COMMA):
                state = INVALID if depth or _byte(at) != _LINE_FEED else GOOD
                break
            at, column, length = _past_blanks(at + (not opened)), -1, _LONGEST_PATH
            if lists >> depth:
                continue
            # A key
            stop = _string_end(at + 1) if _byte(at) == _QUOTE else at
            if _byte(stop) != _QUOTE or _byte(_past_blanks(stop + 1)) != _COLON:
                state = INVALID
                break
            start, at = at + 1, _past_blanks(_past_blanks(stop + 1) + 1)
            length = min(prefixes[depth] + stop - start, _LONGEST_PATH)
            if length < _LONGEST_PATH and (lengths[length] or _byte(at) == _OPEN):
                _copy(start, stop, joined + prefixes[depth])
                for k in range(len(key_ends) - 1):
                    fits = key_ends[k + 1] - key_ends[k] == length
                    if fits and _same(joined, names + key_ends[k], length):
                        column = k - columns * (k >= columns)
        while _byte(at) != _LINE_FEED:
            at += 1
        ends[line], status[line], at = at - origin, state, at + 1
