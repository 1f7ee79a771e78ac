"""Dates and times of day in text, as seconds since 1970. A time without a zone is taken as UTC."""

import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from thinstream.errors import InputError
from thinstream.formats.buffers import (
    distinct,
    looked_up,
    text_from_parts,
    text_parts,
    to_arrow,
    to_numpy,
)
from thinstream.formats.schema import DAY
from thinstream.formats.spelling import Ambiguous, Readings, Spelling, Witnesses, disputed, settle

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

# Every spelling, the user's strptime pattern too, is a regular expression with these groups.
_GROUPS = {
    "Y": r"\d{4}",
    "y": r"\d\d",
    **dict.fromkeys("mdHI", r"\d\d?"),
    **dict.fromkeys("MS", r"\d\d"),
    "j": r"\d{1,3}",
    "f": r"\d+",
    "b": r"[a-z]{3,9}",
    "p": r"[ap]\.?m\.?",
    "z": r"z|utc|gmt|[+-]\d\d(?::?\d\d)?",
}
_ALIASES = {"F": "%Y-%m-%d", "T": "%H:%M:%S", "B": "%b", "e": "%d", "Z": "%z", "A": "%a"}
_CLOCK = r"(?:(?:[t:_-]|,? +(?:at )?)%H(?::%M(?::%S(?:[.,]%f)?)?)?[\s\pZ]*%p? *%z? *(?:utc)?)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_SPELLINGS = [
    r"%Y[-/.]%m[-/.]%d",
    r"(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.]%Y",
    r"(?P<first>\d\d?)[/.](?P<second>\d\d?)[/.]%y",
    _WEEKDAY + r"%d\.?[-/ ]%b\.?[-/, ]+%Y",
    _WEEKDAY + r"%b\.? +%d(?:st|nd|rd|th)?,? +%Y",
    r"%d-%b-%y",
]


class Times(NamedTuple):
    """A column of times. Those that could not be read are NaN."""

    values: NDArray[np.float64]  # seconds since 1970 in UTC if `dated`, else the numbers as given
    dated: bool
    offsets: NDArray[np.float64] | float = 0.0  # seconds that the local clock is ahead of UTC


def read_dates(
    text: pa.Array, pattern: str | None, spelling: Spelling, witnesses: Witnesses
) -> Times:
    """Read by a strptime `pattern`, or any common spelling. May raise `Ambiguous`."""
    if pattern is None and (times := _iso_times(text)) is not None:
        return times
    values, positions = distinct(text)
    readings, offsets = date_readings(values, pattern)
    if spelling.day_first is None:
        earlier = witnesses.earlier.day_first
        spelling.day_first = settle(readings, lambda v: date_readings(v)[0], witnesses, earlier)
    if spelling.day_first is None and len(doubtful := disputed(readings)):
        value = values[int(doubtful[0])].as_py()
        mark, year = re.findall(r"\d+(\D)\d+\D(\d+)", value)[0]
        end = f"{mark}%{'Y' if len(year) == 4 else 'y'}"
        raise Ambiguous(
            int(np.argmax(positions == doubtful[0])),
            f"{value!r} could have the day or the month first, and no other row settles it; "
            f"give --time-format %d{mark}%m{end} or %m{mark}%d{end}",
        )
    return Times(readings[int(bool(spelling.day_first))][positions], True, offsets[positions])


def timestamp_seconds(stamps: pa.Array) -> NDArray[np.float64]:
    """Arrow timestamps or durations without nulls, in seconds."""
    ticks, rate = to_numpy(stamps), _TICKS_A_SECOND[stamps.type.unit]
    whole = ticks // rate
    return whole + (ticks - whole * rate) / rate


def date_readings(text: pa.Array, pattern: str | None = None) -> tuple[Readings, NDArray[Any]]:
    """Each value with the month first and with the day first, and the offset of its zone."""
    readings, offsets = np.full((2, len(text)), np.nan), np.zeros(len(text))
    unread = np.arange(len(text))
    for expression in (
        [pattern_expression(pattern)] if pattern else [s + _CLOCK for s in _SPELLINGS]
    ):
        named = re.sub("%(.)", lambda m: f"(?P<{m[1]}>{_GROUPS[m[1]]})", expression)
        found = pc.extract_regex(text.take(to_arrow(unread)), f"(?i)^{named}$")
        fits = to_numpy(found.is_valid())
        if fits.any():
            names = [field.name for field in found.type]
            groups = dict(zip(names, found.drop_null().flatten(), strict=True))
            readings[:, unread[fits]], offsets[unread[fits]] = _assemble(groups)
            unread = unread[~fits]
    return readings, offsets


