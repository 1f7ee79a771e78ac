"""Factorisations of Gram matrices, which are so small that calling LAPACK would cost the most."""

import math

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.lanes import WIDTH, load, spread, store, total
from thinstream.compiling import compiled_as, kernel

NARROW = 48  # the widest matrix at which these kernels beat the libraries


@kernel()
def transposed(matrix: Array) -> Array:
    out = np.empty((matrix.shape[1], len(matrix)))
    for row in range(len(out)):
        for column in range(len(matrix)):
            out[row, column] = matrix[column, row]
    return out


@kernel()
def cholesky(gram: Array) -> tuple[Array, Array, int, float]:
    """From G = Y'Y, the T for which Y T is orthonormal, and G T. O(width^3).

    Columns that depend on earlier ones are skipped, so both have `live` columns and then zeros.
    Also returns the smallest relative pivot: Y T is orthonormal to about eps over that.
    """
    width = len(gram)
    both = np.zeros((width, 2 * width))  # a row of T', then that row of T'G
    live, smallest = 0, 1.0
    for new in range(width):
        pivot = gram[new, new]
        for old in range(live):
            pivot -= both[old, width + new] ** 2
        if not pivot > 1e-12 * gram[new, new] + 1e-250:
            continue
        smallest = min(smallest, pivot / gram[new, new])
        both[live, new] = 1.0
        for lane in range(0, width, WIDTH):
            store(both, live, width + lane, load(gram, new, lane))
        scale = spread(1 / math.sqrt(pivot))
        for lane in range(0, 2 * width, WIDTH):
            row = load(both, live, lane)
            for old in range(live):
                row = row + spread(-both[old, width + new]) * load(both, old, lane)
            store(both, live, lane, row * scale)
        live += 1
    transform, factor = np.empty((width, width)), np.empty((width, width))
    for row in range(width):
        for column in range(width):
            transform[row, column], factor[row, column] = (
                both[column, row],
                both[column, width + row],
            )
    return transform, factor, live, smallest


@kernel()
def _jacobi(factor: Array, count: int) -> tuple[Array, Array]:
    """One-sided Jacobi on the first `count` rows, in rounds of disjoint pairs. O(width^3)."""
    width, seats = len(factor), count + count % 2
    both = np.zeros((width, 2 * width))  # a row of the factor, then that row of the rotation
    energy = np.zeros(width)
    for row in range(width):
        both[row, width + row] = 1.0
        for column in range(width):
            both[row, column] = factor[row, column]
            energy[row] += factor[row, column] ** 2
    pairs, turns = np.empty((width, 2), np.int64), np.empty((width, 2))
    for _ in range(30):
        rough = False
        for shift in range(seats - 1):
            found = 0
            for seat in range(seats // 2):
                one = shift + seat - (seats - 1) * (shift + seat >= seats - 1)
                two = shift - seat + (seats - 1) * (shift < seat) if seat else seats - 1
                sums = spread(0.0)
                for lane in range(0, width, WIDTH):
                    sums = sums + load(both, one, lane) * load(both, two, lane)
                overlap, size = total(sums), energy[one] * energy[two]
                pairs[found, 0], pairs[found, 1], turns[found, 0] = one, two, overlap
                found += overlap * overlap > 1e-20 * size and size > 0
                rough |= overlap * overlap > 1e-6 * size and size > 0
            for pair in range(found):
                one, two, overlap = pairs[pair, 0], pairs[pair, 1], turns[pair, 0]
                gap = 0.5 * (energy[one] - energy[two])
                slope = overlap / (gap + math.copysign(math.sqrt(gap**2 + overlap**2), gap))
                turns[pair, 0], turns[pair, 1] = 1 / math.sqrt(1 + slope * slope), slope
                energy[one] += slope * overlap
                energy[two] -= slope * overlap
            for pair in range(found):
                one, two, cosine = pairs[pair, 0], pairs[pair, 1], spread(turns[pair, 0])
                sine = turns[pair, 0] * turns[pair, 1]
                for lane in range(0, 2 * width, WIDTH):
                    first, second = load(both, one, lane), load(both, two, lane)
                    store(both, one, lane, cosine * first + spread(sine) * second)
                    store(both, two, lane, cosine * second + spread(-sine) * first)
        if not rough:  # convergence is quadratic, so this sweep has done enough
            break
    rotation, energies = np.zeros((width, width)), np.zeros(width)
    for row in range(count):
        place, largest = 0, 0.0
        for other in range(count):
            place += energy[other] > energy[row] or (energy[other] == energy[row] and other < row)
            if abs(both[row, width + other]) > abs(largest):
                largest = both[row, width + other]
        energies[place] = max(energy[row], 0.0)
        for other in range(count):
            rotation[other, place] = math.copysign(1.0, largest) * both[row, width + other]
    return rotation, energies


@compiled_as(_jacobi)
def directions(factor: Floats, count: int) -> tuple[Floats, Floats]:
    """The left singular vectors of `factor[:count]`, and its squared singular values.

    They run from strong to weak, and each keeps the sign of the axis that it most resembles.
    `factor` is square and padded, and so are the results.
    """
    if len(factor) <= NARROW:
        return _jacobi(factor, count)
    rotation, energies = np.zeros(factor.shape), np.zeros(len(factor))
    left, values, _ = small.svd(factor[:count])
    rotation[:count, :count], energies[:count] = left * small.leading_signs(left), values**2
    return rotation, energies
