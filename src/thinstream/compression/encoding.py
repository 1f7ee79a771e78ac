"""Coding buffered snapshots as one piece, as coarsely as the promise allows.

The factors are orthonormal, so the core's error is the data's. That is all it takes unless cells
are masked or the output's rounding counts. Then the piece is decoded and compared with the buffer.
"""

import math
from typing import NamedTuple

import numpy as np

from thinstream.algebra.arrays import Array, Floats, beside, namespace, to_host
from thinstream.compression import core, masks, pieces
from thinstream.compression.budget import Promise, noise
from thinstream.compression.buffer import Buffer, Frame
from thinstream.compression.choice import choose, spanning
from thinstream.compression.core import Transformed
from thinstream.compression.infill import infill
from thinstream.compression.layout import Layout
from thinstream.compression.passes import each, like, multiply, slab_size, spans, sum_squares
from thinstream.compression.pieces import Output, Piece
from thinstream.compression.quantiser import Trial, losses, search
from thinstream.compression.wire import encode_exact, pack

_EXACT_BLOCK = 1 << 20  # values in one losslessly coded record
_EXACT_SAMPLE = 1 << 14
_STEP_PER_MAX_ERROR = 1.4  # leaves about one cell in a hundred to be corrected
_MOSTLY_KNOWN = 0.97  # of the cells: the error of the others is too little to be worth discounting
_CLOSE = 0.97  # of the allowed error: good enough to stop looking


class _Checked(NamedTuple):
    trial: Trial
    error: float  # a norm, in the frame
    corrections: bytes = b""


def prepare(buffer: Buffer, frame: Frame, single: bool) -> tuple[Array, bytes, Array]:
    """The buffer in `frame`, filled in and arranged; its masks as bytes and as an array."""
    block = buffer.tensor(frame, single)
    xp, missing = namespace(block), None
    if buffer.moments.cells < math.prod(block.shape):
        missing = xp.isnan(block)
        if buffer.moments.std:
            block = beside(block, infill(to_host(block), to_host(missing)))
        else:
            block = xp.where(missing, 0.0, block)
    return Layout(block.shape).arrange(block), masks.encode(missing, len(buffer)), missing


def decompose(
    tensor: Array, bases: list[Floats | None], allowed: float, largest_step: float, room: int
) -> Transformed:
    """Choose the factors and apply them, leaving most of the squared error `allowed` unspent."""
    choices = choose(tensor, bases, allowed, largest_step, room)
    transformed = core.transform(tensor, bases, choices, allowed)
    if transformed.lost > 0.4 * allowed:  # the samples missed something local
        del transformed
        precision = min(math.sqrt(allowed / sum_squares(tensor)), 1) / 20
        whole = [
            choice._replace(rank=len(choice.matrix))
            if basis is None
            else spanning(basis, precision)
            for choice, basis in zip(choices, bases, strict=True)
        ]
        return core.transform(tensor, bases, whole, allowed)
    return transformed


def balanced(
    promise: Promise, done: Transformed, budget: float, unit: float, margin: float, cells: int
) -> float:
    """The norm `budget`, once the blocks of a grid have traded error until their steps are equal.

    `budget` and the core are in `unit`s of the data; `margin`, a root mean square, comes on top.
    """
    if promise.balance is None:
        return budget
    rms = unit / math.sqrt(cells)

    def error_at(steps: Floats) -> Floats:
        return margin + rms * np.sqrt(done.lost + losses(done.core, steps / unit))

    return (promise.balance(error_at, margin + rms * budget, cells) - margin) / rms


def encode(buffer: Buffer, promise: Promise) -> Piece:
    """The buffer's snapshots as a piece. The buffer does not change."""
    moments, cells = buffer.moments, len(buffer) * math.prod(buffer.shape)
    inexact = promise.dtype.kind in "iu" and max(-moments.low, moments.high) > 2**52  # as float64
    if not cells or promise.dtype.kind == "b" or inexact:
        return _exact(buffer)
    if not moments.std:
        if promise.balance is not None:  # other blocks can use this one's share
            promise.balance(np.zeros_like, promise.allowed(moments), moments.cells)
        output = Output(Frame(moments.mean), moments.low, moments.high, promise.whole)
        record = prepare(buffer, output.frame, True)[1]
        data = pieces.write_transformed(len(buffer), False, output, record, b"")
        return Piece(data, moments, (), 0.0)
    piece = _lossy(buffer, promise)
    if piece is None:
        return _exact(buffer)
    return _exact_if_smaller(buffer, promise, piece)


