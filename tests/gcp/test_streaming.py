"""How StreamingCP treats its input, its state and its readers."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import thinstream as ts

RELEASED = Path(__file__).with_name("released")
SOLVERS = {
    "counts": {"loss": "poisson"},
    "least-squares": {"loss": "gaussian"},
    "nonnegative": {"loss": "gaussian", "nonnegative": True},
    "sparse-least-squares": {"loss": "gaussian", "shape": (9000, 10, 8)},
    "multiplicative": {"loss": "negative-binomial"},
    "default adam": {"loss": "huber"},
    "adam": {"loss": "poisson", "solver": ts.Adam(steps=3, window=4, temporal=ts.Adam(steps=5))},
}


@pytest.fixture(params=SOLVERS)
def new(request):
    return lambda **options: ts.StreamingCP(3, **{"warmup": 4} | SOLVERS[request.param] | options)


@pytest.fixture
def counts(planted):
    return planted("poisson", (12, 10, 8, 10))[0]


def assert_equal(a, b):
    (wa, fa), (wb, fb) = a.result(), b.result()
    for x, y in zip((wa, *fa), (wb, *fb), strict=True):
        assert np.isfinite(x).all()
        np.testing.assert_array_equal(x, y)


def test_saving_and_reading_at_every_slice_changes_nothing(new, planted, tmp_path, rng):
    first, second = (planted("poisson", (12, 10, 8, 16), scale=3, seed=k)[0] for k in (0, 5))
    slices = [*np.moveaxis(first[:11], -1, 0), *np.moveaxis(second, -1, 0)]
    slices[2] = slices[9] = ts.Events([])
    unbroken, resumed = new(), new()
    for t, x in enumerate(slices):
        mask = rng.random(x.shape) < 0.1 if t % 7 == 0 else None
        unbroken.update(x, mask)
        resumed.update(x, mask)
        resumed.predict([[0, 0, 0]])
        ts.save(resumed, tmp_path / "model.thin")
        resumed = ts.load(tmp_path / "model.thin")
    assert_equal(resumed, unbroken)


def test_copies_and_pickles_continue_alike(new, counts, feed):
    model = feed(new(), counts[..., :6])
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    feed(model, counts[..., 6:])
    for twin in twins:
        assert_equal(feed(twin, counts[..., 6:]), model)


def test_an_own_loss_is_given_again_after_loading(counts, feed, tmp_path):
    loss = ts.Loss(lambda x, m: (m - x) ** 2, lambda x, m: 2 * (m - x))
    model = feed(ts.StreamingCP(3, loss, warmup=4), counts[..., :6])
    ts.save(model, tmp_path / "model.thin")
    loaded = ts.load(tmp_path / "model.thin")
    assert_equal(loaded, model)
    with pytest.raises(ts.InputError, match=r"set model\.loss"):
        loaded.update(counts[..., 6])
    loaded.loss, twin = loss, copy.deepcopy(model)
    assert_equal(feed(loaded, counts[..., 6:]), feed(model, counts[..., 6:]))
    assert_equal(feed(twin, counts[..., 6:]), model)


def test_every_form_of_a_slice_gives_one_model(counts):
    def as_events(x):
        cells = np.repeat(np.argwhere(x), x[x != 0].astype(int), axis=0)
        return ts.Events(cells)

    forms = (np.asfortranarray, scipy.sparse.coo_array, as_events, lambda x: x.astype(np.uint8))
    models = [ts.StreamingCP(3, warmup=4, shape=(12, 10, 8)) for _ in forms]
    for x in np.moveaxis(counts, -1, 0):
        for model, form in zip(models, forms, strict=True):
            model.update(form(x))
    for model in models[1:]:
        np.testing.assert_allclose(model.result().to_dense(), models[0].result().to_dense())


def test_the_callers_array_is_neither_written_nor_kept(new, counts, feed):
    model, buffer = new(), np.empty(counts.shape[:-1])
    for t in range(10):
        buffer[:] = counts[..., t]
        view = buffer.view()
        view.flags.writeable = False
        model.update(view)
    assert_equal(model, feed(new(), counts))


@pytest.mark.parametrize("sparse", [False, True])
def test_values_under_a_mask_change_nothing(new, sparse, counts, rng):
    mask = rng.random(counts.shape) < 0.2
    mask[..., 7] = True
    clean, dirty = new(), new()
    for t in range(10):
        x, hidden = counts[..., t], mask[..., t]
        spoiled = np.where(hidden, np.nan, x)
        if sparse:
            clean.update(scipy.sparse.coo_array(x), hidden)
            dirty.update(scipy.sparse.coo_array(spoiled), ts.Events(np.argwhere(hidden)))
        else:
            clean.update(x, hidden)
            dirty.update(np.ma.masked_invalid(spoiled))
    assert_equal(dirty, clean)
    assert not clean.result().factors[-1][7].any()


def test_result_predict_and_losses_describe_one_model(new, counts):
    model, loss = new(), new().loss
    for t in range(10):
        x = counts[..., t]
        model.update(x)
        weights, factors = result = model.result()
        assert len(factors[-1]) == len(model) == t + 1
        assert (np.diff(weights) <= 0).all()
        np.testing.assert_allclose(np.linalg.norm(factors[1], axis=0), 1)
        m = result.to_dense()
        np.testing.assert_allclose(model.predict(np.argwhere(x)), m[:12, ..., t][x != 0], atol=1e-9)
        seen = np.zeros(m.shape)
        seen[:12] = counts[..., : t + 1]
        m = np.maximum(m, 1e-10) if loss.nonnegative else m
        expected = loss.value(seen, m).sum(axis=(0, 1, 2)) / (seen**2).sum(axis=(0, 1, 2))
        assert model.local_loss(x) == pytest.approx(expected[-1])
    slices = list(np.moveaxis(counts, -1, 0))
    np.testing.assert_allclose(model.losses(slices[2:5], start=2), expected[2:5])
    assert model.global_loss(slices) == pytest.approx(expected.mean())
    assert model.predict([[1, 2, 3, 4], [1, 99, 3, 4]]) == pytest.approx([m[1, 2, 3, 4], 0])


def test_empty_slices_get_zero_rows_and_a_long_gap_harms_nothing(new, counts, feed):
    model = new(half_life=2)
    assert model.result().factors[-1].shape == (0, 3)
    model.update(ts.Events([]))
    feed(model, counts[..., :6])
    for _ in range(5000):
        model.update(ts.Events([]))
    model.update(np.zeros((12, 10, 8)))
    feed(model, counts[..., 6:])
    time = model.result().factors[-1]
    assert np.flatnonzero(time.any(axis=1)).tolist() == [*range(1, 7), *range(5008, 5012)]
    x = counts[..., -1]
    assert np.corrcoef(model.predict(np.argwhere(x >= 0)), x.ravel())[0, 1] > 0.7


def test_under_the_logit_a_slice_of_zeros_has_low_odds(feed, rng):
    data = rng.random((8, 7, 9)) < 0.2
    data[..., [0, 7]] = False
    model = ts.StreamingCP(1, "bernoulli-logit", warmup=4)
    assert feed(model, data[..., :1]).predict([[0, 0]]) < -3
    m = feed(model, data[..., 1:]).result().to_dense()
    assert np.median(m[..., 7]) < -3 < np.median(m[..., 8]) < 0


def test_new_ids_are_learned(new, planted):
    data, truth = planted("poisson", (12, 10, 8, 60), scale=5)
    model = new(half_life=5, solver=new().to_state()["adam"] and ts.Adam())
    for t in range(60):
        model.update(data[:9, :, :6, t] if t < 8 else data[..., t])
    late = np.argwhere(np.ones((3, 10, 8))) + np.array([9, 0, 0])
    assert np.corrcoef(model.predict(late), truth.to_dense()[9:, ..., -1].ravel())[0, 1] > 0.9


@pytest.mark.parametrize("slices", [3, 8], ids=["warming up", "running"])
def test_a_forgotten_id_is_empty_and_can_be_used_anew(new, slices, planted, feed):
    data, truth = planted("poisson", (12, 10, 8, 60), scale=5)
    model = new(half_life=5, warmup=7, solver=new().to_state()["adam"] and ts.Adam())
    feed(model, data[..., :slices])
    cells = np.argwhere(np.ones((12, 10, 8)))
    gone, before = cells[:, 1] == 4, model.predict(cells)
    model.forget(1, [4])
    after = model.predict(cells)
    assert np.abs(after[gone]).max() < 1e-3 * before.max()
    assert np.linalg.norm((after - before)[~gone]) < 0.1 * np.linalg.norm(before)
    assert np.flatnonzero(model.faded(1)).tolist() == [4]
    data[:, 4] = data[:, 7]
    feed(model, data[..., slices:])
    assert (
        np.corrcoef(model.predict(cells[gone]), truth.to_dense()[:, 7, :, -1].ravel())[0, 1] > 0.9
    )


@pytest.mark.parametrize("slices", [3, 8], ids=["warming up", "running"])
def test_a_model_recovers_from_forgetting_every_id(new, slices, counts, feed):
    model = feed(new(half_life=5), counts[..., :slices])
    model.forget(2, range(8))
    assert np.abs(model.result().to_dense()).max() < 1e-9
    found = feed(model, np.tile(counts, 4)).result().to_dense()[:12, ..., -1]
    assert np.corrcoef(found.ravel(), counts[..., -1].ravel())[0, 1] > 0.7


def test_ids_fade_after_ten_half_lives():
    model = ts.StreamingCP(1, half_life=2, shape=(40, 1))
    for t in range(30):
        model.update(ts.Events([[t, 0]]))
    assert np.flatnonzero(~copy.deepcopy(model).faded(0)).tolist() == list(range(10, 30))
    with pytest.raises(ts.InputError, match="mode 0 has no id 40"):
        model.forget(0, [40])


def test_an_odd_slice_has_the_highest_misfit(planted, feed):
    data, _ = planted("poisson", scale=3)
    data[..., 20], data[..., 25] = data[::-1, ..., 20], 0
    numbers, misfits = copy.deepcopy(feed(ts.StreamingCP(3, warmup=10), data)).misfits()
    assert numbers.tolist() == [*range(10, 25), *range(26, 40)]
    assert numbers[misfits.argmax()] == 20


def test_an_event_in_a_row_long_silent_has_a_finite_loss(counts, feed):
    counts[0] = 0
    model = feed(ts.StreamingCP(3, half_life=1), np.tile(counts, 150))
    assert model.predict([[0, 0, 0]]) > 1e-12
    model.update(event := ts.Events([[0, 0, 0]]))
    assert model.local_loss(event) < 20


@pytest.mark.parametrize("scale", [1e-40, 1e40])
@pytest.mark.parametrize("loss", ["poisson", "gaussian", "gamma", "rayleigh", "beta"])
def test_the_datas_unit_does_not_matter(loss, scale, planted, feed):
    data, _ = planted("gamma", (12, 10, 8, 14))
    plain, scaled = (
        feed(ts.StreamingCP(3, loss), data * s).result().to_dense() for s in (1, scale)
    )
    assert np.linalg.norm(scaled / scale - plain) < 0.03 * np.linalg.norm(plain)


@pytest.mark.parametrize("shape", [(1,), (5,), (1, 1), (4, 3, 2, 2, 2)])
def test_data_of_lower_rank_than_asked(new, shape, rng):
    model = new(shape=None, half_life=1)
    x = ts.CP(np.ones(1), [rng.uniform(1, 2, (n, 1)) for n in shape]).to_dense()
    for _ in range(25):
        model.update(x)
    np.testing.assert_allclose(model.result().to_dense()[..., -1], x, rtol=0.15)


def test_modes_that_outgrow_the_solver(counts, feed):
    model = feed(ts.StreamingCP(3, "gaussian", warmup=4), counts)
    cells = np.argwhere(counts)
    before = model.predict(cells)
    model.update(ts.Events([[10**6, 0, 0]], 0.001))
    assert model.to_state()["solver"]["kind"] == "sparse-least-squares"
    np.testing.assert_allclose(model.predict(cells), before, atol=0.01 * before.max())


def test_a_vast_shape_overflows_nothing(rng):
    model, coords = ts.StreamingCP(2, warmup=2), rng.integers(10**5, size=(30, 5))
    for _ in range(4):
        model.update(ts.Events(coords))
    assert 0 < model.local_loss(ts.Events(coords)) < 30


def test_max_rows_caps_the_memory(new, counts, feed):
    whole, capped = feed(new(), counts), feed(new(max_rows=3), counts)
    cells = [[1, 2, 3, 7], [1, 2, 3, 9]]
    np.testing.assert_allclose(capped.predict(cells), whole.predict(cells))
    assert (len(capped), len(capped.result().factors[-1])) == (10, 3)
    with pytest.raises(ts.InputError, match="3 slices from number 7"):
        capped.predict([[1, 2, 3, 6]])
    for _ in range(1000):
        capped.update(ts.Events([]))
    assert capped._time._buffer.shape[0] <= 16


def test_a_static_fit_starts_a_stream(new, counts, feed):
    init = ts.static_gcp(counts[..., :6], 3, new().loss)
    model = new(init=init)
    np.testing.assert_allclose(model.result().to_dense()[:12], init.to_dense(), atol=1e-9)
    found = feed(model, counts[..., 6:]).result().to_dense()[:12]
    assert np.corrcoef(found.ravel(), counts.ravel())[0, 1] > 0.85


def test_float32_stays_and_the_global_random_state_is_untouched(counts, feed):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    model = feed(ts.StreamingCP(3, warmup=4), counts.astype(np.float32))
    assert model.result().factors[0].dtype == model.predict([[0, 0, 0]]).dtype == np.float32
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_dense_odds_grow_forget_and_resume(planted, feed):
    data, truth = planted("bernoulli", (12, 10, 8, 60))
    model = feed(ts.StreamingCP(3, "bernoulli", half_life=10), data[:9, ..., :25])
    model.forget(1, [2])
    assert not model.predict([[0, 2, 0]])
    twin = copy.deepcopy(feed(model, data[..., 25:30]))
    assert_equal(feed(model, data[..., 30:]), feed(twin, data[..., 30:]))
    found, odds = model.result().to_dense()[..., -9:], truth.to_dense()[..., -9:]
    for part in (np.s_[9:], np.s_[:, 2]):
        assert np.abs(1 / (1 + found[part]) - 1 / (1 + odds[part])).mean() < 0.06
    model.update(ts.Events([[10**5, 0, 0]]))
    assert model.to_state()["solver"]["kind"] == "counts"


def test_events_without_values_are_presence_under_bernoulli():
    once, twice = ts.StreamingCP(1, "bernoulli"), ts.StreamingCP(1, "bernoulli")
    once.update(ts.Events([[0, 1], [2, 2]]))
    twice.update(ts.Events([[0, 1], [2, 2], [0, 1]]))
    assert_equal(once, twice)


LOG = ts.Loss(lambda x, m: (np.log1p(x) - m) ** 2, lambda x, m: 2 * (m - np.log1p(x)))


@pytest.mark.parametrize("slices", [2, 6])
@pytest.mark.parametrize(
    ("loss", "bad", "mask", "message"),
    [
        ("poisson", ts.Events([[50, 1]], -1), None, r"cell \(50, 1\) is -1, but the poisson loss"),
        ("bernoulli", np.full((3, 3), 2), None, r"cell \(0, 0\) is 2, but the bernoulli loss"),
        ("bernoulli", ts.Events([[1, 1], [1, 1]], 1), None, r"cell \(1, 1\) is 2"),
        ("gamma", np.eye(3), None, "some cells are 0, but the gamma loss"),
        ("gaussian", [[1, np.nan]], None, r"cell \(0, 1\) is NaN"),
        ("gaussian", ts.Events([[0, 0]], np.inf), None, "infinite"),
        ("gaussian", [[1e200]], None, r"1e\+200"),
        ("gaussian", [[1e-200]], None, "rescale"),
        ("gaussian", [["a"]], None, "real numbers"),
        (LOG, [[1, -3]], None, r"cell \(0, 1\) is -3, but the custom loss"),
        ("poisson", ts.Events([[0, -1]]), None, "negative id"),
        ("poisson", ts.Events([[0, 2**63 - 1]]), None, "number the ids from 0"),
        ("poisson", np.ones((3, 3, 3)), None, "order 3, but this model's slices have order 2"),
        ("poisson", ts.Events([[0]]), None, "order 1"),
        ("poisson", np.ones((3, 3)), np.ones((3, 3)), "mask must be boolean"),
        ("poisson", np.ones((3, 3)), np.ones((3, 4), bool), r"mask has shape \(3, 4\)"),
        ("poisson", np.ones((3, 3)), ts.Events([[5, 0]]), "mask reaches"),
    ],
)
def test_a_bad_slice_is_refused_by_name(loss, bad, mask, message, slices, feed):
    model, twin = (feed(ts.StreamingCP(2, loss, warmup=4), np.ones((3, 3, slices))) for _ in "ab")
    with pytest.raises(ts.InputError, match=message):
        model.update(bad, mask)
    assert_equal(feed(model, np.ones((3, 3, 3))), feed(twin, np.ones((3, 3, 3))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ts.StreamingCP(0), "rank"),
        (lambda: ts.StreamingCP(2, half_life=0), "half_life"),
        (lambda: ts.StreamingCP(2, shape=5), "shape"),
        (lambda: ts.StreamingCP(2, solver="adam"), "solver"),
        (lambda: ts.StreamingCP(2, init=(None, [np.ones((3, 4))] * 3)), "2 columns"),
        (lambda: ts.StreamingCP(2, init=(None, [-np.ones((3, 2))] * 3)), "negative"),
        (lambda: ts.Adam(sampling="strata"), "uniform, stratified"),
        (lambda: ts.Adam(rate=-1), "rate"),
        (lambda: ts.Adam(samples=(1, 2, 3)), "samples"),
        (lambda: ts.Adam(window_decay=2), "window_decay"),
        (lambda: ts.static_gcp(np.ones(4), 1), "at least 2"),
        (
            lambda: ts.cp_als(np.ones((4, 4)), 1, init=(None, [np.ones((3, 1))] * 2)),
            "init has shape",
        ),
    ],
)
def test_a_bad_setting_is_refused_by_name(build, message):
    with pytest.raises(ts.InputError, match=message):
        build()


def test_a_state_whose_arrays_do_not_fit_is_refused(counts, feed):
    state = feed(ts.StreamingCP(3, warmup=4), counts).to_state()
    state["solver"]["shape"] = (12, 10, 9)
    with pytest.raises(ts.InputError, match="saved array"):
        ts.StreamingCP.from_state(state)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.thin")), ids=lambda path: path.stem)
def test_each_solver_of_the_first_release_opens_and_goes_on(path):
    model, expected = ts.load(path), np.load(RELEASED / "expected.npz")[path.stem]
    np.testing.assert_allclose(model.result().to_dense(), expected, atol=1e-9)
    model.update(np.ones((5, 4)))
    assert model.result().to_dense()[..., -1].sum() > 10


def test_a_thin_stream_is_fitted_again_and_resumes_on_the_way(feed, rng):
    truth = ts.CP(np.ones(24), [rng.dirichlet(np.full(n, 0.3), 24).T for n in (20, 30, 20)])
    rates = (truth._replace(weights=rng.gamma(2, 9, 24)).to_dense() for _ in range(70))
    slices = [rng.poisson(m) for m in rates]
    model = feed(ts.StreamingCP(24), np.stack(slices[:40], axis=-1))
    assert len(model.to_state()["early"]) == 40
    twin = copy.deepcopy(model)
    for x in slices[40:]:
        model.update(x), twin.update(x)
    assert not model.to_state()["early"]
    assert_equal(twin, model)
    static = ts.StreamingCP(24, init=ts.static_gcp(np.stack(slices, axis=-1), 24))
    assert model.global_loss(slices) < 1.01 * static.global_loss(slices)


@pytest.mark.parametrize("loss", ["poisson", "gaussian"])
def test_reads_of_a_few_cells_in_long_modes(loss, rng):
    model = ts.StreamingCP(3, loss, warmup=2, shape=(9000, 6))
    slices = [ts.Events(rng.integers((9000, 6), size=(40, 2))) for _ in range(4)]
    for x in slices:
        model.update(x)
    fixed, hidden = ts.StreamingCP(3, loss, init=model.result()), ts.Events(slices[0].coords[:5])
    np.testing.assert_allclose(model.predict(x.coords), fixed.predict(x.coords), atol=1e-12)
    assert model.local_loss(x, hidden) == pytest.approx(fixed.local_loss(x, hidden))
