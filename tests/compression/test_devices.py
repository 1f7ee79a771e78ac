"""Snapshots on another device give what NumPy's give, and stay there."""

import array_api_strict as strict
import numpy as np
import pytest
from sample_fields import norm, waves

import thinstream as ts
from thinstream.algebra.arrays import to_host
from thinstream.compression import SegmentEncoder, decode


@pytest.fixture(params=["strict", "cupy"])
def send(request):
    if request.param == "cupy":
        return request.getfixturevalue("cupy").asarray
    return lambda array: strict.asarray(array, device=strict.Device("device1"))


@pytest.mark.parametrize(("dtype", "tol"), [("f4", 1e-2), ("f8", 1e-3), ("f8", 1e-8)])
def test_decompositions(send, dtype, tol):
    tensor = waves((6, 70, 80, 40), terms=6).astype(dtype)
    here, there = ts.StreamingHOSVD(tol), ts.StreamingHOSVD(tol, init=send(tensor[..., :3]))
    for step in range(40):
        here.update(tensor[..., step])
        if step >= 3:
            there.update(send(tensor[..., step]))
    pairs = [(there.result(), here.result())]
    pairs.append((ts.st_hosvd(send(tensor[:4]), tol), ts.st_hosvd(tensor[:4], tol)))
    for found, expected in pairs:
        assert found.core.device == found.factors[0].device == send(np.ones(1)).device
        assert np.abs(np.subtract(found.core.shape, expected.core.shape)).max() <= 1
        dense = to_host(found.to_dense())
        assert np.linalg.norm(dense - tensor[: len(dense)]) <= tol * np.linalg.norm(
            tensor[: len(dense)]
        )


@pytest.mark.parametrize(
    ("shape", "dtype", "masked", "options"),
    [
        ((20, 3, 60, 70), "f8", False, {}),
        ((20, 40, 50), "f4", True, {}),
        ((9, 1031, 2), "f8", True, {"tol": 1e-6}),
        ((30,), "f8", True, {}),
        ((10, 20, 30), "i2", False, {}),
        ((10, 20, 30), "f4", True, {"max_error": 0.5}),
        ((10, 20, 30), "f4", False, {"tol": 1e-9}),
        ((40, 200, 210), "f8", False, {"memory": 2_000_000}),
        ((24, 100, 100), "f8", False, {"tol": 1e-4}),
    ],
)
def test_segments(send, shape, dtype, masked, options):
    options = {"tol": 1e-2, **options}
    field = (100 * waves(shape, noise=0 if "memory" in options else 0.003)).astype(dtype)
    if masked:
        field[3] = field[..., 0] = np.nan
    sizes = []
    for place in (np.asarray, send):
        encoder = SegmentEncoder(shape[1:], dtype, **options)
        for snapshot in field:
            encoder.append(place(snapshot))
            assert not encoder.is_full()
        data = encoder.finish().data
        back = decode(data, shape, dtype).astype(float)
        assert np.array_equal(np.isnan(back), np.isnan(field))
        assert norm(back - field) <= options["tol"] * norm(field - np.nanmean(field, dtype=float))
        sizes.append(len(data))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.1)
