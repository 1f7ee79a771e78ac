"""The settings that a `Compressor` is given, checked and squared with those of its file."""

from dataclasses import replace
from numbers import Integral
from typing import Any

from thinstream.compression.budget import reference, tolerance
from thinstream.errors import InputError
from thinstream.runs.contents import Contents
from thinstream.runs.records import Settings
from thinstream.settings import positive_number


def checked(tol: Any, relative_to: Any, max_error: Any, variable_axis: Any) -> dict[str, Any]:
    """The settings that were given, under their names in `Settings`."""
    asked: dict[str, Any] = {}
    if tol is not None:
        asked["tol"] = tolerance(tol)
    if relative_to is not None:
        asked["relative_to"] = reference(relative_to)
    if max_error is not None:
        asked["max_error"] = positive_number("max_error", max_error)
    if isinstance(variable_axis, str):
        asked["variable_axis"] = variable_axis
    elif isinstance(variable_axis, Integral) and not isinstance(variable_axis, bool):
        asked["variable_axis"] = int(variable_axis)
    elif variable_axis is not None:
        raise InputError(f"variable_axis must be an axis or a name, not {variable_axis!r}")
    return asked


def agreed(asked: dict[str, Any], contents: Contents) -> Settings:
    stored = contents.settings
    if stored is None:
        if "tol" not in asked:
            raise InputError("a new run needs a tolerance, such as tol=1e-2")
        stored = Settings(asked["tol"], "spread", None, None)
    for key, value in asked.items() if contents.segments else ():
        if value != getattr(stored, key):
            raise InputError(
                f"{contents.log.path} was started with {key}={getattr(stored, key)}, and cannot "
                f"be continued with {key}={value}"
            )
    return replace(stored, **asked)
