"""The per-event work of the default rule, over the arrays that `layout` describes."""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.lanes import WIDTH, load, prefetch, spread, store, total
from thinstream.compiling import kernel
from thinstream.tracking import layout as at
from thinstream.tracking.clock import exponent, unit
from thinstream.tracking.staleness import staleness
from thinstream.tracking.tables import claim_slot, home, id_home, probe_cell, probe_id

BLOCK = 64  # events whose ids are looked up before their cells
_SWEEPING = 2048  # a batch that changes this many cells, and a fifth of all, is simply refreshed
_CACHED = 1 << 15  # a table of up to this many rows is not worth prefetching


@kernel(inline=True)
def _kronecker(work: Array, length: int, rows: Array, start: int, rank: int) -> int:
    """Multiply out `work[-1, :length]` by the row at `start`, and return the new length."""
    for index in range(length - 1, -1, -1):
        factor = work[-1, np.uint64(index)]
        for column in range(rank):
            work[-1, np.uint64(index * rank + column)] = factor * rows[0, np.uint64(start + column)]
    return length * rank


@kernel(inline=True)
def _row(modes: Array, mode: int, slot: int) -> int:
    """Where a slot's row starts in `rows`, or -1 if it has none."""
    fitted = 0 <= slot < modes[mode, at.FITTED]
    return modes[mode, at.OFFSET] + slot * modes[mode, at.STRIDE] if fitted else -1


@kernel(inner=True)
def _inspect(coords: Array, values: Array, times: Array, tally: Any, order: int) -> int:
    """Check a batch before anything changes, and note its latest time and largest value."""
    if coords.shape[1] != order:
        return at.INVALID
    bits = 0
    for number in coords.flat:
        bits |= number
    if not 0 <= bits <= at.MAX_ID:
        return at.INVALID
    peak, signed = (0.0 if len(values) else 1.0), False
    for value in values:
        if not abs(value) <= at.MAX_VALUE:
            return at.INVALID
        peak, signed = max(peak, abs(value)), signed or value < 0
    latest = -math.inf if len(times) else (tally.now if tally.now > -math.inf else 0) + len(coords)
    for time in times:
        if not math.isfinite(time):
            return at.INVALID
        latest = max(latest, time)
    tally.latest, tally.peak, tally.signed = latest, peak, tally.signed | signed
    if peak > 0:
        level = math.log2(peak) + exponent(tally, latest)
        if level > at.MAX_LEVEL or (level < -at.MAX_LEVEL and tally.norm2 + tally.moved2 == 0):
            return at.RESCALE
    return at.FRESH


@kernel(inline=True)
def _enter(
    coords: Array, values: Array, times: Array, tally: Any, modes: Array, ids: Array, table: Array,
    slots: Array, weights: Array, work: Array, order: int,
) -> int:  # fmt: skip
    """Add events to their cells' pending values, until a table is full.

    Lists the distinct cells in `work`, after its `BLOCK` rows of scratch, and returns their count.
    """
    count, distinct, now = len(coords), 0, tally.now
    first_tick, per_tick = tally.latest - count + 1, np.exp2(min(tally.rate, 1000.0) / 2)
    listed = work.shape[1] * BLOCK
    root, root_time = 0.0, math.nan  # a square root, as the factor itself can overflow
    for first in range(0, count, BLOCK):
        size = min(BLOCK, count - first)
        if tally.cells + size > len(slots) or 4 * (tally.ids + order * size) > len(ids):
            break
        if listed + distinct + size > work.size:  # a cell whose pending value was 0 is listed anew
            break
        # Each stage asks memory for what the next will read, so that the waits overlap.
        for row in range(first, (first + size) * (len(ids) > _CACHED)):
            for mode in range(order):
                prefetch(ids, id_home(ids, order, mode, coords[np.uint64(row), mode]), 0)
        for row in range(size):
            for mode in range(order):
                number = coords[np.uint64(first + row), mode]
                work[np.uint64(row), mode] = claim_slot(ids, modes, tally, mode, number)
            work[np.uint64(row), order] = home(table, work, row, order)
            prefetch(table, np.int64(work[np.uint64(row), order]), 0)
        for row in range(size * (len(slots) > _CACHED)):
            found = np.int64(max(table[work[np.uint64(row), order]], 0))
            prefetch(slots, found, 0)
            prefetch(weights, at.PENDING, found)
        for row in range(size):
            event = np.uint64(first + row)
            time = times[event] if len(times) else first_tick + first + row
            now = max(now, time)
            if row and root > 1e-100 and not len(times):
                root *= per_tick
            elif time != root_time and (tally.rate or not root):
                root, root_time = np.exp2(exponent(tally, time) / 2), time
            value = (values[event] if len(values) else 1.0) * root * root
            if value == 0:
                continue
            place: Any = np.int64(work[np.uint64(row), order])
            place = probe_cell(table, slots, place, work, row, order)
            if table[np.uint64(place)] < 0:
                table[place] = tally.cells
                for mode in range(order):
                    slots[tally.cells, mode] = work[row, mode]
                tally.cells += 1
            cell = np.uint32(table[np.uint64(place)])
            work.flat[np.uint64(listed + distinct)] = cell
            distinct += weights[at.PENDING, cell] == 0
            weights[at.PENDING, cell] += value
        tally.done += size
    tally.now = now
    return distinct


