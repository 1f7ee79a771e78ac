"""A whole tensor under the Gaussian loss: alternating least squares."""

import math
from functools import reduce

import numpy as np

from thinstream import mpi
from thinstream.algebra.arrays import Floats
from thinstream.algebra.lanes import WIDTH, load, padded, spread, store
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel
from thinstream.gcp.factors import (
    Factors,
    expand,
    mttkrps,
    product,
    pruned,
    values_at,
    weights_in_time,
    with_spares,
)
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Effort, Problem, converge
from thinstream.gcp.tensors import (
    Dense,
    Sparse,
    Tensor,
    along_longest,
    compact,
    density,
    share_of,
    squared_norm,
)

_RIDGE = 1e-11
_PENALTY = 0.001  # on the components' squared norms in a first fit
_SMALL = 150  # the largest rank at which `_invert` beats LAPACK


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    nonnegative, rng = problem.loss.nonnegative, np.random.default_rng(problem.seed)
    rank = problem.rank
    if isinstance(tensor, Sparse) and density(tensor) < 0.1:
        x, used = compact(tensor)
        x = share_of(along_longest(x), problem.comm)
        if start is None:
            start = _first_fit(x, rank, effort, nonnegative, rng)
        else:
            start = [factor[ids] for factor, ids in zip(start, used, strict=True)]
        return expand(_alternate(x, start, effort, nonnegative), used, tensor.shape)
    dense, width = tensor.dense(), rank + 4
    large = dense.values.size > 20_000 and max(dense.shape) > 2.5 * width
    if start is None and large and not nonnegative and not len(dense.missing):
        # Within each mode's leading subspace, a sweep costs next to nothing.
        core, bases = _compress(dense.values, width, min(effort.sweeps // 25 + 1, 5), rng)
        small = Dense(core.shape, core.astype(np.float64), dense.missing)
        inner = effort._replace(sweeps=2 * effort.sweeps + 6)
        fitted = _alternate(small, _first_fit(small, rank, inner, False, rng), inner, False)
        start, left = list(map(np.matmul, bases, fitted)), effort.sweeps // 50
        return (
            _alternate(dense, start, Effort(left, effort.tol, patience=0), False) if left else start
        )
    dense = dense._replace(values=dense.values.astype(np.float64, copy=False))
    start = start or _first_fit(dense, rank, effort, nonnegative, rng)
    return _alternate(dense, start, effort, nonnegative)


def inverse(gram: Floats, ridge: float = _RIDGE) -> Floats:
    """Of a Gram matrix, with `ridge` times its diagonal added."""
    if (rank := len(gram)) > _SMALL:
        diagonal = gram.diagonal()
        return np.linalg.inv(gram + np.diag(ridge * diagonal + 1e-20 * diagonal.max() + TINY))
    _invert(gram, ridge, out := np.zeros((rank, padded(rank))))
    return out[:, :rank]


@kernel(allocates=False)
def _invert(gram: Floats, ridge: float, out: Floats) -> None:
    """Gauss-Jordan elimination. At the usual ranks, a call to LAPACK costs ten times as much."""
    rank, least = len(gram), TINY
    for i in range(rank):
        least = max(least, 1e-20 * gram[i, i])
    for i in range(rank):
        for j in range(rank):
            out[i, j] = gram[i, j]
        out[i, i] += ridge * gram[i, i] + least
    for k in range(rank):
        scale, out[k, k] = spread(1 / out[k, k]), 1.0
        for r in range(0, rank, WIDTH):
            store(out, k, r, load(out, k, r) * scale)
        for i in range(rank):
            if i != k:
                scale, out[i, k] = spread(-out[i, k]), 0.0
                for r in range(0, rank, WIDTH):
                    store(out, i, r, load(out, i, r) + scale * load(out, k, r))


def solve(p: Floats, q: Floats, start: Floats, nonnegative: bool, rounds: int = 2) -> Floats:
    """Minimise tr(A Q A') - 2 tr(A P'): exactly, or over A >= 0 by coordinate descent (HALS)."""
    if not nonnegative:
        return p @ inverse(q)
    _descend(p.T.copy(), q, columns := start.T.copy(), rounds, np.empty(len(p)))
    return columns.T.copy()


@kernel(reorder=True, allocates=False)
def _descend(p: Floats, q: Floats, columns: Floats, rounds: int, step: Floats) -> None:
    for turn in range(rounds * len(q)):
        r, largest = turn % len(q), 0.0
        for i in range(len(step)):
            step[i], largest = p[r, i], max(largest, columns[r, i])
        for j in range(len(q)):
            weight = q[r, j]
            for i in range(len(step)):
                step[i] -= weight * columns[j, i]
        # A column at zero would take its component out of every other mode's equations.
        for i in range(len(step) if q[r, r] > TINY else 0):
            columns[r, i] = max(columns[r, i] + step[i] / q[r, r], 1e-12 * largest)


def completed(x: Tensor, guesses: Floats) -> Tensor:
    if isinstance(x, Sparse):
        coords = np.concatenate([x.coords, x.missing])
        return Sparse(x.shape, np.concatenate([x.values, guesses]), coords, x.missing[:0])
    values = x.values.copy()
    values[tuple(x.missing.T)] = guesses
    return Dense(x.shape, values, x.missing[:0])


def _first_fit(
    x: Tensor, rank: int, effort: Effort, nonnegative: bool, rng: np.random.Generator
) -> Factors:
    """A rough fit. Spare components, dropped afterwards, avoid most poor local minima."""
    signed, width = not (nonnegative or len(x.missing)), with_spares(rank)
    start = [(rng.standard_normal if signed else rng.random)((n, width)) for n in x.shape]
    for k, factor in enumerate(start):
        # From singular vectors, weak components get columns that strong ones would share out.
        if k and signed and isinstance(x, Dense) and len(factor) <= 3 * width + 10:
            matrix = unfold(x.values, k)
            vectors = np.linalg.eigh(matrix @ matrix.T)[1][:, : -width - 1 : -1]
            factor *= 0.01
            factor[:, : vectors.shape[1]] += vectors
    rough = Effort(effort.sweeps // 3 + 1, 10 * effort.tol)
    return pruned(_alternate(x, start, rough, nonnegative, penalty=_PENALTY), rank, nonnegative)


def _alternate(
    x: Tensor, factors: Factors, effort: Effort, nonnegative: bool, penalty: float = 0.0
) -> Factors:
    """Alternating least squares. Missing cells take the model's values at the start of a sweep.

    `penalty` weighs the components' squared norms, against pairs that grow and cancel each other.
    """
    inflate = 1 + penalty * np.eye(factors[0].shape[1])
    energy = squared_norm(x)
    factors = weights_in_time(factors)
    if len(x.missing) or nonnegative:  # these two begin from the start's own size
        size = product([a.T @ a for a in factors]).sum()
        fitted = np.vdot(next(mttkrps(x, factors)), factors[0])
        factors[-1] *= fitted / size if fitted > 0 else math.sqrt(energy / (size + TINY))

    def sweep(factors: Factors) -> tuple[Factors, float]:
        factors = list(factors)
        guesses: Floats = np.empty(0)
        if len(x.missing):
            guesses = values_at(factors, x.missing)
        whole = completed(x, guesses) if len(guesses) else x
        grams = [a.T @ a for a in factors]
        for k, p in enumerate(mttkrps(whole, factors)):
            factors[k] = a = solve(p, inflate * product(grams, skip=k), factors[k], nonnegative)
            grams[k] = a.T @ a
        misfit = energy + guesses @ guesses - 2 * np.vdot(p, a) + np.vdot(inflate, product(grams))
        return factors, mpi.summed(x.comm, misfit)  # so that the ranks agree to the last bit

    return converge(sweep, factors, effort, nonnegative)


def _compress(
    values: Floats, width: int, rounds: int, rng: np.random.Generator
) -> tuple[Floats, Factors]:
    """A Tucker model with at most `width` columns in each mode, by orthogonal iteration.

    Each basis is found with other modes projected already, which leaves most of the noise out. A
    sample of the longest mode starts it, and one round of two passes usually ends it.
    """

    def project(tensor: Floats, mode: int) -> Floats:
        return mode_dot(tensor, bases[mode].T, mode) if tensor.shape[mode] > width else tensor

    def refine(tensor: Floats, mode: int) -> Floats:
        if tensor.shape[mode] > width:
            matrix, basis = unfold(tensor, mode), bases[mode]
            gram = matrix @ matrix.T if len(matrix) < min(8 * width, matrix.shape[1]) else None
            for _ in range(2):
                power = matrix @ (basis.T @ matrix).T if gram is None else gram @ basis
                bases[mode] = basis = np.linalg.qr(power)[0]
        return project(tensor, mode)

    bases: Factors = [
        (rng.standard_normal((n, width)) if n > width else np.eye(n)).astype(values.dtype)
        for n in values.shape
    ]
    longest, *others = np.argsort(np.negative(values.shape), kind="stable").tolist()
    size = values.shape[longest]
    some = values.take(np.sort(rng.permutation(size)[: max(size // 8, width)]), longest)
    energy = np.vdot(some, some) * values.size / some.size  # only to judge the progress by
    reduce(refine, others, some)
    for _ in range(rounds):
        before = refine(reduce(project, others, values), longest)
        core = reduce(refine, others, project(values, longest))
        kept = np.vdot(core, core)
        if kept - np.vdot(before, before) < 0.02 * max(energy - kept, 1e-4 * energy):
            break
    return core, bases
