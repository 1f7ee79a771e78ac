"""The steps of a refresh against NumPy, on threads and in the array API."""

import array_api_strict as strict
import numpy as np
import pytest
import tensors
from scipy import sparse
from tensors import assert_tracks, drifting, summed

import thinstream as ts
from thinstream import threads
from thinstream.tracking import operand, retained, scatter, square, subspace, tall, unfolding


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", 3)
    monkeypatch.setattr(scatter, "_FEWEST_SHARED", 512)
    monkeypatch.setattr(scatter, "_PILE_BITS", 3)
    monkeypatch.setattr(tall, "_FEWEST_SHARED", 2048)


@pytest.mark.parametrize("width", [8, 16, 24, 56])
@pytest.mark.parametrize("rows", [0, 3, 301])
def test_products_of_tall_blocks(rng, width, rows, three_threads):
    block, matrix = rng.standard_normal((rows, width)), rng.standard_normal((width, width))
    np.testing.assert_allclose(tall.gram(block), block.T @ block, atol=1e-11)
    np.testing.assert_allclose(tall.times(block.copy(), matrix), block @ matrix, atol=1e-12)


def test_orthonormalising_keeps_the_span_and_skips_dependent_columns(rng):
    block = rng.standard_normal((50, 5)) * np.logspace(0, -4, 5) @ rng.standard_normal((5, 16))
    basis, live = tall.orthonormalise(block.copy())
    np.testing.assert_allclose(basis.T @ basis, np.diag(np.arange(16) < live), atol=1e-12)
    np.testing.assert_allclose(basis @ (basis.T @ block), block, atol=1e-9)
    assert 5 <= live < 16


@pytest.mark.parametrize(("width", "count"), [(8, 1), (16, 11), (16, 16), (56, 50)])
def test_directions_are_left_singular_vectors(rng, width, count):
    factor = np.zeros((width, width))
    factor[:count] = rng.standard_normal((count, width))
    rotation, energies = square.directions(factor, count)
    rotated = rotation.T @ factor
    np.testing.assert_allclose(energies, np.linalg.svdvals(factor) ** 2, atol=1e-8)
    np.testing.assert_allclose(rotated @ rotated.T, np.diag(energies), atol=1e-4)


@pytest.mark.parametrize(
    "shape", [(30, 20), (12, 9, 7), (40, 50, 30), (6, 5, 4, 7), (20, 9, 30, 11)]
)
def test_contractions(rng, shape, three_threads):
    places = drifting(rng, 700, shape).astype(np.int32)
    values, widths = rng.standard_normal(700), (16, 3, 13, 8) if len(shape) > 2 else (16, 24)
    cells, tensor = (
        scatter.SparseCells(list(shape), places, values),
        summed(places, values, shape),
    )
    bases = [rng.standard_normal(pair) for pair in zip(shape, widths, strict=False)]
    for mode, size in enumerate(shape):
        others = {axis: basis for axis, basis in enumerate(bases) if axis != mode}
        expected = tensors.unfolded(tensors.projected(tensor, bases, mode), mode)
        form = cells.unfolding(mode, others)
        bands = [band for share in cells.shares(mode, 64, 1.0, 4) for band in share]
        for parts in (bands, [slice(0, size)]):
            found = np.vstack([form(band) for band in parts])
            np.testing.assert_allclose(found, expected, atol=1e-11)
        if len(shape) == 2:
            found = cells.product(mode, others[1 - mode], np.ones(expected.shape))
            np.testing.assert_allclose(found, expected, atol=1e-11)
        sums = tensors.unfolded(tensor, mode).sum(axis=1)
        np.testing.assert_allclose(cells.sums(mode, cells.values), sums, atol=1e-11)


