"""The CSV file of scores: a line for each row of the input, in its order."""

import os
import tempfile
from itertools import takewhile
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from thinstream.compiling import kernel
from thinstream.formats.outputs import naming

_HEADER = b"row,score\n"
_BLOCK = 1 << 18  # rows
_DECIMALS = 4


class ScoresFile:
    """Continues a file from the row `skipped` + 1. A row that gets no score, a bad one, has 0.

    While it is `patient`, rows may come in any order, and wait in a temporary file.
    """

    def __init__(self, path: Path, skipped: int, patient: bool) -> None:
        kept = _keep_lines(path, skipped) if skipped and path.is_file() else None
        self._path, self._patient = path, patient
        self._done = skipped if kept is None else kept
        self._file = open(path, "wb" if kept is None else "ab", buffering=0)  # noqa: SIM115
        self._waiting: IO[bytes] | None = None
        if kept is None:
            self._put(memoryview(_HEADER))

    def take(self, numbers: NDArray[np.int64], scores: NDArray[np.float32]) -> None:
        last = int(numbers.max())
        spread = self._held(last) if self._patient else np.zeros(last - self._done, np.float32)
        spread[numbers - (self._done + 1)] = scores
        if not self._patient:
            self._write(spread)

    def _held(self, last: int) -> NDArray[np.float32]:
        self._waiting = self._waiting or tempfile.TemporaryFile()  # noqa: SIM115
        return np.memmap(self._waiting, np.float32, "r+", shape=last - self._done)

    def finish(self, rows: int) -> None:
        """Write up to the row `rows`. After a failure, later ones may have waited in vain."""
        if rows > self._done:
            self._write(self._held(rows))
        if self._waiting:
            self._waiting.close()
        self._waiting, self._patient = None, False

    def _write(self, scores: NDArray[np.float32]) -> None:
        for start in range(0, len(scores), _BLOCK):
            part = np.asarray(scores[start : start + _BLOCK])
            self._put(_lines(self._done + 1, part).data)
            self._done += len(part)

    def _put(self, text: memoryview) -> None:
        with naming(self._path):
            while len(text):
                text = text[self._file.write(text) :]

    def close(self) -> None:
        self._file.close()


def _keep_lines(path: Path, most: int) -> int | None:
    """Cut an earlier run's file after the row `most`. Return its last row, if it has any."""

    def row(line: bytes) -> int:
        """Past `most`, for a line that a kill cut short or that is not ours."""
        number = line.partition(b",")[0]
        return int(number) if line.endswith(b"\n") and number.isdigit() else most + 1

    last, end = None, len(_HEADER)
    with open(path, "rb+") as file:
        if file.readline() != _HEADER:
            return None
        while block := file.readlines(1 << 20):
            if row(block[-1]) > most:
                block = list(takewhile(lambda line: row(line) <= most, block))
                file.seek(0, os.SEEK_END)
            last, end = row(block[-1]) if block else last, end + sum(map(len, block))
        file.truncate(end)
    return last


@kernel()
def _lines(first: int, scores: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The text of these rows, written backwards. Arrow's writer takes eight times as long."""
    text, ten = np.empty(48 * len(scores), np.uint8), np.uint64(10)
    at = len(text)
    for row in range(len(scores) - 1, -1, -1):
        size = np.uint64(abs(float(scores[row])) * 10**_DECIMALS + 0.5)
        at, places = at - 1, 0
        text[at] = ord("\n")
        while size or places <= _DECIMALS + 1:
            at, places = at - 1, places + 1
            if places == _DECIMALS + 1:
                text[at] = ord(".")
            else:
                text[at], size = ord("0") + size % ten, size // ten
        if scores[row] < 0:
            at -= 1
            text[at] = ord("-")
        at, number = at - 1, np.uint64(first + row)
        text[at] = ord(",")
        while number:
            at -= 1
            text[at], number = ord("0") + number % ten, number // ten
    return text[at:]
