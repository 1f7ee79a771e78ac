"""What a report says of a model, worked out once for the plots and the page."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Floats
from thinstream.algebra.results import Tucker
from thinstream.errors import InputError
from thinstream.formats.schema import mode_name
from thinstream.formats.times import bin_starts
from thinstream.streams import queries

MOST_COMPONENTS = 50
_BINS = 160
_DATES = (-6e10, 2.5e11)  # in seconds; Matplotlib draws the years 1 to 9999


class Series(NamedTuple):
    """`values` has time on its last axis."""

    times: NDArray[Any]
    values: Floats


class Part(NamedTuple):
    """A component. `share` is of the data's energy, or for CP, of the sum of the weights."""

    strength: float
    share: float | None
    members: dict[str, list[queries.Match]]


class Findings:
    """`spectra` has one curve, or for Tucker one for each mode. A series may be None."""

    def __init__(self, subject: Any, top: int) -> None:
        stream: Any = subject if hasattr(subject, "schema") else None
        self.stream: Any = stream
        self.model = model = subject if stream is None else stream.model
        if not hasattr(model, "result") or isinstance(model, type):
            raise InputError(f"a report needs a Stream, a model or a Run, not {subject!r}")
        self.is_cp = hasattr(model, "loss")
        self.modes = [f"mode {m + 1}" for m in range(len(model.shape or ()))]
        self.clock = "slice" if self.is_cp else "row"
        self.alerts = [] if stream is None else stream.alerts(10)
        if stream is not None:
            self.modes = list(map(mode_name, stream.modes))
            self.clock = mode_name(stream.schema.time or self.clock)
        self.parts: list[Part] = []
        self.spectra: dict[str, Floats] = {}
        self.volume: Series | None = None
        self.activity: Series | None = None
        self.errors: Series | None = None
        self.slice_scores: Series | None = None
        if not all(model.shape or (0,)):
            return
        result = model.result()
        strengths, columns, factors = queries.terms(result)
        self.spectra = {"": strengths}
        if isinstance(result, Tucker):
            squares, axes = result.core.astype(float) ** 2, set(range(result.core.ndim))
            sums = (squares.sum(tuple(axes - {mode})) for mode in sorted(axes))
            self.spectra = dict(zip(self.modes, map(np.sqrt, sums), strict=True))
        used = np.abs(strengths) > 1e-12 * np.abs(strengths).max(initial=0)
        self.filled = int(used.sum())
        columns = columns[used][:MOST_COMPONENTS]
        norm = getattr(model, "norm", None)
        for strength, chosen in zip(strengths.tolist(), columns, strict=False):
            share = strength / strengths.sum() if self.is_cp else norm and (strength / norm) ** 2
            members = {
                name: self._members(mode, factors[mode][:, chosen[mode]], top)
                for mode, name in enumerate(self.modes)
            }
            self.parts.append(Part(strength, share, members))
        if self.is_cp:
            self._follow_slices(factors[-1][:, : len(columns)] * strengths[: len(columns)])
        elif stream is not None:
            self._follow_sample(factors, columns, np.sign(strengths[: len(columns)]))

    def _members(self, mode: int, column: Floats, top: int) -> list[queries.Match]:
        sizes = np.abs(column)
        sizes[sizes < 0.01 * sizes.max()] = 0
        if self.stream is not None:
            return queries.best(self.stream, mode, column, sizes, top)
        ids = np.flatnonzero(sizes)
        ids = ids[np.argsort(-sizes[ids], kind="stable")[:top]]
        return list(map(queries.Match, ids.tolist(), column[ids].tolist()))

    def _follow_slices(self, rows: Floats) -> None:
        stream, end = self.stream, len(self.model)
        numbers = times = stream._slice_numbers() if stream else np.arange(end - len(rows), end)
        if stream is not None:
            if stream.schema.step:
                times = self.times(bin_starts(numbers, stream.schema.step))
            self.volume = _thinned(times, stream.activity.volumes_of(numbers), np.mean)
            self.slice_scores = _thinned(times, stream.slice_scores(), np.max)
        self.activity = _thinned(times, rows.T, np.mean)
        listed, misfits = self.model.misfits()
        if len(listed) > 1:
            relative = np.exp(np.minimum(misfits - np.median(misfits), 50))
            self.errors = _thinned(times[listed - (end - len(rows))], relative, np.max)

    def _follow_sample(self, factors: list[Floats], columns: Any, signs: Floats) -> None:
        """A component's activity is the projection on it of the rows of each stretch of time."""
        past = self.stream.activity
        if past.errors:
            times, errors = np.array(past.errors).T
            errors[-1] = self.model.error_estimate if times[-1] == self.model.now else errors[-1]
            self.errors = Series(self.times(times), errors)
        if not len(sample := past.sample) or np.ptp(sample[:, 0]) == 0:
            return
        count = min(_BINS, len(sample) // 16 + 2, len(np.unique(sample[:, 0])))
        edges = np.linspace(sample[:, 0].min(), sample[:, 0].max(), count + 1)
        bins = np.clip(np.searchsorted(edges, sample[:, 0], "right") - 1, 0, count - 1)
        times = self.times((edges[:-1] + edges[1:]) / 2)
        if self.stream.schema.time or self.stream.schema.weight:
            self.volume = Series(times, past.stride * np.bincount(bins, abs(sample[:, 1]), count))
        products = past.stride * sample[:, 1:2] * signs
        for ids, factor, chosen in zip(
            sample[:, 2:].T.astype(int), factors, columns.T, strict=True
        ):
            known = (ids >= 0) & (ids < len(factor))
            products *= factor[ids * known][:, chosen] * known[:, np.newaxis]
        if len(columns):
            self.activity = Series(
                times, np.array([np.bincount(bins, p, count) for p in products.T])
            )

    def times(self, numbers: Floats) -> NDArray[Any]:
        """Dates, if the stream has dates that can be drawn."""
        if self.stream.dated and _DATES[0] < numbers.min() <= numbers.max() < _DATES[1]:
            return np.rint(numbers * 1e3).astype(np.int64).astype("M8[ms]")
        return numbers


def _thinned(times: NDArray[Any], values: Floats, join: Any, most: int = 800) -> Series:
    """At most `most` points, each joining a run of slices."""
    if len(times) <= most:
        return Series(times, values)
    starts = np.arange(0, len(times), -(-len(times) // most))
    runs = np.split(values, starts[1:], axis=-1)
    return Series(times[starts], np.stack([join(run, axis=-1) for run in runs], axis=-1))
