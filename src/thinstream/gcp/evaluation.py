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
    closed = loss.name in ("gaussian", "poisson")
    if isinstance(x, Dense) or (not closed and math.prod(x.shape) <= EXACT_CELLS):
        terms = _terms(loss, x.dense().values, reconstruct(factors))
        terms[tuple(x.missing.T)] = 0
        return float(terms.sum())
    if loss.name == "poisson":
        zeros = product([a.sum(axis=0) for a in factors]).sum()
    elif loss.name == "gaussian":
        zeros = product([a.T @ a for a in factors]).sum()
    else:
        by_size = loss.nonnegative and bool(_of_zeros(loss, np.zeros(1))[0] < 1e-3)
        m, weights = _sample(factors, by_size)
        zeros = np.mean(weights * _of_zeros(loss, m))
    m = values_at(factors, np.concatenate([x.coords, x.missing]))
    return float(zeros) + listed_loss(loss, x.values, m)


def listed_loss(loss: Loss, values: Floats, m: Floats) -> float:
    """What nonzeros add to the loss of a tensor of zeros. The rest of `m` is at missing cells."""
    return float(_terms(loss, values, m[: len(values)]).sum() - _of_zeros(loss, m).sum())


def _terms(loss: Loss, x: Floats, m: Floats) -> Floats:
    """A model of exactly zero under a nonzero datum gets a large loss, not an infinite one."""
    if loss.nonnegative:
        m = np.maximum(m, 1e-10 * min(1.0, np.abs(x).max(initial=0) or 1.0))
    return loss.value(x, m)


def _of_zeros(loss: Loss, m: Floats) -> Floats:
    return m if loss.name == "poisson" else _terms(loss, np.zeros_like(m), m)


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
