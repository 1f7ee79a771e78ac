"""The one decorator that compiles kernels.

Numba's cache does not notice a change in a kernel that is called from another file, so kernels
that call each other share a file.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Everything in fastmath that lets sums vectorise, and nothing that assumes finite values.
_REORDER = {"reassoc", "contract", "nsz", "arcp"}


def kernel(*, reorder: bool = False, inline: bool = False) -> Callable[[Function], Function]:
    """Compile on first call, release the GIL, and cache on disk where a folder is writable.

    `reorder` lets the compiler reassociate floating-point sums; `inline` suits small helpers.
    """
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": _REORDER if reorder else False,
        "forceinline": inline,
        "_nrt": not inline,  # no reference counting, so an inlined helper cannot allocate
    }

    def compile_lazily(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(cache=True, **options)(function))
        except RuntimeError:  # no writable cache folder
            return cast(Function, numba.njit(**options)(function))

    return compile_lazily
