"""Generalized CP: of a stream of time slices, and of a whole tensor."""

from thinstream.gcp.losses import Loss
from thinstream.gcp.options import Adam
from thinstream.gcp.static import cp_als, static_gcp
from thinstream.gcp.streaming import StreamingCP

__all__ = ["Adam", "Loss", "StreamingCP", "cp_als", "static_gcp"]
