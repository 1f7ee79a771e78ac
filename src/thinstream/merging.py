"""`merge`: one model from the models of separate shards."""

import os
from collections.abc import Iterable
from typing import Any

from thinstream import persistence
from thinstream.errors import InputError

_AT_ONCE = 64  # shards held in memory, which matters where they come from files or a generator


def merge(shards: Iterable[Any]) -> Any:
    """A new model of all the data of `shards`: models or Streams, or the paths of saved ones.

    SVD and Tucker models add up id by id, and Streams of them label by label. They need equal
    settings, and under decay or a window, explicit times: each is aged to the latest. The shards
    stay as they are. `error` is that of all the data, and exact where everything was retained.

    >>> import thinstream as ts
    >>> north = ts.Stream(ts.StreamingSVD(1), ["a", "b"]).update({"a": ["x"], "b": ["y"]})
    >>> ts.merge([north, north]).predict({"a": ["x"], "b": ["y"]}).round(6)
    array([2.])
    """
    if isinstance(shards, str | os.PathLike) or not isinstance(shards, Iterable):
        raise InputError(f"merge takes a list of models, not a {type(shards).__name__}")
    held: list[Any] = []
    for number, shard in enumerate(shards):
        name = f"shard {number}"
        if isinstance(shard, str | os.PathLike):
            name, shard = os.fspath(shard), persistence.load(shard)
        if not hasattr(getattr(shard, "model", shard), "merged") or isinstance(shard, type):
            raise InputError(f"{name} is a {_kind(shard)}; only SVD and Tucker models merge")
        if not held:
            first, expected = name, _settings(shard)
        for key, value in _settings(shard).items():
            if value != expected[key]:
                raise InputError(
                    f"cannot merge: {key} is {expected[key]} in {first}, but {value} in {name}"
                )
        if len(held) == _AT_ONCE:
            held = [_merged(held)]
        held.append(shard)
    if not held:
        raise InputError("merge needs at least one model")
    return _merged(held)


def _kind(shard: Any) -> str:
    inner = f" of a {type(shard.model).__name__}" if hasattr(shard, "model") else ""
    return type(shard).__name__ + inner


def _settings(shard: Any) -> dict[str, Any]:
    """What all shards must agree on, so that a message can name the one that does not."""
    model = getattr(shard, "model", shard)
    found: dict[str, Any] = {"the kind": f"a {_kind(shard)}"}
    for name in ("ranks", "half_life", "window", "window_events", "rule"):
        found[name] = getattr(model, name, None)
    if model is not shard:
        from thinstream.streams.merging import meaning

        found |= meaning(shard)
    return found


def _merged(shards: list[Any]) -> Any:
    if not hasattr(shards[0], "model"):
        return type(shards[0]).merged(shards)
    from thinstream.streams.merging import merged

    return merged(shards)
