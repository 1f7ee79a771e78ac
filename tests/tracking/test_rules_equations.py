"""Each rule against its definition, written out on dense arrays."""

import math

import numpy as np
import pytest
from scipy import sparse
from tensors import dense, model_of

import thinstream as ts
from thinstream.algebra import CP
from thinstream.algebra.products import mode_dot, unfold
from thinstream.tracking.rules import whole


def added(shape, coords, values):
    out = np.zeros(shape)
    np.add.at(out, tuple(coords.T), values)
    return out


def leading(tensor, mode, rank):
    return np.linalg.svd(unfold(tensor, mode))[0][:, :rank]


def times(tensor, matrices, skip=None):
    for mode, matrix in enumerate(matrices):
        tensor = tensor if mode == skip else mode_dot(tensor, matrix, mode)
    return tensor


def truncation(tensor, ranks):
    """The truncated SVD, or sequential HOSVD followed by HOOI."""
    projectors = [np.eye(size) for size in tensor.shape]
    for _ in range(1 if tensor.ndim == 2 else 30):
        for mode, rank in enumerate(ranks):
            basis = leading(times(tensor, projectors, mode), mode, rank)
            projectors[mode] = basis @ basis.T
    return times(tensor, projectors)


def euler_step(tensor, change, ranks):
    bases = [leading(tensor, mode, rank) for mode, rank in enumerate(ranks)]
    down = [basis.T for basis in bases]
    core, moved = times(tensor, down), []
    for mode, basis in enumerate(bases):
        pull = unfold(times(change, down, mode), mode) @ np.linalg.pinv(unfold(core, mode))
        moved.append(basis + pull - basis @ basis.T @ pull)
    return times(core + times(change, down), moved)


def basis_update_and_galerkin(tensor, change, ranks):
    bases = [leading(tensor, mode, rank) for mode, rank in enumerate(ranks)]
    down, projectors = [basis.T for basis in bases], []
    for mode, basis in enumerate(bases):
        rows = np.linalg.qr(unfold(times(tensor, down), mode).T).Q
        k_step = unfold(times(change, down, mode), mode) @ rows
        both = np.hstack([basis, k_step])
        projectors.append(both @ np.linalg.pinv(both, 1e-11))
    return truncation(times(tensor + change, projectors), ranks)


def low_rank(rng, shape, ranks):
    return times(
        10 * rng.normal(size=ranks), [rng.normal(size=p) for p in zip(shape, ranks, strict=True)]
    )


@pytest.mark.parametrize("rule", [ts.Brand(), ts.Brand(group=4), ts.SparseBrand(c=100)], ids=repr)
@pytest.mark.parametrize(("rank", "half_life"), [(1, None), (5, None), (5, 3.0), (17, 40.0)])
def test_brand_is_the_truncation_of_model_plus_update(rule, rank, half_life, rng):
    shape, group = (40, 30), rule.group
    model, expected = model_of((rank, rank), rule, half_life=half_life), np.zeros(shape)
    for step in range(300):
        coords, values = rng.integers(0, shape, (group, 2)), rng.normal(size=group)
        model.update(ts.Events(coords, values, step))
        expected *= 2 ** (-1 / half_life) if half_life else 1
        expected = truncation(expected + added(shape, coords, values), (rank, rank))
    np.testing.assert_allclose(dense(model, shape), expected, atol=1e-8)
    np.testing.assert_allclose(model.result().to_dense(), expected, atol=1e-8)


@pytest.mark.parametrize(
    ("rule", "definition"),
    [
        (ts.Brand(), lambda tensor, change, ranks: truncation(tensor + change, ranks)),
        (ts.KochLubich(), basis_update_and_galerkin),
        (ts.KochLubich("classical"), euler_step),
    ],
    ids=["Brand", "BUG", "classical"],
)
@pytest.mark.parametrize(
    ("shape", "ranks"), [((70, 60), (3, 3)), ((20, 15, 14), (3, 2, 4)), ((5, 4, 6, 4), (2,) * 4)]
)
@pytest.mark.parametrize("direct", [True, False])
def test_every_form_of_update(rule, definition, shape, ranks, direct, rng, monkeypatch):
    if not direct:  # as if K were too large to form
        monkeypatch.setattr(whole, "_DIRECT", 0)
    expected = low_rank(rng, shape, ranks)
    expected[-1] = 0  # an id that the model has not met
    model = model_of(ranks, rule).update(expected)
    for _ in range(2):
        coords, values = rng.integers(0, shape, (30, len(shape))), rng.normal(size=30)
        coords[0, 0] = shape[0] - 1
        factors = [rng.normal(size=(size, 2)) for size in shape]
        block = rng.normal(size=shape)
        for update, change in [
            (ts.Events(coords[:1], [3.0]), added(shape, coords[:1], 3.0)),
            (ts.Events(coords[1:2], [-2.0]), added(shape, coords[1:2], -2.0)),
            (sparse.coo_array((values, tuple(coords.T)), shape), added(shape, coords, values)),
            (ts.Outer(*factors), CP(np.ones(2), factors).to_dense()),
            (block, block),
        ]:
            expected = definition(expected, change, ranks)
            error = np.linalg.norm(dense(model.update(update), shape) - expected)
            assert error < (1e-9 if len(shape) == 2 else 1e-5) * np.linalg.norm(expected)


