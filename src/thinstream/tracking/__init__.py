"""SVD and Tucker models under sparse, dense and low-rank updates."""

from thinstream.tracking.svd import StreamingSVD

__all__ = ["StreamingSVD"]
