"""The records of a run's log, written and parsed. docs/run-format.md describes them.

Each rank stores its own block of each variable. A serial run is one rank whose block is all.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import TIME, Variable
from thinstream.runs import exact
from thinstream.runs.figures import Figures
from thinstream.runs.gaps import Gaps

MOST_PARTS = 10_000
MOST_STEPS = 1 << 20  # in one segment
_MOST_DIMS = 30
_MOST_CELLS = 1 << 48

Part = tuple[str, int]  # a compressed variable, and an index of its variable axis or 0
Cells = tuple[range, ...]  # a box of a snapshot
Block = dict[str, Cells]  # what one rank stores of each variable that it has a share in
Kinds = dict[str, np.dtype[Any]]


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

    def parts(self) -> list[Part]:
        """Everything that has a tolerance of its own: a variable, or one index of a split one."""
        return [(name, index) for name in self.coded for index in range(self._count(name))]

    def _count(self, name: str) -> int:
        return 1 if (axis := self.coded[name]) is None else self.variables[name].shape[axis]

    def excess(self) -> str | None:
        """The limit that this layout is past, if any."""
        if sum(map(self._count, self.coded)) > MOST_PARTS:
            return f"more than {MOST_PARTS:,} variables to compress"
        for name, variable in self.variables.items():
            shape = variable.shape
            if len(shape) > _MOST_DIMS or math.prod(size or 1 for size in shape) > _MOST_CELLS:
                return f"more than {_MOST_DIMS} dimensions or 2**48 cells in {name}"
        return None

    def whole(self) -> Block:
        return {name: tuple(map(range, v.shape)) for name, v in self.variables.items()}

    def tiles(self, name: str, cells: Cells) -> Iterator[tuple[int, Cells]]:
        """The parts of a variable that `cells` meets, each with the cells that it has there."""
        if (axis := self.coded.get(name)) is None:
            yield 0, cells
        else:
            for index in cells[axis]:
                yield index, (*cells[:axis], range(index, index + 1), *cells[axis + 1 :])

    def coded_shape(self, name: str, cells: Cells) -> tuple[int, ...]:
        """A tile's shape in the codec, which is without the variable axis."""
        return tuple(len(span) for axis, span in enumerate(cells) if axis != self.coded[name])


class Tile(NamedTuple):
    """Cells that are stored together, and the number of their blob. A side blob may follow it."""

    part: int
    cells: Cells
    blob: int


Plan = dict[str, list[Tile]]


def volume(cells: Cells) -> int:
    return math.prod(map(len, cells))


def plan(layout: Layout, blocks: Sequence[Block], names: Collection[str], blobs: int) -> Plan:
    """Where the variables `names` are among a record's blobs, which come rank by rank."""
    widths = {
        name: 1 + (name in layout.coded and Gaps(layout.variables[name]).sided) for name in names
    }
    found: Plan = {name: [] for name in names}
    at, covered = 0, Counter[str]()
    for name, cells in (item for block in blocks for item in block.items() if item[0] in names):
        covered[name] += volume(cells)
        for part, own in layout.tiles(name, cells):
            found[name].append(Tile(part, own, at))
            require((at := at + widths[name]) <= blobs, "too few blobs")
    require(at == blobs, "too many blobs")
    require(all(covered[n] == math.prod(layout.variables[n].shape) for n in names), "a gap")
    return found


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"a record has {fault}")


def count(value: Any, low: int, high: int) -> int:
    require(type(value) is int and low <= value <= high, "a number out of range")
    return int(value)


def head_note(settings: Settings, layout: Layout, fixed: Kinds) -> dict[str, Any]:
    rows = []
    for name, v in layout.variables.items():
        role = "coded" if name in layout.coded else "fixed" if name in fixed else "exact"
        padded = name in fixed and fixed[name] != v.dtype
        extra = exact.dtype_to_json(fixed[name]) if padded else layout.coded.get(name)
        dtype, attrs = exact.dtype_to_json(v.dtype), exact.attrs_to_json(v.attrs, name)
        rows.append([name, role, v.dims, v.shape, dtype, v.time_axis, attrs, v.masked, extra])
    attrs = exact.attrs_to_json(layout.attrs, "the dataset")
    return asdict(settings) | {"time_dim": layout.time_dim, "attrs": attrs, "variables": rows}


