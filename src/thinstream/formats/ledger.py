"""Which rows of which files a model has been given, so that a resumed run takes each row once.

A table is known by its first rows and not by its name, since logs are renamed and compressed.
Rows count whether good or bad.
"""

import os
import zlib
from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, Self

from thinstream.errors import InputError
from thinstream.formats.chunks import Chunk, Chunks
from thinstream.formats.sources import Source

HEAD_ROWS = 16
_ADVICE = "restore it, give only rows that are new, or start again without --resume"


class Sample(NamedTuple):
    """Enough of a row to know it again."""

    row: int
    length: int
    checksum: int

    @classmethod
    def of(cls, row: int, text: str) -> Self:
        return cls(row, len(text), zlib.crc32(text.encode()))


class Entry(NamedTuple):
    """What has been taken of one table."""

    number: int  # in the ledger
    name: str
    taken: int = 0
    head: tuple[int, ...] = ()  # checksums of the first rows
    anchor: Sample | None = None  # the last row taken, or one soon before it
    modified: int = 0  # its file's time, in nanoseconds
    size: int | None = None  # of its file, once that has been read to its end
    # Rows are sorted for a StreamingCP. Until all are in the model, this is a row and a slice:
    # from that row on, only rows before that slice have been taken.
    unfinished: tuple[int, int] | None = None

    def after(self, chunk: Chunk, start: int) -> Entry:
        """With `chunk` taken, whose first row is number `start`."""
        last = chunk.size - 1
        anchor = Sample.of(start + last, chunk.row_text(last)) if chunk.size else self.anchor
        return self._replace(taken=start + chunk.size, anchor=anchor)


class Unseen(NamedTuple):
    """Rows that the ledger lacks, or None at the end of a file, and the entry after them.

    Rows that come with an unfinished entry were read before, and some of them taken.
    """

    chunk: Chunk | None
    entry: Entry


class Ledger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.bad_rows = 0
        self.notes: dict[str, Any] = {}  # what else a resumed run needs, as plain values

    @property
    def rows(self) -> int:
        return sum(entry.taken for entry in self.entries)

    def record(self, entry: Entry) -> None:
        if entry.anchor is None and entry.number < len(self.entries):
            entry = entry._replace(anchor=self.entries[entry.number].anchor)
        self.entries[entry.number : entry.number + 1] = [entry]

    @classmethod
    def joined(cls, ledgers: Iterable[Ledger]) -> Ledger:
        """That of a model merged from others."""
        whole = cls()
        for ledger in ledgers:
            whole.bad_rows += ledger.bad_rows
            for entry in ledger.entries:
                whole.record(entry._replace(number=len(whole.entries)))
        return whole

    def to_state(self) -> dict[str, Any]:
        entries = [entry[1:] for entry in self.entries]
        return {"entries": entries, "bad_rows": self.bad_rows, "notes": self.notes}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        ledger = cls()
        ledger.bad_rows, ledger.notes = int(state["bad_rows"]), dict(state["notes"])
        for name, taken, head, anchor, modified, size, unfinished in state["entries"]:
            entry = Entry(len(ledger.entries), str(name), int(taken), tuple(map(int, head)))
            ledger.record(
                entry._replace(
                    anchor=anchor and Sample(*map(int, anchor)),
                    modified=int(modified),
                    size=size,
                    unfinished=unfinished and (int(unfinished[0]), int(unfinished[1])),
                )
            )
        return ledger


