"""A whole tensor of counts, or of rare ones under Bernoulli odds: expectation-maximisation."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from thinstream import mpi
from thinstream.algebra.arrays import Floats
from thinstream.algebra.lanes import aligned, padded, padded_zeros
from thinstream.gcp import cells, kernels, passes
from thinstream.gcp.factors import Factors, Stacked, expand, product, weights_in_time
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Effort, Problem, converge
from thinstream.gcp.tensors import Sparse, Tensor, along_longest, compact, share_of

_FLOOR = 1e-3  # of a start's mean entry, since a zero could never grow
_PILE, _PILES = 200, 16  # the least cells per component in a pile, and the most piles
_PRIOR = 0.2  # of the least nonzero, added to each count while the components form
_SWEEPS = 25, 90  # the shares of the effort that go to the two stages with spare components


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    x, used = compact(tensor.sparse())
    x = along_longest(x)
    rank, telling = problem.rank, x.values.sum() ** 2 / (x.values @ x.values)
    piles = int(np.clip(telling / max(_PILE * rank, 4 * sum(x.shape)), 1, _PILES))
    dealt = _dealt(x, piles, problem.comm) if start is None else []

    def rough(share: int) -> Effort:
        return Effort(int(effort.sweeps / share * max(4 / piles, 0.7)) + 2, 10 * effort.tol)

    if start is None:
        # A random start tends to give two patterns one component, and one pattern two. With
        # spare components the first is rare, and merging mends the second.
        spare = padded(rank + rank // 3 + 2) - rank  # the kernels work on whole lanes anyway
        factors = _random_start(x, rank + spare, np.random.default_rng(problem.seed))
        for share, keep, prior in zip(_SWEEPS, (rank + spare // 2, rank), (1, 0.5), strict=True):
            factors = _merge(_maximise(problem, x, dealt, factors, rough(share), prior), keep)
    else:
        factors = [factor[ids] for factor, ids in zip(start, used, strict=True)]
    factors = [a + (_FLOOR * a.mean() + TINY) for a in weights_in_time(factors, True)]
    if len(dealt) > 1:
        factors = _maximise(problem, x, dealt, factors, rough(_SWEEPS[1]), 0.2)
    if effort.predictive:
        effort = effort._replace(tol=3 * effort.tol, patience=1)
    whole = dealt if len(dealt) == 1 else _dealt(x, 1, problem.comm)
    factors = _maximise(problem, x, whole, factors, effort, 0.15 * effort.predictive)
    return expand(factors, used, tensor.shape)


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


def _maximise(
    problem: Problem, x: Sparse, piles: list[Sparse], factors: Factors, effort: Effort, prior: float
) -> Factors:
    """Expectation-maximisation, which updates every mode from one pass over the cells.

    Each of several `piles` moves the counts half way to its own, so a pass does the work of many.
    That noise and the `prior` also keep a component from settling on a few chance cells.
    """
    *spatial, time = weights_in_time(factors, by_sum=True)
    model = Stacked.of([*(a * time.sum(axis=0) for a in spatial), time])
    start, odds, rows = model.rows.copy(), odds_cap(problem), model.rows
    keep = 0.5 if len(piles) > 1 else 0.0
    weight, mass = (1 - keep) * len(piles), x.values.sum()
    saturated = 0.0 if odds else mass - kernels.log_dot(x.values, x.values)
    priors, entries = padded_zeros(len(x.shape), model.rank), np.c_[list(x.shape)] * model.rank
    # The least prior keeps entries that the data pushes to zero out of the slow subnormal range.
    event = np.minimum(x.values.min(), mass / (4 * entries))
    priors[:, : model.rank] = prior * _PRIOR * event + 1e-16 * mass / entries
    m = np.empty(max(len(pile.values) for pile in piles))

    def step(counts: Floats, pile: Sparse, out: Floats) -> tuple[Floats, float]:
        size = 1 if pile.comm is None else pile.comm.size
        total = kernels.normalise(counts, model.starts, priors, keep / size / weight, rows, out)
        losses = {-1: total / len(piles) / size}

        def add(s: slice, out: Floats) -> None:
            values = pile.values[s]
            kernels.expected_counts(rows, model.origins, pile.coords[s], values, odds, m[s], out)
            losses[s.start] = _listed_loss(values, m[s], odds, len(x.missing) > 0)

        passes.accumulate(add, passes.spans_with_copies(len(pile.values), rows), out)
        out = mpi.summed(pile.comm, out)
        if weight != 1:
            out *= weight
        return out, mpi.summed(pile.comm, math.fsum(losses.values()))

    def sweep(state: Factors) -> tuple[Factors, float]:
        counts, out, misfit = state[0], aligned(rows.shape, np.empty), -saturated
        for pile in piles:
            counts, loss = step(counts, pile, out)
            misfit += loss
        return [counts], float(misfit)

    (counts,) = converge(sweep, [start], effort, nonnegative=True)
    priors[-1] *= 1e-9  # the model's sum stays the data's
    kernels.normalise(counts, model.starts, priors, 0.0, rows, start)
    return model.views()


def _dealt(x: Sparse, count: int, comm: Any) -> list[Sparse]:
    """This rank's share of each of `count` random piles. A missing cell has the value -1."""
    coords, values, bounds = x.coords, x.values, [0, len(x.values) + len(x.missing)]
    if len(x.missing):
        coords = np.concatenate([coords, x.missing])
        values = np.concatenate([values, np.full(len(x.missing), -1.0)])
    if count > 1:
        coords, values, ends = cells.deal(coords, values, count)
        bounds = ends.tolist()
    piles = (Sparse(x.shape, values[a:b], coords[a:b], coords[:0]) for a, b in pairwise(bounds))
    return [share_of(pile, comm) for pile in piles]


def _listed_loss(x: Floats, m: Floats, odds: float, masked: bool) -> float:
    """The listed cells' part of the loss whose gradient the kernel follows."""
    loss = 0.0
    if masked:
        loss, x, m = -float(m[x < 0].sum()), x[x > 0], m[x > 0]
    if odds:
        loss -= np.minimum(m, odds).sum() + odds * np.log(m[m > odds] / odds).sum()
    return loss - kernels.log_dot(x, m)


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
