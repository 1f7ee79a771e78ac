"""Kernels that evaluate a CP model, and its gradient, at listed cells.

`rows` holds every factor, one below the other and padded to whole lanes. Mode k begins at row
`starts[k]`. `coords` is (n, order), and its ids are within their modes. `starts` is a tuple, so
a kernel is compiled for each order, with its loops over the modes unrolled: that doubles its speed.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe import tuple as tuples

from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import WIDTH, load, prefetch, spread, store, total
from thinstream.compiling import kernel

Starts = tuple[int, ...]
_replaced: Any = tuples.tuple_setitem  # a tuple with one item changed, which stays in registers
_AHEAD = 24  # cells between asking for a row and using it
_BLOCK = 32  # cells whose products stay in the first-level cache between two passes
_CACHED = 100_000  # factor entries, up to which asking ahead only costs time
_STEPS = 40
_ENOUGH = 2e-3  # the loss per nonzero that a temporal step must gain to earn another
TINY = 1e-250  # keeps a quotient finite where the model is zero


@kernel(allocates=False)
def copy_rows(rows: Floats, start: int, ids: Integers, part: Floats, back: bool) -> None:
    """part = rows[start + ids], or the reverse if `back`, without waiting on each row in turn."""
    for e in range(len(ids)):
        for r in range(0, rows.shape[1], WIDTH):
            prefetch(rows, start + ids[min(e + _AHEAD, len(ids) - 1)], r)
        i = start + ids[e]
        for r in range(part.shape[1]):
            if back:
                rows[i, r] = part[e, r]
            else:
                part[e, r] = rows[i, r]


@kernel(inline=True, inner=True)
def _visit(rows: Floats, starts: Starts, coords: Integers, e: int, ahead: int) -> Starts:
    """The row of cell `e` in each mode. It also asks for the rows of the cell `ahead` of it."""
    places, later = starts, np.uint64(e + ahead)
    for k in range(len(starts)):
        places = _replaced(places, k, starts[k] + coords[np.uint64(e), k])
    if rows.size > _CACHED and later < np.uint64(len(coords)):
        for r in range(0, rows.shape[1], WIDTH):
            for k in range(len(starts)):
                prefetch(rows, starts[k] + coords[later, k], r)
    return places


@kernel(allocates=False)
def model_values(rows: Floats, starts: Starts, coords: Integers, m: Floats) -> None:
    """m[e] = sum_r prod_k A_k[coords[e, k], r]. O(n order rank)."""
    for e in range(len(coords)):
        places, value = _visit(rows, starts, coords, e, _AHEAD), spread(0.0)
        for r in range(0, rows.shape[1], WIDTH):
            product = load(rows, places[0], r)
            for k in range(1, len(places)):
                product = product * load(rows, places[k], r)
            value = value + product
        m[e] = total(value)


@kernel(allocates=False)
def mttkrp(
    rows: Floats,
    starts: Starts,
    coords: Integers,
    y: Floats,
    modes: tuple[int, int],
    columns: tuple[int, int],
    out: Floats,
) -> None:
    """out_k[i] += the sum of y[e] prod_{j != k} A_j over the cells e with id i in mode k.

    Done for these ranges of modes and columns; `out` begins at the first mode. O(n order^2 rank).
    """
    (first, last), top = modes, starts[modes[0]]
    for e in range(len(coords)):
        places, scale = _visit(rows, starts, coords, e, _AHEAD), spread(y[e])
        for k in range(len(places)):
            if first <= k < last:
                i, later = places[k] - top, coords[min(e + _AHEAD, len(coords) - 1), k]
                for r in range(columns[0], columns[1], WIDTH):
                    product = scale
                    for j in range(len(places)):
                        if j != k:
                            product = product * load(rows, places[j], r)
                    if out.size > _CACHED:
                        prefetch(out, starts[k] - top + later, r)
                    store(out, i, r, load(out, i, r) + product)


@kernel(inline=True, inner=True)
def _count_per_rate(x: float, m: float, odds: float) -> float:
    """What multiplies a component's rate at a cell to give its expected count there.

    A missing cell (x < 0) counts as what the model expects. Under Bernoulli odds, the gradient
    1 / (1 + m) - x / m vanishes on average where 1 - x (1 + m) / m does. That is Poisson's gradient
    for a count of x (1 + m), which needs no sum over the zeros. `odds` caps that m, or a
    component on a single 1 would grow without bound. It is 0 under the Poisson loss.
    """
    return 1.0 if x < 0 else x * (1 + min(m, odds)) / (m + TINY)


@kernel()
def expected_counts(
    rows: Floats, starts: Starts, coords: Integers, x: Floats, odds: float, m: Floats, out: Floats
) -> None:
    """Share each x[e] among the components, and add the shares to its row of `out` in each mode.

    Also fills `m`, as `model_values` does. O(n order rank).
    """
    products, y = np.empty((_BLOCK, rows.shape[1])), np.empty((1, _BLOCK))
    for begin in range(0, len(x), _BLOCK):
        values, rates = x[begin : begin + _BLOCK], m[begin:]
        for j in range(len(values)):
            places, value = _visit(rows, starts, coords, begin + j, _AHEAD), spread(0.0)
            for r in range(0, rows.shape[1], WIDTH):
                product = load(rows, places[0], r)
                for k in range(1, len(places)):
                    product = product * load(rows, places[k], r)
                store(products, j, r, product)
                value = value + product
            rates[j] = total(value)
        for j in range(len(values)):
            y[0, j] = _count_per_rate(values[j], rates[j], odds)
        for j in range(len(values)):
            places, scale = _visit(out, starts, coords, begin + j, _AHEAD), spread(y[0, j])
            for r in range(0, rows.shape[1], WIDTH):
                share = scale * load(products, j, r)
                for k in range(len(places)):
                    store(out, places[k], r, load(out, places[k], r) + share)


@kernel(allocates=False)
def smoothed_products(
    counts: Floats, starts: Starts, coords: Integers, smoothing: Floats, out: Floats
) -> None:
    """out[e] = prod_k (counts_k[coords[e, k]] * smoothing[-1] + smoothing[k])."""
    for e in range(len(coords)):
        places = _visit(counts, starts, coords, e, _AHEAD)
        for r in range(0, counts.shape[1], WIDTH):
            product, scale = spread(1.0), load(smoothing, len(places), r)
            for k in range(len(places)):
                product = product * (load(counts, places[k], r) * scale + load(smoothing, k, r))
            store(out, e, r, product)


@kernel(allocates=False)
def add_shares(
    counts: Floats,
    starts: Starts,
    coords: Integers,
    y: Floats,
    products: Floats,
    weights: Floats,
    columns: tuple[int, int],
) -> None:
    """Add y[e] products[e] weights[0] to cell e's rows, in this range of columns."""
    for e in range(len(coords) - 1, -1, -1):  # backwards: the latest rows are still in the cache
        places, scale = _visit(counts, starts, coords, e, -_AHEAD), spread(y[e])
        for r in range(columns[0], columns[1], WIDTH):
            share = scale * load(products, e, r) * load(weights, 0, r)
            for k in range(len(places)):
                store(counts, places[k], r, load(counts, places[k], r) + share)


