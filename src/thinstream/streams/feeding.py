"""The one loop from files to a Stream: batch, update, and keep the ledger in step."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from thinstream.errors import InputError
from thinstream.formats.buffers import to_numpy
from thinstream.formats.events import EventFiles
from thinstream.formats.ledger import Entry
from thinstream.formats.ordering import Sorter
from thinstream.formats.outputs import BadRowsFile
from thinstream.formats.parts import Part, Pause
from thinstream.formats.rows import Rows
from thinstream.formats.sources import Stopped

if TYPE_CHECKING:
    from thinstream.streams.stream import Stream

FIRST_BATCH, LEAST_BATCH, LARGEST_BATCH = 1 << 14, 1 << 17, 1 << 22  # rows
_MOST_BAD_ROWS = 1 << 16  # that wait for their batch
_PATIENCE = 2.0  # seconds for a reader that was asked to stop


class Feeder:
    """Batches end at row numbers that depend on the stream's state alone, unless the input pauses.

    So a run that is resumed from the end of a batch equals an unbroken one. `tick` is called
    often, and may save the stream whenever it is `settled`.
    """

    def __init__(
        self,
        stream: Stream,
        files: EventFiles,
        aside: BadRowsFile | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        if stream.slicer and not stream.schema.step:
            raise InputError("a StreamingCP reads files only with time and every")
        self.stream, self.files, self.aside, self.tick = stream, files, aside, tick
        self.settled = True  # the ledger says what the model has taken
        self.commits = 0
        self.on_sorted: Callable[[], None] | None = None  # later rows come in the input's order
        self._held: list[Part] = []
        self._held_rows = self._bad_rows = 0
        self._sorter = Sorter() if stream.slicer else None
        self._sorted: dict[int, Entry] = {}  # what the sorter has

    def run(self, parts: Iterable[Part | Pause | None]) -> None:
        """Until the input ends or fails, or `Stopped` is raised. None is a part not yet ready."""
        heard = time.monotonic()
        try:
            for part in parts:
                if part is None:
                    stuck = not self.files.rereadable and time.monotonic() - heard > _PATIENCE
                    if stuck and self.files.stop.is_set():
                        raise Stopped
                elif isinstance(part, Pause):
                    self._finish(sort=part is Pause.LIVE)
                elif self._sorter:
                    self._sort(self._sorter, part)
                else:
                    self._batch(part)
                heard = heard if part is None else time.monotonic()
                self.tick()
        except Stopped:
            if not self.files.rereadable:
                self._finish()
            raise
        except InputError, OSError:  # the rows before the fault are kept
            self._finish(last=self.files.first_slice_left if self.files.rereadable else math.inf)
            raise
        self._finish()

    def _batch_size(self) -> int:
        """A batch can set off a refresh of all the cells, so it grows with them to stay linear."""
        stream, model = self.stream, self.stream.model
        if stream.slicer:
            return min(max(sum(stream.shape), LEAST_BATCH), LARGEST_BATCH)
        # Under decay the cells include the last batch's, however faded. A batch as large as them
        # would grow with each one, and take the memory with it.
        size = model.cells // 4 if stream.fades else max(model.cells, 8 * LEAST_BATCH)
        size = min(max(size, LEAST_BATCH), LARGEST_BATCH)
        return min(size, max(stream.rows, FIRST_BATCH))  # small ones first, for the history

    def _batch(self, part: Part) -> None:
        while self._held_rows + part.rows.size >= (size := self._batch_size()):
            head, part = part.split(size - self._held_rows)
            self._held.append(head)
            self._flush()
            self.tick()
            if self.files.stop.is_set() and self.files.rereadable and not self.files.live:
                raise Stopped
        self._held.append(part)
        self._held_rows += part.rows.size
        if part.bad and sum(len(held.bad) for held in self._held) > _MOST_BAD_ROWS:
            self._flush()

    def _flush(self) -> None:
        held, self._held, self._held_rows = self._held, [], 0
        if held:
            self._add(Rows.join([part.rows for part in held]))
            for part in held:
                self._set_aside(part)
            self._commit(part.entry for part in held)

    def _finish(self, sort: bool = True, last: float = math.inf) -> None:
        """Give the model all that waits; if it is being sorted, only with `sort`."""
        if sort and self._sorter:
            sorter, self._sorter = self._sorter, None
            self._drain(sorter, last)
            if self.on_sorted:
                self.on_sorted()
        self._flush()

    def _sort(self, sorter: Sorter, part: Part) -> None:
        if part.rows.size:
            sorter.add(part.rows)
        self._set_aside(part)
        self._sorted[part.entry.number] = part.entry

    def _drain(self, sorter: Sorter, last: float) -> None:
        """Give the model the sorted rows, up to the slice `last`."""
        entries = self.stream.ledger.entries
        whole = {number: 0 for number in self._sorted} | {
            entry.number: entry.unfinished[0] if entry.unfinished else entry.taken
            for entry in entries
        }
        # Scores are written in the order of the input, which only a whole run of the sort has.
        halts = not self.files.numbered
        if sorter.last_slice > last and not halts:
            return
        for rows, following in self._slices(sorter, last):
            self._add(rows)
            if following is not None and halts:
                left = self._sorted.values()
                self._commit(e._replace(unfinished=(whole[e.number], following)) for e in left)
            self.tick()
            if self.files.stop.is_set() and self.files.rereadable and (self.settled or not halts):
                raise Stopped
        if sorter.last_slice <= last and last > -math.inf:
            self._commit(entry._replace(unfinished=None) for entry in self._sorted.values())

    def _slices(self, sorter: Sorter, last: float) -> Iterator[tuple[Rows, int | None]]:
        """Batches that end with a slice, and the number after its, or else with None."""
        held: list[Rows] = []
        count, final = 0, 0
        for rows in sorter if last > -math.inf else ():
            slices = to_numpy(rows.table["slice"])
            slices = slices[: np.searchsorted(slices, last, "right")]
            beyond, rows = len(slices) < rows.size, rows.part(0, len(slices))
            while (need := self._batch_size() - count) < len(slices):
                final = int(slices[need - 1]) if need > 0 else final
                cut = int(np.searchsorted(slices, final, "right"))
                if cut == len(slices) and count + cut < 2 * LARGEST_BATCH:
                    break
                ended = cut < len(slices)
                yield Rows.join([*held, rows.part(0, cut)]), final + 1 if ended else None
                rows, slices, held, count = rows.part(cut), slices[cut:], [], 0
            if len(slices):
                held, count, final = [*held, rows], count + len(slices), int(slices[-1])
            if beyond:
                break
        if held:
            yield Rows.join(held), final + 1

    def _add(self, rows: Rows) -> None:
        if rows.size:
            self.stream._add(rows)
            self.settled = False

    def _set_aside(self, part: Part) -> None:
        for row in part.bad if self.aside else ():
            self.aside.write(row)  # type: ignore[union-attr]
        self._bad_rows += len(part.bad)

    def _commit(self, entries: Iterable[Entry]) -> None:
        ledger = self.stream.ledger
        for entry in entries:
            known = ledger.entries[entry.number].taken if entry.number < len(ledger.entries) else 0
            self.files.rows_read += entry.taken - known
            ledger.record(entry)
        ledger.bad_rows, self._bad_rows = ledger.bad_rows + self._bad_rows, 0
        ledger.notes["spellings"] = [asdict(each) for each in list(self.files.spellings.values())]
        if self.aside:
            ledger.notes["aside"] = [os.path.realpath(self.aside.path), self.aside.length()]
        self.settled, self.commits = True, self.commits + 1
