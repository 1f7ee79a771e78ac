import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def launch(ranks, *arguments):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_ranks_give_the_serial_model_and_share_their_errors():
    done = launch(4, "-m", "mpi4py", Path(__file__).with_name("mpi_program.py"))
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ok ") == 3


def test_a_rank_that_dies_in_its_own_code_ends_the_job():
    program = """from mpi4py.MPI import COMM_WORLD as comm
import thinstream as ts
model = ts.StreamingCP(2, comm=comm)
assert comm.rank == 0, "a fault of the caller's"
model.update(ts.Events([[0, 1]]))"""
    done = launch(2, "-c", program)
    assert done.returncode and "a fault of the caller's" in done.stderr
