"""The error of a whole run, from figures kept for each segment.

Each segment meets the tolerance about its own mean. Squared errors add, and the spread about the
run's mean is at least that of the segments about theirs, so the run meets it too.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_KNOTS = 32
_WHOLE = 255


class Figures(NamedTuple):
    """One part of one segment, over its unmasked cells. `error` is a root mean square.

    `shares[k] / 255` bounds the share of the squared error up to the end of the k-th of
    `len(shares)` equal stretches of time. If `cut`, `mean` and `std` are the decoded values'.
    """

    cells: int
    mean: float
    std: float
    error: float
    ranks: Sequence[int] = ()
    shares: bytes = b""
    cut: bool = False


def error_shares(step_errors: NDArray[np.floating]) -> bytes:
    """`Figures.shares` from each step's squared error, in any unit."""
    running = np.cumsum(step_errors)
    if len(running) < 2 or not running[-1]:
        return b""
    ends = _knots(len(running), min(_KNOTS, len(running)))
    return np.ceil(running[ends - 1] / running[-1] * _WHOLE).astype(np.uint8).tobytes()


def _knots(steps: int, count: int) -> NDArray[np.integer]:
    return np.arange(1, count + 1) * steps // count


def after_cut(whole: Figures, steps: int, kept: int, decoded: Iterable[NDArray[Any]]) -> Figures:
    """The figures of the first `kept` of a segment's `steps`, given their `decoded` blocks."""
    share = 1.0
    if whole.shares:
        share = whole.shares[np.searchsorted(_knots(steps, len(whole.shares)), kept)] / _WHOLE
    cells, mean, std = pooled([_moments(block) for block in decoded])
    error = whole.error * math.sqrt(share * whole.cells / cells) if cells else 0.0
    return Figures(cells, mean, std, error, whole.ranks, cut=True)


def _moments(block: NDArray[Any]) -> Figures:
    values = block[~np.isnan(block)].astype(float)
    unit = float(np.abs(values).max(initial=0))
    if not unit:
        return Figures(values.size, 0.0, 0.0, 0.0)
    values /= unit  # so that squares neither overflow nor vanish
    return Figures(values.size, unit * float(values.mean()), unit * float(values.std()), 0.0)


def pooled(parts: Sequence[Figures]) -> tuple[int, float, float]:
    """The number of cells, mean and standard deviation of all `parts` together."""
    parts = [part for part in parts if part.cells]
    if not parts:
        return 0, 0.0, 0.0
    cells, origin = sum(part.cells for part in parts), parts[0].mean
    mean = origin + sum(part.cells / cells * (part.mean - origin) for part in parts)
    spreads = (math.sqrt(p.cells / cells) * math.hypot(p.std, p.mean - mean) for p in parts)
    return cells, mean, math.hypot(*spreads)


def relative_error(parts: Sequence[Figures], relative_to: str, zero: float = 0.0) -> float:
    """A bound on ||X - M|| / ||X - mean(X)||, or on ||X - M|| / ||X - zero|| for "norm"."""
    cells, mean, std = pooled(parts)
    errors = [math.sqrt(part.cells / max(1, cells)) * part.error for part in parts]
    if not any(errors):
        return 0.0
    reference = std if relative_to == "spread" else math.hypot(std, mean - zero)
    # Where the originals' figures are gone, the decoded values' differ by at most their error.
    reference -= math.hypot(*(e for e, part in zip(errors, parts, strict=True) if part.cut))
    return math.hypot(*errors) / reference if reference > 0 else math.inf
