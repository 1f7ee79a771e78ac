"""The few operations of the sampled solver that need a kernel, on the CPU.

array_engine.py has the same for any array library. All else in that solver is written once,
against the array API.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.lanes import padded_zeros
from thinstream.compiling import kernel
from thinstream.gcp import cells, passes

BETA1, BETA2 = 0.9, 0.999
TINY = 1e-250  # keeps the second moment from subnormals, and the step from 0 / 0


def adam_moments(g: Array, mean: Array, square: Array, scale: Array) -> tuple[Array, Array, Array]:
    """Adam's moments after the gradient `g`, and the step to subtract."""
    mean = BETA1 * mean + (1 - BETA1) * g
    square = BETA2 * square + (1 - BETA2) * g * g + TINY
    return mean, square, scale * mean / square**0.5


def bias_correction(count: int) -> float:
    return (1 - BETA2**count) ** 0.5 / (1 - BETA1**count)


_adam_moments = kernel(reorder=True, inline=True)(adam_moments)


@kernel(reorder=True)
def _step(flat: tuple[Floats, ...], scale: float, lower: float, floor: float) -> None:
    a, g, mean, square, rates = flat
    for i in range(a.size):
        mean[i], square[i], step = _adam_moments(g[i], mean[i], square[i], scale * rates[i])
        a[i] = max(a[i] - step, lower + floor * rates[i])
        g[i] = 0.0


class Engine:
    @property
    def batch(self) -> int:
        """How many cells to draw at once."""
        return 16384 * threads.count()

    def put(self, array: NDArray[Any]) -> Array:
        """`array` where this engine works. It may be the same array."""
        return array

    def zeros(self, rows: int, width: int) -> Array:
        return padded_zeros(rows, width)

    def index(self, coords: Array) -> Array:
        """The hash table of distinct cells."""
        table = cells.empty_table(len(coords))
        cells.merge(table, coords, np.zeros(len(coords)))
        return table

    def draw(
        self, source: tuple[Array, ...], nnz: int, listed: int, size: int, steps: int, seed: int
    ) -> tuple[Array, Array]:
        """The ids (steps, size, order) and values (steps, size) of `cells.draw`."""
        table, known, values, shape = source
        coords, x = np.empty((steps * size, len(shape)), np.int64), np.empty(steps * size)
        job = partial(cells.draw, table, known, values, shape, nnz, listed, size, seed)
        threads.each(
            lambda s: job(s.start, s.stop, coords, x), threads.spans(len(x), cells.LEAST // 5)
        )
        return coords.reshape(steps, size, -1), x.reshape(steps, size)

    def model_values(self, rows: Array, starts: Array, coords: Array) -> Array:
        return passes.model_values(rows, starts, coords)

    def mttkrp(
        self, rows: Array, starts: Array, coords: Array, y: Array, modes: range, out: Array
    ) -> None:
        passes.mttkrp(rows, starts, coords, y, modes, out)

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
        """One Adam step on `a`, clipped at `lower + floor * rates`. It leaves `g` zero."""
        flat = a.reshape(-1), g.reshape(-1), *moments.reshape(2, -1), rates.reshape(-1)
        if a.size < passes.LEAST:
            _step(flat, scale, lower, floor)
        else:
            parts = (tuple(v[s] for v in flat) for s in threads.spans(a.size, passes.LEAST // 2))
            threads.each(lambda part: _step(part, scale, lower, floor), parts)
