"""The open segment: snapshots that have been accepted and are not yet on disk."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array
from thinstream.compression import SegmentEncoder
from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.runs.contents import Layout, Settings, segment_record
from thinstream.runs.figures import Figures
from thinstream.runs.gaps import Gaps, join_sides

_EXACT_SHARE = 0.15  # of the memory; packing takes several times what it packs
_ARRAY_OVERHEAD = 150
_STRICTNESS = 0.25
_UNPACKING_MARGIN = 0.995  # readers unpack in float32, which adds a little error


class OpenSegment:
    """An encoder for each part, and the series that are kept exactly.

    The `strict` parts get a tighter tolerance, to make up for a cut segment's excess error.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        memory: int,
        strict: Collection[tuple[str, int]],
    ) -> None:
        self._layout, self._memory, self.longest = layout, memory, math.inf
        self._gaps = {name: Gaps(layout.variables[name]) for name in layout.coded}
        cells = {name: math.prod(layout.part_shape(name)) for name in layout.coded}
        total = sum(cells[name] for name, _ in layout.parts())
        self._encoders = {
            part: self._encoder(
                part[0],
                settings,
                _STRICTNESS if part in strict else 1,
                max(1, memory * cells[part[0]] // total),
            )
            for part in layout.parts()
        }
        self._reset()

    def _encoder(
        self, name: str, settings: Settings, strictness: float, memory: int
    ) -> SegmentEncoder:
        scale, offset = conventions.packing(self._layout.variables[name])
        margin = 1 if (scale, offset) == (1, 0) else _UNPACKING_MARGIN
        limit, gaps = settings.max_error, self._gaps[name]
        return SegmentEncoder(
            self._layout.part_shape(name),
            gaps.dtype,
            settings.tol * strictness * margin,
            # Offset numbers have the quantity's spread but not its norm, which is no smaller.
            "spread" if offset else settings.relative_to,
            None if limit is None else limit * margin / abs(scale or 1),
            memory,
            whole=gaps.whole,
        )

    def _reset(self) -> None:
        self.steps, self.full, self.torn = 0, False, False
        self.inputs: list[tuple[int, int]] = []
        self._series: dict[str, list[NDArray[Any]]] = {}
        self._series_bytes = 0
        self._sides: dict[str, list[bytes]] = {n: [] for n, g in self._gaps.items() if g.whole}

    def clear(self) -> None:
        for encoder in self._encoders.values():
            encoder.clear()
        self._reset()

    def start_series(self, name: str, so_far: NDArray[Any]) -> None:
        """A variable that was fixed at `so_far` begins to vary."""
        self._series[name] = [np.broadcast_to(so_far, (self.steps, *so_far.shape))]

    def take(self, block: Mapping[str, Array], steps: range, first: int, source: str) -> None:
        """Add the `steps` of a block, which start at snapshot `first`, or stop early if full.

        Each snapshot is taken for all variables or for none. If anything but refused input
        interrupts that, the segment is left `torn`.
        """
        taken = 0 if self._encoders else len(steps)
        self.torn = True
        try:
            while taken < len(steps) and not self.full:
                self._encode(block, steps[taken], f"snapshot {first + taken}{source}")
                taken += 1
                full = [encoder.is_full() for encoder in self._encoders.values()]
                self.full = any(full) or self.steps + taken >= self.longest
        except InputError:
            self._keep_series(block, steps[:taken])
            raise
        self._keep_series(block, steps[:taken])

    def _encode(self, block: Mapping[str, Array], step: int, where: str) -> None:
        hidden = {name: gaps.hide(block[name][step, ...]) for name, gaps in self._gaps.items()}
        for done, ((name, index), encoder) in enumerate(self._encoders.items()):
            axis = self._layout.coded[name]
            part = hidden[name] if axis is None else hidden[name][*[slice(None)] * axis, index, ...]
            try:
                encoder.append(part)
            except InputError as error:
                for earlier in list(self._encoders.values())[:done]:
                    earlier.undo()
                label = name if axis is None else f"{name}[{index}]"
                reason = str(error).removeprefix("the snapshot ")
                raise InputError(f"{label} in {where} {reason}") from None
        for name, sides in self._sides.items():
            sides.append(self._gaps[name].far_side(hidden[name]))

    def _keep_series(self, block: Mapping[str, Array], steps: range) -> None:
        for name, values in block.items():
            if name not in self._gaps and steps:
                kept = values[steps.start : steps.stop]
                self._series.setdefault(name, []).append(kept)
                self._series_bytes += kept.nbytes + _ARRAY_OVERHEAD
        self.steps += len(steps)
        self.full |= self._series_bytes > _EXACT_SHARE * self._memory
        self.torn = False

    def truncate(self, steps: int) -> None:
        """Keep the first `steps` snapshots, and any that an encoder has since mixed with them."""
        while not all(encoder.can_truncate(steps) for encoder in self._encoders.values()):
            steps += 1
        self.torn = True
        for encoder in self._encoders.values():
            encoder.truncate(steps)
        self._series = {name: [np.concatenate(rows)[:steps]] for name, rows in self._series.items()}
        self._sides = {name: sides[:steps] for name, sides in self._sides.items()}
        self.steps, self.inputs, self.torn = steps, [], False

    def record(self) -> tuple[dict[str, Any], list[bytes]]:
        """The note and blobs that seal this segment. It stays as it is."""
        coded = []
        for encoder in self._encoders.values():
            done = encoder.finish()
            figures = Figures(done.count, done.mean, done.std, done.rms_error, done.ranks)
            coded.append((figures, done.data))
        series = {name: np.concatenate(rows) for name, rows in self._series.items()}
        sides = {name: join_sides(steps) for name, steps in self._sides.items() if any(steps)}
        return segment_record(self.steps, coded, series, sides, self.inputs)
