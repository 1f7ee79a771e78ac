"""Streams of separate shards, joined label by label."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thinstream.errors import InputError
from thinstream.formats.ledger import Ledger
from thinstream.formats.schema import name_key
from thinstream.formats.spelling import Spelling
from thinstream.streams.activity import MOST_ROWS
from thinstream.streams.hashing import Numbers
from thinstream.streams.labels import Labels
from thinstream.streams.stream import Stream


def meaning(stream: Stream) -> dict[str, Any]:
    """What a stream's cells stand for. Its time column may have any name and spelling."""
    schema = stream.schema
    return {
        "modes": ",".join(map(name_key, schema.modes)),
        "weight": schema.weight and name_key(schema.weight),
        "shared_labels": stream.shared_labels,
        "time": "a column" if schema.time else "the row's number",
    }


def merged(streams: Sequence[Stream]) -> Stream:
    """A new stream of the rows of all `streams`, which have one `meaning`.

    Labels get their ids in the order of the shards, as they would from one pass through them.
    """
    first, models = streams[0], [stream.model for stream in streams]
    dated = {stream.dated for stream in streams if stream.rows}
    if len(dated) > 1 and first.fades:
        raise InputError(
            "cannot merge: some clocks count dates and others plain numbers; if those are Unix "
            "times, fit with epoch=True, or with a unit on --half-life or --window"
        )
    sets, numbers = zip(*(_union(streams, index) for index in range(len(first._sets))), strict=True)
    ids = [[numbers[index][shard] for index in first._set_of] for shard in range(len(streams))]
    whole = Stream.__new__(Stream)
    whole._attach(type(first.model).merged(models, ids), first.schema, first.shared_labels)
    whole._sets = list(sets)
    whole.rows, whole.dated = sum(stream.rows for stream in streams), dated == {True}
    for name in whole._spellings:
        whole._spellings[name] = _agreed([stream._spellings.get(name) for stream in streams])
    whole.ledger = Ledger.joined(stream.ledger for stream in streams)
    if "model" in first.ledger.notes:  # the options that a resumed command must repeat
        whole.ledger.notes["model"] = dict(first.ledger.notes["model"])
    whole._keep_square()
    if whole.rows:
        _sample_activity(whole, streams, ids)
    return whole


def _sample_activity(whole: Stream, streams: Sequence[Stream], ids: list[list[Numbers]]) -> None:
    """Give `whole` an even sample of the shards' sampled rows. Its error has no past."""
    stride = 1 << ((whole.rows - 1) // MOST_ROWS).bit_length()
    wanted, start, parts = np.arange(stride // 2, whole.rows, stride), 0, []
    for stream, maps in zip(streams, ids, strict=True):
        rows = wanted[(wanted >= start) & (wanted < start + stream.rows)] - start
        if len(sample := stream.activity.sample):
            part = sample.take(rows // stream.activity.stride, axis=0, mode="clip")
            part[:, 0] += 0 if whole.schema.time else start
            for column, new in zip(part[:, 2:].T, maps, strict=True):
                column[:] = np.append(new, -1)[column.astype(int)]  # a forgotten id stays -1
            parts.append(part)
        start += stream.rows
    whole.activity.stride, whole.activity._parts = stride, parts
    whole.activity.errors = [[whole.model.now, whole.model.error_estimate]]


def _union(streams: Sequence[Stream], index: int) -> tuple[Labels, list[Numbers]]:
    """All labels of one set, and for each shard, the new id of each of its ids."""
    union, sets = Labels(), [stream._sets[index] for stream in streams]
    found = [union.entries([labels._all()], add=True) for labels in sets]
    union.integers = all(labels.integers for labels in sets)
    maps = []
    for stream, labels, entries in zip(streams, sets, found, strict=True):
        sizes = [stream.model.shape[mode] for mode in stream._modes_of(index)]
        new = np.full(max(labels.ids.max(initial=-1) + 1, *sizes), -1)
        new[labels.ids] = union.ids[entries]
        free = np.flatnonzero(new < 0)  # they hold nothing, and stay free
        new[free] = len(union) + np.arange(len(free))
        maps.append(new)
    return union, maps


def _agreed(spellings: Sequence[Spelling | None]) -> Spelling:
    """What no two shards contradict each other about."""
    agreed = Spelling()
    for key in vars(agreed):
        if len(values := {getattr(each, key, None) for each in spellings} - {None}) == 1:
            setattr(agreed, key, values.pop())
    return agreed
