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
        filled[span] = block[span]
        target = filled[span].transpose(order)
        boxes = np.ascontiguousarray(target).reshape(-1, *box)
        _harmonic(boxes)
        if not target.flags.c_contiguous:
            target[...] = boxes.reshape(target.shape)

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
    if np.isnan(coarse).any():
        _harmonic(coarse)
    planes = boxes.reshape(count, sizes[0], -1)
    work = np.empty(planes.shape[2] + 2 * sizes[2], boxes.dtype)
    _refine(planes, np.isnan(planes), coarse, sizes[2], work)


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


@kernel(allocates=False)
def _refine(fine: Any, gaps: Any, coarse: Any, width: int, work: Any) -> None:
    """Start the `gaps` at their parents' values, then relax them towards their neighbours' mean.

    Each plane of `fine` is flat, since rows of `width` may be too short to vectorise.
    """
    count, depth, size = fine.shape
    deep, high = np.float32(depth > 1), np.float32(size > width)
    share = np.float32(1 / (3 + 2 * deep + 2 * high))
    here, left, right, down = work[width:], work[width - 1 :], work[width + 1 :], work[2 * width :]
    for box in range(count):
        for z in range(depth):
            plane, gap = fine[box, z], gaps[box, z]
            for y in range(size // width):
                row, parents = work[y * width :], coarse[box, z >> 1, y >> 1]
                for x in range(parents.size):
                    row[2 * x] = row[2 * x + 1] = parents[x]
            for i in range(size):
                new, old = work[i], plane[i]
                plane[i] = new if gap[i] else old
        for sweep in range(_SWEEPS * depth):
            z = sweep % depth
            plane, gap = fine[box, z], gaps[box, z]
            under = fine[box, z - 1] if z else here
            over = fine[box, z + 1] if z + 1 < depth else here
            for i in range(size):
                here[i] = plane[i]
            for x in range(width):
                work[x], here[size + x] = here[x], work[size + x]
            for i in range(size):
                around = high * (work[i] + down[i]) + deep * (under[i] + over[i])
                new, old = share * (left[i] + here[i] + right[i] + around), here[i]
                plane[i] = new if gap[i] else old
            for first in range(0, size, width):  # a row's ends are their own neighbours
                last = first + width - 1
                plane[first] += gap[first] * share * (here[first] - left[first])
                plane[last] += gap[last] * share * (here[last] - right[last])