class Recogniser:
    """Runs ahead of a ledger, and passes on the rows of each table that it has not seen."""

    def __init__(self, ledger: Ledger, resume: bool) -> None:
        self.entries = list(ledger.entries)
        self.claimed = set() if resume else set(range(len(self.entries)))  # by a table of this run
        self.remarks: list[str] = []
        self.matches = 0

    def last_named(self, path: str) -> Entry | None:
        name = os.path.realpath(path)
        return next((entry for entry in reversed(self.entries) if entry.name == name), None)

    def unseen(self, source: Source, chunks: Chunks, among: str) -> Iterator[Unseen | None]:
        """`among` says which entries the table may have: "unclaimed", "none", "any", or "known",
        which is "any" and also leaves out a table that has none."""
        given = source.input
        name = source.name if given.pipe else os.path.realpath(given.path)
        name += "" if given.pipe else source.name.removeprefix(given.name)
        stamp = (given.status.st_mtime_ns, None if given.pipe else given.status.st_size)
        candidates = [
            entry
            for entry in (self.entries if among != "none" else ())
            if among != "unclaimed" or entry.number not in self.claimed
        ]
        for entry in candidates if not (given.pipe or given.follow) else ():
            if (entry.name, entry.modified, entry.size, entry.unfinished) == (name, *stamp, None):
                self._claim(entry)
                return
        held: list[Chunk] = []
        head: list[int] = []
        for chunk in chunks if candidates else ():
            if chunk is None:
                yield None
                continue
            held.append(chunk)
            head += _head(chunk, len(head))
            candidates = [entry for entry in candidates if _may_be(entry, name, head)]
            if all(min(entry.taken, HEAD_ROWS) <= len(head) for entry in candidates):
                break
        else:  # it ended sooner than they did, which is no new table only under the same name
            short = [entry for entry in candidates if min(entry.taken, HEAD_ROWS) > len(head)]
            if not head or given.pipe or given.follow or all(entry.name != name for entry in short):
                candidates = [entry for entry in candidates if entry not in short]
        old = max(candidates, key=lambda entry: (entry.name == name, entry.taken), default=None)
        if old is None and among == "known":
            return
        if old:
            self._claim(old)
            if old.name != name or given.pipe:
                self.remarks.append(
                    f"the first {old.taken:,} rows of {source.name} are in the model already, "
                    f"from {old.name}"
                )
        fresh = Entry(old.number if old else -1, name, modified=stamp[0])
        last = yield from self._after(old, fresh, chain(held, chunks), source.name)
        if last.taken and not (given.pipe or given.follow):
            yield self._noted(Unseen(None, last._replace(size=stamp[1])))

    def _after(
        self, old: Entry | None, entry: Entry, chunks: Chunks, shown: str
    ) -> Generator[Unseen | None, None, Entry]:
        taken = old.taken if old else 0
        whole = old.unfinished[0] if old and old.unfinished else taken
        for chunk in chunks:
            if chunk is None:
                yield None
                continue
            start, count = entry.taken, chunk.size
            if old and old.anchor and start <= old.anchor.row < start + count:
                self._compare(old, old.anchor, chunk.row_text(old.anchor.row - start), shown)
            if entry.number < 0 and count:
                entry = entry._replace(number=len(self.entries))
                self.claimed.add(entry.number)
            entry = entry._replace(head=(*entry.head, *_head(chunk, len(entry.head))))
            entry = entry.after(chunk, start)
            if old and whole < min(taken, start + count) and start < taken:
                again = chunk.split(taken - start)[0].split(whole - start)[1]
                yield Unseen(again, old)
            if start + count > max(start, taken):
                yield self._noted(Unseen(chunk.split(taken - start)[1], entry))
        if old and entry.taken < taken:
            raise InputError(
                f"{shown} begins as {old.name} did, but has {entry.taken:,} rows where the model "
                f"took {taken:,}; {_ADVICE}"
            )
        return entry

    def _compare(self, old: Entry, anchor: Sample, text: str, shown: str) -> None:
        if Sample.of(anchor.row, text[: anchor.length]) != anchor:
            raise InputError(
                f"{shown} begins as {old.name} did, but differs by its row {anchor.row + 1:,}, "
                f"which the model has taken; {_ADVICE}"
            )
        if len(text) > anchor.length:
            self.remarks.append(
                f"row {anchor.row + 1:,} of {shown} was half written when it was taken, and counts "
                "as it was then; --follow waits for whole lines"
            )

    def _claim(self, entry: Entry) -> None:
        self.claimed.add(entry.number)
        self.matches += 1

    def _noted(self, unseen: Unseen) -> Unseen:
        self.entries[unseen.entry.number : unseen.entry.number + 1] = [unseen.entry]
        return unseen


def _head(chunk: Chunk, known: int) -> list[int]:
    rows = range(min(HEAD_ROWS - known, chunk.size))
    return [Sample.of(row, chunk.row_text(row)).checksum for row in rows]


def _may_be(entry: Entry, name: str, head: list[int]) -> bool:
    count = min(entry.taken, len(head), len(entry.head))
    if entry.name == name and 1 < entry.taken == count:  # that row may have been half written
        count -= 1
    if not entry.taken or list(entry.head[:count]) != head[:count]:
        return False
    if entry.name != name and entry.taken < HEAD_ROWS and os.path.isfile(entry.name):
        # A few rows may agree by chance, and the file that they came from is still there.
        return os.stat(entry.name).st_mtime_ns != entry.modified
    return True
