"""Fits of a whole tensor, and the choice of a solver for a problem."""

import math
import operator
from typing import Any

import numpy as np

from thinstream.algebra.lanes import WIDTH
from thinstream.algebra.results import CP
from thinstream.algebra.updates import as_floats, require_finite
from thinstream.errors import InputError
from thinstream.gcp import adam, als, expectation, multiplicative, reading, smooth, tensors
from thinstream.gcp.adam import Sampled
from thinstream.gcp.counts import Counts
from thinstream.gcp.factors import Factors, canonical, shape_of
from thinstream.gcp.least_squares import LeastSquares, SparseLeastSquares
from thinstream.gcp.losses import Loss, as_loss
from thinstream.gcp.multiplicative import Multiplicative
from thinstream.gcp.odds import DenseOdds
from thinstream.gcp.options import Adam
from thinstream.gcp.solver import Effort, Problem, Solver
from thinstream.gcp.tensors import Shape, Tensor
from thinstream.settings import positive_number, whole_number

MAX_RANK = 1000
MAX_ENTRIES = 2_000_000_000  # of all factors together: 16 GB
_EXACT = 5_000_000  # cells, up to which a whole gradient is quicker than many sampled ones


def static_gcp(
    tensor: Any,
    rank: int,
    loss: str | Loss = "poisson",
    *,
    mask: Any = None,
    init: Any = None,
    solver: Adam | None = None,
    nonnegative: bool = False,
    max_iterations: int = 500,
    tol: float = 1e-5,
    seed: int = 0,
) -> CP:
    """Generalized CP of a whole tensor: Events, a SciPy sparse array or an ndarray.

    The fit ends after `max_iterations`, or when iterations gain less than `tol` of the misfit.
    With time as the last mode, the result can start a `StreamingCP`, whose options these are.
    """
    problem = pose(rank, loss, nonnegative, seed, solver)
    effort = Effort(whole_number("max_iterations", max_iterations), positive_number("tol", tol))
    start = None if init is None else read_init(init, problem)
    squares = problem.loss.name == "gaussian" and problem.adam is None
    x, squared_norm, single = reading.read(tensor, mask, problem.loss, narrow=squares)
    if len(x.shape) < 2:
        raise InputError(f"the tensor has order {len(x.shape)}; it must be at least 2")
    if start is not None:
        shape = shape_of(start)
        if len(shape) != len(x.shape) or any(map(operator.lt, shape, x.shape)):
            raise InputError(f"init has shape {shape}, but the tensor has shape {x.shape}")
        x = tensors.widen(x, shape, problem.loss)
    require_room(x.shape, problem.rank)
    if not squared_norm:
        return canonical([np.zeros((size, problem.rank)) for size in x.shape], single)
    with tensors.reserving(x, problem.loss):
        return canonical(fit_whole(problem, x, start, effort), single)


def cp_als(tensor: Any, rank: int, **options: Any) -> CP:
    """CP by alternating least squares: `static_gcp`, with its options, under the Gaussian loss."""
    return static_gcp(tensor, rank, "gaussian", **options)


def pose(rank: int, loss: str | Loss, nonnegative: bool, seed: int, solver: Adam | None) -> Problem:
    """Check the settings that static and streaming fits share."""
    if not isinstance(solver, Adam | None):
        raise InputError(f"solver must be None or ts.Adam(...), not {solver!r}")
    return Problem(
        whole_number("rank", rank, 1, MAX_RANK),
        as_loss(loss, nonnegative),
        whole_number("seed", seed, 0),
        solver,
    )


def fit_whole(problem: Problem, x: Tensor, start: Factors | None, effort: Effort) -> Factors:
    """Fit a tensor, which is not all zero, by the method that suits it."""
    loss, cells = problem.loss, math.prod(x.shape)
    if problem.adam is None and loss.name == "gaussian":
        return als.fit(problem, x, start, effort)
    kind = choose(problem, x.shape, nnz := tensors.nnz(x), whole=True)
    if kind is Counts:
        return expectation.fit(problem, x, start, effort)
    if kind is not Sampled:
        return multiplicative.fit(problem, x, start, effort)
    if problem.adam is None and not loss.nonnegative and cells < min(50 * nnz + 200_000, _EXACT):
        return smooth.fit(problem, x, start, effort)
    return adam.fit(problem, x, start, effort)


def choose(problem: Problem, shape: Shape, nnz: float, whole: bool = False) -> type[Solver]:
    """The solver for slices, or a `whole` tensor, of this shape and about `nnz` nonzeros."""
    loss, cells = problem.loss, math.prod(shape)
    if problem.adam is not None:
        return Sampled
    if loss.name == "gaussian":
        wide = sum(shape) > 2 * nnz * len(shape) + 5000 and not loss.nonnegative
        return SparseLeastSquares if wide else LeastSquares
    # The sparse form of the odds gradient is right on average, and noisy where ones are common.
    if loss.name == "bernoulli":
        work = cells * problem.rank
        if nnz < (0.02 if work < (2_000_000 if whole else 50_000) else 0.1) * cells:
            return Counts
        return DenseOdds if work < 1_000_000 else Multiplicative
    if loss.name == "poisson":
        return Counts
    return Multiplicative if loss.split and cells < 50 * nnz + 200_000 else Sampled


def require_room(shape: Shape, rank: int) -> None:
    if sum(shape) * max(rank, WIDTH) > MAX_ENTRIES:
        raise InputError(
            f"shape {shape} at rank {rank} needs more than {MAX_ENTRIES:,} factor entries; "
            "number the ids from 0, as Stream does for labels"
        )


def read_init(init: Any, problem: Problem) -> Factors:
    """Check (weights, factors), and return copies of the factors with the weights in the last."""
    try:
        weights, given = init
        given = list(given)
    except TypeError, ValueError:
        raise InputError("init must be (weights, factors), as static_gcp returns") from None
    weights = np.ones(problem.rank) if weights is None else as_floats("init's weights", weights)
    factors = [as_floats("init's factors", factor).astype(np.float64) for factor in given]
    shapes = [factor.shape for factor in factors]
    if len(shapes) < 2 or any(s[1:] != (problem.rank,) or not s[0] for s in shapes):
        raise InputError(f"init needs two or more factors of {problem.rank} columns, not {shapes}")
    if weights.shape != (problem.rank,):
        raise InputError(f"init has weights of shape {weights.shape}, but rank is {problem.rank}")
    factors[-1] *= weights
    for mode, factor in enumerate(factors):
        require_finite(f"init's factor {mode}", factor)
        if problem.loss.nonnegative and factor.min() < 0:
            raise InputError(f"init's factor {mode} is negative, which this loss does not allow")
        if not factor.any():
            raise InputError(f"init's factor {mode} is all zero")
    return factors
