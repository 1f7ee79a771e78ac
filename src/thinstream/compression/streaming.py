"""A Tucker decomposition that follows a stream of dense snapshots to a tolerance."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, beside, namespace, to_host
from thinstream.algebra.results import Tucker
from thinstream.compression.bases import absorb
from thinstream.compression.budget import DOUBLE_NOISE, SINGLE_NOISE, model_tolerance
from thinstream.compression.buffer import as_real_array, flat_floats, moved
from thinstream.compression.hosvd import check_complete, finite_moments, truncate
from thinstream.compression.moments import Moments, measure, power_of_two
from thinstream.compression.passes import empty, like, stack_padded
from thinstream.compression.team import ALONE, Block, Team, locate
from thinstream.errors import InputError
from thinstream.settings import byte_count

_SPACE_SHARE = 0.1  # of the tolerance, spent on the spatial modes while streaming
_TIME_SHARE = 0.3
_CROWDED_TIME_SHARE = 0.8  # once the core has outgrown its memory, as it does on noisy data
_BLOCK = 32  # snapshots absorbed at once, or more if they are tiny
_SMALL_BLOCK = 1 << 14  # values


class _Absorbed(NamedTuple):
    """The decomposition of the snapshots that have left the block. Never changed in place.

    The core and the squared errors are in units of `scale`.
    """

    bases: list[Floats | None]  # time comes first and has none, nor has an axis that is split
    core: Array
    # Update b replaced the time factor A by blockdiag(A, I) @ turns[b]. Multiplying these out only
    # when the model is read keeps the cost of a block independent of the stream's length.
    turns: list[Floats]
    scale: float  # 0 while all is zero
    lost_in_space: float
    lost_in_time: float
    settled: int = 0  # the time rank after the last truncation


class StreamingHOSVD:
    """Keeps `||X - M|| <= tol ||X||` over all the snapshots given, without revisiting any.

    Ranks grow as the tolerance demands. `init` is a tensor of first snapshots, time last, to be
    decomposed as one batch. Snapshots wait in a block of at most `memory` bytes, and the working
    core is truncated harder once it passes that size too. Both stay on the snapshots' device.

    With an mpi4py `comm`, each rank gives only its own block of the grid. Blocks follow one another
    in rank order along `split_axis`, or each starts at its `offset`. Every rank must then make the
    same calls, reading included, and gets the same whole result.
    """

    def __init__(
        self,
        tol: float = 1e-2,
        init: Array | None = None,
        memory: int | str = "256MB",
        *,
        comm: Any = None,
        split_axis: int = 0,
        offset: Sequence[int] | None = None,
    ) -> None:
        self._team, self._placing = Team(comm), (split_axis, offset)
        self._shape: tuple[int, ...] | None = None  # of this rank's snapshots
        self._place = Block((), ())
        self._moments, self._steps = Moments(), 0  # of this rank's snapshots too
        self._absorbed: _Absorbed | None = None
        self._block: Array = None  # waiting snapshots, a row each, in units of `self._scales`
        self._scales: list[float] = []
        self._read: tuple[Tucker, float] | None = None
        with self._team.guarded():
            self.tol, self.memory = model_tolerance(tol), byte_count("memory", memory)
            self._float32 = self.tol >= 1e-4  # until a snapshot of another type arrives
            mine = {(self.tol, self.memory, getattr(init, "shape", ())[-1:])}
            if len(self._team.joined(mine, set.union)) > 1:
                raise InputError("the ranks differ in tol, memory or the length of init")
            if init is not None:
                self._start_from(as_real_array(init, "init"))

    def __len__(self) -> int:
        return self._steps

    def __repr__(self) -> str:
        """Without the ranks and the error: finding them is a read, which all MPI ranks join."""
        return f"<StreamingHOSVD: shape {self.shape}, error at most {self.tol:g}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of all the snapshots together, time last."""
        return (*self._place.grid, self._steps)

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self._finished()[0].core.shape)

    @property
    def error(self) -> float:
        """An upper bound on `||X - M|| / ||X||` for `result()`, at most `0.1 tol` too high."""
        return self._finished()[1]

    def update(self, snapshot: Array) -> None:
        """Add the next snapshot, which is copied. One that is refused changes nothing."""
        with self._team.guarded():
            snapshot = as_real_array(snapshot)
            shape, values = tuple(snapshot.shape), flat_floats(snapshot)
            if self._shape not in (None, shape):
                raise InputError(f"the snapshot has shape {shape}, not {self._shape}")
            place = self._place if self._steps else self._locate(shape, "the snapshot")
            if not self._steps:
                self._block = self._new_block(values, self._length(values.shape[0]))
            values = moved(values, self._block) if self._scales else values
            if type(values) is not type(self._block) or values.device != self._block.device:
                self._block = self._new_block(values, self._block.shape[0])
            if len(self._scales) == self._block.shape[0]:
                with self._team.guarded(), threads.reserved():
                    absorbed = self._with_block(self._whole())
                self._absorbed, self._scales = absorbed, []

            xp, row = namespace(values), self._block[len(self._scales), :]
            own = measure(values, 0.0, row if row.dtype == xp.float32 else None)
            moments = self._moments.join(own)
            check_complete(moments, self._moments.cells + math.prod(shape), "the snapshot")
            scale = _scale(own)
            if scale != 1 or row.dtype != xp.float32:
                exact = xp.astype(values, xp.float64, copy=False)
                row[...] = xp.astype(exact if scale == 1 else exact / scale, row.dtype, copy=False)
        self._scales.append(scale if own.rms() else 0.0)
        self._place = place
        self._accept(shape, moments, 1, values)

    def result(self) -> Tucker:
        """The core and the orthonormal factors, time last. Reading does not change the model."""
        core, factors = self._finished()[0]
        copies = [namespace(core).asarray(array, copy=True) for array in (core, *factors)]
        return Tucker(copies[0], copies[1:])

    def _accept(self, shape: tuple[int, ...], moments: Moments, steps: int, values: Array) -> None:
        self._shape, self._moments, self._steps = shape, moments, self._steps + steps
        self._float32 = self._float32 and values.dtype == namespace(values).float32
        self._read = None

    @property
    def _single(self) -> bool:
        """Whether blocks are projected in float32."""
        return self.tol >= 1e-3

    def _locate(self, shape: tuple[int, ...], name: str) -> Block:
        place = locate(self._team, shape, *self._placing)
        if not math.prod(place.grid):
            raise InputError(f"{name} has no cells: its shape is {place.grid}")
        return place

    def _length(self, cells: int) -> int:
        """How many snapshots wait in a block, on every rank."""
        cells = self._team.joined(cells, max)
        fitting = self.memory // (cells * (4 if self._single else 8))
        return max(1, min(fitting, max(_BLOCK, min(_SMALL_BLOCK // cells, 1024))))

    def _new_block(self, values: Array, length: int) -> Array:
        xp = namespace(values)
        return empty(values, (length, values.shape[0]), xp.float32 if self._single else xp.float64)

    def _whole(self) -> Moments:
        """Of all the ranks' snapshots."""
        return self._team.joined(self._moments, Moments.join)

    def _start_from(self, tensor: Array) -> None:
        if not tensor.ndim:
            raise InputError("init must be snapshots with time last, not a single number")
        xp, shape = namespace(tensor), tuple(tensor.shape[:-1])
        place, cells = self._locate(shape, "a snapshot of init"), math.prod(shape)
        if not tensor.shape[-1]:
            return
        self._place, values = place, flat_floats(xp.moveaxis(tensor, -1, 0))
        self._accept(shape, finite_moments(values, "init"), tensor.shape[-1], values)
        self._block = self._new_block(values[:cells], self._length(cells))
        if (scale := _scale(whole := self._whole())) != 1:
            values = xp.astype(values, xp.float64) / scale
        values = xp.astype(values, self._block.dtype, copy=False)
        self._absorbed = self._absorb(xp.reshape(values, (self._steps, *shape)), whole)

    def _with_block(self, whole: Moments, last: bool = False) -> _Absorbed:
        """The decomposition with the waiting snapshots in it."""
        count, scale = len(self._scales), _scale(whole)
        if self._absorbed and not count:
            return self._absorbed
        rows = self._block[:count, :]
        if any(own not in (0, scale) for own in self._scales):
            rows = rows * like(rows, np.array(self._scales)[:, np.newaxis] / scale)
        block = namespace(rows).reshape(rows, (count, *(self._shape or ())))
        return self._absorb(block, whole, last)

    def _absorb(self, block: Array, whole: Moments, last: bool = False) -> _Absorbed:
        """Shrink `block` in time, project it on the growing spatial bases, and update time's SVD.

        A large first block that is also the `last` needs no bases.
        """
        xp, team, before, scale = namespace(block), self._team, self._absorbed, _scale(whole)
        large = block.shape[0] * math.prod(self._place.grid) >= _SMALL_BLOCK
        if before is None:
            sizes, split = enumerate(block.shape[1:]), self._place.split
            bases = [None, *(None if k in split else np.zeros((n, 0)) for k, n in sizes)]
            bases = [None] * block.ndim if last and large else bases
            before = _Absorbed(bases, empty(block, (0,) * block.ndim, xp.float64), [], 0, 0, 0)
        ratio, energy = before.scale / scale, _energy(whole, scale)
        in_space, in_time = before.lost_in_space * ratio**2, before.lost_in_time * ratio**2

        crowded = 8 * team.joined(math.prod(before.core.shape), max) > self.memory
        for_time = ((_CROWDED_TIME_SHARE if crowded else _TIME_SHARE) * self.tol) ** 2 * energy
        turns, settled = before.turns, before.settled
        if large and 1 < block.shape[0] <= _BLOCK:  # time is cheap, and often shrinks the most
            mean = np.full((block.shape[0], 1), block.shape[0] ** -0.5)
            (turn, *_), block, lost = absorb([mean], block, max(for_time - in_time, 0) / 4, team)
            assert turn is not None
            turns, in_time = _widened(turns, before.core.shape[0], turn), in_time + lost

        allowed = (_SPACE_SHARE * self.tol) ** 2 * energy - in_space
        bases, small, lost_in_space = absorb(before.bases, block, allowed, team)
        core = moved(before.core, block)
        core = stack_padded([core if ratio == 1 else core * ratio, small])
        in_space += lost_in_space
        # An update costs the square of the rank, so at high ranks it waits for more rows.
        if core.shape[0] > 1.25 * settled:
            core, turn, lost = truncate(core, 0, max(for_time - in_time, 0) / 2, energy, team)
            turns, in_time = [*turns, np.ascontiguousarray(turn)], in_time + lost
            settled = core.shape[0]
        return _Absorbed(bases, core, turns, scale if energy else 0.0, in_space, in_time, settled)

    def _finished(self) -> tuple[Tucker, float]:
        if not self._steps:
            return Tucker(np.zeros(0), [np.zeros((0, 0))]), 0.0
        if self._read is None:
            with self._team.guarded(), threads.reserved():
                read = self._finish()
            self._read = read
        return self._read

    def _finish(self) -> tuple[Tucker, float]:
        """Rotate the working core to its HOSVD, and spend the rest of the tolerance on ranks."""
        team, whole = self._team, self._whole()
        bases, core, turns, scale, in_space, lost, _ = self._with_block(whole, last=True)
        xp, energy = namespace(core), _energy(whole, scale or 1)
        float32 = team.joined(self._float32, min)
        noise = DOUBLE_NOISE * len(turns) ** 0.25  # each rotation of the core rounds it again
        noise += SINGLE_NOISE if self._single or float32 else 0
        # What was lost in space is not orthogonal to the rest, so the norms add.
        outside = math.sqrt(in_space) + noise * math.sqrt(energy)
        allowed = (self.tol * math.sqrt(energy) - outside) ** 2
        split = [axis + 1 for axis in self._place.split]
        factors: dict[int, Floats] = {}
        for mode in [*(k for k in range(1, core.ndim) if k not in split), 0, *split]:
            if mode in split[:1]:  # the core is as small as it gets while it is spread
                core, team = self._gathered(core), ALONE
            fair = max(allowed - lost, 0) / (core.ndim - len(factors))
            core, factor, loss = truncate(core, mode, fair, energy, team)
            basis, lost = bases[mode], lost + loss
            factors[mode] = factor if basis is None else basis @ factor
        ordered = [*(factors[k] for k in range(1, core.ndim)), _time_factor(turns, factors[0])]
        core = xp.moveaxis(core, 0, -1) * scale
        if float32 and 1e-30 < whole.rms() < 1e30 / math.sqrt(whole.cells):
            core = xp.astype(core, xp.float32)
        error = (outside + math.sqrt(lost)) / math.sqrt(energy) if energy else 0.0
        return Tucker(core, [like(core, factor) for factor in ordered]), error

    def _gathered(self, core: Array) -> Array:
        """The whole core, from each rank's part of the split axes."""
        grid, offset, split = self._place
        shape, index = list(core.shape), [slice(None)] * core.ndim
        for k in split:
            shape[k + 1], index[k + 1] = grid[k], slice(offset[k], offset[k] + core.shape[k + 1])
        padded = np.zeros(shape)
        padded[tuple(index)] = to_host(core)
        return beside(core, self._team.total(padded))

    def to_state(self) -> dict[str, Any]:
        if self._place.split:
            raise InputError("a model that is split over ranks cannot be saved; keep its result()")
        absorbed = self._absorbed and self._absorbed._replace(core=to_host(self._absorbed.core))
        return {
            "tol": self.tol,
            "memory": self.memory,
            "shape": self._shape,
            "steps": self._steps,
            "float32": self._float32,
            "moments": list(self._moments),
            "absorbed": absorbed and absorbed._asdict(),
            "waiting": to_host(self._block[: len(self._scales), :]).copy() if self._steps else None,
            "scales": list(self._scales),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        model = cls(state["tol"], memory=state["memory"])
        if state["steps"]:
            model._shape, model._steps = tuple(state["shape"]), state["steps"]
            model._place = locate(ALONE, model._shape, 0, None)
            model._float32, model._moments = state["float32"], Moments(*state["moments"])
            model._absorbed = state["absorbed"] and _Absorbed(**state["absorbed"])
            model._scales = list(state["scales"])
            cells = state["waiting"].shape[1]
            model._block = model._new_block(np.empty(cells), model._length(cells))
            model._block[: len(model._scales)] = state["waiting"]
        return model


def _scale(moments: Moments) -> float:
    """The unit in which these values can be squared and summed in float32."""
    size = moments.rms()
    return 1.0 if not size or 1e-9 < size < 1e9 else power_of_two(size)


def _energy(moments: Moments, scale: float) -> float:
    return (moments.rms() / scale) ** 2 * moments.cells


def _widened(turns: list[Floats], rows: int, turn: Floats) -> list[Floats]:
    """`turns` once a core of `rows` gains a block whose own time factor is `turn`."""
    last = turns[-1] if turns else np.zeros((0, 0))
    parts, top, left = [last, np.eye(rows - last.shape[1]), turn], 0, 0
    joined = np.zeros((sum(map(len, parts)), sum(part.shape[1] for part in parts)))
    for part in parts:
        joined[top : (top := top + len(part)), left : (left := left + part.shape[1])] = part
    return [*turns[:-1], joined]


def _time_factor(turns: list[Floats], rotation: Floats) -> Floats:
    """Multiply out the updates' rotations, last to first, each giving its own snapshots' rows."""
    rows = []
    for turn in reversed(turns):
        rows.append(rotation[turn.shape[1] :])
        rotation = turn @ rotation[: turn.shape[1]]
    return np.vstack([rotation, *reversed(rows)])
