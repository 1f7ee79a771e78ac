"""The best Tucker model within a small core: HOOI from several starts, as it has local optima."""

import math
from typing import Any

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.compiling import kernel, shared
from thinstream.tracking import tall
from thinstream.tracking.square import NARROW, cholesky, directions, transposed

_MAX_SWEEPS = 40


@kernel()
def _slab(fibres: Array, widths: Array, ranks: Array, mode: int) -> Array:
    """The rows of `fibres`, the core with `mode` last, whose other indices are below `ranks`."""
    order, count = len(widths), 1
    for step in range(1, order):
        count *= ranks[(mode + step) % order]
    out = np.empty((count, fibres.shape[1]))
    for row in range(count):
        rest, source, stride = row, 0, 1
        for step in range(order - 1, 0, -1):
            axis = (mode + step) % order
            source += rest % ranks[axis] * stride
            rest, stride = rest // ranks[axis], stride * widths[axis]
        for column in range(fibres.shape[1]):
            out[row, column] = fibres[source, column]
    return out


@kernel()
def _isolate(gram: Array, first: int) -> None:
    """Make the directions before `first` come first, as they are, when `gram` is diagonalised."""
    top = 1e-300
    for row in range(len(gram)):
        top += gram[row, row]
    for row in range(first):
        for column in range(len(gram)):
            gram[row, column] = gram[column, row] = 0.0
        gram[row, row] = top * (1 + first - row)


@shared
def _sweep(
    core: Floats, turns: Floats, widths: Integers, live: Integers, ranks: Integers, held: Integers
) -> tuple[Floats, Floats]:
    """Diagonalise each mode's slab within `ranks`, but for its first `held` directions.

    Returns the rotated core and, for the last mode, the energy of each direction.
    """
    for mode in range(len(widths)):
        width = widths[mode]
        fibres = transposed(core.reshape(width, -1))  # brings the next mode to the front
        gram = tall.gram(_slab(fibres, widths, ranks, mode))
        _isolate(gram, held[mode])
        step, energies = directions(cholesky(gram)[1], live[mode])
        core = tall.times(fibres, step)
        tall.times(turns[mode, : width * width].reshape(width, width), step)
    return core, energies


@shared
def _climb(
    core: Floats, turns: Floats, widths: Integers, live: Integers, ranks: Integers, norm2: float
) -> tuple[Floats, float]:
    """HOOI until the error stops falling. Returns the core and the energy within `ranks`."""
    captured = 0.0
    for _ in range(_MAX_SWEEPS):
        core, energies = _sweep(core, turns, widths, live, ranks, 0 * ranks)
        before, captured = captured, float(energies[: ranks[-1]].sum())
        if captured - before <= 2e-4 * (norm2 - captured) + 1e-14 * norm2:
            break
    return core, captured


def _search(
    core: Floats, start: Floats, widths: Integers, live: Integers, ranks: Integers, norm2: float
) -> tuple[Floats, Floats]:
    turns = start.copy()
    best, most = _climb(core, turns, widths, live, ranks, norm2)
    for attempt in range(2):  # from the HOSVD, and from a model with one more component
        tried, rival = turns.copy(), best
        if attempt:
            rival = _sweep(rival, tried, widths, live, ranks + 1, 0 * ranks)[0]
        rival = _sweep(rival, tried, widths, live, ranks + 1 if attempt else widths, 0 * ranks)[0]
        rival, captured = _climb(rival, tried, widths, live, ranks, norm2)
        if captured - most > 1e-3 * (norm2 - most) + 1e-14 * norm2:
            best, most, turns = rival, captured, tried
    return _sweep(best, turns, widths, live, widths, ranks)[0], turns  # the strongest spares first


_compiled_search = kernel()(_search)


def concentrate(
    core: Floats, live: Integers, ranks: Any, norm2: float
) -> tuple[list[Floats], Floats]:
    """Rotations that gather as much of a padded `core` as they can in its leading `ranks`.

    Returns them and the rotated core. Each direction keeps the sign of the one it most resembles.
    """
    widths = np.array(core.shape)
    start = np.zeros((core.ndim, max(widths) ** 2))
    for mode, width in enumerate(widths):
        start[mode, : width * width : width + 1] = 1.0
    search = _compiled_search if max(widths) <= NARROW else _search
    rotated, turns = search(
        core.reshape(len(core), -1), start, widths, live, np.array(ranks), norm2
    )
    rotations = [
        turn[: width * width].reshape(width, width)
        for turn, width in zip(turns, widths, strict=True)
    ]
    signs = list(map(small.leading_signs, rotations))
    rotated = rotated.reshape(core.shape) * math.prod(np.ix_(*signs))
    return [rotation * sign for rotation, sign in zip(rotations, signs, strict=True)], rotated
