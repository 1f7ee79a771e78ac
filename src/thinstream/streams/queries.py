"""Questions about a stream, by label. The public functions are methods of `Stream`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from thinstream import settings
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.results import CP, SVD
from thinstream.errors import InputError
from thinstream.formats.frames import table_rows
from thinstream.streams.labelled import core_and_factors
from thinstream.streams.scores.alerts import Alert

if TYPE_CHECKING:
    from thinstream.streams.stream import Stream

_NOISE = 1e-6  # of the largest value; what is smaller may be left over from the iteration
_PAST_SLICES, _LEAST_SLICES = 64, 5


class Match(NamedTuple):
    """A label that answers a query, with its loading, similarity or predicted value."""

    label: str | int
    value: float


def score(stream: Stream, table: Any) -> Floats:
    """How unusual each row of `table` would be if it came next. Above 6 raises an alert.

    A row is scored from the stream's rows and those before it in `table`. Nothing is learned.
    From the first call on, `update` keeps the counts behind the scores, and the `alerts`.
    """
    return stream.scores.peek(stream, table_rows(table, stream.schema, stream._spellings)[0])


def alerts(stream: Stream, count: int = 10) -> list[Alert]:
    """The worst groups of unusual rows among those added while scores were kept."""
    return stream.scores.alerts(stream)[: settings.whole_number("count", count)]


def slice_scores(stream: Stream) -> Floats:
    """How unusual each of a StreamingCP's `slices()` is, beside the 64 before it.

    The unit is a robust standard deviation: of the volume, either way, and of the model's misfit.
    """
    volumes = stream.activity.volumes_of(stream._slice_numbers())
    counted = stream.schema.weight is None  # a count varies by its root, however steady the past
    scores = np.abs(_deviations(np.sqrt(volumes), 0.5 if counted else 0.0, 0.01))
    numbers, misfits = stream.model.misfits()
    places = numbers - (len(stream.model) - len(volumes))
    scores[places] = np.hypot(scores[places], np.maximum(_deviations(misfits, 0.01, 0.0), 0))
    return scores


def _deviations(values: Floats, least: float, least_share: float) -> Floats:
    """Each value's distance from the median of those before, in their spread, or at `least`."""
    out = np.zeros(len(values))

    def measure(rows: slice, past: Floats) -> None:
        low, middle, high = np.quantile(past, [0.1, 0.5, 0.9], axis=-1)
        spread = np.maximum((high - low) / 2.56, least + least_share * np.abs(middle))
        spread = np.where(spread > 0, spread, np.abs(values[rows]) / 10 + 1e-300)
        out[rows] = (values[rows] - middle) / spread

    for row in range(_LEAST_SLICES, min(len(values), _PAST_SLICES)):
        measure(slice(row, row + 1), values[:row])
    for start in range(_PAST_SLICES, len(values), 1 << 14):
        past = values[start - _PAST_SLICES : min(start + (1 << 14), len(values)) - 1]
        measure(slice(start, start + (1 << 14)), sliding_window_view(past, _PAST_SLICES))
    return out


class Terms(NamedTuple):
    """A model's components: `strengths[k]` times the column `columns[k, m]` of each factor m."""

    strengths: Floats
    columns: Integers
    factors: list[Floats]


def terms(result: Any) -> Terms:
    """The strongest first. A Tucker model's components are the largest entries of its core."""
    if isinstance(result, SVD):
        # Singular vectors may change sign in pairs, and plus is easier to read.
        peaks = [column[np.argmax(np.abs(column))] for column in result.U.T]
        signs = np.where(np.less(peaks, 0), -1, 1).astype(result.U.dtype)
        result = CP(result.s, [result.U * signs, result.Vt.T * signs])
    if isinstance(result, CP):
        columns = np.arange(len(result.weights))[:, np.newaxis].repeat(len(result.factors), 1)
        return Terms(result.weights, columns, result.factors)
    core = result.core
    largest = np.argsort(-np.abs(core), axis=None, kind="stable")[: max(core.shape)]
    columns = np.column_stack(np.unravel_index(largest, core.shape))
    return Terms(core.ravel()[largest], columns, result.factors)


def members(stream: Stream, component: int, count: int = 10) -> dict[str, list[Match]]:
    """Each mode's labels of largest magnitude in `component`, as the summary numbers it, from 1."""
    if not all(stream.model.shape or (0,)):
        raise InputError("the model has no components yet")
    _, columns, factors = terms(stream.model.result())
    chosen = columns[settings.whole_number("component", component, 1, len(columns)) - 1]
    loadings = [factor[:, k] for factor, k in zip(factors, chosen, strict=True)]
    return {
        name: best(stream, mode, loadings[mode], np.abs(loadings[mode]), count)
        for mode, name in enumerate(stream.modes)
    }


