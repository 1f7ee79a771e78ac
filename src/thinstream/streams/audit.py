"""The error of a CP model over all its slices, which the model itself does not keep."""

import math
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from thinstream.algebra import Events
from thinstream.algebra.arrays import Floats
from thinstream.streams.slices import Cells, summed

_BLOCK_ROWS = 1 << 17
_STEP = 2048  # cells at a time, so that their rows of the factors stay in the cache
_MOST_VISITED = 250_000_000
_MODELS_THE_MEAN = ("gaussian", "poisson", "huber", "beta", "gamma")
_CHANCES: dict[str, Callable[[Floats], Floats]] = {
    "bernoulli": lambda odds: odds / (1 + odds),
    "bernoulli-logit": lambda logit: (1 + np.tanh(logit / 2)) / 2,
}


class Audit:
    """Writes each slice's cells to `file`, and sets them beside the final model."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._blocks = 0
        self._held: list[tuple[int, Events]] = []
        self._held_rows = 0

    def record(self, number: int, events: Events) -> None:
        """Note that the model's slice `number` was `events`."""
        if len(events):
            self._held.append((number, events))
            self._held_rows += len(events)
        if self._held_rows >= _BLOCK_ROWS:
            self._write()

    def _write(self) -> None:
        numbers, slices = zip(*self._held, strict=True)
        times = np.repeat(numbers, list(map(len, slices)))
        coords = np.column_stack([np.concatenate([each.coords for each in slices]), times])
        values = [np.ones(len(each)) if each.values is None else each.values for each in slices]
        for array in summed(coords, np.concatenate(values)):
            np.save(self._file, array)
        self._blocks, self._held, self._held_rows = self._blocks + 1, [], 0

    def relative_error(self, model: Any) -> tuple[float | None, bool]:
        """||X - E[X]|| / ||X|| over the slices that `model` has rows for, and whether it is exact.

        Where E[X] is a chance, every cell has to be visited. If they are too many, counting the
        empty ones at their odds gives an upper bound. Other losses have no figure.
        """
        weights, factors = model.result()
        factors = [factors[0] * weights, *factors[1:]]
        name = model.loss.name.partition(":")[0]
        chance = _CHANCES.get(name)
        visit = chance is not None and math.prod(map(len, factors)) <= _MOST_VISITED
        if not (visit or name in (*_MODELS_THE_MEAN, "bernoulli")):
            return None, False
        if chance and visit:
            misfit = _squares_of_all_cells(factors, chance)
        else:
            misfit = float(np.prod([factor.T @ factor for factor in factors], axis=0).sum())
        energy = 0.0
        # So far that is the misfit of a tensor of zeros. Each cell of the data corrects its term.
        for coords, values in self._cells(len(model) - len(factors[-1])):
            m = _products(factors, coords.T).sum(axis=1)
            x, mean = (np.ones(len(m)), chance(m)) if chance else (values, m)
            misfit += float(np.sum((x - mean) ** 2 - (mean if visit else m) ** 2))
            energy += float(x @ x)
        return (math.sqrt(max(misfit, 0) / energy) if energy else 0.0), visit or not chance

    def _cells(self, first: int) -> Iterator[Cells]:
        """The cells of the slices from number `first`, which becomes 0, a few at a time."""
        if self._held:
            self._write()
        self._file.seek(0)
        for _ in range(self._blocks):
            coords, values = np.load(self._file), np.load(self._file)
            if first:
                coords[:, -1] -= first
                coords, values = coords[coords[:, -1] >= 0], values[coords[:, -1] >= 0]
            for start in range(0, len(values), _STEP):
                yield coords[start : start + _STEP], values[start : start + _STEP]


def _products(factors: list[Floats], ids: Any) -> Floats:
    """Each component's value at each cell, where `ids` has a row for each factor."""
    first, *others = (factor.take(row, axis=0) for factor, row in zip(factors, ids, strict=True))
    for rows in others:
        first *= rows
    return first


def _squares_of_all_cells(factors: list[Floats], chance: Callable[[Floats], Floats]) -> float:
    *others, longest = sorted(factors, key=len)
    shape, step = tuple(map(len, others)), max(64 * _STEP // len(longest), 1)
    total, fibres = 0.0, math.prod(shape)
    for start in range(0, fibres, step):
        ids = np.unravel_index(np.arange(start, min(start + step, fibres)), shape)
        chances = chance(_products(others, ids) @ longest.T).ravel()
        total += float(chances @ chances)
    return total
