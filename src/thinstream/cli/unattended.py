"""What lets a run go on by itself: one writer, checkpoints, status lines and signals."""

import errno
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from thinstream import persistence
from thinstream.archive.log import lock
from thinstream.cli.options import Running
from thinstream.cli.printing import say_json, warn
from thinstream.errors import InputError
from thinstream.formats.schema import Duration

if TYPE_CHECKING:
    from thinstream.streams import Stream
    from thinstream.streams.feeding import Feeder

CHECKPOINT_SECONDS = 60


@contextmanager
def sole_writer(output: Path) -> Iterator[None]:
    """Find out now whether `output` can be written, and keep other runs from it meanwhile."""
    if output.exists() and not output.is_file():
        raise InputError(f"cannot save to {output}, which is no ordinary file")
    target = output.resolve()
    if not os.access(target.parent, os.W_OK) or not target.parent.is_dir():
        code = errno.EACCES if target.parent.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(output))
    # Each save replaces the output, so the lock is on a file of its own.
    path = target.with_name(f".{target.name[:200]}.lock")
    while True:
        with path.open("ab") as file:
            lock(file, output)
            if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                continue  # the run before has just removed it
            try:
                _remove_half_written(target)
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return


def _remove_half_written(target: Path) -> None:
    """What a kill during a save left behind."""
    form = re.compile(rf"\.{re.escape(target.name)}(\.partial)?\.[0-9a-f]{{12}}\.tmp(\.[^.]*)?")
    with suppress(OSError):
        for name in filter(form.fullmatch, os.listdir(target.parent)):
            target.with_name(name).unlink()


@contextmanager
def catching_signals(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Yield a list that gets the first SIGINT or SIGTERM. A second SIGINT ends the run at once."""
    caught: list[int] = []

    def handle(number: int, frame: object) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not caught:
            caught.append(number)
            stop()

    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Checkpoints:
    """Saves a run that has not ended. Without --resume, it spares an earlier model at -o."""

    def __init__(self, running: Running) -> None:
        self.output, self.resume = running.output, running.resume
        self.every = _seconds("--checkpoint-every", running.checkpoint_every) or CHECKPOINT_SECONDS
        self.rows: int | None = None  # in the last checkpoint
        self._spared = bool(self.output and self.output.exists() and not running.resume)
        self._due, self._commits = time.monotonic() + self.every, 0
        self._wrote_partial = False

    def tick(self, feeder: Feeder) -> None:
        if time.monotonic() >= self._due and feeder.commits > self._commits and feeder.settled:
            try:
                self._save(feeder, self._spared and not feeder.files.live)
            except OSError as error:  # the model in memory may be all that there is of a pipe
                warn(f"warning: no checkpoint in {error.filename}: {error.strerror}")
            self._due = time.monotonic() + self.every

    def interrupted(self, feeder: Feeder) -> str:
        """Save, and return the end of a message."""
        return self._kept(feeder, self._spared) if feeder.settled else ""

    def failed(self, feeder: Feeder) -> str:
        if feeder.settled and feeder.commits and feeder.stream.rows:
            return self._kept(feeder, not self.resume)
        return ""

    def finish(self, stream: Stream) -> None:
        if self.output:
            persistence.save(stream, self.output)
            if self._wrote_partial:
                self._partial.unlink(missing_ok=True)

    @property
    def _partial(self) -> Path:
        return Path(f"{self.output}.partial")

    def _kept(self, feeder: Feeder, partial: bool) -> str:
        if self.output is None:
            return ""
        rows = f"{feeder.stream.rows:,} row{'s' * (feeder.stream.rows != 1)}"
        try:
            with suppress(InputError):  # a slice that the model refuses stays open
                if feeder.stream.slicer:
                    feeder.stream.refresh()
            self._save(feeder, partial)
        except OSError as error:
            return f"; saving the {rows} so far failed too: {error.strerror}"
        if partial:
            advice = f"to go on from there, rename it {self.output} and give --resume"
            return f"; {self._partial} has the {rows} so far ({advice})"
        return f"; {self.output} has the {rows} so far, and --resume goes on from there"

    def _save(self, feeder: Feeder, partial: bool) -> None:
        if self.output:
            persistence.save(feeder.stream, self._partial if partial else self.output)
            self.rows, self._commits = feeder.stream.rows, feeder.commits
            self._wrote_partial |= partial


class Status:
    """A line of JSON on standard error at a set interval."""

    def __init__(self, every: str | None) -> None:
        self.every = _seconds("--status-every", every)
        self._last, self._rows = time.monotonic(), -1
        self._due = self._last + (self.every or math.inf)

    def tick(self, stream: Stream, checkpoint_rows: int | None) -> None:
        now, model = time.monotonic(), stream.model
        self._rows = stream.rows if self._rows < 0 else self._rows
        if now < self._due or self.every is None:
            return
        line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "rows": stream.rows,
            "bad_rows": stream.ledger.bad_rows,
            "rows_per_second": (stream.rows - self._rows) / (now - self._last),
            "shape": stream.shape,
            "checkpoint_rows": checkpoint_rows,
        }
        if stream.slicer:
            line["slices"] = len(model)
        else:
            line |= {"now": model.now, "relative_error": model.error}
        with suppress(OSError):  # a watcher that has gone is no reason to stop
            say_json(line, sys.stderr)
        self._last, self._rows, self._due = now, stream.rows, max(self._due + self.every, now)


def _seconds(name: str, length: str | None) -> float | None:
    return None if length is None else Duration.parse(name, length).length
