"""Reading on a thread of its own, while the caller loads its kernels and updates its model."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from thinstream.formats.rows import Rows

_AHEAD_BYTES = 16 << 20


class _Reader(threading.Thread):
    def __init__(self, parts: Iterable[Rows]) -> None:
        super().__init__(name="thinstream-reader", daemon=True)
        self.parts = parts
        self.ready: deque[tuple[Rows, int]] = deque()
        self.changed = threading.Condition()
        self.held_bytes = 0
        self.finished = False
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            for part in self.parts:
                size = part.table.get_total_buffer_size()
                with self.changed:
                    self.ready.append((part, size))
                    self.held_bytes += size
                    self.changed.notify()
                    self.changed.wait_for(lambda: self.finished or self.held_bytes < _AHEAD_BYTES)
                if self.finished:
                    break
        except BaseException as error:
            self.error = error
        self.finish()

    def finish(self) -> None:
        with self.changed:
            self.finished = True
            self.changed.notify()

    def __iter__(self) -> Iterator[Rows]:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.ready or self.finished)
                if not self.ready:
                    break
                part, size = self.ready.popleft()
                self.held_bytes -= size
                self.changed.notify()
            yield part
        if self.error is not None:
            raise self.error


@contextmanager
def reading_ahead(parts: Iterable[Rows]) -> Iterator[Iterable[Rows]]:
    """Start on `parts` at once. They, and any error among them, come out in their order."""
    reader = _Reader(parts)
    reader.start()
    try:
        yield reader
    finally:
        reader.finish()
        reader.join(timeout=2)  # it may be waiting on a pipe
