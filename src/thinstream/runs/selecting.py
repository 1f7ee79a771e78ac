"""Part of a run as `Fields`, which is what the writers take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import Fields, box_shape

if TYPE_CHECKING:
    from thinstream.runs.reading import Run


def select(run: Run, names: Sequence[str] = (), box: Mapping[str, slice] | None = None) -> Fields:
    """The named variables (default: all) and their coordinates, sliced by dimension."""
    chosen, box = _with_coordinates(run, names), box or {}
    sizes = {
        dim: size
        for name in chosen
        for dim, size in zip(run[name].dims, run[name].shape, strict=True)
    }
    for dim, part in box.items():
        if dim not in sizes:
            raise InputError(f"there is no dimension {dim!r}; there are {', '.join(sizes)}")
        if not isinstance(part, slice) or (part.step is not None and part.step < 1):
            raise InputError(f"{dim} must be a range of indices with a step of at least 1")
        if not range(sizes[dim])[part]:
            raise InputError(
                f"the range selects none of the {sizes[dim]} indices of {dim}; it counts cells "
                "from 0, and takes no coordinate values"
            )
    times = range(len(run))[box.get(run.time_dim, slice(None))]
    variables, boxes = {}, {}
    for name in chosen:
        stored = run[name].stored
        boxes[name] = tuple(box.get(dim, slice(None)) for dim in stored.dims)
        variables[name] = replace(stored, shape=box_shape(boxes[name], stored.shape))
    cursor: _Cursor | None = None

    def read(name: str, steps: slice) -> NDArray[Any]:
        nonlocal cursor
        if variables[name].time_axis is None or not variables[name].nbytes or not times[steps]:
            return run[name].read(times[steps], boxes[name])
        if cursor is None or (cursor.name, cursor.at) != (name, steps.start):
            cursor = _Cursor(name, steps.start, run[name].blocks(times[steps.start :], boxes[name]))
        return cursor.take(len(times[steps]))

    return Fields(str(run.contents.log.path), run.time_dim, len(times), variables, read, run.attrs)


class _Cursor:
    """Serves consecutive ranges of one variable from a single pass over its segments."""

    def __init__(self, name: str, at: int, blocks: Iterator[NDArray[Any]]) -> None:
        self.name, self.at, self._blocks = name, at, blocks
        self._rest: NDArray[Any] = np.empty(0)

    def take(self, count: int) -> NDArray[Any]:
        self.at += count
        pieces = []
        while count:
            block = self._rest if len(self._rest) else next(self._blocks)
            pieces.append(block[:count])
            self._rest, count = block[count:], count - len(pieces[-1])
        join = np.ma.concatenate if np.ma.isMaskedArray(pieces[0]) else np.concatenate
        return pieces[0] if len(pieces) == 1 else join(pieces)


def _with_coordinates(run: Run, names: Sequence[str]) -> list[str]:
    wanted = {run[name].name for name in names} or set(run.variables)
    pending = list(wanted)
    while pending:
        variable = run[pending.pop()]
        related = {*variable.dims, *conventions.named_by(variable.stored.attrs)}
        found = (related & run.variables.keys()) - wanted
        wanted |= found
        pending += found
    return [name for name in run.variables if name in wanted]
