"""Slices and whole tensors as the solvers see them: checked, merged, and sparse or dense."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from thinstream.algebra.arrays import Floats, Integers, to_host
from thinstream.algebra.updates import Events, as_floats, require_ids
from thinstream.errors import InputError
from thinstream.gcp import cells
from thinstream.gcp.losses import Loss

Shape = tuple[int, ...]

MAX_ORDER = 16
# Within these, no solver's squares and cubes leave the range of a double.
_SMALLEST, _LARGEST = 1e-50, 1e50


class Sparse(NamedTuple):
    """Distinct cells with nonzero `values`. `missing` lists other cells, whose value is unknown."""

    shape: Shape
    values: Floats
    coords: Integers
    missing: Integers

    def sparse(self) -> "Sparse":
        return self

    def dense(self) -> "Dense":
        values = np.zeros(self.shape)
        values[tuple(self.coords.T)] = self.values
        return Dense(self.shape, values, self.missing)


class Dense(NamedTuple):
    """`values` is zero at the `missing` cells. It may be the caller's array: never write to it."""

    shape: Shape
    values: Floats
    missing: Integers

    def sparse(self) -> Sparse:
        count = np.count_nonzero(self.values != 0)
        coords, values = np.empty((count, len(self.shape)), np.int64), np.empty(count)
        if count:
            cells.nonzeros(self.values.reshape(-1), np.array(self.shape), coords, values)
        return Sparse(self.shape, values, coords, self.missing)

    def dense(self) -> "Dense":
        return self


Tensor = Sparse | Dense


class Reading(NamedTuple):
    tensor: Tensor
    squared_norm: float
    single: bool  # whether the caller's values were float32


def read(data: Any, mask: Any, loss: Loss, shape: Shape | None = None) -> Reading:
    """Check the caller's `data` against `loss`, and widen it to `shape` where that is larger."""
    if hasattr(data, "tocoo"):
        tensor, single = _read_events(Events.from_sparse(data), mask, loss, shape, data.shape)
    elif isinstance(data, Events):
        tensor, single = _read_events(data, mask, loss, shape, None)
    else:
        tensor, single = _read_array(data, mask, shape)
    flat = tensor.values.reshape(-1)
    squared_norm = float(np.vdot(flat, flat))
    if not _SMALLEST**2 <= squared_norm <= _LARGEST**2:
        _refuse(tensor, ~(np.abs(flat) <= _LARGEST), f"values must be finite, within {_LARGEST}")
        if squared_norm < 1:
            _refuse(tensor, flat != 0, f"some value must reach {_SMALLEST}; rescale the data")
    if squared_norm:
        _require_domain(tensor, loss)
    if shape is not None and tensor.shape != shape:
        tensor = widen(tensor, tuple(map(max, shape, tensor.shape)), loss)
    return Reading(tensor, squared_norm, single)


def widen(tensor: Tensor, shape: Shape, loss: Loss) -> Tensor:
    """`tensor` in a larger `shape`. The added cells are zero, or missing where zero is no value."""
    if tensor.shape == shape:
        return tensor
    if loss.domain != "positive" or not tensor.values.any():
        return tensor.sparse()._replace(shape=shape)
    values = np.pad(
        tensor.dense().values,
        [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)],
    )
    return Dense(shape, values, _cells_where(values == 0))


def without(tensor: Tensor, mode: int, ids: Integers, loss: Loss) -> Tensor:
    """`tensor` as `widen` would give it, had it lacked these ids of `mode`."""
    shape, values, coords, missing = tensor.sparse()
    gone = np.isin(coords[:, mode], ids)
    if loss.domain == "positive":
        missing = np.concatenate([missing, coords[gone]])
    return Sparse(shape, values[~gone], coords[~gone], missing)


def own(tensor: Tensor) -> Tensor:
    """`tensor` in a form to keep, which shares no memory with the caller's array."""
    if isinstance(tensor, Sparse) or density(tensor) < 0.1:
        return tensor.sparse()
    return tensor._replace(values=tensor.values.copy())


def stack(slices: Sequence[Tensor]) -> Tensor:
    """Slices of one shape as one tensor, with time as its last mode."""
    shape = (*slices[0].shape, len(slices))
    missing = np.concatenate([at_time(x.missing, t) for t, x in enumerate(slices)])
    if all(isinstance(x, Dense) for x in slices):
        return Dense(shape, np.stack([x.values for x in slices], axis=-1), missing)
    parts = [x.sparse() for x in slices]
    coords = np.concatenate([at_time(x.coords, t) for t, x in enumerate(parts)])
    return Sparse(shape, np.concatenate([x.values for x in parts]), coords, missing)


def at_time(coords: Integers, time: int) -> Integers:
    timed = np.empty((len(coords), coords.shape[1] + 1), np.int64)
    timed[:, :-1], timed[:, -1] = coords, time
    return timed


def compact(tensor: Sparse) -> tuple[Sparse, list[Integers]]:
    """`tensor` without the ids that it does not use, and each mode's ids that remain."""
    coords = np.concatenate([tensor.coords, tensor.missing])
    used = []
    for column in coords.T:
        ids, column[:] = np.unique(column, return_inverse=True)
        used.append(ids)
    count = len(tensor.values)
    return Sparse(tuple(map(len, used)), tensor.values, coords[:count], coords[count:]), used


def nnz(tensor: Tensor) -> int:
    return int(np.count_nonzero(tensor.values))


