"""Kernels for the paper's equations under events. None costs more with more ids.

Every rule extends each factor by the event's direction, forms the small tensor K in those bases,
and brings K back to the ranks. A matrix is the case of order 2.
"""

import math
from typing import Any

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking.layout import MAX_ID, MAX_LEVEL, MAX_ORDER, MAX_VALUE
from thinstream.tracking.rules import bases, squares
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.cores import clip, gram, mix, outer, reflect, split, steady
from thinstream.tracking.rules.squares import clear, copy, dot
from thinstream.tracking.sketch import cell_code, deposit, scramble

RIDGE = 1e-14  # of ||K||^2, which keeps the classical equations finite where S is singular
NO_OVERLAP = 1e-12  # a K-step this small, relative to the update, is rounding
_IN_SPAN = 1e-13  # rho^2 = 1 - m'm has cancelled to noise below this


@kernel()
def _project(
    coords: Array, event: int, tally: Any, modes: Array, table: Array, slots: Array, rows: Array,
    turns: Array, frames: Array, vectors: Array,
) -> float:  # fmt: skip
    """Equations 2.5 and 2.6: [U x] = Q R in each mode, leaving R's last column in the frame.

    The BUG integrator extends a mode only by its K-step, which is zero unless the event overlaps
    the model in all other modes. Returns the share of the event's square that this misses.
    """
    order, rank = len(modes), rows.shape[1]
    weight, overlaps = abs(vectors[at.WEIGHTS, event]), vectors[at.OVERLAPS]
    complete = 0  # a bit for each mode whose factor is square and has this id
    for mode in range(order):
        frame, m = frames[mode], frames[mode, 2 * rank + event]
        slot = table[bases.place_of(table, coords[event, mode] * MAX_ORDER + mode), 1]
        clear(m)
        if slot >= 0:
            bases.factor_row(vectors, rows[slot], slots[slot, 1], modes, mode, turns, frame)
            copy(m, vectors[0], len(m))
            complete |= (modes[mode, at.COUNT] == modes[mode, at.LIVE]) << mode
        for earlier in range(event):
            if coords[earlier, mode] == coords[event, mode]:
                copy(m, frame[2 * rank + earlier], len(m))
        overlaps[mode] = dot(m, m, len(m))
    caught = 1.0
    for mode in range(order):
        rho2 = 1 - overlaps[mode]
        if complete >> mode & 1 or weight == 0:
            continue
        tally.rounding += weight * 1e-12 / math.sqrt(max(rho2, 1e-12))
        if rho2 < _IN_SPAN:
            continue
        k_step = 1.0
        if tally.method == at.BUG and modes[mode, at.LIVE] == modes[mode, at.RANK]:
            for other in range(order):
                if other != mode and modes[other, at.LIVE] == modes[other, at.RANK]:
                    k_step *= overlaps[other]
        if k_step < NO_OVERLAP**2:
            caught *= overlaps[mode]
        else:
            width = modes[mode, at.WIDTH]
            bases.extend(frames[mode], rank, coords[:, mode], event, width, math.sqrt(rho2))
            modes[mode, at.WIDTH] += 1
    return 1 - caught


@kernel(inline=True)
def _form_k(weight: float, row: int, modes: Array, frames: Array, cores: Array) -> None:
    """Equations 2.8 and 3.17: K is the padded core plus the event, in the extended bases."""
    outer(cores[at.SPARE], modes, frames, row)
    for index in range(cores.shape[1]):
        cores[at.CORE, index] += weight * cores[at.SPARE, index]


@kernel()
def _truncate(modes: Array, frames: Array, cores: Array, work: Array, norm2: float) -> float:
    """Equations 2.9 and 3.18: rotate K so that its best truncation is its leading block.

    One sweep is the sequentially truncated HOSVD, which is exact for a matrix. Later ones are
    HOOI. Leaves the block in SPARE, and returns the square of the rest. O(rank x core) a sweep.
    """
    order, vectors, before = len(modes), work[at.VECTORS], math.inf
    for sweep in range(50):
        for mode in range(order):
            for size in range(modes[mode, at.WIDTH], modes[mode, at.KEPT], -1):
                copy(cores[at.SPARE], cores[at.CORE], cores.shape[1])
                for other in range(order if sweep else mode):
                    if other != mode:
                        clip(cores[at.SPARE], modes, other)
                gram(cores[at.SPARE], modes, mode, size, cores[at.UNFOLDED], work[at.GRAM])
                squares.weakest(work[at.GRAM], size, work[1], vectors)
                squares.householder(vectors[0], size)
                reflect(cores[at.CORE], modes, mode, frames[mode], vectors, size)
        lost2 = split(cores, modes)
        if order == 2 or lost2 <= 1e-28 * norm2 or lost2 > before * (1 - 1e-10):
            break
        before = lost2
    return lost2


