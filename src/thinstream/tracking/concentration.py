"""The best Tucker model within a small core: HOOI from several starts, as it has local optima."""

import math
from typing import Any

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import WIDTH, padded
from thinstream.compiling import kernel, shared
from thinstream.tracking import tall
from thinstream.tracking.square import NARROW, cholesky, directions

_MAX_SWEEPS = 40
_RESTARTS = 8


@kernel()
def _fibres(core: Array, size: int) -> Array:
    """The flat `core`, with its first mode, of this `size`, moved to the end and padded."""
    count = len(core) // size
    out = np.zeros((count, -(-size // WIDTH) * WIDTH))
    for row in range(count):
        for column in range(size):
            out[row, column] = core[column * count + row]
    return out


@kernel()
def _slab(fibres: Array, sizes: Array, ranks: Array, mode: int) -> Array:
    """The rows of `fibres`, the core with `mode` last, whose other indices are below `ranks`."""
    order, count = len(sizes), 1
    for step in range(1, order):
        count *= ranks[(mode + step) % order]
    out = np.empty((count, fibres.shape[1]))
    for row in range(count):
        rest, source, stride = row, 0, 1
        for step in range(order - 1, 0, -1):
            axis = (mode + step) % order
            source += rest % ranks[axis] * stride
            rest, stride = rest // ranks[axis], stride * sizes[axis]
        for column in range(fibres.shape[1]):
            out[row, column] = fibres[source, column]
    return out


@kernel()
def _unpadded(fibres: Array, size: int) -> Array:
    out = np.empty(len(fibres) * size)
    for row in range(len(fibres)):
        for column in range(size):
            out[row * size + column] = fibres[row, column]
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
    core: Floats, turns: Floats, sizes: Integers, live: Integers, ranks: Integers, held: Integers
) -> tuple[Floats, Floats]:
    """Diagonalise each mode's slab within `ranks`, but for its first `held` directions.

    Returns the rotated core and, for the last mode, the energy of each direction.
    """
    for mode in range(len(sizes)):
        fibres = _fibres(core, sizes[mode])  # brings the next mode to the front
        width = fibres.shape[1]
        gram = tall.gram(_slab(fibres, sizes, ranks, mode))
        _isolate(gram, held[mode])
        step, energies = directions(cholesky(gram)[1], live[mode])
        core = _unpadded(tall.times(fibres, step), sizes[mode])
        tall.times(turns[mode, : width * width].reshape(width, width), step)
    return core, energies


@shared
def _climb(
    core: Floats, turns: Floats, sizes: Integers, live: Integers, ranks: Integers, norm2: float
) -> tuple[Floats, float]:
    """HOOI until the error stops falling. Returns the core and the energy within `ranks`."""
    captured = 0.0
    for _ in range(_MAX_SWEEPS):
        core, energies = _sweep(core, turns, sizes, live, ranks, 0 * ranks)
        before, captured = captured, float(energies[: ranks[-1]].sum())
        if captured - before <= 2e-4 * (norm2 - captured) + 1e-14 * norm2:
            break
    return core, captured


@kernel()
def _scramble(core: Floats, turns: Floats, sizes: Integers, live: Integers, seed: int) -> Floats:
    """Reflect each mode's live directions in a plane that is as good as random."""
    for mode in range(len(sizes)):
        fibres = _fibres(core, sizes[mode])
        width, norm2 = fibres.shape[1], 1e-300
        normal, step = np.zeros(width), np.zeros((width, width))
        for row in range(live[mode]):
            normal[row] = math.sin((seed * 31.0 + mode * 7 + row) ** 2)
            norm2 += normal[row] ** 2
        for row in range(width):
            for column in range(width):
                step[row, column] = (row == column) - 2 * normal[row] * normal[column] / norm2
        core = _unpadded(tall.times(fibres, step), sizes[mode])
        tall.times(turns[mode, : width * width].reshape(width, width), step)
    return core


def _search(
    core: Floats, start: Floats, sizes: Integers, live: Integers, ranks: Integers, norm2: float,
    restarts: int, seed: int,
) -> tuple[Floats, Floats]:  # fmt: skip
    turns = start.copy()
    best, most = _climb(core, turns, sizes, live, ranks, norm2)
    for attempt in range(2 + restarts):  # from the HOSVD, and from a model with one more component
        tried, rival = turns.copy(), best
        if attempt > 1:
            rival = _scramble(rival, tried, sizes, live, (seed + attempt) % 10_000)
        for _ in range(attempt + 1 if attempt < 2 else 0):
            rival = _sweep(rival, tried, sizes, live, ranks + 1 if attempt else sizes, 0 * ranks)[0]
        rival, captured = _climb(rival, tried, sizes, live, ranks, norm2)
        if captured - most > 1e-3 * (norm2 - most) + 1e-14 * norm2:
            best, most, turns = rival, captured, tried
    return _sweep(best, turns, sizes, live, sizes, ranks)[0], turns  # the strongest spares first


_compiled_search = kernel()(_search)


def concentrate(
    core: Floats, live: Integers, ranks: Any, norm2: float, seed: int | None = None
) -> tuple[list[Floats], Floats]:
    """Rotations that gather as much of `core` as they can in its leading `ranks`.

    Each mode is longer than its rank. With a `seed`, random starts are tried too. Returns the
    padded rotations and the rotated core. A direction keeps the sign of the one it most resembles.
    """
    widths = list(map(padded, core.shape))
    start = np.zeros((core.ndim, max(widths) ** 2))
    for mode, width in enumerate(widths):
        start[mode, : width * width : width + 1] = 1.0
    search = _compiled_search if max(widths) <= NARROW else _search
    rotated, turns = search(
        core.ravel(), start, np.array(core.shape), live, np.array(ranks), norm2,
        0 if seed is None else _RESTARTS, seed or 0,
    )  # fmt: skip
    rotations = [
        turn[: width * width].reshape(width, width)
        for turn, width in zip(turns, widths, strict=True)
    ]
    signs = list(map(small.leading_signs, rotations))
    flips = np.ix_(*(sign[:size] for sign, size in zip(signs, core.shape, strict=True)))
    rotated = rotated.reshape(core.shape) * math.prod(flips)
    return [rotation * sign for rotation, sign in zip(rotations, signs, strict=True)], rotated
