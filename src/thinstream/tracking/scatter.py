"""Products of sparse cells with bases, on the host. `cuda` has the same class for a GPU."""

import math
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import WIDTH, add_scaled, load, padded_zeros, spread, store
from thinstream.compiling import kernel

_FEWEST_SHARED = 1 << 20  # multiplications a thread


@kernel()
def scatter_matrix(out: Array, places: Array, values: Array, mode: int, basis: Array) -> None:
    """out[places[c, mode]] += values[c] * basis[places[c, 1 - mode]] for each cell c."""
    width = basis.shape[1]
    if width == 2 * WIDTH:  # the usual ranks, with no inner loop
        for cell in range(len(places)):
            to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
            value = values[cell]
            add_scaled(out, to, value, basis, start)
            add_scaled(out, to + WIDTH, value, basis, start + WIDTH)
        return
    for cell in range(len(places)):
        to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
        for lane in range(0, width, WIDTH):
            add_scaled(out, to + lane, values[cell], basis, start + lane)


@kernel()
def scatter_tensor(
    out: Array, share: Any, places: Array, values: Array, mode: int, others: Array, rows: Array
) -> None:
    """Add each cell's value, times the Kronecker product of its other rows, to its row of `out`.

    `share` is the first slot that `out` has, and which of how many interleaved sets of rows to fill.
    `others` and `rows` come from `flatten`.
    """
    (first, part, parts), length, width = share, out.shape[1], others[-1, 2]
    weights, flat = np.empty((1, length // width + WIDTH)), rows.reshape(1, -1)
    for cell in range(len(places)):
        row = places[cell, mode] - first
        if not 0 <= row < len(out) or np.uint32(row) % np.uint32(parts) != part:
            continue
        weights[0, 0], count = values[cell], 1
        for other in range(len(others) - 1):
            size = others[other, 2]
            start = others[other, 1] + places[cell, others[other, 0]] * size
            for index in range(count - 1, -1, -1):
                weight = spread(weights[0, index])
                for lane in range(0, size, WIDTH):
                    store(weights, 0, index * size + lane, weight * load(flat, 0, start + lane))
            count *= size
        start = others[-1, 1] + places[cell, others[-1, 0]] * width
        for lane in range(0, width, WIDTH):
            to = row * length + lane
            for fibre in range(count):
                add_scaled(out, to + fibre * width, weights[0, fibre], rows, start + lane)


@kernel()
def accumulate(out: Array, places: Array, mode: int, values: Array) -> None:
    """out[places[c, mode]] += values[c] for each cell c."""
    for cell in range(len(places)):
        out[places[cell, mode]] += values[cell]


class SparseCells:
    """`values` at the slots `places`."""

    def __init__(self, places: Integers, values: Floats) -> None:
        self.places, self.values = places, values

    def sums(self, mode: int, size: int, weights: Floats) -> Floats:
        """The total weight of the cells in each slice along `mode`."""
        out = np.zeros(size)
        accumulate(out, self.places, mode, weights)
        return out

    def contract(self, mode: int, first: int, end: int, bases: dict[int, Floats]) -> Floats:
        """Rows `first` to `end` of the unfolding, with each other mode projected on its basis."""
        places, values = self.places, self.values
        columns = math.prod(basis.shape[1] for basis in bases.values())
        if len(bases) == 1:  # a cell is quick, so each thread sums its own, and the sums are added

            def part(span: slice) -> Floats:
                out = padded_zeros(end, columns)
                scatter_matrix(out, places[span], values[span], mode, bases[1 - mode])
                return out

            fewest = max(_FEWEST_SHARED // columns, end // 2)
            out, *others = threads.each(part, threads.spans(len(values), fewest))
            if others:
                bands = threads.spans(end, _FEWEST_SHARED // columns)
                threads.each(lambda at: [np.add(out[at], o[at], out[at]) for o in others], bands)
            return out
        out, (layout, rows) = padded_zeros(end - first, columns), flatten(bases)
        parts = len(threads.spans(len(values) * columns, 4 * _FEWEST_SHARED))
        threads.each(
            lambda part: scatter_tensor(
                out, (first, part, parts), places, values, mode, layout, rows
            ),
            range(parts),
        )
        return out


def flatten(bases: dict[int, Array]) -> tuple[Integers, Array]:
    """The bases end to end, after a table of each one's mode, start and width."""
    sizes, widths = zip(*((basis.size, basis.shape[1]) for basis in bases.values()), strict=True)
    layout = np.column_stack([list(bases), np.cumsum(sizes) - sizes, widths])
    return layout, np.concatenate([basis.ravel() for basis in bases.values()])
