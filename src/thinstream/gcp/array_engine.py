"""The sampled solver's engine for any array API library."""

import math
from typing import Any

from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, namespace, to_host
from thinstream.gcp.engine import Engine, adam_moments


class ArrayEngine(Engine):
    """Cells are drawn on the host. The model, its gradient and Adam's moments stay in `library`."""

    batch = 1 << 21

    def __init__(self, library: Any) -> None:
        self.xp = namespace(library.zeros(1))

    def put(self, array: NDArray[Any]) -> Array:
        return self.xp.asarray(array)

    def zeros(self, rows: int, width: int) -> Array:
        return self.xp.zeros((rows, width))

    def index(self, coords: Array) -> Array:
        return self.put(super().index(to_host(coords)))

    def draw(
        self, source: tuple[Array, ...], nnz: int, listed: int, size: int, steps: int, seed: int
    ) -> tuple[Array, Array]:
        coords, x = super().draw(tuple(map(to_host, source)), nnz, listed, size, steps, seed)
        return self.put(coords), self.put(x)

    def model_values(self, rows: Array, starts: Array, coords: Array) -> Array:
        return self.xp.sum(math.prod(self._gather(rows, starts, coords)), axis=1)

    def mttkrp(
        self, rows: Array, starts: Array, coords: Array, y: Array, modes: range, out: Array
    ) -> None:
        xp, gathered, bounds = self.xp, self._gather(rows, starts, coords), to_host(starts).tolist()
        for k in modes:
            terms = math.prod(gathered[:k] + gathered[k + 1 :], start=y[:, None])
            # The standard has no scatter: sum each id's run of the sorted terms instead.
            order, begin, size = xp.argsort(coords[:, k]), bounds[k], bounds[k + 1] - bounds[k]
            sums = xp.cumulative_sum(xp.take(terms, order, axis=0), axis=0, include_initial=True)
            ends = xp.searchsorted(xp.take(coords[:, k], order), xp.arange(size + 1))
            begin -= bounds[modes.start]
            out[begin : begin + size, :] += xp.diff(xp.take(sums, ends, axis=0), axis=0)

    def step(
        self,
        a: Array,
        g: Array,
        moments: Array,
        rates: Array,
        scale: float,
        lower: float,
        floor: float,
    ) -> None:
        mean, square = moments[: a.shape[0], :], moments[a.shape[0] :, :]
        mean[...], square[...], change = adam_moments(g, mean, square, scale * rates)
        a[...] = self.xp.maximum(a - change, lower + floor * rates)
        g[...] = 0.0

    def _gather(self, rows: Array, starts: Array, coords: Array) -> list[Array]:
        return [
            self.xp.take(rows, coords[:, k] + starts[k], axis=0) for k in range(coords.shape[1])
        ]
