"""A whole dense tensor under any loss with signed factors: L-BFGS on the exact gradient."""

from dataclasses import replace

import numpy as np

from thinstream.algebra.arrays import Floats
from thinstream.gcp import als
from thinstream.gcp.factors import Factors, dense_mttkrps, product, reconstruct, weights_in_time
from thinstream.gcp.losses import Loss
from thinstream.gcp.solver import Effort, Problem
from thinstream.gcp.tensors import Dense, Tensor


def fit(problem: Problem, tensor: Tensor, start: Factors | None, effort: Effort) -> Factors:
    x, loss = tensor.dense(), problem.loss
    if start is not None:
        return _descend(loss, x, start, effort)[1]
    squares = replace(problem, loss=Loss.named("gaussian"))
    rough = Effort(effort.sweeps // 25 + 2, 100 * effort.tol)

    def from_squares(values: Floats) -> tuple[float, Factors]:
        values[tuple(x.missing.T)] = 0
        fitted = als.fit(squares, x._replace(values=values), None, Effort(45, 1e-4))
        return _descend(loss, x, fitted, rough)

    # Least squares can merge or miss components where the link bends or outliers pull. A second
    # start, from the first fit's working response, has the loss's own view of the data.
    first = from_squares(4 * x.values - 2 if loss.binary else without_extremes(x.values))
    second = from_squares(_working_response(loss, x.values, reconstruct(first[1])))
    return _descend(loss, x, min(first, second, key=lambda fit: fit[0])[1], effort)[1]


def without_extremes(values: Floats) -> Floats:
    """What least squares can start from, whatever the outliers."""
    sizes = np.abs(values[values != 0])
    limit = np.quantile(sizes[:: len(sizes) // 10_000 + 1], 0.98) if len(sizes) else 0.0
    return np.clip(values, -limit, limit)


def _working_response(loss: Loss, x: Floats, m: Floats) -> Floats:
    """`m` after a Newton step in each cell, at the loss's mean curvature."""
    with np.errstate(all="ignore"):
        gradient, step = loss.gradient(x, m), 0.05 * np.abs(m).mean()
        response = m - gradient * step / np.mean(loss.gradient(x, m + step) - gradient)
    return response if np.isfinite(response).all() else m


def _descend(loss: Loss, x: Dense, start: Factors, effort: Effort) -> tuple[float, Factors]:
    """The loss and the factors reached. Steps are in units that whiten each mode's Gram matrix."""
    from scipy.optimize import minimize

    start, hidden = weights_in_time(start), tuple(x.missing.T)
    grams, ends = [a.T @ a for a in start], np.cumsum(x.shape)[:-1]
    length = 0.1 * (np.sqrt(grams[-1].trace()) or 1.0)  # of the first step
    units = []
    for k in range(len(start)):
        gram = product(grams, skip=k)
        gram += np.diag(0.01 * gram.diagonal() + 1e-6 * (gram.trace() or 1.0))
        units.append(length * np.linalg.inv(np.linalg.cholesky(gram)))

    def moved(steps: Floats) -> Factors:
        parts = np.split(steps.reshape(sum(x.shape), -1), ends)
        return [a + part @ unit for a, part, unit in zip(start, parts, units, strict=True)]

    size = 0.0  # of the loss at the start, since SciPy's tolerance is absolute below 1

    def objective(steps: Floats) -> tuple[float, Floats]:
        nonlocal size
        m = reconstruct(factors := moved(steps))
        values, gradient = np.array(loss.value(x.values, m)), np.array(loss.gradient(x.values, m))
        values[hidden] = gradient[hidden] = 0
        value = values.sum()
        size = size or 1e-9 * abs(value) or 1.0
        pulls = dense_mttkrps(gradient, factors, range(len(factors)))
        slopes = np.concatenate([p @ unit.T for p, unit in zip(pulls, units, strict=True)])
        return value / size if np.isfinite(value) else 1e300, np.nan_to_num(slopes.ravel() / size)

    options = {"maxiter": effort.sweeps, "ftol": effort.tol / 3, "gtol": 0}
    steps = np.zeros(sum(x.shape) * len(units[0]))
    with np.errstate(all="ignore"):
        found = minimize(objective, steps, jac=True, method="L-BFGS-B", options=options)
    return found.fun * size, moved(found.x)
