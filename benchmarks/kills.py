"""Kill `svd`, `tucker` and `cp` at random moments, resume each time, and compare the results.

A kill comes at a random time after the run's first checkpoint, so that it meets work, not imports.
Runs are forked from a process that has the kernels loaded, which saves a second each.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path

import numpy as np

from benchmarks.flows import flows
from benchmarks.harness import print_table
from benchmarks.runs_kills import changed_at
from thinstream.archive import bundle
from thinstream.cli.app import run
from thinstream.streams import feeding

LINES = {
    "svd": "--modes src,dst --time t --half-life 20000",
    "tucker": "--modes src,dst,port --time t --window 20000 --rank 3",
    "cp": "--modes src,dst --time t --every 1000 --rank 3",
}
COMMON = "a.csv b.csv -o m.thin --bad-rows bad.csv --resume --checkpoint-every 1ms"
OUTPUT, ASIDE = Path("m.thin"), Path("bad.csv")


def write_rows(count: int, seed: int) -> None:
    """Two files, in which every thousandth row is bad."""
    events = enumerate(flows(300, count, seed, order=3).tolist())
    lines = [f"{a},{b},{c % 20},{t if t % 1000 else 'soon'}\n" for t, (a, b, c) in events]
    for name, part in (("a.csv", lines[: count // 3]), ("b.csv", lines[count // 3 :])):
        Path(name).write_text("src,dst,port,t\n" + "".join(part))


def command(name: str) -> None:
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        if code := run(f"{name} {LINES[name]} {COMMON}".split()):
            sys.exit(code)


def outcome() -> dict[str, object]:
    """Every saved array, to the bit, and the bad rows. The outputs are removed."""
    found = {name: array.tobytes() for name, array in bundle.read(OUTPUT)[1].items()}
    found[ASIDE.name] = ASIDE.read_bytes()
    OUTPUT.unlink()
    ASIDE.unlink()
    return found


def kill_and_resume(name: str, kills: int, rng: np.random.Generator) -> list[object]:
    """A run that finishes before the kills are used up is compared and begun again."""
    command(name)
    unbroken, done, in_a_save, finished, equal = outcome(), 0, 0, 0, 0
    while done < kills or OUTPUT.exists():
        before = changed_at(OUTPUT)
        job = multiprocessing.get_context("fork").Process(target=command, args=[name])
        job.start()
        if done < kills:
            while job.is_alive() and changed_at(OUTPUT) == before:
                time.sleep(1e-3)
            time.sleep(rng.exponential(0.03))
            job.kill()
        job.join()
        if job.exitcode == -signal.SIGKILL:
            done, in_a_save = done + 1, in_a_save + any(Path().glob(".m.thin.*.tmp*"))
        elif job.exitcode:
            sys.exit(f"{name} failed with {job.exitcode}")
        else:
            finished, equal = finished + 1, equal + (outcome() == unbroken)
    return [name, done, in_a_save, finished, equal]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks kills", description=__doc__)
    parser.add_argument("--only", choices=LINES, nargs="+", default=list(LINES))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    feeding.FIRST_BATCH = feeding.LEAST_BATCH = 2000  # so that a short file has many checkpoints
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows(args.rows, args.seed)
        rng = np.random.default_rng(args.seed)
        rows = [kill_and_resume(name, args.kills, rng) for name in args.only]
    print_table(["command", "kills", "in a save", "finished runs", "equal to the unbroken"], rows)
    if any(row[-1] != row[-2] for row in rows):
        sys.exit("a resumed run differs from the unbroken one")
