"""Cells to times in UTC. Each time comes with a flag that says it is only a date."""

import re
from collections.abc import Callable, Sequence
from typing import Literal

import polars as pl

DayOrder = Literal["day_first", "month_first"]

TIME = pl.Datetime("us")
NUMERIC_DATE = r"^(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4})"
SHORT_YEAR = r"^\d{1,2}[-/. ](\d{1,2}|[A-Za-z]{3})[-/. ]\d{2}($|[ T])"

_COMMON = {19: "%Y-%m-%d %H:%M:%S", 10: "%Y-%m-%d", 20: "%Y-%m-%dT%H:%M:%SZ"}  # by length
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_PARTS = (
    r"^(?<year>\d{4})[-/.](?<month>\d{1,2}|[a-z]{3})[-/.](?<day>\d{1,2})"
    r"(?:(?:t|:|,? +)(?<hour>\d{1,2})[:.](?<minute>\d\d)(?:[:.](?<second>\d\d)"
    r"(?:[.,](?<fraction>\d+))?)? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?<sign>[+-])(?<zone_hour>\d\d):?(?<zone_minute>[0-5]\d)?)?)?$"
)


def stated_order(formats: Sequence[str]) -> DayOrder | None:
    for text in formats:
        if text == "day_first" or re.match(r"%-?d.?%-?m", text):
            return "day_first"
        if text == "month_first" or re.match(r"%-?m.?%-?d", text):
            return "month_first"
    return None


def parse_times(
    cells: pl.Series, formats: Sequence[str], day_order: Callable[[], DayOrder]
) -> pl.DataFrame:
    """Columns `time` (null if unreadable) and `is_date`.

    `day_order` is asked only if a cell is spelled like 01/02/2024.
    """
    if cells.dtype.is_temporal():
        zoned = isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone
        time = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else cells
        return _flagged(time.cast(TIME), cells.dtype == pl.Date)
    parsed = _flagged(pl.repeat(None, len(cells), dtype=TIME, eager=True), False)
    if "spreadsheet" in formats:
        parsed = _by_serial_number(cells)
    stated = [(None, text) for text in formats if "%" in text]
    for length, text in [*stated, *_COMMON.items()]:
        if parsed["time"].null_count() == cells.null_count():
            return parsed
        fits = cells.is_not_null() if length is None else cells.str.len_bytes() == length
        if fits.any():
            parsed = _fill(parsed, _by_format(cells.set(~fits.fill_null(False), None), text))
    rest = cells.filter(parsed["time"].is_null()).drop_nulls().unique()
    if rest.is_empty():
        return parsed
    order = day_order() if rest.str.contains(NUMERIC_DATE).any() else "day_first"
    spelled = rest.to_frame("cell").hstack(_by_spelling(rest, order))
    found = cells.to_frame("cell").join(spelled, "cell", "left", maintain_order="left")
    return _fill(parsed, found.drop("cell"))


def _flagged(time: pl.Series, is_date: bool) -> pl.DataFrame:
    return time.to_frame("time").with_columns(is_date=pl.lit(is_date))


def _fill(parsed: pl.DataFrame, more: pl.DataFrame) -> pl.DataFrame:
    done = parsed["time"].is_not_null()
    return pl.DataFrame([parsed[name].zip_with(done, more[name]) for name in parsed.columns])


def _by_serial_number(cells: pl.Series) -> pl.DataFrame:
    """Only on request: SAS and Stata count their days from other years."""
    days = pl.lit(cells.str.replace(",", ".").cast(pl.Float64, strict=False))
    seconds = pl.when(days.is_between(61, 999_999)).then((days * 86_400).round()).cast(pl.Int64)
    time = pl.datetime(1899, 12, 30) + pl.duration(seconds=seconds)
    return pl.select(time=time, is_date=days == days.floor())


def _by_format(cells: pl.Series, text: str) -> pl.DataFrame:
    if not re.search("%-?[HITRXs+]", text):
        return _flagged(cells.str.to_date(text, strict=False).cast(TIME), True)
    text = text.replace(".%f", "%.f")  # Python's spelling of fractions
    time = cells.str.to_datetime(text, time_unit="us", strict=False, cache=False)
    return _flagged(time.dt.replace_time_zone(None), False)


def _by_spelling(cells: pl.Series, order: DayOrder) -> pl.DataFrame:
    month = f"({'|'.join(_MONTHS)})[a-z]*\\.?"
    day = r"(\d{1,2})(?:st|nd|rd|th|\.)?"
    year_first = (
        cells.str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
        .str.replace(NUMERIC_DATE, "$3-$2-$1" if order == "day_first" else "$3-$1-$2")
        .str.replace(rf"^{day}[-/ ]?{month}[-/, ]*(\d{{4}})", "$3-$2-$1")
        .str.replace(rf"^{month}[-/ ]{day}[-/, ]+(\d{{4}})", "$3-$1-$2")
        .str.replace(r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)", "$1 $2:$3:$4")
        .str.replace(r"^(\d{8})[t ]?(\d\d)(\d\d)", "$1 $2:$3")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)", "$1-$2-$3")
    )

    def number(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    month_number = pl.col("month").replace(_MONTHS, [str(n) for n in range(1, 13)])
    date = pl.concat_str("year", month_number, "day", separator="-")
    on_clock = pl.col("half").is_not_null() & (number("hour") <= 12)
    afternoon = (pl.col("half") == "pm").cast(pl.Int64)
    hour = pl.when(on_clock).then(number("hour") % 12 + 12 * afternoon).otherwise(number("hour"))
    zone = number("zone_hour") * 60 + number("zone_minute")
    clock = pl.duration(
        hours=hour,
        minutes=number("minute") + pl.when(pl.col("sign") == "-").then(zone).otherwise(-zone),
        seconds=number("second"),
        microseconds=pl.col("fraction").str.pad_end(6, "0").str.head(6).cast(pl.Int64).fill_null(0),
    )
    valid = (hour < 24) & (number("minute") < 60) & (number("second") < 61) & (zone <= 14 * 60)
    parts = year_first.str.extract_groups(_PARTS).struct.unnest()
    return parts.select(
        time=pl.when(valid).then(date.str.to_date("%Y-%m-%d", strict=False).cast(TIME) + clock),
        is_date=pl.col("hour").is_null(),
    )
