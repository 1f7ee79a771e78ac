"""Which cells of each variable each rank has: as a simulation gives them, or as files are split."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.errors import InputError
from thinstream.formats.fields.layout import Box, Fields, Variable, name_dims
from thinstream.runs.ranks import Ranks
from thinstream.runs.records import Block, Cells, Layout, volume
from thinstream.settings import whole_number

Offset = Sequence[int] | Mapping[str, int]

_UNEVEN = 1.1  # the largest share over the mean, if whole variables are dealt out
_SMALL = 1 << 14  # cells of an exact variable that every rank may as well read


@dataclass(frozen=True)
class Placement:
    """`own` is what this rank is given, and `blocks` what each rank stores.

    Of cells that several ranks are given, the first stores them. Weighted by `copies`, their
    checksums sum to zero if the ranks agree. `shapes` are the whole grid's, where a rank is given
    only its block; files show their whole shapes.
    """

    own: Block
    blocks: list[Block]
    copies: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] | None = None

    def box(self, name: str) -> Box:
        return tuple(slice(span.start, span.stop) for span in self.own[name])

    def view(self, fields: Fields) -> Fields:
        """`fields` with the whole grid's shapes, though reading gives only this rank's cells."""
        if len(self.blocks) == 1:
            return fields
        if self.shapes is None:
            return replace(fields, read=lambda name, times: self._read(fields, name, times))
        variables = dict(fields.variables)
        dims = name_dims(self.shapes)
        for name in variables.keys() & self.own.keys():
            given, shape = variables[name], tuple(map(len, self.own[name]))
            if given.shape != shape:
                raise InputError(
                    f"{name} in {fields.source} has the shape {given.shape}, but this rank's "
                    f"block has {shape}"
                )
            named = dims[name] if _plain(given) else given.dims
            variables[name] = replace(given, shape=self.shapes[name], dims=named)
        return replace(fields, variables=variables)

    def _read(self, fields: Fields, name: str, times: slice) -> Array:
        if volume(self.own[name]):
            return fields.read(name, times, self.box(name))
        variable, shape = fields.variables[name], tuple(map(len, self.own[name]))
        steps = () if variable.time_axis is None else (times.stop - times.start,)
        return np.empty((*steps, *shape), variable.dtype)


def _plain(variable: Variable) -> bool:
    return all(dim.startswith(f"dim_{axis}") for axis, dim in enumerate(variable.dims))


def _axes(variable: Variable) -> tuple[str, ...]:
    """The dimensions, without the suffix that tells plain arrays of different sizes apart."""
    return (
        tuple(f"dim_{k}" for k in range(len(variable.dims))) if _plain(variable) else variable.dims
    )


def of_snapshots(
    ranks: Ranks, fields: Fields, split_axis: int | str, offset: Offset | None
) -> Placement:
    """Each rank has a block: at its `offset`, or else in rank order along `split_axis`."""
    variables = fields.variables
    kinds = {
        n: (
            _axes(v),
            v.dtype.kind if v.dtype.kind in "SU" else v.dtype,
            v.time_axis is None,
            v.masked,
        )
        for n, v in variables.items()
    }
    told = ranks.gathered((kinds, {name: v.shape for name, v in variables.items()}, offset))
    for rank, (other, _, at) in enumerate(told):
        first = told[0][0]
        if odd := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
            raise InputError(
                f"ranks 0 and {rank} disagree about {odd[0]}: all give the same variables, with "
                "the same dimensions and types"
            )
        if (at is None) != (told[0][2] is None):
            raise InputError("give offset= on every rank or on none")
    axes = {name: kind[0] for name, kind in told[0][0].items()}
    widest = max(axes.values(), key=len)
    given: list[Block] = []
    for rank, (_, shapes, at) in enumerate(told):
        if at is not None:
            starts = dict.fromkeys(axes, _starts(at, widest, axes))
        else:
            dim = _dimension(split_axis, widest, axes)
            ends = {
                n: given[-1][n][a.index(dim)].stop for n, a in axes.items() if rank and dim in a
            }
            starts = {name: {dim: ends.get(name, 0)} for name in axes}
        given.append(
            {
                name: tuple(
                    range(start := starts[name].get(dim, 0), start + size)
                    for dim, size in zip(axes[name], shapes[name], strict=True)
                )
                for name in axes
            }
        )
    whole = {}
    with ranks.agreeing():
        for name in axes:
            whole[name] = _covered(name, [block[name] for block in given], ranks.rank)
    return _placement(given, ranks.rank, whole)


def _dimension(axis: int | str, widest: Sequence[str], axes: Mapping[str, Sequence[str]]) -> str:
    if isinstance(axis, str):
        if any(axis in dims for dims in axes.values()):
            return axis
    elif not widest or -len(widest) <= axis < len(widest):
        return widest[axis] if widest else ""
    raise InputError(f"a snapshot has no dimension {axis!r}; it has {', '.join(widest)}")


def _starts(offset: Offset, widest: Sequence[str], axes: Mapping[str, Any]) -> dict[str, int]:
    if not isinstance(offset, Mapping):
        if np.shape(offset) != (len(widest),):
            raise InputError(
                f"offset must have an index for each of {', '.join(widest)}, not {offset!r}"
            )
        offset = dict(zip(widest, offset, strict=True))
    return {_dimension(d, widest, axes): whole_number("offset", at, 0) for d, at in offset.items()}


def _covered(name: str, boxes: list[Cells], rank: int) -> tuple[int, ...]:
    """The shape that the ranks' boxes fill. Each rank checks its own against the others."""
    full = {cells: k for k, cells in enumerate(boxes) if volume(cells)}
    shape = tuple(max(span.stop for span in spans) for spans in zip(*full or boxes, strict=True))
    for cells, other in full.items():
        pairs = zip(cells, boxes[rank], strict=True)
        if cells != boxes[rank] and all(
            max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs
        ):
            raise InputError(
                f"its block of {name} overlaps rank {other}'s; leave out ghost cells, and check "
                "offset= or split_axis="
            )
    if sum(map(volume, full)) != math.prod(shape):
        raise InputError(
            f"the ranks' blocks of {name} leave a gap in its {' x '.join(map(str, shape))} cells; "
            "check offset= or split_axis="
        )
    return shape


