"""The few operations of the sampled solver that need a kernel, on the CPU.

array_engine.py has the same for other array libraries. All else in that solver is written once,
against the array API.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.lanes import padded_zeros
from thinstream.compiling import kernel
from thinstream.gcp import cells, kernels

_BETA1, _BETA2 = 0.9, 0.999


def adam_moments(g: Array, mean: Array, square: Array, scale: Array) -> tuple[Array, Array, Array]:
    """Adam's moments after the gradient `g`, and the step to subtract."""
    mean = _BETA1 * mean + (1 - _BETA1) * g
    square = _BETA2 * square + (1 - _BETA2) * g * g + 1e-250  # no subnormals, and no 0 / 0
    return mean, square, scale * mean / square**0.5


def bias_correction(count: int) -> float:
    return (1 - _BETA2**count) ** 0.5 / (1 - _BETA1**count)


_adam_moments = kernel(reorder=True, inline=True)(adam_moments)


@kernel(reorder=True)
def _step(
    a: Floats,
    g: Floats,
    mean: Floats,
    square: Floats,
    rates: Floats,
    scale: float,
    lower: float,
    floor: float,
) -> None:
    for i in range(a.size):
        mean[i], square[i], step = _adam_moments(g[i], mean[i], square[i], scale * rates[i])
        a[i] = max(a[i] - step, lower + floor * rates[i])
        g[i] = 0.0


class Engine:
    batch = 1 << 14  # cells drawn at once

    def put(self, array: NDArray[Any]) -> Array:
        """`array` where this engine works. It may be the same array."""
        return array

    def zeros(self, rows: int, width: int) -> Array:
        return padded_zeros(rows, width)

    def draw(
        self, source: tuple[Array, ...], nnz: int, listed: int, size: int, steps: int, seed: int
    ) -> tuple[Array, Array]:
        """The ids (steps, size, order) and values (steps, size) of `cells.draw`."""
        table, known, values, shape = source
        coords, x = np.empty((steps * size, len(shape)), np.int64), np.empty(steps * size)
        cells.draw(table, known, values, shape, nnz, listed, size, seed, coords, x)
        return coords.reshape(steps, size, -1), x.reshape(steps, size)

    def model_values(self, rows: Array, starts: Array, coords: Array) -> Array:
        m = np.empty(len(coords))
        kernels.model_values(rows, starts, coords, m)
        return m

    def mttkrp(
        self, rows: Array, starts: Array, coords: Array, y: Array, modes: range, out: Array
    ) -> None:
        kernels.mttkrp(rows, starts, coords, y, modes.start, modes.stop, out)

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
        mean, square = moments.reshape(2, -1)
        _step(a.reshape(-1), g.reshape(-1), mean, square, rates.reshape(-1), scale, lower, floor)
