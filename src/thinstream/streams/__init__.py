"""Labelled events: `Stream` gives labels their ids, keeps the clock, and feeds a model."""

from thinstream.streams.stream import Stream

__all__ = ["Stream"]
