"""An adaptive arithmetic coder for four-way arrays of quantised coefficients.

One kernel both encodes and decodes, so the two cannot disagree about a context. Its floating-point
steps are elementwise, unfused and in a fixed order, and so give the same bits on every machine.
Every constant here is part of the file format.
"""

from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from thinstream.compiling import kernel

_TOP = 1 << 62  # the interval lies in [0, _TOP)
_NARROW = 1 << 30  # below this width, 32 bits leave or enter
_ONE = 1 << 22  # probability 1, as stored
_MEMORY = 400  # decisions that a settled context averages over
_RUN = 16  # coefficients that one decision can declare zero
_ESCAPE = 15  # the last symbol: a magnitude from here on continues in an Elias gamma code
_FLOOR = 2.0**-9  # added to every magnitude, which keeps the running means from going subnormal
_FIRST_LEVEL = (127 - 10) * 4  # the exponent and two leading bits of the float32 2 ** -10
_LEVELS = 4 * 72
_QUIET = 4 * 7  # levels under 1/8, where a run is likely to be empty
_PLAIN = 4 * 11 + 2  # levels under 3, where no low bits are sent raw
_CLASSES = _PLAIN + 8  # above _PLAIN, the raw bits absorb all but the level within two octaves
_SIGNS_AT = 2 * _QUIET
# A class's row holds its 17 cumulative frequencies in 2 ** 16, then these.
_COUNTS, _DUE, _PERIOD = 17, 33, 34
_SEEN = 1024  # what one symbol adds to its count
_LONGEST_PERIOD = 48  # symbols between two renewals of a class's frequencies

# low (the decoder keeps code - low), width, next word
Interval = tuple[Any, Any, Any]


def _priors() -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each decision's chance of a 1 and its weight, and each class's row: both start geometric."""
    table, classes = np.empty((_SIGNS_AT + 81, 2), np.int32), np.zeros((_CLASSES, 36), np.int32)
    table[:] = _ONE // 2, 24
    for level in range(_CLASSES):
        shift = (level - _PLAIN) // 4 + 1 if level >= _PLAIN else 0
        mean = (1 + (level % 4 + 0.5) / 4) * 2.0 ** (level // 4 - 10 - shift)
        more = (mean - 0.35 if shift else mean) / (mean + (0.65 if shift else 0.75))
        left = 20 * _SEEN
        for symbol in range(_ESCAPE + 1):
            above = int(left * (max(0.9 * more, 0.15) if symbol else more)) * (symbol < _ESCAPE)
            classes[level, _COUNTS + symbol], left = left - above, above
        if level < _QUIET:
            table[2 * level : 2 * level + 2] = int(_ONE * 8 * mean / (1 + 8 * mean)), 4
    return table, classes


_PRIORS = _priors()
_RATES = ((1 << 16) // (np.arange(_MEMORY + 1) + 2)).astype(np.int32)


def _start(shape: tuple[int, ...]) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The models, and the running means of magnitudes `rows`, `slow` and `fast`, with borders.

    `rows` holds, by index, 0: the row above; 1 to 3: running means down the columns of 0, 4 and 5;
    4 and 5: this row's local means of `slow` and `fast`; 6: this row's estimate; 7 to 10: a copy of
    0 to 3 from below the last plane's top row, which starts the next plane.
    """
    _, planes, height, width = shape
    sizes = [(11, width + 2), (planes, height + 2, width + 2), (height + 2, width + 2)]
    rows, slow, fast = (np.full(size, _FLOOR, np.float32) for size in sizes)
    return _PRIORS[0].copy(), _PRIORS[1].copy(), _RATES, rows, slow, fast


def encode(levels: NDArray[np.signedinteger]) -> bytes:
    """Code a C-ordered int32 or int64 array of shape (components, planes, rows, columns)."""
    capacity = 64 + levels.size  # untouched pages cost nothing
    while True:
        words = np.empty(capacity, np.uint32)
        used = _code(levels, words, *_start(levels.shape), False)
        if used <= capacity:
            return words[1:used].astype(">u4").tobytes().rstrip(b"\0")
        capacity = used


