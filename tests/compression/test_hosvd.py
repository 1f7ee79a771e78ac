import numpy as np
import pytest
from sample_fields import norm, waves

import thinstream as ts
from thinstream.compression import hosvd
from thinstream.errors import InputError


def plain_st_hosvd_ranks(tensor, tol):
    allowed = (tol * np.linalg.norm(tensor)) ** 2 / tensor.ndim
    for mode in range(tensor.ndim):
        u, s, _ = np.linalg.svd(np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], -1), False)
        rank = next(r for r in range(1, s.size + 1) if (s[r:] ** 2).sum() <= allowed)
        tensor = np.moveaxis(np.tensordot(u[:, :rank].T, tensor, (1, mode)), 0, mode)
    return tensor.shape


def relative_error(tucker, tensor):
    for factor in tucker.factors:
        limit = 1e-5 if factor.dtype == np.float32 else 1e-11
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=limit)
    return float(norm(tucker.to_dense() - tensor) / (norm(tensor) or 1))


def fed(tensor, tol, **options):
    model = ts.StreamingHOSVD(tol, **options)
    for step in range(len(model), tensor.shape[-1]):
        model.update(tensor[..., step])
    return model


@pytest.mark.parametrize("shape", [(9,), (300, 4), (20, 25, 30), (6, 7, 8, 9)])
@pytest.mark.parametrize("tol", [1e-1, 1e-3, 1e-7, 1e-11])
def test_batch_matches_the_plain_algorithm(shape, tol):
    tensor = waves(shape, terms=50)
    tucker = ts.st_hosvd(tensor, tol)
    assert tucker.core.shape == plain_st_hosvd_ranks(tensor, tol)
    assert relative_error(tucker, tensor) <= tol


@pytest.mark.parametrize("misled", [False, True])
def test_a_float32_gram_matrix_is_checked(misled, monkeypatch):
    tensor, gram, calls = waves((70, 66, 80), terms=50, noise=1e-3), hosvd.gram, []

    def spy(tensor, mode, single=False):
        calls.append(single)
        return gram(tensor, mode, single) / (1000 if single and misled else 1)

    monkeypatch.setattr(hosvd, "gram", spy)
    tucker = ts.st_hosvd(tensor, 1e-2)
    assert calls[0] and tucker.core.shape == plain_st_hosvd_ranks(tensor, 1e-2)
    assert relative_error(tucker, tensor) <= 1e-2


def test_batch_by_ranks():
    tensor = waves((20, 25, 30), terms=2)  # of multilinear rank 4, 4, 4
    tucker = ts.st_hosvd(tensor, ranks=(4, 6, 99))
    assert tucker.core.shape == (4, 6, 30) and relative_error(tucker, tensor) < 1e-13


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "either"), ({"tol": 2}, "tol"), ({"tol": 1e-15}, "1e-12"), ({"ranks": (2,)}, "each of 2"),
     ({"ranks": (2, 0)}, "rank")],
)  # fmt: skip
def test_batch_refusals(options, cause):
    with pytest.raises(InputError, match=cause):
        ts.st_hosvd(np.ones((3, 3)), **options)


def test_an_svd_that_fails_to_converge_is_retried(monkeypatch):
    def fail(*_, **__):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "svd", fail)
    tensor = waves((300, 4))
    assert relative_error(ts.st_hosvd(tensor, 1e-8), tensor) <= 1e-8


@pytest.mark.parametrize("tol", [0.5, 1e-2, 1e-3, 1e-6, 1e-11])
@pytest.mark.parametrize("shape", [(80,), (3000, 40), (14, 3, 16, 70)])
def test_the_bound_holds_at_every_read(tol, shape):
    tensor, model = waves(shape, terms=40), ts.StreamingHOSVD(tol, memory=200_000)
    for step in range(shape[-1]):
        model.update(tensor[..., step])
        if step % 13 == 0 or step == shape[-1] - 1:
            true = relative_error(model.result(), tensor[..., : step + 1])
            assert true <= model.error <= min(tol, true + 0.15 * tol)


