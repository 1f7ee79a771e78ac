"""The sampled solver gives the CPU's results on array-api-strict."""

import array_api_strict as strict
import numpy as np
import pytest

import thinstream as ts
from thinstream.gcp import adam
from thinstream.gcp.array_engine import ArrayEngine


@pytest.fixture
def elsewhere(monkeypatch):
    """Call it to put the solver on the other engine."""
    return lambda: monkeypatch.setattr(adam, "Engine", lambda: ArrayEngine(strict))


def assert_same_model(found, expected):
    assert all(type(array) is np.ndarray for array in (found.weights, *found.factors))
    difference = np.linalg.norm(found.to_dense() - expected.to_dense())
    assert difference <= 1e-6 * np.linalg.norm(expected.to_dense())


CASES = [
    ("gaussian", {"sampling": "uniform", "window": 4, "regularization": 0.1}),
    ("poisson", {"sampling": "stratified"}),
    ("poisson", {"sampling": "semi-stratified", "rate": 1e-3, "window": 4}),
    *((loss, {}) for loss in ("bernoulli", "bernoulli-logit", "beta", "gamma", "rayleigh")),
    *((loss, {}) for loss in ("negative-binomial", "huber")),
]


@pytest.mark.parametrize(("loss", "settings"), CASES)
def test_streams_match_the_cpu(loss, settings, planted, elsewhere, rng):
    data, truth = planted(loss, (12, 10, 8, 3))
    init = ts.CP(truth.weights, [truth.factors[0][:11], *truth.factors[1:]])
    mask = rng.random(data.shape[:-1]) < 0.1

    def run():
        solver = ts.Adam(samples=300, epochs=2, steps=3, **settings)
        model = ts.StreamingCP(3, loss, solver=solver, init=init)
        for t in range(3):  # later slices bring a mask, and new ids
            model.update(data[: 12 if t == 2 else 11, ..., t], mask[:11] if t == 1 else None)
        return model

    expected = run()
    elsewhere()
    found = run()
    assert_same_model(found.result(), expected.result())
    assert found.predict([[11, 2, 3]]) == pytest.approx(expected.predict([[11, 2, 3]]), rel=1e-5)


@pytest.mark.parametrize(("loss", "settings"), CASES[:3])
def test_static_fits_match_the_cpu(loss, settings, planted, elsewhere):
    data, _ = planted(loss)
    solver = ts.Adam(epochs=3, steps=5, **settings)
    expected = ts.static_gcp(data, 9, loss, solver=solver)
    elsewhere()
    assert_same_model(ts.static_gcp(data, 9, loss, solver=solver), expected)
