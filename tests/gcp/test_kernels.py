"""Each kernel against a slow, obvious version."""

from collections import Counter

import numpy as np
import pytest
import scipy.optimize

import thinstream as ts
from thinstream.gcp import als, factors, kernels, multiplicative, odds, passes, reading
from thinstream.gcp.counts import Counts
from thinstream.gcp.engine import Engine, bias_correction
from thinstream.gcp.factors import Stacked
from thinstream.gcp.history import History, Window
from thinstream.gcp.sampling import Sampler, sampled_gradient, sampled_loss
from thinstream.gcp.solver import Effort
from thinstream.gcp.static import pose

GAUSSIAN, POISSON = ts.Loss.named("gaussian"), ts.Loss.named("poisson")


@pytest.fixture(params=[((9,), 2), ((7, 5), 8), ((6, 5, 4), 3), ((3, 4, 2, 5, 2), 19)], ids=str)
def case(request, rng):
    shape, rank = request.param
    data = rng.poisson(1.0, shape).astype(float)
    return data, [rng.random((n, rank)) for n in shape]


def full(model):
    out = np.zeros([len(a) for a in model])
    for cell in np.ndindex(out.shape):
        out[cell] = np.prod([a[i] for a, i in zip(model, cell, strict=True)], axis=0).sum()
    return out


def slow_mttkrp(data, model, mode):
    out = np.zeros_like(model[mode])
    for cell in np.ndindex(data.shape):
        others = [a[i] for k, (a, i) in enumerate(zip(model, cell, strict=True)) if k != mode]
        out[cell[mode]] += data[cell] * np.prod(others, axis=0)
    return out


def test_dense_and_sparse_forms_agree(case):
    data, _ = case
    x = reading.read(data, None, POISSON).tensor.sparse()
    np.testing.assert_array_equal(x.coords, np.argwhere(data))
    np.testing.assert_array_equal(x.dense().values, data)


@pytest.mark.parametrize("ordered", [False, True])
def test_repeated_cells_add_up_even_past_64_bits_of_cells(ordered, rng):
    coords = rng.integers(4, size=(500, 4)) * [10**7, 10**7, 30, 10**7]
    if ordered:
        coords = np.array(sorted(coords.tolist()))
    x = reading.read(ts.Events(coords), None, POISSON).tensor
    found = dict(zip(map(tuple, x.coords), x.values, strict=True))
    assert found == Counter(map(tuple, coords))
    assert len(found) == len(x.values)


def test_model_values(case):
    data, model = case
    np.testing.assert_allclose(
        factors.values_at(model, np.argwhere(data).copy()), full(model)[data != 0]
    )
    np.testing.assert_allclose(factors.reconstruct(model), full(model))


def test_mttkrp(case):
    data, model = case
    x, stacked = reading.read(data, None, POISSON).tensor, Stacked.of(model)
    out, sparse = Stacked(data.shape, stacked.rank), x.sparse()
    passes.mttkrp(
        stacked.rows, stacked.starts, sparse.coords, sparse.values, range(data.ndim), out.rows
    )
    for mode, together in enumerate(out.views()):
        for found in (together, next(factors.dense_mttkrps(data, model, [mode]))):
            np.testing.assert_allclose(found, slow_mttkrp(data, model, mode))
    for form in (x, sparse):
        for mode, found in enumerate(factors.mttkrps(form, model)):
            np.testing.assert_allclose(found, slow_mttkrp(data, model, mode))
            model[mode] = model[mode] + 1


@pytest.mark.parametrize("cap", [0.0, 0.5])
def test_expected_counts(case, cap):
    data, model = case
    x, stacked = reading.read(data, None, POISSON).tensor.sparse(), Stacked.of(model)
    out, m = Stacked(data.shape, stacked.rank), np.empty(len(x.values))
    kernels.expected_counts(stacked.rows, stacked.origins, x.coords, x.values, cap, m, out.rows)
    ratio = data * (1 + np.minimum(full(model), cap)) / full(model)
    np.testing.assert_allclose(m, full(model)[data != 0])
    for mode, found in enumerate(out.views()):
        np.testing.assert_allclose(found, model[mode] * slow_mttkrp(ratio, model, mode))


def test_the_logarithm(rng):
    for m in (*np.logspace(-200, 300, 77), 1.0, 2**0.5, 1 + 1e-9):
        assert kernels.log_dot(np.ones(1), np.array([m])) == pytest.approx(np.log(m), rel=1e-12)
    x, m = rng.random((2, 999))
    assert kernels.log_dot(x, m) == pytest.approx(x @ np.log(m), rel=1e-12)


@pytest.mark.parametrize("rank", [1, 8, 19, 151])
def test_normal_equations_with_and_without_signs(rank, rng):
    a, target = rng.random((3 * rank, rank)) - 0.3, rng.standard_normal(3 * rank)
    p, q, start = (target @ a)[np.newaxis], a.T @ a, np.ones((1, rank))
    np.testing.assert_allclose(als.solve(p, q, start, False)[0], np.linalg.solve(q, p[0]), 1e-6)
    expected = scipy.optimize.nnls(a, target)[0]
    np.testing.assert_allclose(als.solve(p, q, start, True, 500)[0], expected, atol=1e-8)


