"""The counts behind the scores, in bounded memory."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.streams.scores import kernels, layout
from thinstream.streams.scores.keys import subject_keys
from thinstream.streams.scores.layout import Keys, Records

MOST_RECORDS = 1 << 20
_SEGMENT = 1 << 14  # rows; records are dropped only at its multiples, whatever the batches are
_SMALL = ("tally", "usual", "norms")
_NONE = np.empty(0)


class Scorer:
    """Scores events whose labels are hashed. The result does not depend on how they are batched."""

    def __init__(self, order: int) -> None:
        self.tally = np.zeros(1, layout.TALLY)
        self.tally["strengths"], self.tally["weight_bar"], self.tally["burst_bar"] = 20, 8, 2
        self.usual = np.full((order + 1, 3), 100.0)
        self.norms = np.zeros((order + 1, 2), layout.MOMENTS)
        self.norms["variance"] = 0.5
        self._hold(np.empty(0, layout.RECORD))

    @property
    def records(self) -> Records:
        return self._records[: self.tally["records"][0]]

    def _hold(self, records: Records, extra: int = 0) -> None:
        """Keep these records, with room for `extra` more."""
        size = 1 << (len(records) + extra).bit_length()
        self._records = np.zeros(size, layout.RECORD)
        self._records[: len(records)], self.tally["records"] = records, len(records)
        self._index = np.full(2 * size, -1, np.int32)
        kernels.find(self._index, self._records, records["key"].copy(), True)

    def learn(
        self, labels: Keys, times: Any = None, weights: Any = None
    ) -> tuple[NDArray[np.float32], Records]:
        """Score and learn the events with these (order, n) labels. Return scores and reasons."""
        order, count = labels.shape
        scores, reasons = np.empty(count, np.float32), np.empty(count, layout.REASON)
        scratch = np.empty(order + 1, np.uint32), np.empty((order + 1, 2)), np.empty(layout.RANK)
        start = 0
        while start < count:
            done = int(self.tally["rows"][0]) % _SEGMENT
            if not done and len(self.records) + _SEGMENT * (order + 1) >= MOST_RECORDS:
                self._drop()
            part = slice(start, start := min(start + _SEGMENT - done, count))
            keys = subject_keys(np.ascontiguousarray(labels[:, part]))
            if len(self.records) + (most := len(keys) * (order + 1)) > len(self._records):
                self._hold(self.records, most)
            when, values = (_NONE if x is None else x[part].astype(float) for x in (times, weights))
            state = self._index, self._records, self.tally, self.usual, self.norms
            kernels.score(*state, keys, when, values, scores[part], reasons[part], *scratch)
        return scores, reasons

    def _drop(self) -> None:
        """Keep the half of the records that are likeliest to be met again."""
        records = self.records
        wait = (self.tally["rows"] - records["last"] + 1) / (records["total"] + 1)
        self._hold(records[wait < np.median(wait)], MOST_RECORDS // 2 - 1 - len(records) // 2)

    def part(self, labels: Keys) -> Self:
        """A copy that knows only what bears on these events, at a cost in proportion to them."""
        found = kernels.find(self._index, self._records, subject_keys(labels).ravel(), False)
        return self.from_state(self.to_state(np.unique(found[found >= 0])))

    def to_state(self, chosen: Any = slice(None)) -> dict[str, Any]:
        return {"records": self.records[chosen]} | {name: getattr(self, name) for name in _SMALL}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        scorer = cls(len(state["usual"]) - 1)
        for name in _SMALL:
            getattr(scorer, name)[:] = state[name]
        scorer._hold(state["records"])
        return scorer
