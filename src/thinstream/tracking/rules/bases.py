"""Kernels for factors with deferred rotation: an update writes one row, and never all n.

A mode's factor is U = U0 R. Its *frame* stacks R, the transpose of R's inverse, and the rows of U
for the events in hand. Extending or rotating U acts on the frame's columns alone.

R turns singular when a new direction displaces an old one. It then joins `turns` and a new *epoch*
starts with R = I, so a row last written in an earlier epoch e is U0[i] turns[e] R. Once there are
sqrt(n / k) epochs, all are folded into U0.
"""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking import clock
from thinstream.tracking.layout import MAX_ID, MAX_ORDER
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.squares import add_row, clear, combine, dot, set_row
from thinstream.tracking.sketch import scramble

_STRETCH = 900.0  # the squared factor by which R or its inverse may magnify rounding


@kernel(inline=True, inner=True)
def place_of(table: Array, key: int) -> int:
    """Where `key` is, or belongs. An empty place has the slot -1."""
    mask = len(table) - 1
    place = scramble(key) & mask
    while table[place, 0] != key and table[place, 1] >= 0:
        place = (place + 1) & mask
    return place


@kernel(inline=True, inner=True)
def enter(table: Array, key: int, slot: int) -> None:
    place = place_of(table, key)
    table[place, 0], table[place, 1] = key, slot


@kernel()
def index_slots(table: Array, slots: Array, count: int) -> None:
    for slot in range(count):
        enter(table, slots[slot, 0], slot)


@kernel(inline=True, inner=True)
def factor_row(
    out: Array, row: Array, epoch: int, modes: Array, mode: int, turns: Array, frame: Array
) -> None:
    """Put the row of U in `out[0]`, given the `row` of U0. O(k^2)."""
    if epoch == modes[mode, at.EPOCH]:
        combine(out, 0, row, frame, len(row))
    else:
        combine(out, 1, row, turns[mode, epoch], len(row))
        combine(out, 0, out[1], frame, len(row))


@kernel()
def factor_rows(
    out: Array, mode: int, count: int, modes: Array, slots: Array, rows: Array, turns: Array,
    frame: Array, vectors: Array,
) -> None:  # fmt: skip
    """Write the row of U for each slot of `mode` to `out`, which may be `rows`. O(n k^2)."""
    for slot in range(count):
        if slots[slot, 0] % MAX_ORDER == mode:
            factor_row(vectors, rows[slot], slots[slot, 1], modes, mode, turns, frame)
            for column in range(rows.shape[1]):
                out[slot, column] = vectors[0, column]


@kernel(inline=True, inner=True)
def restart(frame: Array, rank: int, live: int) -> None:
    """R = I."""
    for row in range(2 * rank):
        clear(frame, row)
    for row in range(live):
        frame[row, row] = frame[rank + row, row] = 1.0


@kernel(inline=True, inner=True)
def extend(frame: Array, rank: int, ids: Array, last: int, width: int, rho: float) -> None:
    """Equations 2.5 and 2.6: append p / rho to U, where p = x - U U'x and x is a unit vector.

    `ids` are those of the events in hand, and x is at the one numbered `last`. O(k^2).
    """
    m = 2 * rank + last
    for row in range(rank):
        frame[row, width] = -dot(frame, row, frame, m) / rho
    for event in range(last + 1):
        row = 2 * rank + event
        frame[row, width] = rho if ids[event] == ids[last] else -dot(frame, row, frame, m) / rho


@kernel(inner=True)
def narrow(frame: Array, rank: int, modes: Array, mode: int, vectors: Array) -> bool:
    """Drop the columns that are not kept, updating R's inverse by Sherman-Morrison. O(k^2) each.

    Returns whether R is still well conditioned.
    """
    live, kept = modes[mode, at.LIVE], modes[mode, at.KEPT]
    sound = kept == live
    for column in range(kept, modes[mode, at.WIDTH]):
        pivot = 1.0
        clear(vectors, 0)
        for row in range(live):
            pivot -= frame[row, column] * frame[rank + row, column]
            add_row(vectors, 0, frame[row, column], frame, rank + row)
        sound = sound and abs(pivot) > 0.01
        for row in range(live if sound else 0):
            add_row(frame, rank + row, frame[rank + row, column] / pivot, vectors, 0)
        for row in range(len(frame)):
            frame[row, column] = 0.0
    modes[mode, at.LIVE] = modes[mode, at.WIDTH] = kept
    grown = shrunk = 0.0
    for row in range(live):
        grown += dot(frame, row, frame, row)
        shrunk += dot(frame, rank + row, frame, rank + row)
    return sound and grown < 4 * live + 12 and shrunk < live + _STRETCH


