"""Products of sparse cells with bases, on the host. cuda.py has the same for a GPU."""

import math
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import WIDTH, add_scaled, load, padded, padded_zeros, spread, store
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel

_FEWEST_SHARED = 1 << 20  # multiplications a thread
_MODE, _START, _STRIDE, _COLUMNS = range(4)  # of `flatten`'s table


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
    out: Array, scratch: Array, share: Any, places: Array, values: Array, mode: int, others: Array,
    rows: Array,
) -> None:  # fmt: skip
    """Add each cell's value, times the Kronecker product of its other rows, to its row of `out`.

    `share` is the first slot of `out`, and which of how many interleaved sets of rows to fill.
    `others` and `rows` come from `flatten`. Vectors run past the end of what they add, with zeros,
    so the rows of `out` and the two of `scratch` have `WIDTH` columns to spare.
    """
    first, part, parts = share
    for cell in range(len(places)):
        row = np.uint64(places[cell, mode] - first)
        if row >= np.uint64(len(out)) or (parts > 1 and np.uint32(row) % np.uint32(parts) != part):
            continue
        source, top, count = rows, 0, others[-1, _COLUMNS]
        start = _start(others, len(others) - 1, places, cell)
        for other in range(len(others) - 2, 0, -1):
            at, columns = _start(others, other, places, cell), others[other, _COLUMNS]
            for index in range(columns):
                weight = spread(rows[0, np.uint64(at + index)])
                for lane in range(0, count, WIDTH):
                    term = weight * load(source, top, start + lane)
                    store(scratch, other % 2, index * count + lane, term)
            source, top, start, count = scratch, other % 2, 0, count * columns
            store(scratch, top, count, spread(0.0))
        at, columns = _start(others, 0, places, cell), others[0, _COLUMNS]
        for lane in range(0, count, WIDTH):
            scaled = spread(values[cell]) * load(source, top, start + lane)
            for index in range(columns):
                to, term = index * count + lane, spread(rows[0, np.uint64(at + index)]) * scaled
                store(out, np.intp(row), to, load(out, np.intp(row), to) + term)


@kernel(inline=True)
def _start(others: Array, other: int, places: Array, cell: int) -> int:
    slot = places[np.uint64(cell), np.uint64(others[other, _MODE])]
    return others[other, _START] + slot * others[other, _STRIDE]


@kernel()
def accumulate(out: Array, places: Array, mode: int, values: Array) -> None:
    """out[places[c, mode]] += values[c] for each cell c."""
    for cell in range(len(places)):
        out[places[cell, mode]] += values[cell]


class SparseCells:
    """`values` at the slots `places`."""

    def __init__(self, places: Integers, values: Floats) -> None:
        self.places, self.values = places, values
        self._fibres: dict[int, Integers] = {}  # the unfolding along a mode, transposed

    def sums(self, mode: int, size: int, weights: Floats) -> Floats:
        """The total weight of the cells in each slice along `mode`."""
        out = np.zeros(size)
        accumulate(out, self.places, mode, weights)
        return out

    def contract(self, mode: int, first: int, end: int, bases: dict[int, Floats]) -> Floats:
        """Rows `first` to `end` of the unfolding, with each other mode projected on its basis."""
        if len(bases) == 1:
            return _matrix_product(self.places, self.values, mode, end, bases[1 - mode])
        columns = math.prod(basis.shape[1] for basis in bases.values())
        longest = max(bases, key=lambda axis: len(bases[axis]))
        sizes = {k: len(bases[k]) if k != mode else end for k in range(len(bases) + 1)}
        between = math.prod(sizes.values()) // max(sizes[longest], 1)
        between *= padded(bases[longest].shape[1])
        cheap = between < min(len(self.values) * columns / 8, max(8 * len(self.values), 1 << 22))
        if cheap and not first and self.places[:, mode].max(initial=0) < end:
            return self._through_dense(mode, longest, sizes, bases)
        out, (layout, rows) = padded_zeros(end - first, columns + WIDTH - 1), flatten(bases)
        parts = len(threads.spans(len(self.values) * columns, 4 * _FEWEST_SHARED))

        def fill(part: int) -> None:
            scratch, share = padded_zeros(2, columns + WIDTH), (first, part, parts)
            scatter_tensor(out, scratch, share, self.places, self.values, mode, layout, rows)

        threads.each(fill, range(parts))
        return out[:, :columns]

    def _through_dense(
        self, mode: int, longest: int, sizes: dict[int, int], bases: dict[int, Floats]
    ) -> Floats:
        """`contract`, where projecting the `longest` mode leaves a small dense tensor."""
        rest = {axis: size for axis, size in sizes.items() if axis != longest}
        if longest not in self._fibres:
            pairs = self._fibres[longest] = np.zeros((len(self.values), 2), np.int32)
            pairs[:, 1], fibres = self.places[:, longest], pairs[:, 0]
            for axis, size in rest.items():
                fibres *= size
                fibres += self.places[:, axis]
        width = bases[longest].shape[1]
        basis = padded_zeros(sizes[longest], width)
        basis[:, :width] = bases[longest]
        count = math.prod(rest.values())
        tensor = _matrix_product(self._fibres[longest], self.values, 0, count, basis)
        tensor = tensor.reshape(*rest.values(), -1)
        for place, axis in sorted(enumerate(rest), key=lambda pair: -sizes[pair[1]]):
            tensor = tensor if axis == mode else mode_dot(tensor, bases[axis].T, place)
        return unfold(np.moveaxis(tensor[..., :width], -1, longest), mode)


def _matrix_product(
    places: Integers, values: Floats, mode: int, size: int, basis: Floats
) -> Floats:
    """A cell is quick, so each thread sums its own, and the sums are added."""
    columns = basis.shape[1]

    def part(span: slice) -> Floats:
        out = padded_zeros(size, columns)
        scatter_matrix(out, places[span], values[span], mode, basis)
        return out

    fewest = max(_FEWEST_SHARED // columns, size // 2)
    out, *others = threads.each(part, threads.spans(len(values), fewest))
    if others:
        bands = threads.spans(size, _FEWEST_SHARED // columns)
        threads.each(lambda at: [np.add(out[at], other[at], out[at]) for other in others], bands)
    return out


def flatten(bases: dict[int, Array]) -> tuple[Integers, Array]:
    """A table with a row for each basis, and the bases end to end, their rows padded with zeros."""
    counts, columns = np.transpose([basis.shape for basis in bases.values()])
    strides = list(map(padded, columns))
    sizes = counts * strides
    layout = np.column_stack([list(bases), np.cumsum(sizes) - sizes, strides, columns])
    rows = padded_zeros(1, int(sizes.sum()))
    for (_, start, stride, width), basis in zip(layout, bases.values(), strict=True):
        rows[0, start : start + len(basis) * stride].reshape(-1, stride)[:, :width] = basis
    return layout, rows
