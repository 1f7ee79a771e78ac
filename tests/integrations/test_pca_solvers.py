import numpy as np
import pytest
from scipy import sparse

from thinstream.integrations.pca import eigen, moments, stacks
from thinstream.integrations.pca.sparse import SparseStack

SPECTRA = {
    "flat": lambda n: np.linspace(1, 0.9, n),
    "steep": lambda n: 0.3 ** np.arange(n),
    "repeated": lambda n: np.where(np.arange(n) < 19, 2.0, np.linspace(1, 0, n)),
    "equal": np.ones,
    "low-rank": lambda n: 1.0 * (np.arange(n) < 2),
    "zero": np.zeros,
}


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("size", [1, 2, 30, 90, 260, 850])
@pytest.mark.parametrize("operator", [False, True])
def test_eigenpairs_are_the_planted_ones(rng, spectrum, size, operator):
    truth, count = np.sort(SPECTRA[spectrum](size))[::-1], min(size, 20)
    turn = np.linalg.qr(rng.standard_normal((size, size))).Q
    gram = 1e200 * (turn * truth) @ turn.T
    if operator:
        values, vectors = eigen.of_operator(lambda rows: rows @ gram, size, count, count)
    else:
        values, vectors = eigen.of_matrix(gram, count, count)
    values, found = values / 1e200, len(values)
    np.testing.assert_allclose(np.pad(values, (0, count - found)), truth[:count], atol=1e-11)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(found), atol=1e-11)
    np.testing.assert_allclose(vectors @ gram / 1e200, values[:, None] * vectors, atol=1e-7)


@pytest.mark.parametrize("root", [1.0, 0.97])
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_centred_batches_add_up_to_the_scatter(rng, root, kind):
    rows = rng.standard_normal((60, 5)) * (rng.random((60, 5)) < 0.4) + [0, 0, 0, 1e4, 3]
    state, scatter = np.zeros((5, 5)), np.zeros((5, 5))
    for batch in np.split(rows, [1, 2, 30, 37]):
        if kind == "dense":
            centred, frozen = np.empty_like(batch), batch.copy()
            frozen.flags.writeable = False
            moments.centre_dense(state, frozen, root, centred)
        else:
            moved, roots, centre = moments.centre_sparse(state, sparse.csr_array(batch), root)
            centred = roots[:, None] * (moved.toarray() - centre)
        scatter = scatter * root ** (2 * len(batch)) + centred.T @ centred
    weights = root ** (2.0 * np.arange(60)[::-1])
    expected = np.cov(rows.T, aweights=weights, ddof=0) * weights.sum()
    np.testing.assert_allclose(scatter, expected, atol=1e-9)
    np.testing.assert_allclose(state[moments.SQUARES], expected.diagonal())
    np.testing.assert_allclose(state[moments.MEAN], np.average(rows, 0, weights))
    np.testing.assert_allclose(state[moments.WEIGHT :, 0], [weights.sum(), weights @ weights])


@pytest.mark.parametrize("shape", [(20, 60), (60, 20), (300, 400), (400, 300)])
@pytest.mark.parametrize("spike", [1, 1e7])
def test_a_sparse_stack_equals_its_dense_form(rng, shape, spike):
    rows = sparse.random_array(shape, density=0.05, rng=rng, format="csr")
    vectors = np.linalg.qr(rng.standard_normal((shape[1], 3))).Q.T.copy()
    top = stacks.Sketch(np.array([9.0 * spike, 4, 1]), vectors)
    roots, centre = rng.random(shape[0]), rng.random(shape[1]) / 20
    found = stacks.leading(SparseStack(top, rows, roots, centre, rough=False), 8, 6)
    stack = np.vstack([top.values[:, None] * vectors, roots[:, None] * (rows.toarray() - centre)])
    _, values, right = np.linalg.svd(stack, full_matrices=False)
    np.testing.assert_allclose(found.values[:6], values[:6], rtol=1e-7)
    np.testing.assert_allclose(np.abs(found.vectors[:6] @ right[:6].T), np.eye(6), atol=1e-5)
