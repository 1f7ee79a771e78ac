"""Kernels for section 2.2 of the paper: keep the c log n largest entries of each column.

The sparse columns W are stored as U0. They are not orthonormal, so R is set to the inverse of the
Cholesky factor of W'W: then U = W R is, and the next update is Brand's, unchanged.
"""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.lanes import WIDTH, load, spread, total
from thinstream.compiling import kernel
from thinstream.tracking.layout import MAX_ORDER
from thinstream.tracking.rules import bases
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.cores import align, mix
from thinstream.tracking.rules.squares import add_row, clear, dot, set_row


@kernel(inline=True, inner=True)
def _select(values: Array, count: int, wanted: int) -> float:
    """Quickselect: move the `wanted` largest of `values[:count]` to the front; return the least."""
    low, high = 0, count - 1
    while low < high:
        pivot, left, right = values[(low + high) // 2], low, high
        while left <= right:
            while values[left] > pivot:
                left += 1
            while values[right] < pivot:
                right -= 1
            if left <= right:
                values[left], values[right] = values[right], values[left]
                left, right = left + 1, right - 1
        if wanted - 1 <= right:
            high = right
        elif wanted - 1 >= left:
            low = left
        else:
            break
    return values[wanted - 1]


@kernel(inline=True, inner=True)
def _find_largest(
    column: Array, keep: int, guess: float, chosen: Array, sizes: Array
) -> tuple[int, float]:
    """Put the places of the `keep` largest nonzeros in `chosen`; return how many, and the least.

    The `guess` at that only spares the search most entries: the result does not depend on it.
    """
    found, floor = 0, 0.8 * guess
    while True:
        found = 0
        for index in range(len(column)):
            size = abs(column[index])
            sizes[np.uint64(found)], chosen[np.uint64(found)] = size, index
            found += size > floor
        if found >= keep or floor == 0:
            break
        floor = 0.0
    if found < keep:
        return found, 0.0
    cut, ties, count = _select(sizes, found, keep), 0, 0
    for index in range(keep):
        ties += sizes[index] == cut
    for index in range(found):
        size, chosen[count] = abs(column[chosen[index]]), chosen[index]
        count += size > cut or (size == cut and ties > 0)
        ties -= size == cut
    return count, cut


@kernel(inline=True, inner=True)
def _remove(slot: int, tally: Any, modes: Array, table: Array, slots: Array, rows: Array) -> None:
    """Free a slot. The last slot takes its number, and later keys close the gap in the table."""
    mask = len(table) - 1
    place = bases.place_of(table, slots[slot, 0])
    table[place, 0] = table[place, 1] = -1
    while table[(place + 1) & mask, 1] >= 0:
        place = (place + 1) & mask
        key, other = table[place, 0], table[place, 1]
        table[place, 0] = table[place, 1] = -1
        bases.enter(table, key, other)
    modes[slots[slot, 0] % MAX_ORDER, at.COUNT] -= 1
    tally.slots -= 1
    if slot < tally.slots:
        slots[slot, 0], slots[slot, 1] = slots[tally.slots, 0], slots[tally.slots, 1]
        for column in range(rows.shape[1]):
            rows[slot, column] = rows[tally.slots, column]
        bases.enter(table, slots[slot, 0], slot)


@kernel(inline=True, inner=True)
def _whiten(gram: Array, core: Array, modes: Array, mode: int, frame: Array, rank: int) -> bool:
    """With W'W = T'T, set R to the inverse of T and multiply the core by T.

    False, with both unchanged, if the columns are close to dependent.
    """
    live = modes[mode, at.LIVE]
    for row in range(live):
        for earlier in range(row):
            add_row(gram, row, -gram[earlier, row], gram, earlier)
        if not gram[row, row] > 1e-4:
            return False
        scale = 1 / math.sqrt(gram[row, row])
        for column in range(live):
            gram[row, column] = gram[row, column] * scale if column >= row else 0.0
    for row in range(live - 1, -1, -1):
        for later in range(row + 1, live):
            add_row(frame, row, -gram[row, later], frame, later)
        for column in range(live):
            frame[row, column] /= gram[row, row]
            frame[rank + column, row] = gram[row, column]
    for row in range(live):
        for column in range(row, live):
            own = gram[row, row] if column == row else 1.0
            mix(core, modes, mode, row, column, (own, gram[row, column] * (column > row), 0.0, 1.0))
    return True


@kernel(inline=True, inner=True)
def _gershgorin(gram: Array, size: int) -> float:
    """A bound on the largest eigenvalue."""
    largest = 0.0
    for row in range(size):
        reach = 0.0
        for column in range(size):
            reach += abs(gram[row, column])
        largest = max(largest, reach)
    return largest


@kernel()
def sparsify(
    tallies: Array, modes: Array, table: Array, slots: Array, rows: Array, turns: Array,
    frames: Array, cores: Array, work: Array,
) -> bool:  # fmt: skip
    """Sparsify the singular vectors; False if the factors then need a repair. O(k^3 log n)."""
    tally, order, rank, size = tallies[0], len(modes), rows.shape[1], 2
    for mode in range(order):
        align(cores, modes, mode, frames[mode], work, 0.0)
        size = max(size, modes[mode, at.SIZE])
    keep = math.ceil(min(tally.c * math.log(size), 2.0**40))
    room, width = tally.slots + 1, frames.shape[2]
    members, chosen, sizes = (
        np.empty(room, np.int64),
        np.empty((rank, room), np.int64),
        np.empty(room),
    )
    small, large, counts = (
        np.empty((room, width)),
        np.empty((room, width)),
        np.empty(rank, np.int64),
    )
    vectors, gram = work[at.VECTORS], work[at.GRAM]
    sound, gain = True, 1 + 1e-5  # how much the modes before this one can magnify its loss
    for mode in range(order):
        frame, live, count = frames[mode], modes[mode, at.LIVE], 0
        for slot in range(tally.slots):
            members[count] = slot
            count += slots[slot, 0] % MAX_ORDER == mode
        for index in range(count):
            slot = members[index]
            bases.factor_row(vectors, rows[slot], slots[slot, 1], modes, mode, turns, frame)
            set_row(small, index, 1.0, vectors, 0)
            clear(large, index)
        modes[mode, at.EPOCH] = 0
        bases.restart(frame, rank, live)

        cuts = work[at.CUTS, mode]
        for column in range(live):
            counts[column], cuts[column] = _find_largest(
                small[:count, column], keep, cuts[column], chosen[column], sizes
            )
            for index in chosen[column, : counts[column]]:
                large[index, column], small[index, column] = small[index, column], 0.0
        for column in range(live):
            clear(gram, column)
            for index in chosen[column, : counts[column]]:
                add_row(gram, column, large[index, column], large, index)

        lost = 0.0
        for lane in range(0, width, WIDTH):
            sums = spread(0.0)
            for index in range(count):
                sums = sums + load(small, index, lane) * load(small, index, lane)
            lost += total(sums * load(work[at.PER_MODE], mode, lane))
        if lost:
            tally.discarded += gain * math.sqrt(lost)
            tally.diffuse += gain * math.sqrt(lost)
            tally.orthogonal = False
        for index in range(count - 1, -1, -1):
            slot = members[index]
            slots[slot, 1] = 0
            for column in range(rank):
                rows[slot, column] = large[index, column]
            if dot(large, index, large, index) == 0:
                _remove(slot, tally, modes, table, slots, rows)
        gain *= math.sqrt(_gershgorin(gram, live))
        sound = _whiten(gram, cores[at.CORE], modes, mode, frame, rank) and sound
    return sound
