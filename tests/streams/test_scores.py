import copy
import math
from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import thinstream as ts
from thinstream.streams.scores import scorer
from thinstream.streams.scores.keys import hash_labels, subject_keys
from thinstream.streams.scores.scorer import Scorer

MODELS = {
    "svd": lambda: (ts.StreamingSVD(4), {}),
    "decayed": lambda: (ts.StreamingSVD(4, half_life=20_000), {}),
    "cp": lambda: (ts.StreamingCP(4), {"every": 500}),
}


def office(count=12_000, seed=0):
    """Six teams of 20, in which each writes to a few colleagues."""
    rng = np.random.default_rng(seed)
    src = rng.integers(0, 120, count)
    dst = src // 20 * 20 + (src + rng.geometric(0.3, count)) % 20
    return pd.DataFrame({"src": src, "dst": dst, "t": np.arange(count) + 0.5})


def with_block(table, start, seed=0):
    rng, table = np.random.default_rng(seed), table.copy()
    rows = start + rng.choice(400, 60, replace=False)
    table.loc[rows, "src"] = rng.choice([3, 27, 44], 60)
    table.loc[rows, "dst"] = rng.choice([61, 75, 88, 99, 110], 60)
    return table, np.isin(np.arange(len(table)), rows)


def stream_of(kind="svd", **options):
    model, more = MODELS[kind]()
    return ts.Stream(model, ["src", "dst"], "t", **more, **options)


def auc(truth, scores):
    return np.sort(scores[~truth]).searchsorted(scores[truth]).mean() / (~truth).sum()


def hashed(table, modes=("src", "dst")):
    return np.stack([hash_labels([pa.array(table[mode])]) for mode in modes])


