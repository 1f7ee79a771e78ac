"""Products of sparse cells with bases, on the host. cuda.py has the same for a GPU."""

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


@kernel(allocates=False)
def scatter_tensor(
    out: Array,
    weights: Array,
    share: Any,
    places: Array,
    values: Array,
    mode: int,
    others: Array,
    rows: Array,
) -> None:
    """Add each cell's value, times the Kronecker product of its other rows, to its row of `out`.

    `share` is the first slot of `out`, and which of how many interleaved sets of rows to fill.
    `others` and `rows` come from `flatten`, and `weights` is a row of scratch.
    """
    first, part, parts = share
    one, one_at, one_width = others[0, 0], others[0, 1], others[0, 2]
    last, last_at, width = others[-1, 0], others[-1, 1], others[-1, 2]
    for cell in range(len(places)):
        row = np.uint64(places[cell, mode] - first)
        if row >= np.uint64(len(out)) or (parts > 1 and np.uint32(row) % np.uint32(parts) != part):
            continue
        source, start, count = rows, one_at + places[cell, one] * one_width, one_width
        for other in range(1, len(others) - 1):
            size = others[other, 2]
            at = others[other, 1] + places[cell, others[other, 0]] * size
            for index in range(count - 1, -1, -1):
                weight = spread(source[0, start + index])
                for lane in range(0, size, WIDTH):
                    store(weights, 0, index * size + lane, weight * load(rows, 0, at + lane))
            source, start, count = weights, 0, count * size
        for lane in range(0, width, WIDTH):
            scaled = spread(values[cell]) * load(
                rows, 0, last_at + places[cell, last] * width + lane
            )
            for group in range(0, count, WIDTH):
                for fibre in range(WIDTH):
                    to = (group + fibre) * width + lane
                    term = spread(source[0, np.uint64(start + group + fibre)]) * scaled
                    store(out, np.intp(row), to, load(out, np.intp(row), to) + term)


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
                out,
                padded_zeros(1, columns),
                (first, part, parts),
                places,
                values,
                mode,
                layout,
                rows[None],
            ),
            range(parts),
        )
        return out


def flatten(bases: dict[int, Array]) -> tuple[Integers, Array]:
    """The bases end to end, after a table of each one's mode, start and width."""
    sizes, widths = zip(*((basis.size, basis.shape[1]) for basis in bases.values()), strict=True)
    layout = np.column_stack([list(bases), np.cumsum(sizes) - sizes, widths])
    return layout, np.concatenate([basis.ravel() for basis in bases.values()])
