"""Events gathered into time slices, for a model that takes one slice at a time."""

import copy
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra import Events
from thinstream.errors import InputError
from thinstream.formats.schema import Duration
from thinstream.formats.times import bin_labels
from thinstream.streams.hashing import Numbers

LONGEST_GAP = 1_000_000  # empty slices in a row
_COMPACT_ROWS = 1 << 20

Cells = tuple[Numbers, NDArray[np.float64]]  # (n, order) ids and their values


class Slicer:
    """Holds the latest slice open until a later one begins, since more of it may come."""

    def __init__(self, model: Any, order: int, step: Duration | None) -> None:
        self.model, self.order, self.step = model, order, step
        self.next: int | None = None  # the number of the first slice that the model lacks
        self.open: list[Cells] = []  # of slice `next`
        self.on_slice: Callable[[int, Events], None] | None = None
        self._open_rows = 0
        self._compact_at = _COMPACT_ROWS

    def add(self, coords: Numbers, values: Any, slices: Numbers | None, dated: bool) -> None:
        """Take events in any order, all or none of them. Without `slices` they make one slice."""
        values = np.ones(len(coords)) if values is None else values
        if slices is None:
            self.model.update(self._events([(coords, values)]))
            return
        if (slices[1:] < slices[:-1]).any():
            order = np.argsort(slices, kind="stable")
            coords, values, slices = coords[order], values[order], slices[order]
        bounds = [0, *(np.flatnonzero(np.diff(slices)) + 1).tolist(), len(slices)]
        groups = {
            int(slices[start]): [(coords[start:stop], values[start:stop])]
            for start, stop in pairwise(bounds)
        }
        first, last = int(slices[0]), int(slices[-1])
        start = first if self.next is None else self.next
        self._check(start, list(groups), dated)
        # A copy lets go of the rest of the batch.
        latest = [(part.copy(), weights.copy()) for part, weights in groups[last]]
        if last > start:
            groups[start] = self.open + groups.get(start, [])
            self._close(range(start, last), groups, dated)
        self.next = last
        self.open += latest
        self._open_rows += len(latest[0][0])
        if self._open_rows >= self._compact_at:
            self.open = [summed(*self._joined(self.open))]
            self._open_rows = len(self.open[0][0])
            self._compact_at = max(_COMPACT_ROWS, 2 * self._open_rows)

    def flush(self, dated: bool) -> None:
        """Close the open slice."""
        if self.open and self.next is not None:
            self._close(range(self.next, self.next + 1), {self.next: self.open}, dated)
            self.next += 1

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

    def _close(self, numbers: range, groups: dict[int, list[Cells]], dated: bool) -> None:
        # The model refuses a slice whole, but it cannot take back the slices before it.
        before = copy.deepcopy(self.model) if len(numbers) > 1 else None
        number = numbers[0]
        try:
            for number in numbers:
                self.model.update(events := self._events(groups.get(number, [])))
                if self.on_slice:
                    self.on_slice(len(self.model) - 1, events)
        except BaseException as error:
            if before is not None:
                self.model.__dict__ = before.__dict__
            if isinstance(error, InputError):
                raise InputError(f"the slice {self.names([number], dated)[0]}: {error}") from None
            raise
        self.open, self._open_rows, self._compact_at = [], 0, _COMPACT_ROWS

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
        coords, values = self._joined(self.open)
        return {"next": self.next, "coords": coords, "values": values, "room": self._compact_at}

    def restore(self, state: dict[str, Any]) -> None:
        self.next, self._compact_at = state["next"], state["room"]
        self._open_rows = len(state["values"])
        self.open = [(state["coords"], state["values"])] if self._open_rows else []


def summed(coords: Numbers, values: NDArray[np.float64]) -> Cells:
    """Each cell once, so that a long slice takes the memory of its cells and not of its rows."""
    sizes = [int(ids.max()) + 1 for ids in coords.T]
    fits = math.prod(sizes) < 2**63
    keys = np.ravel_multi_index(tuple(coords.T), sizes)[np.newaxis] if fits else coords.T
    order = np.argsort(keys[0]) if fits else np.lexsort(keys)
    starts = np.flatnonzero(np.append(True, np.diff(keys.take(order, axis=1)).any(axis=0)))
    return coords.take(order[starts], axis=0), np.add.reduceat(values[order], starts)
