"""What the records of a run's log say: its settings, its variables and its segments."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.archive.log import Blob, Log, Record
from thinstream.errors import ArchiveError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import TIME, Variable
from thinstream.runs import exact
from thinstream.runs.figures import Figures, relative_error


@dataclass(frozen=True)
class Settings:
    tol: float
    relative_to: str
    max_error: float | None
    variable_axis: int | str | None


@dataclass(frozen=True)
class Layout:
    """The variables as first given. `coded` maps each compressed one to the axis it is split on."""

    time_dim: str = TIME
    variables: dict[str, Variable] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    coded: dict[str, int | None] = field(default_factory=dict)

    def parts(self) -> list[tuple[str, int]]:
        """Everything that has a tolerance of its own: a variable, or one index of a split one."""
        return [
            (name, index)
            for name, axis in self.coded.items()
            for index in range(1 if axis is None else self.variables[name].shape[axis])
        ]

    def part_shape(self, name: str) -> tuple[int, ...]:
        shape = self.variables[name].shape
        return tuple(size for axis, size in enumerate(shape) if axis != self.coded[name])


@dataclass
class Segment:
    """`steps` snapshots from `start`, of the `stored` that were sealed together."""

    record: int
    start: int
    steps: int
    stored: int
    figures: dict[tuple[str, int], Figures]
    coded: dict[tuple[str, int], Blob]
    series: dict[str, tuple[np.dtype[Any], Blob]]
    sides: dict[str, Blob]
    inputs: list[tuple[int, int]]


class Contents:
    """The state of a run after its records, which `add` takes in order."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.settings: Settings | None = None
        self.layout = Layout()
        self.fixed: dict[str, tuple[np.dtype[Any], Blob]] = {}
        self.segments: list[Segment] = []
        self._records = 0
        for record in log.records:
            self.add(record)

    def __len__(self) -> int:
        return self.segments[-1].start + self.segments[-1].steps if self.segments else 0

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Report a record that passed its checksum and still makes no sense."""
        try:
            yield
        except ArchiveError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, zlib.error) as error:
            raise ArchiveError(f"{self.log.path} is damaged: {error!r}") from None

    def add(self, record: Record) -> None:
        with self.checked():
            if "tol" in record.note:
                self._add_head(record.note, record.blobs)
            elif "keep" in record.note:
                last = self.segments[-1]
                last.steps, last.inputs = record.note["keep"], []
                last.figures = self._figures(record.note["parts"], cut=True)
            else:
                self._add_segment(record.note, record.blobs)
        self._records += 1

    def _add_head(self, note: dict[str, Any], blobs: Sequence[Blob]) -> None:
        keys = ("tol", "relative_to", "max_error", "variable_axis")
        self.settings = Settings(*(note[key] for key in keys))
        variables, coded, fixed = {}, {}, {}
        for name, role, dims, shape, dtype, axis, attrs, masked, extra in note["variables"]:
            dtype, attrs = exact.dtype_from_json(dtype), exact.attrs_from_json(attrs)
            variables[name] = Variable(tuple(dims), tuple(shape), dtype, axis, attrs, masked)
            if role == "coded":
                coded[name] = extra
            elif role == "fixed":
                fixed[name] = dtype if extra is None else exact.dtype_from_json(extra)
        self.fixed = dict(zip(fixed, zip(fixed.values(), blobs, strict=True), strict=True))
        self.layout = Layout(
            note["time_dim"], variables, exact.attrs_from_json(note["attrs"]), coded
        )

    def _add_segment(self, note: dict[str, Any], blobs: Sequence[Blob]) -> None:
        figures, rest = self._figures(note["parts"]), list(reversed(blobs))
        coded = {part: rest.pop() for part in figures}
        series = {k: (exact.dtype_from_json(v), rest.pop()) for k, v in note["series"].items()}
        sides = {name: rest.pop() for name in note.get("sides", ())}
        steps, inputs = note["steps"], [(count, digest) for count, digest in note["inputs"]]
        self.segments.append(
            Segment(
                self._records,
                len(self),
                steps,
                steps,
                figures,
                coded,
                series,
                sides,
                inputs,
            )
        )

    def _figures(self, rows: list[Any], cut: bool = False) -> dict[tuple[str, int], Figures]:
        return {
            part: Figures(cells, mean, std, error, ranks, cut)
            for part, (cells, mean, std, error, ranks) in zip(
                self.layout.parts(), rows, strict=True
            )
        }

    def variables(self) -> dict[str, Variable]:
        """The layout's variables, as later segments have widened them or made them vary."""
        found = dict(self.layout.variables)
        kinds = {(name, kind) for s in self.segments for name, (kind, _) in s.series.items()}
        with self.checked():
            for name, kind in kinds:
                dtype, axis = np.result_type(found[name].dtype, kind), found[name].time_axis
                found[name] = replace(found[name], dtype=dtype, time_axis=axis or 0)
        return found

    def error(self, part: tuple[str, int]) -> float:
        """A bound on the part's relative error over the whole run."""
        assert self.settings is not None
        scale, offset = conventions.packing(self.layout.variables[part[0]])
        figures = [segment.figures[part] for segment in self.segments]
        return relative_error(figures, self.settings.relative_to, -offset / (scale or 1))

    def read_exact(self, name: str, segment: Segment | None = None) -> NDArray[Any]:
        """A variable's snapshots in `segment`, or its fixed value."""
        shape = self.layout.variables[name].shape
        if segment is not None and name not in segment.series:
            return np.broadcast_to(self.read_exact(name), (segment.steps, *shape))
        dtype, blob = self.fixed[name] if segment is None else segment.series[name]
        data = self.read(blob, name, segment)
        with self.checked():
            if segment is None:
                return exact.unpack(data, shape, dtype)
            return exact.unpack(data, (segment.stored, *shape), dtype)[: segment.steps]

    def read(self, blob: Blob, name: str, segment: Segment | None) -> bytes:
        if segment is not None:
            name += f" in snapshots {segment.start} to {segment.start + segment.steps - 1}"
        return self.log.read(blob, name)

    def verify(self) -> None:
        """Check every checksum in the file."""
        for name, (_, blob) in self.fixed.items():
            self.read(blob, name, None)
        for segment in self.segments:
            self.verify_segment(segment)

    def verify_segment(self, segment: Segment) -> None:
        named = [(name, blob) for (name, _), blob in segment.coded.items()]
        named += [(name, blob) for name, (_, blob) in segment.series.items()]
        for name, blob in [*named, *segment.sides.items()]:
            self.read(blob, name, segment)


