"""Tell which of a dataset's dimensions is time."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.staging import axis_number

_TIME_NAMES = {"t", "time", "times", "timestep", "timesteps", "time_step", "time_counter"}
_LATER_NAMES = {"step", "steps", "snapshot", "frame", "iteration", "record", "date"}


def is_time(name: str, variable: Any | None) -> bool:
    """Whether a dimension or scalar of this name, with this coordinate, is plainly time."""
    if name.lower() in _TIME_NAMES:
        return True
    if variable is None:
        return False
    attrs = variable.attrs
    return (
        str(attrs.get("axis")).upper() == "T"
        or str(attrs.get("standard_name")) == "time"
        or conventions.counts_dates(attrs)
        or conventions.counts_dates(variable.encoding)
        or variable.dtype.kind == "M"
    )


def scalar_time(variables: Mapping[str, Any]) -> str | None:
    """The name of the scalar that says when a lone snapshot was taken."""
    names = [name for name, v in variables.items() if v.ndim == 0 and is_time(name, v)]
    return min(names, key=lambda name: name.lower() not in _TIME_NAMES, default=None)


def find(
    source: str,
    variables: Mapping[str, Any],
    dims: Mapping[str, tuple[str, ...]],
    unlimited: Iterable[str],
    asked: str | None,
    several: bool,
) -> str:
    """The dimension to stream along, or the name of a scalar time if the file is one snapshot."""
    used = list(dict.fromkeys(dim for names in dims.values() for dim in names))
    largest = dims[max(variables, key=lambda name: math.prod(variables[name].shape))]
    if asked is not None:
        if asked in used or (asked in variables and variables[asked].ndim == 0):
            return asked
        if len(alike := [dim for dim in used if dim.lower() == asked.strip().lower()]) == 1:
            return alike[0]
        if asked.removeprefix("-").isdecimal():
            return largest[axis_number(source, asked, len(largest))]
        raise InputError(f"{source} has no dimension {asked!r}; it has {', '.join(used)}")
    scalar = scalar_time(variables)
    tests: list[Callable[[str], bool]] = [
        lambda dim: dim.lower() in _TIME_NAMES and dim in largest,
        lambda dim: is_time(dim, variables.get(dim)) and dim in largest,
        lambda dim: is_time(dim, variables.get(dim)),
        lambda dim: not scalar and (dim.lower() in _LATER_NAMES or dim.lower().endswith("time")),
        lambda dim: not scalar and dim in unlimited and not _is_space(variables.get(dim)),
    ]
    for test in tests:
        if len(found := [dim for dim in used if test(dim)]) == 1:
            return found[0]
    if scalar and several:
        return scalar
    raise InputError(
        f"cannot tell which dimension of {source} is time; give --time-dim with one of "
        f"{', '.join(used)}, or --one-per-file if each file is one snapshot"
    )


def _is_space(coordinate: Any | None) -> bool:
    return coordinate is not None and str(coordinate.attrs.get("axis")).upper() in ("X", "Y", "Z")
