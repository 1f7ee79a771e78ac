import numpy as np
import pytest
from numpy.testing import assert_allclose

import thinstream as ts
from thinstream.algebra.results import SVD
from thinstream.integrations import toolboxes


@pytest.fixture(params=["svd", "tucker", "cp"])
def result(request, rng):
    factors = [rng.random((size, 2), np.float32) for size in (5, 4, 3)]
    if request.param == "svd":
        return ts.StreamingSVD(2).update(rng.random((5, 4))).result()
    if request.param == "tucker":
        return ts.Tucker(rng.random((2, 2, 2), np.float32), factors)
    return ts.CP(rng.random(2, np.float32), factors)


@pytest.mark.parametrize("name", ["tensorly", "pyttb"])
def test_results_go_there_and_back(result, name):
    pytest.importorskip(name)
    dense = result.to_dense()
    theirs = getattr(toolboxes, f"to_{name}")(result)
    assert_allclose(theirs.full().data if name == "pyttb" else theirs.to_tensor(), dense, rtol=1e-5)
    back = getattr(toolboxes, f"from_{name}")(theirs)
    (theirs.factor_matrices if name == "pyttb" else theirs.factors)[0][:] = 0  # nothing is shared
    assert_allclose(result.to_dense(), dense)
    if isinstance(result, SVD):
        back = toolboxes.as_svd(back)
        assert_allclose(back.s, result.s)
    assert type(back) is type(result)
    assert_allclose(back.to_dense(), dense, rtol=1e-5)


def test_their_own_fits_convert(rng):
    tensorly, pyttb = pytest.importorskip("tensorly"), pytest.importorskip("pyttb")
    data = rng.random((4, 5, 3))
    fit = tensorly.decomposition.parafac(data, 2, n_iter_max=3)
    assert_allclose(toolboxes.from_tensorly(fit).to_dense(), fit.to_tensor())
    fit = pyttb.hosvd(pyttb.tensor(data), 0.3, verbosity=0)
    assert_allclose(toolboxes.from_pyttb(fit).to_dense(), fit.full().data)
    for convert in (toolboxes.from_tensorly, toolboxes.from_pyttb, toolboxes.to_pyttb):
        with pytest.raises(ts.InputError, match="not a ndarray"):
            convert(data)
