"""From what a caller passes to `update` to checked changes in the three forms that rules take."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import Events, Outer
from thinstream.algebra.arrays import Floats
from thinstream.algebra.updates import as_floats, require_finite, require_ids
from thinstream.errors import InputError
from thinstream.tracking import layout as at
from thinstream.tracking.tracker import Tracker

_SPARSE = 0.1  # arrays with a smaller share of nonzeros are kept as cells
_SMALL = 4096  # and so are arrays with fewer cells


class Cells(NamedTuple):
    coords: NDArray[np.int64]
    values: Floats
    shape: tuple[int, ...]

    def add_to(self, tracker: Tracker, time: float, sign: float = 1.0) -> None:
        if len(self.coords):
            coords = np.require(self.coords, np.int64, ["C", "W"])
            tracker.add_cells(coords, np.multiply(self.values, sign, dtype=float), time)
        tracker.extend(self.shape, time)


class Block(NamedTuple):
    array: Floats
    peak: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def add_to(self, tracker: Tracker, time: float, sign: float = 1.0) -> None:
        tracker.add_block(self.array if sign > 0 else -self.array, self.peak, time)


class Terms(NamedTuple):
    """`peak` times a sum of outer products of columns whose entries are at most 1."""

    factors: list[Floats]
    peak: float

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.factors))

    def add_to(self, tracker: Tracker, time: float, sign: float = 1.0) -> None:
        tracker.add_outer([self.factors[0] * sign, *self.factors[1:]], self.peak, time)


Change = Cells | Block | Terms


def writable(array: NDArray[Any]) -> NDArray[Any]:
    """Kernels only read their input, but a read-only array would compile each a second time."""
    return array if array.flags.writeable else array.copy()


def checked(change: Any, order: int) -> tuple[Change, bool | None]:
    """`change` in its cheapest form, and whether it is float32, or None if it has no values."""
    if isinstance(change, Outer):
        _require_order("Outer", len(change.factors), order)
        single = all(factor.itemsize == 4 for factor in change.factors)
        return _from_factors(change.factors), single if change.factors[0].size else None
    if isinstance(change, Events):
        return _from_events(change, order, ())
    if hasattr(change, "tocoo"):
        _require_order("the sparse array", change.ndim, order)
        return _from_events(Events.from_sparse(change), order, change.shape)
    if not hasattr(change, "__array__") or hasattr(change, "columns"):
        raise InputError(
            "update takes Events, Outer, a SciPy sparse array or a NumPy array, "
            f"not {type(change).__name__}; Stream takes tables"
        )
    array = as_floats("the array", change)
    _require_order("the array", array.ndim, order)
    return _from_array(array), array.itemsize == 4 if array.size else None


def check_events(events: Events, order: int) -> None:
    events.check(order)
    if events.coords.max(initial=0) > at.MAX_ID:
        raise InputError(f"the id {events.coords.max()} is above the limit of 2**56 - 1")
    if events.values is not None:
        _require_range("values", float(np.abs(events.values).max(initial=0)))


def as_time(time: object) -> float:
    value = as_floats("time", time)  # type: ignore[arg-type]
    if value.ndim or not np.isfinite(value):
        raise InputError(f"time must be one finite number, not {time!r}")
    return float(value)


def slices(values: Any, mode: int, order: int) -> tuple[Cells, bool]:
    """Cells from one slice along `mode`, at id 0, or from several; and whether it was one."""
    if hasattr(values, "tocoo"):
        events, shape = Events.from_sparse(values), values.shape
    elif isinstance(values, Events):
        events = values
        require_ids(events.coords, events.coords.shape[1])
        shape = tuple(events.coords.max(axis=0) + 1) if len(events) else (0,) * (order - 1)
    else:
        array = as_floats("values", values)
        require_finite("values", array)
        events, shape = Events(np.argwhere(array), array[array != 0]), array.shape
    if len(shape) not in (order - 1, order):
        raise InputError(f"a slice of this model has order {order - 1}, not {len(shape)}")
    if one := len(shape) < order:
        coords = np.insert(events.coords.reshape(-1, order - 1), mode, 0, axis=1)
        events, shape = Events(coords, events.values), (*shape[:mode], 1, *shape[mode:])
    return _from_events(events, order, shape)[0], one


def _require_order(name: str, found: int, order: int) -> None:
    if found != order:
        raise InputError(f"{name} has order {found}, but the model has order {order}")


def _require_range(name: str, peak: float) -> None:
    if peak > at.MAX_VALUE:
        raise InputError(f"{name} reaches {peak:g}, and the limit is {at.MAX_VALUE:g}")


def _from_events(events: Events, order: int, shape: tuple[int, ...]) -> tuple[Cells, bool | None]:
    check_events(events, order)
    values = np.ones(len(events)) if events.values is None else events.values
    cells = Cells(events.coords.reshape(-1, order), values, shape)
    return cells, values.itemsize == 4 if len(values) else None


def _from_array(array: Floats) -> Change:
    peak = float(max(array.max(initial=0), -array.min(initial=0)))
    if not math.isfinite(peak):
        require_finite("array", array)
    _require_range("the array", peak)
    if array.size >= _SMALL and np.count_nonzero(array) >= _SPARSE * array.size:
        return Block(array, peak)
    return Cells(np.ascontiguousarray(np.argwhere(array)), array[array != 0], array.shape)


def _from_factors(factors: list[Floats]) -> Change:
    for mode, factor in enumerate(factors):
        require_finite(f"Outer's factor {mode}", factor)
    peaks = np.array([np.abs(factor).max(axis=0, initial=0) for factor in factors], float)
    with np.errstate(over="ignore", invalid="ignore"):
        strengths = np.nan_to_num(peaks.prod(axis=0), posinf=math.inf)
    _require_range("Outer", peak := float(strengths.max(initial=0)))
    used = strengths > 0
    units = [f[:, used] / largest[used] for f, largest in zip(factors, peaks, strict=True)]
    cells = np.prod([np.count_nonzero(unit, axis=0) for unit in units], 0, float).sum()
    if cells > max(_SMALL, sum(unit.size for unit in units)):
        return Terms([units[0] * (strengths[used] / peak), *units[1:]], peak)
    coords, values = [np.empty((0, len(units)), np.int64)], [np.empty(0)]
    for term, strength in enumerate(strengths[used]):
        grid = np.meshgrid(*(np.flatnonzero(unit[:, term]) for unit in units), indexing="ij")
        coords.append(np.stack(grid, axis=-1).reshape(-1, len(units)))
        entries = (unit[ids.ravel(), term] for unit, ids in zip(units, grid, strict=True))
        values.append(math.prod(entries, start=strength))
    return Cells(np.concatenate(coords), np.concatenate(values), tuple(map(len, factors)))
