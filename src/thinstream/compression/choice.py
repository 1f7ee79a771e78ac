"""Choosing each mode's factor from small samples of the transformed tensor.

A poor choice costs bytes and never accuracy: the error is measured afterwards on everything.
"""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.algebra.products import unfold
from thinstream.algebra.small import svd
from thinstream.compiling import kernel
from thinstream.compression.factors import Factor, Fixed, fixed_matrix, quantise_vectors, reflect
from thinstream.compression.layout import SHORT
from thinstream.compression.passes import (
    each,
    leading_spans,
    like,
    multiply,
    project,
    sample_fibres,
)
from thinstream.compression.quantiser import estimate_step

_DROPPED = 0.04  # of the squared error allowed, for each mode's trailing directions
_VECTOR_STEP = 2.0  # a vector of singular value s is rounded to this many core steps over s
_SHARP = 24.0  # log2(1 + _SHARP c^2) / 2 stands for the cost of a coefficient of c steps
_FEW = 16  # vectors found before it is known whether any will pay
_FIRST_FIBRES = 128  # the fewest that those are found from
_MOST_FIBRES = 4096  # in a probe
_RUNG = 4  # 1, 4, 16... learned vectors are tried


class Choice(NamedTuple):
    factor: Factor
    matrix: Floats
    rank: int  # the leading rows that are worth computing