@kernel()
def _euler_step(weight: float, row: int, modes: Array, frames: Array, cores: Array, work: Array) -> None:
    """Koch and Lubich: dS = dA x U', and dU = (I - U U') [dA x the other U'] pinv(S) in each mode.

    Replaces K with (S + dS) x (U + dU), and leaves the difference in DISCARD. Here dU = p z'.
    """
    core, old, whole = cores[at.CORE], cores[at.SPARE], cores[at.DISCARD]
    ridge, matrix = RIDGE * dot(core, core, len(core)) + 1e-300, work[at.GRAM]
    copy(whole, core, len(core))
    for mode in range(len(modes)):
        kept = modes[mode, at.KEPT]
        if modes[mode, at.WIDTH] > kept:
            # With S beside the last slice of K, one Gram matrix holds both S S' and dA S'.
            outer(old, modes, frames, row)
            for index in range(len(core)):
                inside = index // modes[mode, at.AFTER] % modes[mode, at.SPAN] < kept
                old[index] = whole[index] - weight * old[index] * inside
            for other in range(len(modes)):
                if other != mode:
                    clip(old, modes, other)
            gram(old, modes, mode, kept + 1, cores[at.UNFOLDED], matrix)
            squares.invert(matrix, kept, ridge)
            squares.combine(work[at.PER_MODE], mode, matrix[kept], matrix, kept)
            clip(core, modes, mode)
    for mode in range(len(modes)):
        kept = modes[mode, at.KEPT]
        for index in range(kept if modes[mode, at.WIDTH] > kept else 0):
            mix(core, modes, mode, kept, index, (1.0, work[at.PER_MODE, mode, index], 0.0, 1.0))
    for index in range(len(core)):
        whole[index] -= core[index]


@kernel()
def _book(
    coords: Array, lost2: float, tally: Any, modes: Array, frames: Array, cores: Array, spill: Array
) -> None:
    """Enter the tensor in DISCARD, whose square is `lost2`, in the ledger.

    Most of a discard usually lies in its event's own cell. Different cells are orthogonal, so
    those parts go to buckets by cell, which add as squares, and only the rest adds as norms.
    """
    rest2, first = lost2, frames.shape[1] - tally.group
    for event in range(len(coords)):
        code, repeated = cell_code(coords, event), False
        for earlier in range(event):
            repeated |= cell_code(coords, earlier) == code
        if not repeated:
            outer(cores[at.SPARE], modes, frames, first + event)
            own = dot(cores[at.SPARE], cores[at.DISCARD], cores.shape[1])
            spill[scramble(code) & (at.BUCKETS - 1)] += abs(own)
            rest2 -= own * own
    tally.discarded += math.sqrt(lost2)
    tally.diffuse += math.sqrt(max(rest2, 0.0) + 1e-10 * lost2)


@kernel(inline=True)
def _is_valid(coords: Array, values: Array, times: Array, order: int) -> bool:
    valid = coords.shape[1] == order
    for event in range(len(coords)):
        for mode in range(coords.shape[1]):
            valid &= 0 <= coords[event, mode] <= MAX_ID
    for value in values:
        valid &= abs(value) <= MAX_VALUE
    for time in times:
        valid &= math.isfinite(time)
    return valid


@kernel(inline=True)
def _weigh(values: Array, times: Array, start: int, stop: int, tally: Any, weights: Array) -> bool:
    """Section 2.1's soft downdate, as a weight for each event; False if they are out of range."""
    now, highest, nonzero = tally.now, -math.inf, False
    for event in range(start, stop):
        value = values[event] if len(values) else 1.0
        time = times[event] if len(times) else tally.tick + event + 1
        now, weights[event - start] = max(now, time), value
        if value:
            exponent = bases.exponent(tally, time)
            root = 2.0 ** (exponent / 2) if exponent else 1.0  # the factor itself can overflow
            weights[event - start] = value * root * root
            level, nonzero = exponent + math.log2(abs(value)), True
            if level >= highest:
                tally.peak, tally.peak_time = abs(value), time
            highest = max(highest, level)
    if nonzero and (highest > MAX_LEVEL or (highest < -MAX_LEVEL and tally.rounding == 0)):
        return False
    tally.now = now
    return True


