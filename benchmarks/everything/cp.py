"""Streaming CP under every loss, its reads and its files, and the static fits.

GenTen continues the same start at the settings tuned for flights, and is not charged a warm-up.
A static fit runs at its defaults, beside the peer that was fastest on such input in `cp_static`.
At a million ids, where GenTen takes minutes, and where no peer has the loss, the peer is one read.
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import thinstream as ts
from benchmarks import cp_genten, cp_static
from benchmarks.cp_streams import Stream, planted_counts, planted_dense, planted_gaussian
from benchmarks.everything.case import SCALES, Case

SLICES, WARM = 40, 10
DENSE_LOSSES = "poisson bernoulli bernoulli-logit beta gamma rayleigh negative-binomial huber"
# Static fits that would take seconds to repeat what another case shows.
ALIKE = ("coo_array, poisson", "Events, rank 100, poisson", "Events, huber", "ndarray, rayleigh")
READ = "one read"


def _streams(size: float, seed: int) -> Iterator[tuple[str, Stream]]:
    def sides(order: int, usual: int) -> tuple[int, ...]:
        return (max(round(usual * size ** (1 / order)), 2),) * order

    events = max(int(3000 * size), 30)
    counts = partial(planted_counts, events=events, count=SLICES, seed=seed)
    gaussian = partial(planted_gaussian, count=SLICES, seed=seed)
    yield "Events", (usual := counts((300, 200, 24), rank=10))
    yield "coo_array", replace(usual, slices=[_coo(x, usual.shape) for x in usual.slices])
    yield "Events, order 6", counts((12,) * 6, rank=8)
    yield "Events, rank 100", counts((300, 200, 24), rank=100)
    yield "Events, a million ids", (vast := counts((10**6, 1000), rank=8))
    yield "Events, a million ids", replace(vast, loss="gaussian")
    for loss in ("bernoulli", "gaussian", "negative-binomial", "huber"):
        yield "Events", counts((300, 200, 24), rank=10, loss=loss)
    yield "ndarray", (dense := gaussian(sides(2, 150), 10))
    yield "float32", replace(dense, slices=[x.astype(np.float32) for x in dense.slices])
    yield "ndarray, tall", gaussian((max(int(3000 * size), 30), 8), 6)
    yield "ndarray, wide", gaussian((8, max(int(3000 * size), 30)), 6)
    yield "ndarray, order 5", gaussian(sides(5, 7), 6)
    for loss in DENSE_LOSSES.split():
        yield "ndarray", planted_dense(sides(2, 70), 6, SLICES, loss, seed)


def _coo(x: ts.Events, shape: tuple[int, ...]) -> Any:
    return scipy.sparse.coo_array((x.values, x.coords.T), shape)


def _read(slices: list[Any]) -> None:
    for x in slices:
        arrays = [x] if isinstance(x, np.ndarray) else [x.coords, getattr(x, "values", None)]
        for array in arrays:
            np.sum(x.data if array is None else array)


def _feed(stream: Stream, init: ts.CP | None) -> ts.StreamingCP:
    model = ts.StreamingCP(stream.rank, stream.loss, shape=stream.shape, init=init)
    for x in stream.slices[len(model) :]:
        model.update(x)
    return model


def _updates(stream: Stream, init: ts.CP) -> float:
    """The seconds of the slices after the first, which builds the solver."""
    model = _feed(replace(stream, slices=stream.slices[: WARM + 1]), init)
    began = time.perf_counter()
    for x in stream.slices[WARM + 1 :]:
        model.update(x)
    return time.perf_counter() - began


def _genten(stream: Stream, init: ts.CP) -> float:
    """Its seconds a slice, over the first 5."""
    dense = stream.loss == "gaussian"
    short = replace(stream, slices=stream.slices[: WARM + 5])
    settings = cp_genten.TUNED["gaussian" if dense else "flights"]
    if not dense and len(stream.shape) > 4:  # beyond its hash table
        settings = {key: part | {"hash": False} for key, part in settings.items()}
    return cp_genten.apart(cp_genten.online_gcp, short, init, settings)[1]


def _streaming(label: str, stream: Stream) -> Iterator[Case]:
    *spatial, rows = stream.truth.factors
    init = ts.CP(stream.truth.weights, [*spatial, rows[:WARM]])
    known = stream.loss in ("poisson", "bernoulli") or isinstance(stream.slices[0], np.ndarray)
    known &= stream.loss in ("gaussian", "poisson", "bernoulli") and "million" not in label
    known &= not label.startswith("coo_array")
    each = cache(partial(_genten, stream, init))
    for feature, count, ours in (
        ("update", SLICES - WARM - 1, partial(_updates, stream, init)),
        ("from a cold start", SLICES, lambda: _feed(stream, None).result()),
    ):
        peer = (lambda n=count: n * each()), partial(_read, stream.slices[-count:])
        name = "GenTen" if known else READ
        yield Case(f"StreamingCP {feature}", "Python", label, ours, name, peer[not known])


def _reads(label: str, stream: Stream, seed: int) -> Iterator[Case]:
    """Each beside NumPy's same work on the bare factors."""
    model = _feed(replace(stream, slices=stream.slices[:1] * (SLICES + 1)), stream.truth)
    factors = model.result().factors
    cells = np.random.default_rng(seed).integers(stream.shape, size=(10_000, len(stream.shape)))

    def case(feature: str, *sides: Any) -> Case:
        return Case(f"StreamingCP {feature}", "Python", label, *sides)

    def gather() -> None:
        for factor, ids in zip(factors, cells.T, strict=False):
            factor.take(ids, axis=0)

    yield case("result", model.result, "a copy", lambda: [a.copy() for a in factors])
    yield case("predict", partial(model.predict, cells), "a read of the rows", gather)
    last = stream.slices[:1]
    yield case("losses", lambda: model.losses(last), READ, partial(_read, [*last, *factors]))
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = Path(folder, "cp.thin"), Path(folder, "cp.npz")
        save, savez = partial(ts.save, model, ours), partial(np.savez, bare, *factors)
        save(), savez()
        yield case("save", save, "numpy.savez", savez)
        yield case("load", partial(ts.load, ours), "numpy.load", lambda: dict(np.load(bare)))


def _static(label: str, stream: Stream) -> Iterator[Case]:
    tensor, dense = stream.tensor(), isinstance(stream.slices[0], np.ndarray)
    ours = partial(ts.static_gcp, tensor, stream.rank, stream.loss)
    fit = cp_static.genten
    if dense and stream.loss in ("gaussian", "bernoulli-logit"):
        fit = cp_static.tensorly if tensor.dtype == np.float32 else cp_static.pyttb
    peer = fit.__name__, cache(lambda: cp_genten.apart(fit, tensor, stream.rank, stream.loss)[1])
    if stream.loss in ("beta", "negative-binomial", "huber") or "ids, poisson" in label:
        peer = READ, partial(_read, stream.slices)
    yield Case("static_gcp", "Python", label, ours, *peer)


def cases(scale: str, seed: int) -> Iterator[Case]:
    for form, stream in _streams(SCALES[scale], seed):
        label = f"{form}, {stream.loss}"
        yield from _streaming(label, stream)
        if label not in ALIKE:
            yield from _static(label, stream)
        if "million" in form or label in ("Events, poisson", "ndarray, gamma", "ndarray, huber"):
            yield from _reads(label, stream, seed)
