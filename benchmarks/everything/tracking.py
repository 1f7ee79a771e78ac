"""SVD, Tucker and PCA from Python and scikit-learn."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import svds
from sklearn.decomposition import IncrementalPCA, TruncatedSVD

import thinstream as ts
from benchmarks.everything.case import SCALES, Case
from benchmarks.flows import flows
from benchmarks.hosvd_peers import planted
from benchmarks.streams import exact
from benchmarks.tucker import hooi_round
from thinstream.sklearn import StreamingPCA, StreamingTruncatedSVD

_READS = 10


def _follow(ranks: tuple[int, ...], changes: list[Any], **options: Any) -> ts.StreamingTucker:
    model = ts.StreamingTucker(ranks, memory="8GB", **options)
    for change in changes:
        model.update(change).result()
    return model


def _recompute(rank: int, changes: list[Any], decay: float = 1.0, window: int = 0) -> None:
    total = 0 * changes[0]
    for number, change in enumerate(changes):
        total = decay * total + change
        if 0 < window <= number:
            total = total - changes[number - window]
        with suppress(np.linalg.LinAlgError):  # a failure to converge counts as done
            svds(total, rank, tol=1e-2, solver="propack", rng=0, maxiter=20 * rank)


def _matrices(size: float, seed: int) -> Iterator[Case]:
    rng, events = np.random.default_rng(seed), int(300_000 * size)
    hosts = int(30_000 * size)
    base = flows(hosts, events, seed)
    streams = {
        "flows": (base, 10),
        "tall": (base % [hosts, 60], 10),
        "wide": (base % [60, hosts], 10),
        "no structure": (rng.integers(0, hosts, (events, 2)), 10),
        "very sparse": (np.vstack([base[::3], rng.integers(0, 3 * hosts, base.shape)[::3]]), 10),
        "rank 100": (base, 100),
    }
    for name, (coords, rank) in streams.items():
        parts, shape = np.array_split(rng.permutation(coords), _READS), coords.max(axis=0) + 1
        ours = partial(_follow, (rank, rank), list(map(ts.Events, parts)))
        changes = [sparse.csr_array((np.ones(len(part)), part.T), shape) for part in parts]
        peer = partial(_recompute, rank, changes)
        yield Case("SVD: update, result", "Events", name, ours, "PROPACK", peer)
        whole = sum(changes)
        yield Case(
            "SVD: update, refresh", "sparse array", name,
            lambda r=rank, a=whole: ts.StreamingSVD(r, memory="8GB").update(a).refresh().result(),
            "ARPACK", partial(svds, whole, rank, tol=1e-2, rng=0),
        )  # fmt: skip
        if name != "flows":
            continue
        single = partial(_follow, (10, 10), [change.astype("f4") for change in changes])
        yield Case("SVD: update, result", "sparse array", "float32", single, "PROPACK", peer)
        step = len(parts[0])
        for label, option, same in (
            ("decay", {"half_life": step}, {"decay": 0.5}),
            ("window", {"window_events": 3 * step}, {"window": 3}),
        ):
            jobs = partial(ours, **option), "PROPACK", partial(peer, **same)
            yield Case("SVD: update, result", "Events", label, *jobs)
        ones = [ts.Events(cell) for cell in coords[: int(20_000 * min(size, 3)), None]]
        plain = partial(_one_by_one, ones)
        for label, option in (
            ("window", {"window_events": len(ones) // 4}),
            ("Brand", {"rule": ts.Brand()}),
        ):
            job = partial(plain, **option)
            yield Case("SVD: one event a call", "Events", label, job, "no option", plain)
    rows, columns = int(2000 * size**0.5), int(500 * size**0.5)
    blocks = [planted((rows, columns), 30, seed + number) for number in range(_READS)]
    ours, peer = partial(_follow, (10, 10), blocks), partial(_recompute, 10, blocks)
    yield Case("SVD: update, result", "ndarray", "dense", ours, "PROPACK", peer)
    pairs = [(block[:, :12].copy(), block[:12].T.copy()) for block in blocks]
    ours = partial(_follow, (10, 10), [ts.Outer(*pair) for pair in pairs])
    peer = partial(_recompute, 10, [left @ right.T for left, right in pairs])
    yield Case("SVD: update, result", "Outer", "rank 12", ours, "PROPACK", peer)


def _one_by_one(events: list[ts.Events], **options: Any) -> None:
    model = ts.StreamingSVD(10, **options)
    for event in events:
        model.update(event)


def _rounds(coords: Any, factors: list[Any]) -> None:
    for part in range(1, _READS + 1):
        tensor = exact(coords[: len(coords) * part // _READS])
        hooi_round(tensor, [f[:size] for f, size in zip(factors, tensor.shape, strict=True)])


def _tensors(size: float, seed: int) -> Iterator[Case]:
    for name, ranks in {"order 3": (6,) * 3, "order 5": (3,) * 5, "rank 30": (30, 30, 5)}.items():
        coords = flows(int(10_000 * size), int(100_000 * size), seed, order=len(ranks))
        coords[:, 2:] %= 50
        ours = partial(_follow, ranks, list(map(ts.Events, np.array_split(coords, _READS))))
        factors = ours().result().factors
        rounds = partial(_rounds, coords, factors)
        yield Case("Tucker: update, result", "Events", name, ours, "a HOOI round", rounds)


def _keeping(size: float, seed: int) -> Iterator[Case]:
    """A model with a million ids, at the usual size."""
    rng, ids = np.random.default_rng(seed), int(500_000 * min(size, 4))
    coords = np.vstack([flows(ids, ids, seed), np.c_[np.arange(ids), rng.permutation(ids)]])
    shards = [_follow((10, 10), [ts.Events(part)]) for part in (coords[::2], coords[1::2])]
    model, name = ts.merge(shards), f"{2 * ids:,} ids"
    factors = model.result().factors
    yield Case("result", "Python", name, model.result, "a copy", lambda: np.vstack(factors))
    left, right = factors
    yield Case(
        "predict", "Python", name, partial(model.predict, coords),
        "NumPy", lambda: np.vecdot(left[coords[:, 0]], right[coords[:, 1]]),
    )  # fmt: skip
    matrix = sparse.csr_array((np.ones(len(coords)), coords.T))
    peer = partial(svds, matrix, 10, tol=1e-2, rng=0)
    yield Case("merge", "Python", name, partial(ts.merge, shards), "ARPACK", peer)
    with tempfile.TemporaryDirectory() as folder:
        path, copy = Path(folder, "model.thin"), Path(folder, "copy")
        ts.save(model, path)
        write = partial(copy.write_bytes, path.read_bytes())
        yield Case("save", "Python", name, partial(ts.save, model, path), "writing it", write)
        yield Case("load", "Python", name, partial(ts.load, path), "reading it", path.read_bytes)


def _estimators(size: float, seed: int) -> Iterator[Case]:
    cells = 4_000_000 * size
    for name, columns, rank, dtype in (
        ("tall", 40, 10, "f8"),
        ("wide", int((20 * cells) ** 0.5), 10, "f8"),
        ("float32", 300, 10, "f4"),
        ("rank 100", 300, 100, "f8"),
    ):
        rows = planted((int(cells / columns), columns), 2 * rank, seed, dtype)
        ours, peer = (partial(kind(rank).fit_transform, rows) for kind in _PCAS)
        yield Case("PCA: fit_transform", "scikit-learn", name, ours, "IncrementalPCA", peer)
    coords = flows(int(20_000 * size), int(500_000 * size), seed)
    rows = sparse.csr_array((np.ones(len(coords)), coords.T))
    ours, peer = (partial(kind(10).fit_transform, rows) for kind in _SVDS)
    yield Case("SVD: fit_transform", "scikit-learn", "sparse", ours, "TruncatedSVD", peer)


_PCAS, _SVDS = (StreamingPCA, IncrementalPCA), (StreamingTruncatedSVD, TruncatedSVD)


def cases(scale: str, seed: int) -> Iterator[Case]:
    for group in (_matrices, _tensors, _keeping, _estimators):
        yield from group(SCALES[scale], seed)