def density(tensor: Tensor) -> float:
    return nnz(tensor) / max(math.prod(tensor.shape) - len(tensor.missing), 1)


def _read_array(data: Any, mask: Any, shape: Shape | None) -> tuple[Tensor, bool]:
    masks = [] if mask is None else [mask]
    if type(data) is not np.ndarray:
        if hasattr(data, "mask") and np.ma.isMaskedArray(data):
            masks.append(np.ma.getmaskarray(data))
            data = data.data
        elif hasattr(data, "__cuda_array_interface__"):
            data = to_host(data)
    array = as_floats("the data", data)
    _require_order(array.ndim, shape)
    values = array.astype(np.float64, copy=bool(masks))
    missing: Integers = np.empty((0, array.ndim), np.int64)
    if masks:
        hidden = np.zeros(array.shape, bool)
        for each in masks:
            hidden[tuple(_read_mask(each, array.shape, True).T)] = True
        values[hidden], missing = 0, _cells_where(hidden)
    return Dense(array.shape, values, missing), array.dtype == np.float32


def _read_events(
    events: Events, mask: Any, loss: Loss, shape: Shape | None, stated: Shape | None
) -> tuple[Tensor, bool]:
    coords = events.coords
    if coords.shape == (0, 0):  # an empty list, which fits any order
        coords = np.empty((0, len(shape or ())), np.int64)
    else:
        _require_order(coords.shape[1], shape)
    coords = coords.copy()
    values = np.ones(len(coords)) if events.values is None else events.values.astype(np.float64)
    sizes = np.array(stated or shape or (0,) * coords.shape[1], np.int64)
    lowest, distinct = cells.survey(coords, sizes)
    if lowest < 0:
        require_ids(coords, coords.shape[1])
    missing: Integers = coords[:0]
    if mask is not None:
        missing = _read_mask(mask, tuple(sizes.tolist()), stated is not None)
        cells.survey(missing, sizes)
        # Missing cells go first, so that values under the mask merge into them and are dropped.
        coords, values = np.vstack([missing, coords]), np.append(np.zeros(len(missing)), values)
    if not distinct or len(missing):
        kept = slice(len(missing), cells.merge(cells.empty_table(len(values)), coords, values))
        coords, values = coords[kept], values[kept]
    if events.values is None:
        if loss.binary:
            values[:] = 1
    elif np.count_nonzero(values) < len(values):
        coords, values = coords[values != 0], values[values != 0]
    single = events.values is not None and events.values.dtype == np.float32
    return Sparse(tuple(sizes.tolist()), values, coords, missing), single


def _read_mask(mask: Any, shape: Shape, exact: bool) -> Integers:
    """The distinct cells that `mask` marks. If `exact`, they must lie within `shape`."""
    if isinstance(mask, Events) or hasattr(mask, "tocoo"):
        marked = read(mask, None, Loss.named("gaussian"), shape).tensor.sparse()
        if exact and marked.shape != shape:
            raise InputError(f"mask reaches shape {marked.shape}, but the data has shape {shape}")
        return marked.coords
    flags = np.asarray(mask)
    if flags.dtype != bool:
        raise InputError(f"mask must be boolean, True where a cell is missing, not {flags.dtype}")
    if flags.ndim != len(shape) or (exact and flags.shape != shape):
        raise InputError(f"mask has shape {flags.shape}, but the data has shape {shape}")
    return _cells_where(flags)


def _cells_where(flags: Any) -> Integers:
    return np.ascontiguousarray(np.argwhere(flags), np.int64)


def _require_order(order: int, shape: Shape | None) -> None:
    if shape is not None and order != len(shape):
        raise InputError(
            f"the slice has order {order}, but this model's slices have order {len(shape)} "
            "(a slice has no time mode)"
        )
    if not 1 <= order <= MAX_ORDER:
        raise InputError(f"the data has order {order}; it must be from 1 to {MAX_ORDER}")


def _require_domain(tensor: Tensor, loss: Loss) -> None:
    flat, needs = tensor.values.reshape(-1), f"the {loss.name} loss needs"
    if loss.binary:
        _refuse(tensor, (flat != 0) & (flat != 1), f"{needs} 0 or 1")
    elif loss.domain != "real" and flat.min() < 0:
        _refuse(tensor, flat < 0, f"{needs} values that are not negative")
    if loss.name == "custom":
        with np.errstate(all="ignore"):
            for function in (loss.value, loss.gradient):
                found = function(flat, np.full(flat.shape, 0.5))
                if np.shape(found) != flat.shape:
                    raise InputError("a Loss's functions must return an array shaped like x and m")
                wrong = ~np.isfinite(found) & ((flat != 0) | (loss.domain != "positive"))
                _refuse(tensor, wrong, f"{needs} values at which it is finite")
    if loss.domain == "positive" and density(tensor) < 1:
        raise InputError(f"some cells are 0, but {needs} positive values; mask those cells")


def _refuse(tensor: Tensor, wrong: Any, rule: str) -> None:
    if wrong.any():
        e = wrong.argmax()
        cell = tensor.coords[e] if isinstance(tensor, Sparse) else np.unravel_index(e, tensor.shape)
        value = tensor.values.flat[e]
        found = "NaN" if np.isnan(value) else "infinite" if np.isinf(value) else f"{value:g}"
        raise InputError(f"cell ({', '.join(map(str, cell))}) is {found}, but {rule}")
