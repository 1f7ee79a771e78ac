import numpy as np
import pytest

import thinstream as ts
from thinstream.algebra.results import SVD
from thinstream.streams.activity import MOST_ROWS

MODES = ["who", "what", "where"]


@pytest.fixture(params=["svd", "tucker", "cp"])
def fitted(request, rng):
    """A stream and its model as a dense array, with the slices of a CP last."""
    team = rng.integers(0, 3, 4000)
    table = {m: [f"{m}{n}" for n in team * 6 + rng.integers(0, 8, 4000)] for m in MODES}
    table["t"] = np.arange(4000)
    stream = {
        "svd": lambda: ts.Stream(ts.StreamingSVD(3), MODES[:2]),
        "tucker": lambda: ts.Stream(ts.StreamingTucker((3, 4, 2)), MODES),
        "cp": lambda: ts.Stream(ts.StreamingCP(3), MODES[:2], "t", every=200),
    }[request.param]()
    return stream.update(table).refresh(), stream.model.result().to_dense()


def assert_leading(matches, labels, values):
    order = np.argsort(-values)[: len(matches)]
    np.testing.assert_allclose([match.value for match in matches], values[order], rtol=1e-6)
    for label, value in matches:
        assert values[labels.index(label)] == pytest.approx(value)


def test_similar_labels_have_similar_slices(fitted):
    stream, dense = fitted
    labels = stream.labels("what")
    slices = np.moveaxis(dense, 1, 0).reshape(len(labels), -1)
    slices /= np.linalg.norm(slices, axis=1, keepdims=True)
    cosines = slices @ slices[labels.index("what3")]
    cosines[labels.index("what3")] = -1
    matches = stream.similar("what", "what3", 5)
    assert len(matches) == 5
    assert_leading(matches, labels, cosines)


def test_partners_have_the_largest_sums(fitted):
    stream, dense = fitted
    sums = dense.sum(axis=tuple(range(2, dense.ndim)))[:, stream.labels("what").index("what9")]
    matches = stream.partners("what", "what9", 4)
    assert len(matches) == 4
    assert_leading(matches, stream.labels("who"), sums)


def test_members_are_the_largest_loadings(fitted):
    stream, _ = fitted
    result = stream.model.result()
    column = (result.U if isinstance(result, SVD) else result.factors[0])[:, 0]
    sizes = [match._replace(value=abs(match.value)) for match in stream.members(1, 3)["who"]]
    assert len(sizes) == 3
    assert_leading(sizes, stream.labels("who"), np.abs(column))


def test_questions_without_an_answer_are_refused(fitted):
    stream, _ = fitted
    with pytest.raises(ts.InputError, match="who has no label 'what1'"):
        stream.similar("who", "what1")
    with pytest.raises(ts.InputError, match="another mode"):
        stream.partners("who", "who1", among="who")
    with pytest.raises(ts.InputError, match="component"):
        stream.members(0)
    with pytest.raises(ts.InputError, match="no components"):
        ts.Stream(ts.StreamingSVD(2), MODES[:2]).members(1)


def test_new_partners_leave_out_those_met_and_oneself():
    pairs = [(a, b) for a in "abcd" for b in "abcd" if a != b and a + b != "ad"] + [("x", "y")]
    stream = ts.Stream(ts.StreamingSVD(1), ["from", "to"], shared_labels=True)
    stream.update(dict(zip(["from", "to"], zip(*pairs, strict=True), strict=True))).refresh()
    assert [match.label for match in stream.partners("from", "a", new=True)] == ["d"]
    assert stream.similar("from", "x") == stream.partners("from", "x") == []


def test_the_sample_is_bounded_and_even(rng):
    stream = ts.Stream(ts.StreamingSVD(1), ["a", "b"])
    for size in (1, 5000, 77, 30_000, 2, 100_001):
        alternating = (stream.rows + np.arange(size)) % 2
        stream.update({"a": alternating, "b": alternating})
    sample = stream.activity.sample
    assert MOST_ROWS / 2 <= len(sample) <= MOST_ROWS
    np.testing.assert_array_equal((sample[:, 0] - 1) % 2, sample[:, 2])
    assert sample[:, 2].mean() == pytest.approx(0.5, abs=0.03)
    counts = np.histogram(sample[:, 0], 10, (0, stream.rows))[0] * stream.activity.stride
    np.testing.assert_allclose(counts, stream.rows / 10, rtol=0.02)
    assert stream.activity.errors[-1] == [stream.rows, stream.model.error]


def test_sampled_rows_do_not_pass_to_a_reused_id():
    stream = ts.Stream(ts.StreamingSVD(1, half_life=200), ["a", "b"])
    for start in range(0, 30_000, 1500):
        stream.update({"a": np.arange(start, start + 1500), "b": np.zeros(1500, int)})
    sample, labels = stream.activity.sample.astype(int), stream.labels("a")
    known = sample[sample[:, 2] >= 0]
    assert 0 < len(known) < len(sample)
    assert [labels[own] for own in known[:, 2]] == (known[:, 0] - 1).tolist()
