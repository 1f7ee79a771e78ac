"""A dead-zone quantiser, and the search for its step."""

import math
from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.compression.passes import leading_spans, slab_size, spans, sum_squares

THRESHOLD = 0.65  # in steps; a zero is so much cheaper than a one that 0.5 would waste bits
_SAMPLE = 1 << 17


class Quantiser(NamedTuple):
    """Level q stands for `(q + bias * sign(q)) * step`."""

    step: float
    bias: float

    def levels(self, values: Array, wide: bool) -> Array:
        xp = namespace(values)
        sizes = xp.copysign(_magnitudes(values, self.step)[1], values)
        return xp.astype(sizes, xp.int64 if wide else xp.int32)

    def values(self, levels: Array, single: bool) -> Array:
        xp = namespace(levels)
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


class Trial(NamedTuple):
    quantiser: Quantiser
    squared_error: float
    nonzeros: float


def _trial(values: Array, step: float) -> Trial:
    """Quantise flat `values`, with the bias that puts each level at its cell's centroid."""
    xp = namespace(values)
    squares = excess = nonzeros = 0.0
    for span in spans(values.shape[0], slab_size(values) // (8 if xp is np else 1)):
        error, rounded = _magnitudes(values[span], step)
        error -= rounded
        nonzero = xp.astype(rounded > 0, error.dtype)
        squares += sum_squares(error)
        excess += float(error @ nonzero)
        nonzeros += float(nonzero @ nonzero)
    bias = round(excess / max(nonzeros, 1) * 2**14) / 2**14  # as it is stored
    squares += bias * (bias * nonzeros - 2 * excess)
    return Trial(Quantiser(step, bias), max(squares, 1e-6 * excess * bias) * step**2, nonzeros)


def estimate_step(values: Floats, weights: Floats | float, allowed: float) -> float:
    """About the step at which `values`, each counted `weights` times, lose `allowed`."""
    sizes = np.abs(values).astype(np.float32)
    bins = sizes.view(np.int32) >> 20  # eight to an octave
    counts = np.bincount(bins.ravel(), np.broadcast_to(weights, bins.shape).ravel())
    edges = (np.arange(1, counts.size + 1, dtype=np.int32) << 20).view(np.float32).astype(float)
    zeroed = np.cumsum(counts * (0.96 * edges) ** 2)
    steps = edges / THRESHOLD
    errors = zeroed + (counts.sum() - np.cumsum(counts)) * steps**2 / 12
    return max(float(np.interp(allowed, np.maximum.accumulate(errors), steps)), 1e-30)


def search(core: Array, allowed: float, largest: float, slack: float = 0.01) -> Trial | None:
    """A step of at most `largest` that loses at most `allowed`, and within `slack` of it."""
    xp = namespace(core)
    values = xp.reshape(core, (-1,))
    total = values.shape[0]
    safe = math.sqrt(allowed / total) / THRESHOLD  # no value is then further off than is allowed
    stride = total // _SAMPLE
    while stride > 1 and math.gcd(stride, total) > 1:  # so that every index of every mode is met
        stride += 1
    sample = values if stride < 2 else xp.asarray(values[::stride], copy=True)
    share = sample.shape[0] / total
    step = min(max(estimate_step(to_host(sample), 1 / share, allowed), safe), largest)
    if stride > 1 and (first := _refine(sample, step, allowed * share, largest, slack / 4)):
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
    first, rest = [], None
    for span in leading_spans(core):
        sizes = xp.abs(core[span, ...])
        first.append(to_host(xp.max(xp.reshape(sizes, (sizes.shape[0], -1)), axis=1)))
        sizes = xp.max(sizes, axis=0) if sizes.shape[0] > 1 else sizes[0, ...]
        rest = sizes if rest is None else xp.maximum(rest, sizes)
    others = range(core.ndim - 1)
    spatial = [xp.max(rest, axis=tuple(j for j in others if j != k)) for k in others]
    return [np.concatenate(first), *map(to_host, spatial)]
