"""A compressed run's container: a header, then records that are only ever added or dropped whole.

The header says how many bytes are committed, and is rewritten only once they are on disk. So
bytes past that length are a killed writer's leftovers, and a file short of it has been cut.
docs/run-format.md gives the layout.
"""

import errno
import json
import os
import struct
import sys
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from thinstream.errors import ArchiveError, InputError

FORMAT_VERSION = 1
MAGIC = b"\x89THINRUN"
_HEADER = struct.Struct("<8sHHQ")  # magic, version, closed, committed length
_RECORD = struct.Struct("<III")  # bytes of the note, number of blobs, checksum of table and note
_BLOB = struct.Struct("<QI")  # length, checksum
_CHECKSUM = struct.Struct("<I")
_START = _HEADER.size + _CHECKSUM.size
_PLACE = struct.Struct("<QQI")  # a blob in memory: offset, length, checksum
LONGEST_NOTE = 1 << 24
_INFLATION = 64  # beyond one longest note, all notes together are at most this times the file
# The preset dictionary of every note. It is part of the format: a changed byte breaks old files.
_WORDS = (
    b'"title":"institution":"references":"comment":"description":"history":"source":"https://www.'
    b'{"Conventions":"CF-1.","cell_methods":"time: mean (interval: ","cell_measures":"positive":'
    b'"up","grid_mapping":"grid_mapping_name":"latitude_longitude","semi_major_axis":"height",'
    b'"semi_minor_axis":"longitude_of_prime_meridian":"forecast_period","forecast_reference_time",'
    b'"sea_surface_temperature","air_pressure","velocity","wind","level","depth","m s-1","m/s",'
    b'"valid_range":"valid_min":{"<f4":"valid_max":{"<f4":"scale_factor":{"<f8":"add_offset":'
    b'"missing_value":"coordinates":"bounds":"time_bnds","calendar":"360_day","noleap",'
    b'"calendar":"proleptic_gregorian"},"units":"seconds since ","units":"days since 1900-01-01",'
    b'"units":"hours since 1970-01-01 00:00:00","standard_name":"time","axis":"T","long_name":'
    b'{"axis":"Y","units":"degrees_north","standard_name":"latitude"},false,null],'
    b'{"axis":"X","units":"degrees_east","standard_name":"longitude"},false,null],'
    b'{"_FillValue":{"<f4":-9999.0}},{"_FillValue":{"<f8":NaN},"units":"K",'
    b'{"tol":0.001,"relative_to":"spread","max_error":null,"variable_axis":null,"time_dim":"time",'
    b'"attrs":{},"variables":[["data","coded",["dim_0","dim_1","dim_2"],"<f8",0,{},false,null],'
    b'["time","exact",[],[],"<i4",0,{},false,null],["lat","fixed",["lat","lon"],"<f4",null,{},'
    b'false,null]]}{"steps":,"series":{"time":"<i8"},"inputs":[[]],"parts":[['
)

Mode = Literal["x", "w", "a"]


class Blob(NamedTuple):
    offset: int
    length: int
    checksum: int


class Record(NamedTuple):
    """A JSON note and the places of its blobs, packed because many ranks write many blobs."""

    end: int
    note: Any
    note_bytes: int
    places: bytes

    @property
    def blobs(self) -> int:
        return len(self.places) // _PLACE.size

    def blob(self, index: int) -> Blob:
        return Blob(*_PLACE.unpack_from(self.places, index * _PLACE.size))


