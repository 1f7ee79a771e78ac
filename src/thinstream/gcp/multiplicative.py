"""Dense slices under any loss whose gradient splits into a rising and a falling part.

Each slice adds a bound on its loss that touches it at the current factors. The decayed sum of the
bounds has a closed-form minimum, as in Lefevre, Bach and Fevotte's online factorisation (2011).
"""

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.gcp.counts import Counts
from thinstream.gcp.factors import (
    Factors,
    dense_mttkrp,
    extended,
    reconstruct,
    shape_of,
    unit_columns,
    weights_in_time,
)
from thinstream.gcp.kernels import TINY
from thinstream.gcp.losses import Loss
from thinstream.gcp.solver import Effort, Problem, Solver, converge
from thinstream.gcp.tensors import Dense, Shape, Tensor

_FLOOR = 1e-4  # of a column's mean; an entry at zero could never be multiplied back
CERTAIN = 0.99  # what a 1 counts as, so that a cell that is always 1 gets finite odds
_TEMPORAL = Effort(sweeps=12, tol=1e-4)


class Multiplicative(Solver):
    name = "multiplicative"

    def __init__(self, problem: Problem, factors: Factors) -> None:
        assert problem.loss.split is not None
        self.loss, self.power = problem.loss, problem.loss.split.power
        spatial, self.scale = unit_columns(factors[:-1], by_sum=True)
        rows = factors[-1] * self.scale
        self.spatial = [_floored(factor, _FLOOR) for factor in spatial]
        self.shape = shape_of(spatial)
        self.usual = _floored(rows.mean(axis=0)[:, np.newaxis], _FLOOR).T
        # The earlier slices are gone. They count as that many typical slices, fitted exactly.
        typical = [*self.spatial, self.usual]
        m = reconstruct(typical)
        x = Dense(m.shape, _mean(self.loss, m), np.empty((0, m.ndim), np.int64))
        rising, _ = _parts(self.loss, x, m)
        self.below = [len(rows) * dense_mttkrp(rising, typical, k) for k in range(len(spatial))]
        self.above = [
            b * a ** (1 / self.power) for a, b in zip(self.spatial, self.below, strict=True)
        ]

    def grow(self, shape: Shape) -> None:
        for arrays in (self.spatial, self.above, self.below):
            arrays[:] = map(extended, arrays, shape)
        self.shape = shape

    def forget(self, mode: int, ids: Integers) -> float:
        for arrays in (self.spatial, self.above, self.below):
            arrays[mode][ids] = 0
        return 1.0

    def start_new_rows(self) -> None:
        for factor in self.spatial:
            if (new := factor[:, 0] == 0).any():  # they start as a typical row
                factor[new] = factor[~new].mean(axis=0) if not new.all() else 1 / len(factor)

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        slab = _softened(self.loss, x)
        self.start_new_rows()
        first, *others = self.spatial

        def sweep(state: Factors) -> tuple[Factors, float]:
            model = [first * state[0], *others]
            m = reconstruct(model)
            rising, falling = (
                np.einsum("ir,ir->r", dense_mttkrp(part, model, 0), first)
                for part in _parts(self.loss, slab, m)
            )
            return [state[0] * _ratio(falling, rising) ** self.power], _misfit(self.loss, slab, m)

        start = _rescaled(self.loss, slab, reconstruct([first * self.usual, *others])) * self.usual
        (row,) = converge(sweep, [start], _TEMPORAL, nonnegative=True)
        model = [*self.spatial, row]
        m = reconstruct(model)[..., 0]
        rising, falling = (part[..., np.newaxis] for part in _parts(self.loss, slab, m))
        # The gradient in log m, beside its two parts, is a residual in the loss's own terms.
        residual = np.vdot(np.abs(rising - falling), m) / np.vdot(rising + falling, m)
        for k, factor in enumerate(model[:-1]):
            # A row of which nothing was observed forgets nothing.
            added = dense_mttkrp(rising, model, k)
            kept = np.where(added > 0, decay, 1.0)
            self.below[k] = kept * self.below[k] + added
            self.above[k] = kept * self.above[k] + factor ** (1 / self.power) * dense_mttkrp(
                falling, model, k
            )
            solved = _ratio(self.above[k], self.below[k]) ** self.power
            self.spatial[k] = _floored(np.where(self.below[k] > 0, solved, factor), _FLOOR)
        self.usual = _floored((0.8 * start + 0.2 * row).T, 0.01).T
        return row[0], 2 * np.log(residual + 1e-3)

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        return self.spatial[mode][ids]

    def arrays(self) -> list[Array]:
        return [*self.spatial, *self.above, *self.below, self.usual]

    @staticmethod
    def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
        x, loss = _softened(problem.loss, tensor), problem.loss
        assert loss.split is not None
        power = loss.split.power
        if start is None:  # the Poisson fit is cheap, and avoids the poorer local minima
            counting = Problem(problem.rank, Loss.named("poisson"), problem.seed, None, "cpu")
            start = Counts.fit(counting, tensor, None, Effort(60, 1e-3))
        start = [_floored(factor, _FLOOR) for factor in weights_in_time(start, by_sum=True)]
        start[-1] *= _rescaled(loss, x, reconstruct(start))

        def sweep(factors: Factors) -> tuple[Factors, float]:
            factors = list(factors)
            for k, factor in enumerate(factors):
                m = reconstruct(factors)
                rising, falling = (dense_mttkrp(part, factors, k) for part in _parts(loss, x, m))
                factors[k] = _floored(factor * _ratio(falling, rising) ** power, 1e-12)
            return factors, _misfit(loss, x, m)

        return converge(sweep, start, effort, nonnegative=True)


def _softened(loss: Loss, x: Tensor) -> Dense:
    x = x.dense()
    return x._replace(values=CERTAIN * x.values) if loss.binary else x


def _parts(loss: Loss, x: Dense, m: Floats) -> tuple[Floats, Floats]:
    """The rising and the falling part of the gradient at each cell, and zero at missing ones."""
    assert loss.split is not None
    rising, falling = loss.split.rising(x.values, m), loss.split.falling(x.values, m)
    if np.ndim(rising) == 0:
        rising = np.full(m.shape, rising)
    rising[tuple(x.missing.T)] = 0  # the falling part has the datum as a factor
    return rising, falling


def _misfit(loss: Loss, x: Dense, m: Floats) -> float:
    """The loss, less a constant that makes it comparable between scales of the data."""
    values = loss.value(x.values, m)
    values[tuple(x.missing.T)] = 0
    return float(values.sum())


def _mean(loss: Loss, m: Floats) -> Floats:
    """The datum at which `m` is best, exactly where the gradient is linear in the datum."""
    return m / (1 + m) if loss.binary else m


def _rescaled(loss: Loss, x: Dense, m: Floats) -> float:
    """The multiple of `m` that a multiplicative step on its size alone arrives at."""
    assert loss.split is not None
    size = x.values.sum() / m.sum()
    rising, falling = _parts(loss, x, size * m)
    return size * (np.vdot(falling, m) / np.vdot(rising, m)) ** min(2 * loss.split.power, 1)


def _ratio(falling: Floats, rising: Floats) -> Floats:
    return falling / (rising + TINY)


def _floored(factor: Floats, share: float) -> Floats:
    means = factor.mean(axis=0)
    return np.maximum(factor, share * np.maximum(means, 1e-12 * means.max()) + TINY)
