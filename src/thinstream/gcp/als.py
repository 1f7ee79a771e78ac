"""A whole tensor under the Gaussian loss: alternating least squares."""

import math

import numpy as np

from thinstream.algebra.arrays import Floats
from thinstream.algebra.products import mode_dot, unfold
from thinstream.gcp import ranks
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
from thinstream.gcp.tensors import Dense, Sparse, Tensor, compact, density, share_of, squared_norm

_RIDGE = 1e-11


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    nonnegative, rng = problem.loss.nonnegative, np.random.default_rng(problem.seed)
    rank = problem.rank
    if isinstance(tensor, Sparse) and density(tensor) < 0.1:
        x, used = compact(tensor)
        x = share_of(x, problem.comm)
        if start is None:
            start = _first_fit(x, rank, effort, nonnegative, rng)
        else:
            start = [factor[ids] for factor, ids in zip(start, used, strict=True)]
        return expand(_alternate(x, start, effort, nonnegative), used, tensor.shape)
    dense = tensor.dense()
    energy = squared_norm(dense)
    width = rank + 4
    large = dense.values.size > 20_000 and max(dense.shape) > 2.5 * width
    plain = not nonnegative and not len(dense.missing)
    if start is None and large and plain:
        # Within each mode's leading subspace, a sweep costs next to nothing.
        core, bases = _compress(dense.values, energy, width, rng)
        small = Dense(core.shape, core.astype(np.float64), dense.missing)
        inner = effort._replace(sweeps=2 * effort.sweeps + 20)
        fitted = _alternate(small, _first_fit(small, rank, inner, False, rng), inner, False)
        start, effort = (
            list(map(np.matmul, bases, fitted)),
            effort._replace(sweeps=effort.sweeps // 50),
        )
        if not effort.sweeps:
            return start
    else:
        dense = dense._replace(values=dense.values.astype(np.float64, copy=False))
    start = start or _first_fit(dense, rank, effort, nonnegative, rng)
    return _alternate(dense, start, effort, nonnegative)


def inverse(gram: Floats, ridge: float = _RIDGE) -> Floats:
    gram = gram.copy()
    diagonal = gram.reshape(-1)[:: len(gram) + 1]
    diagonal += ridge * diagonal + (1e-20 * max(diagonal.tolist()) + TINY)
    return np.linalg.inv(gram)


def solve(p: Floats, q: Floats, start: Floats, nonnegative: bool, rounds: int = 2) -> Floats:
    """Minimise tr(A Q A') - 2 tr(A P'): exactly, or over A >= 0 by coordinate descent (HALS)."""
    if not nonnegative:
        return p @ inverse(q)
    columns = start.T.copy()
    for _ in range(rounds):
        for r in np.flatnonzero(q.diagonal() > TINY):
            step = (p[:, r] - q[r] @ columns) / q[r, r]
            # A column at zero would take its component out of every other mode's equations.
            np.maximum(columns[r] + step, 1e-12 * columns[r].max(), out=columns[r])
    return np.ascontiguousarray(columns.T)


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
    draw = rng.random if nonnegative or len(x.missing) else rng.standard_normal
    start = [draw((size, with_spares(rank))) for size in x.shape]
    rough = Effort(effort.sweeps // 3 + 1, 10 * effort.tol)
    return pruned(_alternate(x, start, rough, nonnegative, penalty=0.005), rank, nonnegative)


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
        return factors, ranks.summed(x.comm, misfit)  # so that the ranks agree to the last bit

    return converge(sweep, factors, effort, nonnegative)


def _compress(
    values: Floats, energy: float, width: int, rng: np.random.Generator
) -> tuple[Floats, Factors]:
    """A Tucker model with at most `width` columns in each mode, by orthogonal iteration.

    Each basis is found with other modes projected already, which leaves most of the noise out, so
    three passes over the tensor usually do.
    """

    def project(tensor: Floats, mode: int) -> Floats:
        return mode_dot(tensor, bases[mode].T, mode) if tensor.shape[mode] > width else tensor

    def leading(tensor: Floats, mode: int) -> Floats:
        matrix, basis = unfold(tensor, mode), bases[mode]
        gram = matrix @ matrix.T if len(matrix) < min(4 * width, matrix.shape[1]) else None
        for _ in range(2 if len(matrix) > width else 0):
            basis = np.linalg.qr(matrix @ (matrix.T @ basis) if gram is None else gram @ basis)[0]
        return basis

    bases: Factors = [
        (rng.standard_normal((n, width)) if n > width else np.eye(n)).astype(values.dtype)
        for n in values.shape
    ]
    kept = 0.0
    for _ in range(6):
        core = project(values, 0)
        for k in range(1, values.ndim):
            bases[k] = leading(core, k)
            core = project(core, k)
        if kept and np.vdot(core, core) - kept < 2e-3 * max(energy - kept, 1e-4 * energy):
            break
        core = values
        for k in range(values.ndim - 1, 0, -1):
            core = project(core, k)
        bases[0] = leading(core, 0)
        core = project(core, 0)
        kept = float(np.vdot(core, core))
    return core, bases