@kernel(inner=True)
def fold(
    mode: int, count: int, modes: Array, slots: Array, rows: Array, turns: Array, frame: Array,
    vectors: Array,
) -> None:  # fmt: skip
    """Carry out all deferred rotation, so that U0 = U. O(n k^2)."""
    factor_rows(rows, mode, count, modes, slots, rows, turns, frame, vectors)
    if modes[mode, at.EPOCH]:
        for slot in range(count):
            if slots[slot, 0] % MAX_ORDER == mode:
                slots[slot, 1] = 0
    modes[mode, at.EPOCH] = 0
    restart(frame, rows.shape[1], modes[mode, at.LIVE])


@kernel(inner=True)
def close_epoch(
    mode: int, count: int, modes: Array, slots: Array, rows: Array, turns: Array, frame: Array,
    vectors: Array,
) -> bool:  # fmt: skip
    """Move R to `turns`; False if that has magnified the factor's loss of orthogonality."""
    rank, current = rows.shape[1], modes[mode, at.EPOCH]
    sound = True
    for epoch in range(current + 1):
        turn, stretch = turns[mode, epoch], 0.0
        for row in range(rank):
            if epoch < current:
                set_row(vectors, 0, 1.0, turn, row)
                combine(turn, row, vectors[0], frame, rank)
            else:
                set_row(turn, row, 1.0, frame, row)
            stretch += dot(turn, row, turn, row)
        sound = sound and stretch < rank + _STRETCH
    modes[mode, at.EPOCH] += 1
    restart(frame, rank, modes[mode, at.LIVE])
    if (current + 1) ** 2 * rank > count:
        fold(mode, count, modes, slots, rows, turns, frame, vectors)
    return sound


@kernel(inner=True)
def store(
    key: int, wanted: int, tally: Any, modes: Array, table: Array, slots: Array, rows: Array,
    turns: Array, frame: Array, vectors: Array,
) -> bool:  # fmt: skip
    """Make `frame[wanted]` the row of U for `key`; False if it needs none. O(k^2)."""
    rank, mode = rows.shape[1], key % MAX_ORDER
    slot = table[place_of(table, key), 1]
    if slot < 0:
        if dot(frame, wanted, frame, wanted) == 0:
            return False
        slot = tally.slots
        tally.slots += 1
        modes[mode, at.COUNT] += 1
        enter(table, key, slot)
        slots[slot, 0], slots[slot, 1] = key, -1
    row = rows[slot]
    if slots[slot, 1] != modes[mode, at.EPOCH]:
        slots[slot, 1] = modes[mode, at.EPOCH]
        for column in range(rank):
            row[column] = dot(frame, wanted, frame, rank + column)
    # As a correction, so that the inverse's own rounding hardly counts.
    combine(vectors, 0, row, frame, rank)
    add_row(vectors, 0, -1.0, frame, wanted)
    for column in range(rank):
        row[column] -= dot(vectors, 0, frame, rank + column)
    return True


def epochs_for(slots: int, rank: int) -> int:
    return math.isqrt(slots // rank) + 2


@kernel()
def evaluate(
    coords: Array, out: Array, tallies: Array, modes: Array, table: Array, slots: Array,
    rows: Array, turns: Array, frames: Array, cores: Array,
) -> bool:  # fmt: skip
    """Write the model's value at each of `coords`; False if they are invalid. O(core) a cell."""
    order = len(modes)
    if coords.shape[1] != order:
        return False
    unit = clock.unit(tallies)
    # Private, so that threads may read at once
    vectors, values = np.empty((2, frames.shape[2])), np.empty(cores.shape[1])
    for event in range(len(coords)):
        source, known = cores[at.CORE], True
        for mode in range(order):
            if not 0 <= coords[event, mode] <= MAX_ID:
                return False
            slot = table[place_of(table, coords[event, mode] * MAX_ORDER + mode), 1]
            known = known and slot >= 0
            if known:
                factor_row(vectors, rows[slot], slots[slot, 1], modes, mode, turns, frames[mode])
                after = modes[mode, at.AFTER]
                for index in range(after):
                    values[index] = source[index] * vectors[0, 0]
                for column in range(1, modes[mode, at.LIVE]):
                    part = source[column * after :]
                    for index in range(after):
                        values[index] += part[index] * vectors[0, column]
                source = values
        out[event] = values[0] * unit if known else 0.0
    return True
