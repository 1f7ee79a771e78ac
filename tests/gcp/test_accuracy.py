"""What the fits find: planted factors, patterns that come and go, and missing cells."""

import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import linear_sum_assignment

import thinstream as ts

LOSSES = ["gaussian", "poisson", "bernoulli", "bernoulli-logit", "beta", "gamma", "rayleigh"]
LOSSES += ["negative-binomial", "huber"]


def match(truth, found):
    """The factor match score, over the modes that `truth` has."""
    score = 1.0
    for a, b in zip(truth, found, strict=False):
        score = score * np.abs((a / np.linalg.norm(a, axis=0)).T @ b)
    return score[linear_sum_assignment(score, maximize=True)].mean()


def total(loss, data, model):
    return ts.Loss.named(loss).value(data, model.to_dense()).sum()


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss_finds_planted_factors_with_no_solver_chosen(loss, planted, feed):
    data, truth = planted(loss, (16, 14, 12, 30))
    static, streamed = ts.static_gcp(data, 3, loss), feed(ts.StreamingCP(3, loss), data).result()
    assert match(truth.factors, static.factors) > 0.97
    assert match(truth.factors, streamed.factors) > 0.95
    # A fit has a lower loss than the truth, by about half its number of parameters.
    assert total(loss, data, static) < total(loss, data, truth) + 20


@pytest.mark.parametrize("loss", LOSSES)
def test_adams_default_rates_suit_each_loss(loss, planted, feed):
    data, truth = planted(loss, (16, 14, 12, 24))
    model = feed(ts.StreamingCP(3, loss, solver=ts.Adam()), data)
    assert match(truth.factors, model.result().factors) > 0.95


@pytest.mark.parametrize("sampling", ["uniform", "stratified", "semi-stratified"])
def test_static_adam_reaches_the_default_fit(sampling, planted):
    data, _ = planted("poisson")
    found = ts.static_gcp(data, 3, solver=ts.Adam(sampling=sampling))
    assert (
        total("poisson", data, found)
        < total("poisson", data, ts.static_gcp(data, 3)) + 0.003 * data.sum()
    )


def test_adam_learns_factors_that_its_start_lacks(planted, feed, rng):
    data, truth = planted("poisson", (12, 10, 8, 60), scale=3)
    start = [a + rng.exponential(1.5, a.shape) for a in truth.factors[:-1]]
    init = ts.CP(np.ones(3), [*start, np.ones((1, 3))])
    solver = ts.Adam(rate=1e-3, window=5, window_penalty=0.01, regularization=1e-6)
    model = feed(ts.StreamingCP(3, init=init, solver=solver), data)
    assert match(truth.factors[:-1], ts.StreamingCP(3, init=init).result().factors) < 0.7
    assert match(truth.factors[:-1], model.result().factors) > 0.95


@pytest.mark.parametrize("restraint", [{"window": 5, "window_penalty": 1e3}, {"rate": 1e3}])
def test_history_and_undone_epochs_hold_the_factors_back(restraint, planted, feed):
    data, _ = planted("gaussian", (12, 10, 8, 5))
    _, other = planted("gaussian", (12, 10, 8, 5), seed=1)

    def kept(**settings):
        solver = ts.Adam(**{"rate": 3e-3} | settings)
        model = feed(ts.StreamingCP(3, "gaussian", init=other, solver=solver), data)
        return match(other.factors[:-1], model.result().factors)

    assert kept() < 0.9 < 0.99 < kept(**restraint)


def test_regularization_shrinks_the_model(planted):
    data, _ = planted("gaussian")
    plain, shrunk = (ts.cp_als(data, 3, solver=ts.Adam(regularization=mu)) for mu in (0, 5000))
    assert np.linalg.norm(shrunk.to_dense()) < 0.9 * np.linalg.norm(plain.to_dense())


def test_a_loss_of_ones_own(planted, feed):
    data, truth = planted("gaussian", (12, 10, 8, 20))
    cauchy = ts.Loss(
        lambda x, m: np.log1p((m - x) ** 2), lambda x, m: 2 * (m - x) / (1 + (m - x) ** 2)
    )
    assert match(truth.factors, feed(ts.StreamingCP(3, cauchy), data).result().factors) > 0.98


def test_huber_ignores_outliers(planted, feed, rng):
    data, truth = planted("gaussian")
    data[rng.random(data.shape) < 0.01] = 300
    scores = {
        loss: match(truth.factors, feed(ts.StreamingCP(3, loss), data).result().factors)
        for loss in ("gaussian", "huber")
    }
    assert scores["gaussian"] < 0.8 < 0.98 < scores["huber"]


@pytest.mark.parametrize("scale", [0.05, 500])
def test_a_steady_stream_is_within_two_percent_of_the_static_deviance(scale, planted, feed):
    data, _ = planted("poisson", (30, 20, 10, 150), rank=6, scale=scale)
    saturated = (data - data * np.log(np.maximum(data, 1))).sum()
    streamed = total("poisson", data, feed(ts.StreamingCP(6), data).result()) - saturated
    assert streamed < 1.02 * (total("poisson", data, ts.static_gcp(data, 6)) - saturated)


