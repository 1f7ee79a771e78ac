"""The model as the kernels hold it, and the way between that and a plain Tucker tensor."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import Tucker, small
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import aligned, padded
from thinstream.algebra.products import mode_dot, unfold
from thinstream.errors import InputError
from thinstream.tracking.layout import MAX_ID, MAX_ORDER
from thinstream.tracking.rules import bases
from thinstream.tracking.rules import layout as at
from thinstream.tracking.sketch import ROWS, WIDTH

_FADED = 1e-10  # rows that together hold this share of the model are let go


class Storage:
    """Owns the arrays that `layout` describes. No result depends on their capacity."""

    def __init__(self, tallies: NDArray[Any], ranks: tuple[int, ...], memory: int) -> None:
        tally = self.tally = tallies[0]
        self._tallies, self.rank = tallies, max(ranks)
        order, group = len(ranks), int(tally["group"])
        self.spans = [rank + group for rank in ranks]
        width, cells = padded(self.rank + group), math.prod(self.spans)
        self._fixed = 8 * (ROWS * WIDTH + (order + 1) * at.BUCKETS)  # the sketch and the buckets
        self._fixed += 8 * (3 * cells + (6 + 8 * order) * width * width)
        self._slot_bytes = 2 * (48 + 8 * self.rank) + 24 * self.rank  # and three copies in a repair
        if memory < (least := self._fixed + 4 * sum(self.spans) * self._slot_bytes):
            raise InputError(
                f"memory is too small for these ranks: give {least / 1e6:.2f}MB or more"
            )
        tally["most_slots"] = min((memory - self._fixed) // self._slot_bytes, 2**62)
        self.modes = np.zeros((order, 10), np.int64)
        self.modes[:, at.RANK], self.modes[:, at.SPAN] = ranks, self.spans
        self.modes[:, at.BEFORE] = np.cumprod([1, *self.spans[:-1]])
        self.modes[:, at.AFTER] = cells // np.cumprod(self.spans)
        self.frames = aligned((order, 2 * self.rank + group, width), np.zeros)
        self.cores = aligned((3, padded(cells)), np.zeros)
        self.work = aligned((6, width, width), np.zeros)
        self.put(Tucker(np.zeros((0,) * order), [np.zeros((0, 0))] * order), [np.arange(0)] * order)

    @property
    def nbytes(self) -> int:
        return self._fixed + int(self.tally["slots"]) * self._slot_bytes

    @property
    def core(self) -> Floats:
        whole = self.cores[at.CORE, : math.prod(self.spans)].reshape(self.spans)
        return whole[tuple(map(slice, self.modes[:, at.LIVE]))]

    def ids(self, mode: int) -> Integers:
        keys = self.slots[: self.tally["slots"], 0]
        return keys[keys % MAX_ORDER == mode] // MAX_ORDER

    def get(self) -> tuple[Tucker, list[Integers]]:
        """A copy of the model, and the id of each factor row. O(n k^2)."""
        count, vectors = int(self.tally["slots"]), np.empty(self.work.shape[1:])
        rows, owners, factors = np.empty((count, self.rank)), self.slots[:count, 0] % MAX_ORDER, []
        for mode, (frame, live) in enumerate(zip(self.frames, self.modes[:, at.LIVE], strict=True)):
            bases.factor_rows(
                rows, mode, count, self.modes, self.slots, self.rows, self.turns, frame, vectors
            )
            factors.append(rows.compress(owners == mode, axis=0)[:, :live])
        return Tucker(self.core.copy(), factors), [self.ids(mode) for mode in range(len(factors))]

    def put(self, model: Tucker, ids: list[Integers]) -> None:
        """Replace the model with one whose factors are orthonormal."""
        keys = np.concatenate([own * MAX_ORDER + mode for mode, own in enumerate(ids)])
        self.modes[:, at.LIVE] = self.modes[:, at.WIDTH] = model.core.shape
        self.modes[:, at.EPOCH] = 0
        self._allocate(np.column_stack([keys, np.zeros_like(keys)]))
        self.cores[at.CORE], self.frames[...], start = 0, 0, 0
        self.core[...] = model.core
        for frame, factor in zip(self.frames, model.factors, strict=True):
            count, live = factor.shape
            self.rows[start : start + count, :live] = factor
            frame[:live, :live] = frame[self.rank : self.rank + live, :live] = np.eye(live)
            start += count
        self.tally["due"], self.tally["leeway"] = max(4096, len(keys)), 0.0

    def make_room(self) -> None:
        count = self.tally["slots"]
        self._take(self.slots[:count], self.rows[:count], self.turns)

    def _take(self, slots: Integers, rows: Floats, turns: Floats) -> None:
        self._allocate(slots)
        self.rows[: len(slots)], self.turns[:, : turns.shape[1]] = rows, turns

    def _allocate(self, slots: Integers) -> None:
        order, count = len(self.modes), len(slots)
        room = 1 << (count + order * int(self.tally["group"]) + 16).bit_length()
        epochs = max(bases.epochs_for(room, self.rank), int(self.modes[:, at.EPOCH].max()) + 1)
        self.table, self.slots = np.full((2 * room, 2), -1), np.empty((room, 2), np.int64)
        self.rows = np.zeros((room, self.rank))
        self.turns = np.zeros((order, epochs, self.rank, self.frames.shape[2]))
        self.slots[:count], self.tally["slots"] = slots, count
        self.modes[:, at.COUNT] = np.bincount(slots[:, 0] % MAX_ORDER, minlength=order)
        bases.index_slots(self.table, self.slots, count)
        self.arrays = (
            self._tallies, self.modes, self.table, self.slots, self.rows, self.turns, self.frames,
            self.cores,
        )  # fmt: skip

    def to_state(self) -> dict[str, Any]:
        count = self.tally["slots"]
        return {
            "modes": self.modes[:, _SAVED].copy(),
            "slots": self.slots[:count],
            "rows": self.rows[:count],
            "turns": self.turns[:, : self.modes[:, at.EPOCH].max()],
            "frames": self.frames,
            "core": self.core,
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Take a saved state, checking every index that a kernel will trust."""
        self.modes[:, _SAVED] = state["modes"]
        sizes, live, epochs = self.modes[:, _SAVED].T
        slots, turns = np.asarray(state["slots"], np.int64), state["turns"]
        ids, owners = np.divmod(slots[:, 0], MAX_ORDER)
        if not (
            ((self.modes >= 0).all() and (slots >= 0).all() and (sizes <= MAX_ID + 1).all())
            and ((live <= self.modes[:, at.RANK]).all() and epochs.max() == turns.shape[1])
            and (owners < len(sizes)).all()
            and ((ids < sizes[owners]) & (slots[:, 1] <= epochs[owners])).all()
            and len(np.unique(slots[:, 0])) == len(slots)
        ):
            raise ValueError("its tables disagree")
        self.modes[:, at.WIDTH] = live
        self._take(slots, state["rows"], turns)
        self.frames[...], self.core[...] = state["frames"], state["core"]
        if not all(np.isfinite(a).all() for a in (self.rows, self.turns, self.frames, self.cores)):
            raise ValueError("it holds a number that is not finite")


