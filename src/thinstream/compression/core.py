"""A tensor as factors and a core, the core as bytes, and the way back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.algebra.products import mode_dot
from thinstream.compression import coder
from thinstream.compression.budget import DOUBLE_NOISE, SINGLE_NOISE
from thinstream.compression.choice import Choice
from thinstream.compression.factors import Factor, Fixed
from thinstream.compression.layout import Layout, four_way
from thinstream.compression.passes import (
    each,
    empty,
    leading_spans,
    like,
    multiply,
    project,
    slab_size,
    spans,
    sum_squares,
    urgency,
)
from thinstream.compression.quantiser import THRESHOLD, Quantiser, Trial, peaks
from thinstream.compression.wire import Reader, damaged, pack

_STRIPE = 40_000  # nonzeros, enough that relearning the coder's contexts costs under 1%
_STRIPES = 64
_WORTH_CUTTING = 0.85, 0.6  # time and space, to this share: measuring the loss has a cost too
_BLOCK = 1 << 22  # values decoded at once
_EXPANDED = 1 << 26  # the most values held to save arithmetic in decoding


class Transformed(NamedTuple):
    core: Array
    choices: list[Choice]
    lost: float  # the squared norm of the directions left out
    peaks: list[Floats]

    def ranks(self, quantiser: Quantiser) -> tuple[int, ...]:
        """The core's shape without its trailing zeros."""
        alive = [np.flatnonzero(p > 0.99 * THRESHOLD * quantiser.step) for p in self.peaks]
        return tuple(int(rows[-1]) + 1 if rows.size else 0 for rows in alive)

    def is_wide(self, quantiser: Quantiser) -> bool:
        return bool(self.peaks[0].max() > 2.0**30 * quantiser.step)

    def rounded(self, quantiser: Quantiser) -> Array:
        """The core that decoding will find."""
        kept = self.core[tuple(map(slice, self.ranks(quantiser)))]
        result, single = empty(kept, kept.shape), kept.dtype == namespace(kept).float32

        def one(span: slice) -> None:
            levels = quantiser.levels(kept[span, ...], self.is_wide(quantiser))
            result[span, ...] = quantiser.values(levels, single)

        each(kept, one, leading_spans(kept))
        return result


