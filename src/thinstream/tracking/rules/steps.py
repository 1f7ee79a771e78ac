"""Kernels for the paper's equations under events. None costs more with more ids.

Every rule extends each factor by the event's direction, forms the small tensor K in those bases,
and brings K back to the ranks. A matrix is the case of order 2.
"""

import math
from typing import Any

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking import clock
from thinstream.tracking.layout import MAX_ID, MAX_LEVEL, MAX_ORDER, MAX_VALUE
from thinstream.tracking.rules import bases, squares
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.cores import clip, gram, mix, outer, reflect, split, steady
from thinstream.tracking.rules.squares import add_row, clear, dot, set_row
from thinstream.tracking.sketch import cell_code, deposit, scramble

SINGULAR = 1e-6  # a singular value this small, relative to the update, counts as zero
NO_OVERLAP = 1e-12  # a K-step this small, relative to the update, is rounding
_IN_SPAN = 1e-13  # rho^2 = 1 - m'm has cancelled to noise below this


@kernel(inner=True)
def _has_tangent_space(weight: float, modes: Array, cores: Array, work: Array) -> bool:
    """Whether the model has full rank at the scale of `weight`, as Koch and Lubich assume."""
    for mode in range(len(modes)):
        live, others = modes[mode, at.LIVE], 1.0
        for other in range(len(modes)):
            others *= modes[other, at.SIZE] if other != mode else 1
        if live < min(modes[mode, at.RANK], modes[mode, at.SIZE], others):
            return False
        gram(cores[at.CORE], modes, mode, live, work)
        for index in range(live):
            if work[at.GRAM, index, index] <= (SINGULAR * weight) ** 2:
                return False
    return True


@kernel(inner=True)
def _project(
    method: int, coords: Array, event: int, tally: Any, modes: Array, table: Array, slots: Array,
    rows: Array, turns: Array, frames: Array, vectors: Array,
) -> float:  # fmt: skip
    """Equations 2.5 and 2.6: [U x] = Q R in each mode, leaving R's last column in the frame.

    The BUG integrator extends a mode only by its K-step, which is zero unless the event overlaps
    the model in all other modes. Returns the share of the event's square that this misses.
    """
    order, rank = len(modes), rows.shape[1]
    weight, overlaps = abs(vectors[at.WEIGHTS, event]), vectors[at.OVERLAPS]
    complete = 0  # a bit for each mode whose factor is square and has this id
    for mode in range(order):
        frame, m = frames[mode], 2 * rank + event
        slot = table[bases.place_of(table, coords[event, mode] * MAX_ORDER + mode), 1]
        clear(frame, m)
        if slot >= 0:
            bases.factor_row(vectors, rows[slot], slots[slot, 1], modes, mode, turns, frame)
            set_row(frame, m, 1.0, vectors, 0)
            complete |= (modes[mode, at.COUNT] == modes[mode, at.LIVE]) << mode
        for earlier in range(event):
            if coords[earlier, mode] == coords[event, mode]:
                set_row(frame, m, 1.0, frame, 2 * rank + earlier)
        overlaps[mode] = dot(frame, m, frame, m)
    caught = 1.0
    for mode in range(order):
        rho2 = 1 - overlaps[mode]
        if complete >> mode & 1 or weight == 0:
            continue
        tally.rounding += weight * 1e-12 / math.sqrt(max(rho2, 1e-12))
        if rho2 < _IN_SPAN:
            continue
        k_step = 1.0
        for other in range(order if method == at.BUG else 0):
            k_step *= overlaps[other] if other != mode else 1.0
        if k_step < NO_OVERLAP**2:
            caught *= overlaps[mode]
        else:
            width = modes[mode, at.WIDTH]
            bases.extend(frames[mode], rank, coords[:, mode], event, width, math.sqrt(rho2))
            modes[mode, at.WIDTH] += 1
    return 1 - caught


@kernel(inline=True, inner=True)
def _form_k(weight: float, row: int, modes: Array, frames: Array, cores: Array) -> None:
    """Equations 2.8 and 3.17: K is the padded core plus the event, in the extended bases."""
    outer(cores[at.SPARE], modes, frames, row)
    add_row(cores, at.CORE, weight, cores, at.SPARE)


