"""The bytes of a file, a pipe or a growing log, with compression and zip archives opened.

A block of None is a pause: nothing more has come for now, so what has come should not wait.
"""

import io
import os
import re
import select
import stat
import sys
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from threading import Event
from typing import IO, Any, NamedTuple

import pyarrow as pa

from thinstream.errors import InputError

BLOCK_BYTES = 2 << 20
STANDARD_INPUT = "-"
PAUSE_SECONDS = 0.2
MOST_EXPANSION, FREE_EXPANSION = 500, 256 << 20  # a ratio, which holds past this many bytes

Blocks = Iterator[bytes | None]

_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
    rb"\xfd7zXZ": "xz",
}
_DEEPEST = 2  # as in a zip of gzipped files


class Stopped(Exception):
    """The reader was asked to stop, and has handed on all that cannot be read again."""


class Input:
    """An open file or pipe. One that is followed ends when it is rotated or truncated."""

    def __init__(self, path: str, follow: bool = False, stop: Event | None = None) -> None:
        self.path, self.name = path, "standard input" if path == STANDARD_INPUT else path
        self.file = io.FileIO(sys.stdin.fileno(), closefd=False) if path == "-" else _opened(path)
        self.status = os.fstat(self.file.fileno())
        self.pipe = not can_be_read_twice(path)
        self.follow, self.stop = follow and not self.pipe, stop or Event()
        self.truncated = False
        self.vetted = self.pipe  # its expanded size is known to be in bounds, or cannot be known
        self.block_bytes, self._piped = BLOCK_BYTES, 0

    def position(self) -> int:
        """How many of the stored bytes have been read."""
        return self._piped if self.pipe or self.file.closed else self.file.tell()

    def has_more(self, seconds: float = 0) -> bool:
        """Whether a read would return at once. Windows cannot tell."""
        return os.name == "nt" or bool(select.select([self.file], [], [], seconds)[0])

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def blocks(self) -> Blocks:
        if self.pipe or self.follow:
            yield from self._from_pipe() if self.pipe else self._followed()
            return
        while block := self.file.read(self.block_bytes):
            yield block
            self.check()

    def _from_pipe(self) -> Blocks:
        held, waited = bytearray(), 0.0
        while True:
            stopping, start = self.stop.is_set(), time.monotonic()
            ready = self.has_more(0 if stopping else max(PAUSE_SECONDS - waited, 0))
            waited += time.monotonic() - start
            piece = self.file.read(1 << 20 if stopping else 1 << 16) if ready else None
            held += piece or b""
            self._piped += len(piece or b"")
            pause = stopping or not ready or waited >= PAUSE_SECONDS
            if held and (pause or piece == b"" or len(held) >= BLOCK_BYTES):
                yield bytes(held)
                held.clear()
            if piece == b"":
                return
            if pause:
                waited = 0.0
                yield None
            if stopping:
                raise Stopped

    def _followed(self) -> Blocks:
        recent = b""
        while True:
            replaced = False
            with suppress(FileNotFoundError):
                # The writer may go on with the renamed file until it has begun the new one.
                now = os.stat(self.path)
                replaced = now.st_size > 0 and not os.path.samestat(now, self.status)
            # Reading some bytes again shows a file that was emptied, even if it has regrown.
            self.file.seek(-len(recent), os.SEEK_CUR)
            block = self.file.read(len(recent) + BLOCK_BYTES)
            if not block.startswith(recent):
                self.truncated = True
                return
            block, recent = block[len(recent) :], block[-1024:]
            if block:
                yield block
            if len(block) < BLOCK_BYTES:
                if replaced:
                    return
                yield None
                self.check()
                self.stop.wait(PAUSE_SECONDS / 2)  # one more read follows a stop
            else:
                self.check()


class Source(NamedTuple):
    """One table's bytes: those of an input, of what it expands to, or of a member of it."""

    name: str
    start: bytes  # the first block, which `blocks` has too
    blocks: Blocks
    input: Input
    stored: bool  # as it is in a file that will not grow

    def reader(self) -> io.BufferedReader:
        return io.BufferedReader(_BlockReader(self.blocks))

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """For the formats whose index is at their end."""
        if self.input.follow:
            raise InputError(f"--follow takes a text file, and {self.name} is none")
        if self.stored:
            self.input.file.seek(0)
            yield self.input.file
            return
        with tempfile.TemporaryFile() as copy:
            copy.writelines(filter(None, self.blocks))
            copy.seek(0)
            yield copy


def sources(given: Input) -> Iterator[Source | None]:
    """The tables in an input, and the pauses before the first byte. The input is closed after."""
    with given.file:
        yield from _unpacked(given.name, given.blocks(), given, 0)


