"""The per-event work of the default rule, over the arrays that `layout` describes."""

import math
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.lanes import WIDTH, load, prefetch, spread, store, total
from thinstream.compiling import kernel
from thinstream.tracking import layout as at

# A refresh is due once this share of the squared error might be recoverable. The promise of
# 1.02 x the best error allows 0.039; the rest is left for the refresh's own shortfall.
ALLOWANCE = 0.025
ROUNDING_ALLOWANCE = 5e-13  # of the squared norm
BLOCK = 64  # events whose ids are looked up before their cells
_SWEEPING = 2048  # a batch that changes this many cells, and a fifth of all, is simply refreshed
_CACHED = 1 << 15  # a table of up to this many rows is not worth prefetching
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel(inline=True)
def _mix(key: int) -> int:
    product = np.uint64(key) * _GOLDEN
    return np.int64(((product ^ (product >> np.uint64(32))) * _GOLDEN) >> np.uint64(32))  # type: ignore[return-value]


@kernel(inline=True)
def _id_home(ids: Array, order: int, mode: int, number: int) -> int:
    """The row of `ids`, a table of (key, slot), where the search for an id starts.

    Small ids, which are the usual ones, index its second half; the first is open-addressed.
    """
    half = len(ids) >> 1
    if number * order + mode < half:
        return half + number * order + mode
    return _mix(number * at.MAX_ORDER + mode) & (half - 1)


@kernel(inline=True)
def _probe_id(ids: Array, order: int, mode: int, number: int) -> int:
    """The row of `ids` where an id is, or belongs."""
    place, key = np.uint64(_id_home(ids, order, mode, number)), number * at.MAX_ORDER + mode
    while ids[place, 0] != key and ids[place, 0] >= 0:
        place = np.uint64((np.int64(place) + 1) & ((len(ids) >> 1) - 1))
    return np.int64(place)  # type: ignore[return-value]


@kernel(inline=True)
def _claim_slot(ids: Array, modes: Array, tally: Any, mode: int, number: int) -> int:
    place = np.uint64(_probe_id(ids, len(modes), mode, number))
    if ids[place, 1] < 0:
        ids[place, 0], ids[place, 1] = number * at.MAX_ORDER + mode, modes[mode, at.SLOTS]
        modes[mode, at.SLOTS] += 1
        modes[mode, at.SIZE] = max(modes[mode, at.SIZE], number + 1)
        tally.ids += 1
    return ids[place, 1]


@kernel(inline=True)
def _home(table: Array, slots: Array, row: int, order: int) -> int:
    """Where the search for the cell with the slots `slots[row]` starts."""
    key: Any = 0
    for mode in range(order):
        key = key * 0x100000001B3 + np.int64(slots[np.uint64(row), mode])
    return _mix(key) & (len(table) - 1)


@kernel(inline=True)
def _probe_cell(table: Array, slots: Array, place: int, wanted: Array, row: int, order: int) -> int:
    """Where the cell with the slots `wanted[row]` is, or belongs, in the table of cell numbers."""
    while table[np.uint64(place)] >= 0:
        cell, differs = np.uint32(table[np.uint64(place)]), 0
        for mode in range(order):
            differs |= slots[cell, mode] ^ wanted[np.uint64(row), mode]
        if not differs:
            break
        place = (place + 1) & (len(table) - 1)
    return place


@kernel()
def claim_slots(ids: Array, modes: Array, tally: Any, mode: int, numbers: Array) -> Array:
    """The slot of each id in `numbers`, giving new ids the next slots. The table has room."""
    found = np.empty(len(numbers), np.int64)
    for index in range(len(numbers)):
        found[index] = _claim_slot(ids, modes, tally, mode, numbers[index])
    return found


@kernel()
def list_ids(ids: Array, starts: Array, out: Array) -> None:
    """Write each id to `out[starts[mode] + slot]`."""
    for place in range(len(ids)):
        key = ids[place, 0]
        if key >= 0:
            out[starts[key % at.MAX_ORDER] + ids[place, 1]] = key // at.MAX_ORDER


@kernel()
def index_cells(table: Array, slots: Array, count: int) -> None:
    """Enter the first `count` cells in an empty table."""
    for cell in range(count):
        prefetch(table, _home(table, slots, min(cell + 16, count - 1), slots.shape[1]), 0)
        place = _home(table, slots, cell, slots.shape[1])
        while table[place] >= 0:
            place = (place + 1) & (len(table) - 1)
        table[place] = cell


@kernel(inline=True)
def exponent(tally: Any, time: float) -> float:
    """log2 of the factor by which a value at `time` is stored."""
    return tally.shift + (time - tally.origin) * tally.rate if tally.rate else tally.shift


@kernel(allocates=False)
def exponent_of(state: Array, time: float) -> float:
    return exponent(state[0], time)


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


@kernel(reorder=True)
def count_within(values: Array, cutoff: float) -> int:
    count = 0
    for index in range(len(values)):
        count += abs(values[index]) <= cutoff
    return count


