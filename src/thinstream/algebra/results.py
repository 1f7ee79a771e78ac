"""What `result()` returns. Each unpacks in the order that SciPy and TensorLy use."""

from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.products import mode_dot


class SVD(NamedTuple):
    """U diag(s) Vt, with `s` descending."""

    U: Floats
    s: Floats
    Vt: Floats

    def to_dense(self) -> Floats:
        return (self.U * self.s) @ self.Vt


class Tucker(NamedTuple):
    """`core` multiplied along each mode by that mode's factor."""

    core: Array
    factors: list[Array]

    def to_dense(self) -> Array:
        tensor = self.core
        for mode, factor in enumerate(self.factors):
            tensor = mode_dot(tensor, factor, mode)
        return tensor


class CP(NamedTuple):
    """The sum over r of `weights[r]` times the outer product of each factor's column r."""

    weights: Floats
    factors: list[Floats]

    def to_dense(self) -> Floats:
        *leading, last = self.factors
        rows = self.weights
        for factor in leading:
            rows = rows[..., np.newaxis, :] * factor
        return rows @ last.T
