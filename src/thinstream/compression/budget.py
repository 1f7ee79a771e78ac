"""What a segment's error may be, and what floating point takes out of that."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from thinstream.compression.moments import Moments
from thinstream.errors import InputError

# Bounds on the relative Frobenius error of a whole round trip. Constant data on the longest modes
# comes near them, since its roundings all fall alike; other data stays under a fifth.
SINGLE_NOISE = 5e-6
DOUBLE_NOISE = 5e-14


# Given a block's error at each step, its allowed error and its cells, returns what it may now have.
Balance = Callable[[Callable[[Any], Any], float, int], float]


def tolerance(tol: object) -> float:
    if isinstance(tol, Real) and 0 < float(tol) < 1:
        return float(tol)
    raise InputError(f"the tolerance tol must be a number above 0 and below 1, not {tol!r}")


def reference(relative_to: object) -> str:
    if relative_to not in ("spread", "norm"):
        raise InputError(f'relative_to must be "spread" or "norm", not {relative_to!r}')
    return str(relative_to)


def model_tolerance(tol: object) -> float:
    """A tolerance for a decomposition, which has no exact form to fall back on."""
    value = tolerance(tol)
    if value < 1e-12:
        raise InputError(f"tol={tol!r} is below what float64 can promise; the least is 1e-12")
    return value


class Promise(NamedTuple):
    """The bounds on one variable. All errors here are root mean squares in the data's units."""

    dtype: np.dtype[Any]
    tol: float
    relative_to: str
    max_error: float | None
    whole: bool  # decoded values are whole numbers
    grid: Moments | None = None  # of the whole grid, where only one block of it is coded here
    balance: Balance | None = None

    def allowed(self, moments: Moments) -> float:
        """Over the blocks of a grid, the squares of these sum to no more than the grid's."""
        own, wider = (
            m.std if self.relative_to == "spread" else m.rms()
            for m in (moments, self.grid or moments)
        )
        if self.grid:  # equal errors cost the fewest bytes, but shrinking spent by the block's own
            own = math.hypot(math.sqrt(0.1) * own, math.sqrt(0.9) * wider)
        return self.tol * own * (1 - 1e-5)  # the moments are rounded too

    def rounding(self, moments: Moments) -> float:
        """A bound on what rounding the decoded values to their type adds."""
        if self.dtype.kind != "f":
            return 0.5
        info = np.finfo(self.dtype)
        size = moments.rms() * float(info.eps) / 2 * (1 + self.tol)
        return size + (0.5 if self.whole else float(info.smallest_subnormal))

    def is_delicate(self, moments: Moments) -> bool:
        """Whether the error has to be measured on the rounded values, cell by cell."""
        return self.max_error is not None or self.rounding(moments) > 0.02 * self.allowed(moments)


def noise(moments: Moments, offset: float, single: bool, cells: int) -> float:
    """A bound on what arithmetic on `cells` values, masked ones included, adds to the error."""
    relative = SINGLE_NOISE if single else DOUBLE_NOISE
    return relative * moments.rms(offset) * math.sqrt(cells / max(moments.cells, 1))
