"""Arrays of any library that follows the array API standard, on the host or on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = Any  # the standard defines no static type
type Floats = NDArray[np.floating]
type Integers = NDArray[np.integer]


def namespace(array: Array) -> Any:
    """The array API functions for `array`."""
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def to_host(array: Array) -> NDArray[Any]:
    """`array` in NumPy, copied only if it is on another device."""
    if isinstance(array, np.ndarray):
        return array
    if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get"):
        return array.get()
    return np.from_dlpack(array, device="cpu")


def beside(like: Array, array: NDArray[Any]) -> Array:
    """The NumPy `array`, moved to the library and device of `like`."""
    return namespace(like).asarray(array, device=like.device)
