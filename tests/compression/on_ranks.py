"""Run by test_ranks.py under mpiexec. A failed assertion aborts every rank."""

import numpy as np
import pytest
from mpi4py import MPI
from sample_fields import norm, waves

import thinstream as ts
from thinstream.compression import bases

comm = MPI.COMM_WORLD
rank, last = comm.rank, comm.size - 1


def cut(edges):
    return slice(*edges[rank : rank + 2])


def check(tensor, box, tol, start=0, **options):
    mine = tensor[box]
    init = mine[..., :start] if start else None
    model = ts.StreamingHOSVD(tol, init, comm=comm, **options)
    for step in range(start, tensor.shape[-1]):
        model.update(mine[..., step])
        if step % 35 == 4 or step == tensor.shape[-1] - 1:
            seen = tensor[..., : step + 1]
            assert norm(model.result().to_dense() - seen) <= model.error * norm(seen)
            assert model.error <= tol and model.shape == seen.shape
    batch = np.array(ts.st_hosvd(tensor, tol).core.shape)
    assert np.all(np.array(model.ranks) <= 1.1 * batch + 1), (model.ranks, batch)
    return model


field = waves((3, 40, 50, 70), terms=20)
rows = np.s_[:, cut([0, 5, 5, 28, 40])]  # uneven, and one is empty
for tol in (1e-2, 1e-9):
    check(field, rows, tol, split_axis=1)
check(field * 1e-100, rows, 1e-3, start=20, split_axis=-2)
check(field * (np.arange(40) > 30)[:, None, None] * (np.arange(70) > 40), rows, 1e-2, split_axis=1)
check(waves((900, 40)), cut([0, 100, 350, 600, 900]), 1e-4)
check(waves((130, 64, 12, 33), terms=6), cut([0, 1, 50, 100, 130]), 1e-3)  # fibres are sampled
y, x = [slice(0, 13), slice(13, 40)][rank // 2], [slice(0, 30), slice(30, 50)][rank % 2]
check(field, np.s_[:, y, x], 1e-2, offset=(0, y.start, x.start))

with pytest.raises(ts.InputError, match="differ in tol"):
    ts.StreamingHOSVD(0.1 if rank else 0.2, comm=comm)
with pytest.raises(ts.InputError, match="overlap or leave gaps"):
    ts.StreamingHOSVD(comm=comm).update(np.ones((2, 3 + rank)))
with pytest.raises(ts.InputError, match="overlap or leave gaps"):
    ts.StreamingHOSVD(comm=comm, offset=(0,)).update(np.ones(5))

# Bad input, or a failure in the middle of an update, reaches every rank and changes nothing.
model, mine = ts.StreamingHOSVD(comm=comm, split_axis=1), field[rows]
for step in range(70):
    if step == 32:
        with pytest.MonkeyPatch.context() as patch:
            if rank == last:
                patch.setattr(bases, "project", lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                model.update(mine[..., step])
    if step in (0, 9, 32):
        with pytest.raises(ts.InputError, match=f"on rank {last}: the snapshot holds NaN"):
            model.update(mine[..., step] * (np.nan if rank == last else 1))
    model.update(mine[..., step])
expected = check(field, rows, 1e-2, split_axis=1).result().core
np.testing.assert_array_equal(model.result().core, expected)
with pytest.raises(ts.InputError, match="split over ranks"):
    model.to_state()
print("finished")
