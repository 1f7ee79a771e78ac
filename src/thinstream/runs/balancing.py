"""Share a part's error among the ranks that hold its tiles.

Equal errors would waste a quiet tile's share. The fewest bytes come from one quantiser step for all
tiles, so the ranks sum their errors at each of many steps and take the step that meets the total.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from thinstream.runs.ranks import Ranks

_STEPS = 2 ** np.arange(-4, 28, 0.25)  # in the part's allowed root-mean-square error
_KEPT = 0.01  # of a tile's own squared allowance, since its errors are only estimates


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