@kernel()
def absorb(
    coords: Array, values: Array, times: Array, start: int, tally: Any, modes: Array, table: Array,
    slots: Array, rows: Array, turns: Array, frames: Array, cores: Array, work: Array,
    counters: Array, spill: Array,
) -> int:  # fmt: skip
    """Add the events from `start` on, a group at a time, until upkeep is needed."""
    order, rank = len(modes), rows.shape[1]
    vectors, core, weights = work[at.VECTORS], cores[at.CORE], work[at.VECTORS, at.WEIGHTS]
    if start == 0:
        if not _is_valid(coords, values, times, order):
            return at.INVALID
        tally.tick = tally.now if tally.now > -math.inf else 0.0
    tally.done = start
    while tally.done < len(coords):
        group = coords[tally.done : tally.done + tally.group]
        if tally.slots + order * len(group) >= len(slots):
            return at.FULL
        if not _weigh(values, times, tally.done, tally.done + len(group), tally, weights):
            return at.RESCALE
        tally.done += len(group)

        tally.orthogonal = tally.discarded <= tally.rounding and tally.method != at.CLASSICAL
        for event in range(len(group)):
            weight, code = weights[event], cell_code(group, event)
            missed = _project(group, event, tally, modes, table, slots, rows, turns, frames, vectors)
            _form_k(weight, 2 * rank + event, modes, frames, cores)
            deposit(counters, code, weight)
            if missed:
                spill[scramble(code) & (at.BUCKETS - 1)] += abs(weight) * missed
                tally.discarded += abs(weight) * math.sqrt(missed)
                tally.diffuse += abs(weight) * math.sqrt(missed * (1 - missed))
            tally.squares += weight * weight
            tally.signed |= weight < 0
            tally.leeway -= abs(weight)
            tally.rounding += at.ROUNDING * abs(weight)
            for mode in range(order):
                modes[mode, at.SIZE] = max(modes[mode, at.SIZE], group[event, mode] + 1)

        for mode in range(order):
            modes[mode, at.KEPT] = min(modes[mode, at.WIDTH], modes[mode, at.RANK])
        if order == 2:
            modes[0, at.KEPT] = modes[1, at.KEPT] = min(modes[0, at.KEPT], modes[1, at.KEPT])
        if tally.method == at.CLASSICAL and (order > 2 or modes[0, at.LIVE] == rank):
            _euler_step(weights[0], 2 * rank, modes, frames, cores, work)
            lost2 = dot(cores[at.DISCARD], cores[at.DISCARD], len(core))
            _book(group, lost2, tally, modes, frames, cores, spill)
        norm2 = dot(core, core, len(core))
        tally.rounding += at.ROUNDING * math.sqrt(norm2)
        lost2 = _truncate(modes, frames, cores, work, norm2)
        copy(core, cores[at.SPARE], len(core))
        _book(group, lost2, tally, modes, frames, cores, spill)

        # Equations 2.9 and 3.19: the new factor is Q Psi, of which only these rows are written.
        sound, entered = True, False
        for mode in range(order):
            frame = frames[mode]
            if not bases.narrow(frame, rank, modes, mode, vectors):
                sound &= bases.close_epoch(
                    mode, tally.slots, modes, slots, rows, turns, frame, vectors
                )
            for event in range(len(group)):
                key, row = group[event, mode] * MAX_ORDER + mode, frame[2 * rank + event]
                entered |= bases.store(
                    key, row, tally, modes, table, slots, rows, turns, frame, vectors
                )
                clear(row)
        if not tally.c:
            tally.due -= 1
            if tally.leeway < 0:
                tally.leeway = steady(cores, modes, frames, work)
        if not sound or tally.due < 0 or tally.slots > tally.most_slots:
            return at.REPAIR
        if tally.c and entered:
            return at.SPARSIFY
    return at.DONE
