"""`Compressor` and `open` on arrays."""

import datetime
import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import thinstream as ts
from thinstream.compression import SegmentEncoder, core
from thinstream.errors import InputError
from thinstream.runs import exact


def written(path, snapshots, every=None, **options):
    with ts.Compressor(path, mode="w", **options) as out:
        for step, snapshot in enumerate(snapshots, 1):
            out.append(snapshot)
            if every and step % every == 0:
                out.flush()
    return ts.open(path)


@pytest.mark.parametrize("relative_to", ["spread", "norm"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-6])
def test_each_variable_meets_the_tolerance(tol, dtype, relative_to, path, waves, error):
    data = {"pressure": 1e5 + 300 * waves(dtype=dtype), "trace": 1e-9 * waves(seed=1, dtype=dtype)}
    steps = [{name: values[t] for name, values in data.items()} for t in range(24)]
    run = written(path, steps, every=10, tol=tol, relative_to=relative_to)
    for name, values in data.items():
        assert run[name][...].dtype == dtype
        reported = run.summary()["variables"][name]["relative_error"]
        assert (
            error(values, run[name][...], relative_to) <= reported * (1 + 1e-6) <= tol * (1 + 1e-6)
        )


def test_the_file_is_small(path, waves):
    data = waves(60, (32, 48))
    assert (
        written(path, data, tol=3e-2).summary()["bytes"] == path.stat().st_size < data.nbytes / 50
    )


def test_plain_and_missing_snapshots(path, waves, error):
    data = waves()
    data[:6], data[9], data[:, :3, :4] = 0, np.nan, np.nan
    steps = [
        {"u": u, "zero": np.zeros(3), "level": np.full(3, 0.1), "gone": np.full(3, np.nan)}
        for u in data
    ]
    run = written(path, steps, every=4, tol=1e-2)
    assert error(data, run["u"][...]) <= 1e-2
    assert (run["zero"][...] == 0).all() and (run["level"][...] == 0.1).all()
    assert np.isnan(run["gone"][...]).all()
    assert run.summary()["relative_error"] <= 1e-2


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_variable_axis_gives_each_index_the_tolerance(axis, path, waves, error):
    parts = [scale * waves(seed=seed) for seed, scale in enumerate([1e7, 1, 1e-7])]
    data = np.stack(parts, axis % 3 + 1)
    run = written(path, data, every=10, tol=1e-2, variable_axis=axis)
    for part, restored in zip(parts, np.moveaxis(run[...], axis % 3 + 1, 0), strict=True):
        assert error(part, restored) <= 1e-2
    np.testing.assert_allclose(run[3:15, 1:, 1:, 1:], run[...][3:15, 1:, 1:, 1:], atol=1e-5)
    assert len(run.summary()["variables"]["data"]["parts"]) == 3


def test_max_error_bounds_every_value(path, waves):
    data = waves()
    data[5, 5, 5] = 40
    assert np.abs(written(path, data, tol=0.3, max_error=0.02)[...] - data).max() <= 0.02


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.float16, ">f4"])
def test_types_come_back(dtype, path, waves, error):
    data = (120 + 60 * waves()).astype(dtype)
    data.flags.writeable = False
    restored = written(path, data, tol=1e-2)[...]
    assert restored.dtype == np.dtype(dtype).newbyteorder("=")
    assert error(data, restored) <= 1e-2


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_values_under_a_mask_change_nothing(dtype, path, waves, error, rng):
    data, mask = (120 + 60 * waves()).astype(dtype), rng.random((24, 12, 16)) < 0.1
    runs = [
        written(path, np.ma.array(np.where(mask, dtype(v), data), mask=mask), tol=0.02)[...]
        for v in (0, 255)
    ]
    np.testing.assert_array_equal(*runs)
    assert runs[0].dtype == dtype
    assert error(np.ma.array(data, mask=mask), runs[0]) <= 0.02


def test_other_data_is_kept_exactly(path, rng):
    data = {
        "energy": rng.random(5),
        "wet": rng.random((5, 4)) < 0.5,
        "phase": np.array(["a", "bc", "", "déjà vu", "e"]),
        "modes": rng.random((5, 3)) + 1j,
        "none": np.zeros((5, 0)),
    }
    run = written(path, [{k: v[t] for k, v in data.items()} for t in range(5)], every=2, tol=0.5)
    for name, values in data.items():
        np.testing.assert_array_equal(run[name][...], values, strict=True)


