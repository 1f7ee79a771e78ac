"""Weighted samples of a tensor's cells, and the estimates of the loss that they give.

The strategies are those of Kolda and Hong, "Stochastic Gradients for Large-Scale Tensor
Decomposition" (2020). Everything here runs on the arrays of any engine.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, namespace
from thinstream.gcp import cells
from thinstream.gcp.engine import Engine
from thinstream.gcp.losses import Loss
from thinstream.gcp.tensors import Sparse, Tensor, density


class Sample(NamedTuple):
    """sum(weights * f(x, m)) estimates the loss, less f(0, m) for the first `twice` cells.

    Semi-stratified sampling takes every uniform cell for a zero, so it has counted those already.
    """

    coords: Array
    x: Array
    weights: Array
    twice: int


class Sampler:
    """Draws from one tensor, which it puts on the engine together with an index of its cells."""

    def __init__(self, engine: Engine, tensor: Tensor, strategy: str | None) -> None:
        self.engine, self.order = engine, len(tensor.shape)
        self.strategy = strategy or ("uniform" if density(tensor) > 0.25 else "stratified")
        self.cells, self.masked = float(math.prod(tensor.shape)), len(tensor.missing) > 0
        coords, values, self.nnz = tensor.missing[:0], tensor.values, 0
        if listed := isinstance(tensor, Sparse) or self.strategy != "uniform":
            _, values, coords, missing, _ = tensor.sparse()
            self.nnz = len(values)
            if self.masked:
                coords = np.concatenate([coords, missing])
                values = np.concatenate([values, np.full(len(missing), np.nan)])
        elif self.masked:
            values = values.copy()
            values[tuple(tensor.missing.T)] = np.nan
        arrays = coords, values.reshape(-1), np.array(tensor.shape, np.int64)
        known, *others = map(engine.put, arrays)
        blind = self.strategy == "semi-stratified" and not self.masked
        table = engine.index(known[:0, :] if blind else known) if listed else None
        self.source = engine.put(np.empty(0, np.int32)) if table is None else table, known, *others

    def draw(self, sizes: tuple[int, int], count: int, seed: int) -> Iterator[Sample]:
        """`count` samples, of about `sizes` nonzeros and zeros."""
        listed, uniform = min(sizes[0], self.nnz), sizes[1]
        if self.strategy == "uniform":
            listed, uniform = 0, sum(sizes)
        elif self.strategy == "stratified":  # draws that meet a nonzero are wasted: allow for them
            uniform = round(uniform / max(1 - self.nnz / self.cells, 0.25))
        size = listed + uniform
        batch = max(1, self.engine.batch // size)
        twice = listed if self.strategy == "semi-stratified" else 0
        for first in range(0, count, batch):
            steps = min(batch, count - first)
            ahead = cells.advanced(seed, first * size * self.order)
            coords, x = self.engine.draw(self.source, self.nnz, listed, size, steps, ahead)
            x, weights = self._weigh(x, listed)
            for step in range(steps):
                yield Sample(coords[step, ...], x[step, ...], weights[step, ...], twice)

    def _weigh(self, x: Array, listed: int) -> tuple[Array, Array]:
        """A cell weighs the number of cells that it stands for. NaN marks a missing one."""
        xp, found = namespace(x), x[:, listed:]
        weights = xp.full_like(x, self.cells / found.shape[1])
        if listed:
            weights[:, :listed] = self.nnz / listed
        if self.strategy == "stratified":
            weights[:, listed:] = xp.where(found == 0, weights[:, listed:], 0.0)
        if self.masked:
            weights, x = xp.where(xp.isnan(x), 0.0, weights), xp.where(xp.isnan(x), 1.0, x)
        if self.strategy == "semi-stratified":
            x[:, listed:] = 0.0
        return x, weights


def sampled_gradient(loss: Loss, eps: float, sample: Sample, m: Array) -> Array:
    """The estimate's derivative in each of the sample's model values."""
    xp, n = namespace(m), sample.twice
    if loss.nonnegative:
        m = xp.maximum(m, eps)
    y = sample.weights * loss.gradient(sample.x, m)
    if n:
        y[:n] -= sample.weights[:n] * loss.gradient(xp.zeros_like(m[:n]), m[:n])
    return y


def sampled_loss(loss: Loss, eps: float, sample: Sample, m: Array) -> Array:
    """The estimate. Below `eps`, where logarithms grow steep, the loss continues as its tangent."""
    xp, n = namespace(m), sample.twice
    safe = xp.maximum(m, eps) if loss.nonnegative else m
    terms = sample.weights * loss.value(sample.x, safe)
    if n:
        terms[:n] -= sample.weights[:n] * loss.value(xp.zeros_like(m[:n]), safe[:n])
    if loss.nonnegative:
        terms += sampled_gradient(loss, eps, sample, m) * (m - safe)
    return xp.sum(terms)
