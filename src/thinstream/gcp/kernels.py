"""Kernels that evaluate a CP model, and its gradient, at listed cells.

`rows` holds every factor, one below the other and padded to whole lanes. Mode k begins at row
`starts[k]`. `coords` is (n, order), and its ids are within their modes.
"""

import numpy as np

from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import WIDTH, load, prefetch, spread, store, total
from thinstream.compiling import kernel

_AHEAD = 32  # cells between asking for a row and using it
_BLOCK = 128  # cells whose products stay in the first-level cache between two passes
_CACHED = 100_000  # factor entries, up to which asking ahead only costs time
_STEPS = 40
_ENOUGH = 2e-3  # the loss per nonzero that a temporal step must gain to earn another
TINY = 1e-250  # keeps a quotient finite where the model is zero


@kernel()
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


@kernel(inline=True)
def _ask_ahead(rows: Floats, starts: Integers, coords: Integers, e: int, r: int) -> None:
    if rows.size > _CACHED and e + _AHEAD < len(coords):
        for k in range(coords.shape[1]):
            prefetch(rows, starts[k] + coords[e + _AHEAD, k], r)


@kernel()
def model_values(rows: Floats, starts: Integers, coords: Integers, m: Floats) -> None:
    """m[e] = sum_r prod_k A_k[coords[e, k], r]. O(n order rank)."""
    for e in range(len(coords)):
        value = spread(0.0)
        for r in range(0, rows.shape[1], WIDTH):
            _ask_ahead(rows, starts, coords, e, r)
            product = load(rows, starts[0] + coords[e, 0], r)
            for k in range(1, coords.shape[1]):
                product = product * load(rows, starts[k] + coords[e, k], r)
            value = value + product
        m[e] = total(value)


@kernel(inline=True)
def _one_mode(
    rows: Floats,
    starts: Integers,
    coords: Integers,
    y: Floats,
    mode: int,
    columns: tuple[int, int],
    out: Floats,
) -> None:
    for e in range(len(coords)):
        ahead = min(e + _AHEAD, len(coords) - 1)
        for r in range(columns[0], columns[1], WIDTH):
            product = spread(y[e])
            for k in range(coords.shape[1]):
                if k != mode:
                    product = product * load(rows, starts[k] + coords[e, k], r)
                    if rows.size > _CACHED:
                        prefetch(rows, starts[k] + coords[ahead, k], r)
            prefetch(out, coords[ahead, mode], r)
            store(out, coords[e, mode], r, load(out, coords[e, mode], r) + product)


@kernel()
def mttkrp(
    rows: Floats,
    starts: Integers,
    coords: Integers,
    y: Floats,
    modes: tuple[int, int],
    columns: tuple[int, int],
    out: Floats,
) -> None:
    """out_k[i] += the sum of y[e] prod_{j != k} A_j over the cells e with id i in mode k.

    Done for these ranges of modes and columns; `out` begins at the first mode. O(n order rank).
    """
    order, (first, last) = coords.shape[1], modes
    if last == first + 1:
        _one_mode(rows, starts, coords, y, first, columns, out)
        return
    after = np.empty((order, WIDTH))  # y times the product over the modes after k
    for e in range(len(coords)):
        for r in range(columns[0], columns[1], WIDTH):
            if rows.size > _CACHED and e + _AHEAD < len(coords):
                for k in range(order):
                    i = starts[k] + coords[e + _AHEAD, k]
                    if first <= k < last:
                        prefetch(out, i - starts[first], r)
                    prefetch(rows, i, r)
            product = spread(y[e])
            for k in range(order - 1, first, -1):
                store(after, k, 0, product)
                product = product * load(rows, starts[k] + coords[e, k], r)
            store(after, first, 0, product)
            product = spread(1.0)
            for k in range(last):
                i = starts[k] + coords[e, k]
                if k >= first:
                    row = i - starts[first]
                    store(out, row, r, load(out, row, r) + product * load(after, k, 0))
                if k + 1 < last:
                    product = product * load(rows, i, r)