def test_snapshots_are_copied(path, waves, error):
    data, buffer, clock = waves(), np.empty((12, 16)), np.zeros(())
    with ts.Compressor(path, tol=1e-2) as out:
        for step, snapshot in enumerate(data):
            buffer[...], clock[...] = snapshot, step
            out.append({"u": buffer, "clock": clock}, time=clock)
    run = ts.open(path)
    assert error(data, run["u"][...]) <= 1e-2
    assert run.times.tolist() == run["clock"][...].tolist() == list(range(24))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 0.5, 2], [0, 0.5, 2]),
        ([datetime.date(2020, 1, 1), datetime.datetime(2020, 1, 1, 6), np.datetime64("2020-01-02")],
         np.array(["2020-01-01T00", "2020-01-01T06", "2020-01-02T00"], "M8[us]")),
    ],
)  # fmt: skip
def test_times_come_back(times, expected, path):
    with ts.Compressor(path, tol=0.1) as out:
        for time in times:
            out.append([1.0, 2.0], time=time)
            out.flush()
    np.testing.assert_array_equal(ts.open(path).times, expected)


def test_array_api_snapshots(path, waves, error):
    xp = pytest.importorskip("array_api_strict")
    data = np.stack([waves(), 1e-6 * waves(seed=1)], 1)
    run = written(path, [xp.asarray(snapshot) for snapshot in data], tol=1e-2, variable_axis=0)
    assert error(data[:, 1], run[:, 1]) <= 1e-2


def test_snapshots_reach_the_codec_on_their_device(path, waves, monkeypatch):
    xp = pytest.importorskip("array_api_strict")
    device, seen, append = xp.Device("device1"), [], SegmentEncoder.extend
    monkeypatch.setattr(
        SegmentEncoder, "extend", lambda e, x: (seen.append(x.device), append(e, x))
    )
    written(path, [{"u": xp.asarray(u, device=device)} for u in waves(3)], tol=0.1, variable_axis=0)
    assert seen == [device] * 36


def test_gpu_snapshots(cupy, path, waves, error):
    data = waves(dtype=np.float32)
    run = written(path, [{"u": u, "mean": u.mean()} for u in cupy.asarray(data)], tol=1e-2)
    assert error(data, run["u"][...]) <= 1e-2


GOOD = {"a": np.ones((2, 3), np.float32), "b": np.ones(4)}


@pytest.mark.parametrize(
    ("snapshot", "time", "message"),
    [
        (
            GOOD | {"b": np.ones(5)},
            1,
            r"b in the snapshot has the shape \(5,\), but the run has \(4,\)",
        ),
        (GOOD | {"b": np.array([1, 2, -np.inf, 4])}, 1, "b in snapshot 1 .*infinity"),
        (GOOD | {"a": np.ones((2, 3))}, 1, "is float64, but the run holds float32"),
        (GOOD | {"c": 1}, 1, "has the variable c"),
        ({"a": GOOD["a"]}, 1, "lacks the variable b"),
        (GOOD | {"b": [[1], [1, 2]]}, 1, "b is no array"),
        (GOOD | {7: 1}, 1, "name must be text"),
        ({}, 1, "no variables"),
        (GOOD, None, "time= always or never"),
        (GOOD, np.nan, "time must be finite"),
        (GOOD, "noon", "time must be a number"),
        (GOOD, datetime.date(2020, 1, 1), "another kind"),
    ],
)
def test_a_refused_snapshot_changes_nothing(snapshot, time, message, path):
    with ts.Compressor(path, tol=0.1) as out:
        out.append(GOOD, time=0)
        with pytest.raises(ts.InputError, match=message):
            out.append(snapshot, time=time)
        assert len(out) == 1
        out.append(GOOD, time=2)
    run = ts.open(path)
    assert run.times.tolist() == [0, 2]
    assert run["a"][...].tolist() == [GOOD["a"].tolist()] * 2


@pytest.mark.parametrize("memory", [60_000, None])
def test_small_snapshots_that_wait_behave_as_others_do(memory, path, waves, error):
    field = waves(700, (3, 4))
    field[100:140], field[200, 0] = 0, np.nan
    field[500:] += 1e9
    with ts.Compressor(path, 1e-3, memory=memory) as out:
        for step, snapshot in enumerate(field):
            if step % 90 == 50:
                with pytest.raises(InputError, match=f"u in snapshot {step} holds an infinity"):
                    out.append({"v": snapshot, "u": snapshot + np.inf}, time=-1.0)
                out.append({"v": snapshot, "u": snapshot + 1e30}, time=-1.0)
                out.truncate(step)
            out.append({"v": snapshot, "u": -snapshot}, time=step / 2)
            assert len(out) == step + 1
    run = ts.open(path)
    np.testing.assert_array_equal(run.times, np.arange(700) / 2)
    assert max(error(field, run["v"]), error(-field, run["u"])) <= 1e-3


