"""A saved model: a zip of `manifest.json` and `.npy` members, checksummed and free of pickle."""

import json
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
                _verify(bundle)
                manifest = json.loads(bundle.read(_MANIFEST))
                if manifest["version"] <= FORMAT_VERSION:
                    return manifest["content"], {
                        name.removesuffix(".npy"): np.lib.format.read_array(bundle.open(name))
                        for name in bundle.namelist()
                        if name != _MANIFEST
                    }
        except (*_DAMAGE, TypeError, tokenize.TokenError) as error:
            raise ArchiveError(f"{path} is damaged, truncated or no .thin file: {error}") from None
    raise ArchiveError(
        f"{path} has format version {manifest['version']}, and this release reads up to "
        f"{FORMAT_VERSION}; upgrade thinstream"
    )


def _verify(bundle: zipfile.ZipFile) -> None:
    # Members are stored as they are, so a file can never expand beyond its own size.
    if any(member.compress_type != zipfile.ZIP_STORED for member in bundle.infolist()):
        raise ValueError("it has a compressed member")
    if (name := bundle.testzip()) is not None:
        raise ValueError(f"{name} fails its checksum")
