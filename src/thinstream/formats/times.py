"""Columns of times, whether dates or numbers, and the bins and labels that derive from them."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thinstream.formats.buffers import distinct, text_array, to_arrow, to_numpy
from thinstream.formats.dates import MONTHS, Times, date_readings, read_dates, timestamp_seconds
from thinstream.formats.numbers import number_readings, read_numbers
from thinstream.formats.schema import DAY, WEEK, Duration
from thinstream.formats.spelling import Ambiguous, Spelling, Witnesses

NUMBER_FORMATS = ("%s", "excel")
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
YEAR_1985 = 5e8  # fewer seconds than this are shown as a count, and more as a date

_FIRST_MONDAY = 4 * DAY  # 1970 began on a Thursday
_EXCEL_1970 = 25_569
_FURTHEST = 1e11  # seconds from 1970, some 3,000 years


def read_times(
    column: pa.Array, pattern: str | None, spelling: Spelling, witnesses: Witnesses, units: bool
) -> Times:
    """A column of timestamps, dates, numbers or text, without nulls.

    `units` says that hours or days will be counted in it, so that numbers must be Unix times.
    """
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        seconds = timestamp_seconds(column)
        if column.type.tz is None:
            return Times(seconds, True)
        return Times(
            seconds, True, np.rint(timestamp_seconds(pc.local_timestamp(column)) - seconds)
        )
    if pa.types.is_duration(column.type):
        return Times(timestamp_seconds(column), False)
    if pattern not in (None, *NUMBER_FORMATS):
        return read_dates(column.cast(pa.large_string()), pattern, spelling, witnesses)
    first = spelling.dated is None
    if pa.types.is_large_string(column.type):
        if first and pattern is None:
            spelling.dated = _holds_dates(column[:1000])
        if spelling.dated:
            return read_dates(column, None, spelling, witnesses)
        numbers = read_numbers(column, spelling, witnesses)
    else:
        numbers = to_numpy(column.cast(pa.float64(), safe=False))
        spelling.dated = spelling.dated or False
    if pattern == "excel":
        return Times(np.round((numbers - _EXCEL_1970) * DAY, 3), True)
    if pattern == "%s":
        return Times(numbers, True)
    if first and units and witnesses.earlier.dated is None:
        _refuse_disguised_dates(numbers)
    return Times(numbers, False)


def _holds_dates(text: pa.Array) -> bool | None:
    dates, numbers = (
        np.count_nonzero(~np.isnan(readings).all(axis=0))
        for readings in (date_readings(text)[0], number_readings(text))
    )
    return bool(dates >= numbers) if dates or numbers else None


def _refuse_disguised_dates(numbers: NDArray[np.float64]) -> None:
    """Ask about numbers that would be read as seconds, but look like dates from this era."""
    known = numbers[np.isfinite(numbers)]
    if not len(known):
        return
    first = int(np.argmax(np.isfinite(numbers)))
    low, high = known.min(), known.max()
    if low >= _EXCEL_1970 and high < 2.2 * _EXCEL_1970:
        looks, pattern = "a spreadsheet's day number", "excel"
    else:
        forms = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
        digits = text_array(f"{number:.15g}" for number in known[:100].tolist())
        length = len(digits[0].as_py())
        if length not in forms or not 1950 <= low / 10 ** (length - 4) < 2100:
            return
        looks, pattern = "the digits of a date", forms[length]
        if np.isnan(date_readings(digits, pattern)[0]).any():
            return
    raise Ambiguous(
        first,
        f"{numbers[first]:.15g} could be seconds or {looks}; give --time-format %s or {pattern}",
    )


def in_seconds(times: Times) -> Times:
    """Numbers as Unix times, whose size tells milliseconds, microseconds and nanoseconds apart."""
    values = times.values
    if not len(values) or np.abs(values).max() < _FURTHEST:
        return times
    for _ in range(0 if times.dated else 3):
        values = np.where(np.abs(values) >= _FURTHEST, values / 1000, values)
    return times._replace(values=np.where(np.abs(values) < _FURTHEST, values, np.nan))


def bin_numbers(times: Times, width: Duration) -> NDArray[np.float64]:
    """The bin of each time. Whole days follow the local clock, and weeks begin on Monday."""
    values = (in_seconds(times) if width.has_unit else times).values
    if width.length % DAY == 0:
        values = values + times.offsets
    with np.errstate(over="ignore", invalid="ignore"):
        # Rounding first keeps 0.3 out of the bin that ends at 3 x 0.1.
        bins = np.floor(np.round((values - _origin(width)) / width.length, 9))
    return np.where(np.abs(bins) < 2**53, bins, np.nan)


def bin_starts(bins: NDArray[Any], width: Duration) -> NDArray[np.float64]:
    """When each bin begins."""
    return bins * float(width.length) + _origin(width)


def bin_labels(bins: NDArray[Any], width: Duration, dated: bool) -> list[str]:
    """When each bin begins, no more precisely than its width calls for."""
    starts = bin_starts(bins, width)
    dates = (np.abs(starts) < _FURTHEST) & (dated | (width.has_unit & (starts > YEAR_1985)))
    steps = {"D": DAY, "m": 60, "s": 1}
    unit: Any = next((name for name, step in steps.items() if width.length % step == 0), "us")
    stamps = np.rint(np.where(dates, starts, 0) * 1e6).astype(np.int64).astype("M8[us]")
    texts = np.datetime_as_string(stamps, unit).tolist()
    return [
        text.replace("T", " ") if date else f"{start:.15g}"
        for start, text, date in zip(starts.tolist(), texts, dates.tolist(), strict=True)
    ]


def time_text(value: float, dated: bool) -> str:
    """One time, for a message."""
    if not dated or not abs(value) < _FURTHEST:
        return f"{value:.15g}"
    return str(np.datetime64(math.floor(value), "s")).replace("T", " ")


def derived_numbers(times: Times, part: str | Duration) -> NDArray[np.float64]:
    """The hour, weekday, month or bin of each time, or NaN."""
    if isinstance(part, Duration):
        return bin_numbers(times, part)
    local = in_seconds(times).values + times.offsets
    whole = np.floor(np.nan_to_num(local)).astype(np.int64)
    if part == "month":
        numbers = whole.astype("M8[s]").astype("M8[M]").astype(np.int64) % 12
    else:
        numbers = whole // 3600 % 24 if part == "hour" else (whole - _FIRST_MONDAY) // DAY % 7
    return np.where(np.isnan(local), np.nan, numbers)


def derived_labels(numbers: NDArray[np.float64], part: str | Duration, dated: bool) -> pa.Array:
    """The labels of `derived_numbers`."""
    codes = to_arrow(np.nan_to_num(numbers).astype(np.int64))
    if isinstance(part, Duration):
        bins, positions = distinct(codes)
        codes, names = to_arrow(positions), text_array(bin_labels(to_numpy(bins), part, dated))
    elif part == "hour":
        names = to_arrow(np.arange(24))
    else:
        names = text_array(WEEKDAYS if part == "weekday" else (month[:3] for month in MONTHS))
    return pa.DictionaryArray.from_arrays(codes.cast(pa.int32()), names, safe=False)


def _origin(width: Duration) -> int:
    return _FIRST_MONDAY if width.has_unit and width.length % WEEK == 0 else 0