@kernel(reorder=True, allocates=False)
def staleness(state: Array, modes: Array, cores: Array, spectra: Array) -> int:
    """Sum the core, and say whether other subspaces might now fit much better. O(core).

    With d the norm of the change outside the model, they might if d^2 passes the allowance B, or
    if j spare directions, lifted by d, would beat the j weakest: (T_j + d)^2 - S_j^2 > B. That
    supposes that all the change lies along them. Where a matrix only grows, the part that does is
    measured instead: exactly for the spare columns, and for weaker directions by the change's
    inner product with the whole residual.
    """
    tally = state[0]
    inside2 = spanned2 = overlap = drift2 = 0.0
    for index in range(cores.shape[1]):
        base, delta = cores[at.BASE, index], cores[at.DELTA, index]
        spanned2 += delta * delta
        delta *= cores[at.MASK, index]
        cores[at.CURRENT, index] = base + delta
        inside2 += delta * delta
        overlap += base * delta
        drift = base + delta - cores[at.ANCHOR, index]
        drift2 += drift * drift
    tally.inside2, tally.gained2 = inside2, 2 * overlap + inside2

    # A core that has moved this far has lost digits and its diagonal form, which fixes signs.
    if math.sqrt(inside2) + tally.dense_inside > 0.5 * math.sqrt(tally.norm2):
        return at.STALE
    outside = math.sqrt(max(tally.moved2 - inside2, 0.0)) + tally.dense_outside
    error2 = tally.error2 + tally.growth2 - tally.gained2
    if tally.has_dense:  # its overlap with the change is unknown, so take a lower bound
        error2 = max(math.sqrt(tally.error2) - outside, 0.0) ** 2
    allowed = ALLOWANCE * max(error2, 0.0) + ROUNDING_ALLOWANCE * tally.norm2
    if outside * outside > allowed:
        return at.STALE
    drift, along, aligned = math.sqrt(drift2), outside, 0.0
    if len(modes) == 2 and not tally.signed:
        along = math.sqrt(max(spanned2 - inside2, 0.0))
        aligned = (tally.growth2 - tally.gained2 - outside * outside) / 2
    for mode in range(len(spectra)):
        for j in range(modes[mode, at.RANK]):
            spare = spectra[mode, at.SPARE, j]
            lift = min(spare * outside, max(spare * along, aligned))
            weakest = max(spectra[mode, at.WEAKEST, j] - drift, 0.0)
            if spare * spare + 2 * lift + outside * outside - weakest * weakest > allowed:
                return at.DOUBTFUL
    return at.FRESH


@kernel()
def anchor(cores: Array, spectra: Array, mode: int, rank: int, energies: Array) -> None:
    """Note the current core, whose squared singular values in `mode` descend as `energies`."""
    weakest2 = 0.0
    for j in range(rank):
        weakest2 += energies[rank - 1 - j]
        spectra[mode, at.WEAKEST, j] = math.sqrt(weakest2)
    for index in range(cores.shape[1]):
        cores[at.ANCHOR, index] = cores[at.CURRENT, index]


@kernel()
def restart(state: Array, cores: Array, moved: Array, norm2: float, gross2: float) -> None:
    """Start counting change from the core `cores[BASE]`, which a refresh has just written."""
    tally, captured = state[0], 0.0
    for index in range(cores.shape[1]):
        cores[at.CURRENT, index], cores[at.DELTA, index] = cores[at.BASE, index], 0.0
        captured += cores[at.BASE, index] ** 2
    for cell in range(tally.cells):
        moved[cell] = 0.0
    tally.norm2, tally.gross2, tally.error2 = norm2, gross2, max(norm2 - captured, 0.0)
    tally.growth2 = tally.moved2 = tally.gained2 = tally.inside2 = 0.0
    tally.dense_inside = tally.dense_outside = 0.0
    tally.refreshes += 1


@kernel()
def note_spectrum(cores: Array, spectra: Array, mode: int, rank: int, matrix: Array) -> None:
    """Note the spare singular values of an unfolding whose rows are orthogonal, and all others."""
    energies, spare2 = np.zeros(len(matrix) + rank), 0.0
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            energies[row] += matrix[row, column] ** 2
    for j in range(rank):
        spare2 += energies[rank + j]
        spectra[mode, at.SPARE, j] = math.sqrt(spare2)
    anchor(cores, spectra, mode, rank, energies)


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
                prefetch(ids, _id_home(ids, order, mode, coords[np.uint64(row), mode]), 0)
        for row in range(size):
            for mode in range(order):
                number = coords[np.uint64(first + row), mode]
                work[np.uint64(row), mode] = _claim_slot(ids, modes, tally, mode, number)
            work[np.uint64(row), order] = _home(table, work, row, order)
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
            place = _probe_cell(table, slots, place, work, row, order)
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
    tally, order = state[0], len(modes)
    if coords.shape[1] != order:
        return False
    width = modes[-1, at.SPAN]
    unit = np.exp2(min(-exponent(tally, tally.now), 1000.0))
    for event in range(len(coords)):
        length, source, first, start = 1, rows, 0, 0
        if order > 2:
            work[0, 0], source = 1.0, work
        for mode in range(order):
            number = coords[event, mode]
            if not 0 <= number <= at.MAX_ID:
                return False
            start = _row(modes, mode, ids[_probe_id(ids, order, mode, number), 1])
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
        out[event] = total(value) * unit
    return True
