"""The Tucker decomposition of a tensor under updates."""

from collections.abc import Sequence
from typing import Self

from thinstream.algebra import Tucker
from thinstream.tracking.model import TrackedModel


class StreamingTucker(TrackedModel):
    """Keeps a Tucker model, at `ranks`, of the sum of all updates; of any order from 2 to 8.

    The options and methods are those of `StreamingSVD`. An event costs O(core), and now and then
    a refresh: a round or two of the higher-order orthogonal iteration (HOOI) on the retained cells.

    >>> import thinstream as ts
    >>> tucker = ts.StreamingTucker((1, 1, 1)).update(ts.Events([[0, 0, 0], [1, 1, 1]], [4, 3]))
    >>> tucker.result().core.round(6), round(tucker.error, 6)
    (array([[[4.]]]), 0.6)
    """

    def result(self) -> Tucker:
        """`core, factors` in HOSVD form; row i of a factor belongs to id i.

        A factor has orthonormal columns, as many as the lesser of its mode's rank and size.
        """
        return self._tucker()

    def set_ranks(self, ranks: Sequence[int]) -> Self:
        """Raise or lower the ranks. The default rule fills new components from its cells."""
        return self._rerank(ranks)
