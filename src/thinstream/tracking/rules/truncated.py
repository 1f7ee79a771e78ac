"""The tracker behind all three rules: a truncated model, its clock, and a ledger of its losses."""

import math
from typing import Any, Self

import numpy as np

from thinstream.algebra import CP, Tucker
from thinstream.algebra.arrays import Floats, Integers
from thinstream.tracking import clock
from thinstream.tracking.layout import MAX_LEVEL
from thinstream.tracking.rules import bases, sparse, steps, whole
from thinstream.tracking.rules import layout as at
from thinstream.tracking.rules.storage import Storage, tidy
from thinstream.tracking.sketch import Sketch

_METHODS = {None: at.BRAND, "bug": at.BUG, "classical": at.CLASSICAL}


class Truncated:
    """A `Tracker` that keeps no data. A - model is the sum of all that the updates discarded."""

    cells = 0

    def __init__(self, rule: Any, ranks: tuple[int, ...], half_life: float | None, memory: int):
        self.rule, self.ranks, self.half_life, self.memory = rule, ranks, half_life, memory
        tallies = self._tallies = np.zeros(1, at.TALLY)
        self.tally: Any = tallies[0]
        self.tally["method"] = _METHODS[getattr(rule, "integrator", None)]
        self.tally["group"], self.tally["c"] = getattr(rule, "group", 1), getattr(rule, "c", 0)
        self.tally["now"], self.tally["rate"] = -math.inf, 1 / half_life if half_life else 0.0
        self.storage = Storage(tallies, ranks, memory)
        self.sketch, self.spill = Sketch(), np.zeros((len(ranks) + 1, at.BUCKETS))

    # Events

    def add_events(self, coords: Integers, values: Floats, times: Floats) -> bool:
        storage, tally, done = self.storage, self.tally, 0
        while status := steps.absorb(
            coords, values, times, done, *storage.arrays, storage.work,
            self.sketch.counters, self.spill,
        ):  # fmt: skip
            if status == at.INVALID:
                return False
            if status == at.FULL:
                storage.make_room()
            elif status == at.RESCALE:
                self._rescale(float(tally["peak"]), float(tally["peak_time"]))
            elif status == at.REPAIR:
                self._repair()
            else:
                self._sparsify()
            done = int(tally["done"])
        return True

    def _repair(self) -> None:
        model, ids = self.storage.get()
        self._adopt(self._tidy(model, ids, model.factors))

    def _sparsify(self) -> None:
        if not sparse.sparsify(*self.storage.arrays, self.storage.work):
            self._repair()

    # Whole updates

    def add_cells(self, coords: Integers, values: Floats, time: float) -> None:
        """Add checked cells as one update."""
        if len(coords) <= self.tally["group"]:
            self.add_events(coords, values, np.full(len(values), time))
        elif peak := float(np.abs(values).max()):
            pairs = (np.unique(column, return_inverse=True) for column in coords.T)
            ids, places = map(list, zip(*pairs, strict=True))
            values = values / peak * self._weight(peak, time)
            change = whole.Sparse(np.column_stack(places), values, tuple(map(len, ids)))
            full = math.prod(change.shape) <= 4 * len(values)
            self._add(change.to_dense() if full else change, ids, time, bool(values.min() < 0))
            self.sketch.add_cells(coords, values)
        self.extend(tuple(coords.max(axis=0) + 1), time)

    def add_block(self, block: Floats, peak: float, time: float) -> None:
        block = np.divide(block, peak, dtype=float)
        block *= self._weight(peak, time)
        self._add(block, [np.arange(size) for size in block.shape], time, bool(block.min() < 0))
        self.sketch.add_block(block)

    def add_outer(self, factors: list[Floats], peak: float, time: float) -> None:
        weights = np.full(factors[0].shape[1], self._weight(peak, time))
        change = CP(weights, [np.asarray(factor, float) for factor in factors])
        ids: list[Integers] = [np.arange(len(factor)) for factor in factors]
        self._add(change, ids, time, any(factor.min() < 0 for factor in factors))
        self.sketch.add_factored(change)

    def _add(self, change: whole.Change, ids: list[Integers], time: float, signed: bool) -> None:
        method, tally = int(self.tally["method"]), self.tally
        self._step(method, change, ids, orthogonal=self._lossless and method != at.CLASSICAL)
        tally["squares"] += whole.norm2(change)
        tally["signed"] |= signed
        self.extend(tuple(own[-1] + 1 for own in ids), time)

    def _step(
        self, method: int, change: whole.Change, ids: list[Integers], orthogonal: bool
    ) -> None:
        """Apply a rule to a change whose indices in each mode stand for `ids`."""
        (core, factors), held = self.storage.get()
        union: list[Integers] = []
        rows: list[Integers] = []
        for mode, (old, new) in enumerate(zip(held, ids, strict=True)):
            numbers, places = np.unique(np.concatenate([old, new]), return_inverse=True)
            spread = np.zeros((len(numbers), core.shape[mode]))
            spread[places[: len(old)]], factors[mode] = factors[mode], spread
            union.append(numbers)
            rows.append(places[len(old) :])
        model, lost = whole.step(method, Tucker(core, factors), change, rows, self.ranks)
        tidied = self._tidy(model, union, factors)
        # Terms that cancel each other are rounded at their own size.
        gross = math.sqrt(whole.norm2(change))
        if isinstance(change, CP):
            sizes = np.prod([np.linalg.norm(factor, axis=0) for factor in change.factors], axis=0)
            gross = float(change.weights @ sizes)
        self.tally["rounding"] += at.ROUNDING * (gross + self._model_norm())
        self.tally["orthogonal"] = orthogonal
        self._adopt(tidied, lost)
        self.extend(tuple(own.max(initial=-1) + 1 for own in ids), -math.inf)
        if self.tally["c"]:
            self._sparsify()

    def _tidy(
        self, model: Tucker, ids: list[Integers], before: list[Floats]
    ) -> tuple[Tucker, list[Integers], float]:
        return tidy(model, ids, before, int(self.tally["most_slots"]))

    def _adopt(self, tidied: tuple[Tucker, list[Integers], float], lost: float = 0.0) -> None:
        model, ids, shed = tidied
        self.storage.put(model, ids)
        norm = self._model_norm()
        self.tally["rounding"] += at.ROUNDING * norm
        if shed < 1e-9 * norm:
            self.tally["rounding"] += shed
        else:
            lost, self.tally["orthogonal"] = lost + shed, False
        self.tally["discarded"] += lost
        self.tally["diffuse"] += lost

    def extend(self, shape: tuple[int, ...], time: float) -> None:
        sizes = self.storage.modes[: len(shape), at.SIZE]
        sizes[:] = np.maximum(sizes, shape)
        self.tally["now"] = max(self.tally["now"], time)

    def forget(self, mode: int, ids: Integers) -> None:
        """The bound holds, as the error only loses cells. The sketch loses the model's share."""
        doomed = np.isin(self.held(mode), ids)[:, np.newaxis]
        if doomed.any():
            model, held = self.storage.get()
            kept, gone = list(model.factors), list(model.factors)
            kept[mode], gone[mode] = model.factors[mode] * ~doomed, model.factors[mode] * doomed
            self._adopt(self._tidy(Tucker(model.core, kept), held, model.factors))
            self.sketch.add_factored(Tucker(-model.core, gone), held)
        self.tally["squares"] = self.tally["orthogonal"] = 0

    def converge(self) -> None:
        """There is no data to converge to."""

    def reranked(self, ranks: tuple[int, ...]) -> Self:
        new = type(self)(self.rule, ranks, self.half_life, self.memory)
        new.add_shard(self, [None] * len(ranks))
        return new

    def add_shard(self, other: Self, ids: list[Integers | None]) -> None:
        tally, (model, held) = self.tally, other.storage.get()
        moved = [own if new is None else new[own] for own, new in zip(held, ids, strict=True)]
        if size := float(other._model_norm() + other.tally["discarded"] + other.tally["rounding"]):
            # The other's stored 1 is a value 2 ** -shift at its origin.
            factor = self._weight(size, other.tally["origin"], -other.tally["shift"]) / size
            lossless = self._lossless and other._lossless
            if model.core.size:
                self._step(at.BRAND, Tucker(model.core * factor, model.factors), moved, lossless)
            tally["orthogonal"] &= lossless
            self.sketch.add(other.sketch, factor)
            if all(new is None for new in ids):
                self.spill += factor * other.spill
            else:  # neither buckets nor a sketch can be renumbered, but the model can
                tally["diffuse"] += factor * other._spilled()
                self.sketch.add_factored(Tucker(model.core * factor, model.factors), moved)
                self.sketch.add_factored(Tucker(model.core * -factor, model.factors), held)
            for name in ("discarded", "diffuse", "rounding"):
                tally[name] += factor * other.tally[name]
            tally["squares"] += factor * factor * other.tally["squares"]
            tally["signed"] |= other.tally["signed"]
        pairs = zip(other.shape, ids, strict=True)
        shape = (old if new is None else new[:old].max(initial=-1) + 1 for old, new in pairs)
        self.extend(tuple(shape), other.now)

    # Scale

    def _exponent(self, time: float) -> float:
        return clock.exponent_at(self._tallies, float(time))

    def _weight(self, peak: float, time: float, doublings: float = 0.0) -> float:
        """What `peak * 2 ** doublings` at `time` is stored as, on a scale that holds it."""
        mantissa, power = math.frexp(peak)
        level = power + doublings + self._exponent(time)
        if level > MAX_LEVEL or (level < -MAX_LEVEL and not self.tally["rounding"]):
            self._rescale(peak, time, doublings)
        return mantissa * 2.0 ** float(power + doublings + self._exponent(time))

    def _rescale(self, peak: float, time: float, doublings: float = 0.0) -> None:
        """Choose the scale at which that value is stored as about 1."""
        shift = -math.frexp(peak)[1] - float(doublings)
        factor = 2.0 ** min(shift - self._exponent(time), 0.0)  # only nothing is ever scaled up
        self.storage.cores[at.CORE] *= factor
        self.sketch.scale(factor)
        self.spill *= factor
        for name in at.SCALED:
            self.tally[name] *= factor
        self.tally["squares"] *= factor * factor
        self.tally["origin"], self.tally["shift"] = time, shift

    # Reading

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.storage.modes[:, at.SIZE].tolist())

    @property
    def now(self) -> float:
        return float(self.tally["now"])

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    def held(self, mode: int) -> Integers:
        return self.storage.ids(mode)

    def predict(self, coords: Integers, out: Floats) -> bool:
        return bases.evaluate(coords, out, *self.storage.arrays)

    def model(self) -> tuple[Tucker, list[Integers]]:
        (core, factors), ids = self.storage.get()
        return Tucker(core * clock.unit(self._tallies), factors), ids

    def _model_norm(self) -> float:
        return float(np.linalg.norm(self.storage.cores[at.CORE]))

    def norm(self) -> float:
        return self._model_norm() * clock.unit(self._tallies)

    @property
    def _lossless(self) -> bool:
        return bool(self.tally["discarded"] <= self.tally["rounding"])

    @property
    def exact(self) -> bool:
        return self._lossless and self.error() < 1e-9

    def _spilled(self) -> float:
        return float(np.linalg.norm(self.spill, axis=1).sum())

    def error(self) -> float:
        """An upper bound on ||A - model||, over a lower bound on ||A||.

        ||A|| is at least the model's norm less the first bound. If no value was negative, no two
        updates cancel, and it is also at least the root of their summed squares.
        """
        tally, norm = self.tally, self._model_norm()
        lost = min(tally["discarded"], tally["diffuse"] + self._spilled())
        lost, slack = float(lost) * (1 + 1e-9), 2 * float(tally["rounding"])
        if self._lossless and norm <= 2 * slack:  # everything has cancelled
            return 0.0
        least = (math.hypot(norm, lost) if tally["orthogonal"] else norm - lost) - slack
        if not tally["signed"]:
            least = max(least, math.sqrt(tally["squares"]) * (1 - 1e-9))
        return min(lost + slack, least + norm) / least if least > 0 else math.inf

    def error_estimate(self) -> float:
        residual = Sketch().add_factored(*self.storage.get()).add(self.sketch, -1).norm()
        if (norm := self.sketch.norm()) > self.tally["rounding"]:
            return residual / norm
        return 0.0 if self._lossless else math.inf

    # Saving

    def to_state(self) -> dict[str, Any]:
        return self.storage.to_state() | {
            "tally": {name: self.tally[name] for name in at.SAVED},
            "sketch": self.sketch.counters,
            "spill": self.spill,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.storage.restore(state)
        for name in at.SAVED:
            self.tally[name] = state["tally"][name]
        self.sketch, self.spill[...] = Sketch(state["sketch"]), state["spill"]
