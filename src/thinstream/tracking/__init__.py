"""SVD and Tucker models under sparse, dense and low-rank updates."""

from thinstream.tracking.batch import hooi, hosvd
from thinstream.tracking.svd import StreamingSVD
from thinstream.tracking.tucker import StreamingTucker

__all__ = ["StreamingSVD", "StreamingTucker", "hooi", "hosvd"]
