"""The default rule: retain the data, keep the core exact, and refresh the subspaces when due."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, Self

import numpy as np

from thinstream import threads
from thinstream.algebra import CP, Tucker
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import padded, padded_copy
from thinstream.algebra.products import mode_dot
from thinstream.compiling import unchecked
from thinstream.errors import InputError
from thinstream.tracking import clock, kernels, staleness, subspace
from thinstream.tracking import layout as at
from thinstream.tracking.dense import DensePart
from thinstream.tracking.higher import columns_for, leading
from thinstream.tracking.holdings import Holdings
from thinstream.tracking.projection import Projection
from thinstream.tracking.square import NARROW

_CHUNK = 1 << 17
_ROUNDING = 16 * np.finfo(float).eps  # of a squared norm
_LARGE = 100_000  # cells, from which a refresh is worth threads
_SMALL = 3000  # and from which converging is worth `subspace._filtered`
_SAVED = [n for n in at.TALLY.names or () if n not in ("cells", "ids", "done", "latest", "peak")]
_NORMS = ("dense_inside", "dense_outside")
_SQUARES = ("norm2", "gross2", "error2", "growth2", "moved2", "gained2", "inside2")


@cache
def _entries() -> tuple[Callable[..., int], Callable[..., bool]]:
    """`absorb` and `evaluate`. With one event a call, checking types would take half their time."""
    state, vector, matrix = np.zeros(1, at.TALLY), np.zeros(1), np.zeros((2, 2))
    whole, half = matrix.astype(np.int64), matrix.astype(np.int32)
    tables = whole, whole, half[0], half, matrix, half.astype(np.uint32)
    return (
        unchecked(
            kernels.absorb, whole, vector, vector, state, *tables, matrix, matrix, matrix[None]
        ),
        unchecked(kernels.evaluate, whole, vector, matrix, state, whole, whole, matrix, matrix),
    )


class Retained:
    """The `Tracker` whose core is C = A x U' exactly, in every mode, for the A that it retains.

    Unless it `evicts`, it drops nothing but zeros, whatever that takes.
    """

    def __init__(
        self, ranks: tuple[int, ...], half_life: float | None, memory: int, evicts: bool = True
    ) -> None:
        order = len(ranks)
        self.ranks, self.half_life, self.memory, self.evicts = ranks, half_life, memory, evicts
        columns = [columns_for(rank, order) for rank in ranks]
        widths = list(map(padded, columns))
        id_bytes = 128 + 32 * max(widths)  # its table rows, and four copies of a row in a refresh
        least = 2 * id_bytes * sum(widths) + 48 * math.prod(columns)
        if memory < least:
            raise InputError(
                f"memory is too small for this rank: give {least / 1e6:,.2f}MB or more"
            )
        self._state = np.zeros(1, at.TALLY)
        self.tally: Any = self._state[0]
        self.tally["now"], self.tally["rate"] = -math.inf, 1 / half_life if half_life else 0.0
        self.modes = np.zeros((order, at.SPAN + 1), np.int64)
        self.data = Holdings(self.tally, self.modes, memory if evicts else math.inf, id_bytes)
        self.fit = Projection(self.modes, ranks, widths)
        self._deferred = False
        self._narrow = order == 2 and widths[0] <= NARROW

    # Updates

    def add_events(self, coords: Integers, values: Floats, times: Floats) -> bool:
        status = self._absorb(coords, values, times)
        if status == at.FRESH:
            return True
        if status == at.INVALID:
            return False
        done = int(self.tally["done"])
        while done < len(coords):
            if status == at.RESCALE:
                self._rescale(float(self.tally["latest"]), float(self.tally["peak"]))
            elif status == at.FULL:
                if self.data.over():
                    self.data.shrink()
                self.data.cells.make_room()
            part = slice(done, done + _CHUNK)
            status = self._absorb(coords[part], values[part], times[part])
            done += int(self.tally["done"])
        self._settle(status)
        return True

    def _absorb(self, coords: Integers, values: Floats, times: Floats) -> int:
        cells, fit = self.data.cells, self.fit
        return _entries()[0](
            coords, values, times, self._state, self.modes, cells.ids, cells.table, cells.slots,
            cells.weights, cells.work, fit.rows, fit.cores, fit.spectra,
        )  # fmt: skip

    def add_cells(self, coords: Integers, values: Floats, time: float) -> None:
        self.add_events(coords, values, np.full(len(values), time))

    def add_block(self, block: Floats, peak: float, time: float) -> None:
        inside = block = np.multiply(block, self._admit(block.shape, peak, time), dtype=float)
        for mode, basis in enumerate(self._dense_bases(block.shape)):
            inside = mode_dot(inside, basis.T, mode)
        norm2 = float(np.vdot(block, block))
        self.data.add_dense(DensePart(block, [None] * block.ndim))
        self._note_dense(inside, norm2)

    def add_outer(self, factors: list[Floats], peak: float, time: float) -> None:
        shape = tuple(map(len, factors))
        factors = [factors[0] * (self._admit(shape, peak, time) * peak), *factors[1:]]
        bases = self._dense_bases(shape)
        projected: list[Floats] = [
            basis.T @ factor for basis, factor in zip(bases, factors, strict=True)
        ]
        self.data.terms.append(factors)
        norm2 = float(np.prod([factor.T @ factor for factor in factors], axis=0).sum())
        self._note_dense(CP(np.ones(factors[0].shape[1]), projected).to_dense(), norm2)

    def _admit(self, shape: tuple[int, ...], peak: float, time: float) -> float:
        """Prepare for a dense update, and return the factor to store it by."""
        self.data.admit(shape)
        self.extend(shape, time)
        return self._factor(peak, time)

    def _dense_bases(self, shape: tuple[int, ...]) -> list[Floats]:
        pairs = zip(self.data.dense_slots, shape, strict=True)
        return self.fit.rows_at([slots[:size] for slots, size in pairs])

    def _note_dense(self, inside: Floats, norm2: float) -> None:
        inside2 = float(np.vdot(inside, inside))
        self.fit.core(at.BASE)[...] += inside
        self.tally["dense_inside"] += math.sqrt(inside2)
        self.tally["dense_outside"] += math.sqrt(max(norm2 - inside2, 0.0))
        self._settle()

    def extend(self, shape: tuple[int, ...], time: float) -> None:
        for mode, size in enumerate(shape):
            self.modes[mode, at.SIZE] = max(self.modes[mode, at.SIZE], size)
        self.tally["now"] = max(self.tally["now"], time)

    def forget(self, mode: int, ids: Integers) -> None:
        if self.data.forget(mode, ids):
            self._upset()

    def add_shard(self, other: Self, ids: list[Integers | None]) -> None:
        if other.now == -math.inf:
            return
        data, unit, now = other.data, other.unit, other.now
        self._deferred = True  # until `converge`
        self.tally["signed"] |= other.tally["signed"]
        if len(data.cells):
            pairs = zip(ids, data.cells.coords(), strict=True)
            columns = [old if new is None else new[old] for new, old in pairs]
            coords = np.ascontiguousarray(np.column_stack(columns), np.int64)
            self.add_cells(coords, data.cells.values * unit, now)
        dense = data.whole_dense().renumbered(ids)
        if (peak := float(np.abs(dense.core).max(initial=0)) * unit) > 0:
            self.data.add_dense(dense.scaled(self._admit(dense.shape, peak, now) * unit))
        if (lost := data.lost * unit) > 0:
            factor = self._factor(lost, now)
            self.data.lost += lost * factor
            self.data.truncated2 += data.truncated2 * (unit * factor) ** 2
            if all(new is None for new in ids):
                self.data.sketch.add(data.sketch, unit * factor)
            else:  # a sketch cannot be renumbered
                self.data.truncated2 += (data.sketch.norm() * unit * factor) ** 2
        sizes = zip(ids, other.shape, strict=True)
        self.extend(
            tuple(n if new is None else int(new[:n].max(initial=-1)) + 1 for new, n in sizes), now
        )

    @contextmanager
    def together(self, anew: bool = False) -> Iterator[None]:
        """Refresh at most once, after the block. With `anew` its updates replace all others."""
        if anew:
            self.data.clear()
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
        if anew:
            self.data.keep(self.data.cells.values != 0)
            self._upset()
        else:
            self._settle()

    def reranked(self, ranks: tuple[int, ...]) -> Self:
        new = type(self)(ranks, self.half_life, self.memory, self.evicts)
        new._restore_data(self.to_state())
        new.fit.adopt(self.fit.bases, self.fit.live)
        new.converge()
        return new

    # Scale

    def _exponent(self, time: float) -> float:
        return clock.exponent_at(self._state, float(time))

    @property
    def unit(self) -> float:
        return clock.unit(self._state)

    def _factor(self, peak: float, time: float) -> float:
        """What to store values by, at `time`, after any change of scale that `peak` calls for."""
        level = math.log2(peak) + self._exponent(time)
        empty = not any(self.tally[name] for name in ("norm2", "moved2", *_NORMS))
        if level > at.MAX_LEVEL or (level < -at.MAX_LEVEL and empty):
            self._rescale(time, peak)
        return 2.0 ** min(self._exponent(time), 1023)

    def _rescale(self, time: float, peak: float) -> None:
        """Choose the scale at which a value `peak` at `time` is stored as about 1."""
        shift = -2 * round(math.log2(peak) / 2)  # even, so that its square root is exact
        self._multiply(2.0 ** min(shift - self._exponent(time), 500.0))
        self.tally["origin"], self.tally["shift"] = time, shift

    def _multiply(self, factor: float) -> None:
        self.data.multiply(factor)
        self.fit.cores[: at.MASK] *= factor
        self.fit.spectra *= factor
        for name in (*_NORMS, *_SQUARES, *_SQUARES):
            if self.tally[name] < math.inf:
                self.tally[name] *= factor

    # Refreshing

    def _staleness(self) -> int:
        return staleness.staleness(self._state, self.modes, self.fit.cores, self.fit.spectra)

    def _settle(self, status: int | None = None) -> None:
        if self._deferred:
            return
        status = self._staleness() if status is None else status
        if status == at.DOUBTFUL:
            self.fit.anchor()
            status = self._staleness()
        if status == at.FRESH and not self.data.over():
            return
        tally, captured = self.tally, self._captured()
        outside2 = tally["moved2"] - tally["inside2"] + tally["dense_outside"] ** 2
        if not tally["has_dense"]:
            # The stale error can be far above what the refresh will leave, so the last one counts.
            error2 = tally["error2"] + min(tally["growth2"] - tally["gained2"], 0.0)
            fading = self.evicts and self.half_life is not None
            self.data.prune(max(error2, 1e-12 * captured) if fading else 0.0)
        self._refresh(captured, outside2)

    def _upset(self) -> None:
        self.tally["signed"] |= self.data.lost > 0  # the norm of what was dropped may have fallen
        self._refresh()

    def converge(self) -> None:
        self._deferred = False
        size = self.cells + self.data.dense.core.size  # more exactly where rounds are cheap
        self._refresh(tolerance=min(2e-4, 1e-13 + (1e-7 * size) ** 2))

    def _captured(self) -> float:
        core = self.fit.cores[at.CURRENT]
        return float(core.dot(core))

    def _refresh(
        self, captured: float = 0.0, outside2: float = math.inf, tolerance: float = 0.0
    ) -> None:
        holdings, fit, cells = self.data, self.fit, self.data.cells
        if dense := self.tally["has_dense"]:
            holdings.merge_terms()
        if holdings.over():
            holdings.shrink()
        bases, holdings.moved_from = fit.follow(holdings.moved_from), None
        goal, seed = (captured, float(outside2), tolerance), 11 * int(self.tally["refreshes"])
        norm2 = gross2 = 0.0
        if self._narrow and not dense and len(cells) < (_SMALL if tolerance else _LARGE):
            core, norm2 = subspace.refit_cells(
                cells.places, cells.values, bases[0], bases[1], fit.live, self.ranks[0], goal, seed
            )
            gross2 = norm2
        if norm2 < subspace.SMALLEST:
            with nullcontext() if dense else threads.reserved():
                core, norm2, gross2 = self._refit(bases, goal, seed)
        fit.core(at.BASE)[...] = leading(core, self.ranks)
        staleness.restart(self._state, fit.cores, cells.weights[at.MOVED], norm2, gross2)
        fit.note_spectra(core)

    def _refit(self, bases: list[Floats], goal: Any, seed: int) -> tuple[Floats, float, float]:
        """Improve the bases from Python. Returns the core, and the squared net and gross norms."""
        holdings, live = self.data, self.fit.live.copy()
        data = holdings.operand()
        if data.gross2 < subspace.SMALLEST and (peak := holdings.peak()) > 0:
            step = min(-2 * round(math.log2(peak) / 2), 500)  # all that was large has cancelled
            self._multiply(2.0**step)
            self.tally["shift"] += step
            return self._refit(bases, (0.0, math.inf, goal[2]), seed)
        if data.gross2 == 0:
            self.fit.rows[:] = self.fit.live[:] = 0
            return np.zeros([rank + 1 for rank in self.ranks]), 0.0, 0.0
        # Copies, so that an interrupt leaves the model whole.
        start = list(map(padded_copy, bases))
        norms = (data.norm2, data.gross2)
        first, (_, *others), core = subspace.refit(
            data, start, live, self.ranks, data.energies(0), norms, goal, seed
        )
        for basis, better in zip(bases, (first, *others), strict=True):
            basis[...] = better
        self.fit.live[:] = live
        return core, *norms

    # Reading

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.modes[:, at.SIZE].tolist())

    @property
    def now(self) -> float:
        return float(self.tally["now"])

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    @property
    def cells(self) -> int:
        return len(self.data.cells)

    @property
    def exact(self) -> bool:
        return self.data.lost == 0

    def held(self, mode: int) -> Integers:
        return self.data.cells.numbers()[mode]

    def predict(self, coords: Integers, out: Floats) -> bool:
        fit, ids = self.fit, self.data.cells.ids
        work = (
            fit.rows if self._narrow else np.empty((1, fit.cores.shape[1]))
        )  # one for each reader
        return _entries()[1](coords, out, work, self._state, self.modes, ids, fit.rows, fit.cores)

    def _stored_model(self) -> tuple[Tucker, list[Integers]]:
        model, numbers = self.fit.model(), self.data.cells.numbers()
        return model, [ids[: len(f)] for ids, f in zip(numbers, model.factors, strict=True)]

    def model(self) -> tuple[Tucker, list[Integers]]:
        (core, factors), ids = self._stored_model()
        return Tucker(core * self.unit, factors), ids

    def _norms(self) -> tuple[float, float]:
        """The norms of the retained data and of the model's error on it, in stored units."""
        tally = self.tally
        norm2, gross2 = tally["norm2"] + tally["growth2"], tally["gross2"] + abs(tally["growth2"])
        error2 = tally["error2"] + tally["growth2"] - tally["gained2"]
        if tally["has_dense"] and any(tally[name] for name in ("moved2", *_NORMS)):
            data = self.data.operand()
            norm2, gross2, error2 = data.norm2, data.gross2, data.norm2 - self._captured()
        return math.sqrt(max(norm2, 0.0)), math.sqrt(max(error2, 0.0) + _ROUNDING * gross2)

    def norm(self) -> float:
        return self._norms()[0] * self.unit

    def error(self) -> float:
        (norm, error), lost = self._norms(), self.data.lost
        if self.tally["signed"]:  # otherwise what was dropped can only add to the norm
            norm -= lost
        if norm > 0:
            return (error + lost) / norm
        return math.inf if lost else 0.0

    def error_estimate(self) -> float:
        (norm, error), (model, ids) = self._norms(), self._stored_model()
        more_norm2, more_error2 = self.data.estimates(model, ids)
        norm2, error2 = norm * norm + more_norm2, max(error * error + more_error2, 0.0)
        return math.sqrt(error2 / norm2) if norm2 > 0 else 0.0

    # Saving

    def to_state(self) -> dict[str, Any]:
        tally = {name: self.tally[name] for name in _SAVED}
        return {"tally": tally, "shape": self.shape} | self.data.to_state() | self.fit.to_state()

    def restore(self, state: dict[str, Any]) -> None:
        self._restore_data(state)
        self.fit.restore(state)

    def _restore_data(self, state: dict[str, Any]) -> None:
        self.data.restore(state)
        self.modes[:, at.SIZE] = np.maximum(self.modes[:, at.SIZE], state["shape"])
        for name in _SAVED:
            self.tally[name] = state["tally"][name]
