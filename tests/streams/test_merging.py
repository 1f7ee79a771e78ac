import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import thinstream as ts
from thinstream.cli.app import run
from thinstream.merging import merge


def log(rng, count=4000, users=60):
    """Groups that come and go, so that shards hold different labels in different orders."""
    group = np.minimum(rng.poisson(np.linspace(0.2, 5, count)), 7)
    columns = {name: (group * 7 + rng.zipf(1.6, count)) % users for name in "abc"}
    table = pd.DataFrame({name: [f"u{n}" for n in ids] for name, ids in columns.items()})
    return table.assign(t=np.arange(count) * 1.0, w=rng.random(count))


def fitted(table, model, shared=False):
    modes = list("abc"[: model.order])
    return ts.Stream(model, modes, "t", "w", shared_labels=shared).update(table)


def true_error(stream, table, half_life=np.inf):
    dense = np.zeros(stream.model.shape)
    ids = np.array([stream.ids(mode, table[mode]) for mode in stream.modes])
    weights = (table.w * 0.5 ** ((table.t.max() - table.t) / half_life)).to_numpy()
    known = (ids >= 0).all(axis=0)
    np.add.at(dense, tuple(ids[:, known]), weights[known])
    forgotten = weights[~known] @ weights[~known]
    missed = np.sum((dense - stream.model.result().to_dense()) ** 2)
    return np.sqrt((missed + forgotten) / (np.sum(dense**2) + forgotten))


def split(table, count, how):
    key = table.index % count if how == "dealt" else table.index * count // len(table)
    return [part for _, part in table.groupby(key)]


@pytest.mark.parametrize(("count", "how"), [(4, "dealt"), (64, "in turn"), (70, "dealt")])
@pytest.mark.parametrize("settings", [{}, {"half_life": 900}, {"window": 1500}])
def test_shards_merge_to_the_single_fit(rng, count, how, settings):
    table = log(rng)
    single = fitted(table, ts.StreamingSVD(3, **settings)).refresh()
    whole = merge(fitted(part, ts.StreamingSVD(3, **settings)) for part in split(table, count, how))
    assert (whole.rows, whole.model.now) == (single.rows, single.model.now)
    assert_allclose(whole.model.result().s, single.model.result().s, rtol=1e-3)
    assert_allclose(whole.predict(table), single.predict(table), atol=0.02 * single.model.norm)
    assert whole.model.error == pytest.approx(single.model.error, rel=0.02)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: ts.StreamingSVD(3), lambda: ts.StreamingTucker((3, 3, 3))]
)
def test_the_error_is_exact_and_the_shards_stay(rng, make, shared):
    table = log(rng)
    shards = [fitted(part, make(), shared) for part in [table[:0], *split(table[:3000], 4, "turn")]]
    before = pickle.dumps(shards)
    whole = merge(shards).update(table[3000:]).refresh()
    assert pickle.dumps(shards) == before
    assert whole.model.error_is_exact
    assert whole.model.error == pytest.approx(true_error(whole, table))
    assert whole.model.error <= 1.02 * fitted(table, make(), shared).refresh().model.error


def test_shards_that_keep_no_cells_give_a_bound(rng):
    table = log(rng, 1000)
    whole = merge(fitted(p, ts.StreamingSVD(3, rule=ts.Brand())) for p in split(table, 4, "turn"))
    assert not whole.model.error_is_exact
    assert true_error(whole, table) <= min(whole.model.error, 0.8)


def test_forgotten_labels_and_reused_ids(rng):
    def rotating(start):
        steps = np.arange(start, start + 24_000)
        return pd.DataFrame({"a": steps // 2, "b": steps // 50, "t": steps % 24_000, "w": 1.0})

    tables, shards = [rotating(0), rotating(100_000)], []
    for table in tables:
        shards.append(fitted(table[:0], ts.StreamingSVD(2, half_life=30)))
        for part in split(table, 12, "turn"):
            shards[-1].update(part)
    assert None in shards[0].labels("a")
    whole, fresh = merge(shards), pd.DataFrame({"a": [-1], "b": [-2], "t": [23_999], "w": [50.0]})
    table = pd.concat([*tables, fresh])
    assert true_error(whole.update(fresh).refresh(), table, 30) <= whole.model.error
    assert whole.strongest(1)["a"][0][0].label == -1


def test_the_activity_sample_is_of_true_rows(rng):
    table = log(rng, 30_000)
    whole = merge(fitted(part, ts.StreamingSVD(2)) for part in (table[:20_000], table[20_000:]))
    times, weights, first, _ = whole.activity.sample.T
    assert len(times) * whole.activity.stride == pytest.approx(30_000, rel=0.01)
    assert np.mean(times < 20_000) == pytest.approx(2 / 3, rel=0.01)
    rows = table.iloc[times.astype(int)]
    assert_allclose(weights, rows.w)
    assert_allclose(first, whole.ids("a", rows.a))


def test_bare_models_merge_by_id():
    parts = [ts.Events([[0, 0]], [3], [0]), ts.Events([[0, 0], [2, 1]], [1, 1], [1, 1])]
    whole = merge([ts.StreamingSVD(2, half_life=1).update(part) for part in parts])
    assert_allclose(whole.result().to_dense(), [[2.5, 0], [0, 0], [0, 1]], atol=1e-12)


def stream(modes="ab", rank=1, when=(1,), **settings):
    time = settings.pop("time", "t")
    empty = ts.Stream(ts.StreamingSVD(rank, **settings), list(modes), time)
    return empty.update({"a": ["x"], "b": ["y"], "t": list(when)})


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (lambda: [], "at least one"),
        (stream, "takes a list"),
        (lambda: [stream(), stream("ba")], "modes is a,b in shard 0, but b,a in shard 1"),
        (lambda: [stream(), stream(rank=2)], "ranks is"),
        (lambda: [stream(), stream(half_life=2)], "half_life is None"),
        (lambda: [stream(), stream().model], "but a StreamingSVD in shard 1"),
        (lambda: [ts.StreamingCP(2)], "shard 0 is a StreamingCP"),
        (lambda: [stream(half_life=2, time=None)] * 2, "explicit times"),
        (lambda: [stream(half_life=2), stream(half_life=2, when=["2024-01-02"])], "dates"),
    ],
)
def test_what_cannot_merge_is_named(shards, message):
    with pytest.raises(ts.InputError, match=message):
        merge(shards())


def test_the_command(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = log(rng)
    for name, part in zip("xy", split(table, 2, "turn"), strict=True):
        ts.save(fitted(part, ts.StreamingSVD(3)), f"{name}.thin")
    assert run(["merge", "x.thin", "y.thin", "-o", "all.thin", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["rows"] == len(table)
    assert summary["relative_error"] == pytest.approx(true_error(ts.load("all.thin"), table))
    assert run(["merge", "x.thin", "y.thin"]) == 0
    assert "Merged 2 shards" in capsys.readouterr().out
    for arguments, message in [
        (["x.thin", "./x.thin"], "count twice"),
        (["x.thin", "all.thin", "-o", "all.thin"], "overwrite"),
        (["x.thin", "z.thin"], "z.thin"),
    ]:
        assert run(["merge", *arguments]) == 1
        assert message in capsys.readouterr().err
