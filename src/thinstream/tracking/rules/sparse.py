"""Kernels for section 2.2 of the paper: keep the c log n largest entries of each column.

The sparse columns W are stored as U0. They are not orthonormal, so R is set to the inverse of the
Cholesky factor of W'W: then U = W R is, and the next update is Brand's, unchanged.
"""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking.layout import MAX_ORDER
from thinstream.tracking.rules import bases
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.cores import align, mix
from thinstream.tracking.rules.squares import add_row, clear, dot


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
def _keep_largest(
    rows: Array, members: Array, column: int, keep: int, cuts: Array, sizes: Array
) -> float:
    """Zero all but `keep` entries of a column, and return the squared norm of those.

    The last cut only spares the search most entries; the result does not depend on it.
    """
    found = 0
    for floor in (0.8 * cuts[column], 0.0):
        found = 0
        for slot in members:
            sizes[found] = abs(rows[slot, column])
            found += sizes[found] > floor
        if found >= keep or floor == 0:
            break
    cut = cuts[column] = _select(sizes, found, keep) if found >= keep else 0.0
    ties, dropped = 0, 0.0
    for index in range(min(keep, found)):
        ties += sizes[index] == cut
    for slot in members:
        entry = rows[slot, column]
        kept = entry if abs(entry) > cut else 0.0
        if abs(entry) == cut and ties:
            kept, ties = entry, ties - 1
        rows[slot, column] = kept
        dropped += (entry - kept) ** 2
    return dropped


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
    room, sizes = np.empty(tally.slots, np.uint64), np.empty(tally.slots + 1)
    vectors, gram = work[at.VECTORS], work[at.GRAM]
    sound, gain = True, 1 + 1e-5  # how much the modes before this one can magnify its loss
    for mode in range(order):
        live, count, energies = modes[mode, at.LIVE], 0, work[at.PER_MODE, mode]
        bases.fold(mode, tally.slots, modes, slots, rows, turns, frames[mode], vectors)
        for slot in range(tally.slots):
            room[count] = slot
            count += slots[slot, 0] % MAX_ORDER == mode
        members, lost = room[:count], 0.0
        for column in range(live):
            dropped = _keep_largest(rows, members, column, keep, work[at.CUTS, mode], sizes)
            lost += dropped * energies[column]
            clear(gram, column)
        if lost:
            tally.discarded += gain * math.sqrt(lost)
            tally.diffuse += gain * math.sqrt(lost)
            tally.orthogonal = False
        clear(vectors, 0)
        for index in range(count - 1, -1, -1):
            slot = int(np.int64(members[index]))
            for column in range(rank):
                vectors[0, column] = rows[slot, column]
            if dot(vectors, 0, vectors, 0) == 0:
                _remove(slot, tally, modes, table, slots, rows)
            for column in range(live):
                add_row(gram, column, vectors[0, column], vectors, 0)
        largest = 0.0  # Gershgorin's bound on the largest eigenvalue
        for column in range(live):
            total = 0.0
            for other in range(live):
                total += abs(gram[column, other])
            largest = max(largest, total)
        gain *= math.sqrt(largest)
        sound = _whiten(gram, cores[at.CORE], modes, mode, frames[mode], rank) and sound
    return sound