def test_a_block_is_kept_up_to_the_snapshot_at_fault(path, waves, error):
    field = waves()
    field[17, 3, 4] = np.inf
    with ts.Compressor(path, 1e-3) as out, pytest.raises(InputError, match="snapshot 17"):
        out.append(xr.DataArray(field, dims=("time", "y", "x")))
    assert error(field[:17], ts.open(path)[:]) <= 1e-3


def test_a_refused_first_snapshot_fixes_no_shape(path):
    with ts.Compressor(path, tol=0.1) as out:
        for bad in ([np.inf, 1.0], None):
            with pytest.raises(ts.InputError):
                out.append(bad)
        out.append([1.0, 1.0, 1.0])
    assert ts.open(path)[...].tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    "options",
    [{"tol": tol} for tol in (0, 1, -0.1, np.nan, "1e-2", None)]
    + [{"relative_to": "range"}, {"max_error": 0}, {"memory": "lots"}, {"variable_axis": 1.5}],
)
def test_bad_settings_leave_an_existing_file_whole(options, path):
    path.write_text("precious")
    with pytest.raises(ts.InputError, match=next(iter(options))):
        ts.Compressor(path, mode="w", **{"tol": 0.1} | options)
    assert path.read_text() == "precious"


def test_modes(path, waves, error):
    data = waves()
    assert len(written(path, [], tol=1e-2, relative_to="norm")) == 0
    with pytest.raises(FileExistsError, match='mode="a"'):
        ts.Compressor(path, tol=1e-2)
    for half in (data[:12], data[12:]):
        with ts.Compressor(path, mode="a") as out:
            for snapshot in half:
                out.append(snapshot)
    assert ts.open(path).summary()["relative_to"] == "norm"
    assert error(data, ts.open(path)[...], "norm") <= 1e-2
    with pytest.raises(ts.InputError, match=r"started with tol=0\.01"):
        ts.Compressor(path, tol=0.1, mode="a")
    with pytest.raises(ts.InputError, match="closed"):
        out.append(data[0])


@pytest.mark.parametrize("step", [0, 3, 10, 17, 20, 24, 26])
def test_a_restart_keeps_the_tolerance(step, path, waves, error):
    """Snapshots 0 to 19 are sealed in two segments. The second life differs from the first."""
    first, second = waves(26), waves(40, seed=1)
    with ts.Compressor(path, tol=0.05) as out:
        for index, snapshot in enumerate(first):
            out.append(snapshot, time=index)
            if index % 10 == 9:
                out.flush()
        out.truncate(step)
        assert len(out) == step
        for index in range(step, 40):
            out.append(second[index], time=index)
    run = ts.open(path)
    assert run.times.tolist() == list(range(40))
    measured = error([*first[:step], *second[step:]], run[...])
    assert measured <= run.summary()["relative_error"] * (1 + 1e-6) <= 0.05 * (1 + 1e-6)


def test_a_restart_after_a_blow_up(path, waves, error):
    """The open segment's last snapshots are huge, and must leave no trace."""
    data = waves(12)
    with ts.Compressor(path, tol=1e-2) as out:
        for snapshot in [*data, *(1e6 * data[:3])]:
            out.append(snapshot)
        out.truncate(12)
        with pytest.raises(ts.InputError, match="from 0 to 12"):
            out.truncate(13)
    assert error(data, ts.open(path)[...]) <= 1e-2


@pytest.mark.parametrize("step", [5, 19, 30, 47])
def test_a_restart_among_snapshots_that_were_shrunk(step, path, error):
    x = np.linspace(0, 3, 96)
    data = np.array([np.outer(np.sin(x + t), np.cos(2 * x - t)) for t in np.arange(160) / 9])
    with ts.Compressor(path, tol=1e-2, memory="600kB") as out:
        for snapshot in data[:50]:
            out.append(snapshot)
        out.truncate(step)
        for snapshot in data[step:]:
            out.append(snapshot)
    assert error(data, ts.open(path)[...]) <= 1e-2


