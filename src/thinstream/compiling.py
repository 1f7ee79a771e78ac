"""The one decorator that compiles kernels.

Numba's cache does not notice a change in a kernel that is called from another file, so kernels
that call each other share a file.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import extending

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


def compiled_as(compiled: Callable[..., Any]) -> Callable[[Function], Function]:
    """Where a kernel calls the decorated function, run `compiled`, whose parameters are the same.

    An algorithm written on such functions, and marked `shared`, runs both inside a kernel, with no
    overhead, and from Python, where they may use threads or a GPU.
    """

    def register(function: Function) -> Function:
        def choose(*arguments: Any) -> Any:
            return lambda *arguments: compiled(*arguments)

        extending.overload(function, strict=False)(choose)
        return function

    return register


def shared(function: Function) -> Function:
    """Leave `function` as it is for Python, and let kernels call it too."""
    return cast(Function, extending.register_jitable(error_model="numpy")(function))
