"""The paper's equations for an update that comes whole: an array, an `Outer` or another model.

These read every row of the model, so they cost O(n k^2) besides the update's own size.
"""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import ArpackError, LinearOperator, svds

from thinstream.algebra import CP, Tucker, small
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.products import mode_dot, unfold
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.steps import NO_OVERLAP, SINGULAR

_DIRECT = 1 << 17  # a K with more cells is not formed, and an iteration truncates it


class Sparse:
    """Cells in a box of `shape`; repeats are added up."""

    def __init__(self, coords: Integers, values: Floats, shape: tuple[int, ...]) -> None:
        self.coords, self.values, self.shape = coords, values, shape

    @cached_property
    def norm2(self) -> float:
        return norm2(self.unfolded(0).data)

    @cached_property
    def _matrix(self) -> Any:
        return sparse.csr_array((self.values, tuple(self.coords.T)), self.shape)

    @cached_property
    def _scatter(self) -> list[Any]:
        """For each mode, the matrix that sums rows, one a cell, by id and times the values."""
        cells, pairs = np.arange(len(self.values)), zip(self.coords.T, self.shape, strict=True)
        return [sparse.csr_array((self.values, (i, cells)), (n, len(i))) for i, n in pairs]

    def to_dense(self) -> Array:
        flat = np.ravel_multi_index(tuple(self.coords.T), self.shape)
        return np.bincount(flat, self.values, math.prod(self.shape)).reshape(self.shape)

    def unfolded(self, mode: int) -> Any:
        """The unfolding along `mode`, without its empty columns."""
        columns = np.zeros(len(self.values), np.int64)
        for axis, ids in enumerate(self.coords.T):
            if axis != mode:
                columns = np.unique(columns * self.shape[axis] + ids, return_inverse=True)[1]
        shape = self.shape[mode], columns.max() + 1
        return sparse.csr_array((self.values, (self.coords[:, mode], columns)), shape)

    def contract(self, mode: int, bases: list[Floats]) -> Floats:
        if len(bases) == 2:
            return (self._matrix.T if mode else self._matrix) @ bases[1 - mode]
        *others, last = (b[self.coords[:, axis]] for axis, b in enumerate(bases) if axis != mode)
        products = itertools.product(*(rows.T[..., np.newaxis] for rows in others))
        return np.hstack([self._scatter[mode] @ math.prod(rows, start=last) for rows in products])


Change = Sparse | CP | Tucker | np.ndarray


def _contract(term: Change, mode: int, bases: list[Floats]) -> Floats:
    """The unfolding along `mode` of `term` times the transposed bases of the other modes."""
    if isinstance(term, Sparse):
        return term.contract(mode, bases)
    if isinstance(term, np.ndarray):
        for axis, basis in enumerate(bases):
            term = term if axis == mode else mode_dot(term, basis.T, axis)
        return unfold(term, mode)
    pairs = enumerate(zip(term.factors, bases, strict=True))
    first, *rest = (f if axis == mode else basis.T @ f for axis, (f, basis) in pairs)
    if isinstance(term, Tucker):
        return unfold(Tucker(term.core, [first, *rest]).to_dense(), mode)
    factors = [first, *rest]
    factors.append(factors.pop(mode))  # the long mode last, where it meets a matrix product
    return CP(term.weights, factors).to_dense().reshape(-1, len(factors[-1])).T


def _contract_sum(terms: list[Change], mode: int, bases: list[Floats]) -> Array:
    return sum(_contract(term, mode, bases) for term in terms)


def _dense(term: Change) -> Floats:
    return term if isinstance(term, np.ndarray) else term.to_dense()


def _galerkin(terms: list[Change], bases: list[Floats]) -> Floats:
    """The core of the projection of the sum of `terms` on `bases`."""
    product = _contract_sum(terms, 0, bases)
    return (bases[0].T @ product).reshape([basis.shape[1] for basis in bases])


def norm2(term: Change) -> float:
    if isinstance(term, CP):
        return abs(float(term.weights @ math.prod(f.T @ f for f in term.factors) @ term.weights))
    if isinstance(term, Sparse):
        return term.norm2
    values = term.core if isinstance(term, Tucker) else term  # its factors are orthonormal
    return float(np.vdot(values, values))


