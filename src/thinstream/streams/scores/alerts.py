"""High scores, gathered into a few alerts that each have a reason."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.formats.rows import Rows
from thinstream.formats.schema import mode_name, shortened
from thinstream.formats.times import time_text
from thinstream.streams.scores.layout import SHORT

THRESHOLD, ODD_SLICE = 6.0, 4.0
KINDS = ("flood", "novelty", "weight", "rate", "pairing")  # as the kernel numbers them

_KEPT = 128
_PAUSE = 3000  # rows without a high score that end an episode
_NEAR = 400  # rows between episodes that may belong together


class Alert(NamedTuple):
    """`rows` unusual rows from `first_row` to `last_row`. The other fields describe the worst.

    `labels` names those at fault in each mode. Rows are numbered from 1.
    """

    score: float
    kind: str
    labels: dict[str, list[str]]
    seen: float
    expected: float
    reason: str
    rows: int
    first_row: int
    last_row: int
    time: str | None


@dataclass
class Episode:
    """High scores of one kind that are blamed on one subject, and the event with the highest."""

    key: int
    start: int  # `start` and `stop` count scored events; in a CP stream, rows come in another order
    stop: int
    rows: int
    first_row: int
    last_row: int
    score: float
    kind: int
    subject: int
    seen: float
    expected: float
    labels: list[str]
    time: float | None


class Episodes:
    """The worst episodes so far."""

    def __init__(self, state: Sequence[dict[str, Any]] = ()) -> None:
        self.kept = [Episode(**fields) for fields in state]

    def to_state(self) -> list[dict[str, Any]]:
        return [asdict(episode) for episode in self.kept]

    def add(
        self,
        rows: Rows,
        modes: list[int],
        labels: NDArray[np.uint64],
        scores: NDArray[np.float32],
        reasons: NDArray[Any],
        numbers: NDArray[np.int64],
        before: int,
    ) -> None:
        """Take the scores of `rows`, which have these `numbers` and follow `before` events."""
        hot = np.flatnonzero(scores > THRESHOLD)
        hot = hot[before + hot >= SHORT]  # the first rows have no past to stand out from
        if not len(hot):
            return
        kinds, subjects = reasons["kind"][hot], reasons["subject"][hot]
        keys = np.zeros(len(hot), np.uint64)
        for mode, hashes in enumerate(labels):
            blamed = ((subjects == 0) | (subjects >> mode & 1 > 0)) & (kinds != KINDS.index("rate"))
            keys += hashes.take(hot) * blamed * np.uint64(2 * mode + 3)
        keys += kinds
        order = np.argsort(keys, kind="stable")
        hot, keys = hot[order], keys[order]
        starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (np.diff(hot) > _PAUSE)))
        stops, peaks = np.append(starts[1:], len(hot)), np.maximum.reduceat(scores[hot], starts)
        alive = {each.key: each for each in self.kept if each.stop + _PAUSE >= before}
        wanted = np.isin(keys[starts], np.array(list(alive), np.uint64))
        wanted[np.argsort(-peaks, kind="stable")[:_KEPT]] = True
        times = rows.numbers("time")
        for start, stop in zip(starts[wanted], stops[wanted], strict=True):
            members = hot[start:stop]
            worst = int(members[np.argmax(scores[members])])
            seen, expected, kind, subject = reasons[worst].tolist()
            steps = before + int(members[0]), before + int(members[-1])
            span = len(members), int(numbers[members].min()), int(numbers[members].max())
            peak = float(scores[worst]), kind, subject, seen, expected
            new = Episode(
                int(keys[start]),
                *steps,
                *span,
                *peak,
                [str(rows.table[str(mode)][worst].as_py()) for mode in modes],
                None if times is None else float(times[worst]),
            )
            old = alive.pop(new.key, None)
            if old and new.start - old.stop <= _PAUSE:
                vars(old).update(vars(_joined(old, new)))
            else:
                self.kept.append(new)
        # Those that may yet grow are kept beside the worst.
        self.kept.sort(key=lambda episode: -episode.score)
        growing = [each for each in self.kept[_KEPT:] if each.stop + _NEAR > before + len(scores)]
        self.kept[_KEPT:] = growing[:_KEPT]

    def alerts(self, modes: Sequence[str], dated: bool, since: int) -> list[Alert]:
        """The worst first. Episodes that are close together and share a label make one alert."""
        groups: list[list[Episode]] = []
        for episode in (each for each in self.kept if each.stop + _NEAR >= since):
            near = [group for group in groups if any(_related(episode, each) for each in group)]
            groups = [group for group in groups if not any(group is other for other in near)]
            groups.append([*(each for group in near for each in group), episode])
        groups = [group for group in groups if min(each.start for each in group) >= since]
        return sorted((_alert(group, modes, dated) for group in groups), key=lambda a: -a.score)


def _joined(one: Episode, other: Episode) -> Episode:
    return replace(
        other if other.score > one.score else one,
        start=min(one.start, other.start),
        stop=max(one.stop, other.stop),
        rows=one.rows + other.rows,
        first_row=min(one.first_row, other.first_row),
        last_row=max(one.last_row, other.last_row),
    )


def _blamed(episode: Episode) -> list[int]:
    if KINDS[episode.kind] == "rate":
        return []
    return [
        m for m in range(len(episode.labels)) if not episode.subject or episode.subject >> m & 1
    ]


def _related(one: Episode, other: Episode) -> bool:
    if max(one.start, other.start) - min(one.stop, other.stop) > _NEAR:
        return False
    same = {mode for mode, label in enumerate(one.labels) if label == other.labels[mode]}
    if one.kind == other.kind and not one.subject and not other.subject:
        return len(same) >= len(one.labels) - 1 and (bool(same) or KINDS[one.kind] == "rate")
    return any(blamed and same.issuperset(blamed) for blamed in map(_blamed, (one, other)))


def _alert(group: list[Episode], modes: Sequence[str], dated: bool) -> Alert:
    group = sorted(group, key=lambda episode: -episode.score)
    whole = group[0]
    for episode in group[1:]:
        whole = _joined(whole, episode)
    labels: dict[str, list[str]] = {}
    for mode, name in enumerate(modes):
        if found := [each.labels[mode] for each in group if mode in _blamed(each)]:
            labels[name] = list(dict.fromkeys(found))
    who = ", ".join(
        f"{mode_name(modes[mode])} = {shortened(whole.labels[mode])}" for mode in _blamed(whole)
    )
    who += " each" * (whole.subject.bit_count() > 1)
    kind, seen, expected = KINDS[whole.kind], figure_text(whole.seen), figure_text(whole.expected)
    reason = {
        "flood": f"{who} had {seen} of the last 300 rows, expected {expected}",
        "novelty": f"{who} had {seen} of the last 300 rows with strangers, expected {expected}",
        "weight": f"{who} had a weight of {seen}, expected about {expected}",
        "rate": f"{seen} rows came in a time that usually has {expected}",
        "pairing": f"{who} had {seen} of the last 300 rows together, expected {expected}",
    }[kind]
    time = None if whole.time is None else time_text(whole.time, dated)
    counts = whole.rows, whole.first_row, whole.last_row
    return Alert(whole.score, kind, labels, whole.seen, whole.expected, reason, *counts, time)


def extent(alert: Mapping[str, Any]) -> str:
    """Where an alert, given as a dict, lies and whom else it involves."""
    text = f"row {alert['first_row']:,}"
    if alert["rows"] > 1:
        text = f"{alert['rows']:,} rows from {text} to {alert['last_row']:,}"
    if alert["time"]:
        text += f", worst at {alert['time']}" if alert["rows"] > 1 else f" at {alert['time']}"
    for mode, labels in alert["labels"].items():
        if len(labels) > 1:
            more = f" and {len(labels) - 5} more" if len(labels) > 5 else ""
            text += f"; {mode_name(mode)} = {', '.join(map(shortened, labels[:5]))}{more}"
    return text


def odd_slices(scores: Any, names: Sequence[str], most: int) -> str:
    """The worst slices that are unusual, with their scores."""
    worst = np.argsort(-np.asarray(scores), kind="stable")[:most]
    return ", ".join(f"{names[k]} ({scores[k]:.1f})" for k in worst if scores[k] > ODD_SLICE)


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if 10 <= abs(value) < 1e12 else f"{value:.2g}"
