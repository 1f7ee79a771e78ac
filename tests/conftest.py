import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cupy():
    """CuPy with a working GPU; tests that ask for it are skipped elsewhere."""
    module = pytest.importorskip("cupy")
    if not module.is_available():
        pytest.skip("no GPU")
    return module
