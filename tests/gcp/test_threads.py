"""Threads change nothing but the rounding."""

from collections import Counter

import numpy as np
import pytest
import scipy.sparse

import thinstream as ts
from thinstream import threads
from thinstream.gcp import cells, multiplicative, passes, reading


@pytest.fixture
def split(monkeypatch):
    """Call it to have even small inputs shared among three threads."""

    def switch():
        monkeypatch.setattr(threads, "_chosen", 3)
        monkeypatch.setattr(passes, "LEAST", 200)
        monkeypatch.setattr(cells, "LEAST", 20)
        monkeypatch.setattr(cells, "_BUCKET", 5)
        monkeypatch.setattr(multiplicative, "_SLAB", 100)

    return switch


@pytest.mark.parametrize("ascending", [False, True])
def test_repeated_cells_add_up(ascending, split, rng):
    split()
    coords = rng.integers(9, size=(900, 3))
    if ascending:  # but for one repeat, where two threads' spans meet
        coords = np.argwhere(np.ones((9, 10, 10)))
        coords[300] = coords[299]
    x = reading.read(ts.Events(coords), None, ts.Loss.named("poisson")).tensor
    assert sorted(zip(map(tuple, x.coords), x.values, strict=True)) == sorted(
        Counter(map(tuple, coords)).items()
    )


@pytest.mark.parametrize("loss", ["poisson", "bernoulli"])
def test_a_sample_finds_a_large_slices_temporal_row(loss, planted, split, monkeypatch):
    data, truth = planted(loss, (80, 70, 60, 3), scale=0.04)

    def run():
        model = ts.StreamingCP(3, loss, init=truth)
        for t in range(3):
            model.update(data[..., t])
        return model.global_loss(np.moveaxis(data, -1, 0)), *model.misfits()[1]

    expected, steps = run(), []
    split()
    monkeypatch.setattr(cells, "every", lambda *a, every=cells.every: steps.append(0) or every(*a))
    found = run()
    assert found[0] == pytest.approx(expected[0], rel=1e-3)
    assert found[1:] == pytest.approx(expected[1:], abs=0.03)
    assert len(steps) == 2 * 3  # the middle slice, of 3,500 nonzeros, is too small to sample


def test_slabs_keep_their_missing_cells(planted, split, rng):
    data, truth = planted("gamma", (50, 6, 5))
    mask = rng.random(data.shape) < 0.3
    expected = ts.static_gcp(data, 3, "gamma", mask=mask, init=truth, max_iterations=3)
    split()
    found = ts.static_gcp(data, 3, "gamma", mask=mask, init=truth, max_iterations=3)
    np.testing.assert_allclose(found.to_dense(), expected.to_dense())


@pytest.mark.parametrize("shape", [(12, 10, 8), (400, 5, 3)], ids=["by cells", "by columns"])
@pytest.mark.parametrize(
    ("loss", "solver"),
    [
        *((loss, None) for loss in ("poisson", "bernoulli", "gaussian", "beta")),
        ("poisson", ts.Adam(epochs=1, steps=3)),
    ],
)
def test_streams_and_static_fits(loss, solver, shape, planted, split, rng):
    data, _ = planted("bernoulli" if loss == "bernoulli" else "poisson", (*shape, 3), scale=0.02)
    init = (None, [rng.random((n, 18)) for n in data.shape])

    def run():
        model = ts.StreamingCP(18, loss, init=init, solver=solver)
        for t in range(3):
            model.update(scipy.sparse.coo_array(data[..., t]))
        whole = scipy.sparse.coo_array(data)
        static = ts.static_gcp(whole, 18, loss, init=init, solver=solver, max_iterations=4)
        return model.result().to_dense(), static.to_dense(), model.misfits()[1]

    expected = run()
    split()
    for found, serial in zip(run(), expected, strict=True):
        np.testing.assert_allclose(found, serial, rtol=1e-6, atol=1e-8)
