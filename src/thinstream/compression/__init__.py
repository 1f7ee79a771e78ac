"""Dense streams to a promised error: ST-HOSVD, its streaming form and the segment codec."""

from thinstream.compression.hosvd import st_hosvd
from thinstream.compression.moments import Moments
from thinstream.compression.segments import (
    SEGMENT_MEMORY,
    EncodedSegment,
    SegmentEncoder,
    decode,
    decode_blocks,
)
from thinstream.compression.streaming import StreamingHOSVD

__all__ = [
    "SEGMENT_MEMORY",
    "EncodedSegment",
    "Moments",
    "SegmentEncoder",
    "StreamingHOSVD",
    "decode",
    "decode_blocks",
    "st_hosvd",
]
