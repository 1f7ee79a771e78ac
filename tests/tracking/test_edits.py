"""Windows, edits and merges against dense recomputation."""

import numpy as np
import pytest
from scipy import sparse
from tensors import assert_tracks, drifting, summed, true_error, unfolded

import thinstream as ts


@pytest.mark.parametrize("batch", [1, 40, 600])
@pytest.mark.parametrize("setting", ["window", "window_events"])
def test_a_window_equals_a_recompute(rng, batch, setting):
    coords, values = drifting(rng, 1200, (40, 30)), rng.lognormal(0, 2, 1200)
    times = np.arange(1200) + rng.integers(-250, 1, 1200) * (rng.random(1200) < 0.2)
    model = ts.StreamingSVD(4, **{setting: 200})
    for end in range(batch, 1201, batch):
        part = slice(end - batch, end)
        model.update(ts.Events(coords[part], values[part], times[part]))
        if end % 120 == 0:
            keys = times[:end] if setting == "window" else np.arange(end)
            assert_tracks(model, summed(coords[:end], values[:end] * (keys > keys.max() - 200)))


def test_a_huge_value_leaves_no_trace_in_a_window():
    model = ts.StreamingSVD(1, window_events=2)
    for value in (1e18, 0.1, 0.2):
        model.update(ts.Events([[0, 0]], value))
    assert model.result().s == pytest.approx([0.3], rel=1e-12)


def test_time_alone_empties_a_window():
    model = ts.StreamingSVD(2, window=10).update(ts.Events([[0, 0], [0, 0]], [0.1, 0.2], [0, 5]))
    assert_tracks(model.update(ts.Events([]), time=10), np.array([[0.2]]))
    assert_tracks(model.update(ts.Events([]), time=15), np.zeros((1, 1)))
    assert model.faded(0).all()


def test_a_window_refuses_past_its_budget_and_goes_on(rng):
    model, coords = ts.StreamingSVD(2, window=10, memory="1MB"), rng.integers(0, 9, (9000, 2))
    model.update(ts.Events(coords), time=0)
    with pytest.raises(ts.InputError, match="give more memory or a shorter window"):
        model.update(ts.Events(coords), time=1)
    assert_tracks(model, summed(coords))
    assert_tracks(model.update(ts.Events(coords[:500]), time=10), summed(coords[:500]))


@pytest.fixture(params=[(8, 7), (80, 70), (6, 5, 4)])
def tensor(request, rng):
    return rng.standard_normal(request.param)


@pytest.mark.parametrize("options", [{}, {"window": 100}])
def test_slices_are_appended_replaced_and_deleted(tensor, options, rng):
    model = ts.StreamingTucker((3,) * tensor.ndim, **options).update(tensor)
    for mode in range(tensor.ndim):
        new = rng.standard_normal(np.delete(tensor.shape, mode))
        assert model.append(mode, new) == tensor.shape[mode]
        assert_tracks(model, tensor := np.insert(tensor, tensor.shape[mode], new, mode))
        model.replace(mode, 1, sparse.coo_array(2 * new))
        np.moveaxis(tensor, mode, 0)[1] = 2 * new
        assert_tracks(model, tensor)
        model.delete(mode, [0, 2])
        np.moveaxis(tensor, mode, 0)[[0, 2]] = 0
        assert_tracks(model, tensor)
    if options:
        assert_tracks(model.update(ts.Events([]), time=1000), 0 * tensor)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda model: model.delete(0, 2), "mode 0 has no id 2"),
        (lambda model: model.replace(1, -1, [1, 2]), "mode 1 has no id -1"),
        (lambda model: model.replace(0, 0, [1, np.nan]), "NaN"),
        (lambda model: model.replace(0, 0, [1, 1], time=np.nan), "time"),
        (lambda model: model.append(2, [1, 2]), "mode"),
        (lambda model: model.append(0, np.ones((2, 2, 2))), "order 1, not 3"),
        (lambda model: model.set_rank(0), "rank"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(edit, named):
    model = ts.StreamingSVD(2).update(np.diag([2.0, 1]))
    with pytest.raises(ts.InputError, match=named):
        edit(model)
    assert_tracks(model, np.diag([2.0, 1]))


def test_projecting_is_least_squares_on_the_model(tensor, rng):
    model = ts.StreamingTucker((3,) * tensor.ndim).update(tensor)
    core, factors = model.result()
    for mode in range(tensor.ndim):
        others = [np.eye(3) if axis == mode else factor for axis, factor in enumerate(factors)]
        design = unfolded(ts.Tucker(core, others).to_dense(), mode)
        new = rng.standard_normal(tensor.shape)
        expected = np.linalg.lstsq(design.T, unfolded(new, mode).T)[0].T
        np.testing.assert_allclose(model.project(mode, new), expected, atol=1e-10)
        np.testing.assert_allclose(model.project(mode, new.take(1, mode)), expected[1], atol=1e-10)
    np.testing.assert_array_equal(model.result().core, core)


def test_the_rank_is_raised_and_lowered(tensor):
    model = ts.StreamingTucker((2,) * tensor.ndim).update(tensor)
    for rank in (12, 1, 3):
        assert_tracks(model.set_ranks((rank,) * tensor.ndim).update(0 * tensor), tensor)


@pytest.mark.parametrize("shape", [(40, 30), (15, 12, 9)])
@pytest.mark.parametrize(
    "options", [{}, {"half_life": 300}, {"window": 400}, {"window_events": 400}]
)
def test_shards_merge_to_the_single_fit(rng, shape, options):
    coords, times, owner = drifting(rng, 1000, shape), np.arange(1000), rng.integers(0, 4, 1000)
    shards = [ts.StreamingTucker((3,) * len(shape), **options) for _ in range(5)]
    for number, shard in enumerate(shards):
        shard.update(ts.Events(coords[owner == number], times=times[owner == number]))
    weights = 0.5 ** ((999 - times) / options.get("half_life", np.inf))
    weights *= times >= 600 if options and "half_life" not in options else 1
    assert_tracks(ts.StreamingTucker.merged(shards), summed(coords, weights))


@pytest.mark.parametrize("options", [{}, {"window": 9}])
def test_dense_shards_merge_under_new_ids(rng, options):
    block, left, right = rng.random((80, 70)), rng.random(80), rng.random(70)
    ids = [rng.permutation(80), None]
    one = ts.StreamingSVD(3, **options).update(block, time=0)
    two = ts.StreamingSVD(3, **options).update(ts.Outer(left, right), time=1)
    merged, total = ts.StreamingSVD.merged([one, two, one], [ids, ids, None]), block.copy()
    total[ids[0]] += block + np.outer(left, right)
    assert_tracks(merged, total)
    assert_tracks(one, block)


def test_the_error_of_merged_shards_counts_what_each_dropped(rng):
    coords = rng.integers(0, 200, (2, 40_000, 2))
    shards = [ts.StreamingSVD(3, memory="1MB").update(ts.Events(part)) for part in coords]
    merged = ts.StreamingSVD.merged(shards)
    error = true_error(merged, summed(coords.reshape(-1, 2)))
    assert error <= merged.error
    assert merged.error_estimate == pytest.approx(error, rel=0.06)


def test_shards_that_cannot_be_aligned_are_refused():
    with pytest.raises(ts.InputError, match="differ in half_life"):
        ts.StreamingSVD.merged([ts.StreamingSVD(half_life=1), ts.StreamingSVD()])
    with pytest.raises(ts.InputError, match="explicit times"):
        ts.StreamingSVD.merged([ts.StreamingSVD(half_life=1).update(np.eye(2))] * 2)
