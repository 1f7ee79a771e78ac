"""The CF conventions that change what a stored number means: fill values, packing and dates."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields.layout import Variable

FILLS = ("_FillValue", "missing_value")
PACKING = ("scale_factor", "add_offset")
CLOCK = ("units", "calendar")
_IN_STORED_UNITS = ("valid_range", "valid_min", "valid_max", "_Unsigned")
_CALENDARS = {
    "gregorian": "standard",
    "proleptic_gregorian": "standard",
    "365_day": "noleap",
    "366_day": "all_leap",
}
_NAMES_OTHERS = ("coordinates", "bounds", "climatology", "grid_mapping", "edges")


def fill_values(variable: Variable) -> list[Any]:
    """The numbers other than NaN that mark a missing cell, in the variable's dtype."""
    found: list[Any] = []
    if variable.dtype.kind not in "fiu":
        return found
    for key in FILLS:
        for value in np.ravel(variable.attrs.get(key, [])):
            if value.dtype.kind not in "fiu" or np.isnan(value):
                continue
            with np.errstate(all="ignore"):
                stored = value.astype(variable.dtype)
            if (stored == value or variable.dtype.kind == "f") and stored not in found:
                found.append(stored)
    return found


def packing(variable: Variable) -> tuple[float, float]:
    """The scale and offset that turn a stored number into the quantity it stands for."""
    scale, offset = (np.ravel(variable.attrs.get(key, [])) for key in PACKING)
    try:
        return float(scale[0]) if scale.size else 1.0, float(offset[0]) if offset.size else 0.0
    except ValueError, TypeError, OverflowError:
        raise InputError(f"scale_factor {scale} and add_offset {offset} must be numbers") from None


def decoded(variable: Variable) -> Variable:
    """The variable as `decode` returns it: unpacked, with NaN for missing cells."""
    packed = [np.asarray(variable.attrs[key]) for key in PACKING if key in variable.attrs]
    if variable.dtype.kind not in "fiu" or not (packed or fill_values(variable) or variable.masked):
        return variable
    floats = (value.dtype for value in packed if value.dtype.kind == "f")
    dropped = FILLS + PACKING + (_IN_STORED_UNITS if packed else ())
    return replace(
        variable,
        dtype=np.result_type(variable.dtype, np.float32, *floats),
        attrs={key: value for key, value in variable.attrs.items() if key not in dropped},
        masked=False,
    )


def decode(variable: Variable, stored: NDArray[Any]) -> NDArray[Any]:
    """The quantities that `stored` stands for."""
    plain = decoded(variable)
    if plain is variable:
        return stored
    numbers = np.ma.getdata(stored)
    if numbers.dtype.kind == "i" and variable.attrs.get("_Unsigned") == "true":
        numbers = numbers.view(f"u{numbers.itemsize}")
    values = numbers.astype(plain.dtype)
    if variable.masked:
        values[np.ma.getmaskarray(stored)] = np.nan
    for fill in fill_values(variable):
        values[stored == fill] = np.nan
    if (scale_and_offset := packing(variable)) != (1, 0):
        values *= scale_and_offset[0]
        values += scale_and_offset[1]
    return values


def named_by(attrs: Mapping[str, Any]) -> set[str]:
    """The variables that these attributes refer to."""
    return {word for key in _NAMES_OTHERS if key in attrs for word in str(attrs[key]).split()}


def descriptive(variables: Mapping[str, Variable], attrs: Mapping[str, Any]) -> set[str]:
    """The names of the coordinates, bounds and grid mappings, which describe other variables."""
    named = named_by(attrs).union(*(named_by(variable.attrs) for variable in variables.values()))
    return {
        name
        for name, variable in variables.items()
        if (last := name.rpartition("/")[2]) in named
        or name in variable.dims
        or last in variable.dims
        or last.endswith(("_bnds", "_bounds"))
    }


def counts_dates(attrs: Mapping[str, Any]) -> bool:
    return " since " in str(attrs.get("units", ""))


def clock(variables: Mapping[str, Variable], name: str) -> dict[str, Any]:
    """The units and calendar of a variable of dates; bounds take those of their coordinate."""
    owners = [v for v in variables.values() if str(v.attrs.get("bounds")) == name]
    for attrs in (variable.attrs for variable in (variables[name], *owners)):
        if counts_dates(attrs):
            return {key: attrs[key] for key in CLOCK if key in attrs}
    return {}


def calendar(units: Mapping[str, Any]) -> str:
    """The calendar's name, the same for all its spellings."""
    name = str(units.get("calendar", "standard")).lower()
    return _CALENDARS.get(name, name)


def to_dates(numbers: NDArray[Any], units: Mapping[str, Any]) -> NDArray[Any]:
    """datetime64 or cftime dates. Raises ValueError for units that no calendar can read."""
    if not units:
        return numbers
    import xarray as xr

    with warnings.catch_warnings(action="ignore"):  # about falling back to cftime
        flat = xr.Variable("n", numbers.ravel(), dict(units))
        return xr.coders.CFDatetimeCoder().decode(flat).values.reshape(numbers.shape)


def to_numbers(dates: NDArray[Any], units: Mapping[str, Any]) -> NDArray[Any]:
    """Dates counted in `units`: as integers if those are exact, or else as floats."""
    import xarray as xr

    with warnings.catch_warnings(action="ignore"):  # about falling back to floats
        flat = xr.Variable("n", dates.ravel(), encoding=dict(units))
        coded = xr.coders.CFDatetimeCoder().encode(flat)
        if coded.dtype.kind != "f" and coded.attrs["units"].split()[0] != units["units"].split()[0]:
            flat.encoding["dtype"] = np.dtype(float)  # or xarray moves to a finer unit
            coded = xr.coders.CFDatetimeCoder().encode(flat)
        return coded.values.reshape(dates.shape)


def narrowed(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """`values` in `dtype` if nothing is lost by that."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
    return cast if np.array_equal(cast, values) else values