@pytest.mark.parametrize(("shape", "ranks"), [((60, 50), (3, 3)), ((30, 20, 12), (3, 2, 2))])
def test_sparse_brand_keeps_the_largest_entries_of_each_singular_vector(shape, ranks, rng):
    keep = math.ceil(2 * math.log(shape[0]))

    def sparsified(tensor):
        projectors = []
        for mode, rank in enumerate(ranks):
            basis = leading(tensor, mode, rank)
            cuts = np.sort(abs(basis), axis=0)[-keep]
            projectors.append(np.where(abs(basis) >= cuts, basis, 0) @ basis.T)
        return times(tensor, projectors)

    start = low_rank(rng, shape, ranks)
    model, expected = model_of(ranks, ts.SparseBrand(c=2)).update(start), sparsified(start)
    for _ in range(40):
        coords, values = rng.integers(0, shape, (1, len(shape))), 5 * rng.normal(size=1)
        model.update(ts.Events(coords, values))
        truncated = truncation(expected + added(shape, coords, values), ranks)
        if any(
            abs(truncated.take(number, mode)).max() > 1e-12 for mode, number in enumerate(coords[0])
        ):  # an event that is discarded whole changes nothing
            expected = sparsified(truncated)
    assert np.linalg.norm(dense(model, shape) - expected) < 1e-6 * np.linalg.norm(expected)


def test_a_small_riser_never_enters_and_a_large_one_displaces():
    def after(rule, values):
        model = ts.StreamingSVD(4, rule=rule).update(np.diag([5.0, 4, 3, 2]))
        return model.update(ts.Events([[4, 4]] * len(values), values))

    for rule in (ts.Brand(), ts.SparseBrand()):
        drifted = after(rule, [1] * 100)
        np.testing.assert_allclose(drifted.result().s, [5, 4, 3, 2])
        assert drifted.error >= 100 / math.hypot(100, 5, 4, 3, 2)
        assert drifted.error_estimate == pytest.approx(1, abs=0.01)
        u, s, vt = after(rule, [10]).result()
        np.testing.assert_allclose(s, [10, 5, 4, 3])
        np.testing.assert_allclose([u[4, 0], vt[0, 4]], 1)
    # The new cell is orthogonal to the tangent space.
    np.testing.assert_allclose(after(ts.KochLubich(), [10]).result().s, [5, 4, 3, 2])


def test_only_the_classical_equations_stray_on_a_large_update(rng):
    start, event = low_rank(rng, (12, 10, 8), (2, 2, 2)), ts.Events([[1, 2, 3]], [1e5])
    truth = start + added(start.shape, event.coords, event.values)
    brand, bug, classical = (
        np.linalg.norm(
            dense(model_of((2, 2, 2), rule).update(start).update(event), start.shape) - truth
        )
        for rule in (ts.Brand(), ts.KochLubich(), ts.KochLubich("classical"))
    )
    assert bug == pytest.approx(brand) and brand < np.linalg.norm(start) and classical > 1e5


@pytest.mark.parametrize("lean", [1e-3, 1e-5, 1e-6, 1e-7, 1e-9, 0])
def test_an_event_almost_in_the_span(lean, rng):
    """rho = `lean`, where 1 - m'm keeps few digits or none, and a large event follows it."""
    left, right = np.zeros((2, 6))
    left[:2], right[:3] = (1, lean), (1, 2, 3)
    expected = np.outer(left, right)
    model = ts.StreamingSVD(2, rule=ts.Brand()).update(expected)
    truth = expected.copy()
    for cell, value in [((0, 4), 50.0), ((1, 1), 2.0), ((0, 0), -1.0), ((3, 4), 7.0)]:
        model.update(ts.Events([cell], [value]))
        expected[cell] += value
        truth[cell] += value
        expected = truncation(expected, (2, 2))
        found, u = dense(model, (6, 6)), model.result().U
        assert np.linalg.norm(found - expected) < 1e-7 * np.linalg.norm(expected)
        assert np.linalg.norm(found - truth) <= model.error * np.linalg.norm(truth)
        np.testing.assert_allclose(u.T @ u, np.eye(2), atol=1e-10)