@kernel(inline=True)
def _commit(tally: Any, weights: Array, cell: int) -> float:
    """Move a cell's pending value into it, and return that value."""
    value = weights[at.PENDING, cell]
    tally.growth2 += value * (2 * weights[at.VALUE, cell] + value)
    tally.moved2 += value * (2 * weights[at.MOVED, cell] + value)
    weights[at.VALUE, cell] += value
    weights[at.MOVED, cell] += value
    weights[at.PENDING, cell] = 0.0
    return value


@kernel(allocates=False)
def absorb(
    coords: Array,
    values: Array,
    times: Array,
    state: Array,
    modes: Array,
    ids: Array,
    table: Array,
    slots: Array,
    weights: Array,
    work: Array,
    rows: Array,
    cores: Array,
    spectra: Array,
) -> int:
    """Add events to the cells and to the core, so that C = A x U' in every mode stays exact.

    Empty `values` are ones and empty `times` are ticks. O(1) an event, and O(core) for each
    distinct cell.
    """
    tally, order, count = state[0], len(modes), len(coords)
    tally.done = 0
    status = _inspect(coords, values, times, tally, order)
    if status != at.FRESH:
        return status

    if order == 2:  # a constant order unrolls the loops
        distinct = _enter(coords, values, times, tally, modes, ids, table, slots, weights, work, 2)
    else:
        distinct = _enter(
            coords, values, times, tally, modes, ids, table, slots, weights, work, order
        )
    status = at.FULL if tally.done < count else status

    listed, width = BLOCK * (order + 1), modes[-1, at.SPAN]
    if distinct >= max(_SWEEPING, tally.cells // 5):
        for index in range(listed, listed + distinct):
            _commit(tally, weights, work.flat[index])
        distinct, tally.dense_inside = 0, math.inf
    for index in range(listed, listed + distinct):
        cell = work.flat[index]
        value = _commit(tally, weights, cell)
        first, start = _row(modes, 0, slots[cell, 0]), _row(modes, order - 1, slots[cell, -1])
        length, source, top = modes[0, at.SPAN] * (min(first, start) >= 0), rows, 0
        if order > 2 and length:
            cores[at.SCRATCH, 0], length = 1.0, 1
            for mode in range(order - 1):
                row = _row(modes, mode, slots[cell, mode])
                length = _kronecker(cores, length * (row >= 0), rows, row, modes[mode, at.RANK])
            source, top, first = cores, at.SCRATCH, 0
        for lane in range(0, width if length else 0, WIDTH):
            scaled, to = spread(value) * load(rows, 0, start + lane), lane
            for fibre in range(first, first + length):
                term = spread(source[top, np.uint64(fibre)]) * scaled
                store(cores, at.DELTA, to, load(cores, at.DELTA, to) + term)
                to += width
    return max(status, staleness(state, modes, cores, spectra))


@kernel(allocates=False)
def evaluate(
    coords: Array, out: Array, work: Array, state: Array, modes: Array, ids: Array, rows: Array,
    cores: Array,
) -> bool:  # fmt: skip
    """Write the model's value at each of `coords`; False if they are invalid. O(core) a cell.

    Above order 2, `work` is scratch as long as a core.
    """
    order = len(modes)
    if coords.shape[1] != order:
        return False
    width = modes[-1, at.SPAN]
    worth = unit(state)
    for event in range(len(coords)):
        length, source, first, start = 1, rows, 0, 0
        if order > 2:
            work[0, 0], source = 1.0, work
        for mode in range(order):
            number = coords[event, mode]
            if not 0 <= number <= at.MAX_ID:
                return False
            start = _row(modes, mode, ids[probe_id(ids, order, mode, number), 1])
            length *= start >= 0
            if order == 2 and not mode:
                length, first = length * modes[0, at.RANK], start
            elif mode < order - 1:
                length = _kronecker(work, length, rows, start, modes[mode, at.RANK])
        value = spread(0.0)
        for lane in range(0, width if length else 0, WIDTH):
            sums = spread(0.0)
            for fibre in range(length):
                factor = spread(source[0, np.uint64(first + fibre)])
                sums = sums + factor * load(cores, at.CURRENT, fibre * width + lane)
            value = value + sums * load(rows, 0, start + lane)
        out[event] = total(value) * worth
    return True
