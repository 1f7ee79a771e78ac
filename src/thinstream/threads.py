"""How many cores to use, and the one pool that uses them.

Kernels release the GIL, so plain threads run them side by side. Numba's own thread pool is never
started, and BLAS is held to one thread while ours work, so the two never oversubscribe.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any, cast

from thinstream import settings

MAX_THREADS = 1024
_VARIABLES = [f"{name}_NUM_THREADS" for name in ("NUMBA", "OMP", "OPENBLAS", "MKL")]
_chosen: int | None = None
_in_use, _limiting = threading.Lock(), threading.Lock()
_limits: list[Any] = []  # in force on BLAS, oldest first


def count() -> int:
    """`set_threads`, or else the first of the usual variables that is set, or else the cores.

    MPI ranks on one machine share its cores.
    """
    return _chosen or _default()


@cache
def _default() -> int:
    for name in _VARIABLES:
        outermost = os.environ.get(name, "").split(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            return min(int(outermost), MAX_THREADS)
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    ranks = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    return max(1, min(allowed, cores // int(ranks)))


def set_threads(threads: int) -> None:
    """Use this many threads in this process from now on, in BLAS too."""
    global _chosen
    _chosen = settings.whole_number("threads", threads, 1, MAX_THREADS)
    for name in _VARIABLES[1:]:  # for libraries that are not loaded yet
        os.environ[name] = str(_chosen)
    _blas.cache_clear()
    _blas().limit(limits=_chosen)


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def _blas_limited(threads: int) -> Iterator[None]:
    """The limit is the process's, and callers' threads leave in any order: each undoes the last."""
    with _limiting:
        _limits.append(_blas().limit(limits=threads))
    try:
        yield
    finally:
        with _limiting:
            _limits.pop().restore_original_limits()


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(threads, "thinstream")


def each[Item, Result](job: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[job(item) for item in items]`, on `count()` threads; in turn if the pool is in use.

    Handing over costs about 0.1 ms, so an item should be a millisecond's work or more.
    """
    items = list(items)
    if min(count(), len(items)) < 2 or not _in_use.acquire(blocking=False):
        return [job(item) for item in items]
    waiting, results = deque(enumerate(items)), [None] * len(items)

    def work() -> None:
        try:
            for index, item in _drained(waiting):
                results[index] = job(item)  # type: ignore[call-overload]
        finally:  # after an error or an interrupt, no further job starts
            waiting.clear()

    try:
        with _blas_limited(max(1, count() // len(items))):
            pool = _pool(count() - 1, os.getpid())
            helpers = [pool.submit(work) for _ in range(min(count(), len(items)) - 1)]
            try:
                work()  # the caller does not wait for a sleeping thread to wake
            finally:
                wait(helpers := [helper for helper in helpers if not helper.cancel()])
            for helper in helpers:
                helper.result()
            return cast(list[Result], results)
    finally:
        _in_use.release()


def _drained[Item](shared: deque[Item]) -> Iterator[Item]:
    with suppress(IndexError):
        while True:
            yield shared.popleft()


def reserved() -> AbstractContextManager[Any]:
    """Keep the cores for `each`: after a product, BLAS's own threads would go on spinning."""
    return _blas_limited(1) if count() > 1 else nullcontext()


def spans(size: int, least: int) -> list[slice]:
    """`range(size)` in equal parts of `least` or more, at most one a thread."""
    parts = max(1, min(count(), size // least))
    return [slice(size * part // parts, size * (part + 1) // parts) for part in range(parts)]
