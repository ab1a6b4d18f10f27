"""Cells to times. Polars parses them, by a stated format or by the first usual one that fits.

The result has a row per cell:

    time     on the cell's own clock, or null if the cell is unreadable
    is_date  whether the cell has no time of day
    offset   that clock's minutes ahead of UTC, if the cell says
    span     for a month or a year, the days from its first day, which is `time`, to its last
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

import polars as pl
import pyarrow as pa

from ehrpipe.sources.cells.dialect import DOUBT
from ehrpipe.sources.cells.text import blanked, nulls

TIME = pl.Datetime("us")
PARSED = pl.Schema(
    {"time": TIME, "is_date": pl.Boolean(), "offset": pl.Int16(), "span": pl.UInt16()}
)

DayOrder = Callable[[Mapping[str, int]], str]  # from a block's votes to the column's answer
Century = Callable[[pl.Series], pl.Series]  # from times with two-digit years to the times meant

# By the length of the cell. Nearly all large tables use one of these, which are quick to read.
_PLAIN_ISO = "%Y-%m-%d %H:%M:%S"
_ISO = {
    19: _PLAIN_ISO,
    10: "%Y-%m-%d",
    20: "%Y-%m-%dT%H:%M:%SZ",
    25: "%Y-%m-%dT%H:%M:%S%:z",
}
# Any other cell is split into day, clock and zone. A day's separators all become hyphens.
_DAYS = ("%Y-%m-%d", "%Y-%b-%d", "%d-%b-%Y", "%b-%d-%Y")
_DAYS_IN_ORDER = {"day_first": "%d-%m-%Y", "month_first": "%m-%d-%Y"}
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f%p", "%I:%M%p", "%H:%M:%S%.f%p", "%H:%M%p")
_ZONE = r"(?:z|utc|gmt)?(?:[+-]\d\d:?(?:\d\d)?)?"
_PIECES = (
    r"^(?<day>.+?)"
    rf"(?:(?:t|:|,? )(?<clock>\d\d?[:.]\d\d[\d:.,]*(?: ?[ap]m)?) ?(?<zone>{_ZONE}))?$"
)
_MAX_OFFSET_MINUTES = 14 * 60
_MAX_UNIX_SECONDS = 253_402_300_800  # the year 10000


def stated_order(formats: Sequence[str]) -> str | None:
    for text in formats:
        if text == "day_first" or re.match(r"%-?d.?%-?m", text):
            return "day_first"
        if text == "month_first" or re.match(r"%-?m.?%-?d", text):
            return "month_first"
    return None


def no_times(length: int) -> pl.DataFrame:
    return nulls(PARSED, length)


def _parsed(time: pl.Series, **known: pl.Series | int) -> pl.DataFrame:
    rest = (pl.lit(known.get(name)).cast(PARSED[name]).alias(name) for name in list(PARSED)[1:])
    return time.cast(TIME).to_frame("time").with_columns(rest)


def typed_times(cells: pl.Series) -> pl.DataFrame:
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        offset = (cells.dt.base_utc_offset() + cells.dt.dst_offset()).dt.total_minutes()
        return _parsed(cells.dt.replace_time_zone(None), is_date=False, offset=offset)
    return _parsed(cells, is_date=cells.dtype == pl.Date)


def parse_times(
    cells: pl.Series,
    formats: Sequence[str],
    day_order: DayOrder,
    century: Century,
    last_resorts: Sequence[str] = (),
) -> pl.DataFrame:
    def attempts() -> Iterator[Callable[[pl.Series], pl.DataFrame]]:
        if "spreadsheet" in formats:
            yield _by_serial_number
        yield from (partial(_by_format, text, century) for text in formats if "%" in text)
        yield from (partial(_by_iso, length, century) for length in _ISO)
        yield partial(_by_usual_formats, day_order)
        yield from (partial(_by_format, text, century) for text in last_resorts)

    if formats or last_resorts:
        cells = _without_float_ending(cells)
    parsed = no_times(len(cells))
    for attempt in attempts():
        if not cells.count():
            break
        more = attempt(cells)
        found = more["time"].is_not_null()
        if found.any():
            is_first = parsed["time"].null_count() == len(parsed)
            parsed = more if is_first else choose(found, more, parsed)
            cells = cells.set(found, None) if found.sum() < cells.count() else cells.clear()
    return parsed


def choose(condition: pl.Series, rows: pl.DataFrame, otherwise: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([rows[name].zip_with(condition, otherwise[name]) for name in rows.columns])


def _without_float_ending(cells: pl.Series) -> pl.Series:
    """A column of 20240131 or 1950 that has gaps comes out of pandas as 20240131.0."""
    return cells.str.replace(r"^(\d+)\.0+$", "$1") if cells.str.ends_with(".0").any() else cells


def _by_iso(length: int, century: Century, cells: pl.Series) -> pl.DataFrame:
    fits = (cells.str.len_bytes() == length).fill_null(False)
    if not fits.any():
        return no_times(len(cells))
    cells = blanked(cells, ~fits)
    if _ISO[length] == _PLAIN_ISO:
        # Arrow is twice as quick as Polars, but gives up at the first cell that it cannot read.
        with suppress(pa.ArrowInvalid):
            return _parsed(pl.Series(cells.to_arrow().cast(pa.timestamp("us"))), is_date=False)
    return _by_format(_ISO[length], century, cells)


def _by_serial_number(cells: pl.Series) -> pl.DataFrame:
    """Only on request: SAS and Stata count their days from other years."""
    days = cells.str.replace(",", ".").cast(pl.Float64, strict=False)
    is_day = pl.lit(days).is_between(61, 999_999)
    seconds = pl.when(is_day).then((days * 86_400).round()).cast(pl.Int64)
    time = pl.select(pl.datetime(1899, 12, 30) + pl.duration(seconds=seconds)).to_series()
    return _parsed(time, is_date=days == days.floor())


def _by_unix_seconds(cells: pl.Series) -> pl.DataFrame:
    """Polars' own `%s` takes no time before 1970."""
    seconds = cells.cast(pl.Float64, strict=False)
    seconds = blanked(seconds, ~(seconds.abs() < _MAX_UNIX_SECONDS).fill_null(True))
    return _parsed((seconds * 1e6).round().cast(pl.Int64), is_date=False, offset=0)


