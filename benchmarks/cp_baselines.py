"""The poster's other methods. The streaming ones take matrix slices under the Gaussian loss."""

from collections.abc import Iterator

import numpy as np

import thinstream as ts
from benchmarks.cp_streams import Stream

Step = tuple[list[np.ndarray], np.ndarray]  # the factors after a slice, and its temporal row


def _temporal_row(x: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.linalg.solve((a.T @ a) * (b.T @ b), np.sum(a * (x @ b), axis=0))


def online_cp(stream: Stream, init: ts.CP) -> Iterator[Step]:
    """Zhou et al. (2016): normal equations summed over all slices, with no forgetting."""
    a, b, rows = init.factors[0], init.factors[1], init.factors[2] * init.weights
    warm = stream.tensor(len(rows))
    pa, pb = np.einsum("ijt,jr,tr->ir", warm, b, rows), np.einsum("ijt,ir,tr->jr", warm, a, rows)
    qa, qb = (rows.T @ rows) * (b.T @ b), (rows.T @ rows) * (a.T @ a)
    for x in stream.slices[len(rows) :]:
        s = _temporal_row(x, a, b)
        pa, qa = pa + x @ b * s, qa + np.outer(s, s) * (b.T @ b)
        pb, qb = pb + x.T @ a * s, qb + np.outer(s, s) * (a.T @ a)
        a, b = np.linalg.solve(qa, pa.T).T, np.linalg.solve(qb, pb.T).T
        yield [a, b], s


def online_sgd(stream: Stream, init: ts.CP, rate: float = 0.1) -> Iterator[Step]:
    """Mardani et al. (2015): the least-squares temporal row, then one gradient step."""
    a, b, rows = init.factors
    for x in stream.slices[len(rows) :]:
        s = _temporal_row(x, a, b)
        residual, step = x - (a * s) @ b.T, rate / np.max(s**2)
        a, b = a + step * residual @ b * s, b + step * residual.T @ a * s
        yield [a, b], s


def cp_apr(stream: Stream) -> ts.CP:
    """Chi and Kolda's static Poisson fit, from pyttb."""
    import pyttb

    rng = np.random.default_rng(0)
    tensor = pyttb.tensor(np.asfortranarray(stream.tensor()))
    start = pyttb.ktensor([rng.random((n, stream.rank)) for n in tensor.shape])
    model, _, _ = pyttb.cp_apr(tensor, stream.rank, init=start, maxiters=100, printitn=0)
    return ts.CP(model.weights, list(model.factor_matrices))
