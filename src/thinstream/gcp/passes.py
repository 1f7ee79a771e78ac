"""The kernels' passes over many cells, shared out among the threads."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np

from thinstream import threads
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import WIDTH, padded_zeros
from thinstream.gcp import kernels

LEAST = 300_000  # cells times columns that are worth a thread


def spans(cells: int, width: int) -> list[slice]:
    return threads.spans(cells, LEAST // width + 1)


def spans_with_copies(cells: int, out: Floats) -> list[slice]:
    """Spans that are each worth a copy of `out`."""
    return threads.spans(cells, max(LEAST // out.shape[1], len(out) // 2) + 1)


def add_to(out: Floats, rows: Floats, scale: float = 1.0) -> None:
    threads.each(lambda s: kernels.add_rows(rows[s], scale, out[s]), spans(*out.shape))


def scatter(add: Callable[..., None], cells: int, out: Floats) -> None:
    """`add(span, out, columns)` over all cells and columns; no two threads write one entry."""
    parts, lanes = spans(cells, out.shape[1]), out.shape[1] // WIDTH
    if len(parts) * len(out) < cells:
        accumulate(add, parts, out)
    else:  # copies of `out` would cost more than the cells
        count = min(len(parts), lanes)
        ends = [lanes * j // count * WIDTH for j in range(count + 1)]
        threads.each(partial(add, slice(0, cells), out), pairwise(ends))


def accumulate(add: Callable[[slice, Floats], None], parts: list[slice], out: Floats) -> None:
    """`add(span, out)` for each span. Threads but the first add to a copy, summed afterwards."""

    def job(span: slice) -> Floats:
        target = padded_zeros(*out.shape) if span.start else out
        add(span, target)
        return target

    for copy in threads.each(job, parts)[1:]:
        add_to(out, copy)


def model_values(rows: Floats, bounds: Integers, coords: Integers) -> Floats:
    m, starts = np.empty(len(coords)), tuple(bounds.tolist()[:-1])
    if len(m) * rows.shape[1] < 2 * LEAST:
        kernels.model_values(rows, starts, coords, m)
    else:
        parts = spans(len(m), rows.shape[1])
        threads.each(lambda s: kernels.model_values(rows, starts, coords[s], m[s]), parts)
    return m


def mttkrp(
    rows: Floats, bounds: Integers, coords: Integers, y: Floats, modes: range, out: Floats
) -> None:
    width, starts, ends = rows.shape[1], tuple(bounds.tolist()[:-1]), (modes.start, modes.stop)

    def add(span: slice, target: Floats, columns: tuple[int, int] = (0, width)) -> None:
        kernels.mttkrp(rows, starts, coords[span], y[span], ends, columns, target)

    if len(y) * width < 2 * LEAST:
        kernels.mttkrp(rows, starts, coords, y, ends, (0, width), out)
    else:
        scatter(add, len(y), out)
