"""Tensors and matrices as text: FROSTT, Tensor Toolbox and Matrix Market.

Each reads as a table whose columns 1, 2, ... are the indices, and whose last column is the value.
An index is its own label, so it does not matter whether a file counts from 0 or from 1.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, coded, looked_up, text_array, to_arrow, to_numpy
from thinstream.formats.chunks import BLANKS, Chunk, Chunks
from thinstream.formats.delimited import Dialect, Records, read_delimited
from thinstream.formats.layout import Layout, numbered
from thinstream.formats.rows import plain, shown
from thinstream.formats.schema import shortened
from thinstream.formats.sources import Blocks, Input, sources
from thinstream.formats.text import BadText, whole_lines

MOST_DENSE_CELLS = 1 << 30
MOST_ORDER = 64
_STEP = 1 << 16  # cells of a dense tensor at a time
_COMMENT = ("#", "%", "//")
_INDEX = re.compile(r"\+?[0-9]{1,18}")


class Tensor(Dialect):
    """A FROSTT file, which has no header, and what the formats with a header share."""

    quoted = False
    kind = "sparse"  # or as a header says: "tensor", "matrix", "ktensor" or "array"
    symmetry = "general"
    order, valued = 0, True
    shape: Sequence[int] = ()
    count: int | None = None  # of the entries, or of a ktensor's components
    base: int | None = None
    _seen = 0

    def header(self, rows: list[tuple[int, list[str]]]) -> int:
        """Learn from the first rows, as line numbers and words, and count those that are header."""
        widths = Counter(len(words) for _, words in rows)
        self.order = widths.most_common(1)[0][0] - 1
        return 0

    def layout(self, lines: Sequence[str]) -> Layout | None:
        rows = [
            (at, line.split())
            for at, line in enumerate(lines)
            if line.strip() and not line.lstrip().startswith(_COMMENT)
        ]
        if not rows:
            return None
        try:
            used = self.header(rows)
        except ValueError, IndexError:
            raise InputError(f"{self.name} has a header that is damaged or cut short") from None
        if not 1 <= self.order <= MOST_ORDER:
            raise InputError(f"{self.name} has {self.order} modes, not 1 to {MOST_ORDER}")
        self._wanted = numbered(self.name, self.schema.columns, self.order + 1)
        self._maps = _maps(self.name, self.order)
        width = self.order + self.valued
        skip = rows[used - 1][0] + 1 if used else 0
        return Layout(BLANKS, skip, width, {f"\0{k}": k for k in range(width)})

    def is_coded(self, name: str) -> bool:
        return name != f"\0{self.order}"

    def not_data(self, records: Records) -> set[int]:
        return super().not_data(records) | set(records.starting_with([b"#%/"]))

    def finished(self, chunk: Chunk) -> Chunk:
        self._seen += len(chunk.lines) + len(chunk.refused)
        faults: dict[int, tuple[str | None, str]] = {}
        for mode in range(self.order):
            column = chunk.columns[f"\0{mode}"]
            indices, positions = _indices(column.dictionary), to_numpy(column.indices)
            low, high = self._range(mode, indices, positions)
            if (wrong := (indices < low) | (indices > high)).any():
                for row in np.flatnonzero(wrong[positions]).tolist():
                    reach = f" from {low} to {high:,}" if high < math.inf else ""
                    reason = f"{shortened(column[row].as_py())!r} is no index{reach}"
                    faults.setdefault(row, (str(mode + 1), reason))
            chunk.columns[f"\0{mode}"] = coded(column.indices, to_arrow(indices))
        chunk = chunk.refusing(faults)
        if not self.valued:
            chunk.columns[f"\0{self.order}"] = to_arrow(np.ones(len(chunk.lines)))
        return self.named(chunk)

    def _range(self, mode: int, indices: NDArray[Any], positions: Any) -> tuple[int, float]:
        if self._maps[mode] is not None:
            return 1, len(self._maps[mode])
        if not self.shape:
            return 0, math.inf
        if self.base is None:  # the first 0, or the first index as large as its mode, tells
            telling = ((indices == 0) | (indices == self.shape[mode]))[positions]
            if not telling.any():
                return 0, self.shape[mode]
            self.base = int(indices[positions[np.argmax(telling)]] > 0)
        return self.base, self.shape[mode] - 1 + self.base

    def named(self, chunk: Chunk) -> Chunk:
        """From coded indices and values, and a symmetric matrix's other half, what is wanted."""
        columns = list(chunk.columns.values())
        if self.symmetry != "general":
            chunk, columns = self._mirrored(chunk)
        wanted = {str(self.order + 1): self.order} | self._wanted
        named = {}
        for name, position in wanted.items():
            column, names = columns[position], [*self._maps, None][position]
            if name in self.schema.label_columns:
                column = column.dictionary_encode()
                values = column.dictionary
                if names is not None:
                    values = names.take(to_arrow(np.clip(to_numpy(values) - 1, 0, len(names) - 1)))
                column = coded(column.indices, values.cast(TEXT))
            named[name] = column
        return chunk._replace(columns=named, decimal=".", weight=str(self.order + 1))

    def _mirrored(self, chunk: Chunk) -> tuple[Chunk, list[pa.Array]]:
        rows, columns = (to_numpy(plain(chunk.columns[f"\0{mode}"])) for mode in (0, 1))
        twice = np.repeat(np.arange(len(rows)), 1 + (rows != columns))
        mirror = np.diff(twice, prepend=-1) == 0
        chunk, rows, columns = chunk.taking(twice), rows[twice], columns[twice]
        values = chunk.columns["\x002"]
        if self.symmetry == "skew-symmetric":
            numbers = looked_up(values, _number) if values.type == TEXT else to_numpy(values)
            values = to_arrow(np.where(mirror, -numbers, numbers))
        pairs = np.where(mirror, [columns, rows], [rows, columns])
        return chunk, [*map(to_arrow, pairs), values]

    def end(self) -> None:
        if self.count not in (None, self._seen):
            raise InputError(
                f"{self.name} has {self._seen:,} entries, but its header says {self.count:,}"
            )


