"""The commands on .npy, .npz and raw files."""

import os
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts
from thinstream import threads
from thinstream.algebra import Tucker
from thinstream.cli.run_demo import demo_field
from thinstream.formats.fields import staging
from thinstream.formats.fields.joining import open_fields

OUT = ["--tol", "1e-2", "-o", "run.thin"]


def test_npy_round_trip_and_info(waves, command, error):
    data = waves(dtype="f4")
    np.save("in.npy", data)
    summary = command("compress", "in.npy", *OUT)
    command("extract", "run.thin", "-o", "back.npy")
    back = np.load("back.npy")
    assert (summary["rows"], summary["shape"], back.dtype) == (24, [24, 12, 16], data.dtype)
    assert error(data, back) == pytest.approx(summary["relative_error"], rel=0.05)
    assert summary["ratio"] == data.nbytes / os.path.getsize("run.thin")
    assert command("info", "run.thin")["variables"] == summary["variables"]
    text = command.text("info", "run.thin")
    assert "24 x 12 x 16" in text and f"{summary['relative_error']:.3g}" in text


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("zipped", [False, True])
def test_every_layout_is_read_along_time(zipped, order, axis, waves, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "STAGE_BYTES", 1000)
    data = waves(dtype=">f4")
    stored = np.array(np.moveaxis(data, 0, axis), order=order)
    with open(tmp_path / "in", "wb") as file:
        np.savez_compressed(file, data=stored) if zipped else np.save(file, stored)
    (fields,) = open_fields([tmp_path / "in"], time_dim=str(axis))
    for start, stop in [(0, 5), (5, 23), (23, 24), (2, 3), (0, 24)]:
        np.testing.assert_array_equal(fields.read("data", slice(start, stop)), data[start:stop])
    fields.release()


def test_npz_with_named_variables(waves, command, error):
    data, points = (
        np.stack([waves(shape=(40,)), 1e-5 * waves(shape=(40,), seed=1)], -1),
        waves(40, (3,)),
    )
    np.savez("in.npz", data=data, points=points, names=["p", "k\x1b[2J"])
    Path("run.thin").touch()
    text = command.text("compress", "in.npz", "--variable-axis", "-1", *OUT)
    assert "k\\x1b[2J" in text
    command("extract", "run.thin", "-o", "back.npz")
    back = np.load("back.npz")
    assert error(data[..., 1], back["data"][..., 1]) <= 1e-2
    np.testing.assert_array_equal(back["points"], points)


def test_numbered_files_are_in_number_order(waves, command, error):
    data = waves(12)
    for step, snapshot in enumerate(data):
        np.save(f"step_{step}.npy", snapshot)
    command("compress", *sorted(os.listdir()), "--one-per-file", *OUT)
    assert error(data, ts.open("run.thin")[...]) <= 1e-2


@pytest.mark.parametrize(
    ("files", "shape"), [(1, "16,12,24"), (24, "16x12x24"), (24, "16,12"), (3, "16 12 24")]
)
def test_raw_files(files, shape, waves, command, error):
    data = waves()
    for index, part in enumerate(np.split(data, files)):
        part.tofile(f"slice{index}.mpi")
    command("compress", *sorted(os.listdir()), "--shape", shape, *OUT)
    assert error(data, ts.open("run.thin")[...]) <= 1e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["short.raw", "--shape", "16,12,24"], "short.raw is too short: it has 36,856 bytes"),
        (["whole.raw", "--shape", "16,12,23"], "whole.raw is too long"),
        (["single.raw", "--shape", "16,12,24"], "is it --dtype float32?"),
        (["whole.raw", "short.raw", "--shape", "16,12,48"], "short.raw is too short"),
        (["whole.raw", "whole.raw", "--shape", "16,12,72"], "2 files is too short"),
        (["absent.raw", "--shape", "16,12,24"], "absent.raw: No such file"),
        (["whole.raw"], "for a raw file give --shape"),
        (["whole.raw", "--shape", "16,0"], "--shape must be sizes"),
        (["whole.raw", "--shape", "16,12,24", "--dtype", "real"], "--dtype must be"),
        (["in.npy", "--shape", "16,12,24"], "has a header"),
        (["short.npy"], "short.npy is too short"),
        (["objects.npy"], "pickled"),
        (["empty.npy"], "no snapshots"),
        (["in.npy", "other.npy"], "other.npy has the shape (12, 15)"),
        (["in.npy", "--tol", "1"], "above 0 and below 1"),
        (["in.npy", "--time-dim", "3"], "from 0 to 2"),
        (["in.npy", "--variable-axis", "2"], "variable_axis is 2"),
        (["run.thin"], "both an input and the output"),
    ],
)
def test_refusals_leave_the_output_whole(arguments, message, waves, command):
    data = waves()
    data.tofile("whole.raw")
    data.ravel()[1:].tofile("short.raw")
    data.astype("f4").tofile("single.raw")
    for name, array in {
        "in": data,
        "short": data,
        "other": data[..., 1:],
        "empty": data[:0],
    }.items():
        np.save(name, array)
    np.save("objects.npy", np.array([{}]))
    os.truncate("short.npy", 5000)
    Path("run.thin").write_text("precious")
    assert message in command.refused("compress", *OUT, *arguments)
    assert Path("run.thin").read_text() == "precious"


