import numpy as np
import pytest

import thinstream as ts


def _draw(loss, m, rng):
    match loss.partition(":")[0]:
        case "gaussian" | "huber":
            return m + 0.1 * rng.standard_normal(m.shape)
        case "poisson":
            return rng.poisson(m).astype(float)
        case "bernoulli":
            return (rng.random(m.shape) < m / (1 + m)).astype(float)
        case "bernoulli-logit":
            return (rng.random(m.shape) < 1 / (1 + np.exp(-m))).astype(float)
        case "gamma" | "beta":
            return m * rng.gamma(8, 1 / 8, m.shape)
        case "rayleigh":
            return rng.rayleigh(m * np.sqrt(2 / np.pi))
        case "negative-binomial":
            return rng.negative_binomial(1, 1 / (1 + m)).astype(float)


@pytest.fixture
def planted():
    """(data, truth): a tensor drawn from a CP model under a loss's own distribution."""

    def build(loss, shape=(12, 10, 8, 40), rank=3, scale=1.0, seed=0):
        rng = np.random.default_rng(seed)
        if loss == "bernoulli-logit":
            factors = [rng.standard_normal((n, rank)) for n in shape]
        else:
            factors = [rng.gamma(0.6, 1.5, (n, rank)) + 0.01 for n in shape]
        truth = ts.CP(np.full(rank, scale), factors)
        return _draw(loss, truth.to_dense(), rng), truth

    return build


@pytest.fixture
def feed():
    """Update a model with each slice of a tensor whose last mode is time, and return it."""

    def run(model, tensor):
        for x in np.moveaxis(tensor, -1, 0):
            model.update(x)
        return model

    return run
