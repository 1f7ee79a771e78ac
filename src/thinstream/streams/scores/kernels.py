"""The anomaly score of one event after another. docs/scores.md explains each term."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.compiling import kernel
from thinstream.streams.scores import layout as at
from thinstream.streams.scores.layout import BRIEF, LONG, MEMORY, RANK, SHORT, Keys, Records

_inline = kernel(inline=True, inner=True, reorder=True)


@_inline
def _slot(index: NDArray[np.int32], records: Records, key: Any) -> Any:
    """Where `index` has the number of this key's record, or else has -1."""
    slot = key & np.uint64(len(index) - 1)
    while index[slot] >= 0 and records[index[slot]].key != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(index) - 1)
    return slot


@kernel()
def find(index: NDArray[np.int32], records: Records, keys: Keys, enter: bool) -> NDArray[np.int32]:
    """Each key's record, or -1. With `enter`, key i is first indexed as record i."""
    found = np.empty(len(keys), np.int32)
    for number, key in enumerate(keys):
        slot = _slot(index, records, key)
        if enter:
            index[slot] = number
        found[number] = index[slot]
    return found


@_inline
def _decay(x: float) -> float:
    """exp(-x). Most gaps are short, and three terms are then exact to 1e-12."""
    if x < 2e-3:
        return 1 - x * (1 - x * (0.5 - x * (1 / 6)))
    return math.exp(-x) if x < 20 else 0.0


@_inline
def _age(record: Any, tally: Any) -> None:
    """Decay a record to the present."""
    gap = tally.rows - record.last
    # The windows end after 20 lengths, since subnormal numbers are slow.
    long = _decay(gap * (1 / LONG))
    short = long**10 if gap < 20 * SHORT else 0.0
    kept, probation = _decay(gap * (1 / MEMORY)), _decay(tally.clock - record.clock)
    record.last, record.clock = tally.rows, tally.clock
    record.brief *= short**6 if gap < 20 * BRIEF else 0.0
    record.short *= short
    record.short_novel *= short
    record.long *= long
    record.long_novel *= long
    record.recent *= long
    record.recent_novel *= long
    record.probation *= probation
    record.pending *= probation * kept
    record.total *= kept
    record.total_novel *= kept


@_inline
def _settled(record: Any) -> float:
    """The events that were learned before the long window."""
    return max(record.total - record.recent, 0.0)


@_inline
def _share(record: Any, tally: Any) -> float:
    """The subject's normal share of the events. What is on probation is not yet normal."""
    return min(max(record.total - record.pending, 0.0) / (tally.total - tally.pending + 20), 1.0)


@_inline
def _misfit(records: Records, numbers: Any, tally: Any, odds: Any) -> float:
    """How much less likely a low-rank model finds a new cell than independent labels would.

    The model is a nonnegative CP of the cells that occur, and takes one step of online EM here.
    Its early guesses are poor, so a label's n-th cell weighs about n^4.
    """
    strengths, whole = tally.strengths, 0.0
    for k in range(RANK):
        whole += strengths[k]
    for k in range(RANK):
        odds[k] = strengths[k] / whole
    for m in range(1, len(numbers)):
        factor, mass = records[numbers[m]].factor, 0.3
        for k in range(RANK):
            mass += factor[k]
        for k in range(RANK):
            odds[k] *= (factor[k] * whole / strengths[k] + 0.3) / mass
    lift = sharp = 0.0
    for k in range(RANK):  # a sharpened posterior makes the components separate
        lift += odds[k]
        odds[k] *= math.sqrt(odds[k])
        sharp += odds[k]
    tally.cells += 1
    for k in range(RANK):
        odds[k] = odds[k] / sharp + 1e-9
        strengths[k] = strengths[k] * (1 - 4 / (tally.cells + 20 * RANK)) + odds[k]
    for m in range(1, len(numbers)):
        label = records[numbers[m]]
        label.cells += 1
        for k in range(RANK):
            label.factor[k] = label.factor[k] * (1 - 4 / (label.cells + 5)) + odds[k]
    return min(max(-math.log(lift), -5.0), 5.0)


