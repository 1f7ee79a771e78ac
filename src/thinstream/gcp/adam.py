"""The published solver: epochs of Adam steps on sampled gradients, for any loss and any engine."""

import math
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers, namespace, to_host
from thinstream.gcp import als, expectation
from thinstream.gcp.engine import Engine, bias_correction
from thinstream.gcp.evaluation import total_loss
from thinstream.gcp.factors import (
    Factors,
    Stacked,
    extended,
    shape_of,
    unit_columns,
    weights_in_time,
)
from thinstream.gcp.history import History, Window
from thinstream.gcp.losses import Loss
from thinstream.gcp.options import Adam
from thinstream.gcp.sampling import Sample, Sampler, sampled_gradient, sampled_loss
from thinstream.gcp.smooth import without_extremes
from thinstream.gcp.solver import Effort, Problem, Solver
from thinstream.gcp.tensors import Shape, Tensor, stack


class _Defaults(NamedTuple):
    epochs: int
    steps: int
    rate: float  # a step's size, relative to the entries that it moves
    cooling: float = 1.0  # the factor on that rate after each epoch


_TEMPORAL = _Defaults(epochs=2, steps=40, rate=0.2, cooling=0.2)
_TEMPORAL_POSITIVE = _Defaults(epochs=2, steps=40, rate=0.05, cooling=0.5)
_SPATIAL = _Defaults(epochs=1, steps=20, rate=0.001)
_STATIC = _Defaults(epochs=500, steps=100, rate=0.05)
# Non-negative entries span orders of magnitude, so a default rate mostly follows the entry's own
# size, and keeps it off zero, where logarithms have no bound.
# Losses of positive data weigh relative errors, so there it follows more closely.
_OWN, _FLOOR = (0.8, 0.999), 0.01
_EPS = 0.03  # of the mean value of a cell


class _Model:
    """Stacked factors on an engine."""

    def __init__(self, engine: Engine, factors: Factors) -> None:
        stacked = Stacked.of(factors)
        self.engine, self.rank, self.bounds = engine, stacked.rank, stacked.starts.tolist()
        self.rows, self.starts = engine.put(stacked.rows), engine.put(stacked.starts)

    def part(self, modes: range) -> Array:
        return self.rows[self.bounds[modes.start] : self.bounds[modes.stop], :]

    def split(self, rows: Array, modes: range) -> list[Array]:
        """Views, by mode, of `rows`: an array shaped like `part(modes)`."""
        bounds = [self.bounds[k] - self.bounds[modes.start] for k in (*modes, modes.stop)]
        return [rows[begin:end, :] for begin, end in pairwise(bounds)]

    def factor(self, mode: int) -> Floats:
        return to_host(self.part(range(mode, mode + 1)))[:, : self.rank]

    def values(self, sample: Sample) -> Array:
        return self.engine.model_values(self.rows, self.starts, sample.coords)


