"""The sum of the dense and low-rank updates, as one Tucker tensor that is exact while it fits."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from thinstream.algebra import CP, Tucker, small
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.products import mode_dot, unfold

_CHUNK = 1 << 21  # numbers held at once while evaluating cells


def pad(array: Floats, shape: tuple[int, ...]) -> Floats:
    """`array`, with zeros appended until it is at least `shape` along its first axes."""
    missing = [max(size - have, 0) for size, have in zip(shape, array.shape, strict=False)]
    if not any(missing):
        return array
    return np.pad(array, [(0, count) for count in missing] + [(0, 0)] * (array.ndim - len(shape)))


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
    def empty(cls, order: int) -> "DensePart":
        return cls(np.zeros((0,) * order), [np.zeros((0, 0))] * order)

    @property
    def shape(self) -> tuple[int, ...]:
        pairs = zip(self.factors, self.core.shape, strict=True)
        return tuple(size if factor is None else len(factor) for factor, size in pairs)

    @property
    def nbytes(self) -> int:
        return self.core.nbytes + sum(f.nbytes for f in self.factors if f is not None)

    def scaled(self, factor: float) -> "DensePart":
        return replace(self, core=self.core * factor)

    def plus_block(self, block: Floats) -> "DensePart":
        """Add a dense array, which leaves a dense block."""
        whole = self.core
        for mode, factor in enumerate(self.factors):
            whole = whole if factor is None else mode_dot(whole, factor, mode)
        whole = pad(whole, block.shape) + pad(block, whole.shape)
        return DensePart(whole, [None] * block.ndim)

    def plus(self, term: CP | Tucker) -> "DensePart":
        """Add a factored tensor exactly, extending each factor as far as that needs."""
        core, factors, coordinates = self.core, [], []
        for mode, (factor, block) in enumerate(zip(self.factors, term.factors, strict=True)):
            block = pad(block, (self.shape[mode],))
            if factor is not None:
                factor = pad(factor, (len(block),))
                if 2 * (factor.shape[1] + block.shape[1]) > len(block):
                    core, factor = mode_dot(core, factor, mode), None
                else:
                    factor = _extend(factor, block)
            factors.append(factor)
            coordinates.append(block if factor is None else factor.T @ block)
        added = term._replace(factors=coordinates).to_dense()
        added += pad(core, added.shape)
        return DensePart(added, factors)

    def without(self, mode: int, ids: Integers) -> "DensePart":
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

    def truncated(self, budget: int) -> tuple["DensePart", float]:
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

    def as_tucker(self) -> Tucker:
        pairs = zip(self.factors, self.core.shape, strict=True)
        return Tucker(self.core, [np.eye(size) if f is None else f for f, size in pairs])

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
