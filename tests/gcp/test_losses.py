import numpy as np
import pytest
from scipy import stats

import thinstream as ts
from thinstream.gcp import evaluation, reading

NAMES = [
    *("gaussian", "poisson", "bernoulli", "bernoulli-logit", "gamma", "rayleigh"),
    *("beta", "beta:1.5", "beta:2.5", "negative-binomial", "negative-binomial:4"),
    *("huber", "huber:0.3"),
]


def points(loss, rng):
    x = rng.integers(0, 2, 200).astype(float) if loss.binary else rng.gamma(2, 1, 200)
    return x, rng.uniform(0.05, 5, 200) if loss.nonnegative else rng.normal(0, 3, 200)


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_matches_finite_differences(name, rng):
    loss = ts.Loss.named(name)
    x, m = points(loss, rng)
    slope = (loss.value(x, m + 1e-6) - loss.value(x, m - 1e-6)) / 2e-6
    np.testing.assert_allclose(loss.gradient(x, m), slope, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "log_likelihood"),
    [
        ("poisson", stats.poisson.logpmf),
        ("bernoulli", lambda x, m: stats.bernoulli.logpmf(x, m / (1 + m))),
        ("bernoulli-logit", lambda x, m: stats.bernoulli.logpmf(x, 1 / (1 + np.exp(-m)))),
        ("gamma", lambda x, m: stats.gamma.logpdf(x, 1, scale=m)),
        ("rayleigh", lambda x, m: stats.rayleigh.logpdf(x, scale=m * np.sqrt(2 / np.pi))),
        ("negative-binomial:4", lambda x, m: stats.nbinom.logpmf(x, 4, 1 / (1 + m))),
    ],
)
def test_the_value_is_a_negative_log_likelihood(name, log_likelihood, rng):
    loss = ts.Loss.named(name)
    x, m = points(loss, rng)
    x, other = np.ceil(x), m[::-1]
    expected = log_likelihood(x, other) - log_likelihood(x, m)
    np.testing.assert_allclose(loss.value(x, m) - loss.value(x, other), expected, atol=1e-8)


def test_the_logit_does_not_overflow():
    loss, m = ts.Loss.named("bernoulli-logit"), np.array([-1e4, 1e4])
    assert loss.value(np.ones(2), m).tolist() == [1e4, 0]
    assert loss.gradient(np.ones(2), m).tolist() == [-1, 0]


def test_names_as_people_type_them():
    assert ts.Loss.named(" Negative_Binomial:2").name == "negative-binomial:2.0"
    assert ts.Loss.named("Bernoulli odds").name == "bernoulli"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("poison", "unknown loss 'poison'.*gaussian, poisson, bernoulli.*huber"),
        ("poisson:2", "takes no parameter"),
        ("huber:wide", "must be a number"),
        ("huber:nan", "threshold"),
        ("beta:1", "poisson"),
        (3, "must be a ts.Loss"),
    ],
)
def test_a_bad_loss_is_refused(text, message):
    with pytest.raises(ts.InputError, match=message):
        ts.StreamingCP(2, text)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "bernoulli", "bernoulli-logit", "beta"])
@pytest.mark.parametrize("exact_cells", [10**6, 0])
def test_a_sparse_tensors_loss_is_the_sum_over_its_observed_cells(
    name, exact_cells, rng, monkeypatch
):
    monkeypatch.setattr(evaluation, "EXACT_CELLS", exact_cells)
    loss, factors = ts.Loss.named(name), [rng.gamma(1, 0.4, (n, 3)) for n in (20, 15, 10)]
    m = ts.CP(np.ones(3), factors).to_dense()
    data, mask = (rng.random(m.shape) < 0.1).astype(float), rng.random(m.shape) < 0.2
    x = reading.read(data, mask, loss).tensor.sparse()
    sampled = not exact_cells and name not in ("gaussian", "poisson")
    expected = pytest.approx(loss.value(data, m)[~mask].sum(), rel=1e-2 if sampled else 1e-10)
    assert evaluation.total_loss(loss, x, factors) == expected
