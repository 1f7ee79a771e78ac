import json

import numpy as np
import pytest

from thinstream.cli import app


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.thin"


@pytest.fixture
def waves():
    """Travelling waves with a little noise, time first."""

    def make(steps=24, shape=(12, 16), seed=0, dtype=np.float64):
        rng = np.random.default_rng(seed)
        grid = np.meshgrid(
            np.arange(steps) / 9, *(np.linspace(0, 3, n) for n in shape), indexing="ij"
        )
        field = sum(np.sin(sum(rng.normal() * g for g in grid) * k) / k for k in (1, 2, 3))
        return (field + 0.01 * rng.standard_normal(field.shape)).astype(dtype)

    return make


@pytest.fixture
def error():
    """The relative error over the unmasked cells, after checking that the masks agree."""

    def measure(original, restored, relative_to="spread"):
        original, restored = (
            np.ma.filled(np.ma.asarray(a, float), np.nan) for a in (original, restored)
        )
        np.testing.assert_array_equal(np.isnan(original), np.isnan(restored))
        valid = original[~np.isnan(original)]
        reference = valid - valid.mean() if relative_to == "spread" else valid
        return np.linalg.norm(valid - restored[~np.isnan(original)]) / np.linalg.norm(reference)

    return measure


class Command:
    """Runs the command in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def text(self, *arguments):
        code = app.run([str(argument) for argument in arguments])
        printed = self._capsys.readouterr()
        assert code == 0, printed.err
        return printed.out

    def __call__(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def refused(self, *arguments):
        code = app.run([str(argument) for argument in arguments])
        message = self._capsys.readouterr().err
        assert code != 0
        assert message.count("\n") == 1
        return message


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Command(capsys)
