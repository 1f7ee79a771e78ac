"""The commands for event tables, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts
from thinstream.cli.app import run

TRIPS = (
    "src,dst,when,n\nann,x,2024-01-01 00:00,8\nbo,y,2024-01-01 02:00,3\nann,x,2024-01-01 01:00,4\n"
)
SVD = "svd trips.csv --modes src,dst"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trips.csv").write_text(TRIPS)


@pytest.fixture
def output(capsys):
    def output(line):
        code, (out, err) = run(line.split()), capsys.readouterr()
        assert (code, err) == (0, "")
        return json.loads(out) if "--json" in line else out

    return output


def process(line, code="", **options):
    program = (
        f"import sys\nfrom thinstream.cli.app import run\nassert not run(sys.argv[1:])\n{code}"
    )
    command = [sys.executable, "-c", program, *line.split()]
    return subprocess.run(command, capture_output=True, check=True, text=True, **options)


def test_a_flow_log_needs_no_columns_named(output):
    Path("conn.log").write_text("#fields\tts\tid.orig_h\tid.resp_h\n0\ta\tb\n3600\ta\tb\n")
    assert output("svd conn.log --half-life 1h --json")["singular_values"] == pytest.approx([1.5])


@pytest.mark.parametrize("option", ["--bad-rows skip", "--scores -", "-o -"])
def test_a_word_that_is_not_meant_as_a_file_is_refused(capsys, option):
    assert run(f"{SVD} {option}".split()) == 1
    assert "the name of a file" in capsys.readouterr().err and os.listdir() == ["trips.csv"]


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ("a b,x,1,1\na\xa0b,x,2,1\n", "'a\\xa0b', with a no-break space, and 'a b' are two"),
        ("a,x,1,1\n" * 99 + "a,x,9e8,1\n" * 99 + "a,x,2,1\n" * 200, "rows of 2 count for next to"),
    ],
    ids=["spaces", "clock"],
)
def test_what_may_be_a_mistake_in_the_data_gets_a_warning(capsys, rows, warning):
    Path("trips.csv").write_text(f"src,dst,when,n\n{rows}", encoding="utf-8")
    assert run(f"{SVD} --time when --half-life 9".split()) == 0
    assert warning in capsys.readouterr().err


def test_svd_matches_a_dense_one(output, rng):
    coords, weights = rng.zipf(1.5, (5000, 2)) % 40, rng.integers(-2, 9, 5000)
    np.savetxt("edges.txt", np.column_stack([coords, weights]), "%d")
    matrix = np.zeros((40, 40))
    np.add.at(matrix, tuple(coords.T), weights)
    values = np.linalg.svdvals(matrix)
    summary = output("svd edges.txt --no-header --modes 1,2 --weight 3 --rank 4 --json -o m.thin")
    assert (summary["rows"], summary["shape"], summary["error_is_exact"]) == (5000, [40, 40], True)
    np.testing.assert_allclose(summary["singular_values"], values[:4], rtol=1e-2)
    best = np.linalg.norm(values[4:]) / np.linalg.norm(values)
    assert summary["relative_error"] == pytest.approx(best, rel=2e-2)
    assert summary["components"][0]["members"]["1"][0]["label"] == "1"
    assert ts.load("m.thin").model.result().s.tolist() == summary["singular_values"]


@pytest.mark.parametrize(
    ("options", "values"),
    [
        ("", [12, 3]),
        ("--time when --half-life 1h", [4, 3]),
        ("--time when --half-life 3600", [4, 3]),
        ("--half-life 1", [6, 1.5]),
        ("--time when --window 90min", [4, 3]),
        ("--window-events 1", [4, 0]),
        ("--rule brand --threads 1", [12, 3]),
        ("--shared-labels", [12, 3, 0, 0]),
    ],
)
def test_svd_options(output, options, values):
    summary = output(f"{SVD} --weight n --json {options}")
    np.testing.assert_allclose(summary["singular_values"], values, atol=1e-9)


def test_tucker_takes_time_bins_as_a_mode(output):
    line = "tucker trips.csv --modes src,dst,when:2h --weight n --rank 2"
    summary = output(f"{line} --json -o m.thin")
    assert (summary["ranks"], summary["shape"]) == ([2, 2, 2], [2, 2, 2])
    assert np.abs(summary["core_values"]) == pytest.approx([12, 3])
    assert summary["components"][1]["members"]["when:2h"][0]["label"] == "2024-01-01 02:00"
    assert "core entry (1,1,1) is 12, 94.1% of the energy" in output(line)


def test_a_bound_has_an_estimate_beside_it(output):
    line = f"{SVD} --weight n --rank 1 --rule brand"
    summary = output(f"{line} --json")
    assert not summary["error_is_exact"] and (summary["relative_error"] or np.inf) >= 3 / 153**0.5
    assert f"about {summary['error_estimate']:.3g}" in output(line)


def test_the_summary_names_labels_error_and_rate(output):
    text = output(f"{SVD} --weight n --rank 1")
    for expected in ("singular value 12", "ann (1.00)", "x (1.00)", "0.2425", "rows a second"):
        assert expected in text


def test_labels_are_never_control_codes_or_markup(output):
    Path("trips.csv").write_text('src,dst\n"\x1b[31m\n[bold]",\u202ex\n', encoding="utf-8")
    text = output(SVD)
    assert r"\x1b[31m\n[bold]" in text
    assert r"\u202ex" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("svd gone.csv --modes src,dst", "gone.csv: No such file"),
        ("svd . --modes src,dst", "Is a directory"),
        ("svd trips.csv --modes src,to", "its columns are src, dst, when, n"),
        ("svd trips.csv --modes src", "two columns"),
        ("svd trips.csv ragged.csv --modes src,dst", "ragged.csv, line 3: the row has 1 cell"),
        ("svd empty.csv --modes src,dst", "no rows in empty.csv"),
        ("svd blank.csv", "no rows in blank.csv"),
        (f"{SVD} --weight when", "line 2, column when"),
        (f"{SVD} --rank 0", "rank must be"),
        (f"{SVD} --rank many", "--rank"),
        (f"{SVD} --rnak 3", "--rnak"),
        (f"{SVD} --memory lots", "memory must be"),
        (f"{SVD} --half-life 1h", "needs --time"),
        (f"{SVD} --time when --time-format %Q", "time format"),
        (f"{SVD} --encoding klingon", "unknown encoding"),
        (f"{SVD} --bad-rows ./trips.csv", "would overwrite trips.csv"),
        (f"{SVD} --bad-rows old.thin", "would overwrite old.thin"),
        (f"{SVD} --rule quick", "default, brand, sparse-brand, koch-lubich"),
        (f"{SVD} --format cvs", "--format must be one of csv"),
        (f"{SVD} --threads 0", "threads must be"),
        (f"{SVD} --status-every often", "--status-every must be"),
        ("svd trips.csv", "give --modes"),
        ("tucker trips.csv --modes src,dst,n --rank 2,2", "one for each of 3 modes"),
        ("tucker trips.csv --modes src,dst,n --rank 1,2,3", "rank"),
        ("cp trips.csv --modes src,dst --time when", "--every"),
        ("cp trips.csv --modes src,when:hr --time when --every 1h", "after a colon"),
        ("cp trips.csv --modes src,dst --time when --every 1h --loss l7", "poisson"),
        ("cp trips.csv --modes src --time when --every 1h --loss bernoulli --weight n", "line 2"),
    ],
)
def test_a_failure_is_one_line_and_spares_every_file(capsys, line, message):
    Path("ragged.csv").write_text("src,dst\na,b\nc\n")
    Path("empty.csv").write_text("src,dst\n")
    Path("blank.csv").touch()
    Path("old.thin").write_text("an earlier model")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run([*line.split(), "-o", "old.thin"]) in (1, 2)
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    Path("old.thin.partial").unlink(missing_ok="line 3" not in message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("path", "message"),
    [("trips.csv", "would overwrite"), ("gone/m.thin", "No such file"), (".", "no ordinary file")],
)
def test_an_impossible_output_is_refused(capsys, path, message):
    assert run([*SVD.split(), "-o", path]) == 1
    assert message in capsys.readouterr().err
    assert Path("trips.csv").read_text() == TRIPS


def test_bad_rows_are_counted(output):
    Path("trips.csv").write_text(TRIPS + "cy,z,07/32/1998,1\n,z,2024-01-01,1\n")
    summary = output(f"{SVD} --time when --bad-rows bad.csv --json")
    assert (summary["rows"], summary["bad_rows"], summary["shape"]) == (3, 2, [2, 2])
    assert len(Path("bad.csv").read_text().splitlines()) == 3


def test_cp_finds_the_patterns_whatever_the_order_of_rows(output, rng):
    rows = [
        f"{who}{rng.integers(3)},2024-01-{day:02} {hour + rng.integers(2):02}:30\n"
        for day in range(1, 29)
        for who, hour in [("clerk", 8)] * 40 * (day % 7 not in (6, 0)) + [("owl", 22)] * 15
    ]
    summaries = []
    for order in (rows, rng.permutation(rows)):
        Path("log.csv").write_text("who,when\n" + "".join(order))
        line = "cp log.csv --modes who,when:hour --time when --every 1d --rank 2 --json"
        summaries.append(output(line))
    ordered, shuffled = summaries
    assert (ordered["rows"], ordered["shape"], ordered["slices"]) == (len(rows), [6, 4], 28)
    assert shuffled["weights"] == pytest.approx(ordered["weights"], rel=1e-9)
    office = shuffled["components"][0]
    assert {member["label"] for member in office["members"]["when:hour"][:2]} == {8, 9}
    starts = np.array(shuffled["slice_starts"], "M8[D]")
    assert (np.array(office["activity"]) > 0.05).tolist() == np.is_busday(starts).tolist()


def test_info_repeats_the_summary_and_says_what_the_file_holds(output):
    made = output(f"{SVD} --time when --half-life 1h --json -o m.thin")
    described = output("info m.thin --json")
    assert described.pop("bytes") == Path("m.thin").stat().st_size
    assert described == {key: made[key] for key in described}
    assert "2 retained cells of your data" in output("info m.thin")


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("kind", ["SVD", "CP", "HOSVD", "Stream"])
def test_info_takes_any_saved_model(output, kind, filled):
    model, data = {
        "SVD": lambda: (ts.StreamingSVD(2), np.eye(3, 4)),
        "CP": lambda: (ts.StreamingCP(2), np.eye(3, 4)),
        "HOSVD": lambda: (ts.StreamingHOSVD(0.1), np.eye(3, 4)),
        "Stream": lambda: (ts.Stream(ts.StreamingCP(2), ["a", "b"]), {"a": [1], "b": [2]}),
    }[kind]()
    if filled:
        model.update(data)
    ts.save(model, "m.thin")
    assert kind.replace("Stream", "CP") in output("info m.thin")
    assert any(output("info m.thin --json")["shape"]) == filled


def test_info_refuses_another_kind_of_file(capsys):
    assert run(["info", "trips.csv"]) == 1
    assert "no .thin file" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    listing = process("--help", "assert 'numpy' not in sys.modules").stdout
    assert all(f"  {name} " in listing for name in ("demo", "svd", "cp", "compress", "info"))


def test_standard_input_is_read():
    summary = process("svd - --modes src,dst --weight n --json", input=TRIPS).stdout
    assert json.loads(summary)["singular_values"] == pytest.approx([12, 3])


def test_the_demo_needs_neither_pandas_nor_unicode_and_leaves_no_file():
    plain = os.environ | {"PYTHONIOENCODING": "ascii"}
    text = process("demo", "assert 'pandas' not in sys.modules", env=plain).stdout
    for expected in ("CC0", "47,408 rows", "JetBlue", "56 slices", "temperature"):
        assert expected in text
    assert os.listdir() == ["trips.csv"]
