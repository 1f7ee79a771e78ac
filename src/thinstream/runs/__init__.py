"""Compressed runs: `Compressor` writes one as it is produced, and `open` reads parts of it."""

from typing import TYPE_CHECKING, Any

from thinstream.runs.reading import Run, RunVariable, open

if TYPE_CHECKING:
    from thinstream.runs.compressor import Compressor

__all__ = ["Compressor", "Run", "RunVariable", "open"]


def __getattr__(name: str) -> Any:
    """The codec loads on first use, since describing a run needs none of it."""
    if name != "Compressor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from thinstream.runs.compressor import Compressor

    return Compressor
