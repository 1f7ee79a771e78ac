"""The refresh: warm subspace iteration (HOOI for a tensor) with a few spare columns.

Tall arrays stay in their own library and on their own device; only small ones visit the host.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats, beside, namespace, to_host
from thinstream.algebra.products import mode_dot, unfold
from thinstream.compiling import kernel

PROBES = 4


class Contractible(Protocol):
    def energies(self, mode: int) -> Array: ...

    def contract(self, mode: int, bases: list[Array]) -> Array: ...


class Fit(NamedTuple):
    """`core` is the data projected on `bases`, whose columns run from strongest to weakest.

    In each mode the first `core.shape[mode]` columns are orthonormal and the rest are zero.
    """

    bases: list[Array]
    core: Floats


@kernel()
def whiten(gram: Array) -> tuple[Array, int, float]:
    """Cholesky QR: from G = Y'Y, the T for which Y T is orthonormal. O(width^3).

    Columns that depend on earlier ones are skipped, so T has `live` columns and then zeros. Also
    returns the smallest relative pivot: Y T is orthonormal to about eps over that.
    """
    width = len(gram)
    columns, overlaps = np.zeros((width, width)), np.zeros((width, width))  # T' and T'G
    live, smallest = 0, 1.0
    for new in range(width):
        pivot = gram[new, new]
        for old in range(live):
            pivot -= overlaps[old, new] * overlaps[old, new]
        if not pivot > 1e-12 * gram[new, new] + 1e-250:
            continue
        smallest = min(smallest, pivot / gram[new, new])
        scale = 1 / math.sqrt(pivot)
        columns[live, new] = scale
        for index in range(width):
            overlaps[live, index] = gram[new, index] * scale
        for old in range(live):
            share = overlaps[old, new] * scale
            for index in range(width):
                columns[live, index] -= share * columns[old, index]
                overlaps[live, index] -= share * overlaps[old, index]
        live += 1
    return columns.T, live, smallest


def _orthonormalise(block: Array) -> tuple[Array, Floats, Floats, int]:
    """Return (B, T, B'B, live), where B T is an orthonormal basis of `block`.

    The last product is left to the caller, who may have a rotation to fold into it.
    """
    while True:
        gram = to_host(block.T @ block)
        transform, live, pivot = whiten(gram)
        if pivot > 1e-2:
            return block, transform, gram, live
        block = block @ beside(block, transform)


@cache
def _noise() -> Floats:
    # Its mean favours what counts hide, a block of one sign; its spread finds anything else.
    return 1 + np.random.default_rng(0).standard_normal(1 << 17)


def _probe(block: Array, residual: Array, start: int, seed: int) -> None:
    """Overwrite the columns from `start` with directions in which the model may be wrong.

    Most are unit vectors, at the rows with most `residual` energy. The rest are random, weighted
    by the residual; the last also takes up the columns it replaces, so that a faint, spread-out
    direction goes on growing from round to round.
    """
    xp = namespace(block)
    count, width = block.shape
    residual = xp.maximum(residual, beside(block, np.zeros(())))
    carried = block[:, start:] @ beside(block, np.cos(seed + np.arange(width - start) * 2.4))
    block[:, start:] = 0.0
    randoms = max(1, (width - start) // 3)
    weight = xp.sqrt(residual)
    for column in range(width - randoms, width):
        first = (seed * 7919 + column * 4099) % (len(_noise()) // 2)
        noise = beside(block, _noise()[first : first + count])
        if noise.shape[0] < count:
            noise = xp.tile(noise, (count // noise.shape[0] + 1,))[:count]
        block[:, column] = weight * noise
    fresh = block[:, width - 1]
    if (size := float(carried @ carried)) > 0:
        block[:, width - 1] = fresh + carried * math.sqrt(float(fresh @ fresh) / size)
    for column in range(start, min(width - randoms, start + count)):
        row = int(xp.argmax(residual))
        block[row, column] = 1.0
        residual[row] = -1.0


def diagonalise(core: Floats) -> tuple[list[Floats], Floats]:
    """The HOSVD of a small core: a square rotation for each mode, and the rotated core.

    Each new direction keeps the sign of the old one that it most resembles.
    """
    if core.ndim == 2:
        left, values, right = small.svd(core, full_matrices=True)
        signs = small.leading_signs(left)
        right[: len(values)] *= signs[: len(values), np.newaxis]
        core = np.zeros(core.shape)
        np.fill_diagonal(core, values)
        return [left * signs, right.T], core
    rotations = [_directions(unfold(core, mode)) for mode in range(core.ndim)]
    return rotations, _rotate(core, rotations)


def _directions(matrix: Floats) -> Floats:
    left = small.svd(matrix, full_matrices=matrix.shape[0] > matrix.shape[1])[0]
    return left * small.leading_signs(left)


def _rotate(core: Floats, rotations: list[Floats]) -> Floats:
    for mode, rotation in enumerate(rotations):
        core = mode_dot(core, rotation.T, mode)
    return core


def leading(core: Floats, ranks: tuple[int, ...]) -> Floats:
    return core[tuple(slice(rank) for rank in ranks)]


def _concentrate(core: Floats, ranks: tuple[int, ...]) -> tuple[list[Floats], Floats]:
    """Rotations that gather as much of `core` as they can in its leading `ranks`."""
    rotations, rotated = diagonalise(core)
    if core.ndim == 2:
        return rotations, rotated
    # A truncated HOSVD is not the best Tucker model, so continue with HOOI from the better start.
    if np.linalg.norm(leading(core, ranks)) > np.linalg.norm(leading(rotated, ranks)):
        rotations, rotated = [np.eye(size) for size in core.shape], core
    for _ in range(2):
        for mode in range(core.ndim):
            slab = leading(rotated, (*ranks[:mode], core.shape[mode], *ranks[mode + 1 :]))
            turn = _directions(unfold(slab, mode))
            rotations[mode], rotated = rotations[mode] @ turn, mode_dot(rotated, turn.T, mode)
    return rotations, rotated


def _embed(rotation: Floats, width: int) -> Floats:
    out = np.zeros((width, width))
    out[: len(rotation), : len(rotation)] = rotation
    return out


def iterate(
    data: Contractible, fit: Fit, ranks: tuple[int, ...], seed: int, probing_rounds: int
) -> Iterator[Fit]:
    """Yield a better fit after each round, which costs one contraction a mode."""
    bases, live = list(fit.bases), list(fit.core.shape)
    order, last = len(bases), len(bases) - 1
    widths = [basis.shape[1] for basis in bases]
    xp = namespace(bases[0])
    energies = [data.energies(mode) for mode in range(1 if order == 2 else order)]
    while True:
        for mode in range(order):
            block = product = data.contract(mode, bases)
            probing = probing_rounds > 0 and mode < len(energies)
            residual = energies[mode] - xp.vecdot(product, product) if probing else None
            kept = min(*live, widths[mode] - PROBES) if order == 2 else 0
            if order > 2:  # more columns than the basis has: take one power step from the basis
                block = xp.asarray(bases[mode], copy=True)
                kept = min(live[mode], widths[mode] - PROBES)
                if probing:
                    _probe(block, residual, kept, seed)
                block, transform, _, _ = _orthonormalise(product.T @ block)
                block = product @ (block @ beside(block, transform))
            if probing and mode < last:
                _probe(block, residual, kept, seed)
            block, transform, gram, live[mode] = _orthonormalise(block)
            bases[mode] = block @ beside(block, transform) if mode < last else block
        overlap = gram if block is product else to_host(block.T @ product)
        core = leading((overlap.T @ transform).reshape(widths), tuple(live))
        rotations, core = _concentrate(core, ranks)
        turns = [_embed(rotation, width) for rotation, width in zip(rotations, widths, strict=True)]
        turns[last] = transform @ turns[last]
        bases = [basis @ beside(basis, turn) for basis, turn in zip(bases, turns, strict=True)]
        yield Fit(list(bases), core)
        seed, probing_rounds = seed + 1, probing_rounds - 1
