"""`save` and `load`: a model's state as a tree of scalars, arrays and other models."""

import math
import os
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from thinstream.archive import bundle, log
from thinstream.errors import ArchiveError, InputError

# Only these classes are ever built from a file.
_KINDS = {
    "Stream": "streams",
    "StreamingCP": "gcp",
    "StreamingHOSVD": "compression",
    "StreamingSVD": "tracking",
    "StreamingTucker": "tracking",
}
_INVALID = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Saveable(Protocol):
    """A class with `to_state()` and the class method `from_state(state)`."""

    def to_state(self) -> dict[str, Any]: ...


def save(model: Saveable, path: str | os.PathLike[str]) -> None:
    """Write `model` to a .thin file, all at once or not at all. The model does not change."""
    if _kind(model) is None:
        raise InputError(f"cannot save a {type(model).__name__}; save takes {', '.join(_KINDS)}")
    arrays: dict[str, NDArray[Any]] = {}
    bundle.write(path, _flatten(model, "model", arrays), arrays)


def load(path: str | os.PathLike[str]) -> Any:
    """Read what `save` wrote. It continues exactly as the saved model would have."""
    if log.is_run(path):
        raise ArchiveError(f"{path} is a compressed run; use thinstream.open or extract")
    content, arrays = bundle.read(path)
    try:
        if "$kind" not in content:
            raise ValueError("it has no kind")
        return _restore(content, arrays)
    except (*_INVALID, RecursionError, MemoryError) as error:
        raise ArchiveError(f"{path} is damaged: its model is not valid ({error!r})") from None


def _kind(value: object) -> str | None:
    return next((cls.__name__ for cls in type(value).__mro__ if cls.__name__ in _KINDS), None)


def _flatten(value: Any, name: str, arrays: dict[str, NDArray[Any]]) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        arrays[name] = value
        return {"$array": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, dict):
        return {key: _flatten(item, f"{name}/{key}", arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_flatten(item, f"{name}/{index}", arrays) for index, item in enumerate(value)]
    if kind := _kind(value):
        return {"$kind": kind, "state": _flatten(value.to_state(), name, arrays)}
    return value


def _restore(value: Any, arrays: dict[str, NDArray[Any]]) -> Any:
    match value:
        case {"$array": name}:
            return arrays[name]
        case {"$float": text}:
            return float(text)
        case {"$kind": kind, "state": state}:
            cls = getattr(import_module(f"thinstream.{_KINDS[kind]}"), kind)
            return cls.from_state(_restore(state, arrays))
        case dict():
            return {key: _restore(item, arrays) for key, item in value.items()}
        case list():
            return [_restore(item, arrays) for item in value]
    return value
