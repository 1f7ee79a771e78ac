"""Readers for arrays stored as plain bytes: .npy, .npz and TuckerMPI's raw files.

They seek and read, because the pages of a memory map would count as this process's memory.
"""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.fields.layout import TIME, UNNAMED, Box, Fields
from thinstream.formats.fields.staging import Stored, stored_fields, unnamed_dims

_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


class _Handles:
    """The members of a zip, or one plain file, opened on demand until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str | None, IO[bytes]] = {}
        self._zip: zipfile.ZipFile | None = None
        self._stack = ExitStack()

    def archive(self) -> zipfile.ZipFile:
        if self._zip is None:
            self._zip = self._stack.enter_context(zipfile.ZipFile(self.path))
        return self._zip

    def get(self, member: str | None = None) -> IO[bytes]:
        if member not in self._files:
            file = self.path.open("rb") if member is None else self.archive().open(member)
            self._files[member] = self._stack.enter_context(file)
        return self._files[member]

    def close(self) -> None:
        self._stack.close()
        self._files, self._zip = {}, None


def open_numpy(path: Path, zipped: bool, time_dim: str | None, one_snapshot: bool) -> Fields:
    """A .npy file is one variable; each member of a .npz file is one."""
    handles, arrays = _Handles(path), {}
    try:
        if not zipped:
            arrays[UNNAMED] = _npy(handles.get, str(path), path.stat().st_size)
        for member in handles.archive().infolist() if zipped else ():
            name = member.filename.removesuffix(".npy")
            opened = partial(handles.get, member.filename)
            arrays[name] = _npy(opened, f"{path}: {name}", member.file_size)
    except _ZIP_DAMAGE as error:
        raise InputError(f"{path} is damaged: {error}") from None
    finally:
        handles.close()
    dims = unnamed_dims(str(path), arrays, time_dim, one_snapshot)
    return stored_fields(str(path), TIME, arrays, dims, {}, handles.close)


def open_raw(paths: Sequence[Path], sizes: Sequence[int], dtype: np.dtype[Any]) -> list[Fields]:
    """Headerless files whose first index runs fastest.

    `sizes` ends with the number of snapshots in all the files, or describes each of several files
    that hold one snapshot. Axes come out reversed, time first, so that no byte moves.
    """
    lengths = [path.stat().st_size for path in paths]
    total = math.prod(sizes) * dtype.itemsize
    per_file = len(paths) > 1 and total in lengths and sum(lengths) != total
    shape = tuple(reversed(sizes if per_file else sizes[:-1]))
    snapshot = math.prod(shape) * dtype.itemsize
    wanted = f"{' x '.join(map(str, sizes))} values of {dtype}"
    if per_file or len(paths) == 1:
        for path, length in zip(paths, lengths, strict=True):
            _check_size(str(path), length, total, wanted, dtype)
    else:
        for path, length in zip(paths, lengths, strict=True):
            if length % snapshot or not length:
                whole = max(1, round(length / snapshot))
                _check_size(str(path), length, whole * snapshot, f"{whole} of the snapshots", dtype)
        _check_size(f"the set of {len(paths)} files", sum(lengths), total, wanted, dtype)
    found = []
    for path, length in zip(paths, lengths, strict=True):
        handles = _Handles(path)
        arrays = {UNNAMED: _array(handles.get, str(path), 0, (length // snapshot, *shape), dtype)}
        dims = unnamed_dims(str(path), arrays, None, one_snapshot=False)
        found.append(stored_fields(str(path), TIME, arrays, dims, {}, handles.close))
    return found


def _check_size(source: str, length: int, needed: int, wanted: str, dtype: np.dtype[Any]) -> None:
    if length == needed:
        return
    fits = [bits for bits in (32, 64) if length * dtype.itemsize * 8 == needed * bits]
    raise InputError(
        f"{source} is too {'short' if length < needed else 'long'}: it has {length:,} bytes, "
        f"and {wanted} take {needed:,}" + (f"; is it --dtype float{fits[0]}?" if fits else "")
    )


def _npy(opened: Callable[[], IO[bytes]], source: str, size: int) -> Stored:
    file = opened()
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = header(file)
    except (ValueError, tokenize.TokenError) as error:
        raise InputError(f"{source} is no readable .npy array: {error}") from None
    if dtype.hasobject:
        raise InputError(f"{source} holds pickled objects, which are never read")
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    _check_size(source, size, needed, f"its header and {shape} values of {dtype}", np.dtype("V0"))
    if not fortran:
        return _array(opened, source, file.tell(), shape, dtype)
    flipped = _array(opened, source, file.tell(), shape[::-1], dtype)
    return Stored(shape, dtype, lambda box: flipped.read(box[::-1]).T, fortran=True)


def _array(
    opened: Callable[[], IO[bytes]],
    source: str,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Stored:
    """A C-ordered array that starts at `offset`. A box costs a read per contiguous piece."""

    def read(box: Box) -> NDArray[Any]:
        out = np.empty([part.stop - part.start for part in box], dtype)
        if not out.nbytes:
            return out
        cut = max((k for k, size in enumerate(shape) if out.shape[k] != size), default=0)
        strides = [math.prod(shape[k + 1 :]) * dtype.itemsize for k in range(len(shape))]
        corner = offset + sum(part.start * step for part, step in zip(box, strides, strict=True))
        pieces = out.reshape(math.prod(out.shape[:cut]), -1).view(np.uint8)
        try:
            file: Any = opened()
            for index, piece in zip(np.ndindex(out.shape[:cut]), pieces, strict=True):
                file.seek(corner + sum(i * step for i, step in zip(index, strides, strict=False)))
                if file.readinto(piece) != piece.size:
                    raise EOFError("it ends early")
        except _ZIP_DAMAGE as error:
            raise InputError(f"{source} is damaged: {error}") from None
        return out

    return Stored(shape, dtype, read)
