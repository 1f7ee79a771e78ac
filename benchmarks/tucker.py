"""StreamingTucker beside a warm round of sparse HOOI in SciPy, and beside converged HOOI."""

import argparse

import numpy as np
from scipy import linalg, sparse

import thinstream as ts
from benchmarks.harness import print_table
from benchmarks.streams import exact, stream
from benchmarks.svd import CLOCK

EVENTS = {"DARPA": 1_000_000, "email-Eu": 300_000, "Chicago": 300_000}


def hooi_round(tensor, factors):
    """Update `factors` in place, and return the core's squared norm."""
    for mode, factor in enumerate(factors):
        size, rank = factor.shape
        rows, *others = (f[tensor.coords[k]] for k, f in enumerate(factors) if k != mode)
        for other in others:
            rows = (rows[:, :, None] * other[:, None, :]).reshape(tensor.nnz, -1)
        cells = np.arange(tensor.nnz + 1)
        spread = sparse.csc_array((tensor.data, tensor.coords[mode], cells), (size, tensor.nnz))
        unfolding = spread @ rows
        energies, right = linalg.eigh(unfolding.T @ unfolding, driver="evd")
        factors[mode] = np.linalg.qr(unfolding @ right[:, : -rank - 1 : -1]).Q
    return energies[-rank:].sum()


def least_error(tensor, starts):
    """The lowest relative error to which HOOI converges from any of the `starts`."""
    norm2, best = tensor.data @ tensor.data, 0.0
    for start in starts:
        factors, before = list(start), 0.0
        while (after := hooi_round(tensor, factors)) - before > 1e-4 * (
            norm2 - after
        ) + 1e-14 * norm2:
            before = after
        best = max(best, after)
    return np.sqrt(max(1 - best / norm2, 1e-14))


def reads(coords, rank, batch, count):
    """Yield a model as it is fed, the exact tensor at every other yield, and the seconds so far."""
    model, spent, cell = ts.StreamingTucker((rank,) * 3), 0.0, coords[:1]
    parts = np.split(coords[: len(coords) - len(coords) % (2 * count)], 2 * count)
    for number, part in enumerate(parts, 1):
        start = CLOCK()
        for first in range(0, len(part), batch):
            model.update(ts.Events(part[first : first + batch]))
            model.predict(cell)
        spent += CLOCK() - start
        yield model, exact(coords[: number * len(part)]) if number % 2 else None, spent


def speed(coords, rank, batch, count):
    rounds = []
    for model, tensor, spent in reads(coords, rank, batch, count):  # noqa: B007
        if tensor is not None:
            factors, start = model.result().factors, CLOCK()
            hooi_round(tensor, factors)
            rounds.append(CLOCK() - start)
    return f"{np.mean(rounds) * len(coords) / batch / spent:.1f}"


def accuracy(coords, rank, batch, count):
    ratios = [
        model.error
        / least_error(tensor, [m.factors for m in (model.result(), ts.hosvd(tensor, model.ranks))])
        for model, tensor, _ in reads(coords, rank, batch, count)
        if tensor is not None
    ]
    return f"{max(ratios):.4f}"


def main(argv):
    parser = argparse.ArgumentParser("tucker", description=__doc__)
    parser.add_argument("--only", choices=["speed", "accuracy"])
    parser.add_argument("--stream", choices=list(EVENTS))
    parser.add_argument("--batches", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--reads", type=int, default=5)
    options = parser.parse_args(argv)
    ts.hooi(ts.Events(stream("email-Eu", 3)[:5000]), (2, 2, 2))

    def rows(measure):
        for name in [options.stream] if options.stream else EVENTS:
            coords = stream(name, 3)[: EVENTS[name]]
            for rank in (4, 10):
                found = [measure(coords, rank, batch, options.reads) for batch in options.batches]
                yield name, f"{rank},{rank},{rank}", *found

    for measure, title in ((speed, "x a round"), (accuracy, "worst error / HOOI's")):
        if options.only in (None, measure.__name__):
            columns = [f"{batch:,}: {title}" for batch in options.batches]
            print_table(["stream", "ranks", *columns], rows(measure))
