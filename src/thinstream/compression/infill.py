"""Smooth values for masked cells, so that a coastline costs the transforms few coefficients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import threads
from thinstream.algebra.arrays import Floats
from thinstream.compiling import kernel
from thinstream.compression.passes import leading_spans

_SWEEPS = 2  # of relaxation at each level


def infill(block: Floats, missing: NDArray[np.bool_]) -> Floats:
    """A copy of `block` (time first) whose `missing` cells, NaN, are nearly harmonic."""
    absent = missing.reshape(len(block), -1).all(axis=1)
    present = np.flatnonzero(~absent)
    pattern = missing[present] if absent.any() else missing
    for axis in range(block.ndim):  # an axis that the mask ignores may index unrelated variables
        first = pattern.take([0], axis)
        if (pattern == first).all():
            pattern = first
    axes = [axis for axis in range(1, block.ndim) if pattern.shape[axis] > 1][-3:]
    order = [axis for axis in range(block.ndim) if axis not in axes] + axes
    box = (*[1] * (3 - len(axes)), *(block.shape[axis] for axis in axes))
    filled = np.empty(block.shape, block.dtype)

    def fill(span: slice) -> None:
        part = np.array(block[span].transpose(order), order="C")
        _harmonic(part.reshape(-1, *box))
        filled[span].transpose(order)[...] = part

    threads.each(fill, leading_spans(block))
    for step in np.flatnonzero(absent).tolist():
        after = int(np.searchsorted(present, step))
        early, late = int(present[max(after - 1, 0)]), int(present[min(after, present.size - 1)])
        share = (step - early) / (late - early) if late > early else 0.0
        filled[step] = (1 - share) * filled[early] + share * filled[late]
    return filled


def _harmonic(boxes: Floats) -> None:
    """Cascadic multigrid for Laplace's equation in the NaN cells of each three-way box."""
    count, *sizes = boxes.shape
    if max(sizes) == 1:
        boxes[np.isnan(boxes)] = 0
        return
    coarse = np.empty((count, *((size + 1) // 2 for size in sizes)), boxes.dtype)
    _coarsen(boxes, coarse, np.empty((2, sizes[2] + 1), boxes.dtype))
    gaps = np.isnan(boxes)
    if np.isnan(coarse).any():
        _harmonic(coarse)
    _refine(boxes, gaps, coarse, np.empty(sizes[2] + 2, boxes.dtype))


@kernel()
def _coarsen(fine: Any, coarse: Any, work: Any) -> None:
    """The mean of the known cells in each 2 x 2 x 2 group, or NaN if there are none."""
    count, depth, height, width = fine.shape
    zero, one = np.float32(0), np.float32(1)
    for box in range(count):
        for z in range(coarse.shape[1]):
            for y in range(coarse.shape[2]):
                for x in range(width + 1):
                    work[0, x] = work[1, x] = 0
                for plane in range(2 * z, min(2 * z + 2, depth)):
                    for row in range(2 * y, min(2 * y + 2, height)):
                        for x in range(width):
                            value = fine[box, plane, row, x]
                            work[0, x] += value if value == value else zero
                            work[1, x] += one if value == value else zero
                for x in range(coarse.shape[3]):
                    total = work[0, 2 * x] + work[0, 2 * x + 1]
                    coarse[box, z, y, x] = total / (work[1, 2 * x] + work[1, 2 * x + 1])


@kernel()
def _refine(fine: Any, gaps: Any, coarse: Any, row: Any) -> None:
    """Start the `gaps` at their parents' values, then relax them towards their neighbours' mean."""
    count, depth, height, width = fine.shape
    deep, high = np.float32(depth > 1), np.float32(height > 1)
    share = np.float32(1 / (3 + 2 * deep + 2 * high))
    for box in range(count):
        for z in range(depth):
            for y in range(height):
                for x in range(coarse.shape[3]):
                    row[2 * x] = row[2 * x + 1] = coarse[box, z >> 1, y >> 1, x]
                for x in range(width):
                    guess, value = row[x], fine[box, z, y, x]
                    fine[box, z, y, x] = guess if gaps[box, z, y, x] else value
        for _ in range(_SWEEPS):
            for z in range(depth):
                under, over = np.uint64(max(z - 1, 0)), np.uint64(min(z + 1, depth - 1))
                for y in range(height):
                    up, down = np.uint64(max(y - 1, 0)), np.uint64(min(y + 1, height - 1))
                    for x in range(width):
                        row[x] = fine[box, z, y, x]
                        row[x] += high * (fine[box, z, up, x] + fine[box, z, down, x])
                        row[x] += deep * (fine[box, under, y, x] + fine[box, over, y, x])
                    row[0] += fine[box, z, y, 0]
                    row[width - 1] += fine[box, z, y, width - 1]
                    for x in range(width - 1):
                        row[x] += fine[box, z, y, x + 1]
                    for x in range(width - 1):
                        row[x + 1] += fine[box, z, y, x]
                    for x in range(width):
                        guess, value = share * row[x], fine[box, z, y, x]
                        fine[box, z, y, x] = guess if gaps[box, z, y, x] else value
