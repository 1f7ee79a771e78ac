"""The open segment: snapshots that have been accepted and are not yet on disk."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream import threads
from thinstream.algebra.arrays import Array
from thinstream.compression import SegmentEncoder
from thinstream.compression.buffer import as_real_array
from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.runs import exact, finishing, resuming
from thinstream.runs.figures import Figures, joined
from thinstream.runs.gaps import Gaps, join_sides
from thinstream.runs.matching import exact_values
from thinstream.runs.ranks import Ranks
from thinstream.runs.records import (
    MOST_STEPS,
    Block,
    Kinds,
    Layout,
    Part,
    Settings,
    segment_note,
    volume,
)

_EXACT_SHARE = 0.15  # of the memory; packing takes several times what it packs
_ARRAY_OVERHEAD = 150
_TRAY_BYTES = 1 << 20
_STRICTNESS = 0.25
_UNPACKING_MARGIN = 0.995  # readers unpack in float32, which adds a little error


class OpenSegment:
    """An encoder for each part in this rank's `block`, and the series that are kept exactly.

    `memory` is for all ranks together. The `strict` parts get a tighter tolerance, to make up for a
    cut segment's excess error.
    """

    def __init__(
        self,
        ranks: Ranks,
        settings: Settings,
        layout: Layout,
        block: Block,
        memory: int,
        strict: Collection[Part],
    ) -> None:
        self._ranks, self._layout, self._block, self._memory = ranks, layout, block, memory
        self._gaps = {name: Gaps(layout.variables[name]) for name in block if name in layout.coded}
        self._encoders: dict[Part, SegmentEncoder] = {}
        self.longest, self._on_host, self._tol = MOST_STEPS, True, settings.tol
        total = sum(volume(cells) for name, cells in layout.whole().items() if name in layout.coded)
        for name, gaps in self._gaps.items():
            scale, offset = conventions.packing(layout.variables[name])
            margin, limit = (
                1 if (scale, offset) == (1, 0) else _UNPACKING_MARGIN,
                settings.max_error,
            )
            for index, cells in layout.tiles(name, block[name]):
                self._encoders[name, index] = SegmentEncoder(
                    layout.coded_shape(name, cells),
                    gaps.dtype,
                    settings.tol * margin * (_STRICTNESS if (name, index) in strict else 1),
                    # Offset numbers have the quantity's spread but not its norm, which is no less.
                    "spread" if offset else settings.relative_to,
                    None if limit is None else limit * margin / abs(scale or 1),
                    max(1, memory * volume(cells) // total),
                    whole=gaps.whole,
                )
        self._tray: dict[str, NDArray[Any]] = {}
        self.clear()

    def clear(self) -> None:
        for encoder in self._encoders.values():
            encoder.clear()
        self.steps, self.full, self.torn = 0, False, False
        self._waiting = self._places = 0  # of the tray's rows: those in use, and those that may be
        self.inputs: list[resuming.Ends] = []
        self._series: dict[str, list[NDArray[Any]]] = {}
        self._series_bytes = 0
        self._sides = {part: list[bytes]() for part in self._encoders if self._gaps[part[0]].sided}

    def start_series(self, name: str, so_far: NDArray[Any]) -> None:
        """A variable that was fixed at `so_far` begins to vary."""
        self._empty_tray()
        self._series[name] = [np.broadcast_to(so_far, (self.steps, *so_far.shape))]

    def set_tray(self, like: Mapping[str, NDArray[Any]]) -> None:
        """Make room for `wait` to copy snapshots `like` this one, short of filling the segment."""
        places = min(_TRAY_BYTES, self._memory // 64) // max(
            1, sum(v.nbytes for v in like.values())
        )
        if [(n, t.shape, t.dtype) for n, t in self._tray.items()] != [
            (n, (places, *v.shape), v.dtype) for n, v in like.items()
        ]:
            self._tray = {n: np.empty((places, *v.shape), v.dtype) for n, v in like.items()}
        if (
            places >= 8
            and self.steps
            and all(like[n].dtype == gaps.dtype for n, gaps in self._gaps.items())
        ):
            self._places = min(places, self._room() - 1)

    def wait(self, snapshot: Mapping[str, NDArray[Any]]) -> bool:
        """Accept a snapshot for a later `take` of many, if it has a place and cannot be refused."""
        if self._waiting >= self._places:
            return False
        for name, values in snapshot.items():
            if name in self._gaps and np.count_nonzero(np.isinf(values)):
                return False
            self._tray[name][self._waiting] = values
        self._waiting += 1
        self.steps += 1
        return True

    def _empty_tray(self) -> None:
        count, self._places = self._waiting, 0
        if count:
            self.torn = True
            self.steps, self._waiting = self.steps - count, 0
            values = {
                name: rows if name in self._gaps else exact_values(rows[:count], name)
                for name, rows in self._tray.items()
            }
            self.take(values, range(count), 0, "")

    def _room(self) -> int:
        return min([self.longest - self.steps, *(coder.room for coder in self._encoders.values())])

    def take(self, values: Mapping[str, Array], steps: range, first: int, source: str) -> None:
        """Add the `steps` of `values`, which start at snapshot `first`, or stop early if full.

        Each snapshot is taken for all variables on all ranks, or for none. If anything but refused
        input interrupts that, the segment is left `torn`.
        """
        self._empty_tray()
        series = {name: rows for name, rows in values.items() if name not in self._layout.coded}
        row = sum(rows[:1].nbytes for rows in series.values())
        self._series_bytes += _ARRAY_OVERHEAD * len(series)
        steps, taken, self.torn = steps[: self.longest - self.steps], 0, True
        # Ranks differ in their room. After a refusal, single snapshots find the one at fault.
        singly = self._ranks.size > 1 and bool(self._layout.coded)
        while taken < len(steps) and not self.full:
            some = steps[taken : taken + (1 if singly else max(1, self._room()))]
            try:
                self._encode(values, some, f"snapshot {first + taken}{source}")
            except InputError:
                if singly := len(some) > 1:
                    continue
                self._keep(series, steps[:taken])
                raise
            taken += len(some)
            self._series_bytes += len(some) * row
            with self._ranks.agreeing(1) as full:
                crowded = self._series_bytes > _EXACT_SHARE * self._memory / self._ranks.size
                full[0] = crowded + sum(coder.is_full() for coder in self._encoders.values())
            self.full = bool(full[0]) or self.steps + taken >= self.longest
        self._keep(series, steps[:taken])

    def _encode(self, values: Mapping[str, Array], steps: range, where: str) -> None:
        taken: dict[Part, Array] = {}
        span = slice(steps.start, steps.stop)
        try:
            with self._ranks.agreeing():
                hidden = {n: gaps.hide(values[n][span, ...]) for n, gaps in self._gaps.items()}
                for (name, index), encoder in self._encoders.items():
                    label, tiles = name, hidden[name]
                    if (axis := self._layout.coded[name]) is not None:
                        own = index - self._block[name][axis].start
                        label, tiles = f"{name}[{index}]", tiles[:, *[slice(None)] * axis, own, ...]
                    try:
                        encoder.extend(as_real_array(tiles))
                    except InputError as error:
                        reason = str(error).removeprefix("the snapshot ")
                        raise InputError(f"{label} in {where} {reason}") from None
                    taken[name, index] = tiles
                    self._on_host &= isinstance(tiles, np.ndarray)
        except InputError:
            for encoder in map(self._encoders.__getitem__, taken):
                encoder.truncate(len(encoder) - len(steps))
            raise
        for part, sides in self._sides.items():
            sides += [self._gaps[part[0]].far_side(taken[part][k, ...]) for k in range(len(steps))]

    def _keep(self, series: Mapping[str, NDArray[Any]], steps: range) -> None:
        for name, rows in series.items() if steps else ():
            self._series.setdefault(name, []).append(rows[steps.start : steps.stop])
        self.steps += len(steps)
        self.torn = False

    def truncate(self, steps: int) -> None:
        """Keep the first `steps` snapshots, and any that an encoder has since mixed with them."""
        self._empty_tray()
        while not all(encoder.can_truncate(steps) for encoder in self._encoders.values()):
            steps += 1
        steps, self.torn = max(self._ranks.gathered(steps)), True
        for encoder in self._encoders.values():
            encoder.truncate(steps)
        self._series = {name: [np.concatenate(rows)[:steps]] for name, rows in self._series.items()}
        self._sides = {part: sides[:steps] for part, sides in self._sides.items()}
        self.steps, self.inputs, self.torn = steps, [], False

    def record(self) -> tuple[dict[str, Any], list[bytes]]:
        """The note, and this rank's blobs, that seal the segment. It stays as it is."""
        self._empty_tray()
        ranks = self._ranks
        with threads.reserved():
            coded = finishing.finish(ranks, self._encoders, self._tol, self._on_host)
        with ranks.agreeing():
            series = {name: np.concatenate(rows) for name, rows in self._series.items()}
        kinds, blobs = packed(ranks, self._block, series)
        for part, done in coded.items():
            sides = [join_sides(self._sides[part])] if part in self._sides else []
            blobs[part[0]] += [done.data, *sides]
        own = {p: Figures(d.count, d.mean, d.std, d.rms_error, d.ranks) for p, d in coded.items()}
        tiles = finishing.by_part(ranks, own)
        inputs = [resuming.entry(ends) for ends in zip(*ranks.gathered(self.inputs), strict=True)]
        figures = [joined(tiles[part]) for part in self._layout.parts()]
        note = segment_note(self.steps, figures, kinds, inputs)
        return note, [blob for own in blobs.values() for blob in own]


def packed(
    ranks: Ranks, block: Block, arrays: Mapping[str, NDArray[Any]]
) -> tuple[Kinds, dict[str, list[bytes]]]:
    """Types that hold every rank's `arrays`, and this rank's blobs in the order of its `block`."""
    told = ranks.gathered({name: values.dtype for name, values in arrays.items()})
    with ranks.agreeing():
        kinds = {name: np.result_type(*{other[name] for other in told}) for name in told[0]}
        blobs = {
            n: [exact.pack(arrays[n].astype(kinds[n], copy=False))] if n in arrays else []
            for n in block
        }
    return kinds, blobs