def _placement(given: list[Block], rank: int, shapes: dict[str, Any] | None = None) -> Placement:
    holders: dict[tuple[str, Cells], list[int]] = {}
    for holder, block in enumerate(given):
        for name, cells in block.items():
            if volume(cells):
                holders.setdefault((name, cells), []).append(holder)
    blocks: list[Block] = [{} for _ in given]
    copies = {}
    for (name, cells), (first, *others) in holders.items():
        blocks[first][name] = cells
        if others and rank in (first, *others):
            copies[name] = -len(others) if rank == first else 1
    return Placement(given[rank], blocks, copies, shapes)


def of_files(ranks: Ranks, layout: Layout) -> Placement:
    """Deal out whole variables if that is even, since it costs no bytes. Or else cut them up."""
    whole, count = layout.whole(), ranks.size
    if count == 1:
        return Placement(whole, [whole])
    shares = _dealt(layout, count)
    total = sum(volume(whole[name]) for name in layout.coded)
    for turn, (name, cells) in enumerate(whole.items()):
        if name in shares:
            continue
        if name not in layout.coded and volume(cells) <= _SMALL:
            shares[name] = [cells] * count
        elif name in layout.coded and 8 * count * volume(cells) < total:
            shares[name] = [cells if k == turn % count else _none(cells) for k in range(count)]
        else:
            shares[name] = _cut(cells, count)
    given = [{name: shares[name][rank] for name in whole} for rank in range(count)]
    return replace(_placement(given, ranks.rank), copies={})


def _none(cells: Cells) -> Cells:
    return (range(0),) * len(cells)


def _dealt(layout: Layout, count: int) -> dict[str, list[Cells]]:
    """Each rank's cells if it takes a run of whole parts, or nothing if that is uneven."""
    whole = layout.whole()
    if any(axis and axis == len(whole[name]) - 1 for name, axis in layout.coded.items()):
        return {}  # a file interleaves these parts
    tiles = [(n, cells) for n in layout.coded for _, cells in layout.tiles(n, whole[n])]
    sizes = np.array([volume(cells) for _, cells in tiles], float)
    owners = ((sizes.cumsum() - sizes / 2) * count // sizes.sum()).astype(int)
    if not tiles or np.bincount(owners, sizes).max() > _UNEVEN * sizes.sum() / count:
        return {}
    shares = {name: [_none(whole[name])] * count for name in layout.coded}
    for (name, cells), owner in zip(tiles, owners, strict=True):
        held = shares[name][owner] if volume(shares[name][owner]) else cells
        shares[name][owner] = tuple(
            range(a.start, b.stop) for a, b in zip(held, cells, strict=True)
        )
    return shares


def _cut(cells: Cells, count: int) -> list[Cells]:
    """Halve the longest side, again and again. A short last axis would make short reads."""
    if count == 1:
        return [cells]
    axis = max(range(len(cells)), key=lambda k: len(cells[k]) / (4 if k == len(cells) - 1 else 1))
    left = count // 2
    middle = len(cells[axis]) * left // count
    halves = [(cells[axis][:middle], left), (cells[axis][middle:], count - left)]
    return [c for span, n in halves for c in _cut((*cells[:axis], span, *cells[axis + 1 :]), n)]
