"""--scores, query and export."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import thinstream as ts
from thinstream.cli import app
from thinstream.streams.scores.file import ScoresFile

COMMANDS = {
    "svd": "svd --modes src,dst --time t --rank 3",
    "tucker": "tucker --modes src,dst,port --time t --rank 3,2,2",
    "cp": "cp --modes src,dst --time t --every 100 --rank 3",
}


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *more, code=0):
        found, printed = app.run([*line.split(), *more]), capsys.readouterr()
        assert found == code, printed.err
        return json.loads(printed.out) if "--json" in line else printed.out + printed.err

    return run


@pytest.fixture
def table(rng, run):
    src = rng.integers(0, 30, 5000)
    table = pd.DataFrame({"src": src, "dst": src // 10 * 10 + rng.integers(0, 10, 5000)})
    table.loc[4000:4399] = 7, 25
    table = table.map("h{}".format).assign(port=rng.integers(0, 3, 5000), t=np.arange(5000))
    table.to_csv("in.csv", index=False)
    return table


@pytest.mark.parametrize("kind", COMMANDS)
def test_the_file_has_the_scores_of_python(run, table, kind):
    summary = run(f"{COMMANDS[kind]} in.csv --scores s.csv --json")
    modes = summary["modes"]
    expected = ts.Stream(ts.StreamingTucker((1,) * len(modes)), modes, "t").score(table)
    found = pd.read_csv("s.csv")
    assert found.row.tolist() == list(range(1, 5001))
    np.testing.assert_allclose(found.score, expected, atol=1e-4)
    assert summary["alerts"][0]["labels"]["dst"] == ["h25"]
    assert "Top alerts" in (text := run(f"{COMMANDS[kind]} in.csv --scores s.csv"))
    assert summary["alerts"][0]["reason"] in text
    assert ("Unusual slices: 4000 " in text) == (kind == "cp")
    assert "alerts" not in run(f"{COMMANDS[kind]} in.csv --json")


def test_cp_scores_in_time_order_and_writes_in_input_order(run, table):
    run(f"{COMMANDS['cp']} in.csv --scores sorted.csv")
    shuffled = table.sample(frac=1, random_state=0)
    shuffled.to_csv("in.csv", index=False)
    run(f"{COMMANDS['cp']} in.csv --scores s.csv")
    expected = pd.read_csv("sorted.csv").score[shuffled.index]
    np.testing.assert_array_equal(pd.read_csv("s.csv").score, expected)


@pytest.mark.parametrize("kind", ["svd", "cp"])
def test_bad_rows_keep_their_lines(run, table, kind):
    bad = [0, 17, 18, 4999]
    table.drop(bad).to_csv("good.csv", index=False)
    table.assign(t=table.t.astype(object).mask(table.t.isin(bad), "?")).to_csv("in.csv")
    run(f"{COMMANDS[kind]} good.csv --scores good-scores.csv")
    run(f"{COMMANDS[kind]} in.csv --scores s.csv --bad-rows bad.csv")
    scores = pd.read_csv("s.csv").score
    assert scores[bad].tolist() == [0] * 4
    np.testing.assert_array_equal(scores.drop(bad), pd.read_csv("good-scores.csv").score)


@pytest.mark.parametrize("leftover", ["", "4101,1.0000\n41"])
@pytest.mark.parametrize("kind", ["svd", "cp"])
def test_a_resumed_run_continues_the_file(run, table, kind, leftover):
    whole = run(f"{COMMANDS[kind]} in.csv --scores whole.csv --json")
    line = f"{COMMANDS[kind]} in.csv --scores s.csv -o m.thin --resume --json"
    table[:4100].to_csv("in.csv", index=False)
    run(line)
    Path("s.csv").write_text(Path("s.csv").read_text() + leftover)
    table.to_csv("in.csv", index=False)
    assert run(line)["alerts"] == whole["alerts"]
    assert Path("s.csv").read_text() == Path("whole.csv").read_text()


def test_scores_can_begin_at_a_resume(run, table):
    table[:3000].to_csv("in.csv", index=False)
    run(f"{COMMANDS['svd']} in.csv -o m.thin")
    table.to_csv("in.csv", index=False)
    run(f"{COMMANDS['svd']} in.csv -o m.thin --resume --scores s.csv")
    scores = pd.read_csv("s.csv", index_col="row").score
    assert scores.index.tolist() == list(range(3001, 5001))
    assert scores.loc[4200:4400].min() > max(6, scores.loc[:4000].max())


def test_scores_never_overwrite_the_input(run, table):
    assert "would overwrite" in run(f"{COMMANDS['svd']} in.csv --scores in.csv", code=1)
    assert len(pd.read_csv("in.csv")) == 5000


def test_lines_are_formatted_as_python_would(tmp_path, rng):
    scores = np.float32([0, 0.5, -0.25, 9.99996, -1234.5, *rng.normal(0, 10, 500)])
    file = ScoresFile(tmp_path / "s.csv", 2**32 - 9, patient=False)
    file.take(numbers := 2**32 - 8 + np.arange(len(scores)), scores)
    file.close()
    expected = [f"{row},{score:.4f}" for row, score in zip(numbers, scores.tolist(), strict=True)]
    assert (tmp_path / "s.csv").read_text().splitlines() == ["row,score", *expected]


def test_query(run, table):
    run(f"{COMMANDS['svd']} in.csv -o m.thin --rank 4")
    team = {f"h{n}" for n in range(10, 20)}
    assert {m["label"] for m in run("query m.thin --similar h12 --top 5 --json")["src"]} < team
    assert {m["label"] for m in run("query m.thin --partners h12 --mode dst --json")["src"]} == team
    assert run("query m.thin --component 1 --json")["dst"][0]["label"] == "h25"
    assert "h25" in run("query m.thin --partners h7 --top 1")
    assert "no label 'h99' in src or dst" in run("query m.thin --similar h99", code=1)
    assert "give one of" in run("query m.thin", code=1)
    ts.save(ts.load("m.thin").model, "bare.thin")
    assert "no labels" in run("query bare.thin --component 1", code=1)


def dense(core, factors):
    return (ts.CP if core.ndim == 1 else ts.Tucker)(core, factors).to_dense()


@pytest.mark.parametrize("kind", COMMANDS)
def test_exports_hold_the_model(run, table, kind):
    run(f"{COMMANDS[kind]} in.csv -o m.thin")
    stream = ts.load("m.thin")
    expected = stream.model.result().to_dense()
    for name in ("m.npz", "m.csv", "m.parquet"):
        run(f"export m.thin -o {name}")
    with np.load("m.npz") as arrays:
        core = arrays["core" if kind == "tucker" else "weights"]
        factors = [arrays[f"factor_{mode}"] for mode in range(expected.ndim)]
        np.testing.assert_allclose(dense(core, factors), expected, atol=1e-12)
        assert arrays["labels_1"].tolist() == stream.labels("dst")
        assert len(arrays) == 2 + 2 * expected.ndim
    for frame in (pd.read_csv("m.csv"), pd.read_parquet("m.parquet")):
        parts = frame.groupby(frame["mode"].fillna(""), sort=False)
        blocks = [part.filter(like="component").dropna(axis=1).to_numpy() for _, part in parts]
        np.testing.assert_allclose(
            dense(blocks[0].reshape(core.shape), blocks[1:]), expected, atol=1e-9
        )
        assert frame.label[frame["mode"] == "src"].tolist() == stream.labels("src")


@pytest.mark.parametrize("kind", COMMANDS)
def test_pyttb_reads_the_text_export(run, table, kind):
    ttb = pytest.importorskip("pyttb")
    run(f"{COMMANDS[kind]} in.csv -o m.thin")
    run("export m.thin -o m.txt")
    stream, found = ts.load("m.thin"), ttb.import_data("m.txt")
    if kind == "tucker":
        found = ttb.ttensor(found, [ttb.import_data(f"m.mode-{n}.txt") for n in (1, 2, 3)])
    np.testing.assert_allclose(found.full().data, stream.model.result().to_dense(), atol=1e-9)
    assert Path("m.mode-2.map").read_text().splitlines() == stream.labels("dst")


def test_exported_labels_stay_text(run):
    labels = ["=1+1", " @x", "-2", "\tA", 'a,"b"\nc', "007", "名"]
    stream = ts.Stream(ts.StreamingSVD(1), ["+a", "b"]).update({"+a": labels, "b": labels})
    ts.save(stream, "m.thin")
    Path("out").mkdir()
    assert run("export m.thin -o out --json") == {"files": [str(Path("out/m.csv"))]}
    with open("out/m.csv", encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["mode"] == "'+a"]
    assert [row["label"] for row in rows] == [f"'{label}" for label in labels[:4]] + labels[4:]
    run("export m.thin -o m.parquet")
    assert pd.read_parquet("m.parquet").label.tolist()[1:] == labels * 2


def test_export_refusals(run):
    ts.save(ts.StreamingSVD(2), "empty.thin")
    ts.save(ts.StreamingSVD(1).update(np.eye(3)), "m.thin")
    assert "empty" in run("export empty.thin -o x.csv", code=1)
    assert "should end in" in run("export m.thin -o x.xlsx", code=1)
    assert "disagrees" in run("export m.thin -o x.csv --format npz", code=1)
    assert "would overwrite" in run("export m.thin -o m.thin --format npz", code=1)
    assert "for compressed runs" in run("export m.thin -o x.csv --tol 0.1", code=1)
    assert sorted(path.name for path in Path().iterdir()) == ["empty.thin", "m.thin"]
