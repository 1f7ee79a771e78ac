"""Small seeded fields for the tests of compression, time first."""

import numpy as np


def waves(shape, seed=0, noise=0.0, terms=12):
    """Travelling waves of falling amplitude, of spread near 1."""
    rng = np.random.default_rng(seed)
    grid = np.meshgrid(*(np.linspace(0, 1, n) for n in shape), indexing="ij", sparse=True)
    field = noise * rng.standard_normal(shape)
    for term in range(terms):
        phase = sum(axis * rng.normal(0, 2 + term) for axis in grid) + rng.uniform(0, 6)
        field += 0.6**term * np.cos(phase)
    return field


def norm(values):
    """The Frobenius norm of the cells that are not NaN, in a range that cannot overflow."""
    values = np.asarray(values, np.longdouble)
    return np.sqrt(np.nansum(values * values))
