import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks

import thinstream as ts
from thinstream.sklearn import StreamingPCA, StreamingTruncatedSVD

BOTH = pytest.mark.parametrize("kind", [StreamingPCA, StreamingTruncatedSVD])


def table(rng, count, width, fall=0.8):
    depth = min(width, 60)
    basis = np.linalg.qr(rng.standard_normal((width, depth))).Q.T
    return (rng.standard_normal((count, depth)) * fall ** np.arange(depth)) @ basis


def fed(model, rows, size):
    for start in range(0, rows.shape[0], size):
        model.partial_fit(rows[start : start + size])
    return model


def error(model, rows):
    return np.linalg.norm(rows - model.inverse_transform(model.transform(rows)))


def assert_same_axes(first, second, tolerance=1e-7):
    assert_allclose(np.abs(np.vecdot(first.components_, second.components_)), 1, atol=tolerance)
    assert_allclose(first.singular_values_, second.singular_values_, rtol=tolerance)


@estimator_checks.parametrize_with_checks(
    [StreamingPCA(), StreamingPCA(1, whiten=True, half_life=50), StreamingTruncatedSVD(1)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@BOTH
@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_data_frames_keep_their_names(kind):
    estimator_checks.check_dataframe_column_names_consistency(kind.__name__, kind(2))
    estimator_checks.check_set_output_transform_pandas(kind.__name__, kind(2))
    estimator_checks.check_transformer_get_feature_names_out_pandas(kind.__name__, kind(2))
    frame = pd.DataFrame({"a": [1, 2, 4], "b": [0.5, 3, 1]})
    assert_same_axes(fed(kind(2), frame, 1), kind(2).fit(frame.to_numpy()))


@pytest.mark.parametrize("shape", [(40, 9), (30, 80), (600, 250)])
@pytest.mark.parametrize("settings", [{"n_components": 4}, {"n_components": 4, "whiten": True}])
def test_is_a_drop_in(rng, shape, settings):
    rows = table(rng, *shape) + 3
    ours, theirs = StreamingPCA(**settings).fit(rows), IncrementalPCA(**settings).fit(rows)
    assert theirs.get_params().items() <= ours.get_params().items()
    for name in vars(theirs).keys() - theirs.get_params().keys():
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-9, err_msg=name)
    scores = theirs.transform(rows)
    assert_allclose(ours.transform(rows), scores, atol=1e-8)
    assert_allclose(ours.inverse_transform(scores), theirs.inverse_transform(scores))
    assert_allclose(ours.get_precision(), theirs.get_precision(), atol=1e-6)


@pytest.mark.parametrize("shape", [(200, 12), (50, 300)])
def test_the_svd_equals_truncated_svd(rng, shape):
    rows = sparse.random_array(shape, density=0.1, rng=rng, format="csr")
    ours, theirs = StreamingTruncatedSVD(3).fit(rows), TruncatedSVD(3, algorithm="arpack").fit(rows)
    for name in (
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ):
        assert_allclose(getattr(ours, name), getattr(theirs, name), atol=1e-8)
    assert_allclose(ours.transform(rows), theirs.transform(rows), atol=1e-8)


@pytest.mark.parametrize("fall", [1.0, 0.9, 0.2])
@pytest.mark.parametrize("size", [1, 15, 200])
def test_error_is_no_higher_than_incremental_pca(rng, fall, size):
    rows = table(rng, 410, 90, fall)
    ours, theirs = (
        fed(kind(10).partial_fit(rows[:10]), rows[10:], size)
        for kind in (StreamingPCA, IncrementalPCA)
    )
    assert error(ours, rows) <= error(theirs, rows) * (1 + 1e-6)
    unexplained = (1 - ours.explained_variance_ratio_.sum()) * rows.var(axis=0).sum() * len(rows)
    assert error(ours, rows) ** 2 <= unexplained + 1e-11


def test_a_long_text_is_indexed_nearly_as_well_as_can_be(rng):
    words = rng.zipf(1.3, (1500, 20)) % 2000
    entries = np.ones(words.size), (np.arange(words.size) // 20, words.ravel())
    rows = sparse.csr_array(entries, shape=(1500, 2000))
    model = fed(StreamingTruncatedSVD(30), rows, 750)
    best = TruncatedSVD(30, algorithm="arpack").fit(rows)
    assert error(model, rows) <= 1.002 * error(best, rows)
    assert_allclose(model.components_ @ model.components_.T, np.eye(30), atol=1e-10)


@BOTH
@pytest.mark.parametrize("width", [6, 80])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_small_starts_and_low_rank(rng, kind, width, form):
    rows = np.zeros((30, width))
    rows[:, :4] = rng.standard_normal((30, 2)) @ rng.standard_normal((2, 4))
    model = kind(5).partial_fit(form(rows[:0]))
    with pytest.raises(NotFittedError):
        model.transform(rows)
    for part in (rows[:1], rows[:0], rows[1:3], rows[3:]):
        model.partial_fit(form(part))
        assert_allclose(model.components_ @ model.components_.T, np.eye(5), atol=1e-10)
        assert np.isfinite(model.explained_variance_ratio_).all()
    assert model.n_samples_seen_ == 30
    assert error(model, rows) < 1e-10
    assert_allclose(model.singular_values_[2:], 0, atol=1e-12)


def test_constant_rows_have_no_variance():
    model = fed(StreamingPCA(2, whiten=True), np.full((9, 40), 0.1), 2)
    assert not model.explained_variance_ratio_.any()
    assert not model.transform(np.full((1, 40), 0.1)).any()


@BOTH
@pytest.mark.parametrize("width", [3, 50])
def test_a_steady_direction_keeps_its_sign(rng, kind, width):
    direction, model, seen = np.pad([1, -1, 0.3], (0, width - 3)), kind(2), []
    for _ in range(200):
        batch = rng.standard_normal((5, 1)) * direction + 0.05 * rng.standard_normal((5, width))
        seen.append(model.partial_fit(batch).components_[0] @ direction)
    assert abs(np.sign(seen).sum()) == 200


def test_components_that_change_places_keep_their_signs(rng):
    axes = np.array([[1, -1, 0, 0], [0, 0, 1, -1]]) / np.sqrt(2)
    model, signs, leaders = StreamingPCA(2), set(), set()
    for step in range(60):
        scaled = axes * [[2 + np.cos(step / 3)], [2]] * 1.2**step
        model.partial_fit(np.vstack([scaled, -scaled]) + 1e-4 * rng.standard_normal((4, 4)))
        overlaps = model.components_ @ axes.T
        signs.add(tuple(np.sign(overlaps.sum(axis=0))))
        leaders.add(np.abs(overlaps[0]).argmax())
    assert len(signs) == 1 and len(leaders) == 2


@BOTH
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.uint16])
def test_types_and_read_only_maps(rng, tmp_path, kind, dtype):
    np.save(tmp_path / "rows.npy", rng.integers(0, 256, (90, 40)).astype(dtype))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    model, exact = fed(kind(3), rows, 45), fed(kind(3), rows.astype(float), 45)
    assert_same_axes(model, exact, 1e-6)
    results = [model.components_, model.explained_variance_, model.mean_]
    results += [
        model.transform(sparse.csr_array(rows)),
        model.inverse_transform(model.transform(rows)),
    ]
    assert {each.dtype for each in results} == {np.dtype("f4" if dtype == np.float32 else "f8")}


