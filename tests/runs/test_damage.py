"""Kills, cuts, flipped bits, full disks and second writers."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts
from thinstream import runs
from thinstream.archive import log

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.fixture
def sealed(path, waves):
    """A closed run of three segments of four snapshots."""
    data = waves(12, (4, 5))
    with ts.Compressor(path, tol=0.1) as out:
        for step, snapshot in enumerate(data):
            out.append(snapshot, time=step)
            if step % 4 == 3:
                out.flush()
    return data


def test_a_flipped_bit_anywhere_is_reported(path, sealed):
    whole = path.read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        with pytest.raises(ts.ArchiveError, match="damaged"):
            ts.open(path).verify()


def test_a_cut_anywhere_is_reported(path, sealed):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ts.ArchiveError, match="truncated"):
            ts.open(path)


def test_damage_spares_the_other_segments(path, sealed, command):
    good = ts.open(path)[...]
    damaged = bytearray(path.read_bytes())
    damaged[log.scan(path).records[2].blob(0).offset] ^= 1
    path.write_bytes(damaged)
    run = ts.open(path)
    np.testing.assert_array_equal(run[8:], good[8:])
    with pytest.raises(ts.ArchiveError, match="data in snapshots 4 to 7"):
        run[5]
    assert "damaged" in command.refused("info", path)
    assert "damaged" in command.refused("extract", path, "-o", "back.npy")
    assert command("extract", path, "--salvage", "-o", "back.npy")["rows"] == 4
    np.testing.assert_array_equal(np.load("back.npy"), good[:4])
    with pytest.raises(ts.ArchiveError):
        ts.Compressor(path, mode="a")
    assert path.read_bytes() == damaged


def test_a_cut_file_gives_its_whole_segments(path, sealed):
    good = ts.open(path)[...]
    path.write_bytes(path.read_bytes()[:-3])
    np.testing.assert_array_equal(ts.open(path, salvage=True)[...], good[:8])


def test_a_kill_at_any_byte_of_a_seal_loses_only_that_segment(path, sealed, error):
    before = path.read_bytes()
    with ts.Compressor(path, mode="a") as out:
        out.append(sealed[0], time=12)
    record = path.read_bytes()[len(before) :]
    for written in range(len(record) + 1):
        path.write_bytes(before + record[:written])
        assert len(ts.open(path)) == 12
    with ts.Compressor(path, mode="a") as out:
        out.append(sealed[1], time=12)
    assert error([*sealed, sealed[1]], ts.open(path)[...]) <= 0.1


WRITER = """
import sys, numpy as np, thinstream as ts
data = np.load(sys.argv[1])
out = ts.Compressor(sys.argv[2], tol=1e-2, mode="a")
for step in range(len(out), len(data)):
    out.append(data[step], time=step)
    if step % 5 == 4:
        out.flush()
        print(len(out), flush=True)