@pytest.mark.parametrize("shape", [(80, 70), (30, 20, 10)])
def test_large_refreshes_in_bands_and_threads(rng, monkeypatch, shape, three_threads):
    monkeypatch.setattr(retained, "_LARGE", 0)
    monkeypatch.setattr(unfolding, "_HELD", 1)
    monkeypatch.setattr(operand, "BAND", 1)
    model, total = ts.StreamingTucker((3,) * len(shape)), np.zeros(shape)
    model.update(total)
    for coords in np.split(drifting(rng, 450, shape), 3):
        assert_tracks(model.update(ts.Events(coords)), total := total + summed(coords, 1, shape))
    factors = [rng.random((size, 2)) for size in shape]
    total += ts.CP(np.ones(2), factors).to_dense()
    assert_tracks(model.update(ts.Outer(*factors)), total)
    assert_tracks(model.update(block := rng.random(shape)).refresh(), total + block)


class StrictTensor:
    """A dense tensor whose products are arrays of the standard's reference library."""

    def __init__(self, tensor):
        self.tensor, self.shape, self.size = tensor, tensor.shape, tensor.size
        self.norm2 = float(np.sum(tensor**2))

    def energies(self, mode):
        return strict.asarray(np.sum(tensors.unfolded(self.tensor, mode) ** 2, axis=1))

    def missed_cell(self, bases):
        return None

    def product(self, mode, basis, out):
        return self.unfolding(mode, [basis, basis])(slice(None))

    def shares(self, mode, columns):
        return [[slice(0, 5), slice(5, self.shape[mode])]]

    def unfolding(self, mode, bases):
        projected = tensors.projected(self.tensor, list(map(np.from_dlpack, bases)), mode)
        return lambda band: strict.asarray(tensors.unfolded(projected, mode)[band].copy())


@pytest.mark.parametrize("shape", [(40, 30), (15, 12, 10)])
def test_a_refresh_needs_only_the_array_api(rng, shape):
    tensor, ranks = summed(drifting(rng, 2000, shape), 1, shape), (3,) * len(shape)
    data, live = StrictTensor(tensor), np.zeros(len(shape), np.int64)
    bases, norms = [strict.zeros((size, 16)) for size in shape], (data.norm2, data.norm2)
    goal = 0.0, np.inf, 1e-9
    core = subspace.refit(data, bases, live, ranks, data.energies(0), norms, goal, 0)[2]
    captured = np.sum(core[(slice(3),) * len(shape)] ** 2)
    assert np.sqrt(1 - captured / data.norm2) <= 1.001 * tensors.least_error(tensor, ranks)


@pytest.mark.parametrize("shape", [(30, 20), (9, 8, 7), (20, 19, 18)])
def test_batch_hosvd_and_hooi(rng, shape):
    coords, ranks = drifting(rng, 30_000, shape), (3, 3, 2)[: len(shape)]
    tensor = summed(coords)
    factors = tensors.hosvd(tensor, ranks)
    expected = ts.Tucker(tensors.projected(tensor, factors), factors).to_dense()
    for form in (tensor, sparse.coo_array(tensor), ts.Events(coords)):
        np.testing.assert_allclose(ts.hosvd(form, ranks).to_dense(), expected, atol=0.02)
        error = np.linalg.norm(ts.hooi(form, ranks).to_dense() - tensor) / np.linalg.norm(tensor)
        assert error <= 1.001 * tensors.least_error(tensor, ranks)


@pytest.mark.parametrize("strongest", [0, 30, 1e5])
def test_a_flat_spectrum_converges_in_few_rounds(rng, monkeypatch, strongest):
    coords = rng.integers(0, 400, (6000, 2))
    values = np.r_[strongest, rng.standard_normal(5999)]
    model = ts.StreamingSVD(5).update(ts.Events(coords, values))
    monkeypatch.setattr(subspace, "MAX_ROUNDS", 30 if strongest < 100 else 300)
    expected = np.linalg.svdvals(summed(coords, values))[:5]
    np.testing.assert_allclose(model.refresh().result().s, expected, rtol=1e-5)
