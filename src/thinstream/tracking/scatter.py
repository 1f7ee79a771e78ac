"""Products of sparse cells with bases."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import (
    WIDTH,
    add_scaled,
    aligned,
    load,
    padded,
    padded_copy,
    padded_zeros,
    prefetch,
    spread,
    store,
)
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel

_FEWEST_SHARED = 1 << 20  # multiplications a thread
BAND = 1 << 16  # numbers that stay in the second-level cache
_AHEAD = 12  # cells between asking memory for a row and reading it
_PILE_BITS = 10  # cells are dealt to at most 2 ** 10 piles, so that the writes stay in the cache
_MODE, _START, _STRIDE, _COLUMNS = range(4)  # of `flatten`'s table


@kernel()
def scatter_matrix(out: Array, places: Array, values: Array, mode: int, basis: Array) -> None:
    """out[places[c, mode]] += values[c] * basis[places[c, 1 - mode]] for each cell c."""
    width, large = basis.shape[1], out.size + basis.size > 2 * BAND
    if width == 2 * WIDTH:  # the usual ranks, with no inner loop
        for cell in range(len(places)):
            to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
            value, later = values[cell], np.uint64(min(cell + _AHEAD, len(places) - 1))
            for lane in range(0, 2 * WIDTH * large, WIDTH):
                prefetch(basis, places[later, 1 - mode], lane)
                prefetch(out, places[later, mode], lane)
            add_scaled(out, to, value, basis, start)
            add_scaled(out, to + WIDTH, value, basis, start + WIDTH)
        return
    for cell in range(len(places)):
        to, start = places[cell, mode] * width, places[cell, 1 - mode] * width
        for lane in range(0, width, WIDTH):
            add_scaled(out, to + lane, values[cell], basis, start + lane)


@kernel(allocates=False)
def scatter_tensor(
    out: Array, scratch: Array, first: int, places: Array, values: Array, mode: int, others: Array,
    rows: Array,
) -> None:  # fmt: skip
    """Add each cell's value, times the Kronecker product of its other rows, to its row of `out`.

    `out` starts at slot `first`, and `others` and `rows` come from `flatten`. Vectors run past the
    end of what they add, with zeros, so `out` and the two rows of `scratch` have columns to spare.
    """
    one, last, large = _entry(others, 0), _entry(others, len(others) - 1), rows.size > 2 * BAND
    for cell in range(len(places)):
        row = np.uint64(places[cell, mode] - first)
        if row >= np.uint64(len(out)):
            continue
        for other in range(len(others) * large):
            later = min(cell + _AHEAD, len(places) - 1)
            prefetch(rows, 0, _start(_entry(others, other), places, later))
        source, top, start, count = rows, 0, _start(last, places, cell), last[_COLUMNS]
        for other in range(len(others) - 2, 0, -1):
            at, columns = _start(_entry(others, other), places, cell), others[other, _COLUMNS]
            for index in range(columns):
                weight = spread(rows[0, np.uint64(at + index)])
                for lane in range(0, count, WIDTH):
                    term = weight * load(source, top, start + lane)
                    store(scratch, other % 2, index * count + lane, term)
            source, top, start, count = scratch, other % 2, 0, count * columns
            store(scratch, top, count, spread(0.0))
        at, whole = _start(one, places, cell), one[_COLUMNS] // WIDTH * WIDTH
        for lane in range(0, count, WIDTH):
            scaled = spread(values[cell]) * load(source, top, start + lane)
            for group in range(0, whole, WIDTH):
                for index in range(WIDTH):  # unrolled
                    weight = spread(rows[0, np.uint64(at + group + index)])
                    _add(out, np.intp(row), (group + index) * count + lane, weight * scaled)
            for index in range(whole, one[_COLUMNS]):
                weight = spread(rows[0, np.uint64(at + index)])
                _add(out, np.intp(row), index * count + lane, weight * scaled)


@kernel(inline=True)
def _add(out: Array, row: Any, column: int, lanes: Any) -> None:
    store(out, row, column, load(out, row, column) + lanes)


@kernel(inline=True)
def _entry(others: Array, other: int) -> tuple[int, int, int, int]:
    return others[other, 0], others[other, 1], others[other, 2], others[other, 3]


@kernel(inline=True)
def _start(entry: Any, places: Array, cell: int) -> int:
    return entry[_START] + places[np.uint64(cell), np.uint64(entry[_MODE])] * entry[_STRIDE]


@kernel()
def accumulate(out: Array, places: Array, mode: int, values: Array) -> None:
    """out[places[c, mode]] += values[c] for each cell c."""
    for cell in range(len(places)):
        out[places[cell, mode]] += values[cell]


@kernel()
def _deal(places: Array, values: Array, mode: int, shift: int, size: int) -> Any:
    """The cells, in stable order of their slot in `mode` less its last `shift` bits.

    Returns their places and values, and where each such pile of the `size` slots starts.
    """
    starts = np.zeros((size >> shift) + 3, np.int64)
    for cell in range(len(places)):
        starts[np.uint64(places[cell, mode] >> shift) + np.uint64(2)] += 1
    for pile in range(2, len(starts)):
        starts[pile] += starts[pile - 1]
    moved, weights = np.empty(places.shape, np.int32), np.empty(len(values))
    for cell in range(len(places)):
        next_pile = np.uint64(places[cell, mode] >> shift) + np.uint64(1)
        to = np.uint64(starts[next_pile])
        starts[next_pile] += 1
        weights[to] = values[cell]
        for axis in range(places.shape[1]):
            moved[to, axis] = places[cell, axis]
    return moved, weights, starts


class SparseCells:
    """`values` at the slots `places`, in a tensor of `shape`."""

    def __init__(self, shape: list[int], places: Integers, values: Floats) -> None:
        self.shape, self.places, self.values = shape, places, values
        self._piles: dict[int, tuple[Integers, Floats, Integers]] = {}
        self._unfolded: dict[int, SparseCells] = {}

    def sums(self, mode: int, weights: Floats) -> Floats:
        """The total weight of the cells in each slice along `mode`."""
        out = np.zeros(self.shape[mode])
        accumulate(out, self.places, mode, weights)
        return out

    def _shift(self, mode: int) -> int:
        return max(self.shape[mode].bit_length() - _PILE_BITS, 0)

    def _dealt(self, mode: int) -> tuple[Integers, Floats, Integers]:
        def deal(axis: int) -> tuple[Integers, Floats, Integers]:
            return _deal(self.places, self.values, axis, self._shift(axis), self.shape[axis])

        if mode not in self._piles:  # a refresh will want the others too
            modes = range(len(self.shape)) if len(self.values) > _FEWEST_SHARED / 16 else [mode]
            self._piles |= zip(modes, threads.each(deal, modes), strict=True)
        return self._piles[mode]

    def _within(self, mode: int, band: slice) -> tuple[Integers, Floats]:
        if band == slice(0, self.shape[mode]):
            return self.places, self.values
        (places, values, starts), shift = self._dealt(mode), self._shift(mode)
        cells = slice(starts[band.start >> shift], starts[(band.stop - 1 >> shift) + 1])
        return places[cells], values[cells]

    def shares(self, mode: int, columns: int, row_cost: float, rows: int) -> list[list[slice]]:
        """For each thread, bands of about `rows` slots, each of which costs `row_cost` cells."""
        size, shift = self.shape[mode], self._shift(mode)
        work = (len(self.values) + row_cost * size) * columns
        count, edges = len(threads.spans(int(work), _FEWEST_SHARED)), [0, size]
        if count > 1:
            starts = self._dealt(mode)[2]
            costs = (starts + (np.arange(len(starts)) << shift) * row_cost) * columns
            cuts = np.searchsorted(costs, work * np.arange(1, count) / count) << shift
            edges = np.unique(np.r_[0, cuts.clip(max=size), size]).tolist()
        step = max(rows >> shift, 1) << shift
        return [
            [slice(first, min(first + step, end)) for first in range(start, end, step)]
            for start, end in pairwise(edges)
        ]

    def product(self, mode: int, basis: Floats, out: Floats) -> Floats:
        """A matrix, or for mode 1 its transpose, times the padded `basis`, written to `out`."""

        def fill(bands: list[slice]) -> None:
            for band in bands:
                out[band] = 0.0
                scatter_matrix(out, *self._within(mode, band), mode, basis)

        columns = basis.shape[1]
        rows = len(out) if threads.count() == 1 else BAND // columns  # dealing pays only if shared
        threads.each(fill, self.shares(mode, columns, 0.5, 2 * rows))
        return out

    def unfolding(self, mode: int, bases: dict[int, Floats]) -> Callable[[slice], Floats]:
        """What gives a band of the unfolding, with each other mode projected on its basis."""
        columns = math.prod(basis.shape[1] for basis in bases.values())
        longest = max(bases, key=self.shape.__getitem__)
        between = math.prod(self.shape) // max(self.shape[longest], 1)
        between *= padded(bases[longest].shape[1])
        room = min(len(self.values) * columns / 8, max(8 * len(self.values), 1 << 22))
        if len(bases) == 1 or between < room:
            return self._through_dense(mode, longest, bases).__getitem__
        layout, rows = flatten(bases)
        spare = WIDTH - 1 if layout[1:, _COLUMNS].prod() % WIDTH else 0

        def fill(band: slice) -> Floats:
            out = padded_zeros(band.stop - band.start, columns + spare)
            scratch = padded_zeros(2, columns + WIDTH)
            scatter_tensor(out, scratch, band.start, *self._within(mode, band), mode, layout, rows)
            return out[:, :columns]

        return fill

    def _through_dense(self, mode: int, longest: int, bases: dict[int, Floats]) -> Floats:
        """The whole unfolding, where projecting the `longest` mode leaves a small dense tensor."""
        rest = {axis: size for axis, size in enumerate(self.shape) if axis != longest}
        shape, width = [math.prod(rest.values()), self.shape[longest]], bases[longest].shape[1]
        if longest not in self._unfolded:
            pairs = np.zeros((len(self.values), 2), np.int32)
            pairs[:, 1], fibres = self.places[:, longest], pairs[:, 0]
            for axis, size in rest.items():
                fibres *= size
                fibres += self.places[:, axis]
            self._unfolded[longest] = SparseCells(shape, pairs, self.values)
        basis = padded_copy(bases[longest])
        tensor = self._unfolded[longest].product(0, basis, padded_zeros(shape[0], width))
        tensor = tensor.reshape(*rest.values(), basis.shape[1])
        for place, axis in sorted(enumerate(rest), key=lambda pair: -rest[pair[1]]):
            tensor = tensor if axis == mode else mode_dot(tensor, bases[axis].T, place)
        return unfold(np.moveaxis(tensor[..., :width], -1, longest), mode)


def flatten(bases: dict[int, Array]) -> tuple[Integers, Array]:
    """A table with a row for each basis, and the bases end to end, their rows padded with zeros."""
    counts, columns = np.transpose([basis.shape for basis in bases.values()])
    strides = list(map(padded, columns))
    sizes = counts * strides
    layout = np.column_stack([list(bases), np.cumsum(sizes) - sizes, strides, columns])
    rows = aligned((1, int(sizes.sum())), np.empty)
    for (_, start, stride, width), basis in zip(layout, bases.values(), strict=True):
        part = rows[0, start : start + len(basis) * stride].reshape(-1, stride)
        part[:, :width], part[:, width:] = basis, 0.0
    return layout, rows
