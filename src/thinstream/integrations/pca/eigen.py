"""The leading eigenpairs of a symmetric matrix: values descending, and vectors as rows."""

import math
from collections.abc import Callable

import numpy as np
from scipy import linalg

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.lanes import WIDTH, load, spread, store, total
from thinstream.compiling import kernel

Pairs = tuple[Floats, Floats]
Operator = Callable[[Floats], Floats]  # V -> V G, for a few rows V

_RESIDUAL = 1e-8  # of each Ritz pair, relative to its value
_SHORTFALL = 2e-3  # of the sum of the values, where they are wanted roughly


@kernel()
def _aligned(rows: int, columns: int) -> Array:
    """Zeros whose rows start on cache lines."""
    memory = np.zeros(rows * columns + WIDTH)
    skip = WIDTH - np.int64(memory.ctypes.data) // 8 % WIDTH
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@kernel(reorder=True)
def _tridiagonalise(work: Array, spare: Array, diagonal: Array, beside: Array) -> None:
    """Householder reduction of the lower triangle. Row i then keeps the v of I - v v'.

    One pass a step both applies the last reflection, as A - v p' - p v', and multiplies by the
    next. The rows of `work` and of the 4 of `spare` are padded with zeros to whole lanes.
    """
    old_v, old_p, v, p = 0, 1, 2, 3
    for size in range(len(diagonal) - 1, -1, -1):
        row, norm2 = work[size], 0.0
        first, second = spare[old_v, size], spare[old_p, size]
        diagonal[size] = row[size] - 2 * first * second
        for j in range(size):
            row[j] -= first * spare[old_p, j] + second * spare[old_v, j]
            norm2 += row[j] * row[j]
        if size == 0:
            return
        norm = math.copysign(math.sqrt(norm2), row[size - 1])
        beside[size - 1] = -norm
        scale = 1 / math.sqrt(norm2 + norm * row[size - 1]) if norm2 > 1e-100 else 0.0
        row[size - 1] += norm
        for j in range(spare.shape[1]):
            spare[v, j] = row[j] = row[j] * scale if j < size else 0.0
            spare[p, j] = 0.0
        for i in range(size):
            along_p, along_v = spread(-spare[old_v, i]), spread(-spare[old_p, i])
            share, dot, corner = spread(spare[v, i]), spread(0.0), i // WIDTH * WIDTH
            for j in range(0, corner + 1, WIDTH):
                change = along_p * load(spare, old_p, j) + along_v * load(spare, old_v, j)
                entries = load(work, i, j) + change
                store(work, i, j, entries)
                dot = dot + entries * load(spare, v, j)
                if j < corner:  # a block on the diagonal is held whole
                    store(spare, p, j, load(spare, p, j) + entries * share)
            row[i] = total(dot)  # beside p, whose lanes a single store would stall
        half = 0.0
        for j in range(size):
            spare[p, j] += row[j]
            half += spare[p, j] * spare[v, j] / 2
        for j in range(size):
            spare[p, j] -= half * spare[v, j]
            row[j] = spare[v, j]
        old_v, old_p, v, p = v, p, old_v, old_p


