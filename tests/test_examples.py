"""Each example runs in an empty folder, and finds what it says it does."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def names(request, tmp_path, monkeypatch):
    """The variables of the example that the test is named after."""
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"))


def test_no_example_lacks_a_test():
    assert not [path for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()]


def test_network_monitoring(names):
    flood, scan = names["flows"].alerts()
    assert flood.labels["dst"] == ["10.0.2.2"]
    assert scan.labels["src"] == ["10.0.1.27"]
    assert names["usual"] + 2 < names["odd"]


def test_latent_semantic_indexing(names):
    assert set(names["found"]) == set(names["DOCUMENTS"][:4])
    assert set(names["recipes"]) == set(names["DOCUMENTS"][4:7])


def test_communities(names):
    teams = [{person.partition("-")[0] for person in group} for group in names["communities"]]
    assert teams == [{"sales"}, {"legal"}, {"lab"}]
    assert [person[:4] for person in names["alike"] + names["unmet"]] == ["lab-"] * 6


def test_triangle_counts(names):
    assert names["estimate"] == pytest.approx(names["exact"], rel=0.05)


def test_pagerank(names):
    assert np.abs(names["estimate"] - names["exact"]).sum() < 0.1


def test_city_counts(names):
    assert {day for _, day in names["days"][:2]} == {"2013-02-08", "2013-02-09"}
    assert "JetBlue" in Path("flights.html").read_text("utf-8")


def test_in_situ_compression(names):
    assert 0 < names["error"] <= 1e-3
    assert Path("heat.thin").stat().st_size < names["original"].nbytes / 100