def similar(stream: Stream, mode: int | str, label: str | int, count: int = 10) -> list[Match]:
    """The labels of `mode` most like `label`, by the cosine between their slices of the model.

    The list is empty if the components say nothing of `label`.
    """
    mode, own, core, factors = _locate(stream, mode, label)
    if core.ndim == 1:
        others = (factor.T @ factor for m, factor in enumerate(factors) if m != mode)
        gram = np.outer(core, core) * np.prod(list(others), axis=0)
    else:
        unfolded = np.moveaxis(core, mode, 0).reshape(core.shape[mode], -1)
        gram = unfolded @ unfolded.T
    weighted = factors[mode] @ gram
    norms = np.sqrt(np.maximum(np.einsum("ik,ik->i", weighted, factors[mode]), 0))
    present = norms > _NOISE * norms.max()
    if not present[own]:
        return []
    norms[~present] = 1
    cosines = np.clip(weighted @ factors[mode][own] / (norms * norms[own]), -1, 1)
    present[own] = False
    # Among labels of one direction, those of a like size come first.
    ranks = 3 + cosines - 1e-9 * np.abs(np.log(norms / norms[own]))
    return best(stream, mode, cosines, ranks * present, count)


def partners(
    stream: Stream,
    mode: int | str,
    label: str | int,
    count: int = 10,
    *,
    among: int | str | None = None,
    new: bool = False,
) -> list[Match]:
    """The labels of the mode `among` that the model most expects beside `label` of `mode`.

    A value is the model's, summed over any further modes and slices. `among` is by default the
    first other mode. With `new`, labels that have already met `label` are left out.
    """
    mode, own, core, factors = _locate(stream, mode, label)
    among = int(mode == 0) if among is None else stream._mode(among)
    if among == mode or among >= len(stream.modes):
        raise InputError(f"partners of {stream.modes[mode]} must come from another mode")
    sums = [factor[own] if m == mode else factor.sum(axis=0) for m, factor in enumerate(factors)]
    del sums[among]
    if core.ndim == 1:
        mix = core * np.prod(sums, axis=0)
    else:
        mix = np.moveaxis(core, among, 0)
        for vector in reversed(sums):
            mix = mix @ vector
    values = factors[among] @ mix
    ranks = np.where(values > _NOISE**2 * np.abs(core).max(), values, 0)
    if stream.slicer and stream.model.loss.name == "bernoulli-logit":  # where 0 is even odds
        ranks = values - values.min() + 1
    if new:
        cells = stream.model.retained() if stream.slicer is None else ()
        if not len(cells):
            raise InputError("this model retains no cells, so it cannot tell which pairs are new")
        met: Integers = cells.coords[cells.values != 0]  # type: ignore[union-attr]
        ranks[met[met[:, mode] == own, among]] = 0
        if stream.shared_labels and {mode, among} == {0, 1}:
            ranks[own] = 0
    return best(stream, among, values, ranks, count)


def _locate(
    stream: Stream, mode: int | str, label: str | int
) -> tuple[int, int, Floats, list[Floats]]:
    """The mode's number, the label's id, the core or only its diagonal, and the factors."""
    mode = stream._mode(mode)
    own, shape = int(stream.ids(mode, [label])[0]), stream.model.shape
    if own < 0:
        raise InputError(f"{stream.modes[mode]} has no label {label!r}")
    if not shape or own >= shape[mode]:
        raise InputError(f"{label!r} is only in a slice that is still open; call flush() first")
    return mode, own, *core_and_factors(stream.model.result())


def best(stream: Stream, mode: int, values: Floats, ranks: Floats, count: int) -> list[Match]:
    """The labels of the `count` ids of highest positive rank, with their values."""
    count, labels = settings.whole_number("count", count), stream._sets[stream._set_of[mode]]
    keys = np.append(-ranks, 0).take(labels.ids, mode="clip")
    top = np.flatnonzero(keys < 0)
    if len(top) > count:
        top = top[keys[top] <= np.partition(keys[top], count - 1)[count - 1]]
    top = top[np.argsort(keys[top], kind="stable")[:count]]
    return list(map(Match, labels.at(top).to_pylist(), values[labels.ids[top]].tolist()))
