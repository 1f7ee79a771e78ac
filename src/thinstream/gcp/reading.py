"""The caller's slices, tensors and masks: checked, and put in the solvers' form."""

from typing import Any, NamedTuple

import numpy as np

from thinstream.algebra.arrays import Integers
from thinstream.algebra.updates import Events, as_floats, require_ids
from thinstream.errors import InputError
from thinstream.gcp import cells
from thinstream.gcp.losses import Loss
from thinstream.gcp.tensors import (
    Dense,
    Shape,
    Sparse,
    Tensor,
    cells_where,
    density,
    reserving,
    widen,
)

MAX_ORDER = 16
# Within these, no solver's squares and cubes leave the range of a double.
_SMALLEST, _LARGEST = 1e-50, 1e50


class Reading(NamedTuple):
    tensor: Tensor
    squared_norm: float
    single: bool  # whether the caller's values were float32


def read(
    data: Any, mask: Any, loss: Loss, shape: Shape | None = None, narrow: bool = False
) -> Reading:
    """Check the caller's `data` against `loss`, and widen it to `shape` where that is larger.

    With `narrow`, a float32 array of ordinary magnitude stays float32.
    """
    tensor, single = unchecked(data, mask, loss.binary, shape)
    if single and not (narrow and 1e-8 < np.vdot(tensor.values, tensor.values) < 1e25):
        tensor = tensor._replace(values=tensor.values.astype(np.float64, copy=False))
    flat = tensor.values.reshape(-1)
    with reserving(tensor, loss):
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


def unchecked(data: Any, mask: Any, binary: bool, shape: Shape | None) -> tuple[Tensor, bool]:
    """The tensor, whatever its values, and whether they were float32."""
    if isinstance(data, Events):
        return _read_events(data, mask, binary, shape, None)
    if hasattr(data, "tocoo"):
        return _read_events(Events.from_sparse(data), mask, binary, shape, data.shape)
    return _read_array(data, mask, shape)


def _read_array(data: Any, mask: Any, shape: Shape | None) -> tuple[Tensor, bool]:
    masks = [] if mask is None else [mask]
    if type(data) is not np.ndarray and hasattr(data, "mask") and np.ma.isMaskedArray(data):
        masks.append(np.ma.getmaskarray(data))
        data = data.data
    array = as_floats("the data", data)
    _require_order(array.ndim, shape)
    values = array.astype(np.float64) if masks else array
    missing: Integers = np.empty((0, array.ndim), np.int64)
    if masks:
        hidden = np.zeros(array.shape, bool)
        for each in masks:
            hidden[tuple(_read_mask(each, array.shape, True).T)] = True
        values[hidden], missing = 0, cells_where(hidden)
    return Dense(array.shape, values, missing), array.dtype == np.float32


def surveyed(
    events: Events, shape: Shape | None, stated: Shape | None
) -> tuple[Integers, Shape, bool]:
    """The checked ids, the shape that covers them, and whether they strictly ascend."""
    coords = events.coords
    if coords.shape == (0, 0):  # an empty list, which fits any order
        coords = np.empty((0, len(shape or ())), np.int64)
    else:
        _require_order(coords.shape[1], shape)
    sizes, negative, ascending = cells.extent(coords := _plain(coords), stated or shape)
    if negative:
        require_ids(coords, coords.shape[1])
    return coords, sizes, ascending


def _read_events(
    events: Events, mask: Any, binary: bool, shape: Shape | None, stated: Shape | None
) -> tuple[Tensor, bool]:
    coords, sizes, ascending = surveyed(events, shape, stated)
    given = events.values
    values = np.ones(len(coords)) if given is None else _plain(given.astype(np.float64, copy=False))
    missing: Integers = coords[:0]
    if mask is not None:
        missing = _read_mask(mask, sizes, stated is not None)
        sizes = cells.extent(missing, sizes)[0]
        # Missing cells go first, so that values under the mask merge into them and are dropped.
        coords, values = np.vstack([missing, coords]), np.append(np.zeros(len(missing)), values)
        kept = slice(len(missing), cells.merge(cells.empty_table(len(values)), coords, values))
        coords, values = coords[kept], values[kept]
    elif not ascending:
        coords, values = cells.distinct(coords, values)
    if given is None:
        if binary:
            values[:] = 1
    elif not values.all():
        coords, values = coords[values != 0], values[values != 0]
    return Sparse(sizes, values, coords, missing), given is not None and given.dtype == np.float32


def _plain(array: Any) -> Any:
    """A read-only array would have every kernel compiled a second time."""
    return array if array.flags.writeable else array.copy()


def _read_mask(mask: Any, shape: Shape, exact: bool) -> Integers:
    """The distinct cells that `mask` marks. If `exact`, they must lie within `shape`."""
    if isinstance(mask, Events) or hasattr(mask, "tocoo"):
        marked = read(mask, None, Loss.named("gaussian"), shape).tensor.sparse()
        if exact and marked.shape != shape:
            raise InputError(f"mask reaches shape {marked.shape}, but the data has shape {shape}")
        return marked.coords.copy()
    flags = np.asarray(mask)
    if flags.dtype != bool:
        raise InputError(f"mask must be boolean, True where a cell is missing, not {flags.dtype}")
    if flags.ndim != len(shape) or (exact and flags.shape != shape):
        raise InputError(f"mask has shape {flags.shape}, but the data has shape {shape}")
    return cells_where(flags)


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
