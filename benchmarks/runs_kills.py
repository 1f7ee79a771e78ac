"""Kill `compress` at random moments, resume it each time, and check what it leaves.

A kill comes at a random time after the output first changes, so that it meets work and not imports.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import thinstream as ts
from benchmarks.combustion import snapshots
from benchmarks.harness import print_table


def changed_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def kill_and_resume(folder: Path, kills: int, seed: int, tol: float = 1e-2) -> dict[str, float]:
    """A run that finishes before the kills are used up is checked and begun again."""
    rng, run = np.random.default_rng(seed), folder / "run.thin"
    data = np.array(list(snapshots(32, 4, 600, seed)))
    for index, part in enumerate(np.array_split(data, 7)):
        np.save(folder / f"part{index}.npy", part)
    command = [sys.executable, "-m", "thinstream", "compress", *sorted(folder.glob("*.npy"))]
    command += ["--tol", str(tol), "--memory", "200kB", "--resume", "-o", run]
    found = dict.fromkeys(["kills", "kills in a seal", "finished runs", "worst error / tol"], 0.0)
    held = 0
    while found["kills"] < kills or run.exists():
        before = changed_at(run)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
            if found["kills"] < kills:
                # A new file's header comes before the kernels load, and a seal after.
                while job.poll() is None and (changed_at(run) == before or run.stat().st_size < 99):
                    time.sleep(2e-4)
                time.sleep(rng.exponential(0.03) * (rng.random() < 0.7))
                job.kill()
        if job.returncode not in (0, -signal.SIGKILL):
            sys.exit(f"compress failed with {job.returncode}")
        stored = ts.open(run)
        stored.verify()
        if len(stored) < held or (not job.returncode and len(stored) != len(data)):
            sys.exit(f"{len(stored)} snapshots are left of {held}")
        if held := len(stored):
            error = np.linalg.norm(stored[...] - data[:held]) / np.sqrt(data[:held].size)
            ratio = error / data[:held].std() / tol
            found["worst error / tol"] = max(found["worst error / tol"], ratio)
        if job.returncode:
            found["kills"] += 1
            found["kills in a seal"] += os.path.getsize(run) > stored.summary()["bytes"]
        else:
            found["finished runs"], held = found["finished runs"] + 1, 0
            run.unlink()
    return found


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks runs_kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        found = kill_and_resume(Path(folder), options.kills, options.seed)
    print_table(list(found), [[f"{value:.4g}" for value in found.values()]])
    if found["worst error / tol"] > 1:
        sys.exit("the tolerance was broken")
