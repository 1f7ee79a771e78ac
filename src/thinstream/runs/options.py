"""The settings that a `Compressor` is given, checked and squared with those of its file."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from thinstream.errors import InputError
from thinstream.runs.contents import Contents
from thinstream.runs.records import Settings
from thinstream.settings import positive_number


def checked(tol: Any, relative_to: Any, max_error: Any, variable_axis: Any) -> dict[str, Any]:
    """The settings that were given, under their names in `Settings`."""
    asked: dict[str, Any] = {}
    if tol is not None:
        if not isinstance(tol, Real) or not 0 < float(tol) < 1:
            raise InputError(f"the tolerance tol must be above 0 and below 1, not {tol!r}")
        asked["tol"] = float(tol)
    if relative_to is not None:
        if relative_to not in ("spread", "norm"):
            raise InputError(f'relative_to must be "spread" or "norm", not {relative_to!r}')
        asked["relative_to"] = relative_to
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
