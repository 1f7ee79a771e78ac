"""The error of a CP model over all its slices, which the model itself does not keep."""

import math
from typing import IO, Any

import numpy as np

from thinstream.algebra import Events
from thinstream.streams.slices import summed

_BLOCK_ROWS = 1 << 17
_CACHED_VALUES = 1 << 16
_MODELS_THE_MEAN = ("gaussian", "poisson", "huber", "beta", "gamma")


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

        Under odds m, E[X] is m / (1 + m). The empty cells are too many to visit, and counting them
        at m gives an upper bound. Other losses whose m is not the mean have no figure.
        """
        name = model.loss.name.partition(":")[0]
        odds = name == "bernoulli"
        if name not in _MODELS_THE_MEAN and not odds:
            return None, False
        if self._held:
            self._write()
        weights, factors = model.result()
        factors = [factors[0] * weights, *factors[1:]]
        dropped = len(model) - len(factors[-1])
        misfit = float(np.prod([f.T @ f for f in factors], axis=0).sum())  # were X zero
        energy, step = 0.0, max(_CACHED_VALUES // len(weights), 1)
        self._file.seek(0)
        for _ in range(self._blocks):
            coords, values = np.load(self._file), np.load(self._file)
            if dropped:
                coords[:, -1] -= dropped
                coords, values = coords[coords[:, -1] >= 0], values[coords[:, -1] >= 0]
            m = np.empty(len(values))
            for start in range(0, len(m), step):
                cells = coords[start : start + step].T
                *rows, last = (f.take(ids, axis=0) for f, ids in zip(factors, cells, strict=True))
                m[start : start + step] = np.einsum(
                    "er,er->e", math.prod(rows[1:], start=rows[0]), last
                )
            x = np.ones(len(m)) if odds else values
            residual = x - (m / (1 + m) if odds else m)
            misfit += float(residual @ residual - m @ m)
            energy += float(x @ x)
        return (math.sqrt(max(misfit, 0) / energy) if energy else 0.0), not odds
