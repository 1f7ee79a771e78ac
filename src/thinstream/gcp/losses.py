"""The elementwise losses f(x, m) between a datum x and the model's value m.

They follow Hong, Kolda and Duersch, "Generalized Canonical Polyadic Tensor Decomposition" (2020),
and take arrays of any array API library.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from thinstream.algebra.arrays import Array, namespace
from thinstream.errors import InputError

Elementwise = Callable[[Array, Array], Array]
_DOMAINS = ("real", "nonnegative", "positive", "binary")


class Split(NamedTuple):
    """A gradient as `rising - falling`, both non-negative.

    Multiplying a factor by (falling / rising) ** power, each summed over its cells, never raises
    the loss.
    """

    rising: Elementwise
    falling: Elementwise
    power: float


@dataclass(frozen=True)
class Loss:
    """A loss of your own: `value(x, m)` and its derivative in m, `gradient(x, m)`, on arrays.

    With `nonnegative`, factors stay at or above zero and both functions see only m > 0. Data
    outside `domain` ("real", "nonnegative", "positive" or "binary") is refused.
    """

    value: Elementwise
    gradient: Elementwise
    nonnegative: bool = False
    domain: str = "real"
    name: str = field(default="custom", init=False)
    split: Split | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if not (callable(self.value) and callable(self.gradient)):
            raise InputError("a Loss needs two functions: value(x, m) and gradient(x, m)")
        if self.domain not in _DOMAINS:
            raise InputError(f"domain must be one of {', '.join(_DOMAINS)}, not {self.domain!r}")

    @property
    def binary(self) -> bool:
        return self.domain == "binary"

    @classmethod
    def named(cls, text: str, nonnegative: bool = False) -> Loss:
        """A built-in loss, with its parameter after a colon if it has one: "huber:0.5"."""
        name, colon, setting = text.partition(":")
        name = re.sub(r"[\s_]+", "-", name.strip().lower())
        name = _ALIASES.get(name, name)
        if name not in _BUILT_IN:
            raise InputError(f"unknown loss {text!r}; the losses are {', '.join(_BUILT_IN)}")
        build, parameter = _BUILT_IN[name]
        if colon:
            if parameter is None:
                raise InputError(f"the {name} loss takes no parameter, but got {text!r}")
            try:
                parameter = float(setting)
            except ValueError:
                raise InputError(f"the parameter in loss {text!r} must be a number") from None
        loss = build() if parameter is None else build(parameter)
        # Set here, so that only a built-in loss can claim a solver that is specific to it.
        object.__setattr__(loss, "name", name if parameter is None else f"{name}:{parameter!r}")
        object.__setattr__(loss, "nonnegative", loss.nonnegative or nonnegative)
        return loss


def as_loss(loss: str | Loss, nonnegative: bool = False) -> Loss:
    if isinstance(loss, str):
        return Loss.named(loss, nonnegative)
    if not isinstance(loss, Loss):
        raise InputError(f"loss must be a ts.Loss or one of {', '.join(_BUILT_IN)}, not {loss!r}")
    if loss.nonnegative or not nonnegative:
        return loss
    return replace(loss, nonnegative=True) if loss.name == "custom" else Loss.named(loss.name, True)


def _multiplicative(value: Elementwise, split: Split, domain: str) -> Loss:
    loss = Loss(value, lambda x, m: split.rising(x, m) - split.falling(x, m), True, domain)
    object.__setattr__(loss, "split", split)
    return loss


def _log(m: Array) -> Array:
    return namespace(m).log(m)


def _gaussian() -> Loss:
    return Loss(lambda x, m: (m - x) ** 2, lambda x, m: 2 * (m - x))


def _poisson() -> Loss:
    split = Split(lambda x, m: 1.0, lambda x, m: x / m, 1.0)
    return _multiplicative(lambda x, m: m - x * _log(m), split, "nonnegative")


def _bernoulli() -> Loss:
    """m is the odds of a 1."""
    split = Split(lambda x, m: 1 / (1 + m), lambda x, m: x / m, 1.0)
    return _multiplicative(lambda x, m: namespace(m).log1p(m) - x * _log(m), split, "binary")


def _bernoulli_logit() -> Loss:
    """m is the log-odds of a 1."""
    return Loss(
        lambda x, m: namespace(m).logaddexp(namespace(m).zeros_like(m), m) - x * m,
        lambda x, m: 1 / (1 + namespace(m).exp(namespace(m).minimum(-m, 80.0))) - x,
        domain="binary",
    )


def _beta(beta: float) -> Loss:
    if not 0 < beta <= 3 or beta == 1:
        raise InputError(
            f"beta must be above 0, at most 3 and not 1, but is {beta}; "
            "the limits at 0 and 1 are the gamma and poisson losses"
        )
    power = 1 / max(2 - beta, 1, beta - 1)
    return _multiplicative(
        lambda x, m: m ** (beta - 1) * (m / beta - x / (beta - 1)),
        Split(lambda x, m: m ** (beta - 1), lambda x, m: x * m ** (beta - 2), power),
        "nonnegative",
    )


def _gamma() -> Loss:
    split = Split(lambda x, m: 1 / m, lambda x, m: x / m / m, 1 / 2)
    return _multiplicative(lambda x, m: x / m + _log(m), split, "positive")


def _rayleigh() -> Loss:
    split = Split(lambda x, m: 2 / m, lambda x, m: math.pi / 2 * (x / m) ** 2 / m, 1 / 3)
    return _multiplicative(lambda x, m: 2 * _log(m) + math.pi / 4 * (x / m) ** 2, split, "positive")


def _negative_binomial(failures: float) -> Loss:
    """x counts successes, at odds m, before `failures` failures. Its mean is failures * m."""
    _require_positive("the negative-binomial loss's number of failures", failures)
    return _multiplicative(
        lambda x, m: (failures + x) * namespace(m).log1p(m) - x * _log(m),
        Split(lambda x, m: (failures + x) / (1 + m), lambda x, m: x / m, 1.0),
        "nonnegative",
    )


def _huber(threshold: float) -> Loss:
    """Gaussian for residuals up to `threshold`, and linear beyond."""
    _require_positive("the huber loss's threshold", threshold)

    def clipped(x: Array, m: Array) -> Array:
        xp = namespace(m)
        return xp.minimum(xp.maximum(m - x, -threshold), threshold)

    def value(x: Array, m: Array) -> Array:
        inner = clipped(x, m)
        return inner * (2 * (m - x) - inner)

    return Loss(value, lambda x, m: 2 * clipped(x, m))


def _require_positive(name: str, value: float) -> None:
    if not 1e-50 <= value <= 1e50:
        raise InputError(f"{name} must be a finite number above 0, not {value}")


_BUILT_IN: dict[str, tuple[Callable[..., Loss], float | None]] = {
    "gaussian": (_gaussian, None),
    "poisson": (_poisson, None),
    "bernoulli": (_bernoulli, None),
    "bernoulli-logit": (_bernoulli_logit, None),
    "beta": (_beta, 0.5),
    "gamma": (_gamma, None),
    "rayleigh": (_rayleigh, None),
    "negative-binomial": (_negative_binomial, 1.0),
    "huber": (_huber, 1.0),
}
_ALIASES = {"normal": "gaussian", "bernoulli-odds": "bernoulli", "beta-divergence": "beta"}
