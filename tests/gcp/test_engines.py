"""The sampled solver gives the CPU's results on array-api-strict, and on a GPU if there is one."""

import array_api_strict as strict
import numpy as np
import pytest

import thinstream as ts
from thinstream.algebra.arrays import to_host
from thinstream.gcp import adam, tensors
from thinstream.gcp.cuda import CudaEngine
from thinstream.gcp.engine import Engine
from thinstream.gcp.factors import Stacked
from thinstream.gcp.sampling import Sampler


class StrictEngine(Engine):
    """The CPU's kernels behind arrays that allow nothing outside the array API standard."""

    def put(self, array):
        return strict.asarray(array)

    def zeros(self, rows, width):
        return strict.zeros((rows, width))

    def draw(self, source, *sizes):
        return tuple(map(self.put, super().draw(_shared(*source), *sizes)))

    def model_values(self, *args):
        return self.put(super().model_values(*_shared(*args)))

    def mttkrp(self, *args):
        super().mttkrp(*_shared(*args))

    def step(self, *args):
        super().step(*_shared(*args))


def _shared(*args):
    return [np.from_dlpack(arg) if hasattr(arg, "__dlpack__") else arg for arg in args]


@pytest.fixture(params=["strict", "cuda"])
def elsewhere(request, monkeypatch):
    """Call it to get the options that put the solver on the other engine."""

    def switch():
        if request.param == "cuda":
            request.getfixturevalue("cupy")
            return {"device": "cuda"}
        monkeypatch.setattr(adam, "engine_for", lambda device: StrictEngine())
        return {}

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
    data, _ = planted(loss, (12, 10, 8, 7))
    mask = rng.random(data.shape[:-1]) < 0.1

    def run(**options):
        solver = ts.Adam(samples=300, epochs=2, steps=3, **settings)
        model = ts.StreamingCP(3, loss, solver=solver, warmup=4, **options)
        for t in range(7):  # the last slices bring a mask, and new ids
            model.update(data[: 12 if t == 6 else 11, ..., t], mask[:11] if t == 5 else None)
        return model

    expected, found = run(), run(**elsewhere())
    assert_same_model(found.result(), expected.result())
    assert found.predict([[11, 2, 3]]) == pytest.approx(expected.predict([[11, 2, 3]]), rel=1e-5)


@pytest.mark.parametrize(("loss", "settings"), CASES[:3])
def test_static_fits_match_the_cpu(loss, settings, planted, elsewhere):
    data, _ = planted(loss)
    solver = ts.Adam(epochs=3, steps=5, **settings)
    expected = ts.static_gcp(data, 9, loss, solver=solver)
    assert_same_model(ts.static_gcp(data, 9, loss, solver=solver, **elsewhere()), expected)


@pytest.mark.parametrize("shape", [(7, 1), (3000, 40, 1), (2000, 3000, 300, 400, 5), (512, 1)])
@pytest.mark.parametrize("rank", [3, 20])
def test_gpu_kernels_match_the_cpu(shape, rank, cupy, rng):
    events = ts.Events(rng.integers(shape, size=(5000, len(shape))), rng.random(5000))
    x = tensors.read(events, None, ts.Loss.named("poisson"), shape).tensor
    model = Stacked.of([rng.standard_normal((n, rank)) for n in shape])

    def run(engine):
        *_, sample = Sampler(engine, x, "stratified").draw((2000, 300_000), 1, seed=2**61 + 5)
        rows, starts = engine.put(model.rows), engine.put(model.starts)
        m = engine.model_values(rows, starts, sample.coords)
        results = [sample.coords, sample.x, sample.weights, m]
        for modes in (range(len(shape)), range(len(shape) - 1), range(len(shape) - 1, len(shape))):
            results.append(engine.zeros(sum(shape[modes.start : modes.stop]), rows.shape[1]))
            engine.mttkrp(rows, starts, sample.coords, m, modes, results[-1])
        return map(to_host, results)

    for found, expected in zip(run(CudaEngine(cupy)), run(Engine()), strict=True):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10 * np.abs(expected).max())


def test_a_model_saved_on_a_gpu_continues_on_either_device(cupy, planted, feed, tmp_path):
    data, _ = planted("poisson", (12, 10, 8, 14))
    unbroken = feed(ts.StreamingCP(3, device="cuda", warmup=5), data[..., :10])
    ts.save(unbroken, tmp_path / "model.thin")
    feed(unbroken, data[..., 10:])
    for device in ("cpu", "cuda"):
        resumed = ts.load(tmp_path / "model.thin")
        assert resumed.device == "cpu"
        resumed.device = device
        for t in range(10, 14):
            resumed.update(cupy.asarray(data[..., t]))
        assert_same_model(resumed.result(), unbroken.result())