def _unpacked(name: str, blocks: Blocks, given: Input, depth: int) -> Iterator[Source | None]:
    start = b""
    for block in blocks:
        if block is None:
            yield None
        elif len(start := start + block) >= 8 or start.isascii():
            break
    source = Source(name, start, chain([start], blocks), given, not depth and not given.pipe)
    codec = next((codec for magic, codec in _CODECS.items() if re.match(magic, start)), None)
    if not codec and not start.startswith(b"PK\x03\x04"):
        yield source
    elif depth == _DEEPEST:
        raise InputError(f"{name} is compressed more than {_DEEPEST} times over")
    elif given.follow:
        raise InputError(f"--follow takes a text file, and {name} is compressed")
    elif codec:
        yield from _unpacked(
            name, _expanded(name, _decoder(source, codec), given), given, depth + 1
        )
    else:
        yield from _members(source, depth)


def _decoder(source: Source, codec: str) -> Callable[[], Any]:
    import lzma

    if source.stored:
        source.input.file.seek(0)
    file = source.input.file if source.stored else source.reader()
    return lambda: lzma.LZMAFile(file) if codec == "xz" else pa.CompressedInputStream(file, codec)


def _members(source: Source, depth: int) -> Iterator[Source | None]:
    import zipfile

    with source.seekable() as file:
        with damage_named(source.name):
            archive = zipfile.ZipFile(file)
        names = archive.namelist()
        if "manifest.json" in names:
            raise InputError(f"{source.name} is a saved model, not a table")
        if "[Content_Types].xml" in names or "mimetype" in names:  # a spreadsheet
            file.seek(0)
            yield source._replace(blocks=iter(partial(file.read, BLOCK_BYTES), b""))
            return
        size = sum(member.file_size for member in archive.infolist())
        _limit_expansion(source.name, size, os.fstat(file.fileno()).st_size)
        for member in archive.infolist():
            hidden = os.path.basename(member.filename).startswith(".")  # as macOS adds
            if member.file_size and not hidden:
                name = f"{source.name}/{member.filename}"
                blocks = _expanded(name, partial(archive.open, member), source.input, False)
                yield from _unpacked(name, blocks, source.input, depth + 1)


def _expanded(name: str, opener: Callable[[], Any], given: Input, limited: bool = True) -> Blocks:
    size = 0
    with damage_named(name):
        stream = opener()
        while block := stream.read(given.block_bytes):
            size += len(block)
            _limit_expansion(name, size * limited, given.status.st_size or given.position())
            if limited and not given.vetted and _expands_fast(block, size, given):
                _vet(given)
            yield block
            if not given.pipe:
                given.check()


def _expands_fast(block: bytes, size: int, given: Input) -> bool:
    if size == len(block):  # the decoder has read too far ahead for its position to tell
        return len(zlib.compress(block[: 1 << 17])) * MOST_EXPANSION < min(size, 1 << 17)
    return size > MOST_EXPANSION * given.position()


def _vet(given: Input) -> None:
    """Expand it all now, since to parse rows up to the limit would take a hundred times as long."""
    again = Input(given.path, stop=given.stop)
    given.vetted = again.vetted = True
    for source in filter(None, sources(again)):
        deque(source.blocks, maxlen=0)


def _limit_expansion(name: str, size: int, stored: int) -> None:
    if size > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise InputError(
            f"{name} expands to over {MOST_EXPANSION} times its size; if that is right, unpack it"
        )


@contextmanager
def damage_named(name: str) -> Iterator[None]:
    """Each library has errors of its own for a file that it cannot make sense of."""
    try:
        yield
    except InputError, Stopped, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{name} is damaged or truncated: {error}") from None


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _opened(path: str) -> io.FileIO:
    """On Linux without waiting for a named pipe's writer, since a signal could not end that."""
    waits = sys.platform == "linux" and stat.S_ISFIFO(os.stat(path).st_mode)
    return io.FileIO(path, opener=lambda p, flags: os.open(p, flags | (waits and os.O_NONBLOCK)))


def can_be_read_twice(path: str) -> bool:
    """False for a pipe."""
    return path != STANDARD_INPUT and os.path.isfile(path)


def rotated(path: str, since: int) -> list[str]:
    """The files that `path` was rotated to and that changed at `since` or later, oldest first.

    For conn.log these are conn.log.1, conn.log-20240131.gz, conn.2024-01-31-17-00-00.log, ...
    """
    folder, name = os.path.split(path)
    stem, suffix = map(re.escape, os.path.splitext(name))
    number = r"[._-]\d[\dT:._-]*"
    form = re.compile(rf"{stem}({suffix}{number}|{number}{suffix})(\.?(gz|bz2|xz|zst|lz4))?")
    changed = {}
    for other in sorted(filter(form.fullmatch, os.listdir(folder or ".")), reverse=True):
        with suppress(FileNotFoundError):
            changed[os.path.join(folder, other)] = os.stat(os.path.join(folder, other)).st_mtime_ns
    return sorted((other for other in changed if changed[other] >= since), key=changed.__getitem__)
