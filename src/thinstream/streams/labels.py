"""The labels of one mode, and their ids."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.buffers import spelled, text_from_parts, text_parts, to_arrow, to_numpy
from thinstream.streams.hashing import Numbers, find_or_add

MOST_LABELS = 1 << 30
_SEED = np.uint64(int.from_bytes(os.urandom(8)))  # no id depends on it


class Mark(NamedTuple):
    """A moment to return to."""

    entries: int
    integers: bool


class Labels:
    """A label is its text, so 7 and "7" are one label, and "007" is another.

    Labels are stored as entries, in their order of arrival. `_ids` is a permutation: entry e has
    the id `_ids[e]`, and past the last entry the free ids wait in ascending order.
    """

    _count: int
    _text: NDArray[np.uint8]

    def __init__(self) -> None:
        self.integers = True  # every column so far held integers, so labels go out as integers
        self._rebuild(np.zeros(1, np.int64), np.empty(0, np.uint8), np.empty(0, np.int64))

    def __len__(self) -> int:
        return self._count

    @property
    def ids(self) -> Numbers:
        """The id of each entry."""
        return self._ids[: self._count]

    def entries(self, chunks: Sequence[pa.Array], add: bool) -> Numbers:
        """The entry of every row. A new label gets one if `add`, and is -1 otherwise."""
        out = np.empty(sum(map(len, chunks)), np.int64)
        start = 0
        for chunk in filter(len, chunks):
            if add and self.integers:
                self.integers = pa.types.is_integer(getattr(chunk.type, "value_type", chunk.type))
            text, positions = spelled(chunk)
            self._find(*text_parts(text), positions, out[start : start + len(chunk)], add)
            start += len(chunk)
        return out

    def _find(
        self,
        offsets: Numbers,
        data: NDArray[np.uint8],
        positions: NDArray[np.int32] | None,
        out: Numbers,
        add: bool,
    ) -> None:
        if positions is None:
            positions = np.arange(len(out), dtype=np.int32)
            positions.flags.writeable = False  # as Arrow's are, so that one kernel serves both
        known, row = np.full(len(offsets) - 1, -2), 0
        while True:
            table = self._slots, self._ends, self._text, self._count, _SEED
            row, self._count = find_or_add(*table, offsets, data, positions, known, out, row, add)
            if row == len(out):
                return
            if self._count == len(self._ids):
                self._rebuild(self._ends, self._text, self.ids)
            else:
                longest = np.diff(offsets).max()
                self._text = np.resize(self._text, 2 * len(self._text) + longest)

    def _rebuild(self, ends: Numbers, text: NDArray[np.uint8], ids: Numbers) -> None:
        """Start anew from these entries, with room for more."""
        if len(ids) >= MOST_LABELS:
            raise InputError(f"a mode can have at most {MOST_LABELS:,} labels")
        room = 1 << max(len(ids), int(ids.max(initial=0)), 255).bit_length()
        free = np.ones(room, np.bool_)
        free[ids] = False
        self._ids = np.concatenate([ids, np.flatnonzero(free)])
        self._slots = np.zeros(2 * room, np.uint64)
        self._ends = np.zeros(room + 1, np.int64)
        self._text = np.empty(2 * int(ends[len(ids)]) + 4096, np.uint8)
        self._count = 0
        if len(ids):
            parts = text_parts(text_from_parts(ends[: len(ids) + 1], text))
            self._find(*parts, None, np.empty(len(ids), np.int64), add=True)

    def mark(self) -> Mark:
        return Mark(self._count, self.integers)

    def undo(self, mark: Mark) -> None:
        """Forget the labels that arrived after `mark`."""
        self.integers = mark.integers
        if self._count > mark.entries:
            self._rebuild(self._ends, self._text, self._ids[: mark.entries])

    def sort_new(self, mark: Mark, entries: Numbers, slices: Numbers) -> None:
        """Deal the ids of the labels after `mark` by first slice and then by text.

        The order of the rows within a slice then has no bearing on the ids.
        """
        if self._count - mark.entries < 2:
            return
        new = entries >= mark.entries
        first = np.full(self._count - mark.entries, np.iinfo(np.int64).max)
        np.minimum.at(first, entries[new] - mark.entries, slices[new])
        keys = pa.Table.from_arrays([to_arrow(first), self._all()[mark.entries :]], ["at", "text"])
        order = to_numpy(pc.sort_indices(keys, [("at", "ascending"), ("text", "ascending")]))
        ids = self.ids[mark.entries :]
        ids[order] = ids.copy()

    def forget(self, doomed: NDArray[np.bool_]) -> None:
        """Free the ids of the entries that `doomed` marks."""
        self._rebuild(*text_parts(self._all().filter(to_arrow(~doomed))), self.ids[~doomed])

    def at(self, entries: Numbers) -> pa.Array:
        """The labels of these entries."""
        labels = self._all().take(to_arrow(entries))
        if self.integers:
            for kind in (pa.int64(), pa.uint64()):
                try:
                    return labels.cast(kind)
                except pa.ArrowInvalid:
                    continue
        return labels

    def lookalike(self) -> str | None:
        """A label that differs from another one only by no-break spaces."""
        odd = self._all().filter(pc.match_substring(self._all(), "\xa0"))
        twins = self.entries([pc.replace_substring(odd, "\xa0", " ")], add=False) >= 0
        return odd[int(twins.argmax())].as_py() if twins.any() else None

    def _all(self) -> pa.Array:
        return text_from_parts(self._ends[: self._count + 1], self._text)

    def to_state(self) -> dict[str, Any]:
        ends = self._ends[: self._count + 1]
        return {
            "text": self._text[: ends[-1]].copy(),
            "ends": ends.copy(),
            "ids": self.ids.copy(),
            "integers": self.integers,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Labels:
        ends, ids = (np.ascontiguousarray(state[name], np.int64) for name in ("ends", "ids"))
        text = np.ascontiguousarray(state["text"], np.uint8)
        text_from_parts(ends, text).validate(full=True)  # the kernel trusts these offsets
        if len(ends) != len(ids) + 1 or not ((ids >= 0) & (ids < MOST_LABELS)).all():
            raise ValueError("the labels and their ids do not match")
        labels = cls()
        labels.integers = bool(state["integers"])
        labels._rebuild(ends, text, ids)
        if len(labels) != len(ids) or len(labels._ids) + 1 != len(labels._ends):
            raise ValueError("a label or an id occurs twice")
        return labels

    def __reduce__(self) -> tuple[Any, ...]:
        """The slots hold only under this process's seed."""
        return Labels.from_state, (self.to_state(),)
