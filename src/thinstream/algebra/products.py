"""Unfoldings and mode products, for arrays of any array API library."""

import math

from thinstream.algebra.arrays import Array, namespace


def unfold(tensor: Array, mode: int) -> Array:
    """The matrix with a row per index of `mode`; the other modes run in C order."""
    xp = namespace(tensor)
    rest = math.prod(size for axis, size in enumerate(tensor.shape) if axis != mode)
    return xp.reshape(xp.moveaxis(tensor, mode, 0), (tensor.shape[mode], rest))


def mode_dot(tensor: Array, matrix: Array, mode: int) -> Array:
    """Multiply each fibre along `mode` by `matrix`, without transposing the tensor."""
    xp = namespace(tensor)
    before, size, after = tensor.shape[:mode], tensor.shape[mode], tensor.shape[mode + 1 :]
    if math.prod(after) == 1:
        product = xp.reshape(tensor, (math.prod(before), size)) @ matrix.T
    else:
        product = matrix @ xp.reshape(tensor, (math.prod(before), size, math.prod(after)))
    return xp.reshape(product, (*before, matrix.shape[0], *after))


def khatri_rao(factors: list[Array]) -> Array:
    """The Kronecker product of each column of the `factors`, in C order."""
    xp, product = namespace(factors[0]), factors[0]
    for factor in factors[1:]:
        product = xp.reshape(product[:, None, :] * factor, (-1, factor.shape[1]))
    return product
