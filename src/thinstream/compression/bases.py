"""Append-only bases: the streaming update of the modes other than time.

A block Y is projected on the basis A. If the residual E = Y - A A'Y is over its share of the error,
E's leading left singular vectors join A. Earlier cores are then only padded with zeros, so each
block's error is exact and final.
"""

import math

import numpy as np

from thinstream.algebra.arrays import Array, Floats, to_host
from thinstream.compression.passes import fibre_slabs, like, project, sample_fibres

_SAMPLE = 2048  # fibres from which growth is first predicted
_AIM = 0.5  # of the allowed squared error, so that the next blocks need not grow again
_SKETCH = 16  # directions sought at first


def absorb(
    bases: list[Floats | None], block: Array, allowed: float
) -> tuple[list[Floats | None], Array, float]:
    """Grow each mode's basis, where it has one, until `block` loses at most `allowed`.

    Returns the bases, the block's core and its squared error.
    """
    grown, lost = list(bases), 0.0
    pending = [(basis.shape[0], k, basis) for k, basis in enumerate(bases) if basis is not None]
    pending.sort(key=lambda entry: entry[:2])
    while pending:
        share = max(allowed - lost, 0.0) / len(pending)
        _, mode, basis = pending.pop()  # the longest mode shrinks the block most
        grown[mode], block, loss = _extend(basis, block, mode, share)
        lost += loss
    return grown, block, lost


def predict(basis: Floats, block: Array, mode: int, allowed: float, count: int = _SAMPLE) -> Floats:
    """`basis`, grown as far as a sample of about `count` fibres suggests."""
    count += 4 * basis.shape[1]
    if math.prod(block.shape) > 2 * count * block.shape[mode]:
        block, mode = sample_fibres(block, mode, count), 0
    lost = project(block, basis, mode)[1]
    return basis if lost <= 0.85 * allowed else _grow(basis, block, mode, lost, _AIM * allowed)


def _extend(basis: Floats, block: Array, mode: int, allowed: float) -> tuple[Floats, Array, float]:
    size = block.shape[mode]
    for count in (_SAMPLE, 8 * _SAMPLE):
        if math.prod(block.shape) > 4 * count * size:
            basis = predict(basis, block, mode, allowed, count)
        core, lost = project(block, basis, mode)
        if lost <= allowed:
            return basis, core, lost
        if math.prod(block.shape) <= 32 * count * size:
            break
    basis = _grow(basis, block, mode, lost, _AIM * allowed)
    return basis, *project(block, basis, mode)


def _grow(basis: Floats, block: Array, mode: int, lost: float, aim: float) -> Floats:
    """Append the fewest directions that take the squared residual from `lost` to `aim`."""
    size, width = block.shape[mode], _SKETCH
    fibres = math.prod(block.shape) // size
    most = min(size, basis.shape[1] + fibres)
    while lost > aim and basis.shape[1] < most:
        vectors, gains = _residual_vectors(basis, block, mode, min(width, most - basis.shape[1]))
        left = lost - np.cumsum(gains)
        trusted = aim > 1e-5 * lost  # otherwise `left` may be rounding noise
        wanted = int(np.count_nonzero(left > (aim if trusted else 1e-5 * lost))) + 1
        basis = np.hstack([basis, vectors[:, :wanted]])
        lost = left[min(wanted, left.size) - 1] if trusted else project(block, basis, mode)[1]
        width *= 2 if wanted > width else 1
    return basis


def _residual_vectors(basis: Floats, block: Array, mode: int, count: int) -> tuple[Floats, Floats]:
    """The residual's `count` leading directions and their energies, by a randomised range finder.

    Only products with vectors outside the basis are formed, so nothing is lost below sqrt(eps).
    """
    vectors: Floats = np.random.default_rng(basis.shape[1]).standard_normal((len(basis), count))
    vectors -= basis @ (basis.T @ vectors)
    for _ in range(2):
        slabs = fibre_slabs(block, mode)
        vectors = _outside(basis, to_host(sum(c @ (c.T @ like(c, vectors)) for c in slabs)))
    images = (c.T @ like(c, vectors) for c in fibre_slabs(block, mode))
    gains, rotation = np.linalg.eigh(to_host(sum(image.T @ image for image in images)))
    return vectors @ rotation[:, ::-1], gains[::-1]


def _outside(basis: Floats, vectors: Floats) -> Floats:
    """Orthonormal columns for the part of `vectors` outside `basis`, even if that part is null."""
    for _ in range(2):  # once leaves them only as orthogonal as they were large
        vectors = np.linalg.qr(vectors - basis @ (basis.T @ vectors))[0]
    if np.abs(basis.T @ vectors).max(initial=0) > 1e-14:
        return np.linalg.qr(np.hstack([basis, vectors]))[0][:, basis.shape[1] :]
    return vectors
