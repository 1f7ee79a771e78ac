"""`Stream`: labels in, labels out, and the right matrix in between."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import thinstream as ts
from thinstream.streams import feeding, slices
from thinstream.streams.audit import Audit

TRIPS = {
    "src": ["a", "b", "a", "c", "a"],
    "dst": ["007", "7", "NA", "007", "007"],
    "n": [1.0, 2.0, 3.0, 4.0, 5.0],
}
MATRIX = [[6, 0, 3], [0, 2, 0], [4, 0, 0]]


def svd_stream(rank=3, half_life=None, **options):
    return ts.Stream(ts.StreamingSVD(rank, half_life), ["src", "dst"], **options)


def cp_stream(loss="poisson", rank=2, **options):
    return ts.Stream(ts.StreamingCP(rank, loss), ["src", "dst"], "day", every=1, **options)


def saved(stream, tmp_path):
    ts.save(stream, tmp_path / "stream.thin")
    return (tmp_path / "stream.thin").read_bytes()


def days(rng, rows=3000):
    src = rng.integers(0, 8, rows)
    dst = src // 4 * 5 + rng.integers(0, 5, rows)
    return pa.table({"src": src, "dst": dst, "day": np.sort(rng.integers(0, 30, rows))})


TABLES = {
    "dict": dict,
    "pandas": lambda c: pd.DataFrame(c | {"junk": [object(), 1, "x", None, 2.0]}),
    "pandas objects": lambda c: pd.DataFrame(c, dtype=object),
    "pandas categories": lambda c: pd.DataFrame(c).astype(
        {"src": pd.CategoricalDtype(list("zcba"))}
    ),
    "polars": pl.DataFrame,
    "polars categories": lambda c: pl.DataFrame(c).cast({"src": pl.Categorical}),
    "arrow": lambda c: pa.concat_tables([pa.table(c)[:2], pa.table(c)[2:]]),
    "arrow batch": pa.record_batch,
    "arrow reader": lambda c: pa.table(c).to_reader(),
    "other case": lambda c: {f" {name.upper()}": values for name, values in c.items()},
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_matrix(kind):
    stream = svd_stream(weight="n").update(TABLES[kind](TRIPS)).refresh()
    assert (stream.labels("src"), stream.labels(1)) == (["a", "b", "c"], ["007", "7", "NA"])
    np.testing.assert_allclose(stream.model.result().to_dense(), MATRIX, atol=1e-9)
    assert (stream.rows, stream.shape) == (5, (3, 3))


def test_labels_come_back_out():
    stream = svd_stream(weight="n").update(TRIPS).refresh()
    U = np.linalg.svd(MATRIX).U
    factor = stream.factor("src")
    assert factor["src"].to_pylist() == ["a", "b", "c"]
    np.testing.assert_allclose(np.abs(factor["component_1"]), np.abs(U[:, 0]), atol=1e-9)
    assert [member.label for member in stream.strongest(2)["src"][0]] == ["a", "c"]
    assert stream.ids("dst", ["NA", "new", 7 * "7"]).tolist() == [2, -1, -1]
    asked = {"src": ["c", "new"], "dst": ["007", "007"]}
    np.testing.assert_allclose(stream.predict(asked), [4, 0], atol=1e-9)
    assert stream.shape == (3, 3)


def test_integers_stay_integers_until_text_joins_them():
    stream = svd_stream().update({"src": [7, 10**15], "dst": [date(2024, 1, 31)] * 2})
    stream.update(pd.DataFrame({"src": [7.0, 1e15], "dst": ["2024-01-31"] * 2}))
    assert (stream.labels(0), stream.labels(1)) == ([7, 10**15], ["2024-01-31"])
    stream.update({"src": ["7", "007"], "dst": ["x", "x"]})
    assert stream.labels(0) == ["7", str(10**15), "007"]


def test_an_empty_table_changes_nothing():
    stream = svd_stream(time="t", weight="n")
    for empty in (dict, pd.DataFrame, pl.DataFrame):
        stream.update(empty({"src": [], "dst": [], "t": [], "n": []}))
    assert (stream.rows, stream.labels(0), stream.factor(0).num_rows) == (0, [], 0)


def test_shared_labels_make_a_square_matrix():
    stream = svd_stream(shared_labels=True).update({"src": ["a", "b"], "dst": ["b", "c"]}).refresh()
    assert stream.labels(0) == stream.labels(1) == ["a", "b", "c"]
    expected = [[0, 1, 0], [0, 0, 1], [0, 0, 0]]
    np.testing.assert_allclose(stream.model.result().to_dense(), expected, atol=1e-9)
    assert stream.model.now == 2


@pytest.mark.parametrize(
    "times",
    [
        ["2024-01-31 02:00", "2024-01-31 00:00"],
        pd.to_datetime(["2024-01-31 02:00", "2024-01-31 00:00"]).tz_localize("Asia/Tokyo"),
        pd.to_timedelta([2, 0], "h"),
        [7200, 0],
    ],
)
def test_a_late_row_counts_at_its_own_time(times):
    stream = svd_stream(half_life=3600, time="t")
    stream.update({"src": ["a", "b"], "dst": ["x", "y"], "t": times})
    np.testing.assert_allclose(stream.model.result().s, [1, 0.25])


def test_hours_are_local_and_any_order_works():
    when = pd.to_datetime(["2024-07-01 09:30", "2024-01-06 23:00"]).tz_localize("America/New_York")
    stream = ts.Stream(ts.StreamingCP(1), ["t:hour", "t:weekday", "x"])
    stream.update(pd.DataFrame({"t": when, "x": ["p", "q"]}))
    assert (stream.labels("t:hour"), stream.labels(1)) == ([9, 23], ["Mon", "Sat"])
    assert (len(stream.model), stream.model.shape) == (1, (2, 2, 2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": [1, float("nan")]}, "row 1, column n"),
        ({"n": [1, float("inf")]}, "row 1, column n: 'inf'"),
        ({"n": [1, 1e300]}, "limit"),
        ({"n": ["1", "many"]}, "row 1, column n: 'many'"),
        ({"n": [[1], [2]]}, "column n holds list"),
        ({"src": ["new", None]}, "row 1, column src: the value is missing"),
        ({"src": ["new", ""]}, "row 1, column src: the cell is empty"),
        ({"src": ["new", 3]}, "column src must be a sequence of one type"),
        ({"src": ["new"]}, "one length"),
        ({"t": ["01/02/2024"] * 2}, "give time_format"),
        ({"t": ["13/02/2024", "soon"]}, "row 1, column t"),
    ],
)
def test_a_refused_table_changes_nothing(tmp_path, change, message):
    stream = svd_stream(time="t", weight="n").update(TRIPS | {"t": ["2024-01-01"] * 5})
    before = saved(stream, tmp_path)
    table = {"src": ["new", "a"], "dst": ["7", "newer"], "n": [1, 1], "t": ["2024-01-02"] * 2}
    with pytest.raises(ts.InputError, match=message):
        stream.update(table | change)
    assert saved(stream, tmp_path) == before


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: svd_stream().update({"from": [], "dst": []}), "its columns are from, dst"),
        (lambda: svd_stream().update([["a", "b"]]), "not a list"),
        (lambda: ts.Stream(ts.StreamingSVD(), "ab"), "list of column names"),
        (lambda: ts.Stream(ts.StreamingSVD(), ["a", "b", "c"]), "has 2 modes"),
        (lambda: ts.Stream(ts.StreamingSVD(), ["a", "a"]), "twice"),
        (lambda: ts.Stream(ts.StreamingSVD().update(np.eye(2)), ["a", "b"]), "empty one"),
        (lambda: ts.Stream(ts.StreamingCP(2), ["a", "b"], "t"), "needs every"),
        (lambda: svd_stream(time="t", every="1d"), "every is for a StreamingCP"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises(ts.InputError, match=message):
        make()


def rotating(step, rows=2000):
    names = [f"{step}-{k}" for k in range(rows)]
    return {"src": ["hub"] * rows + names, "dst": ["hub"] * rows + names[::-1]}


@pytest.mark.parametrize("shared", [False, True])
def test_faded_labels_are_forgotten_and_their_ids_reused(shared):
    stream = svd_stream(1, half_life=500, shared_labels=shared)
    for step in range(40):
        stream.update(rotating(step))
    assert max(stream.model.shape) < 10_000  # of 80,000 labels
    assert stream.refresh().ids("src", ["0-0", "hub"]).tolist() == [-1, 0]
    ages = np.arange(160_000)[::-1][np.arange(160_000) % 4000 < 2000]
    hub = stream.predict({"src": ["hub"], "dst": ["hub"]})
    np.testing.assert_allclose(hub, np.sum(0.5 ** (ages / 500)), rtol=1e-4)
    assert stream.labels("src")[stream.ids("src", ["39-1999"])[0]] == "39-1999"
    assert len(stream.labels("src")) == len(stream.model.result().U)


def test_a_resumed_stream_equals_an_unbroken_one(tmp_path):
    unbroken, resumed = svd_stream(2, half_life=500), svd_stream(2, half_life=500)
    for step in range(8):
        unbroken.update(rotating(step))
        saved(resumed.update(rotating(step)), tmp_path)
        resumed = ts.load(tmp_path / "stream.thin")
    assert resumed.factor("src").equals(unbroken.factor("src"))
    assert (resumed.rows, resumed.labels(1)) == (unbroken.rows, unbroken.labels(1))


def test_batches_grow_with_the_model_and_ignore_file_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("thinstream.streams.feeding.LEAST_BATCH", 3)
    rows = [f"{k},{k % 7}\n" for k in range(100)]
    for name, part in {"a": rows[:33], "b": rows[33:]}.items():
        (tmp_path / name).write_text("src,dst\n" + "".join(part))
    stream, sizes = svd_stream(), []
    update = stream.model.update
    stream.model.update = lambda events: (sizes.append(len(events)), update(events))
    stream.read([tmp_path / "a", tmp_path / "b"])
    assert sizes == [24, 24, 48, 4]


def test_the_audit_keeps_the_latest_slices_that_fit(rng, monkeypatch):
    monkeypatch.setattr("thinstream.streams.audit._BLOCK_ROWS", 1000)
    monkeypatch.setattr("thinstream.streams.audit._MOST_BYTES", 2500)
    stream = ts.Stream(ts.StreamingCP(1), ["a", "b"], "t", every=1)
    stream.slicer.audit = Audit(0)
    for day in range(30):
        a, b = rng.integers(0, 10, (2, 200))
        stream.update({"a": a, "b": b, "t": np.full(200, day)})
    error, exact, slices, chance = stream.flush().slicer.audit.relative_error(stream.model)
    assert exact and 0 < slices < 30
    # Poisson counts with a mean of 2 have a variance of 2 and a mean square of 6.
    assert (error, chance) == pytest.approx([(2 / 6) ** 0.5] * 2, rel=0.05)


def test_read_takes_files(tmp_path):
    pd.DataFrame(TRIPS).to_csv(tmp_path / "trips.csv.gz", index=False)
    (tmp_path / "more.csv").write_text("src,dst,n\nz,z,?\n")
    paths = [tmp_path / "trips.csv.gz", tmp_path / "more.csv"]
    stream = svd_stream(weight="n").read(paths, bad_rows=tmp_path / "bad.csv").refresh()
    np.testing.assert_allclose(stream.model.result().to_dense(), MATRIX, atol=1e-9)
    assert "z,z,?" in (tmp_path / "bad.csv").read_text()


@pytest.mark.parametrize("loss", ["poisson", "bernoulli"])
def test_slices_equal_those_fed_to_the_model_directly(rng, tmp_path, loss):
    table = days(rng)
    table = table.filter(table["day"].to_numpy() != 12)
    stream = cp_stream(loss)
    for start in range(0, len(table), 700):  # cuts within slices, with a restart at each
        saved(stream.update(table[start : start + 700]), tmp_path)
        stream = ts.load(tmp_path / "stream.thin")
    assert len(stream.model) == 29
    coords = np.column_stack([stream.flush().ids(name, table[name]) for name in ("src", "dst")])
    direct = ts.StreamingCP(2, loss)
    for day in range(30):
        direct.update(ts.Events(coords[table["day"].to_numpy() == day]))
    np.testing.assert_allclose(stream.model.result().to_dense(), direct.result().to_dense(), 1e-9)
    assert stream.factor("day").to_pylist()[12] == {"day": "12", "component_1": 0, "component_2": 0}


def test_a_long_open_slice_is_summed_as_it_grows(rng, monkeypatch):
    table = days(rng).set_column(2, "day", [np.zeros(3000)])
    whole = cp_stream().update(table).flush()
    monkeypatch.setattr(slices, "_COMPACT_ROWS", 100)
    stream = cp_stream().update(table[:1500]).update(table[1500:])
    assert len(stream.to_state()["slices"]["open"][0][2]) == 40
    np.testing.assert_allclose(stream.flush().predict(table), whole.predict(table))


@pytest.mark.parametrize(
    ("day", "n", "message"),
    [
        ([3, 40], [1, 1], "the slice 3 is closed; this stream takes rows from 29 on"),
        ([30, 10**7], [1, 1], "empty slices lie between 30 and 10000000"),
        ([30, 31], [1, -1], "row 1, column n: '-1' is not 0 or more"),
    ],
)
def test_refused_slices_change_nothing(rng, tmp_path, day, n, message):
    stream = cp_stream(weight="n").update(days(rng).append_column("n", [np.ones(3000)]))
    before = saved(stream, tmp_path)
    with pytest.raises(ts.InputError, match=message):
        stream.update({"src": [99, 98], "dst": [1, 2], "day": day, "n": n})
    assert saved(stream, tmp_path) == before


def test_a_slice_that_the_model_refuses_takes_back_those_before_it(tmp_path):
    stream = cp_stream("gamma", 1, weight="n")
    stream.update({"src": [0], "dst": [0], "day": [0], "n": [1]})
    before = saved(stream, tmp_path)
    with pytest.raises(ts.InputError, match="the slice 2"):  # its cell (0, 0) is not above 0
        stream.update({"src": [0, 1, 0], "dst": [0, 0, 0], "day": [1, 2, 3], "n": [1, 1, 1]})
    assert saved(stream, tmp_path) == before


@pytest.mark.parametrize(("loss", "kept"), [("poisson", 30), ("gaussian", 9), ("bernoulli", 30)])
def test_the_audit_matches_the_dense_error(rng, monkeypatch, loss, kept):
    table, audit = days(rng, 600), Audit(0)
    stream = ts.Stream(ts.StreamingCP(2, loss, max_rows=kept), ["src", "dst"], "day", every=1)
    stream.slicer.audit = audit
    model = stream.update(table).flush().model.result().to_dense()
    data = np.zeros((*stream.shape, 30))
    np.add.at(data, (stream.ids(0, table[0]), stream.ids(1, table[1]), table["day"].to_numpy()), 1)
    data = data[..., -kept:]
    if loss == "bernoulli":
        data, model = np.sign(data), model / (1 + model)
    true = np.linalg.norm(data - model) / np.linalg.norm(data)
    error, exact, *_ = audit.relative_error(stream.model)
    assert exact and error == pytest.approx(true)
    assert stream.slices() == [str(day) for day in range(30 - kept, 30)]
    monkeypatch.setattr("thinstream.streams.audit._MOST_VISITED", 0)
    bound, exact, *_ = audit.relative_error(stream.model)
    assert exact == (loss != "bernoulli") and bound >= error


@pytest.mark.parametrize(
    "model",
    [
        lambda: ts.StreamingSVD(1, window=3),
        lambda: ts.StreamingTucker((1, 1), window_events=3000),
        lambda: ts.StreamingCP(1, half_life=0.3),
    ],
)
def test_windows_and_slices_forget_labels_too(model):
    model = model()
    every = 1 if hasattr(model, "loss") else None
    stream = ts.Stream(model, ["src", "dst"], "t", every=every)
    for step in range(30):
        stream.update(rotating(step, 1000) | {"t": [step] * 2000})
    assert max(stream.refresh().model.shape) < 10_000  # of 30,000 labels
    assert (stream.ids("src", ["0-0", "29-0", "hub"]) >= 0).tolist() == [False, True, True]
    assert stream.strongest(1)["src"][0][0].label == "hub"


def test_late_rows_count_in_their_own_slice(rng):
    table = days(rng)
    late = table.take(np.argsort(table["day"].to_numpy() + rng.random(len(table)) * 2))
    stream = cp_stream(lateness=2)
    for start in range(0, len(late), 50):
        stream.update(late[start : start + 50])
    totals = stream.flush().model.result().to_dense().sum(axis=(0, 1))
    np.testing.assert_allclose(totals, np.bincount(table["day"]), rtol=1e-2)


def test_a_refreshed_slice_can_take_more_rows(rng, tmp_path):
    table = days(rng)
    saved(cp_stream().update(table[:1550]).refresh(), tmp_path)
    stream = ts.load(tmp_path / "stream.thin")
    assert len(stream.model) == table["day"][1549].as_py() + 1 == table["day"][1550].as_py() + 1
    whole = cp_stream().update(table).refresh().model.result().to_dense()
    np.testing.assert_allclose(
        stream.update(table[1550:]).refresh().model.result().to_dense(), whole
    )


def test_batches_do_not_grow_with_a_fading_stream(tmp_path, monkeypatch):
    for name in ("FIRST_BATCH", "LEAST_BATCH"):
        monkeypatch.setattr(feeding, name, 500)
    sizes, add = [], ts.Stream._add

    def noting(stream, rows):
        sizes.append(rows.size)
        add(stream, rows)

    monkeypatch.setattr(ts.Stream, "_add", noting)
    path = tmp_path / "log.csv"
    path.write_text("a,b\n" + "".join(f"{k // 7},{k // 50 + k % 7}\n" for k in range(20_000)))
    ts.Stream(ts.StreamingSVD(2, half_life=100), ["a", "b"]).read(path)
    assert sum(sizes) == 20_000 and max(sizes) < 1000
