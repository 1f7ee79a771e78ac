"""`--scores`: the file of scores, and the alerts in a summary."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from thinstream.cli.printing import say, say_table
from thinstream.formats.buffers import to_arrow
from thinstream.streams.scores.alerts import ODD_SLICE, extent

_HEADER = b"row,score\n"
_BLOCK = 1 << 18  # rows
_SHOWN = 5
_PLAIN = csv.WriteOptions(include_header=False, batch_size=1 << 14)


@contextmanager
def scores_file(path: Path, stream: Any, files: Any) -> Iterator[Callable[[], None]]:
    """Write a line for each row of `files` that `stream` takes. A bad row has the score 0.

    A CP stream takes rows sorted by slice. Call what this yields once they come in order again.
    """
    with ExitStack() as stack:
        written = _keep_lines(path, files.skipped) if files.skipped and path.is_file() else None
        file = stack.enter_context(open(path, "wb" if written is None else "ab"))
        if written is None:
            file.write(_HEADER)
        lines = _Lines(file, stack, files.skipped if written is None else written)
        stream.scores.wanted, stream.scores.sink = True, lines.take
        lines.patient = stream.slicer is not None
        try:
            yield lambda: lines.finish(files.rows_read)
        finally:
            stream.scores.sink = None
            lines.finish(files.rows_read)


def _keep_lines(path: Path, most: int) -> int | None:
    """Cut an earlier run's file after the row `most`. Return its last row, if it has any."""
    last, end = None, len(_HEADER)
    with open(path, "rb+") as file:
        if file.readline() != _HEADER:
            return None
        while block := file.readlines(1 << 20):
            whole = [line for line in block[-2:] if line.endswith(b"\n")]
            block[-2:] = whole
            first = int(block[0].partition(b",")[0] or 0) if block else most + 1
            if block := block[: max(most + 1 - first, 0)]:
                last, end = first + len(block) - 1, end + sum(map(len, block))
        file.truncate(end)
    return last


class _Lines:
    """Puts scores in the order of their rows. `done` rows are in the file.

    If `patient`, rows may come in any order, and wait in a temporary file until the end.
    """

    def __init__(self, file: IO[bytes], stack: ExitStack, done: int) -> None:
        self.file, self.stack, self.done, self.patient = file, stack, done, False
        self.waiting: IO[bytes] | None = None

    def take(self, numbers: NDArray[np.int64], scores: NDArray[np.float32]) -> None:
        last = int(numbers.max())
        if self.patient:
            self._held(last)[numbers - self.done - 1] = scores
        elif len(scores) == last - self.done and (numbers[1:] > numbers[:-1]).all():
            self._write(scores)
        else:
            spread = np.zeros(last - self.done, np.float32)
            spread[numbers - self.done - 1] = scores
            self._write(spread)

    def _held(self, last: int) -> NDArray[np.float32]:
        self.waiting = self.waiting or self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return np.memmap(self.waiting, np.float32, "r+", shape=last - self.done)

    def finish(self, rows: int) -> None:
        """Write up to the row `rows`. After a failure, later ones may have waited in vain."""
        if rows > self.done:
            self._write(self._held(rows))
        self.waiting, self.patient = None, False

    def _write(self, scores: NDArray[np.float32]) -> None:
        try:
            for start in range(0, len(scores), _BLOCK):
                part = scores[start : start + _BLOCK].round(4)
                numbers = np.arange(self.done, self.done + len(part)) + 1
                table = pa.Table.from_arrays([to_arrow(numbers), to_arrow(part)], ["row", "score"])
                csv.write_csv(table, self.file, _PLAIN)
                self.done += len(part)
            self.file.flush()
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(self.file.name)) from None


def say_alerts(summary: dict[str, Any]) -> None:
    """Print the worst alerts and slices, if the summary has alerts."""
    if "alerts" not in summary:
        return
    say()
    say("Top alerts:" if summary["alerts"] else "No alerts: no row stood out.")
    lines = []
    for alert in summary["alerts"][:_SHOWN]:
        lines += [
            (f"{alert['score']:.1f}", alert["kind"], alert["reason"]),
            ("", "", extent(alert)),
        ]
    if lines:
        say_table(lines, ">")
    scores = np.asarray(summary.get("slice_scores", ()))
    worst = [k for k in np.argsort(-scores, kind="stable")[:_SHOWN] if scores[k] > ODD_SLICE]
    if worst:
        names = (f"{summary['slice_starts'][k]} ({scores[k]:.1f})" for k in worst)
        say(f"Unusual slices: {', '.join(names)}")
