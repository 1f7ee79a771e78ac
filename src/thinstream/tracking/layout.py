"""The plain arrays that the default rule shares with its kernels.

Each id that holds data has a *slot*, numbered from 0 in its mode, so memory follows the ids in
use and not the largest one. Values are stored on the `clock`'s scale.
"""

import numpy as np

from thinstream.tracking import clock

MAX_ORDER = 8
MAX_ID = 2**56 - 1  # an id and its mode share one 64-bit key
MAX_VALUE = 1e200
MAX_LEVEL = 100.0  # stored norms stay within 2 ** +-MAX_LEVEL, so their fourth powers are finite

TALLY = np.dtype(
    [
        *clock.FIELDS,
        # As the last refresh left them
        ("norm2", "f8"),  # ||A||^2
        ("gross2", "f8"),  # the summed squares of its parts, which rounding is relative to
        ("error2", "f8"),  # ||A||^2 - ||C||^2
        # Since then
        ("growth2", "f8"),  # the change in ||cells||^2
        ("moved2", "f8"),  # ||d cells||^2
        ("gained2", "f8"),  # the change in ||C||^2 through cells
        ("inside2", "f8"),  # ||d C||^2, likewise
        ("dense_inside", "f8"),  # summed norms of dense updates within the model's subspaces
        ("dense_outside", "f8"),  # and outside them
        ("cells", "i8"),
        ("ids", "i8"),
        ("refreshes", "i8"),
        ("has_dense", "i8"),
        ("signed", "i8"),  # whether any value was ever negative
        # What `absorb` says of its last call
        ("done", "i8"),
        ("latest", "f8"),
        ("peak", "f8"),
    ]
)

# Columns of `modes`, which has a row per mode
SIZE = 0  # the largest id, plus 1
SLOTS = 1  # slots in use
FITTED = 2  # slots with a row in the basis; later ones have zero rows
OFFSET = 3  # where the basis starts in `rows`
STRIDE = 4  # its padded width
RANK = 5
SPAN = 6  # the columns that the cores have: a matrix's spare ones too, or else padding

# Rows of `weights`, which has a column per cell
VALUE = 0
MOVED = 1  # since the last refresh
PENDING = 2  # within one call, so that repeats of a cell reach the core once

# Rows of `cores`; each is a flat core
BASE = 0  # at the last refresh, plus dense updates
DELTA = 1  # through cells since
CURRENT = 2  # their sum
ANCHOR = 3  # when the weakest singular values were last computed
MASK = 4  # 1 within the ranks; only DELTA has anything beyond them
SCRATCH = 5  # the last

# `spectra[mode, row, j - 1]`
SPARE = 0  # T_j: the norm of the j largest singular values outside the model
WEAKEST = 1  # S_j: the norm of the j smallest inside it

# What `absorb` and `staleness` return
FRESH = 0
DOUBTFUL = 1  # stale, unless the weakest singular values have held up
STALE = 2
FULL = 3  # a table needs room; `done` events were taken
RESCALE = 4  # the stored scale is out of range; no event was taken
INVALID = 5  # no event was taken
