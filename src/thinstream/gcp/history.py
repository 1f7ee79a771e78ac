"""The history term, which keeps the factors near what they were for earlier slices."""

import math
from itertools import accumulate
from operator import mul

import numpy as np

from thinstream.algebra.arrays import Array, Floats, namespace
from thinstream.gcp.options import Adam


class Window:
    """Earlier temporal rows: the latest ones, or a uniform sample of all (a reservoir)."""

    def __init__(self, options: Adam, width: int, seed: int) -> None:
        self.options, self.seed = options, seed
        self.rows, self.times = np.zeros((options.window, width)), np.zeros(options.window)
        self.clock = np.zeros(1, np.int64)

    def add(self, row: Floats) -> None:
        now, size = int(self.clock[0]), len(self.rows)
        self.clock += 1
        if not size:
            return
        slot = now % size
        if now >= size and self.options.window_method == "reservoir":
            slot = int(np.random.default_rng([self.seed, now]).integers(now + 1))
        if slot < size:
            self.rows[slot, : len(row)], self.times[slot] = row, now

    def gram(self) -> Floats:
        """w sum_h theta^(t - h) s_h s_h'."""
        weights = self.options.window_penalty * self.options.window_decay ** (
            self.clock - self.times
        )
        return (self.rows.T * weights) @ self.rows


class History:
    """w sum_h theta^(t - h) ||[[B; s_h]] - [[A; s_h]]||^2, from rank x rank Gram matrices.

    `previous` is B, and `gram` the window's.
    """

    def __init__(self, previous: list[Array], gram: Array) -> None:
        self.previous, self.gram = previous, gram
        self.constant = namespace(gram).sum(math.prod((b.T @ b for b in previous), start=gram))

    def value(self, factors: list[Array]) -> Array:
        own, cross = (math.prod(grams, start=self.gram) for grams in self._grams(factors))
        return self.constant + namespace(self.gram).sum(own - 2 * cross)

    def gradients(self, factors: list[Array]) -> list[Array]:
        own, cross = (_without_each(grams, 2 * self.gram) for grams in self._grams(factors))
        return [
            a @ p - b @ q for a, p, b, q in zip(factors, own, self.previous, cross, strict=True)
        ]

    def _grams(self, factors: list[Array]) -> tuple[list[Array], list[Array]]:
        pairs = zip(factors, self.previous, strict=True)
        return [a.T @ a for a in factors], [b.T @ a for a, b in pairs]


def _without_each(terms: list[Array], start: Array) -> list[Array]:
    """For each of `terms`, `start` times all the others."""
    before, after = accumulate(terms[:-1], mul, initial=start), accumulate(terms[:0:-1], mul)
    *leading, last = before
    return [*map(mul, leading, reversed(list(after))), last]
