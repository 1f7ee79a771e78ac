"""A stack whose new rows are sparse until they are centred, and so are never formed."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from thinstream.algebra.arrays import Array, Floats
from thinstream.algebra.lanes import WIDTH, add_scaled
from thinstream.compiling import kernel
from thinstream.integrations.pca import eigen
from thinstream.integrations.pca.stacks import Sketch, nothing, present, without

_PANEL = 2 * WIDTH
_CHEAP = 20_000  # vectors x their length, up to which full convergence takes milliseconds


@kernel()
def _add_product(
    out: Array, to: Array, ends: Array, columns: Array, values: Array, source: Array, of: Array
) -> None:
    """out[:, to] += source[:, of] A', for the CSR matrix A, 16 rows at a time. O(nnz x rows)."""
    panel, sums = np.zeros((len(of), _PANEL)), np.empty((128, _PANEL))
    for first in range(0, len(out), _PANEL):
        count = min(_PANEL, len(out) - first)
        for start in range(0, len(of), 128):  # tiles, so that transposing stays in the cache
            for lane in range(count):
                for j in range(start, min(start + 128, len(of))):
                    panel[j, lane] = source[first + lane, of[j]]
        for start in range(0, len(to), 128):
            stop = min(start + 128, len(to))
            sums[: stop - start] = 0.0
            for i in range(start, stop):
                here = (i - start) * _PANEL
                for entry in range(ends[i], ends[i + 1]):
                    there = columns[entry] * _PANEL
                    add_scaled(sums, here, values[entry], panel, there)
                    add_scaled(sums, here + WIDTH, values[entry], panel, there + WIDTH)
            for lane in range(count):
                for i in range(start, stop):
                    out[first + lane, to[i]] += sums[i - start, lane]


def _parts(matrix: Any) -> tuple[Array, Array, Array]:
    return matrix.indptr.astype(np.uint64), matrix.indices.astype(np.int64), matrix.data


class SparseStack:
    """The `Solver` for a sketch above diag(roots) (rows - centre)."""

    def __init__(self, top: Sketch, rows: Any, roots: Floats, centre: Floats, rough: bool) -> None:
        self.top, self.roots, self.centre, self.rough = top, roots, centre, rough
        self.split = len(top.values)
        # A batch of text uses few of the columns, and products then cost only those.
        seen = np.bincount(rows.indices, minlength=rows.shape[1]) > 0
        self.used = np.flatnonzero(seen).astype(np.uint64)
        self.lower = np.arange(self.split, self.split + len(roots), dtype=np.uint64)
        packed = (
            rows.data * np.repeat(roots, np.diff(rows.indptr)),
            (np.cumsum(seen) - 1)[rows.indices],
            rows.indptr,
        )
        self.rows = sparse.csr_array(packed, shape=(len(roots), len(self.used)))
        self.by_row, self.by_column = _parts(self.rows), _parts(self.rows.tocsc())
        self.padded_roots = np.concatenate([np.zeros(self.split), roots])

    def _new_scores(self, right: Floats) -> Floats:
        """right M', with zeros for the sketch's rows."""
        out = np.outer(-(right @ self.centre), self.padded_roots)
        _add_product(out, self.lower, *self.by_row, np.ascontiguousarray(right), self.used)
        return out

    def _scores(self, right: Floats) -> Floats:
        """right M'."""
        out = self._new_scores(right)
        out[:, : self.split] = (right @ self.top.vectors.T) * self.top.values
        return out

    def _combined(self, left: Floats) -> Floats:
        """left M."""
        out = (left[:, : self.split] * self.top.values) @ self.top.vectors
        _add_product(out, self.used, *self.by_column, np.ascontiguousarray(left), self.lower)
        if out.size and self.centre.any():  # out -= outer(left roots, centre), in place
            blas.dger(-1.0, self.centre, left @ self.padded_roots, a=out.T, overwrite_a=True)
        return out

    def _row_gram(self) -> eigen.Operator:
        """left -> left M M', at a cost that does not depend on the number of columns."""
        split, (values, vectors) = self.split, self.top
        if self.top.orthogonal:
            upper = self._new_scores(vectors)
            np.fill_diagonal(upper, values)
        else:
            upper = self._scores(vectors)
        upper *= values[:, np.newaxis]
        # The centring changes A A' by two outer products, of the roots and this.
        partner = self.padded_roots * (self.centre @ self.centre / 2)
        partner[split:] -= self.rows @ self.centre[self.used]
        sides = np.vstack([upper, self.padded_roots, partner])
        places = np.arange(len(self.used), dtype=np.uint64)

        def times(left: Floats) -> Floats:
            left = np.ascontiguousarray(left)
            overlaps = (sides[:, split:] @ left[:, split:].T).T
            out = np.hstack([left[:, :split], overlaps[:, :-3:-1]]) @ sides
            out[:, :split] += overlaps[:, :split]
            between = np.zeros((len(left), len(places)))
            _add_product(between, places, *self.by_column, left, self.lower)
            _add_product(out, self.lower, *self.by_row, between, places)
            return out

        return times

    def __call__(self, count: int, needed: int, known: Floats | None, noise: float) -> eigen.Pairs:
        height, width = len(self.padded_roots), len(self.centre)

        def clear(right: Floats) -> Floats:
            return without(without(right, known), known)

        def of_columns(right: Floats) -> Floats:
            return clear(self._combined(self._scores(clear(right))))

        def of_rows(left: Floats) -> Floats:
            return self._scores(clear(self._combined(left)))

        if known is not None:
            probe = np.random.default_rng(0).standard_normal((1, width))
            if np.sum(self._scores(clear(probe)) ** 2) <= noise:
                return nothing(width)
        times = of_columns if height >= width else self._row_gram() if known is None else of_rows
        size = min(height, width)
        rough = self.rough and size * count > _CHEAP
        squares, vectors = present(*eigen.of_operator(times, size, count, needed, rough))
        if height < width:
            vectors = clear(self._combined(vectors / np.sqrt(squares)[:, np.newaxis]))
        return squares, vectors
