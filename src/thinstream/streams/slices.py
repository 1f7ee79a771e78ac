"""Events gathered into time slices, for a model that takes one slice at a time."""

import copy
from itertools import pairwise
from typing import Any

import numpy as np

from thinstream.algebra import Events
from thinstream.errors import InputError
from thinstream.formats.schema import Duration
from thinstream.formats.times import bin_labels
from thinstream.streams.audit import Audit, Cells, summed
from thinstream.streams.hashing import Numbers

LONGEST_GAP = 1_000_000  # empty slices in a row
_COMPACT_ROWS = 1 << 20

Slices = dict[int, list[Cells]]


class Slicer:
    """Holds the latest slice open, and `lateness` before it, since more of them may come."""

    def __init__(self, model: Any, order: int, step: Duration | None, lateness: int) -> None:
        self.model, self.order, self.step, self.lateness = model, order, step, lateness
        self.next: int | None = None  # the number of the first slice that the model lacks
        self.open: Slices = {}
        self.audit: Audit | None = None
        self.error: list[Any] | None = None  # what the audit found, until the model changes
        self._before: tuple[Any, Slices] | None = None  # the model and `open` at a provisional end
        self._compact_at = _COMPACT_ROWS

    @property
    def first_open(self) -> int | None:
        """The earliest slice that can still take rows, or None if any can."""
        model = self._before[0] if self._before else self.model
        if self.next is None or (not len(model) and self.lateness):
            return None
        return self.next - (len(self.model) - len(model))

    def add(self, coords: Numbers, values: Any, slices: Numbers | None, dated: bool) -> None:
        """Take events in any order, all or none of them. Without `slices` they make one slice."""
        values = np.ones(len(coords)) if values is None else values
        if slices is None:
            self.model.update(self._events([(coords, values)]))
            return
        if (slices[1:] < slices[:-1]).any():
            order = np.argsort(slices, kind="stable")
            coords, values, slices = coords[order], values[order], slices[order]
        model, waiting = self._before or (self.model, self.open)
        groups = {number: list(parts) for number, parts in waiting.items()}
        end = max([int(slices[-1]), *groups]) - self.lateness
        bounds = [0, *(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(slices)]
        for low, high in pairwise(bounds):
            number, part = int(slices[low]), (coords[low:high], values[low:high])
            if number >= end:  # a copy lets go of the rest of the batch
                part = (part[0].copy(), part[1].copy())
            groups.setdefault(number, []).append(part)
        start = min(groups) if self.first_open is None else self.first_open
        self._check(start, sorted(groups), dated)
        self._close(model, range(start, end), groups, dated)
        self._compact()

    def flush(self, dated: bool, provisional: bool = False) -> None:
        """Close the open slices. If `provisional`, more rows take the model back to before this."""
        if self.open and self.next is not None:
            before = (copy.deepcopy(self.model), self.open) if provisional else None
            self._close(self.model, range(self.next, max(self.open) + 1), self.open, dated)
            self._before = before
        elif not provisional:
            self._before = None

    def _compact(self) -> None:
        rows = sum(len(values) for each in self.open.values() for _, values in each)
        if rows >= self._compact_at or sum(map(len, self.open.values())) > len(self.open) + 1000:
            self.open = {n: [summed(*self._joined(each))] for n, each in self.open.items()}
            cells = sum(len(each[0][1]) for each in self.open.values())
            self._compact_at = max(_COMPACT_ROWS, 2 * cells)

    def open_ids(self, mode: int) -> Numbers:
        return self._joined([part for each in self.open.values() for part in each])[0][:, mode]

    def _check(self, start: int, numbers: list[int], dated: bool) -> None:
        if numbers[0] < start:
            late, earliest = self.names([numbers[0], start], dated)
            raise InputError(
                f"the slice {late} is closed; this stream takes rows from {earliest} on"
            )
        for before, after in pairwise([start, *numbers]):
            if after - before > LONGEST_GAP:
                earlier, later = self.names([before, after], dated)
                raise InputError(
                    f"{after - before - 1:,} empty slices lie between {earlier} and {later}, and "
                    f"the limit is {LONGEST_GAP:,}; correct that time or make the slices longer"
                )

    def _close(self, model: Any, numbers: range, groups: Slices, dated: bool) -> None:
        """Go on from `model`, which is the stream's own or an earlier state of it."""
        # The model refuses a slice whole, but it cannot take back the slices before it.
        if len(numbers) > 1 or model is not self.model:
            model = copy.deepcopy(model)
        taken, number = [], numbers.start
        try:
            for number in numbers:
                model.update(events := self._events(groups.get(number, [])))
                taken += [(len(model) - 1, events)] if len(events) else []
        except InputError as error:
            raise InputError(f"the slice {self.names([number], dated)[0]}: {error}") from None
        if self.audit:
            self.audit.record(len(model) - len(numbers), taken)
        self.model.__dict__ = model.__dict__
        self.next = max(numbers.start, numbers.stop)
        self.open = {n: parts for n, parts in groups.items() if n >= self.next}
        self._before = self.error = None

    def _events(self, parts: list[Cells]) -> Events:
        coords, values = self._joined(parts)
        if self.model.loss.binary:  # events without values count once, however often they repeat
            return Events(coords if values.all() else coords[values != 0])
        return Events(coords, values)

    def _joined(self, parts: list[Cells]) -> Cells:
        if len(parts) == 1:
            return parts[0]
        coords, values = zip(
            (np.empty((0, self.order), np.int64), np.empty(0)), *parts, strict=True
        )
        return np.concatenate(coords), np.concatenate(values)

    def names(self, numbers: Any, dated: bool) -> list[str]:
        """When each of these slices begins."""
        return bin_labels(np.asarray(numbers), self.step or Duration(1, False), dated)

    def to_state(self) -> dict[str, Any]:
        model, waiting = self._before or (None, self.open)
        return {
            "next": self.next,
            "before": model,
            "open": [[number, *self._joined(parts)] for number, parts in waiting.items()],
            "room": self._compact_at,
            "error": self.error,
            "audit": self.audit and self.audit.to_state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.next, self._compact_at, self.error = state["next"], state["room"], state["error"]
        self.open = {int(number): [(coords, values)] for number, coords, values in state["open"]}
        if state["before"] is not None:
            self._before, self.open = (state["before"], self.open), {}
        self.audit = state["audit"] and Audit.from_state(state["audit"])
