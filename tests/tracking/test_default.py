"""The default rule against dense recomputation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, sparse
from tensors import assert_tracks, drifting, summed, true_error

import thinstream as ts
from thinstream.tracking.dense import pad

SHAPES = {(5, 5): (60, 50), (3, 3, 2): (20, 18, 9), (2, 2, 2, 2): (9, 8, 7, 6)}


def model_of(ranks, **options):
    if len(ranks) == 2:
        return ts.StreamingSVD(ranks[0], **options)
    return ts.StreamingTucker(ranks, **options)


@pytest.mark.parametrize("ranks", SHAPES)
@pytest.mark.parametrize("batch", [1, 50, 1500])
@pytest.mark.parametrize("half_life", [None, 300])
def test_it_stays_near_the_best_at_every_read(rng, ranks, batch, half_life):
    coords = drifting(rng, 1500 if batch == 1 else 4500, SHAPES[ranks])
    model = model_of(ranks, half_life=half_life)
    for end in range(batch, len(coords) + 1, batch):
        model.update(ts.Events(coords[end - batch : end]))
        if end % 750 == 0:
            weights = 0.5 ** (np.arange(end)[::-1] / (half_life or np.inf))
            assert_tracks(model, summed(coords[:end], weights))


@pytest.mark.parametrize("rank", [1, 10, 45])
def test_refresh_gives_the_singular_triplets(rng, rank):
    coords, values = rng.integers(0, 120, (3000, 2)), rng.standard_normal(3000)
    left, found, right = ts.StreamingSVD(rank).update(ts.Events(coords, values)).refresh().result()
    matrix = summed(coords, values)
    np.testing.assert_allclose(found, np.linalg.svdvals(matrix)[:rank], rtol=1e-5)
    np.testing.assert_allclose(left.T @ matrix @ right.T, np.diag(found), atol=1e-10)


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(("steps", "expected"), [([1] * 100, 100), ([10], 10)])
def test_a_pair_that_builds_up_slowly_enters(order, steps, expected):
    model = model_of((4,) * order).update(ts.Events([[i] * order for i in range(4)], [5, 4, 3, 2]))
    for step in steps:
        model.update(ts.Events([[4] * order], step))
    found = np.linalg.svdvals(model.result().to_dense().reshape(5, -1))
    np.testing.assert_allclose(found[:4], [expected, 5, 4, 3])


def test_many_pairs_that_rise_together_enter():
    model, matrix = ts.StreamingSVD(6), np.diag([*[30.0] * 6, *[0] * 6])
    model.update(matrix)
    for step in range(360):
        cell = 6 + step % 6
        matrix[cell, cell] += 1
        assert_tracks(model.update(ts.Events([[cell, cell]])), matrix)


def test_a_weak_block_whose_empty_cells_fill_enters(rng):
    blocks = [(rng.random((12, 12)) < 0.5) * (20 - 0.2 * number) for number in range(30)]
    matrix = linalg.block_diag(*blocks)
    model = ts.StreamingSVD(10).update(ts.Events(np.argwhere(matrix), matrix[matrix > 0]))
    holes = np.argwhere(blocks[-1] == 0) + 29 * 12
    for step in range(3000):
        matrix[tuple(cell := holes[step % len(holes)])] += 1
        model.update(ts.Events([cell]))
        if step % 100 == 0:
            assert_tracks(model, matrix)


def test_the_error_covers_the_rounding_of_float32_results(rng):
    for first, second in rng.standard_normal((40, 2, 6, 5)).astype(np.float32):
        model = ts.StreamingSVD(2).update(first).update(second / 16)
        total = first.astype(float) + second / 16
        fitted = ts.SVD(*(part.astype(float) for part in model.result())).to_dense()
        assert model.error >= np.linalg.norm(total - fitted) / np.linalg.norm(total)


def test_a_component_that_is_worn_away_leaves():
    matrix = np.diag([50.0, 40, 30, 29, 28])
    model = ts.StreamingSVD(3).update(matrix)
    for _ in range(50):
        matrix[0, 0] -= 1
        assert_tracks(model.update(ts.Events([[0, 0]], -1)), matrix)


@st.composite
def changes(draw, order):
    """A change of any kind, and the dense array that it adds."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind = draw(st.sampled_from(["events", "sparse", "dense", "outer"]))
    large = draw(st.booleans())  # past the size at which arrays are kept as cells
    shape = tuple(rng.integers(1, 6, order) + large * (70 if order == 2 else 16))
    scale = draw(st.sampled_from([0.01, 1, 100]))
    if kind == "outer":
        factors = [rng.standard_normal((size, 2)) * scale ** (1 / order) for size in shape]
        return ts.Outer(*factors), ts.CP(np.ones(2), factors).to_dense()
    if kind == "dense":
        return (array := rng.standard_normal(shape) * scale), array
    coords, values = rng.integers(0, shape, (8, order)), rng.integers(-2, 3, 8) * scale
    if kind == "sparse":
        return sparse.coo_array((values, coords.T), shape), summed(coords, values, shape)
    return ts.Events(coords, values), summed(coords, values)