def test_a_slice_is_solved_and_adds_its_expected_counts(rng):
    model = [rng.gamma(0.3, size=(n, 3)) for n in (9, 8, 7, 4)]
    solver = Counts(pose(3, "poisson", False, 0, None), model)
    before, counts = solver.factors(), [view.copy() for view in solver.counts.views()]
    truth = np.array([3e5, 1e5, 2e5])
    data, mask = ts.CP(truth, before).to_dense(), rng.random((9, 8, 7)) < 0.2
    row, _ = solver.update(reading.read(data, mask, POISSON).tensor, decay=0.5)
    np.testing.assert_allclose(row, truth, rtol=1e-3)
    for old, factor, new in zip(counts, before, solver.counts.views(), strict=True):
        np.testing.assert_allclose(new / solver.gain, 0.5 * old + factor * truth, rtol=2e-3)


@pytest.mark.parametrize("shape", [(30,), (9, 8), (6, 5, 4)])
def test_the_odds_kernel_is_the_multiplicative_rule(shape, rng, monkeypatch):
    for name, value in (("_TEMPORAL", Effort(300, 1e-12)), ("_FLOOR", odds._FLOOR)):
        monkeypatch.setattr(multiplicative, name, value)
    model = [rng.gamma(1, size=(n, 2)) for n in (*shape, 4)]
    problem, m = pose(2, "bernoulli", False, 0, None), full(model)[..., 0]
    x = reading.read(rng.random(shape) < m / (1 + m), rng.random(shape) < 0.1, problem.loss).tensor
    results = []
    for kind in (odds.DenseOdds, multiplicative.Multiplicative):
        solver = kind(problem, model)
        row, misfit = solver.update(x, 0.5)
        results.append((full([solver.spatial[0] * row, *solver.spatial[1:]]), misfit))
    (found, misfit), (expected, slow_misfit) = results
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert misfit == pytest.approx(slow_misfit, abs=0.02)


@pytest.mark.parametrize("strategy", ["uniform", "stratified", "semi-stratified"])
@pytest.mark.parametrize("form", ["dense", "sparse"])
@pytest.mark.parametrize("missing", [0, 0.3])
def test_samples_are_unbiased(strategy, form, missing, rng):
    model = [rng.uniform(0.3, 1, (n, 2)) for n in (6, 5, 4)]
    m = full(model)
    data, mask = rng.poisson(m).astype(float), rng.random(m.shape) < missing
    x = getattr(reading.read(data, mask, POISSON).tensor, form)()
    value, gradient, count = 0.0, np.zeros(m.shape), 2000
    for sample in Sampler(Engine(), x, strategy).draw((50, 100), count, seed=3):
        cells = tuple(sample.coords.T)
        value += sampled_loss(POISSON, 1e-9, sample, m[cells]) / count
        np.add.at(gradient, cells, sampled_gradient(POISSON, 1e-9, sample, m[cells]) / count)
    assert value == pytest.approx(POISSON.value(data, m)[~mask].sum(), rel=0.01)
    exact = POISSON.gradient(data, m) * ~mask
    assert np.linalg.norm(gradient - exact) < 0.06 * np.linalg.norm(exact)


def test_adam_steps_as_published(rng):
    a = rng.random((5, 8))
    expected, mean, square, moments = a.copy(), 0.0, 0.0, np.zeros((10, 8))
    for t in range(1, 6):
        g = rng.standard_normal(a.shape)
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g**2
        step = 0.2 * mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.999**t))
        expected = np.maximum(expected - step, 0)
        Engine().step(a, g, moments, np.full(a.shape, 0.2), bias_correction(t), 0.0, 0.0)
        assert not g.any()
    np.testing.assert_allclose(a, expected, atol=1e-12)


def test_the_history_term_and_its_gradient(rng):
    options = ts.Adam(window=3, window_method="last", window_penalty=2, window_decay=0.5)
    window, rows = Window(options, 2, seed=0), rng.random((5, 2))
    for row in rows:
        window.add(row)
    old, new = ([rng.random((n, 2)) for n in (4, 3, 5)] for _ in range(2))

    def slow(model):
        gaps = {
            h: ts.CP(rows[h], old).to_dense() - ts.CP(rows[h], model).to_dense() for h in (2, 3, 4)
        }
        return sum(2 * 0.5 ** (5 - h) * (gap**2).sum() for h, gap in gaps.items())

    history = History(old, window.gram())
    assert history.value(new) == pytest.approx(slow(new))
    direction = [rng.standard_normal(a.shape) for a in new]
    up, down = (
        slow([a + h * d for a, d in zip(new, direction, strict=True)]) for h in (1e-6, -1e-6)
    )
    assert sum(map(np.vdot, history.gradients(new), direction)) == pytest.approx((up - down) / 2e-6)


def test_a_reservoir_holds_old_and_new_rows_alike():
    window = Window(ts.Adam(window=200), 1, seed=0)
    for t in range(2000):
        window.add(np.array([t]))
    np.testing.assert_array_equal(window.rows[:, 0], window.times)
    assert np.histogram(window.times, 4, (0, 2000))[0].min() > 30
