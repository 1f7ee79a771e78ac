"""`StreamingCP`: generalized CP of a tensor that arrives one time slice after another."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinstream import mpi
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.results import CP
from thinstream.algebra.updates import as_coords, require_ids
from thinstream.errors import InputError
from thinstream.gcp import reading, spreading, tensors
from thinstream.gcp.evaluation import listed_loss, total_loss
from thinstream.gcp.factors import Factors, canonical, shape_of, values_at
from thinstream.gcp.learning import HALF_LIFE, Learner
from thinstream.gcp.losses import Loss
from thinstream.gcp.options import Adam
from thinstream.gcp.recency import Recency
from thinstream.gcp.static import pose, read_init, require_room
from thinstream.gcp.tensors import Shape, Sparse, Tensor
from thinstream.gcp.timeline import Timeline
from thinstream.settings import positive_number, whole_number

_FADED = 10  # half-lives, after which a slice weighs under a thousandth


class StreamingCP:
    """A rank-`rank` CP model under `loss`, updated with one time slice a call.

    The first slices are held and fitted together. After that, each slice is visited once: its
    temporal row is solved, and the other factors move towards it. See docs/cp.md.

    `half_life` is in slices (default 64; `math.inf` forgets nothing). `shape` sets the least size
    of each mode. `init` is a fit of earlier slices, with time last, that replaces the warm-up.
    `warmup` is the number of slices to hold, and `max_rows` the number of temporal rows to keep.

    With an mpi4py `comm`, every rank gives its part of a slice to `update` and `losses`.
    """

    def __init__(
        self,
        rank: int,
        loss: str | Loss = "poisson",
        *,
        half_life: float | None = None,
        shape: Sequence[int] | None = None,
        init: Any = None,
        solver: Adam | None = None,
        nonnegative: bool = False,
        warmup: int | None = None,
        max_rows: int | None = None,
        seed: int = 0,
        comm: Any = None,
    ) -> None:
        problem = pose(rank, loss, nonnegative, seed, solver)
        if half_life is not None and half_life != math.inf:
            half_life = positive_number("half_life", half_life)
        warmup = None if warmup is None else whole_number("warmup", warmup)
        limit = None if max_rows is None else whole_number("max_rows", max_rows)
        self._time, self._recency = Timeline(problem.rank, limit), Recency()
        self._learner = Learner(problem, half_life or HALF_LIFE, warmup, self._time)
        self._single: bool | None = None
        self.comm = comm
        least = () if shape is None else _read_shape(shape)
        if init is None:
            self._learner.shape = self._make_room(least)
            return
        *spatial, time = self._learner.start = read_init(init, problem)
        sizes = shape_of(spatial)
        if len(least or sizes) != len(sizes):
            raise InputError(f"shape is {least}, but init has shape {sizes} without time")
        self._learner.shape = self._make_room(tuple(map(max, sizes, least or sizes)))
        self._time.extend(time)
        for latest, factor in zip(self._recency.views(sizes), spatial, strict=True):
            latest[factor.any(axis=1)] = len(time)

    @property
    def rank(self) -> int:
        return self._learner.problem.rank

    @property
    def half_life(self) -> float:
        return self._learner.half_life

    @property
    def max_rows(self) -> int | None:
        return self._time.limit

    @property
    def shape(self) -> Shape:
        """The size of each mode but time; () until a slice gives the order."""
        return self._learner.shape

    @property
    def loss(self) -> Loss:
        """The loss. One of your own is not saved in a file: assign it again after loading."""
        return self._learner.problem.loss

    @loss.setter
    def loss(self, loss: Loss) -> None:
        if self.loss.name != "custom" or getattr(loss, "name", None) != "custom":
            raise InputError("only a ts.Loss of your own can be replaced, by another such")
        self._learner.rebuild(loss=replace(loss, nonnegative=self.loss.nonnegative))

    @property
    def comm(self) -> Any:
        """The ranks that share each slice. A copy or a loaded model has none until assigned."""
        return self._learner.comm

    @comm.setter
    def comm(self, comm: Any) -> None:
        self._learner.comm = mpi.checked(comm)

    def __len__(self) -> int:
        """The number of slices seen, those of `init` included."""
        return self._time.end

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        slices = f"{len(self):,} slices of shape {self.shape}"
        return f"<StreamingCP: rank {self.rank}, {self.loss.name}, {slices}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle through the state, since a solver's arrays are views of each other."""
        own = {"loss": self.loss} if self.loss.name == "custom" else None
        return self.from_state, (self.to_state(),), own and (None, own)

    def update(self, data: Any, mask: Any = None) -> None:
        """Learn the next slice: Events, a SciPy sparse array or an ndarray, without the time mode.

        `mask` marks missing cells: a boolean array, or Events or a sparse array that lists them.
        """
        if self.comm is None:
            self._update(data, mask)
        else:
            with mpi.all_or_none(self.comm):
                self._update(data, mask)

    def _update(self, data: Any, mask: Any) -> None:
        if self.loss.value is _lost:
            _lost(None, None)
        x, squared_norm, single = self._read(data, mask)
        if x.shape != self.shape:
            self._make_room(x.shape)
        with tensors.reserving(x, self.loss):
            self._learner.add(x, empty=not squared_norm)
        if squared_norm:
            self._recency.note(x, len(self))
            self._single = single and self._single is not False

    def forget(self, mode: int, ids: ArrayLike) -> None:
        """Make these ids of `mode` as if they had never been met, so that they can be used anew."""
        mode = self._mode(mode)
        numbers = as_coords(np.reshape(ids, (-1, 1)))[:, 0]
        if (unknown := numbers[(numbers < 0) | (numbers >= self.shape[mode])]).size:
            raise InputError(f"mode {mode} has no id {unknown[0]}; its size is {self.shape[mode]}")
        latest = self._recency.views(self.shape)[mode]
        latest[numbers] = 0
        if latest.any():
            self._learner.forget(mode, numbers)
        else:
            self._learner.restart()

    def faded(self, mode: int) -> NDArray[np.bool_]:
        """For each id of `mode`, whether no slice of the last ten half-lives had it."""
        latest = self._recency.views(self.shape)[self._mode(mode)]
        return latest <= max(len(self) - _FADED * self.half_life, 0)

    def result(self) -> CP:
        """(weights, factors): descending weights, unit columns, and time last, a row per slice."""
        spatial, time = self._learner.model()
        return canonical([*spatial, time], bool(self._single))

    def predict(self, coords: ArrayLike) -> Floats:
        """The model's values at these cells of the latest slice, or of the slice in a last column.

        A cell with an id that the model has not met is 0.
        """
        cells, order = as_coords(coords), len(self.shape)
        timed = cells.shape[1] == order + 1
        if order:
            require_ids(cells, order + timed)
        values: Any = np.zeros(len(cells), np.float32 if self._single else np.float64)
        if not (order and len(cells) and len(self)):
            return values
        numbers = cells[:, -1] if timed else np.array([len(self) - 1])
        first, end = int(numbers.min()), int(numbers.max()) + 1
        self._require_rows(first, end)
        known: Any = slice(None)
        if any(ids.max() >= size for ids, size in zip(cells.T, self.shape, strict=False)):
            known = (cells[:, :order] < self.shape).all(axis=1)
        factors, ids = self._learner.near(cells[known].copy())
        rows = self._learner.rows()[first - self._time.first : end - self._time.first]
        if timed:
            ids[:, -1] -= first
        model = [*factors, rows] if timed else [factors[0] * rows, *factors[1:]]
        values[known] = values_at(model, ids)
        return values

    def local_loss(self, data: Any, mask: Any = None) -> float:
        """sum_i f(x_i, m_i) / ||X||^2 for `data`, the slice that was just added."""
        return float(self.losses([data], masks=[mask])[0])

    def global_loss(self, slices: Iterable[Any], **options: Any) -> float:
        """The mean of `losses`."""
        losses = self.losses(slices, **options)
        return float(losses.mean()) if len(losses) else 0.0

    def losses(
        self, slices: Iterable[Any], start: int | None = None, masks: Iterable[Any] | None = None
    ) -> Floats:
        """Each slice's normalised loss, under today's factors and the slice's own temporal row.

        `slices` are the latest ones, or those from number `start`.
        """
        with mpi.all_or_none(self.comm):
            return self._losses(list(slices), start, masks)

    def _losses(self, slices: list[Any], start: int | None, masks: Iterable[Any] | None) -> Floats:
        masks = [None] * len(slices) if masks is None else list(masks)
        if len(masks) != len(slices):
            raise InputError(f"there are {len(slices)} slices, but {len(masks)} masks")
        start = len(self) - len(slices) if start is None else whole_number("start", start, 0)
        self._require_rows(start, start + len(slices))
        time, spatial = self._learner.rows(), cache(lambda: self._learner.model()[0])
        losses = np.zeros(len(slices))
        for t, (data, mask) in enumerate(zip(slices, masks, strict=True)):
            x, squared_norm, _ = self._read(data, mask, len(slices))
            if x.shape != self.shape:
                raise InputError(f"slice {t} has shape {x.shape}, beyond the model's {self.shape}")
            row = time[start + t - self._time.first]
            if squared_norm or row.any():
                losses[t] = self._total(tensors.gathered(x), row, spatial) / (squared_norm or 1.0)
        return losses

    def _total(self, x: Tensor, row: Floats, spatial: Callable[[], Factors]) -> float:
        """A slice's loss: at the cost of its nonzeros, if the solver knows the zeros' part."""
        solver, zeros = self._learner.solver, None
        if solver and solver.shape == x.shape and isinstance(x, Sparse):
            zeros = solver.zeros_loss(row)
        if zeros is None:
            first, *others = spatial()
            return total_loss(self.loss, x, [first * row, *others])
        (first, *others), ids = self._learner.near(np.concatenate([x.sparse().coords, x.missing]))
        return zeros + listed_loss(self.loss, x.values, values_at([first * row, *others], ids))

    def misfits(self) -> tuple[Integers, Floats]:
        """Slice numbers, and how badly the factors fitted each slice before they learned from it.

        The scale is logarithmic: a rise of 0.1 is a fit about a tenth worse. Empty slices, those
        of the warm-up and those under `ts.Adam` are not listed.
        """
        kept = np.flatnonzero(np.isfinite(self._time.misfits))
        return kept + self._time.first, self._time.misfits[kept]

    def _read(self, data: Any, mask: Any, count: int = 1) -> reading.Reading:
        learner = self._learner
        problem, shape = learner.problem, learner.shape or None
        if learner.comm is None:
            return reading.read(data, mask, problem.loss, shape)
        settings = {
            **{name: getattr(problem, name) for name in ("rank", "seed", "adam")},
            **{name: getattr(learner, name) for name in ("half_life", "warmup", "shape")},
            "loss": (problem.loss.name, problem.loss.nonnegative),
            "the number of slices so far": len(self),
            "the number of slices given": count,
        }
        return spreading.read(learner.comm, data, mask, problem.loss, shape, settings)

    def _make_room(self, shape: Shape) -> Shape:
        if shape:
            require_room(shape, self.rank)
            self._recency.grow(shape)
        return shape

    def _mode(self, mode: int) -> int:
        if not self.shape:
            raise InputError("the model has no modes until its first slice")
        return whole_number("mode", mode, 0, len(self.shape) - 1)

    def _require_rows(self, first: int, end: int) -> None:
        if first < self._time.first or end > len(self):
            raise InputError(
                f"slices {first} to {end - 1} were asked for, but the model has rows for the "
                f"{len(self._time.rows)} slices from number {self._time.first}"
            )

    def to_state(self) -> dict[str, Any]:
        problem = self._learner.problem
        return {
            "version": 1,
            "rank": self.rank,
            "loss": self.loss.name,
            "domain": self.loss.domain,
            "nonnegative": self.loss.nonnegative,
            "half_life": self.half_life,
            "adam": problem.adam and problem.adam.to_state(),
            "warmup": self._learner.warmup,
            "max_rows": self.max_rows,
            "seed": problem.seed,
            "shape": self.shape,
            "first": self._time.first,
            "time": self._time.rows.copy(),
            "misfits": self._time.misfits.copy(),
            "latest": [view.copy() for view in self._recency.views(self.shape)],
            "single": self._single,
            **self._learner.to_state(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> StreamingCP:
        if state["version"] != 1:
            raise InputError("this CP model was saved by a later release; upgrade thinstream")
        custom = Loss(_lost, _lost, domain=state["domain"])
        self = cls(
            state["rank"],
            custom if state["loss"] == "custom" else state["loss"],
            solver=state["adam"] and Adam.from_state(state["adam"]),
            **{k: state[k] for k in ("half_life", "nonnegative", "warmup", "max_rows", "seed")},
        )
        if state["shape"]:
            self._learner.shape = self._make_room(_read_shape(state["shape"], low=0))
        for view, saved in zip(self._recency.views(self.shape), state["latest"], strict=True):
            view[:] = saved
        self._time.end, self._single = state["first"], state["single"]
        self._time.extend(state["time"], state["misfits"])
        self._learner.restore(state)
        return self


def _read_shape(shape: Sequence[int], low: int = 1) -> Shape:
    if np.ndim(shape) != 1 or not 1 <= len(shape) <= reading.MAX_ORDER:
        raise InputError(f"shape must list the size of each mode but time, not {shape!r}")
    return tuple(whole_number("each size in shape", size, low) for size in shape)


def _lost(x: Any, m: Any) -> Any:
    raise InputError("a file does not hold your own loss; set model.loss = ts.Loss(...) again")