def pattern_expression(pattern: str) -> str:
    """A strptime pattern in terms of `_GROUPS`. One for a date alone also takes a time of day."""
    plain = re.sub("%-?(.)", lambda m: _ALIASES.get(m[1], f"%{m[1]}"), pattern)
    codes = [code for code in re.findall("%(.?)", plain) if code not in ("%", "a")]
    if not codes or len(set(codes)) < len(codes) or not set(codes) <= set(_GROUPS):
        known = " ".join(f"%{code}" for code in sorted([*_GROUPS, *_ALIASES, "a"]))
        raise InputError(
            f"the time format {pattern!r} must be %s, excel, or use each of these at most once: "
            f"{known}"
        )

    def translated(match: re.Match[str]) -> str:
        piece = match[0]
        if piece.isspace():
            return r"[\s\pZ]+"
        if len(piece) == 2 and piece != "%%":
            return "[a-z]+" if piece == "%a" else piece
        return rf"\x{{{ord(piece[0]):x}}}"

    clock = _CLOCK if set(codes) <= set("Yymdbj") else ""
    return re.sub(r"%.|\s+|.", translated, plain) + clock


def _iso_times(text: pa.Array) -> Times | None:
    """The quick way, for a column that is ISO 8601 throughout."""
    if len(text) and re.match(r"\d{4}/\d\d/", text[0].as_py()):  # as Argus writes them
        offsets, data = text_parts(text)
        text = text_from_parts(offsets, data.tobytes().replace(b"/", b"-"))
    for zone in (None, "UTC"):
        try:
            text[:1].cast(pa.timestamp("ns", zone))  # a cast that fails on every row is slow
            seconds = timestamp_seconds(text.cast(pa.timestamp("ns", zone)))
        except pa.ArrowInvalid:
            continue
        if zone is None:
            return Times(seconds, True)
        return Times(seconds, True, looked_up(pc.utf8_slice_codeunits(text, -6), _zone_offset))
    return None


def _assemble(groups: dict[str, pa.Array]) -> tuple[list[NDArray[Any]], NDArray[Any] | float]:
    """Both readings, and the offsets, of the text that the groups of one expression took."""

    def number(name: str, default: int = 0) -> Any:
        if name not in groups:
            return default
        return to_numpy(pc.ascii_lpad(groups[name], 1, "0").cast(pa.int64()))

    year = (number("y") - 69) % 100 + 1969 if "y" in groups else number("Y", 1970)
    hour, minute, second = number("H") + number("I"), number("M"), number("S")
    valid = (hour < 24) & (minute < 60) & (second <= 60)
    if "p" in groups:
        half = looked_up(groups["p"], lambda text: "ap".index(text[0].lower()) if text else -1)
        valid &= (half < 0) | (hour <= 12)
        hour = np.where(half < 0, hour, hour % 12 + 12 * half)
    offsets = looked_up(groups["z"], _zone_offset) if "z" in groups else 0.0
    clock = np.where(valid, hour * 3600 + minute * 60 + second - offsets, np.nan)
    fraction = 0.0
    if "f" in groups:
        digits = pc.utf8_slice_codeunits(pc.ascii_rpad(groups["f"], 9, "0"), 0, 9)
        fraction = to_numpy(digits.cast(pa.int64())) / 10**9
    if "first" in groups:
        pair = number("first"), number("second")
        days = [_days(year, *pair), _days(year, *reversed(pair))]
    elif "j" in groups:
        within = (number("j") >= 1) & (_days(year, 1, 1) + number("j") <= _days(year + 1, 1, 1))
        days = [np.where(within, _days(year, 1, 1) + number("j") - 1, np.nan)] * 2
    else:
        month = looked_up(groups["b"], _month_number) if "b" in groups else number("m", 1)
        days = [_days(year, month, number("d", 1))] * 2
    return [day * DAY + clock + fraction for day in days], offsets


def _days(year: Any, month: Any, day: Any) -> NDArray[np.float64]:
    """Days since 1970, or NaN for a date that the calendar lacks."""
    months = np.asarray((year - 1970) * 12 + month - 1).astype(np.int64).astype("M8[M]")
    first, following = (
        m.astype("M8[D]").astype(np.int64) for m in (months, months + np.timedelta64(1, "M"))
    )
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (first + day <= following)
    return np.where(exists, first + day - 1, np.nan)


def _month_number(name: str) -> int:
    return next((i + 1 for i, month in enumerate(MONTHS) if month.startswith(name.title())), 0)


def _zone_offset(ending: str) -> float:
    match = re.search(r"([+-])(\d\d):?(\d\d)?$", ending)
    if match is None:
        return 0
    hours, minutes = int(match[2]), int(match[3] or 0)
    return int(f"{match[1]}1") * (hours * 60 + minutes) * 60 if hours < 24 else np.nan
