"""Noticing a pattern that the model has no component for, and freeing one for it.

Small updates follow a pattern that drifts. A pattern that arrives is different: every component
absorbs a little of it, and the model settles in a poor local minimum. So a lasting rise in misfit
has the latest slices fitted afresh, and the best components of the old and new fits are kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy as np

from thinstream.algebra.arrays import Floats
from thinstream.gcp.factors import Factors, column_norms, eliminate, product, unit_columns

REVIEWED = 12  # slices held after an alarm
TESTED = 3  # of these, the last ones judge a fit of the others
_PRESENT = 10.0  # how much more the held slices count than earlier ones


@dataclass
class Watch:
    """The usual misfit of a slice, and the misfits since an alarm. `at_once` forces one review."""

    at_once: bool = False
    count: int = 0
    level: float = 0.0
    spread: float = 0.0
    misfits: list[float] = field(default_factory=list)

    def alarmed(self, misfit: float) -> bool:
        """Note a slice's misfit, and say whether the slice should be held."""
        if self.misfits or self.at_once or (self.count and self._excess(misfit) > 1.5):
            self.misfits.append(float(misfit))
            return True
        self._learn(misfit)
        return False

    def confirmed(self) -> bool:
        return self.at_once or self._excess(median(self.misfits)) > 1

    def beaten(self, rival: Sequence[float]) -> bool:
        """Whether these misfits, of the latest slices, are clearly below the model's own."""
        return fmean(rival) < fmean(self.misfits[-len(rival) :]) - max(0.05, self.spread / 2)

    def settle(self) -> None:
        """End the alarm, and take what it saw as usual."""
        for misfit in self.misfits:
            self._learn(misfit)
        self.at_once, self.misfits = False, []

    def _excess(self, misfit: float) -> float:
        doubt = 0.5 / self.count  # a few slices say little about the spread
        return (misfit - self.level) / (max(2 * self.spread, 0.1) + doubt)

    def _learn(self, misfit: float) -> None:
        share = 1 / min(self.count + 1, 30)
        if self.count:
            self.spread += share * (abs(misfit - self.level) - self.spread)
        self.level += share * (misfit - self.level)
        self.count += 1


def has_dead(factors: Factors) -> bool:
    weights = product([column_norms(factor) for factor in factors])
    return bool(weights.min() <= 1e-9 * weights.max())


def best_of_both(old: Factors, new: Factors, nonnegative: bool) -> tuple[Factors, Floats, Floats]:
    """The half of two models' components that best reproduces the slices of both.

    Return their factors without time, and the matrices that turn each model's temporal rows into
    rows for them. An old component that stays keeps its column. One that goes leaves its past to
    those that resemble it, so a new pattern has a past near zero.
    """
    rank = old[0].shape[1]
    pooled, weights = unit_columns(list(map(np.hstack, zip(old[:-1], new[:-1], strict=True))))
    rows = np.zeros((len(old[-1]) + len(new[-1]), 2 * rank))
    rows[: len(old[-1]), :rank] = old[-1] / np.sqrt(max(len(old[-1]), 1))
    rows[len(old[-1]) :, rank:] = new[-1] * np.sqrt(_PRESENT / len(new[-1]))
    kept, mapping = eliminate(pooled, rows * weights, rank, nonnegative)
    columns = np.arange(rank)
    columns[~kept[:rank]] = rank + np.flatnonzero(kept[rank:])
    mapping = mapping[:, columns] * weights[:, np.newaxis]
    return [factor.take(columns, axis=1) for factor in pooled], mapping[:rank], mapping[rank:]
