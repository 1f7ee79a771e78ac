import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_fields import norm, waves

from thinstream.compression import SegmentEncoder, decode, decode_blocks
from thinstream.errors import ArchiveError, InputError


def encode(field, tol, **options):
    encoder = SegmentEncoder(field.shape[1:], field.dtype, tol, **options)
    for snapshot in field:
        encoder.append(snapshot)
    return encoder.finish()


def check(field, segment, tol, relative_to="spread", max_error=None, **_):
    """Assert every promise, and return the share of the tolerance that was used."""
    back = decode(segment.data, field.shape, field.dtype)
    assert back.dtype == field.dtype
    assert np.array_equal(np.isnan(back), np.isnan(field))
    valid = field[~np.isnan(field)].astype(np.longdouble)
    assert (segment.steps, segment.count) == (len(field), valid.size)
    if not valid.size:
        return 0.0
    errors = back[~np.isnan(field)] - valid
    spread = norm(valid - valid[0] - (valid - valid[0]).mean())
    allowed = tol * (spread if relative_to == "spread" else norm(valid))
    assert norm(errors) <= segment.rms_error * np.sqrt(np.longdouble(valid.size)) <= allowed
    assert np.abs(errors).max() <= (max_error or np.inf)
    assert segment.std == pytest.approx(float(spread / np.sqrt(valid.size)), rel=1e-5, abs=1e-320)
    assert valid.min() <= np.nanmin(back) and np.nanmax(back) <= valid.max()
    return float(norm(errors) / allowed) if allowed else 0.0


def round_trip(field, tol, **options):
    return check(field, encode(field, tol, **options), tol, **options)


@pytest.mark.parametrize("tol", [0.9, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-9])
@pytest.mark.parametrize("relative_to", ["spread", "norm"])
def test_the_tolerance_is_kept_and_used(tol, relative_to):
    used = round_trip(0.3 + waves((30, 24, 40), noise=0.01), tol, relative_to=relative_to)
    assert used > (0.93 if tol < 0.5 else 0)


@pytest.mark.parametrize(
    "shape",
    [(1,), (7,), (2000,), (1, 1), (3, 1, 5), (1, 40, 40), (9, 1031), (700, 3), (6, 700, 3),
     (5, 2, 3, 17, 18), (2, 530, 520), (4, 0, 3)],
)  # fmt: skip
def test_any_shape_and_any_box(shape, rng):
    field = waves(shape, noise=0.01)
    field[rng.random(shape) < 0.05] = np.nan
    segment = encode(field, 1e-2)
    check(field, segment, 1e-2)
    whole = decode(segment.data, shape, field.dtype)
    for _ in range(4):
        box = tuple(slice(*sorted(rng.integers(0, n + 2, 2)), rng.integers(1, 4)) for n in shape)
        part = np.concatenate(list(decode_blocks(segment.data, shape, field.dtype, box)))
        np.testing.assert_allclose(part, whole[box], atol=1e-5)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4", "u1", "i2", "u2", "i4", "i8"])
@pytest.mark.parametrize("tol", [1e-1, 1e-2, 1e-3, 1e-6, 1e-8])
def test_the_bound_holds_after_rounding_to_the_type(dtype, tol):
    round_trip((128 + 40 * waves((12, 20, 24), noise=0.05)).clip(0, 255).astype(dtype), tol)