def _leading(matrix: Any, count: int) -> Floats:
    """The leading left singular vectors of an array, a sparse array or a linear operator."""
    height, width = matrix.shape
    if min(height, width) > 4 * count + 100 or not isinstance(matrix, np.ndarray):
        if min(height, width) > count + 1:
            try:
                return svds(matrix, count, rng=0, return_singular_vectors="u")[0][:, ::-1]
            except ArpackError:  # as on a zero matrix; the rounds that follow refine this sketch
                noise = np.random.default_rng(0).standard_normal((width, count + 8))
                return _leading(matrix @ noise, count)
        matrix = matrix @ np.eye(width) if width < height else (matrix.T @ np.eye(height)).T
    return small.svd(matrix)[0][:, :count]


def _join(basis: Floats, block: Floats, floor: float) -> Floats:
    """`basis`, and the directions in which `block` leaves its span by more than `floor`."""
    for threshold in (floor, 0.5):  # the second pass restores orthogonality
        vectors, strengths, _ = small.svd(block - basis @ (basis.T @ block))
        block = vectors[:, strengths > threshold]
    return np.hstack([basis, block])


def _hooi(terms: list[Change], bases: list[Floats], tolerance: float) -> Tucker:
    """Alternating least squares from `bases`, until a round gains under `tolerance`."""
    before = 0.0
    for _ in range(100):
        for mode, basis in enumerate(bases):
            product = _contract_sum(terms, mode, bases)
            bases[mode] = _leading(product, basis.shape[1])
        core = (product.T @ bases[-1]).reshape([basis.shape[1] for basis in bases])
        if (captured := norm2(core)) <= before * (1 + tolerance):
            break
        before = captured
    return Tucker(core, bases)


def truncate(tensor: Floats, ranks: tuple[int, ...]) -> Tucker:
    """Equations 2.9 and 3.18: the best model of a dense K, by SVD or by HOSVD and then HOOI."""
    core, bases = tensor, []
    for mode, rank in enumerate(ranks):
        bases.append(_leading(unfold(core, mode), rank))
        core = mode_dot(core, bases[-1].T, mode)
    if tensor.ndim == 2 or core.size in (0, tensor.size):
        return Tucker(core, bases)
    return _hooi([tensor], bases, 1e-13)


def _truncate_within(terms: list[Change], bases: list[Floats], ranks: tuple[int, ...]) -> Tucker:
    core, turns = truncate(_galerkin(terms, bases), ranks)
    return Tucker(core, [basis @ turn for basis, turn in zip(bases, turns, strict=True)])


def _own_directions(change: Change, mode: int, count: int) -> Floats:
    """The leading directions of `change` along `mode`; for a sum of terms, roughly."""
    if isinstance(change, Sparse):
        return _leading(change.unfolded(mode), count)
    if isinstance(change, np.ndarray):
        return _leading(unfold(change, mode), count)
    factor = change.factors[mode]
    if isinstance(change, Tucker):
        return factor @ _leading(unfold(change.core, mode), count)
    sizes = math.prod(np.linalg.norm(f, axis=0) for f in change.factors if f is not factor)
    return _leading(factor * change.weights * sizes, count)


def brand(model: Tucker, change: Change, ranks: tuple[int, ...]) -> Tucker:
    """Equations 2.4 to 2.9 and 3.15 to 3.19: the truncation of model + change."""
    terms: list[Change] = [model, change]
    if isinstance(change, np.ndarray):
        return truncate(_dense(model) + change, ranks)
    if len(ranks) == 2:

        def times(mode: int) -> Callable[[Floats], Floats]:
            return lambda x: _contract_sum(terms, mode, [x.reshape(len(x), -1)] * 2)

        shape = tuple(map(len, model.factors))
        operator = LinearOperator(shape, times(0), times(1), times(0), float, times(1))
        left = _leading(operator, ranks[0])
        return _hooi(terms, [left, _leading(times(1)(left), ranks[1])], 1e-9)
    own = (_own_directions(change, mode, rank + 2) for mode, rank in enumerate(ranks))
    bases = [_join(*pair, NO_OVERLAP) for pair in zip(model.factors, own, strict=True)]
    return _hooi(terms, _truncate_within(terms, bases, ranks).factors, 1e-7)


def basis_update_and_galerkin(model: Tucker, change: Change, ranks: tuple[int, ...]) -> Tucker:
    """Ceruti, Kusch and Lubich: extend each basis by its K-step, project on those, and truncate."""
    old, floor = model.factors, NO_OVERLAP * math.sqrt(norm2(change))
    bases = []
    for mode, basis in enumerate(old):
        k_step = _contract(change, mode, old)
        if len(old) > 2:  # the other modes move within the row space of the core
            k_step = k_step @ small.svd(unfold(model.core, mode))[2].T
        bases.append(_join(basis, k_step, floor))
    return _truncate_within([model, change], bases, ranks)


