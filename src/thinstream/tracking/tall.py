"""Steps on a block with a row for each slot and a few columns, padded to whole vectors.

Each has a kernel for narrow blocks on the host, and an array API form for any other.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, beside, namespace, to_host
from thinstream.algebra.lanes import WIDTH, load, spread, store, total
from thinstream.compiling import compiled_as, kernel, shared
from thinstream.tracking.square import NARROW, cholesky

_FEWEST_SHARED = 1 << 21  # multiplications a thread
_CACHED = 128  # rows
_U1, _U2 = np.uint64(1), np.uint64(2)  # unsigned, to spare a test of the sign


def _narrow(block: Array) -> bool:
    return block.shape[1] <= NARROW


def _in_bands(job: Callable[[slice], Any], block: Array) -> list[Any]:
    fewest = _FEWEST_SHARED // block.shape[1] ** 2 + 1
    if len(block) < 2 * fewest:
        return [job(slice(None))]
    return threads.each(job, threads.spans(len(block), fewest))


@kernel()
def _gram(block: Array) -> Array:
    count, width = block.shape
    out = np.zeros((width, width))
    for first in range(0, count, _CACHED):
        for lane in range(0, width, WIDTH):
            for top in range(0, lane + WIDTH, 8):
                a = b = c = d = e = f = g = h = spread(0.0)
                for row in range(np.uint64(first), np.uint64(min(first + _CACHED, count))):
                    x, at = load(block, np.intp(row), lane), np.uint64(top)
                    a, b = a + spread(block[row, at]) * x, b + spread(block[row, at + _U1]) * x
                    at += _U2
                    c, d = c + spread(block[row, at]) * x, d + spread(block[row, at + _U1]) * x
                    at += _U2
                    e, f = e + spread(block[row, at]) * x, f + spread(block[row, at + _U1]) * x
                    at += _U2
                    g, h = g + spread(block[row, at]) * x, h + spread(block[row, at + _U1]) * x
                for step, sums in enumerate((a, b, c, d, e, f, g, h)):
                    store(out, top + step, lane, load(out, top + step, lane) + sums)
    for row in range(width):
        for column in range(row):
            out[row, column] = out[column, row]
    return out


@compiled_as(_gram)
def gram(block: Array) -> Floats:
    """block' block, on the host."""
    if not isinstance(block, np.ndarray):
        return np.ascontiguousarray(to_host(block.T @ block))
    square = _gram if _narrow(block) else lambda rows: rows.T @ rows
    return reduce(np.add, _in_bands(lambda band: square(block[band]), block))


@kernel()
def _times(block: Array, matrix: Array) -> Array:
    count, width = block.shape
    held = np.zeros((4, width))
    for first in range(0, count, 4):
        rows = min(4, count - first)
        for row in range(rows):
            for lane in range(0, width, WIDTH):
                store(held, row, lane, load(block, first + row, lane))
        for lane in range(0, width, 2 * WIDTH):
            other = min(lane + WIDTH, width - WIDTH)
            a = b = c = d = e = f = g = h = spread(0.0)
            for inner in range(np.uint64(width)):
                x, y = load(matrix, np.intp(inner), lane), load(matrix, np.intp(inner), other)
                p, q = spread(held[0, inner]), spread(held[1, inner])
                a, b, c, d = a + p * x, b + p * y, c + q * x, d + q * y
                p, q = spread(held[2, inner]), spread(held[3, inner])
                e, f, g, h = e + p * x, f + p * y, g + q * x, h + q * y
            for row, (x, y) in enumerate(((a, b), (c, d), (e, f), (g, h))):
                if row < rows:
                    store(block, first + row, lane, x)
                    store(block, first + row, other, y)
    return block


def _times_wide(block: Floats, matrix: Floats) -> None:
    for first in range(0, len(block), 4 * _CACHED):
        rows = block[first : first + 4 * _CACHED]
        rows[...] = rows @ matrix


@compiled_as(_times)
def times(block: Array, matrix: Floats) -> Array:
    """`block @ matrix`, for a square matrix on the host, written over `block`."""
    if not isinstance(block, np.ndarray):
        block[...] = block @ beside(block, matrix)
    else:
        multiply = _times if _narrow(block) else _times_wide
        _in_bands(lambda band: multiply(block[band], matrix), block)
    return block


@shared
def orthonormalise(block: Array) -> tuple[Array, int]:
    """Cholesky QR, repeated as needed: orthonormal columns and then zeros, and how many."""
    while True:
        transform, _, live, pivot = cholesky(gram(block))
        block = times(block, transform)
        if pivot > 1e-3:
            return block, live