@_inline
def _rate(tally: Any, time: float, learn: float) -> float:
    """Note the event's time, and return how many times the usual number of events just came."""
    gap = min(abs(time - tally.time), 1e100) if tally.timed else 0.0
    if tally.gap:  # a pause, or one wild time, must not set the scale
        gap = min(gap, LONG * tally.gap / tally.timed)
    kept = 1 - learn / MEMORY
    tally.time, tally.gap, tally.timed = time, tally.gap * kept + gap, tally.timed * kept + learn
    rate = tally.rate * math.exp(-gap * tally.timed / (16 * tally.gap)) if gap else tally.rate
    tally.rate, tally.usual_rate = rate + 1, tally.usual_rate * kept + learn * rate
    return (rate + 1) / (tally.usual_rate / tally.timed + 1) if tally.gap else 1.0


@_inline
def _weight(records: Records, numbers: Any, tally: Any, weight: float) -> tuple[float, float]:
    """Learn an event's weight, and return its score and the weight that was expected."""
    tally.weighed += 1
    step, cell = max(1 / tally.weighed, 1e-4), records[numbers[0]]
    weight = min(max(weight, -1e100), 1e100)
    if abs(weight) > 1e-100:
        tally.log_scale += step * (math.log(abs(weight)) - tally.log_scale)
    scale = math.exp(tally.log_scale)
    value, mean = math.asinh(weight / scale), 0.0  # logarithmic, but with a sign and a zero
    for m in range(1, len(numbers)):
        label = records[numbers[m]]
        mean += (label.total * label.mean + 2 * tally.mean) / (label.total + 2)
        label.mean += max(1 / (label.total + 1), 0.01) * (value - label.mean)
    tally.mean += step * (value - tally.mean)
    known = min(cell.total, 50.0) if cell.variance else 0.0
    mean = cell.mean + (mean / (len(numbers) - 1) - cell.mean) / (1 + known) ** 2
    pooled = tally.old_variance if known else tally.new_variance
    variance = (known * cell.variance + 4 * pooled) / (known + 4) + 1e-8
    square = min((value - mean) ** 2, 25 * variance if tally.weighed > 30 else math.inf)
    clipped = mean + math.copysign(math.sqrt(square), value - mean) if known > 3 else value
    cell.mean += (clipped - cell.mean) / (known + 1)
    cell.variance += (square + 1e-9 - cell.variance) / (known + 1)
    if known:
        tally.old_variance += max(step, 0.005) * (square - pooled)
    else:
        tally.new_variance += max(step, 0.02) * (square - pooled)
    if tally.weighed <= 30:
        tally.old_variance = max(tally.old_variance, tally.new_variance)
        return -math.inf, 0.0
    surprise = 5 * math.log1p((value - mean) ** 2 / variance / 4)
    # The bar follows the 99.5th percentile, so that heavy tails raise no more alarms than light.
    bar = tally.weight_bar
    tally.weight_bar = max(bar + (0.05 + 50 * step) * ((surprise > bar) - 0.005), 5.0)
    return surprise - bar + 3, scale * math.sinh(min(max(mean, -400.0), 400.0))


@_inline
def _standardised(moments: Any, value: float, learn: float) -> float:
    """`value` in standard deviations of those before it, whose mean and variance then move."""
    deviation = value - moments.mean
    standard = deviation / math.sqrt(moments.variance + 0.5)
    moments.count = min(moments.count + learn, 5e4)
    step = learn / (moments.count + 20)
    moments.mean += step * deviation
    moments.variance += step * (deviation**2 - moments.variance)
    return standard


