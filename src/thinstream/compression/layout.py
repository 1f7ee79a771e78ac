"""How a block of snapshots is arranged for the transforms. This is part of the file format.

An axis longer than `LONGEST` is folded into tiles, so that every factor is a small dense matrix.
Time comes first, then tile indices and short axes, then the long axes, which the coder takes as
rows and columns. Axes of one cell are dropped.
"""

import math
from collections.abc import Sequence

import numpy as np

from thinstream.algebra.arrays import Array, beside, namespace

LONGEST = 512
SHORT = 16


def _fold(size: int) -> tuple[int, ...]:
    """`size` as a product of lengths of at most `LONGEST`, padded if it has to be."""
    if size <= LONGEST:
        return (size,)
    least = -(-size // LONGEST)
    tiles = next((n for n in range(least, least + least // 2 + 1) if size % n == 0), least)
    return (*_fold(tiles), -(-size // tiles))


class Layout:
    """The arrangement of arrays of `shape`, time first."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.original = tuple(shape)
        self._folds = [_fold(size) for size in shape]
        self._sizes = [size for fold in self._folds for size in fold]
        inner = [k == len(fold) - 1 for fold in self._folds for k in range(len(fold))]
        self._time = len(self._folds[0])

        def place(k: int) -> int:
            if k < self._time or self._sizes[k] == 1:
                return 0 if k < self._time else 3
            return 2 if inner[k] and self._sizes[k] >= SHORT else 1

        self._order = sorted(range(len(inner)), key=place)
        self._kept = [k for k in self._order if place(k) < 3]
        self.shape = tuple(self._sizes[k] for k in self._kept)

    @property
    def folds_time(self) -> bool:
        return self._time > 1

    def arrange(self, block: Array) -> Array:
        """`block` in this layout. Padding repeats the last cell."""
        xp = namespace(block)
        for axis, (size, fold) in enumerate(zip(self.original, self._folds, strict=True)):
            if math.prod(fold) > size:
                cells = np.minimum(np.arange(math.prod(fold)), size - 1)
                block = xp.take(block, beside(block, cells), axis=axis)
        block = xp.permute_dims(xp.reshape(block, tuple(self._sizes)), tuple(self._order))
        return xp.reshape(xp.reshape(block, (-1,)), self.shape)

    def select(self, box: Sequence[range]) -> tuple[list[slice], tuple[slice, ...]]:
        """The part of each mode that the non-empty `box` needs, and the crop for `restore`."""
        parts, crop = [], []
        for cells, fold in zip(box, self._folds, strict=True):
            tile = math.prod(fold[1:])
            if len(fold) == 1:
                parts.append(slice(cells[0], cells[-1] + 1, cells.step))
                crop.append(slice(None))
            else:
                first = cells[0] // tile
                parts += [slice(first, cells[-1] // tile + 1), *[slice(None)] * (len(fold) - 1)]
                crop.append(
                    slice(cells[0] - first * tile, cells[-1] - first * tile + 1, cells.step)
                )
        return [parts[k] for k in self._kept], tuple(crop)

    def restore(self, part: Array, crop: tuple[slice, ...]) -> Array:
        """Invert `arrange` on the part that `select` named."""
        xp = namespace(part)
        part = xp.reshape(part, part.shape + (1,) * (len(self._order) - len(self._kept)))
        part = xp.permute_dims(part, tuple(np.argsort(self._order).tolist()))
        sizes = iter(part.shape)
        shape = tuple(math.prod(next(sizes) for _ in fold) for fold in self._folds)
        return xp.reshape(part, shape)[crop]


def index(box: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop, part.step) for part in box)


def four_way(shape: Sequence[int]) -> tuple[int, int, int, int]:
    """`shape` as the coder's components, planes, rows and columns."""
    if len(shape) < 3:
        return math.prod(shape[:-1]), 1, 1, shape[-1]
    return shape[0], math.prod(shape[1:-2]), shape[-2], shape[-1]
