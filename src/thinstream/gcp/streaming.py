"""`StreamingCP`: generalized CP of a tensor that arrives one time slice after another."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from thinstream.algebra.arrays import Floats, beside, to_host
from thinstream.algebra.results import CP
from thinstream.algebra.updates import as_coords, require_ids
from thinstream.errors import InputError
from thinstream.gcp import tensors
from thinstream.gcp.adam import Sampled
from thinstream.gcp.counts import Counts
from thinstream.gcp.evaluation import total_loss
from thinstream.gcp.factors import Factors, canonical, extended, shape_of
from thinstream.gcp.least_squares import LeastSquares, SparseLeastSquares
from thinstream.gcp.losses import Loss
from thinstream.gcp.multiplicative import Multiplicative
from thinstream.gcp.options import Adam
from thinstream.gcp.renewal import REVIEWED, TESTED, Watch, best_of_both, has_dead
from thinstream.gcp.solver import Effort, Solver
from thinstream.gcp.static import choose, pose, read_init, require_room
from thinstream.gcp.tensors import Dense, Shape, Sparse, Tensor
from thinstream.gcp.timeline import Timeline
from thinstream.settings import positive_number, whole_number

HALF_LIFE = 64.0
_WARM_UP = Effort(sweeps=300, tol=1e-4)
_LEAST_KEPT = 1e-3  # however long a gap, the old model remains as the start for the new one
_SOLVERS: dict[str, type[Solver]] = {
    kind.name: kind for kind in (Counts, LeastSquares, SparseLeastSquares, Multiplicative, Sampled)
}


class StreamingCP:
    """A rank-`rank` CP model under `loss`, updated with one time slice a call.

    The first slices are held and fitted together. After that, each slice is visited once: its
    temporal row is solved, and the other factors move towards it. See docs/cp.md.

    `half_life` is in slices (default 64; `math.inf` forgets nothing). `shape` sets the least size
    of each mode. `init` is a fit of earlier slices, with time last, that replaces the warm-up.
    `warmup` is the number of slices to hold, and `max_rows` the number of temporal rows to keep.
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
        device: str = "cpu",
    ) -> None:
        self._problem = pose(rank, loss, nonnegative, seed, solver, device)
        if half_life is not None and half_life != math.inf:
            half_life = positive_number("half_life", half_life)
        self.half_life = half_life or HALF_LIFE
        self._warmup = None if warmup is None else whole_number("warmup", warmup)
        limit = None if max_rows is None else whole_number("max_rows", max_rows)
        self._time = Timeline(self.rank, limit)
        self._shape = None if shape is None else _read_shape(shape)
        self._start: Factors | None = None  # `init`, until a slice shows which solver suits
        self._held: dict[int, Tensor] = {}  # slices of the warm-up or of an alarm, by number
        self._preview: tuple[Factors, Floats] | None = None  # their fit, while it is current
        self._solver: Solver | None = None
        self._watch = Watch()
        self._nnz = 0.0  # of a typical slice, by which the solver was chosen
        self._idle = 0  # empty slices since the last other one
        self._single: bool | None = None
        if init is not None:
            self._start = read_init(init, self._problem)
            sizes = shape_of(self._start[:-1])
            if len(self._shape or sizes) != len(sizes):
                raise InputError(f"shape is {self._shape}, but init has shape {sizes} without time")
            self._shape = tuple(map(max, sizes, self._shape or sizes))
            self._time.extend(self._start[-1])
        require_room(self.shape, self.rank)

    @property
    def rank(self) -> int:
        return self._problem.rank

    @property
    def shape(self) -> Shape:
        """The size of each mode but time; () until a slice gives the order."""
        return self._shape or ()

    @property
    def loss(self) -> Loss:
        """The loss. One of your own is not saved in a file: assign it again after loading."""
        return self._problem.loss

    @loss.setter
    def loss(self, loss: Loss) -> None:
        if self.loss.name != "custom" or getattr(loss, "name", None) != "custom":
            raise InputError("only a ts.Loss of your own can be replaced, by another such")
        self._rebuild(loss=replace(loss, nonnegative=self.loss.nonnegative))

    @property
    def device(self) -> str:
        """Where the solver runs. A loaded model is on the "cpu"; assign "cuda" to move it."""
        return self._problem.device

    @device.setter
    def device(self, device: str) -> None:
        if self._problem.adam is None and device != "cpu":
            raise InputError("only a model with solver=ts.Adam(...) can move to a GPU")
        self._rebuild(device=pose(self.rank, self.loss, False, 0, None, device).device)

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
        if self.loss.value is _lost:
            _lost(None, None)
        x, squared_norm, single = tensors.read(data, mask, self.loss, self._shape)
        if x.shape != self._shape:
            require_room(x.shape, self.rank)
        if not squared_norm and not self._learns_from_zeros(x):
            self._time.append(0.0)
            self._idle += 1
        elif self._solver is None and self._start is None:
            self._hold(x)
        else:
            self._learn(x)
        self._shape = x.shape or None
        if squared_norm:
            self._single = single and self._single is not False

    def result(self) -> CP:
        """(weights, factors): descending weights, unit columns, and time last, a row per slice."""
        spatial, time = self._model()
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
        numbers = cells[:, -1] if timed else np.full(len(cells), len(self) - 1)
        self._require_rows(numbers.min(), numbers.max() + 1)
        solver = self._solver
        spatial, time = ([], self._time.rows) if solver else self._model()
        known = (cells[:, :order] < (solver.shape if solver else self.shape)).all(axis=1)
        terms = time[numbers[known] - self._time.first]
        for mode, ids in enumerate(cells[known, :order].T):
            terms *= solver.factor(mode, ids) if solver else spatial[mode][ids]
        values[known] = terms.sum(axis=1)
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
        slices = list(slices)
        masks = [None] * len(slices) if masks is None else list(masks)
        if len(masks) != len(slices):
            raise InputError(f"there are {len(slices)} slices, but {len(masks)} masks")
        start = len(self) - len(slices) if start is None else whole_number("start", start, 0)
        self._require_rows(start, start + len(slices))
        spatial, time = self._model()
        losses = np.zeros(len(slices))
        for t, (data, mask) in enumerate(zip(slices, masks, strict=True)):
            x, squared_norm, _ = tensors.read(data, mask, self.loss, self._shape)
            if x.shape != self.shape:
                raise InputError(f"slice {t} has shape {x.shape}, beyond the model's {self.shape}")
            row = time[start + t - self._time.first]
            if squared_norm or row.any():
                total = total_loss(self.loss, x, [spatial[0] * row, *spatial[1:]])
                losses[t] = total / (squared_norm or 1.0)
        return losses

    def _learns_from_zeros(self, x: Tensor) -> bool:
        """Under the logit a zero row means even odds, so a slice of zeros has to be solved."""
        return self.loss.name == "bernoulli-logit" and math.prod(x.shape or (0,)) > len(x.missing)

    def _hold(self, x: Tensor) -> None:
        """Add a slice to the warm-up, and start the solver once there are enough."""
        held = self._held | {len(self): tensors.own(x)}
        enough = len(held) >= self._warmup if self._warmup else _enough(held.values(), self.rank)
        factors = self._fit(list(held.values()), x.shape) if enough else None
        self._time.append(0.0)
        self._held, self._preview, self._idle = held, None, 0
        if factors is not None:
            self._place(factors[-1], self._time.rows)
            self._nnz = sum(map(tensors.nnz, held.values())) / len(held)
            self._begin(factors)

    def _begin(self, factors: Factors) -> Solver:
        """Start a solver from `factors`, which go with the temporal rows kept."""
        kind = choose(self._problem, shape_of(factors[:-1]), self._nnz)
        self._solver = kind(self._problem, factors)
        self._time.rows[:] *= self._solver.scale
        self._start, self._held, self._watch = None, {}, Watch(at_once=has_dead(factors))
        return self._solver

    def _learn(self, x: Tensor) -> None:
        solver = self._solver
        if solver is None or solver.shape != x.shape:
            solver = self._solver_for(x)
        row, misfit = solver.update(x, self._decay(self._idle + 1))
        self._time.append(row)
        self._idle = 0
        if self._problem.adam is None and self._watch.alarmed(misfit):
            self._held[len(self) - 1] = tensors.own(x)
            if len(self._held) == REVIEWED:
                if self._watch.confirmed() and self._renew(solver):
                    self._watch = Watch(at_once=True)  # what one review misses, the next may find
                else:
                    self._watch.settle()
                self._held = {}

    def _decay(self, slices: int) -> float:
        return max(0.5 ** (slices / self.half_life), _LEAST_KEPT)

    def _renew(self, solver: Solver) -> bool:
        """Offer the patterns of the held slices a place. Keep the change if later slices agree."""
        slices = [tensors.widen(x, solver.shape, self.loss) for x in self._held.values()]
        *fresh, rows = self._fit(slices[:-TESTED], solver.shape)
        earlier = self._time.rows[: max(min(self._held) - self._time.first, 0)]
        recent = earlier[-math.ceil(min(self.half_life, HALF_LIFE)) :]
        old, new = [*solver.factors(), recent], [*fresh, rows]
        spatial, from_old, from_new = best_of_both(old, new, self.loss.nonnegative)
        rows = rows @ from_new
        rival = type(solver)(self._problem, [*spatial, np.vstack([recent @ from_old, rows])])
        tested, misfits = zip(
            *(rival.update(x, self._decay(1)) for x in slices[-TESTED:]), strict=True
        )
        if self._watch.beaten(misfits):
            self._time.rows[:] = self._time.rows @ (from_old * rival.scale)
            self._place(np.vstack([rows * rival.scale, *tested]), self._time.rows)
            self._solver = rival
        return self._solver is rival

    def _fit(self, held: list[Tensor], shape: Shape) -> Factors:
        """The batch fit of held slices. It takes the loss's default solver, which is the surest."""
        whole = tensors.stack([tensors.widen(x, shape, self.loss) for x in held])
        problem = replace(self._problem, adam=None)
        kind = choose(problem, whole.shape, tensors.nnz(whole))
        return kind.fit(problem, whole, None, _WARM_UP)

    def _place(self, fitted: Floats, time: Floats) -> None:
        """Put the held slices' rows where they belong, unless `max_rows` has dropped them."""
        places = np.array(list(self._held)) - self._time.first
        time[places[places >= 0]] = fitted[places >= 0]

    def _solver_for(self, x: Tensor) -> Solver:
        """The solver, made ready for `x`. Modes that have grown can call for another kind."""
        solver, nnz = self._solver, max(tensors.nnz(x), self._nnz)
        if solver is not None:
            kind = choose(self._problem, x.shape, nnz)
            if kind is type(solver) or kind in (LeastSquares, Multiplicative):
                solver.grow(x.shape)
                return solver
        *spatial, time = self._start or [*self._model()[0], self._time.rows[-int(HALF_LIFE) :]]
        self._nnz = nnz
        return self._begin([*map(extended, spatial, x.shape), time if time.any() else time + 1])

    def _model(self) -> tuple[Factors, Floats]:
        """The factors at their full size, and the temporal rows."""
        time = self._time.rows
        if self._solver is not None:
            spatial = self._solver.factors()
        elif self._start is not None:
            spatial = self._start[:-1]
        elif self._held:
            if self._preview is None or shape_of(self._preview[0]) != self.shape:
                *spatial, fitted = self._fit(list(self._held.values()), self.shape)
                self._preview = spatial, fitted
            spatial, time = self._preview[0], time.copy()
            self._place(self._preview[1], time)
        else:
            spatial = [np.zeros((size, self.rank)) for size in self.shape]
        if shape_of(spatial) != self.shape:  # an empty slice can widen a mode
            spatial = list(map(extended, spatial, self.shape))
        return spatial, time

    def _require_rows(self, first: int, end: int) -> None:
        if first < self._time.first or end > len(self):
            raise InputError(
                f"slices {first} to {end - 1} were asked for, but the model has rows for the "
                f"{len(self._time.rows)} slices from number {self._time.first}"
            )

    def to_state(self) -> dict[str, Any]:
        problem, solver = self._problem, self._solver
        return {
            "version": 1,
            "rank": self.rank,
            "loss": self.loss.name,
            "domain": self.loss.domain,
            "nonnegative": self.loss.nonnegative,
            "half_life": self.half_life,
            "adam": problem.adam and problem.adam.to_state(),
            "warmup": self._warmup,
            "max_rows": self._time.limit,
            "seed": problem.seed,
            "shape": self._shape,
            "first": self._time.first,
            "time": self._time.rows.copy(),
            "idle": self._idle,
            "single": self._single,
            "nnz": self._nnz,
            "watch": asdict(self._watch),
            "start": self._start,
            "held": [{"number": t, **x._asdict()} for t, x in self._held.items()],
            "solver": solver and _solver_state(solver),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "StreamingCP":
        if state["version"] != 1:
            raise InputError("this CP model was saved by a later release; upgrade thinstream")
        custom = Loss(_lost, _lost, domain=state["domain"])
        self = cls(
            state["rank"],
            custom if state["loss"] == "custom" else state["loss"],
            solver=state["adam"] and Adam.from_state(state["adam"]),
            **{k: state[k] for k in ("half_life", "nonnegative", "warmup", "max_rows", "seed")},
        )
        self._shape = state["shape"] and _read_shape(state["shape"], low=0)
        self._time = Timeline(self.rank, state["max_rows"], state["first"])
        self._time.extend(state["time"])
        self._idle, self._single, self._nnz = state["idle"], state["single"], state["nnz"]
        self._start = state["start"] and read_init((None, state["start"]), self._problem)
        self._watch = Watch(**state["watch"])
        for held in state["held"]:
            self._held[held["number"]] = _restore_tensor(held)
        if state["solver"]:
            self._restore_solver(state["solver"])
        return self

    def _rebuild(self, **changes: Any) -> None:
        self._problem = replace(self._problem, **changes)
        if self._solver is not None:
            self._restore_solver(_solver_state(self._solver))

    def _restore_solver(self, state: dict[str, Any]) -> None:
        """Build a solver of the saved shape and overwrite its arrays, which checks their shapes."""
        blank = [np.ones((size, self.rank)) for size in (*state["shape"], 1)]
        self._solver = _SOLVERS[state["kind"]](self._problem, blank)
        for target, saved in zip(self._solver.arrays(), state["arrays"], strict=True):
            if target.shape != saved.shape:
                raise InputError(f"a saved array has shape {saved.shape}, not {target.shape}")
            target[...] = beside(target, saved)


def _enough(held: Collection[Tensor], rank: int) -> bool:
    """The warm-up takes 10 slices; more if they are thin for the rank, fewer if they are huge.

    Matrices need more, since time is one of only three modes that tell their components apart.
    """
    values, order = sum(x.values.size for x in held), len(next(iter(held)).shape)
    ample, longer = (500, 20) if order > 2 else (3000, 24)
    needs = ((3, 50_000_000), (10, ample * rank), (longer, 200 * rank), (200, 0))
    return any(len(held) >= slices and values >= size for slices, size in needs)


def _solver_state(solver: Solver) -> dict[str, Any]:
    arrays = [to_host(array).copy() for array in solver.arrays()]
    return {"kind": solver.name, "shape": solver.shape, "arrays": arrays}


def _restore_tensor(state: dict[str, Any]) -> Tensor:
    shape, values, missing = tuple(state["shape"]), state["values"], state["missing"]
    if "coords" not in state:
        return Dense(shape, values.reshape(shape), missing)
    cells = np.concatenate([state["coords"], missing])
    if not ((cells >= 0) & (cells < shape)).all():  # kernels do not check their ids
        raise InputError("a saved slice has an id outside its shape")
    return Sparse(shape, values.reshape(len(state["coords"])), state["coords"], missing)


def _read_shape(shape: Sequence[int], low: int = 1) -> Shape:
    if np.ndim(shape) != 1 or not 1 <= len(shape) <= tensors.MAX_ORDER:
        raise InputError(f"shape must list the size of each mode but time, not {shape!r}")
    return tuple(whole_number("each size in shape", size, low) for size in shape)


def _lost(x: Any, m: Any) -> Any:
    raise InputError("a file does not hold your own loss; set model.loss = ts.Loss(...) again")
