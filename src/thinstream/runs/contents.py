"""What the records of a run's log add up to: its settings, its variables and its segments."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from thinstream.archive.log import Log, Record
from thinstream.errors import ArchiveError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import Variable
from thinstream.runs import exact, records
from thinstream.runs.figures import Figures, relative_error
from thinstream.runs.records import Block, Kinds, Layout, Part, Plan, Settings, count, require

_NONSENSE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


@dataclass
class Segment:
    """`steps` snapshots from `start`, of the `stored` that were sealed together.

    `series` are the variables that it keeps exactly. The head is like one, for the fixed variables.
    """

    number: int
    record: Record
    plan: Plan
    series: Kinds
    start: int = 0
    steps: int = 0
    stored: int = 0
    figures: dict[Part, Figures] = field(default_factory=dict)
    inputs: list[tuple[int, int]] = field(default_factory=list)


class Contents:
    """The state of a run after its records, which `add` takes in order."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.settings: Settings | None = None
        self.layout = Layout()
        self.blocks: list[Block] = []  # of the last record
        self.head: Segment | None = None
        self.segments: list[Segment] = []
        self._records = 0
        self._plan: Plan | None = None  # segments that are laid out alike share one
        for record in log.records:
            self.add(record)

    def __len__(self) -> int:
        return self.segments[-1].start + self.segments[-1].steps if self.segments else 0

    def records(self) -> list[Segment]:
        """The head and the segments."""
        return [self.head, *self.segments] if self.head else []

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Report a record that passed its checksum and still makes no sense."""
        try:
            yield
        except (*_NONSENSE, zlib.error) as error:
            if isinstance(error, ArchiveError) and str(self.log.path) in str(error):
                raise
            raise ArchiveError(f"{self.log.path} is damaged: {str(error)[:200]}") from None

    def add(self, record: Record) -> None:
        note = record.note
        with self.checked():
            if self.head is None:
                self.settings, self.layout, fixed = records.parse_head(note)
                self.blocks = [self.layout.whole()]
            if "blocks" in note:
                self.blocks, self._plan = records.parse_blocks(note["blocks"], self.layout), None
            if self.head is None:
                plan = records.plan(self.layout, self.blocks, fixed, record.blobs)
                self.head = Segment(0, record, plan, fixed)
            elif "keep" in note:
                last = self.segments[-1]
                last.steps, last.inputs = count(note["keep"], 1, last.steps), []
                last.figures = records.parse_figures(note, self.layout)
            else:
                self.segments.append(self._segment(record, self.head))
        self._records += 1

    def _segment(self, record: Record, head: Segment) -> Segment:
        note, layout = record.note, self.layout
        series = {name: exact.dtype_from_json(kind) for name, kind in note["series"].items()}
        last = self.segments[-1] if self.segments else None
        if not (self._plan and last and (last.series, last.record.blobs) == (series, record.blobs)):
            names = series.keys() | layout.coded.keys()
            require(len(names) == len(series) + len(layout.coded), "a variable twice")
            require(names | head.series.keys() == layout.variables.keys(), "other variables")
            require(not last or last.series.keys() <= names, "lost a variable")
            self._plan = records.plan(layout, self.blocks, names, record.blobs)
        assert self._plan is not None
        steps = count(note["steps"], 1, records.MOST_STEPS)
        inputs = [(count(length, 1, steps), digest) for length, digest in note["inputs"]]
        figures = records.parse_figures(note, layout)
        return Segment(
            self._records, record, self._plan, series, len(self), steps, steps, figures, inputs
        )

    def variables(self) -> dict[str, Variable]:
        """The layout's variables, as later segments have widened them or made them vary."""
        found = dict(self.layout.variables)
        with self.checked():
            for name, kind in {item for s in self.records() for item in s.series.items()}:
                found[name] = replace(found[name], dtype=np.result_type(found[name].dtype, kind))
            for name in self.segments[-1].series if self.segments else ():
                found[name] = replace(found[name], time_axis=found[name].time_axis or 0)
        return found

    def error(self, part: Part) -> float:
        """A bound on the part's relative error over the whole run."""
        assert self.settings is not None
        scale, offset = conventions.packing(self.layout.variables[part[0]])
        figures = [segment.figures[part] for segment in self.segments]
        return relative_error(figures, self.settings.relative_to, -offset / (scale or 1))

    def read(self, segment: Segment, name: str, blob: int) -> bytes:
        if segment.steps:
            name += f" in snapshots {segment.start} to {segment.start + segment.steps - 1}"
        return self.log.read(segment.record.blob(blob), name)

    def verify(self) -> None:
        """Check every checksum in the file."""
        for segment in self.records():
            self.verify_record(segment)

    def verify_record(self, segment: Segment) -> None:
        owners = {t.blob: n for n, tiles in segment.plan.items() for t in tiles}
        for blob in range(segment.record.blobs):
            self.read(segment, owners[blob if blob in owners else blob - 1], blob)