def head_record(
    settings: Settings, layout: Layout, fixed: dict[str, NDArray[Any]]
) -> tuple[dict[str, Any], list[bytes]]:
    rows = []
    for name, v in layout.variables.items():
        role = "coded" if name in layout.coded else "fixed" if name in fixed else "exact"
        padded = name in fixed and fixed[name].dtype != v.dtype
        extra = exact.dtype_to_json(fixed[name].dtype) if padded else layout.coded.get(name)
        dtype, attrs = exact.dtype_to_json(v.dtype), exact.attrs_to_json(v.attrs, name)
        rows.append([name, role, v.dims, v.shape, dtype, v.time_axis, attrs, v.masked, extra])
    attrs = exact.attrs_to_json(layout.attrs, "the dataset")
    note = asdict(settings) | {"time_dim": layout.time_dim, "attrs": attrs, "variables": rows}
    return note, [exact.pack(values) for values in fixed.values()]


def segment_record(
    steps: int,
    coded: Sequence[tuple[Figures, bytes]],
    series: dict[str, NDArray[Any]],
    sides: dict[str, bytes],
    inputs: Sequence[tuple[int, int]],
) -> tuple[dict[str, Any], list[bytes]]:
    note = {
        "steps": steps,
        "series": {name: exact.dtype_to_json(values.dtype) for name, values in series.items()},
        "inputs": inputs,
        "parts": [_row(figures) for figures, _ in coded],
    }
    blobs = [*(data for _, data in coded), *map(exact.pack, series.values()), *sides.values()]
    return note | ({"sides": list(sides)} if sides else {}), blobs


def cut_note(kept: int, figures: Sequence[Figures]) -> dict[str, Any]:
    return {"keep": kept, "parts": [_row(part) for part in figures]}


def _row(part: Figures) -> list[Any]:
    numbers = [int(part.cells), float(part.mean), float(part.std), float(part.error)]
    return [*numbers, [int(rank) for rank in part.ranks]]
