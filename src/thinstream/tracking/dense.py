"""The sum of the dense and low-rank updates, as one Tucker tensor that is exact while it fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinstream.algebra import CP, small
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.products import mode_dot, unfold

_CHUNK = 1 << 21  # numbers held at once while evaluating cells


def pad(array: Floats, shape: tuple[int, ...]) -> Floats:
    """`array`, with zeros appended until it is at least `shape` along its first axes."""
    grown = (*map(max, shape, array.shape), *array.shape[len(shape) :])
    if grown == array.shape:
        return array
    out = np.zeros(grown, array.dtype)
    out[tuple(map(slice, array.shape))] = array
    return out


def renumber(array: Floats, axis: int, ids: Integers | None) -> Floats:
    """`array` with index i of `axis` moved to `ids[i]`."""
    if ids is None:
        return array
    ids = ids[: array.shape[axis]]
    shape = (*array.shape[:axis], ids.max(initial=-1) + 1, *array.shape[axis + 1 :])
    out = np.zeros(shape, array.dtype)
    np.add.at(out.swapaxes(0, axis), ids, array.swapaxes(0, axis))
    return out


def _extend(basis: Floats, block: Floats) -> Floats:
    """`basis` with the orthonormal columns appended that it needs to span `block`."""
    norms = np.linalg.norm(block, axis=0)
    rest = block[:, norms > 0] / norms[norms > 0]
    for threshold in (1e-13, 0.5):  # the second pass restores orthogonality
        vectors, strengths, _ = small.svd(rest - basis @ (basis.T @ rest))
        rest = vectors[:, strengths > threshold]
    return np.hstack([basis, rest]) if rest.size else basis


@dataclass(frozen=True)
class DensePart:
    """`core` times an orthonormal factor in each mode, where None stands for the identity.

    Rows are ids. With every factor None this is a plain dense block.
    """

    core: Floats
    factors: list[Floats | None]

    @classmethod
    def empty(cls, order: int) -> DensePart:
        return cls(np.zeros((0,) * order), [np.zeros((0, 0))] * order)

    @property
    def shape(self) -> tuple[int, ...]:
        pairs = zip(self.factors, self.core.shape, strict=True)
        return tuple(size if factor is None else len(factor) for factor, size in pairs)

    @property
    def nbytes(self) -> int:
        return self.core.nbytes + sum(f.nbytes for f in self.factors if f is not None)

    def scaled(self, factor: float) -> DensePart:
        return replace(self, core=self.core * factor)

    def _is_direct(self, mode: int, block: Floats | None) -> bool:
        """Whether the sum with a term that has this factor is best held without one."""
        factor = self.factors[mode]
        if factor is None or block is None:
            return True
        return 2 * (factor.shape[1] + block.shape[1]) > max(len(factor), len(block))

    def nbytes_with(self, term: DensePart) -> int:
        """The size of the core of the sum."""
        return 8 * math.prod(
            max(self.shape[mode], term.shape[mode])
            if self._is_direct(mode, block)
            else self.core.shape[mode] + term.core.shape[mode]
            for mode, block in enumerate(term.factors)
        )

    def plus(self, term: CP | DensePart) -> DensePart:
        """Add a term exactly, extending each factor as far as that needs. Its core is used up."""
        core, factors = self.core, list(self.factors)
        blocks: list[Any] = list(term.factors)
        for mode, (factor, block) in enumerate(zip(factors, blocks, strict=True)):
            if factor is not None and self._is_direct(mode, block):
                core, factors[mode] = mode_dot(core, factor, mode), None
            elif factor is not None:
                block = pad(block, (len(factor),))
                factors[mode] = factor = _extend(pad(factor, (len(block),)), block)
                blocks[mode] = factor.T @ block
        if isinstance(term, CP):
            added = CP(term.weights, blocks).to_dense()
        else:
            added = term.core
            for mode, block in enumerate(blocks):
                added = added if block is None else mode_dot(added, block, mode)
        added = pad(added, core.shape)
        added[tuple(map(slice, core.shape))] += core
        return DensePart(added, factors)

    def renumbered(self, ids: list[Integers | None]) -> DensePart:
        core, factors = self.core, list(self.factors)
        for mode, (factor, new) in enumerate(zip(factors, ids, strict=True)):
            if factor is None:
                core = renumber(core, mode, new)
            else:
                factors[mode] = renumber(factor, 0, new)
        return DensePart(core, factors)

    def without(self, mode: int, ids: Integers) -> DensePart:
        """Set the slices with these ids to zero."""
        ids, factor = ids[ids < self.shape[mode]], self.factors[mode]
        if factor is None:
            core = self.core.copy()
            np.moveaxis(core, mode, 0)[ids] = 0
            return replace(self, core=core)
        factor = factor.copy()
        factor[ids] = 0
        basis, triangle = np.linalg.qr(factor)
        factors = [basis if axis == mode else other for axis, other in enumerate(self.factors)]
        return DensePart(mode_dot(self.core, triangle, mode), factors)

    def truncated(self, budget: int) -> tuple[DensePart, float]:
        """The leading directions that fit in `budget` bytes, and the norm of the rest."""
        order = self.core.ndim
        rank = max(1, min(budget // (16 * sum(self.shape)), int((budget / 16) ** (1 / order))))
        rng = np.random.default_rng(0)
        core, factors = self.core, list(self.factors)
        for mode, factor in enumerate(self.factors):
            if core.shape[mode] > rank:
                matrix = unfold(core, mode)
                basis = rng.standard_normal((len(matrix), rank))
                for _ in range(3):
                    basis = np.linalg.qr(matrix @ np.linalg.qr(matrix.T @ basis).Q).Q
                core = mode_dot(core, basis.T, mode)
                factors[mode] = basis if factor is None else factor @ basis
        before = float(np.vdot(self.core, self.core))
        lost2 = max(before - float(np.vdot(core, core)), 0.0) + 1e-14 * before
        return DensePart(core, factors), math.sqrt(lost2)

    def at(self, coords: list[Integers]) -> Floats:
        """The values at cells given as one array of ids a mode; 0 beyond the shape."""
        out = np.zeros(len(coords[0]))
        bounds = [ids < size for ids, size in zip(coords, self.shape, strict=True)]
        inside = np.flatnonzero(np.logical_and.reduce(bounds))
        if not (len(inside) and self.core.size):
            return out
        core, factors = self.core, list(self.factors)
        if factors[0] is not None and len(inside) > len(factors[0]):
            core, factors[0] = mode_dot(core, factors[0], 0), None
        direct = [mode for mode, factor in enumerate(factors) if factor is None]
        core = np.moveaxis(core, direct, range(len(direct)))
        step = max(1, _CHUNK // math.prod(core.shape[max(len(direct), 1) :]))
        for start in range(0, len(inside), step):
            cells = inside[start : start + step]
            values: Any = core[tuple(coords[mode][cells] for mode in direct)] if direct else None
            for ids, factor in zip(coords, factors, strict=True):
                if factor is None:
                    continue
                if values is None:
                    values = np.tensordot(factor[ids[cells]], core, 1)
                else:
                    values = np.einsum("ea,ea...->e...", factor[ids[cells]], values)
            out[cells] = values
        return out
