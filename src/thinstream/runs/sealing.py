"""A run that is being written: its sealed segments, its open one, and the moves between them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.archive import log
from thinstream.formats.fields.layout import Fields
from thinstream.runs import assembling, options, placing, records
from thinstream.runs.contents import Contents, Segment
from thinstream.runs.feeding import Batch
from thinstream.runs.figures import Figures, after_cut, measured
from thinstream.runs.filling import OpenSegment, packed
from thinstream.runs.gaps import Gaps
from thinstream.runs.matching import Match, first_layout
from thinstream.runs.placing import Placement
from thinstream.runs.ranks import Ranks
from thinstream.runs.records import Layout, Part
from thinstream.runs.resuming import Stretch
from thinstream.runs.writing import Writer

_FEWEST_REPAYING = 16


class RunFile:
    """All ranks make every call together, and hold the same state but for their own cells.

    `layout` is known from the first snapshot on. `open`, `placement` and the values of the `fixed`
    variables are set by `begin`, at the first snapshot after opening or truncating.
    """

    placement: Placement

    def __init__(
        self,
        ranks: Ranks,
        path: str | os.PathLike[str],
        mode: log.Mode,
        asked: dict[str, Any],
        memory: int,
    ) -> None:
        self._ranks, self._memory = ranks, memory
        self._writer = Writer(ranks, path, mode)
        try:
            self.contents = Contents(self._writer.log)
            ranks.from_root(self.contents.verify)
            self._settings = options.agreed(asked, self.contents)
            self._start()
        except BaseException:
            self.release()
            raise

    def _start(self) -> None:
        """Take up the run as it is on disk."""
        self.layout = self.contents.layout if self.contents.segments else None
        self.open: OpenSegment | None = None
        self.fixed: dict[str, NDArray[Any]] = {}
        self._stretch: Stretch | None = None

    def __len__(self) -> int:
        return len(self.contents) + (self.open.steps if self.open else 0)

    def release(self) -> None:
        self._writer.release()

    def mend(self) -> int:
        """Drop a torn open segment, and return how many snapshots that loses."""
        if self.open is None or not self.open.torn:
            return 0
        lost = self.open.steps
        self._start()
        return lost

    @contextmanager
    def adding(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.open is not None and not self.open.steps:  # a refused first one sets nothing
                self._start()
            raise
        finally:
            self._end_stretch()

    def begin(self, fields: Fields, placement: Placement | None) -> None:
        """Without a `placement`, every rank can read all of `fields`."""
        ranks, contents = self._ranks, self.contents
        whole = fields if placement is None else placement.view(fields)
        layout = self.layout or ranks.from_root(
            lambda: first_layout(whole, self._settings.variable_axis)
        )
        placement = placement or placing.of_files(ranks, layout)
        with ranks.agreeing():
            fixed = Match(layout, placement.view(fields)).constant
            if self.layout is not None and contents.head is not None:
                names = contents.head.series.keys() - contents.segments[-1].series.keys()
                fixed = {n: assembling.fixed(contents, n, placement.box(n)) for n in sorted(names)}
        if self.layout is None:
            kinds, blobs = packed(ranks, placement.blocks[ranks.rank], fixed)
            note = records.head_note(self._settings, layout, kinds)
            log.encode_note(note)  # one that is too long is refused now, not at the first seal
            self._head = note, [blob for own in blobs.values() for blob in own]
        self.layout, self.placement, self.fixed = layout, placement, fixed
        self._renew(layout)

    def _renew(self, layout: Layout) -> None:
        block, self._strict = self.placement.blocks[self._ranks.rank], self.over_tolerance()
        self.open = OpenSegment(
            self._ranks, self._settings, layout, block, self._memory, self._strict.keys()
        )
        if self._strict:  # strictness costs bytes, so look again soon, at doubling intervals
            cut = max(s.start for s in self.contents.segments if s.steps < s.stored)
            soon = max(_FEWEST_REPAYING, len(self.contents) - cut)
            self.open.longest = min(self.open.longest, soon)

    def over_tolerance(self) -> dict[Part, float]:
        if all(segment.steps == segment.stored for segment in self.contents.segments):
            return {}
        errors = {part: self.contents.error(part) for part in self.contents.layout.parts()}
        return {part: error for part, error in errors.items() if error > self._settings.tol}

    def take(self, batch: Batch, changed: Sequence[str], from_file: bool) -> None:
        """Add a batch, with which the fixed variables that have `changed` begin to vary."""
        assert self.open is not None
        if batch.opens:
            self._end_stretch()
        for name in changed:
            self.open.start_series(name, self.fixed.pop(name))
        values, count, at = dict(batch.values), batch.times.stop - batch.times.start, 0
        for name, value in batch.match.constant.items():
            if name not in self.fixed:
                values[name] = np.broadcast_to(value, (count, *value.shape))
        while at < count:
            if self.open.full:  # only after a seal that failed
                self.seal(closed=False)
            before = self.open.steps
            first = batch.times.start + at if from_file else len(self)
            try:
                self.open.take(values, range(at, count), first, f" of {batch.source}" * from_file)
            finally:
                if from_file and self.open.steps > before:
                    block = self.placement.blocks[self._ranks.rank]
                    self._stretch = self._stretch or Stretch(batch.source, block, batch.given, at)
                    self._stretch.grow(batch.given, at, self.open.steps - before)
            at += self.open.steps - before
            if self.open.full:
                self.seal(closed=False)

    def _end_stretch(self) -> None:
        if self._stretch is not None and self.open is not None:
            self.open.inputs.append(self._stretch.ends())
        self._stretch = None

    def seal(self, closed: bool) -> None:
        self._end_stretch()
        if self.open is not None and self.open.steps:
            record = self.open.record()
            if not self.contents.segments:
                self._rewind(0)
                self._append(*self._head)
            self._append(*record)
            self.open.clear()
            if self._strict:
                self._renew(self.contents.layout)
        elif not self._writer.log.records:
            self.contents.add(self._writer.append(records.head_note(self._settings, Layout(), {})))
        self._writer.commit(closed)

    def _append(self, note: dict[str, Any], blobs: Sequence[bytes]) -> None:
        assert self.layout is not None
        blocks, earlier = self.placement.blocks, self.contents.blocks or [self.layout.whole()]
        if [list(block.items()) for block in blocks] != [list(b.items()) for b in earlier]:
            note = note | records.blocks_note(blocks)
        self.contents.add(self._writer.append(note, blobs))

    def _rewind(self, count: int) -> None:
        if count < len(self._writer.log.records):
            self._writer.keep(count)
            self.contents = Contents(self._writer.log)

    def truncate(self, step: int) -> None:
        if step == len(self):
            return
        if step > len(self.contents):
            assert self.open is not None
            self.open.truncate(step - len(self.contents))
            if step == len(self):
                return
            self.seal(closed=False)
        kept = [segment for segment in self.contents.segments if segment.start < step]
        if len(kept) < len(self.contents.segments):
            self._rewind(self.contents.segments[len(kept)].number if kept else 0)
        if step < len(self.contents):
            last = self.contents.segments[-1]
            note = records.cut_note(step - last.start, self._cut(last, step - last.start))
            self.contents.add(self._writer.append(note))
            self._writer.commit()
        self._start()

    def _cut(self, segment: Segment, kept: int) -> list[Figures]:
        """Each part's figures once only `kept` snapshots remain. The ranks share the decoding."""
        ranks, layout = self._ranks, self.contents.layout
        tiles = [(name, tile) for name in layout.coded for tile in segment.plan[name]]
        with ranks.agreeing():
            own = [
                ((name, tile.part), measured(Gaps(layout.variables[name]).hide(block)))
                for name, tile in tiles[ranks.rank :: ranks.size]
                for block in assembling.decoded(self.contents, name, segment, tile, range(kept))
            ]
        found: dict[Part, list[Figures]] = {part: [] for part in layout.parts()}
        for part, figures in (item for told in ranks.gathered(own) for item in told):
            found[part].append(figures)
        return [after_cut(segment.figures[part], decoded) for part, decoded in found.items()]
