"""A linear sketch of a tensor in 80 kB, for estimating the norm of what is not stored.

This is TensorSketch (Pagh 2013). Each id has a bucket and a sign in each of five rows. A cell goes
to the sum of its ids' buckets with the product of their signs, so the sketch of an outer product
is a convolution, and a factored tensor is never expanded.
"""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from thinstream.algebra import CP, Tucker
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.compiling import kernel

ROWS = 5
WIDTH = 2048
# One 64-bit code serves all rows: each has 11 bits of bucket, then a sign bit.
_BITS = 12
_BUCKETS = sum((WIDTH - 1) << (_BITS * row) for row in range(ROWS))
_CHUNK = 1 << 20  # complex numbers held at once


@kernel(inline=True, inner=True)
def scramble(key: int) -> int:
    """60 well-mixed bits: the finaliser of SplitMix64."""
    bits = np.uint64(key) + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(4))  # type: ignore[return-value]


@kernel(inline=True, inner=True)
def _join(code: int, number: int, mode: int) -> int:
    """Add an id's buckets to those of `code`, and multiply the signs."""
    other = scramble(number * 64 + mode)
    return (((code & _BUCKETS) + (other & _BUCKETS)) & _BUCKETS) | ((code ^ other) & ~_BUCKETS)


@kernel(inline=True, inner=True)
def cell_code(coords: Array, event: int) -> int:
    """The buckets and signs of the cell `coords[event]`."""
    code = 0
    for mode in range(coords.shape[1]):
        code = _join(code, coords[event, mode], mode)
    return code


@kernel(inline=True, inner=True)
def deposit(counters: Array, code: int, value: float) -> None:
    for row in range(ROWS):
        bits = code >> (_BITS * row)
        counters[row, bits & (WIDTH - 1)] += value * (1 - 2 * ((bits >> (_BITS - 1)) & 1))


@kernel()
def _add_cells(counters: Array, coords: Array, values: Array) -> None:
    for event in range(len(coords)):
        deposit(counters, cell_code(coords, event), values[event])


@kernel()
def _add_fibres(counters: Array, coords: Array, fibres: Array) -> None:
    """Add the rows of `fibres`, whose ids in all modes but the last are the rows of `coords`."""
    for fibre in range(len(coords)):
        code = cell_code(coords, fibre)
        for number in range(fibres.shape[1]):
            deposit(counters, _join(code, number, coords.shape[1]), fibres[fibre, number])


@kernel()
def _add_columns(counters: Array, factor: Array, ids: Array, mode: int) -> None:
    """Sketch each column of `factor` on its own, into (columns, ROWS, WIDTH) `counters`."""
    for column in range(factor.shape[1]):
        own = counters[column]
        for row in range(len(ids)):
            deposit(own, _join(0, ids[row], mode), factor[row, column])


def _plain(array: Array, dtype: type) -> Array:
    return np.require(array, dtype, ["C", "W"])  # any other kind would compile a kernel again


def _spectra(factor: Floats, ids: Integers, mode: int) -> Array:
    counters = np.zeros((factor.shape[1], ROWS, WIDTH))
    _add_columns(counters, _plain(factor, float), _plain(ids, np.int64), mode)
    return np.fft.rfft(counters).reshape(len(counters), -1)


class Sketch:
    """Starts at zero. All sketches hash alike, so they can be added and compared.

    A norm is typically within 1% of the truth. An inner product is off by about 2% of the product
    of the two norms. The state is the one array `counters`.
    """

    def __init__(self, counters: Floats | None = None) -> None:
        self.counters = np.zeros((ROWS, WIDTH)) if counters is None else np.array(counters, float)
        if self.counters.shape != (ROWS, WIDTH):
            raise ValueError(f"a sketch has shape {(ROWS, WIDTH)}, not {self.counters.shape}")

    def add_cells(self, coords: Integers, values: Floats) -> Self:
        """Add `values` at the (n, order) ids `coords`. O(order) a cell."""
        _add_cells(self.counters, _plain(coords, np.int64), _plain(values, float))
        return self

    def add_block(self, block: Floats) -> Self:
        """Add a dense array, whose indices are its ids."""
        leading = np.argwhere(np.ones(block.shape[:-1], bool))
        fibres = block.reshape(len(leading), block.shape[-1])
        _add_fibres(self.counters, _plain(leading, np.int64), _plain(fibres, float))
        return self

    def add_factored(self, term: CP | Tucker, ids: Sequence[Integers] | None = None) -> Self:
        """Add a CP or Tucker tensor whose factor rows have these ids, by default 0, 1, 2...

        O(rows x rank + WIDTH x core).
        """
        if not term[0].size:
            return self
        ids = [np.arange(len(factor)) for factor in term.factors] if ids is None else ids
        modes = list(enumerate(zip(term.factors, ids, strict=True)))
        spectrum = np.zeros(ROWS * (WIDTH // 2 + 1), complex)
        if isinstance(term, CP):
            step = _CHUNK // len(spectrum)
            for start in range(0, len(term.weights), step):
                part = slice(start, start + step)
                product = math.prod(_spectra(f[:, part], own, mode) for mode, (f, own) in modes)
                spectrum += term.weights[part] @ product
        else:
            *others, last = (_spectra(factor, own, mode) for mode, (factor, own) in modes)
            step = max(1, _CHUNK // term.core[..., 0].size)
            for start in range(0, len(spectrum), step):
                part = slice(start, start + step)
                values = np.tensordot(term.core, last[:, part], 1)
                for spectra in reversed(others):
                    values = (values * spectra[:, part]).sum(axis=-2)
                spectrum[part] = values
        self.counters += np.fft.irfft(spectrum.reshape(ROWS, -1))
        return self

    def add(self, other: Sketch, factor: float = 1.0) -> Self:
        self.counters += factor * other.counters
        return self

    def scale(self, factor: float) -> Self:
        self.counters *= factor
        return self

    def inner(self, other: Sketch) -> float:
        """The two extreme rows are left out: one collision of heavy cells spoils a whole row."""
        return float(np.sort(np.vecdot(self.counters, other.counters))[1:-1].mean())

    def norm(self) -> float:
        return math.sqrt(self.inner(self))
