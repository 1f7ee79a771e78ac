"""Lists of factor matrices: their products with tensors, and the stacked form that kernels take."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import mpi
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import padded_zeros
from thinstream.algebra.results import CP
from thinstream.gcp import kernels, passes
from thinstream.gcp.tensors import Dense, Shape, Tensor

Factors = list[NDArray[Any]]


class Stacked:
    """Factors in one matrix, `rows`, with mode k from row `starts[k]`. Spare rows are zero.

    `origins` is the same as a tuple, and without the end of the last mode, for the kernels.
    """

    def __init__(self, shape: Shape, rank: int, room: Shape | None = None) -> None:
        self.shape, self.rank = shape, rank
        bounds = tuple(accumulate(room or shape, initial=0))
        self.starts, self.origins = np.array(bounds, np.int64), bounds[:-1]
        self.rows = padded_zeros(bounds[-1], rank)

    @classmethod
    def of(cls, factors: Sequence[Floats]) -> Stacked:
        stacked = cls(shape_of(factors), factors[0].shape[1])
        stacked.fill(factors)
        return stacked

    def views(self) -> Factors:
        return [
            self.rows[start : start + size, : self.rank]
            for start, size in zip(self.origins, self.shape, strict=True)
        ]

    def fill(self, factors: Sequence[Floats]) -> None:
        for view, factor in zip(self.views(), factors, strict=True):
            view[: len(factor)] = factor

    def take(self, mode: int, ids: Integers | slice) -> Floats:
        if isinstance(ids, slice):
            return self.views()[mode][ids]
        part = np.empty((len(ids), self.rank))
        kernels.copy_rows(self.rows, self.starts[mode], ids, part, False)
        return part

    def put(self, mode: int, ids: Integers, part: Floats) -> None:
        kernels.copy_rows(self.rows, self.starts[mode], ids, part, True)

    def grown(self, shape: Shape) -> Stacked:
        """With zero rows added to reach `shape`, at an amortised cost per added row."""
        sizes = list(zip(shape, np.diff(self.starts).tolist(), strict=True))
        if all(size <= room for size, room in sizes):
            self.shape = shape
            return self
        larger = Stacked(
            shape,
            self.rank,
            tuple(max(n, room * 3 // 2) if n > room else room for n, room in sizes),
        )
        larger.fill(self.views())
        return larger


def shape_of(factors: Sequence[Floats]) -> Shape:
    return tuple(map(len, factors))


def product(arrays: Sequence[Floats], skip: int | None = None) -> Floats:
    """The elementwise product of all `arrays` but number `skip`."""
    kept = [array for k, array in enumerate(arrays) if k != skip]
    return reduce(np.multiply, kept if len(kept) > 1 else [np.ones(arrays[0].shape), *kept])


def khatri_rao(factors: Sequence[Floats], rank: int) -> Floats:
    """A row per cell of these modes, in C order."""
    rows = factors[0] if factors else np.ones((1, rank))
    for factor in factors[1:]:
        rows = (rows[:, np.newaxis, :] * factor).reshape(-1, rank)
    return rows


@lru_cache
def _halfway(shape: Shape) -> int:
    """The split of the modes that makes the two Khatri-Rao products smallest."""
    return min(range(1, len(shape) + 1), key=lambda k: math.prod(shape[:k]) + math.prod(shape[k:]))


def reconstruct(factors: Sequence[Floats]) -> Floats:
    shape, rank = shape_of(factors), factors[0].shape[1]
    k = _halfway(shape)
    return (khatri_rao(factors[:k], rank) @ khatri_rao(factors[k:], rank).T).reshape(shape)


def cell_products(factors: Sequence[Floats], coords: Integers) -> Floats:
    """(n, rank): each component's value at each cell."""
    return product([factor[ids] for factor, ids in zip(factors, coords.T, strict=True)])


def values_at(factors: Sequence[Floats], coords: Integers) -> Floats:
    stacked = Stacked.of(factors)
    return passes.model_values(stacked.rows, stacked.starts, coords)


def dense_mttkrps(
    values: Floats, factors: Sequence[Floats], modes: Iterable[int]
) -> Iterator[Floats]:
    """For ascending `modes`, the unfolding times the Khatri-Rao product of the other factors.

    One matrix product removes half of the modes and serves each of the rest, so all modes cost two
    passes over the tensor. The caller may replace each mode's factor as it comes.
    """
    shape, rank, k, side = values.shape, factors[0].shape[1], _halfway(values.shape), range(0)
    matrix = values.reshape(math.prod(shape[:k]), -1)
    for mode in modes:
        if mode not in side:
            side = range(k) if mode < k else range(k, len(shape))
            other = khatri_rao(factors[k:] if mode < k else factors[:k], rank)
            partial = (matrix if mode < k else matrix.T) @ other.astype(values.dtype, copy=False)
            partial = partial.astype(np.float64, copy=False)
        result = partial
        if mode > side.start:
            before = khatri_rao(factors[side.start : mode], rank)
            result = np.einsum("bir,br->ir", result.reshape(len(before), -1, rank), before)
        if mode + 1 < side.stop:
            after = khatri_rao(factors[mode + 1 : side.stop], rank)
            result = np.einsum("iar,ar->ir", result.reshape(-1, len(after), rank), after)
        yield result


