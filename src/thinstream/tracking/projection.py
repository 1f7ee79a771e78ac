"""The default rule's model: fixed bases, and the core that the kernels keep current."""

import math
import operator
from typing import Any

import numpy as np

from thinstream.algebra import Tucker
from thinstream.algebra.arrays import Floats, Integers
from thinstream.algebra.lanes import padded, padded_zeros
from thinstream.algebra.products import unfold
from thinstream.tracking import layout as at
from thinstream.tracking import staleness
from thinstream.tracking.dense import pad
from thinstream.tracking.higher import leading
from thinstream.tracking.square import cholesky, directions

_SAVED_CORES = [at.BASE, at.DELTA, at.ANCHOR]


class Projection:
    """Each basis has a row a slot, and `widths[mode]` columns: the model's, then spare ones.

    The first `live[mode]` columns are orthonormal, and the rest are zero.
    """

    def __init__(self, modes: Integers, ranks: tuple[int, ...], widths: list[int]) -> None:
        order = len(ranks)
        self.modes, self.ranks, self.widths = modes, ranks, widths
        modes[:, at.RANK], modes[:, at.STRIDE] = ranks, widths
        spans = widths if order == 2 else [*ranks[:-1], padded(ranks[-1])]
        modes[:, at.SPAN] = spans
        self.cores = padded_zeros(at.SCRATCH + 1, math.prod(spans))
        self._whole = self.cores.reshape(-1, *spans)
        self._cores = leading(self._whole, (len(self.cores), *ranks))
        self._cores[at.MASK] = 1.0
        self.spectra = np.zeros((1 if order == 2 else order, 2, max(ranks)))
        self.live = np.zeros(order, np.int64)
        self.set_bases([np.zeros((0, width)) for width in widths])

    def core(self, which: int = at.CURRENT) -> Floats:
        return self._cores[which]

    @property
    def bases(self) -> list[Floats]:
        return [room[:n] for room, n in zip(self._rooms, self.modes[:, at.FITTED], strict=True)]

    def set_bases(self, bases: list[Floats], rows: list[int] | None = None) -> None:
        """Copy `bases` into one buffer, with zeros that make room for this many `rows`."""
        counts = rows or [len(basis) for basis in bases]
        sizes = [count * width for count, width in zip(counts, self.widths, strict=True)]
        self.rows, self._rooms, offset = padded_zeros(1, sum(sizes)), [], 0
        for mode, (basis, size) in enumerate(zip(bases, sizes, strict=True)):
            self.modes[mode, at.FITTED], self.modes[mode, at.OFFSET] = len(basis), offset
            self._rooms.append(self.rows[0, offset : offset + size].reshape(-1, self.widths[mode]))
            self._rooms[mode][: len(basis)] = basis
            offset += size

    def adopt(self, bases: list[Floats], live: Any) -> None:
        """Take bases that may have more or fewer columns."""
        self.set_bases([pad(b[:, :w], (0, w)) for b, w in zip(bases, self.widths, strict=True)])
        self.live[:] = np.clip(live, 0, self.widths)

    def follow(self, moved_from: list[Integers] | None) -> list[Floats]:
        """Give the bases a row for each present slot, in its place, and return them."""
        sizes = self.modes[:, at.SLOTS].tolist()
        if moved_from is not None:
            pairs = zip(self._rooms, moved_from, strict=True)
            bases = [room.take(slots[slots < len(room)], 0) for room, slots in pairs]
            self.set_bases(bases, [size + size // 4 for size in sizes])
        elif any(map(operator.gt, sizes, map(len, self._rooms))):
            self.set_bases(self.bases, [size + size // 4 for size in sizes])
        self.modes[:, at.FITTED] = sizes
        return [room[:size] for room, size in zip(self._rooms, sizes, strict=True)]

    def note_spectra(self, core: Floats) -> None:
        """From a refresh's core, which has the spare columns too."""
        if core.ndim == 2:
            return staleness.note_spectrum(self.cores, self.spectra, 0, self.ranks[0], core)
        for mode, rank in enumerate(self.ranks):
            matrix = np.ascontiguousarray(unfold(core, mode))
            staleness.note_spectrum(self.cores, self.spectra, mode, rank, matrix)
        self.anchor()
        # A tensor's spare slices can outweigh its weakest, yet the refresh found no use for them.
        self.spectra[:, at.SPARE] = self.spectra.min(axis=1)

    def anchor(self) -> None:
        """Note the core's weakest singular values."""
        for mode, rank in enumerate(self.ranks[: len(self.spectra)]):
            square = np.zeros((padded(rank),) * 2)
            if len(self.ranks) == 2:
                square[:rank, :rank] = self.core()
            else:
                matrix = unfold(self.core(), mode)
                square[:rank, :rank] = matrix @ matrix.T
                square = cholesky(square)[1]
            staleness.anchor(self.cores, self.spectra, mode, rank, directions(square, rank)[1])

    def rows_at(self, slots: list[Integers]) -> list[Floats]:
        """The model's factor rows at these slots."""
        sizes = self.modes[:, at.SLOTS]
        return [
            pad(basis, (size,))[chosen, :rank]
            for basis, size, chosen, rank in zip(self.bases, sizes, slots, self.ranks, strict=True)
        ]

    def model(self) -> Tucker:
        live = tuple(map(min, self.live, self.ranks))
        factors = [basis[:, :count] for basis, count in zip(self.bases, live, strict=True)]
        return Tucker(leading(self.core(), live), factors)

    def to_state(self) -> dict[str, Any]:
        return {
            "bases": self.bases,
            "live": self.live.tolist(),
            "cores": self._whole[_SAVED_CORES],
            "spectra": self.spectra,
        }

    def restore(self, state: dict[str, Any]) -> None:
        bases = [np.asarray(basis, float) for basis in state["bases"]]
        for basis, rank, size in zip(bases, self.ranks, self.modes[:, at.SLOTS], strict=True):
            if basis.ndim != 2 or basis.shape[1] < rank or len(basis) > size:
                raise ValueError("its bases and ids disagree")
        self.adopt(bases, state["live"])
        self._whole[_SAVED_CORES] = state["cores"]
        self.core()[...] = self.core(at.BASE) + self.core(at.DELTA)
        self.spectra[...] = state["spectra"]
