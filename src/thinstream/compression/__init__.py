"""Dense streams to a promised error: ST-HOSVD, its streaming form and the segment codec."""

from thinstream.compression.segments import (
    SEGMENT_MEMORY,
    EncodedSegment,
    SegmentEncoder,
    decode,
    decode_blocks,
)

__all__ = ["SEGMENT_MEMORY", "EncodedSegment", "SegmentEncoder", "decode", "decode_blocks"]
