"""Results to and from TensorLy and pyttb, which are imported only when they are needed."""

from typing import Any

import numpy as np

from thinstream.algebra import small
from thinstream.algebra.arrays import Floats, to_host
from thinstream.algebra.results import CP, SVD, Tucker
from thinstream.errors import InputError


def _on_host(result: Any) -> CP | Tucker:
    """A copy in NumPy. Neither library has a type for an SVD, which is a CP model of order 2."""
    if isinstance(result, SVD):
        result = CP(result.s, [result.U, result.Vt.T])
    if not isinstance(result, CP | Tucker):
        raise InputError(f"expected what result() returns, not a {type(result).__name__}")
    first, factors = result
    return type(result)(to_host(first).copy(), [to_host(factor).copy() for factor in factors])


def to_tensorly(result: SVD | Tucker | CP) -> Any:
    """A `TuckerTensor`, or for CP and SVD a `CPTensor`, in TensorLy's current backend."""
    import tensorly

    first, factors = result = _on_host(result)
    kind = (
        tensorly.cp_tensor.CPTensor
        if isinstance(result, CP)
        else tensorly.tucker_tensor.TuckerTensor
    )
    return kind((tensorly.tensor(first), [tensorly.tensor(factor) for factor in factors]))


def from_tensorly(tensor: Any) -> Tucker | CP:
    """A copy of a `TuckerTensor` or a `CPTensor`."""
    import tensorly

    def array(value: Any) -> Floats:
        return np.array(tensorly.to_numpy(value))

    if isinstance(tensor, tensorly.tucker_tensor.TuckerTensor):
        return Tucker(array(tensor.core), list(map(array, tensor.factors)))
    if isinstance(tensor, tensorly.cp_tensor.CPTensor):
        return CP(array(tensor.weights), list(map(array, tensor.factors)))
    raise InputError(f"expected a TuckerTensor or a CPTensor, not a {type(tensor).__name__}")


def to_pyttb(result: SVD | Tucker | CP) -> Any:
    """A `ttensor`, or for CP and SVD a `ktensor`, in float64, as pyttb requires."""
    import pyttb

    first, factors = result = _on_host(result)
    first, *factors = (np.asfortranarray(each, np.float64) for each in (first, *factors))
    if isinstance(result, CP):
        return pyttb.ktensor(factors, first, copy=False)
    return pyttb.ttensor(pyttb.tensor(first, copy=False), factors, copy=False)


def from_pyttb(tensor: Any) -> Tucker | CP:
    """A copy of a `ttensor` or a `ktensor`."""
    import pyttb

    if not isinstance(tensor, pyttb.ttensor | pyttb.ktensor):
        raise InputError(f"expected a ttensor or a ktensor, not a {type(tensor).__name__}")
    factors = [f.toarray() if hasattr(f, "toarray") else f.copy() for f in tensor.factor_matrices]
    if isinstance(tensor, pyttb.ktensor):
        return CP(tensor.weights.copy(), factors)
    return Tucker(tensor.core.full().data.copy(), factors)


def as_svd(result: Tucker | CP) -> SVD:
    """The SVD of a model of order 2, found without forming its matrix."""
    first, factors = _on_host(result)
    if len(factors) != 2:
        raise InputError(f"an SVD has two modes, and this model has {len(factors)}")
    (left, upper), (right, lower) = map(np.linalg.qr, factors)
    U, s, Vt = small.svd(upper @ (first if first.ndim == 2 else np.diag(first)) @ lower.T)
    return SVD(left @ U, s, Vt @ right.T)
