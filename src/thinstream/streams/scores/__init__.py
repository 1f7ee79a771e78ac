"""A stream's anomaly scores. Nothing is compiled, counted or saved until they are asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from thinstream.formats.buffers import to_arrow
from thinstream.formats.rows import Rows
from thinstream.formats.schema import Duration
from thinstream.streams.scores.alerts import Alert, Episodes

if TYPE_CHECKING:
    from thinstream.streams.scores.scorer import Scorer
    from thinstream.streams.stream import Stream

Sink = Callable[[NDArray[np.int64], NDArray[np.float32]], None]  # takes row numbers and scores


class Scores:
    """Once `wanted`, scores every row that the stream takes, and keeps the alerts."""

    def __init__(self) -> None:
        self.wanted = False
        self.sink: Sink | None = None
        self._scorer: Scorer | None = None
        self._primed: Scorer | None = None  # from the model as it is; asking changes no state
        self._episodes = Episodes()

    @property
    def kept(self) -> bool:
        """Whether rows have been scored as they came."""
        return self._scorer is not None

    @property
    def count(self) -> int:
        """How many events the counts have learned, those drawn from the model too."""
        return int(self._scorer.tally["rows"][0]) if self._scorer else 0

    def prepare(self, stream: Stream) -> None:
        """Call before the model takes rows, since counts that begin now start from the model."""
        if self.wanted:
            self._current(stream)

    def _current(self, stream: Stream) -> Scorer:
        if scorer := self._scorer or self._primed:
            return scorer
        from thinstream.streams.scores.keys import hash_labels
        from thinstream.streams.scores.priming import likely_events
        from thinstream.streams.scores.scorer import Scorer

        modes = _scored_modes(stream)
        scorer = Scorer(len(modes))
        if len(coords := likely_events(stream.model, stream.rows, bool(stream.schema.weight))):
            labels = np.empty((len(modes), len(coords)), np.uint64)
            for keys, mode in zip(labels, modes, strict=True):
                known = stream._sets[stream._set_of[mode]]
                by_id = np.zeros(
                    max(known.ids.max(initial=0), coords[:, mode].max()) + 1, np.uint64
                )
                by_id[known.ids] = hash_labels([known.at(np.arange(len(known)))])
                keys[:] = by_id[coords[:, mode]]
            scorer.learn(labels)
        self._primed = scorer
        return scorer

    def add(self, stream: Stream, rows: Rows) -> None:
        """Score and learn `rows`, which the stream has just taken."""
        if not self.wanted or not rows.size:
            return
        scorer = self._scorer = self._current(stream)
        self._primed = None
        numbers = rows.numbers("row")
        if numbers is None:
            numbers = np.arange(stream.rows - rows.size, stream.rows) + 1
        rows, order = _in_order(stream, rows, numbers)
        labels, numbers, before = _labels(stream, rows), numbers[order], scorer.tally["rows"][0]
        scores, reasons = scorer.learn(labels, rows.numbers("time"), rows.numbers("weight"))
        modes = _scored_modes(stream)
        self._episodes.add(rows, modes, labels, scores, reasons, numbers, int(before))
        if self.sink:
            self.sink(numbers, scores)

    def peek(self, stream: Stream, rows: Rows) -> NDArray[np.float64]:
        """The scores that `rows` would get if they came next."""
        self.wanted = True
        rows, order = _in_order(stream, rows, np.arange(rows.size))
        labels, scores = _labels(stream, rows), np.empty(rows.size)
        trial = self._current(stream).part(labels)
        scores[order] = trial.learn(labels, rows.numbers("time"), rows.numbers("weight"))[0]
        return scores

    def alerts(self, stream: Stream, since: int = 0) -> list[Alert]:
        """Those that began when `count` was `since`, or later."""
        modes = [stream.modes[m] for m in _scored_modes(stream)]
        return self._episodes.alerts(modes, stream.dated, since)

    def to_state(self) -> dict[str, Any] | None:
        if self._scorer is None:
            return None
        counts = {name: array.copy() for name, array in self._scorer.to_state().items()}
        return {"counts": counts, "episodes": self._episodes.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any] | None) -> Self:
        scores = cls()
        if state is not None:
            from thinstream.streams.scores.scorer import Scorer

            scores.wanted, scores._scorer = True, Scorer.from_state(state["counts"])
            scores._episodes = Episodes(state["episodes"])
        return scores


def _scored_modes(stream: Stream) -> list[int]:
    """A mode such as "when:1h" is left out: it is a clock, and no label of it ever comes back."""
    modes = stream.schema.parsed_modes
    return [m for m, mode in enumerate(modes) if not isinstance(mode.part, Duration)] or [0]


def _labels(stream: Stream, rows: Rows) -> NDArray[np.uint64]:
    from thinstream.streams.scores.keys import hash_labels

    return np.stack([hash_labels(rows.labels(mode)) for mode in _scored_modes(stream)])


def _in_order(stream: Stream, rows: Rows, numbers: NDArray[np.int64]) -> tuple[Rows, Any]:
    """A CP stream takes rows in any order, so there their times say which are earlier."""
    times = rows.numbers("time")
    if stream.slicer is None or times is None:
        return rows, slice(None)
    if (times[1:] >= times[:-1]).all() and (numbers[1:] > numbers[:-1]).all():
        return rows, slice(None)
    order = np.lexsort((numbers, times))
    return rows._replace(table=rows.table.take(to_arrow(order))), order
