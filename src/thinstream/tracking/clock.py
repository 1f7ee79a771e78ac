"""The scale on which every rule stores values: inflated by `2 ** exponent(t)`.

That makes decay free: a new event weighs more, instead of all old ones less.
"""

from typing import Any

from thinstream.algebra.arrays import Array
from thinstream.compiling import kernel

FIELDS = [("now", "f8"), ("origin", "f8"), ("rate", "f8"), ("shift", "f8")]  # of a rule's tally


@kernel(inline=True)
def exponent(tally: Any, time: float) -> float:
    return tally.shift + (time - tally.origin) * tally.rate if tally.rate else tally.shift


@kernel(allocates=False)
def exponent_at(tallies: Array, time: float) -> float:
    """For Python, from which an array reaches a kernel sooner than its one record."""
    return exponent(tallies[0], time)


@kernel(inline=True)
def unit(tallies: Array) -> float:
    """What a stored 1 is worth now."""
    return 2.0 ** min(-exponent(tallies[0], tallies[0].now), 1000.0)
