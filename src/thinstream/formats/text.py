"""A text file, compressed or not, as blocks of UTF-8 whose lines end in a line feed."""

import codecs
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import BinaryIO

import pyarrow as pa

from thinstream.errors import InputError

BLOCK_BYTES = 2 << 20
STANDARD_INPUT = "-"

_COMPRESSIONS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY": "bz2", rb"\x28\xb5\x2f\xfd": "zstd"}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a spreadsheet or a .thin file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy file",
    b"\xfd7zXZ": "compressed with xz",
    b'{"': "JSON",
    b"#separator ": "a Zeek log",
    b"%%MatrixMarket": "a Matrix Market file",
}
# What Windows and spreadsheets write. Labels are too short to tell the Latin code pages apart.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_32", "cp1252", "cp1251", "cp932", "cp949", "gb18030"]


class UndecodableText(InputError):
    """Raised after the text before the offending byte has been yielded."""


class TextFile:
    """An open file or pipe. Iterate over it once."""

    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.name = "standard input" if path == STANDARD_INPUT else path
        self._encoding = encoding and _known_encoding(encoding)
        self._file: BinaryIO = (
            open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
            if path == STANDARD_INPUT
            else open(path, "rb")  # noqa: SIM115
        )

    def __enter__(self) -> "TextFile":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._file.close()

    def position(self) -> int:
        """How many of the stored bytes have been read, or 0 for a pipe."""
        return self._file.tell() if not self._file.closed and self._file.seekable() else 0

    def __iter__(self) -> Iterator[bytes]:
        held = b""  # a carriage return whose line feed may begin the next block
        for block in self._decoded():
            if held or b"\r" in block:
                block = held + block
                held = b"\r" if block.endswith(b"\r") else b""
                block = block.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield block.removeprefix(codecs.BOM_UTF8)

    def _decoded(self) -> Iterator[bytes]:
        decoder = None
        for block in self._expanded():
            # ASCII reads the same in every encoding, so the first other block is the evidence.
            if not decoder and not self._encoding and block.isascii() and b"\0" not in block:
                yield block
                continue
            encoding = self._encoding = self._encoding or self._encoding_of(block)
            decoder = decoder or codecs.getincrementaldecoder(encoding)()
            try:
                yield decoder.decode(block, final=not block).encode()
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    yield error.object[: error.start].decode(encoding, "replace").encode()
                raise UndecodableText(f"not {encoding} text; give --encoding") from None

    def _encoding_of(self, block: bytes) -> str:
        with suppress(UnicodeError):
            if "\0" not in codecs.utf_8_decode(block, "strict", len(block) < BLOCK_BYTES)[0][:2]:
                return "utf-8"
        from charset_normalizer import from_bytes

        if len(block) == BLOCK_BYTES and b"\0" not in block[:1000]:  # end on a whole character
            block = block[: max(block.rfind(b"\n"), block.rfind(b"\r"))]
        match = from_bytes(block, cp_isolation=_ENCODINGS, threshold=1.0).best()
        if match is None:
            raise InputError(f"{self.name} is not text in a common encoding; give --encoding")
        return match.encoding

    def _expanded(self) -> Iterator[bytes]:
        """Blocks of the stored text, and then an empty one."""
        assert isinstance(self._file, io.BufferedReader)
        start = self._file.peek(16)
        codec = next((c for magic, c in _COMPRESSIONS.items() if re.match(magic, start)), None)
        stream = pa.CompressedInputStream(self._file, codec) if codec else self._file
        try:
            block = stream.read(BLOCK_BYTES)
            for magic, description in _OTHER_FORMATS.items():
                if block.startswith(magic):
                    raise InputError(f"{self.name} is {description}; save it as CSV or TSV")
            while block:
                yield block
                block = stream.read(BLOCK_BYTES)
        except OSError as error:
            problem = "is damaged or truncated" if codec else "cannot be read"
            raise InputError(f"{self.name} {problem}: {error}") from None
        yield b""


def can_be_read_twice(path: str) -> bool:
    """False for a pipe."""
    return path != STANDARD_INPUT and os.path.isfile(path)


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except (LookupError, ValueError):
        raise InputError(f"unknown encoding {name!r}; try utf-8, utf-16 or cp1252") from None