def test_the_count_passes_2_to_the_31(rng):
    model = StreamingPCA(2).fit(rows := table(rng, 64, 5))
    for _ in range(26):
        model = StreamingPCA.merged([model, model])
    assert model.partial_fit(rows).n_samples_seen_ == 2**32 + 64
    assert_allclose(model.var_, rows.var(axis=0))


def peak_bytes(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@BOTH
def test_a_wide_sparse_batch_is_not_densified(rng, kind):
    rows = sparse.random_array((500, 130_107), density=1e-3, rng=rng, format="csr")
    kind(2).fit(rows[:9])  # compiles
    assert peak_bytes(lambda: kind(10).partial_fit(rows).partial_fit(rows).transform(rows)) < 120e6


@pytest.mark.parametrize("width", [24, 100])
def test_memory_does_not_grow_with_the_rows(rng, width):
    rows = table(rng, 30_000, width)
    StreamingPCA(5).fit(rows[:9])
    for job in (StreamingPCA(5).fit, lambda part: fed(StreamingPCA(5), part, 100)):
        assert peak_bytes(lambda: job(rows)) < 1.2 * peak_bytes(lambda: job(rows[:6000]))  # noqa: B023


@pytest.mark.parametrize("shape", [(300, 20), (120, 500), (700, 300)])
def test_sparse_dense_and_shifted_data_agree(rng, shape):
    rows = (rng.random(shape) < 0.05) * rng.integers(1, 9, shape) * 0.99 ** np.arange(shape[1])
    rows[:, :2] = rng.integers(0, 4, (shape[0], 2))
    shifted = rows + np.pad([1e9, -1e12], (0, shape[1] - 2))
    plain = fed(StreamingPCA(4), rows, 250)
    for form in (shifted, sparse.csr_array(rows), sparse.csc_matrix(shifted)):
        model = fed(StreamingPCA(4), form, 250)
        assert_same_axes(model, plain, 1e-5)
        assert_allclose(model.var_, rows.var(axis=0), rtol=1e-9)
        assert_allclose(model.transform(form), plain.transform(rows), atol=2e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_explained_variance_never_sums_above_1(rng, dtype):
    for _ in range(30):
        rows = (table(rng, 40, 6) + 1e4).astype(dtype)
        assert 0.9999 < fed(StreamingPCA(6), rows, 7).explained_variance_ratio_.sum() <= 1


@pytest.mark.parametrize(("count", "width", "size"), [(200, 12, 7), (40, 90, 40), (3000, 40, 3000)])
def test_columns_of_very_different_scales(rng, count, width, size):
    rows = rng.standard_normal((count, width)) * np.pad(
        [1e11, 1e5], (0, width - 2), constant_values=1
    )
    model = fed(StreamingPCA(6), rows, size)
    assert_same_axes(model, PCA(6, svd_solver="full").fit(rows), 1e-5)
    assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-10)


@pytest.mark.parametrize("size", [1, 70, 9000])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_forgetting_weighs_each_row(rng, size, form):
    count = 9000 if size > 1 else 40
    rows = table(rng, count, 10) * (rng.random((count, 10)) < 0.2)
    model = fed(StreamingPCA(3, half_life=900), form(rows), size)
    weights = 0.5 ** (np.arange(count)[::-1] / 900)
    assert_allclose(model.mean_, np.average(rows, 0, weights), atol=1e-12)
    values = np.linalg.eigvalsh(np.cov(rows.T, aweights=weights))[::-1]
    assert_allclose(model.explained_variance_, values[:3])


def test_the_faded_past_leaves_no_trace(rng):
    old, new = 1e12 * (table(rng, 50, 40) + 1), table(rng, 3000, 40)
    model = StreamingPCA(3, half_life=2).partial_fit(old).partial_fit(new)
    assert_same_axes(model, StreamingPCA(3, half_life=2).fit(new))


@BOTH
@pytest.mark.parametrize("width", [8, 60])
def test_refitting_reading_and_pickling_change_nothing(rng, kind, width):
    rows, before = table(rng, 300, width), pickle.dumps(np.random.get_state())  # noqa: NPY002
    straight, model = fed(kind(3), rows, 10), kind(3)
    for batch in np.split(rows, 30):
        model.partial_fit(batch).transform(batch)
        model = pickle.loads(pickle.dumps(model))
    assert_allclose(model.components_, straight.components_, atol=1e-10)
    assert_array_equal(model.fit(rows[:99, :5]).components_, kind(3).fit(rows[:99, :5]).components_)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


def test_lapack_failing_to_converge_is_survived(rng, monkeypatch):
    rows = rng.standard_normal((160, 200))
    expected, failures = StreamingPCA(130).fit(rows), []

    def fail(*args, **options):
        failures.append(args)
        raise np.linalg.LinAlgError("did not converge")

    for module, name in [(np.linalg, "eigh"), (np.linalg, "svd"), (scipy.linalg, "eigh")]:
        monkeypatch.setattr(module, name, fail)
    assert_same_axes(StreamingPCA(130).fit(rows), expected)
    assert len(failures) == 2


@pytest.mark.parametrize("width", [8, 60])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "-inf"), (1e200, "1e.200")])
def test_a_bad_value_is_named_and_changes_nothing(rng, width, form, value, word):
    model, bad = StreamingPCA(2).fit(table(rng, 50, width)), np.zeros((9, width))
    bad[4, 3], before = value, pickle.dumps(model)
    for call, rows in [(model.partial_fit, bad), (model.fit, bad[:, :5])]:
        with pytest.raises(ts.InputError, match=rf"X\[4, 3\] is {word}"):
            call(form(rows))
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "settings",
    [
        {"n_components": 0},
        {"n_components": 9},
        {"batch_size": 1.5},
        {"half_life": 0},
        {"whiten": 2},
    ],
)
def test_a_bad_setting_is_named(rng, settings):
    with pytest.raises(ts.InputError, match=next(iter(settings))):
        StreamingPCA(**settings).fit(table(rng, 20, 4))


@BOTH
def test_shards_with_different_means_merge_to_the_single_fit(rng, kind):
    parts = [table(rng, 30 + shift, 12) + shift for shift in (0, 5, 40)]
    models = [fed(kind(3), part, 4) for part in parts]
    merged, single = kind.merged(models), kind(3).fit(np.vstack(parts))
    assert_same_axes(merged, single)
    for name in ("mean_", "var_", "explained_variance_", "n_samples_seen_"):
        assert_allclose(getattr(merged, name), getattr(single, name))
    assert_same_axes(models[0], kind(3).fit(parts[0]))