def decode(data: bytes, shape: tuple[int, ...], wide: bool) -> NDArray[np.signedinteger]:
    """Invert `encode`; `wide` says int64. Any bytes decode to some array, within bounds."""
    words = np.frombuffer(bytes(4) + data + bytes(8 + -len(data) % 4), ">u4").astype(np.uint32)
    levels: NDArray[np.signedinteger] = np.zeros(shape, np.int64 if wide else np.int32)
    _code(levels, words, *_start(levels.shape), True)
    return levels


@kernel(inline=True)
def _widen(state: Interval, words: Any, decoding: bool) -> Interval:
    """Move 32 bits between the interval and `words`. Past their end, only the count advances."""
    low, width, at = state
    if decoding:
        before = np.int64(words[at - 1]) if at <= words.size else 0
        after = np.int64(words[at]) if at < words.size else 0
        return (low << 32 | (before & 3) << 30 | after >> 2) & (_TOP - 1), width << 32, at + 1
    if at < words.size:
        words[at] = low >> 30 & 0xFFFFFFFF
        carry, back = low >> 62, at - 1
        while carry:
            total = np.int64(words[back]) + 1
            words[back] = total & 0xFFFFFFFF
            carry, back = total >> 32 if back else 0, back - 1
    return (low & (_NARROW - 1)) << 32, width << 32, at + 1


@kernel(inline=True)
def _decide(
    state: Interval, bit: Any, context: Any, table: Any, rates: Any, words: Any, decoding: bool
) -> tuple[Interval, Any]:
    """Code one bit at its context's probability, and learn from it."""
    low, width, at = state
    row = np.uint64(context)
    chance, seen = np.int64(table[row, 0]), table[row, 1]
    split = (width >> 16) * ((chance >> 6) | 1)
    if decoding:
        bit = np.int64(low < split)
        low -= split & (bit - 1)
    else:
        low += split & (bit - 1)
    width = split if bit else width - split
    table[row, 0] = chance + (((-bit & (_ONE - 1)) - chance) * rates[np.uint64(seen)] >> 16)
    table[row, 1] = min(seen + 1, _MEMORY)
    if width < _NARROW:
        return _widen((low, width, at), words, decoding), bit
    return (low, width, at), bit


@kernel(inline=True)
def _renew(classes: Any, row: Any) -> None:
    """Turn a class's counts into frequencies, none of them zero, and let the counts fade."""
    total = 0
    for symbol in range(_ESCAPE + 1):
        total += classes[row, _COUNTS + symbol]
    scale, below = ((1 << 16) - _ESCAPE - 1 << 32) // total, 0
    for symbol in range(_ESCAPE + 1):
        below += classes[row, _COUNTS + symbol]
        classes[row, symbol + 1] = (below * scale >> 32) + symbol + 1
    if total > 200 * _SEEN:
        for symbol in range(_ESCAPE + 1):
            classes[row, _COUNTS + symbol] -= classes[row, _COUNTS + symbol] >> 3
    period = classes[row, _PERIOD]
    classes[row, _DUE] = classes[row, _PERIOD] = min(period + (period >> 2) + 4, _LONGEST_PERIOD)


