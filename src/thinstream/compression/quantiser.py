"""A dead-zone quantiser, and the search for its step."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.compiling import kernel
from thinstream.compression.passes import each, leading_spans, slab_size, spans, sum_squares

THRESHOLD = 0.65  # in steps; a zero is so much cheaper than a one that 0.5 would waste bits
_SAMPLE = 1 << 16
_RUN = 512  # values summed in their own precision before float64 takes over


class Quantiser(NamedTuple):
    """Level q stands for `(q + bias * sign(q)) * step`."""

    step: float
    bias: float

    def levels(self, values: Array, wide: bool) -> Array:
        xp = namespace(values)
        if xp is np and not wide:
            levels, kind = np.empty(values.shape, np.int32), values.dtype.type
            _round_all(values.ravel(), kind(1 / self.step), kind(1 - THRESHOLD), levels.ravel())
            return levels
        sizes = xp.copysign(_magnitudes(values, self.step)[1], values)
        return xp.astype(sizes, xp.int64 if wide else xp.int32)

    def values(self, levels: Array, single: bool) -> Array:
        xp = namespace(levels)
        if xp is np and single and levels.dtype == np.int32:
            found = np.empty(levels.shape, np.float32)
            _restore_all(
                levels.ravel(), np.float32(self.bias), np.float32(self.step), found.ravel()
            )
            return found
        values = xp.astype(levels, xp.float32 if single else xp.float64)
        values += self.bias * xp.clip(values, -1.0, 1.0)
        values *= self.step
        return values


def _magnitudes(values: Array, step: float) -> tuple[Array, Array]:
    """The magnitudes in steps, exact and rounded."""
    xp = namespace(values)
    exact = xp.abs(values)
    exact *= 1 / step
    return exact, xp.floor(exact + (1 - THRESHOLD))


@kernel(inline=True)
def _magnitude(value: Any, gain: Any, lift: Any) -> tuple[Any, Any]:
    """`_magnitudes` of one value. Compiled strictly, so that every caller rounds alike."""
    exact = abs(value) * gain
    return exact, np.floor(exact + lift)


@kernel()
def _round_all(values: Any, gain: Any, lift: Any, levels: Any) -> None:
    for i in range(values.size):
        levels[i] = np.int32(np.copysign(_magnitude(values[i], gain, lift)[1], values[i]))


@kernel()
def _restore_all(levels: Any, bias: Any, step: Any, values: Any) -> None:
    for i in range(levels.size):
        level = np.float32(levels[i])
        values[i] = (level + bias * np.float32(min(max(levels[i], -1), 1))) * step


@kernel(reorder=True)
def _sum_errors(values: Any, gain: Any, lift: Any) -> tuple[float, float, float]:
    """In steps: the squared error, the signed error of the nonzeros, and their number."""
    squares = excess = nonzeros = 0.0
    zero, one = np.float32(0), np.float32(1)
    for start in range(0, values.size, _RUN):
        run = values[start : start + _RUN]
        own_squares = own_excess = own_nonzeros = gain * zero
        for i in range(run.size):
            exact, rounded = _magnitude(run[i], gain, lift)
            error, nonzero = exact - rounded, one if rounded > zero else zero
            own_squares += error * error
            own_excess += error * nonzero
            own_nonzeros += nonzero
        squares += own_squares
        excess += own_excess
        nonzeros += own_nonzeros
    return squares, excess, nonzeros


class Trial(NamedTuple):
    quantiser: Quantiser
    squared_error: float
    nonzeros: float


def _trial(values: Array, step: float) -> Trial:
    """Quantise flat `values`, with the bias that puts each level at its cell's centroid."""
    xp = namespace(values)

    def sums(span: slice) -> tuple[float, float, float]:
        if xp is np:
            kind = values.dtype.type
            return _sum_errors(values[span], kind(1 / step), kind(1 - THRESHOLD))
        error, rounded = _magnitudes(values[span], step)
        error -= rounded
        nonzero = xp.astype(rounded > 0, error.dtype)
        return sum_squares(error), float(xp.sum(error * nonzero)), float(xp.sum(nonzero))

    parts = spans(values.shape[0], slab_size(values) * (4 if xp is np else 1))
    squares, excess, nonzeros = np.sum(each(values, sums, parts), axis=0).tolist()
    squares *= 1 + _RUN / 2 * float(xp.finfo(values.dtype).eps)  # what summing may have lost
    bias = round(excess / max(nonzeros, 1) * 2**14) / 2**14  # as it is stored
    squares += bias * (bias * nonzeros - 2 * excess)
    return Trial(Quantiser(step, bias), max(squares, 1e-6 * excess * bias) * step**2, nonzeros)


