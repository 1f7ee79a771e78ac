"""The plain arrays that the paper's rules share with their kernels.

With k the largest rank and w the padded width k + group:

    table   (places, 2)        open-addressed (key, slot); a key is id x MAX_ORDER + mode
    slots   (slots, 2)         the key and the epoch of each factor row
    rows    (slots, k)         U0, for all modes
    turns   (order, epochs, k, w)
    frames  (order, 2 k + group, w)
    cores   (3, core)          flat, with room for rank + group indices in each mode
    work    (6, w, w)
    spill   (order + 1, BUCKETS)   summed norms of discards, by the id in each mode and by cell

`bases` explains turns and frames. Values are stored on the `clock`'s scale.
"""

import numpy as np

from thinstream.tracking import clock

BUCKETS = 4096
ROUNDING = 3e-14  # what one update may get wrong, relative to the model's norm

TALLY = np.dtype(
    [
        # Settings
        ("method", "i8"),
        ("group", "i8"),
        ("c", "f8"),  # 0 unless columns are sparsified
        ("most_slots", "i8"),
        *clock.FIELDS,
        # The ledger
        ("discarded", "f8"),  # the summed norms of all discards
        ("diffuse", "f8"),  # the same, without the parts that went to buckets
        ("rounding", "f8"),
        ("squares", "f8"),  # the summed squared norms of the updates
        ("signed", "i8"),  # whether any value was ever negative
        ("orthogonal", "i8"),  # whether A - model is orthogonal to the model
        # Upkeep
        ("slots", "i8"),
        ("due", "i8"),  # updates until the next repair
        ("leeway", "f8"),  # how far the core may move before its axes are checked
        # Within one batch
        ("done", "i8"),
        ("tick", "f8"),
        ("peak", "f8"),
        ("peak_time", "f8"),
    ]
)
SCALED = ("discarded", "diffuse", "rounding", "leeway")
SAVED = (*SCALED, "now", "origin", "shift", "squares", "signed", "orthogonal", "due")

# Methods
BRAND = 0
BUG = 1
CLASSICAL = 2

# Columns of `modes`, which has a row per mode
SIZE = 0  # the largest id, plus 1
RANK = 1
LIVE = 2  # columns of the factor
WIDTH = 3  # columns of the extended factor, during an update
KEPT = 4  # columns after it
SPAN = 5  # the core's room in this mode
BEFORE = 6  # the product of the earlier modes' spans
AFTER = 7  # and of the later modes'
COUNT = 8  # ids that have a row
EPOCH = 9

# Rows of `cores`
CORE = 0
DISCARD = 1
SPARE = 2

# Matrices of `work`; 1 and 2 are scratch
GRAM = 0
VECTORS = 3
PER_MODE = 4
CUTS = 5

# Rows of `work[VECTORS]`; 0 and 1 are scratch
WEIGHTS = 2
OVERLAPS = 3

# What `absorb` returns; `done` events were taken
DONE = 0
INVALID = 1
FULL = 2  # the tables need room
RESCALE = 3  # the value `peak` at `peak_time` is out of the stored range
REPAIR = 4  # the factors need to be made orthonormal again, or to shed rows
SPARSIFY = 5
