"""The `device=` setting: which array library does the heavy work."""

from typing import Any

import numpy as np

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
            "device='cuda' needs CuPy: install the extra cuda12 or cuda13, to match your driver"
        ) from None
    if not cupy.is_available():
        raise InputError("device='cuda' was asked for, but CuPy finds no GPU")
    return cupy