def slow_scores(keys, times):
    """docs/scores.md, with every count summed afresh from all the earlier events."""
    count, subjects = len(keys), keys.shape[1] - 1
    learned, novel, scores = np.zeros((3, count))
    clock = np.cumsum(1 / np.maximum(np.arange(count) / 4, 1000))
    usual, norms = np.full((subjects, 3), 100.0), defaultdict(lambda: [0.0, 0.0, 0.5])
    strengths, factors, degrees, misfits = np.full(16, 20.0), {}, defaultdict(int), {}
    bar, streak, rate, rates, span = 2.0, 0, 0.0, 0.0, 0.0
    for n, row in enumerate(keys.tolist()):
        mine = np.array([keys[:n, m] == row[m] for m in range(subjects)])
        ages = n - np.arange(n)
        windows = [np.exp(-ages / w) for w in (50, 300, 3000)] + [np.exp(clock[:n] - clock[n])]
        sizes = [window.sum() + 1 for window in windows]
        brief, short, long, probation = (mine @ window for window in windows)
        accepted, aged = learned[:n] * (1 - windows[3]), learned[:n] * (1 - windows[2])
        share, settled = mine @ accepted / (accepted.sum() + 20), mine @ aged
        rooms = [
            np.minimum((size - seen + pad) / (size * (1 - share) + pad), 1)
            for size, seen, pad in ((sizes[0], brief, 3), (sizes[1], short, 20))
        ]
        crowding = max(1, *(usual[:, 0] / usual[:, 2] / rooms[0]))
        still = (short + 3) / (share * sizes[1] + 3)
        lasting = max(1, *np.minimum((probation + 300) / (share * sizes[3] + 300), still**2))
        left = np.minimum(rooms[1] * usual[:, 2] / usual[:, 1], 1)
        learn = learned[n] = max(left.min() ** 3, 0.002)
        for m in range(subjects):
            trust = max(np.delete(left, m).min() ** 3, 0.002) if m == left.argmin() else learn
            usual[m] += trust * np.array([rooms[0][m], rooms[1][m], 1])

        if row[0] not in misfits:
            prior = strengths / strengths.sum()
            odds = prior.copy()
            for key in row[1:-1]:
                start = np.array([1 + (key >> 4 * k & 15) / 15 for k in range(16)]) / 16
                smooth = factors.setdefault(key, start) + 0.3 * prior
                odds *= smooth / smooth.sum() / prior
            misfits[row[0]], part = -math.log(odds.sum()), odds**1.5 / (odds**1.5).sum()
            strengths = strengths * (1 - 4 / (len(misfits) + 320)) + part
            for key in row[1:-1]:
                degrees[key] += 1
                factors[key] = factors[key] * (1 - 4 / (degrees[key] + 5)) + part
        replies = learned[:n] @ (keys[:n, 0] == row[-1]) * (row[-1] != row[0])
        novel[n] = 1 / (1 + settled[0] + replies * (settled[0] < 100))
        fresh, older = mine @ (novel[:n] * windows[1]), mine @ (novel[:n] * windows[2])
        surges = (fresh - fresh[0] + 0.5) / ((older - fresh) * sizes[1] / sizes[2] + 0.5)
        changes = (fresh + 1) / (short * (mine @ (novel[:n] * aged) + 2) / (settled + 2) + 1)
        novelty = 0.7 + novel[n] * (4.1 + misfits[row[0]])
        for m in range(1, subjects):
            norm, around = norms[m, settled[m] < 1], long[m] - short[m]
            deviation = math.log(surges[m] * changes[m] ** 2) - norm[1]
            term = 2.2 * deviation / math.sqrt(norm[2] + 0.5) - 4.8 / (1 + settled[m])
            novelty += (term - 3.6 * around / (around + 1)) / (subjects - 1)
            norm[0] += learn
            norm[1] += learn / (norm[0] + 20) * deviation
            norm[2] += learn / (norm[0] + 20) * (deviation**2 - norm[2])
        normal = settled[0] / (learned[:n].sum() + 100)
        back, run = ((x[0] + 1) / (normal * sizes[k] + 1) for k, x in ((1, short), (0, brief)))
        novelty += 0.9 * math.log(surges[1:].min() * back**5 / run**6)

        gap = times[n] - times[n - 1] if n else 0
        span += gap
        rate *= math.exp(-gap * learned.sum() / (16 * span)) if gap else 1
        rates += learn * rate
        haste = max((rate + 1) / (rates / learned.sum() + 1), 1)
        haste += (haste - 1) ** 3 / 100
        rate += 1
        burst = (short[0] + 10) / (share[0] * sizes[1] + 10)
        flood = 1.2 * math.log(crowding * burst) + 2 * math.log(lasting) + 0.75 * math.log(haste)
        raised = max(flood - 1, 3 + 6 * math.log(flood / bar)) if flood > bar / 2 else flood - 1
        streak = streak + 1 if flood > bar else 0
        push = (flood > bar) / (1 + streak / 20) - 0.01
        bar = max(bar + learn * (0.002 + 30 / (n + 1001)) * push, 1)
        scores[n] = np.logaddexp(raised, novelty)
    return scores


@pytest.mark.parametrize("modes", [("src", "dst"), ("src", "dst", "port")])
def test_the_kernel_agrees_with_sums_over_the_past(rng, modes):
    table, _ = with_block(office(1500), 700)
    table.loc[1200:1400, ["src", "dst"]] = 5, 77
    table["port"], times = rng.integers(0, 3, 1500), rng.exponential(1, 1500).cumsum()
    labels = hashed(table, modes)
    expected = slow_scores(subject_keys(labels), times)
    np.testing.assert_allclose(Scorer(len(modes)).learn(labels, times)[0], expected, atol=0.01)


def test_keys_tell_labels_apart_however_they_are_stored():
    texts = [
        "7",
        "007",
        "7\0",
        "\x007",
        "é",
        *("x" * n for n in range(1, 40)),
        *map(str, range(8, 9999)),
    ]
    keys = hash_labels([pa.array(texts[:9]), pa.array(texts[9:]).dictionary_encode()])
    assert len(set(keys)) == len(texts)
    assert hash_labels([pa.array([9998, 7])]).tolist() == [keys[-1], keys[0]]


@pytest.mark.parametrize("kind", MODELS)
def test_a_planted_block_is_the_top_alert(kind):
    table, truth = with_block(office(), 9000)
    stream = stream_of(kind, scores=True)
    assert auc(truth, stream.score(table)) > 0.97
    alert = stream.update(table).alerts()[0]
    assert 9000 < alert.first_row < alert.last_row <= 9400
    assert alert.rows > 30
    assert alert.seen > 3 * alert.expected
    named = {int(label) for labels in alert.labels.values() for label in labels}
    assert len(named) > 1
    assert named <= {3, 27, 44, 61, 75, 88, 99, 110}


