"""Checks that test_mpi.py runs under `mpiexec -n 4`, in an empty folder."""

import errno
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from mpi4py import MPI

import thinstream as ts
from thinstream.compression import SegmentEncoder
from thinstream.formats.fields import binary
from thinstream.formats.fields.joining import open_fields

WORLD = MPI.COMM_WORLD
T, Y, X = np.ogrid[0:3:12j, 0:3:21j, 0:3:16j]
DATA = np.sin(X * Y / 2 - T) + 3 * Y + 0.01 * np.random.default_rng(0).normal(size=(12, 21, 16))


def first(count):
    """A communicator of the first ranks, or None on the others."""
    comm = WORLD.Split(WORLD.rank < count)
    return comm if WORLD.rank < count else None


def rows(comm):
    edges = {2: [0, 8, 21], 3: [0, 2, 15, 21], 4: [0, 9, 9, 10, 21]}[comm.size]
    return slice(*edges[comm.rank : comm.rank + 2])


def within(path, original, tol=1e-2, name="data"):
    run = ts.open(path)
    restored = np.asarray(run[name])
    np.testing.assert_array_equal(np.isnan(restored), np.isnan(original))
    error = np.sqrt(np.nanmean((restored - original) ** 2)) / np.nanstd(original)
    assert error <= run.summary()["variables"][name]["relative_error"] * (1 + 1e-6) <= tol
    key = (slice(1, None, 2), slice(7, 12, 2))
    np.testing.assert_allclose(run[name][key], restored[key], atol=1e-4 * np.nanstd(original))
    return error


def uneven_and_empty_blocks():
    data = DATA.copy()
    data[:, :2], data[4:, 9, 3:] = 5, np.nan
    for comm in filter(None, map(first, (2, 3, 4))):
        with ts.Compressor(f"{comm.size}.thin", 1e-2, comm=comm, memory="20kB") as out:
            for step, snapshot in enumerate(data):
                out.append({"data": snapshot[rows(comm)], "energy": step / 2}, time=step)
            assert len(out) == 12
        assert within(f"{comm.size}.thin", data) > 0.6e-2
        assert ts.open(f"{comm.size}.thin")["energy"][...].tolist() == [t / 2 for t in range(12)]


def a_quiet_block_gives_up_its_share_of_the_error():
    for name, calm in [("level", 0 * Y), ("smooth", np.sin(X + T))]:
        data = np.where(np.arange(21)[:, None] < 10, calm, DATA - 3 * Y)
        with ts.Compressor(f"{name}.thin", 1e-2, comm=WORLD) as out:
            for snapshot in data:
                out.append(snapshot[rows(WORLD)])
        assert within(f"{name}.thin", data) > 0.9e-2


def a_failure_in_the_codec_reaches_every_rank():
    with ts.Compressor("codec.thin", 1e-2, comm=WORLD) as out:
        for snapshot in DATA:
            out.append({"data": snapshot[rows(WORLD)], "twin": -snapshot[rows(WORLD)]})
        broken = mock.patch.object(SegmentEncoder, "finish", side_effect=MemoryError("no room"))
        with broken if WORLD.rank == 2 else nullcontext(), pytest.raises(MemoryError, match="room"):
            out.flush()
    within("codec.thin", -DATA, name="twin")


