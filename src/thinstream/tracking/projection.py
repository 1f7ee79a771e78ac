"""The default rule's model: fixed bases, and the core that the kernels keep current."""

import math
from typing import Any

import numpy as np

from thinstream.algebra import Tucker, small
from thinstream.algebra.arrays import Floats, Integers, to_host
from thinstream.algebra.products import unfold
from thinstream.tracking import layout as at
from thinstream.tracking.dense import pad
from thinstream.tracking.lanes import padded
from thinstream.tracking.subspace import Fit, leading

_SAVED_CORES = (at.BASE, at.DELTA, at.ANCHOR)


class Projection:
    """Each basis has a row a slot, and `widths[mode]` columns: the model's, then spare ones.

    The first `live[mode]` columns are orthonormal, and the rest are zero.
    """

    def __init__(self, modes: Integers, ranks: tuple[int, ...], widths: list[int]) -> None:
        order = len(ranks)
        self.modes, self.ranks, self.widths = modes, ranks, widths
        modes[:, at.RANK], modes[:, at.STRIDE] = ranks, widths
        self.cores = np.zeros((5, math.prod(ranks[:-1]) * padded(ranks[-1])))
        self.spectra = np.zeros((1 if order == 2 else order, 2, max(ranks)))
        self.set_bases([np.zeros((0, width)) for width in widths], (0,) * order)

    def core(self, which: int = at.CURRENT) -> Floats:
        return self.cores[which].reshape(*self.ranks[:-1], -1)[..., : self.ranks[-1]]

    def set_bases(self, bases: list[Floats], live: tuple[int, ...]) -> None:
        self.rows = np.concatenate([basis.ravel() for basis in bases])
        self.live, self.bases, offset = live, [], 0
        for mode, basis in enumerate(bases):
            self.modes[mode, at.FITTED], self.modes[mode, at.OFFSET] = len(basis), offset
            self.bases.append(self.rows[offset : offset + basis.size].reshape(basis.shape))
            offset += basis.size

    def start(self, xp: Any, moved_from: list[Integers] | None) -> Fit:
        """The bases, with a row for each present slot, for a refresh to improve."""
        bases = self.bases
        if moved_from is not None:
            pairs = zip(bases, moved_from, strict=True)
            bases = [basis.take(slots[slots < len(basis)], 0) for basis, slots in pairs]
        sizes = zip(bases, self.modes[:, at.SLOTS].tolist(), strict=True)
        return Fit([xp.asarray(pad(basis, (size,))) for basis, size in sizes], np.zeros(self.live))

    def install(self, fit: Fit) -> None:
        self.set_bases([to_host(basis) for basis in fit.bases], fit.core.shape)
        core = leading(fit.core, self.ranks)
        self.cores[:] = 0
        leading(self.core(at.BASE), core.shape)[...] = core
        self.cores[at.CURRENT] = self.cores[at.BASE]
        for mode, rank in enumerate(self.ranks[: len(self.spectra)]):
            matrix = unfold(fit.core, mode)
            spare = pad(np.vecdot(matrix, matrix)[rank : 2 * rank], (rank,))
            self.spectra[mode, at.SPARE, :rank] = np.sqrt(np.cumsum(spare))
        self.anchor(core.diagonal() if core.ndim == 2 else None)

    def anchor(self, diagonal: Floats | None = None) -> None:
        """Note the core's weakest singular values, which are on its `diagonal` if that is given."""
        self.cores[at.ANCHOR] = self.cores[at.CURRENT]
        for mode, rank in enumerate(self.ranks[: len(self.spectra)]):
            values = small.values(unfold(self.core(), mode)) if diagonal is None else diagonal
            weakest = np.cumsum(pad(values, (rank,))[::-1] ** 2)
            self.spectra[mode, at.WEAKEST, :rank] = np.sqrt(weakest)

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
            "live": self.live,
            "cores": [self.core(which) for which in _SAVED_CORES],
            "spectra": self.spectra,
        }

    def restore(self, state: dict[str, Any]) -> None:
        bases = [np.asarray(basis, float) for basis in state["bases"]]
        for basis, width, size in zip(bases, self.widths, self.modes[:, at.SLOTS], strict=True):
            if basis.shape[1:] != (width,) or len(basis) > size:
                raise ValueError("its bases and ids disagree")
        live = tuple(min(int(n), width) for n, width in zip(state["live"], self.widths, strict=True))
        self.set_bases(bases, live)
        for which, core in zip(_SAVED_CORES, state["cores"], strict=True):
            self.core(which)[...] = core
        self.cores[at.CURRENT] = self.cores[at.BASE] + self.cores[at.DELTA]
        self.spectra[...] = state["spectra"]