@pytest.mark.parametrize("replacing", [False, True])
def test_an_infinity_keeps_what_came_before(replacing, waves, command, error):
    data = waves()
    if replacing:
        Path("run.thin").write_text("an earlier result")
        os.utime("run.thin", (0, 0))
    np.save("in.npy", np.where(np.arange(24)[:, None, None] == 17, np.inf, data))
    message = command.refused("compress", "in.npy", *OUT)
    kept = "run.thin.partial" if replacing else "run.thin"
    assert "snapshot 17 of in.npy" in message and "infinity" in message
    assert f"{kept} holds 17 snapshots" in message
    assert error(data[:17], ts.open(kept)[...]) <= 1e-2
    np.save("in.npy", data)
    assert command("compress", "in.npy", *OUT, "--resume")["added"] == 7
    assert error(data, ts.open("run.thin")[...]) <= 1e-2
    assert sorted(os.listdir()) == ["in.npy", "run.thin"]


def test_resume_adds_each_snapshot_once(waves, command, error):
    data = waves(40)
    data[:10] = 0
    files = {
        "a": data[:5],
        "b": data[5:10],
        "c": data[10:20],
        "longer": data[10:30],
        "d": data[30:],
    }
    for name, part in files.items():
        np.save(name, part)
    for names, rows in [
        ("a", 5),
        ("b", 10),
        ("a b c", 20),
        ("a b c", 20),
        ("longer", 30),
        ("d", 40),
    ]:
        inputs = [f"{name}.npy" for name in names.split()]
        assert command("compress", *inputs, *OUT, "--resume")["rows"] == rows
    assert error(data, ts.open("run.thin")[...]) <= 1e-2
    assert command("compress", "d.npy", *OUT)["rows"] == 10


def read_tuckermpi(prefix):
    """As TuckerMPI's reconstruction driver reads its files; time comes out first."""
    sizes, ranks = (np.loadtxt(f"{prefix}_{name}.txt", int) for name in ("size", "ranks"))
    core = np.fromfile(f"{prefix}_core.mpi").reshape(ranks, order="F")
    factors = [
        np.fromfile(f"{prefix}_mat_{mode}.mpi").reshape(shape, order="F")
        for mode, shape in enumerate(zip(sizes, ranks, strict=True))
    ]
    tensor = Tucker(core, factors).to_dense()
    if os.path.exists(f"{prefix}_scale.txt"):
        mode, *pairs = Path(f"{prefix}_scale.txt").read_text().split()
        scale, shift = np.array(pairs, float).reshape(-1, 2).T
        tensor = np.moveaxis(np.moveaxis(tensor, int(mode), -1) * scale - shift, -1, int(mode))
    return tensor.T


def test_export_keeps_the_tolerance(waves, command, error):
    data = np.stack([1e5 + waves(), 1e-6 * waves(seed=1), np.ones((24, 12, 16))], 1)
    np.save("in.npy", data)
    command("compress", "in.npy", "--variable-axis", "0", *OUT)
    sizes = []
    for flags, tol in [([], 1e-2), (["--tol", "0.2"], 0.2)]:
        summary = command("export", "run.thin", *flags, "-o", "model")["variables"]["data"]
        assert summary["shape"] == [16, 12, 3, 24]
        restored = read_tuckermpi("model")
        assert max(error(data[:, k], restored[:, k]) for k in (0, 1)) <= tol
        sizes.append(np.prod(summary["ranks"]))
    assert sizes[1] < sizes[0]
    np.save("in.npy", data[:, 0])
    command("compress", "in.npy", *OUT)
    command("export", "run.thin", "-o", "model")
    assert error(data[:, 0], read_tuckermpi("model")) <= 1e-2


def test_export_writes_a_model_for_each_variable(waves, command, error):
    data = {"u": waves(), "../v": waves(shape=(9,))}
    with ts.Compressor("run.thin", tol=1e-2) as out:
        for step in range(24):
            out.append({name: values[step] for name, values in data.items()})
    summary = command("export", "run.thin", "-o", "m")
    assert [model["prefix"] for model in summary["variables"].values()] == ["m_u", "m_.._v"]
    for name, model in summary["variables"].items():
        assert error(data[name], read_tuckermpi(model["prefix"])) <= 1e-2


def test_the_demo_measures_its_own_error(tmp_path, capsys):
    demo_field(tmp_path)
    measured = capsys.readouterr().out.splitlines()[-1].rstrip(".").replace(",", "").split()
    assert 0 < float(measured[-1]) <= 1e-2 and 0 < float(measured[-3]) <= 1e-2


def test_threads_change_nothing_but_the_speed(waves, command, error, monkeypatch):
    monkeypatch.setattr(
        threads, "set_threads", lambda n: monkeypatch.setattr(threads, "_chosen", n)
    )
    data = {"u": waves(), "v": waves(seed=1)}
    data["v"][22] = np.inf
    for index in range(8):
        np.savez(f"part{index}.npz", **{k: v[3 * index : 3 * index + 3] for k, v in data.items()})
    files, restored = sorted(os.listdir()), []
    for count in (1, 2):
        flags = ["--tol", "1e-2", "--memory", "12kB", "--threads", count, "-o", f"{count}.thin"]
        assert "v in snapshot 1 of part7.npz" in command.refused("compress", *files, *flags)
        command("extract", f"{count}.thin", "--var", "v", "--threads", count, "-o", "back.npy")
        restored.append(np.load("back.npy"))
        assert threads.count() == count
    np.testing.assert_allclose(*restored, atol=1e-5)
    assert error(data["v"][:22], restored[1]) <= 1e-2
