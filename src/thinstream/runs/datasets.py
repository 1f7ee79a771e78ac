"""A run as a lazy xarray `Dataset`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from thinstream.formats.fields import conventions

if TYPE_CHECKING:
    from thinstream.runs.reading import Run, RunVariable

_CHUNK_BYTES = 1 << 28


class _Lazy(BackendArray):
    """The values as stored, for xarray to unpack; it has no masks, so those become NaN."""

    def __init__(self, variable: RunVariable) -> None:
        self._variable, self.shape = variable, variable.shape
        stored = variable.stored
        self.described = conventions.decoded(stored) if stored.masked else stored
        self.dtype = self.described.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[Any]:
        stored, values = self._variable.stored, self._variable.raw(key)
        return np.asarray(conventions.decode(stored, values) if stored.masked else values)


def as_dataset(run: Run, names: Iterable[str], **decoders: Any) -> xr.Dataset:
    """`decoders` are those of `xarray.decode_cf`."""
    coded = run.contents.layout.coded
    chunks = _chunks(run, max((run[name].stored.nbytes for name in coded), default=0))
    variables = {}
    for name in names:
        array, dims = _Lazy(run[name]), run[name].dims
        preferred = {"preferred_chunks": {run.time_dim: chunks}} if run.time_dim in dims else {}
        lazy = indexing.LazilyIndexedArray(array)
        variables[name] = xr.Variable(dims, lazy, array.described.attrs, preferred)
    return xr.decode_cf(xr.Dataset(variables, attrs=run.attrs), **decoders)


def _chunks(run: Run, snapshot_bytes: int) -> tuple[int, ...]:
    """Whole segments, since a part of one costs much of its decoding; a very large one is cut."""
    chunks = []
    for steps in (segment.steps for segment in run.contents.segments):
        count = min(steps, 1 + steps * snapshot_bytes // _CHUNK_BYTES)
        chunks += [(steps + index) // count for index in range(count)]
    return tuple(chunks)