def _by_format(text: str, century: Century, cells: pl.Series) -> pl.DataFrame:
    if text in ("%s", "%s%.f"):
        return _by_unix_seconds(cells)
    letters = set(re.findall(r"%[-_0.:#369]*(.)", text))
    if letters & set("HkIlMSPpRTrs+"):
        parsed = _with_clock(cells, text.replace(".%f", "%.f"), letters)
    elif letters & set("deDFj"):
        parsed = _parsed(cells.str.to_date(text, strict=False), is_date=True)
    else:
        has_month = letters & set("mbBh")
        rest, rest_format = (" 01", " %d") if has_month else (" 01 01", " %m %d")
        first = (cells + rest).str.to_date(text + rest_format, strict=False)
        span = (first.dt.offset_by("1mo" if has_month else "1y") - first).dt.total_days() - 1
        parsed = _parsed(first, is_date=True, span=span)
    time = parsed["time"]
    if letters & set("yD"):
        return parsed.with_columns(century(time))
    if (time < datetime(1000, 1, 1)).any():
        # %Y also takes the 21 of 13/01/21, as the year 21.
        return parsed.with_columns(time.set(~cells.str.contains(r"\d{4}").fill_null(False), None))
    return parsed


def _with_clock(cells: pl.Series, text: str, letters: set[str]) -> pl.DataFrame:
    time = cells.str.to_datetime(text, time_unit="us", strict=False, cache=False)
    time = time.dt.replace_time_zone(None)
    if letters & set("z+"):
        offset = _minutes(cells.str.extract(r"([zZ]|[+-]\d\d:?(?:\d\d)?)[^+-]*$"))
        return _parsed(time + _as_duration(offset), is_date=False, offset=offset)
    is_utc = "s" in letters or bool(re.search(r"(?<!%)Z$|UTC|GMT", text))
    if "Z" in letters:  # Polars skips a zone's name
        offset = _minutes(cells.str.extract(r"\b(UTC|GMT)\b"))
        return _parsed(time, is_date=False, offset=offset)
    parsed = _parsed(time, is_date=False)
    return parsed.with_columns(offset=pl.lit(0, pl.Int16)) if is_utc else parsed


def _as_duration(minutes: pl.Series) -> pl.Series:
    return (minutes.cast(pl.Int64) * 60_000_000).cast(pl.Duration("us"))