@kernel()
def _diagonalise(diagonal: Array, beside: Array, turns: Array) -> int:
    """Implicit QR steps. Logs each rotation as (row, cos, sin); -1 if the log fills up."""
    done, end = 0, len(diagonal) - 1
    while end > 0:
        start = end
        while start > 0 and abs(beside[start - 1]) > 1e-17:
            start -= 1
        if start == end:
            end -= 1
            continue
        if done + end - start > len(turns):
            return -1
        gap, last2 = (diagonal[end - 1] - diagonal[end]) / 2, beside[end - 1] ** 2
        wilkinson = diagonal[end] - last2 / (gap + math.copysign(math.sqrt(gap**2 + last2), gap))
        x, bulge = diagonal[start] - wilkinson, beside[start]
        for i in range(start, end):
            x = x if abs(x) + abs(bulge) > 1e-140 else 1e-130  # nothing is left to rotate
            radius2 = x * x + bulge * bulge
            # The next step waits only for this division, and not for the square root.
            inverse, radius = 1 / radius2, math.sqrt(radius2)
            cos, sin = x * inverse * radius, bulge * inverse * radius
            if i > start:
                beside[i - 1] = radius
            moved = (bulge * (diagonal[i + 1] - diagonal[i]) + 2 * x * beside[i]) * inverse
            diagonal[i] += bulge * moved
            diagonal[i + 1] -= bulge * moved
            beside[i] = x * moved - beside[i]
            x, bulge = beside[i], sin * beside[i + 1]
            beside[i + 1] *= cos
            turns[done, 0], turns[done, 1], turns[done, 2] = i, cos, sin
            done += 1
    return done


