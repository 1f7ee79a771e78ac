"""Seeded properties of the container, against plain lists and arrays."""

import os
import tempfile
import tracemalloc
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import thinstream as ts
from thinstream.archive import log
from thinstream.formats.fields.layout import Variable
from thinstream.runs import assembling, placing, records, resuming

NOTES = st.dictionaries(st.text(max_size=3), st.integers() | st.text(max_size=5), max_size=2)
RECORDS = st.tuples(NOTES, st.lists(st.binary(max_size=20), max_size=3))


def held(path):
    found = log.scan(path)
    return [(r.note, [found.read(r.blob(k), "") for k in range(r.blobs)]) for r in found.records]


@given(st.lists(RECORDS | st.sampled_from(["commit", "kill"]) | st.integers(0, 3), max_size=12))
def test_a_log_shows_what_was_committed(moves):
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
        path = Path(folder, "log")
        writer, committed, pending = log.Writer(path, "x"), [], []
        for move in moves:
            if isinstance(move, tuple):
                writer.append(*move, len(move[1]))
                pending.append(move)
            elif move == "kill":
                writer.release()
                writer, pending = log.Writer(path, "a"), list(committed)
            else:
                if move != "commit":
                    del writer.log.records[move:]
                writer.commit()
                pending = pending if move == "commit" else pending[:move]
                committed = list(pending)
            assert held(path) == committed
        writer.release()


@given(
    st.lists(st.sampled_from(["append"] * 4 + ["flush", "reopen"]) | st.floats(0, 1), max_size=25),
    st.sampled_from([1, 2000, 10**6]),
)
def test_a_run_follows_any_order_of_calls(moves, memory):
    rng, expected = np.random.default_rng(0), []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("os.fsync"),
        warnings.catch_warnings(action="ignore"),  # about cuts that are not made up for
    ):
        path = Path(folder, "run.thin")
        out = ts.Compressor(path, 0.05, memory=memory)
        for number, move in enumerate(["append", *moves, "append"]):
            if move == "append":
                expected.append((number, rng.normal(number, 1 + number, (5, 6))))
                out.append({"u": expected[-1][1], "name": "é" * number}, time=number)
            elif move == "flush":
                out.flush()
            elif move == "reopen":
                out.close()
                out = ts.Compressor(path, mode="a", memory=memory)
            else:
                del expected[round(move * len(expected)) :]
                out.truncate(len(expected))
            assert len(out) == len(expected)
        out.close()
        run, (times, data) = ts.open(path), map(np.array, zip(*expected, strict=True))
        assert run.times.tolist() == [len(name) for name in run["name"][...]] == times.tolist()
        error = np.sqrt(np.mean((run["u"][...] - data) ** 2)) / data.std()
        assert error <= run.summary()["relative_error"] * (1 + 1e-6)


SHAPES = st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)


@given(st.lists(SHAPES, min_size=1, max_size=4), st.integers(2, 9), st.booleans())
def test_ranks_share_a_file_without_gap_or_overlap(shapes, count, split):
    variables = {f"v{k}": Variable((), s, np.dtype("f4"), 0) for k, s in enumerate(shapes)}
    layout = records.Layout("t", variables, {}, dict.fromkeys(variables, 0 if split else None))
    blocks = placing.of_files(mock.Mock(rank=0, size=count), layout).blocks
    rng = np.random.default_rng(0)
    data = {name: rng.random((1, *v.shape)) for name, v in variables.items()}
    covered, ends = {name: np.zeros(v.shape) for name, v in variables.items()}, []
    for block in blocks:
        own = {name: np.empty(0) for name in data}
        for name, cells in block.items():
            covered[name][np.ix_(*cells)] += 1
            own[name] = data[name][:, *np.ix_(*cells)]
        ends.append(ends_of(block, own))
    assert all((times == 1).all() for times in covered.values())
    whole = resuming.entry([ends_of(layout.whole(), data)])
    assert resuming.entry(ends) == whole
    data["v0"].flat[-1] *= 2
    assert resuming.entry([ends_of(layout.whole(), data)]) != whole


def ends_of(block, values):
    stretch = resuming.Stretch("in.npy", block, values, 0)
    stretch.grow(values, 0, 1)
    return stretch.ends()


@given(st.slices(12), st.integers(0, 12), st.integers(0, 12))
def test_a_tile_gives_the_cells_it_has(key, start, stop):
    wanted, own = range(12)[key], range(start, stop)
    wanted = wanted if wanted.step > 0 else wanted[::-1]
    both = [cell for cell in wanted if cell in own]
    (outer,), (inner,) = assembling._meeting((wanted,), (own,)) or [[slice(0)]] * 2
    assert list(wanted[outer]) == list(own[inner]) == both


@pytest.mark.parametrize(
    "edit",
    [
        lambda head, _: head["variables"][0].__setitem__(3, [2**40, 2**40]),
        lambda head, _: head["variables"][0].__setitem__(slice(3, None, 5), [[2**40, 4], 0]),
        lambda head, _: head["variables"][1].__setitem__(4, "<U999999999"),
        lambda head, _: head["attrs"].update(big={"<U4000000": ["a"] * 999}),
        lambda head, _: head["attrs"].update(big={"(99999,99999)f8": 1}),
        lambda _, segment: segment.update(steps=2**40),
        lambda _, segment: segment["series"].update(time="|O"),
        lambda _, segment: segment.update(blocks=[{"data": [[0, 2], [0, 4]], "time": []}]),
    ],
)
def test_a_false_record_is_refused_in_little_memory(edit, path):
    with ts.Compressor(path, 0.1) as out:
        out.append(np.eye(4), time=1.0)
    items = held(path)
    edit(items[0][0], items[1][0])
    writer = log.Writer(path, "w")
    for note, blobs in items:
        writer.append(note, blobs, len(blobs))
    writer.commit()
    writer.release()
    tracemalloc.start()
    with pytest.raises(ts.ArchiveError, match="damaged"):
        ts.open(path).times.tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_notes_cannot_inflate_without_bound(path, monkeypatch):
    monkeypatch.setattr(log, "LONGEST_NOTE", 100_000)
    writer = log.Writer(path, "x")
    with pytest.raises(ts.InputError, match="attributes take"):
        writer.append("a" * 100_000)
    for _ in range(9):
        writer.append("a" * 90_000)
    writer.commit()
    writer.release()
    with pytest.raises(ts.ArchiveError):
        log.scan(path)


@pytest.mark.parametrize("name", ["../../u", "/u", "a\\..\\..\\u"])
@pytest.mark.parametrize("suffix", [".zarr", ".npz", ".nc"])
def test_a_name_cannot_lead_out_of_the_output(suffix, name, command):
    with ts.Compressor("run.thin", 0.1) as out:
        out.append({name: np.eye(4)})
    assert "cannot be a name" in command.refused("extract", "run.thin", "-o", f"back{suffix}")
    assert os.listdir() == ["run.thin"]
