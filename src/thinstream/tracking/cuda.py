"""`scatter.SparseCells` on a GPU."""

import math
from collections.abc import Callable
from functools import partial

import cupy

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.devices import cuda_kernel

_BAND = 1 << 27  # numbers
_RUN = 32  # cells a thread

# A thread has one column of a run of cells. These are sorted by row, so it seldom writes.
_CONTRACT = """
    const long long column = i % columns, begin = i / columns * {run};
    const long long stop = min(begin + {run}, (long long)values.size());
    long long rest = column;
    {locate}
    int row = places[begin * {order} + {mode}];
    double sum = 0;
    for (long long cell = begin; cell <= stop; cell++) {{
        const int next = cell < stop ? places[cell * {order} + {mode}] : -1;
        if (next != row) {{
            atomicAdd(&out[(row - first) * columns + column], sum);
            row = next, sum = 0;
        }}
        if (cell < stop) sum += values[cell] {product};
    }}
"""


class DeviceCells:
    """`values` at the slots `places`. Sums are in no fixed order, so their last bits vary."""

    def __init__(self, shape: list[int], places: Integers, values: Floats) -> None:
        self.shape, self.places, self.values = shape, cupy.asarray(places), cupy.asarray(values)
        self._sorted: dict[int, tuple[Array, Array]] = {}

    def sums(self, mode: int, weights: Array) -> Array:
        out = cupy.zeros(self.shape[mode])
        cupy.add.at(out, self.places[:, mode], weights)
        return out

    def shares(self, mode: int, columns: int, row_cost: float, rows: int) -> list[list[slice]]:
        size, step = self.shape[mode], max(_BAND // columns, 1)
        return [[slice(first, min(first + step, size)) for first in range(0, size, step)]]

    def product(self, mode: int, basis: Array, out: Array) -> Array:
        out[...] = self._contract(mode, {1 - mode: basis}, slice(0, len(out)))
        return out

    def unfolding(self, mode: int, bases: dict[int, Array]) -> Callable[[slice], Array]:
        return partial(
            self._contract, mode, {k: cupy.ascontiguousarray(b) for k, b in bases.items()}
        )

    def _contract(self, mode: int, bases: dict[int, Array], band: slice) -> Array:
        if mode not in self._sorted:
            order = cupy.argsort(self.places[:, mode])
            self._sorted[mode] = self.places[order], self.values[order]
        (places, values), first, end = self._sorted[mode], band.start, band.stop
        cells = slice(*cupy.searchsorted(places[:, mode], cupy.array([first, end], "i4")).tolist())
        places, values, count = places[cells], values[cells], places.shape[1]
        widths = {axis: basis.shape[1] for axis, basis in bases.items()}
        out = cupy.zeros((end - first, math.prod(widths.values())))
        body = _CONTRACT.format(
            run=_RUN,
            order=count,
            mode=mode,
            locate="".join(
                f"const int at{k} = rest % {widths[k]}; rest /= {widths[k]};"
                for k in reversed(widths)
            ),
            product="".join(
                f" * basis{k}[(long long)places[cell * {count} + {k}] * {width} + at{k}]"
                for k, width in widths.items()
            ),
        )
        inputs = "raw int32 places, raw float64 values, int64 first, int64 columns"
        inputs += "".join(f", raw float64 basis{k}" for k in bases)
        if threads := -(-len(values) // _RUN) * out.shape[1]:
            cuda_kernel(inputs, "raw float64 out", body)(
                places, values, first, out.shape[1], *bases.values(), out, size=threads
            )
        return out