def _exact_if_smaller(buffer: Buffer, promise: Promise, piece: Piece) -> Piece:
    """Few distinct values, or a few spikes on a floor, can cost less exactly than transformed."""
    moments, cells = buffer.moments, len(buffer) * math.prod(buffer.shape)
    ratio = cells * promise.dtype.itemsize / len(piece.data)
    spiky = min(moments.mean - moments.low, moments.high - moments.mean) < moments.std / 4
    if ratio < 2 or (ratio < 100 and (spiky or promise.is_delicate(moments))):
        steps = min(len(buffer), max(4, _EXACT_SAMPLE * len(buffer) // cells))
        span = slice((len(buffer) - steps) // 2, (len(buffer) + steps) // 2)
        sample = encode_exact(to_host(buffer.originals(span)))
        if len(sample) / steps < len(piece.data) / len(buffer):
            return min(_exact(buffer), piece, key=lambda candidate: len(candidate.data))
    return piece


def _exact(buffer: Buffer) -> Piece:
    def record(span: slice) -> bytes:
        block = to_host(buffer.originals(span))
        if buffer.storage_error:
            block = block.clip(buffer.moments.low, buffer.moments.high)
        return pack(len(block), encode_exact(block))

    blocks = spans(len(buffer), _EXACT_BLOCK // max(1, math.prod(buffer.shape)))
    data = pieces.write_exact(len(buffer), b"".join(each(buffer.rows, record, blocks)))
    return Piece(data, buffer.moments, (), buffer.storage_error)


def _lossy(buffer: Buffer, promise: Promise) -> Piece | None:
    """None if the promise is too close to the precision of the data or of the arithmetic."""
    moments, frame = buffer.moments, buffer.frame()
    cells, allowed = len(buffer) * math.prod(buffer.shape), promise.allowed(moments)
    delicate = promise.is_delicate(moments)
    single = buffer.single and not delicate
    single = single and noise(moments, frame.offset, True, cells) < 0.06 * allowed
    margin = buffer.storage_error + noise(moments, frame.offset, single, cells)
    margin += 0.0 if delicate else promise.rounding(moments)
    if not (margin < allowed / 2 < math.inf and allowed > promise.rounding(moments) / 16):
        return None
    budget = (allowed - margin) / frame.scale * math.sqrt(moments.cells)
    norm = moments.rms(frame.offset) / frame.scale * math.sqrt(cells)
    doubt = 2e-15 * norm  # how far one decoded value may differ on another machine
    largest_step, spend = math.inf, budget**2
    if promise.max_error is not None:
        largest_step = _STEP_PER_MAX_ERROR * promise.max_error / frame.scale
        spend = min(spend, cells * min(largest_step, budget) ** 2 / 12)
        if largest_step < 100 * doubt:
            return None

    tensor, record, missing = prepare(buffer, frame, single)
    transformed = decompose(tensor, [None] * tensor.ndim, spend, largest_step, 0)
    del tensor
    output = Output(frame, moments.low, moments.high, promise.whole)
    if not delicate:
        budget = balanced(promise, transformed, budget, frame.scale, margin, moments.cells)
    if delicate or moments.cells < _MOSTLY_KNOWN * cells:
        known = None if delicate else _known_cells(missing, transformed, moments.cells)
        check = _Check(buffer, promise, output, transformed, doubt if delicate else None, known)
        found = check.search(budget, largest_step)
    elif trial := search(transformed.core, budget**2 - transformed.lost, largest_step):
        found = _Checked(trial, math.sqrt(trial.squared_error + transformed.lost))
    else:
        found = None
    if found is None:
        return None
    coded = core.write(transformed, found.trial)
    data = pieces.write_transformed(len(buffer), single, output, record, coded, found.corrections)
    error = found.error / math.sqrt(moments.cells) * frame.scale + margin
    return Piece(data, moments, transformed.ranks(found.trial.quantiser), error)


def _known_cells(missing: Array, transformed: Transformed, cells: int) -> Array | None:
    """1 where any snapshot has a value and else 0, if one such mask will do for checking the error.

    The time factor does not change the norm under a fixed mask, so it need not be undone.
    """
    xp, layout = namespace(missing), Layout(missing.shape)
    if layout.folds_time or missing.shape[0] == 1 or transformed.core.shape[1:] != layout.shape[1:]:
        return None
    known = xp.astype(~xp.all(missing, axis=0, keepdims=True), transformed.core.dtype)
    if float(xp.sum(known)) * missing.shape[0] > 1.04 * cells:
        return None
    return xp.reshape(Layout(known.shape).arrange(known), layout.shape[1:])


class _Check(NamedTuple):
    """Decodes a quantised core and compares it with the buffer, over the cells not masked."""

    buffer: Buffer
    promise: Promise
    output: Output
    transformed: Transformed
    doubt: float | None  # None leaves the output's rounding to the caller's margin
    known: Array | None

    def search(self, budget: float, largest_step: float) -> _Checked | None:
        """Adjust the core's error until the measured one is just under `budget`."""
        buffer, transformed = self.buffer, self.transformed
        masked = len(buffer) * math.prod(buffer.shape) / buffer.moments.cells
        best, target, low, high = None, budget * masked**0.35, 0.0, math.inf
        if self.doubt is None and len(buffer) >= 48 and buffer.moments.cells > 1 << 18:
            target = self._calibrate(target, budget)
        for attempt in range(10):
            spend = target**2 - transformed.lost
            trial = search(transformed.core, spend, largest_step) if spend > 0 else None
            if trial is None:
                break
            checked = self._measure(trial)
            if checked.error <= budget:
                best, low = checked, target
                bound = trial.quantiser.step >= largest_step or not trial.nonzeros
                if bound or checked.error > _CLOSE * budget:
                    break
            else:
                high = target
            if best and attempt >= (2 if self.doubt is None else 5):
                break
            spent = math.sqrt(trial.squared_error + transformed.lost)
            target = spent * min(max(0.996 * budget / (checked.error + 1e-300), 0.4), 2.5)
            if not low < target < high:
                target = (low + high) / 2 if high < math.inf else 1.1 * low
        return best

    def _calibrate(self, target: float, budget: float) -> float:
        """Correct `target` from every seventh snapshot, so that one full check is likely to do."""
        spend = target**2 - self.transformed.lost
        trial = search(self.transformed.core, spend, math.inf, 0.2)
        if trial is None or not trial.nonzeros:
            return target
        error = self._measure(trial, 7).error
        spent = math.sqrt(trial.squared_error + self.transformed.lost)
        return spent * min(max(0.988 * budget / (error + 1e-300), 0.7), 1.5)

    def _measure(self, trial: Trial, stride: int = 1) -> _Checked:
        """The error of every `stride`-th snapshot or component, scaled up to all of them."""
        if self.known is not None:
            return _Checked(trial, self._in_space(trial, stride))
        shape = (len(self.buffer), *self.buffer.shape)
        rounded = self.transformed.rounded(trial.quantiser)
        matrices = [choice.matrix for choice in self.transformed.choices]
        xp, squares, records = namespace(rounded), 0.0, []
        box = [range(0, shape[0], stride), *map(range, shape[1:])]
        for times, block in core.expand(rounded, matrices, Layout(shape), box):
            for rows in spans(len(times), slab_size(block) // 4 // math.prod(shape[1:])):
                span = slice(times[rows][0], times[rows][-1] + 1, stride)
                if self.doubt is None:
                    single = block.dtype == xp.float32
                    errors = block[rows, ...] - self.buffer.tensor(self.output.frame, single, span)
                    errors = xp.where(xp.isnan(errors), 0.0, errors)
                else:
                    errors, record = self._correct(block[rows, ...], span)
                    records.append(record)
                squares += sum_squares(errors)
        corrections = b"".join(records)
        error = math.sqrt(squares * shape[0] / len(box[0]))
        return _Checked(trial, error, corrections and pack(self._step) + corrections)

    def _in_space(self, trial: Trial, stride: int) -> float:
        """A bound on the error of the known cells, which counts all that was lost in time."""
        part, quantiser = self.transformed.core[::stride, ...], trial.quantiser
        back = [None, *(like(part, choice.matrix.T) for choice in self.transformed.choices[1:])]
        wide, single = self.transformed.is_wide(quantiser), part.dtype == namespace(part).float32

        def one(span: slice) -> tuple[float, float]:
            errors = quantiser.values(quantiser.levels(part[span, ...], wide), single)
            errors -= part[span, ...]
            return sum_squares(multiply(errors, back) * self.known), sum_squares(errors)

        slabs = spans(part.shape[0], slab_size(part) // 4 // math.prod(part.shape[1:]))
        squares, everywhere = np.sum(each(part, one, slabs), axis=0).tolist()
        if stride > 1:
            squares *= trial.squared_error / max(everywhere, 1e-300)
        return math.sqrt(squares + self.transformed.lost)

    @property
    def _step(self) -> float:
        """Of the corrections. Half of it, doubled by rounding to the type, is within the bound."""
        return 0.9 * (self.promise.max_error or 0.0) / self.output.frame.scale

    def _correct(self, decoded: Array, span: slice) -> tuple[Array, bytes]:
        """Each cell's final error, and the corrections that bring it within `max_error`."""
        xp, originals = namespace(decoded), self.buffer.originals(span)
        errors = self._worst_errors(decoded, originals)
        if self.promise.max_error is None:
            return errors, b""
        bound = self.promise.max_error / self.output.frame.scale * (1 - 1e-6)
        levels = xp.round((self.output.frame.enter(originals) - decoded) / self._step)
        levels = xp.where(errors > bound, levels, 0.0)
        errors = self._worst_errors(decoded + self._step * levels, originals)
        errors = xp.where(errors > bound, math.inf, errors)
        return errors, pack(span.stop - span.start, core.write_levels(to_host(levels)))

    def _worst_errors(self, decoded: Array, originals: Array) -> Array:
        """In the frame's units, whichever way another machine's arithmetic tips the rounding."""
        xp, unit = namespace(decoded), Frame(0.0, self.output.frame.scale)
        exact, doubt = unit.enter(originals), self.doubt or 0.0
        low, high = (
            unit.enter(self.output.round(decoded + shift, self.promise.dtype))
            for shift in (-doubt, doubt)
        )
        return xp.where(xp.isnan(exact), 0.0, xp.maximum(high - exact, exact - low))
