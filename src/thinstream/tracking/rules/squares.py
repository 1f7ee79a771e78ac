"""Kernels for small matrices, whose rows are padded with zeros to whole vector instructions."""

import math

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.algebra.lanes import WIDTH, load, spread, store, total
from thinstream.compiling import kernel

_SHIFT = 4e-15  # of a Gram matrix's diagonal, which outweighs its rounding


@kernel(inline=True, inner=True)
def add_row(target: Array, to: int, scale: float, source: Array, row: int) -> None:
    """target[to] += scale * source[row]."""
    for lane in range(0, target.shape[1], WIDTH):
        store(target, to, lane, load(target, to, lane) + spread(scale) * load(source, row, lane))


@kernel(inline=True, inner=True)
def set_row(target: Array, to: int, scale: float, source: Array, row: int) -> None:
    """target[to] = scale * source[row]."""
    for lane in range(0, target.shape[1], WIDTH):
        store(target, to, lane, spread(scale) * load(source, row, lane))


@kernel(inline=True, inner=True)
def clear(target: Array, row: int) -> None:
    for lane in range(0, target.shape[1], WIDTH):
        store(target, row, lane, spread(0.0))


@kernel(inline=True, inner=True)
def dot(first: Array, one: int, second: Array, two: int) -> float:
    """first[one] @ second[two]."""
    sums = spread(0.0)
    for lane in range(0, first.shape[1], WIDTH):
        sums = sums + load(first, one, lane) * load(second, two, lane)
    return total(sums)


@kernel(inline=True, inner=True)
def combine(target: Array, to: int, weights: Array, source: Array, count: int) -> None:
    """target[to] = weights[:count] @ source[:count]. `weights` must not be that row."""
    for lane in range(0, target.shape[1], WIDTH):
        sums = spread(0.0)
        for row in range(count):
            sums = sums + spread(weights[row]) * load(source, row, lane)
        store(target, to, lane, sums)


@kernel(inline=True, inner=True)
def trace(matrix: Array, size: int) -> float:
    result = 0.0
    for index in range(size):
        result += matrix[index, index]
    return result


@kernel(inner=True)
def invert(gram: Array, size: int, scale: float, ridge: float) -> None:
    """Replace G with the inverse of scale G + ridge I, whose diagonal is at most about 1.

    Gauss-Jordan elimination without pivoting, whose accuracy does not depend on each row's scale.
    """
    for row in range(size):
        set_row(gram, row, scale, gram, row)
        gram[row, row] = gram[row, row] * (1 + _SHIFT) + ridge
    for pivot in range(size):
        inverse = 1 / max(abs(gram[pivot, pivot]), ridge)
        set_row(gram, pivot, inverse, gram, pivot)
        gram[pivot, pivot] = 1 + inverse  # so that the inverse's column replaces the eliminated one
        for row in range(size):
            if row != pivot:
                add_row(gram, row, -gram[row, pivot], gram, pivot)
        gram[pivot, pivot] = inverse


@kernel(inner=True)
def weakest(gram: Array, size: int, spare: Array, out: Array) -> None:
    """Put the eigenvector of the least eigenvalue of `gram` in `out[0]`. O(size^3).

    Truncation needs no other. It is found by squaring the inverse until one direction is left,
    which takes log(1 / gap) steps and cannot settle on a wrong one. A tie goes to the last index.
    """
    invert(gram, size, 1 / (trace(gram, size) + 1e-300), 1e-60)
    power, purity, before = gram, trace(gram, size), 0.0
    for _ in range(40):
        scale = 1 / (purity * purity)
        for row in range(size):
            combine(spare, row, power[row], power, size)
            set_row(spare, row, scale, spare, row)
        power, spare = spare, power
        purity = trace(power, size)
        if purity > 0.98 or purity - before < 1e-15:
            break
        before = purity
    start = 0
    for index in range(size):
        if power[index, index] * size > 0.5 * purity:
            start = index
    set_row(out, 1, 1.0, power, start)
    for step in range(3):
        combine(out, step % 2, out[1 - step % 2], power, size)
    set_row(out, 0, 1 / math.sqrt(dot(out, 0, out, 0)), out, 0)


@kernel(inline=True, inner=True)
def householder(vectors: Array, size: int) -> None:
    """Turn the unit u in `vectors[0]` into the h for which I - h h' takes u to the last axis.

    The sign leaves the other axes alone if u is near the last. If it is far, so that the last axis
    takes the place of another, it arrives with a plus sign.
    """
    vector, last = vectors[0], size - 1
    sign = math.copysign(1.0, vector[last])
    if abs(vector[last]) < 0.3:
        largest = 0.0
        for index in range(last):
            if abs(vector[index]) > largest:
                largest, sign = abs(vector[index]), -math.copysign(1.0, vector[index])
    scale = sign / math.sqrt(1 + sign * vector[last])
    vector[last] += sign
    set_row(vectors, 0, scale, vectors, 0)


@kernel(inline=True, inner=True)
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