class Toolbox(Tensor):
    """What Tensor Toolbox, pyttb and GenTen export: a keyword, the order, the sizes, the data."""

    def layout(self, lines: Sequence[str]) -> Layout | None:
        """Of a `matrix` with a value a line, MATLAB writes the columns and pyttb the rows.

        Nothing else tells them apart but the space with which MATLAB ends the line of sizes.
        """
        layout = super().layout(lines)
        if layout and self.kind == "matrix" and lines[layout.skip - 1].endswith(" "):
            by_column = all(len(line.split()) <= 1 for line in lines[layout.skip :])
            self.kind = "tensor" if by_column else "matrix"
        return layout

    def header(self, rows: list[tuple[int, list[str]]]) -> int:
        (keyword, *more), (order,), sizes = (words for _, words in rows[:3])
        kinds = {"sptensor": "sparse", "facmatrix": "matrix"}
        self.kind = kinds.get(keyword, keyword)
        self.order, self.shape = int(order), [_whole(size) for size in sizes]
        if more:
            self.base = ["indices-start-at-zero", "indices-start-at-one"].index(more[0])
        if len(sizes) != self.order or self.kind not in ("sparse", "tensor", "matrix", "ktensor"):
            raise ValueError
        if self.kind in ("tensor", "matrix"):
            return 3
        (self.count,) = map(_whole, rows[3][1])
        return 4


