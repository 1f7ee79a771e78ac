"""What each rank runs for test_mpi.py. Rank 0 prints a line for each check that held on all."""

import numpy as np
import scipy.sparse
from mpi4py import MPI

import thinstream as ts
from thinstream.gcp import counts, tensors

comm = MPI.COMM_WORLD
tensors.LEAST_SPREAD = 100
rng = np.random.default_rng(0)
SHAPE = (20, 15, 30)
truth = [rng.gamma(0.4, size=(n, 3)) for n in (*SHAPE, 8)]
data = np.moveaxis(rng.poisson(ts.CP(np.full(3, 0.6), truth).to_dense()), -1, 0)
events = [rng.permutation(np.repeat(np.argwhere(x), x[x > 0], axis=0)) for x in data]


def passed(name):
    comm.Barrier()
    if comm.rank == 0:
        print("ok", name, flush=True)


def dealt(t):
    """Uneven parts, with cells repeated between ranks."""
    cuts = np.arange(comm.size + 1) ** 2 * len(events[t]) // comm.size**2
    return ts.Events(events[t][cuts[comm.rank] : cuts[comm.rank + 1]])


def blocks(t):
    mine = np.arange(SHAPE[0]) * comm.size // SHAPE[0] == comm.rank
    return scipy.sparse.coo_array(data[t] * mine[:, None, None])


def lopsided(t):
    return data[t] if comm.rank == 1 else ts.Events([])


def assert_same(model, serial):
    found, expected = model.result().to_dense(), serial.result().to_dense()
    assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)
    assert len(set(comm.allgather(found.tobytes()))) == 1
    assert all((model.faded(k) == serial.faded(k)).all() for k in range(3))


def compare(loss, part, masked=False, **options):
    options |= {"shape": SHAPE, "warmup": 4}
    model, serial = (
        ts.StreamingCP(3, loss, comm=comm, **options),
        ts.StreamingCP(3, loss, **options),
    )
    mask = np.random.default_rng(1).random(SHAPE) < 0.1 if masked else None
    for t in range(8):
        model.update(part(t), mask if comm.rank == 0 else None)
        serial.update(ts.Events(events[t]), mask)
        if comm.rank == 0 and t == 1:  # reading needs no other rank, even in the warm-up
            ts.StreamingCP.from_state(model.to_state()).result()
            model.result()
    assert_same(model, serial)
    loss = model.local_loss(part(7)), serial.local_loss(ts.Events(events[7]))
    assert np.isclose(*loss, rtol=1e-3)


def refused(message, call):
    try:
        call()
    except (ts.InputError, MemoryError) as error:
        assert message in str(error), error
    else:
        raise AssertionError(f"no error with {message!r}")


for loss in ("poisson", "gaussian", "bernoulli", "beta"):
    compare(loss, dealt)
compare("poisson", blocks)
compare("poisson", lopsided)
compare("poisson", dealt, masked=True)
counts._SAMPLE = 30  # ranks sample their shares, where one process takes every cell
model, serial = (ts.StreamingCP(3, init=(None, truth), comm=each) for each in (comm, None))
for t in range(8):
    model.update(dealt(t))
    serial.update(data[t])
assert np.isclose(model.global_loss(map(dealt, range(8))), serial.global_loss(data), rtol=5e-3)
passed("equal to one process")

model, serial = ts.StreamingCP(3, comm=comm, warmup=2), ts.StreamingCP(3, warmup=2)
for t in range(5):
    model.update(dealt(t) if t else ts.Events([]))
    serial.update(ts.Events(events[t] if t else []))
    last = comm.rank == comm.size - 1
    for bad, message in (
        (ts.Events([[0, 0, 0]], -1e6), "but the poisson loss needs"),
        (ts.Events([[0, -1, 0]]), f"on rank {comm.size - 1}: coords[0, 1] is a negative id"),
        (ts.Events([[0, 0]]), "has order 2"),
        ("text", "real numbers"),
    ):
        refused(message, lambda bad=bad: model.update(bad if last else dealt(0)))  # noqa: B023
assert_same(model, serial)
refused("seed is 1", lambda: ts.StreamingCP(3, seed=comm.rank, comm=comm).update(dealt(0)))
passed("bad input")


def fail(*arguments):
    raise MemoryError("none left")


if comm.rank == 1:
    counts.kernels.advance = fail
refused("none left", lambda: model.update(dealt(5)))
passed("a failure between two sums")
