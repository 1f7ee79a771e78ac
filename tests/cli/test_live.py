"""Pipes and growing files, as an operator runs them: in a process that ends on a signal."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Timer

import pytest

import thinstream as ts

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs signals and open files renamed")

HEADER = "src,dst,t\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Run(subprocess.Popen):
    remarks = ()

    def send(self, text):
        self.stdin.write(text)
        self.stdin.flush()

    def reaches(self, count, key="rows"):
        """The first status line with that count."""
        for line in self.stderr:
            if line.startswith(("thinstream: the first", "thinstream: alert")):
                self.remarks += (line,)
            else:
                status = json.loads(line)
                if (status[key] or 0) >= count:
                    assert status[key] == count
                    return status
        pytest.fail(f"it ended before {key} reached {count}")

    def ended(self, number=signal.SIGTERM):
        self.send_signal(number)
        assert self.wait() == 0
        return json.loads(self.stdout.read())


@contextmanager
def running(line):
    options = "--modes src,dst --time t -o m.thin --json --status-every 50ms"
    command = [sys.executable, "-m", "thinstream", *line.split(), *options.split()]
    with Run(command, text=True, **dict.fromkeys(["stdin", "stdout", "stderr"], -1)) as run:
        (watchdog := Timer(100, run.kill)).start()
        try:
            yield run
        finally:
            watchdog.cancel()
            run.kill()


def lines(start, stop):
    return "".join(f"s{k % 3},d{k % 5},{k}\n" for k in range(start, stop))


def append(name, text):
    with open(name, "a") as file:
        file.write(text)


def test_a_slow_pipe_is_taken_row_by_row():
    with running("svd - --half-life 100 --bad-rows bad.csv --checkpoint-every 50ms") as run:
        run.send(HEADER + lines(0, 1))
        run.reaches(1)
        run.send(lines(1, 3) + "s1,d1,99999999\n")
        assert run.reaches(3)["now"] == 2
        run.send(lines(3, 4) + "s1,d")
        assert run.reaches(4, "checkpoint_rows")["bad_rows"] == 1
        run.send("1,4\n" + lines(5, 9))
        summary = run.ended(signal.SIGINT)
    assert (summary["rows"], summary["shape"], ts.load("m.thin").rows) == (9, [3, 4], 9)


def test_dates_in_the_future_wait_until_the_clock_comes_back():
    def rows(*years):
        return "".join(f"s,d,{year}-01-01\n" for year in years)

    with running("svd - --half-life 1h --bad-rows bad.csv") as run:
        run.send(HEADER + rows(2020) * 20)
        run.reaches(20)
        for year in (2200, 2200, 2200):
            run.send(rows(year))
            time.sleep(0.25)  # longer than a pause
        run.send(rows(2020) * 3)
        assert run.reaches(23)["bad_rows"] == 3
        assert run.ended()["singular_values"] == pytest.approx([23])


def test_a_live_cp_waits_for_late_rows_and_sets_later_ones_aside():
    with running("cp - --every 10 --rank 1 --bad-rows bad.csv") as run:
        run.send(HEADER + lines(10, 35) + lines(0, 10))
        assert run.reaches(35)["slices"] == 2
        run.send(lines(25, 26) + lines(15, 16) + lines(40, 41))
        assert run.reaches(37)["slices"] == 3
        summary = run.ended()
    assert (summary["slices"], summary["bad_rows"]) == (5, 1)
    totals = ts.load("m.thin").model.result().to_dense().sum(axis=(0, 1))
    assert totals == pytest.approx([10, 10, 11, 5, 1], rel=0.05)


def test_a_log_is_followed_through_rotations_and_a_restart():
    Path("log").write_text(HEADER + lines(0, 30))
    with running("svd log --follow --resume") as run:
        run.reaches(30)
        append("log", lines(30, 40) + "s1,")
        run.reaches(40)
        os.rename("log", "log.1")
        append("log.1", "d1,40\n")
        Path("log").write_text(HEADER + lines(41, 60))
        run.reaches(60)
        run.send_signal(signal.SIGSTOP)  # so that it sees these rows only in the copy
        append("log", lines(60, 70))
        os.rename("log.1", "log.2")
        Path("log.1").write_bytes(Path("log").read_bytes())
        Path("log").write_text(HEADER + lines(70, 120))
        run.send_signal(signal.SIGCONT)
        run.reaches(120)
        assert run.ended()["rows"] == 120
    append("log", lines(120, 130))
    Path("log.3.gz").write_bytes(gzip.compress(Path("log").read_bytes()))
    Path("log.0").write_text(HEADER + lines(130, 150))
    Path("log").unlink()
    Path("log").write_text(HEADER + lines(150, 160))
    with running("svd log --follow --resume") as run:
        run.reaches(160)
        assert run.ended()["rows"] == 160


def test_an_alert_is_printed_once_while_the_feed_goes_on(rng):
    pairs = rng.integers(0, 20, (3000, 2)).tolist()
    Path("log").write_text(HEADER + "".join(f"s{a},d{b},{k}\n" for k, (a, b) in enumerate(pairs)))
    with running("svd log --follow --scores scores.csv") as run:
        run.reaches(3000)
        for stop in (3200, 3400):
            append("log", "".join(f"s1,d2,{k}\n" for k in range(stop - 200, stop)))
            run.reaches(stop)
        run.ended()
    (alert,) = (line for line in run.remarks if "flood" in line)
    assert alert.startswith("thinstream: alert: ") and "src = s1, dst = d2 had" in alert


def test_a_pipe_that_is_replayed_counts_once():
    for stop in (50, 80):
        with running("svd - --resume") as run:
            out, err = run.communicate(HEADER + lines(0, stop))
        assert json.loads(out)["rows"] == stop
    assert "the first 50 rows of standard input are in the model already" in err
