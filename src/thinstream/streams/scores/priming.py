"""A made-up past that agrees with a model, for a stream that kept no counts for its scores."""

from typing import Any

import numpy as np

from thinstream.algebra.arrays import Integers
from thinstream.algebra.results import CP
from thinstream.streams.labelled import core_and_factors

_MOST_EVENTS = 1 << 19


def likely_events(model: Any, rows: int, weighted: bool) -> Integers:
    """The ids of about `rows` events, shuffled: the retained cells, or draws from the factors."""
    rng, count = np.random.default_rng(0), min(rows, _MOST_EVENTS)
    cells = model.retained() if hasattr(model, "retained") else ()
    if not len(cells):
        return _drawn(model, count, rng)
    coords, sizes = cells.coords, np.abs(cells.values)  # type: ignore[union-attr]
    if len(sizes) > count:
        largest = np.argpartition(-sizes, count)[:count]
        coords, sizes = coords[largest], sizes[largest]
    # Every cell occurred at least once. Without weights or decay, its value says how often.
    extra = sizes if weighted or sizes.min() < 1 else sizes - 1
    repeats = 1 + np.rint(extra * (count - len(sizes)) / (extra.sum() or 1)).astype(int)
    return np.asarray(rng.permutation(np.repeat(coords, repeats, axis=0)))


def _drawn(model: Any, count: int, rng: np.random.Generator) -> Integers:
    """Draw a component, or an entry of the core, and then an id from each of its columns."""
    order = len(model.shape)
    if not order or not all(model.shape):
        return np.empty((0, order), np.int64)
    result = model.result()
    sizes, factors = core_and_factors(result)
    if isinstance(result, CP):
        sizes = sizes * np.abs(factors.pop()).sum(0)
    columns = [grid.ravel() for grid in np.indices(sizes.shape)] * (order // sizes.ndim)
    sums = [np.abs(factor).cumsum(axis=0, dtype=float) for factor in factors]
    masses = np.abs(sizes).ravel() * np.prod(
        [s[-1, k] for s, k in zip(sums, columns, strict=True)], 0
    )
    if not masses.any():
        return np.empty((0, order), np.int64)
    terms, coords = rng.choice(len(masses), count, p=masses / masses.sum()), []
    for total, column in zip(sums, columns, strict=True):
        chosen, ids = column[terms], np.empty(count, np.int64)
        for k in np.unique(chosen):
            draws = rng.random(np.count_nonzero(chosen == k)) * total[-1, k]
            ids[chosen == k] = np.searchsorted(total[:, k], draws, "right")
        coords.append(ids)
    return np.column_stack(coords)
