"""When each id was last met, which says what may be forgotten."""

import numpy as np

from thinstream import mpi
from thinstream.algebra.arrays import Integers
from thinstream.gcp import cells
from thinstream.gcp.tensors import Dense, Shape, Tensor


class Recency:
    """For each id, the number of slices up to the latest one that had it, or 0."""

    def __init__(self) -> None:
        self._latest = np.zeros((0, 0), np.int64)

    def grow(self, shape: Shape) -> None:
        order, room = self._latest.shape
        if order < len(shape) or room < max(shape):
            larger = np.zeros((len(shape), max(*shape, room * 3 // 2)), np.int64)
            larger[:order, :room] = self._latest
            self._latest = larger

    def note(self, x: Tensor, count: int) -> None:
        """A dense slice counts as having every id, which spares a pass over it."""
        if isinstance(x, Dense):
            for k, size in enumerate(x.shape):
                self._latest[k, :size] = count
        elif x.comm is None:
            cells.stamp(self._latest, x.coords, count)
        else:
            cells.stamp(met := np.zeros((len(x.shape), max(x.shape)), np.int64), x.coords, 1)
            met = mpi.summed(x.comm, met.astype(np.int32))
            np.copyto(self._latest[:, : met.shape[1]], count, where=met > 0)

    def views(self, shape: Shape) -> list[Integers]:
        return [row[:size] for row, size in zip(self._latest, shape, strict=False)]
