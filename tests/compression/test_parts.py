"""Each kernel and pass against a slow, obvious version."""

import numpy as np
import pytest
import scipy.fft
from hypothesis import given
from hypothesis import strategies as st
from sample_fields import waves

from thinstream import threads
from thinstream.algebra.products import unfold
from thinstream.compression import coder, core, encoding, moments, passes
from thinstream.compression.bases import absorb
from thinstream.compression.budget import DOUBLE_NOISE, SINGLE_NOISE
from thinstream.compression.factors import Factor, Fixed, fixed_matrix, quantise_vectors
from thinstream.compression.infill import infill
from thinstream.compression.moments import measure
from thinstream.compression.quantiser import search


@given(
    st.tuples(*[st.integers(1, 4)] * 3, st.integers(1, 70)), st.integers(-6, 56), st.integers(0, 99)
)
def test_the_coder_returns_what_it_was_given(shape, octave, seed):
    rng = np.random.default_rng(seed)
    levels = np.rint(rng.laplace(size=shape) * 2.0**octave * (rng.random(shape) < rng.random()))
    levels = levels.astype(np.int64 if octave > 24 else np.int32)
    np.testing.assert_array_equal(coder.decode(coder.encode(levels), shape, octave > 24), levels)


@pytest.mark.parametrize("scale", [0.15, 0.6, 4, 100])
def test_the_coder_comes_near_the_entropy(scale, rng):
    levels = np.rint(rng.laplace(0, scale, (4, 2, 100, 100))).astype(np.int32)
    shares = np.unique(levels, return_counts=True)[1] / levels.size
    assert 8 * len(coder.encode(levels)) / levels.size < -shares @ np.log2(shares) * 1.02 + 0.03


def test_the_coder_reads_any_bytes_within_bounds(rng):
    for data in (b"", b"\xff" * 40, rng.bytes(300)):
        assert coder.decode(data, (2, 3, 4, 50), False).shape == (2, 3, 4, 50)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 33, 180, 512])
def test_fixed_transforms(size):
    for fixed in Fixed:
        matrix = fixed_matrix(fixed, size)
        np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-14)
    cosine = scipy.fft.dct(np.eye(size), norm="ortho", axis=0)
    np.testing.assert_allclose(fixed_matrix(Fixed.COSINE, size), cosine, atol=1e-14)


@pytest.mark.parametrize("gain", [8.0, 1e6])
def test_learned_vectors_are_reflections_one_after_another(gain, rng):
    vectors = np.linalg.qr(rng.standard_normal((50, 40)))[0].T
    learned = np.zeros((40, 50), np.int64)
    assert quantise_vectors(vectors.copy(), np.full(40, gain), learned) == 40
    expected = np.eye(50)
    for j, row in enumerate(learned):
        normal = row / np.linalg.norm(row) + np.eye(50)[j] * (-1 if row[j] < 0 else 1)
        expected -= 2 * np.outer(normal, normal @ expected) / (normal @ normal)
    matrix = Factor(Fixed.IDENTITY, learned).matrix()
    np.testing.assert_allclose(matrix, expected, atol=1e-14)
    np.testing.assert_allclose(np.abs(matrix[:40] @ vectors.T), np.eye(40), atol=4 / gain)


