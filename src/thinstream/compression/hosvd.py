"""The sequentially truncated higher-order SVD of a whole tensor."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.linalg as la

from thinstream.algebra.arrays import Array, Floats, namespace, to_host
from thinstream.algebra.products import mode_dot
from thinstream.algebra.results import Tucker
from thinstream.compression.budget import DOUBLE_NOISE, SINGLE_NOISE, model_tolerance
from thinstream.compression.buffer import as_real_array, flat_floats
from thinstream.compression.moments import Moments, measure, power_of_two
from thinstream.compression.passes import fibre_slabs, gram, like
from thinstream.errors import InputError
from thinstream.settings import whole_number

_GRAM_NOISE = 2e-14  # of the energy: how far a sum of a Gram matrix's eigenvalues may be off
_GRAM_FLOOR = 500 * _GRAM_NOISE  # a smaller tail is found by QR


def st_hosvd(tensor: Array, tol: float | None = None, ranks: Sequence[int] | None = None) -> Tucker:
    """Decompose `tensor` so that `||X - M|| <= tol ||X||`, or to the given `ranks`.

    This is Algorithm 1 of the poster: each mode in turn may lose `tol ||X|| / sqrt(order)`. A mode
    of length n costs about 3 n flops for each value that the earlier modes left. The result is on
    the tensor's device, in float32 if the tensor is and `tol` is 1e-4 or more.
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

    factors = []
    for mode in range(order):
        if ranks is None:
            core, factor, _ = truncate(core, mode, share * energy, energy)
        else:
            core, factor = _truncate_to(core, mode, ranks[mode])
        factors.append(factor)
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
    tensor: Array, mode: int, allowed: float, energy: float
) -> tuple[Array, Floats, float]:
    """Drop the trailing singular directions of `mode` whose squares sum to at most `allowed`.

    `energy` is at least the tensor's squared norm. Returns the core, the factor and the loss.
    """
    precise = allowed < _GRAM_FLOOR * energy
    vectors, energies = _spectrum(tensor, mode, precise)
    doubt = 0.0 if precise else _GRAM_NOISE * energy
    tails = np.r_[np.cumsum(energies[::-1])[::-1] + doubt, 0]
    rank = min(max(1, np.count_nonzero(tails > allowed)), energies.size)
    factor = vectors[:, :rank]
    return mode_dot(tensor, like(tensor, factor.T), mode), factor, float(tails[rank])


def _truncate_to(tensor: Array, mode: int, rank: int) -> tuple[Array, Floats]:
    vectors, energies = _spectrum(tensor, mode, False)
    if energies.size and energies[:rank][-1] < _GRAM_FLOOR * energies[0]:
        vectors = _spectrum(tensor, mode, True)[0]
    if vectors.shape[1] < min(rank, len(vectors)):  # fewer fibres than the rank: complete the basis
        spare = np.eye(len(vectors), min(rank, len(vectors)) - vectors.shape[1])
        vectors = la.qr(np.hstack([vectors, spare]))[0]
    return mode_dot(tensor, like(tensor, vectors[:, :rank].T), mode), vectors[:, :rank]


def _spectrum(tensor: Array, mode: int, precise: bool) -> tuple[Floats, Floats]:
    """The unfolding's left singular vectors and squared singular values, descending."""
    size, total = tensor.shape[mode], math.prod(tensor.shape)
    if total == 0:
        return np.zeros((size, 0)), np.zeros(0)
    if size * size > total:  # the Gram matrix would be larger than the tensor
        columns = np.hstack([to_host(slab) for slab in fibre_slabs(tensor, mode)])
    elif precise:
        xp, columns = namespace(tensor), np.zeros((size, 0))
        for slab in fibre_slabs(tensor, mode):
            top = slab.T if xp is np else to_host(xp.linalg.qr(slab.T)[1])
            columns = np.asarray(la.qr(np.vstack([columns.T, top]), "r")).T
    else:
        energies, vectors = la.eigh(gram(tensor, mode))
        return _signed(vectors[:, ::-1]), np.maximum(energies[::-1], 0)
    try:
        vectors, values, _ = la.svd(columns, full_matrices=False)
    except la.LinAlgError:  # divide and conquer fails, rarely, where QR iteration does not
        from scipy.linalg import svd

        vectors, values, _ = svd(columns, full_matrices=False, lapack_driver="gesvd")
    return _signed(vectors), values**2


def _signed(vectors: Floats) -> Floats:
    """Each column with its largest entry positive, so that signs do not depend on LAPACK."""
    largest = np.abs(vectors).argmax(axis=0)
    return vectors * np.sign(vectors[largest, np.arange(vectors.shape[1])])
