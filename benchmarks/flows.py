"""Seeded events like network flows: communities with heavy-tailed members, that rise and fade."""

import numpy as np


def flows(hosts=131_731, events=1_000_000, seed=0, communities=40, order=2):
    """An (events, order) array of ids in time order. The defaults are the size of O'Hara's data."""
    rng = np.random.default_rng(seed)
    peak = rng.random(communities) * events
    size = rng.pareto(1.2, communities) + 0.2
    width = events * (0.03 + 0.3 * rng.random(communities))
    first = rng.integers(0, hosts, (communities, order))
    stride = rng.integers(1, hosts, (communities, order)) | 1
    coords = np.empty((events, order), np.int64)
    for start in range(0, events, 2000):
        count = min(2000, events - start)
        activity = size * (np.exp(-(((start - peak) / width) ** 2)) + 0.02)
        group = rng.choice(communities, count, p=activity / activity.sum())
        member = np.minimum(rng.zipf(1.35, (count, order)), 10**9)
        coords[start : start + count] = (first[group] + member * stride[group]) % hosts
    return coords
