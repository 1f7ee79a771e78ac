"""The three experiments of Sandia's streaming GCP poster, as plots of each slice's loss.

"Local" is the loss just after a slice, and "global" its loss under the final factors. GenTen does
not expose its factors between slices, so it has a global loss only.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import thinstream as ts
from benchmarks import cp_baselines, cp_genten
from benchmarks.cp import load, warm_start
from benchmarks.cp_baselines import Step
from benchmarks.cp_streams import Stream, match_score
from benchmarks.harness import DATA, print_table

_WARM = 24  # a whole day of the taxi stream


class Trace(NamedTuple):
    """Per slice after the warm start. A static fit has no local loss and no score over time."""

    model: ts.CP
    overall: np.ndarray
    local: np.ndarray | None = None
    scores: list[float] | None = None


def _ours(stream: Stream, init: ts.CP, solver: ts.Adam | None) -> Trace:
    model = ts.StreamingCP(stream.rank, stream.loss, init=init, solver=solver)
    local, scores = [], []
    for x in stream.slices[_WARM:]:
        model.update(x)
        local.append(model.local_loss(x))
        scores.append(_spatial_score(stream, model.result().factors[:-1]))
    return Trace(model.result(), model.losses(stream.slices[_WARM:]), np.array(local), scores)


def _baseline(stream: Stream, init: ts.CP, steps: Iterator[Step]) -> Trace:
    ones, rows, local, scores = np.ones(stream.rank), [init.factors[-1] * init.weights], [], []
    for x, (spatial, row) in zip(stream.slices[_WARM:], steps, strict=True):
        rows.append(row)
        local.append(replace(stream, slices=[x]).global_loss(ts.CP(ones, [*spatial, row[None]])))
        scores.append(_spatial_score(stream, spatial))
    model = ts.CP(ones, [*spatial, np.vstack(rows)])
    return Trace(model, stream.losses(model, _WARM), np.array(local), scores)


def _spatial_score(stream: Stream, spatial: list[np.ndarray]) -> float:
    if stream.truth is None:
        return np.nan
    weights, factors = stream.truth
    return match_score(ts.CP(weights, factors[:-1]), ts.CP(weights, spatial))


def _traces(name: str, stream: Stream) -> dict[str, Trace]:
    init = warm_start(stream, _WARM)
    traces = {
        "default solver": _ours(stream, init, None),
        "ts.Adam()": _ours(stream, init, ts.Adam()),
    }
    whole = {"GenTen, tuned": cp_genten.run(stream, init, cp_genten.TUNED[name])[0]}
    if stream.loss == "gaussian":
        traces["OnlineCP"] = _baseline(stream, init, cp_baselines.online_cp(stream, init))
        traces["online SGD"] = _baseline(stream, init, cp_baselines.online_sgd(stream, init))
    if stream.loss == "poisson":
        whole["static CP-APR"] = cp_baselines.cp_apr(stream)
    tensor = stream.tensor()
    whole["static GCP, ts.Adam()"] = ts.static_gcp(
        tensor, stream.rank, stream.loss, solver=ts.Adam()
    )
    label = "static CP-ALS" if stream.loss == "gaussian" else "static GCP"
    whole[label] = ts.static_gcp(tensor, stream.rank, stream.loss)
    return traces | {key: Trace(m, stream.losses(m, _WARM)) for key, m in whole.items()}


def _plot(stream: Stream, traces: dict[str, Trace], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 9), layout="constrained")
    local, overall, last = figure.subplots(3, sharex=True)
    reference, *_ = reversed(traces)
    slices = np.arange(_WARM, len(stream.slices))
    for number, (label, trace) in enumerate(traces.items()):
        style: dict[str, Any] = {"color": f"C{number}", "linewidth": 1}
        style["linestyle"] = "--" if label.startswith("static") else "-"
        overall.plot(slices, trace.overall, label=label, **style)
        if trace.local is not None or label.startswith("static"):
            local.plot(slices, trace.overall if trace.local is None else trace.local, **style)
        if stream.truth is None:
            last.plot(slices, trace.overall - traces[reference].overall, **style)
        else:
            final = _spatial_score(stream, trace.model.factors[:-1])
            last.plot(slices, trace.scores or np.full(len(slices), final), **style)
    local.set(title=f"{stream.name}, {stream.loss}, rank {stream.rank}", ylabel="local loss")
    overall.set(ylabel="global loss")
    scale = "factor match score, time aside" if stream.truth else f"global loss - {reference}'s"
    last.set(xlabel="slice", ylabel=scale)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str]) -> None:
    experiments = ["gaussian", "taxi", "chicago"]
    parser = argparse.ArgumentParser(prog="benchmarks cp_poster", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the plots go")
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--streams", nargs="+", choices=experiments, default=experiments)
    parser.add_argument("--slices", type=int, default=300, help="the most slices of each stream")
    args = parser.parse_args(argv)
    args.folder.mkdir(parents=True, exist_ok=True)
    for name, whole in load(args.streams, args.data):
        stream = replace(whole, slices=whole.slices[: args.slices])
        traces = _traces(name, stream)
        _plot(stream, traces, args.folder / f"{name}.png")
        rows = [
            [
                label,
                "" if trace.local is None else f"{trace.local.mean():.5g}",
                f"{trace.overall.mean():.5g}",
                f"{match_score(stream.truth, trace.model):.3f}" if stream.truth else "",
            ]
            for label, trace in traces.items()
        ]
        print_table([stream.name, "mean local loss", "mean global loss", "match score"], rows)
