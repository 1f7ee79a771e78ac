"""Which columns of a table make an event, and how they are named."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from thinstream.errors import InputError
from thinstream.settings import positive_number

DAY = 86_400
WEEK = 7 * DAY
CALENDAR_PARTS = ("hour", "weekday", "month")

_UNITS = {
    **dict.fromkeys(["ms"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], DAY),
    **dict.fromkeys(["w", "week", "weeks"], WEEK),
    **dict.fromkeys(["y", "year", "years"], 365.25 * DAY),
}
_DURATION = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*", re.IGNORECASE)


class Duration(NamedTuple):
    """A length of time: in seconds if it had a unit, else in whatever the clock counts."""

    length: float
    has_unit: bool

    @classmethod
    def parse(cls, name: str, value: str | float) -> Duration:
        """Read a number, or text such as "90s", "15min", "1.5h", "1d" or "2w"."""
        if not isinstance(value, str):
            return cls(positive_number(name, value), False)
        match = _DURATION.fullmatch(value)
        # A capital M means months to some tools and minutes to others.
        if match is None or match[2] == "M" or match[2].lower() not in {"", *_UNITS}:
            raise InputError(
                f"{name} must be a number, or a length such as 90s, 15min, 1h, 1d or 2w, "
                f"not {value!r}"
            )
        length = float(match[1]) * _UNITS.get(match[2].lower(), 1)
        return cls(positive_number(name, length), bool(match[2]))


class Mode(NamedTuple):
    """A column of labels, or with `part`, a column of times from which labels are derived."""

    column: str
    part: str | Duration | None = None

    @classmethod
    def parse(cls, name: str) -> Mode:
        """Read "src", "when:hour", "when:weekday", "when:month" or "when:1h"."""
        column, _, part = name.rpartition(":")
        part = part.strip()
        if column and part.lower() in CALENDAR_PARTS:
            return cls(column, part.lower())
        if column and (match := _DURATION.fullmatch(part)) and match[2].lower() in _UNITS:
            return cls(column, Duration.parse(f"the bin of {name!r}", part))
        return cls(name)


@dataclass(frozen=True)
class Schema:
    """How a row becomes an event. `Stream` documents the fields."""

    modes: tuple[str, ...]
    time: str | None = None
    weight: str | None = None
    every: str | float | None = None
    time_format: str | None = None
    epoch: bool = False
    lateness: str | float | None = None
    domain: str = "real"  # of the weights: also "nonnegative", "positive" or "binary"

    def __post_init__(self) -> None:
        for name in (*self.modes, *(n for n in (self.time, self.weight) if n is not None)):
            if not isinstance(name, str) or not name.strip():
                raise InputError(f"a column's name must be text and not empty, not {name!r}")
        if not self.modes:
            raise InputError("modes must name at least one column")
        if len(set(self.parsed_modes)) < len(self.modes):
            raise InputError(f"modes names a column twice: {', '.join(self.modes)}")
        if self.step and self.time is None:
            raise InputError("slicing with every needs a time column")

    @cached_property
    def parsed_modes(self) -> list[Mode]:
        return [Mode.parse(name) for name in self.modes]

    @cached_property
    def step(self) -> Duration | None:
        """The length of a slice."""
        return None if self.every is None else Duration.parse("every", self.every)

    @cached_property
    def late_slices(self) -> int:
        """How many slices stay open behind the latest."""
        if self.lateness is None or not str(self.lateness).strip("0. smhd"):
            return 0
        return math.ceil(round(self.in_slices("lateness", self.lateness), 9))

    def in_slices(self, name: str, length: str | float) -> float:
        """A length with a unit as a number of slices, which a bare number is already."""
        step, (number, has_unit) = self.step, Duration.parse(name, length)
        if step is None or (has_unit and not step.has_unit):
            raise InputError(f"{name} {length} needs slices whose length has a unit")
        return number / step.length if has_unit else number

    @cached_property
    def clock_has_units(self) -> bool:
        """Whether numbers in the time column are Unix times, and not mere ticks."""
        return self.epoch or (self.step is not None and self.step.has_unit)

    @cached_property
    def label_columns(self) -> list[str]:
        return [mode.column for mode in self.parsed_modes if mode.part is None]

    @cached_property
    def time_columns(self) -> list[str]:
        derived = [mode.column for mode in self.parsed_modes if mode.part is not None]
        return list(dict.fromkeys(derived + ([self.time] if self.time else [])))

    @cached_property
    def columns(self) -> list[str]:
        """Every column that is read, once each."""
        weight = [self.weight] if self.weight else []
        return list(dict.fromkeys(self.label_columns + self.time_columns + weight))


def name_key(name: str) -> str:
    """What is left of a column's name without its letter case and the spaces around it."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_columns(wanted: Sequence[str], names: Sequence[str], where: str) -> list[int]:
    """The position of each wanted column in `names`. An exact match comes before a loose one."""
    positions = []
    for name in wanted:
        found = [i for i, other in enumerate(names) if other.strip() == name.strip()] or [
            i for i, other in enumerate(names) if name_key(other) == name_key(name)
        ]
        if len(found) > 1:
            raise InputError(f"{where} has {len(found)} columns named {name!r}")
        if not found:
            parts = f" (after a colon comes {', '.join(CALENDAR_PARTS)} or a length such as 1h)"
            raise InputError(
                f"{where} has no column {name!r}{parts if ':' in name else ''}; "
                f"its columns are {listed(names)}"
            )
        positions.append(found[0])
    return positions


def mode_name(mode: str) -> str:
    """A column that goes by its position needs a word."""
    return f"column {mode}" if mode.partition(":")[0].isdigit() else mode


def listed(names: Sequence[str], most: int = 60) -> str:
    """Column names for a message."""
    shown = ", ".join(shortened(name.strip()) for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def shortened(text: str, most: int = 48) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."
