"""The Gaussian loss: alternating least squares, and its decayed normal equations for a stream.

The stream's rule is OnlineCP (Zhou et al., 2016) with decay. Mode k keeps P, the sum of the slices'
MTTKRPs, and Q, the sum of their Gram matrices, and its factor solves A Q = P.
"""

import math

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.products import mode_dot, unfold
from thinstream.gcp import ranks
from thinstream.gcp.factors import (
    Factors,
    Stacked,
    cell_products,
    expand,
    extended,
    mttkrp,
    product,
    pruned,
    shape_of,
    unit_columns,
    values_at,
    weights_in_time,
    with_spares,
)
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Effort, Problem, Solver, converge
from thinstream.gcp.tensors import (
    Dense,
    Shape,
    Sparse,
    Tensor,
    compact,
    density,
    share_of,
    squared_norm,
)

_RIDGE = 1e-11


class LeastSquares(Solver):
    name, takes_shares = "least-squares", True

    def __init__(self, problem: Problem, factors: Factors) -> None:
        self.spatial, self.scale = unit_columns(factors[:-1])
        self.shape, self.nonnegative = shape_of(self.spatial), problem.loss.nonnegative
        self.grams = [a.T @ a for a in self.spatial]
        rows = factors[-1] * self.scale
        past = rows.T @ rows
        self.q = [past * product(self.grams, skip=k) for k in range(len(self.shape))]
        self.p: Factors = [a @ q for a, q in zip(self.spatial, self.q, strict=True)]

    def grow(self, shape: Shape) -> None:
        self.spatial = list(map(extended, self.spatial, shape))
        self.p = list(map(extended, self.p, shape))
        self.shape = shape

    def forget(self, mode: int, ids: Integers) -> float:
        a = self.spatial[mode]
        a[ids] = self.p[mode][ids] = 0
        self.grams[mode] = a.T @ a
        return 1.0

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        row, misfit, x, pulled = _temporal_row(x, self.spatial, self.grams, self.nonnegative)
        outer = np.outer(row, row)
        for k, (p, q) in enumerate(zip(self.p, self.q, strict=True)):
            p *= decay
            p += (mttkrp(x, self.spatial, k) if k else pulled) * row
            q *= decay
            q += outer * product(self.grams, skip=k)
            self.spatial[k] = a = _solve(p, q, self.spatial[k], self.nonnegative)
            self.grams[k] = a.T @ a
        return row, misfit

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        return self.spatial[mode][ids]

    def arrays(self) -> list[Array]:
        return [*self.spatial, *self.grams, *self.p, *self.q]

    @staticmethod
    def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
        nonnegative, rng = problem.loss.nonnegative, np.random.default_rng(problem.seed)
        if isinstance(tensor, Sparse) and density(tensor) < 0.1:
            x, used = compact(tensor)
            x = share_of(x, problem.comm)
            if start is None:
                start = _first_fit(x, problem.rank, effort, nonnegative, rng)
            else:
                start = [factor[ids] for factor, ids in zip(start, used, strict=True)]
            return expand(_alternate(x, start, effort, nonnegative), used, tensor.shape)
        dense = tensor.dense()
        if start is None and not nonnegative and not len(dense.missing):
            start = _compressed_fit(dense, problem.rank, effort, rng)
            effort = effort._replace(sweeps=effort.sweeps // 50 + 1)
        start = start or _first_fit(dense, problem.rank, effort, nonnegative, rng)
        return _alternate(dense, start, effort, nonnegative)


class SparseLeastSquares(Solver):
    """The same rule at the cost of a slice's nonzeros, for modes far larger than a slice.

    No factor is stored. Its rows are solved where a slice touches them, and its Gram matrix comes
    from P'P, which squares the condition of Q and so needs a larger ridge.
    """

    name = "sparse-least-squares"
    fit = staticmethod(LeastSquares.fit)
    _RIDGE = 1e-5

    def __init__(self, problem: Problem, factors: Factors) -> None:
        plain = LeastSquares(problem, factors)
        self.shape, self.scale, self.q = plain.shape, plain.scale, plain.q
        self.p, self.squares = Stacked.of(plain.p), [p.T @ p for p in plain.p]
        self.gain = np.ones(1)  # decay is lazy: new terms are inflated, where old ones would shrink

    def grow(self, shape: Shape) -> None:
        self.shape, self.p = shape, self.p.grown(shape)

    def forget(self, mode: int, ids: Integers) -> float:
        p = self.p.views()[mode]
        p[ids] = 0
        self.squares[mode] = p.T @ p
        return 1.0

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        x, used = compact(x.sparse())
        inverses = [_inverse(q, self._RIDGE) for q in self.q]
        p = [self.p.take(k, ids) for k, ids in enumerate(used)]
        spatial = list(map(np.matmul, p, inverses))
        grams = [w @ square @ w for w, square in zip(inverses, self.squares, strict=True)]
        row, misfit, x, pulled = _temporal_row(x, spatial, grams, False)
        self.gain /= decay
        for k, ids in enumerate(used):
            new = p[k] + (mttkrp(x, spatial, k) if k else pulled) * (self.gain * row)
            self.p.put(k, ids, new)
            self.squares[k] += new.T @ new - p[k].T @ p[k]
            self.q[k] += self.gain * np.outer(row, row) * product(grams, skip=k)
            inverse = _inverse(self.q[k], self._RIDGE)
            spatial[k], grams[k] = new @ inverse, inverse @ self.squares[k] @ inverse
        if self.gain > 1e30:
            self.p.rows /= self.gain
            self.q, self.squares = (
                [q / self.gain for q in self.q],
                [p.T @ p for p in self.p.views()],
            )
            self.gain[:] = 1
        return row, misfit

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        return self.p.views()[mode][ids] @ _inverse(self.q[mode], self._RIDGE)

    def arrays(self) -> list[Array]:
        return [*self.p.views(), *self.squares, *self.q, self.gain]


def _inverse(gram: Floats, ridge: float = _RIDGE) -> Floats:
    diagonal = gram.diagonal()
    return np.linalg.inv(gram + np.diag(ridge * diagonal + (1e-20 * diagonal.max() + TINY)))


def _solve(p: Floats, q: Floats, start: Floats, nonnegative: bool, rounds: int = 2) -> Floats:
    """Minimise tr(A Q A') - 2 tr(A P'): exactly, or over A >= 0 by coordinate descent (HALS)."""
    if not nonnegative:
        return p @ _inverse(q)
    columns = start.T.copy()
    for _ in range(rounds):
        for r in np.flatnonzero(q.diagonal() > TINY):
            step = (p[:, r] - q[r] @ columns) / q[r, r]
            # A column at zero would take its component out of every other mode's equations.
            np.maximum(columns[r] + step, 1e-12 * columns[r].max(), out=columns[r])
    return np.ascontiguousarray(columns.T)


def _temporal_row(
    x: Tensor, spatial: Factors, grams: Factors, nonnegative: bool
) -> tuple[Floats, float, Tensor, Floats]:
    """The best row, its misfit, `x` with the model in its missing cells, and its first MTTKRP."""
    pulled, gram = mttkrp(x, spatial, 0), product(grams)
    target = np.einsum("ir,ir->r", pulled, spatial[0])[np.newaxis]
    if len(x.missing):
        unseen = cell_products(spatial, x.missing)
        gram += np.diag(1e-8 * gram.diagonal()) - unseen.T @ unseen  # above the rounding error
    row = target @ _inverse(gram)
    if nonnegative and row.min() < 0:
        row = _solve(target, gram, np.maximum(row, 0), True, rounds=8)
    energy = squared_norm(x)
    residual = max(energy - np.vdot(row, target), 1e-6 * energy)
    if len(x.missing):
        x = _completed(x, unseen @ row[0])
        pulled = mttkrp(x, spatial, 0)
    return row[0], math.log(residual), x, pulled


def _completed(x: Tensor, guesses: Floats) -> Tensor:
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
    return pruned(_alternate(x, start, rough, nonnegative, penalty=0.02), rank, nonnegative)


def _alternate(
    x: Tensor, factors: Factors, effort: Effort, nonnegative: bool, penalty: float = 0.0
) -> Factors:
    """Alternating least squares. Missing cells take the model's values at the start of a sweep.

    `penalty` weighs the components' squared norms, against pairs that grow and cancel each other.
    """
    inflate = 1 + penalty * np.eye(factors[0].shape[1])
    energy = squared_norm(x)
    factors = weights_in_time(factors)
    size = product([a.T @ a for a in factors]).sum()
    if len(x.missing) or nonnegative:  # these two begin from the start's own size
        fitted = np.vdot(mttkrp(x, factors, 0), factors[0])
        factors[-1] *= fitted / size if fitted > 0 else math.sqrt(energy / (size + TINY))

    def sweep(factors: Factors) -> tuple[Factors, float]:
        factors = list(factors)
        guesses: Floats = np.empty(0)
        if len(x.missing):
            guesses = values_at(factors, x.missing)
        whole = _completed(x, guesses) if len(guesses) else x
        grams = [a.T @ a for a in factors]
        for k in range(len(factors)):
            p = mttkrp(whole, factors, k)
            factors[k] = a = _solve(p, inflate * product(grams, skip=k), factors[k], nonnegative)
            grams[k] = a.T @ a
        misfit = energy + guesses @ guesses - 2 * np.vdot(p, a) + np.vdot(inflate, product(grams))
        return factors, ranks.summed(x.comm, misfit)  # so that the ranks agree to the last bit

    return converge(sweep, factors, effort, nonnegative)


def _compressed_fit(x: Dense, rank: int, effort: Effort, rng: np.random.Generator) -> Factors:
    """Fit within each mode's leading subspace, where a sweep costs next to nothing."""
    core, bases = x.values, []
    for k in range(core.ndim):
        matrix = unfold(core, k)
        basis = rng.standard_normal((len(matrix), min(len(matrix), rank + 4)))
        for _ in range(3 if len(matrix) > rank + 4 else 0):
            basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ basis)[0])[0]
        bases.append(basis if len(matrix) > rank + 4 else np.eye(len(matrix)))
        core = mode_dot(core, bases[-1].T, k)
    small, effort = Dense(core.shape, core, x.missing), effort._replace(sweeps=2 * effort.sweeps)
    start = _first_fit(small, rank, effort, False, rng)
    return list(map(np.matmul, bases, _alternate(small, start, effort, False)))
