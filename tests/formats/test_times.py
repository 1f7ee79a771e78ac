"""Times in their many spellings, and what derives from them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from event_tables import read_rows
from hypothesis import given
from hypothesis import strategies as st

from thinstream import InputError
from thinstream.formats import delimited, sources
from thinstream.formats.dates import date_readings
from thinstream.formats.ordering import Sorter
from thinstream.formats.rows import Rows
from thinstream.formats.schema import Duration, Schema

MOMENT = datetime(2024, 1, 31, 17, 5, tzinfo=UTC).timestamp()
DAY = 86_400


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 500)
    monkeypatch.setattr(delimited, "SAMPLE_LINES", 5)

    def read(*columns, take="time", modes=("x",), bad=None, half_life=None, **options):
        paths = [tmp_path / f"{index}.tsv" for index in range(len(columns))]
        for path, values in zip(paths, columns, strict=True):
            path.write_text("x\twhen\n" + "".join(f"a\t{v}\n" for v in values), encoding="utf-8")
        rows = read_rows(paths, Schema(modes, "when", **options), bad, half_life)
        return [row[take] for row in rows]

    return read


@pytest.mark.parametrize(
    "spelled",
    [
        "2024-01-31 17:05",
        "2024-01-31T17:05:00Z",
        "2024-01-31T12:05:00.000-05:00",
        "2024-01-31 22:35:00 +0530",
        "2024-01-31 17:05:00 UTC",
        "2024/1/31 17:05",
        "31/01/2024 17:05",
        "01/31/2024-17:05",
        "1/31/24 5:05 PM",
        "1/31/2024, 5:05:00\u202fpm",
        "31.01.2024 17:05:00,0",
        "31 Jan 2024 17:05",
        "31-JAN-24 17:05",
        "January 31st, 2024 at 5:05 p.m.",
        "Wed, 31 Jan 2024 17:05:00 GMT",
        "31/Jan/2024:18:05:00 +0100",
        "1706720700",
        "1706720700000",
        "1706720700000000000",
    ],
)
def test_a_spelling_gives_the_moment(read, spelled):
    assert read([spelled], epoch=True) == [MOMENT]


@pytest.mark.parametrize(
    ("spelled", "pattern"),
    [
        ("202401311705", "%Y%m%d%H%M"),
        ("31|01|24 17:05", "%d|%m|%y"),
        ("2024 031 05h05 PM", "%Y %j %Ih%M %p"),
        ("45322.71180555555", "excel"),
        ("1706720700", "%s"),
    ],
)
def test_a_format_can_be_given(read, spelled, pattern):
    assert read([spelled], time_format=pattern) == [MOMENT]


@given(
    st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)),
    st.sampled_from(["%Y-%m-%d %H:%M:%S.%f", "%d %B %Y %I:%M:%S.%f %p", "%b %d, %Y %H:%M:%S.%f"]),
)
def test_dates_agree_with_the_standard_library(moment, pattern):
    spelled = pa.array([moment.strftime(pattern)], pa.large_string())
    expected = (moment - datetime(1970, 1, 1)) / timedelta(seconds=1)
    for given_pattern in (None, pattern):
        np.testing.assert_allclose(date_readings(spelled, given_pattern)[0], expected, 0, 2e-6)


@pytest.mark.parametrize(("late", "first"), [("13/02/1970", 31 * DAY), ("02/13/1970", DAY)])
def test_scanning_ahead_settles_the_order(read, late, first):
    assert read(["01/02/1970"] * 300 + [late]) == [first] * 300 + [43 * DAY]


def test_other_files_settle_only_a_file_that_cannot_tell(read):
    vague, day_first, month_first = ["01/02/1970"], ["13/01/1970"], ["01/02/1970", "01/13/1970"]
    days = [time / DAY for time in read(vague, day_first, vague, month_first)]
    assert days == [31, 12, 31, 1, 12]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/01/2024", "01/02/2024"], "line 3.*--time-format %d/%m/%Y or %m/%d/%Y$"),
        (["07/31/1998", "07/32/1998"], "line 3, column when: '07/32/1998' is not a time"),
        (["2023-02-28", "2023-02-29"], "line 3.*not a time"),
        (["2023-02-28", "2023-02-28 24:30"], "line 3.*not a time"),
        (["2023-02-28", "2023-02-28", "5"], "line 4.*not a time"),
        (["45306.5"], "--time-format %s or excel"),
        (["20240131", "20240201"], "--time-format %s or %Y%m%d$"),
    ],
)
def test_a_doubtful_time_is_never_guessed(read, values, message):
    with pytest.raises(InputError, match=message):
        read(values, epoch=True)


def test_an_ambiguous_column_is_no_bad_row(read):
    with pytest.raises(InputError, match="--time-format"):
        read(["01/02/2024"], bad=[])


@pytest.mark.parametrize("place", range(0, 60, 3))
def test_one_wild_time_is_a_bad_row_wherever_it_falls(read, place):
    times, bad = list(range(1000, 1060)), []
    assert read([*times[:place], 10**9, *times[place:]], bad=bad, half_life=10) == times
    assert [(row.line, row.column) for row in bad] == [(place + 2, "when")]


@pytest.mark.parametrize("place", [0, 1, 70, 127, 250])
@pytest.mark.parametrize("wild", [[10**9] * 2, [10**9, 10**8, 10**9], [10**9] * 32])
def test_a_run_of_wild_times_is_no_gap(read, place, wild):
    times, bad = list(range(1000, 1300)), []
    assert read([*times[:place], *wild, *times[place:]], bad=bad, half_life=10) == times
    assert [row.line - 2 for row in bad] == list(range(place, place + len(wild)))


def test_frequent_wild_times_do_not_vouch_for_each_other(read):
    times = [10**9 if k % 7 == 3 else k for k in range(300)]
    assert read(times, bad=[], half_life=10) == [k for k in times if k < 300]


def test_late_rows_after_a_gap_and_files_in_reverse_are_not_wild(read):
    old, new = list(range(30)), list(range(10**6, 10**6 + 30))
    for times in (old + new + [30], old + new[:3] + [30] + new[3:], new + old):
        assert read(times, half_life=1) == times


def test_a_real_gap_and_disorder_are_not_wild(read, rng):
    for times in ([1, 2, 3, 10**9, 10**9 + 1], [1, 2, 10**9], (rng.permutation(500) * 99).tolist()):
        assert read(times, half_life=1) == times


@pytest.mark.parametrize(
    ("part", "label"),
    [
        ("hour", 23),
        ("weekday", "Wed"),
        ("month", "Jan"),
        ("1d", "2024-01-31"),
        ("1w", "2024-01-29"),
        ("15min", "2024-02-01 04:45"),
    ],
)
def test_calendar_parts_follow_the_clock_as_written(read, part, label):
    for spelled in ("2024-01-31T23:50-05:00", "31 Jan 2024 23:50 -0500"):
        assert read([spelled], modes=(f"when:{part}",), take="0") == [label]


def test_durations():
    parsed = [Duration.parse("it", value) for value in ("90s", "15 min", "1.5H", "2w", "1e4", 7)]
    assert [length for length, _ in parsed] == [90, 900, 5400, 14 * DAY, 10_000, 7]
    assert [has_unit for _, has_unit in parsed] == [True] * 4 + [False] * 2
    for refused in ("1M", "0h", "-1", "soon", "1 fortnight"):
        with pytest.raises(InputError, match="it must be"):
            Duration.parse("it", refused)


@pytest.mark.parametrize("slices", [1, 7, 5000])
def test_ordering_keeps_every_row(rng, slices):
    numbers = rng.integers(0, slices, 5000)
    table = pa.table({"0": pa.array(map(str, range(5000))).dictionary_encode(), "slice": numbers})
    sorter = Sorter(run_rows=600)
    for start in range(0, 5000, 250):
        sorter.add(Rows(table[start : start + 250]))
    parts = list(sorter)
    ordered = Rows.join(parts).table
    assert ordered["slice"].to_pylist() == sorted(numbers)
    rows = list(map(int, ordered["0"].to_pylist()))
    assert rows == numbers.argsort(kind="stable").tolist()
    assert ordered["slice"].to_pylist() == numbers[rows].tolist()
    assert max(part.size for part in parts) < 2000
