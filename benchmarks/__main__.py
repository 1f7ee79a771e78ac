"""Run one benchmark: python -m benchmarks NAME [OPTIONS]."""

import os
import sys
from importlib import import_module
from pathlib import Path


def main() -> None:
    folder = Path(__file__).parent
    names = sorted(
        path.stem if path.parent == folder else path.parent.name
        for path in (*folder.glob("[a-z]*.py"), *folder.glob("*/__init__.py"))
        if "\ndef main(argv" in path.read_text(encoding="utf-8")
    )
    if len(sys.argv) < 2 or sys.argv[1] not in names:
        sys.exit(f"usage: python -m benchmarks NAME [--help]\nNAME is one of: {', '.join(names)}")
    name = sys.argv[1]
    if not name.startswith("gpu"):  # one thread a side; a GPU is set beside all the cores
        for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
            os.environ[f"{library}_NUM_THREADS"] = "1"
    import_module(f"benchmarks.{name}").main(sys.argv[2:])


main()
