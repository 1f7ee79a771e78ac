"""Bytes as whole lines of UTF-8, each of which ends in a line feed."""

import codecs
from contextlib import suppress
from itertools import chain

from thinstream.errors import InputError
from thinstream.formats.sources import Blocks, Source

LONGEST_ROW = 4 << 20  # bytes

# What Windows and spreadsheets write. Labels are too short to tell the Latin code pages apart.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_32", "cp1252", "cp1251", "cp932", "cp949", "gb18030"]


class BadText(InputError):
    """Raised after the lines before the one at fault, whose number the reader of those knows."""


def whole_lines(source: Source, encoding: str | None) -> Blocks:
    """Blocks of one or more lines, and the source's pauses."""
    rest, after_return = b"", False
    for block in _decoded(source.blocks, encoding):
        if block is None:
            yield None
        elif block:
            if after_return:
                block = block.removeprefix(b"\n")
            after_return = block.endswith(b"\r")
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            block = block.removeprefix(codecs.BOM_UTF8)
            if len(rest) + (block.find(b"\n") + 1 or len(block)) > LONGEST_ROW:
                raise BadText(f"it is over {LONGEST_ROW >> 20} MiB long")
            if cut := block.rfind(b"\n") + 1:
                yield rest + memoryview(block)[:cut]
                rest = b""
            rest += block[cut:]
    if rest and not source.input.truncated:  # its end went to the copy
        yield rest + b"\n"


def _decoded(blocks: Blocks, encoding: str | None) -> Blocks:
    decoder, held = None, b""
    for block in chain((block for block in blocks if block != b""), [b""]):
        # ASCII reads the same in every encoding, so the first other block is the evidence.
        if block is None or not (encoding or held or not block.isascii() or b"\0" in block):
            yield block
            continue
        last, block, held = not block, held + block, b""
        if not encoding and not last and block[:-3].isascii() and b"\n" not in block[-3:]:
            held = block[-3:] if b"\0" not in block else b""  # perhaps half a character
            if held:
                yield block[:-3]
                continue
        encoding = encoding or _encoding_of(block, last)
        decoder = decoder or codecs.getincrementaldecoder(encoding)()
        try:
            plain = encoding == "utf-8" and block.isascii() and not decoder.getstate()[0]
            yield block if plain else decoder.decode(block, last).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                yield error.object[: error.start].decode(encoding, "replace").encode()
            raise BadText(f"not {encoding} text; give --encoding") from None


def _encoding_of(block: bytes, last: bool) -> str:
    with suppress(UnicodeError):
        if "\0" not in codecs.utf_8_decode(block, "strict", last)[0][:2]:
            return "utf-8"
    from charset_normalizer import from_bytes

    if len(block) > 1 << 20 and b"\0" not in block[:1000]:  # end on a whole character
        block = block[: max(block.rfind(b"\n"), block.rfind(b"\r"))]
    match = from_bytes(block, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match is None:
        raise BadText("not text in a common encoding; give --encoding")
    return match.encoding