def euler_step(model: Tucker, change: Change, ranks: tuple[int, ...]) -> Tucker:
    """Koch and Lubich: dS = dA x U', and dU = (I - U U') [dA x the other U'] pinv(S) by mode."""
    old = model.factors
    moved, factors = model.core + _galerkin([change], old), []
    for mode, basis in enumerate(old):
        product = _contract(change, mode, old)
        left, values, right = small.svd(unfold(model.core, mode))
        inverse = right.T / values @ left.T
        factor, triangle = np.linalg.qr(basis + (product - basis @ (basis.T @ product)) @ inverse)
        moved = mode_dot(moved, triangle, mode)
        factors.append(factor)
    return Tucker(moved, factors)


def _has_tangent_space(model: Tucker, change: Change, ranks: tuple[int, ...]) -> bool:
    """Whether the model has full rank at the scale of `change`, as Koch and Lubich assume."""
    sizes, floor = [len(factor) for factor in model.factors], SINGULAR * math.sqrt(norm2(change))
    for mode, (size, rank) in enumerate(zip(sizes, ranks, strict=True)):
        found = np.count_nonzero(small.svd(unfold(model.core, mode))[1] > floor)
        if found < max(min(rank, size, math.prod(sizes) // size), model.core.shape[mode]):
            return False
    return True


def _distance(model: Tucker, change: Change, new: Tucker) -> float:
    """An upper bound on ||model + change - new||, from norms and inner products if K is large."""
    if isinstance(change, np.ndarray):
        return float(np.linalg.norm(_dense(model) + change - _dense(new)))
    squares = norm2(model) + norm2(change) + norm2(new)
    inner = np.vdot(model.core, _galerkin([change], model.factors)) if model.core.size else 0.0
    inner -= np.vdot(new.core, _galerkin([model, change], new.factors))
    return math.sqrt(max(squares + 2 * inner, 0.0) + 1e-13 * squares)


def step(
    method: int, model: Tucker, change: Change, rows: list[Integers], ranks: tuple[int, ...]
) -> tuple[Tucker, float]:
    """The new model, and the norm of what it leaves out of model + change.

    In each mode, the change's indices are the `rows` of the model. Equations 2.5 and 2.6 come
    first: each mode is reduced to an orthonormal Q that spans both, so that K is small.
    """
    lifts: list[tuple[Integers, Any, Floats]] = []
    olds, news = [], []
    for mode, (factor, own) in enumerate(zip(model.factors, rows, strict=True)):
        if isinstance(change, CP | Tucker):
            both = np.pad(factor, [(0, 0), (0, change.factors[mode].shape[1])])
            both[own, factor.shape[1] :] = change.factors[mode]
            q, r = np.linalg.qr(both)
            old, new = np.hsplit(r, [factor.shape[1]])
            lifts.append((own[:0], slice(None), q))
            news.append(new)
        else:  # Q is the identity on the change's own rows
            others = np.delete(np.arange(len(factor)), own)
            q, r = np.linalg.qr(factor[others])
            old = np.vstack([factor[own], r])
            lifts.append((own, others, q))
        olds.append(old)
    shape = tuple(map(len, olds))
    if isinstance(change, np.ndarray):
        change = np.pad(change, [(0, n - m) for n, m in zip(shape, change.shape, strict=True)])
    elif isinstance(change, Sparse):
        change = Sparse(change.coords, change.values, shape)
    else:
        change = change._replace(factors=news)
    if math.prod(shape) <= _DIRECT:
        change = _dense(change)

    reduced = Tucker(model.core, olds)
    rule = brand
    if method != at.BRAND and _has_tangent_space(model, change, ranks):
        rule = basis_update_and_galerkin if method == at.BUG else euler_step
    result = rule(reduced, change, ranks)
    factors = []
    for (own, rest, q), turn, before in zip(lifts, result.factors, model.factors, strict=True):
        factors.append(np.empty((len(before), turn.shape[1])))
        factors[-1][own], factors[-1][rest] = turn[: len(own)], q @ turn[len(own) :]
    return Tucker(result.core, factors), _distance(reduced, change, result)
