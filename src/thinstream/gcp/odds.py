"""Small Bernoulli slices in which ones are common: the multiplicative rule as one kernel.

On a few thousand cells NumPy's calls would cost ten times their arithmetic.
"""

import numpy as np

from thinstream.algebra.arrays import Floats, Integers
from thinstream.compiling import kernel
from thinstream.gcp.factors import Factors
from thinstream.gcp.kernels import TINY
from thinstream.gcp.multiplicative import CERTAIN, Multiplicative
from thinstream.gcp.solver import Problem
from thinstream.gcp.tensors import Shape, Tensor

_FLOOR = 3e-3  # of a column's mean: a 0 or a 1 says too little to rule an id out
_STEPS = 30
_ENOUGH = 5e-4  # the loss per one that a temporal step must gain to earn another


class DenseOdds(Multiplicative):
    name = "dense-odds"

    def __init__(self, problem: Problem, factors: Factors) -> None:
        super().__init__(problem, factors)
        self.grow(self.shape)

    def grow(self, shape: Shape) -> None:
        super().grow(shape)
        self.starts = np.cumsum([0, *shape])
        parts = self.spatial, self.above, self.below
        self.state = np.stack([np.concatenate(part) for part in parts])
        self.spatial, self.above, self.below = (np.split(a, self.starts[1:-1]) for a in self.state)
        self.products = np.empty((self.usual.size, np.prod(shape)))

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        values, row = x.dense().values * CERTAIN, np.empty(self.usual.size)
        if len(x.missing):
            values[tuple(x.missing.T)] = -1
        if not self.state[0, :, 0].all():
            self.start_new_rows()
        usual, flat = self.usual[0], values.reshape(-1)
        residual = _absorb(self.state, self.starts, usual, flat, decay, _FLOOR, self.products, row)
        return row, 2 * np.log(residual + 1e-3)


@kernel(inline=True, reorder=True)
def _components(a: Floats, starts: Integers, out: Floats) -> None:
    """out[r] = component r at every cell, in C order."""
    for r in range(len(out)):
        out[r, 0], size = 1.0, 1
        for k in range(len(starts) - 2, -1, -1):
            count = starts[k + 1] - starts[k]
            for i in range(count - 1, -1, -1):
                source, target, entry = out[r, :size], out[r, i * size :], a[starts[k] + i, r]
                for j in range(size):
                    target[j] = entry * source[j]
            size *= count


@kernel(inline=True, reorder=True)
def _parts(products: Floats, s: Floats, x: Floats, parts: Floats) -> None:
    """The rows of `parts` become the model, and the falling and rising parts of the gradient."""
    m, falling, rising = parts[0], parts[1], parts[2]
    for e in range(len(x)):
        m[e] = 1e-100
    for r in range(len(s)):
        component, size = products[r], s[r]
        for e in range(len(x)):
            m[e] += size * component[e]
    for e in range(len(x)):
        both = (x[e] >= 0) / (m[e] * (1 + m[e]))
        falling[e], rising[e] = both * x[e] * (1 + m[e]), both * m[e]


@kernel(inline=True, reorder=True)
def _marginals(terms: Floats, starts: Integers, out: Floats) -> None:
    """The sums of a flat tensor by each id of each mode. It overwrites `terms`."""
    size = len(terms)
    for k in range(len(starts) - 1):
        size //= starts[k + 1] - starts[k]
        for i in range(starts[k + 1] - starts[k]):
            block, total = terms[i * size :], 0.0
            for j in range(size):
                total += block[j]
            out[starts[k] + i] = total
            for j in range(size if i else 0):
                terms[j] += block[j]


@kernel(reorder=True)
def _absorb(
    state: Floats,
    starts: Integers,
    usual: Floats,
    x: Floats,
    decay: float,
    floor: float,
    products: Floats,
    row: Floats,
) -> float:
    """`Multiplicative.update` of the stacked factors and sums in `state`. Return the residual.

    `x` is flat, and negative where it is missing. O(cells rank steps).
    """
    a, above, below = state[0], state[1], state[2]
    rank, parts, sums = len(row), np.empty((4, len(x))), np.empty((2, len(a)))
    m, falling, rising, terms, ones = parts[0], parts[1], parts[2], parts[3], 0.0
    _components(a, starts, products)
    for e in range(len(x)):
        ones += x[e] > 0
    for r in range(rank):
        row[r] = usual[r]
    for step in range(_STEPS):
        _parts(products, row, x, parts)
        progress = 0.0
        for r in range(rank):
            component, down, up = products[r], 0.0, TINY
            for e in range(len(x)):
                down += component[e] * falling[e]
                up += component[e] * rising[e]
            ratio = down / up
            progress += row[r] * up * (ratio - 1) ** 2
            row[r] *= ratio * (min(np.sqrt(ratio), 1.5) if step else 1.0)  # over-relaxed
        if step and progress < _ENOUGH * ones:
            break
    _parts(products, row, x, parts)
    gap, whole, mean = 0.0, TINY, 0.0
    for e in range(len(x)):
        gap += abs(rising[e] - falling[e]) * m[e]
        whole += (rising[e] + falling[e]) * m[e]
    for r in range(rank):
        for j in range(2):
            component, part = products[r], parts[1 + j]
            for e in range(len(x)):
                terms[e] = component[e] * part[e]
            _marginals(terms, starts, sums[j])
        for k in range(len(starts) - 1):
            total = 0.0
            for i in range(starts[k], starts[k + 1]):
                kept = decay if sums[1, i] > 0 else 1.0
                above[i, r] = kept * above[i, r] + row[r] * sums[0, i]
                below[i, r] = kept * below[i, r] + row[r] * sums[1, i] / a[i, r]
                if below[i, r] > 0:
                    a[i, r] = above[i, r] / below[i, r]
                total += a[i, r]
            for i in range(starts[k], starts[k + 1]):
                a[i, r] = max(a[i, r], floor * total / (starts[k + 1] - starts[k]) + 1e-30)
        usual[r] = 0.8 * usual[r] + 0.2 * row[r]
        mean += usual[r] / rank
    for r in range(rank):
        usual[r] = max(usual[r], 0.01 * mean)
    return gap / whole
