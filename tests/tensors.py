"""Slow, obvious versions of what the tracked models compute."""

import numpy as np

import thinstream as ts


def summed(coords, values=1.0, shape=None):
    out = np.zeros(shape or tuple(coords.max(axis=0) + 1))
    np.add.at(out, tuple(coords.T), values)
    return out


def unfolded(tensor, mode):
    return np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], -1)


def projected(tensor, factors, skip=None):
    for mode, factor in enumerate(factors):
        if mode != skip:
            tensor = np.moveaxis(np.tensordot(factor.T, tensor, (1, mode)), 0, mode)
    return tensor


def hosvd(tensor, ranks):
    vectors = [np.linalg.svd(unfolded(tensor, m), full_matrices=False).U for m in range(len(ranks))]
    return [left[:, :rank] for left, rank in zip(vectors, ranks, strict=True)]


def least_error(tensor, ranks):
    """The relative error of the truncated SVD, or of HOOI from the HOSVD."""
    factors = hosvd(tensor, ranks)
    for mode in [*range(len(ranks))] * (20 if len(ranks) > 2 else 0):
        left = np.linalg.svd(unfolded(projected(tensor, factors, mode), mode), False).U
        factors[mode] = left[:, : ranks[mode]]
    fitted = projected(projected(tensor, factors), [factor.T for factor in factors])
    return np.linalg.norm(tensor - fitted) / (np.linalg.norm(tensor) or 1)


def true_error(model, tensor):
    scale = np.abs(tensor).max() or 1
    missed = np.linalg.norm((model.result().to_dense() - tensor) / scale)
    return missed / (np.linalg.norm(tensor / scale) or 1)


def assert_tracks(model, tensor):
    """The model is near the best, and `error` and `predict` describe it."""
    assert model.shape == tensor.shape
    error, scale = true_error(model, tensor), np.abs(tensor).max() or 1
    assert error <= 1.02 * least_error(tensor / scale, model.ranks) + 1e-6
    assert error - 1e-12 <= model.error <= error * (1 + 1e-9 * model.error_is_exact) + 1e-6 or (
        not model.error_is_exact and error <= model.error <= 1.02 * error + 1e-6
    )
    cells = np.argwhere(np.ones(tensor.shape))[:: max(1, tensor.size // 200)]
    expected = model.result().to_dense()[tuple(cells.T)]
    np.testing.assert_allclose(model.predict(cells) / scale, expected / scale, atol=1e-9)


def drifting(rng, count, shape):
    """Events from groups that rise and fade."""
    group = (np.arange(count) * 8 // count + rng.integers(0, 4, count)) % 11
    homes = rng.integers(0, 1000, (11, len(shape)))
    return (homes[group] + rng.zipf(1.7, (count, len(shape))) % 1000) % shape


def model_of(ranks, rule, **options):
    if len(ranks) == 2:
        return ts.StreamingSVD(ranks[0], rule=rule, **options)
    return ts.StreamingTucker(ranks, rule=rule, **options)


def dense(model, shape):
    return model.predict(np.argwhere(np.ones(shape))).reshape(shape)
