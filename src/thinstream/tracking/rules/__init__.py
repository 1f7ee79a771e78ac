"""The update rules of O'Hara (2009), which keep nothing but the model. These are their options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from thinstream import settings
from thinstream.errors import InputError

if TYPE_CHECKING:
    from thinstream.tracking.tracker import Tracker

__all__ = ["Brand", "KochLubich", "SparseBrand"]

MAX_GROUP = 100


class _Rule:
    def start(self, ranks: tuple[int, ...], half_life: float | None, memory: int) -> Tracker:
        from thinstream.tracking.rules.truncated import Truncated

        return Truncated(self, ranks, half_life, memory)

    def _check_group(self, group: object) -> None:
        object.__setattr__(self, "group", settings.whole_number("group", group, 1, MAX_GROUP))


@dataclass(frozen=True)
class Brand(_Rule):
    """Each update gives the truncation of (model + update), at a cost that ignores the mode sizes.

    An array or an `Outer` is one update, and so is each run of `group` events within a call.
    What is truncated is gone, so a pattern that builds up in small steps may never enter.
    """

    group: int = 1

    def __post_init__(self) -> None:
        self._check_group(self.group)


@dataclass(frozen=True)
class SparseBrand(_Rule):
    """`Brand`, keeping only the `c log n` largest entries of each factor column.

    Time and memory are O(log n), where n is the size of the largest mode.
    """

    c: float = 5.0
    group: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "c", settings.positive_number("c", self.c))
        self._check_group(self.group)


@dataclass(frozen=True)
class KochLubich(_Rule):
    """Dynamical low-rank approximation: each update is one time step, for small changes.

    The `integrator` is "bug" (basis update and Galerkin), or "classical": an Euler step of the
    original equations, which divide by the singular values and so stray on large updates.
    """

    integrator: str = "bug"

    def __post_init__(self) -> None:
        if self.integrator not in ("bug", "classical"):
            raise InputError(f"integrator must be 'bug' or 'classical', not {self.integrator!r}")