def _minutes(zones: pl.Series) -> pl.Series:
    """Null for a zone that is absent or cannot be."""

    def minutes(zone: str) -> int | None:
        digits = re.sub("[a-zA-Z:]", "", zone) or "+"
        try:
            offset = datetime.strptime(digits.ljust(5, "0"), "%z").utcoffset()
        except ValueError:
            return None
        ahead = int(offset.total_seconds()) // 60 if offset else 0
        return ahead if abs(ahead) <= _MAX_OFFSET_MINUTES else None

    known = {zone: minutes(zone) for zone in zones.drop_nulls().unique() if zone}
    if not known:
        return pl.repeat(None, len(zones), dtype=pl.Int16, eager=True)
    return zones.replace_strict(known, default=None, return_dtype=pl.Int16)


def _by_usual_formats(day_order: DayOrder, cells: pl.Series) -> pl.DataFrame:
    distinct = cells.drop_nulls().alias("cell").value_counts()
    pieces = (
        _without_float_ending(distinct["cell"])
        .str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
        .str.replace(r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)", "$1 $2:$3:$4")
        .str.replace(r"^(\d{8})[t ]?(\d\d)(\d\d)", "$1 $2:$3")
        .str.extract_groups(_PIECES)
        .struct.unnest()
        .with_columns(distinct)
    )
    pieces = pieces.join(_days(pieces, day_order), "day", "left", maintain_order="left")
    pieces = pieces.join(_clocks(pieces["clock"]), "clock", "left", maintain_order="left")
    offset = _minutes(pieces["zone"])
    is_date = pieces["clock"].is_null()
    time = pieces["date"].cast(TIME) + pieces["since_midnight"].set(is_date, 0)
    time = time.set(((pieces["zone"] != "") & offset.is_null()).fill_null(False), None)
    parsed = _parsed(time, is_date=is_date, offset=offset).with_columns(distinct["cell"])
    return cells.to_frame("cell").join(parsed, "cell", "left", maintain_order="left").drop("cell")


def _days(pieces: pl.DataFrame, day_order: DayOrder) -> pl.DataFrame:
    hyphenated = (
        pl.col("day")
        .str.replace(r"(\d)(st|nd|rd|th)", "$1")
        .str.replace(r"([a-z]{3})[a-z]*", "-$1-")
        .str.replace(r"^(\d{4})(\d\d)(\d\d)$", "$1-$2-$3")
        .str.replace_all(r"[-/., ]+", "-")
        .str.strip_chars("-")
    )
    text = pl.col("text")
    days = (
        pieces.group_by("day")
        .agg(pl.col("count").sum())
        .with_columns(text=hyphenated)
        .filter(text.str.contains(r"\d{4}"))
        .with_columns(
            date=pl.coalesce(text.str.to_date(spelling, strict=False) for spelling in _DAYS),
            **{name: text.str.to_date(form, strict=False) for name, form in _DAYS_IN_ORDER.items()},
        )
    )
    day_first, month_first = map(pl.col, _DAYS_IN_ORDER)
    voters = {
        "day_first": day_first.is_not_null() & month_first.is_null(),
        "month_first": month_first.is_not_null() & day_first.is_null(),
        DOUBT: day_first != month_first,
    }
    votes = days.select(**{vote: pl.col("count").filter(c).sum() for vote, c in voters.items()})
    return days.select("day", date=pl.coalesce("date", day_order(votes.row(0, named=True))))


def _clocks(clocks: pl.Series) -> pl.DataFrame:
    text = (
        pl.col("clock")
        .str.replace(r"^(\d+)[:.](\d\d)\.(\d\d)", "$1:$2:$3")
        .str.replace(r"^(\d+)\.", "$1:")
        .str.replace(r"^(\d+:\d\d):60", "$1:59")  # a leap second
        .str.replace(",", ".", literal=True)
        .str.replace(" ", "", literal=True)
        .str.replace(r"^0?0(:.*pm)$", "12$1")  # some clocks count from 0:00 pm
    )
    distinct = clocks.drop_nulls().unique().to_frame("clock").with_columns(text=text)
    time = pl.repeat(None, len(distinct), dtype=pl.Time, eager=True)
    for spelling in _CLOCKS:
        if time.has_nulls():
            time = time.fill_null(distinct["text"].str.to_time(spelling, strict=False))
    return distinct.select("clock", since_midnight=time.cast(pl.Duration("us")))


def in_zone(parsed: pl.DataFrame, zone: str) -> pl.DataFrame:
    """Times that have an offset, on the clock of this zone."""
    if parsed["offset"].null_count() == len(parsed):
        return parsed
    utc = (parsed["time"] - _as_duration(parsed["offset"])).dt.replace_time_zone("UTC")
    local = utc.dt.convert_time_zone(zone).dt.replace_time_zone(None)
    return parsed.with_columns(local.fill_null(parsed["time"]), offset=pl.lit(None, pl.Int16))
