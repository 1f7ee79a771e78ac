"""Choosing each mode's factor from small samples of the transformed tensor.

A poor choice costs bytes and never accuracy: the error is measured afterwards on everything.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, Floats, to_host
from thinstream.algebra.products import unfold
from thinstream.compression.factors import Factor, Fixed, fixed_matrix, quantise_vectors, reflect
from thinstream.compression.layout import SHORT
from thinstream.compression.passes import like, multiply, sample_fibres
from thinstream.compression.quantiser import estimate_step

_DROPPED = 0.04  # of the squared error allowed, for each mode's trailing directions
_VECTOR_STEP = 2.0  # a vector of singular value s is rounded to this many core steps over s
_SHARP = 24.0  # log2(1 + _SHARP c^2) / 2 stands for the cost of a coefficient of c steps
_FEW = 16  # vectors found before it is known whether any will pay
_RUNG = 4  # 1, 4, 16... learned vectors are tried


class Choice(NamedTuple):
    factor: Factor
    matrix: Floats
    rank: int  # the leading rows that are worth computing


class _Spectrum:
    """A mode's leading directions, from a sample of its fibres."""

    def __init__(self, tensor: Array, mode: int, basis: Floats | None) -> None:
        size, total = tensor.shape[mode], math.prod(tensor.shape)
        values = min(total // (32 if mode == 0 else 256), 1 << 20)
        columns = sample_fibres(tensor, mode, max(4 * size, values // size, 256))
        self._basis, self._size = basis, size
        self._thin = columns.shape[1] < size  # then the fibres are smaller than their Gram matrix
        self._matrix = to_host(columns if self._thin else columns @ columns.T)
        self._most = min(columns.shape)
        cheap = size <= 40 or size**3 < total / 8 or basis is not None
        self._find(self._most if cheap else min(_FEW, self._most))

    def _find(self, count: int) -> None:
        if count == self._size:
            energies, vectors = np.linalg.eigh(self._matrix)
        else:
            subspace = np.sin(np.arange(self._size * count) ** 2.0).reshape(
                -1, count
            )  # as if random
            for _ in range(2):
                subspace = np.linalg.qr(self._times(subspace))[0]
            energies, vectors = np.linalg.eigh(subspace.T @ self._times(subspace))
            vectors = subspace @ vectors
        self.energies = np.maximum(energies[::-1], 0)
        self.vectors = (vectors if self._basis is None else self._basis @ vectors).T[::-1]

    def _times(self, vectors: Floats) -> Floats:
        """The Gram matrix times `vectors`."""
        return self._matrix @ (self._matrix.T @ vectors if self._thin else vectors)

    def complete(self) -> bool:
        """Find the remaining directions, if there are any."""
        missing = len(self.vectors) < self._most
        if missing:
            self._find(self._most)
        return missing

    def rank(self, matrix: Floats, allowed: float) -> int:
        """How many leading rows of `matrix` leave at most `allowed` to the rest."""
        rows = matrix if self._basis is None else matrix @ self._basis
        energies = np.abs(np.vecdot(self._times(rows.T).T, rows))
        return max(1, int(np.count_nonzero(np.cumsum(energies[::-1]) > allowed)))


def choose(
    tensor: Array, bases: list[Floats | None], allowed: float, largest_step: float, room: int
) -> list[Choice]:
    """A factor for each mode of `tensor`, which is to be coded to the squared error `allowed`.

    A mode with a basis holds coordinates in it, and is chosen for at its full length. It keeps a
    learned factor if a fixed one would spread the tensor over more than `room` values.
    """
    order = tensor.ndim
    sizes = [n if b is None else b.shape[0] for n, b in zip(tensor.shape, bases, strict=True)]
    spectra = [_Spectrum(tensor, mode, basis) for mode, basis in enumerate(bases)]
    sample = min(max(math.prod(tensor.shape) // 32, 4096), 1 << 17)
    matrices = [fixed_matrix(Fixed.COSINE, size) for size in sizes]
    for mode, spectrum in enumerate(spectra):
        if mode == 0 or sizes[mode] < SHORT:  # a first guess, against which the others are chosen
            matrices[mode] = Factor(Fixed.COSINE, _learn(spectrum, Fixed.COSINE, None)).matrix()

    # One pass over the tensor serves all the spatial modes, and a second serves time.
    rows, time_weights = _strata(sizes[0], max(6, round(sample ** (1 / order) / 4)))
    few = multiply(tensor, [like(tensor, matrices[0][rows]), *[None] * (order - 1)])
    crowded = any(basis is not None for basis in bases)
    crowded = (
        crowded and spectra[0].rank(matrices[0], _DROPPED * allowed) * math.prod(sizes[1:]) > room
    )
    choices = {}
    for mode in [*range(order - 1, 0, -1), 0]:
        source, given = (few, {0: time_weights}) if mode else (tensor, {})
        fibres, weights = _probe(source, mode, matrices, bases, given, sample)
        step = estimate_step(matrices[mode].astype(fibres.dtype) @ fibres, weights, allowed)
        step = min(step, largest_step)
        forced = crowded and bases[mode] is not None
        factor = _cheapest(fibres / step, weights, spectra[mode], step, forced)
        matrices[mode] = matrix = factor.matrix()
        rank = len(matrix)
        if len(factor.learned) or bases[mode] is not None or rank**2 < math.prod(tensor.shape) / 32:
            rank = spectra[mode].rank(
                matrix, _DROPPED * allowed
            )  # else it costs more than it saves
        choices[mode] = Choice(factor, matrix, min(rank, tensor.shape[mode]) if forced else rank)
    return [choices[mode] for mode in range(order)]


def spanning(basis: Floats, precision: float) -> Choice:
    """A learned factor whose leading rows hold all of `basis`, to the relative `precision`."""
    size, rank = basis.shape
    vectors = (basis.T @ fixed_matrix(Fixed.COSINE, size).T)[: size - 1]
    learned = np.zeros(vectors.shape, np.int64)
    quantise_vectors(vectors, np.full(rank, math.sqrt(size) / precision), learned)
    factor = Factor(Fixed.COSINE, learned)
    return Choice(factor, factor.matrix(), rank)


@lru_cache(maxsize=256)
def _strata(size: int, count: int) -> tuple[NDArray[np.intp], Floats]:
    """Up to `count` rows, closer at the start where the energy is, and how many each stands for."""
    count = min(count, size)
    edges = np.arange(count + 1) + np.rint((size - count) * np.linspace(0, 1, count + 1) ** 2.5)
    return ((edges[:-1] + edges[1:] - 1) // 2).astype(np.intp), np.diff(edges)


def _probe(
    tensor: Array,
    mode: int,
    matrices: list[Floats],
    bases: list[Floats | None],
    given: dict[int, Floats],
    sample: int,
) -> tuple[Floats, Floats]:
    """About `sample` values in fibres along `mode`, the other modes transformed, and their weights.

    The modes in `given` have been sampled already, with those weights.
    """
    weights = dict(given)
    reducers: list[Array | None] = [None] * tensor.ndim
    wanted = sample / len(matrices[mode]) / math.prod(map(len, given.values()))
    others = [k for k in range(tensor.ndim) if k != mode and k not in given]
    for done, k in enumerate(sorted(others, key=lambda k: len(matrices[k]))):
        count = max(2, round(wanted ** (1 / (len(others) - done))))
        rows, weights[k] = _strata(len(matrices[k]), count)
        reducer, basis = matrices[k][rows], bases[k]
        reducers[k] = like(tensor, reducer if basis is None else reducer @ basis)
        wanted /= len(rows)
    fibres, basis = to_host(unfold(multiply(tensor, reducers), mode)), bases[mode]
    product = np.ones(1)
    for k in sorted(weights):
        product = np.outer(product, weights[k]).ravel()
    return fibres if basis is None else basis.astype(fibres.dtype) @ fibres, product


def _bits(values: NDArray[np.number]) -> Floats:
    """About what each column costs, in bits and in error, when rounded to whole numbers."""
    return np.log2(1 + _SHARP * np.square(values, dtype=np.float32)).sum(axis=0) / 2


def _cheapest(
    fibres: Floats, weights: Floats, spectrum: _Spectrum, step: float, forced: bool
) -> Factor:
    """The factor that takes the fewest bits, its own included, for `fibres` in units of `step`."""
    size = len(fibres)
    kinds = list(Fixed) if size >= 8 else [Fixed.IDENTITY, Fixed.COSINE]
    single = fibres.dtype == np.float32
    turned = {k: fixed_matrix(k, size, single) @ fibres if k else fibres for k in kinds}
    costs = {kind: _bits(turned[kind]) @ weights for kind in kinds}
    fixed = min(kinds, key=costs.__getitem__)
    best, least = Factor(fixed, np.zeros((0, size), np.int64)), costs[fixed]
    if costs[Fixed.COSINE] < 1.15 * least:  # learned vectors tend to be global, as cosines are
        fixed = Fixed.COSINE

    if forced:
        return Factor(fixed, _learn(spectrum, fixed, step))

    rest: Floats = turned[fixed]
    settled, done = 0.0, 0
    learned = _learn(spectrum, fixed, step)
    while done < len(learned):
        count = min(max(1, (_RUNG - 1) * done), len(learned) - done)
        batch = learned[done : done + count, done:]
        rest = reflect(batch, rest)
        settled += _bits(rest[:count]) @ weights + _bits(batch).sum() + batch.size / 16
        rest, done = rest[count:], done + count
        cost = settled + _bits(rest) @ weights
        gaining = cost < 1.02 * least
        if cost < least:
            best, least = Factor(fixed, learned[:done]), cost
        if done == _FEW and gaining and spectrum.complete():
            return _cheapest(fibres, weights, spectrum, step, forced)
    return best


def _learn(spectrum: _Spectrum, fixed: Fixed, step: float | None) -> NDArray[np.int64]:
    """The leading vectors as integers, each as fine as its share of the core needs for `step`."""
    size = spectrum.vectors.shape[1]
    values = np.sqrt(spectrum.energies[: size - 1])
    gains = np.full(values.size, 2.0**30) if step is None else values / (_VECTOR_STEP * step)
    gains = np.minimum(gains[gains > 1], 2.0**45)
    vectors = spectrum.vectors[: gains.size] @ fixed_matrix(fixed, size).T
    learned = np.zeros(vectors.shape, np.int64)
    return learned[: quantise_vectors(vectors, gains, learned)]
