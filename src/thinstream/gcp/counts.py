"""Poisson and Bernoulli-odds slices at the cost of their nonzeros.

With unit column sums in every factor, the model's sum over all cells is the sum of the temporal
row, so the zeros need no visit. A factor is then each component's expected count per id, decayed
and normalised: online expectation-maximisation.
"""

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.gcp import kernels
from thinstream.gcp.factors import Factors, Stacked, expand, product, shape_of, weights_in_time
from thinstream.gcp.lanes import padded_zeros
from thinstream.gcp.solver import Effort, Problem, Solver, converge
from thinstream.gcp.tensors import Shape, Sparse, Tensor, compact

# The share of each column that is spread evenly over its mode. Without it an id that a component
# has not met would keep a rate of zero for ever.
FLOOR = 1e-3
STEPS = 20
ENOUGH = 2e-3  # loss per nonzero that a temporal step must gain to earn another
MEMORY = 0.5
SPARE = 0.5
PRIOR = 0.0


class Counts(Solver):
    name = "counts"

    def __init__(self, problem: Problem, factors: Factors) -> None:
        *spatial, time = factors
        sums = [factor.sum(axis=0) for factor in spatial]
        self.rows = time * product(sums)
        self.odds = problem.loss.binary
        mass = self.rows.sum(axis=0)
        self.counts = Stacked(shape_of(spatial), problem.rank)
        for view, factor, size in zip(self.counts.views(), spatial, sums, strict=True):
            used = np.flatnonzero(factor.any(axis=1))  # leaves the pages of unused ids unmapped
            view[used] = factor[used] * (mass / (size + kernels.TINY))
        # Decay is lazy: new counts are inflated by `gain`, where old ones would be shrunk.
        self.totals, self.gain, self.latest = mass, np.ones(problem.rank), self.rows[-1].copy()
        self.products = padded_zeros(0, problem.rank)
        self.grow(self.counts.shape)

    def grow(self, shape: Shape) -> None:
        self.shape, self.counts = shape, self.counts.grown(shape)
        self.scale, self.floor = (padded_zeros(len(shape), len(self.gain)) for _ in range(2))
        self.floor[:, : len(self.gain)] = FLOOR / np.array(shape)[:, np.newaxis]

    def update(self, x: Tensor, decay: float) -> Floats:
        _, values, coords, missing = x.sparse()
        if len(missing):
            coords = np.concatenate([coords, missing])
        if len(self.products) < len(coords):
            self.products = padded_zeros(len(coords) * 5 // 4, len(self.gain))
        self.gain /= decay
        self.scale[:, : len(self.gain)] = (1 - FLOOR) / (self.totals + kernels.TINY)
        usual = self.totals / self.gain
        row = self.latest * (MEMORY / self.latest.sum()) + usual * ((1 - MEMORY) / usual.sum())
        kernels.absorb(
            self.counts.rows, self.counts.starts, coords, values, self.odds, self.scale, self.floor,
            self.gain, STEPS, ENOUGH * len(values), self.products, row,
        )  # fmt: skip
        self.totals += self.gain * row
        self.latest = row
        if self.gain[0] > 1e100:
            self.counts.rows[:, : len(row)] /= self.gain
            self.totals /= self.gain
            self.gain[:] = 1
        return row

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        scale = (1 - FLOOR) / (self.totals + kernels.TINY)
        return self.counts.views()[mode][ids] * scale + FLOOR / self.shape[mode]

    def arrays(self) -> list[Array]:
        return [*self.counts.views(), self.totals, self.gain, self.latest]

    @staticmethod
    def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
        x, used = compact(tensor.sparse())
        odds, rank = problem.loss.binary, problem.rank
        if start is None:
            # A random start tends to give two patterns one component, and one pattern two. With
            # spare components the first is rare, and merging mends the second.
            rng = np.random.default_rng(problem.seed)
            factors = _random_start(x, rank + int(SPARE * rank + 2) * (SPARE > 0), rng)
            factors = _maximise(x, odds, factors, Effort(effort.sweeps // 2, 10 * effort.tol))
            factors = _merge(factors, rank)
        else:
            factors = [factor[ids] for factor, ids in zip(start, used, strict=True)]
        factors = [a + (FLOOR * a.mean() + kernels.TINY) for a in weights_in_time(factors, True)]
        return expand(_maximise(x, odds, factors, effort), used, tensor.shape)


def _random_start(x: Sparse, rank: int, rng: np.random.Generator) -> Factors:
    marginals = [
        np.bincount(ids, x.values, size) for ids, size in zip(x.coords.T, x.shape, strict=True)
    ]
    factors = [
        rng.uniform(0.1, 1, (len(m), rank)) * (m + 0.01 * m.mean())[:, None] for m in marginals
    ]
    factors = [factor / factor.sum(axis=0) for factor in factors]
    factors[-1] *= x.values.sum() / rank
    return factors


def _maximise(x: Sparse, odds: bool, factors: Factors, effort: Effort) -> Factors:
    """Expectation-maximisation, which updates every mode from one pass over the nonzeros."""
    model = Stacked.of(factors)
    coords = np.concatenate([x.coords, x.missing])
    values = np.concatenate([x.values, np.full(len(x.missing), -1.0)])
    m, seen = np.empty(len(values)), len(x.values)
    saturated = x.values.sum() - x.values @ np.log(x.values)
    starts = model.starts[:-1]

    def sweep(state: Factors) -> tuple[Factors, float]:
        (rows,) = state
        counts = padded_zeros(*rows.shape)
        kernels.expected_counts(rows, model.starts, coords, values, odds, m, counts)
        everywhere = np.add.reduceat(rows, starts).prod(axis=0).sum()
        unlisted = everywhere - m[seen:].sum() - (m[:seen].sum() if odds else 0)
        deviance = unlisted - x.values @ np.log(m[:seen] + kernels.TINY) - (not odds) * saturated
        # The floor keeps entries that the data pushes to zero out of the slow subnormal range.
        counts[: starts[-1]] *= 1 / (counts[starts[-1] :].sum(axis=0) + kernels.TINY)
        counts[: starts[-1], : model.rank] += 1e-16
        return [counts], deviance

    (model.rows,) = converge(sweep, [model.rows], effort, nonnegative=True)
    return model.views()


def _merge(factors: Factors, rank: int) -> Factors:
    """Join the two components whose union loses least, until `rank` remain."""
    mass = product([factor.sum(axis=0) for factor in factors]) + kernels.TINY
    shares = [factor / (factor.sum(axis=0) + kernels.TINY) for factor in factors]
    roots = [np.sqrt(share) for share in shares]
    distances = np.array([1 - root.T @ root for root in roots])  # squared Hellinger, by mode
    alive = np.ones(len(mass), bool)
    while alive.sum() > rank:
        # Two components that differ in a single mode are one component already.
        cost = (distances.sum(axis=0) - distances.max(axis=0)) / np.add.outer(1 / mass, 1 / mass)
        cost[~np.triu(np.outer(alive, alive), 1)] = np.inf
        a, b = np.unravel_index(cost.argmin(), cost.shape)
        for share, root, distance in zip(shares, roots, distances, strict=True):
            share[:, a] = (mass[a] * share[:, a] + mass[b] * share[:, b]) / (mass[a] + mass[b])
            root[:, a] = np.sqrt(share[:, a])
            distance[a] = distance[:, a] = 1 - root[:, a] @ root
        mass[a] += mass[b]
        alive[b] = False
    shares[-1] *= mass
    return [share[:, alive] for share in shares]
