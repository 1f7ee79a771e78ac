"""Tucker decompositions of a whole tensor, sparse or dense."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thinstream.algebra import Events, Tucker
from thinstream.algebra.products import mode_dot, unfold
from thinstream.errors import InputError
from thinstream.tracking import changes, readout
from thinstream.tracking.ranks import as_ranks
from thinstream.tracking.svd import StreamingSVD
from thinstream.tracking.tucker import StreamingTucker

_UNLIMITED = 2**60  # bytes


def hooi(tensor: Any, ranks: Sequence[int]) -> Tucker:
    """The Tucker model at `ranks` by the higher-order orthogonal iteration, run to convergence.

    `tensor` is `Events`, a SciPy sparse array or a dense array.
    """
    model = StreamingTucker(ranks, memory=_UNLIMITED)
    return model.update(tensor).refresh().result()


def hosvd(tensor: Any, ranks: Sequence[int]) -> Tucker:
    """The truncated higher-order SVD: each factor has its unfolding's leading singular vectors.

    `tensor` is as for `hooi`. For a dense one, `st_hosvd` is faster.
    """
    ranks = as_ranks(ranks)
    data, single = changes.checked(tensor, len(ranks))
    if isinstance(data, changes.Terms):
        raise InputError("hosvd takes Events, a SciPy sparse array or a dense array")
    factors = [_leading(data, mode, rank) for mode, rank in enumerate(ranks)]
    if isinstance(data, changes.Block):
        core = data.array
        for mode, factor in enumerate(factors):
            core = mode_dot(core, factor.T, mode)
    else:
        ids: list[Any] = [np.arange(len(factor)) for factor in factors]
        data = data._replace(shape=tuple(map(len, factors)))
        core = mode_dot(readout.projected(data, 0, factors, ids), factors[0].T, 0)
    dtype = np.float32 if single else np.float64
    return Tucker(core.astype(dtype), [factor.astype(dtype, copy=False) for factor in factors])


def _leading(data: changes.Cells | changes.Block, mode: int, rank: int) -> Any:
    svd = StreamingSVD(rank, memory=_UNLIMITED)
    if isinstance(data, changes.Block):
        return svd.update(unfold(data.array, mode).astype(float)).refresh().result().U
    fibres = np.zeros(len(data.coords), np.int64)
    for column in np.delete(data.coords, mode, axis=1).T:  # numbered afresh, so never too large
        fibres = np.unique(
            fibres * len(fibres) + np.unique_inverse(column)[1], return_inverse=True
        )[1]
    svd.update(Events(np.column_stack([data.coords[:, mode], fibres]), data.values.astype(float)))
    size = data.shape[mode] if data.shape else svd.shape[0]
    if size:  # so that U has all its rows and columns
        svd.update(Events([[size - 1, rank - 1]], 0.0))
    return svd.refresh().result().U