@pytest.mark.parametrize(("dtype", "bound"), [("f4", SINGLE_NOISE), ("f8", DOUBLE_NOISE)])
@pytest.mark.parametrize("fixed", [Fixed.COSINE, Fixed.MEYER])
@pytest.mark.parametrize("shape", [(512, 512), (8, 12, 60, 64)])
def test_arithmetic_stays_inside_its_margin(dtype, bound, fixed, shape, rng):
    learned = [Factor(fixed, np.triu(rng.integers(1, 99, (n // 2, n)))).matrix() for n in shape]
    cases = [(waves(shape, noise=0.1), learned, bound / 5)]
    for value in rng.uniform(1, 2, 6):  # the worst case
        cases.append((np.full(shape, value), [fixed_matrix(fixed, n) for n in shape], bound))
    for values, matrices, limit in cases:
        tensor = values.astype(dtype)
        there = passes.multiply(tensor, [passes.like(tensor, m) for m in matrices])
        back = passes.multiply(there, [passes.like(tensor, m.T) for m in matrices])
        assert np.linalg.norm(back - tensor) < limit * np.linalg.norm(tensor)
        assert abs(passes.sum_squares(there) / passes.sum_squares(tensor) - 1) < 3 * limit


@pytest.mark.parametrize("mode", range(3))
def test_passes_in_slabs(mode, rng, monkeypatch):
    monkeypatch.setattr(passes, "_HOST_SLAB", 500)
    tensor = rng.standard_normal((30, 31, 32))
    columns = unfold(tensor, mode)
    basis = np.linalg.qr(columns[:, :5])[0]
    small, lost = passes.project(tensor, basis, mode)
    np.testing.assert_allclose(unfold(small, mode), basis.T @ columns, atol=1e-12)
    assert lost == pytest.approx(((columns - basis @ basis.T @ columns) ** 2).sum())
    np.testing.assert_allclose(passes.gram(tensor, mode), columns @ columns.T, atol=1e-10)
    assert (passes.sample_fibres(tensor, mode, 300) ** 2).sum() == pytest.approx(tensor.size, 0.1)


def test_a_basis_grows_for_what_the_sample_misses():
    block = waves((40, 300, 64), terms=2)
    block[17, 123, 40] += 30
    bases, small, lost = absorb([None, None, np.zeros((64, 0))], block, 1e-12)
    assert bases[2].shape == (64, 5)
    assert ((small @ bases[2].T - block) ** 2).sum() == pytest.approx(lost, abs=1e-20)


def test_a_choice_that_loses_too_much_is_redone(rng, monkeypatch):
    choose = encoding.choose
    monkeypatch.setattr(encoding, "choose", lambda *a: [c._replace(rank=1) for c in choose(*a)])
    tensor, basis = rng.standard_normal((6, 5, 9)), np.linalg.qr(rng.standard_normal((50, 9)))[0]
    transformed = encoding.decompose(tensor, [None, None, basis], 1e-4, np.inf, 0)
    assert transformed.core.shape == (6, 5, 9) and transformed.lost < 1e-6


def test_stripes_and_threads_change_no_value(rng, monkeypatch):
    tensor = waves((8, 40, 50), noise=0.1)
    transformed = encoding.decompose(tensor, [None] * 3, 1.0, np.inf, 0)
    trial = search(transformed.core, 1.0, np.inf)
    expected = transformed.rounded(trial.quantiser)
    kept = tuple(map(slice, expected.shape))
    lost = (transformed.core**2).sum() + (expected * (expected - 2 * transformed.core[kept])).sum()
    assert 0.99 < lost == pytest.approx(trial.squared_error) and lost <= 1
    monkeypatch.setattr(core, "_STRIPE", 1000)
    monkeypatch.setattr(threads, "count", lambda: 3)
    found, _ = core.read(core.write(transformed, trial), tensor.shape, False)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("pivot", [0.0, 1e9])
def test_moments_of_joined_parts(pivot, rng, monkeypatch):
    monkeypatch.setattr(moments, "_SPAN", 100)
    values = 1e9 + rng.standard_normal(1000)
    values[::7] = values[400:500] = np.nan
    found = measure(values[:300], pivot).join(measure(values[300:], pivot))
    expected = [f(values) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax)]
    assert found == pytest.approx((np.isfinite(values).sum(), *expected), rel=1e-7)


def test_running_moments_equal_joined_ones(rng):
    rows = 5 + rng.standard_normal((9, 20))
    rows[4] = rows[6, :3] = np.nan
    expected, out = [measure(rows[0], 5.0)], np.empty((8, 20), np.float32)
    for row in rows[1:]:
        expected.append(expected[-1].join(measure(row, 5.0)))
    np.testing.assert_allclose(moments.running(expected[0], rows[1:], 5.0, out), expected[1:])
    np.testing.assert_array_equal(out, (rows[1:] - 5).astype(np.float32))
    assert not moments.running(expected[0], rows[1:], 1e6, out)


def test_infill_is_smooth_and_keeps_variables_apart():
    ramp = np.add.outer(np.arange(30.0), np.arange(40.0))
    block = np.stack([[ramp + step, 1000 - ramp] for step in range(5)])
    missing = np.zeros(block.shape, bool)
    missing[..., 10:18, 12:22] = missing[2] = True
    filled = infill(np.where(missing, np.nan, block), missing)
    np.testing.assert_array_equal(filled[~missing], block[~missing])
    assert np.abs(filled - block).max() < 3
