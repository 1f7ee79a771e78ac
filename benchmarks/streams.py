"""Event streams as arrays of ids, and the exact tensor that a model of them should match."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from pyarrow import csv
from scipy import sparse

from benchmarks.flows import flows
from benchmarks.harness import DATA


def _columns(path, names, **options):
    reading = csv.ReadOptions(column_names=names, skip_rows=options.pop("skip", 0))
    as_text = csv.ConvertOptions(column_types=dict.fromkeys(names, "string"))
    return csv.read_csv(DATA / path, reading, csv.ParseOptions(**options), as_text)


def _darpa():
    table = _columns("streams/darpa1998.csv.gz", ["src", "dst", "time", "label"])
    return [table["src"], table["dst"], pc.utf8_slice_codeunits(table["time"], 0, 13)]


def _email():
    table = _columns("streams/email-Eu-core-temporal.txt.gz", ["a", "b", "time"], delimiter=" ")
    return [table["a"], table["b"], pc.divide(pc.cast(table["time"], "int64"), 86_400)]


def _chicago():
    table = _columns("counts/chicago_crime_2012_2018.csv.gz", ["time", "type", "area"], skip=1)
    return [table["type"], table["area"], pc.utf8_slice_codeunits(table["time"], 0, 10)]


@functools.cache
def stream(name, order=2, seed=0):
    """Ids in order of first appearance. A real stream's third mode is its hour or day."""
    if name == "flows":
        return flows(seed=seed, order=order)
    cached = Path(tempfile.gettempdir()) / f"thinstream-benchmark-{name}.npy"
    if not cached.exists():
        columns = {"DARPA": _darpa, "email-Eu": _email, "Chicago": _chicago}[name]()
        ids = [column.combine_chunks().dictionary_encode().indices for column in columns]
        np.save(cached, np.column_stack(ids).astype(np.int64))
    return np.ascontiguousarray(np.load(cached)[:, :order])


def exact(coords, half_life=None, window=None):
    """The sum of unit events, one a tick, as a sparse array without repeats."""
    shape = tuple(coords.max(axis=0) + 1)
    coords = coords[-window:] if window else coords
    ages = np.arange(len(coords))[::-1]
    weights = 2.0 ** (-ages / half_life) if half_life else np.ones(len(coords))
    cells, inverse = np.unique(np.ravel_multi_index(coords.T, shape), return_inverse=True)
    return sparse.coo_array((np.bincount(inverse, weights), np.unravel_index(cells, shape)), shape)