@_inline
def _novelty(
    records: Records, numbers: Any, tally: Any, norms: Any, novel: float, learn: float, reason: Any
) -> float:
    """Are the event's labels meeting more strangers than they did lately, and than they do?"""
    cell, order = records[numbers[0]], len(numbers) - 1
    terms, most, least = 0.0, 0.0, math.inf
    for m in range(1, order + 1):
        label = records[numbers[m]]
        seen, settled = max(label.short_novel - cell.short_novel, 0.0), _settled(label)
        lately = max(label.long_novel - label.short_novel, 0.0) * tally.short / tally.long
        habit = (max(label.total_novel - label.recent_novel, 0.0) + 2) / (settled + 2)
        surge = (seen + 0.5) / (lately + 0.5)
        change = (label.short_novel + 1) / (label.short * habit + 1)
        # A surge counts for less where the mode's newcomers, or its regulars, often have one.
        terms += 2.2 * _standardised(norms[m, int(settled < 1)], math.log(surge * change**2), learn)
        around = max(label.long - label.short, 0.0)
        terms -= 4.8 / (1 + settled) + 3.6 * around / (around + 1)
        least = min(least, surge)
        if surge > most:
            most, reason.subject = surge, 1 << m >> 1
            reason.seen, reason.expected = seen + novel, lately
    normal = _settled(cell) / (tally.total + 100)
    reason.kind = at.NOVELTY
    if most < 3:
        reason.kind, reason.subject, reason.seen = at.PAIRING, 0, cell.short + 1
        reason.expected = normal * tally.short
    # In a block all labels surge and a cell keeps coming back. A tight run is a conversation.
    back = (cell.short + 1) / (normal * tally.short + 1)
    run = (cell.brief + 1) / (normal * tally.brief + 1)
    block = 0.9 * math.log(least * back**5 / run**6)
    return terms / order + block + novel * (4.1 + cell.misfit) + 0.7


@_inline
def _against_bar(tally: Any, flood: float, learn: float) -> float:
    """Where bursts are rare, a small one says as much as a large one elsewhere.

    The bar follows the 99th percentile, in which one long burst counts for less than many short.
    """
    bar, step = tally.burst_bar, learn * (0.002 + 30 / (tally.rows + 1000))
    tally.streak = tally.streak + 1 if flood > bar else 0.0
    tally.burst_bar = max(bar + step * ((flood > bar) / (1 + tally.streak / 20) - 0.01), 1.0)
    return max(flood - 1, 3 + 6 * math.log(flood / bar)) if flood > bar / 2 else flood - 1


@_inline
def _blame_flood(records: Records, numbers: Any, tally: Any, usual: Any, reason: Any) -> None:
    """Blame the cell if it is about as far above the typical as a label, or else such labels."""
    most = 0.0
    for m in range(len(numbers)):
        record = records[numbers[m]]
        share = _share(record, tally)
        above = record.short - tally.short * (1 - (1 - share) * usual[m, 1] / usual[m, 2])
        excess = above * max(above, 0.0) / (record.short + 1)
        if excess > 1.15 * most or not m:
            most, reason.subject = excess, 1 << m >> 1
            reason.seen, reason.expected = record.short + 1, share * tally.short
        elif reason.subject and 1.15 * excess > most:
            reason.subject |= 1 << m >> 1
    reason.kind = at.FLOOD


