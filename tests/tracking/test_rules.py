"""What all three rules promise, through the public models."""

import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from tensors import dense, model_of

import thinstream as ts
from thinstream.algebra import CP
from thinstream.errors import InputError

RULES = [ts.Brand(), ts.Brand(3), ts.SparseBrand(), ts.KochLubich(), ts.KochLubich("classical")]
every_rule = pytest.mark.parametrize("rule", RULES, ids=repr)
every_order = pytest.mark.parametrize("ranks", [(3, 3), (3, 2, 2)], ids=str)


def factors_of(model):
    result = model.result()
    return [result.U, result.Vt.T] if len(result) == 3 else result.factors


def skewed(rng, count, order, size=200):
    return rng.zipf(1.5, (count, order)) % size


def assert_honest(model, truth):
    missed = np.linalg.norm(dense(model, truth.shape) - truth)
    assert missed < 1e-11 or missed <= model.error * float(np.linalg.norm(truth)) or not truth.any()
    for factor in factors_of(model):
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-10)


def scramble(rule, seed):
    """A random history of every kind of change, checked after each."""
    rng = np.random.default_rng(seed)
    ranks = [(1, 1), (2, 2), (4, 4), (2, 2, 2), (3, 1, 3), (2, 2, 1, 2)][seed % 6]
    order, half_life = len(ranks), rng.choice([None, 2.0, 30.0])
    shape, signed = tuple(rng.integers(1, 60 // order**2 + 2, order)), rng.random() < 0.5
    model, truth = model_of(ranks, rule, half_life=half_life), np.zeros(shape)
    model.update(truth, time=0)

    def draw(*size):
        values = rng.integers(1, 3, size) if seed % 5 < 2 else 10 ** rng.uniform(-3, 2, size)
        return values * (rng.choice([-1.0, 1.0], size) if signed else 1.0)

    for time in range(1, 25):
        truth *= 2 ** (-1 / half_life) if half_life else 1
        kind = rng.choice(6, p=[0.6, 0.08, 0.08, 0.08, 0.08, 0.08])
        coords, values = rng.zipf(1.6, (4, order)) % shape, draw(4)
        if kind == 0:
            model.update(ts.Events(coords, values, time))
        elif kind == 1:
            model.update(sparse.coo_array((values, tuple(coords.T)), shape), time=time)
        elif kind == 2:
            shard = model_of(ranks, rule, half_life=half_life).update(
                ts.Events(coords, values, time)
            )
            model = type(model).merged([model, shard])
        elif kind == 3:
            model.update(block := draw(*shape), time=time)
            truth += block
        elif kind == 4:
            model.update(ts.Outer(*(factors := [draw(size, 1) for size in shape])), time=time)
            truth += CP(np.ones(1), factors).to_dense()
        else:
            model.update(0 * truth, time=time).forget(0, coords[0, 0])
            truth[coords[0, 0]] = 0
        if kind < 3:
            np.add.at(truth, tuple(coords.T), values)
        assert_honest(model, truth)


@pytest.mark.parametrize("rule", [*RULES, ts.SparseBrand(c=1, group=2)], ids=repr)
@given(seed=st.integers(0, 10**6))
def test_error_is_a_bound_whatever_happens(rule, seed):
    scramble(rule, seed)


@every_rule
@every_order
def test_the_estimate_is_close_and_the_bound_finite_on_counts(rule, ranks, rng):
    coords = skewed(rng, 3000, len(ranks), 40)
    model, truth = (
        model_of(ranks, rule, half_life=900).update(ts.Events(coords)),
        np.zeros((40,) * len(ranks)),
    )
    np.add.at(truth, tuple(coords.T), 2 ** (-np.arange(3000)[::-1] / 900))
    error = np.linalg.norm(dense(model, truth.shape) - truth) / np.linalg.norm(truth)
    assert model.error_estimate == pytest.approx(error, rel=0.06)
    assert error <= model.error < math.inf and not model.error_is_exact and model.cells == 0


def test_the_bound_is_tight_where_it_can_be(rng):
    matrix = rng.normal(size=(80, 70))
    values = np.linalg.svd(matrix, compute_uv=False)
    best = np.linalg.norm(values[5:]) / np.linalg.norm(values)
    assert ts.StreamingSVD(5, rule=ts.Brand()).update(matrix).error == pytest.approx(best)
    # 400 scattered cells add as squares; the sum of their norms would be 20 times as much.
    model = ts.StreamingSVD(1, rule=ts.Brand()).update(ts.Events([[0, 0]], [1000]))
    model.update(ts.Events(np.arange(1, 401).repeat(2).reshape(-1, 2)))
    assert 20 / math.hypot(1000, 20) <= model.error < 0.022


@every_rule
@every_order
def test_small_starts_and_data_below_the_rank(rule, ranks):
    order, model = len(ranks), model_of(ranks, rule)
    assert model.update(ts.Events([])).error == model.error_estimate == model.norm == 0
    assert model.predict([[5] * order]) == 0 and model.result().to_dense().size == 0
    model.update(ts.Events([[1] * order], [0.0])).update(ts.Events([[2] * order], [1.0]))
    assert model.update(ts.Events([[2] * order], [-1.0])).error == 0
    truth = np.zeros((12,) * order)
    for ids in (range(9), range(9, 12), [3, 3]):
        coords = np.array([[number] + [11] * (order - 1) for number in ids])
        model.update(ts.Events(coords, coords[:, 0] + 1))
        np.add.at(truth, tuple(coords.T), coords[:, 0] + 1)
    np.testing.assert_allclose(model.result().to_dense(), truth, atol=1e-9)
    assert model.error < 1e-5 and model.error_estimate < 1e-9
    assert_honest(model, truth)


@every_rule
def test_huge_ids_take_no_memory(rule, rng):
    coords, values = skewed(rng, 200, 4, 9), rng.random(200)
    huge = np.sort(rng.choice(2**56, 9, replace=False))[coords]
    small, large = (
        model_of((2,) * 4, ts.SparseBrand(100) if hasattr(rule, "c") else rule).update(
            ts.Events(ids, values)
        )
        for ids in (coords, huge)
    )
    np.testing.assert_array_equal(large.predict(huge), small.predict(coords))
    assert large.nbytes == small.nbytes < 400_000 and large.shape == tuple(huge.max(axis=0) + 1)


@every_rule
def test_a_wide_sparse_batch_is_one_update(rule, rng):
    matrix = sparse.random_array((500, 130_107), density=5e-5, rng=rng)
    matrix = matrix + sparse.coo_array(([50.0, 30.0], ([1, 2], [7, 130_000])), matrix.shape)
    model = ts.StreamingSVD(2, rule=rule).update(matrix)
    np.testing.assert_allclose(model.result().s, sparse.linalg.svds(matrix, 2)[1][::-1])
    model.update(-matrix).update(matrix - matrix.tocoo())
    assert model.norm < 4


@pytest.mark.parametrize("rule", [ts.Brand(), ts.SparseBrand(), ts.KochLubich()], ids=repr)
@every_order
def test_factors_stay_orthonormal_near_the_span(rule, ranks, rng):
    order = len(ranks)
    coords = rng.integers(0, ranks, (100_000, order))
    values, strays = rng.normal(size=100_000), rng.random(100_000) < 0.05
    coords[strays, 0] += 3
    values[strays] *= 10 ** rng.uniform(-9, -3, strays.sum())
    model, truth = model_of(ranks, rule), np.zeros((6, *ranks[1:]))
    for part in np.split(np.arange(100_000), 20):
        model.update(ts.Events(coords[part], values[part]))
        np.add.at(truth, tuple(coords[part].T), values[part])
        assert_honest(model, truth)
    assert model.error < 1e-2


@every_rule
def test_signs_hold_while_the_directions_turn(rule, rng):
    model, before = ts.StreamingSVD(2, half_life=40, rule=rule), None
    cells, steady = np.argwhere(np.ones((3, 3))), np.array([1, -1, 0.3])
    for batch in range(600):
        turning = np.cross(steady, [math.cos(batch / 90), math.sin(batch / 90), 0])
        turning /= np.linalg.norm(turning)
        change = np.outer(steady, steady) + np.outer(turning, turning)
        change += 0.01 * rng.normal(size=(3, 3))
        if batch % 200:
            model.update(ts.Events(cells, change.ravel()), time=batch)
        else:
            model.update(change if batch else 50 * change, time=batch)
        now = np.vstack(factors_of(model))
        assert not batch or (np.vecdot(now, before, axis=0) > 1.8).all()
        before = now


@every_rule
@every_order
def test_resuming_and_batching_change_nothing(rule, ranks, rng, tmp_path):
    coords = skewed(rng, 6000, len(ranks))
    unbroken, resumed = (model_of(ranks, rule, half_life=40) for _ in range(2))
    unbroken.update(ts.Events(coords))
    for part in np.split(coords, [3, 300, 1500, 4500]):
        resumed.update(ts.Events(part)).result()
        ts.save(resumed, tmp_path / "model.thin")
        resumed = pickle.loads(pickle.dumps(ts.load(tmp_path / "model.thin")))
    np.testing.assert_array_equal(resumed.predict(coords), unbroken.predict(coords))
    assert (resumed.error, resumed.error_estimate) == (unbroken.error, unbroken.error_estimate)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [("slots", (0, 1), 99), ("slots", (0, 0), 7), ("modes", (0, 1), 4), ("rows", (0, 0), np.nan)],
)
def test_a_damaged_state_is_refused(name, place, value, rng):
    model = ts.StreamingSVD(3, rule=ts.Brand()).update(ts.Events(skewed(rng, 99, 2)))
    state = copy.deepcopy(model.to_state())
    state["tracker"][name][place] = value
    with pytest.raises(ValueError, match=r"disagree|finite"):
        ts.StreamingSVD.from_state(state)


@every_rule
def test_memory_is_flat_as_ids_rotate_and_keeps_to_its_budget(rule, rng):
    coords = skewed(rng, 24_000, 2, 30) + np.arange(24_000)[:, np.newaxis] // 2
    model = ts.StreamingSVD(3, half_life=20, rule=rule)
    sizes = [model.update(ts.Events(part)).nbytes for part in np.split(coords, 24)]
    assert max(sizes[12:]) < 1.3 * max(sizes[:12])
    star = np.column_stack([np.arange(3000), np.zeros(3000, int)])
    model = ts.StreamingSVD(3, rule=rule, memory="300kB").update(ts.Events(star))
    assert model.nbytes <= 300_000
    assert_honest(model, np.ones((3000, 1)))


def test_sparse_brand_holds_a_logarithmic_number_of_rows(rng):
    model = ts.StreamingSVD(2, rule=ts.SparseBrand()).update(ts.Events(skewed(rng, 5000, 2, 10**5)))
    for factor in factors_of(model):
        assert 55 < factor.any(axis=1).sum() <= 2 * math.ceil(5 * math.log(10**5))


@every_rule
@pytest.mark.parametrize("scale", [1e-190, 1e190])
def test_extreme_values_long_gaps_and_late_events(rule, scale):
    model = ts.StreamingSVD(3, half_life=1, rule=rule)
    model.update(ts.Events([[0, 0]], scale, 1.7e9)).update(np.full((2, 2), scale), time=1.7e9 + 1)
    np.testing.assert_allclose(dense(model, (2, 2)) / scale, [[1.5, 1], [1, 1]])
    model.update(ts.Events([[2, 2], [0, 1], [1, 1]], scale, [2e9, 2e9 - 1, 0]))
    expected = [[0, 0.5, 0], [0, 0, 0], [0, 0, 1]]
    np.testing.assert_allclose(dense(model, (3, 3)) / scale, expected, atol=1e-12)
    assert model.error < 1e-5 and model.norm == pytest.approx(scale * math.hypot(1, 0.5))


@every_rule
def test_a_long_gap_leaves_room_for_new_directions(rule):
    model = ts.StreamingSVD(2, half_life=1, rule=rule).update(np.diag([2.0, 1.0]), time=0)
    model.update(ts.Events([[5, 5], [6, 6]], [4, 3], 60)).update(ts.Events([[7, 7]], [9], 10**6))
    np.testing.assert_allclose(model.result().s, [9, 0], atol=1e-12)


@every_rule
def test_bad_input_changes_nothing(rule, rng):
    model = ts.StreamingSVD(3, rule=rule).update(ts.Events(skewed(rng, 99, 2)))
    before = pickle.dumps(model)
    for events, cause in [
        (ts.Events([[0, 0], [1, -1]]), "negative id"),
        (ts.Events([[0, 0], [1, 1]], [1, np.nan]), "NaN"),
        (ts.Events([[0, 0], [1, 1]], times=[1, np.inf]), "infinite"),
        (ts.Events([[0, 0, 0]]), "order 3"),
        (ts.Events([[0, 2**60]]), "limit"),
    ]:
        with pytest.raises(InputError, match=cause):
            model.update(events)
    with pytest.raises(InputError, match="negative id"):
        model.predict([[0, -1]])
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ts.Brand(group=0), "group"),
        (lambda: ts.SparseBrand(c=math.nan), "c must"),
        (lambda: ts.KochLubich("rk4"), "integrator"),
        (lambda: ts.StreamingSVD(rule=ts.Brand(), memory="1kB"), "memory"),
    ],
)
def test_bad_options_are_named(build, cause):
    with pytest.raises(InputError, match=cause):
        build()


