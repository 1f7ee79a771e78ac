"""GenTen's streaming GCP, in a process of its own: it can crash, and it aborts at exit."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import thinstream as ts
from benchmarks.cp_streams import Stream

Settings = dict[str, dict[str, Any]]


def sampled(
    temporal: tuple[Any, ...], spatial: tuple[Any, ...], eps: float, **stream: Any
) -> Settings:
    """Each solve is (fnzs, fzs, gnzs, gzs, rate, epochiters, maxiters, step)."""
    keys = ("fnzs", "fzs", "gnzs", "gzs", "rate", "epochiters", "maxiters", "step")
    shared = {"sampling": "stratified", "hash": True, "fails": 3, "gcp-seed": 1}
    return {
        "temporal": shared | dict(zip(keys, temporal, strict=False)),
        "spatial": shared | dict(zip(keys, spatial, strict=False)),
        "stream": {"eps": eps, "window-size": 0} | stream,
    }


_LEAST_SQUARES = {"streaming-solver": "least-squares"}
TUNED = {
    "flights": sampled(
        (10000, 2000, 1000, 1000, 0.1, 10, 1), (10000, 2000, 1000, 1000, 3e-4, 3, 1), 1e-3
    ),
    "chicago": sampled(
        (8000, 2000, 1000, 1000, 0.1, 10, 1, "amsgrad"), (9800, 1800, 1000, 1500, 1e-4, 2, 1), 1e-4
    ),
    "taxi": sampled((700, 200, 700, 200, 10.0, 30, 1), (700, 200, 700, 200, 1e-4, 3, 1), 1e-3),
    "large": sampled(
        (2000, 9200, 2000, 2900, 0.21, 8, 1),
        (6000, 5700, 4800, 5000, 8.7e-5, 1, 1, "adagrad"),
        1e-7,
    ),
    "gaussian": {
        "temporal": _LEAST_SQUARES,
        "spatial": _LEAST_SQUARES,
        "stream": {"window-size": 50, "window-penalty": 0.5, "mttkrp-method": "phan"},
    },
}


def _at_rates(temporal: float, spatial: float) -> Settings:
    tuned = TUNED["flights"]
    rates = {"temporal": temporal, "spatial": spatial}
    return tuned | {solve: tuned[solve] | {"rate": rate} for solve, rate in rates.items()}


# The effort that suited flights, with the best of three temporal and then three spatial rates.
TUNED |= {
    "flights-presence": _at_rates(0.1, 3e-5),
    "flights-aircraft": _at_rates(1.0, 3e-5),
    "chicago-counts": _at_rates(1.0, 3e-5),
    "email": _at_rates(1.0, 3e-5),
    "taxi-busy": _at_rates(10.0, 3e-4),
}
# The settings of the example notebook that comes with GenTen.
NOTEBOOK = sampled(
    (10000, 10000, 1000, 1000, 0.1, 100, 5),
    (10000, 10000, 1000, 1000, 1e-3, 100, 5),
    1e-10,
    **{"window-size": 500, "window-penalty": 10, "window-method": "reservoir"},
)
for _solve in ("temporal", "spatial"):
    NOTEBOOK[_solve]["fuse"] = True


def as_adam(settings: Settings) -> ts.Adam:
    """The same settings for thinstream's solver, whose step is always Adam's."""

    def solve(given: dict[str, Any]) -> dict[str, Any]:
        return {
            "rate": given["rate"],
            "epochs": given["maxiters"],
            "steps": given["epochiters"],
            "samples": (given["gnzs"], given["gzs"]),
            "value_samples": (given["fnzs"], given["fzs"]),
        }

    stream = settings["stream"]
    return ts.Adam(
        **solve(settings["spatial"]),
        temporal=ts.Adam(**solve(settings["temporal"])),
        sampling="stratified",
        eps=stream["eps"],
        window=stream["window-size"],
        window_penalty=stream.get("window-penalty", 1.0),
    )


def apart(job: Callable[..., Any], *arguments: Any) -> Any:
    """`job(*arguments)` in a process of its own."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        path.write_bytes(pickle.dumps((job, arguments)))
        command = [sys.executable, "-m", "benchmarks.cp_genten", path]
        root = Path(__file__).parents[1]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{job.__name__} failed: {done.stderr[-2000:]}")
        return pickle.loads(path.read_bytes())


def run(stream: Stream, init: ts.CP, settings: Settings) -> tuple[ts.CP, float]:
    """Continue `init` over the slices that it does not cover. Return it and the seconds a slice."""
    model, seconds = apart(online_gcp, stream, init, settings)
    return _with_best_offset(stream, model, settings["stream"].get("eps")), seconds


def _with_best_offset(stream: Stream, model: ts.CP, eps: float | None) -> ts.CP:
    """GenTen fits log(m + eps) and leaves exact zeros in m, which the exact loss would punish.

    So its model gets one more, constant component, of the size that serves it best.
    """
    if eps is None:
        return model
    factors = [np.column_stack([factor, np.ones(len(factor))]) for factor in model.factors]
    some = slice(10, None, max(1, len(stream.slices) // 10))
    sample = replace(stream, slices=stream.slices[some])

    def loss(offset: float) -> float:
        weights = np.append(model.weights, offset)
        return sample.global_loss(ts.CP(weights, [*factors[:-1], factors[-1][some]]))

    return ts.CP(np.append(model.weights, min(np.logspace(-10, -1, 19), key=loss)), factors)


def online_gcp(stream: Stream, init: ts.CP, settings: Settings) -> tuple[ts.CP, float]:
    import pygenten as gt

    warm = len(init.factors[-1])

    def convert(x: Any) -> Any:
        if stream.loss == "gaussian":
            return gt.Tensor(np.asfortranarray(x[..., np.newaxis], float), copy=True)
        if isinstance(x, np.ndarray):
            x = ts.Events(np.argwhere(x), x[x != 0])
        coords = np.pad(x.coords, [(0, 0), (0, 1)]).astype(np.uint64, order="C")
        return gt.Sptensor((*stream.shape, 1), coords, x.values[:, np.newaxis], copy=True)

    slices = [convert(x) for x in stream.slices[warm:]]
    factors = [*init.factors[:-1], init.factors[-1] * init.weights]
    start = gt.Ktensor(np.ones(stream.rank), list(map(np.ascontiguousarray, factors)), copy=True)
    options = settings["stream"] | {"type": stream.loss, "rank": stream.rank, "printitn": 0}
    began = time.perf_counter()
    # Only GenTen's OnlineCP solver reads the warm start's data, the second argument.
    model, _, _ = gt.online_gcp(
        slices, slices[0], start, settings["temporal"], settings["spatial"], **options
    )
    seconds = (time.perf_counter() - began) / len(slices)
    *spatial, rows = (np.array(factor) for factor in model.factor_matrices)
    fitted = ts.CP(np.ones(stream.rank), [*spatial, np.vstack([factors[-1], rows * model.weights])])
    return fitted, seconds


if __name__ == "__main__":
    function, given = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(function(*given)))
    os._exit(0)