@given(
    st.data(), st.sampled_from([2, 2, 3]), st.sampled_from([None, 3]), st.sampled_from([None, 4])
)
def test_any_mixture_of_updates_at_any_times(data, order, half_life, window):
    model, seen = model_of((2,) * order, half_life=half_life, window=window), []
    for change, array in data.draw(st.lists(changes(order), min_size=1, max_size=5)):
        seen.append((data.draw(st.integers(-3, 8)), array))
        model.update(change, time=seen[-1][0])
        now, shape = max(time for time, _ in seen), np.max([a.shape for _, a in seen], axis=0)
        total = sum(
            pad(array, shape) * 0.5 ** ((now - time) / (half_life or np.inf))
            for time, array in seen
            if now - time < (window or np.inf)
        )
        assert_tracks(model, total)


@pytest.mark.parametrize("ranks", [(4, 4), (4, 4, 4)])
def test_data_of_lower_rank_than_asked(rng, ranks):
    model = model_of(ranks)
    assert model.update(ts.Events([])).shape == (0,) * len(ranks)
    assert (model.error, model.now, model.result().to_dense().size) == (0, None, 0)
    factors = [rng.standard_normal((9, 2)) * [1, 1e-4] for _ in ranks]
    assert_tracks(model.update(ts.Outer(*factors)), ts.CP(np.ones(2), factors).to_dense())
    for factor in model._tucker().factors:
        np.testing.assert_allclose(factor.T @ factor, np.eye(4), atol=1e-10)


def test_factors_stay_orthonormal_under_updates_nearly_in_their_span(rng):
    model = ts.StreamingSVD(4).update(np.diag([4.0, 3, 2, 1]) * 100)
    coords = rng.integers(0, 5, (100_000, 2))
    values = rng.standard_normal(100_000) * np.where(coords.max(axis=1) == 4, 1e-9, 1)
    for start in range(0, 100_000, 50):
        model.update(ts.Events(coords[start : start + 50], values[start : start + 50]))
    left, _, right = model.result()
    np.testing.assert_allclose([left.T @ left, right @ right.T], [np.eye(4)] * 2, atol=1e-10)


@pytest.mark.parametrize("ranks", [(2, 2), (2, 2, 2)])
def test_a_steady_direction_keeps_its_sign(rng, ranks):
    model, signs = model_of(ranks, half_life=10), set()
    steady = ts.CP(np.ones(1), [np.array([[1], [-1], [0.3]])] * len(ranks)).to_dense()
    for _ in range(200):
        model.update(steady + 0.05 * rng.standard_normal(steady.shape))
        signs.add(tuple(np.sign(factor[0, 0]) for factor in model._tucker().factors))
    assert len(signs) == 1


@pytest.mark.parametrize("scale", [1e-250, 1e-30, 1e30, 1e190])
def test_the_scale_of_the_values_does_not_matter(rng, scale):
    coords = drifting(rng, 500, (30, 30))
    model = ts.StreamingSVD(3, half_life=100)
    for part in np.split(coords, 5):
        model.update(ts.Events(part, scale))
    assert_tracks(model, summed(coords, scale * 0.5 ** (np.arange(500)[::-1] / 100)))


def test_a_gap_of_many_half_lives_leaves_only_what_follows():
    model = ts.StreamingSVD(2, half_life=1).update(ts.Events([[0, 0], [1, 1]], [3, 2], [0, 0]))
    model.update(ts.Events([[0, 0], [2, 1], [1, 2]], [9, 5, 4], [1, 1e9, 1e9 - 1]))
    assert_tracks(model, np.array([[0, 0, 0], [0, 0, 2], [0, 5.0, 0]]))


def test_what_cancels_leaves_what_was_beneath_it():
    model = ts.StreamingSVD(1).update(ts.Events([[0, 0], [1, 1], [2, 2]], [1e40, 4e-9, 3e-9]))
    assert_tracks(model.update(ts.Events([[0, 0]], -1e40)), np.diag([0, 4e-9, 3e-9]))
    assert_tracks(model.update(np.diag([0, -4e-9, -3e-9])), np.zeros((3, 3)))


def test_huge_ids_take_no_memory_and_overflow_nothing():
    corners = np.array([[0, 0, 0, 0], [5e7, 5e7, 100, 5e4], [2**55, 7, 1, 2**40]], np.int64)
    model = ts.StreamingTucker((3,) * 4).update(ts.Events(corners, [3, 2**32, 2**31]))
    np.testing.assert_allclose(model.predict(corners), [3, 2**32, 2**31], atol=1e-3 * 2**12)
    assert model.nbytes < 100_000