class _Descent:
    """Adam on some modes of a model. The moments carry over from one `run` to the next."""

    def __init__(
        self, model: _Model, modes: range, loss: Loss, options: Adam, defaults: _Defaults
    ) -> None:
        self.model, self.modes, self.loss = model, modes, loss
        self.options, self.defaults = options, defaults
        self.a = model.part(modes)
        rows, width = self.a.shape
        self.gradient, self.rates = (model.engine.zeros(rows, width) for _ in range(2))
        self.moments, self.count = model.engine.zeros(2 * rows, width), np.zeros(1, np.int64)

    def reset(self) -> None:
        self.moments[...], self.count[0] = 0.0, 0

    def run(
        self,
        sampler: Sampler,
        eps: float,
        rng: np.random.Generator,
        history: History | None = None,
        rescale: bool = False,
        tol: float = 0.0,
        pace: float = 1.0,
    ) -> None:
        """Run epochs. One that raises a fixed sample's objective is undone, and the rate cut."""
        options, xp = self.options, namespace(self.a)
        sizes, value_sizes = self._sample_sizes(sampler)
        (check,) = sampler.draw(value_sizes, 1, _seed(rng))
        if rescale:
            self._rescale(check, eps)
        start = best = self._objective(check, eps, history)
        rate, fails = pace if options.rate is None else 1.0, 0
        for _ in range(options.epochs or self.defaults.epochs):
            saved = (
                xp.asarray(self.a, copy=True),
                xp.asarray(self.moments, copy=True),
                self.count[0],
            )
            self._set_rates()
            for sample in sampler.draw(sizes, options.steps or self.defaults.steps, _seed(rng)):
                self._step(sample, eps, history, rate)
            value = self._objective(check, eps, history)
            stalled = not best - value >= tol * (start - best)
            if value <= best:
                best = value
            else:
                self.a[...], self.moments[...], self.count[0] = saved
            if options.rate is None and not stalled:
                rate *= self.defaults.cooling
            if stalled:
                rate, fails = rate * options.rate_decay, fails + 1
                if fails > options.fails:
                    break

    def _sample_sizes(self, sampler: Sampler) -> tuple[tuple[int, int], tuple[int, int]]:
        """By default, enough cells that a step visits each row of the longest mode."""
        longest = max(end - begin for begin, end in pairwise(self.model.bounds))
        usual = int(min(max(1000, longest // 2), sampler.cells))
        sizes = self.options.samples or (usual, usual)
        assert isinstance(sizes, tuple)
        times = 50 if self.defaults is _STATIC else 4
        value_sizes = self.options.value_samples or (times * sizes[0], times * sizes[1])
        assert isinstance(value_sizes, tuple)
        return sizes, value_sizes

    def _set_rates(self) -> None:
        rank, xp = self.model.rank, namespace(self.a)
        views = (self.model.split(array, self.modes) for array in (self.a, self.rates))
        for factor, rates in zip(*views, strict=True):
            if self.options.rate is None:
                size = xp.abs(factor[:, :rank])
                own = _OWN[self.loss.domain == "positive"] if self.loss.nonnegative else 0.0
                rates[:, :rank] = self.defaults.rate * (own * size + (1 - own) * xp.mean(size))
            else:
                rates[:, :rank] = self.options.rate

    def _step(self, sample: Sample, eps: float, history: History | None, rate: float) -> None:
        model, gradient = self.model, self.gradient
        y = sampled_gradient(self.loss, eps, sample, model.values(sample))
        model.engine.mttkrp(model.rows, model.starts, sample.coords, y, self.modes, gradient)
        if history:
            terms = history.gradients(model.split(self.a, self.modes))
            for view, term in zip(model.split(gradient, self.modes), terms, strict=True):
                view += term
        if self.options.regularization:
            gradient += 2 * self.options.regularization * self.a
        self.count[0] += 1
        scale = rate * bias_correction(int(self.count[0]))
        lower = 0.0 if self.loss.nonnegative else -math.inf
        floor = _FLOOR / self.defaults.rate if self.options.rate is None else 0.0
        model.engine.step(self.a, gradient, self.moments, self.rates, scale, lower, floor)

    def _objective(self, check: Sample, eps: float, history: History | None) -> float:
        """sum_i f(x_i, m_i) + history + mu sum_k ||A_k||^2, or NaN if that is not finite."""
        value = sampled_loss(self.loss, eps, check, self.model.values(check))
        value = value + self.options.regularization * namespace(self.a).sum(self.a * self.a)
        if history:
            value = value + history.value(self.model.split(self.a, self.modes))
        return float(value) if math.isfinite(value := float(value)) else math.nan

    def _rescale(self, check: Sample, eps: float) -> None:
        """Scale the last mode by the best power of two, which steps would take long to find."""
        m = self.model.values(check)

        def cost(multiple: float) -> float:
            return float(sampled_loss(self.loss, eps, check, multiple * m))

        size, best, signed, nothing = 1.0, cost(1.0), not self.loss.nonnegative, cost(0.0)
        if signed and (flipped := cost(-1.0)) < best:
            size, best = -1.0, flipped
        # A signed model stops growing once it separates the data, and stops shrinking at about the
        # data's size: it may point the wrong way, and the rates that must turn it follow its size.
        while not (signed and 0 <= best < 1e-3 * nothing) and (value := cost(2 * size)) < best:
            size, best = 2 * size, value
        while not (signed and best < nothing + abs(nothing)) and (value := cost(size / 2)) < best:
            size, best = size / 2, value
        last = self.model.split(self.a, self.modes)[-1]
        last *= size


class Sampled(Solver):
    """Each slice: solve the temporal row with the factors fixed, then the factors with it fixed."""

    name = "adam"

    def __init__(self, problem: Problem, factors: Factors) -> None:
        self.problem, self.options = problem, problem.adam or Adam()
        self.engine = Engine()
        spatial, self.scale = unit_columns(factors[:-1])
        rows = factors[-1] * self.scale
        self._build([*spatial, rows[[np.flatnonzero(rows.any(axis=1)).max(initial=0)]]])
        self.window = Window(self.options, self.model.rows.shape[1], problem.seed)
        for row in rows:
            self.window.add(row)

    def _build(self, factors: Factors) -> None:
        self.shape, self.model = shape_of(factors[:-1]), _Model(self.engine, factors)
        order, loss, options = len(self.shape), self.problem.loss, self.options
        temporal = options.temporal or replace(options, rate=None, epochs=None, steps=None)
        temporal = replace(temporal, regularization=options.regularization)
        usual = _TEMPORAL_POSITIVE if loss.domain == "positive" else _TEMPORAL
        self.temporal = _Descent(self.model, range(order, order + 1), loss, temporal, usual)
        self.spatial = _Descent(self.model, range(order), loss, options, _SPATIAL)

    def grow(self, shape: Shape) -> None:
        old, modes = self.spatial, range(len(shape))
        factors = [self.model.factor(k) for k in range(len(shape) + 1)]
        self._build([*map(extended, factors, shape), factors[-1]])
        self.spatial.count[0] = old.count[0]
        for half in range(2):
            before, after = (
                d.model.split(d.moments[half * d.a.shape[0] :, :], modes)
                for d in (old, self.spatial)
            )
            for source, target in zip(before, after, strict=True):
                target[: source.shape[0], :] = source
                if half:  # a new row's first steps are then no longer than those of the others
                    target[source.shape[0] :, :] = namespace(source).mean(source, axis=0)

    def forget(self, mode: int, ids: Integers) -> float:
        kept = np.ones((self.shape[mode], 1))
        kept[ids] = 0
        descent, on_engine = self.spatial, self.engine.put(kept)
        for rows in (descent.a, descent.moments):  # of the moments, the mean alone
            self.model.split(rows, descent.modes)[mode][...] *= on_engine
        return 1.0

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        rng = np.random.default_rng([self.problem.seed, int(self.window.clock[0]), 1])
        x, xp = stack([x]), namespace(self.model.rows)
        sampler = Sampler(self.engine, x, self.options.sampling)
        eps, history = _eps(self.options, x), None
        if self.options.window:
            previous = xp.asarray(self.spatial.a, copy=True)
            gram = self.engine.put(self.window.gram())
            history = History(self.model.split(previous, self.spatial.modes), gram)
        start = xp.asarray(self.temporal.a, copy=True)
        automatic, rank = self.temporal.options.rate is None, self.model.rank
        if automatic and self.problem.loss.nonnegative:
            # A component that starts far too low gives a gradient that Adam is slow to forget.
            self.temporal.a[:, :rank] += xp.mean(start[:, :rank])
        self.temporal.reset()
        with np.errstate(all="ignore"):  # an epoch that overflows is undone
            self.temporal.run(sampler, eps, rng, rescale=automatic)
            misfit = 0.0 if self.problem.adam else self._misfit(sampler, eps)
            self.spatial.run(sampler, eps, rng, history, pace=self._pace(decay))
        row = self.model.factor(len(self.shape))[0].copy()
        if not row.any():  # rates are relative to the row, so it could never leave zero
            self.temporal.a[...] = start
        self.window.add(row)
        return row, misfit

    def _pace(self, decay: float) -> float:
        """Default steps are longer while a slice is a large share of all that is remembered."""
        share = max(1 - decay, 1 / (int(self.window.clock[0]) + 1))
        return min(math.sqrt(100 * share), 4.0)

    def _misfit(self, sampler: Sampler, eps: float) -> float:
        """From the squared gradient, which is, under the Gaussian loss, the residual."""
        (sample,) = sampler.draw((2000, 2000), 1, seed=0)
        plain = sample._replace(weights=np.sqrt(sample.weights))
        y = sampled_gradient(self.problem.loss, eps, plain, self.model.values(sample))
        return math.log(y @ y + 1e-300)

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        rows = self.model.part(range(mode, mode + 1))
        if not isinstance(ids, slice):
            rows = namespace(rows).take(rows, self.engine.put(np.ascontiguousarray(ids)), axis=0)
        return to_host(rows)[:, : self.model.rank]

    def arrays(self) -> list[Array]:
        window, rank = self.window, self.model.rank
        padded = (self.model.rows, self.spatial.moments, window.rows)
        return [
            *(array[:, :rank] for array in padded),
            self.spatial.count,
            window.times,
            window.clock,
        ]


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    rng = np.random.default_rng(problem.seed)
    if start is not None:
        return _descend(problem, tensor, start, effort, rng, rescale=False)
    if problem.adam is not None or not tensor.values.any():
        start = _random_start(tensor, problem.rank, rng)
        return _descend(problem, tensor, start, effort, rng, rescale=True)
    # With no solver chosen, a quick fit under a kindred loss avoids most poor local minima.
    loss, quick = problem.loss, Effort(100, 1e-4, predictive=True)
    if loss.split is not None:
        start = expectation.fit(replace(problem, loss=Loss.named("poisson")), tensor, None, quick)
        return _descend(problem, tensor, start, effort, rng, rescale=True)
    squares = replace(problem, loss=Loss.named("gaussian", loss.nonnegative))
    plain = tensor._replace(values=without_extremes(tensor.values))
    starts = _random_start(tensor, problem.rank, rng), als.fit(squares, plain, None, quick)
    fits = (_descend(problem, tensor, each, effort, rng, rescale=True) for each in starts)
    return min(fits, key=partial(total_loss, loss, tensor))


def _random_start(tensor: Tensor, rank: int, rng: np.random.Generator) -> Factors:
    factors = weights_in_time([rng.random((size, rank)) for size in tensor.shape])
    factors[-1] *= (np.linalg.norm(tensor.values.reshape(-1)) or 1.0) / np.linalg.norm(factors[-1])
    return factors


def _descend(
    problem: Problem,
    tensor: Tensor,
    start: Factors,
    effort: Effort,
    rng: np.random.Generator,
    rescale: bool,
) -> Factors:
    """Adam on every mode at once."""
    options, order = problem.adam or Adam(), len(start)
    factors, weights = unit_columns(start)
    # An explicit rate serves all modes, so they must be of one size.
    model = _Model(Engine(), [a * weights ** (1 / order) for a in factors])
    options = replace(options, epochs=options.epochs or effort.sweeps)
    descent = _Descent(model, range(order), problem.loss, options, _STATIC)
    sampler = Sampler(model.engine, tensor, options.sampling)
    with np.errstate(all="ignore"):
        descent.run(sampler, _eps(options, tensor), rng, rescale=rescale, tol=effort.tol)
    return [model.factor(mode) for mode in range(order)]


def _eps(options: Adam, x: Tensor) -> float:
    """The model value below which the gradient stops growing: well under a typical datum."""
    mean = abs(float(x.values.sum())) / math.prod(x.shape)
    return options.eps or _EPS * float(x.values.min(where=x.values > 0, initial=mean)) + 1e-100


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))
