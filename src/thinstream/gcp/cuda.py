"""The sampled solver's engine on a GPU, through CuPy."""

from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array
from thinstream.gcp.engine import Engine, adam_moments
from thinstream.gcp.lanes import WIDTH

_THREADS = 256
_BLOCKS = 2048  # enough to fill a large card; threads then stride over the rest
_PRIVATE = 32 * 1024  # bytes of shared memory in which a block sums its short modes


@cache
def _kernel(cupy: Any, name: str, order: int) -> Any:
    source = files(__package__).joinpath("kernels.cu").read_text(encoding="utf-8")
    return cupy.RawKernel(source, name, options=(f"-DORDER={order}", f"-DWIDTH={WIDTH}"))


@cache
def _fused_step(cupy: Any) -> Any:
    @cupy.fuse(kernel_name="adam_step")
    def step(
        a: Any, g: Any, mean: Any, square: Any, rates: Any, scale: Any, lower: Any, floor: Any
    ) -> None:
        new_mean, new_square, change = adam_moments(g, mean, square, scale * rates)
        mean[...], square[...] = new_mean, new_square
        a[...] = cupy.maximum(a - change, lower + floor * rates)
        g *= 0.0

    return step


class CudaEngine(Engine):
    batch = 1 << 23

    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy

    def put(self, array: NDArray[Any]) -> Array:
        return self.cupy.asarray(array)

    def zeros(self, rows: int, width: int) -> Array:
        return self.cupy.zeros((rows, width))

    def draw(
        self, source: tuple[Array, ...], nnz: int, listed: int, size: int, steps: int, seed: int
    ) -> tuple[Array, Array]:
        table, _, _, shape = source
        coords = self.cupy.empty((steps, size, len(shape)), np.int64)
        x = self.cupy.empty((steps, size))
        sizes = (table.size, nnz, listed, size, x.size, seed)
        self._launch("draw", len(shape), x.size, (*source, *sizes, coords, x))
        return coords, x

    def model_values(self, rows: Array, starts: Array, coords: Array) -> Array:
        count, order = coords.shape
        m = self.cupy.empty(count)
        self._launch(
            "model_values", order, count * WIDTH, (rows, starts, coords, rows.shape[1], count, m)
        )
        return m

    def mttkrp(
        self, rows: Array, starts: Array, coords: Array, y: Array, modes: range, out: Array
    ) -> None:
        count, order = coords.shape
        sizes = (rows.shape[1], count, modes.start, modes.stop, _PRIVATE // (8 * WIDTH))
        threads = min(count * WIDTH // 4 + 1, _THREADS * _BLOCKS // 4)
        self._launch("mttkrp", order, threads, (rows, starts, coords, y, *sizes, out), _PRIVATE)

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
        half = len(a)
        _fused_step(self.cupy)(a, g, moments[:half], moments[half:], rates, scale, lower, floor)

    def _launch(
        self, name: str, order: int, threads: int, args: tuple[Any, ...], shared: int = 0
    ) -> None:
        blocks = min(-(-threads // _THREADS), _BLOCKS)
        _kernel(self.cupy, name, order)((blocks,), (_THREADS,), args, shared_mem=shared)
