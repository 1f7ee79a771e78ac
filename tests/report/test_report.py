import os
import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import thinstream as ts
from thinstream.cli import app
from thinstream.report import figures, write_report
from thinstream.report.findings import Findings

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\frac{$ &amp; 名前",
    "</style></svg>" + "long" * 2000,
]
MODE = "<b>$a_{$"
_QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


@pytest.fixture(scope="module")
def table():
    """Two groups, one after the other, and a flood."""
    rng = np.random.default_rng(0)
    half = np.arange(6000) // 3000
    who, whom = 2 * half + rng.integers(0, 2, 6000), 20 * half + rng.integers(0, 20, 6000)
    who[5000:5200], whom[5000:5200] = 0, 77
    when = pd.Timestamp("2024-03-01") + pd.to_timedelta(np.arange(6000) * 10, "min")
    return pd.DataFrame({MODE: np.array(HOSTILE)[who], "to": whom, "by": whom % 3, "when": when})


@pytest.fixture(scope="module")
def stream(table):
    stream = ts.Stream(ts.StreamingSVD(3), [MODE, "to"], "when", scores=True)
    for start in range(0, 6000, 1000):
        stream.update(table[start : start + 1000])
    return stream.refresh()


@pytest.fixture(scope="module")
def run_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "run.thin"
    with ts.Compressor(path, tol=1e-2) as out:
        for step in range(5):
            field = np.outer(np.sin(np.arange(12) + step), np.arange(16.0))
            field[:3, :3] = np.nan
            out.append({MODE: field, "line": field[5], "cube": np.stack([field, -field])})
    return path


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("THINSTREAM_BROWSER") or shutil.which("chromium")
    if not path:
        pytest.skip("no chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in _QUIET)]
        yield playwright.chromium.launch(executable_path=path, args=flags)


def opened(browser, path):
    """The page, after checking that it is whole, fits, and neither runs nor loads anything."""
    page, noise = browser.new_page(), []
    for event in ("console", "pageerror", "dialog", "request"):
        page.on(event, lambda happening: noise.append(getattr(happening, "url", happening)))
    page.goto(path.as_uri())
    assert noise == [path.as_uri()]
    assert page.locator("script, [onerror], h4 b, td b:not(.number b)").count() == 0
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300)")
    for width in (1200, 380):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


def test_a_model_in_a_browser(browser, stream, tmp_path):
    ts.save(stream, tmp_path / "<i>.thin")
    assert app.run(["report", str(tmp_path / "<i>.thin")]) == 0
    page = opened(browser, tmp_path / "<i>.html")
    assert page.title() == page.inner_text("h1") == "<i>.thin"
    sections = ["Alerts", "Spectrum", "Error over time", "Activity over time", "Components"]
    assert page.locator("h2").all_inner_texts() == sections
    assert page.locator("img").count() == 4
    assert set(HOSTILE[:3]) < set(page.locator("li bdi").all_inner_texts())
    assert stream.alerts()[0].reason in page.inner_text("tbody tr")
    assert f"{stream.model.error:.3g}" in page.inner_text("dl")


def test_a_run_in_a_browser(browser, run_file, tmp_path):
    assert app.run(["report", str(run_file), "-o", str(tmp_path / "run.html")]) == 0
    page = opened(browser, tmp_path / "run.html")
    assert page.locator("img").count() == 2
    cells = page.locator("tbody tr").first.locator("td").all_inner_texts()
    assert cells[:2] == [MODE, "5 x 12 x 16"]
    error = ts.open(run_file).summary()["variables"][MODE]["relative_error"]
    assert float(cells[-1]) == pytest.approx(error, rel=0.01)


def test_labels_are_escaped(stream, tmp_path):
    write_report(stream, tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;script&gt;" in text
    assert not any(mark in text for mark in ("<script", "<img src=x", MODE, "long" * 200))


def test_activity_adds_up_to_each_strength_and_shows_when(stream):
    found = Findings(stream, 3)
    times, activity = found.activity
    np.testing.assert_allclose(activity.sum(axis=1), stream.model.result().s, rtol=1e-6)
    early = activity[:, times < np.datetime64("2024-03-21T20")].sum(axis=1) / activity.sum(axis=1)
    assert sorted(early) == pytest.approx([0, 0, 1], abs=0.25)  # the flood joins the first group
    assert found.volume.values.sum() == 6000
    assert found.errors.values[-1] == stream.model.error


@pytest.mark.filterwarnings("ignore:Glyph")
def test_figures(stream, run_file):
    drawn = figures(stream) | figures(ts.open(run_file))
    names = "spectrum error activity alerts components variables snapshot"
    assert set(drawn) == set(names.split())
    assert all(isinstance(figure, Figure) for figure in drawn.values())
    heights = [bar.get_height() for bar in drawn["spectrum"].axes[0].patches]
    np.testing.assert_allclose(heights, stream.model.result().s)
    picture = drawn["snapshot"].axes[0].images[0].get_array()
    np.testing.assert_array_equal(picture.filled(np.nan), ts.open(run_file)[MODE][2])
    drawn["components"].draw_without_rendering()  # a label that was read as mathematics would fail
    with pytest.raises(ts.InputError, match="needs a Stream"):
        figures("model.thin")


def _hosvd(table):
    model = ts.StreamingHOSVD(0.1)
    model.update(np.arange(12.0).reshape(3, 4))
    return model


def _cp(table):
    stream = ts.Stream(ts.StreamingCP(2, max_rows=30), [MODE, "to"], "when", every="1d")
    return stream.update(table).flush()


SUBJECTS = {
    "empty": (lambda table: ts.Stream(ts.StreamingSVD(2), ["to", "by"]), "is empty"),
    "empty cp": (lambda table: ts.Stream(ts.StreamingCP(2), ["to"]), "is empty"),
    "zero": (lambda table: ts.StreamingSVD(2).update(np.zeros((3, 3))), "all zero"),
    "one row": (
        lambda table: ts.Stream(ts.StreamingSVD(2), ["to", "by"], "when").update(table[:1]),
        "100% of the data",
    ),
    "tucker": (
        lambda table: ts.Stream(ts.StreamingTucker((2, 3, 2)), [MODE, "to", "by"]).update(table),
        "Component 3",
    ),
    "brand": (lambda table: ts.StreamingSVD(1, rule=ts.Brand()).update(np.eye(3)), "mode 2"),
    "cp": (_cp, "Unusual slices: 2024-04-"),
    "bare cp": (lambda table: _cp(table).model, "Activity over time"),
    "hosvd": (_hosvd, "HOSVD model"),
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_every_kind_of_model_has_a_page(table, tmp_path, name):
    make, expected = SUBJECTS[name]
    write_report(make(table), tmp_path / "page.html")
    assert expected in (tmp_path / "page.html").read_text("utf-8")


def test_the_report_never_replaces_its_model(stream, tmp_path, capsys):
    ts.save(stream, path := tmp_path / "model.html")
    assert app.run(["report", str(path)]) == 1
    assert "would overwrite" in capsys.readouterr().err
    assert ts.load(path).rows == 6000
