"""The loss of a CP model on a tensor."""

import math

import numpy as np

from thinstream.algebra.arrays import Floats
from thinstream.gcp.factors import Factors, product, reconstruct, values_at
from thinstream.gcp.losses import Loss
from thinstream.gcp.tensors import Dense, Tensor

EXACT_CELLS = 20_000_000
_SAMPLES = 1_000_000


def total_loss(loss: Loss, x: Tensor, factors: Factors) -> float:
    """sum_i f(x_i, m_i) over the observed cells.

    Exact, but for a sparse tensor of over `EXACT_CELLS` cells under a loss other than Gaussian and
    Poisson, where the zeros' part is estimated from a fixed sample.
    """
    # A model of exactly zero under a nonzero datum gets a large loss, not an infinite one.
    floor = (
        1e-10 * min(1.0, np.abs(x.values).max(initial=0) or 1.0) if loss.nonnegative else -np.inf
    )

    def f(data: Floats, m: Floats) -> Floats:
        return loss.value(data, np.maximum(m, floor))

    def f0(m: Floats) -> Floats:
        return m if loss.name == "poisson" else f(np.zeros_like(m), m)

    closed = loss.name in ("gaussian", "poisson")
    if isinstance(x, Dense) or (not closed and math.prod(x.shape) <= EXACT_CELLS):
        terms = f(x.dense().values, reconstruct(factors))
        terms[tuple(x.missing.T)] = 0
        return float(terms.sum())
    if loss.name == "poisson":
        zeros = product([a.sum(axis=0) for a in factors]).sum()
    elif loss.name == "gaussian":
        zeros = product([a.T @ a for a in factors]).sum()
    else:
        m, weights = _sample(factors, loss.nonnegative and bool(f0(np.zeros(1))[0] < 1e-3))
        zeros = np.mean(weights * f0(m))
    m = values_at(factors, np.concatenate([x.coords, x.missing]))
    return float(zeros - f0(m).sum() + f(x.values, m[: len(x.values)]).sum())


def _sample(factors: Factors, by_size: bool) -> tuple[Floats, Floats | float]:
    """Model values at random cells, and the inverse of each cell's probability.

    `by_size` draws a cell in proportion to its value, since a few cells can hold most of the sum.
    """
    rng = np.random.default_rng(0)
    mass = product([a.sum(axis=0) for a in factors])
    if not by_size or not mass.any():
        coords = rng.integers([len(a) for a in factors], size=(_SAMPLES, len(factors)))
        return values_at(factors, coords), float(math.prod(map(len, factors)))
    parts = [
        np.column_stack([rng.choice(len(a), count, p=a[:, r] / a[:, r].sum()) for a in factors])
        for r, count in enumerate(rng.multinomial(_SAMPLES // 10, mass / mass.sum()))
        if count
    ]
    m = values_at(factors, np.concatenate(parts))
    return m, mass.sum() / m
