"""The course of a stream: a warm-up, then one solver step a slice, and a review after an alarm."""

import math
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Floats, Integers, beside, to_host
from thinstream.errors import InputError
from thinstream.gcp import tensors
from thinstream.gcp.adam import Sampled
from thinstream.gcp.counts import Counts
from thinstream.gcp.factors import Factors, extended, shape_of
from thinstream.gcp.least_squares import LeastSquares, SparseLeastSquares
from thinstream.gcp.multiplicative import Multiplicative
from thinstream.gcp.odds import DenseOdds
from thinstream.gcp.renewal import REVIEWED, TESTED, Watch, best_of_both, has_dead
from thinstream.gcp.solver import Effort, Problem, Solver
from thinstream.gcp.static import choose, fit_whole
from thinstream.gcp.tensors import Dense, Shape, Sparse, Tensor
from thinstream.gcp.timeline import Timeline

HALF_LIFE = 64.0
_WARM_UP, _REVIEW = Effort(300, 1e-4, predictive=True), Effort(60, 1e-3, predictive=True)
_TELLING = 36  # nonzeros per pair of components, from which a fit of counts finds them all
_MOST_CELLS, _MOST_SLICES = 2_000_000, 200  # that are held for a first or second fit
_LEAST_KEPT = 1e-3  # however long a gap, the old model remains as the start for the new one
_SOLVERS: dict[str, type[Solver]] = {
    kind.name: kind
    for kind in (Counts, LeastSquares, SparseLeastSquares, Multiplicative, DenseOdds, Sampled)
}