def parse_head(note: Mapping[str, Any]) -> tuple[Settings, Layout, Kinds]:
    settings = Settings(*(note[key] for key in Settings.__dataclass_fields__))
    require(0 < settings.tol < 1 and 0 <= (settings.max_error or 0) <= 1e308, "a bad tolerance")
    require(settings.relative_to in ("spread", "norm"), "a bad reference")
    require(type(settings.variable_axis) in (int, str, type(None)), "a bad variable axis")
    variables, coded, fixed = {}, {}, {}
    for name, role, dims, shape, kind, axis, attrs, masked, extra in note["variables"]:
        require(
            all(isinstance(word, str) for word in (name, note["time_dim"], *dims)), "a bad name"
        )
        require(len(dims) == len(shape) and name not in variables, "a bad variable")
        shape = tuple(count(size, role == "coded", _MOST_CELLS) for size in shape)
        dtype = exact.dtype_from_json(kind)
        axis = None if role == "fixed" else count(axis, 0, len(shape))
        masked = bool(masked) and dtype.kind in "iu"
        variables[name] = Variable(
            tuple(dims), shape, dtype, axis, exact.attrs_from_json(attrs), masked
        )
        conventions.packing(variables[name])  # these refuse attributes that make no sense
        conventions.decoded(variables[name])
        if role == "coded":
            require(dtype.kind in "fiu" and dtype.isnative and dtype.itemsize <= 8, "a bad type")
            coded[name] = None if extra is None else count(extra, 0, len(shape) - 1)
        elif role == "fixed":
            fixed[name] = dtype if extra is None else exact.dtype_from_json(extra)
    layout = Layout(note["time_dim"], variables, exact.attrs_from_json(note["attrs"]), coded)
    require(not layout.excess(), str(layout.excess()))
    return settings, layout, fixed


def blocks_note(blocks: Sequence[Block]) -> dict[str, Any]:
    rows = [{n: [[s.start, s.stop] for s in cells] for n, cells in b.items()} for b in blocks]
    return {"blocks": rows}


def parse_blocks(rows: Any, layout: Layout) -> list[Block]:
    def cells(name: str, edges: Any) -> Cells:
        pairs = zip(edges, layout.variables[name].shape, strict=True)
        return tuple(
            range(count(low, 0, size), count(high, low, size)) for (low, high), size in pairs
        )

    return [{name: cells(name, edges) for name, edges in row.items()} for row in rows]


def segment_note(
    steps: int, figures: Sequence[Figures], series: Kinds, inputs: Sequence[tuple[int, int]]
) -> dict[str, Any]:
    kinds = {name: exact.dtype_to_json(dtype) for name, dtype in series.items()}
    return {"steps": steps, "series": kinds, "inputs": inputs, "parts": list(map(_row, figures))}


def cut_note(kept: int, figures: Sequence[Figures]) -> dict[str, Any]:
    return {"keep": kept, "parts": list(map(_row, figures))}


def _row(part: Figures) -> list[Any]:
    numbers = [int(part.cells), float(part.mean), float(part.std), float(part.error)]
    return [*numbers, [int(rank) for rank in part.ranks]]


def parse_figures(note: Mapping[str, Any], layout: Layout) -> dict[Part, Figures]:
    found = {}
    for part, (cells, *numbers, ranks) in zip(layout.parts(), note["parts"], strict=True):
        mean, std, error = map(float, numbers)
        ranks = [count(rank, 0, _MOST_CELLS) for rank in ranks]
        cells = count(cells, 0, _MOST_CELLS * MOST_STEPS)
        found[part] = Figures(cells, mean, std, error, ranks, "keep" in note)
    return found