def test_a_failure_of_lapack_is_survived(rng, monkeypatch):
    matrix = rng.normal(size=(9, 8))
    expected = np.linalg.svd(matrix, compute_uv=False)[:3]

    def fail(*arguments, **options):
        raise np.linalg.LinAlgError

    monkeypatch.setattr(np.linalg, "svd", fail)
    model = ts.StreamingSVD(3, rule=ts.Brand()).update(matrix)
    np.testing.assert_allclose(model.result().s, expected)


@pytest.mark.parametrize("rule", [ts.Brand(), ts.SparseBrand(50), ts.KochLubich()], ids=repr)
def test_shards_edits_and_windows(rule, rng):
    blocks = [rng.random((6, 1)) * rng.random(5) for _ in range(2)]
    shards = [
        ts.StreamingSVD(3, 2.0, rule=rule).update(b, time=t)
        for b, t in zip(blocks, (9, 7), strict=True)
    ]
    model = ts.StreamingSVD.merged(shards, [None, [np.arange(6)[::-1], None]])
    truth = blocks[0] + blocks[1][::-1] / 2
    np.testing.assert_allclose(dense(model, (6, 5)), truth, atol=1e-12)
    truth[2] = np.arange(5)
    model.replace(0, 2, truth[2], time=9)
    np.testing.assert_allclose(dense(model, (6, 5)), truth, atol=1e-12)
    values = np.linalg.svd(truth, compute_uv=False)
    model.set_rank(1)
    np.testing.assert_allclose(model.result().s, values[:1])
    assert model.error == pytest.approx(np.linalg.norm(values[1:]) / np.linalg.norm(values))
    assert model.error_estimate == pytest.approx(model.error, rel=0.02)

    coords = rng.integers(0, 3, (200, 2))
    model, truth = ts.StreamingSVD(3, window_events=20, rule=rule), np.zeros((3, 3))
    for part in np.split(coords, 40):
        model.update(ts.Events(part))
    np.add.at(truth, tuple(coords[-20:].T), 1)
    np.testing.assert_allclose(dense(model, (3, 3)), truth, atol=1e-9)


@every_rule
def test_the_buckets_alone_bound_the_error(rule):
    """`error` is loose where its lower bound on ||A|| is, so a large cell pins that down."""
    for seed, ranks in enumerate([(2, 2), (4, 4), (2, 2, 2), (3, 3, 3)] * 5):
        rng, order = np.random.default_rng(seed), len(ranks)
        coords = np.vstack([[[0] * order], 1 + skewed(rng, 15 + 20 * seed, order, 3 + seed)])
        values = np.append(1e6, rng.random(len(coords) - 1))
        model = model_of(ranks, rule).update(ts.Events(coords[:1], values[:1]))
        truth = np.zeros(coords.max(axis=0) + 1)
        np.add.at(truth, tuple(coords.T), values)
        assert_honest(model.update(ts.Events(coords[1:], values[1:])), truth)
