"""This rank's share of the inputs, a few snapshots at a time and in the run's terms."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

from thinstream.algebra.arrays import Array
from thinstream.formats.fields.layout import Fields, blocks
from thinstream.runs.matching import Match
from thinstream.runs.placing import Placement
from thinstream.runs.records import Layout


class Batch(NamedTuple):
    """The `times` of one input, as they were `given` and as `values` that the run can take."""

    source: str
    match: Match
    times: slice
    opens: bool  # it is the first from its input
    given: dict[str, Array]
    values: dict[str, Array]


def remaining(inputs: Sequence[Fields], skip: int) -> list[tuple[Fields, int]]:
    """The inputs that go on after the first `skip` snapshots of all, and where."""
    found = []
    for fields in inputs:
        if skip < fields.length:
            found.append((fields, skip))
        skip = max(0, skip - fields.length)
    return found


def batches(
    layout: Layout, placement: Placement, inputs: Sequence[tuple[Fields, int]]
) -> Generator[Batch]:
    for whole, start in inputs:
        try:
            fields = placement.view(whole)
            match = Match(layout, fields)
            share = fields.snapshot_bytes // len(placement.blocks)
            for times in blocks(start, fields.length, share):
                given = {name: fields.read(name, times) for name in fields.varying}
                values = {name: match.convert(name, part) for name, part in given.items()}
                yield Batch(fields.source, match, times, times.start == start, given, values)
        finally:
            whole.release()
