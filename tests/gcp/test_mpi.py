import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def test_ranks_give_the_serial_model_and_share_their_errors():
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    program = Path(__file__).with_name("mpi_program.py")
    command = [mpiexec, "-n", "4", sys.executable, "-m", "mpi4py", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("ok ") == 3
