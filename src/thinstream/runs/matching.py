"""Decide a run's layout from its first snapshots, and fit later ones to it or refuse them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, to_host
from thinstream.errors import InputError
from thinstream.formats.fields import conventions
from thinstream.formats.fields.layout import Fields, Variable
from thinstream.runs import exact
from thinstream.runs.records import Layout

_CATEGORIES = ("flag_values", "flag_masks", "_Unsigned")


def first_layout(fields: Fields, variable_axis: int | str | None) -> Layout:
    describing = conventions.descriptive(fields.variables, fields.attrs)
    coded = {
        name: _split_axis(name, variable, variable_axis)
        for name, variable in fields.varying.items()
        if name not in describing and _compressible(variable)
    }
    if variable_axis is not None and all(axis is None for axis in coded.values()):
        dims = {dim: None for name in coded for dim in fields.variables[name].dims}
        raise InputError(
            f"variable_axis is {variable_axis!r}, but {fields.source} has no compressed variable "
            f"with that dimension; besides time they have {', '.join(dims) or 'none'}"
        )
    layout = Layout(fields.time_dim, fields.variables, fields.attrs, coded)
    if excess := layout.excess():
        raise InputError(f"{fields.source} has {excess}")
    return layout


def _compressible(variable: Variable) -> bool:
    """Measurements on a grid, as opposed to text, dates, categories and single numbers."""
    kind, size = variable.dtype.kind, variable.dtype.itemsize
    if kind not in "fiu" or size > 8 or not variable.nbytes or not variable.shape:
        return False
    if kind != "f" and size == 8 and conventions.fill_values(variable):
        return False  # no float holds both these integers and NaN
    labels = any(key in variable.attrs for key in _CATEGORIES)
    return not labels and not conventions.counts_dates(variable.attrs)


def _split_axis(name: str, variable: Variable, axis: int | str | None) -> int | None:
    if isinstance(axis, str):
        return variable.dims.index(axis) if axis in variable.dims else None
    if axis is not None and not -len(variable.shape) <= axis < len(variable.shape):
        raise InputError(f"variable_axis is {axis}, but {name} has the shape {variable.shape}")
    return None if axis is None else axis % len(variable.shape)


def exact_values(values: Array, name: str) -> NDArray[Any]:
    """A host copy of what is kept exactly."""
    values = to_host(values)
    if np.ma.is_masked(values):
        if values.dtype.kind not in "fc":
            raise InputError(f"{name} is kept exactly, and of such data only floats can be masked")
        values = np.ma.filled(values, np.nan)
    values = exact.fixed_width(np.array(values), name)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


class Match:
    """Reads `fields` in the terms of `layout`."""

    def __init__(self, layout: Layout, fields: Fields) -> None:
        self._layout, self._fields = layout, fields
        if odd := sorted(layout.variables.keys() ^ fields.variables.keys()):
            lacks = odd[0] in layout.variables
            hint = "; give time= always or never" if odd[0] == layout.time_dim else ""
            raise InputError(
                f"{fields.source} {'lacks' if lacks else 'has'} the variable {odd[0]}, which the "
                f"run {'has' if lacks else 'lacks'}{hint}"
            )
        for name, given in fields.variables.items():
            self._check(name, layout.variables[name], given)
        self.constant = {
            name: self._exact(name, fields.whole(name))
            for name, given in fields.variables.items()
            if given.time_axis is None
        }

    @property
    def changes_nothing(self) -> bool:
        """Whether `convert` has no masks or attributes to look at, and every variable varies."""
        owners = self._layout, self._fields
        variables = (variable for owner in owners for variable in owner.variables.values())
        return not any(v.attrs or v.masked or v.time_axis is None for v in variables)

    def changes(self, name: str, fixed: NDArray[Any]) -> bool:
        """Whether a variable that was `fixed` so far turns out to vary, as a moving mesh does."""
        if name in self.constant and _equal(fixed, self.constant[name]):
            return False
        if self._layout.variables[name].dims == (name,):
            source = self._fields.source
            raise InputError(f"{source} is on another grid than the run: {name} differs")
        return True

    def _check(self, name: str, ours: Variable, given: Variable) -> None:
        where = f"{name} in {self._fields.source}"
        if given.shape != ours.shape:
            raise InputError(f"{where} has the shape {given.shape}, but the run has {ours.shape}")
        if given.dims != ours.dims and sorted(given.dims) == sorted(ours.dims):
            raise InputError(f"{where} has the dimensions {given.dims}, not {ours.dims}")
        if conventions.packing(given) != conventions.packing(ours):
            if conventions.packing(ours) != (1, 0) or ours.dtype.kind != "f":
                raise InputError(
                    f"{where} has another scale_factor or add_offset than the run; "
                    "compress all the files in one command, which unpacks them"
                )
            given = conventions.decoded(given)
        units = [str(variable.attrs.get("units", "")) for variable in (given, ours)]
        if name in self._layout.coded:
            if all(units) and units[0] != units[1]:
                raise InputError(f"{where} is in {units[0]}, but the run is in {units[1]}")
            if given.time_axis is None:
                raise InputError(f"{where} has no dimension {self._fields.time_dim}")
            if not np.can_cast(given.dtype, ours.dtype):
                raise InputError(f"{where} is {given.dtype}, but the run holds {ours.dtype}")
        elif self._family(name, self._fields) != self._family(name, self._layout):
            raise InputError(
                f"{where} is of another kind ({given.dtype}) than the run's ({ours.dtype})"
            )

    @staticmethod
    def _family(name: str, owner: Fields | Layout) -> str:
        dtype = owner.variables[name].dtype
        if dtype.kind in "fiu" and conventions.clock(owner.variables, name):
            return "M"
        return next((kinds for kinds in ("biufc", "UO", "M", "m") if dtype.kind in kinds), "S")

    def convert(self, name: str, values: Array) -> Array:
        """Snapshots of a variable, with the run's packing, fill value and time units."""
        if name not in self._layout.coded:
            return self._exact(name, values)
        ours = self._layout.variables[name]
        if ours.masked:
            if ours.dtype.itemsize == 8 and np.ma.any(abs(to_host(values) / 2**53) >= 1):
                raise InputError(f"{name} is a masked array of integers beyond 2**53")
        elif np.ma.is_masked(values) and not (
            ours.dtype.kind == "f" or conventions.fill_values(ours)
        ):
            raise InputError(f"{name} is masked, but its first snapshot was a plain array")
        return self._restated(name, values)

    def _restated(self, name: str, values: Array) -> Array:
        ours, given = self._layout.variables[name], self._fields.variables[name]
        if not (ours.attrs or given.attrs):
            return values
        if conventions.packing(given) != conventions.packing(ours):
            return conventions.decode(given, to_host(values))
        fills, own = conventions.fill_values(ours), conventions.fill_values(given)
        if fills == own:
            return values
        values = to_host(values)
        if np.isin(values, [fill for fill in fills if fill not in own]).any():
            raise InputError(f"{name} in {self._fields.source} holds the run's fill value as data")
        if not (missing := np.isin(values, own)).any():
            return values
        if ours.dtype.kind != "f" and not fills:
            raise InputError(f"{name} in {self._fields.source} has a fill value; the run has none")
        return np.where(missing, fills[0] if fills else ours.dtype.type(np.nan), values)

    def _exact(self, name: str, values: Array) -> NDArray[Any]:
        values = exact_values(self._restated(name, values), name)
        if values.dtype.kind not in "fiuM":
            return values
        ours, given = (conventions.clock(o.variables, name) for o in (self._layout, self._fields))
        if ours == given:
            return values
        try:
            if given and ours and conventions.calendar(given) != conventions.calendar(ours):
                raise ValueError("the calendars differ")
            dates = conventions.to_dates(values, given)
            if not ours:
                return dates.astype("M8[ns]") if dates.dtype.kind == "O" else dates
            numbers = conventions.to_numbers(dates, ours)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{name} in {self._fields.source} cannot be put in the run's units: {error}"
            ) from None
        return conventions.narrowed(numbers, self._layout.variables[name].dtype)


def _equal(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return np.array_equal(one, other, equal_nan=one.dtype.kind in "fcMm")