@kernel(allocates=False)
def gradient_sums(products: Floats, x: Floats, odds: float, s: Floats, y: Floats) -> None:
    """For the model `products @ s[0]`: y = counts per rate, and s[1] = y @ products."""
    width = s.shape[1]
    for r in range(0, width, WIDTH):
        store(s, 1, r, spread(0.0))
    for begin in range(0, len(x), _BLOCK):
        values, ratios = x[begin : begin + _BLOCK], y[begin:]
        for j in range(len(values)):
            value = spread(0.0)
            for r in range(0, width, WIDTH):
                value = value + load(products, begin + j, r) * load(s, 0, r)
            ratios[j] = total(value)
        for j in range(len(values)):
            ratios[j] = _count_per_rate(values[j], ratios[j], odds)
        for r in range(0, width, WIDTH):
            even, odd = load(s, 1, r), spread(0.0)  # two chains hide the latency of a sum
            for j in range(len(values)):
                even, odd = odd, even + load(products, begin + j, r) * spread(ratios[j])
            store(s, 1, r, even + odd)


@kernel(allocates=False)
def prepare(totals: Floats, sizes: Integers, floor: float, smoothing: Floats, s: Floats) -> None:
    """Start `s`, whose rows are a temporal row, its sums, and each component's observed share.

    Factor k is `(1 - floor) counts_k / totals + floor / sizes[k]`, which `smoothing` receives.
    """
    rank, mass = len(totals), TINY
    for r in range(rank):
        mass += totals[r]
    for r in range(rank):
        for k in range(len(sizes)):
            smoothing[k, r] = floor / sizes[k]
        smoothing[-1, r] = (1 - floor) / (totals[r] + TINY)
        s[0, r], s[2, r] = totals[r] / mass + 0.01 / rank, 1.0


