"""Append-only bases: the streaming update of the modes other than time.

A block Y is projected on the basis A. If the residual E = Y - A A'Y is over its share of the error,
E's leading left singular vectors join A. Earlier cores are then only padded with zeros, so each
block's error is exact and final. Each rank of a team may hold some of a block's fibres.
"""

import math

import numpy as np

from thinstream.algebra.arrays import Array, Floats, beside
from thinstream.compression.passes import gram, project, sample_fibres, sum_over_fibres, sum_squares
from thinstream.compression.team import ALONE, Team

GRAM_NOISE = 2e-14  # of the energy: how far a sum of a Gram matrix's eigenvalues may be off
GRAM_FLOOR = 500 * GRAM_NOISE  # a smaller tail has to be found without one
_SAMPLE = 2048  # fibres from which growth is first predicted
_AIM = 0.5  # of the allowed squared error, so that the next blocks need not grow again
_SKETCH = 16  # directions sought at first


def absorb(
    bases: list[Floats | None], block: Array, allowed: float, team: Team = ALONE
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
        grown[mode], block, loss = _extend(basis, block, mode, share, team)
        lost += loss
    return grown, block, lost


def predict(
    basis: Floats, block: Array, mode: int, allowed: float, count: int = _SAMPLE, team: Team = ALONE
) -> Floats:
    """`basis`, grown as far as a sample of about `count` fibres suggests."""
    count += 4 * basis.shape[1]
    if (fibres := _fibres(block, mode, team)) > 2 * count:
        own = math.ceil(count * _fibres(block, mode, ALONE) / fibres)
        block, mode = sample_fibres(block, mode, own), 0
    lost = _project(block, basis, mode, team)[1]
    if lost <= 0.85 * allowed:
        return basis
    return _grow(basis, block, mode, lost, _AIM * allowed, team)


def _fibres(block: Array, mode: int, team: Team) -> int:
    return int(team.total(math.prod(block.shape) // block.shape[mode]))


def _project(block: Array, basis: Floats, mode: int, team: Team) -> tuple[Array, float]:
    core, lost = project(block, basis, mode)
    return core, float(team.total(lost))


def _extend(
    basis: Floats, block: Array, mode: int, allowed: float, team: Team
) -> tuple[Floats, Array, float]:
    fibres = _fibres(block, mode, team)
    for count in (_SAMPLE, 8 * _SAMPLE):
        if fibres > 4 * count:
            basis = predict(basis, block, mode, allowed, count, team)
        core, lost = _project(block, basis, mode, team)
        if lost <= allowed:
            return basis, core, lost
        if fibres <= 32 * count:
            break
    basis = _grow(basis, block, mode, lost, _AIM * allowed, team)
    return basis, *_project(block, basis, mode, team)


def _grow(basis: Floats, block: Array, mode: int, lost: float, aim: float, team: Team) -> Floats:
    """Append the fewest directions that take the squared residual from `lost` to `aim`."""
    width = _SKETCH
    fibres, energy = _fibres(block, mode, team), team.total(sum_squares(block))
    most = min(block.shape[mode], basis.shape[1] + fibres)
    while lost > aim and basis.shape[1] < most:
        count = min(width, most - basis.shape[1])
        if (
            fibres >= len(basis)
            and count > worth_sketching(len(basis), fibres)
            and aim > GRAM_FLOOR * energy
        ):
            count = most - basis.shape[1]
            vectors, gains = _all_residual_vectors(basis, block, mode, team)
        else:
            vectors, gains = residual_vectors(basis, block, mode, count, team)
        left = lost - np.cumsum(gains)
        trusted = aim > 1e-5 * lost  # otherwise `left` may be rounding noise
        wanted = int(np.count_nonzero(left > (aim if trusted else 1e-5 * lost))) + 1
        basis = np.hstack([basis, vectors[:, : min(wanted, count)]])
        lost = left[min(wanted, count) - 1] if trusted else _project(block, basis, mode, team)[1]
        width *= 2 if wanted > width else 1
    return basis


def worth_sketching(size: int, fibres: int) -> int:
    """How many leading directions cost less to iterate on than the whole spectrum does to find."""
    side = min(size, fibres)
    return min(side // 12 + side**3 // max(size * fibres, 1), side // 4)


def _all_residual_vectors(
    basis: Floats, block: Array, mode: int, team: Team
) -> tuple[Floats, Floats]:
    """The residual's directions and their energies, from the Gram matrix."""
    outside = np.linalg.qr(basis, "complete")[0][:, basis.shape[1] :]
    gains, rotation = np.linalg.eigh(outside.T @ team.total(gram(block, mode)) @ outside)
    return team.agreed((outside @ rotation[:, ::-1], gains[::-1]))


def residual_vectors(
    basis: Floats, block: Array, mode: int, count: int, team: Team = ALONE
) -> tuple[Floats, Floats]:
    """The residual's `count` leading directions and their energies, by a randomised range finder.

    Only products with vectors outside the basis are formed, so nothing is lost below sqrt(eps).
    """

    def summed(vectors: Floats, square: bool) -> Floats:
        """Y Y'V, or V'Y Y'V."""
        rows = beside(block, np.ascontiguousarray(vectors.T))

        def job(columns: Array) -> Array:
            image = rows @ columns
            return image @ (image if square else columns).T

        return team.total(sum_over_fibres(block, mode, job)).T

    vectors: Floats = np.random.default_rng(basis.shape[1]).standard_normal((len(basis), count))
    vectors -= basis @ (basis.T @ vectors)
    for _ in range(2):
        vectors = team.agreed(_outside(basis, summed(vectors, False)))
    gains, rotation = np.linalg.eigh(summed(vectors, True))
    return team.agreed((vectors @ rotation[:, ::-1], gains[::-1]))


def _outside(basis: Floats, vectors: Floats) -> Floats:
    """Orthonormal columns for the part of `vectors` outside `basis`, even if that part is null."""
    if not basis.shape[1]:
        return np.linalg.qr(vectors)[0]
    for _ in range(2):  # once leaves them only as orthogonal as they were large
        vectors = np.linalg.qr(vectors - basis @ (basis.T @ vectors))[0]
    if np.abs(basis.T @ vectors).max(initial=0) > 1e-14:
        return np.linalg.qr(np.hstack([basis, vectors]))[0][:, basis.shape[1] :]
    return vectors
