"""Redraw Figures 2 to 5 of O'Hara (2009) on DARPA and on generated flows."""

import argparse
import copy
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import thinstream as ts
from benchmarks.harness import print_table, seconds
from benchmarks.rules import (
    HALF_LIFE,
    RANK,
    event_seconds,
    relative_error,
    started,
    svds_seconds,
    textbook_seconds,
    warm_up,
)
from benchmarks.streams import exact, stream

HEAD = 970_000
STYLES = {
    "Brand": "C0o-",
    "SparseBrand": "C1s-",
    "Brand as printed, O(n)": "C7^-",
    "svds (PROPACK), one call": "k--",
    "not updated": "k--",
    "default rule": "C2-",
    "KochLubich, BUG": "kx:",
    "KochLubich, classical": "C3v-",
}


def figure2(source):
    """Figure 2: grouping events into one update"""
    coords = stream(source)[:1_000_000]
    start = started(ts.Brand(), coords).result()
    groups, tail = [1, 2, 3, 5, 7, 10, 20], coords[HEAD:]
    curves = {
        "Brand as printed, O(n)": [1 / textbook_seconds(start, tail[: 4 * g], g) for g in groups]
    }
    first = exact(coords[:HEAD], HALF_LIFE)
    for rule in (ts.Brand, ts.SparseBrand):
        models = (ts.StreamingSVD(RANK, HALF_LIFE, rule=rule(group=g)) for g in groups)
        curves[rule.__name__] = [
            1 / event_seconds(model.update(first, time=HEAD), tail[:8400], 840) for model in models
        ]
    return (
        groups,
        curves,
        {
            "xlabel": "events an update",
            "ylabel": "events a second",
            "yscale": "log",
            "xticks": groups,
        },
    )


def figure3(source):
    """Figure 3: time against the size of the matrix"""
    counts, curves = [10_000, 30_000, 100_000, 300_000, HEAD], {}
    for count in counts:
        coords = stream(source)[: count + 3000]
        # Only the ids seen so far, so that the matrix grows with the events.
        coords = np.column_stack([np.unique(ids, return_inverse=True)[1] for ids in coords.T])
        head, tail = coords[:count], coords[count:]
        for name, spent in {
            "svds (PROPACK), one call": svds_seconds(exact(coords)),
            "Brand as printed, O(n)": textbook_seconds(
                started(ts.Brand(), coords).result(), tail[:12], 3
            ),
            "Brand": event_seconds(started(ts.Brand(3), head, HALF_LIFE), tail, 3),
            "SparseBrand": event_seconds(started(ts.SparseBrand(5, 3), head, HALF_LIFE), tail, 3),
        }.items():
            curves.setdefault(name, []).append(spent)
    axes = {"xlabel": "events in the matrix", "ylabel": "seconds an event"}
    return counts, curves, axes | {"xscale": "log", "yscale": "log"}


def figure4(source):
    """Figure 4: what sparsifying costs in error"""
    coords, counts = stream(source)[:1_000_000], range(0, 30_001, 1000)
    rules = {"Brand": ts.Brand(5), "SparseBrand": ts.SparseBrand(5, 5), "default rule": None}
    models = {name: started(rule, coords[:HEAD], HALF_LIFE) for name, rule in rules.items()}
    frozen, curves = copy.deepcopy(models["Brand"]), {}
    for count in counts:
        data = exact(coords[HEAD - 40 * HALF_LIFE : HEAD + count], HALF_LIFE)
        for model in models.values() if count else ():
            model.update(ts.Events(coords[HEAD + count - counts.step : HEAD + count]))
        for name, model in (models | {"not updated": frozen}).items():
            curves.setdefault(name, []).append(relative_error(model, data))
    return (
        counts,
        curves,
        {"xlabel": "events after the start", "ylabel": "relative error"},
    )


def small_tensor(source):
    """As in the paper, 13,355 events as source x destination x 67 time bins."""
    if source == "flows":
        coords = np.column_stack([stream(source), np.arange(1_000_000) * 67 // 1_000_000])
    else:
        coords = stream(source, 3)
    coords = coords[coords[:, 2] < 67]
    coords = coords[np.linspace(0, len(coords) - 1, 13_355).astype(int)]
    return np.column_stack([np.unique(ids, return_inverse=True)[1] for ids in coords.T])


TENSOR_RULES = {
    "Brand": ts.Brand(),
    "KochLubich, BUG": ts.KochLubich(),
    "KochLubich, classical": ts.KochLubich("classical"),
}


def figure5(source):
    """Figure 5: ten large updates to a 4 x 4 x 4 Tucker model"""
    coords, scales, curves = small_tensor(source), np.geomspace(1, 10_000, 17), {}
    head, tail = exact(coords[:-10]), coords[-10:]
    for name, rule in TENSOR_RULES.items():
        start = ts.StreamingTucker((4, 4, 4), rule=rule).update(head)
        for scale in scales:
            data = exact(coords)
            values = np.concatenate([np.ones(len(coords) - 10), np.full(10, scale)])
            cells = np.unique(np.ravel_multi_index(coords.T, data.shape), return_inverse=True)[1]
            data.data = np.bincount(cells, values)
            model = copy.deepcopy(start).update(ts.Events(tail, scale))
            curves.setdefault(name, []).append(relative_error(model, data))
    axes = {"xlabel": "size of each update", "ylabel": "relative error"}
    return scales, curves, axes | {"xscale": "log"}


def tensor_seconds(source):
    """An event under each rule, and a round of the Tensor Toolbox's ALS."""
    import pyttb

    coords, spent = small_tensor(source), []
    for rule in TENSOR_RULES.values():
        model = ts.StreamingTucker((4, 4, 4), rule=rule).update(exact(coords[:-2000]))
        spent.append(event_seconds(model, coords[-2000:]))
    data, factors = exact(coords), model.update(ts.Events(coords[-2000:])).result().factors
    tensor = pyttb.sptensor(np.column_stack(data.coords), data.data[:, np.newaxis], data.shape)
    spent.append(
        seconds(lambda: pyttb.tucker_als(tensor, 4, maxiters=1, init=factors, printitn=0), 1)
    )
    return source, *(f"{value * 1e6:,.1f}" for value in spent)


def draw(experiment, path):
    figure = Figure((8.5, 3.5), layout="constrained")
    figure.suptitle(experiment.__doc__)
    for axes, source in zip(figure.subplots(1, 2), ("DARPA", "flows"), strict=True):
        places, curves, settings = experiment(source)
        for name, values in curves.items():
            axes.plot(places, values, STYLES[name], label=name, markersize=3.5)
        axes.set(title=source, **settings)
        axes.grid(alpha=0.3)
        rows = zip(places, *curves.values(), strict=True)
        header = f"{source}: {settings['xlabel']}", *curves
        print_table(header, ([f"{value:.4g}" for value in row] for row in rows))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=80)


def main(argv):
    figures = {2: figure2, 3: figure3, 4: figure4, 5: figure5}
    parser = argparse.ArgumentParser("python -m benchmarks paper", description=__doc__)
    parser.add_argument("--only", nargs="+", type=int, choices=figures, default=figures)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "figures"
    )
    options = parser.parse_args(argv)
    options.output.mkdir(parents=True, exist_ok=True)
    warm_up()
    for number in options.only:
        draw(figures[number], options.output / f"paper-{number}.png")
    if 5 in options.only:
        header = "us an update", *TENSOR_RULES, "a round of `pyttb.tucker_als`"
        print_table(header, map(tensor_seconds, ("DARPA", "flows")))
