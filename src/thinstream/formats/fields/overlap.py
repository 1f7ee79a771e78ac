"""Produce blocks on a thread of their own, while the caller works on earlier ones."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from thinstream import threads
from thinstream.formats.fields.layout import BLOCK_BYTES

_AHEAD_BYTES = 32_000_000


@contextmanager
def ahead[Item](items: Generator[Item], snapshot_bytes: int) -> Iterator[Iterator[Item]]:
    """`items`, and any error among them, in their order. With one thread, nothing runs ahead."""
    with closing(items), ThreadPoolExecutor(1, "thinstream-reader") as pool:
        if threads.count() < 2:
            yield items
            return
        depth = max(1, _AHEAD_BYTES // max(BLOCK_BYTES, snapshot_bytes))
        queue = deque(pool.submit(next, items, None) for _ in range(depth))

        def results() -> Iterator[Item]:
            while (item := queue.popleft().result()) is not None:
                queue.append(pool.submit(next, items, None))
                yield item

        try:
            yield results()
        finally:
            for future in queue:
                future.cancel()
