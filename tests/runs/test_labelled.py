"""NetCDF, HDF5, Zarr and xarray objects: everything about a dataset comes back."""

import os
import pickle
import warnings
from pathlib import Path
from unittest import mock

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import thinstream as ts
from thinstream import compression
from thinstream.formats.fields import staging
from thinstream.formats.fields.joining import open_fields


@pytest.fixture
def climate(waves):
    """A dataset as it is stored: packed, filled, on a 360-day calendar, time not always first."""
    packed = (waves(seed=1) * 15000).astype("i2")
    packed[:, :2, :3] = packed[7] = -32767
    sst = (280 + waves()).astype("f4")
    sst[3:, 4:6] = -999
    days = 30.0 * np.arange(24)
    clock = {"units": "days since 0001-01-01", "calendar": "360_day", "bounds": "time_bnds"}
    packing = {"scale_factor": 0.01, "add_offset": 1e5, "_FillValue": np.int16(-32767)}
    return xr.Dataset(
        {
            "sst": (
                ("time", "y", "x"),
                sst,
                {"_FillValue": np.float32(-999), "units": "K", "coordinates": "height"},
            ),
            "p": (("y", "x", "time"), np.moveaxis(packed, 0, -1), packing),
            "ice": (
                ("time", "y"),
                np.arange(288, dtype="i1").reshape(24, 12) % 3,
                {"flag_values": np.arange(3, dtype="i1")},
            ),
            "depth": (("y", "x"), waves(1)[0]),
            "time_bnds": (("time", "side"), np.stack([days, days + 30], 1)),
            "member": ("time", np.array([f"run {'é' * n}" for n in range(24)], object)),
            "height": ((), 1.5),
            "time": ("time", days, clock),
            "y": (
                "y",
                np.linspace(-60, 60, 12, dtype="f4"),
                {"valid_range": np.array([-90, 90], "f4")},
            ),
        },
        attrs={"title": "A\ttest ☃", "version": np.int16(3)},
    )


def save(dataset, name, **options):
    encoding = {
        key: {"_FillValue": None}
        for key, v in dataset.variables.items()
        if "_FillValue" not in v.attrs
    }
    for key, extra in options.pop("encoding", {}).items():
        encoding[key] = encoding.get(key, {}) | extra
    dataset.to_netcdf(name, encoding=encoding, **options)


def assert_restored(original, restored, error, lossy=("sst", "p"), tol=1e-2):
    for name in lossy:
        assert error(original[name].values, restored[name].values) <= tol
        assert (restored[name].dtype, restored[name].dims) == (
            original[name].dtype,
            original[name].dims,
        )
        restored[name].values = original[name].values
    xr.testing.assert_identical(original, restored)


