import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_model_spread_over_four_ranks():
    pytest.importorskip("mpi4py")
    launcher = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if launcher is None:
        pytest.skip("no mpiexec")
    script = Path(__file__).with_name("on_ranks.py")
    paths = os.pathsep.join([str(script.parents[1]), *sys.path])
    done = subprocess.run(
        [launcher, "-n", "4", sys.executable, "-m", "mpi4py", script],
        env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.count("finished") == 4, done.stderr