@kernel(inline=True)
def _symbol(
    state: Interval, symbol: Any, level: Any, classes: Any, words: Any, decoding: bool
) -> tuple[Interval, Any]:
    """Code one of 16 symbols at its class's frequencies, with no branch that depends on it."""
    low, width, at = state
    row, unit = np.uint64(level), width >> 16
    if not classes[row, _DUE]:
        _renew(classes, row)
    if decoding:
        target, passed = np.int32(np.uint64(low) // np.uint64(unit)), np.int32(0)
        for edge in range(_ESCAPE + 1):
            passed = np.int32(passed + np.int32(classes[row, edge] <= target))
        symbol = max(np.int64(passed) - 1, 0)
    index = np.uint64(symbol)
    start, stop = classes[row, index], classes[row, index + np.uint64(1)]
    low, width = low - unit * start if decoding else low + unit * start, unit * (stop - start)
    classes[row, index + np.uint64(_COUNTS)] += _SEEN
    classes[row, _DUE] -= 1
    if width < _NARROW:
        return _widen((low, width, at), words, decoding), symbol
    return (low, width, at), symbol


@kernel(inline=True)
def _raw(
    state: Interval, value: Any, count: int, words: Any, decoding: bool
) -> tuple[Interval, Any]:
    """Code the low `count` bits of `value` as equally likely."""
    result = 0
    while count > 0:
        bits = min(count, 16)
        count -= bits
        low, width, at = state
        width >>= bits
        digit = (low // width if decoding else value >> count) & ((1 << bits) - 1)
        state = (low - digit * width if decoding else low + digit * width), width, at
        if width < _NARROW:
            state = _widen(state, words, decoding)
        result = result << bits | digit
    return state, result


@kernel()
def _escape(state: Interval, value: Any, words: Any, decoding: bool) -> tuple[Interval, Any]:
    """Code `value` >= 0 as the Elias gamma code of `value + 1`."""
    length = 0
    while length < 61:
        state, longer = _raw(state, np.int64((value + 1) >> length > 1), 1, words, decoding)
        if not longer:
            break
        length += 1
    state, rest = _raw(state, value + 1, length, words, decoding)
    return state, (1 << length | rest) - 1


@kernel(inline=True)
def _level(expected: Any) -> Any:
    """Four levels to an octave, read from the bits of a float32."""
    bits = np.int64(f32(expected).view(np.int32))
    return min(max((bits >> 21) - _FIRST_LEVEL, 0), _LEVELS - 1)


@kernel(inline=True)
def _expect(rows: Any, slow: Any, fast: Any, plane: int, y: int) -> None:
    """Estimate row `y`'s magnitudes from all that precedes the row, into `rows[6]`.

    `slow` is a running mean over components and `fast` one over the latest planes. Each also enters
    rescaled by how it compared with the truth in the rows above.
    """
    for x in range(rows.shape[1] - 2):
        sides = slow[plane, y + 1, x] + slow[plane, y + 1, x + 2]
        ends = slow[plane, y, x + 1] + slow[plane, y + 2, x + 1]
        rows[4, x + 1] = f32(0.6) * slow[plane, y + 1, x + 1] + f32(0.1) * (sides + ends)
        rows[5, x + 1] = fast[y + 1, x + 1]
    for x in range(rows.shape[1] - 2):
        above, prior = rows[1, x] + rows[1, x + 1] + rows[1, x + 2], f32(0.7)
        by_slow = (above + prior) / (rows[2, x] + rows[2, x + 1] + rows[2, x + 2] + prior)
        by_fast = (above + prior) / (rows[3, x] + rows[3, x + 1] + rows[3, x + 2] + prior)
        near = f32(0.077) * rows[0, x + 1] + f32(0.016) * (rows[0, x] + rows[0, x + 2])
        far = rows[4, x + 1] * (f32(0.065) * by_slow + f32(0.025))
        far += rows[5, x + 1] * (f32(0.182) * by_fast + f32(0.077))
        rows[6, x + 1] = near + f32(0.025) * above + far


@kernel(inline=True)
def _remember(rows: Any, slow: Any, fast: Any, plane: int, y: int, across: Any) -> None:
    """Fold the magnitudes in `rows[0]` into the running means; `slow` moves at rate `across`."""
    down, onward = f32(0.44), f32(0.15)
    for x in range(rows.shape[1]):
        rows[1, x] += down * (rows[0, x] - rows[1, x])
        rows[2, x] += down * (rows[4, x] - rows[2, x])
        rows[3, x] += down * (rows[5, x] - rows[3, x])
    for x in range(rows.shape[1]):
        slow[plane, y + 1, x] += across * (rows[0, x] - slow[plane, y + 1, x])
    for x in range(rows.shape[1]):
        fast[y + 1, x] += onward * (rows[0, x] - fast[y + 1, x])


@kernel()
def _code(
    levels: Any, words: Any, table: Any, classes: Any, rates: Any, rows: Any, slow: Any, fast: Any,
    decoding: bool,
) -> int:  # fmt: skip
    """Write `levels` to `words[1:]`, or read them into zeroed `levels`. Returns the words used.

    A magnitude is split into a symbol, whose context is its expected size, and as many raw low
    bits as that size calls for. Cost: 1 ns a coefficient in empty runs, else 10 to 20.
    """
    components, planes, height, width = levels.shape
    floor = f32(_FLOOR)
    state = (np.int64(0), np.int64(_TOP), np.int64(1))
    if decoding:
        state = (np.int64(words[1]) << 30 | np.int64(words[2]) >> 2, np.int64(_TOP), np.int64(3))
    for a in range(components):
        across = max(f32(1) / f32(a + 1), f32(0.025))
        for b in range(planes):
            for row in range(4):
                for x in range(width + 2):
                    rows[row, x] = rows[row + 7, x]
            for y in range(height):
                _expect(rows, slow, fast, b, y)
                left = recent = rows[1, 1]
                sign, occupied = 0, 1
                for run in range((width + _RUN - 1) // _RUN):
                    start = np.uint64(run * _RUN)
                    count = min(_RUN, width - run * _RUN)
                    middle = start + np.uint64(count // 2 + 1)
                    ends = rows[6, start + np.uint64(1)] + rows[6, start + np.uint64(count)]
                    level = _level(f32(0.4) * (ends + rows[6, middle]) + f32(0.265) * recent)
                    if level < _QUIET:
                        content = 0
                        if not decoding:
                            for i in range(count):
                                content |= levels[a, b, y, start + np.uint64(i)]
                        context = 2 * level + occupied
                        state, occupied = _decide(
                            state, np.int64(content != 0), context, table, rates, words, decoding
                        )
                        if not occupied:
                            left = recent = floor
                            sign = 0
                            continue
                    for i in range(count):
                        at = start + np.uint64(i)
                        value = np.int64(levels[a, b, y, at])
                        level = _level(
                            rows[6, at + np.uint64(1)] + (f32(0.062) * left + f32(0.265) * recent)
                        )
                        shift = 0
                        if level >= _PLAIN:
                            shift = (level - _PLAIN >> 2) + 1
                            level = _PLAIN + (level - _PLAIN & 3) + 4 * min(shift - 1, 1)
                        high = abs(value) >> shift
                        state, size = _symbol(
                            state, min(high, _ESCAPE), level, classes, words, decoding
                        )
                        if size == _ESCAPE:
                            state, extra = _escape(state, high - _ESCAPE, words, decoding)
                            size += extra
                        if shift:
                            state, low_bits = _raw(state, abs(value), shift, words, decoding)
                            size = size << shift | low_bits
                        if size:
                            up = np.sign(levels[a, b, y - 1, at]) if y else 0
                            back = np.sign(levels[a - 1, b, y, at]) if a else 0
                            under = np.sign(levels[a, b - 1, y, at]) if b else 0
                            context = _SIGNS_AT + 40 + 27 * under + 9 * sign + 3 * up + back
                            state, minus = _decide(
                                state, np.int64(value < 0), context, table, rates, words, decoding
                            )
                            sign = 1 - 2 * minus
                            if decoding:
                                levels[a, b, y, at] = sign * size
                        else:
                            sign = 0
                        left = f32(abs(size)) + floor
                        recent += f32(0.32) * (left - recent)
                for x in range(width):
                    rows[0, x + 1] = abs(f32(levels[a, b, y, x])) + floor
                rows[0, 0], rows[0, width + 1] = rows[0, 1], rows[0, width]
                _remember(rows, slow, fast, b, y, across)
                if y == 0:
                    for row in range(4):
                        for x in range(width + 2):
                            rows[row + 7, x] = rows[row, x]
    if decoding:
        return 0
    # The least multiple of 2 ** 30 in the interval needs one word; the decoder supplies zeros.
    return _widen((state[0] + _NARROW - 1, 0, state[2]), words, decoding)[2]
