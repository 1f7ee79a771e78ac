"""The label table against a dict."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinstream.streams.labels import Labels


def ids_of(labels, values, add=True):
    entries = labels.entries([pa.array(values, pa.large_string())], add)
    return [int(labels.ids[entry]) if entry >= 0 else None for entry in entries]


@given(st.lists(st.tuples(st.lists(st.text("ab\0é", max_size=20)), st.sampled_from("kufp"))))
def test_labels_behave_as_a_dict_that_reuses_its_lowest_ids(steps):
    labels, naive = Labels(), {}
    for values, then in steps:
        mark, before = labels.mark(), dict(naive)
        for value in values:
            naive.setdefault(value, min(set(range(len(naive) + 1)) - set(naive.values())))
        assert ids_of(labels, values) == [naive[value] for value in values]
        if then == "u":
            labels.undo(mark)
            naive = before
        elif then == "f":
            labels.forget(labels.ids % 3 == 0)
            naive = {value: number for value, number in naive.items() if number % 3}
        elif then == "p":
            labels = pickle.loads(pickle.dumps(labels))
        assert ids_of(labels, values, add=False) == [naive.get(value) for value in values]
        assert len(labels) == len(naive)


def test_many_long_labels_survive_growth(rng):
    values = [f"{number:040}" for number in rng.integers(0, 200_000, 300_000)]
    naive = {}
    assert ids_of(Labels(), values) == [naive.setdefault(value, len(naive)) for value in values]


def test_only_the_used_part_of_a_dictionary_gets_ids():
    coded = pa.array(["x", "y", "z", "y"], pa.large_string()).dictionary_encode()
    labels = Labels()
    assert labels.entries([coded[2:]], add=True).tolist() == [0, 1]
    assert labels.at(np.arange(len(labels))).to_pylist() == ["z", "y"]


@pytest.mark.parametrize("damage", [{"ends": [0, 1, 99]}, {"ids": [1, 1]}, {"text": [97, 97]}])
def test_a_damaged_state_is_refused(damage):
    labels = Labels()
    ids_of(labels, ["a", "b"])
    with pytest.raises(ValueError):
        Labels.from_state(labels.to_state() | damage)