class Learner:
    """Takes slices that are checked already, and never narrower than `shape`."""

    def __init__(
        self, problem: Problem, half_life: float, warmup: int | None, time: Timeline
    ) -> None:
        self.problem, self.half_life, self.warmup, self.time = problem, half_life, warmup, time
        self.shape: Shape = ()
        self.comm: Any = None  # only `add` communicates: held slices are whole on every rank
        self.start: Factors | None = None  # `init`, until a slice shows which solver suits
        self.held: dict[int, Tensor] = {}  # slices of the warm-up or of an alarm, by number
        self.early: dict[int, Tensor] = {}  # every slice so far, while a second fit is due
        self.preview: tuple[Factors, Floats] | None = None  # their fit, while it is current
        self.solver: Solver | None = None
        self.watch = Watch()
        self.nnz = 0.0  # of a typical slice, by which the solver was chosen
        self.idle = 0  # empty slices since the last other one

    def add(self, x: Tensor, empty: bool) -> None:
        if empty and not self._learns_from_zeros(x):
            self.time.append(0.0)
            self.idle += 1
        elif self.solver is None and self.start is None:
            self._hold(x)
        else:
            self._learn(x)
        self.shape = x.shape

    def forget(self, mode: int, ids: Integers) -> None:
        if self.solver is not None:
            self.time.rows[:] *= self.solver.forget(mode, ids[ids < self.solver.shape[mode]])
        elif self.start is not None:
            self.start[mode][ids[ids < len(self.start[mode])]] = 0
        loss, self.preview = self.problem.loss, None

        def remaining(slices: dict[int, Tensor]) -> dict[int, Tensor]:
            rest = {t: tensors.without(x, mode, ids, loss) for t, x in slices.items()}
            return {t: x for t, x in rest.items() if x.values.size}

        count, self.held, self.early = len(self.held), remaining(self.held), remaining(self.early)
        if self.solver is not None and len(self.held) < count:
            self.watch.settle()
            self.held = {}

    def restart(self) -> None:
        """Warm up anew, with a past of zeros."""
        self.solver, self.start, self.preview, self.held = None, None, None, {}
        self.early = {}
        self.time.rows[:] = 0

    def _learns_from_zeros(self, x: Tensor) -> bool:
        """Under the logit a zero row means even odds, so a slice of zeros has to be solved."""
        return self.problem.loss.name == "bernoulli-logit" and math.prod(x.shape or (0,)) > len(
            x.missing
        )

    def _hold(self, x: Tensor) -> None:
        """Add a slice to the warm-up, and start the solver once there are enough."""
        held = self.held | {self.time.end: tensors.own(x)}
        enough = (
            len(held) >= self.warmup if self.warmup else _enough(held.values(), self.problem.rank)
        )
        factors = self._fit(held.values(), x.shape, self.comm) if enough else None
        self.time.append(0.0)
        self.held, self.preview, self.idle = held, None, 0
        if factors is not None:
            self._adopt(held, factors)
            thin = not (self.warmup or self._ample(held, more=2))
            self.early = held if thin and isinstance(self.solver, Counts) else {}

    def _ample(self, slices: dict[int, Tensor], more: float = 1.0) -> bool:
        """Whether `more` times these slices tell the components apart, or are all to wait for."""
        cells = more * sum(map(tensors.nnz, slices.values()))
        needed = min(_TELLING * self.problem.rank**2, _MOST_CELLS)
        return cells >= needed or more * len(slices) >= min(2 * self.half_life, _MOST_SLICES)

    def _adopt(self, slices: dict[int, Tensor], factors: Factors) -> None:
        """Start anew from the fit of these slices, which are all but the empty ones."""
        self.time.rows[:] = 0
        self._place(slices, factors[-1], self.time.rows)
        self.nnz = sum(map(tensors.nnz, slices.values())) / len(slices)
        self._begin(factors)

    def _begin(self, factors: Factors) -> Solver:
        """Start a solver from `factors`, which go with the temporal rows kept."""
        kind = choose(self.problem, shape_of(factors[:-1]), self.nnz)
        self.solver = kind(self.problem, factors)
        self.time.rows[:] *= self.solver.scale
        self.start, self.held, self.watch = None, {}, Watch(at_once=has_dead(factors))
        return self.solver

    def _learn(self, x: Tensor) -> None:
        solver = self.solver
        if solver is None or solver.shape != x.shape:
            solver = self._solver_for(x)
        if x.comm is not None and not solver.takes_shares:
            x = tensors.gathered(x)
        row, misfit = solver.update(x, self._decay(self.idle + 1))
        self.time.append(row, math.nan if self.problem.adam else misfit)
        self.idle = 0
        if self.early:
            self.early[self.time.end - 1] = tensors.own(x)
        if self.early and self._ample(self.early):
            early, self.early = self.early, {}
            self._adopt(early, self._fit(early.values(), x.shape, self.comm))
        elif self.problem.adam is None and self.watch.alarmed(misfit):
            self.held[self.time.end - 1] = tensors.own(x)
            if len(self.held) == REVIEWED:
                if self.watch.confirmed() and self._renew(solver):
                    self.watch = Watch(at_once=True)  # what one review misses, the next may find
                    self.early = {}
                else:
                    self.watch.settle()
                self.held = {}

    def _decay(self, slices: int) -> float:
        return max(0.5 ** (slices / self.half_life), _LEAST_KEPT)

    def _renew(self, solver: Solver) -> bool:
        """Offer the patterns of the held slices a place. Keep the change if later slices agree."""
        slices = [tensors.widen(x, solver.shape, self.problem.loss) for x in self.held.values()]
        *fresh, rows = self._fit(slices[:-TESTED], solver.shape, self.comm, _REVIEW)
        earlier = self.time.rows[: max(min(self.held) - self.time.first, 0)]
        recent = earlier[-math.ceil(min(self.half_life, HALF_LIFE)) :]
        old, new = [*solver.factors(), recent], [*fresh, rows]
        spatial, from_old, from_new = best_of_both(old, new, self.problem.loss.nonnegative)
        rows = rows @ from_new
        rival = type(solver)(self.problem, [*spatial, np.vstack([recent @ from_old, rows])])
        tested, misfits = zip(
            *(rival.update(x, self._decay(1)) for x in slices[-TESTED:]), strict=True
        )
        if self.watch.beaten(misfits):
            self.time.rows[:] = self.time.rows @ (from_old * rival.scale)
            self._place(self.held, np.vstack([rows * rival.scale, *tested]), self.time.rows)
            self.solver = rival
        return self.solver is rival

    def _fit(
        self, held: Collection[Tensor], shape: Shape, comm: Any, effort: Effort = _WARM_UP
    ) -> Factors:
        """The batch fit of held slices. It takes the loss's default solver, which is the surest."""
        whole = tensors.stack([tensors.widen(x, shape, self.problem.loss) for x in held])
        return fit_whole(replace(self.problem, adam=None, comm=comm), whole, None, effort)

    def _place(self, numbers: Collection[int], fitted: Floats, time: Floats) -> None:
        """Put these slices' rows where they belong, unless `max_rows` has dropped them."""
        places = np.array(list(numbers)) - self.time.first
        time[places[places >= 0]] = fitted[places >= 0]

    def _solver_for(self, x: Tensor) -> Solver:
        """The solver, made ready for `x`. Modes that have grown can call for a sparse kind."""
        solver, nnz = self.solver, max(tensors.nnz(x), self.nnz)
        if solver is not None:
            kind = choose(self.problem, x.shape, nnz)
            if kind is type(solver) or isinstance(solver, Counts | SparseLeastSquares | Sampled):
                solver.grow(x.shape)
                return solver
        *spatial, time = self.start or [*self.model()[0], self.time.rows[-int(HALF_LIFE) :]]
        self.nnz = nnz
        return self._begin([*map(extended, spatial, x.shape), time if time.any() else time + 1])

    def model(self) -> tuple[Factors, Floats]:
        """The factors at their full size, and the temporal rows."""
        time = self.time.rows
        if self.solver is not None:
            spatial = self.solver.factors()
        elif self.start is not None:
            spatial = self.start[:-1]
        elif self.held:
            if self.preview is None or shape_of(self.preview[0]) != self.shape:
                *spatial, fitted = self._fit(self.held.values(), self.shape, None)
                self.preview = spatial, fitted
            spatial, time = self.preview[0], time.copy()
            self._place(self.held, self.preview[1], time)
        else:
            spatial = [np.zeros((size, self.problem.rank)) for size in self.shape]
        if shape_of(spatial) != self.shape:  # an empty slice can widen a mode
            spatial = list(map(extended, spatial, self.shape))
        return spatial, time

    def near(self, coords: Integers) -> tuple[Factors, Integers]:
        """Factors with the rows that these cells use, and the cells' ids in them."""
        solver = self.solver
        if solver is None or solver.shape != self.shape:
            return self.model()[0], coords
        factors, ids = [], coords.copy()
        for mode, size in enumerate(self.shape):
            if size <= len(coords):
                factors.append(solver.factor(mode))
            else:
                factors.append(solver.factor(mode, coords[:, mode].copy()))
                ids[:, mode] = np.arange(len(coords))
        return factors, ids

    def rows(self) -> Floats:
        """The temporal rows that go with `model` and `near`."""
        return self.model()[1] if self.solver is None else self.time.rows

    def to_state(self) -> dict[str, Any]:
        return {
            "idle": self.idle,
            "nnz": self.nnz,
            "watch": asdict(self.watch),
            "start": self.start and [factor.copy() for factor in self.start],
            "held": [x._asdict() | {"number": t} for t, x in self.held.items()],
            "early": [x._asdict() | {"number": t} for t, x in self.early.items()],
            "solver": self.solver and _solver_state(self.solver),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.idle, self.nnz, self.watch = state["idle"], state["nnz"], Watch(**state["watch"])
        self.start = state["start"] and [factor.copy() for factor in state["start"]]
        self.held = {held["number"]: _restore_tensor(held) for held in state["held"]}
        self.early = {early["number"]: _restore_tensor(early) for early in state.get("early", [])}
        if state["solver"]:
            self._restore_solver(state["solver"])

    def rebuild(self, **changes: Any) -> None:
        self.problem = replace(self.problem, **changes)
        if self.solver is not None:
            self._restore_solver(_solver_state(self.solver))

    def _restore_solver(self, state: dict[str, Any]) -> None:
        """Build a solver of the saved shape and overwrite its arrays, which checks their shapes."""
        blank = [extended(np.ones((min(n, 1), self.problem.rank)), n) for n in (*state["shape"], 1)]
        self.solver = _SOLVERS[state["kind"]](self.problem, blank)
        for target, saved in zip(self.solver.arrays(), state["arrays"], strict=True):
            if target.shape != saved.shape:
                raise InputError(f"a saved array has shape {saved.shape}, not {target.shape}")
            target[...] = beside(target, saved)


def _enough(held: Collection[Tensor], rank: int) -> bool:
    """The warm-up takes 10 slices; more if they are thin for the rank, fewer if they are huge.

    Matrices need more, since time is one of only three modes that tell their components apart.
    """
    values, order = sum(x.values.size for x in held), len(next(iter(held)).shape)
    telling = sum(10 * x.values.size * len(held) >= values for x in held)  # not those of a lull
    ample, longer = (500, 20) if order > 2 else (3000, 24)
    needs = ((3, 50_000_000), (10, ample * rank), (longer, 200 * rank))
    return len(held) >= _MOST_SLICES or any(telling >= n and values >= size for n, size in needs)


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
