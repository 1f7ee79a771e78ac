"""A run's sizes, ranks and achieved errors, from its records alone."""

import math
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from thinstream.runs.contents import Contents
from thinstream.runs.figures import largest_ranks

if TYPE_CHECKING:
    from thinstream.runs.reading import Run


def summarise(run: Run) -> dict[str, Any]:
    contents, size = run.contents, run.contents.log.end
    variables = {name: _variable(run, name) for name in run.variables}
    original = sum(variable["original_bytes"] for variable in variables.values())
    largest = max(run.variables.values(), key=lambda v: math.prod(v.shape), default=None)
    return {
        "kind": "run",
        "rows": len(run),
        "shape": [len(run), *(largest.stored.shape if largest else ())],
        "relative_error": max((v["relative_error"] for v in variables.values()), default=0.0),
        **(asdict(contents.settings) if contents.settings else {}),
        "time_dim": run.time_dim,
        "segments": len(contents.segments),
        "closed": contents.log.closed,
        "bytes": size,
        "original_bytes": original,
        "ratio": original / size,
        "variables": variables,
    }


def _variable(run: Run, name: str) -> dict[str, Any]:
    contents, variable = run.contents, run.variables[name]
    original = math.prod(variable.shape) * variable.stored.dtype.itemsize
    sizes = Counter[int]()
    for record in contents.records():
        for tile in record.plan.get(name, ()):
            sizes[tile.part] += record.record.blob(tile.blob).length
    size = sizes.total()
    found: dict[str, Any] = {
        "dims": list(variable.dims),
        "shape": list(variable.shape),
        "dtype": str(variable.stored.dtype),
        "original_bytes": original,
        "exact": name not in contents.layout.coded,
    }
    if found["exact"]:
        return found | {"bytes": size, "ratio": original / max(1, size), "relative_error": 0.0}
    axis, stored = contents.layout.coded[name], variable.stored
    count = 1 if axis is None else stored.shape[axis]
    parts = [_part(contents, (name, k), original // count, sizes[k]) for k in range(count)]
    if axis is None:
        return found | parts[0]
    labels = _labels(run, stored.dims[axis], count)
    return found | {
        "bytes": size,
        "ratio": original / max(1, size),
        "ranks": largest_ranks([part["ranks"] for part in parts]),
        "relative_error": max(part["relative_error"] for part in parts),
        "parts": [{"label": label} | part for label, part in zip(labels, parts, strict=True)],
    }


def _part(contents: Contents, part: tuple[str, int], original: int, size: int) -> dict[str, Any]:
    return {
        "bytes": size,
        "ratio": original / max(1, size),
        "ranks": largest_ranks([segment.figures[part].ranks for segment in contents.segments]),
        "relative_error": contents.error(part),
    }


def _labels(run: Run, dim: str, count: int) -> list[str]:
    """The dimension's coordinate, or the one list of as many names, or else the indices."""
    lists = [
        v for v in run.variables.values() if v.shape == (count,) and v.stored.time_axis is None
    ]
    found = [v for v in lists if v.name == dim] or [v for v in lists if v.dtype.kind in "UO"]
    return [str(label) for label in (found[0][...] if len(found) == 1 else np.arange(count))]
