"""Kernels for small matrices, whose rows are padded with zeros to whole vector instructions."""

import math

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking.lanes import LANES, add_scaled

_SHIFT = 4e-15  # of a Gram matrix's diagonal, which outweighs its rounding


@kernel(inline=True)
def add_row(target: Array, to: int, scale: float, source: Array, row: int) -> None:
    """target[to] += scale * source[row]."""
    width = target.shape[1]
    for lane in range(0, width, LANES):
        add_scaled(target, to * width + lane, scale, source, row * width + lane)


@kernel(inline=True)
def clear(vector: Array) -> None:
    for index in range(len(vector)):
        vector[index] = 0.0


@kernel(inline=True)
def copy(target: Array, source: Array, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@kernel(inline=True, reorder=True)
def dot(first: Array, second: Array, count: int) -> float:
    total = 0.0
    for index in range(count):
        total += first[index] * second[index]
    return total


@kernel(inline=True)
def combine(target: Array, to: int, weights: Array, source: Array, count: int) -> None:
    """target[to] = weights[:count] @ source[:count]."""
    clear(target[to])
    for row in range(count):
        add_row(target, to, weights[row], source, row)


@kernel(inline=True)
def trace(matrix: Array, size: int) -> float:
    total = 0.0
    for index in range(size):
        total += matrix[index, index]
    return total


@kernel()
def invert(gram: Array, size: int, ridge: float) -> None:
    """Replace G with the inverse of G + ridge I, by Gauss-Jordan elimination. O(size^3).

    Without pivoting the accuracy does not depend on the scale of each row.
    """
    for index in range(size):
        gram[index, index] = gram[index, index] * (1 + _SHIFT) + ridge
    for pivot in range(size):
        scale = 1 / max(abs(gram[pivot, pivot]), ridge)
        gram[pivot, pivot] = 1.0
        for column in range(gram.shape[1]):
            gram[pivot, column] *= scale
        for row in range(size):
            if row != pivot:
                factor = gram[row, pivot]
                gram[row, pivot] = 0.0
                add_row(gram, row, -factor, gram, pivot)


@kernel()
def weakest(gram: Array, size: int, spare: Array, out: Array) -> None:
    """Put the eigenvector of the least eigenvalue of `gram` in `out[0]`. O(size^3).

    Truncation needs no other. It is found by squaring the inverse until one direction is left,
    which takes log(1 / gap) steps and cannot settle on a wrong one. A tie goes to the last index.
    """
    scale = 1 / (trace(gram, size) + 1e-300)
    for row in range(size):
        for column in range(gram.shape[1]):
            gram[row, column] *= scale
    invert(gram, size, 1e-60)
    power, purity, total = gram, 0.0, trace(gram, size)
    for _ in range(40):
        scale = 1 / (total * total)
        for row in range(size):
            clear(spare[row])
        for inner in range(size):
            for row in range(size):
                add_row(spare, row, power[row, inner] * scale, power, inner)
        power, spare = spare, power
        total = trace(power, size)
        if total > 0.98 or total - purity < 1e-15:
            break
        purity = total
    start = 0
    for index in range(size):
        if power[index, index] * size > 0.5 * total:
            start = index
    combine(out, 0, power[start], power, size)
    combine(out, 1, out[0], power, size)
    combine(out, 0, out[1], power, size)
    scale = 1 / math.sqrt(dot(out[0], out[0], size))
    for index in range(size):
        out[0, index] *= scale


@kernel(inline=True)
def householder(vector: Array, size: int) -> None:
    """Turn the unit vector u into the h for which I - h h' takes u to the last axis.

    The sign leaves the other axes alone if u is near the last. If it is far, so that the last axis
    takes the place of another, it arrives with a plus sign.
    """
    last = size - 1
    sign = math.copysign(1.0, vector[last])
    if abs(vector[last]) < 0.3:
        largest = 0.0
        for index in range(last):
            if abs(vector[index]) > largest:
                largest, sign = abs(vector[index]), -math.copysign(1.0, vector[index])
    scale = sign / math.sqrt(1 + sign * vector[last])
    vector[last] += sign
    for index in range(size):
        vector[index] *= scale


@kernel(inline=True)
def jacobi(gram: Array, size: int, first: int, second: int) -> tuple[float, float]:
    """Zero `gram[first, second]` by the smaller rotation, and return its cosine and sine."""
    off = gram[first, second]
    half = (gram[second, second] - gram[first, first]) / 2
    tangent = off / (half + math.copysign(math.sqrt(half * half + off * off), half))
    cosine = 1 / math.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    one, two = gram[first, first] - tangent * off, gram[second, second] + tangent * off
    for index in range(np.uint64(size)):
        left, right = gram[first, index], gram[second, index]
        gram[first, index] = gram[index, first] = cosine * left - sine * right
        gram[second, index] = gram[index, second] = sine * left + cosine * right
    gram[first, first], gram[second, second] = one, two
    gram[first, second] = gram[second, first] = 0.0
    return cosine, sine