@kernel(reorder=True)
def _by_rotations(gram: Array, values: Array, vectors: Array) -> bool:
    """The symmetric QR algorithm, whose rotations are replayed on the wanted vectors alone.

    O(n^3 + n^2 count), and on small matrices twice as fast as LAPACK's drivers.
    """
    count, size = vectors.shape
    unit = 1e-300
    for i in range(size):
        unit = max(unit, gram[i, i])
    wide, lanes = -(-size // WIDTH) * WIDTH, -(-count // WIDTH) * WIDTH
    work, diagonal, beside = _aligned(size, wide), np.empty(size), np.zeros(size)
    for i in range(size):
        for j in range(size):
            work[i, j] = gram[i, j] / unit
    _tridiagonalise(work, _aligned(4, wide), diagonal, beside)
    turns = np.empty((2 * size * size + 16, 3))
    done = _diagonalise(diagonal, beside, turns)
    columns = _aligned(size, lanes)
    for rank in range(count):
        best = 0
        for i in range(size):
            best = i if diagonal[i] > diagonal[best] else best
        values[rank], columns[best, rank] = diagonal[best] * unit, 1.0
        diagonal[best] = -math.inf
    for turn in range(done - 1, -1, -1):
        row, cos, sin = int(turns[turn, 0]), turns[turn, 1], turns[turn, 2]
        for j in range(0, lanes, WIDTH):
            upper, lower = load(columns, row, j), load(columns, row + 1, j)
            store(columns, row, j, spread(cos) * upper + spread(-sin) * lower)
            store(columns, row + 1, j, spread(sin) * upper + spread(cos) * lower)
    for j in range(0, lanes, WIDTH):
        for length in range(1, size):
            shares = spread(0.0)
            for i in range(length):
                shares = shares + spread(work[length, i]) * load(columns, i, j)
            for i in range(length):
                store(columns, i, j, load(columns, i, j) + spread(-work[length, i]) * shares)
    for rank in range(count):
        for i in range(size):
            vectors[rank, i] = columns[i, rank]
    return done >= 0


def of_matrix(gram: Floats, count: int, needed: int) -> Pairs:
    """Up to `count` pairs of a positive semidefinite matrix, of which `needed` are converged."""
    size = len(gram)
    if size > 48 and (shares := gram / max(gram.trace(), 1e-300)).ravel() @ shares.ravel() > 0.2:
        # A few values dominate, so pivoted Cholesky may leave a far smaller problem.
        factor, pivots, rank, _ = linalg.lapack.dpstrf(shares.T, 2e-15 * shares.max(), lower=True)
        if 0 < rank < size / 2:
            basis, triangle = np.linalg.qr(np.tril(factor[:, :rank])[np.argsort(pivots)])
            values, vectors = _directly(triangle @ triangle.T, min(count, rank))
            return values * gram.trace(), vectors @ basis.T
    if size > 9 * count + 800:
        return of_operator(lambda rows: rows @ gram, size, count, needed)
    return _directly(gram, min(count, size))


def _directly(gram: Floats, count: int) -> Pairs:
    values: Floats
    vectors: Floats
    size = len(gram)
    if size <= 800 and count <= 128:
        values, vectors = np.empty(count), np.empty((count, size))
        if _by_rotations(gram, values, vectors):
            return values, vectors
    try:
        if 8 * count < size:
            values, vectors = linalg.eigh(gram, subset_by_index=(size - count, size - 1))
        if 8 * count >= size or len(values) < count:  # bisection can lose some of a tie
            values, vectors = np.linalg.eigh(gram)
    except np.linalg.LinAlgError:
        _, values, vectors = small.svd(gram)
        return values[:count], vectors[:count]
    return values[::-1][:count].copy(), vectors.T[::-1][:count].copy()


def of_operator(
    times: Operator, size: int, count: int, needed: int, rough: bool = False, block: int = 16
) -> Pairs:
    """`of_matrix` by block Lanczos with thick restarts.

    With `rough` it stops once the values' sum is nearly right, whatever the weaker vectors are.
    """
    room = (int(1.4 * count) // block + 5 if rough else 3 * count // block + 8) * block
    if size < room + 2 * block:
        gram = np.vstack([times(np.eye(size - at, size, at)[:64]) for at in range(0, size, 64)])
        return _directly((gram + gram.T) / 2, min(count, size))
    rng = np.random.default_rng(0)
    basis, projected = np.empty((room, size)), np.zeros((room, room))
    fresh = _orthonormal(rng.standard_normal((block, size)), basis[:0], rng)
    end, unit = 0, 0.0
    while True:
        coupled = 0  # the new block's image lies along the basis from here on, and beyond it
        for start in range(end, room, block):
            end = start + block
            basis[start:end] = fresh
            image = times(fresh)
            unit = unit or float(np.abs(image).max()) or 1.0  # so that no square overflows
            image /= unit
            overlaps = image @ basis[coupled:end].T
            projected[start:end, coupled:end] = overlaps
            projected[coupled:end, start:end] = overlaps.T
            rest = image - overlaps @ basis[coupled:end]
            fresh, coupled = _orthonormal(rest, basis[:end], rng), start
        kept = (count + room // 8) // block * block + block
        values, ritz = _directly((projected + projected.T) / 2, kept)
        residuals = np.linalg.norm(ritz[:needed, -block:] @ (rest @ fresh.T), axis=1)
        if (residuals <= _RESIDUAL * values[:needed] + 1e-14 * values[0]).all():
            break
        shortfall = residuals @ (residuals / np.maximum(values[:needed], 1e-14 * values[0]))
        if rough and shortfall <= _SHORTFALL * values[1:needed].sum():
            break
        basis[:kept], projected, end = ritz @ basis, np.zeros((room, room)), kept
        projected[:kept, :kept] = np.diag(values)
    live = values[:needed][values[:needed] > 1e-12 * values[0]]
    if block < needed and (live[block - 1 :] > (1 - 1e-6) * live[: 1 - block]).any():
        # A block finds no more copies of a repeated value than it has rows.
        return of_operator(times, size, count, needed, rough, needed)
    return values[:count] * unit, ritz[:count] @ basis


def _orthonormal(rows: Floats, basis: Floats, rng: np.random.Generator) -> Floats:
    """As many orthonormal rows, which span what `rows` adds to `basis` and are orthogonal to it."""
    while True:
        before = np.einsum("ij,ij->i", rows, rows).max()
        rows = rows - (basis.T @ (basis @ rows.T)).T
        squares, turn = _directly(rows @ rows.T, len(rows))
        if squares[-1] > 1e-3 * before + 1e-200:
            return (turn / np.sqrt(squares)[:, np.newaxis]) @ rows
        rows = turn @ rows
        spent = np.einsum("ij,ij->i", rows, rows) <= 1e-28 * before + 1e-200
        rows[spent] = rng.standard_normal((spent.sum(), rows.shape[1]))
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
