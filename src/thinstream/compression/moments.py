"""Count, mean and spread of snapshots, at any scale that a float64 can hold."""

import math
from typing import Any, NamedTuple

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.compiling import kernel
from thinstream.compression.passes import spans
from thinstream.errors import InputError

_LARGEST = 2**63 - 1
_SPAN = 1 << 20  # values for one thread
_NOWHERE = np.empty(0, np.float32)
_NOTHING = 0, 0.0, 0.0, math.inf, -math.inf


class Moments(NamedTuple):
    """Of the cells that are not NaN. Root mean squares, because sums of squares overflow."""

    cells: int = 0
    mean: float = 0.0
    std: float = 0.0
    low: float = 0.0
    high: float = 0.0

    def join(self, other: Moments) -> Moments:
        if not self.cells or not other.cells:
            return self if self.cells else other
        cells = self.cells + other.cells
        mine, theirs = self.cells / cells, other.cells / cells
        part = 2 if max(abs(self.mean), abs(other.mean)) > 1e300 else 1  # lest the gap overflow
        gap = other.mean / part - self.mean / part
        between = gap * (part * math.sqrt(mine * theirs))
        std = math.hypot(self.std * math.sqrt(mine), other.std * math.sqrt(theirs), between)
        low, high = min(self.low, other.low), max(self.high, other.high)
        mean = (self.mean / part + gap * theirs) * part
        return Moments(cells, mean, max(std, math.ulp(0)) if low < high else 0.0, low, high)

    def rms(self, about: float = 0.0) -> float:
        return math.hypot(self.std, self.mean - about)


def power_of_two(size: float) -> float:
    """A power of two near `size` whose reciprocal is finite too: scaling by it is exact."""
    return math.ldexp(1.0, min(max(math.frexp(size)[1], -1000), 1000))


def measure(values: Array, pivot: float, out: Array | None = None) -> Moments:
    """The moments of flat float32 or float64 `values`; `out` receives `values - pivot`.

    One pass is enough if `pivot` is within some hundred deviations of the mean.
    """
    cells, total, squares, low, high = _scan(values, pivot, 1.0, out)
    if cells == 0:
        return Moments()
    if math.isinf(low) or math.isinf(high):
        raise InputError("the snapshot holds an infinity")
    if low == high:
        return Moments(cells, low, 0.0, low, high)
    gain = 1.0
    if not (1e-200 < squares < 1e200 and squares - total * total / cells > 1e-6 * squares):
        gain, pivot = 1 / power_of_two(max(-low, high)), low / 2 + high / 2
        _, total, squares, _, _ = _scan(values, pivot * gain, gain, None)
    std = math.sqrt(max(squares - total * total / cells, 0.0) / cells) / gain
    return Moments(cells, pivot + total / cells / gain, max(std, math.ulp(0)), low, high)


def running(before: Moments, rows: Floats, pivot: float, out: Floats) -> list[Moments]:
    """`before` joined with one row, two rows and so on, in one pass, as `measure` has it.

    Empty unless `pivot` suits them all: each is finite, with a spread that is not lost beside it.
    """
    fixed, sums = rows.view(), np.empty((len(rows), 5))
    fixed.flags.writeable = False
    _scan_rows(fixed, pivot, out, sums)
    with np.errstate(all="ignore"):
        gap, size = np.array([before.mean - pivot, before.rms(pivot)])
        cells, total, squares = sums.T[:3].cumsum(axis=1) + before.cells * np.c_[[1, gap, size**2]]
        gaps, squares = total / cells, squares / cells
        variances = squares - gaps**2
    lows = np.fmin.accumulate(np.fmin(sums[:, 3], before.low))
    highs = np.fmax.accumulate(np.fmax(sums[:, 4], before.high))
    if not ((variances > squares / 1000) & (squares > 1e-20) & (squares < 1e20)).all():
        return []
    columns = cells.astype(int), pivot + gaps, np.sqrt(variances), lows, highs
    return list(map(Moments, *(column.tolist() for column in columns)))


_Sums = tuple[int, float, float, float, float]


def _scan(values: Array, pivot: float, gain: float, out: Array | None) -> _Sums:
    """The count, sum and sum of squares of `values * gain - pivot`, and the extremes of `values`.

    All leave out NaN.
    """
    xp = namespace(values)
    if xp is np:
        fixed = values.view()
        fixed.flags.writeable = False  # so that writable and read-only input share one kernel
        out = _NOWHERE if out is None else out
        if fixed.size <= _SPAN:
            return _scan_on_host(fixed, pivot, gain, out)
        parts = threads.each(
            lambda span: _scan_on_host(fixed[span], pivot, gain, out[span]),
            spans(fixed.size, _SPAN),
        )
        counts, totals, squared, lows, highs = zip(
            *(part for part in parts if part[0]), _NOTHING, strict=True
        )
        return sum(counts), sum(totals), sum(squared), min(lows), max(highs)
    if values.shape[0] == 0:
        return _NOTHING
    values = xp.astype(values, xp.float64, copy=False)
    with np.errstate(all="ignore"):
        shifted = (values if gain == 1 else values * gain) - pivot
        if out is not None:
            out[...] = xp.astype(shifted, out.dtype, copy=False)
        sums = [xp.sum(shifted), xp.sum(shifted * shifted), xp.min(values), xp.max(values)]
    total, squares, low, high = to_host(xp.stack(sums)).tolist()  # one wait for the device
    if math.isnan(squares):
        return _scan(values[~xp.isnan(values)], pivot, gain, None)
    return values.shape[0], total, squares, low, high


@kernel(inline=True)
def _shift(value: float, pivot: float, gain: float) -> float:
    return value * gain - pivot


@kernel(inline=True)
def _ordered(bits: Any) -> Any:
    """A float64's bits as an integer that sorts as the float does, and back."""
    return bits ^ (bits >> 63 & _LARGEST)


@kernel(reorder=True)
def _scan_on_host(values: Any, pivot: float, gain: float, out: Any) -> _Sums:
    """`_scan` in one pass at the speed of memory. An empty `out` is not written.

    The extremes are taken over integers, since those over floats that may be NaN do not vectorise.
    """
    cells, total, squares, low, high = 0, 0.0, 0.0, _LARGEST, -_LARGEST
    writing = out.size > 0
    for i in range(values.size):
        value = np.float64(values[i])
        shifted, key = _shift(value, pivot, gain), _ordered(np.float64(value).view(np.int64))
        if writing:
            out[i] = shifted
        present = value == value
        shifted = shifted if present else 0.0
        cells += present
        total += shifted
        squares += shifted * shifted
        low = min(low, key if present else _LARGEST)
        high = max(high, key if present else -_LARGEST)
    least, greatest = np.int64(_ordered(low)), np.int64(_ordered(high))
    return cells, total, squares, least.view(np.float64), greatest.view(np.float64)


@kernel()
def _scan_rows(rows: Any, pivot: float, out: Any, sums: Any) -> None:
    """`_scan` of each row. The extremes of one that is all NaN are NaN."""
    for i in range(len(rows)):
        found = _scan_on_host(rows[i], pivot, 1.0, out[i])
        sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3], sums[i, 4] = found
