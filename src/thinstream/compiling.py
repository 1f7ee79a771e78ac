"""The one decorator that compiles kernels.

Numba's cache does not notice a change in a kernel that is called from another file. After such an
edit, delete the callers' `__pycache__`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba import extending
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

# Everything in fastmath that lets sums vectorise, and nothing that assumes finite values.
_REORDER = {"reassoc", "contract", "nsz", "arcp"}


class _Cache(FunctionCache):
    """Loads compiled code without first importing the whole compiler, which takes half a second."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def kernel[Function: Callable[..., Any]](
    *, reorder: bool = False, inline: bool = False, inner: bool = False, allocates: bool = True
) -> Callable[[Function], Function]:
    """Compile on first call, release the GIL, and cache on disk where a folder is writable.

    `reorder` lets the compiler reassociate floating-point sums; `inline` suits small helpers.
    An `inner` kernel is for other kernels only: it has no entry from Python. Neither of those two
    `allocates`, which spares counting references to each array that is passed.
    """
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": _REORDER if reorder else False,
        "forceinline": inline,
        "_nrt": allocates and not (inline or inner),
        "no_cpython_wrapper": inner,
        "no_cfunc_wrapper": True,
    }

    def compile_lazily(function: Function) -> Function:
        dispatcher = numba.njit(**options)(function)
        if extending.is_jitted(dispatcher):  # not under NUMBA_DISABLE_JIT
            with suppress(RuntimeError):  # no writable cache folder
                dispatcher._cache = _Cache(function)  # type: ignore[attr-defined]
        return cast(Function, dispatcher)

    return compile_lazily


def unchecked(compiled: Any, *arguments: Any) -> Callable[..., Any]:
    """The kernel's code for arguments of just these types. A call skips the look at its types."""
    return cast(Callable[..., Any], compiled.compile(tuple(map(numba.typeof, arguments))))


def compiled_as[Function: Callable[..., Any]](
    compiled: Callable[..., Any],
) -> Callable[[Function], Function]:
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


def shared[Function: Callable[..., Any]](function: Function) -> Function:
    """Leave `function` as it is for Python, and let kernels call it too."""
    return cast(Function, extending.register_jitable(error_model="numpy")(function))