class MatrixMarket(Tensor):
    """A banner, comments, the sizes, and entries by coordinate or column after column."""

    def layout(self, lines: Sequence[str]) -> Layout | None:
        banner = next((line.lower().split() for line in lines if line.strip()), [])
        if len(banner) != 5 or banner[1] != "matrix" or banner[2] not in ("coordinate", "array"):
            raise InputError(f"{self.name} lacks the banner of a Matrix Market matrix")
        if banner[3] not in ("real", "double", "integer", "unsigned-integer", "pattern"):
            raise InputError(f"{self.name} is {banner[3]}, and only real matrices can be modelled")
        if banner[4] not in ("general", "symmetric", "skew-symmetric", "hermitian"):
            raise InputError(f"{self.name} has the unknown symmetry {banner[4]!r}")
        self.kind = "sparse" if banner[2] == "coordinate" else "array"
        self.order, self.base, self.valued, self.symmetry = 2, 1, banner[3] != "pattern", banner[4]
        return super().layout(lines)

    def header(self, rows: list[tuple[int, list[str]]]) -> int:
        self.shape = [_whole(word) for word in rows[0][1]]
        if self.kind == "sparse":
            *self.shape, self.count = self.shape
        if len(self.shape) != 2 or (self.symmetry != "general" and len(set(self.shape)) > 1):
            raise ValueError
        return 1


def read_tensor(blocks: Blocks, tensor: Tensor) -> Chunks:
    """Entries by coordinate are a table. All the cells in a row are a list of numbers."""
    start = next(blocks) or b""
    if not re.match(rb"(?i)\s*(%%MatrixMarket\s+\w+\s+array|k?tensor|(fac)?matrix)", start):
        yield from read_delimited(chain([start], blocks), tensor)
        return
    while start.count(b"\n") < 200 and (block := next(blocks, b"")) != b"":
        start += block or b""
    layout = tensor.layout(start.decode().split("\n", 200)[:200])
    if layout is None or tensor.kind == "sparse":
        raise InputError(f"{tensor.name} has a header that is damaged or cut short")
    if (size := math.prod(tensor.shape)) > MOST_DENSE_CELLS:
        raise InputError(f"{tensor.name} has {size:,} cells, and the limit is {MOST_DENSE_CELLS:,}")
    body = chain([start.split(b"\n", layout.skip)[-1]], blocks)
    numbers = _numbers(tensor.name, body, layout.skip + 1)
    cells = _of_ktensor if tensor.kind == "ktensor" else _in_order
    for indices, values, lines in cells(tensor, numbers) if size else ():
        rows = np.flatnonzero(values)
        base = int(tensor.base != 0)
        columns = [*(to_arrow(each[rows] + base) for each in indices), to_arrow(values[rows])]
        keyed = {f"\0{k}": column for k, column in enumerate(columns)}
        yield tensor.named(Chunk(tensor.name, keyed, lines[rows], partial(shown, columns[-1]), []))


Numbers = Iterator[tuple[NDArray[np.float64], NDArray[Any]]]  # and the line of each
Cells = Iterator[tuple[Sequence[NDArray[Any]], NDArray[np.float64], NDArray[Any]]]


def _numbers(name: str, blocks: Blocks, line: int) -> Numbers:
    try:
        for block in filter(None, blocks):
            block = re.sub(rb"(?m)^ *(?:(?:[#%]|//).*|(?:fac)?matrix *)$", b"", block)
            lines = pc.split_pattern(text_array([block.decode()]), "\n").flatten()
            split = pc.ascii_split_whitespace(lines)
            words, at = split.flatten(), line + to_numpy(pc.list_parent_indices(split))
            filled = pc.binary_length(words).cast(pa.bool_())
            words, at = words.filter(filled), at[to_numpy(filled)]
            try:
                yield to_numpy(words.cast(pa.float64())), at
            except pa.ArrowInvalid:  # NaN makes a bad row
                yield looked_up(words, _number), at
            line += len(lines) - 1
    except BadText as error:
        raise InputError(f"{name}, line {line}: {error}") from None


