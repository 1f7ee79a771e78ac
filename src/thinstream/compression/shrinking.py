"""Long segments of large snapshots: full buffers are projected on bases that grow as needed.

A segment of a few snapshots compresses badly. Where a full buffer shrinks to a quarter for a
twentieth of the error, only its core is kept and the segment goes on.
"""

import math
from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, Floats
from thinstream.compression import core, pieces
from thinstream.compression.bases import absorb, predict
from thinstream.compression.budget import Promise, noise
from thinstream.compression.buffer import SAFE_RANGE, Buffer, Frame, moved
from thinstream.compression.encoding import balanced, decompose, prepare
from thinstream.compression.moments import Moments
from thinstream.compression.passes import stack_padded
from thinstream.compression.pieces import Output, Piece
from thinstream.compression.quantiser import search

_SHARE = 0.05  # of the error. It adds to the quantiser's as a norm: the two are not orthogonal.
_SHRINK = 0.25
_WORTH_A_BASIS = 32  # the least length of a mode


class Shrunk(NamedTuple):
    """The snapshots that have left the buffer. Never changed: `add` returns a new one."""

    frame: Frame
    bases: list[Floats | None]
    cores: list[Array]
    masks: bytes = b""
    moments: Moments = Moments()
    steps: int = 0
    lost: float = 0.0  # a squared norm, in the frame
    storage_error: float = 0.0  # a norm, in the frame

    @property
    def cells(self) -> int:
        """How many values the cores take once they are padded to one size."""
        return self.steps * math.prod(self.cores[-1].shape[1:])

    def margin(self, promise: Promise, buffer: Buffer) -> float:
        """What storage, arithmetic and the output's rounding may add, as a root mean square."""
        moments, cells = self.moments, self.steps * math.prod(buffer.shape)
        stored = self.storage_error / math.sqrt(max(moments.cells, 1)) * self.frame.scale
        arithmetic = noise(moments, self.frame.offset, buffer.single, cells)
        return stored + arithmetic + promise.rounding(moments)

    def norm_of(self, rms: float) -> float:
        return rms / self.frame.scale * math.sqrt(self.moments.cells)


def add(before: Shrunk | None, buffer: Buffer, promise: Promise, most: int) -> Shrunk | None:
    """`before` with the buffer's snapshots, or None if the cores would pass `most` values.

    Also None wherever the originals are needed to keep the promise.
    """
    if promise.max_error is not None or promise.whole or not buffer.moments.cells:
        return None
    start = before or Shrunk(buffer.frame(), [], [])
    stored = buffer.storage_error / start.frame.scale * math.sqrt(buffer.moments.cells)
    after = start._replace(
        moments=start.moments.join(buffer.moments),
        steps=start.steps + len(buffer),
        storage_error=math.hypot(start.storage_error, stored),
    )
    allowed, size = promise.allowed(after.moments), after.moments.rms(after.frame.offset)
    in_range = 1 / SAFE_RANGE < size / after.frame.scale < SAFE_RANGE
    if size and not (in_range and after.margin(promise, buffer) < 0.1 * allowed):
        return None
    spend = after.norm_of(_SHARE * allowed) ** 2 - after.lost
    block, record, _ = prepare(buffer, after.frame, buffer.single)
    bases = start.bases
    if before is None:
        bases = [np.zeros((n, 0)) if n >= _WORTH_A_BASIS else None for n in block.shape]
        bases[0] = None
    else:
        block = moved(block, before.cores[-1])

    share = spend / max(1, sum(basis is not None for basis in bases))
    bases = [b if b is None else predict(b, block, k, share) for k, b in enumerate(bases)]
    ranks = [n if b is None else b.shape[1] for n, b in zip(block.shape, bases, strict=True)][1:]
    if math.prod(ranks) > min(_SHRINK * math.prod(block.shape[1:]), most / after.steps):
        return None
    bases, small, lost = absorb(bases, block, spend)
    after = after._replace(
        bases=bases, cores=[*start.cores, small], masks=start.masks + record, lost=start.lost + lost
    )
    return after if after.cells <= 1.5 * most and lost <= 2 * spend else None


def encode(shrunk: Shrunk, buffer: Buffer, promise: Promise, room: int) -> Piece:
    """The shrunk snapshots as a piece, with a core of about `room` values at most."""
    margin, dropped = shrunk.margin(promise, buffer), math.sqrt(shrunk.lost)
    ranks: tuple[int, ...] = ()
    coded, error = b"", 0.0
    if shrunk.cells:
        spend = (shrunk.norm_of(promise.allowed(shrunk.moments) - margin) - dropped) ** 2
        transformed = decompose(stack_padded(shrunk.cores), shrunk.bases, spend, math.inf, room)
        cells, unit = shrunk.moments.cells, shrunk.frame.scale
        spent = margin + dropped * unit / math.sqrt(cells)
        spend = balanced(promise, transformed, math.sqrt(spend), unit, spent, cells) ** 2
        trial = search(transformed.core, spend - transformed.lost, math.inf)
        if trial is None:
            raise ArithmeticError("no step keeps the tolerance")
        coded, ranks = core.write(transformed, trial), transformed.ranks(trial.quantiser)
        error = dropped + math.sqrt(trial.squared_error + transformed.lost)
        error = error / math.sqrt(shrunk.moments.cells) * shrunk.frame.scale + margin
    output = Output(shrunk.frame, shrunk.moments.low, shrunk.moments.high, False)
    data = pieces.write_transformed(shrunk.steps, buffer.single, output, shrunk.masks, coded)
    return Piece(data, shrunk.moments, ranks, error)
