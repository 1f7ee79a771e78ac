"""What StreamingSVD and StreamingTucker share: a Tucker model of any order under updates."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinstream import settings
from thinstream.algebra import Events, Outer, Tucker, devices
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.updates import as_coords, as_floats, require_finite, require_ids
from thinstream.errors import InputError
from thinstream.tracking import layout as at
from thinstream.tracking import subspace
from thinstream.tracking.dense import pad
from thinstream.tracking.retained import Retained

MAX_RANK = 2000
_NONE = np.empty(0)
_SPARSE = 0.1  # arrays with a smaller share of nonzeros are kept as cells
_SMALL = 4096  # and so are arrays with fewer cells


def _writable(array: NDArray[Any]) -> NDArray[Any]:
    """Kernels only read their input, but a read-only array would compile each a second time."""
    return array if array.flags.writeable else array.copy()


def _require_range(name: str, peak: float) -> None:
    if peak > at.MAX_VALUE:
        raise InputError(f"{name} reaches {peak:g}, and the limit is {at.MAX_VALUE:g}")


class TrackedModel:
    """The leading structure of a tensor A that is the decayed sum of all updates so far."""

    def __init__(
        self, ranks: tuple[int, ...], half_life: float | None, memory: int | str, device: str
    ) -> None:
        self.ranks = ranks
        self.half_life = half_life
        if half_life is not None:
            self.half_life = settings.positive_number("half_life", half_life)
        self.memory = settings.byte_count("memory", memory)
        self._rule = Retained(ranks, self.half_life, self.memory, devices.library(device))
        self._device = device
        self._single: bool | None = None  # whether every update so far was float32
        if self.memory < (least := self._rule.least_memory):
            raise InputError(
                f"memory={memory!r} is too small for this rank: give {least / 1e6:.2f}MB or more"
            )

    def update(self, change: Any, time: float | None = None) -> Self:
        """Add `Events`, an `Outer`, a SciPy sparse array or a dense array to A.

        `time` dates the whole change. Without it each event takes one tick, and an array or an
        `Outer` takes one in all. A change that is refused leaves the model as it was.
        """
        if isinstance(change, Events):
            if time is not None:
                if change.times is not None:
                    raise InputError("give the events' times or time=, not both")
                self._add_cells(change, self._time(time), ())
            elif len(change.coords):
                self._add_events(change)
        elif isinstance(change, Outer):
            self._add_outer(change.factors, self._time(time))
        elif hasattr(change, "tocoo"):
            self._require_order("the sparse array", change.ndim)
            self._add_cells(Events.from_sparse(change), self._time(time), change.shape)
        elif hasattr(change, "__array__") and not hasattr(change, "columns"):
            self._add_array(as_floats("the array", change), self._time(time))
        else:
            raise InputError(
                "update takes Events, Outer, a SciPy sparse array or a NumPy array, "
                f"not {type(change).__name__}; Stream takes tables"
            )
        return self

    def _add_events(self, events: Events) -> None:
        values, times = events.values, events.times
        single = values is not None and values.itemsize == 4
        values = _NONE if values is None else values.astype(float) if single else _writable(values)
        times = _NONE if times is None else _writable(times)
        if not self._rule.add_events(_writable(events.coords), values, times):
            events.check(self.order)
            self._require_ids(events.coords)
            _require_range("values", np.abs(values).max())
        self._single = single and self._single is not False

    def _add_cells(self, events: Events, time: float, shape: tuple[int, ...]) -> None:
        if len(events):
            self._add_events(Events(events.coords, events.values, time))
        self._rule.extend(shape, time)

    def _add_array(self, array: Floats, time: float) -> None:
        self._require_order("the array", array.ndim)
        peak = float(max(array.max(initial=0), -array.min(initial=0)))
        if not math.isfinite(peak):
            require_finite("array", array)
        _require_range("the array", peak)
        if array.size < _SMALL or np.count_nonzero(array) < _SPARSE * array.size:
            self._add_cells(Events(np.argwhere(array), array[array != 0]), time, array.shape)
        else:
            self._rule.add_block(array, peak, time)
            self._single = array.itemsize == 4 and self._single is not False

    def _add_outer(self, factors: list[Floats], time: float) -> None:
        self._require_order("Outer", len(factors))
        for mode, factor in enumerate(factors):
            require_finite(f"Outer's factor {mode}", factor)
        shape = tuple(map(len, factors))
        peaks = np.array([np.abs(factor).max(axis=0, initial=0) for factor in factors], float)
        with np.errstate(over="ignore", invalid="ignore"):
            strengths = np.nan_to_num(peaks.prod(axis=0), posinf=math.inf)
        _require_range("Outer", peak := strengths.max(initial=0))
        single = all(f.itemsize == 4 for f in factors) and self._single is not False
        used = strengths > 0
        units = [f[:, used] / largest[used] for f, largest in zip(factors, peaks, strict=True)]
        cells = np.prod([np.count_nonzero(unit, axis=0) for unit in units], 0, float).sum()
        if cells <= max(_SMALL, sum(unit.size for unit in units)):
            self._add_cells(_cells_of(units, strengths[used]), time, shape)
        else:
            self._rule.add_outer([units[0] * (strengths[used] / peak), *units[1:]], peak, time)
        self._single = single

    def _time(self, time: float | None) -> float:
        if time is None:
            return (self.now or 0.0) + 1
        value = as_floats("time", time)
        if value.ndim or not np.isfinite(value):
            raise InputError(f"time must be one finite number, not {time!r}")
        return float(value)

    def _require_order(self, name: str, order: int) -> None:
        if order != self.order:
            raise InputError(f"{name} has order {order}, but the model has order {self.order}")

    def _require_ids(self, coords: NDArray[np.int64]) -> None:
        require_ids(coords, self.order)
        if coords.max(initial=0) > at.MAX_ID:
            raise InputError(f"the id {coords.max()} is above the limit of 2**56 - 1")

    def predict(self, coords: ArrayLike) -> Floats:
        """The model at the (n, order) cells `coords`, and 0 where an id is new. O(core) a cell."""
        cells = _writable(as_coords(coords))
        out = np.empty(len(cells))
        if not self._rule.predict(cells, out):
            self._require_ids(cells)
        return out.astype(np.float32) if self._single else out

    def refresh(self) -> Self:
        """Converge now, to the singular values that a batch method would give."""
        self._rule.refresh(converge=True)
        return self

    def forget(self, mode: int, ids: ArrayLike) -> None:
        """Set A to zero wherever `mode` has one of these ids, so that they can be used anew."""
        mode = settings.whole_number("mode", mode, 0, self.order - 1)
        numbers = as_coords(np.reshape(ids, (-1, 1)))[:, 0]
        if (unknown := numbers[(numbers < 0) | (numbers >= self.shape[mode])]).size:
            raise InputError(f"mode {mode} has no id {unknown[0]}; its size is {self.shape[mode]}")
        self._rule.forget(mode, numbers)

    def faded(self, mode: int) -> NDArray[np.bool_]:
        """For each id of `mode`, whether nothing of it is retained."""
        mode = settings.whole_number("mode", mode, 0, self.order - 1)
        faded = np.ones(self.shape[mode], bool)
        faded[self._rule.cells.numbers()[mode]] = False
        return faded

    def _tucker(self) -> Tucker:
        """The model in HOSVD form, with a row for every id."""
        (core, rows), ids = self._rule.model()
        rotations, core = subspace.diagonalise(core)
        ranks = tuple(map(min, self.ranks, self.shape))
        if self.order == 2:
            ranks = (min(ranks),) * 2
        factors = [
            _spread(block @ rotation[:, :rank], numbers, size, rank, self.dtype)
            for block, rotation, numbers, size, rank in zip(
                rows, rotations, ids, self.shape, ranks, strict=True
            )
        ]
        core = pad(subspace.leading(core, ranks), ranks) * self._rule.unit
        return Tucker(core.astype(self.dtype), factors)

    @property
    def error(self) -> float:
        """||A - model|| / ||A|| in the Frobenius norm; an upper bound unless `error_is_exact`."""
        error = self._rule.error()
        return error + 2.0**-22 if self._single and error else error  # results are rounded

    @property
    def error_is_exact(self) -> bool:
        """Whether all of A is retained, which makes `error` exact up to rounding."""
        return self._rule.lost == 0

    @property
    def norm(self) -> float:
        """The Frobenius norm of what is retained of A."""
        return self._rule.norms()[0] * self._rule.unit

    @property
    def order(self) -> int:
        return len(self.ranks)

    @property
    def shape(self) -> tuple[int, ...]:
        """The largest id of each mode, plus 1."""
        return tuple(self._rule.modes[:, at.SIZE].tolist())

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of results: float32 if every update was, and otherwise float64."""
        return np.dtype(np.float32 if self._single else np.float64)

    @property
    def now(self) -> float | None:
        """The latest time seen."""
        now = float(self._rule.tally["now"])
        return now if now > -math.inf else None

    @property
    def cells(self) -> int:
        """How many sparse cells are retained."""
        return len(self._rule.cells)

    @property
    def nbytes(self) -> int:
        """How much of `memory` is in use."""
        return self._rule.nbytes

    @property
    def device(self) -> str:
        """Where large refreshes run: "cpu" or "cuda". A loaded model starts on "cpu"."""
        return self._device

    @device.setter
    def device(self, device: str) -> None:
        self._rule.xp, self._device = devices.library(device), device

    def to_state(self) -> dict[str, Any]:
        return {
            "ranks": self.ranks,
            "half_life": self.half_life,
            "memory": self.memory,
            "float32": self._single,
            "retained": self._rule.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        model = cls.__new__(cls)
        model.__setstate__(state)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return self.to_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        ranks = tuple(settings.whole_number("rank", rank, 1, MAX_RANK) for rank in state["ranks"])
        settings.whole_number("order", len(ranks), 2, at.MAX_ORDER)
        TrackedModel.__init__(self, ranks, state["half_life"], state["memory"], "cpu")
        self._single = state["float32"]
        self._rule.restore(state["retained"])

    def __repr__(self) -> str:
        rank = f"rank {self.ranks[0]}" if self.order == 2 else f"ranks {self.ranks}"
        error = f"error {'' if self.error_is_exact else 'at most '}{self.error:.4g}"
        return f"<{type(self).__name__}: shape {self.shape}, {rank}, {error}>"


def _cells_of(factors: list[Floats], weights: Floats) -> Events:
    """The nonzero cells of a weighted sum of outer products."""
    coords, values = [np.empty((0, len(factors)), np.int64)], [np.empty(0)]
    for term, weight in enumerate(weights):
        grid = np.meshgrid(*(np.flatnonzero(factor[:, term]) for factor in factors), indexing="ij")
        coords.append(np.stack(grid, axis=-1).reshape(-1, len(factors)))
        entries = (factor[ids.ravel(), term] for factor, ids in zip(factors, grid, strict=True))
        values.append(math.prod(entries, start=weight))
    return Events(np.concatenate(coords), np.concatenate(values))


def _spread(rows: Floats, ids: Integers, size: int, rank: int, dtype: np.dtype[Any]) -> Floats:
    """A (size, rank) factor with `rows` at `ids`, completed by orthonormal columns if short."""
    live = rows.shape[1]
    factor = np.zeros((size, rank))
    factor[ids, :live] = rows
    if live < rank:  # vectors on the first `rank` ids have room to be orthogonal to the rest
        factor[:rank, live:] = np.linalg.qr(factor[:rank, :live], mode="complete").Q[:, live:]
    return factor.astype(dtype, copy=False)
