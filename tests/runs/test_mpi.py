"""`Compressor` and the command under a real mpiexec."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="no mpiexec")


def launch(ranks, *arguments):
    line = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    single = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(line, capture_output=True, text=True, timeout=300, env=single)


def test_the_compressor_on_two_to_four_ranks(command, waves):
    with ts.Compressor("warm.thin", 1e-2) as out:  # so that the ranks find the kernels compiled
        out.append(np.where(waves() > 1, np.nan, waves()))
    done = launch(4, "-m", "mpi4py", Path(__file__).with_name("on_ranks.py"))
    assert done.stdout.count("passed") == 4, done.stderr


def test_the_command_reports_once_and_resumes(command, waves, error):
    data = waves()
    spoilt = data.copy()
    spoilt[17, -1, -1] = np.inf
    np.save("in.npy", spoilt)
    arguments = ["-m", "thinstream", "compress", "in.npy", "--mpi", "--tol=1e-3", "-o", "run.thin"]
    done = launch(2, *arguments)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "thinstream: error: on rank 1: data in snapshot 17 of in.npy holds an infinity; "
        "run.thin holds 17 snapshots, and --resume continues it"
    ]
    np.save("in.npy", data)
    summary = json.loads(launch(3, *arguments, "--resume", "--json").stdout)
    assert (summary["rows"], summary["skipped"]) == (24, 17)
    command("extract", "run.thin", "-o", "back.npy")
    assert error(data, np.load("back.npy")) <= summary["relative_error"] <= 1e-3


STUCK = """
from mpi4py import MPI
import thinstream as ts, thinstream.runs.ranks
thinstream.runs.ranks.GRACE = 0.2
out = ts.Compressor("run.thin", 0.1, comm=MPI.COMM_WORLD)
out.append(2.5)
out.flush()
if MPI.COMM_WORLD.rank == 1:
    raise ValueError("the solver diverged")
MPI.COMM_WORLD.recv(source=1)
"""


def test_a_failed_rank_ends_those_that_wait_for_it_elsewhere(command):
    done = launch(2, "-c", STUCK)
    assert done.returncode != 0 and "the solver diverged" in done.stderr
    assert ts.open("run.thin")[...].tolist() == [2.5]
