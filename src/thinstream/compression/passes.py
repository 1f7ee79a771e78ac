"""The passes that read a whole tensor, for arrays of any array API library.

Tensors stay where they are. Matrices go in and come out as NumPy float64, since they are small.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers, beside, namespace, to_host
from thinstream.algebra.products import mode_dot

_HOST_SLAB = 1 << 19  # values; a slab and its products stay in the processor's cache
_DEVICE_SLAB = 1 << 26  # values; enough to hide the cost of launching a kernel
_RUN = 2048  # values summed in their own precision before float64 takes over


def slab_size(tensor: Array) -> int:
    """How many values of `tensor` to work on at once."""
    return _HOST_SLAB if isinstance(tensor, np.ndarray) else _DEVICE_SLAB


def each[Item, Result](
    tensor: Array, job: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`job` on each item: in threads on the host. A device's queue belongs to the caller."""
    return threads.each(job, items) if isinstance(tensor, np.ndarray) else list(map(job, items))


def spans(length: int, width: int) -> list[slice]:
    """Equal runs of at most `width` that cover `range(length)`."""
    count = -(-length // max(width, 1))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def leading_spans(tensor: Array) -> list[slice]:
    """Runs of the first mode, each about a slab."""
    return spans(tensor.shape[0], slab_size(tensor) // max(1, math.prod(tensor.shape[1:])))


def like(tensor: Array, matrix: Floats) -> Array:
    """`matrix` with the precision, library and device of `tensor`."""
    single = tensor.dtype == namespace(tensor).float32
    return beside(tensor, np.ascontiguousarray(matrix, np.float32 if single else np.float64))


def empty(tensor: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """An uninitialised array beside `tensor`, by default of its type."""
    kind = tensor.dtype if dtype is None else dtype
    return namespace(tensor).empty(shape, dtype=kind, device=tensor.device)


def sum_squares(tensor: Array) -> float:
    """The squared Frobenius norm, right to about the precision of one value."""
    xp = namespace(tensor)
    flat = xp.reshape(tensor, (-1,))
    if xp is not np:  # a device sums as a tree
        parts = spans(flat.shape[0], _DEVICE_SLAB)
        return sum(float(xp.sum(flat[part] * flat[part])) for part in parts)
    if flat.size > 16 * _HOST_SLAB:
        return sum(threads.each(sum_squares, (flat[s] for s in spans(flat.size, 4 * _HOST_SLAB))))
    whole = flat.size - flat.size % _RUN
    runs, rest = flat[:whole].reshape(-1, _RUN), flat[whole:]
    return float(np.vecdot(runs, runs).sum(dtype=np.float64)) + float(rest @ rest)


def _as_three_way(tensor: Array, mode: int) -> Array:
    shape = tensor.shape
    sizes = (math.prod(shape[:mode]), shape[mode], math.prod(shape[mode + 1 :]))
    return namespace(tensor).reshape(tensor, sizes)


def _slabs(cube: Array) -> Iterator[tuple[slice, slice, slice]]:
    """Indices that split a three-way array between its middle mode's fibres."""
    before, size, after = cube.shape
    fibres = max(slab_size(cube) // max(size, 1), 256)
    for outer in spans(before, fibres // max(after, 1)):
        for inner in spans(after, fibres):
            yield outer, slice(None), inner


def _fibres(cube: Array, single: bool = False) -> Array:
    """The middle mode's unfolding in float64, or float32 if `single`."""
    xp, (before, size, after) = namespace(cube), cube.shape
    columns, kind = xp.permute_dims(cube, (1, 0, 2)), xp.float32 if single else xp.float64
    if xp is np and before > 1 and after > 1:  # transposes and converts in one pass
        columns = np.ascontiguousarray(columns, kind)
    return xp.astype(xp.reshape(columns, (size, before * after)), kind, copy=False)


def fibre_slabs(tensor: Array, mode: int) -> Iterator[Array]:
    """The unfolding along `mode` in float64, a few columns at a time."""
    cube = _as_three_way(tensor, mode)
    return (_fibres(cube[index]) for index in _slabs(cube))


def sum_over_fibres(
    tensor: Array, mode: int, job: Callable[[Array], Array], single: bool = False
) -> Floats:
    """The sum of `job` over the `fibre_slabs`, in float32 if `single`, on the host."""
    cube = _as_three_way(tensor, mode)
    if math.prod(cube.shape) <= _HOST_SLAB:
        return to_host(job(_fibres(cube, single)))
    slabs = list(_slabs(cube))

    def one(run: slice) -> Floats:
        return to_host(sum(job(_fibres(cube[index], single)) for index in slabs[run]))

    return sum(each(tensor, one, threads.spans(len(slabs), 2)))  # type: ignore[return-value]


def gram(tensor: Array, mode: int, single: bool = False) -> Floats:
    """The Gram matrix of the unfolding along `mode`."""
    return sum_over_fibres(tensor, mode, lambda columns: columns @ columns.T, single)


@lru_cache(maxsize=64)
def _scattered(total: int, count: int) -> Integers:
    """One index from each of `count` equal runs, at a place that no period of a grid can follow."""
    jitter = np.arange(count) ** 2 * ((math.sqrt(5) - 1) / 2) % 1
    return np.minimum(((np.arange(count) + jitter) * (total / count)).astype(np.int64), total - 1)


def sample_fibres(tensor: Array, mode: int, count: int) -> Array:
    """About `count` fibres as float64 columns, scaled so that their Gram matrix is unbiased."""
    xp = namespace(tensor)
    cube = _as_three_way(tensor, mode)
    before, size, after = cube.shape
    total = before * after
    if total <= count:
        return _fibres(cube)
    outer, inner = (beside(tensor, part) for part in np.divmod(_scattered(total, count), after))
    if before == 1:
        columns = xp.take(cube[0, ...], inner, axis=1)
    elif xp is np:
        columns = cube[outer, :, inner].T
    else:
        along = xp.arange(size, device=tensor.device)[:, None]
        columns = cube[outer[None, :], along, inner[None, :]]
    return xp.astype(columns, xp.float64) * math.sqrt(total / count)


def project(
    tensor: Array, basis: Floats, mode: int, measured: bool = True, overwrite: bool = False
) -> tuple[Array, float]:
    """Coordinates along `mode` in the orthonormal columns of `basis`, and the squared norm lost.

    The loss, if it is `measured`, is that of the residual itself: a difference of norms would
    cancel. The result may `overwrite` the tensor.
    """
    size, rank = basis.shape
    measured = measured and rank < size
    if not measured and math.prod(tensor.shape) <= _HOST_SLAB:
        return mode_dot(tensor, like(tensor, basis.T), mode), 0.0
    cube = _as_three_way(tensor, mode)
    down, up, outside = like(tensor, basis.T), None, None
    if measured and 2 * rank > size and cube.shape[0] * cube.shape[2] > 32 * size:
        outside = like(tensor, np.linalg.qr(basis, "complete")[0][:, rank:].T)
    elif measured:
        up = like(tensor, basis)
    shape = (cube.shape[0], rank, cube.shape[2])
    result = cube if overwrite and rank == size else empty(tensor, shape)

    def one(index: tuple[slice, slice, slice]) -> float:
        slab = cube[index]
        if isinstance(slab, np.ndarray) and shape[2] > 1 and result is not cube:
            inside = np.matmul(down, slab, out=result[index])
        else:
            result[index] = inside = mode_dot(slab, down, 1)
        if up is None:
            return 0.0 if outside is None else sum_squares(mode_dot(slab, outside, 1))
        residual = mode_dot(inside, up, 1)
        residual -= slab
        return sum_squares(residual)

    lost = sum(each(tensor, one, _slabs(cube)))
    sizes = (*tensor.shape[:mode], rank, *tensor.shape[mode + 1 :])
    return namespace(tensor).reshape(result, sizes), lost


def multiply(tensor: Array, matrices: list[Array | None]) -> Array:
    """Multiply each mode by its matrix, if it has one, in the order that costs least."""
    shapes = {k: m.shape for k, m in enumerate(matrices) if m is not None}
    for mode in sorted(shapes, key=lambda k: urgency(*shapes[k])):
        tensor = mode_dot(tensor, matrices[mode], mode)
    return tensor


def urgency(rows: float, columns: float) -> float:
    """Mode products take the fewest flops in rising order of this, given their matrices' shapes."""
    return 1 / max(columns, 1) - 1 / max(rows, 1)


def stack_padded(tensors: list[Array]) -> Array:
    """Join along the first mode, in the first's type, padded with zeros to the last's sizes."""
    first, pieces, start = tensors[0], [], 0
    shape = (sum(tensor.shape[0] for tensor in tensors), *tensors[-1].shape[1:])
    xp = namespace(first)
    joined = xp.zeros(shape, dtype=first.dtype, device=first.device)
    for tensor in tensors:
        pieces += [(start + span.start, tensor[span, ...]) for span in leading_spans(tensor)]
        start += tensor.shape[0]

    def copy(piece: tuple[int, Array]) -> None:
        at, rows = piece
        index = slice(at, at + rows.shape[0]), *map(slice, rows.shape[1:])
        joined[index] = rows if xp is np else xp.astype(rows, first.dtype, copy=False)

    each(first, copy, pieces)
    return joined
