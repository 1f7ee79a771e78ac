"""Finding, merging and drawing the cells of a tensor.

A cell is hashed by its ids and never by its flat index, which can overflow 64 bits.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import threads
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import prefetch
from thinstream.compiling import kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_BUCKET = 8192  # cells that are merged within the second-level cache
_CACHED = 200_000  # stamps, beyond which it pays to ask for them ahead
LEAST = 50_000  # cells that are worth a thread


def empty_table(count: int) -> NDArray[np.int32]:
    """A hash table for `count` cells, at most a quarter full. A slot holds a row number plus 1."""
    return np.zeros(slots(count), np.int32)


def slots(count: int) -> int:
    """A small table is kept emptier, since a taken slot costs a mispredicted branch."""
    return (16 if count < 2048 else 4) << count.bit_length()


@kernel(inline=True)
def _hash(cells: Integers, e: int, salt: int) -> int:
    """32 bits."""
    code = np.uint64(salt)
    for k in range(cells.shape[1]):
        code = (code + np.uint64(cells[e, k])) * _GOLDEN
        code ^= code >> _HALF
    return np.int64((code * _GOLDEN) >> _HALF)  # type: ignore[return-value]


@kernel(inline=True)
def _slot(table: Integers, known: Integers, cells: Integers, e: int) -> int:
    """The slot that holds `cells[e]` as a row of `known`, or else the free one where it belongs."""
    slot = _hash(cells, e, np.int64(0)) & (table.size - 1)  # type: ignore[arg-type]
    while table[slot]:
        same = True
        for k in range(cells.shape[1]):
            same &= known[table[slot] - 1, k] == cells[e, k]
        if same:
            break
        slot = (slot + 1) & (table.size - 1)
    return slot


def extent(coords: Integers, least: tuple[int, ...] | None) -> tuple[tuple[int, ...], bool, bool]:
    """The shape that covers the ids and `least`, whether an id is negative, and if rows ascend."""

    def survey(part: Integers) -> tuple[Any, ...]:
        sizes = np.array(least or (0,) * coords.shape[1], np.int64)
        negative, ascending = _survey(part, sizes)
        return tuple(sizes.tolist()), negative, ascending

    if len(coords) < 2 * LEAST:
        return survey(coords)
    parts = (coords[span.start : span.stop + 1] for span in threads.spans(len(coords), LEAST))
    shapes, negative, ascending = zip(*threads.each(survey, parts), strict=True)
    return tuple(map(max, zip(*shapes, strict=True))), any(negative), all(ascending)


@kernel(allocates=False)
def _survey(coords: Integers, sizes: Integers) -> tuple[bool, bool]:
    """Raise `sizes` to cover the ids. Return whether one is negative, and whether rows ascend."""
    signs, ascending = 0, True
    for begin in range(0, len(coords), 512):  # a block is read from memory once
        block = coords[max(begin - 1, 0) : begin + 512]
        for k in range(coords.shape[1]):
            highest = -1
            for e in range(len(block)):
                signs, highest = signs | block[e, k], max(highest, block[e, k])
            sizes[k] = max(sizes[k], min(highest, 2**62) + 1)
        last, cells = -1, 1.0
        for k in range(coords.shape[1]):
            cells *= sizes[k]
        ascending &= cells < 2.0**63  # else the caller merely merges cells that are distinct
        for e in range(len(block) if ascending else 0):
            flat = 0
            for k in range(coords.shape[1]):
                flat = flat * sizes[k] + block[e, k]
            ascending, last = ascending & (flat > last), flat
    return signs < 0, ascending


def stamp(latest: Integers, coords: Integers, now: int) -> None:
    """latest[k, i] = now, for each id i that `coords` has in mode k."""
    if len(coords) < 2 * LEAST:
        _stamp(latest, coords, now)
    else:
        threads.each(lambda s: _stamp(latest, coords[s], now), threads.spans(len(coords), LEAST))


@kernel(allocates=False)
def _stamp(latest: Integers, coords: Integers, now: int) -> None:
    for e in range(len(coords)):
        for k in range(coords.shape[1]):
            if latest.size > _CACHED:
                prefetch(latest, k, coords[min(e + 32, len(coords) - 1), k])
            # Threads that only read a line can share it.
            if len(coords) < LEAST or latest[k, np.uint64(coords[e, k])] != now:
                latest[k, np.uint64(coords[e, k])] = now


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


def distinct(coords: Integers, values: Floats) -> tuple[Integers, Floats]:
    """New arrays with each cell once, and the sum of its values."""
    if len(coords) < 2 * LEAST:
        coords, values = coords.copy(), values.copy()
        count = merge(empty_table(len(values)), coords, values)
        return coords[:count], values[:count]
    coords, values, bounds = deal(coords, values, len(coords) // _BUCKET)

    def merged(span: slice) -> list[slice]:
        return [
            slice(a, a + merge(empty_table(b - a), coords[a:b], values[a:b]))
            for a, b in pairwise(bounds[span.start : span.stop + 1].tolist())
        ]

    kept = [s for part in threads.each(merged, threads.spans(len(bounds) - 1, 4)) for s in part]
    count = sum(span.stop - span.start for span in kept)
    # The gaps that repeats left are filled from the end, which moves far less than closing them.
    gaps = [(a.stop, min(b.start, count)) for a, b in pairwise(kept) if a.stop < count]
    if gaps:
        to = np.concatenate([np.arange(*gap) for gap in gaps])
        late = np.concatenate([np.arange(max(s.start, count), s.stop) for s in kept])
        coords[to], values[to] = coords.take(late, axis=0), values[late]
    return coords[:count], values[:count]


def deal(coords: Integers, values: Any, piles: int) -> tuple[Integers, Any, Integers]:
    """The cells and their values, if any, sorted into piles by a hash, and the piles' bounds."""
    spans = threads.spans(len(coords), LEAST)
    places, owners = np.zeros((len(spans), piles), np.int64), np.empty(len(coords), np.int32)
    threads.each(
        lambda j: _choose(coords[spans[j]], owners[spans[j]], places[j]), range(len(spans))
    )
    bounds = np.append(0, places.sum(axis=0).cumsum())
    places = bounds[:-1] + places.cumsum(axis=0) - places
    given = np.empty(0) if values is None else values
    out = np.empty_like(coords), np.empty_like(given)

    def place(j: int) -> None:
        _place(coords[spans[j]], given[spans[j]], owners[spans[j]], places[j].copy(), *out)

    threads.each(place, range(len(spans)))
    return out[0], None if values is None else out[1], bounds


