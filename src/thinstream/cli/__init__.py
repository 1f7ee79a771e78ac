"""The `thinstream` command: arguments and printing only."""

from thinstream.cli.app import main

__all__ = ["main"]
