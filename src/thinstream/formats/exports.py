"""A model's factors and their labels, in the formats of other programs.

`core` is a Tucker core, or a vector of weights or singular values.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from thinstream.algebra.arrays import Floats
from thinstream.archive.atomic import replacing
from thinstream.errors import InputError
from thinstream.formats.buffers import TEXT, text_array, text_parts, to_arrow
from thinstream.formats.outputs import FORMULA

_ENDINGS = {".csv": "csv", ".parquet": "parquet", ".pq": "parquet", ".npz": "npz"}
_ENDINGS |= dict.fromkeys([".txt", ".ttb", ".tns", ".ktns"], "ttb")
_MOST_PADDED_BYTES = 1 << 31


class Mode(NamedTuple):
    """Row i of `factor` belongs to `labels[i]`."""

    name: str
    labels: pa.Array
    factor: Floats


def choose(kind: str | None, output: Path, stem: str) -> tuple[str, Path]:
    """The format, and the file, which is named after `stem` if `output` is a folder."""
    implied = None if output.is_dir() else _ENDINGS.get(output.suffix.lower())
    if kind is None and not implied and output.suffix and not output.is_dir():
        raise InputError(f"{output} should end in .csv, .parquet, .npz or .txt; or give --format")
    kind = (kind or implied or "csv").lower()
    if kind not in WRITERS:
        raise InputError(f"--format must be one of {', '.join(WRITERS)} for a model, not {kind!r}")
    if implied not in (None, kind) and implied != "ttb":
        raise InputError(f"--format {kind} disagrees with the ending of {output}")
    ending = ".txt" if kind == "ttb" else f".{kind}"
    return kind, output / f"{stem}{ending}" if output.is_dir() else output


def _table(core: Floats, modes: Sequence[Mode], text: Callable[[pa.Array], pa.Array]) -> pa.Table:
    """The core's rows and then each factor's. Columns beyond a mode's rank are null."""
    width = max(mode.factor.shape[1] for mode in modes)
    names = ["part", "mode", "label", *(f"component_{k + 1}" for k in range(width))]
    places = (" ".join(str(k + 1) for k in place) for place in np.ndindex(core.shape[:-1]))
    head = Mode("", text_array(places), core.reshape(-1, core.shape[-1]))
    tables = []
    for mode in (head, *modes):
        count, rank = mode.factor.shape
        part = "factor" if mode is not head else "core" if core.ndim > 1 else "weights"
        columns = [pa.repeat(text(text_array([word]))[0], count) for word in (part, mode.name)]
        columns += [text(mode.labels.cast(TEXT)), *map(to_arrow, mode.factor.T.astype(core.dtype))]
        columns += [pa.nulls(count, columns[-1].type)] * (width - rank)
        tables.append(pa.Table.from_arrays(columns, names))
    return pa.concat_tables(tables)


def _csv(path: Path, core: Floats, modes: Sequence[Mode]) -> list[Path]:
    def inert(texts: pa.Array) -> pa.Array:
        return pc.replace_substring_regex(texts, FORMULA, r"'\1", max_replacements=1)

    with replacing(path) as temporary:
        csv.write_csv(_table(core, modes, inert), temporary)
    return [path]


def _parquet(path: Path, core: Floats, modes: Sequence[Mode]) -> list[Path]:
    from pyarrow import parquet

    with replacing(path) as temporary:
        parquet.write_table(_table(core, modes, lambda texts: texts), temporary)
    return [path]


def _npz(path: Path, core: Floats, modes: Sequence[Mode]) -> list[Path]:
    arrays = {"core" if core.ndim > 1 else "weights": core}
    arrays["modes"] = np.array([mode.name for mode in modes])
    for number, (name, labels, factor) in enumerate(modes):
        if labels.type == TEXT:
            longest = np.diff(text_parts(labels)[0]).max(initial=0)
            if 4 * longest * len(labels) > _MOST_PADDED_BYTES:
                raise InputError(
                    f".npz would pad every label of {name} to {longest:,} characters; use .parquet"
                )
        arrays |= {f"factor_{number}": factor, f"labels_{number}": np.array(labels.to_pylist())}
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    return [path]


def _toolbox(path: Path, core: Floats, modes: Sequence[Mode]) -> list[Path]:
    """A ktensor, or a Tucker core with a file for each matrix. Labels go in .map files."""
    paths: list[Path] = []
    with ExitStack() as stack:

        def create(ending: str) -> IO[bytes]:
            paths.append(path.with_name(path.stem + ending) if ending else path)
            return stack.enter_context(stack.enter_context(replacing(paths[-1])).open("wb"))

        file = create("")
        if core.ndim == 1:
            _heading(file, "ktensor", [len(mode.factor) for mode in modes])
            file.write(f"{len(core)}\n".encode())
            _numbers(file, core[np.newaxis])
        else:
            _heading(file, "tensor", core.shape)
            _numbers(file, core.reshape(-1, 1, order="F"))
        for number, mode in enumerate(modes, 1):
            own = file if core.ndim == 1 else create(f".mode-{number}{path.suffix}")
            _heading(own, "matrix", mode.factor.shape)
            _numbers(own, mode.factor)
            lines = (" ".join(str(label).splitlines()) for label in mode.labels.to_pylist())
            create(f".mode-{number}.map").writelines(f"{line}\n".encode() for line in lines)
    return paths


def _heading(file: IO[bytes], kind: str, shape: Sequence[int]) -> None:
    file.write(f"{kind}\n{len(shape)}\n{' '.join(map(str, shape))}\n".encode())


def _numbers(file: IO[bytes], rows: Floats) -> None:
    table = pa.Table.from_arrays(list(map(to_arrow, rows.T)), [""] * rows.shape[1])
    csv.write_csv(table, file, csv.WriteOptions(include_header=False, delimiter=" "))


WRITERS = {"csv": _csv, "parquet": _parquet, "npz": _npz, "ttb": _toolbox}