@kernel(reorder=True, allocates=False)
def score(
    index: NDArray[np.int32],
    records: Records,
    tallies: Records,
    usual: NDArray[np.float64],
    norms: Records,
    keys: Keys,
    times: NDArray[np.float64],
    weights: NDArray[np.float64],
    scores: NDArray[np.float32],
    reasons: Records,
    numbers: NDArray[np.uint32],
    rooms: NDArray[np.float64],
    odds: NDArray[np.float64],
) -> None:
    """Score each event of `keys` and then learn it, in O(order), or O(order x RANK) for a new cell.

    `records` are zero past `tally.records`, with room for every new subject. `usual` has a row for
    the cell and for each mode: sums of its room in the brief and short windows, and their weight.
    `norms` has moments of the surges of each mode's regulars and newcomers.
    `times` and `weights` may be empty. The last three are scratch, for each subject or component.
    """
    tally, subjects = tallies[0], keys.shape[1] - 1
    for row in range(len(keys)):
        step = 1 / min(max(at.PROBATION * tally.rows, at.LEAST_PROBATION), at.MOST_PROBATION)
        tally.rows += 1
        tally.clock += step
        tally.pending *= (1 - step) * (1 - 1 / MEMORY)
        tally.total *= 1 - 1 / MEMORY
        tally.probation = tally.probation * (1 - step) + 1
        tally.brief = tally.brief * math.exp(-1 / BRIEF) + 1
        tally.short = tally.short * math.exp(-1 / SHORT) + 1
        tally.long = tally.long * math.exp(-1 / LONG) + 1

        # A flood leaves the others less room than its mode usually does, and it lasts.
        crowding, lasting, least, next_least, fullest = 1.0, 1.0, 1.0, 1.0, -1
        for m in range(subjects):
            key = keys[row, m]
            slot = _slot(index, records, key)
            if index[slot] < 0:
                index[slot], tally.records = tally.records, tally.records + 1
                records[index[slot]].key = key
                for k in range(RANK if m else 0):  # a random start
                    digit = key >> np.uint64(4 * k) & np.uint64(15)
                    records[index[slot]].factor[k] = (1 + digit / 15) / RANK
            numbers[m] = index[slot]
            record = records[numbers[m]]
            _age(record, tally)
            share = _share(record, tally)
            rooms[m, 0] = min((tally.brief - record.brief + 3) / (tally.brief * (1 - share) + 3), 1)
            rooms[m, 1] = min(
                (tally.short - record.short + 20) / (tally.short * (1 - share) + 20), 1
            )
            crowding = max(crowding, usual[m, 0] / (usual[m, 2] * rooms[m, 0]))
            above = (record.probation + 300) / (share * tally.probation + 300)
            still = (record.short + 3) / (share * tally.short + 3)
            lasting = max(lasting, min(above, still**2))
            room = rooms[m, 1] * usual[m, 2] / usual[m, 1]
            if room < least:
                least, next_least, fullest = room, least, m
            else:
                next_least = min(next_least, room)
        learn = max(least**3, 0.002)  # so that a flood does not become normal

        cell, reason = records[numbers[0]], reasons[row]
        if not cell.total:
            cell.misfit = _misfit(records, numbers, tally, odds)
        familiar = _settled(cell)
        if familiar < 100 and keys[row, subjects] != cell.key:
            mirror = index[_slot(index, records, keys[row, subjects])]
            familiar += records[mirror].total if mirror >= 0 else 0.0
        novel = 1 / (1 + familiar)
        novelty = _novelty(records, numbers, tally, norms, novel, learn, reason)

        burst = (cell.short + 10) / (_share(cell, tally) * tally.short + 10)
        flood = 0.4 * math.log((crowding * burst) ** 3 * lasting**5)
        rate = max(_rate(tally, times[row], learn), 1.0) if len(times) else 1.0
        # Busy hours are several times as fast as the rest, so the cube tells only past tenfold.
        haste = 0.75 * math.log(rate + (rate - 1) ** 3 / 100) if rate > 1 else 0.0
        best, other = _against_bar(tally, flood + haste, learn), novelty
        if best < other:
            best, other = other, best
        elif haste > flood:
            reason.kind, reason.subject, reason.seen = at.RATE, 0, tally.rate
            reason.expected = tally.rate / rate
        else:
            _blame_flood(records, numbers, tally, usual, reason)
        rest = math.exp(other - best)
        if len(weights):
            other, expected = _weight(records, numbers, tally, weights[row])
            if other > best:
                best, other, rest = other, best, rest * math.exp(best - other)
                reason.kind, reason.subject = at.WEIGHT, 0
                reason.seen, reason.expected = weights[row], expected
            rest += math.exp(other - best)
        scores[row] = best + math.log(1 + rest)

        tally.total += learn
        tally.pending += learn
        for m in range(subjects):
            # A mode that is always crowded, as the hour is, must be free to learn that it is.
            trust = max(next_least**3, 0.002) if m == fullest else learn
            usual[m, 0] += trust * rooms[m, 0]
            usual[m, 1] += trust * rooms[m, 1]
            usual[m, 2] += trust
            record = records[numbers[m]]
            record.brief += 1
            record.short += 1
            record.long += 1
            record.probation += 1
            record.short_novel += novel
            record.long_novel += novel
            record.total += learn
            record.recent += learn
            record.pending += learn
            record.total_novel += learn * novel
            record.recent_novel += learn * novel