class _Spectrum:
    """A mode's leading directions, from a sample of its fibres. At first only a few are found."""

    def __init__(self, tensor: Array, mode: int, basis: Floats | None) -> None:
        self._tensor, self._mode, self._basis = tensor, mode, basis
        size, self._total = tensor.shape[mode], math.prod(tensor.shape)
        self._most = min(size, self._total // size)
        self._wanted = min(self._total // (32 if mode == 0 else 256), 1 << 20) // size
        if self._most <= 64 or size**3 < self._total / 8 or basis is not None:
            self._find_all()
            return
        fibres = self._fibres = self._sample(max(self._wanted, _FIRST_FIBRES))
        subspace = fibres @ (fibres.T @ _as_if_random(size))
        subspace = np.linalg.qr(subspace)[0]
        subspace = np.linalg.qr(fibres @ (fibres.T @ subspace))[0]
        image = subspace.T @ fibres
        energies, vectors = np.linalg.eigh(image @ image.T)
        self._keep(energies, subspace @ vectors)

    def _sample(self, count: int) -> Floats:
        return to_host(sample_fibres(self._tensor, self._mode, count))

    def _find_all(self) -> None:
        size = self._tensor.shape[self._mode]
        fibres = self._fibres = self._sample(max(self._wanted, 4 * size, 256))
        if fibres.shape[1] < size:
            vectors, values, _ = svd(fibres)
            self._keep(values[::-1] ** 2, vectors[:, ::-1])
        else:
            self._keep(*np.linalg.eigh(fibres @ fibres.T))

    def _keep(self, energies: Floats, vectors: Floats) -> None:
        self.energies = np.maximum(energies[::-1], 0)
        self._found = vectors[:, ::-1]
        self.vectors = (self._found if self._basis is None else self._basis @ self._found).T

    def complete(self, hunch: bool) -> bool:
        """Find the remaining directions, if any; on a mere `hunch`, only if that is cheap."""
        if len(self.vectors) == self._most or (hunch and len(self._found) ** 3 > 16 * self._total):
            return False
        self._find_all()
        return True

    def rank(self, matrix: Floats, allowed: float) -> int:
        """How many leading rows of `matrix` leave at most `allowed` to the rest."""
        rows = matrix if self._basis is None else matrix @ self._basis
        whole = len(self.energies) == self._most
        root = self._found * np.sqrt(self.energies) if whole else self._fibres
        for first in (len(rows) * 7 // 8, 0):  # the last few rows often settle it
            image = rows[first:] @ root
            tails = np.cumsum(np.vecdot(image, image)[::-1])
            if tails[-1] > allowed:
                return first + int(np.count_nonzero(tails > allowed))
        return 1


@lru_cache(maxsize=64)
def _as_if_random(size: int) -> Floats:
    return np.sin(np.arange(size * _FEW) ** 2.0).reshape(size, _FEW)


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
    single = tensor.dtype == namespace(tensor).float32
    matrices = [fixed_matrix(Fixed.COSINE, size, single) for size in sizes]
    for mode, spectrum in enumerate(spectra):
        if mode == 0 or sizes[mode] < SHORT:  # a first guess, against which the others are chosen
            matrices[mode] = reflect(_learn(spectrum, matrices[mode], None), matrices[mode])

    # One pass over the tensor serves all the spatial modes, and a second serves time.
    rows, time_weights = _strata(sizes[0], max(6, round(sample ** (1 / order) / 4)))
    few = project(tensor, matrices[0][rows].T, 0, measured=False)[0]
    crowded = any(basis is not None for basis in bases)
    crowded = (
        crowded and spectra[0].rank(matrices[0], _DROPPED * allowed) * math.prod(sizes[1:]) > room
    )
    choices = {}
    for mode in [*range(order - 1, 0, -1), 0]:
        source, given = (few, {0: time_weights}) if mode else (tensor, {})
        fibres, weights = _probe(source, mode, matrices, bases, given, sample)
        turned = matrices[mode] @ fibres
        step = estimate_step(turned.astype(f32, copy=False), weights, allowed)
        step = min(step, largest_step)
        forced = crowded and bases[mode] is not None
        factor = _cheapest(fibres / step, weights, spectra[mode], step, mode, forced)
        matrices[mode] = matrix = factor.matrix()
        rank = spectra[mode].rank(matrix, _DROPPED * allowed)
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
    wanted = min(sample / len(matrices[mode]), _MOST_FIBRES) / math.prod(map(len, given.values()))
    others = [k for k in range(tensor.ndim) if k != mode and k not in given]
    for done, k in enumerate(sorted(others, key=lambda k: len(matrices[k]))):
        count = max(2, round(wanted ** (1 / (len(others) - done))))
        rows, weights[k] = _strata(len(matrices[k]), count)
        reducer, basis = matrices[k][rows], bases[k]
        reducers[k] = like(tensor, reducer if basis is None else reducer @ basis)
        wanted /= len(rows)
    if mode == 0:
        slabs = each(tensor, lambda s: multiply(tensor[s, ...], reducers), leading_spans(tensor))
        tensor, reducers = namespace(tensor).concat(slabs), []
    fibres, basis = to_host(unfold(multiply(tensor, reducers), mode)), bases[mode]
    product = np.ones(1)
    for k in sorted(weights):
        product = np.outer(product, weights[k]).ravel()
    return fibres if basis is None else basis.astype(fibres.dtype) @ fibres, product


def _bits(values: NDArray[np.number], weights: Floats | None = None) -> float:
    """About what `values` cost in bits and in error when rounded, each column `weights` times."""
    weights = np.ones(values.shape[1]) if weights is None else weights
    return _sum_logs(np.ascontiguousarray(values, np.float32), weights)


@kernel(reorder=True)
def _sum_logs(values: Any, weights: Any) -> float:
    """The weighted sum of log2(1 + _SHARP c^2) / 2, each logarithm read from a float's bits."""
    total = 0.0
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            bits = f32(f32(1) + f32(_SHARP) * values[i, j] * values[i, j]).view(np.int32)
            part = f32(bits & 0x7FFFFF) * f32(2.0**-23)
            log = f32((bits >> 23) - 127) + part * (f32(1.35) - f32(0.35) * part)
            total += log * weights[j]
    return total / 2


def _cheapest(
    fibres: Floats, weights: Floats, spectrum: _Spectrum, step: float, mode: int, forced: bool
) -> Factor:
    """The factor that takes the fewest bits, its own included, for `fibres` in units of `step`."""
    size = len(fibres)
    kinds = list(Fixed) if size >= 8 else [Fixed.IDENTITY, Fixed.COSINE]
    single = fibres.dtype == np.float32
    turned = {k: fixed_matrix(k, size, single) @ fibres if k else fibres for k in kinds}
    costs = {kind: _bits(turned[kind], weights) for kind in kinds}
    fixed = min(kinds, key=costs.__getitem__)
    best, least = Factor(fixed, np.zeros((0, size), np.int64)), costs[fixed]
    if costs[Fixed.COSINE] < 1.15 * least:  # learned vectors tend to be global, as cosines are
        fixed = Fixed.COSINE

    if forced:
        return Factor(fixed, _learn(spectrum, fixed_matrix(fixed, size), step))

    # The coder's contexts find more in a fixed transform of a long axis than `_bits` can see.
    plain, least = least, least * (0.98 if mode and size >= SHORT else 1)
    rest: Floats = turned[fixed]
    settled, done = 0.0, 0
    learned = _learn(spectrum, fixed_matrix(fixed, size, single), step)
    while done < len(learned):
        count = min(max(1, (_RUNG - 1) * done), len(learned) - done)
        batch = learned[done : done + count, done:]
        rest = reflect(batch, rest)
        settled += _bits(rest[:count], weights) + _bits(batch) + batch.size / 16
        rest, done = rest[count:], done + count
        cost = settled + _bits(rest, weights)
        if cost < least:
            best, least = Factor(fixed, learned[:done]), cost
        if mode and done > 1 and cost > 1.02 * plain:
            break
        if done == _FEW == len(spectrum.vectors):
            # Time often has empty directions, which only the last vectors set apart. Vectors that
            # outnumber the fibres seem to gain more than they do.
            gaining = cost < min((0.98 if weights.sum() > size else 0.9) * plain, 1.02 * least)
            hunch = cost < 1.05 * plain and not mode and plain > 0.3 * size * weights.sum()
            if (gaining or hunch) and spectrum.complete(not gaining):
                learned = _learn(spectrum, fixed_matrix(fixed, size, single), step)
                rest, settled, done = turned[fixed], 0.0, 0
    return best


def _learn(spectrum: _Spectrum, fixed: Floats, step: float | None) -> NDArray[np.int64]:
    """The leading vectors as integers, each as fine as its share of the core needs for `step`."""
    size = spectrum.vectors.shape[1]
    values = np.sqrt(spectrum.energies[: size - 1])
    gains = np.full(values.size, 2.0**30) if step is None else values / (_VECTOR_STEP * step)
    gains = np.minimum(gains[gains > 1], 2.0**45)
    vectors = (spectrum.vectors[: gains.size].astype(fixed.dtype) @ fixed.T).astype(np.float64)
    learned = np.zeros(vectors.shape, np.int64)
    return learned[: quantise_vectors(vectors, gains, learned)]
