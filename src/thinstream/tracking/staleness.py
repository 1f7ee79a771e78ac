"""When the default rule's subspaces are due for a refresh, and what that test keeps note of."""

import math

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel
from thinstream.tracking import layout as at

# A refresh is due once this share of the squared error might be recoverable. The promise of
# 1.02 x the best error allows 0.039; the rest is left for the refresh's own shortfall.
ALLOWANCE = 0.025
ROUNDING_ALLOWANCE = 5e-13  # of the squared norm


@kernel(reorder=True, allocates=False)
def staleness(state: Array, modes: Array, cores: Array, spectra: Array) -> int:
    """Sum the core, and say whether other subspaces might now fit much better. O(core).

    With d the norm of the change outside the model, they might if d^2 passes the allowance B, or
    if j spare directions, lifted by d, would beat the j weakest: (T_j + d)^2 - S_j^2 > B. That
    supposes that all the change lies along them. Where a matrix only grows, the part that does is
    measured instead: exactly for the spare columns, and for weaker directions by the change's
    inner product with the whole residual.
    """
    tally = state[0]
    inside2 = spanned2 = overlap = drift2 = 0.0
    for index in range(cores.shape[1]):
        base, delta = cores[at.BASE, index], cores[at.DELTA, index]
        spanned2 += delta * delta
        delta *= cores[at.MASK, index]
        cores[at.CURRENT, index] = base + delta
        inside2 += delta * delta
        overlap += base * delta
        drift = base + delta - cores[at.ANCHOR, index]
        drift2 += drift * drift
    tally.inside2, tally.gained2 = inside2, 2 * overlap + inside2

    # A core that has moved this far has lost digits and its diagonal form, which fixes signs.
    if math.sqrt(inside2) + tally.dense_inside > 0.5 * math.sqrt(tally.norm2):
        return at.STALE
    outside = math.sqrt(max(tally.moved2 - inside2, 0.0)) + tally.dense_outside
    error2 = tally.error2 + tally.growth2 - tally.gained2
    if tally.has_dense:  # its overlap with the change is unknown, so take a lower bound
        error2 = max(math.sqrt(tally.error2) - outside, 0.0) ** 2
    allowed = ALLOWANCE * max(error2, 0.0) + ROUNDING_ALLOWANCE * tally.norm2
    if outside * outside > allowed:
        return at.STALE
    drift, along, aligned = math.sqrt(drift2), outside, 0.0
    if len(modes) == 2 and not tally.signed:
        along = math.sqrt(max(spanned2 - inside2, 0.0))
        aligned = (tally.growth2 - tally.gained2 - outside * outside) / 2
    for mode in range(len(spectra)):
        for j in range(modes[mode, at.RANK]):
            spare = spectra[mode, at.SPARE, j]
            lift = min(spare * outside, max(spare * along, aligned))
            weakest = max(spectra[mode, at.WEAKEST, j] - drift, 0.0)
            if spare * spare + 2 * lift + outside * outside - weakest * weakest > allowed:
                return at.DOUBTFUL
    return at.FRESH


@kernel()
def anchor(cores: Array, spectra: Array, mode: int, rank: int, energies: Array) -> None:
    """Note the current core, whose squared singular values in `mode` descend as `energies`."""
    weakest2 = 0.0
    for j in range(rank):
        weakest2 += energies[rank - 1 - j]
        spectra[mode, at.WEAKEST, j] = math.sqrt(weakest2)
    for index in range(cores.shape[1]):
        cores[at.ANCHOR, index] = cores[at.CURRENT, index]


@kernel()
def restart(state: Array, cores: Array, moved: Array, norm2: float, gross2: float) -> None:
    """Start counting change from the core `cores[BASE]`, which a refresh has just written."""
    tally, captured = state[0], 0.0
    for index in range(cores.shape[1]):
        cores[at.CURRENT, index], cores[at.DELTA, index] = cores[at.BASE, index], 0.0
        captured += cores[at.BASE, index] ** 2
    for cell in range(tally.cells):
        moved[cell] = 0.0
    tally.norm2, tally.gross2, tally.error2 = norm2, gross2, max(norm2 - captured, 0.0)
    tally.growth2 = tally.moved2 = tally.gained2 = tally.inside2 = 0.0
    tally.dense_inside = tally.dense_outside = 0.0
    tally.refreshes += 1


@kernel()
def note_spectrum(cores: Array, spectra: Array, mode: int, rank: int, matrix: Array) -> None:
    """Note the spare singular values of an unfolding whose rows are orthogonal, and all others."""
    energies, spare2 = np.zeros(len(matrix) + rank), 0.0
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            energies[row] += matrix[row, column] ** 2
    for j in range(rank):
        spare2 += energies[rank + j]
        spectra[mode, at.SPARE, j] = math.sqrt(spare2)
    anchor(cores, spectra, mode, rank, energies)
