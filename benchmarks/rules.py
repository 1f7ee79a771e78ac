"""Brand and SparseBrand, one event a call, beside the textbook update and PROPACK."""

import argparse
import copy

import numpy as np
from scipy.sparse.linalg import svds

import thinstream as ts
from benchmarks.flows import flows
from benchmarks.harness import print_table, seconds
from benchmarks.streams import exact, stream

RANK = 10
HALF_LIFE = 10_000  # the paper's, in events
RULES = {
    "Brand": ts.Brand(),
    "SparseBrand": ts.SparseBrand(),
    "KochLubich": ts.KochLubich(),
    "classical": ts.KochLubich("classical"),
}


def textbook(u, s, v, coords):
    """Equations 2.4 to 2.9 as printed, for a group of unit events. O(n) an update."""
    sides = []
    for basis, ids in zip((u, v), coords.T, strict=True):
        m = basis[ids].T
        p = -(basis @ m)
        p[ids, np.arange(len(ids))] += 1
        if len(ids) == 1:
            r = np.linalg.norm(p, keepdims=True)
            q = p / max(r.item(), 1e-300)
        else:
            q, r = np.linalg.qr(p)
        sides.append((np.hstack([basis, q]), np.vstack([m, r])))
    (q1, x), (q2, y) = sides
    psi, sigma, phi = np.linalg.svd(np.diag(np.pad(s, (0, len(coords)))) + x @ y.T)
    return q1 @ psi[:, : len(s)], sigma[: len(s)], q2 @ phi[: len(s)].T


def textbook_seconds(start, coords, group=1):
    """Seconds an event, from the SVD `start`."""

    def run():
        state = start.U, start.s, np.ascontiguousarray(start.Vt.T)
        for first in range(0, len(coords), group):
            state = textbook(*state, coords[first : first + group])

    return seconds(run, 2) / len(coords)


def svds_seconds(matrix):
    matrix = matrix.tocsr()
    return seconds(lambda: svds(matrix, RANK, tol=1e-2, solver="propack", rng=0))


def started(rule, coords, half_life=None):
    """A model that starts, as in the paper, from the truncated SVD of the events so far."""
    model = ts.StreamingSVD(RANK, half_life, rule=rule)
    return model.update(exact(coords, half_life), time=len(coords))


def event_seconds(start, coords, batch=1):
    """Seconds an event from the model `start`, with a `predict` after each call; best of two."""
    parts = [coords[first : first + batch] for first in range(0, len(coords), batch)]
    models, cell = [copy.deepcopy(start) for _ in range(2)], coords[:1]

    def run():
        model = models.pop()
        for part in parts:
            model.update(ts.Events(part))
            model.predict(cell)

    return seconds(run, 2) / len(coords)


def warm_up():
    for rule in RULES.values():
        event_seconds(ts.StreamingSVD(2, rule=rule), flows(9, 50))


def definition():
    """The largest relative distance from the dense definition over 300 updates."""
    rng, shape = np.random.default_rng(1), (200, 150)
    model, dense, worst = ts.StreamingSVD(RANK, rule=ts.Brand()), np.zeros(shape), 0.0
    cells = np.argwhere(np.ones(shape))
    for cell, value in zip(rng.zipf(1.3, (300, 2)) % shape, rng.normal(size=300), strict=True):
        dense[tuple(cell)] += value
        u, s, vt = np.linalg.svd(dense, full_matrices=False)
        dense = u[:, :RANK] * s[:RANK] @ vt[:RANK]
        found = model.update(ts.Events([cell], value)).predict(cells).reshape(shape)
        worst = max(worst, np.linalg.norm(found - dense) / np.linalg.norm(dense))
    print(f"\nBrand is within {worst:.1e} of the dense definition over 300 updates")


def speed():
    def rows():
        coords = stream("flows")
        head, tail = coords[:970_000], coords[970_000:980_000]
        recompute = svds_seconds(exact(coords))
        slow = textbook_seconds(started(ts.Brand(), coords).result(), tail[:20])
        yield "`svds` (PROPACK)", "", f"{recompute * 1e6:,.0f}", "", "", ""
        yield "textbook", "", f"{slow * 1e6:,.0f}", "", 1, f"{recompute / slow:,.0f}"
        for name, rule in RULES.items():
            for half_life in (None, HALF_LIFE):
                model = started(rule, head, half_life)
                one, many = (event_seconds(model, tail, batch) for batch in (1, 10_000))
                ratios = f"{slow / one:,.0f}", f"{recompute / one:,.0f}"
                yield name, half_life, f"{one * 1e6:.1f}", f"{many * 1e6:.1f}", *ratios

    header = "half-life", "us, one a call", "us, in batches", "x textbook", "events a `svds`"
    print_table(("131,731 hosts", *header), rows())


def scaling():
    def rows():
        for hosts in (131, 1000):
            streams = [flows(size, 110_000) for size in (hosts, 1000 * hosts)]
            for name in ("Brand", "SparseBrand"):
                for half_life in (None, HALF_LIFE):
                    few, many = (
                        event_seconds(started(RULES[name], c[:100_000], half_life), c[100_000:])
                        for c in streams
                    )
                    times = f"{few * 1e6:.1f}", f"{many * 1e6:.1f}", f"{many / few:.2f}"
                    yield name, half_life, f"{hosts:,}", *times

    print_table(("rule", "half-life", "hosts", "us", "us, 1,000 x the hosts", "ratio"), rows())


def relative_error(model, data):
    """||A - model|| / ||A||, for a sparse A without repeats."""
    norm2 = data.data @ data.data
    inner = model.predict(np.column_stack(data.coords)) @ data.data
    own = np.linalg.norm(model.result()[1 if data.ndim == 2 else 0])
    return np.sqrt(max(norm2 - 2 * inner + own**2, 0) / norm2)


def accuracy():
    def rows():
        for source in ("DARPA", "email-Eu", "flows"):
            coords = stream(source)[:100_000]
            for half_life, window in ((None, None), (HALF_LIFE, None), (None, HALF_LIFE)):
                data = exact(coords, half_life, window)
                values = svds(data.tocsr(), RANK, rng=0, return_singular_vectors=False)
                best = np.sqrt(1 - values @ values / (data.data @ data.data))
                errors, models = [], []
                for rule in RULES.values():
                    models.append(ts.StreamingSVD(RANK, half_life, None, window, rule))
                    for part in np.split(coords, 100):
                        models[-1].update(ts.Events(part))
                    errors.append(relative_error(models[-1], data))
                ratios = (f"{error / best:.2f}" for error in errors)
                figures = (
                    f"{x:.3g}" for x in (errors[0], models[0].error_estimate, models[0].error)
                )
                yield source, half_life, window, *ratios, *figures

    print("\nError over the best possible, after 100,000 events; then Brand's own figures")
    header = *RULES, "true error", "`error_estimate`", "`error`"
    print_table(("stream", "half-life", "window", *header), rows())


def main(argv):
    parts = {part.__name__: part for part in (definition, speed, scaling, accuracy)}
    parser = argparse.ArgumentParser("python -m benchmarks rules", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args(argv).only
    warm_up()
    for name in chosen:
        parts[name]()