@kernel(inline=True)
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
    rows: Floats, starts: Integers, coords: Integers, x: Floats, odds: float, m: Floats, out: Floats
) -> None:
    """Share each x[e] among the components, and add the shares to its row of `out` in each mode.

    Also fills `m`, as `model_values` does. O(n order rank).
    """
    products = np.empty((_BLOCK, rows.shape[1]))
    for begin in range(0, len(x), _BLOCK):
        end = min(begin + _BLOCK, len(x))
        for e in range(begin, end):
            value = spread(0.0)
            for r in range(0, rows.shape[1], WIDTH):
                _ask_ahead(rows, starts, coords, e, r)
                _ask_ahead(out, starts, coords, e, r)
                product = load(rows, starts[0] + coords[e, 0], r)
                for k in range(1, coords.shape[1]):
                    product = product * load(rows, starts[k] + coords[e, k], r)
                store(products, e - begin, r, product)
                value = value + product
            m[e] = total(value)
        for e in range(begin, end):
            scale = spread(_count_per_rate(x[e], m[e], odds))
            for k in range(coords.shape[1]):
                i = starts[k] + coords[e, k]
                for r in range(0, rows.shape[1], WIDTH):
                    store(out, i, r, load(out, i, r) + scale * load(products, e - begin, r))


@kernel(inline=True)
def smoothed_products(
    counts: Floats, starts: Integers, coords: Integers, smoothing: Floats, out: Floats
) -> None:
    """out[e] = prod_k (counts_k[coords[e, k]] * smoothing[-1] + smoothing[k])."""
    order = coords.shape[1]
    for e in range(len(coords)):
        ahead = min(e + _AHEAD, len(coords) - 1)
        for r in range(0, counts.shape[1], WIDTH):
            product, scale = spread(1.0), load(smoothing, order, r)
            for k in range(order):
                prefetch(counts, starts[k] + coords[ahead, k], r)
                count = load(counts, starts[k] + coords[e, k], r)
                product = product * (count * scale + load(smoothing, k, r))
            store(out, e, r, product)


@kernel(inline=True)
def gradient_sums(products: Floats, x: Floats, odds: float, s: Floats, y: Floats) -> None:
    """For the model `products @ s[0]`: y = counts per rate, and s[1] = y @ products."""
    width = s.shape[1]
    for r in range(0, width, WIDTH):
        store(s, 1, r, spread(0.0))
    for begin in range(0, len(x), _BLOCK):
        end = min(begin + _BLOCK, len(x))
        for e in range(begin, end):
            value = spread(0.0)
            for r in range(0, width, WIDTH):
                value = value + load(products, e, r) * load(s, 0, r)
            y[e] = _count_per_rate(x[e], total(value), odds)
        for r in range(0, width, WIDTH):
            even, odd = load(s, 1, r), spread(0.0)  # two chains hide the latency of a sum
            for e in range(begin, end):
                even, odd = odd, even + load(products, e, r) * spread(y[e])
            store(s, 1, r, even + odd)


@kernel(inline=True)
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


@kernel(inline=True)
def advance(s: Floats, step: int, seen: int, row: Floats) -> bool:
    """A multiplicative step from s[0] gives `row`. If another step is due, s[0] moves on."""
    progress, mass = 0.0, 0.0
    for r in range(len(row)):
        ratio = s[1, r] / max(s[2, r], 1e-3)
        progress += s[0, r] * (ratio - 1) ** 2
        row[r] = s[0, r] * (s[1, r] + (1 - s[2, r]) * ratio)
        mass += row[r]
    if step == _STEPS - 1 or (step > 0 and progress < _ENOUGH * min(seen, mass)):
        return False
    for r in range(len(row)):  # the first step sets the scale; later ones are over-relaxed
        stretch = min(np.sqrt(row[r] / (s[0, r] + TINY)), 1.5) if step else 1.0
        s[0, r] = row[r] * stretch
    return True


