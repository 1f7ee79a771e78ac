"""The unfolding of a projected tensor, which is formed a band at a time if it is large."""

import math
from collections.abc import Callable
from typing import Protocol

from thinstream import threads
from thinstream.algebra.arrays import Array, Integers, namespace

_HELD = 1 << 23  # numbers


class Contractible(Protocol):
    shape: list[int]
    norm2: float
    gross2: float  # what rounding errors are relative to
    size: int

    def energies(self, mode: int) -> Array: ...

    def missed_cell(self, bases: list[Array]) -> Integers | None: ...

    def product(self, mode: int, basis: Array, out: Array) -> Array: ...

    def shares(self, mode: int, columns: int) -> list[list[slice]]: ...

    def unfolding(self, mode: int, bases: list[Array]) -> Callable[[slice], Array]: ...


class Unfolding:
    """P, which has a row for each slot of `mode` and a column for each choice of other columns.

    Unless P is small, forming a band again in the cache costs less than fetching it from memory.
    """

    def __init__(self, data: Contractible, mode: int, bases: list[Array]) -> None:
        columns = math.prod(basis.shape[1] for axis, basis in enumerate(bases) if axis != mode)
        self._form, self._shares = data.unfolding(mode, bases), data.shares(mode, columns)
        self._holds = data.shape[mode] * columns <= max(_HELD, 8 * data.size)
        self._held: dict[int, Array] = {}

    def _band(self, band: slice) -> Array:
        part = self._held.get(band.start)
        if part is None:
            part = self._form(band)
        if self._holds:
            self._held[band.start] = part
        return part

    def transposed_times(self, block: Array) -> Array:
        def total(bands: list[slice]) -> Array:
            return sum(self._band(band).T @ block[band, :] for band in bands)

        return sum(threads.each(total, self._shares))

    def times(self, rows: Array) -> Array:
        if len(self._shares) == len(self._shares[0]) == 1:
            return self._band(self._shares[0][0]) @ rows
        size, xp = self._shares[-1][-1].stop, namespace(rows)
        out = xp.empty((size, rows.shape[1]), dtype=rows.dtype, device=rows.device)

        def fill(bands: list[slice]) -> None:
            for band in bands:
                out[band, :] = self._band(band) @ rows

        threads.each(fill, self._shares)
        return out
