"""What the scorer keeps.

A *subject* is an event's cell or one of its labels. Each has a record of counts in four windows,
which are measured in events and decay exponentially, and a total, which is what it has learned.
Numba compiles these constants into `kernels`, and does not notice when they change.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Records = NDArray[Any]

BRIEF, SHORT, LONG = 50.0, 300.0, 3000.0
PROBATION, LEAST_PROBATION, MOST_PROBATION = 0.25, 1000.0, 1e6  # as a share of the stream's age
MEMORY = 2e7
RANK = 16
FLOOD, NOVELTY, WEIGHT, RATE, PAIRING = range(5)


def _fields(**kinds: str) -> list[tuple[str, str]]:
    return [(name, kind) for kind, names in kinds.items() for name in names.split()]


# `*_novel` sums the events' novelty. `recent*` and `pending` are the parts of `total*` that lie in
# the long window and in probation. A label has `cells` and `factor`, and a cell `misfit`.
RECORD = np.dtype(
    [
        *_fields(
            u8="key",
            f8="last clock total total_novel pending probation",
            f4="brief short long short_novel long_novel recent recent_novel "
            "mean variance cells misfit",
        ),
        ("factor", "f4", RANK),
    ],
)
TALLY = np.dtype(
    [
        *_fields(
            i8="records",
            f8="rows cells clock total pending brief short long probation time gap rate "
            "usual_rate timed weighed log_scale mean new_variance old_variance "
            "weight_bar burst_bar streak",
        ),
        ("strengths", "f8", RANK),
    ]
)
MOMENTS = np.dtype(_fields(f8="count mean variance"))
# Why an event has its score. `subject` is 0 for the cell, or has bit m for the label in mode m.
REASON = np.dtype(_fields(f4="seen expected", u4="kind subject"))