@pytest.mark.parametrize("scale", [1e-310, 1e-200, 1e-14, 1e14, 1e200, 3e307])
def test_scale_does_not_matter(scale):
    field = waves((12, 20, 24), noise=0.01)
    segment = encode(field * scale, 1e-2)
    check(field * scale, segment, 1e-2)
    assert len(segment.data) < 1.1 * len(encode(field, 1e-2).data)


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
    st.sampled_from([0.5, 1e-2, 1e-4, 1e-7]),
    st.sampled_from(["f4", "f8"]),
    st.sampled_from([0, 273.15, -1e7, 1e15]),
    st.sampled_from(["spread", "norm"]),
    st.sampled_from(["plain", "zero start", "jump", "spike", "holes", "growth"]),
)
def test_awkward_streams(shape, tol, dtype, mean, relative_to, quirk):
    field = mean + waves(shape, noise=0.1)
    if quirk == "zero start":
        field[: len(field) // 2] = 0
    elif quirk == "jump":
        field[-1] += 1e20
    elif quirk == "spike":
        field.flat[field.size // 2] = 1e9
    elif quirk == "holes":
        field.flat[1 : 3 * field.size // 4] = np.nan
    elif quirk == "growth":
        field = (field.T * np.logspace(-30, 10, len(field))).T
    round_trip(field.astype(dtype), tol, relative_to=relative_to)


@pytest.mark.parametrize("value", [0.0, 0.1, -1e300, np.nan])
def test_a_constant_is_exact_and_tiny(value):
    field = np.full((20, 30, 30), value)
    field[:, :4] = np.nan
    segment = encode(field, 1e-2)
    np.testing.assert_array_equal(decode(segment.data, field.shape, "f8"), field)
    assert len(segment.data) < 80


@pytest.mark.parametrize(
    "field",
    [waves((9, 20), noise=1).astype("f4"), 2**62 + np.arange(40).reshape(8, 5), waves((9, 8)) > 0],
)
def test_below_the_precision_is_lossless(field):
    np.testing.assert_array_equal(
        decode(encode(field, 1e-10).data, field.shape, field.dtype), field
    )


def test_masks_cost_little_and_leave_the_tolerance_used():
    field = waves((24, 40, 50), noise=0.002)
    whole = len(encode(field, 1e-2).data)
    field[:, 10:30, 15:35] = field[[0, 7]] = np.nan
    segment = encode(field, 1e-2)
    assert check(field, segment, 1e-2) > 0.95
    assert len(segment.data) < 2.5 * whole


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
@pytest.mark.parametrize("max_error", [30, 0.7, 1e-3, 1e-20])
def test_max_error(dtype, max_error, rng):
    field = 100 * waves((10, 30, 30), noise=0.01) + 300 * (rng.random((10, 30, 30)) < 0.002)
    field = field.astype(dtype)
    segment = encode(field, 0.1, max_error=max_error)
    check(field, segment, 0.1, max_error=max_error)
    box = (slice(2, 9, 3), slice(5, 20))
    part = decode(segment.data, field.shape, dtype, box)
    assert np.abs(part.astype(float) - field[box]).max() <= max_error
    assert max_error < 30 or len(segment.data) < field.nbytes / 8


def test_whole_numbers_with_a_mask_stay_whole():
    field = np.rint(300 * waves((12, 20, 24), noise=0.01))
    field[:, :3] = np.nan
    segment = encode(field, 1e-2, whole=True)
    check(field, segment, 1e-2)
    assert segment.ranks and not np.nansum(decode(segment.data, field.shape, "f8") % 1)


def test_each_kind_of_factor_is_found(rng):
    factors = [np.linalg.qr(rng.standard_normal((n, 3)))[0] for n in (40, 50, 60)]
    planted = np.einsum("abc,ia,jb,kc->ijk", rng.standard_normal((3, 3, 3)), *factors)
    segment = encode(planted, 1e-3)
    assert check(planted, segment, 1e-3) > 0.5 and len(segment.data) < 2000
    spots = (rng.random((20, 64, 64)) < 0.002) * 1.0
    assert len(encode(spots, 1e-3).data) < spots.nbytes / 60


def stream(field, tol, memory):
    encoder, start = SegmentEncoder(field.shape[1:], field.dtype, tol, memory=memory), 0
    for step, snapshot in enumerate(field, 1):
        encoder.append(snapshot)
        if encoder.is_full() or step == len(field):
            yield field[start:step], encoder.finish()
            encoder.clear()
            start = step


@pytest.mark.parametrize("tol", [1e-2, 1e-5])
@pytest.mark.parametrize("quirk", ["plain", "zero start", "masked", "turns to noise", "constant"])
def test_smooth_snapshots_shrink_so_that_segments_stay_long(tol, quirk, rng):
    field = 5 + waves((40, 120, 130), terms=4)
    if quirk == "zero start":
        field[:12] = 0
    elif quirk == "masked":
        field[20] = field[22, 50:52, 60:62] = np.nan
    elif quirk == "turns to noise":
        field[30:] = rng.standard_normal(field[30:].shape)
    elif quirk == "constant":
        field[:] = 0.1
    segments = list(stream(field, tol, memory=field[0].nbytes * 4))
    for part, segment in segments:
        check(part, segment, tol)
    assert segments[0][1].steps >= 20  # the buffer holds 8 at most


def test_small_snapshots_shrink_no_further_than_one_tile_of_time():
    field = np.linspace(1, 2, 600)[:, None] * np.sin(np.arange(100) / 9)
    segments = list(stream(field, 1e-2, memory=24_000))
    assert [segment.steps for _, segment in segments] == [512, 88]
    for part, segment in segments:
        check(part, segment, 1e-2)


def test_noise_is_sealed_by_memory(rng):
    field = rng.standard_normal((20, 40, 40))
    assert [s.steps for _, s in stream(field, 1e-2, memory=8 * 4 * 1600)] == [8, 8, 4]


def test_a_refused_snapshot_changes_nothing():
    field = waves((6, 10, 12)).astype("f4")
    field.flags.writeable = False
    encoder = SegmentEncoder((10, 12), "f4", 1e-3)
    bad = {
        "infinity": np.where(field[0] > 0, np.inf, field[0]),
        r"shape \(12, 10\)": field[0].T,
        "real numbers": field[0] * 1j,
        "float64 values": field[0].astype("f8") + 0.1,
    }
    for snapshot in field:
        for cause, values in bad.items():
            with pytest.raises(InputError, match=cause):
                encoder.append(values)
        encoder.append(snapshot + 1)
        encoder.truncate(len(encoder) - 1)
        encoder.append(snapshot)
    assert encoder.finish() == encoder.finish() == encode(field, 1e-3)
    encoder.truncate(2)
    assert encoder.finish() == encode(field[:2], 1e-3)


@pytest.mark.parametrize(
    "options", [{"tol": 0}, {"tol": 1}, {"tol": np.nan}, {"relative_to": "x"}, {"max_error": 0}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SegmentEncoder((3,), "f8", **{"tol": 0.1, **options})


def test_a_short_or_later_segment_is_refused():
    data = encode(waves((6, 10, 12)), 1e-2).data
    for length in range(len(data)):
        with pytest.raises(ArchiveError, match="damaged"):
            decode(data[:length], (6, 10, 12), "f8")
    with pytest.raises(ArchiveError, match="version 2"):
        decode(b"\2" + data[1:], (6, 10, 12), "f8")


@pytest.mark.parametrize("memory", [10**8, 300_000])
def test_blocks_of_a_grid_share_its_error(memory):
    field = waves((40, 128, 130), terms=4) * np.repeat([1, 0.01], 65)
    blocks = [field[..., :65], field[..., 65:]]
    encoders = [SegmentEncoder((128, 65), "f8", 1e-3, memory=memory) for _ in blocks]
    for encoder, block in zip(encoders, blocks, strict=True):
        for snapshot in block:
            encoder.append(snapshot)
            encoder.is_full()
    grid = encoders[0].moments.join(encoders[1].moments)
    shared = [encoder.finish(grid).data for encoder in encoders]
    back = np.concatenate([decode(data, (40, 128, 65), "f8") for data in shared], axis=2)
    assert norm(back - field) <= 1e-3 * norm(field - field.mean())
    assert len(b"".join(shared)) < sum(len(encoder.finish().data) for encoder in encoders)


@pytest.mark.parametrize("memory", [10**8, 600_000])
def test_balance_sees_the_error_at_each_step_and_sets_it(memory):
    field, seen = waves((24, 128, 130), terms=4, noise=1e-5), []

    def balance(error_at, allowed, cells):
        seen.append((error_at(np.array([1e-3, 1.0, 1e9])), allowed, cells))
        return allowed / 2

    encoder = SegmentEncoder((128, 130), "f8", 1e-2, memory=memory)
    for snapshot in field:
        encoder.append(snapshot)
        encoder.is_full()
    assert 0.4 < check(field, encoder.finish(encoder.moments, balance), 1e-2) <= 0.5
    ((errors, allowed, cells),) = seen
    assert errors[0] < errors[1] < errors[2] and cells == field.size
    assert allowed == pytest.approx(1e-2 * field.std(), rel=1e-3)
