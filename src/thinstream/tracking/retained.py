"""The default rule: retain the data, keep the core exact, and refresh the subspaces when due."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import CP, Tucker, small
from thinstream.algebra.arrays import Floats, Integers, to_host
from thinstream.algebra.products import mode_dot, unfold
from thinstream.errors import InputError
from thinstream.tracking import kernels, subspace
from thinstream.tracking import layout as at
from thinstream.tracking.cells import MAX_CELLS, Cells
from thinstream.tracking.dense import DensePart, pad
from thinstream.tracking.lanes import padded
from thinstream.tracking.operand import Operand

_CHUNK = 1 << 17
_ROUNDING = 16 * np.finfo(float).eps  # of a squared norm
_FADED = 0.01  # cells that together hold this share of the error may be dropped under decay
_FEWEST_PRUNED = 1024
_FEWEST_ON_DEVICE = 100_000


class Retained:
    """A = cells + dense part, and the model C x U with C = A x U' exactly, in every mode."""

    def __init__(self, ranks: tuple[int, ...], half_life: float | None, memory: int, xp: Any):
        order = len(ranks)
        self.ranks, self.memory, self.xp = ranks, memory, xp
        self.widths = [padded(rank + max(6 if order == 2 else 4, rank // 4)) for rank in ranks]
        self.tally: Any = np.zeros(1, at.TALLY)[0]
        self.tally["now"], self.tally["rate"] = -math.inf, 1 / half_life if half_life else 0.0
        self.modes = np.zeros((order, 6), np.int64)
        self.modes[:, at.RANK], self.modes[:, at.STRIDE] = ranks, self.widths
        self.cells = Cells(self.tally, self.modes)
        self.dense = DensePart.empty(order)
        self.dense_slots: list[Integers] = [np.empty(0, np.int64)] * order
        self.terms: list[list[Floats]] = []  # low-rank updates not yet in `dense`
        self.cores = np.zeros((5, math.prod(ranks[:-1]) * padded(ranks[-1])))
        self.spectra = np.zeros((1 if order == 2 else order, 2, max(ranks)))
        self.lost = 0.0  # summed norms of all that was dropped
        self.gross2 = 0.0
        self.rounds = 0
        self._set_bases([np.zeros((0, width)) for width in self.widths], (0,) * order)

    # Updates

    def add_events(self, coords: Integers, values: Floats, times: Floats) -> bool:
        """Add a batch; False, with nothing changed, if it is invalid."""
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
                if self.nbytes > self.memory or len(self.cells) >= MAX_CELLS:
                    self._shrink()
                self.cells.make_room()
            part = slice(done, done + _CHUNK)
            status = self._absorb(coords[part], values[part], times[part])
            done += int(self.tally["done"])
        self._settle(status)
        return True

    def _absorb(self, coords: Integers, values: Floats, times: Floats) -> int:
        cells = self.cells
        return kernels.absorb(
            coords, values, times, self.tally, self.modes, cells.ids, cells.table, cells.slots,
            cells.weights, self.rows, self.cores, self.spectra,
        )  # fmt: skip

    def add_block(self, block: Floats, peak: float, time: float) -> None:
        """Add a dense array whose largest magnitude is `peak`."""
        block = np.multiply(block, self._admit(block.shape, peak, time), dtype=float)
        inside = block
        for mode, basis in enumerate(self._dense_bases(block.shape)):
            inside = mode_dot(inside, basis.T, mode)
        if 8 * math.prod(map(len, self.dense_slots)) <= self._dense_budget:
            self.dense = self.dense.plus_block(block)
        else:
            part, lost = DensePart(block, [None] * block.ndim).truncated(self._dense_budget // 2)
            self.dense, self.lost = self.dense.plus(part.as_tucker()), self.lost + lost
            return self.refresh(upheaval=True)
        self._note_dense(inside, float(np.vdot(block, block)))

    def add_outer(self, factors: list[Floats], peak: float, time: float) -> None:
        """Add `peak` times the sum of the outer products of the columns, whose entries are <= 1."""
        shape = tuple(map(len, factors))
        factors = [factors[0] * self._admit(shape, peak, time) * peak, *factors[1:]]
        bases = self._dense_bases(shape)
        projected = [basis.T @ factor for basis, factor in zip(bases, factors, strict=True)]
        self.terms.append(factors)
        norm2 = float(np.prod([factor.T @ factor for factor in factors], axis=0).sum())
        self._note_dense(CP(np.ones(factors[0].shape[1]), projected).to_dense(), norm2)

    def _admit(self, shape: tuple[int, ...], peak: float, time: float) -> float:
        """Give slots to the ids of a dense update, and return the factor to store it by."""
        sizes = [max(size, len(slots)) for size, slots in zip(shape, self.dense_slots, strict=True)]
        if (needed := 2 * self._id_bytes(sizes)) > self.memory:
            raise InputError(
                f"a dense update of shape {shape} needs memory of at least {needed / 1e6:,.1f}MB"
            )
        for mode, size in enumerate(shape):
            if size > len(self.dense_slots[mode]):
                self.dense_slots[mode] = self.cells.claim(mode, np.arange(size))
        level = math.log2(peak) + self._exponent(time)
        if level > at.MAX_LEVEL or (level < -at.MAX_LEVEL and self.tally["norm2"] == 0):
            self._rescale(time, peak)
        self.tally["now"] = max(self.tally["now"], time)
        self.tally["has_dense"] = self.tally["signed"] = True
        return 2.0 ** min(self._exponent(time), 1023)

    def _dense_bases(self, shape: tuple[int, ...]) -> list[Floats]:
        """The model's factor rows for the ids below `shape`."""
        return [
            pad(basis, (self.modes[mode, at.SLOTS],))[slots[:size], :rank]
            for mode, (basis, slots, size, rank) in enumerate(
                zip(self.bases, self.dense_slots, shape, self.ranks, strict=True)
            )
        ]

    def _note_dense(self, inside: Floats, norm2: float) -> None:
        inside2 = float(np.vdot(inside, inside))
        self._core(at.BASE)[...] += inside
        self.tally["dense_inside"] += math.sqrt(inside2)
        self.tally["dense_outside"] += math.sqrt(max(norm2 - inside2, 0.0))
        self._settle(self._staleness())

    def extend(self, shape: tuple[int, ...], time: float) -> None:
        """Let the modes reach `shape` and the clock `time`."""
        for mode, size in enumerate(shape):
            self.modes[mode, at.SIZE] = max(self.modes[mode, at.SIZE], size)
        self.tally["now"] = max(self.tally["now"], time)

    def forget(self, mode: int, ids: Integers) -> None:
        """Set the slices with these ids to zero."""
        doomed = np.isin(self.cells.numbers()[mode], ids)
        if doomed.any():
            self.dense, self.terms = self._whole_dense().without(mode, ids), []
            self._keep(~doomed[self.cells.places[:, mode]])
            self.tally["signed"] |= self.lost > 0  # the norm of what was dropped may have fallen
            self.refresh(upheaval=True)

    # Scale

    def _exponent(self, time: float) -> float:
        shift, origin, rate = (float(self.tally[name]) for name in ("shift", "origin", "rate"))
        return shift + (time - origin) * rate if rate else shift

    @property
    def unit(self) -> float:
        """What a stored 1 is worth now."""
        return 2.0 ** min(-self._exponent(float(self.tally["now"])), 1000.0)

    def _rescale(self, time: float, peak: float) -> None:
        """Choose the scale at which a value `peak` at `time` is stored as about 1."""
        shift = -round(math.log2(peak))
        self._multiply(2.0 ** min(shift - self._exponent(time), 500.0))
        self.tally["origin"], self.tally["shift"] = time, shift

    def _multiply(self, factor: float) -> None:
        self.cells.weights[:, : len(self.cells)] *= factor
        self.cores *= factor
        self.spectra *= factor
        self.dense = self.dense.scaled(factor)
        self.terms = [[first * factor, *rest] for first, *rest in self.terms]
        self.lost *= factor
        self.gross2 *= factor * factor
        for name in ("dense_inside", "dense_outside"):
            self.tally[name] *= factor
        for name in ("norm2", "error2", "growth2", "moved2", "gained2"):
            self.tally[name] *= factor * factor

    # Memory

    def _id_bytes(self, counts: Any) -> int:
        # Two table rows at the emptiest, and four copies of a basis row during a refresh.
        return sum(int(n) * (96 + 32 * width) for n, width in zip(counts, self.widths, strict=True))

    @property
    def _cell_bytes(self) -> int:
        return 2 * (4 * len(self.ranks) + 32)

    @property
    def least_memory(self) -> int:
        return 2 * self._id_bytes(self.widths) + self.cores.nbytes

    @property
    def _dense_budget(self) -> int:
        return self.memory // 4  # a sum is formed beside its two terms

    @property
    def nbytes(self) -> int:
        """What counts against the budget, with the work space of a refresh."""
        terms = sum(factor.nbytes for term in self.terms for factor in term)
        sparse = len(self.cells) * self._cell_bytes + self._id_bytes(self.modes[:, at.SLOTS])
        return sparse + 2 * (self.dense.nbytes + terms)

    def _keep(self, wanted: NDArray[np.bool_]) -> None:
        """Drop the other cells. A refresh must follow."""
        remaining = self.cells.keep(wanted, self.dense_slots)
        self.dense_slots = list(map(np.searchsorted, remaining, self.dense_slots))
        pairs = zip(self.bases, remaining, strict=True)
        self._set_bases([basis.take(old[old < len(basis)], 0) for basis, old in pairs], self.live)
        self.tally["dense_inside"] = math.inf

    def _drop(self, doomed: NDArray[np.bool_]) -> None:
        self.lost += float(np.linalg.norm(self.cells.values[doomed]))
        self._keep(~doomed)

    def _shrink(self) -> None:
        """Drop the smallest cells, the oldest first among equals, until there is room to grow."""
        if self.terms or self.dense.nbytes > self._dense_budget:
            self._merge_terms()
        while len(self.cells) and (self.nbytes > 0.75 * self.memory or len(self.cells) >= MAX_CELLS):
            sizes = np.abs(self.cells.values)
            count = max(1, int(len(sizes) * max(0.1, 1 - 0.7 * self.memory / self.nbytes)))
            cutoff = np.partition(sizes, count - 1)[count - 1]
            doomed = sizes < cutoff
            doomed[np.flatnonzero(sizes == cutoff)[: count - doomed.sum()]] = True
            self._drop(doomed)

    def _prune(self, error2: float) -> None:
        """Drop the cells that have cancelled or faded, once they are a quarter of all."""
        count = len(self.cells)
        if count >= _FEWEST_PRUNED:
            cutoff = _FADED * math.sqrt(error2 / count) if self.tally["rate"] else 0.0
            doomed = np.abs(self.cells.values) <= cutoff
            if 4 * np.count_nonzero(doomed) >= count:
                self._drop(doomed)

    def _whole_dense(self) -> DensePart:
        if not self.terms:
            return self.dense
        factors = []
        for columns in zip(*self.terms, strict=True):
            size = max(map(len, columns))
            factors.append(np.hstack([pad(column, (size,)) for column in columns]))
        return self.dense.plus(CP(np.ones(factors[0].shape[1]), factors))

    def _merge_terms(self) -> None:
        self.dense, self.terms = self._whole_dense(), []
        if self.dense.nbytes > self._dense_budget:
            self.dense, lost = self.dense.truncated(self._dense_budget // 2)
            self.lost += lost
            self.tally["dense_inside"] = math.inf

    # Refreshing

    def _core(self, which: int) -> Floats:
        return self.cores[which].reshape(*self.ranks[:-1], -1)[..., : self.ranks[-1]]

    def _staleness(self) -> int:
        return kernels.staleness(self.tally, self.modes, self.cores, self.spectra)

    def _settle(self, status: int) -> None:
        if status == at.DOUBTFUL:
            core = self._core(at.CURRENT)
            self._anchor([small.svd(unfold(core, mode))[1] for mode in range(len(self.spectra))])
            status = self._staleness()
        if status != at.FRESH or self.nbytes > self.memory:
            self.refresh()

    def _anchor(self, spectra: list[Floats]) -> None:
        self.cores[at.ANCHOR] = self.cores[at.CURRENT]
        for mode, values in enumerate(spectra):
            rank, weakest = self.ranks[mode], self.spectra[mode, at.WEAKEST]
            weakest[:] = 0
            weakest[rank - len(values) : rank] = np.sqrt(np.cumsum(values[::-1] ** 2))

    def _operand(self, dense: DensePart, xp: Any) -> Operand:
        cells, extra = self.cells, None
        if self.tally["has_dense"]:
            pairs = zip(cells.numbers(), cells.places.T, strict=True) if len(cells) else None
            under = dense.at([ids[slots] for ids, slots in pairs]) if pairs else np.empty(0)
            rows = [slots[:size] for slots, size in zip(self.dense_slots, dense.shape, strict=True)]
            extra = dense, rows, under
        return Operand(xp, self.modes[:, at.SLOTS].tolist(), cells.places, cells.values, extra)

    def refresh(self, upheaval: bool = False, converge: bool = False) -> None:
        """Refit the subspaces: a round or two after drift, more after an `upheaval`."""
        tally = self.tally
        core = self._core(at.CURRENT)
        captured = float(np.vdot(core, core))
        inside2 = float(self.cores[at.DELTA] @ self.cores[at.DELTA])
        outside2 = tally["moved2"] - inside2 + tally["dense_outside"] ** 2
        if self.tally["has_dense"]:
            self._merge_terms()
        elif not upheaval:
            error2 = tally["error2"] + tally["growth2"] - tally["gained2"]
            self._prune(max(error2, 1e-12 * captured))
        if self.nbytes > self.memory:
            self._shrink()
        large = len(self.cells) + self.dense.core.size >= _FEWEST_ON_DEVICE
        xp = self.xp if large else np
        data = self._operand(self.dense, xp)
        if data.gross2 < 4.0**-at.MAX_LEVEL and (peak := self._peak()) > 0:
            step = min(-round(math.log2(peak)), 500)  # all that was large has cancelled
            self._multiply(2.0**step)
            tally["shift"] += step
            return self.refresh(True, converge)
        bases = [pad(xp.asarray(b), (n,)) for b, n in zip(self.bases, data.shape, strict=True)]
        fit = subspace.Fit(bases, np.zeros(self.live))
        if data.gross2 > 0:
            fit = self._iterate(data, fit, captured, math.inf if upheaval else outside2, converge)
        else:
            fit = subspace.Fit([basis * 0 for basis in bases], np.zeros((0,) * len(bases)))
        self._install(fit, data)

    def _peak(self) -> float:
        return max(np.abs(part).max(initial=0) for part in (self.cells.values, self.dense.core))

    def _iterate(
        self, data: Operand, fit: subspace.Fit, captured: float, outside2: float, converge: bool
    ) -> subspace.Fit:
        floor = kernels.ROUNDING_ALLOWANCE * data.gross2
        tolerance = min(1e-5, 1e-13 + (1e-7 * data.size) ** 2)
        rounds = subspace.iterate(data, fit, self.ranks, self.rounds, 4 if converge else 300)
        before = None
        for count, fit in enumerate(rounds, 1):
            self.rounds += 1
            core = subspace.leading(fit.core, self.ranks)
            gain = float(np.vdot(core, core)) - captured
            captured += gain
            error2 = max(data.norm2 - captured, 0.0)
            if converge:
                values = pad(np.linalg.norm(unfold(core, 0), axis=1), (self.ranks[0],))
                if count > 4 and np.allclose(values, before, tolerance, 1e-14 * values[0]):
                    break
                before = values
            elif error2 <= floor:
                break
            elif count == 1:
                if gain < 0.02 * error2 and outside2 < TUNE[0] * error2:
                    break
            elif gain < TUNE[1] * error2 + floor:
                break
            if count == 300:
                break
        return fit

    def _set_bases(self, bases: list[Floats], live: tuple[int, ...]) -> None:
        self.rows = np.concatenate([basis.ravel() for basis in bases])
        self.live, self.bases, offset = live, [], 0
        for mode, basis in enumerate(bases):
            self.modes[mode, at.FITTED], self.modes[mode, at.OFFSET] = len(basis), offset
            self.bases.append(self.rows[offset : offset + basis.size].reshape(basis.shape))
            offset += basis.size

    def _install(self, fit: subspace.Fit, data: Operand) -> None:
        tally = self.tally
        self._set_bases([to_host(basis) for basis in fit.bases], fit.core.shape)
        core = subspace.leading(fit.core, self.ranks)
        self.cores[:] = 0
        subspace.leading(self._core(at.BASE), core.shape)[...] = core
        self.cores[at.CURRENT] = self.cores[at.BASE]
        self.cells.weights[at.MOVED, : len(self.cells)] = 0
        self.gross2, tally["norm2"] = data.gross2, data.norm2
        tally["error2"] = max(data.norm2 - float(np.vdot(core, core)), 0.0)
        for name in ("growth2", "moved2", "gained2", "dense_inside", "dense_outside"):
            tally[name] = 0.0
        kept = []
        for mode in range(len(self.spectra)):
            rank = self.ranks[mode]
            if core.ndim == 2:
                values = fit.core.diagonal()
                kept.append(values[:rank])
            else:
                values = np.linalg.norm(unfold(fit.core, mode), axis=1)
                kept.append(small.svd(unfold(core, mode))[1])
            spare = np.zeros(rank)
            spare[: len(values[rank : 2 * rank])] = values[rank : 2 * rank]
            self.spectra[mode, at.SPARE, :rank] = np.sqrt(np.cumsum(spare**2))
        self._anchor(kept)

    # Reading

    def predict(self, coords: Integers, out: Floats) -> bool:
        return kernels.evaluate(
            coords, out, self.tally, self.modes, self.cells.ids, self.rows, self.cores
        )

    def model(self) -> tuple[Tucker, list[Integers]]:
        """The model in stored units over the ids that it has rows for, and those ids."""
        live = tuple(map(min, self.live, self.ranks))
        factors = [basis[:, :count] for basis, count in zip(self.bases, live, strict=True)]
        ids = [ids[: len(f)] for ids, f in zip(self.cells.numbers(), factors, strict=True)]
        return Tucker(subspace.leading(self._core(at.CURRENT), live), factors), ids

    def norms(self) -> tuple[float, float]:
        """The norms of the retained data and of the model's error on it, in stored units."""
        tally = self.tally
        norm2, gross2 = tally["norm2"] + tally["growth2"], self.gross2 + abs(tally["growth2"])
        error2 = tally["error2"] + tally["growth2"] - tally["gained2"]
        moved = tally["moved2"] or tally["dense_inside"] or tally["dense_outside"]
        if tally["has_dense"] and moved:
            data = self._operand(self._whole_dense(), np)
            norm2, gross2 = data.norm2, data.gross2
            error2 = norm2 - self.cores[at.CURRENT] @ self.cores[at.CURRENT]
        return math.sqrt(max(norm2, 0.0)), math.sqrt(max(error2, 0.0) + _ROUNDING * gross2)

    def error(self) -> float:
        norm, error = self.norms()
        if self.tally["signed"]:  # otherwise what was dropped can only add to the norm
            norm -= self.lost
        if norm > 0:
            return (error + self.lost) / norm
        return math.inf if self.lost else 0.0

    # Saving

    def to_state(self) -> dict[str, Any]:
        cells = self.cells
        return {
            "tally": {name: self.tally[name] for name in _SAVED},
            "shape": self.modes[:, at.SIZE].tolist(),
            "ids": cells.numbers(),
            "cell_slots": cells.places,
            "cell_weights": cells.weights[: at.PENDING, : len(cells)],
            "dense_core": self.dense.core,
            "dense_factors": self.dense.factors,
            "dense_slots": self.dense_slots,
            "terms": self.terms,
            "bases": self.bases,
            "live": self.live,
            "cores": [self._core(which) for which in (at.BASE, at.DELTA, at.ANCHOR)],
            "spectra": self.spectra,
            "lost": self.lost,
            "gross2": self.gross2,
            "rounds": self.rounds,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take a saved state, checking every index that a kernel will trust."""
        ids = [np.ascontiguousarray(numbers, np.int64) for numbers in state["ids"]]
        counts, places = [len(numbers) for numbers in ids], state["cell_slots"]
        bases = [np.asarray(basis, float) for basis in state["bases"]]
        if (
            len(ids) != len(self.ranks)
            or any(((numbers < 0) | (numbers > at.MAX_ID)).any() for numbers in ids)
            or not ((places >= 0) & (places < counts)).all()
            or [basis.shape[1:] for basis in bases] != [(width,) for width in self.widths]
            or any(len(basis) > count for basis, count in zip(bases, counts, strict=True))
        ):
            raise ValueError("its tables disagree")
        self.cells.assign(ids, places, state["cell_weights"])
        if self.modes[:, at.SLOTS].tolist() != counts:
            raise ValueError("an id is repeated")
        self.modes[:, at.SIZE] = state["shape"]
        for name in _SAVED:
            self.tally[name] = state["tally"][name]
        self.dense = DensePart(state["dense_core"], state["dense_factors"])
        self.dense_slots, self.terms = state["dense_slots"], state["terms"]
        self._set_bases(bases, tuple(state["live"]))
        for which, core in zip((at.BASE, at.DELTA, at.ANCHOR), state["cores"], strict=True):
            self._core(which)[...] = core
        self.cores[at.CURRENT] = self.cores[at.BASE] + self.cores[at.DELTA]
        self.spectra[...] = state["spectra"]
        self.lost, self.gross2, self.rounds = state["lost"], state["gross2"], state["rounds"]


TUNE = [0.1, 0.005]
_SAVED = [n for n in at.TALLY.names or () if n not in ("cells", "ids", "done", "latest", "peak")]
