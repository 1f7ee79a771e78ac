"""Numbers as people write them: 1234.5, 1,234.5, 1.234,5 and 1 234,5."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thinstream.formats.buffers import distinct, text_bytes, to_numpy
from thinstream.formats.spelling import Ambiguous, Readings, Spelling, Witnesses, disputed, settle

_GAPS = " '\u00a0\u2009\u2019\u202f"  # what else stands between thousands


def read_numbers(text: pa.Array, spelling: Spelling, witnesses: Witnesses) -> NDArray[np.float64]:
    """The number in each value, or NaN. Updates `spelling`, and may raise `Ambiguous`."""
    if spelling.decimal_comma is False or b"." not in text_bytes(text):
        try:
            return to_numpy(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            pass
    values, positions = distinct(text)
    readings = number_readings(values)
    if spelling.decimal_comma is None:
        earlier = witnesses.earlier.decimal_comma
        spelling.decimal_comma = settle(readings, number_readings, witnesses, earlier)
    if spelling.decimal_comma is None:
        for index in disputed(readings).tolist():
            value = values[index].as_py()
            # A point marks thousands only where a comma marks decimals, which nothing suggests.
            if "," in value or witnesses.comma_is_likely:
                point, comma = readings[:, index]
                raise Ambiguous(
                    int(np.argmax(positions == index)),
                    f"{value!r} is {point:g} with a decimal point and {comma:g} with a decimal "
                    "comma; give --decimal . or --decimal ,",
                )
            spelling.decimal_comma = False
    return readings[int(bool(spelling.decimal_comma))][positions]


def number_readings(text: pa.Array) -> Readings:
    """Each value with a decimal point, and with a decimal comma."""
    text = pc.replace_substring(text, "\u2212", "-")
    readings = np.full((2, len(text)), np.nan)
    for reading, decimal, thousands in zip(readings, ".,", ",.", strict=True):
        gap = f"[{thousands}{_GAPS}]"
        whole = rf"(\d+|[1-9]\d?\d?({gap}\d\d\d)+)"
        fits = pc.match_substring_regex(
            text, rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"
        )
        plain = pc.replace_substring_regex(text.filter(fits), gap, "")
        reading[to_numpy(fits)] = to_numpy(
            pc.replace_substring(plain, decimal, ".").cast(pa.float64())
        )
    return readings
