"""Every feature through every interface, beside its fastest peer or one read of its input.

Each side takes its best time of up to five runs; the first may load compiled code.
"""

import argparse
import os
import re
import time
from collections.abc import Callable, Iterator
from importlib import import_module

from benchmarks.everything.case import SCALES
from benchmarks.harness import print_table

PARTS = ["tracking", "fields", "cp", "events"]


def _cpu_time() -> float:
    return time.process_time() + sum(os.times()[2:4])


def _best(job: Callable[[], object], clock: Callable[[], float], at_least: int) -> float:
    times, began = [], time.perf_counter()
    while len(times) < at_least or (len(times) < 5 and time.perf_counter() - began < 0.5):
        start = clock()
        own = job()
        times.append(own if type(own) is float else clock() - start)
        if times[-1] > 3:
            break
    return min(times)


def _rows(options: argparse.Namespace) -> Iterator[list[object]]:
    clock = _cpu_time if options.cpu_time else time.perf_counter
    for part in options.parts:
        for scale in options.scales:
            for case in import_module(f"{__name__}.{part}").cases(scale, options.seed):
                if re.search(options.only, " ".join(case[:3])):
                    ours, peer = _best(case.ours, clock, 2), _best(case.peer, clock, 1)
                    times = f"{ours * 1e3:.4g}", case.peer_name, f"{peer * 1e3:.4g}"
                    yield [*case[:3], scale, *times, f"{peer / ours:.3g}"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=list(SCALES))
    parser.add_argument("--only", default="", help="a regular expression for the first 3 columns")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is shared")
    header = ["feature", "interface", "input", "scale", "ms", "beside", "its ms", "its / ours"]
    print_table(header, _rows(parser.parse_args(argv)))
