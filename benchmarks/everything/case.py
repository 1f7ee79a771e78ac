"""One line of the benchmark of everything."""

from collections.abc import Callable
from typing import NamedTuple

SCALES = {"tiny": 0.01, "usual": 1, "large": 10}  # of an input's usual size


class Case(NamedTuple):
    """`ours` and `peer` do the same job. Either may return a float: the seconds that count."""

    feature: str
    interface: str
    input: str
    ours: Callable[[], object]
    peer_name: str
    peer: Callable[[], object]
