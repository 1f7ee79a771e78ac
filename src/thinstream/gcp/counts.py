"""Poisson and Bernoulli-odds slices at the cost of their nonzeros.

With unit column sums in every factor, the model's sum over all cells is the sum of the temporal
row, so the zeros need no visit. A factor is then each component's expected count per id, decayed
and normalised: online expectation-maximisation.
"""

import math
from itertools import count

import numpy as np

from thinstream import mpi, threads
from thinstream.algebra.arrays import Array, Floats, Integers
from thinstream.algebra.lanes import aligned, padded_zeros
from thinstream.gcp import cells, expectation, kernels, passes
from thinstream.gcp.factors import Factors, Stacked, product, shape_of
from thinstream.gcp.kernels import TINY
from thinstream.gcp.solver import Problem, Solver
from thinstream.gcp.tensors import Shape, Sparse, Tensor, nnz

# The share of each column that is spread evenly over its mode. Without it, an id that a component
# has not met would keep a rate of zero for ever. Large counts are precise, and get a smaller share.
_FLOOR, _LEAST_FLOOR = 1e-3, 1e-6
_SAMPLE = 500  # cells per component, at least, from which a large slice's temporal row is found


class Counts(Solver):
    name, takes_shares = "counts", True

    def __init__(self, problem: Problem, factors: Factors) -> None:
        *spatial, time = factors
        sums = [factor.sum(axis=0) for factor in spatial]
        self.scale, self.odds = product(sums), expectation.odds_cap(problem)
        self.totals = time.sum(axis=0) * self.scale
        self.counts = Stacked(shape_of(spatial), problem.rank)
        for view, factor, size in zip(self.counts.views(), spatial, sums, strict=True):
            used = np.flatnonzero(factor.any(axis=1))  # leaves the pages of unused ids unmapped
            view[used] = factor[used] * (self.totals / (size + TINY))
        # Decay is lazy: new counts are inflated, where old ones would shrink.
        self.gain = np.ones(1)
        self.floor = np.full(1, _FLOOR)
        self.products = padded_zeros(0, problem.rank)
        self.grow(self.counts.shape)

    def grow(self, shape: Shape) -> None:
        self.shape, self.counts = shape, self.counts.grown(shape)
        self.sizes = np.array(shape, np.int64)

    def forget(self, mode: int, ids: Integers) -> Floats:
        views = self.counts.views()
        views[mode][ids] = 0
        kept = views[mode].sum(axis=0) / (self.totals + TINY)
        for view in (*views[:mode], *views[mode + 1 :], self.totals):
            view *= kept
        return kept

    def update(self, x: Tensor, decay: float) -> tuple[Floats, float]:
        x, counts, row = x.sparse(), self.counts, np.empty(self.counts.rank)
        seen, width = nnz(x), counts.rows.shape[1]
        self.gain[0] = gain = self.gain.item() / decay
        s, smoothing = np.zeros((3, width)), np.zeros((len(x.shape) + 1, width))
        kernels.prepare(self.totals, self.sizes, self.floor.item(), smoothing, s)
        if x.comm is None and (len(x.missing) or seen * counts.rank < 2 * passes.LEAST):
            deviance = self._absorb(x, smoothing, s, gain, row)
        else:
            deviance = self._absorb_in_parts(x, smoothing, s, gain, row)
        self.totals += gain * row
        if gain > 1e100:
            counts.rows /= gain
            self.totals /= gain
            self.gain[0] = 1
        mass = sum(row.tolist())
        self.floor[0] = max(_FLOOR * min(seen / mass, 1), _LEAST_FLOOR)
        return row, deviance / min(seen, mass)

    def _absorb(self, x: Sparse, smoothing: Floats, s: Floats, gain: float, row: Floats) -> float:
        """Solve the temporal `row` by multiplicative steps, and add `gain` times the counts.

        Return x @ log(x / m). O(n (order + steps) rank).
        """
        rows, starts, seen = self.counts.rows, self.counts.origins, len(x.values)
        y, products = np.empty(seen), self._scratch(seen + len(x.missing))
        kernels.smoothed_products(rows, starts, x.coords, smoothing, products)
        if len(x.missing):
            unseen = products[seen : seen + len(x.missing)]
            kernels.smoothed_products(rows, starts, x.missing, smoothing, unseen)
            s[2] -= unseen.sum(axis=0)
        for number in count():
            kernels.gradient_sums(products, x.values, self.odds, s, y)
            if not kernels.advance(s, number, seen, row):
                break
        columns = 0, rows.shape[1]
        kernels.add_shares(rows, starts, x.coords, y, products, gain * s, columns)
        if len(x.missing):  # they count as what the model expects
            s[0, : len(row)], ones = gain * row, np.ones(len(unseen))
            kernels.add_shares(rows, starts, x.missing, ones, unseen, s, columns)
        return kernels.log_dot(x.values, y)

    def _scratch(self, size: int) -> Floats:
        if len(self.products) < size:
            self.products = padded_zeros(size * 5 // 4, self.counts.rank)
        return self.products

    def _absorb_in_parts(
        self, x: Sparse, smoothing: Floats, s: Floats, gain: float, row: Floats
    ) -> float:
        """The steps of `_absorb`, summed over threads and ranks."""
        rows, starts, seen = self.counts.rows, self.counts.origins, nnz(x)
        # Memory sets the pace on many cells, so a sample takes all steps but the last. One cell in
        # it stands for `step` events, which costs about rank * step of a deviance near `seen`.
        spans = passes.spans(len(x.values), rows.shape[1])
        masses = threads.each(lambda span: float(x.values[span].sum()), spans)
        mass = mpi.summed(x.comm, sum(masses))
        step = min(seen, mass) / (_SAMPLE * len(row))
        sampled = 4 * mass / step < seen and len(rows) < seen
        part = _systematic(x, step, spans, masses) if sampled else x
        y, products = np.empty(len(part.values)), self._scratch(len(part.values))
        spans = passes.spans(len(y), rows.shape[1])

        def sums(span: slice) -> Floats:
            if number == 0:
                kernels.smoothed_products(
                    rows, starts, part.coords[span], smoothing, products[span]
                )
            own = s.copy()
            kernels.gradient_sums(products[span], part.values[span], self.odds, own, y[span])
            return own[1]

        def add(span: slice, out: Floats, columns: tuple[int, int] = (0, rows.shape[1])) -> None:
            kernels.add_shares(
                out, starts, x.coords[span], y[span], products[span], gain * s, columns
            )

        for number in count():
            s[1] = mpi.summed(x.comm, sum(threads.each(sums, spans)))
            if not kernels.advance(s, number, seen, row):
                break
        if sampled:
            s[0, : len(row)] = row + step / 2  # a component may be too rare for the sample
            deviance = self._absorb_at(x, smoothing, s[0], gain, row)
        else:
            passes.scatter(
                add, len(y), added := rows if x.comm is None else padded_zeros(*rows.shape)
            )
            if x.comm is not None:
                rows += mpi.summed(x.comm, added)
            deviance = math.fsum(
                threads.each(lambda span: kernels.log_dot(x.values[span], y[span]), spans)
            )
        return mpi.summed(x.comm, deviance)

    def _absorb_at(
        self, x: Sparse, smoothing: Floats, s: Floats, gain: float, row: Floats
    ) -> float:
        """Add the expected counts under the temporal row `s`, in one pass. They sum to `row`."""
        rows, starts, m = self.counts.rows, self.counts.starts, np.empty(len(x.values))
        model, added, logs = aligned(rows.shape, np.empty), padded_zeros(*rows.shape), {}

        def fill(k: int) -> None:
            span, (scale, shift) = (
                slice(*starts[k : k + 2]),
                smoothing[[[-1], [k]]] * (1 if k else s),
            )
            kernels.rescale(rows[span], scale, shift, model[span])

        def add(span: slice, out: Floats) -> None:
            values, rates = x.values[span], m[span]
            origins, coords = self.counts.origins, x.coords[span]
            kernels.expected_counts(model, origins, coords, values, self.odds, rates, out)
            counted = values * (1 + np.minimum(rates, self.odds)) if self.odds else values
            logs[span.start] = kernels.log_dot(values, np.divide(counted, rates, out=rates))

        threads.each(fill, range(len(x.shape)))
        passes.accumulate(add, passes.spans_with_copies(len(m), rows), added)
        added = mpi.summed(x.comm, added)
        shortest = self.sizes.argmin()
        row[:] = added[starts[shortest] : starts[shortest + 1], : len(row)].sum(axis=0)
        passes.add_to(rows, added, gain)
        return math.fsum(logs.values())

    def factor(self, mode: int, ids: Integers | slice = slice(None)) -> Floats:
        rows = self.counts.take(mode, ids) * ((1 - self.floor) / (self.totals + TINY))
        rows += self.floor.item() / self.shape[mode]
        return rows

    def arrays(self) -> list[Array]:
        return [*self.counts.views(), self.totals, self.gain, self.floor]

    def zeros_loss(self, row: Floats) -> float | None:
        sums = (1 - self.floor) * self.totals / (self.totals + TINY) + self.floor
        return None if self.odds else row @ sums ** len(self.shape)


def _systematic(x: Sparse, step: float, spans: list[slice], masses: list[float]) -> Sparse:
    """A cell for each `step` of the values' sum, with that value. `masses` are the spans' sums."""

    def pick(j: int) -> Integers:
        picks = np.empty(int(masses[j] / step) + 2, np.int64)
        return x.coords[spans[j]][picks[: cells.every(step, x.values[spans[j]], picks)]]

    coords = np.concatenate(threads.each(pick, range(len(spans))))
    return x._replace(values=np.full(len(coords), step), coords=coords)
