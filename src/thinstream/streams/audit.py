"""The error of a CP model over all its slices, which the model itself does not keep."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import Events
from thinstream.algebra.arrays import Floats

Cells = tuple[NDArray[Any], NDArray[Any]]  # (n, order) ids and their values

_BLOCK_ROWS = 1 << 17
_MOST_BYTES = 32 << 20
_STEP = 2048  # cells at a time, so that their rows of the factors stay in the cache
_MOST_VISITED = 250_000_000
_MODELS_THE_MEAN = ("gaussian", "poisson", "huber", "beta", "gamma")
_CHANCES: dict[str, Callable[[Floats], Floats]] = {
    "bernoulli": lambda odds: odds / (1 + odds),
    "bernoulli-logit": lambda logit: (1 + np.tanh(logit / 2)) / 2,
}


class Audit:
    """Keeps the cells of the latest slices, as many as fit, to set them beside the final model."""

    def __init__(self, first: int) -> None:
        self.first = first  # the earliest slice whose cells are all here
        # A cell's ids end with its slice, and then with 1 if the model has forgotten one of them.
        self._blocks: list[Cells] = []
        self._held: list[tuple[int, Events]] = []
        self._end = first

    def record(self, start: int, slices: list[tuple[int, Events]]) -> None:
        """Note the model's slices from number `start`, in place of any noted before."""
        if start < self._end:
            self._pack()
            earlier = [(c[c[:, -2] < start], v[c[:, -2] < start]) for c, v in self._blocks]
            self._blocks = [block for block in earlier if len(block[1])]
        self.first, self._end = min(self.first, start), slices[-1][0] + 1 if slices else start
        self._held += slices
        if len(self._held) > 1000 or sum(len(each) for _, each in self._held) >= _BLOCK_ROWS:
            self._pack()

    def forget(self, mode: int, ids: NDArray[Any]) -> None:
        self._pack()
        for coords, _ in self._blocks:
            coords[np.isin(coords[:, mode], ids), -1] = 1

    def _pack(self) -> None:
        if not self._held:
            return
        numbers, slices = zip(*self._held, strict=True)
        times = np.repeat(numbers, list(map(len, slices)))
        coords = np.column_stack([np.concatenate([each.coords for each in slices]), times])
        given = [np.ones(len(each)) if each.values is None else each.values for each in slices]
        coords, values = summed(coords, np.concatenate(given))
        block = np.zeros((len(coords), coords.shape[1] + 1), np.min_scalar_type(coords.max()))
        block[:, :-1] = coords
        small = np.clip(values, 0, 255).astype(np.uint8)
        self._blocks.append((block, small if (small == values).all() else values))
        self._held = []
        while self._blocks[1:] and sum(c.nbytes + v.nbytes for c, v in self._blocks) > _MOST_BYTES:
            self.first = max(self.first, int(self._blocks.pop(0)[0][:, -2].max()) + 1)

    def to_state(self) -> dict[str, Any]:
        held = [[number, events.coords, events.values] for number, events in self._held]
        return {"first": self.first, "end": self._end, "blocks": self._blocks, "held": held}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        audit = cls(int(state["first"]))
        audit._end, audit._blocks = (
            state["end"],
            [(c.copy(), v) for c, v in state["blocks"] if len(v)],
        )
        audit._held = [(number, Events(coords, values)) for number, coords, values in state["held"]]
        return audit

    def relative_error(self, model: Any) -> list[Any]:
        """||X - E[X]|| / ||X|| over the latest slices, whether it is exact, and how many they are.

        Last comes the error that Poisson noise would leave under the true rates, or None.
        Where E[X] is a chance, every cell has to be visited. If they are too many, counting the
        empty ones at their odds gives an upper bound. Other losses have no figure.
        """
        weights, factors = model.result()
        self._pack()
        count = min(len(factors[-1]), len(model) - self.first)
        factors = [factors[0] * weights, *factors[1:-1], factors[-1][len(factors[-1]) - count :]]
        name = model.loss.name.partition(":")[0]
        chance = _CHANCES.get(name)
        visit = chance is not None and math.prod(map(len, factors)) <= _MOST_VISITED
        if not count or not (visit or name in (*_MODELS_THE_MEAN, "bernoulli")):
            return [None, False, 0, None]
        if chance and visit:
            misfit = _squares_of_all_cells(factors, chance)
        else:
            misfit = float(np.prod([factor.T @ factor for factor in factors], axis=0).sum())
        energy = total = 0.0
        # So far that is the misfit of a tensor of zeros. Each cell of the data corrects its term.
        for coords, values in self._cells(len(model) - count):
            *ids, forgotten = coords.T
            m = _products(factors, ids).sum(axis=1)
            x, mean = (np.ones(len(m)), chance(m)) if chance else (values, m)
            terms = (x - mean) ** 2 - (mean if visit else m) ** 2
            misfit += float(np.where(forgotten, x**2, terms).sum())
            energy, total = energy + float(x @ x), total + float(x.sum())
        error = math.sqrt(max(misfit, 0) / energy) if energy else 0.0
        noise = math.sqrt(total / energy) if name == "poisson" and 0 < total <= energy else None
        return [error, visit or not chance, count, noise]

    def _cells(self, first: int) -> Iterator[Cells]:
        """The cells of the slices from number `first`, which becomes 0, a few at a time."""
        self._pack()
        for coords, values in self._blocks:
            kept = coords[:, -2] >= first
            coords, values = coords[kept].astype(np.intp), values[kept].astype(float)
            coords[:, -2] -= first
            for start in range(0, len(values), _STEP):
                yield coords[start : start + _STEP], values[start : start + _STEP]


def summed(coords: NDArray[Any], values: NDArray[np.float64]) -> Cells:
    """Each cell once, so that a long slice takes the memory of its cells and not of its rows."""
    sizes = [int(ids.max()) + 1 for ids in coords.T]
    fits = math.prod(sizes) < 2**63
    keys = np.ravel_multi_index(tuple(coords.T), sizes)[np.newaxis] if fits else coords.T
    order = np.argsort(keys[0]) if fits else np.lexsort(keys)
    starts = np.flatnonzero(np.append(True, np.diff(keys.take(order, axis=1)).any(axis=0)))
    return coords.take(order[starts], axis=0), np.add.reduceat(values[order], starts)


def _products(factors: list[Floats], ids: Any) -> Floats:
    """Each component's value at each cell, where `ids` has a row for each factor."""
    first, *others = (
        factor.take(row, 0, mode="clip") for factor, row in zip(factors, ids, strict=True)
    )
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
