"""Running means and variances, and the centring that lets scatter matrices add up.

Rows of weight m and mean b join older ones of weight n and mean a. About the point
c = b - sqrt(n / (n + m)) (b - a), their scatter is exactly what the joint scatter gains.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from thinstream.algebra.arrays import Array, Floats
from thinstream.compiling import kernel

# The rows of a (5, columns) array. CARRY is what rounding took from MEAN, and SQUARES the weighted
# squares about the mean. Entry 0 of the last two is the sum of the weights, and of their squares.
MEAN, CARRY, SQUARES, WEIGHT, WEIGHT2 = range(5)


@kernel(reorder=True)
def root_weights(count: int, root: float) -> Array:
    """The square root of each row's weight, which is 1 for the last and `root` times less a row."""
    roots = np.ones(count)
    if root < 1:
        for row in range(count - 2, -1, -1):
            roots[row] = roots[row + 1] * root if roots[row + 1] > 1e-140 else 0.0
    return roots


@kernel()
def advance(moments: Array, pivot: Array, sums: Array, added: float, fade: float) -> None:
    """Add the weight `added` to the faded mean. `sums` are about `pivot`, and become c - pivot."""
    old = moments[WEIGHT, 0] * fade
    moments[WEIGHT, 0] = total = old + added
    moments[WEIGHT2, 0] *= fade * fade
    mean, carry, squares = moments[MEAN], moments[CARRY], moments[SQUARES]
    stay, move, each, lean = old / total, added / total, 1 / added, math.sqrt(old / total)
    for j in range(len(sums)):
        offset = sums[j] * each
        gap = (pivot[j] - mean[j]) + (offset - carry[j])
        # Step from the heavier side, so that a faded mean of any size leaves no trace.
        base = mean[j] if old > added else pivot[j]
        step = carry[j] + move * gap if old > added else offset - stay * gap
        mean[j] = base + step
        carry[j] = step - (mean[j] - base)
        squares[j] *= fade
        sums[j] = offset - lean * gap


@kernel()
def centre_dense(moments: Array, rows: Array, root: float, out: Array) -> float:
    """Add `rows` to `moments`, and write them to `out` weighted and about c. O(rows.size).

    Returns the sum of all squares so far, which is finite only if the rows are.
    """
    count, width = rows.shape
    roots, pivot, sums = root_weights(count, root), np.empty(width), np.zeros(width)
    for j in range(width):
        pivot[j] = rows[count - 1, j]
    added = added2 = total = 0.0
    for i in range(count):
        weight = roots[i] * roots[i]
        added, added2 = added + weight, added2 + weight * weight
        for j in range(width):
            sums[j] += weight * (rows[i, j] - pivot[j])
    advance(moments, pivot, sums, added, (roots[0] * root) ** 2)
    moments[WEIGHT2, 0] += added2
    squares = moments[SQUARES]
    for i in range(count):
        scale, row, centred = roots[i], rows[i], out[i]
        for j in range(width):
            centred[j] = value = scale * ((row[j] - pivot[j]) - sums[j])
            squares[j] += value * value
    for j in range(width):
        total += squares[j] + pivot[j] * pivot[j]
    return total


def shifted(rows: Any, pivot: Floats) -> Any:
    """The sparse `rows` less `pivot`, which fills the columns where it is not zero."""
    if not pivot.any():
        return rows
    return rows - sparse.csr_array(np.ones((rows.shape[0], 1))) @ sparse.csr_array(pivot[None])


def centre_sparse(moments: Floats, rows: Any, root: float) -> tuple[Any, Floats, Floats]:
    """`centre_dense` for float64 CSR rows. The result is diag(r) (A - c), given as A, r and c."""
    roots = root_weights(rows.shape[0], root)
    weights = roots * roots
    added = weights.sum()
    sums, squares = weights @ rows, weights @ rows.power(2)
    # Subtracting later would cancel where the mean dwarfs the spread. Such a column is nearly full.
    pivot = np.where((sums / added) ** 2 > 0.99 * squares / added, sums / added, 0.0)
    if pivot.any():
        rows = shifted(rows, pivot)
        sums, squares = weights @ rows, weights @ rows.power(2)
    centre = sums.copy()
    advance(moments, pivot, centre, added, (roots[0] * root) ** 2)
    moments[WEIGHT2, 0] += weights @ weights
    moments[SQUARES] += np.maximum(squares + centre * (added * centre - 2 * sums), 0)
    return rows, roots, centre
