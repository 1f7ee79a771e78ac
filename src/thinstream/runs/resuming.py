"""Recognise, by their content, the input snapshots that a run already holds.

A segment lists the stretches of input files that it took: each one's length, and a checksum of its
first and last snapshots. Files may since have been renamed, extended, joined or deleted.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.joining import times_of
from thinstream.formats.fields.layout import Fields
from thinstream.runs import exact, placing
from thinstream.runs.contents import Contents
from thinstream.runs.ranks import Ranks
from thinstream.runs.reading import Run
from thinstream.runs.records import Block, Layout

Values = Mapping[str, NDArray[Any]]


class Digest(NamedTuple):
    """Of one rank's cells of a snapshot. The checksums add up to the same however it is split."""

    checksum: int
    levels: frozenset[tuple[str, bytes]] | None  # each variable's value, if each has only one


class Ends(NamedTuple):
    steps: int
    source: str
    first: Digest
    last: Digest


class Stretch:
    """Consecutive snapshots of one input, from `values[at]` on, of which this rank has `block`."""

    def __init__(self, source: str, block: Block, values: Values, at: int) -> None:
        self._source, self._block, self._steps = source, block, 0
        self._first, self._last = _digest(block, values, at), (values, at)

    def grow(self, values: Values, at: int, count: int) -> None:
        self._steps += count
        self._last = (values, at + count - 1)

    def ends(self) -> Ends:
        last = self._first if self._steps == 1 else _digest(self._block, *self._last)
        return Ends(self._steps, self._source, self._first, last)


def _digest(block: Block, values: Values, at: int) -> Digest:
    """The sum of each word times an odd number for each of its indices, modulo 2**64."""
    checksum, levels, plain = 0, set(), True
    for seed, name in enumerate(sorted(values)):
        if name not in block or not values[name].size:
            continue
        cells = exact.fixed_width(values[name][at, ...], name)
        flat = np.ascontiguousarray(cells).reshape(-1)
        words: Any = flat.view(np.uint32 if flat.itemsize % 4 == 0 else np.uint8).reshape(
            flat.size, -1
        )
        for row in (words[:64], words):
            plain = plain and np.array_equal(row[1:], row[:-1])
        levels.add((name, words[0].tobytes().rstrip(b"\0")))
        spans = [*block[name], range(words.shape[1])]
        weights = [_odd_numbers(span, 64 * seed + axis) for axis, span in enumerate(spans)]
        if len(weights) > 1:
            weights[-2:] = [np.outer(*weights[-2:]).ravel()]
        for weight in reversed(weights):
            words = np.einsum("ij,j", words.reshape(-1, weight.size), weight)
        checksum += int(words[0])
    return Digest(checksum, frozenset(levels) if plain else None)


def _odd_numbers(span: range, seed: int) -> NDArray[Any]:
    numbers = np.arange(span.start + 1, span.stop + 1, dtype=np.uint64) + (seed << 40)
    for multiplier in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9):
        numbers *= multiplier
        numbers ^= numbers >> 31
    return numbers | 1


def entry(ranks: Sequence[Ends]) -> tuple[int, int]:
    """A stretch's length and checksum. Its file's name counts if its ends are too plain to tell."""
    sums, plain = [], True
    for digests in ([ends.first for ends in ranks], [ends.last for ends in ranks]):
        sums.append(sum(digest.checksum for digest in digests) % 2**64)
        levels = {level for digest in digests for level in digest.levels or ()}
        plain &= len(dict(levels)) == len(levels) and all(d.levels is not None for d in digests)
    name = Path(ranks[0].source).name if plain else ""
    return ranks[0].steps, zlib.crc32(ascii((*sums, name)).encode())


def already_held(ranks: Ranks, contents: Contents, inputs: Sequence[Fields]) -> int:
    """How many leading snapshots of `inputs` the run holds. The rest must come after its end."""
    starts = np.cumsum([0, *(fields.length for fields in inputs)])
    digests: dict[int, Digest] = {}

    def locate(step: int) -> tuple[Fields, int]:
        index = int(np.searchsorted(starts, step, "right")) - 1
        return inputs[index], step - int(starts[index])

    def digest(step: int) -> Digest:
        if step not in digests:
            fields, at = locate(step)
            placement = placing.of_files(ranks, Layout(variables=fields.variables))
            read = placement.view(fields).read
            values = {name: read(name, slice(at, at + 1)) for name in fields.varying}
            digests[step] = _digest(placement.blocks[ranks.rank], values, 0)
            if at == fields.length - 1:
                fields.release()
        return digests[step]

    held = 0
    for steps, checksum in (item for segment in contents.segments for item in segment.inputs):
        if held + steps <= starts[-1]:
            with ranks.agreeing():
                ends = Ends(steps, locate(held)[0].source, digest(held), digest(held + steps - 1))
            if entry(ranks.gathered(ends))[1] == checksum:
                held += steps
    if held < starts[-1] and len(contents):
        ranks.from_root(lambda: _check_later(contents, *locate(held)))
    return held


def _check_later(contents: Contents, fields: Fields, at: int) -> None:
    name = contents.layout.time_dim
    if name not in contents.segments[-1].series:
        return
    ours = Run(contents)[name].raw(...)
    given = times_of(fields, conventions.clock(contents.layout.variables, name))
    if given is None or ours.ndim > 1 or (ours.dtype.kind in "fiu") != (given.dtype.kind in "fiu"):
        return
    if len(ours) > 1 and (ours[1:] > ours[:-1]).all() and given[at] <= ours[-1]:
        raise InputError(
            f"{fields.source} does not continue {contents.log.path.name}: its {name} {given[at]} "
            f"is not after the run's last, {ours[-1]}, and its values are not the run's"
        )
