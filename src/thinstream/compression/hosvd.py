"""The sequentially truncated higher-order SVD of a whole tensor."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.linalg as la

from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.algebra.results import Tucker
from thinstream.algebra.small import leading_signs, svd
from thinstream.compression.bases import GRAM_FLOOR, GRAM_NOISE, residual_vectors, worth_sketching
from thinstream.compression.budget import DOUBLE_NOISE, SINGLE_NOISE, model_tolerance
from thinstream.compression.buffer import as_real_array, flat_floats
from thinstream.compression.moments import Moments, measure, power_of_two
from thinstream.compression.passes import (
    fibre_slabs,
    gram,
    like,
    project,
    sum_over_fibres,
    sum_squares,
)
from thinstream.compression.team import ALONE, Team
from thinstream.errors import InputError
from thinstream.settings import whole_number

_ROUGH = 1e-6  # of the energy: a larger tail is also seen by a float32 Gram matrix
_SPARE = 8  # directions iterated on beyond those that are kept


def st_hosvd(tensor: Array, tol: float | None = None, ranks: Sequence[int] | None = None) -> Tucker:
    """Decompose `tensor` so that `||X - M|| <= tol ||X||`, or to the given `ranks`.

    This is Algorithm 1 of the poster: each mode in turn may lose `tol ||X|| / sqrt(order)`. A mode
    of length n costs about 3 n flops for each value that the earlier modes left, or 12 r if its
    rank r is far below n. The result is on the tensor's device, in float32 if the tensor is and
    `tol` is 1e-4 or more.
    """
    if (tol is None) == (ranks is None):
        raise InputError("give st_hosvd either tol or ranks")
    tol = None if tol is None else model_tolerance(tol)
    tensor = as_real_array(tensor, "the tensor")
    xp, order = namespace(tensor), tensor.ndim
    if ranks is not None:
        if np.ndim(ranks) != 1 or len(ranks) != order:
            raise InputError(f"ranks must have a number for each of {order} modes, not {ranks!r}")
        ranks = [whole_number("a rank", rank) for rank in ranks]
    values = flat_floats(tensor)
    moments = finite_moments(values, "the tensor")
    single = values.dtype == xp.float32 and (tol is None or tol >= 1e-4)
    core = xp.reshape(values if single else xp.astype(values, xp.float64, copy=False), tensor.shape)
    scale = 1.0 if 1e-12 < moments.rms() < 1e12 else power_of_two(moments.rms())
    if scale != 1:
        core = xp.astype(xp.astype(core, xp.float64) / scale, core.dtype)
    energy = (moments.rms() / scale) ** 2 * moments.cells
    share = ((tol or 0) - (SINGLE_NOISE if single else DOUBLE_NOISE)) ** 2 / max(order, 1)

    factors, left = [], energy  # the core's squared norm, or 0 if that is not known
    for mode in range(order):
        if ranks is not None:
            core, factor = _truncate_to(core, mode, ranks[mode])
        elif share > _ROUGH and (rough := _truncate_roughly(core, mode, share * energy, left)):
            core, factor, left = rough
        else:
            (core, factor, _), left = truncate(core, mode, share * energy, energy), 0.0
        factors.append(factor)
    if scale != 1 or not order:
        core = xp.astype(xp.astype(core, xp.float64) * scale, core.dtype)
    return Tucker(core, [like(core, factor) for factor in factors])


def finite_moments(values: Array, name: str) -> Moments:
    """The moments of flat `values`, which must all be finite and have a finite norm."""
    try:
        moments = measure(values, 0.0)
    except InputError:
        raise InputError(f"{name} holds an infinity") from None
    check_complete(moments, values.shape[0], name)
    return moments


def check_complete(moments: Moments, cells: int, name: str) -> None:
    if moments.cells < cells:
        raise InputError(f"{name} holds NaN or masked cells; fill them, or use Compressor")
    if math.isinf(moments.rms() * math.sqrt(cells)):
        raise InputError(f"{name} takes the norm past the largest float64; scale the data down")


def truncate(
    tensor: Array, mode: int, allowed: float, energy: float, team: Team = ALONE
) -> tuple[Array, Floats, float]:
    """Drop the trailing singular directions of `mode` whose squares sum to at most `allowed`.

    `energy` is at least the tensor's squared norm. Returns the core, the factor and the loss.
    """
    precise = allowed < GRAM_FLOOR * energy
    doubt = 0.0 if precise else GRAM_NOISE * energy
    found = None if precise or team.comm is not None else _leading(tensor, mode, allowed - doubt)
    vectors, energies, unseen = found or (*team.agreed(_spectrum(tensor, mode, precise, team)), 0)
    tails = np.append(energies[::-1].cumsum()[::-1] + doubt, 0) + unseen
    rank = min(max(1, np.count_nonzero(tails > allowed)), energies.size)
    factor = _signed(vectors[:, :rank])
    return project(tensor, factor, mode, measured=False)[0], factor, float(tails[rank])


def _truncate_roughly(
    tensor: Array, mode: int, allowed: float, energy: float
) -> tuple[Array, Floats, float] | None:
    """`truncate` by a float32 Gram matrix, if that pays and the loss is right in float64.

    `energy` is the tensor's squared norm, or 0. Returns the core, the factor and the core's.
    """
    size, xp = tensor.shape[mode], namespace(tensor)
    if tensor.dtype != xp.float64 or not 64 < size < math.prod(tensor.shape) / size / 32:
        return None
    if _worth_sketching(tensor, mode) >= 3 * _SPARE:
        return None
    energies, vectors = la.eigh(gram(tensor, mode, single=True).astype(np.float64))
    rank = max(1, np.count_nonzero(energies.cumsum() > allowed))
    factor = _signed(vectors[:, ::-1][:, :rank])
    core = project(tensor, factor, mode, measured=False)[0]
    left, energy = sum_squares(core), energy or sum_squares(tensor)
    return (core, factor, left) if energy - left <= 0.9999 * allowed else None


def _worth_sketching(tensor: Array, mode: int) -> int:
    size = tensor.shape[mode]
    return worth_sketching(size, math.prod(tensor.shape) // max(size, 1))


def _leading(tensor: Array, mode: int, allowed: float) -> tuple[Floats, Floats, float] | None:
    """A few directions that leave at most `allowed`, their energies, and what they do leave."""
    count, most = 3 * _SPARE, _worth_sketching(tensor, mode)
    if count > most:
        return None
    energy = float(sum_over_fibres(tensor, mode, lambda c: namespace(c).vecdot(c, c)).sum())
    while count <= most:
        vectors, energies = residual_vectors(np.zeros((tensor.shape[mode], 0)), tensor, mode, count)
        unseen = max(energy - float(energies.sum()), 0) + 2 * DOUBLE_NOISE * energy
        excess = unseen + energies[-_SPARE // 2 :].sum() - allowed
        if excess <= 0:
            return vectors, np.maximum(energies, 0), unseen
        count = max(2 * count, count + int(excess / max(energies[-1], excess / most)))
    return None


def _truncate_to(tensor: Array, mode: int, rank: int) -> tuple[Array, Floats]:
    size = tensor.shape[mode]
    if (count := rank + _SPARE + rank // 8) <= _worth_sketching(tensor, mode):
        vectors, energies = residual_vectors(np.zeros((size, 0)), tensor, mode, count)
    else:
        vectors, energies = _spectrum(tensor, mode, False)
    if energies.size and energies[:rank][-1] < GRAM_FLOOR * energies[0]:
        vectors = _spectrum(tensor, mode, True)[0]
    if vectors.shape[1] < min(rank, size):  # fewer fibres than the rank: complete the basis
        vectors = la.qr(np.hstack([vectors, np.eye(size, min(rank, size) - vectors.shape[1])]))[0]
    factor = _signed(vectors[:, :rank])
    return project(tensor, factor, mode, measured=False)[0], factor


def _spectrum(tensor: Array, mode: int, precise: bool, team: Team = ALONE) -> tuple[Floats, Floats]:
    """The unfolding's left singular vectors and squared singular values, descending."""
    size, total = tensor.shape[mode], team.total(math.prod(tensor.shape))
    if total == 0:
        return np.zeros((size, 0)), np.zeros(0)
    if size * size <= 2 * total and not precise:
        energies, vectors = la.eigh(team.total(gram(tensor, mode)))
        return vectors[:, ::-1], np.maximum(energies[::-1], 0)
    xp, columns = namespace(tensor), np.zeros((size, 0))
    for slab in fibre_slabs(tensor, mode):
        on_device = xp is not np and slab.shape[1] > size
        columns = _joined(columns, to_host(xp.linalg.qr(slab.T)[1].T if on_device else slab))
    vectors, values, _ = svd(team.joined(columns, _joined))
    return vectors, values**2


def _joined(left: Floats, right: Floats) -> Floats:
    """A matrix, at most square, with the left singular vectors and values of `[left, right]`."""
    columns = np.hstack([left, right])
    return columns if columns.shape[1] <= len(columns) else np.asarray(la.qr(columns.T, "r")).T


def _signed(vectors: Floats) -> Floats:
    """So that signs do not depend on LAPACK."""
    return vectors * leading_signs(vectors)
