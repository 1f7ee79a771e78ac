"""StreamingTucker beside a warm round of sparse HOOI in SciPy, and beside converged HOOI."""

import argparse

import numpy as np
from scipy import linalg, sparse

import thinstream as ts
from benchmarks.harness import print_table
from benchmarks.streams import exact, stream
from benchmarks.svd import CLOCK


def hooi_round(tensor, factors):
    """Update `factors` in place, and return the core's squared norm."""
    for mode, factor in enumerate(factors):
        one, two = (axis for axis in range(3) if axis != mode)
        size, rank = factor.shape
        rows = factors[one][tensor.coords[one], :, None] * factors[two][tensor.coords[two], None, :]
        cells = np.arange(tensor.nnz + 1)
        spread = sparse.csc_array((tensor.data, tensor.coords[mode], cells), (size, tensor.nnz))
        unfolding = spread @ rows.reshape(tensor.nnz, -1)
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


def measure(coords, rank, batch, reads, half_life):
    """Seconds a batch, seconds a round of HOOI, and the worst error over HOOI's."""
    ranks, cell = (rank,) * 3, coords[:1]
    model, spent, rounds, worst = ts.StreamingTucker(ranks, half_life), 0.0, [], 0.0
    for read, part in enumerate(np.split(coords, 2 * reads)):
        start = CLOCK()
        for first in range(0, len(part), batch):
            model.update(ts.Events(part[first : first + batch]))
            model.predict(cell)
        spent += CLOCK() - start
        if read % 2 or min(model.shape) < rank:
            continue
        tensor, factors = exact(coords[: (read + 1) * len(part)], half_life), model.result().factors
        start = CLOCK()
        hooi_round(tensor, list(factors))
        rounds.append(CLOCK() - start)
        starts = factors, ts.hosvd(tensor, ranks).factors
        worst = max(worst, model.error / least_error(tensor, starts))
    return spent * batch / len(coords), np.mean(rounds), worst


def main(argv):
    parser = argparse.ArgumentParser("tucker", description=__doc__)
    parser.add_argument("--stream", choices=["DARPA", "email-Eu", "Chicago", "flows"])
    parser.add_argument("--half-life", type=float)
    parser.add_argument("--reads", type=int, default=5)
    options = parser.parse_args(argv)
    ts.hooi(ts.Events(stream("flows", 3)[:20_000]), (2, 2, 2))

    def rows():
        for name in [options.stream] if options.stream else ["DARPA", "email-Eu", "Chicago"]:
            coords = stream(name, 3)[: 1_000_000 if name == "DARPA" else 300_000]
            for rank in (4, 10):
                row, worst = [name, f"{rank},{rank},{rank}"], 0.0
                for batch in (100, 10_000):
                    ours, peer, ratio = measure(
                        coords, rank, batch, options.reads, options.half_life
                    )
                    row += [f"{batch / ours / 1e6:.2f}", f"{peer / ours:.1f}"]
                    worst = max(worst, ratio)
                yield [*row, f"{worst:.4f}"]

    batches = [f"{n}: {what}" for n in (100, "10,000") for what in ("M events/s", "x a round")]
    print_table(["stream", "ranks", *batches, "worst error / HOOI's"], rows())