@kernel(inner=True)
def _truncate(modes: Array, frames: Array, cores: Array, work: Array, norm2: float) -> float:
    """Equations 2.9 and 3.18: rotate K so that its best truncation is its leading block.

    One sweep is the sequentially truncated HOSVD, which is exact for a matrix. Later ones are
    HOOI. Leaves the block in SPARE, and returns the square of the rest. O(rank x core) a sweep.
    """
    order, vectors, before = len(modes), work[at.VECTORS], math.inf
    for sweep in range(50):
        for mode in range(order):
            for size in range(modes[mode, at.WIDTH], modes[mode, at.KEPT], -1):
                set_row(cores, at.SPARE, 1.0, cores, at.CORE)
                for other in range(order if sweep else mode):
                    if other != mode:
                        clip(cores[at.SPARE], modes, other)
                gram(cores[at.SPARE], modes, mode, size, work)
                squares.weakest(work[at.GRAM], size, work[1], vectors)
                squares.householder(vectors, size)
                reflect(cores[at.CORE], modes, mode, frames[mode], vectors, size)
        lost2 = split(cores, modes)
        if order == 2 or lost2 <= 1e-28 * norm2 or lost2 > before * (1 - 1e-10):
            break
        before = lost2
    return lost2


@kernel(inner=True)
def _euler_step(
    weight: float, row: int, modes: Array, frames: Array, cores: Array, work: Array
) -> None:
    """Koch and Lubich: dS = dA x U', and dU = (I - U U') [dA x the other U'] pinv(S) in each mode.

    Replaces K with (S + dS) x (U + dU), and leaves the difference in DISCARD. Here dU = p z'.
    """
    core, matrix = cores[at.CORE], work[at.GRAM]
    scale = 1 / (2 * (dot(cores, at.CORE, cores, at.CORE) + weight * weight))
    for mode in range(len(modes)):
        kept = modes[mode, at.KEPT]
        if modes[mode, at.WIDTH] > kept:
            # With S beside the last slice of K, one Gram matrix holds both S S' and dA S'.
            rho, frames[mode, row, kept] = frames[mode, row, kept], 0.0
            outer(cores[at.SPARE], modes, frames, row)
            frames[mode, row, kept] = rho
            set_row(cores, at.SPARE, -weight, cores, at.SPARE)
            add_row(cores, at.SPARE, 1.0, cores, at.CORE)
            for other in range(len(modes)):
                if other != mode:
                    clip(cores[at.SPARE], modes, other)
            gram(cores[at.SPARE], modes, mode, kept + 1, work)
            squares.invert(matrix, kept, scale, 1e-60)
            squares.combine(work[at.PER_MODE], mode, matrix[kept], matrix, kept)
    set_row(cores, at.DISCARD, 1.0, cores, at.CORE)
    for mode in range(len(modes)):
        clip(core, modes, mode)
    for mode in range(len(modes)):
        kept = modes[mode, at.KEPT]
        for index in range(kept if modes[mode, at.WIDTH] > kept else 0):
            z = work[at.PER_MODE, mode, index] * scale
            mix(core, modes, mode, kept, index, (1.0, z, 0.0, 1.0))
    add_row(cores, at.DISCARD, -1.0, cores, at.CORE)


@kernel(inner=True)
def _book(
    coords: Array, lost2: float, tally: Any, modes: Array, frames: Array, cores: Array, work: Array,
    spill: Array,
) -> None:  # fmt: skip
    """Enter the tensor in DISCARD, whose square is `lost2`, in the ledger.

    Most of a discard lies in its event's own cell, and most of the rest in its row and column, or
    in one of its slices. Different cells are orthogonal, and so are different rows. So those parts
    go to buckets by cell and by id, which add as squares, and only the rest adds as norms.
    """
    rest2, first, slack = lost2, frames.shape[1] - tally.group, 1e-10 * lost2
    for event in range(len(coords)):
        code, repeated = cell_code(coords, event), False
        for earlier in range(event):
            repeated |= cell_code(coords, earlier) == code
        if not repeated:
            outer(cores[at.SPARE], modes, frames, first + event)
            own = dot(cores, at.SPARE, cores, at.DISCARD)
            spill[len(modes), _bucket(code)] += abs(own)
            rest2 -= own * own
    in_cell2 = lost2 - rest2
    for mode in range(len(modes) if len(coords) == 1 else 0):
        width, frame = modes[mode, at.WIDTH], frames[mode]
        gram(cores[at.DISCARD], modes, mode, width, work)
        squares.combine(work[1], 0, frame[first], work[at.GRAM], width)
        in_slice2 = max(dot(work[1], 0, frame, first) - in_cell2, 0.0)
        if len(modes) == 2 or in_slice2 > rest2 / 2:
            spill[mode, _bucket(coords[0, mode])] += math.sqrt(in_slice2 + slack)
            rest2 -= in_slice2
            if len(modes) > 2:  # its slices share more than the cell
                break
    tally.discarded += math.sqrt(lost2)
    tally.diffuse += math.sqrt(max(rest2, 0.0) + slack)