_SAVED = [at.SIZE, at.LIVE, at.EPOCH]


def tidy(
    model: Tucker, ids: list[Integers], before: list[Floats], most: int
) -> tuple[Tucker, list[Integers], float]:
    """The HOSVD of any Tucker tensor, without null directions and faded rows, in `most` rows.

    Each column takes the sign of the column of `before` that it most resembles. Also returns a
    bound on the norm of what was left out.
    """
    core, factors, lost = *_orthonormal(model), 0.0
    norm = float(np.linalg.norm(core))
    weights = [np.vecdot(f @ _gram(core, mode), f) for mode, f in enumerate(factors)]
    count = sum(map(len, weights))
    wanted = [weight > (_FADED * norm) ** 2 / max(count, 1) for weight in weights]
    if count > most:
        chosen = np.zeros(count, bool)
        chosen[np.argsort(np.concatenate(weights), kind="stable")[-(most * 3 // 4) :]] = True
        parts = np.split(chosen, np.cumsum([len(weight) for weight in weights])[:-1])
        wanted = [one & two for one, two in zip(wanted, parts, strict=True)]
    if not all(own.all() for own in wanted):
        for mode, (factor, own) in enumerate(zip(factors, wanted, strict=True)):
            triangle = np.linalg.qr(unfold(core, mode).T).R
            lost += float(np.linalg.norm(factor[~own] @ triangle.T))
        factors, ids, before = (
            [rows.compress(own, axis=0) for rows, own in zip(group, wanted, strict=True)]
            for group in (factors, ids, before)
        )
        core, factors = _orthonormal(Tucker(core, factors))
    for mode, old in enumerate(before):
        turn, values, _ = small.svd(unfold(core, mode))
        live = int(np.count_nonzero(values > 1e-14 * norm))
        if mode == 1 and core.ndim == 2:
            live = len(core)
        lost += float(np.linalg.norm(values[live:]))
        factor = factors[mode] @ turn[:, :live]
        overlaps = old.T @ factor
        fresh = np.abs(overlaps).max(axis=0, initial=0) < 0.1
        signs = small.leading_signs(overlaps)
        signs[fresh] = small.leading_signs(factor[:, fresh])
        factors[mode], core = factor * signs, mode_dot(core, (turn[:, :live] * signs).T, mode)
    return Tucker(core, factors), ids, lost


def _gram(core: Floats, mode: int) -> Floats:
    matrix = unfold(core, mode)
    return matrix @ matrix.T


def _orthonormal(model: Tucker) -> tuple[Floats, list[Floats]]:
    core, factors = model.core, []
    for mode, factor in enumerate(model.factors):
        gram = factor.T @ factor
        if np.linalg.norm(gram - np.eye(len(gram))) < 0.5:  # Cholesky QR is exact enough, and fast
            triangle = np.linalg.cholesky(gram).T
            basis = factor @ np.linalg.inv(triangle)
        else:
            basis, triangle = np.linalg.qr(factor)
        core = mode_dot(core, triangle, mode)
        factors.append(basis)
    return core, factors