def _in_order(tensor: Tensor, numbers: Numbers) -> Cells:
    """A `matrix` goes row by row, and all else has its first index fastest."""
    size, skew = tensor.shape[0], tensor.symmetry == "skew-symmetric"
    total, done = math.prod(tensor.shape), 0
    if tensor.symmetry != "general":  # the columns of the lower triangle
        starts = np.cumsum([0, *range(size - skew, 0, -1)])
        total = int(starts[-1])
    for values, lines in numbers:
        flat, done = np.arange(done, done + len(values)), done + len(values)
        if done > total:
            continue
        if tensor.symmetry == "general":
            order: Any = "C" if tensor.kind == "matrix" else "F"
            yield np.unravel_index(flat, tensor.shape, order), values, lines
        else:
            columns = np.searchsorted(starts, flat, "right") - 1
            yield (flat - starts[columns] + columns + skew, columns), values, lines
    if done != total:
        raise InputError(f"{tensor.name} has {done:,} values, but its header says {total:,}")


def _of_ktensor(tensor: Tensor, numbers: Numbers) -> Cells:
    """The weights come first, and then each factor as its order, its two sizes and its rows."""
    rank, given = tensor.count or 0, np.concatenate([[], *(values for values, _ in numbers)])
    weights, *pieces, extra = np.split(
        given, np.cumsum([rank, *(3 + n * rank for n in tensor.shape)])
    )
    factors = []
    for piece, size in zip(pieces, tensor.shape, strict=True):
        if len(extra) or len(piece) != 3 + size * rank or piece[:3].tolist() != [2, size, rank]:
            raise InputError(f"{tensor.name} has factors that do not match its header")
        factors.append(piece[3:].reshape(size, rank))
    total, step = math.prod(tensor.shape), max(16 * _STEP // max(rank, 16), 1)
    for start in range(0, total, step):
        indices = np.unravel_index(np.arange(start, min(start + step, total)), tensor.shape, "F")
        with np.errstate(all="ignore"):
            values = math.prod(f[i] for f, i in zip(factors, indices, strict=True)) @ weights
        yield indices, values, np.ones(len(values), np.int64)


def _whole(word: str) -> int:
    if not _INDEX.fullmatch(word):
        raise ValueError
    return int(word)


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return math.nan


def _indices(text: pa.Array) -> NDArray[np.int64]:
    """Each as a whole number, or -1."""
    try:
        return to_numpy(text.cast(pa.int64()))
    except pa.ArrowInvalid:
        words = text.to_pylist()
        return np.array([int(word) if _INDEX.fullmatch(word) else -1 for word in words], np.int64)


def _maps(path: str, order: int) -> list[Any]:
    """The names of each mode's indices, or None, from the .map files beside a .tns file.

    Those of x.tns are x.mode-1.map and so on, or mode-1-users.map if it is the folder's one tensor.
    """
    folder, name = os.path.split(path)
    if not (match := re.fullmatch(r"(.*)\.tns(\.\w+)?", name)) or not os.path.isfile(path):
        return [None] * order
    files = sorted(os.listdir(folder or "."))
    alone = len({other.partition(".tns")[0] for other in files if ".tns" in other}) == 1
    own = f"({re.escape(match[1])}[._-]){'?' * alone}"
    forms = (re.compile(rf"{own}mode-?{k + 1}([._-].*)?\.map(\.\w+)?") for k in range(order))
    found = (next(filter(form.fullmatch, files), None) for form in forms)
    return [other and _names(os.path.join(folder, other)) for other in found]


def _names(path: str) -> pa.Array:
    """A name that is empty or repeated gets its index, so that two indices never become one."""
    try:
        text = b"".join(b or b"" for s in sources(Input(path)) if s for b in whole_lines(s, None))
    except BadText as error:
        raise InputError(f"{path}: {error}") from None
    names = [name.strip() for name in text.decode().rstrip().split("\n")]
    counts = Counter(names)
    return text_array(
        name if name and counts[name] == 1 else f"{name} ({index})".lstrip()
        for index, name in enumerate(names, 1)
    )
