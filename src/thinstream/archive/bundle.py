"""A saved model: a zip of `manifest.json` and `.npy` members, checksummed and free of pickle."""

import json
import math
import os
import tokenize
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.archive.atomic import replacing
from thinstream.errors import ArchiveError

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"
_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, ValueError, OSError, RuntimeError)


def write(path: str | os.PathLike[str], content: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write JSON-ready `content` and `arrays`. A failure leaves any existing file whole."""
    manifest = {"format": "thinstream", "version": FORMAT_VERSION, "content": content}
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as bundle:
        bundle.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest, allow_nan=False))
        for name, array in arrays.items():
            with bundle.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: str | os.PathLike[str]) -> tuple[Any, dict[str, NDArray[Any]]]:
    """Return the content and the arrays, after checking every checksum."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as bundle:
                _verify(bundle, os.fstat(file.fileno()).st_size)
                manifest = json.loads(bundle.read(_MANIFEST))
                if manifest["version"] <= FORMAT_VERSION:
                    return manifest["content"], {
                        member.filename.removesuffix(".npy"): _array(bundle, member)
                        for member in bundle.infolist()
                        if member.filename != _MANIFEST
                    }
        except (*_DAMAGE, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise ArchiveError(f"{path} is damaged, truncated or no .thin file: {error}") from None
    raise ArchiveError(
        f"{path} has format version {manifest['version']}, and this release reads up to "
        f"{FORMAT_VERSION}; upgrade thinstream"
    )


def _verify(bundle: zipfile.ZipFile, size: int) -> None:
    """Members are stored as they are, side by side, so a file never expands beyond its size."""
    members = bundle.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it has a compressed member")
    if sum(member.file_size for member in members) > size:
        raise ValueError("its members are larger than the file")


def _array(bundle: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with bundle.open(member) as data:
        np.lib.format.read_magic(data)
        shape, _, dtype = np.lib.format.read_array_header_1_0(data)
        # Reading a member to its very end is what checks its checksum.
        if data.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{member.filename} is not as long as it says")
        data.seek(0)
        return np.lib.format.read_array(data, allow_pickle=False)
