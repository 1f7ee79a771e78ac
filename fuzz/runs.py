"""Fuzz the parser of compressed runs and the decoder behind it: python fuzz/runs.py [-runs=N].

Checksums would stop nearly every mutation, so an input is a list of edits to the notes and blobs of
a sound run, which is then written with checksums that hold. Reading it may only succeed or raise
InputError, within libFuzzer's limits on time and memory.
"""

import atexit
import copy
import math
import os
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import atheris
import numpy as np
import xarray as xr

# Kernels are compiled apart from the usual cache, so that a read out of bounds raises.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), "thinstream-fuzz-kernels")
import thinstream.compression  # noqa: F401  Numba cannot compile instrumented code

with atheris.instrument_imports(include=["thinstream"]):
    from thinstream import InputError, runs
    from thinstream.archive import log
    from thinstream.formats.fields.writers import write
    from thinstream.runs import records
    from thinstream.runs.selecting import select

FOLDER = Path(tempfile.mkdtemp())
atexit.register(shutil.rmtree, FOLDER)
(FOLDER / "out").mkdir()
PATH = FOLDER / "run.thin"
ODD = [None, True, -1, 0, 1, 2, 3, 2**20, 2**31, 2**47, 10**400, 0.5, 1e308, math.inf, math.nan]
ODD += ["", "u", "time", "coded", "fixed", "exact", "../x", [], {}, [[]], [2**30], {"<f4": 1}]
ODD += ["|O", "<U9999999", "<f2", ">f8", "<M8[s]", "|b1", "<c16", "|V0", [["a", "<f4", [3]]]]
ODD += [{"scale_factor": "x"}, {"_FillValue": [1, [2]]}, {"units": "days since 1"}, {"<U9": "a"}]


def sound_runs():
    """The notes and blobs of runs that use every kind of record and of piece."""
    t, y, x = np.ogrid[0:3:9j, 0:3:10j, 0:3:18j]
    wave = np.sin(x * y - t) + 0.01 * np.random.default_rng(0).normal(size=(9, 10, 18))
    counts = np.where(wave > 0.9, 0, 900 * wave).astype("i2")
    dataset = xr.Dataset(
        {
            "u": (("time", "y", "x"), np.where(wave < -0.9, np.nan, wave), {"add_offset": 2.0}),
            "n": (("time", "y", "x"), counts, {"_FillValue": np.int16(0)}),
            "s": (("time", "k", "x"), wave[:, :2].astype("f4")),
            "label": ("time", list("abcdefghi")),
        },
        {"time": np.arange(9.0), "x": np.arange(18)},
    )
    for options in [{"tol": 0.1}, {"tol": 1e-2, "max_error": 0.01}, {"tol": 1e-15}]:
        with runs.Compressor(PATH, mode="w", variable_axis="k", **options) as out:
            out.append(dataset)
            out.flush()
            out.truncate(7)
            out.append(dataset)
        found = log.scan(PATH)
        items = [
            [record.note, [found.read(record.blob(k), "") for k in range(record.blobs)]]
            for record in found.records
        ]
        items[1][0] |= records.blocks_note([runs.open(PATH).contents.layout.whole()])
        yield items


def places(value):
    """Every (container, key) in a note."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def edit(choose, items):
    note, blobs = item = choose.PickValueInList(items)
    kind = choose.ConsumeIntInRange(0, 9)
    if kind < 4 and (spots := list(places(note))):
        container, key = choose.PickValueInList(spots)
        if kind == 0:
            del container[key]
        else:
            other, at = choose.PickValueInList(spots)
            container[key] = copy.deepcopy(other[at] if kind == 1 else choose.PickValueInList(ODD))
    elif kind == 4:
        items.insert(choose.ConsumeIntInRange(0, len(items)), copy.deepcopy(item))
    elif blobs:
        index = choose.ConsumeIntInRange(0, len(blobs) - 1)
        blob = blobs[index]
        at = choose.ConsumeIntInRange(0, min(len(blob), 96) if kind < 8 else len(blob))
        new = choose.ConsumeBytes(choose.ConsumeIntInRange(0, 3))
        blobs[index] = blob[:at] + new + blob[at + (len(new) if kind % 2 else 1) :]


def read_all(suffix):
    run = runs.open(PATH)
    summary = run.summary()
    run.verify()
    sizes = [math.prod(n or 1 for n in v.shape) * v.dtype.itemsize for v in run.variables.values()]
    small = sum(sizes) < 1e7
    for variable in run.variables.values():
        variable[... if small else (slice(1),) * variable.ndim]
    if suffix and small and summary["rows"]:
        with suppress(OSError):
            write(select(run), FOLDER / "out" / f"back{suffix}")
        assert set(os.listdir(FOLDER)) == {"out", "run.thin"}
        assert all(name.startswith("back.") for name in os.listdir(FOLDER / "out"))


def one_input(data):
    choose = atheris.FuzzedDataProvider(data)
    items = copy.deepcopy(choose.PickValueInList(SOUND))
    for _ in range(choose.ConsumeIntInRange(1, 4)):
        edit(choose, items)
    writer = log.Writer(PATH, "w")
    for note, blobs in items:
        writer.append(note, blobs, len(blobs))
    writer.commit()
    writer.release()
    try:
        with warnings.catch_warnings(action="ignore"):
            read_all(choose.PickValueInList([""] * 20 + [".npz", ".nc", ".nc", ".zarr"]))
    except InputError as error:
        if "index is out of bounds" in str(error):  # Numba's words: it would have read wild memory
            raise


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # nothing here needs to last
    SOUND = list(sound_runs())
    limits = ["-rss_limit_mb=1500", "-timeout=20", "-max_len=48", "-len_control=0"]
    atheris.Setup([sys.argv[0], *limits, *sys.argv[1:]], one_input)
    atheris.Fuzz()
