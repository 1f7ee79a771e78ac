"""The truncated SVD of a matrix under updates."""

from typing import Self

import numpy as np

from thinstream import settings
from thinstream.algebra.results import SVD
from thinstream.tracking.model import TrackedModel
from thinstream.tracking.ranks import MAX_RANK
from thinstream.tracking.tracker import Rule


class StreamingSVD(TrackedModel):
    """Keeps the leading `rank` singular triplets of the sum of all updates.

    It starts empty and grows with new ids. After every update its error is within 2% of the best
    that this rank allows. An update at time t weighs `2 ** (-(now - t) / half_life)`. With
    `window` it counts only while `now - t < window`, and with `window_events` only while it is
    among that many latest events.

    The data is retained within `memory`, which is what makes `error` exact. Past that budget the
    smallest cells are dropped, and `error` becomes an upper bound. A `rule`, such as `Brand()`,
    keeps nothing but the model instead.

    An event costs O(rank^2), and now and then a refresh of O(cells x rank + ids x rank^2).

    >>> import thinstream as ts
    >>> svd = ts.StreamingSVD(rank=1).update(ts.Events([[0, 0], [1, 1]], [4, 3]))
    >>> svd.result().s.round(6), round(svd.error, 6)
    (array([4.]), 0.6)
    """

    def __init__(
        self,
        rank: int = 10,
        half_life: float | None = None,
        window: float | None = None,
        window_events: int | None = None,
        rule: Rule | None = None,
        memory: int | str = "1GB",
    ) -> None:
        ranks = (settings.whole_number("rank", rank, 1, MAX_RANK),) * 2
        super().__init__(ranks, half_life, window, window_events, rule, memory)

    @property
    def rank(self) -> int:
        return self.ranks[0]

    def result(self) -> SVD:
        """`U, s, Vt`, with `min(rank, *shape)` components; row i of U belongs to id i."""
        core, (left, right) = self._tucker()
        return SVD(left, np.diagonal(core).copy(), right.T)

    def set_rank(self, rank: int) -> Self:
        """Raise or lower the rank. The default rule fills new components from its cells."""
        return self._rerank((settings.whole_number("rank", rank, 1, MAX_RANK),) * 2)
