import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def on_ranks(count, *arguments):
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        pytest.skip("no mpiexec")
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    return subprocess.run(
        [launcher, "-n", str(count), sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_a_model_spread_over_four_ranks():
    done = on_ranks(4, "-m", "mpi4py", Path(__file__).with_name("on_ranks.py"))
    assert done.stdout.count("finished") == 4, done.stderr


def test_an_error_in_one_ranks_own_code_ends_all():
    program = """if True:
        import thinstream, mpi4py.MPI
        model = thinstream.StreamingHOSVD(comm=mpi4py.MPI.COMM_WORLD)
        model.update([1 / mpi4py.MPI.COMM_WORLD.rank])"""
    done = on_ranks(2, "-c", program)
    assert done.returncode and "ZeroDivisionError" in done.stderr
