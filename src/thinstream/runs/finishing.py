"""Code a segment's parts, sharing each one's error among the ranks that hold its tiles.

Equal errors would waste a quiet tile's share. The fewest bytes come from one quantiser step for all
tiles, so the ranks sum their errors at each of many steps and take the step that meets the total.
"""

import math
from collections.abc import Callable
from contextlib import closing
from functools import reduce
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.compression import EncodedSegment, Moments, SegmentEncoder
from thinstream.runs.ranks import Ranks
from thinstream.runs.records import Part

_STEPS = 2 ** np.arange(-4, 28, 0.25)  # in the part's allowed root-mean-square error
_KEPT = 0.01  # of a tile's own squared allowance, since its errors are only estimates


def finish(
    ranks: Ranks, encoders: dict[Part, SegmentEncoder], tol: float, on_host: bool
) -> dict[Part, EncodedSegment]:
    """This rank's tiles, coded. All ranks call it together."""
    tiles = by_part(ranks, {part: encoder.moments for part, encoder in encoders.items()})
    grids = {part: reduce(Moments.join, own) for part, own in tiles.items() if len(own) > 1}
    coded, failure = {}, None
    for part, grid in grids.items():
        unit = tol * grid.std
        if unit and 2 * len(tiles[part]) > ranks.size:  # or most ranks would only wait
            with closing(Trade(ranks, unit)) as trade:
                try:
                    if part in encoders and failure is None:
                        coded[part] = encoders[part].finish(grid, trade)
                except Exception as error:  # the other ranks still count on every trade
                    failure = error

    def alone(part: Part) -> EncodedSegment:
        return encoders[part].finish(grids.get(part))

    # Whole parts side by side use the cores better than the codec can inside one, if they are
    # even. A device's current stream belongs to the calling thread.
    rest = {part: math.prod(coder.shape) for part, coder in encoders.items() if part not in coded}
    even = max(rest.values(), default=0) * threads.count() <= 1.25 * sum(rest.values())
    with ranks.agreeing():
        if failure is not None:
            raise failure
        done = threads.each(alone, rest) if even and on_host else map(alone, rest)
        coded |= zip(rest, done, strict=True)
    return {part: coded[part] for part in encoders}


def by_part(ranks: Ranks, own: dict[Part, Any]) -> dict[Part, list[Any]]:
    """What the ranks that have a tile of each part say about it."""
    found: dict[Part, list[Any]] = {}
    for told in ranks.gathered(own):
        for part, item in told.items():
            found.setdefault(part, []).append(item)
    return found


class Trade:
    """One reduction, which every rank joins once: through the codec, or else in `close`."""

    def __init__(self, ranks: Ranks, unit: float) -> None:
        self._ranks, self._unit, self._done = ranks, unit, False

    def __call__(self, error_at: Callable[[Any], Any], allowed: float, cells: int) -> float:
        """A tile's new allowance. The squares, times the cells, sum to what they did before."""
        before = cells * (allowed / self._unit) ** 2
        own = cells * (error_at(_STEPS * self._unit) / self._unit) ** 2 + _KEPT * before
        own = np.maximum.accumulate(own)
        total, *sums = self._reduce(np.r_[before, own])
        if not (cells and 0 < sums[0] <= total <= 1e300 and sums[-1] <= 1e300):
            return allowed
        share = np.interp(total, sums, own) * max(1, total / sums[-1])
        return self._unit * math.sqrt(share / cells)

    def close(self) -> None:
        if not self._done:
            self._reduce(np.zeros(1 + _STEPS.size))

    def _reduce(self, own: Any) -> Any:
        self._done = True
        return self._ranks.total(own)
