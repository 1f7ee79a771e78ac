"""What every model promises, whatever its mathematics."""

import copy
import pickle

import numpy as np
import pytest

import thinstream as ts
from thinstream import persistence

MATRIX, TENSOR = (7, 6), (7, 6, 5)
MODELS = {
    "svd": (lambda **more: ts.StreamingSVD(3, **more), MATRIX),
    "svd, decay": (lambda **more: ts.StreamingSVD(3, half_life=4, **more), MATRIX),
    "svd, window": (lambda **more: ts.StreamingSVD(3, window=5, **more), MATRIX),
    "svd, Brand": (lambda **more: ts.StreamingSVD(3, rule=ts.Brand(), **more), MATRIX),
    "svd, SparseBrand": (lambda **more: ts.StreamingSVD(3, rule=ts.SparseBrand(), **more), MATRIX),
    "svd, KochLubich": (lambda **more: ts.StreamingSVD(3, rule=ts.KochLubich(), **more), MATRIX),
    "tucker": (lambda **more: ts.StreamingTucker((3, 2, 2), **more), TENSOR),
    "tucker, Brand": (
        lambda **more: ts.StreamingTucker((3, 2, 2), rule=ts.Brand(), **more),
        TENSOR,
    ),
    "cp, Poisson": (lambda **more: ts.StreamingCP(3, "poisson", **more), MATRIX),
    "cp, Gaussian": (lambda **more: ts.StreamingCP(3, "gaussian", **more), MATRIX),
    "cp, Adam": (lambda **more: ts.StreamingCP(3, "poisson", solver=ts.Adam(), **more), MATRIX),
    "hosvd": (lambda **more: ts.StreamingHOSVD(0.3, **more), MATRIX),
}


@pytest.fixture(params=MODELS)
def case(request):
    return MODELS[request.param]


@pytest.fixture
def make(case):
    return case[0]


@pytest.fixture
def updates(case, rng):
    return list(rng.poisson(2 * rng.random(case[1]), (24, *case[1])).astype(float))


def fed(model, updates):
    for update in updates:
        model.update(update)
    return model


def state(model):
    """Everything that `save` would write."""
    arrays = {}
    content = persistence._flatten(model, "", arrays)
    return repr(content), {name: array.tobytes() for name, array in arrays.items()}


def dense(model):
    return model.result().to_dense()


def test_it_starts_empty_and_can_be_saved_so(make, updates, tmp_path):
    assert type(make()).__name__ in repr(make())
    ts.save(make(), tmp_path / "empty.thin")
    assert state(fed(ts.load(tmp_path / "empty.thin"), updates)) == state(fed(make(), updates))


def test_one_update_gives_a_finite_model_of_it(make, updates):
    fitted = dense(fed(make(), updates[:1])).reshape(updates[0].shape)
    assert np.linalg.norm(fitted - updates[0]) < np.linalg.norm(updates[0])


def test_zeros_alone_give_a_zero_model(make, updates):
    np.testing.assert_allclose(dense(fed(make(), [0 * updates[0]] * 3)), 0, atol=1e-8)


@pytest.mark.parametrize("stop", [1, 13])
def test_a_resumed_model_equals_an_unbroken_one(make, updates, stop, tmp_path):
    model = fed(make(), updates[:stop])
    before = state(model)
    ts.save(model, tmp_path / "model.thin")
    assert state(model) == before
    others = (
        ts.load(tmp_path / "model.thin"),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    )
    for other in others:
        assert state(fed(other, updates[stop:])) == state(fed(make(), updates))
    assert state(model) == before


def test_reading_changes_nothing(make, updates):
    model = make()
    for update in updates:
        model.update(update)
        dense(model), repr(model)
    np.testing.assert_array_equal(dense(model), dense(fed(make(), updates)))


def test_a_result_is_the_callers_own(make, updates):
    model = fed(make(), updates)
    before = dense(model)
    for part in model.result():
        for array in part if isinstance(part, list) else [part]:
            array[...] = 0
    np.testing.assert_array_equal(dense(model), before)


def test_input_is_neither_written_to_nor_kept(make, updates):
    model, buffer = make(), np.empty(updates[0].shape)
    for update in updates:
        buffer[...] = update
        view = buffer.view()
        view.flags.writeable = False
        model.update(view)
        np.testing.assert_array_equal(buffer, update)
    np.testing.assert_array_equal(dense(model), dense(fed(make(), updates)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, ">f8"])
def test_other_number_types_give_the_same_model(make, updates, dtype):
    large = [np.minimum(40 * update, 255) for update in updates]
    found = dense(fed(make(), [np.asfortranarray(update.astype(dtype)) for update in large]))
    np.testing.assert_allclose(found, dense(fed(make(), large)), rtol=1e-4, atol=1e-3)


def test_float32_stays_float32(make, updates):
    assert dense(fed(make(), np.array(updates, np.float32))).dtype == np.float32


def test_the_global_random_state_is_untouched(make, updates):
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    dense(fed(make(), updates))
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda good: np.where(good == good.max(), np.nan, good), "NaN"),
        (lambda good: np.where(good == good.max(), np.inf, good), "infinit"),
        (lambda good: good[np.newaxis], "order|shape"),
        (lambda good: good.astype(complex), "complex"),
        (lambda good: "text", "str|<U4"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(make, updates, spoil, named):
    model = fed(make(), updates[:15])
    before = state(model)
    with pytest.raises(ts.InputError, match=named):
        model.update(spoil(updates[15]))
    assert state(model) == before


def test_a_misspelt_option_is_named(make):
    with pytest.raises(TypeError, match="halflife"):
        make(halflife=3)


def test_a_failure_of_lapack_is_survived_or_changes_nothing(make, updates, monkeypatch):
    model, working, calls = make(), np.linalg.svd, []

    def failing_in_turn(*arguments, **options):
        calls.append(None)
        if len(calls) % 3 == 1:
            raise np.linalg.LinAlgError("SVD did not converge")
        return working(*arguments, **options)

    expected = dense(fed(make(), updates))
    monkeypatch.setattr(np.linalg, "svd", failing_in_turn)
    np.testing.assert_allclose(dense(fed(model, updates)), expected, atol=1e-6 * expected.max())