"""


@posix
def test_killed_writers_are_continued(tmp_path, path, waves, error):
    data = waves(1000, (6, 8))
    np.save(tmp_path / "data.npy", data)
    for delay in (0.0, 0.013):
        arguments = [sys.executable, "-c", WRITER, tmp_path / "data.npy", path]
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as writer:
            first = writer.stdout.readline()
            with pytest.raises(ts.InputError, match="another process"):
                ts.Compressor(path, tol=1e-2, mode="w")
            time.sleep(delay)
            writer.kill()
            flushed = int((first + writer.stdout.read()).split()[-1])
        run = ts.open(path)
        assert flushed <= len(run) < len(data)
        assert not run.summary()["closed"]
        assert error(data[: len(run)], run[...]) <= 1e-2
    with ts.Compressor(path, mode="a") as out:
        for step in range(len(out), len(data)):
            out.append(data[step], time=step)
    np.testing.assert_array_equal(ts.open(path).times, np.arange(len(data)))
    assert error(data, ts.open(path)[...]) <= 1e-2


@posix
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGTERM"])
def test_a_stopped_command_is_resumed(stop, path, waves, error, command):
    data = waves(300, (8, 8))
    files = [f"part{index:03}.npy" for index in range(100)]
    for index, name in enumerate(files):
        np.save(name, data[3 * index : 3 * index + 3])
    arguments = ["compress", *files, "--tol", "1e-2", "-o", path, "--resume"]
    with subprocess.Popen([sys.executable, "-m", "thinstream", *arguments, "--memory", "1"]) as job:
        while job.poll() is None and not (path.exists() and path.stat().st_size > 2000):
            time.sleep(0.001)
        job.send_signal(getattr(signal, stop))
    assert job.returncode in (-signal.SIGKILL, 128 + signal.SIGTERM)
    held = len(ts.open(path))
    assert 0 < held < len(data)
    summary = command(*arguments)
    assert (summary["rows"], summary["skipped"]) == (len(data), held)
    assert error(data, ts.open(path)[...]) <= 1e-2


def test_a_forgotten_close_loses_nothing(path):
    code = "import sys, thinstream as ts; out = ts.Compressor(sys.argv[1], 0.1); out.append(2.5)"
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert ts.open(path)[...].tolist() == [2.5]


def test_a_full_disk_loses_nothing(path, sealed, monkeypatch, error):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ts.Compressor(path, mode="a") as out:
        out.append(sealed[0], time=12)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            with pytest.raises(OSError, match=r"No space left.*run\.thin"):
                out.flush()
        assert (len(ts.open(path)), len(out)) == (12, 13)
    assert error([*sealed, sealed[0]], ts.open(path)[...]) <= 0.1


def test_a_second_writer_is_refused(path, sealed, command):
    np.save("other.npy", sealed)
    whole = path.read_bytes()
    with ts.Compressor(path, mode="a"):
        for flags in ([], ["--resume"]):
            message = command.refused("compress", "other.npy", "--tol", "0.1", "-o", path, *flags)
            assert "another process" in message
    assert path.read_bytes() == whole


def test_other_files_are_named_for_what_they_are(path, sealed, monkeypatch):
    assert log.is_run(path)
    monkeypatch.setattr(log, "FORMAT_VERSION", 0)
    with pytest.raises(ts.ArchiveError, match="upgrade thinstream"):
        ts.open(path)
    path.write_bytes(b"PK\3\4" + bytes(40))
    assert not log.is_run(path)
    with pytest.raises(ts.ArchiveError, match="load"):
        ts.open(path)


def test_a_record_that_makes_no_sense_is_reported(path):
    writer = log.Writer(path, "x")
    writer.append({"steps": 3})
    writer.commit()
    writer.release()
    with pytest.raises(ts.ArchiveError, match="damaged"):
        ts.open(path)


@posix
def test_the_command_on_a_full_disk(path, waves, command, error):
    """A limit on the size of files makes writing fail for real."""
    import resource

    data = waves(40)
    np.save("in.npy", data)
    arguments = ["compress", "in.npy", "--tol", "1e-3", "--memory", "4kB", "-o", path, "--resume"]
    command(*arguments[:-2], "whole.thin")
    Path("back.npy").write_text("precious")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("whole.thin") // 2, limits[1]))
    try:
        messages = [command.refused(*arguments), command.refused("extract", path, "-o", "back.npy")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "run.thin: File too large" in messages[0] and "back.npy: File too large" in messages[1]
    assert Path("back.npy").read_text() == "precious"
    assert 10 < command(*arguments)["skipped"] < 30
    assert error(data, ts.open(path)[...]) <= 1e-3


def test_a_writer_that_loses_a_race_leaves_the_winner_alone(path, waves, command, monkeypatch):
    np.save("in.npy", waves())
    winners, compressor = [], ts.Compressor

    def overtaken(*arguments, **options):
        winners.append(compressor(path, 0.1))
        return compressor(*arguments, **options)

    monkeypatch.setattr(runs, "Compressor", overtaken)
    assert "another process" in command.refused("compress", "in.npy", "--tol", "0.1", "-o", path)
    with winners[0] as out:
        out.append(2.5)
    assert ts.open(path)[...].tolist() == [2.5]
