"""The ranks that a Tucker model can have."""

import math
from collections.abc import Sequence

import numpy as np

from thinstream import settings
from thinstream.errors import InputError
from thinstream.tracking.layout import MAX_ORDER

MAX_RANK = 2000


def as_ranks(ranks: Sequence[int]) -> tuple[int, ...]:
    if np.ndim(ranks) != 1 or not 2 <= len(ranks) <= MAX_ORDER:
        raise InputError(f"ranks must have a number for each of 2 to {MAX_ORDER} modes: {ranks!r}")
    checked = tuple(settings.whole_number("rank", rank, 1, MAX_RANK) for rank in ranks)
    largest = max(checked)
    if largest > (others := math.prod(checked) // largest):
        raise InputError(
            f"no tensor has the ranks {checked}: {largest} is above {others}, "
            "the product of the others"
        )
    return checked
