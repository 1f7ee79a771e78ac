"""The error of a whole run, from figures kept for each segment.

Each segment meets the tolerance about its own mean. Squared errors add, and the spread about the
run's mean is at least that of the segments about theirs, so the run meets it too.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Figures(NamedTuple):
    """One part of one segment, over its unmasked cells. `error` is a root mean square.

    If the segment was `cut`, `mean` and `std` are those of the decoded values that remain.
    """

    cells: int
    mean: float
    std: float
    error: float
    ranks: Sequence[int] = ()
    cut: bool = False


def after_cut(whole: Figures, decoded: Sequence[Figures]) -> Figures:
    """The figures of the `decoded` blocks that remain of a segment; all its error may be there."""
    cells, mean, std = pooled(decoded)
    error = whole.error * math.sqrt(whole.cells / cells) if cells else 0.0
    return Figures(cells, mean, std, error, whole.ranks, cut=True)


def measured(block: NDArray[Any]) -> Figures:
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


def joined(tiles: Sequence[Figures]) -> Figures:
    """The figures of a part whose tiles were coded apart."""
    if len(tiles) == 1:
        return tiles[0]
    cells, mean, std = pooled(tiles)
    error = math.hypot(*(math.sqrt(tile.cells / max(1, cells)) * tile.error for tile in tiles))
    return Figures(cells, mean, std, error, largest_ranks([tile.ranks for tile in tiles]))


def largest_ranks(ranks: Sequence[Sequence[int]]) -> list[int]:
    """Each mode's largest rank."""
    return [max(mode) for mode in zip_longest(*ranks, fillvalue=0)]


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
