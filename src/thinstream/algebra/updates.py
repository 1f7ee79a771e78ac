"""The changes that a model takes: sparse events and low-rank products."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thinstream.algebra.arrays import Floats
from thinstream.errors import InputError

_INT64 = np.dtype(np.int64)


def as_coords(coords: ArrayLike) -> NDArray[np.int64]:
    """`coords` as an (n, order) int64 array in C order. An empty list has order 0."""
    try:
        array = np.asarray(coords, order="C")
    except ValueError:
        raise InputError("coords must have the same number of ids in every row") from None
    if array.dtype is _INT64 and array.ndim == 2:
        return array
    if array.shape == (0,):
        return np.empty((0, 0), np.int64)
    if array.ndim != 2:
        raise InputError(f"coords must have shape (n, order), not {array.shape}")
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"coords must be integer ids, not {array.dtype}; Stream takes labels")
    return array.astype(np.int64)


def as_floats(name: str, values: ArrayLike) -> Floats:
    """`values` in C order: float32 stays, and any other real type becomes float64."""
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill or drop them")
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be a rectangular array of numbers") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be real numbers, not {array.dtype}")
    return np.asarray(array, np.float32 if array.dtype == np.float32 else np.float64, order="C")


def require_finite(name: str, array: NDArray[Any]) -> None:
    """Refuse NaN and infinity, naming the first place that holds one."""
    finite = np.isfinite(array)
    if not finite.all():
        place = np.unravel_index(finite.argmin(), array.shape)
        found = "NaN" if np.isnan(array[place]) else "infinite"
        raise InputError(f"{name}[{', '.join(map(str, place))}] is {found}; it must be finite")


def require_ids(coords: NDArray[np.int64], order: int) -> None:
    """Refuse coordinates of another order, and negative ids."""
    if len(coords) and coords.shape[1] != order:
        raise InputError(f"coords has order {coords.shape[1]}, but the model has order {order}")
    if coords.size and coords.min() < 0:
        row, mode = np.argwhere(coords < 0)[0]
        raise InputError(f"coords[{row}, {mode}] is a negative id: {coords[row, mode]}")


def _per_event(name: str, values: ArrayLike, count: int) -> Floats:
    array = as_floats(name, values)
    if array.ndim == 0:
        return np.full(count, array)
    if array.shape != (count,):
        raise InputError(f"{name} has shape {array.shape}, but there are {count} events")
    return array


class Events:
    """Sparse additions: `values[e]` is added to the cell `coords[e]` at `times[e]`.

    `coords` is (n, order) integer ids from 0. Values default to 1, and times to one tick an
    event; one number serves all events. The arrays are not copied, and never written to.
    """

    __slots__ = ("coords", "times", "values")

    def __init__(
        self, coords: ArrayLike, values: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> None:
        self.coords = as_coords(coords)
        self.values = None if values is None else _per_event("values", values, len(self))
        self.times = None
        if times is not None:
            self.times = _per_event("times", times, len(self)).astype(np.float64, copy=False)

    @classmethod
    def from_sparse(cls, array: Any, time: float | None = None) -> Events:
        """The stored entries of a SciPy sparse array, all at `time`."""
        coo = array.tocoo()
        return cls(np.column_stack(coo.coords), coo.data, time)

    def check(self, order: int) -> None:
        """Refuse the wrong order, a negative id, NaN or infinity, by name."""
        require_ids(self.coords, order)
        for name, array in (("values", self.values), ("times", self.times)):
            if array is not None:
                require_finite(name, array)

    def __len__(self) -> int:
        return len(self.coords)

    def __repr__(self) -> str:
        return f"<Events: {len(self):,} of order {self.coords.shape[1]}>"


class Outer:
    """A low-rank addition: `Outer(X, Y)` is X @ Y.T, and more factors give a higher order.

    Each factor is (mode size, r), or a vector for r = 1.
    """

    __slots__ = ("factors",)

    def __init__(self, *factors: ArrayLike) -> None:
        self.factors: list[Floats] = []
        for mode, factor in enumerate(factors):
            name = f"Outer's factor {mode}"
            array = as_floats(name, factor.toarray() if hasattr(factor, "toarray") else factor)
            if array.ndim not in (1, 2):
                raise InputError(f"{name} must be a vector or a matrix, not {array.shape}")
            require_finite(name, array)
            self.factors.append(array[:, np.newaxis] if array.ndim == 1 else array)
        columns = [factor.shape[1] for factor in self.factors]
        if len(columns) < 2 or len(set(columns)) > 1:
            raise InputError(
                f"Outer needs two or more factors with equal numbers of columns, not {columns}"
            )

    def __repr__(self) -> str:
        shape = tuple(len(factor) for factor in self.factors)
        return f"<Outer: shape {shape}, rank {self.factors[0].shape[1]}>"
