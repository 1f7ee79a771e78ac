"""Kernels for the flat core, which is zero beyond the width of each mode.

A rotation of a mode turns the core and that mode's frame together, so the model stays the same.
"""

import math

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules import squares
from thinstream.tracking.rules.squares import add_row, clear, combine, dot, set_row

_u = np.uint64  # an unsigned index needs no check for counting from the end


@kernel(inline=True, inner=True)
def outer(out: Array, modes: Array, vectors: Array, row: int) -> None:
    """The outer product of `vectors[mode, row]` over the modes, in the core's layout."""
    out[0] = 1.0
    for mode in range(len(modes)):
        span, vector = modes[mode, at.SPAN], vectors[mode, row]
        for index in range(modes[mode, at.BEFORE] - 1, -1, -1):
            factor = out[_u(index)]
            for column in range(span):
                out[_u(index * span + column)] = factor * vector[_u(column)]


@kernel(inline=True, inner=True)
def clip(core: Array, modes: Array, mode: int) -> None:
    """Zero the indices of `mode` that are not kept."""
    span, after = modes[mode, at.SPAN], modes[mode, at.AFTER]
    for block in range(modes[mode, at.BEFORE]):
        start = block * span * after
        for index in range(modes[mode, at.KEPT] * after, modes[mode, at.WIDTH] * after):
            core[_u(start + index)] = 0.0


@kernel(inner=True)
def gram(core: Array, modes: Array, mode: int, size: int, work: Array) -> None:
    """work[GRAM] = M M', where M is the first `size` rows of the core's unfolding along `mode`."""
    span, after = modes[mode, at.SPAN], modes[mode, at.AFTER]
    out, fibres, sums = work[at.GRAM], work[1], work[2]
    for row in range(size):
        clear(out, row)
    count = 0
    for block in range(modes[mode, at.BEFORE]):
        for offset in range(after):
            clear(fibres, count)
            for row in range(size):
                fibres[count, row] = core[_u((block * span + row) * after + offset)]
            count += 1
            if count == len(fibres) or (
                block + 1 == modes[mode, at.BEFORE] and offset + 1 == after
            ):
                for row in range(size):
                    combine(sums, row, fibres[:, row], fibres, count)
                    add_row(out, row, 1.0, sums, row)
                count = 0


@kernel(reorder=True, inner=True)
def reflect(core: Array, modes: Array, mode: int, frame: Array, vectors: Array, size: int) -> None:
    """Rotate `mode` by I - h h', where h is `vectors[0]`."""
    span, after, h = modes[mode, at.SPAN], modes[mode, at.AFTER], vectors[0]
    for block in range(modes[mode, at.BEFORE]):
        for offset in range(after):
            start, along = block * span * after + offset, 0.0
            for row in range(size):
                along += h[_u(row)] * core[_u(start + row * after)]
            for row in range(size):
                core[_u(start + row * after)] -= along * h[_u(row)]
    for row in range(len(frame)):
        add_row(frame, row, -dot(frame, row, vectors, 0), vectors, 0)


@kernel(inline=True, inner=True)
def mix(
    core: Array, modes: Array, mode: int, first: int, second: int, matrix: tuple[float, ...]
) -> None:
    """Multiply two slices along `mode` by a 2 x 2 `matrix`, given row by row."""
    span, after = modes[mode, at.SPAN], modes[mode, at.AFTER]
    for block in range(modes[mode, at.BEFORE]):
        one, two = (block * span + first) * after, (block * span + second) * after
        for offset in range(after):
            left, right = core[_u(one + offset)], core[_u(two + offset)]
            core[_u(two + offset)] = matrix[2] * left + matrix[3] * right
            core[_u(one + offset)] = matrix[0] * left + matrix[1] * right


@kernel(inner=True)
def split(cores: Array, modes: Array) -> float:
    """Put the kept part of the core in SPARE and the rest in DISCARD, whose square is returned."""
    set_row(cores, at.SPARE, 1.0, cores, at.CORE)
    for mode in range(len(modes)):
        clip(cores[at.SPARE], modes, mode)
    set_row(cores, at.DISCARD, 1.0, cores, at.CORE)
    add_row(cores, at.DISCARD, -1.0, cores, at.SPARE)
    return dot(cores, at.DISCARD, cores, at.DISCARD)


@kernel(inner=True)
def align(cores: Array, modes: Array, mode: int, frame: Array, work: Array, loose: float) -> None:
    """Turn `mode` to its singular vectors, leaving pairs whose angle is below about `loose`.

    Each axis goes to the nearest, so signs hold. The squared singular values are left in
    `work[PER_MODE, mode]`. O(rank x core) a sweep of Jacobi rotations.
    """
    core, size, matrix = cores[at.CORE], modes[mode, at.LIVE], work[at.GRAM]
    gram(core, modes, mode, size, work)
    noise = (1e-30 * squares.trace(matrix, size)) ** 2
    for _ in range(30):
        settled = True
        for first in range(size):
            for second in range(first + 1, size):
                one, two = matrix[first, first], matrix[second, second]
                product = abs(one * two)
                allowed = max(loose * loose * min((one - two) ** 2, product), 1e-18 * product)
                if matrix[first, second] ** 2 <= allowed + noise:
                    continue
                settled = False
                cosine, sine = squares.jacobi(matrix, size, first, second)
                mix(core, modes, mode, first, second, (cosine, -sine, sine, cosine))
                for row in range(len(frame)):
                    left, right = frame[row, _u(first)], frame[row, _u(second)]
                    frame[row, _u(first)] = cosine * left - sine * right
                    frame[row, _u(second)] = sine * left + cosine * right
        if settled:
            break
    for index in range(size):
        work[at.PER_MODE, mode, index] = abs(matrix[index, index])


@kernel(inner=True)
def steady(cores: Array, modes: Array, frames: Array, work: Array) -> float:
    """Keep the axes near the singular vectors, which fixes the signs that a reader gets.

    Returns how far the core may move before that is in doubt again.
    """
    leeway = math.inf
    for mode in range(len(modes)):
        align(cores, modes, mode, frames[mode], work, 0.2)
        values = work[at.PER_MODE, mode]
        for first in range(modes[mode, at.LIVE]):
            values[first] = math.sqrt(values[first])
            leeway = min(leeway, values[first] / 4)
            for second in range(first):
                gap = abs(values[first] - values[second])
                leeway = min(leeway, max(gap / 4, values[first] / 50))
    return leeway if leeway < math.inf else 0.0
