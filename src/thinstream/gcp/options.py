"""The settings of the published solver."""

from dataclasses import asdict, dataclass
from typing import Any

from thinstream.errors import InputError
from thinstream.settings import positive_number, whole_number

_SAMPLINGS = ("uniform", "stratified", "semi-stratified")
_WINDOWS = ("reservoir", "last")
_MAX_SAMPLES = 100_000_000


@dataclass(frozen=True, kw_only=True)
class Adam:
    """Sampled gradients and Adam steps, as in Phipps, Johnson and Kolda's streaming GCP (2023).

    A setting left at None is chosen from the data. docs/cp.md describes each.
    """

    rate: float | None = None
    epochs: int | None = None
    steps: int | None = None
    fails: int = 3
    rate_decay: float = 0.1
    sampling: str | None = None
    samples: int | tuple[int, int] | None = None
    value_samples: int | tuple[int, int] | None = None
    eps: float | None = None
    regularization: float = 0.0
    window: int = 0
    window_method: str = "reservoir"
    window_penalty: float = 1.0
    window_decay: float = 1.0
    temporal: Adam | None = None

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        for name in (
            "rate",
            "eps",
            "rate_decay",
            "window_decay",
            "regularization",
            "window_penalty",
        ):
            value = getattr(self, name)
            optional, zero = name in ("rate", "eps"), name in ("regularization", "window_penalty")
            if not (optional and value is None) and not (zero and value == 0):
                keep(name, positive_number(name, value))
            if name.endswith("decay") and value > 1:
                raise InputError(f"{name} must be at most 1, not {value!r}")
        for name, low in (("epochs", 1), ("steps", 1), ("fails", 0), ("window", 0)):
            if getattr(self, name) is not None or low == 0:
                keep(name, whole_number(name, getattr(self, name), low, 10**7))
        for name in ("samples", "value_samples"):
            if (value := getattr(self, name)) is not None:
                pair = value if isinstance(value, tuple | list) else (value, value)
                if len(pair) != 2:
                    raise InputError(f"{name} must be a number or (nonzeros, zeros), not {value!r}")
                keep(name, tuple(whole_number(name, n, 1, _MAX_SAMPLES) for n in pair))
        if self.sampling is not None:
            _require_one_of("sampling", self.sampling, _SAMPLINGS)
        _require_one_of("window_method", self.window_method, _WINDOWS)
        if not isinstance(self.temporal, Adam | None):
            raise InputError(f"temporal must be a ts.Adam, not {self.temporal!r}")

    def to_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Adam:
        temporal: Any = state["temporal"] and cls.from_state(state["temporal"])
        return cls(**state | {"temporal": temporal})


def _require_one_of(name: str, value: str, known: tuple[str, ...]) -> None:
    if value not in known:
        raise InputError(f"{name} must be one of {', '.join(known)}, not {value!r}")
