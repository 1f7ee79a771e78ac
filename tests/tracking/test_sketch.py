import numpy as np
import pytest

from thinstream.algebra import CP, Tucker
from thinstream.tracking.sketch import Sketch


def of_cells(array, ids=None):
    coords = np.argwhere(np.ones(array.shape))
    if ids is not None:
        coords = np.column_stack([own[column] for own, column in zip(ids, coords.T, strict=True)])
    return Sketch().add_cells(coords, array.ravel())


@pytest.mark.parametrize("shape", [(9, 14), (5, 6, 7), (3, 4, 2, 5)])
def test_every_form_of_a_tensor_has_the_same_sketch(shape, rng):
    ids = [rng.choice(2**56, size, replace=False) for size in shape]
    cp = CP(rng.normal(size=250), [rng.normal(size=(size, 250)) for size in shape])
    tucker = Tucker(rng.normal(size=shape), [rng.normal(size=(size, size)) for size in shape])
    for term in (cp, tucker):
        dense = term.to_dense()
        for sketch, expected in [
            (Sketch().add_block(dense), of_cells(dense)),
            (Sketch().add_factored(term), of_cells(dense)),
            (Sketch().add_factored(term, ids), of_cells(dense, ids)),
        ]:
            np.testing.assert_allclose(sketch.counters, expected.counters, atol=1e-10)


@pytest.mark.parametrize("kind", ["noise", "ones", "diagonal", "heavy tail", "antisymmetric"])
def test_norms_are_close(kind, rng):
    noise = rng.normal(size=(300, 300))
    array = {
        "noise": noise,
        "ones": np.ones((40, 50, 30)),
        "diagonal": np.eye(700),
        "heavy tail": rng.pareto(1.5, (300, 300)),
        "antisymmetric": noise - noise.T,
    }[kind]
    assert Sketch().add_block(array).norm() == pytest.approx(np.linalg.norm(array), rel=0.04)


def test_sums_multiples_and_inner_products(rng):
    first, second = rng.normal(size=(2, 100, 100))
    one, two = Sketch().add_block(first), Sketch().add_block(first + second)
    assert one.inner(two) == pytest.approx(np.vdot(first, first + second), rel=0.06)
    rest = Sketch(two.counters).add(one, -1).scale(3)
    np.testing.assert_allclose(rest.counters, Sketch().add_block(3 * second).counters, atol=1e-12)
    assert two.norm() == Sketch().add_block(first + second).norm()  # the copy shared nothing


def test_empty_terms_and_foreign_state():
    empty = Tucker(np.zeros((0, 0)), [np.zeros((0, 0))] * 2)
    assert Sketch().add_factored(empty).add_block(np.zeros((0, 3))).norm() == 0
    with pytest.raises(ValueError, match="shape"):
        Sketch(np.zeros((5, 7)))
