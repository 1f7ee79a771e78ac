"""The sampled solver gives the CPU's results on array-api-strict, and on a GPU if there is one."""

from dataclasses import replace

import array_api_strict as strict
import numpy as np
import pytest

import thinstream as ts
from thinstream.gcp import adam
from thinstream.gcp.array_engine import ArrayEngine


@pytest.fixture(params=["strict", "cuda"])
def elsewhere(request, monkeypatch):
    """Call it for the device that puts the solver on the other engine."""

    def switch():
        if request.param == "cuda":
            request.getfixturevalue("cupy")
            return "cuda"
        monkeypatch.setattr(adam, "engine_for", lambda device: ArrayEngine(strict))
        return "cpu"

    return switch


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

    def run(device):
        solver = ts.Adam(samples=300, epochs=2, steps=3, device=device, **settings)
        model = ts.StreamingCP(3, loss, solver=solver, init=init)
        for t in range(3):  # later slices bring a mask, and new ids
            model.update(data[: 12 if t == 2 else 11, ..., t], mask[:11] if t == 1 else None)
        return model

    expected, found = run("cpu"), run(elsewhere())
    assert_same_model(found.result(), expected.result())
    assert found.predict([[11, 2, 3]]) == pytest.approx(expected.predict([[11, 2, 3]]), rel=1e-5)


@pytest.mark.parametrize(("loss", "settings"), CASES[:3])
def test_static_fits_match_the_cpu(loss, settings, planted, elsewhere):
    data, _ = planted(loss)
    solver = ts.Adam(epochs=3, steps=5, **settings)
    expected = ts.static_gcp(data, 9, loss, solver=solver)
    solver = replace(solver, device=elsewhere())
    assert_same_model(ts.static_gcp(data, 9, loss, solver=solver), expected)


def test_a_model_saved_on_a_gpu_continues_on_either_device(cupy, planted, feed, tmp_path):
    data, _ = planted("poisson", (12, 10, 8, 14))
    unbroken = feed(ts.StreamingCP(3, solver=ts.Adam(device="cuda"), warmup=5), data[..., :10])
    ts.save(unbroken, tmp_path / "model.thin")
    feed(unbroken, data[..., 10:])
    for device in ("cpu", "cuda"):
        resumed = ts.load(tmp_path / "model.thin")
        assert resumed.device == "cpu"
        resumed.device = device
        assert_same_model(feed(resumed, data[..., 10:]).result(), unbroken.result())


def test_only_the_sampled_solver_moves_to_a_gpu():
    with pytest.raises(ts.InputError, match=r"ts\.Adam"):
        ts.StreamingCP(2).device = "cuda"
    with pytest.raises(ts.InputError, match="'cpu' or 'cuda'"):
        ts.Adam(device="gpu")
