"""The pool gives every result, and gives BLAS its threads back."""

import numpy  # noqa: F401  (loads BLAS)
import pytest
from threadpoolctl import ThreadpoolController

from thinstream import threads


@pytest.fixture
def blas(monkeypatch):
    controller = ThreadpoolController().select(user_api="blas")
    if not len(controller):
        pytest.skip("this BLAS has no setting for its threads")
    monkeypatch.setattr(threads, "_chosen", 2)
    monkeypatch.setattr(threads, "_blas", lambda: controller)
    with controller.limit(limits=2):
        yield lambda: {library["num_threads"] for library in controller.info()}


def test_models_that_overlap_in_time_leave_blas_as_it_was(blas):
    first, second = threads.reserved(), threads.reserved()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert blas() == {1}
    second.__exit__(None, None, None)
    assert blas() == {2}


def test_results_keep_their_order_and_an_error_frees_the_pool(blas):
    with pytest.raises(ZeroDivisionError):
        threads.each(lambda n: 1 / (n - 7), range(20))
    assert blas() == {2}
    assert threads.each(lambda n: (n, blas()), range(20)) == [(n, {1}) for n in range(20)]