@pytest.mark.parametrize("loss", ["poisson", "gaussian", "gamma"])
@pytest.mark.parametrize(
    ("before", "after"),
    [([0, 1, 2], [3, 4, 5]), ([0, 1, 2], [0, 1, 3]), ([0], [0, 1, 2])],
    ids=["all change", "one is replaced", "spare components come to life"],
)
def test_new_patterns_get_components(loss, before, after, rng):
    patterns = [rng.gamma(0.3, size=(n, 6)) + 1e-3 for n in (20, 15, 10)]
    model = ts.StreamingCP(3, loss)
    for t in range(100):
        row, active = np.zeros(6), before if t < 40 else after
        row[active] = rng.gamma(3, 3, len(active))
        m = ts.CP(row, patterns).to_dense()
        noisy = {"poisson": rng.poisson(m), "gaussian": rng.normal(m, 0.1)}
        model.update(noisy.get(loss, m * rng.gamma(8, 1 / 8, m.shape)))
    assert match([a[:, after] for a in patterns], model.result().factors) > 0.97
    if 0 in after:  # the pattern that stays keeps its past
        assert model.predict([[*(a[:, 0].argmax() for a in patterns), 20]])[0] > 1


@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_a_dead_component_of_init_is_revived(loss, planted, feed):
    data, truth = planted(loss, (12, 10, 8, 50))
    init = ts.CP(np.array([1.0, 1.0, 0.0]), truth.factors)
    model = feed(ts.StreamingCP(3, loss, init=init), data)
    assert match(truth.factors[:-1], model.result().factors) > 0.98


@pytest.mark.parametrize("loss", ["poisson", "gaussian", "gamma"])
def test_a_short_half_life_follows_gradual_drift(loss, rng):
    first, last = ([rng.gamma(0.5, size=(n, 2)) + 0.01 for n in (15, 12, 10)] for _ in range(2))
    models = [ts.StreamingCP(2, loss, half_life=h) for h in (3, np.inf)]
    for share in np.linspace(0, 1, 150):
        now = [(1 - share) * a + share * b for a, b in zip(first, last, strict=True)]
        x = ts.CP(rng.gamma(3, 10, 2), now).to_dense() * rng.gamma(8, 1 / 8, (15, 12, 10))
        for model in models:
            model.update(x)
    quick, still = (match(last, model.result().factors) for model in models)
    assert still < quick > 0.97


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "gamma", "huber"])
def test_missing_cells_are_predicted(loss, planted, rng):
    _, truth = planted(loss, (12, 10, 8, 25))
    data = truth.to_dense()
    mask = rng.random(data.shape) < 0.4
    model = ts.StreamingCP(3, loss)
    for t in range(25):
        model.update(data[..., t], mask[..., t])
    for found in (model.result(), ts.static_gcp(data, 3, loss, mask=mask)):
        assert np.linalg.norm((found.to_dense() - data)[mask]) < 0.06 * np.linalg.norm(data[mask])


@pytest.mark.parametrize("order", [2, 3, 5])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_cp_als_recovers_an_exact_tensor(order, nonnegative, planted):
    data = planted("gaussian", (30, 7, 6, 5, 4)[:order])[1].to_dense()
    found = ts.cp_als(data, 3, nonnegative=nonnegative)
    assert np.linalg.norm(found.to_dense() - data) < 1e-3 * np.linalg.norm(data)
    assert not nonnegative or min(a.min() for a in found.factors) >= 0


def test_cp_als_finds_components_thirty_times_weaker(rng):
    truth = ts.CP(np.geomspace(1, 1 / 30, 8), [rng.standard_normal((n, 8)) for n in (50, 40, 45)])
    data = truth.to_dense() + 0.03 * rng.standard_normal((50, 40, 45))
    assert match(truth.factors, ts.cp_als(data, 8).factors) > 0.99


def test_sparse_gaussian_slices_give_the_same_model_in_far_larger_modes(planted):
    data, _ = planted("gaussian", (12, 10, 30))
    small, large = (ts.StreamingCP(3, "gaussian", shape=(n, 10), half_life=5) for n in (12, 50_000))
    for t in range(30):
        small.update(data[..., t])
        large.update(scipy.sparse.coo_array(data[..., t]))
    assert large.to_state()["solver"]["kind"] == "sparse-least-squares"
    cells = np.argwhere(np.ones(data.shape))
    np.testing.assert_allclose(large.predict(cells), small.predict(cells), atol=0.01)


@pytest.mark.parametrize(("scale", "spread"), [(0.1, 0.2), (0.6, 0.6)], ids=["blocks", "dense"])
def test_odds_far_above_one_are_learned(scale, spread, feed, rng):
    factors = [rng.gamma(spread, 1 / spread, (n, 4)) for n in (20, 15, 10, 80)]
    truth = ts.CP(np.full(4, scale), factors)
    data = rng.random((20, 15, 10, 80)) < 1 - 1 / (1 + truth.to_dense())
    model = feed(ts.StreamingCP(4, "bernoulli"), data)
    assert model.to_state()["solver"]["kind"] == "dense-odds"
    assert total("bernoulli", data, model.result()) < 1.02 * total("bernoulli", data, truth)


def test_a_lone_event_does_not_get_unbounded_odds(rng):
    model = ts.StreamingCP(20, "bernoulli", warmup=10)
    for _ in range(12):
        model.update(ts.Events(rng.integers(30, size=(5, 3))))
    assert model.result().weights[0] < 50


def test_a_quiet_start_does_not_use_up_the_warm_up(planted, feed):
    data, truth = planted("bernoulli", (40, 30, 20, 30), rank=5, scale=0.05)
    model = ts.StreamingCP(5, "bernoulli")
    for _ in range(30):
        model.update(ts.Events([[0, 0, 0]]))
    assert not feed(model, data[..., :5]).to_state()["solver"]
    assert match(truth.factors[:-1], feed(model, data[..., 5:]).result().factors) > 0.95
