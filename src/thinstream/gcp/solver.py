"""What every solver offers, and the iteration that their batch fits share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.gcp import kernels, passes
from thinstream.gcp.factors import Factors
from thinstream.gcp.losses import Loss
from thinstream.gcp.tensors import Shape, Tensor

if TYPE_CHECKING:
    from thinstream.gcp.options import Adam


@dataclass(frozen=True)
class Problem:
    rank: int
    loss: Loss
    seed: int
    adam: Adam | None
    comm: Any = None  # the ranks that share the work of a fit, each of which has the tensor


class Effort(NamedTuple):
    """A batch fit ends after `sweeps`, or when 1 + `patience` gain under `tol` of the misfit each.

    A `predictive` fit starts a stream, so it is for later slices that it must do well.
    """

    sweeps: int
    tol: float
    predictive: bool = False
    patience: int = 2


class Solver(ABC):
    """The factors of a stream, and the rule by which a slice moves them.

    It starts from `factors`, a fit of earlier slices with time as the last mode. It rescales their
    columns, so earlier temporal rows must be multiplied by `scale` to go with its factors.
    """

    name: str
    shape: Shape
    scale: Floats
    takes_shares = False  # whether `update` takes one rank's share of a slice

    @abstractmethod
    def __init__(self, problem: Problem, factors: Factors) -> None: ...

    @abstractmethod
    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        """Weigh the past by `decay`, and learn the slice `x`.

        Return its temporal row, and its misfit before the factors moved. That is on a logarithmic
        scale: a rise of 0.1 is a fit about a tenth worse.
        """

    @abstractmethod
    def grow(self, shape: Shape) -> None: ...

    @abstractmethod
    def forget(self, mode: int, ids: Integers) -> Floats | float:
        """Make these ids as if never met. Return what earlier temporal rows must be scaled by."""

    @abstractmethod
    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        """Rows of a factor, which the caller must not write to."""

    @abstractmethod
    def arrays(self) -> list[Array]:
        """The whole state, as views: saving reads them, and loading writes into them."""

    def zeros_loss(self, row: Floats) -> float | None:
        """The loss of `row`'s model on a slice of zeros, if that needs no visit to every id."""
        return None

    def factors(self) -> Factors:
        return [self.factor(mode) for mode in range(len(self.shape))]


Sweep = Callable[[Factors], tuple[Factors, float]]


def converge(sweep: Sweep, factors: Factors, effort: Effort, nonnegative: bool) -> Factors:
    """Repeat `sweep`, which returns better factors and a misfit, with Nesterov's momentum.

    Alternating updates crawl along the narrow valleys of a CP loss; momentum crosses them in about
    the square root of the sweeps. A sweep that raises the misfit is dropped, and momentum with it.
    """
    ahead, best, run, calm = factors, math.inf, 0, 0
    for _ in range(effort.sweeps):
        new, misfit = sweep(ahead)
        if not misfit <= best:
            if run <= 1:  # it rose without momentum: only rounding is left
                break
            ahead, run = factors, 0
            continue
        idle = best - misfit <= effort.tol * abs(misfit) and run > effort.patience
        if (calm := calm + 1 if idle else 0) > effort.patience:
            return new
        momentum = run / (run + 3)
        ahead = [
            _extrapolate(a, b, momentum, nonnegative) for a, b in zip(new, factors, strict=True)
        ]
        factors, best, run = new, misfit, run + 1
    return factors


def _extrapolate(new: Floats, old: Floats, momentum: float, nonnegative: bool) -> Floats:
    if new.size < passes.LEAST:
        kernels.extrapolate(new, old, momentum, nonnegative, out := np.empty(new.shape))
    else:
        out = np.empty(new.shape)
        threads.each(
            lambda s: kernels.extrapolate(new[s], old[s], momentum, nonnegative, out[s]),
            passes.spans(*new.shape),
        )
    return out
