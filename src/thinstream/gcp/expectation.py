"""A whole tensor of counts, or of rare ones under Bernoulli odds: expectation-maximisation."""

import math

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Floats
from thinstream.algebra.lanes import padded_zeros
from thinstream.gcp import kernels, passes, ranks
from thinstream.gcp.factors import Factors, Stacked, expand, product, weights_in_time
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Effort, Problem, converge
from thinstream.gcp.tensors import Sparse, Tensor, compact, share_of

_FLOOR = 1e-3  # of a start's mean entry, since a zero could never grow


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    x, used = compact(tensor.sparse())
    odds, rank = odds_cap(problem), problem.rank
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


def odds_cap(problem: Problem) -> float:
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
    spans = passes.spans_with_copies(len(values), model.rows)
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
        threads.each(
            lambda s: kernels.rescale(counts[s], scale, floor, counts[s]), passes.spans(last, width)
        )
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