@kernel()
def estimate_step(values: Any, weights: Any, allowed: float) -> float:
    """About the step at which float32 `values` (m, n), counted `weights` (n) times, lose `allowed`.

    Magnitudes are binned by their leading bits, eight bins to an octave.
    """
    counts, left, top = np.zeros(2048), 0.0, 0
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            place = int(np.float32(values[i, j]).view(np.int32) >> 20 & 2047)
            counts[place] += weights[j]
            left, top = left + weights[j], max(top, place)
    zeroed = before = last = step = 0.0
    for index in range(min(top + 1, 2030)):
        edge = np.float64(np.int32(index + 1 << 20).view(np.float32))
        zeroed += counts[index] * (0.96 * edge) ** 2
        left -= counts[index]
        last, step = step, edge / THRESHOLD
        error = zeroed + left * step**2 / 12
        if error > allowed:
            step = last + (step - last) * (allowed - before) / (error - before)
            break
        before = error
    return max(step, 1e-30)


def _sample(values: Array, count: int = _SAMPLE) -> Array:
    total = values.shape[0]
    stride = total // count
    while stride > 1 and math.gcd(stride, total) > 1:  # so that every index of every mode is met
        stride += 1
    return values if stride < 2 else namespace(values).asarray(values[::stride], copy=True)


def losses(core: Array, steps: Floats) -> Floats:
    """About the squared error at each of `steps`."""
    values = namespace(core).reshape(core, (-1,))
    sizes = np.sort(np.abs(to_host(_sample(values)))).astype(float)
    zeros = np.searchsorted(sizes, THRESHOLD * steps)
    squares = np.r_[0, np.cumsum(sizes**2)][zeros] + (sizes.size - zeros) * steps**2 / 12
    return squares * (values.shape[0] / sizes.size)


def search(core: Array, allowed: float, largest: float, slack: float = 0.01) -> Trial | None:
    """A step of at most `largest` that loses at most `allowed`, and within `slack` of it."""
    xp = namespace(core)
    values = xp.reshape(core, (-1,))
    total = values.shape[0]
    safe = math.sqrt(allowed / total) / THRESHOLD  # no value is then further off than is allowed
    sample = _sample(values, min(max(total // 32, 4096), _SAMPLE))
    share = sample.shape[0] / total
    row = to_host(sample).astype(np.float32).reshape(-1, 1)
    step = min(max(estimate_step(row, np.array([1 / share]), allowed), safe), largest)
    if share < 1 / 16 and (first := _refine(sample, step, allowed * share, largest, slack / 4)):
        step = first.quantiser.step * (1 - slack / 4)
    return _refine(values, step, allowed, largest, slack)


def _refine(
    values: Array, step: float, allowed: float, largest: float, slack: float
) -> Trial | None:
    """Newton's method on log error against log step, kept inside a bracket."""
    best, low, high = None, 0.0, math.inf
    for attempt in range(60):
        trial = _trial(values, step)
        ratio = trial.squared_error / allowed
        if ratio <= 1:
            best, low = trial, step
            if ratio > 1 - slack or step >= largest or not trial.nonzeros:
                break
        else:
            high = step
        if best and attempt >= 7:
            break
        rounding = trial.nonzeros * step**2 / 12 / max(trial.squared_error, 1e-300)
        slope = min(1 + 1.3 * rounding, 2)
        step *= min(max(((1 - slack / 2) / max(ratio, 1e-9)) ** (1 / slope), 0.1), 10)
        step = min(step if low < step < high else math.sqrt(low * high), largest)
    return best


def peaks(core: Array) -> list[Floats]:
    """For each mode, the largest magnitude at each of its indices."""
    xp = namespace(core)
    slabs = leading_spans(core)

    def over(run: slice) -> tuple[Floats, Array]:
        first, rest = [], None
        for span in slabs[run]:
            sizes = xp.abs(core[span, ...])
            first.append(to_host(xp.max(xp.reshape(sizes, (sizes.shape[0], -1)), axis=1)))
            sizes = xp.max(sizes, axis=0) if sizes.shape[0] > 1 else sizes[0, ...]
            rest = sizes if rest is None else xp.maximum(rest, sizes)
        return np.concatenate(first), rest

    firsts, rests = zip(*each(core, over, threads.spans(len(slabs), 4)), strict=True)
    rest = functools.reduce(xp.maximum, rests)
    others = range(core.ndim - 1)
    spatial = [xp.max(rest, axis=tuple(j for j in others if j != k)) for k in others]
    return [np.concatenate(firsts), *map(to_host, spatial)]
