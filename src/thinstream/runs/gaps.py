"""Missing cells. Files mark them with a fill value and NumPy with a mask; the codec takes NaN."""

import math
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinstream.algebra.arrays import Array, namespace, to_host
from thinstream.formats.fields.conventions import fill_values
from thinstream.formats.fields.layout import Variable


class Gaps:
    """Turns a variable's missing cells into NaN and back. No other cell comes back as missing.

    Integers with gaps reach the codec as whole numbers in a float `dtype`. One that is decoded as
    the fill value is moved one step to its own side of it, which can only lower its error.
    """

    def __init__(self, variable: Variable) -> None:
        self._variable = variable
        self._fills = fill_values(variable)
        self.whole = variable.dtype.kind in "iu" and bool(self._fills or variable.masked)
        self.sided = self.whole and bool(self._fills)
        self.dtype = np.result_type(variable.dtype, np.float32) if self.whole else variable.dtype

    def hide(self, values: Array) -> Array:
        if isinstance(values, np.ma.MaskedArray):
            if self.dtype.kind != "f":
                return values.data
            values = np.ma.filled(values.astype(self.dtype), np.nan)
        elif self.whole:
            xp = namespace(values)
            values = xp.astype(values, getattr(xp, self.dtype.name))
        for fill in self._fills:
            xp = namespace(values)
            if xp.any(missing := values == fill.item()):
                nan = xp.asarray(math.nan, dtype=values.dtype, device=values.device)
                values = xp.where(missing, nan, values)
        return values

    def far_side(self, hidden: Array) -> bytes:
        """Which integers of a snapshot lie beyond the fill value, seen from the type's middle."""
        if not self.sided:
            return b""
        fill = self._fills[0].item()
        far = hidden < fill if self._inwards() > 0 else hidden > fill
        return (
            zlib.compress(np.packbits(to_host(far)).tobytes()) if namespace(far).any(far) else b""
        )

    def restore(self, values: NDArray[Any], far: NDArray[np.bool] | None) -> NDArray[Any]:
        """Decoded `values`, which may be overwritten, as the variable stores them."""
        if not (self.whole or self._fills):
            return values
        missing = np.isnan(values)
        for fill in self._fills:
            if (hit := values == fill).any():
                if not self.whole:
                    values[hit] = np.nextafter(fill, fill.dtype.type(0 if fill else 1))
                else:
                    values[hit] += self._inwards() * (1 if far is None else 1 - 2 * far[hit])
        np.copyto(values, self._fills[0] if self._fills else 0, where=missing)
        if not self.whole:
            return values
        integers = values.astype(self._variable.dtype)
        return np.ma.MaskedArray(integers, missing) if self._variable.masked else integers

    def _inwards(self) -> int:
        limits = np.iinfo(self._variable.dtype)
        return 1 if self._fills[0].item() <= (limits.min + limits.max + 1) // 2 else -1


def join_sides(steps: list[bytes]) -> bytes:
    """One blob of `far_side` results: their lengths, then themselves."""
    lengths = [len(step) for step in steps] if any(steps) else []
    return np.array(lengths, "<u8").tobytes() + b"".join(steps)


def read_sides(data: bytes, steps: int, wanted: range, shape: tuple[int, ...]) -> NDArray[np.bool]:
    ends = 8 * steps + np.cumsum([0, *np.frombuffer(data, "<u8", steps).tolist()])
    far = np.zeros((len(wanted), math.prod(shape)), bool)
    for row, step in zip(far, wanted, strict=True):
        if bits := data[ends[step] : ends[step + 1]]:
            packed = zlib.decompressobj().decompress(bits, row.size)
            row[:] = np.unpackbits(np.frombuffer(packed, np.uint8), count=row.size)
    return far.reshape(len(wanted), *shape)