@kernel(inline=True)
def add_shares(
    counts: Floats,
    starts: Integers,
    coords: Integers,
    y: Floats,
    products: Floats,
    weights: Floats,
    columns: tuple[int, int],
) -> None:
    """Add y[e] products[e] weights[0] to cell e's rows, in this range of columns."""
    for e in range(len(coords) - 1, -1, -1):  # backwards: the latest rows are still in the cache
        ahead = max(e - _AHEAD, 0)
        for r in range(columns[0], columns[1], WIDTH):
            share = spread(y[e]) * load(products, e, r) * load(weights, 0, r)
            for k in range(coords.shape[1]):
                prefetch(counts, starts[k] + coords[ahead, k], r)
                i = starts[k] + coords[e, k]
                store(counts, i, r, load(counts, i, r) + share)


@kernel()
def absorb(
    counts: Floats,
    starts: Integers,
    totals: Floats,
    sizes: Integers,
    floor: float,
    gain: float,
    coords: Integers,
    x: Floats,
    odds: float,
    products: Floats,
    y: Floats,
    row: Floats,
) -> None:
    """Solve a slice's temporal `row` by multiplicative steps, and add `gain` times its counts.

    Every mode of `counts` has the column sums `totals`, before and after. Cells past the end of
    `x` are missing. `y` receives x / m, and `products` is scratch. O(n (order + steps) rank).
    """
    width, seen, step = counts.shape[1], len(x), np.int64(0)
    s, smoothing = np.zeros((3, width)), np.zeros((len(sizes) + 1, width))
    prepare(totals, sizes, floor, smoothing, s)
    smoothed_products(counts, starts, coords, smoothing, products)
    for e in range(seen, len(coords)):
        y[e] = 1.0
        for r in range(0, width, WIDTH):
            store(s, 2, r, load(s, 2, r) + spread(-1.0) * load(products, e, r))
    while True:
        gradient_sums(products, x, odds, s, y)
        if not advance(s, step, seen, row):  # type: ignore[arg-type]
            break
        step += 1
    for r in range(len(row)):
        s[0, r], s[1, r] = gain * s[0, r], gain * row[r]
        totals[r] += gain * row[r]
    for j, (a, b) in enumerate(((0, seen), (seen, len(coords)))):
        add_shares(counts, starts, coords[a:b], y[a:b], products[a:b], s[j:], (0, width))


@kernel()
def total_mass(rows: Floats, starts: Integers) -> float:
    """The model's sum over all cells."""
    sums, mass = np.zeros((len(starts) - 1, rows.shape[1])), 0.0
    for k in range(len(sums)):
        for i in range(starts[k], starts[k + 1]):
            for r in range(0, rows.shape[1], WIDTH):
                store(sums, k, r, load(sums, k, r) + load(rows, i, r))
    for r in range(0, rows.shape[1], WIDTH):
        product = spread(1.0)
        for k in range(len(sums)):
            product = product * load(sums, k, r)
        mass += total(product)
    return mass


@kernel()
def rescale(rows: Floats, scale: Floats, shift: Floats, out: Floats) -> None:
    """out = rows * scale[0] + shift[0]."""
    for i in range(len(rows)):
        for r in range(0, rows.shape[1], WIDTH):
            store(out, i, r, load(rows, i, r) * load(scale, 0, r) + load(shift, 0, r))


@kernel()
def add_rows(rows: Floats, scale: float, out: Floats) -> None:
    """out += scale * rows."""
    for i in range(len(rows)):
        for r in range(0, rows.shape[1], WIDTH):
            store(out, i, r, load(out, i, r) + spread(scale) * load(rows, i, r))


@kernel()
def extrapolate(new: Floats, old: Floats, momentum: float, nonnegative: bool, out: Floats) -> None:
    """Of flat arrays. A non-negative entry falls no further than to 0.3 of its new value."""
    for i in range(len(out)):
        ahead = new[i] + momentum * (new[i] - old[i])
        out[i] = max(ahead, 0.3 * new[i]) if nonnegative else ahead