def test_netcdf_comes_back(climate, command, error):
    save(climate, "in.nc")
    summary = command("compress", "in.nc", "--tol", "1e-2", "-o", "run.thin")
    assert [name for name, v in summary["variables"].items() if not v["exact"]] == ["sst", "p"]
    command("extract", "run.thin", "-o", "back.nc")
    assert_restored(xr.load_dataset("in.nc"), xr.load_dataset("back.nc"), error)
    assert_restored(xr.load_dataset("in.nc"), ts.open("run.thin").to_xarray(), error)
    with netCDF4.Dataset("in.nc") as original, netCDF4.Dataset("back.nc") as back:
        assert type(back.version) is np.int16
        for name, variable in original.variables.items():
            assert (back[name].dtype, back[name].dimensions) == (
                variable.dtype,
                variable.dimensions,
            )
            assert repr(sorted(back[name].__dict__.items())) == repr(
                sorted(variable.__dict__.items())
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_comes_back(version, climate, command, error):
    pytest.importorskip("zarr")
    xr.decode_cf(climate).to_zarr(
        "in.zarr", zarr_format=version, encoding={"sst": {"chunks": (10, 5, 16)}}
    )
    command("compress", "in.zarr", "--tol", "1e-2", "-o", "run.thin")
    for _ in range(2):
        command("extract", "run.thin", "-o", "back.zarr")
    original = xr.load_dataset("in.zarr", engine="zarr")
    assert_restored(original, xr.load_dataset("back.zarr", engine="zarr"), error)
    os.mkdir("mine.zarr")
    os.mkdir("mine.zarr/thesis")
    assert "no Zarr store" in command.refused("extract", "run.thin", "-o", "mine.zarr")
    assert sorted(os.listdir()) == ["back.zarr", "in.zarr", "mine.zarr", "run.thin"]


def test_extracting_a_part(climate, command):
    save(climate, "in.nc")
    command("compress", "in.nc", "--tol", "1e-2", "-o", "run.thin")
    whole = ts.open("run.thin").to_xarray()
    command(
        "extract",
        "run.thin",
        "--var",
        "sst",
        "--time",
        "3:20:4",
        "--box",
        "x=2:9,y=-1",
        "-o",
        "a.nc",
    )
    part = xr.load_dataset("a.nc")
    assert set(part.variables) == {"sst", "time", "time_bnds", "y", "height"}
    xr.testing.assert_allclose(
        part.sst, whole.sst.isel(time=slice(3, 20, 4), x=slice(2, 9), y=[-1])
    )
    command("extract", "run.thin", "--var", "p", "--box", ":4,1:3", "-o", "p.npy")
    np.testing.assert_allclose(
        np.load("p.npy"), whole.p.transpose("time", ...)[:, :4, 1:3], atol=0.011
    )
    command("extract", "run.thin", "-o", "all.npz")
    assert np.load("all.npz")["member"].tolist() == whole.member.values.tolist()
    for flags, message in [
        ([], "one of sst, p"),
        (["--var", "q"], "no variable 'q'"),
        (["--var", "p", "--time", "24"], "none of the 24"),
        (["--var", "p", "--box", "z=1:2"], "no dimension 'z'"),
        (["--var", "p", "--time", "1.5"], "takes indices"),
    ]:
        assert message in command.refused("extract", "run.thin", *flags, "-o", "p.npy")
    assert np.load("p.npy").shape == (24, 4, 2)


@pytest.mark.parametrize("flags", [["--max-error", "2"], ["--relative-to", "norm"]])
def test_bounds_on_packed_values_are_in_their_units(flags, climate, command, error):
    climate.p.attrs["add_offset"] = -50.0
    save(climate, "in.nc")
    command("compress", "in.nc", "--tol", "0.1", *flags, "-o", "run.thin")
    original, restored = xr.load_dataset("in.nc").p.values, ts.open("run.thin")["p"][...]
    assert error(original, restored, "norm") <= 0.1
    assert np.nanmax(np.abs(original - restored)) <= (2 if "2" in flags else np.inf)


def test_no_value_comes_back_as_missing(waves, command, error):
    counts = np.rint(8 * waves()).astype("i2")
    share = np.clip(waves(), 0, 1)
    variables = {
        "counts": (("time", "y", "x"), counts, {"_FillValue": np.int16(0)}),
        "share": (("time", "y", "x"), share, {"valid_range": [0.0, 1.0]}),
    }
    save(xr.Dataset(variables), "in.nc")
    command("compress", "in.nc", "--tol", "0.3", "-o", "run.thin")
    command("extract", "run.thin", "-o", "back.nc")
    with netCDF4.Dataset("back.nc") as back:
        assert error(np.ma.masked_equal(counts, 0), back["counts"][:]) <= 0.3
        assert error(share, back["share"][:]) <= 0.3


def test_unwritten_records_are_missing(waves, command, error):
    data = waves(dtype="f4")
    with netCDF4.Dataset("in.nc", "w", format="NETCDF3_CLASSIC") as file:
        for name, size in zip(("record", "y", "x"), data.shape, strict=True):
            file.createDimension(name, size)
        file.createVariable("u", "f4", ("record", "y", "x"))[:20] = data[:20]
    command("compress", "in.nc", "--tol", "1e-2", "-o", "run.thin")
    data[20:] = np.nan
    assert error(data, ts.open("run.thin")[...]) <= 1e-2


def test_a_cut_netcdf_file_is_refused(climate, command):
    for kind in ("NETCDF3_64BIT", "NETCDF4"):
        save(climate.drop_vars("member"), "in.nc", format=kind, unlimited_dims=[])
        os.truncate("in.nc", os.path.getsize("in.nc") - 2000)
        assert "damaged" in command.refused("compress", "in.nc", "--tol", "0.1", "-o", "run.thin")
        assert not os.path.exists("run.thin")


def test_a_time_dimension_that_cannot_be_told(waves, command, error):
    data = waves()
    save(xr.Dataset({"u": (("a", "Cycle", "b"), data.swapaxes(0, 1))}), "in.nc")
    arguments = ["compress", "in.nc", "--tol", "1e-2", "-o", "run.thin"]
    assert "--time-dim with one of a, Cycle, b" in command.refused(*arguments)
    assert "it has a, Cycle, b" in command.refused(*arguments, "--time-dim", "t")
    assert command(*arguments, "--time-dim", "cycle")["rows"] == 24
    command("extract", "run.thin", "-o", "back.npy")
    assert error(data, np.load("back.npy")) <= 1e-2


def test_chunks_along_time_are_read_once(waves, command, monkeypatch):
    data = waves(40)
    save(
        xr.Dataset({"u": (("time", "y", "x"), data)}),
        "in.nc",
        encoding={"u": {"chunksizes": (25, 5, 3)}},
    )

    monkeypatch.setattr(staging, "STAGE_BYTES", 7000)
    read, cells = staging.AlongTime._read, []
    monkeypatch.setattr(staging.AlongTime, "_read", lambda *a: cells.append(read(*a)) or cells[-1])
    (fields,) = open_fields([Path("in.nc")])
    blocks = [fields.read("u", slice(t, min(40, t + 3))) for t in range(0, 40, 3)]
    fields.release()
    np.testing.assert_array_equal(np.concatenate(blocks), data)
    assert sum(tile.size for tile in cells) == data.size
    assert max(tile.nbytes for tile in cells) <= 7000


def test_plain_hdf5_with_groups(waves, command, error):
    u, v = waves(12, (12, 5)), waves(12, (7,), seed=1, dtype="f2")
    with h5py.File("in.h5", "w") as file:
        file["flow/u"], file["v"], file["grid/x"] = u, v, np.arange(5.0)
        file["flow"].attrs["solver"] = "spectral"
    assert command("compress", "in.h5", "--tol", "1e-2", "-o", "run.thin")["rows"] == 12
    command("extract", "run.thin", "-o", "back.nc")
    with netCDF4.Dataset("back.nc") as back:
        assert error(u, back["flow/u"][:]) <= 1e-2 and error(v, back["v"][:]) <= 1e-2
        assert back["grid/x"][:].tolist() == [0, 1, 2, 3, 4]
        assert back["flow"].solver == "spectral"


def test_files_with_their_own_epochs_and_packing(waves, command, error):
    data, names = 280 + 9 * waves(), ["march.nc", "january.nc", "february.nc"]
    dates = np.datetime64("2001-01-01", "ns") + np.arange(24) * np.timedelta64(12, "h")
    for name, part in zip(names, (slice(16, 24), slice(0, 7), slice(7, 16)), strict=True):
        packing = {
            "dtype": "i2",
            "scale_factor": 1e-3 * (1 + part.start),
            "add_offset": 280.0 + part.start,
            "_FillValue": -32767,
        }
        dataset = xr.Dataset({"t": (("time", "y", "x"), data[part])}, {"time": dates[part]})
        dataset.assign(written=name).to_netcdf(name, encoding={"t": packing})
    command("compress", *names, "--tol", "1e-2", "-o", "run.thin")
    command("extract", "run.thin", "-o", "back.nc")
    back = xr.load_dataset("back.nc")
    np.testing.assert_array_equal(back.time, dates)
    assert (
        error(np.concatenate([xr.load_dataset(names[i]).t for i in (1, 2, 0)]), back.t.values)
        <= 1e-2
    )
    assert back.written.values.tolist() == [names[1]] * 7 + [names[2]] * 9 + [names[0]] * 8


def test_a_file_for_each_variable(waves, command, error):
    data = {stem: waves(seed=seed) for seed, stem in enumerate(["p", "u10", "u500"])}
    for stem, values in data.items():
        save(
            xr.Dataset({stem[0]: (("time", "y", "x"), values)}, {"time": np.arange(24)}),
            f"{stem}.nc",
        )
    command("compress", "p.nc", "u10.nc", "u500.nc", "--tol", "1e-2", "-o", "run.thin")
    for name, stem in {"p": "p", "u_u10": "u10", "u_u500": "u500"}.items():
        assert error(data[stem], ts.open("run.thin")[name][...]) <= 1e-2
    save(xr.load_dataset("p.nc").assign_coords(time=np.arange(1, 25)), "p.nc")
    assert "disagree about time" in command.refused(
        "compress", "p.nc", "u10.nc", "--tol", "0.1", "-o", "x.thin"
    )


def test_a_file_for_each_snapshot(climate, command, error):
    dataset = xr.decode_cf(climate)[["sst"]].isel(time=slice(0, 11))
    for step in range(11):
        dataset.isel(time=step).to_netcdf(f"out_{step}.nc")
    command("compress", *sorted(os.listdir()), "--tol", "1e-2", "-o", "run.thin")
    restored = ts.open("run.thin").to_xarray()
    assert error(dataset.sst.values, restored.sst.values) <= 1e-2
    np.testing.assert_array_equal(restored.time, dataset.time)


def test_files_that_are_not_one_run(climate, command):
    save(climate.isel(time=slice(0, 12)), "a.nc")
    later = climate.isel(time=slice(12, 24))
    for other, message in [
        (later.assign(y=later.y + 1), "y differs"),
        (later.isel(x=slice(1, None)), "has the shape"),
        (later.drop_vars("p"), "only one of them holds p"),
        (later.assign(sst=later.sst.assign_attrs(units="degC")), "is in degC"),
    ]:
        save(other, "b.nc")
        assert message in command.refused(
            "compress", "a.nc", "b.nc", "--tol", "0.1", "-o", "run.thin"
        )


def test_resume_refuses_times_that_go_back(climate, command):
    save(climate, "a.nc")
    save(climate.isel(time=slice(12, 24)), "b.nc")
    command("compress", "a.nc", "--tol", "0.1", "-o", "run.thin")
    assert "does not continue" in command.refused("compress", "b.nc", "--resume", "-o", "run.thin")


def test_xarray_datasets_with_a_time_dimension(climate, path, error):
    dataset = xr.decode_cf(climate)
    with ts.Compressor(path, tol=1e-2) as out:
        for step in range(0, 24, 5):
            out.append(dataset.isel(time=slice(step, step + 5)))
    assert_restored(dataset, ts.open(path).to_xarray(), error)


def test_xarray_snapshots(waves, path, error, command):
    dates = np.datetime64("2020-01-01", "ns") + np.arange(24) * np.timedelta64(1500, "ms")
    coords = {
        "time": dates,
        "y": np.arange(12),
        "height": 2.0,
        "lead": ("time", np.arange(24) // 9),
    }
    array = xr.DataArray(waves(), coords, ("time", "y", "x"), "u", {"units": "m/s"})
    with ts.Compressor(path, tol=1e-2) as out:
        for step, snapshot in enumerate(array):
            out.append(snapshot)
            if step == 4:
                out.flush()
        with pytest.raises(ts.InputError, match="leave out time="):
            out.append(array[0], time=3)
    command("extract", path, "-o", "back.nc")
    for restored in (ts.open(path).to_xarray(), xr.load_dataset("back.nc")):
        assert_restored(array.to_dataset(), restored, error, lossy=["u"])


def test_xarray_opens_a_run(climate, command, error):
    save(climate, "in.nc")
    command("compress", "in.nc", "--tol", "1e-2", "-o", "run.thin")
    assert_restored(xr.load_dataset("in.nc"), xr.load_dataset("run.thin"), error)
    raw = xr.open_dataset("run.thin", decode_cf=False, drop_variables="sst")
    assert (raw.p.dtype, raw.time.dtype, "sst" in raw) == (np.int16, np.float64, False)
    whole = xr.load_dataset("run.thin")
    for key in [{"time": 3, "y": 2, "x": 5}, {"time": [9, 2], "x": slice(None, None, -3)}]:
        xr.testing.assert_allclose(xr.open_dataset("run.thin").isel(key), whole.isel(key))


def test_xarray_decodes_only_what_is_asked_for(path, waves, monkeypatch, error):
    pytest.importorskip("dask")
    data = np.ma.masked_less((100 * waves()).astype("i2"), -90)
    with ts.Compressor(path, tol=1e-2) as out:
        for step, snapshot in enumerate(data):
            out.append({"u": snapshot, "v": 1.0 * snapshot}, time=step)
            if step % 10 == 9:
                out.flush()
    decoded = mock.Mock(wraps=compression.decode_blocks)
    monkeypatch.setattr(compression, "decode_blocks", decoded)
    lazy = pickle.loads(pickle.dumps(xr.open_dataset(path, chunks={})))
    assert (lazy.u.chunks[0], decoded.call_count) == ((10, 10, 4), 0)
    lazy.u[12:14].load()
    assert decoded.call_count == 1
    assert error(data, lazy.u.values) <= 1e-2
    with warnings.catch_warnings(action="ignore"):  # xarray's, that these chunks cut segments
        small = xr.open_dataset(path, chunks={"time": 7, "dim_0": 5})
    xr.testing.assert_allclose(small.mean("time"), lazy.mean("time"), atol=1e-3)