@kernel()
def _choose(coords: Integers, owners: Integers, counts: Integers) -> None:
    for e in range(len(coords)):
        owners[e] = _hash(coords, e, len(counts)) * len(counts) >> 32
    for owner in owners:
        counts[owner] += 1


@kernel()
def _place(
    coords: Integers, values: Floats, owners: Integers, places: Integers, cells: Integers, x: Floats
) -> None:
    for e in range(len(coords)):
        place = places[owners[e]]
        places[owners[e]] += 1
        for k in range(coords.shape[1]):
            cells[place, k] = coords[e, k]
        if len(values):
            x[place] = values[e]


def renumber(coords: Integers, mode: int, size: int) -> Integers:
    """Number the ids of `mode` from 0, in place and in their order. Return the old ids."""
    column = coords[:, mode]
    if size > 20 * len(coords):
        ids, column[:] = np.unique(column, return_inverse=True)
        return ids
    used = np.zeros(size, bool)
    used[column] = True
    ids = np.flatnonzero(used)
    if len(ids) < size:
        numbers = np.empty(size, np.int64)
        numbers[ids] = np.arange(len(ids))
        column[:] = numbers[column]
    return ids


@kernel()
def every(step: float, values: Floats, picks: Integers) -> int:
    """List the cell at which the running sum of `values` passes each `step`. Return how many."""
    count, left = 0, step / 2
    for e in range(len(values)):
        left -= values[e]
        while left <= 0 and count < len(picks):
            picks[count], count, left = e, count + 1, left + step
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
    begin: int,
    end: int,
    cells: Integers,
    x: Floats,
) -> None:
    """Fill rows `begin` to `end` of `cells` and `x`, which hold samples of `size` cells each.

    A sample's first `listed` cells come from the first `nnz` of `coords` (each once, if that is
    all of them), and the others from the whole tensor. With an empty `table`, `values` is a dense
    tensor. A cell depends on `seed` and its position alone, so every thread draws the same.
    """
    order = len(shape)
    for first in range(begin - begin % size, end, size):
        for e in range(max(first, begin), min(first + listed, end)):
            pick = e - first if listed == nnz else _below(seed, e * order, nnz)
            for k in range(order):
                cells[e, k] = coords[pick, k]
            x[e] = values[pick]
        for e in range(max(first + listed, begin), min(first + size, end)):
            flat = 0
            for k in range(order):
                cells[e, k] = _below(seed, e * order + k, shape[k])
                flat = flat * shape[k] + cells[e, k]
            if table.size:
                row = table[_slot(table, coords, cells, e)]
                x[e] = values[row - 1] if row else 0.0
            else:
                x[e] = values[flat]
