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
from thinstream.compression.passes import like, multiply, sample_fibres
from thinstream.compression.quantiser import estimate_step

_DROPPED = 0.04  # of the squared error allowed, for each mode's trailing directions
_VECTOR_STEP = 1.5  # a vector of singular value s is rounded to this many core steps over s
_SHARP = 64.0
KINDS = [Fixed.IDENTITY, Fixed.COSINE, Fixed.WAVELET]


class Choice(NamedTuple):
    factor: Factor
    matrix: Floats
    rank: int  # the leading rows that are worth computing


class _Spectrum(NamedTuple):
    gram: Floats
    energies: Floats  # descending
    vectors: Floats  # a row each; perhaps only the leading ones


def choose(
    tensor: Array, bases: list[Floats | None], allowed: float, largest_step: float, room: int
) -> list[Choice]:
    """A factor for each mode of `tensor`, which is to be coded to the squared error `allowed`.

    A mode with a basis holds coordinates in it, and is chosen for at its full length. It keeps a
    learned factor if a fixed one would spread the tensor over more than `room` values.
    """
    order = tensor.ndim
    sizes = [n if b is None else b.shape[0] for n, b in zip(tensor.shape, bases, strict=True)]
    spectra = [_spectrum(tensor, mode, basis) for mode, basis in enumerate(bases)]
    sample = min(max(math.prod(tensor.shape) // 24, 8192), 1 << 17)
    matrices = [fixed_matrix(Fixed.COSINE, size) for size in sizes]
    for mode, spectrum in enumerate(spectra):
        if len(spectrum.vectors) == sizes[mode] and (mode == 0 or sizes[mode] < 16):
            matrices[mode] = spectrum.vectors

    # One pass over the tensor serves all the spatial modes, and a second serves time.
    rows, time_weights = _strata(sizes[0], max(6, round(sample ** (1 / order) / 4)))
    few = multiply(tensor, [like(tensor, matrices[0][rows]), *[None] * (order - 1)])
    kept = _rank(matrices[0], spectra[0].gram, _DROPPED * allowed)
    crowded = kept * math.prod(sizes[1:]) > room
    choices = {}
    for mode in [*range(order - 1, 0, -1), 0]:
        source, given = (few, {0: time_weights}) if mode else (tensor, {})
        fibres, weights = _probe(source, mode, matrices, bases, given, sample)
        step = estimate_step(matrices[mode].astype(fibres.dtype) @ fibres, weights, allowed)
        step = min(step, largest_step)
        forced = crowded and bases[mode] is not None
        factor = _cheapest(fibres / step, weights, spectra[mode], step, forced)
        matrices[mode] = matrix = factor.matrix()
        rank = _rank(matrix, spectra[mode].gram, _DROPPED * allowed)
        choices[mode] = Choice(factor, matrix, min(rank, tensor.shape[mode]) if forced else rank)
    return [choices[mode] for mode in range(order)]


def _spectrum(tensor: Array, mode: int, basis: Floats | None) -> _Spectrum:
    size, total = tensor.shape[mode], math.prod(tensor.shape)
    count = max(8 * size, min(total // (32 if mode == 0 else 256), 1 << 20) // size, 2048)
    columns = sample_fibres(tensor, mode, count)
    gram = to_host(columns @ columns.T)
    if size**3 <= 64 * total or size <= 64:
        energies, vectors = np.linalg.eigh(gram)
    else:  # too few fibres to pay for many vectors, or for the time to find them all
        subspace = gram @ np.random.default_rng(0).standard_normal((size, 24))
        subspace = np.linalg.qr(gram @ np.linalg.qr(subspace)[0])[0]
        energies, vectors = np.linalg.eigh(subspace.T @ gram @ subspace)
        vectors = subspace @ vectors
    if basis is not None:
        gram, vectors = basis @ gram @ basis.T, basis @ vectors
    return _Spectrum(gram, np.maximum(energies[::-1], 0), vectors.T[::-1])


def _rank(matrix: Floats, gram: Floats, allowed: float) -> int:
    """How many leading rows of `matrix` leave at most `allowed` to the rest."""
    tails = np.cumsum(np.abs(np.vecdot(matrix @ gram, matrix))[::-1])
    return max(1, int(np.count_nonzero(tails > allowed)))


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


def _bits(values: Floats) -> Floats:
    """About what each column costs, in bits and in error, when rounded to whole numbers."""
    return np.log2(1 + _SHARP * np.square(values, dtype=np.float32)).sum(axis=0) / 2


def _cheapest(
    fibres: Floats, weights: Floats, spectrum: _Spectrum, step: float, forced: bool
) -> Factor:
    """The factor that takes the fewest bits, its own included, for `fibres` in units of `step`."""
    size = len(fibres)
    kinds = KINDS if size >= 8 else KINDS[:2]
    turned = {kind: fixed_matrix(kind, size).astype(fibres.dtype) @ fibres for kind in kinds}
    costs = {kind: _bits(turned[kind]) @ weights for kind in kinds}
    fixed = min(kinds, key=costs.__getitem__)
    best, least = Factor(fixed, np.zeros((0, size), np.int64)), costs[fixed]
    if costs[Fixed.COSINE] < 1.15 * least:  # learned vectors tend to be global, as cosines are
        fixed = Fixed.COSINE

    gains = np.sqrt(spectrum.energies[: size - 1]) / (_VECTOR_STEP * step)
    gains = np.minimum(gains[gains > 1], 2.0**40)
    vectors = spectrum.vectors[: gains.size] @ fixed_matrix(fixed, size).T
    learned = np.zeros(vectors.shape, np.int64)
    learned = learned[: quantise_vectors(vectors, gains, learned)]
    if forced:
        return Factor(fixed, learned)
    rest, settled, done, previous, rises = turned[fixed], 0.0, 0, costs[fixed], 0
    while done < len(learned) and rises < 2:
        count = min(max(1, done if done < 16 else done // 2), len(learned) - done)
        batch = learned[done : done + count, done:]
        rest = reflect(batch, rest)
        settled += _bits(rest[:count]) @ weights + _bits(batch).sum() + batch.size / 16
        rest, done = rest[count:], done + count
        cost = settled + _bits(rest) @ weights
        if cost < least:
            best, least = Factor(fixed, learned[:done]), cost
        previous, rises = cost, rises + 1 if cost > previous else 0
    return best
