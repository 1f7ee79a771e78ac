"""Files that a release wrote open whole, and go on. `expected.npz` has what each held then."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import thinstream as ts

FOLDER = Path(__file__).parent / "released"
FILES = sorted(str(path.relative_to(FOLDER)) for path in FOLDER.glob("*/*.thin"))


def expected(name):
    with np.load((FOLDER / name).with_name("expected.npz")) as arrays:
        return arrays[Path(name).stem]


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith("run.thin")])
def test_a_model_opens_and_goes_on(name):
    model = loaded = ts.load(FOLDER / name)
    if isinstance(loaded, ts.Stream):
        assert loaded.labels("who") == ["ann", "bo", "007"]
        model = loaded.model
    found, held = model.result().to_dense(), expected(name)
    if isinstance(model, ts.StreamingCP) and not model.to_state()["solver"]:
        # In its warm-up it holds slices and no factors. Every Poisson fit keeps their totals.
        np.testing.assert_allclose(found.sum((0, 1)), held.sum((0, 1)), atol=1e-6)
    else:
        np.testing.assert_allclose(found, held, atol=1e-9)
    shape = expected(name).shape
    model.update(np.ones(shape if hasattr(model, "refresh") else shape[:-1]))
    assert model.result().to_dense().sum() > expected(name).sum()


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith("run.thin")])
def test_a_run_opens_and_goes_on(name, tmp_path):
    with ts.Compressor(path := shutil.copy(FOLDER / name, tmp_path), mode="a") as out:
        out.append({"u": expected(name)[0]})
    with ts.open(path) as run:
        np.testing.assert_allclose(run["u"][:-1], expected(name), atol=1e-5)
