"""Smooth values for masked cells, so that a coastline costs the transforms few coefficients."""

import numpy as np

from thinstream.algebra.arrays import Array, beside, namespace, to_host
from thinstream.compression.passes import empty, leading_spans

_SWEEPS = 2  # of Jacobi's method at each level


def infill(block: Array, missing: Array) -> Array:
    """A copy of `block` (time first) whose `missing` cells are near the harmonic interpolant."""
    xp = namespace(block)
    space = tuple(range(1, block.ndim))
    absent = to_host(xp.all(missing, axis=space)) if space else to_host(missing)
    present = np.flatnonzero(~absent)
    pattern = xp.take(missing, beside(block, present), axis=0) if absent.any() else missing
    for axis in range(block.ndim):  # an axis that the mask ignores may index unrelated variables
        first = pattern[_along(axis, slice(0, 1))]
        if bool(xp.all(pattern == first)):
            pattern = first
    axes = [axis for axis in space if pattern.shape[axis] > 1]
    filled = empty(block, block.shape)
    for span in leading_spans(block):
        part = xp.where(missing[span, ...], 0.0, block[span, ...])
        gaps = pattern if pattern.shape[0] == 1 else missing[span, ...]
        if axes:  # time goes last, so that every loop is long and a fixed mask broadcasts
            known = xp.astype(xp.moveaxis(~gaps, 0, -1), block.dtype)
            turned = empty(block, (*part.shape[1:], part.shape[0]))
            turned[...] = xp.moveaxis(part, 0, -1)
            part = xp.moveaxis(_harmonic(turned, known, [axis - 1 for axis in axes]), -1, 0)
        filled[span, ...] = part
    for step in np.flatnonzero(absent).tolist():
        after = int(np.searchsorted(present, step))
        early, late = int(present[max(after - 1, 0)]), int(present[min(after, present.size - 1)])
        share = (step - early) / (late - early) if late > early else 0.0
        filled[step, ...] = (1 - share) * filled[early, ...] + share * filled[late, ...]
    return filled


def _along(axis: int, index: slice) -> tuple[object, ...]:
    return (*[slice(None)] * axis, index, ...)


def _harmonic(values: Array, known: Array, axes: list[int]) -> Array:
    """Cascadic multigrid for Laplace's equation. `known` is 1 or 0; `values` is 0 where it is 0."""
    xp = namespace(values)
    axes = [axis for axis in axes if values.shape[axis] > 1]
    if not axes or bool(xp.all(known > 0)):
        return values
    sums, counts = values, known
    for axis in axes:
        sums, counts = _add_pairs(sums, axis), _add_pairs(counts, axis)
    coarse_known = xp.astype(counts > 0, values.dtype)
    guess = _harmonic(sums / (counts + (1 - coarse_known)), coarse_known, axes)
    for axis in axes:
        parents = xp.arange(values.shape[axis], device=values.device) // 2
        guess = xp.take(guess, parents, axis=axis)
    unknown = 1 - known
    weights = unknown / _add_neighbours(xp.ones_like(known), axes)
    guess *= unknown
    guess += values
    for _ in range(_SWEEPS):
        guess = _add_neighbours(guess, axes)
        guess *= weights
        guess += values
    return guess


def _add_pairs(values: Array, axis: int) -> Array:
    sums = namespace(values).asarray(values[_along(axis, slice(0, None, 2))], copy=True)
    sums[_along(axis, slice(0, values.shape[axis] // 2))] += values[_along(axis, slice(1, None, 2))]
    return sums


def _add_neighbours(values: Array, axes: list[int]) -> Array:
    """Each cell plus its neighbours. Counting the cell itself damps the chequerboard mode."""
    sums = namespace(values).asarray(values, copy=True)
    for axis in axes:
        early, late = _along(axis, slice(0, -1)), _along(axis, slice(1, None))
        sums[early] += values[late]
        sums[late] += values[early]
    return sums
