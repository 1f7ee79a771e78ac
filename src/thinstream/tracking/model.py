"""What StreamingSVD and StreamingTucker share: a Tucker model of any order under updates."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinstream import settings
from thinstream.algebra import Events, Tucker
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.updates import as_coords
from thinstream.errors import InputError
from thinstream.tracking import changes, readout, rules
from thinstream.tracking.changes import writable
from thinstream.tracking.ranks import as_ranks
from thinstream.tracking.retained import Retained
from thinstream.tracking.tracker import Rule, Tracker
from thinstream.tracking.window import Window

_NONE = np.empty(0)
_SETTINGS = ("ranks", "half_life", "window", "window_events", "rule")
_RULES = ("Brand", "KochLubich", "SparseBrand")


class TrackedModel:
    """The leading structure of a tensor A that is the sum of all updates, decayed or windowed."""

    def __init__(
        self,
        ranks: Sequence[int],
        half_life: float | None = None,
        window: float | None = None,
        window_events: int | None = None,
        rule: Rule | None = None,
        memory: int | str = "1GB",
    ) -> None:
        self.ranks, self.order = as_ranks(ranks), len(ranks)
        if half_life is not None:
            half_life = settings.positive_number("half_life", half_life)
        if window is not None:
            window = settings.positive_number("window", window)
        if window_events is not None:
            window_events = settings.whole_number("window_events", window_events, 1, 2**50)
        if window and window_events:
            raise InputError("give window or window_events, not both")
        if rule is not None and type(rule).__name__ not in _RULES:
            known = ", ".join(f"ts.{name}()" for name in _RULES)
            raise InputError(f"rule must be None or one of {known}, not {rule!r}")
        self.half_life, self.window, self.window_events = half_life, window, window_events
        self.rule, self.memory = rule, settings.byte_count("memory", memory)
        length = window or window_events
        self._log = Window(self.order, length, not window, self.memory) if length else None
        self._tracker: Tracker = (
            Retained(self.ranks, half_life, self.memory, evicts=not length)
            if rule is None
            else rule.start(self.ranks, half_life, self.memory)
        )
        self._single: bool | None = None  # whether every update so far was float32
        self._ticked = False  # whether any came without a time

    # Changing

    def update(self, change: Any, time: float | None = None) -> Self:
        """Add `Events`, an `Outer`, a SciPy sparse array or a dense array to A.

        `time` dates the whole change. Without it each event takes one tick, and an array or an
        `Outer` takes one in all. A change that is refused leaves the model as it was.
        """
        if not isinstance(change, Events):
            self._add(*changes.checked(change, self.order), time)
            return self
        coords, values, times = change.coords, change.values, change.times
        if time is not None:
            if times is not None:
                raise InputError("give the events' times or time=, not both")
            times = np.full(len(coords), changes.as_time(time))
        if not len(coords):
            if time is not None:
                self._add(*changes.checked(change, self.order), time)
            return self
        single = values is not None and values.itemsize == 4
        values = _NONE if values is None else values.astype(float) if single else writable(values)
        times = _NONE if times is None else writable(times)
        if self._log is not None:
            self._log.add_events(self._tracker, writable(coords), values, times)
        elif not self._tracker.add_events(writable(coords), values, times):
            changes.check_events(change, self.order)
        self._single = single and self._single is not False
        if times is _NONE:
            self._ticked = True
        return self

    def _add(self, change: changes.Change, single: bool | None, time: float | None) -> None:
        when = (self.now or 0.0) + 1 if time is None else changes.as_time(time)
        if self._log is None:
            change.add_to(self._tracker, when)
        else:
            self._log.add(self._tracker, change, when)
        self._ticked |= time is None
        if single is not None:
            self._single = single and self._single is not False

    def refresh(self) -> Self:
        """Converge now, to what a batch method would give for the retained data."""
        self._tracker.converge()
        return self

    def forget(self, mode: int, ids: ArrayLike) -> None:
        """Set A to zero wherever `mode` has one of these ids, so that they can be used anew."""
        mode, numbers = self._mode(mode), self._existing(mode, ids)
        self._tracker.forget(mode, numbers)
        if self._log is not None:
            self._log.forget(mode, numbers)

    def append(self, mode: int, values: Any, time: float | None = None) -> int:
        """Give a row, column or slice the next id of `mode`, and return that id.

        `values` is an array, a sparse array or `Events` without `mode`; or with it, for several.
        """
        first = self.shape[self._mode(mode)]
        self._add_slices(mode, first, changes.slices(values, mode, self.order)[0], time)
        return first

    def replace(self, mode: int, id: int, values: Any, time: float | None = None) -> None:
        """Set the row, column or slice `id` of `mode` to `values`."""
        cells, _ = changes.slices(values, self._mode(mode), self.order)
        if np.ndim(id) or cells.shape[mode] != 1:
            raise InputError("replace takes one id and one row, column or slice")
        self._existing(mode, id)
        when = None if time is None else changes.as_time(time)
        if self._log is not None:
            self._log.require_room(self._tracker, len(cells.coords))
        self.forget(mode, id)
        self._add_slices(mode, id, cells, when)

    def delete(self, mode: int, ids: ArrayLike) -> None:
        """Empty these rows, columns or slices. Other ids keep their numbers."""
        self.forget(mode, ids)

    def _add_slices(self, mode: int, first: int, cells: changes.Cells, time: float | None) -> None:
        shift = first * (np.arange(self.order) == mode)
        shape = tuple((cells.shape + shift).tolist())
        single = cells.values.itemsize == 4 if len(cells.values) else None
        self._add(changes.Cells(cells.coords + shift, cells.values, shape), single, time)

    def _rerank(self, ranks: Sequence[int]) -> Self:
        checked = as_ranks(ranks)
        if len(checked) != self.order:
            raise InputError(f"ranks must have a number for each of {self.order} modes")
        self._tracker, self.ranks = self._tracker.reranked(checked), checked
        return self

    @classmethod
    def merged(
        cls, models: Sequence[Self], ids: Sequence[Sequence[Integers | None] | None] | None = None
    ) -> Self:
        """A new model of the sum of the `models`' data, each decayed to the latest time.

        `ids[shard][mode][i]` is the merged id for that shard's id i; None keeps the ids.
        """
        first = models[0]
        for name in _SETTINGS:
            if len(found := {getattr(model, name): None for model in models}) > 1:
                raise InputError(f"the models differ in {name}: {' and '.join(map(str, found))}")
        forgets = first.half_life or first.window or first.window_events
        if forgets and len(models) > 1 and any(model._ticked for model in models):
            raise InputError("models with a half-life or a window merge only with explicit times")
        new = type(first).__new__(type(first))
        memory = max(model.memory for model in models)
        given = {name: getattr(first, name) for name in _SETTINGS}
        TrackedModel.__init__(new, **given, memory=memory)
        for model, maps in zip(models, ids or [None] * len(models), strict=True):
            renumbering = list(maps or [None] * new.order)
            new._tracker.add_shard(model._tracker, renumbering)
            if new._log is not None and model._log is not None:
                new._log.add_shard(model._log, renumbering)
        singles = [model._single for model in models if model._single is not None]
        new._single, new._ticked = all(singles) if singles else None, any(m._ticked for m in models)
        new._tracker.converge()
        if new._log is not None:
            new._log.expire(new._tracker)
            new._tracker.converge()
        return new

    # Reading

    def predict(self, coords: ArrayLike) -> Floats:
        """The model at the (n, order) cells `coords`, and 0 where an id is new. O(core) a cell."""
        cells = writable(as_coords(coords))
        out = np.empty(len(cells))
        if not self._tracker.predict(cells, out):
            changes.check_events(Events(cells), self.order)
        return out.astype(np.float32) if self._single else out

    def project(self, mode: int, values: Any) -> Floats:
        """The factor row that fits a new row, column or slice best; the model does not change.

        `values` is as for `append`. For a row x of a matrix this is x V / s.
        """
        cells, one = changes.slices(values, self._mode(mode), self.order)
        rows = readout.fold_in(*self._tracker.model(), self._result_ranks(), mode, cells)
        return (rows[0] if one else rows).astype(self.dtype)

    def _result_ranks(self) -> tuple[int, ...]:
        ranks = tuple(map(min, self.ranks, self.shape))
        return (min(ranks),) * 2 if self.order == 2 else ranks

    def _tucker(self) -> Tucker:
        return readout.spread(*self._tracker.model(), self._result_ranks(), self.shape, self.dtype)

    def retained(self) -> Events:
        """The retained sparse cells, with their present values. A `rule` retains none."""
        if not isinstance(self._tracker, Retained):
            return Events(np.empty((0, self.order), np.int64), _NONE)
        cells = self._tracker.data.cells
        return Events(np.column_stack(cells.coords()), cells.values * self._tracker.unit)

    def faded(self, mode: int) -> NDArray[np.bool_]:
        """For each id of `mode`, whether nothing of it is retained."""
        faded = np.ones(self.shape[self._mode(mode)], bool)
        faded[(self._log or self._tracker).held(mode)] = False
        return faded

    def _mode(self, mode: int) -> int:
        return settings.whole_number("mode", mode, 0, self.order - 1)

    def _existing(self, mode: int, ids: ArrayLike) -> Integers:
        numbers, size = as_coords(np.reshape(ids, (-1, 1)))[:, 0], self.shape[mode]
        if (unknown := numbers[(numbers < 0) | (numbers >= size)]).size:
            raise InputError(f"mode {mode} has no id {unknown[0]}; its size is {size}")
        return numbers

    @property
    def error(self) -> float:
        """||A - model|| / ||A|| in the Frobenius norm; an upper bound unless `error_is_exact`."""
        error = self._tracker.error()
        return error + 2.0**-22 if self._single and error else error  # for rounding

    @property
    def error_is_exact(self) -> bool:
        """Whether all of A is retained, which makes `error` exact up to rounding."""
        return self._tracker.exact

    @property
    def error_estimate(self) -> float:
        """`error` where that is exact, and otherwise an estimate from a small sketch of A."""
        return (
            self.error if self.error_is_exact else min(self._tracker.error_estimate(), self.error)
        )

    @property
    def norm(self) -> float:
        """The Frobenius norm of A; of what is known of it, unless `error_is_exact`."""
        return self._tracker.norm()

    @property
    def shape(self) -> tuple[int, ...]:
        """The largest id of each mode, plus 1."""
        return self._tracker.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of results: float32 if every update was, and otherwise float64."""
        return np.dtype(np.float32 if self._single else np.float64)

    @property
    def now(self) -> float | None:
        """The latest time seen."""
        return self._tracker.now if self._tracker.now > -math.inf else None

    @property
    def cells(self) -> int:
        """How many sparse cells are retained."""
        return self._tracker.cells or (0 if self._log is None else len(self._log.log))

    @property
    def nbytes(self) -> int:
        """How much of `memory` is in use."""
        return self._tracker.nbytes + (0 if self._log is None else self._log.nbytes)

    # Saving

    def to_state(self) -> dict[str, Any]:
        rule: Any = self.rule
        return {name: getattr(self, name) for name in _SETTINGS} | {
            "rule": rule and {"name": type(rule).__name__, "options": asdict(rule)},
            "memory": self.memory,
            "float32": self._single,
            "ticked": self._ticked,
            "tracker": self._tracker.to_state(),
            "log": self._log and self._log.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        model = cls.__new__(cls)
        model.__setstate__(state)
        return model

    def __getstate__(self) -> dict[str, Any]:
        return self.to_state()

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        given = {name: state[name] for name in (*_SETTINGS, "memory")}
        if rule := state["rule"]:
            given["rule"] = getattr(rules, _RULES[_RULES.index(rule["name"])])(**rule["options"])
        TrackedModel.__init__(self, **given)
        self._single, self._ticked = state["float32"], state["ticked"]
        self._tracker.restore(state["tracker"])
        if self._log is not None:
            self._log.restore(state["log"])

    def __repr__(self) -> str:
        rank = f"rank {self.ranks[0]}" if self.order == 2 else f"ranks {self.ranks}"
        error = f"error {'' if self.error_is_exact else 'at most '}{self.error:.4g}"
        return f"<{type(self).__name__}: shape {self.shape}, {rank}, {error}>"
