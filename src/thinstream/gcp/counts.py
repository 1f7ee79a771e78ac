"""Poisson and Bernoulli-odds slices at the cost of their nonzeros.

With unit column sums in every factor, the model's sum over all cells is the sum of the temporal
row, so the zeros need no visit. A factor is then each component's expected count per id, decayed
and normalised: online expectation-maximisation.
"""

import math
from itertools import count

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import padded_zeros
from thinstream.gcp import kernels, passes, ranks
from thinstream.gcp.factors import Factors, Stacked, expand, product, shape_of, weights_in_time
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Effort, Problem, Solver, converge
from thinstream.gcp.tensors import Shape, Sparse, Tensor, compact, nnz, share_of

# The share of each column that is spread evenly over its mode. Without it, an id that a component
# has not met would keep a rate of zero for ever. Large counts are precise, and get a smaller share.
_FLOOR, _LEAST_FLOOR = 1e-3, 1e-6


class Counts(Solver):
    name, takes_shares = "counts", True

    def __init__(self, problem: Problem, factors: Factors) -> None:
        *spatial, time = factors
        sums = [factor.sum(axis=0) for factor in spatial]
        self.scale, self.odds = product(sums), _odds_cap(problem)
        self.totals = time.sum(axis=0) * self.scale
        self.counts = Stacked(shape_of(spatial), problem.rank)
        for view, factor, size in zip(self.counts.views(), spatial, sums, strict=True):
            used = np.flatnonzero(factor.any(axis=1))  # leaves the pages of unused ids unmapped
            view[used] = factor[used] * (self.totals / (size + TINY))
        # Decay is lazy: new counts are inflated, where old ones would shrink.
        self.gain = np.ones(1)
        self.floor = np.full(1, _FLOOR)
        self.products = padded_zeros(0, problem.rank)
        self.grow(self.counts.shape)

    def grow(self, shape: Shape) -> None:
        self.shape, self.counts = shape, self.counts.grown(shape)
        self.sizes = np.array(shape, np.int64)

    def forget(self, mode: int, ids: Integers) -> Floats:
        views = self.counts.views()
        views[mode][ids] = 0
        kept = views[mode].sum(axis=0) / (self.totals + TINY)
        for view in (*views[:mode], *views[mode + 1 :], self.totals):
            view *= kept
        return kept

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        _, values, coords, missing, comm = x = x.sparse()
        counts, seen = self.counts, len(values)
        if len(missing):
            coords = np.concatenate([coords, missing])
        if len(self.products) < len(coords):
            self.products = padded_zeros(len(coords) * 5 // 4, counts.rank)
        self.gain[0] = gain = self.gain.item() / decay
        y, row = np.empty(len(coords)), np.empty(counts.rank)
        if comm is None and (len(missing) or seen * counts.rank < 2 * passes.LEAST):
            state = counts.rows, counts.starts, self.totals, self.sizes, self.floor.item(), gain
            kernels.absorb(*state, coords, values, self.odds, self.products, y, row)
            deviance = values.dot(np.log(y[:seen]))
        else:
            seen = nnz(x)
            deviance = self._absorb_in_parts(x, seen, gain, y, row)
        if gain > 1e100:
            counts.rows /= gain
            self.totals /= gain
            self.gain[0] = 1
        mass = sum(row.tolist())
        self.floor[0] = max(_FLOOR * min(seen / mass, 1), _LEAST_FLOOR)
        return row, deviance / min(seen, mass)

    def _absorb_in_parts(self, x: Sparse, seen: int, gain: float, y: Floats, row: Floats) -> float:
        """The steps of `kernels.absorb`, summed over threads and ranks. Return x @ log(y)."""
        rows, starts, products = self.counts.rows, self.counts.starts, self.products
        order, width, spans = len(x.shape), rows.shape[1], passes.spans(len(y), rows.shape[1])
        s, smoothing = np.zeros((3, width)), np.zeros((order + 1, width))
        kernels.prepare(self.totals, self.sizes, self.floor.item(), smoothing, s)

        def sums(span: slice) -> Floats:
            if step == 0:
                kernels.smoothed_products(rows, starts, x.coords[span], smoothing, products[span])
            kernels.gradient_sums(
                products[span], x.values[span], self.odds, own := s.copy(), y[span]
            )
            return own[1]

        for step in count():
            s[1] = ranks.summed(x.comm, sum(threads.each(sums, spans)))
            if not kernels.advance(s, step, seen, row):
                break
        added = rows if x.comm is None else padded_zeros(*rows.shape)

        def add(span: slice, target: Floats, columns: tuple[int, int] = (0, width)) -> None:
            cells = x.coords[span], y[span], products[span]
            kernels.add_shares(target, starts, *cells, gain * s, columns)

        passes.scatter(add, len(y), added)
        if x.comm is not None:
            rows += ranks.summed(x.comm, added)
        self.totals += gain * row
        logs = threads.each(lambda span: x.values[span] @ np.log(y[span], out=y[span]), spans)
        return ranks.summed(x.comm, sum(logs))

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        scale = (1 - self.floor) / (self.totals + TINY)
        return self.counts.views()[mode][ids] * scale + self.floor / self.shape[mode]

    def arrays(self) -> list[Array]:
        return [*self.counts.views(), self.totals, self.gain, self.floor]

    @staticmethod
    def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
        x, used = compact(tensor.sparse())
        odds, rank = _odds_cap(problem), problem.rank
        if start is None:
            # A random start tends to give two patterns one component, and one pattern two. With
            # spare components the first is rare, and merging mends the second.
            rng = np.random.default_rng(problem.seed)
            spare = rank // 2 + 2
            factors = _random_start(x, rank + spare, rng)
            x = share_of(x, problem.comm)
            for fraction, keep in ((8, rank + spare // 2), (25, rank)):
                rough = Effort(effort.sweeps // fraction + 5, 10 * effort.tol)
                factors = _merge(_maximise(x, odds, factors, rough), keep)
        else:
            factors = [factor[ids] for factor, ids in zip(start, used, strict=True)]
        factors = [a + (_FLOOR * a.mean() + TINY) for a in weights_in_time(factors, True)]
        return expand(_maximise(x, odds, factors, effort), used, tensor.shape)


def _odds_cap(problem: Problem) -> float:
    """Up to here the loss is the true one; a cell that is always 1 gets about these odds."""
    return 5.0 if problem.loss.binary else 0.0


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


def _maximise(x: Sparse, odds: float, factors: Factors, effort: Effort) -> Factors:
    """Expectation-maximisation, which updates every mode from one pass over the nonzeros."""
    model = Stacked.of(factors)
    coords, values = x.coords, x.values
    if len(x.missing):
        coords = np.concatenate([coords, x.missing])
        values = np.concatenate([values, np.full(len(x.missing), -1.0)])
    m, seen, last = np.empty(len(values)), len(x.values), model.starts[-2]
    saturated = 0.0 if odds else x.values.sum() - x.values @ np.log(x.values)
    size, width = model.rows.shape
    spans = passes.spans(len(values), width)
    if len(spans) * size > 2 * len(values):  # each thread fills a copy of the factors
        spans = threads.spans(len(values), size // 2 + 1)
    # The floor keeps entries that the data pushes to zero out of the slow subnormal range.
    floor = 1e-16 * (np.arange(width) < model.rank)[np.newaxis]

    def observed(span: slice) -> float:
        """The nonzeros' part of the loss whose gradient the kernel follows."""
        rates = m[:seen][span]
        logs = np.log(rates + TINY)
        loss = -(x.values[span] @ logs)
        if odds:
            loss -= np.minimum(rates, odds).sum() + odds * np.maximum(logs - np.log(odds), 0).sum()
        return float(loss)

    def sweep(state: Factors) -> tuple[Factors, float]:
        (rows,) = state
        counts, losses = padded_zeros(size, width), {}

        def add(s: slice, out: Floats) -> None:
            kernels.expected_counts(rows, model.starts, coords[s], values[s], odds, m[s], out)
            losses[s.start] = observed(s)

        passes.accumulate(add, spans, counts)
        local = math.fsum(losses.values()) - m[seen:].sum() - saturated
        if x.comm is None or x.comm.rank == 0:  # once, so that the ranks agree to the last bit
            local += kernels.total_mass(rows, model.starts)
        counts = ranks.summed(x.comm, counts)
        scale = 1 / (counts[last:].sum(axis=0, keepdims=True) + TINY)
        threads.each(lambda s: kernels.rescale(counts[s], scale, floor), passes.spans(last, width))
        return [counts], ranks.summed(x.comm, local)

    (model.rows,) = converge(sweep, [model.rows], effort, nonnegative=True)
    return model.views()


def _merge(factors: Factors, rank: int) -> Factors:
    """Join the two components whose union loses least, until `rank` remain."""
    mass = product([factor.sum(axis=0) for factor in factors]) + TINY
    shares = [factor / (factor.sum(axis=0) + TINY) for factor in factors]
    roots = [np.sqrt(share) for share in shares]
    distances = np.array([_bhattacharyya(root, root) for root in roots])
    alive = np.ones(len(mass), bool)
    while alive.sum() > rank:
        # Two components that differ in a single mode are one component already.
        cost = (distances.sum(axis=0) - distances.max(axis=0)) / np.add.outer(1 / mass, 1 / mass)
        cost[~np.triu(np.outer(alive, alive), 1)] = np.inf
        a, b = np.unravel_index(cost.argmin(), cost.shape)
        for share, root, distance in zip(shares, roots, distances, strict=True):
            share[:, a] = (mass[a] * share[:, a] + mass[b] * share[:, b]) / (mass[a] + mass[b])
            root[:, a] = np.sqrt(share[:, a])
            distance[a] = distance[:, a] = _bhattacharyya(root[:, a], root)
        mass[a] += mass[b]
        alive[b] = False
    shares[-1] *= mass
    return [share[:, alive] for share in shares]


def _bhattacharyya(roots: Floats, others: Floats) -> Floats:
    """The distances between distributions, given as columns of square roots."""
    return -np.log(0.001 + 0.999 * (roots.T @ others))
