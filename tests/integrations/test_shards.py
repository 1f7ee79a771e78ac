import csv
import json
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import thinstream as ts
from thinstream.cli.app import run
from thinstream.integrations.shards import fit_shards


def empty():
    return ts.Stream(ts.StreamingSVD(3, half_life=5000), ["a", "b"], "t")


@pytest.fixture
def tables(rng):
    labels = {name: rng.zipf(1.5, 9500) % 50 for name in "ab"}
    table = pd.DataFrame({**labels, "t": np.arange(9500)})
    return [table[start : start + 500] for start in range(0, 9500, 500)]


@pytest.fixture
def files(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, table in enumerate(tables):
        table.to_csv(f"{number}.csv", index=False)
    return [f"{number}.csv" for number in range(len(tables))]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    folder = tmp_path_factory.mktemp("dask")
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, local_directory=folder, **where
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def assert_is_the_single_fit(whole, tables):
    single = empty().update(pd.concat(tables)).refresh()
    assert whole.rows == single.rows
    assert list(map(str, whole.labels("a"))) == list(map(str, single.labels("a")))
    assert_allclose(whole.model.result().s, single.model.result().s, rtol=1e-5)
    assert whole.model.error == pytest.approx(single.model.error, rel=1e-5)


@pytest.mark.parametrize("count", [1, 8, 9, 19])
def test_tables_on_threads(tables, count):
    template = empty()
    with ThreadPoolExecutor(2) as pool:
        assert_is_the_single_fit(fit_shards(template, tables[:count], pool), tables[:count])
    assert template.rows == 0


def test_a_deep_tree_of_bare_tucker_models(rng):
    coords = rng.integers(0, 3, (70, 5, 3))
    with ThreadPoolExecutor(2) as pool:
        whole = fit_shards(ts.StreamingTucker((3, 3, 3)), map(ts.Events, coords), pool)
    counts = np.zeros((3, 3, 3))
    np.add.at(counts, tuple(coords.reshape(-1, 3).T), 1)
    assert_allclose(whole.result().to_dense(), counts, atol=1e-9)


def test_files_and_bad_rows_on_processes(tables, files):
    for name in ("3.csv", "17.csv"):
        with open(name, "a") as file:
            file.write("1,2,soon\n")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with pytest.raises(ts.InputError, match=r"3\.csv.*502"):
            fit_shards(empty(), files, pool)
        assert_is_the_single_fit(fit_shards(empty(), files, pool, bad_rows="bad.csv"), tables)
    with open("bad.csv") as file:
        assert [os.path.basename(row["file"]) for row in csv.DictReader(file)] == [
            "3.csv",
            "17.csv",
        ]


def test_refusals(tables, files):
    unclocked = ts.Stream(ts.StreamingSVD(3, half_life=5), ["a", "b"])
    for template, shards, message in [
        (empty().update(tables[0]), files, "empty"),
        (ts.StreamingCP(2), files, "SVD or Tucker"),
        (ts.StreamingSVD(2), files, "only a Stream"),
        (unclocked, files, "time column"),
        (empty(), files[0], "must be a list"),
        (empty(), [], "at least one"),
        (empty(), ["-"], "worker cannot read"),
    ]:
        with ThreadPoolExecutor(1) as pool, pytest.raises(ts.InputError, match=message):
            fit_shards(template, shards, pool)


def test_a_dask_data_frame(tables, client):
    frame = pytest.importorskip("dask.dataframe").from_pandas(pd.concat(tables), npartitions=5)
    assert_is_the_single_fit(fit_shards(empty(), frame, client), tables)
    futures = [client.submit(pd.DataFrame, table) for table in tables[:3]]
    assert_is_the_single_fit(fit_shards(empty(), futures, client), tables[:3])


def test_the_command_on_a_cluster(tables, files, client, capsys):
    with open("3.csv", "a") as file:
        file.write("1,2,soon\n")
    arguments = [
        "svd",
        *files,
        "--modes",
        "a,b",
        "--time",
        "t",
        "--rank",
        "3",
        "--half-life",
        "5000",
    ]
    arguments += ["--scheduler", client.scheduler.address, "-o", "all.thin", "--json"]
    assert run(arguments) == 1
    assert "3.csv" in capsys.readouterr().err
    assert run([*arguments, "--bad-rows", "bad.csv"]) == 0
    assert json.loads(capsys.readouterr().out)["bad_rows"] == 1
    assert_is_the_single_fit(ts.load("all.thin"), tables)


def test_a_killed_worker_loses_nothing(tables, files, client, tmp_path):
    from dask import delayed

    marker = tmp_path / "killed"

    def load_or_die(table):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return table

    workers = set(client.run(os.getpid).values())
    shards = [*files[:12], delayed(load_or_die)(tables[12]), *files[13:]]
    assert_is_the_single_fit(fit_shards(empty(), shards, client), tables)
    assert workers - set(client.run(os.getpid).values())
