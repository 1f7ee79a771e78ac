"""Fit shards side by side on an executor, and merge them as a tree."""

import copy
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

from thinstream.errors import InputError
from thinstream.formats.outputs import refuse_overwriting
from thinstream.merging import merge
from thinstream.streams import Stream

_FAN_IN = 8


class _Fitted(NamedTuple):
    model: Any
    bad_rows: bytes  # a CSV file with its header, or nothing


def fit_shards(
    empty: Any,
    shards: Iterable[Any],
    executor: Any,
    *,
    bad_rows: str | os.PathLike[str] | None = None,
    **reading: Any,
) -> Any:
    """Fit a copy of `empty` to each shard, and return their merge.

    `empty` is an SVD or Tucker model, or a Stream of one. A shard is what its `update` takes, a
    Dask `delayed` or future of that, or for a Stream the path of a file that every worker sees,
    which `Stream.read` reads with `bad_rows` and `reading`. A Dask DataFrame is its partitions.

    `executor` is any `concurrent.futures` executor, or a Dask client, on which shards move only
    between workers and the work of a lost worker is done again.
    """
    if not hasattr(executor, "submit"):
        raise InputError(f"executor must be an executor or a Dask client, not {executor!r}")
    model = empty.model if isinstance(empty, Stream) else empty
    if not (hasattr(model, "merged") and hasattr(model, "ranks")) or any(model.shape):
        raise InputError("fit_shards starts from an empty SVD or Tucker model, or a Stream of one")
    if hasattr(shards, "to_delayed") and hasattr(shards, "columns"):
        shards = shards.to_delayed()
    if isinstance(shards, str | os.PathLike | dict) or hasattr(shards, "shape"):
        raise InputError(f"shards must be a list, not a {type(shards).__name__}")
    parts = [_located(empty, shard) for shard in shards]
    if not parts:
        raise InputError("fit_shards needs at least one shard")
    if len(parts) > 1 and empty is not model and empty.fades and not empty.schema.time:
        raise InputError("shards with a half-life or a window need a time column")
    if bad_rows:
        refuse_overwriting(bad_rows, [part for part in parts if isinstance(part, Path)])
        Path(bad_rows).write_bytes(b"")  # fails now, and not after the work
    fitted = _run(partial(_fit, empty, reading, bool(bad_rows)), parts, executor)
    if bad_rows:
        Path(bad_rows).write_bytes(fitted.bad_rows)
    return fitted.model


def _located(empty: Any, shard: Any) -> Any:
    """A path made absolute, since a worker has a folder of its own."""
    if not isinstance(shard, str | os.PathLike):
        return shard
    if not isinstance(empty, Stream):
        raise InputError(f"{shard} is a file, which only a Stream can read")
    if os.fspath(shard) == "-" or (os.path.exists(shard) and not os.path.isfile(shard)):
        raise InputError(f"{shard} is no ordinary file, so a worker cannot read it")
    return Path(shard).absolute()


def _fit(empty: Any, reading: dict[str, Any], set_aside: bool, part: Any) -> _Fitted:
    model = copy.deepcopy(empty)
    if hasattr(part, "__dask_graph__"):
        part = part.compute(scheduler="synchronous")
    if not isinstance(part, Path):
        return _Fitted(model.update(part), b"")
    if not set_aside:
        return _Fitted(model.read(part, **reading), b"")
    with tempfile.TemporaryDirectory() as folder:
        bad_rows = Path(folder, "bad.csv")
        return _Fitted(model.read(part, **reading, bad_rows=bad_rows), bad_rows.read_bytes())


def _join(*group: _Fitted) -> _Fitted:
    files = [each.bad_rows for each in group if each.bad_rows]
    bad_rows = b"".join(files[:1] + [file.partition(b"\n")[2] for file in files[1:]])
    return _Fitted(merge(each.model for each in group), bad_rows)


def _run(fit: Callable[[Any], _Fitted], parts: list[Any], executor: Any) -> _Fitted:
    """The tree's shape depends on the number of parts alone, and so does the result."""
    on_dask = hasattr(executor, "scheduler_info")
    started: WeakSet[Any] = WeakSet()

    def submit(name: str, job: Callable[..., _Fitted], *futures: Any) -> Any:
        if on_dask:
            future = executor.submit(job, *futures, key=f"thinstream-{name}-{os.urandom(8).hex()}")
        else:
            future = executor.submit(job, *(each.result() for each in futures))
        started.add(future)
        return future

    def leaf(part: Any) -> Any:
        if on_dask and (hasattr(part, "__dask_graph__") or hasattr(part, "client")):
            return submit("fit", fit, executor.compute(part))
        return submit("fit", partial(fit, part))  # wrapped, or Dask would search it for tasks

    def joined(futures: Iterator[Any], count: int, groups: int) -> Iterator[Any]:
        # Enough work is started to keep the pool busy, and no more, since results wait here.
        ready = deque(islice(futures, _FAN_IN + 2 * (os.cpu_count() or 1)))
        for index in range(groups):
            size = (count + index) // groups
            ready.extend(islice(futures, size))
            yield submit("merge", _join, *[ready.popleft() for _ in range(size)])

    futures, count = map(leaf, parts), len(parts)
    try:
        while True:  # a single part too is merged, which makes it converge
            groups = -(-count // _FAN_IN)
            futures, count = joined(futures, count, groups), groups  # type: ignore[assignment]
            if count == 1:
                result: _Fitted = next(futures).result()
                return result
    except BaseException:
        for future in list(started):
            future.cancel()
        raise