def test_repeated_restarts_from_a_closed_file(path, waves, error):
    data = waves(60)
    written(path, data[:30], tol=0.05)
    for step, end in [(25, 40), (20, 45), (44, 60)]:
        with ts.Compressor(path, mode="a") as out:
            out.truncate(step)
            for snapshot in data[step:end]:
                out.append(snapshot)
        assert error(data[:end], ts.open(path)[...]) <= 0.05


def test_a_cut_that_is_not_made_up_for_is_reported(path, waves, error):
    """The kept snapshots were sealed with far larger ones, which set their error."""
    data = waves(12)
    written(path, [*data, *(1e3 * data)], tol=0.05)
    with (
        pytest.warns(RuntimeWarning, match="truncated inside"),
        ts.Compressor(path, mode="a") as out,
    ):
        out.truncate(12)
    assert 0.05 < error(data, ts.open(path)[...]) <= ts.open(path).summary()["relative_error"]
    with ts.Compressor(path, mode="a") as out:
        for snapshot in 2e3 * data:
            out.append(snapshot)
    assert error([*data, *(2e3 * data)], ts.open(path)[...]) <= 0.05


def test_the_guide_runs(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs" / "compression.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", guide, re.DOTALL)), {})
    assert ts.open("waves.thin")["u"].shape == (51, 200, 200)


def test_memory_does_not_grow_with_the_run(path, waves):
    data, peaks = waves(20, (64, 64)), []
    written(path, data, tol=0.1)
    for repeats in (3, 15):
        tracemalloc.start()
        written(path, (s for _ in range(repeats) for s in data), tol=0.1, memory="400kB")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize(
    "key",
    [5, -1, (..., 3), (slice(3, 21, 4), slice(2, 5)), (slice(None, None, -5), 2, slice(9, 1, -3)),
     (7, 1, 1), slice(4, 4), (slice(2, 12), slice(5, 2)), (np.int64(9), ...)],
)  # fmt: skip
def test_parts_equal_the_whole(key, path, waves):
    run = pickle.loads(pickle.dumps(written(path, waves(), every=7, tol=1e-2)))
    np.testing.assert_allclose(
        run["data"][key], np.asarray(run["data"])[key], atol=1e-5, strict=True
    )


def test_indexing_in_a_loop_decodes_a_segment_once(path, waves, monkeypatch):
    run, calls, read = written(path, waves(), every=12, tol=1e-2), [], core.read
    whole, size = run[:], len(pickle.dumps(run))
    monkeypatch.setattr(core, "read", lambda *key: calls.append(key) or read(*key))
    np.testing.assert_allclose([run[step] for step in range(24)], whole, atol=1e-5)
    for _ in range(2):  # a whole read leaves the kept core as it was
        np.testing.assert_allclose(run[12:], whole[12:], atol=1e-5)
    assert len(calls) == 2 and len(pickle.dumps(run)) == size


def test_files_are_added_by_name(path, waves, error):
    np.save(source := path.with_suffix(".npy"), field := waves())
    with ts.Compressor(path, 1e-2) as out:
        with pytest.raises(InputError, match="add_files"):
            out.append(str(source))
        assert out.add_files([source]) == 0
    assert error(field, ts.open(path)[:]) <= 1e-2


def test_text_outside_unicode_is_damage():
    with pytest.raises(ValueError, match="character"):
        exact.unpack(exact.pack(np.array([0x110000], "<u4")), (1,), np.dtype("<U1"))


def test_bad_keys(path, waves):
    run = written(path, waves(), tol=0.1)
    assert len(list(run["data"])) == 24
    for key in (24, (0, 0, 0, 0), [1, 2], (0, -13)):
        with pytest.raises(IndexError):
            run[key]
    with pytest.raises(ts.InputError, match="no variable 'u'; it has data"):
        run["u"]


@given(
    st.sampled_from(["u1", "<i2", "<f4", "<f8", "<c16", "S3", "<U1", "<M8[s]"]),
    st.lists(st.integers(0, 4), max_size=3),
    st.integers(0, 99),
)
def test_exact_packing_keeps_every_bit(dtype, shape, seed):
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    if dtype == "<U1":
        data = (np.frombuffer(data, "<u4") >> 12).tobytes()
    values = np.frombuffer(data, dtype).reshape(shape)
    assert exact.unpack(exact.pack(values), values.shape, values.dtype).tobytes() == data