@pytest.mark.parametrize("kind", MODELS)
def test_scores_are_causal_and_free_of_batches_and_saves(kind, tmp_path):
    table, _ = with_block(office(20_000), 16_200)
    whole = stream_of(kind).score(table)
    assert np.isfinite(whole).all()
    stream, parts = stream_of(kind), []
    for start, stop in ((0, 1), (1, 1), (1, 700), (700, 16_400), (16_400, 20_000)):
        parts.append(stream.score(table[start:stop]))
        ts.save(stream.update(table[start:stop]), tmp_path / "s.thin")
        stream = ts.load(tmp_path / "s.thin")
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    assert stream.alerts(1) == stream_of(kind, scores=True).update(table).alerts(1)


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_scoring_changes_nothing(kind, scores, tmp_path):
    stream = stream_of(kind, scores=scores).update(office(3000))
    later = office(3500)[3000:].assign(src=lambda table: table.src + 100)
    ts.save(stream, tmp_path / "before")
    first = stream.score(later)
    np.testing.assert_array_equal(stream.score(later), first)
    ts.save(stream, tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    np.testing.assert_array_equal(ts.load(tmp_path / "before").score(later), first)
    np.testing.assert_array_equal(copy.deepcopy(stream).score(later), first)


@pytest.mark.parametrize(
    "model",
    [
        lambda: ts.StreamingSVD(6),
        lambda: ts.StreamingTucker((6, 6), half_life=3000),
        lambda: ts.StreamingSVD(12, rule=ts.Brand()),
        lambda: ts.StreamingCP(8),
    ],
)
def test_a_stream_without_counts_scores_from_its_model(model):
    table, truth = with_block(office(), 11_000)
    model = model()
    stream = ts.Stream(model, ["src", "dst"], "t", every=500 if hasattr(model, "loss") else None)
    assert not stream.update(table[:10_000]).scores.kept
    assert auc(truth[10_000:], stream.score(table[10_000:])) > 0.95


def test_a_new_pair_is_measured_against_the_communities(rng):
    team = rng.integers(0, 4, 8000)
    table = {"a": team * 80 + rng.integers(0, 80, 8000), "b": team * 80 + rng.integers(0, 80, 8000)}
    stream = ts.Stream(ts.StreamingSVD(4), ["a", "b"]).update(table)
    met = set(zip(*table.values(), strict=True))
    pairs = [(a, b) for a, b in rng.integers(0, 320, (300, 2)) if not {(a, b), (b, a)} & met]
    scores = np.array([stream.score({"a": [a], "b": [b]})[0] for a, b in pairs])
    assert auc(np.array([a // 80 != b // 80 for a, b in pairs]), scores) > 0.95


def test_a_flood_is_not_learned_as_normal():
    table = office(40_000)
    table.loc[10_000:19_999, ["src", "dst"]] = table.loc[35_000:35_999, ["src", "dst"]] = 1, 2
    stream = stream_of(scores=True)
    scores = stream.score(table)
    assert min(scores[10_300:20_000].min(), scores[35_300:36_000].min()) > 8
    assert np.quantile(scores[21_000:35_000], 0.95) < 4
    first, second = sorted(stream.update(table).alerts(2), key=lambda alert: alert.first_row)
    assert (first.kind, first.labels) == ("flood", {"src": ["1"], "dst": ["2"]})
    assert first.rows == pytest.approx(10_000, rel=0.02)
    assert second.first_row == pytest.approx(35_000, abs=200)
    assert "src = 1, dst = 2 had 300 of the last 300 rows, expected " in first.reason


def test_a_lasting_change_becomes_normal():
    table = office(60_000)
    table.loc[10_000:, ["src", "dst"]] += 1000
    scores = stream_of().score(table)
    assert np.median(scores[-5000:]) < np.median(scores[5000:10_000]) + 0.5


def test_a_rush_of_ordinary_rows_shows_in_their_times(rng):
    gaps, truth = rng.exponential(1, 12_000), np.arange(12_000) // 500 == 20
    table = office().assign(t=np.where(truth, gaps / 100, gaps).cumsum())
    stream = stream_of(scores=True)
    assert auc(truth, stream.score(table)) > 0.95
    assert stream.update(table).alerts()[0].kind == "rate"


@pytest.mark.parametrize("unit", [1e-9, 1, -1e12])
def test_a_weight_is_measured_against_its_cell(rng, unit):
    table = office().assign(w=lambda t: unit * 10.0 ** (t.src % 4) * rng.lognormal(0, 0.3, len(t)))
    row = table[(table.src % 4 == 0) & (table.dst == table.src + 1)].index[-1]
    table.loc[row, "w"] *= 100  # which is ordinary for other senders
    alert = stream_of(weight="w", scores=True).update(table).alerts()[0]
    assert (alert.kind, alert.first_row) == ("weight", row + 1)
    assert alert.expected == pytest.approx(unit, rel=0.3)


def test_the_first_rows_raise_no_alert():
    table, stream = office(), stream_of(scores=True)
    table.loc[:150, ["src", "dst"]] = 3, 4
    assert stream.score(table).max() > 6
    assert not stream.update(table).alerts()


def test_modes_that_follow_the_clock_are_no_flood():
    table, truth = with_block(office(30_000), 27_000)
    table["t"] = 1.7e9 + table.t * 9
    for mode in ("t:hour", "t:1h"):
        stream = ts.Stream(ts.StreamingTucker((2, 2, 2)), ["src", "dst", mode], "t")
        scores = stream.score(table)
        assert auc(truth, scores) > 0.93
        assert np.mean(scores[~truth] > 6) < 0.01


@pytest.mark.parametrize("order", [1, 2, 8])
def test_scores_stay_finite(rng, order):
    extremes = [0, 1, -1, 1e-300, 1e300, -1e300, 5e-324, 1.7e308]
    for labels in (np.zeros((order, 3000)), rng.integers(0, 2**60, (order, 3000))):
        for times in (np.zeros(3000), rng.choice(extremes, 3000), -np.arange(3000.0)):
            for weights in (np.zeros(3000), rng.choice(extremes, 3000)):
                scores, _ = Scorer(order).learn(labels.astype(np.uint64), times, weights)
                assert np.abs(scores).max() < 1e4


def test_memory_is_bounded_and_the_regulars_are_kept(monkeypatch):
    monkeypatch.setattr(scorer, "MOST_RECORDS", 1 << 14)
    monkeypatch.setattr(scorer, "_SEGMENT", 1 << 10)
    table, truth = with_block(office(60_000), 55_000)
    passing = (np.arange(60_000) % 2 == 0) & ~truth
    table.loc[passing, "src"] = table.loc[passing, "dst"] = 1000 + np.flatnonzero(passing)
    labels, whole, parts = hashed(table), Scorer(2), Scorer(2)
    scores = whole.learn(labels)[0]
    assert len(whole._records) <= 1 << 14
    assert auc(truth, scores) > 0.95
    pieces = [parts.learn(piece)[0] for piece in np.array_split(labels, 7, axis=1)]
    np.testing.assert_array_equal(np.concatenate(pieces), scores)


def test_slices_are_scored_by_volume_and_by_misfit(rng):
    table = office(40_000)
    table.loc[30_000:30_499, "dst"] = rng.integers(0, 120, 500)
    table = pd.concat([table[:20_000], table[20_500:], table[25_000:25_500]])
    stream = stream_of("cp").update(table).flush()
    scores = stream.slice_scores()
    assert len(scores) == len(stream.slices()) == 80
    assert set(np.flatnonzero(scores > 4)) == {40, 50, 60}
    with pytest.raises(ts.InputError, match="StreamingCP"):
        stream_of().slice_scores()


def test_a_refused_table_leaves_the_counts_alone():
    stream = stream_of(scores=True).update(office(500))
    before = stream.score(office(50))
    for method in (stream.score, stream.update):
        with pytest.raises(ts.InputError, match="row 1, column t"):
            method({"src": [1, 2], "dst": [3, 4], "t": [1, math.inf]})
    np.testing.assert_array_equal(stream.score(office(50)), before)
