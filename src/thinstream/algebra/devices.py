"""The `device=` setting, and kernels for a CUDA GPU, which CuPy compiles at their first call."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from thinstream.algebra.arrays import Array
from thinstream.errors import InputError


def library(device: str) -> Any:
    """NumPy for "cpu" and CuPy for "cuda"."""
    if device == "cpu":
        return np
    if device != "cuda":
        raise InputError(f"device must be 'cpu' or 'cuda', not {device!r}")
    try:
        import cupy
    except ImportError:
        raise InputError(
            "device 'cuda' needs CuPy: install the extra cuda12 or cuda13, to match your driver"
        ) from None
    if not cupy.is_available():
        raise InputError("device 'cuda' was asked for, but CuPy finds no GPU")
    return cupy


def is_cupy(array: Array) -> bool:
    return type(array).__module__.startswith("cupy")


@cache
def cuda_kernel(inputs: str, outputs: str, body: str, preamble: str = "") -> Callable[..., Array]:
    """A `cupy.ElementwiseKernel`. Products and sums are not fused, so it rounds as NumPy does."""
    import cupy

    return cupy.ElementwiseKernel(
        inputs, outputs, body, preamble=preamble, options=("--fmad=false",)
    )
