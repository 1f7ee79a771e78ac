"""Text that can be read two ways, such as 01/02/2024 or 1,234, is settled by evidence.

A value that fits only one reading is evidence for it. Nothing is guessed: where a column has no
evidence and the readings differ, the caller is asked.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Readings = NDArray[np.float64]  # (2, n): each value read both ways, NaN where a way does not fit


class Ambiguous(Exception):
    """The value at `index` has two readings. `question` says which, and how to choose."""

    def __init__(self, index: int, question: str) -> None:
        self.index, self.question = index, question


@dataclass
class Spelling:
    """What is known about how one column of one source writes its values."""

    dated: bool | None = None  # dates, as against numbers
    day_first: bool | None = None
    decimal_comma: bool | None = None


@dataclass
class Witnesses:
    """Where to look when the values at hand settle nothing, in this order."""

    source: Callable[[], Iterable[pa.Array]] = tuple  # the whole column
    earlier: Spelling = field(default_factory=Spelling)  # the column in the files before
    later: Callable[[], Iterable[pa.Array]] = tuple  # the column in the files after
    comma_is_likely: bool = False


def verdict(readings: Readings) -> bool | None:
    """Whether more values fit the second reading than the first, or None for a tie."""
    first, second = np.count_nonzero(~np.isnan(readings), axis=1)
    return None if first == second else bool(second > first)


def settle(
    readings: Readings,
    read: Callable[[pa.Array], Readings],
    witnesses: Witnesses,
    earlier: bool | None,
) -> bool | None:
    """The verdict of the values at hand, or if it is needed and they have none, of `witnesses`."""

    def first_verdict(columns: Iterable[pa.Array]) -> bool | None:
        verdicts = (verdict(read(column.unique())) for column in columns)
        return next((found for found in verdicts if found is not None), None)

    found = verdict(readings)
    if found is None and len(disputed(readings)):
        for ask in (
            lambda: first_verdict(witnesses.source()),
            lambda: earlier,
            lambda: first_verdict(witnesses.later()),
        ):
            if (found := ask()) is not None:
                break
    return found


def disputed(readings: Readings) -> NDArray[np.intp]:
    """The positions at which the choice of a reading matters."""
    first, second = readings
    return np.flatnonzero((first != second) & ~(np.isnan(first) & np.isnan(second)))