@kernel(inline=True, inner=True)
def _bucket(key: int) -> int:
    return scramble(key) & (at.BUCKETS - 1)


@kernel(inline=True, inner=True)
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


@kernel(inline=True, inner=True)
def _weigh(values: Array, times: Array, start: int, stop: int, tally: Any, weights: Array) -> bool:
    """Section 2.1's soft downdate, as a weight for each event; False if they are out of range."""
    now, highest, nonzero = tally.now, -math.inf, False
    for event in range(start, stop):
        value = values[event] if len(values) else 1.0
        time = times[event] if len(times) else tally.tick + event + 1
        now, weights[event - start] = max(now, time), value
        if value:
            exponent = clock.exponent(tally, time)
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
    coords: Array, values: Array, times: Array, start: int, tallies: Array, modes: Array,
    table: Array, slots: Array, rows: Array, turns: Array, frames: Array, cores: Array, work: Array,
    counters: Array, spill: Array,
) -> int:  # fmt: skip
    """Add the events from `start` on, a group at a time, until upkeep is needed."""
    tally, order, rank = tallies[0], len(modes), rows.shape[1]
    vectors, weights = work[at.VECTORS], work[at.VECTORS, at.WEIGHTS]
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
        for event in range(len(group)):
            for mode in range(order):
                modes[mode, at.SIZE] = max(modes[mode, at.SIZE], group[event, mode] + 1)

        method = tally.method
        if method != at.BRAND and not _has_tangent_space(weights[0], modes, cores, work):
            method = at.BRAND
        tally.orthogonal = tally.discarded <= tally.rounding and method != at.CLASSICAL
        for event in range(len(group)):
            weight, code = weights[event], cell_code(group, event)
            missed = _project(
                method, group, event, tally, modes, table, slots, rows, turns, frames, vectors
            )
            _form_k(weight, 2 * rank + event, modes, frames, cores)
            deposit(counters, code, weight)
            if missed:
                spill[order, _bucket(code)] += abs(weight) * missed
                tally.discarded += abs(weight) * math.sqrt(missed)
                tally.diffuse += abs(weight) * math.sqrt(missed * (1 - missed))
            tally.squares += weight * weight
            tally.signed |= weight < 0
            tally.leeway -= abs(weight)
            tally.rounding += at.ROUNDING * abs(weight)

        for mode in range(order):
            modes[mode, at.KEPT] = min(modes[mode, at.WIDTH], modes[mode, at.RANK])
        if order == 2:
            modes[0, at.KEPT] = modes[1, at.KEPT] = min(modes[0, at.KEPT], modes[1, at.KEPT])
        if method == at.CLASSICAL:
            _euler_step(weights[0], 2 * rank, modes, frames, cores, work)
            lost2 = dot(cores, at.DISCARD, cores, at.DISCARD)
            _book(group, lost2, tally, modes, frames, cores, work, spill)
        norm2 = dot(cores, at.CORE, cores, at.CORE)
        tally.rounding += at.ROUNDING * math.sqrt(norm2)
        lost2 = _truncate(modes, frames, cores, work, norm2)
        set_row(cores, at.CORE, 1.0, cores, at.SPARE)
        _book(group, lost2, tally, modes, frames, cores, work, spill)

        # Equations 2.9 and 3.19: the new factor is Q Psi, of which only these rows are written.
        sound, entered = True, False
        for mode in range(order):
            frame = frames[mode]
            if not bases.narrow(frame, rank, modes, mode, vectors):
                sound &= bases.close_epoch(
                    mode, tally.slots, modes, slots, rows, turns, frame, vectors
                )
            for event in range(len(group)):
                key, row = group[event, mode] * MAX_ORDER + mode, 2 * rank + event
                entered |= bases.store(
                    key, row, tally, modes, table, slots, rows, turns, frame, vectors
                )
                clear(frame, row)
        if not tally.c:
            tally.due -= 1
            if tally.leeway < 0:
                tally.leeway = steady(cores, modes, frames, work)
        if not sound or tally.due < 0 or tally.slots > tally.most_slots:
            return at.REPAIR
        if tally.c and entered:
            return at.SPARSIFY
    return at.DONE