def mttkrps(tensor: Tensor, factors: Sequence[Floats]) -> Iterator[Floats]:
    """Each mode's MTTKRP in turn. The caller may replace each mode's factor as it comes."""
    if isinstance(tensor, Dense):
        yield from dense_mttkrps(tensor.values, factors, range(len(factors)))
        return
    stacked = Stacked.of(factors)
    for mode, view in enumerate(stacked.views()):
        out, modes = padded_zeros(len(view), stacked.rank), range(mode, mode + 1)
        passes.mttkrp(stacked.rows, stacked.starts, tensor.coords, tensor.values, modes, out)
        yield mpi.summed(tensor.comm, out[:, : stacked.rank])
        if mode + 1 < len(factors):
            view[:] = factors[mode]


def column_norms(factor: Floats) -> Floats:
    return np.sqrt(np.einsum("ir,ir->r", factor, factor))


def _or_one(sizes: Floats) -> Floats:
    return np.where(sizes > 0, sizes, 1.0)


def unit_columns(factors: Sequence[Floats], by_sum: bool = False) -> tuple[Factors, Floats]:
    """`factors` with unit column norms (or sums), and the weights that make up for it."""
    sizes = [_or_one(a.sum(axis=0) if by_sum else column_norms(a)) for a in factors]
    return [a / size for a, size in zip(factors, sizes, strict=True)], product(sizes)


def weights_in_time(factors: Sequence[Floats], by_sum: bool = False) -> Factors:
    """The same model, with unit columns in every mode but the last."""
    spatial, weights = unit_columns(factors[:-1], by_sum)
    return [*spatial, factors[-1] * weights]


def canonical(factors: Sequence[Floats], single: bool) -> CP:
    """Unit columns, descending weights, and a positive sum in each column outside the last mode."""
    norms = [column_norms(factor) for factor in factors]
    signs = [np.where(np.ones(len(a)) @ a < 0, -1.0, 1.0) for a in factors[:-1]]
    signs.append(product([np.ones(len(norms[0])), *signs]))
    weights = product(norms)
    order = np.argsort(-weights, kind="stable")
    fits = weights.max() < np.finfo(np.float32).max
    dtype = np.float32 if single and fits else np.float64
    # One product sorts and scales the columns, in a third of the time of a take and a multiply.
    moves = (
        np.diag(sign / _or_one(norm))[:, order] for sign, norm in zip(signs, norms, strict=True)
    )
    scaled: Factors = [
        (a @ move).astype(dtype, copy=False) for a, move in zip(factors, moves, strict=True)
    ]
    return CP(weights[order].astype(dtype), scaled)


def eliminate(
    spatial: Factors, rows: Floats, keep: int, nonnegative: bool
) -> tuple[NDArray[np.bool], Floats]:
    """Drop, one by one, the component whose loss the others make up for best in least squares.

    `spatial` has unit columns. Return which `keep` components stay, and the square matrix that
    moves the others' share of `rows` to them.
    """
    mapping = np.eye(rows.shape[1])
    inverse = np.linalg.inv(product([a.T @ a for a in spatial]) + 1e-6 * mapping)
    kept = np.ones(len(mapping), bool)
    for _ in range(len(kept) - keep):
        alive = np.flatnonzero(kept)
        j = alive[np.argmin(column_norms(rows[:, alive]) ** 2 / inverse.diagonal()[alive])]
        direction = inverse[j] / inverse[j, j]
        rows = rows - np.outer(rows[:, j], direction)
        mapping -= np.outer(mapping[:, j], direction)
        inverse -= np.outer(inverse[j], direction)
        kept[j] = False
    return kept, np.maximum(mapping, 0) if nonnegative else mapping


def with_spares(rank: int) -> int:
    return rank + rank // 5 + 2


def pruned(factors: Factors, rank: int, nonnegative: bool) -> Factors:
    """The model of `rank` components that `eliminate` leaves."""
    *spatial, rows = weights_in_time(factors)
    kept, mapping = eliminate(spatial, rows, rank, nonnegative)
    return [factor.compress(kept, axis=1) for factor in (*spatial, rows @ mapping)]


def extended(factor: Floats, size: int) -> Floats:
    """`factor` with rows of zeros added, to `size` rows."""
    rows = np.zeros((size, factor.shape[1]))
    rows[: len(factor)] = factor
    return rows


def expand(factors: Sequence[Floats], used: Sequence[Integers], shape: Shape) -> Factors:
    """Undo `tensors.compact`: the unused ids get zero rows."""
    full = [np.zeros((size, factors[0].shape[1])) for size in shape]
    for whole, ids, factor in zip(full, used, factors, strict=True):
        whole[ids] = factor
    return full
