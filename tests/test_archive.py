"""A saved model's file: whole or refused, and never a way to run code."""

import errno
import io
import json
import os
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinstream as ts


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("archive") / "model.thin"
    ts.save(ts.StreamingSVD(2, window=5).update(np.diag([3.0, 2, 1])), path)
    return path


def rewritten(saved, name, change, compression=zipfile.ZIP_STORED):
    """A copy with valid checksums, in which one member is changed."""
    path = saved.with_name("other.thin")
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w", compression) as target:
        for member in source.namelist():
            data = source.read(member)
            target.writestr(member, change(data) if member.endswith(name) else data)
    return path


def npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


@given(st.data())
def test_a_flipped_bit_is_reported_or_harmless(saved, data):
    original, path = saved.read_bytes(), saved.with_name("other.thin")
    for place in data.draw(st.lists(st.integers(0, 8 * len(original) - 1), min_size=8)):
        damaged = bytearray(original)
        damaged[place // 8] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            ts.save(ts.load(path), path)
        except ts.ArchiveError as error:
            assert "damaged" in str(error)
        else:
            assert path.read_bytes() == original


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_reported(saved, share):
    original, path = saved.read_bytes(), saved.with_name("other.thin")
    path.write_bytes(original[: int(share * len(original))])
    with pytest.raises(ts.ArchiveError, match="truncated"):
        ts.load(path)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("json", lambda text: json.dumps(json.loads(text) | {"version": 99}), "upgrade"),
        ("json", lambda text: json.dumps(json.loads(text) | {"content": [1]}), "no kind"),
        ("json", lambda text: text.replace(b'"StreamingSVD"', b'"Popen"'), "Popen"),
        ("json", lambda text: "[" * 100_000, "damaged"),
        ("spectra.npy", lambda _: npy(np.array([print], object)), "damaged"),
        ("spectra.npy", lambda data: data.replace(b"2), }         ", b"9999999999), }"), "as long"),
        ("cell_slots.npy", lambda _: npy(np.full((3, 2), 3)), "tables disagree"),
        ("ids/0.npy", lambda _: npy(np.zeros(3, int)), "repeated"),
        ("bases/1.npy", lambda _: npy(np.zeros((3, 1))), "disagree"),
        ("log/coords.npy", lambda _: npy(np.full((3, 2), -1)), "invalid id"),
    ],
)
def test_a_file_that_no_release_wrote_is_refused(saved, name, change, named):
    with pytest.raises(ts.ArchiveError, match=named):
        ts.load(rewritten(saved, name, change))


def test_a_file_cannot_expand(saved):
    with pytest.raises(ts.ArchiveError, match="compressed member"):
        ts.load(rewritten(saved, "nothing", None, zipfile.ZIP_DEFLATED))


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "model.thin").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*model\.thin"):
        ts.save(ts.StreamingSVD(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_only_models_are_saved_and_only_to_ordinary_files(tmp_path):
    with pytest.raises(ts.InputError, match="cannot save a ndarray"):
        ts.save(np.eye(2), tmp_path / "model.thin")
    with pytest.raises(ts.InputError, match="no ordinary file"):
        ts.save(ts.StreamingSVD(), tmp_path)