@dataclass
class Log:
    """The records of a file at the time it was scanned. It holds no file open, and pickles."""

    path: Path
    records: list[Record]
    closed: bool
    damage: str | None = None  # why a salvaged scan stopped early

    @property
    def end(self) -> int:
        return self.records[-1].end if self.records else _START

    def read(self, blob: Blob, what: str) -> bytes:
        """The blob's bytes, checked; `what` names them if they are damaged."""
        with self.path.open("rb") as file:
            file.seek(blob.offset)
            data = file.read(blob.length)
        if len(data) != blob.length or zlib.crc32(data) != blob.checksum:
            raise ArchiveError(f"{self.path} is damaged: the checksum fails for {what}")
        return data


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts as a compressed run does."""
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def scan(path: str | os.PathLike[str], salvage: bool = False) -> Log:
    """List the committed records. With `salvage`, stop at the first damage instead of raising."""
    with open(path, "rb", buffering=0) as file:
        closed, committed = _read_header(file, path)
        size = os.fstat(file.fileno()).st_size
        log = Log(Path(path).absolute(), [], closed)
        room = LONGEST_NOTE + _INFLATION * size
        while log.end < committed:
            record = _read_record(file, log.end, min(size, committed))
            if record is None or (room := room - record.note_bytes) < 0:
                break
            log.records.append(record)
    if size < committed:
        log.damage = f"{path} is truncated: it has {size:,} of its {committed:,} bytes"
    elif log.end != committed:
        log.damage = f"{path} is damaged: the checksum fails for the record at byte {log.end:,}"
    if log.damage and not salvage:
        raise ArchiveError(f"{log.damage}; extract --salvage reads what is whole")
    return log


class Writer:
    """The one writer of a log. Every call leaves a readable file, wherever it is killed."""

    def __init__(self, path: str | os.PathLike[str], mode: Mode) -> None:
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        if mode == "x":
            flags |= os.O_EXCL
        self._file = os.fdopen(os.open(path, flags, 0o666), "rb+", buffering=0)
        try:
            lock(self._file, path)
            used = os.fstat(self._file.fileno()).st_size > 0
            if used and mode == "a":
                self.log = scan(path)
            else:
                self.log = Log(Path(path).absolute(), [], closed=False)
                self._write_header(closed=False, sync=used)
                self._file.truncate(_START)
        except BaseException:
            self._file.close()
            raise

    def append(self, note: Any, blobs: Iterable[bytes] = (), count: int = 0) -> Record:
        """Add a record of `count` blobs, which readers see after `commit`.

        The blobs are written as they come. If this fails it can be tried again.
        """
        text = encode_note(note)
        start = self.log.end
        end, table = start + _RECORD.size + count * _BLOB.size + len(text), bytearray()
        for blob in blobs:
            self._write(end, blob)
            table += _BLOB.pack(len(blob), zlib.crc32(blob))
            end += len(blob)
        self._write(start, _RECORD.pack(len(text), count, zlib.crc32(table + text)) + table + text)
        record = _read_record(self._file, start, end)
        if record is None:
            raise OSError(errno.EIO, "a record did not read back as written", str(self.log.path))
        self.log.records.append(record)
        return record

    def commit(self, closed: bool = False) -> None:
        """Make the records durable and visible, and drop whatever lies beyond them."""
        self._write(0, sync=True)
        self._write_header(closed, sync=True)
        self._file.truncate(self.log.end)

    def release(self) -> None:
        self._file.close()

    def _write_header(self, closed: bool, sync: bool) -> None:
        header = _HEADER.pack(MAGIC, FORMAT_VERSION, closed, self.log.end)
        self._write(0, header + _CHECKSUM.pack(zlib.crc32(header)), sync=sync)
        self.log.closed = closed

    def _write(self, offset: int, data: bytes = b"", sync: bool = False) -> None:
        try:
            self._file.seek(offset)
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:  # a full disk, say: name the file
            raise OSError(error.errno, error.strerror, str(self.log.path)) from error


def encode_note(note: Any) -> bytes:
    text = json.dumps(note, separators=(",", ":")).encode()
    if len(text) > LONGEST_NOTE:
        raise InputError(f"names and attributes take {len(text):,} bytes; {LONGEST_NOTE:,} can be")
    deflate = zlib.compressobj(9, wbits=-15, zdict=_WORDS)
    return deflate.compress(text) + deflate.flush()


def lock(file: BinaryIO, path: str | os.PathLike[str]) -> None:
    """Be the only writer of `file` until it is closed or the process ends."""
    try:
        if sys.platform == "win32":
            import msvcrt

            file.seek(2**31 - 2)  # these locks bar readers too, so take a byte far from the header
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError, PermissionError:
        raise InputError(f"{path} is being written by another process") from None
    except OSError as error:  # cluster file systems are often mounted without locks
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise


def _read_header(file: BinaryIO, path: str | os.PathLike[str]) -> tuple[bool, int]:
    for _ in range(3):  # a read can overlap the writer's commit
        file.seek(0)
        data = file.read(_START)
        if data[_HEADER.size :] == _CHECKSUM.pack(zlib.crc32(data[: _HEADER.size])):
            break
    else:
        if data.startswith(b"PK"):
            raise ArchiveError(f"{path} is no compressed run; a saved model is read by load")
        if len(data) < _START and MAGIC.startswith(data[: len(MAGIC)]):
            raise ArchiveError(f"{path} is truncated: it has only {len(data)} bytes")
        raise ArchiveError(f"{path} is damaged or no .thin file: its header fails its checksum")
    magic, version, closed, committed = _HEADER.unpack_from(data)
    if magic != MAGIC:
        raise ArchiveError(f"{path} is no .thin file")
    if version > FORMAT_VERSION:
        raise ArchiveError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade thinstream"
        )
    return bool(closed), committed


def _read_record(file: BinaryIO, offset: int, limit: int) -> Record | None:
    """The record at `offset`, or None if it is damaged or does not end by `limit`."""
    if offset + _RECORD.size > limit:
        return None
    file.seek(offset)
    note_size, count, checksum = _RECORD.unpack(file.read(_RECORD.size))
    table_size = count * _BLOB.size
    end = offset + _RECORD.size + table_size + note_size
    if end > limit:
        return None
    data = file.read(table_size + note_size)
    if zlib.crc32(data) != checksum:
        return None
    try:
        text = zlib.decompressobj(-15, zdict=_WORDS).decompress(data[table_size:], LONGEST_NOTE)
        note = json.loads(text)
    except zlib.error, ValueError, RecursionError:
        return None
    places = bytearray()
    for length, checksum in _BLOB.iter_unpack(data[:table_size]):
        places += _PLACE.pack(end, length, checksum)
        if (end := end + length) > limit:
            return None
    return Record(end, note, len(text), bytes(places))
