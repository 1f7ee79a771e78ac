"""--resume takes each row once, whatever became of the files, and gives the unbroken result."""

import gzip
import json
import os
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts
from thinstream.cli.app import run
from thinstream.cli.unattended import sole_writer
from thinstream.formats import sources
from thinstream.streams import feeding

HEADER = "src,dst,t\n"
SVD = "svd --modes src,dst --rank 3 -o m.thin"
COMMANDS = [
    "svd --modes src,dst --time t --half-life 9 --rank 3",
    "tucker --modes src,dst,t:10s --time t --window 20 --rank 2 --scores scores.csv",
    "cp --modes src,dst --time t --every 2 --rank 2",
    "cp --modes src,dst --time t --every 2 --rank 2 --scores scores.csv",
]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "BLOCK_BYTES", 1500)
    for name in ("FIRST_BATCH", "LEAST_BATCH"):
        monkeypatch.setattr(feeding, name, 100)
    pairs = rng.integers(0, 9, (1000, 2)).tolist()
    lines = [f"s{a},d{b},{k // 20}\n" for k, (a, b) in enumerate(pairs)]
    Path("a.csv").write_text(HEADER + "".join(lines[:600]))
    Path("b.csv").write_text(HEADER + "".join(lines[600:]))
    return lines


@pytest.fixture
def summary(capsys):
    def summary(line):
        capsys.readouterr()
        code, (out, err) = run([*line.split(), "--json"]), capsys.readouterr()
        assert code == 0, err
        return {k: v for k, v in json.loads(out).items() if "second" not in k and k != "new_rows"}

    return summary


@pytest.fixture
def failure(capsys):
    def failure(line):
        assert run(line.split()) == 1
        return capsys.readouterr().err

    return failure


class Killed(BaseException):
    pass


@pytest.mark.parametrize("how", ["kill", "signal"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_run_stopped_again_and_again_equals_an_unbroken_one(summary, rows, rng, command, how):
    lines = [*rng.permutation(rows)] if command.startswith("cp") else list(rows)
    lines[150:150], lines[700:700] = ["ragged\n"], [",d1,30\n", "s1,d1,99999999\n"]
    Path("a.csv").write_text(HEADER + "".join(lines[:600]))
    Path("b.csv").write_text(HEADER + "".join(lines[600:]))
    line = f"{command} a.csv b.csv --bad-rows bad.csv -o m.thin --resume --checkpoint-every 1e-9"
    unbroken = summary(line), {path: path.read_text() for path in Path().glob("*.csv")}
    assert (unbroken[0]["rows"], unbroken[0]["bad_rows"]) == (1000, 3)
    for name in ("m.thin", "bad.csv", "scores.csv"):
        Path(name).unlink(missing_ok=True)
    add, stops = ts.Stream._add, 0
    for _ in range(4):
        calls = count()

        def stopping(stream, batch, calls=calls):
            add(stream, batch)
            if next(calls) == 2:
                if how == "kill":
                    raise Killed
                signal.raise_signal(signal.SIGTERM)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ts.Stream, "_add", stopping)
            try:
                stops += run(line.split()) == 143
            except Killed:
                stops += 1
    assert stops
    assert (summary(line), {path: path.read_text() for path in Path().glob("*.csv")}) == unbroken


@pytest.mark.parametrize("again", ["b.csv", "a.csv b.csv", "b.csv a.csv", "old.gz b.csv", "grown"])
def test_only_new_rows_are_taken(summary, rows, again):
    whole = summary(f"{SVD} a.csv b.csv")
    summary(f"{SVD} a.csv")
    if "old.gz" in again:
        Path("old.gz").write_bytes(gzip.compress(Path("a.csv").read_bytes()))
        Path("a.csv").unlink()
    if again == "grown":
        Path(again := "a.csv").write_text(HEADER + "".join(rows))
    for _ in range(2):
        resumed = summary(f"{SVD} {again} --resume")
        assert resumed["rows"] == 1000
        np.testing.assert_allclose(resumed["singular_values"], whole["singular_values"], rtol=1e-3)


def test_a_new_file_under_an_old_name_is_new(summary):
    summary(f"{SVD} a.csv --resume")
    os.replace("b.csv", "a.csv")
    assert summary(f"{SVD} a.csv --resume")["rows"] == 1000


def test_a_slice_goes_on_in_the_next_file(summary, rows):
    line = f"{COMMANDS[2]} -o m.thin --resume"
    Path("a.csv").write_text(HEADER + "".join(rows[:610]))
    Path("b.csv").write_text(HEADER + "".join(rows[610:]))
    whole = summary(f"{line} a.csv b.csv")
    Path("m.thin").unlink()
    assert summary(f"{line} a.csv")["slices"] == 16
    assert summary(f"{line} b.csv") == whole


def test_rows_of_closed_slices_are_bad_rows(summary, failure):
    line = f"{COMMANDS[2]} -o m.thin --resume"
    summary(f"{line} b.csv")
    assert "a.csv, line 2, column t: its slice, 0, is closed" in failure(f"{line} a.csv")


@pytest.mark.parametrize(("keep", "message"), [(slice(500), "has 500 rows"), (None, "differs")])
def test_a_file_that_was_edited_is_refused(summary, failure, rows, keep, message):
    summary(f"{SVD} a.csv")
    Path("a.csv").write_text(HEADER + "".join(rows[keep] if keep else rows[:99] + rows[150:]))
    assert message in failure(f"{SVD} a.csv --resume")
    assert ts.load("m.thin").rows == 600


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{SVD} --rank 4", "--rank was 3 and is now 4"),
        (f"{SVD} --half-life 5", "--half-life was not given and is now 5"),
        (f"{SVD} --modes dst,src", "--modes was src,dst and is now dst,src"),
        (f"{SVD} --rule brand", "--rule was default and is now brand"),
        (f"{COMMANDS[2]} -o m.thin", "which thinstream svd made"),
        ("svd --modes src,dst", "--resume needs -o"),
    ],
)
def test_changed_settings_are_refused_by_name(summary, failure, line, message):
    summary(f"{SVD} a.csv")
    before = Path("m.thin").read_bytes()
    assert message in failure(f"{line} b.csv --resume")
    assert Path("m.thin").read_bytes() == before


