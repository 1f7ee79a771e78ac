"""A stream under the Gaussian loss: decayed normal equations.

The rule is OnlineCP (Zhou et al., 2016) with decay. Mode k keeps P, the sum of the slices'
MTTKRPs, and Q, the sum of their Gram matrices, and its factor solves A Q = P.
"""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.gcp import als
from thinstream.gcp.factors import (
    Factors,
    Stacked,
    cell_products,
    extended,
    mttkrps,
    product,
    shape_of,
    unit_columns,
)
from thinstream.gcp.solver import Problem, Solver
from thinstream.gcp.tensors import Shape, Tensor, compact, squared_norm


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
        row, misfit, pulls = _temporal_row(x, self.spatial, self.grams, self.nonnegative)
        outer = np.outer(row, row)
        for k, (p, q, pulled) in enumerate(zip(self.p, self.q, pulls, strict=True)):
            p *= decay
            p += pulled * row
            q *= decay
            q += outer * product(self.grams, skip=k)
            self.spatial[k] = a = als.solve(p, q, self.spatial[k], self.nonnegative)
            self.grams[k] = a.T @ a
        return row, misfit

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        return self.spatial[mode][ids]

    def arrays(self) -> list[Array]:
        return [*self.spatial, *self.grams, *self.p, *self.q]

    def zeros_loss(self, row: Floats) -> float:
        return float(row @ product(self.grams) @ row)


class SparseLeastSquares(Solver):
    """The same rule at the cost of a slice's nonzeros, for modes far larger than a slice.

    No factor is stored. Its rows are solved where a slice touches them, and its Gram matrix comes
    from P'P, which squares the condition of Q and so needs a larger ridge.
    """

    name = "sparse-least-squares"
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
        inverses = [als.inverse(q, self._RIDGE) for q in self.q]
        p = [self.p.take(k, ids) for k, ids in enumerate(used)]
        spatial = list(map(np.matmul, p, inverses))
        grams = self._grams(inverses)
        row, misfit, pulls = _temporal_row(x, spatial, grams, False)
        self.gain /= decay
        for k, (ids, pulled) in enumerate(zip(used, pulls, strict=True)):
            new = p[k] + pulled * (self.gain * row)
            self.p.put(k, ids, new)
            self.squares[k] += new.T @ new - p[k].T @ p[k]
            self.q[k] += self.gain * np.outer(row, row) * product(grams, skip=k)
            inverse = als.inverse(self.q[k], self._RIDGE)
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
        return self.p.take(mode, ids) @ als.inverse(self.q[mode], self._RIDGE)

    def arrays(self) -> list[Array]:
        return [*self.p.views(), *self.squares, *self.q, self.gain]

    def zeros_loss(self, row: Floats) -> float:
        grams = self._grams([als.inverse(q, self._RIDGE) for q in self.q])
        return float(row @ product(grams) @ row)

    def _grams(self, inverses: Factors) -> Factors:
        return [w @ square @ w for w, square in zip(inverses, self.squares, strict=True)]


def _temporal_row(
    x: Tensor, spatial: Factors, grams: Factors, nonnegative: bool
) -> tuple[Floats, float, Iterator[Floats]]:
    """The best row, its misfit, and `mttkrps` of `x` with the model in its missing cells."""
    pulls = mttkrps(x, spatial)
    pulled, gram = next(pulls), product(grams)
    target = np.einsum("ir,ir->r", pulled, spatial[0])[np.newaxis]
    if len(x.missing):
        unseen = cell_products(spatial, x.missing)
        gram += np.diag(1e-8 * gram.diagonal()) - unseen.T @ unseen  # above the rounding error
    row = target @ als.inverse(gram)
    if nonnegative and row.min() < 0:
        row = als.solve(target, gram, np.maximum(row, 0), True, rounds=8)
    energy = squared_norm(x)
    residual = max(energy - np.vdot(row, target), 1e-6 * energy)
    if len(x.missing):
        return row[0], math.log(residual), mttkrps(als.completed(x, unseen @ row[0]), spatial)
    return row[0], math.log(residual), chain([pulled], pulls)
