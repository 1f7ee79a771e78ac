"""Checks for the settings that several models share."""

import math
import re
from numbers import Integral, Real

from thinstream.errors import InputError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole_number(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` if it is an integer from `low` to `high`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
    allowed = f"of at least {low}" if high is None else f"from {low} to {high:,}"
    raise InputError(f"{name} must be a whole number {allowed}, not {value!r}")


def positive_number(name: str, value: object) -> float:
    """Return `value` if it is finite and above zero."""
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
        return float(value)
    raise InputError(f"{name} must be a finite number above 0, not {value!r}")


def byte_count(name: str, value: int | str) -> int:
    """Read a size given in bytes or as text, such as "500MB" or "2GiB"."""
    if not isinstance(value, str):
        return int(positive_number(name, value))
    match = _SIZE.fullmatch(value)
    if match is None or float(match[1]) == 0:
        raise InputError(f"{name} must be a size such as 500MB or 2GB, not {value!r}")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