@pytest.mark.parametrize("command", [COMMANDS[0], COMMANDS[2]])
def test_a_bad_row_keeps_the_rows_before_it(summary, failure, rows, command):
    Path("a.csv").write_text(HEADER + "".join([*rows[:555], "s1,d1,soon\n", *rows[555:]]))
    assert "line 557, column t" in failure(f"{command} a.csv -o m.thin")
    assert (ts.load("m.thin.partial").rows, Path("m.thin").exists()) == (555, False)
    assert "m.thin has the 555 rows" in failure(f"{command} a.csv -o m.thin --resume")
    Path("a.csv").write_text(HEADER + "".join(rows))
    assert summary(f"{command} a.csv -o m.thin --resume")["rows"] == 1000


@pytest.mark.parametrize("shuffled", [False, True])
def test_cp_goes_on_from_its_partial_file(summary, failure, rows, rng, shuffled):
    lines = [*rng.permutation(rows)] if shuffled else rows
    Path("a.csv").write_text(HEADER + "".join([*lines[:555], "?\n", *lines[555:]]))
    line = f"{COMMANDS[2]} a.csv -o m.thin"
    assert "m.thin.partial has the" in failure(line)
    Path("m.thin.partial").rename("m.thin")
    resumed = summary(f"{line} --resume --bad-rows bad.csv")
    whole = summary(f"{line} --bad-rows bad.csv")
    for key in ("rows", "bad_rows", "slices", "weights", "relative_error"):
        assert resumed[key] == pytest.approx(whole[key], rel=1e-9)


def test_a_bad_row_in_an_unsorted_file_closes_no_slice_too_soon(summary, failure, rows):
    Path("a.csv").write_text(HEADER + "".join([*rows[:200], *rows[700:], "?\n", *rows[200:700]]))
    line = f"{COMMANDS[2]} a.csv -o m.thin --resume"
    assert "m.thin has the 200 rows" in failure(line)
    resumed = summary(f"{line} --bad-rows bad.csv")
    assert (resumed["rows"], resumed["bad_rows"], resumed["slices"]) == (1000, 1, 25)


def test_a_second_writer_is_refused(failure):
    with sole_writer(Path("m.thin")):
        assert "m.thin is being written by another" in failure(f"{SVD} a.csv")
    assert sorted(os.listdir()) == ["a.csv", "b.csv"]


def test_a_write_that_fails_leaves_the_checkpoint_whole(summary, capsys):
    resource = pytest.importorskip("resource")
    summary(f"{SVD} a.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[Path("m.thin")]) // 2, limits[1]))
    try:
        assert run(f"{SVD} b.csv --resume --checkpoint-every 1e-9".split()) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err
    assert "warning: no checkpoint" in message and "error: m.thin: File too large" in message
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_stream_resumes_from_python():
    stream = ts.Stream(ts.StreamingSVD(2), ["src", "dst"]).read("a.csv")
    assert stream.read(["a.csv", "b.csv"], resume=True).rows == 1000
    assert stream.read("b.csv").rows == 1400
