"""Compressed runs: `Compressor` writes one as it is produced, and `open` reads parts of it."""

from thinstream.runs.compressor import Compressor
from thinstream.runs.reading import Run, RunVariable, open

__all__ = ["Compressor", "Run", "RunVariable", "open"]