@kernel(allocates=False)
def advance(s: Floats, step: int, seen: int, row: Floats) -> bool:
    """A multiplicative step from s[0] gives `row`. If another step is due, s[0] moves on."""
    progress, mass = 0.0, 0.0
    for r in range(len(row)):
        ratio = s[1, r] / max(s[2, r], 1e-3)
        progress += s[0, r] * (ratio - 1) * (ratio - 1)
        row[r] = s[0, r] * (s[1, r] + (1 - s[2, r]) * ratio)
        mass += row[r]
    if step == _STEPS - 1 or (step > 0 and progress < _ENOUGH * min(seen, mass)):
        return False
    for r in range(len(row)):  # the first step sets the scale; later ones are over-relaxed
        stretch = min(np.sqrt(row[r] / (s[0, r] + TINY)), 1.5) if step else 1.0
        s[0, r] = row[r] * stretch
    return True


@kernel(reorder=True, allocates=False)
def log_dot(x: Floats, m: Floats) -> float:
    """x @ log(m + TINY) to 13 digits, in vectors. Without AVX-512, NumPy's is five times slower."""
    result = 0.0
    for e in range(len(x)):
        # m = 2^n f with f within a factor sqrt(2) of 1, and log f = 2 artanh((f - 1) / (f + 1)).
        bits = np.float64(m[e] + TINY).view(np.int64)
        n = (bits - 0x3FE6A09E667F3BCD) >> 52
        f = np.int64(bits - (n << 52)).view(np.float64)
        t, series = (f - 1) / (f + 1), 0.0
        for power in range(15, 0, -2):
            series = series * (t * t) + 2 / power
        result += x[e] * (np.int32(n) * 0.6931471805599453 + t * series)
    return result


@kernel()
def normalise(
    counts: Floats, bounds: Integers, prior: Floats, keep: float, model: Floats, out: Floats
) -> float:
    """model_k = counts_k + prior[k], with unit column sums but in the last mode; out = keep counts.

    Mode k is rows `bounds[k]` to `bounds[k + 1]`. Return the model's sum over all cells.
    """
    width, mass = counts.shape[1], 0.0
    scale = np.empty((1, width))
    for k in range(len(prior)):
        for r in range(width):
            scale[0, r] = (bounds[k + 1] - bounds[k]) * prior[k, r] + TINY
        for i in range(bounds[k], bounds[k + 1]):
            for r in range(0, width, WIDTH):
                store(scale, 0, r, load(scale, 0, r) + load(counts, i, r))
        for r in range(width):
            mass += scale[0, r] if k + 1 == len(prior) else 0.0
            scale[0, r] = 1.0 if k + 1 == len(prior) else 1 / scale[0, r]
        for i in range(bounds[k], bounds[k + 1]):
            for r in range(0, width, WIDTH):
                store(model, i, r, (load(counts, i, r) + load(prior, k, r)) * load(scale, 0, r))
                store(out, i, r, load(counts, i, r) * spread(keep))
    return mass


@kernel(allocates=False)
def rescale(rows: Floats, scale: Floats, shift: Floats, out: Floats) -> None:
    """out = rows * scale[0] + shift[0]."""
    for i in range(len(rows)):
        for r in range(0, rows.shape[1], WIDTH):
            store(out, i, r, load(rows, i, r) * load(scale, 0, r) + load(shift, 0, r))


@kernel(allocates=False)
def add_rows(rows: Floats, scale: float, out: Floats) -> None:
    """out += scale * rows."""
    for i in range(len(rows)):
        for r in range(0, rows.shape[1], WIDTH):
            store(out, i, r, load(out, i, r) + spread(scale) * load(rows, i, r))


@kernel(allocates=False)
def extrapolate(new: Floats, old: Floats, momentum: float, nonnegative: bool, out: Floats) -> None:
    """A non-negative entry falls no further than to 0.3 of its new value."""
    for i in range(len(out)):
        for r in range(out.shape[1]):
            ahead = new[i, r] + momentum * (new[i, r] - old[i, r])
            out[i, r] = max(ahead, 0.3 * new[i, r]) if nonnegative else ahead