@pytest.mark.parametrize("start", [0, 1, 50])
def test_ranks_are_near_the_batch_ones(start):
    x = np.linspace(0, 1, 100)
    tensor = np.tanh(20 * (np.hypot(x[:, None, None] - 0.4, x[:, None] - 0.5) - 0.6 * x))
    model = fed(tensor, 1e-3, init=tensor[..., :start])
    assert relative_error(model.result(), tensor) <= 1e-3
    assert np.all(np.array(model.ranks) <= 1.1 * np.array(ts.st_hosvd(tensor, 1e-3).core.shape))


@pytest.mark.parametrize("decompose", [ts.st_hosvd, lambda x, tol: fed(x, tol).result()])
def test_types_and_scales(decompose):
    tensor = waves((12, 14, 70))
    assert decompose(tensor.astype("f4"), 1e-2).core.dtype == np.float32
    growing = tensor * np.logspace(-250, 250, 70)
    late = tensor * (np.arange(70) > 40) * 1e-200
    bytes_ = (100 + 40 * tensor).astype("u1")
    for data in (
        tensor.astype("f4") * 1e-30,
        growing,
        growing[..., ::-1],
        late,
        bytes_,
        0 * tensor,
    ):
        for tol in (1e-2, 1e-7):
            assert relative_error(decompose(data, tol), data) <= tol


def test_blocks_that_shrink_in_time_join_a_time_factor_of_high_rank(rng):
    slow = np.repeat(rng.standard_normal((30, 30, 50)), 8, axis=2)  # each block brings 4 directions
    model = fed(slow, 1e-2)
    assert model.ranks[-1] == 50 and relative_error(model.result(), slow) <= model.error <= 1e-2


def test_noise_under_the_tolerance_does_not_fill_memory():
    tensor = waves((16, 16, 1500), terms=2, noise=0.005)
    model = fed(tensor, 1e-2, memory=100_000)
    assert model.to_state()["absorbed"]["core"].nbytes < 100_000
    assert relative_error(model.result(), tensor) <= 1e-2


@pytest.mark.parametrize("stop", [0, 5, 32, 45])
def test_reading_refusing_and_resuming_change_nothing(stop, tmp_path):
    tensor = waves((24, 26, 80), noise=1e-3)
    model = fed(tensor[..., :stop], 1e-2)
    model.result().core[...] = 0
    for cause, value in {"NaN": np.nan, "infinity": np.inf}.items():
        with pytest.raises(InputError, match=cause):
            model.update(np.where(tensor[..., 0] > 0, value, 1))
    ts.save(model, tmp_path / "model.thin")
    model = ts.load(tmp_path / "model.thin")
    for step in range(stop, 80):
        model.update(tensor[..., step])
    with pytest.raises(InputError, match="shape"):
        model.update(np.ones(3))
    np.testing.assert_array_equal(model.result().core, fed(tensor, 1e-2).result().core)


@pytest.mark.parametrize("shape", [(900, 20, 20), (4, 400, 400)])
@pytest.mark.parametrize("noise", [0, 0.002, 0.1])
def test_long_modes_of_low_rank_fit_as_the_plain_algorithm_does(shape, noise, monkeypatch):
    tensor = waves(shape, terms=30, noise=noise)
    found = [ts.st_hosvd(tensor, 5e-3), ts.st_hosvd(tensor, ranks=(9, 9, 9))]
    monkeypatch.setattr(hosvd, "_worth_sketching", lambda *_: 0)
    assert found[0].core.shape == ts.st_hosvd(tensor, 5e-3).core.shape
    assert relative_error(found[0], tensor) <= 5e-3
    plain = relative_error(ts.st_hosvd(tensor, ranks=(9, 9, 9)), tensor)
    assert relative_error(found[1], tensor) <= 1.005 * plain


def test_the_repr_names_the_shape_and_the_tolerance():
    assert repr(fed(np.ones((2, 3, 4)), 0.01)) == (
        "<StreamingHOSVD: shape (2, 3, 4), error at most 0.01>"
    )
