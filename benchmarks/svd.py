"""StreamingSVD beside IncSVD and beside recomputing with PROPACK, and its accuracy."""

import argparse
import contextlib
import time

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds

import thinstream as ts
from benchmarks.harness import print_table
from benchmarks.streams import exact, stream

RANK = 10
CLOCK = time.process_time  # one thread a side
CASES = [
    ("DARPA", None),
    ("DARPA", 30_000),
    ("DARPA", 10_000),
    ("email-Eu", None),
    ("email-Eu", 10_000),
    ("flows", None),
    ("flows", 10_000),
]


def ours(coords, batch, **options):
    """Seconds a batch, with a `predict` after each."""
    model, cell = ts.StreamingSVD(RANK, **options), coords[:1]
    batches = [coords[start : start + batch] for start in range(0, len(coords), batch)]
    start = CLOCK()
    for part in batches:
        model.update(ts.Events(part))
        model.predict(cell)
    return (CLOCK() - start) / len(batches)


def propack(coords, batch, half_life, samples=8):
    """Seconds to add a batch and recompute, at evenly spaced places in the stream."""
    spent = []
    for end in (np.arange(samples) + 0.5) / samples * (len(coords) - batch) + batch:
        seen = coords[: int(end)]
        shape = tuple(seen.max(axis=0) + 1)
        matrix = exact(seen, half_life).tocsr()
        start = CLOCK()
        added = sparse.csr_array((np.ones(batch), seen[-batch:].T), shape)
        matrix = (matrix * 2 ** (-batch / half_life) if half_life else matrix) + added
        svds(matrix, RANK, tol=1e-2, solver="propack", rng=0)
        spent.append(CLOCK() - start)
    return np.mean(spent)


def incsvd(coords, count=2000):
    """Seconds an event. It cannot start empty or grow, and its inputs are built untimed."""
    from IncSVD.EvolvingMatrix import EvolvingMatrix

    rows, columns = shape = tuple(coords.max(axis=0) + 1)
    half = len(coords) // 2
    start_matrix = sparse.csr_matrix((np.ones(half), coords[:half].T), shape)
    with contextlib.redirect_stdout(None):
        model = EvolvingMatrix(start_matrix, RANK, sparse=True, method="ZhaSimon")
    updates = [
        (
            sparse.csc_matrix(([1.0], ([i], [0])), (rows, 1)),
            sparse.csc_matrix(([1.0], ([j], [0])), (columns, 1)),
        )
        for i, j in coords[half : half + count]
    ]
    start = CLOCK()
    for left, right in updates:
        model.update_weight(left, right)
    return (CLOCK() - start) / count


def accuracy(coords, batch, reads, rng, **options):
    """Worst error over the best, share of reads within 5%, and worst value after `refresh`."""
    model, worst, close = ts.StreamingSVD(RANK, **options), 0.0, []
    ends = range(batch, len(coords) + 1, batch)
    chosen = set(rng.choice(ends, min(reads, len(ends)), replace=False).tolist()) | {ends[-1]}
    for end in ends:
        model.update(ts.Events(coords[end - batch : end]))
        if end not in chosen:
            continue
        matrix = exact(coords[:end], options.get("half_life"), options.get("window_events")).tocsr()
        if min(matrix.shape) <= RANK + 1:
            continue
        left, values, right = model.result()
        best = np.sort(svds(matrix, RANK, tol=1e-7, rng=0, return_singular_vectors=False))[::-1]
        norm2 = matrix.data @ matrix.data
        error2 = norm2 - 2 * np.vdot(left * values, matrix @ right.T) + values @ values
        error, least = (np.sqrt(max(x / norm2, 0)) for x in (error2, norm2 - best @ best))
        assert model.error >= error - 1e-7
        worst = max(worst, (error - 1e-6) / max(least, 1e-12))
        close.append(np.allclose(values, best, 0.05, 1e-6 * best[0]))
    return worst, np.mean(close), np.abs(model.refresh().result().s / best - 1).max()


def main(argv):
    parser = argparse.ArgumentParser("svd", description=__doc__)
    parser.add_argument("--only", choices=["speed", "accuracy"])
    parser.add_argument("--stream", choices=["DARPA", "email-Eu", "flows"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--reads", type=int, default=20)
    options = parser.parse_args(argv)
    cases = [
        (name, life, stream(name, seed=options.seed)[: 1_000_000 if name == "flows" else 300_000])
        for name, life in CASES
        if options.stream in (None, name)
    ]
    ours(cases[0][2][:20_000], 100)

    def speeds():
        for name, life, coords in cases:
            one = ours(coords[:300_000], 1, half_life=life)
            row = [name, life or "none", f"{one * 1e6:.1f}", f"{incsvd(coords) / one:.1f}"]
            for batch in (100, 10_000):
                spent = min(ours(coords, batch, half_life=life) for _ in range(1 + batch // 5000))
                row += [f"{batch / spent / 1e6:.2f}", f"{propack(coords, batch, life) / spent:.1f}"]
            yield row

    def errors():
        rng = np.random.default_rng(options.seed)
        forgetting = [(name, {"half_life": life}, coords) for name, life, coords in cases]
        forgetting += [(name, {"window_events": 30_000}, c) for name, life, c in cases if not life]
        for name, how, coords in forgetting:
            found = np.array([
                accuracy(coords[: min(300_000, 100_000 * batch)], batch, options.reads, rng, **how)
                for batch in (1, 100, 10_000)
            ])  # fmt: skip
            worst, close, refreshed = found[:, 0].max(), found[:, 1].min(), found[:, 2].max()
            [(setting, value)] = how.items()
            shown = f"{setting}={value:,}" if value else "none"
            yield name, shown, f"{worst:.4f}", f"{close:.0%}", f"{refreshed:.4%}"

    if options.only != "accuracy":
        batches = [f"{n}: {what}" for n in (100, "10,000") for what in ("M events/s", "x PROPACK")]
        print_table(["stream", "half-life", "one event: us", "x IncSVD", *batches], speeds())
    if options.only != "speed":
        header = ["stream", "forgetting", "worst error / best", "reads within 5%", "after refresh"]
        print_table(header, errors())