@pytest.mark.parametrize("signed", [False, True])
def test_past_its_budget_the_error_is_a_bound_beside_an_estimate(rng, signed):
    coords = np.vstack([rng.integers(0, 200, (40_000, 2)), rng.integers(0, 6, (20_000, 2))])
    coords, values = rng.permutation(coords), rng.choice([-1, 1, 1] if signed else [1], 60_000)
    model = ts.StreamingSVD(3, memory="1MB")
    for part in np.split(np.arange(60_000), 20):
        assert model.update(ts.Events(coords[part], values[part])).nbytes <= 1e6
    error = true_error(model, summed(coords, values))
    assert not model.error_is_exact
    assert error <= model.error
    assert model.error_estimate == pytest.approx(error, rel=0.06)


def test_dense_updates_past_the_budget_keep_the_bound(rng):
    model, total = ts.StreamingSVD(3, memory="2MB"), 0
    signal = rng.standard_normal((400, 3)) @ rng.standard_normal((3, 400))
    for _ in range(4):
        total = total + (block := signal + rng.standard_normal((400, 400)))
        assert model.update(block).nbytes <= 2e6
    assert true_error(model, total) <= min(model.error, 0.3)


def test_memory_is_flat_when_ids_rotate_under_decay(rng):
    model, sizes = ts.StreamingSVD(3, half_life=200), []
    for start in range(0, 40_000, 100):
        model.update(ts.Events(start + rng.integers(0, 300, (100, 2))))
        sizes.append(model.nbytes)
    assert max(sizes[200:]) <= 1.3 * max(sizes[:100])
    assert model.faded(0)[:30_000].all()


def test_a_flood_drops_no_cell_that_matters_once_it_is_fitted(rng):
    model, coords = ts.StreamingSVD(2, half_life=1e7), rng.integers(0, 60, (5000, 2))
    model.update(ts.Events(coords, times=0)).update(ts.Events([[60, 60]], 1e7, 0))
    assert_tracks(model, summed(np.vstack([coords, [60, 60]]), [*[1] * 5000, 1e7]))


@pytest.mark.parametrize(
    ("events", "named"),
    [
        (ts.Events([[0, 1], [2, -1]]), r"coords\[1, 1\] is a negative id"),
        (ts.Events([[0, 1, 2]]), "order 3"),
        (ts.Events([[0, 2**56]]), "limit"),
        (ts.Events([[0, 1], [1, 1]], [1, np.nan]), r"values\[1\] is NaN"),
        (ts.Events([[0, 1]], 1e300), "limit"),
        (ts.Events([[0, 1]], times=np.inf), r"times\[0\] is infinite"),
    ],
)
@pytest.mark.parametrize("window", [None, 5])
def test_bad_events_are_refused_whole(events, named, window):
    model = ts.StreamingSVD(2, window=window).update(np.eye(2))
    with pytest.raises(ts.InputError, match=named):
        model.update(events)
    assert_tracks(model, np.eye(2))
    assert model.now == 1


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: ts.StreamingSVD(0), "rank"),
        (lambda: ts.StreamingSVD(half_life=-1), "half_life"),
        (lambda: ts.StreamingSVD(window=1, window_events=1), "not both"),
        (lambda: ts.StreamingSVD(memory="lots"), "memory"),
        (lambda: ts.StreamingSVD(memory="1kB"), "memory is too small"),
        (lambda: ts.StreamingSVD(rule="brand"), r"ts\.Brand\(\)"),
        (lambda: ts.StreamingTucker((5, 2, 2)), "5 is above 4, the product of the others"),
        (lambda: ts.StreamingTucker(4), "a number for each"),
        (lambda: ts.StreamingTucker((1000,) * 8), "memory is too small"),
    ],
)
def test_impossible_settings_are_named(make, named):
    with pytest.raises(ts.InputError, match=named):
        make()


def test_one_dominant_event_enters_a_small_tensor(rng):
    for order in (4, 5, 8) * 12:
        model = ts.StreamingTucker((1,) * order)
        model.update(ts.Events(rng.integers(0, 4, (6, order)), rng.integers(1, 4, 6)))
        cell = rng.integers(0, 4, (1, order))
        assert model.update(ts.Events(cell, 8)).predict(cell)[0] > 7


def test_a_small_tensor_escapes_a_poor_choice_of_components():
    model = ts.StreamingTucker((2, 2, 2))
    model.update(ts.Events([[0, 2, 2], [2, 1, 0], [3, 2, 1]], [3, 8, 5]))
    model.update(ts.Events([[3, 3, 0], [0, 0, 0], [2, 0, 3]], [8, 7, 7]))
    assert model.error == pytest.approx(np.sqrt(1 - 162 / 260), rel=0.02)


def test_a_window_counts_an_array_of_zeros_but_not_a_move_of_the_clock():
    model = ts.StreamingSVD(3, window_events=2)
    model.update(ts.Events([[0, 1], [1, 2]], [10, 20]), time=0).update(ts.Events([]), time=1)
    assert model.predict([[0, 1], [1, 2]]) == pytest.approx([10, 20])
    model.update(np.zeros((2, 3)), time=1)
    assert model.predict([[0, 1], [1, 2]]) == pytest.approx([0, 20], abs=1e-9)
