"""Factorisations of small matrices, on the host."""

import numpy as np

from thinstream.algebra.arrays import Floats


def svd(matrix: Floats, full_matrices: bool = False) -> tuple[Floats, Floats, Floats]:
    """`numpy.linalg.svd`, with LAPACK's slower and surer driver should the fast one fail."""
    try:
        return np.linalg.svd(matrix, full_matrices=full_matrices)
    except np.linalg.LinAlgError:
        from scipy.linalg import svd as scipy_svd

        return scipy_svd(matrix, full_matrices=full_matrices, lapack_driver="gesvd")


def values(matrix: Floats) -> Floats:
    """The singular values alone."""
    try:
        return np.linalg.svd(matrix, compute_uv=False)
    except np.linalg.LinAlgError:
        return svd(matrix)[1]


def leading_signs(vectors: Floats) -> Floats:
    """The sign, for each column, that makes its largest entry positive."""
    if not vectors.size:
        return np.ones(vectors.shape[1])
    return np.copysign(1.0, vectors[np.abs(vectors).argmax(axis=0), np.arange(vectors.shape[1])])
