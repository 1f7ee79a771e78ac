"""Dense slices under any loss whose gradient splits into a rising and a falling part.

Each slice adds a bound on its loss that touches it at the current factors. The decayed sum of the
bounds has a closed-form minimum, as in Lefevre, Bach and Fevotte's online factorisation (2011).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.gcp import expectation
from thinstream.gcp.factors import (
    Factors,
    dense_mttkrps,
    extended,
    product,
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
_SLAB = 40_000  # cells, whose intermediate arrays stay in the cache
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
        rising, _, _ = _gradients(self.loss, x, typical, range(len(spatial)))
        self.below = [len(rows) * part for part in rising]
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
            (rising,), (falling,), misfit = _gradients(self.loss, slab, model, [0], _misfit)
            down, up = (np.einsum("ir,ir->r", part, first) for part in (falling, rising))
            return [state[0] * _ratio(down, up) ** self.power], misfit

        start = _rescaled(self.loss, slab, [first * self.usual, *others]) * self.usual
        (row,) = converge(sweep, [start], _TEMPORAL, nonnegative=True)
        model, modes = [first * row, *others], range(len(self.shape))
        rising, falling, (gap, whole) = _gradients(self.loss, slab, model, modes, _residual)
        rising[0], falling[0] = rising[0] * row, falling[0] * row
        for k, factor in enumerate(self.spatial):
            kept = np.where(
                rising[k] > 0, decay, 1.0
            )  # a row that was not observed forgets nothing
            self.below[k] = kept * self.below[k] + rising[k]
            self.above[k] = kept * self.above[k] + factor ** (1 / self.power) * falling[k]
            solved = _ratio(self.above[k], self.below[k]) ** self.power
            self.spatial[k] = _floored(np.where(self.below[k] > 0, solved, factor), _FLOOR)
        self.usual = _floored((0.8 * start + 0.2 * row).T, 0.01).T
        return row[0], 2 * np.log(gap / whole + 1e-3)

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        return self.spatial[mode][ids]

    def arrays(self) -> list[Array]:
        return [*self.spatial, *self.above, *self.below, self.usual]


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    x, loss = _softened(problem.loss, tensor), problem.loss
    assert loss.split is not None
    power, saturated = loss.split.power, 0.0
    if start is None:  # the fit of counts is cheap, and avoids the poorer local minima
        counting = replace(problem, loss=loss if loss.binary else Loss.named("poisson"), comm=None)
        start = expectation.fit(counting, tensor, None, Effort(100, 1e-3, predictive=True))
    if effort.predictive:  # the late sweeps fit noise, and under the odds chase infinity
        effort = effort._replace(sweeps=effort.sweeps // 5)
    if loss.name.startswith(("beta", "gamma", "rayleigh")):  # so that `tol` is of the deviance
        saturated = loss.value(*2 * [x.values[x.values > 0]]).sum()
    start = [_floored(factor, _FLOOR) for factor in weights_in_time(start, by_sum=True)]
    start[-1] *= _rescaled(loss, x, start)

    def sweep(factors: Factors) -> tuple[Factors, float]:
        factors = list(factors)
        for k, factor in enumerate(factors):
            measure = _misfit if k == len(factors) - 1 else None
            (rising,), (falling,), misfit = _gradients(loss, x, factors, [k], measure)
            factors[k] = _floored(factor * _ratio(falling, rising) ** power, 1e-12)
        return factors, misfit - saturated

    return converge(sweep, start, effort, nonnegative=True)


def _softened(loss: Loss, x: Tensor) -> Dense:
    x = x.dense()
    return x._replace(values=CERTAIN * x.values) if loss.binary else x


def _gradients(
    loss: Loss,
    x: Dense,
    model: Factors,
    modes: Sequence[int],
    measure: Callable[..., Any] | None = None,
) -> tuple[Factors, Factors, Any]:
    """The rising and the falling part of the gradient in each of `modes`, and `measure`'s sum."""
    split, (first, *others) = loss.split, model
    assert split is not None

    def slab(span: slice) -> list[Any]:
        values, factors = x.values[span], [first[span], *others]
        m = reconstruct(factors)
        rising, falling = split.rising(values, m), split.falling(values, m)
        if np.ndim(rising) == 0:
            rising = np.full(m.shape, rising)
        hidden: Any = slice(0)
        if len(x.missing):
            inside = x.missing[(x.missing[:, 0] >= span.start) & (x.missing[:, 0] < span.stop)]
            hidden = (inside[:, 0] - span.start, *inside.T[1:])
            rising[hidden] = 0  # the falling part has the datum as a factor
        sums = [p for part in (rising, falling) for p in dense_mttkrps(part, factors, modes)]
        return [*sums, measure(loss, values, m, hidden, rising, falling) if measure else 0.0]

    height = max(_SLAB * len(first) // x.values.size, 16)
    spans = [slice(top, top + height) for top in range(0, len(first), height)]
    slabs = threads.each(slab, spans) if x.values.size > 4 * _SLAB else list(map(slab, spans))
    *sums, total = (
        np.concatenate(parts) if mode == 0 else sum(parts[1:], parts[0])
        for mode, parts in zip([*modes, *modes, None], zip(*slabs, strict=True), strict=True)
    )
    return sums[: len(modes)], sums[len(modes) :], total


def _misfit(loss: Loss, x: Floats, m: Floats, hidden: Any, *parts: Floats) -> float:
    values = loss.value(x, m)
    values[hidden] = 0
    return float(values.sum())


def _residual(loss: Loss, x: Floats, m: Floats, hidden: Any, up: Floats, down: Floats) -> Floats:
    """The gradient in log m, beside its two parts, is a residual in the loss's own terms."""
    return np.array([np.vdot(np.abs(up - down), m), np.vdot(up + down, m)])


def _mean(loss: Loss, m: Floats) -> Floats:
    """The datum at which `m` is best, exactly where the gradient is linear in the datum."""
    return m / (1 + m) if loss.binary else m


def _rescaled(loss: Loss, x: Dense, model: Factors) -> float:
    """The multiple of `model` that a multiplicative step on its size alone arrives at."""
    assert loss.split is not None
    size = x.values.sum() / product([factor.sum(axis=0) for factor in model]).sum()
    (rising,), (falling,), _ = _gradients(loss, x, [size * model[0], *model[1:]], [0])
    ratio = np.vdot(falling, model[0]) / np.vdot(rising, model[0])
    return size * ratio ** min(2 * loss.split.power, 1)


def _ratio(falling: Floats, rising: Floats) -> Floats:
    return falling / (rising + TINY)


def _floored(factor: Floats, share: float) -> Floats:
    means = np.add.reduce(factor) / len(factor)
    return np.maximum(factor, share * np.maximum(means, 1e-12 * means.max()) + TINY)
