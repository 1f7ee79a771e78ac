"""Network flow logs: Zeek's text logs, and the CSV of nfdump and Argus."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinstream.errors import InputError
from thinstream.formats.buffers import looked_up, relabelled, text_array, text_bytes
from thinstream.formats.chunks import Chunk
from thinstream.formats.delimited import Dialect, Records
from thinstream.formats.layout import Layout, find_layout, limit_columns
from thinstream.formats.schema import find_columns, name_key

_PROTOCOL = "\0protocol"  # no column has this name
_ESCAPE = re.compile(rb"\\x([0-9a-fA-F]{2})|\\\\")
_ARGUS_FIELDS = {"starttime", "lasttime", "sport", "dport", "totpkts", "totbytes", "dur", "dir"}


class Table(Dialect):
    """CSV, TSV or an edge list. Its header shows whether nfdump or Argus wrote it."""

    _nfdump = _totals_next = False

    def layout(self, lines: Sequence[str]) -> Layout | None:
        layout = find_layout(self.name, lines, self.schema.columns, self.options)
        if layout is None:
            return None
        keys, given = [name_key(name) for name in layout.names], self.options.format
        self._nfdump = given == "nfdump" or {"sa", "da"} <= set(keys) or "firstseen" in keys
        argus = given == "argus" or ("srcaddr" in keys and _ARGUS_FIELDS & set(keys))
        if argus and "proto" in keys:
            layout.positions[_PROTOCOL] = keys.index("proto")
        return layout

    def is_coded(self, name: str) -> bool:
        return name == _PROTOCOL or super().is_coded(name)

    def not_data(self, records: Records) -> set[int]:
        """nfdump ends with the line "Summary", a line of names, and a line of totals."""
        found = super().not_data(records)
        if not self._nfdump:
            return found
        if self._totals_next:
            found.add(0)
        for record in records.starting_with([b'SfN"']):
            text = records.text(record).replace('"', "")
            if re.fullmatch(r"(Summary|No match\w+ flows)\W*|(flows\W+bytes\W+packets\W.*)", text):
                found.update([record, record + 1] if text.startswith("flows") else [record])
        self._totals_next = len(records.starts) in found
        return found

    def finished(self, chunk: Chunk) -> Chunk:
        """Argus's management records describe the sensor, and are no flows."""
        if _PROTOCOL not in chunk.columns:
            return chunk
        flows = looked_up(chunk.columns.pop(_PROTOCOL), lambda protocol: protocol != "man")
        return chunk if flows.all() else chunk.taking(np.flatnonzero(flows))


class Zeek(Dialect):
    """Lines that begin with # describe the log, and may describe it anew where logs were joined."""

    quoted = False
    _unset, _empty, _fields = "-", "(empty)", b""

    def layout(self, lines: Sequence[str]) -> Layout | None:
        for at, line in enumerate(lines):
            key, value = re.split(r"\W|$", line[1:], maxsplit=1) if line[:1] == "#" else ("", "")
            if key == "unset_field":
                self._unset = value.strip()
            elif key == "empty_field":
                self._empty = value.strip()
            elif key == "fields":
                separator, self._fields = line[len("#fields") :][:1], line.encode()
                if not separator or not separator.isascii() or separator == "\0":
                    raise InputError(f"{self.name} has no names after #fields")
                names = value.rstrip(separator).split(separator)
                wanted = self.schema.columns
                positions = dict(zip(wanted, find_columns(wanted, names, self.name), strict=True))
                limit_columns(self.name, len(names))
                return Layout(separator, at + 1, value.count(separator) + 1, positions)
        if any(line.strip() and not line.startswith("#") for line in lines):
            raise InputError(f"{self.name} has no #fields line, which a Zeek log begins with")
        return None

    def section_end(self, data: bytes) -> int:
        start, end, header = data.find(b"#"), -2, 0
        while start >= 0:
            if start == 0 or data[start - 1] == ord("\n"):
                header, end = header if start == end + 1 else start, data.index(b"\n", start)
                if data.startswith(b"#fields", start) and data[start:end] != self._fields:
                    return header
            start = data.find(b"#", data.index(b"\n", start))
        return len(data)

    def not_data(self, records: Records) -> set[int]:
        return super().not_data(records) | set(records.starting_with([b"#"]))

    def finished(self, chunk: Chunk) -> Chunk:
        columns = {name: relabelled(c, self._values) for name, c in chunk.columns.items()}
        return chunk._replace(columns=columns, decimal=".")

    def _values(self, text: pa.Array) -> pa.Array:
        content = text_bytes(text)
        if self._unset.encode() in content or self._empty.encode()[:1] in content:
            blank = text_array([self._unset, self._empty, ""])
            text = pc.if_else(pc.is_in(text, blank), blank[2], text)
        return text_array(map(_unescaped, text.to_pylist())) if b"\\" in content else text


def _unescaped(text: str) -> str:
    """Zeek writes a byte as \\x09, and a backslash twice. Bytes that are no UTF-8 stay escaped."""
    data = _ESCAPE.sub(lambda m: bytes.fromhex(m[1].decode()) if m[1] else b"\\", text.encode())
    return data.decode(errors="backslashreplace")