def a_cartesian_grid_with_labels():
    counts = np.where(DATA > 9, 0, DATA * 900 - 2000).astype("i2")
    whole = xr.Dataset(
        {
            "data": (("time", "s", "y", "x"), np.stack([DATA, 1e-9 * DATA], 1)),
            "counts": (("x", "y", "time"), counts.T, {"_FillValue": np.int16(0)}),
            "wet": (("time", "y", "x"), DATA > 4),
            "depth": (("y", "x"), DATA[0]),
        },
        {"time": np.arange(12.0), "y": ["é" * n for n in range(21)], "x": np.arange(16)},
    )
    y, x = [slice(0, 5), slice(5, 21)][WORLD.rank % 2], [slice(0, 9), slice(9, 16)][WORLD.rank // 2]
    options = {"comm": WORLD, "offset": {"y": y.start, "x": x.start}, "variable_axis": "s"}
    whole["y"] = whole.y.astype(object)
    with ts.Compressor("grid.thin", 1e-2, **options) as out:
        own = whole.isel(y=y, x=x)
        out.append(own.isel(time=slice(0, 6)))
        out.append(own.isel(time=slice(6, 12)).assign(depth=own.depth + (WORLD.rank == 3)))
    back = ts.open("grid.thin").to_xarray()
    xr.testing.assert_identical(back.wet, whole.wet)
    for index, scale in enumerate([1, 1e-9]):
        assert np.std(back.data.values[:, index] / scale - DATA) <= 1e-2 * DATA.std()
    np.testing.assert_array_equal(back.counts.isnull(), counts.T == 0)
    assert np.nanstd(back.counts.values - counts.T) <= 1e-2 * counts[counts != 0].std()
    moved = DATA[0] + (np.arange(21)[:, None] >= 5) * (np.arange(16) >= 9)
    np.testing.assert_array_equal(back.depth, [DATA[0]] * 6 + [moved] * 6)


def a_restart_on_other_ranks():
    for count, step, end in [(3, 0, 8), (4, 5, 9), (1, 9, 10), (2, 10, 12)]:
        if comm := first(count):
            with ts.Compressor("again.thin", 1e-2, mode="a", comm=comm, split_axis=-1) as out:
                out.truncate(step)
                for snapshot in DATA[step:end]:
                    out.append(np.array_split(snapshot, count, 1)[comm.rank])
    WORLD.Barrier()
    within("again.thin", DATA)


def a_refusal_on_one_rank_changes_nothing_on_any():
    own, odd = DATA[:, rows(WORLD)], WORLD.rank == 2
    with ts.Compressor("refused.thin", 1e-2, comm=WORLD) as out:
        for bad, message in [(own[0, :, 1:], "gap|overlaps"), (own[0].astype("f4"), "disagree")]:
            with pytest.raises(ts.InputError, match=message):
                out.append(bad if odd else own[0], time=0)
        for step, snapshot in enumerate(own):
            out.append(snapshot, time=step)
        for bad, time, message in [
            (own[0] * np.inf, 12, "on rank 2: data in snapshot 12 .*infinity"),
            (own[0, :, 1:], 12, "on rank 2: .*this rank's block has"),
            (own[0], 13, "different values .* of time"),
        ]:
            with pytest.raises(ts.InputError, match=message):
                out.append(*((bad, time) if odd else (own[0], 12)))
        with pytest.raises(RuntimeError, match="rank 0 called append while rank 2 called flush"):
            out.flush() if odd else out.append(own[0], 12)
        full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left"))
        with full, pytest.raises(OSError, match="No space left"):
            out.flush()
    within("refused.thin", DATA)
    with pytest.raises(FileExistsError):
        ts.Compressor("refused.thin", 1e-2, comm=WORLD)
    with pytest.raises(ts.InputError, match=r"rank 2 .*0\.1"):
        ts.Compressor("other.thin", 0.1 if odd else 0.2, comm=WORLD)
    out = ts.Compressor("ghosts.thin", 0.1, comm=WORLD, offset=(4 * WORLD.rank, 0))
    with out, pytest.raises(ts.InputError, match="ghost cells"):
        out.append(DATA[0, :5])


def a_rank_that_leaves_takes_the_others_along():
    def simulate(path, leave):
        with ts.Compressor(path, 1e-2, comm=WORLD) as out:
            for step, snapshot in enumerate(DATA):
                if (step, WORLD.rank) == (7, 3):
                    return leave()
                out.append(snapshot[rows(WORLD)])

    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        simulate("failed.thin", lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="rank 3 called close"):
        simulate("short.thin", lambda: None)
    within("failed.thin", DATA[:7])
    within("short.thin", DATA[:7])


def files_are_split_and_resumed_on_any_ranks():
    variables = {name: DATA * scale for name, scale in zip("abcd", (1, 2, 3, 4), strict=True)}
    if WORLD.rank == 0:
        np.save("short.npy", DATA[:5])
        np.save("long.npy", np.asfortranarray(DATA))
        np.savez("four.npz", **variables)
    WORLD.Barrier()
    for count, name, held in [(3, "short", 0), (4, "long", 5), (1, "long", 12)]:
        if comm := first(count):
            with ts.Compressor("files.thin", 1e-2, mode="a", comm=comm) as out:
                assert out.add_files(open_fields([Path(f"{name}.npy")])) == held
    WORLD.Barrier()
    within("files.thin", DATA)

    shapes, stored = set(), binary.Stored

    def watched(shape, dtype, read):
        return stored(shape, dtype, lambda box: (shapes.add(read(box).shape[1:]), read(box))[1])

    with mock.patch.object(binary, "Stored", watched):
        inputs = open_fields([Path("short.npy")])
    with ts.Compressor("shares.thin", 1e-2, comm=WORLD) as out:
        out.add_files(inputs)
    assert shapes and all(np.prod(shape) <= DATA[0].size / 3 for shape in shapes)

    for comm, path in [(WORLD, "dealt.thin"), (None, f"serial{WORLD.rank}.thin")]:
        with ts.Compressor(path, 1e-2, comm=comm) as out:
            out.add_files(open_fields([Path("four.npz")]))
    for name, values in variables.items():
        assert within("dealt.thin", values, name=name) == within(path, values, name=name)
    assert os.path.getsize("dealt.thin") < os.path.getsize(path) + 100


if __name__ == "__main__":
    uneven_and_empty_blocks()
    a_quiet_block_gives_up_its_share_of_the_error()
    a_failure_in_the_codec_reaches_every_rank()
    a_cartesian_grid_with_labels()
    a_restart_on_other_ranks()
    a_refusal_on_one_rank_changes_nothing_on_any()
    a_rank_that_leaves_takes_the_others_along()
    files_are_split_and_resumed_on_any_ranks()
    print("passed")
