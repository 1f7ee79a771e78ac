"""The hash tables of the retained cells: from an id to its slot, and from slots to a cell."""

from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.lanes import prefetch
from thinstream.compiling import kernel
from thinstream.tracking import layout as at

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@kernel(inline=True)
def _mix(key: int) -> int:
    product = np.uint64(key) * _GOLDEN
    return np.int64(((product ^ (product >> np.uint64(32))) * _GOLDEN) >> np.uint64(32))  # type: ignore[return-value]


@kernel(inline=True)
def id_home(ids: Array, order: int, mode: int, number: int) -> int:
    """The row of `ids`, a table of (key, slot), where the search for an id starts.

    Small ids, which are the usual ones, index its second half; the first is open-addressed.
    """
    half = len(ids) >> 1
    if number * order + mode < half:
        return half + number * order + mode
    return _mix(number * at.MAX_ORDER + mode) & (half - 1)


@kernel(inline=True)
def probe_id(ids: Array, order: int, mode: int, number: int) -> int:
    """The row of `ids` where an id is, or belongs."""
    place, key = np.uint64(id_home(ids, order, mode, number)), number * at.MAX_ORDER + mode
    while ids[place, 0] != key and ids[place, 0] >= 0:
        place = np.uint64((np.int64(place) + 1) & ((len(ids) >> 1) - 1))
    return np.int64(place)  # type: ignore[return-value]


@kernel(inline=True)
def claim_slot(ids: Array, modes: Array, tally: Any, mode: int, number: int) -> int:
    place = np.uint64(probe_id(ids, len(modes), mode, number))
    if ids[place, 1] < 0:
        ids[place, 0], ids[place, 1] = number * at.MAX_ORDER + mode, modes[mode, at.SLOTS]
        modes[mode, at.SLOTS] += 1
        modes[mode, at.SIZE] = max(modes[mode, at.SIZE], number + 1)
        tally.ids += 1
    return ids[place, 1]


@kernel(inline=True)
def home(table: Array, slots: Array, row: int, order: int) -> int:
    """Where the search for the cell with the slots `slots[row]` starts."""
    key: Any = 0
    for mode in range(order):
        key = key * 0x100000001B3 + np.int64(slots[np.uint64(row), mode])
    return _mix(key) & (len(table) - 1)


@kernel(inline=True)
def probe_cell(table: Array, slots: Array, place: int, wanted: Array, row: int, order: int) -> int:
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
        found[index] = claim_slot(ids, modes, tally, mode, numbers[index])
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
        prefetch(table, home(table, slots, min(cell + 16, count - 1), slots.shape[1]), 0)
        place = home(table, slots, cell, slots.shape[1])
        while table[place] >= 0:
            place = (place + 1) & (len(table) - 1)
        table[place] = cell
