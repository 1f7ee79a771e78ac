"""Recognise, by their content, the input snapshots that a run already holds.

A segment lists the stretches of input files that it took: each one's length, and a checksum of its
first and last snapshots. Files may since have been renamed, extended, joined or deleted.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.joining import times_of
from thinstream.formats.fields.layout import Fields
from thinstream.runs import exact
from thinstream.runs.contents import Contents

Block = Mapping[str, NDArray[Any]]


class Stretch:
    """Consecutive snapshots of one input, from `block[at]` on."""

    def __init__(self, source: str, block: Block, at: int) -> None:
        self.source, self.steps = source, 0
        self._first, self._last = _digest(block, at), (block, at)

    def grow(self, block: Block, at: int, count: int) -> None:
        self.steps += count
        self._last = (block, at + count - 1)

    def entry(self) -> tuple[int, int]:
        return self.steps, _joined(self.source, self._first, _digest(*self._last))


def _digest(block: Block, at: int) -> tuple[int, bool]:
    """A checksum of one snapshot, and whether it is too plain to tell two files apart."""
    checksum, plain = 0, True
    for name in sorted(block):
        values = np.ascontiguousarray(exact.fixed_width(block[name][at, ...], name)).reshape(-1)
        data = values.view(np.uint8)
        checksum = zlib.crc32(data, checksum)  # type: ignore[arg-type]
        plain = plain and np.array_equal(data[values.itemsize :], data[: -values.itemsize])
    return checksum, plain


def _joined(source: str, first: tuple[int, bool], last: tuple[int, bool]) -> int:
    name = Path(source).name if first[1] and last[1] else ""
    return zlib.crc32(ascii((first[0], last[0], name)).encode())


def already_held(contents: Contents, inputs: Sequence[Fields]) -> int:
    """How many leading snapshots of `inputs` the run holds. The rest must come after its end."""
    starts = np.cumsum([0, *(fields.length for fields in inputs)])
    digests: dict[int, tuple[int, bool]] = {}

    def locate(step: int) -> tuple[Fields, int]:
        index = int(np.searchsorted(starts, step, "right")) - 1
        return inputs[index], step - int(starts[index])

    def digest(step: int) -> tuple[int, bool]:
        if step not in digests:
            fields, at = locate(step)
            block = {name: fields.read(name, slice(at, at + 1)) for name in fields.varying}
            digests[step] = _digest(block, 0)
            if at == fields.length - 1:
                fields.release()
        return digests[step]

    held = 0
    for steps, checksum in (entry for segment in contents.segments for entry in segment.inputs):
        if held + steps <= starts[-1]:
            source = locate(held)[0].source
            if _joined(source, digest(held), digest(held + steps - 1)) == checksum:
                held += steps
    if held < starts[-1] and len(contents):
        _check_later(contents, *locate(held))
    return held


def _check_later(contents: Contents, fields: Fields, at: int) -> None:
    name = contents.layout.time_dim
    if name not in contents.segments[-1].series:
        return
    ours = np.concatenate([contents.read_exact(name, segment) for segment in contents.segments])
    given = times_of(fields, conventions.clock(contents.layout.variables, name))
    if given is None or ours.ndim > 1 or (ours.dtype.kind in "fiu") != (given.dtype.kind in "fiu"):
        return
    if len(ours) > 1 and (ours[1:] > ours[:-1]).all() and given[at] <= ours[-1]:
        raise InputError(
            f"{fields.source} does not continue {contents.log.path.name}: its {name} {given[at]} "
            f"is not after the run's last, {ours[-1]}, and its values are not the run's"
        )
