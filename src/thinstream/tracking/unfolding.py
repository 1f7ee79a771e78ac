"""The unfolding of a projected tensor, which is formed a band at a time if it is large."""

import math
from collections.abc import Iterator
from typing import Protocol

from thinstream.algebra.arrays import Array, namespace

_LARGEST = 1 << 23  # numbers


class Contractible(Protocol):
    shape: list[int]
    norm2: float
    gross2: float  # what rounding errors are relative to
    size: int

    def energies(self, mode: int) -> Array: ...

    def contract(self, mode: int, bases: list[Array], band: slice | None = None) -> Array: ...


class Unfolding:
    """P, which has a row for each slot of `mode` and a column for each choice of other columns."""

    def __init__(self, data: Contractible, mode: int, bases: list[Array]) -> None:
        self.data, self.mode, self.bases = data, mode, list(bases)
        columns = math.prod(basis.shape[1] for axis, basis in enumerate(bases) if axis != mode)
        self._step = max(1, max(_LARGEST, 4 * data.size) // columns)
        self._whole = data.contract(mode, bases) if data.shape[mode] <= self._step else None

    def _bands(self) -> Iterator[tuple[slice, Array]]:
        size = self.data.shape[self.mode]
        if self._whole is not None:
            yield slice(0, size), self._whole
            return
        for start in range(0, size, self._step):
            band = slice(start, min(start + self._step, size))
            yield band, self.data.contract(self.mode, self.bases, band)

    def transposed_times(self, block: Array) -> Array:
        return sum(part.T @ block[band, :] for band, part in self._bands())

    def times(self, rows: Array) -> Array:
        return namespace(rows).concat([part @ rows for _, part in self._bands()])
