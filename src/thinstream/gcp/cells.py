"""Kernels that find, merge and draw the cells of a tensor.

A cell is hashed by its ids and never by its flat index, which can overflow 64 bits.
"""

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats, Integers
from thinstream.compiling import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


def empty_table(count: int) -> NDArray[np.int32]:
    """A hash table for `count` cells, at most a quarter full. A slot holds a row number plus 1."""
    return np.zeros(4 << count.bit_length(), np.int32)


@kernel(inline=True)
def _slot(table: Integers, known: Integers, cells: Integers, e: int) -> int:
    """The slot that holds `cells[e]` as a row of `known`, or else the free one where it belongs."""
    code = np.uint64(0)
    for k in range(cells.shape[1]):
        code = (code + np.uint64(cells[e, k])) * _GOLDEN
        code ^= code >> _HALF
    slot = np.int64((code * _GOLDEN) >> _HALF) & (table.size - 1)
    while table[slot]:
        same = True
        for k in range(cells.shape[1]):
            same &= known[table[slot] - 1, k] == cells[e, k]
        if same:
            break
        slot = (slot + 1) & (table.size - 1)
    return slot  # type: ignore[return-value]


@kernel()
def survey(coords: Integers, sizes: Integers) -> tuple[int, bool]:
    """Raise `sizes` to cover the ids. Return the lowest, and whether the rows strictly ascend."""
    lowest, ascending = 0, True
    for k in range(coords.shape[1]):
        highest = -1
        for e in range(len(coords)):
            lowest, highest = min(lowest, coords[e, k]), max(highest, coords[e, k])
        sizes[k] = max(sizes[k], min(highest, 2**62) + 1)
    for e in range(1, len(coords)):
        above = False
        for k in range(coords.shape[1] - 1, -1, -1):
            step = coords[e, k] - coords[e - 1, k]
            above = (step > 0) | ((step == 0) & above)
        if not above:
            ascending = False
            break
    return lowest, ascending


@kernel()
def stamp(latest: Integers, coords: Integers, now: int) -> None:
    """latest[k, i] = now, for each id i that `coords` has in mode k."""
    for e in range(len(coords)):
        for k in range(coords.shape[1]):
            latest[k, coords[e, k]] = now


@kernel()
def merge(table: Integers, coords: Integers, values: Floats) -> int:
    """Add up repeated cells, in place and in order of first appearance. Return how many remain.

    `table` starts empty and ends as the index of those that remain. O(n order).
    """
    count = 0
    for e in range(len(coords)):
        slot = _slot(table, coords, coords, e)
        if table[slot]:
            values[table[slot] - 1] += values[e]
        else:
            for k in range(coords.shape[1]):
                coords[count, k] = coords[e, k]
            values[count] = values[e]
            count += 1
            table[slot] = count
    return count


@kernel()
def nonzeros(flat: Floats, shape: Integers, coords: Integers, values: Floats) -> None:
    """List the nonzeros of a C-ordered tensor, until `values` is full. O(cells)."""
    last = len(shape) - 1
    count = 0
    for fibre in range(flat.size // shape[last]):
        first = count
        for i in range(shape[last]):
            if count < len(values):  # written always and kept if nonzero: nothing to mispredict
                coords[count, last] = i
                values[count] = flat[fibre * shape[last] + i]
                count += values[count] != 0
        rest = fibre
        for k in range(last - 1, -1, -1):
            for e in range(first, count):
                coords[e, k] = rest % shape[k]
            rest //= shape[k]


def advanced(seed: int, count: int) -> int:
    """The seed whose random numbers are those of `seed` after the first `count`."""
    return (seed + count * int(_GOLDEN) + 2**63) % 2**64 - 2**63


@kernel(inline=True)
def _below(seed: int, counter: int, limit: int) -> int:
    """SplitMix64's output number `counter`, scaled to [0, limit)."""
    z = np.uint64(seed) + np.uint64(counter) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(np.int64(z >> np.uint64(11)) * 2.0**-53 * limit)  # type: ignore[return-value]


@kernel()
def draw(
    table: Integers,
    coords: Integers,
    values: Floats,
    shape: Integers,
    nnz: int,
    listed: int,
    size: int,
    seed: int,
    cells: Integers,
    x: Floats,
) -> None:
    """Fill `cells` (n, order) and `x` (n,) with samples of `size` cells, one after another.

    A sample's first `listed` cells come from the first `nnz` of `coords` (each once, if that is
    all of them), and the others from the whole tensor. With an empty `table`, `values` is a dense
    tensor. A cell depends on `seed` and its position alone, so every device draws the same.
    """
    order = len(shape)
    for first in range(0, len(x), size):
        for j in range(listed):
            e = first + j
            pick = j if listed == nnz else _below(seed, e * order, nnz)
            for k in range(order):
                cells[e, k] = coords[pick, k]
            x[e] = values[pick]
        for e in range(first + listed, first + size):
            flat = 0
            for k in range(order):
                cells[e, k] = _below(seed, e * order + k, shape[k])
                flat = flat * shape[k] + cells[e, k]
            if table.size:
                row = table[_slot(table, coords, cells, e)]
                x[e] = values[row - 1] if row else 0.0
            else:
                x[e] = values[flat]