def transform(
    tensor: Array, bases: list[Floats | None], choices: list[Choice], allowed: float
) -> Transformed:
    """Apply the factors, for an error of about `allowed`."""
    ranks = [choice.rank for choice in choices]
    for k, (choice, basis) in enumerate(zip(choices, bases, strict=True)):
        if basis is None and choice.rank > _WORTH_CUTTING[k > 0] * len(choice.matrix):
            ranks[k] = len(choice.matrix)
    kept, shape = [c.matrix[:rank].T for c, rank in zip(choices, ranks, strict=True)], tuple(ranks)
    energy = sum_squares(tensor) if any(m.shape[1] < len(m) for m in kept) else 0.0
    doubt = 3 * (SINGLE_NOISE if tensor.dtype == namespace(tensor).float32 else DOUBLE_NOISE)
    measured = doubt * energy > 0.025 * allowed  # else a difference of norms is good enough
    # The longest modes of equal promise go first, since their products are the most efficient.
    modes = sorted(range(tensor.ndim - 1, 0, -1), key=lambda k: urgency(shape[k], tensor.shape[k]))
    placed = [like(tensor, matrix.T) for matrix in kept]

    def in_space(source: Array, spent: bool) -> tuple[Array, float]:
        sizes = (source.shape[0], *shape[1:])
        result = source if spent and sizes == source.shape else empty(source, sizes)

        def one(span: slice) -> float:
            part, lost = source[span, ...], 0.0
            for mode in modes:
                if (basis := bases[mode]) is not None:
                    part = mode_dot(part, like(part, basis), mode)
                if measured and shape[mode] < part.shape[mode]:
                    part, loss = project(part, kept[mode], mode)
                    lost += loss
                elif shape[mode] < part.shape[mode] or not choices[mode].factor.is_identity:
                    part = mode_dot(part, placed[mode], mode)
            result[span, ...] = part
            return lost

        widest = max(math.prod(source.shape[1:]), math.prod(shape[1:]))
        return result, sum(each(source, one, spans(sizes[0], slab_size(source) // widest)))

    shrinkage = math.prod(shape[1:]) / math.prod(tensor.shape[1:])
    if urgency(sum(shape[1:]), sum(shape[1:]) / shrinkage) < urgency(shape[0], tensor.shape[0]):
        core, first = in_space(tensor, False)
        core, second = project(core, kept[0], 0, measured, overwrite=True)
    else:
        core, first = project(tensor, kept[0], 0, measured)
        core, second = in_space(core, True)
    lost = first + second
    if energy and not measured:
        lost = max(energy - sum_squares(core), 0.0) + doubt * energy
    return Transformed(core, choices, lost, peaks(core))


def write(transformed: Transformed, trial: Trial) -> bytes:
    """The factors and the quantised core, the latter in stripes that are coded independently."""
    quantiser = trial.quantiser
    ranks, wide = transformed.ranks(quantiser), transformed.is_wide(quantiser)
    if not all(ranks):
        return b""
    fields: list[int | float | bytes] = [quantiser.step, round((quantiser.bias + 1) * 2**14), wide]
    for (factor, _, _), rank in zip(transformed.choices, ranks, strict=True):
        learned = factor.learned[:rank]
        fields += [factor.fixed, rank, len(learned)]
        if len(learned):
            fields.append(write_levels(learned[np.newaxis]))
    kept = transformed.core[tuple(map(slice, ranks))]
    work = int(trial.nonzeros) + math.prod(ranks) // 100
    count = min(work // _STRIPE, 8 + work // (6 * _STRIPE), _STRIPES) if kept.ndim > 2 else 1
    stripes = _stripes(kept, quantiser, count)

    def rounded(rows: slice) -> Any:
        part = kept[..., rows, :] if kept.ndim > 2 else kept
        levels = np.empty(part.shape, np.int64 if wide else np.int32)
        for span in spans(part.shape[0], slab_size(part) // 4 // math.prod(part.shape[1:])):
            levels[span] = to_host(quantiser.levels(part[span, ...], wide))
        return levels.reshape(four_way(levels.shape))

    def code(levels: Any) -> bytes:
        return pack(levels.shape[2], coder.encode(levels))

    if isinstance(kept, np.ndarray):
        return pack(*fields) + b"".join(threads.each(lambda rows: code(rounded(rows)), stripes))
    return pack(*fields) + b"".join(threads.each(code, map(rounded, stripes)))


def _stripes(core: Array, quantiser: Quantiser, count: int) -> list[slice]:
    """About `count` runs of the coder's rows that take equally long."""
    height = four_way(core.shape)[2]
    if count < 2:
        return [slice(0, height)]
    xp = namespace(core)
    busy = xp.abs(core[:: max(1, core.shape[0] // 4), ...]) > THRESHOLD * quantiser.step
    others = tuple(axis for axis in range(core.ndim) if axis != core.ndim - 2)
    work = np.cumsum(to_host(xp.mean(xp.astype(busy, xp.float32), axis=others)) + 0.04)
    cuts = np.searchsorted(work, work[-1] * np.arange(1, count) / count) + 1
    edges = np.unique(np.r_[0, cuts, height]).tolist()
    return list(map(slice, edges, edges[1:]))


def write_levels(levels: Any) -> bytes:
    """Any array of whole numbers."""
    wide = bool(np.abs(levels).max() >= 2**30)
    levels = np.ascontiguousarray(levels, np.int64 if wide else np.int32)
    return pack(wide) + coder.encode(levels.reshape(four_way(levels.shape)))


def read_levels(data: bytes, shape: tuple[int, ...]) -> Any:
    return coder.decode(data[1:], four_way(shape), data[:1] == b"\1").reshape(shape)


def read(data: bytes, sizes: Sequence[int], single: bool) -> tuple[Floats, list[Floats]]:
    """The core and each mode's matrix, from what `write` wrote."""
    kind = np.float32 if single else np.float64
    if not data:
        return np.zeros((0,) * len(sizes), kind), [np.zeros((0, size)) for size in sizes]
    reader, matrices = Reader(data), []
    quantiser = Quantiser(reader.real(), reader.whole(2**15) / 2**14 - 1)
    wide = bool(reader.whole(1))
    for size in sizes:
        fixed, rank = Fixed(reader.whole(max(Fixed))), reader.whole(size)
        shape = (1, reader.whole(rank), size)
        learned = read_levels(reader.blob(), shape) if shape[1] else np.zeros(shape, np.int64)
        if not learned.any(axis=2).all():
            raise damaged("a learned vector is zero")
        matrices.append(Factor(fixed, learned[0]).matrix()[:rank])
    ranks = tuple(map(len, matrices))
    core, stripes, start = np.empty(four_way(ranks), kind), [], 0
    while start < core.shape[2]:
        stop = start + reader.whole(core.shape[2] - start)
        stripes.append((core[:, :, start:stop], reader.blob()))
        start = stop

    def decode(stripe: tuple[Floats, bytes]) -> None:
        part, data = stripe
        levels = coder.decode(data, part.shape, wide)
        for span in spans(len(part), slab_size(part) // 8 // max(1, math.prod(part.shape[1:]))):
            part[span] = quantiser.values(levels[span], single)

    threads.each(decode, stripes)
    return core.reshape(ranks), matrices


def expand(
    core: Array, matrices: list[Floats], layout: Layout, box: list[range]
) -> Iterator[tuple[range, Array]]:
    """The cells in `box`, as consecutive blocks of snapshots with their times.

    This spends `core`, unless it is read-only.
    """
    parts, crop = layout.select(box)
    rows = [
        like(core, matrix[:rank, part].T)
        for matrix, rank, part in zip(matrices, core.shape, parts, strict=True)
    ]
    if layout.folds_time:
        yield box[0], layout.restore(multiply(core, rows), crop)
        return
    time, space = rows[0], [None, *rows[1:]]
    snapshot = tuple(matrix.shape[0] for matrix in rows[1:])
    cells, rank = math.prod(snapshot), core.shape[0]
    if rank <= len(box[0]) and rank * cells <= _EXPANDED:  # fewer components than snapshots
        spare = core.shape[1:] == snapshot and (namespace(core) is not np or core.flags.writeable)
        whole = core if spare else empty(core, (rank, *snapshot))

        def one(span: slice) -> None:
            whole[span, ...] = multiply(core[span, ...], space)

        each(whole, one, leading_spans(whole))
        core, space = whole, [None]
    for span in spans(len(box[0]), max(_BLOCK, slab_size(core)) // cells):
        block = multiply(mode_dot(core, time[span, :], 0), space)
        yield box[0][span], layout.restore(block, crop)
