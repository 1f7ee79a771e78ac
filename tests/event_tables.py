"""Reading files into plain rows, for the tests of the readers."""

from thinstream.formats.chunks import ReadOptions
from thinstream.formats.clock import Clock
from thinstream.formats.events import EventFiles
from thinstream.formats.parts import Part


def read_rows(paths, schema, bad=None, half_life=None, **options):
    """Each good row as a dict. Bad rows go to the list `bad`, if there is one."""
    clock, rows = Clock.under(half_life, None, None), []
    for part in EventFiles(paths, schema, ReadOptions(**options), clock, tolerant=bad is not None):
        if isinstance(part, Part):
            rows += part.rows.table.to_pylist()
            if bad is not None:
                bad += part.bad
    return rows


def read_tuples(*arguments, **options):
    return [tuple(row.values()) for row in read_rows(*arguments, **options)]
