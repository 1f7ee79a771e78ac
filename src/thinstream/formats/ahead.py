"""Reading on a thread of its own, while the caller loads its kernels and updates its model."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from thinstream.formats.events import EventFiles
from thinstream.formats.parts import Part, Pause

_AHEAD_BYTES = 32 << 20
_BEAT = 0.25  # seconds


class _Reader(threading.Thread):
    def __init__(self, parts: Iterable[Part | Pause]) -> None:
        super().__init__(name="thinstream-reader", daemon=True)
        self.parts = parts
        self.ready: deque[tuple[Part | Pause, int]] = deque()
        self.changed = threading.Condition()
        self.held_bytes = 0
        self.finished = False
        self._last_pause: Pause | None = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            for part in self.parts:
                size = 0 if isinstance(part, Pause) else part.nbytes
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

    def __iter__(self) -> Iterator[Part | Pause | None]:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.ready or self.finished, _BEAT)
                if self.finished and not self.ready:
                    break
                part, size = self.ready.popleft() if self.ready else (None, 0)
                self.held_bytes -= size
                self.changed.notify()
                # A model that is slower than its feed catches up in larger batches.
                stale = isinstance(part, Pause) and any(part is other for other, _ in self.ready)
            if not stale or part is not self._last_pause:
                self._last_pause = part if isinstance(part, Pause) else self._last_pause
                yield part
        if self.error is not None:
            raise self.error


@contextmanager
def reading_ahead(files: EventFiles) -> Iterator[Iterable[Part | Pause | None]]:
    """Start at once. Parts and any error come out in order, with None while nothing is ready."""
    reader = _Reader(files)
    reader.start()
    try:
        yield reader
    finally:
        files.stop.set()
        reader.finish()
        reader.join(timeout=2)  # it may be waiting on a pipe