@kernel()
def _promote(block: Array, place: int) -> Array:
    squares = np.zeros((1, block.shape[1]))
    for lane in range(place // WIDTH * WIDTH, block.shape[1], WIDTH):
        sums = spread(0.0)
        for row in range(len(block)):
            sums = sums + load(block, row, lane) * load(block, row, lane)
        store(squares, 0, lane, sums)
    best = place
    for column in range(place, block.shape[1]):
        best = column if squares[0, column] > squares[0, best] else best
    for row in range(len(block) * (best > place)):
        block[row, place], block[row, best] = block[row, best], block[row, place]
    return block


@compiled_as(_promote)
def promote(block: Array, place: int) -> Array:
    """Swap the column at `place` with the longest from there on.

    A probe ranks by one row's norm at first. Only once multiplied again does it show its block's.
    """
    if isinstance(block, np.ndarray):
        return _promote(block, place)
    xp = namespace(block)
    best = place + int(xp.argmax(xp.sum(block[:, place:] ** 2, axis=0)))
    block[:, place], block[:, best] = (xp.asarray(block[:, k], copy=True) for k in (best, place))
    return block


@cache
def _noise_table() -> Floats:
    return 1 + np.random.default_rng(0).standard_normal(1 << 17)


def noise(block: Array, seed: int) -> Array:
    """A random column. Its mean favours a block of one sign; its spread finds anything else."""
    count, first = block.shape[0], seed * 7919 % (len(_noise_table()) // 2)
    column = beside(block, _noise_table()[first : first + count])
    if column.shape[0] < count:
        column = namespace(block).tile(column, (count // column.shape[0] + 1,))[:count]
    return column


@kernel()
def _probe(block: Array, energy: Array, start: int, seed: int) -> Array:
    count, width = block.shape
    units = width - start - max(1, (width - start) // 3)
    worst, misses = np.zeros(units + 1, np.int64), np.zeros(units + 1)
    mixture, kept = np.zeros((1, width)), np.ones((1, width))
    for column in range(start, width):
        mixture[0, column], kept[0, column] = math.cos(seed + 2.4 * column), 0.0
    carried, state = np.empty(count), np.uint64(seed)
    carried2 = residual2 = 0.0
    for row in range(count):
        fitted = mixed = spread(0.0)
        for lane in range(0, width, WIDTH):
            x = load(block, row, lane)
            fitted, mixed = fitted + x * x, mixed + x * load(mixture, 0, lane)
            store(block, row, lane, x * load(kept, 0, lane))
        residual, carried[row] = max(energy[row] - total(fitted), 0.0), total(mixed)
        carried2, residual2 = carried2 + carried[row] ** 2, residual2 + residual
        for column in range(start + units, width):
            state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            block[row, column] = math.sqrt(residual) * (1 + np.int64(state) * 2e-19)
        place = units
        while place and residual > misses[place - 1]:
            worst[place], misses[place] = worst[place - 1], misses[place - 1]
            place -= 1
        worst[place], misses[place] = row, residual
    share = math.sqrt((2 * residual2 or carried2) / carried2) if carried2 > 0 else 0.0
    for row in range(count):
        block[row, width - 1] += share * carried[row]
    for unit in range(units):
        block[worst[unit], start + unit] = misses[unit] > 0
    return block


@compiled_as(_probe)
def probe(block: Array, energy: Array, start: int, seed: int) -> Array:
    """Overwrite the columns from `start` with directions in which the model may be wrong.

    A row's residual is its `energy` less its squared norm in `block`. Most probes are unit vectors,
    at the largest residuals. The rest are random, weighted by the residual; the last also takes up
    the columns that it replaces, so that a faint, spread-out direction goes on growing.
    """
    if isinstance(block, np.ndarray):
        return _probe(block, energy, start, seed)
    xp, (count, width) = namespace(block), block.shape
    residual = xp.clip(energy - xp.sum(block * block, axis=1), min=0.0)
    carried = block[:, start:] @ beside(block, np.cos(seed + 2.4 * np.arange(start, width)))
    block[:, start:] = 0.0
    randoms = width - max(1, (width - start) // 3)
    for column in range(randoms, width):
        block[:, column] = xp.sqrt(residual) * noise(block, seed + column)
    if (size := float(carried @ carried)) > 0:
        block[:, -1] += carried * math.sqrt((2 * float(xp.sum(residual)) or size) / size)
    for column in range(start, min(randoms, start + count)):
        row = int(xp.argmax(residual))
        block[row, column], residual[row] = 1.0, -1.0
    return block
