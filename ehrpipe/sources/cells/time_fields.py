"""A mapped time from its columns: the first that is filled, or a year and its parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime
from functools import partial

import polars as pl

from ehrpipe.config.mapping import Events, Periods, Time
from ehrpipe.errors import UsageError
from ehrpipe.sources.binding import BoundTable
from ehrpipe.sources.cells.dialect import Tally
from ehrpipe.sources.cells.text import blanked, exact_text, first_text
from ehrpipe.sources.cells.times import (
    choose,
    in_zone,
    no_times,
    parse_times,
    stated_order,
    typed_times,
)
from ehrpipe.sources.parts import column_key

FAR_FUTURE = datetime(2500, 1, 1)  # MIMIC's shifted dates stay well below it
_FAR_PAST = datetime(2, 1, 1)  # 0001-01-01 is how .NET and SQL Server write "none"
_SHORT_YEAR = r"^\d{1,2}[-/. ]?(\d{1,2}[-/. ]|[A-Za-z]{3}[-/. ]?)\d{2}($|[ T:])"
_PARTS = "PARTS"
_MONTH, _YEAR = "%Y-%m", "%Y"
_MONTHS = (_MONTH, "%m/%Y", "%Y/%m")
_TIME = pl.col("time")
_MICROSECONDS_A_DAY = 86_400_000_000


def _is_midnight(times: pl.Series) -> pl.Series:
    return times.to_physical() % _MICROSECONDS_A_DAY == 0


def age_as_read(schema: pl.Schema, time: Time) -> pl.Expr:
    """Whole years. De-identified data puts all the oldest at `> 89`, `>= 90` or `90+`.

    An infant may be `<1`.
    """
    text = first_text(schema, time.age).str.replace(r"[.,]\d*$", "").str.replace("^< ?1$", "0")
    years = text.str.extract(r"^(?:>=?|\u2265)? ?(\d+) ?\+?$").cast(pl.Int16, strict=False)
    return years + text.str.contains(r"^> ?\d").cast(pl.Int16)


def is_top_coded(schema: pl.Schema, time: Time) -> pl.Expr:
    return first_text(schema, time.age).str.contains("[>\u2265+]")


def _part(schema: pl.Schema, columns: Sequence[str]) -> pl.Expr:
    """A month or a day, in two digits. 0 means that it is not known."""
    return first_text(schema, columns).str.replace(r"\.0*$", "").str.zfill(2).replace("00", None)


def _from_parts(schema: pl.Schema, time: Time, *, is_birth: bool) -> pl.Expr:
    """An ISO date, month or year where the parts are whole numbers. All else stays unreadable."""
    year = first_text(schema, time.year).str.replace(r"\.0*$", "")
    if time.age:
        born = year.cast(pl.Int32, strict=False) - age_as_read(schema, time)
        is_given = (year + first_text(schema, time.age)).is_not_null()
        year = pl.when(is_given).then(born.cast(pl.String).fill_null("?"))
    month, day = _part(schema, time.month), _part(schema, time.day)
    if is_birth:
        month, day = month.fill_null("01"), day.fill_null("01")
    return pl.coalesce(year + "-" + month + "-" + day, year + "-" + month, year)


def _is_its_date(key: str, earlier: str) -> bool:
    """OMOP gives a time twice: `death_datetime`, and `death_date` for those who have no clock."""
    return key in (earlier.replace("datetime", "date"), earlier.replace("time", "date"))


def refuse_short_years(tally: Tally, place: Callable[[str], str]) -> None:
    """Once the whole table is read. A few such cells are only unreadable."""
    for key, filled in tally.filled_times.items():
        if key != _PARTS and tally.short_years[key] > max(1, filled / 2):
            raise UsageError(
                f"{place(key)}: the years have two digits, which leaves the century open. "
                'Export four digits, or set source.time_format, for example to "%m/%d/%y", '
                "and source.century_from to the earliest year that they can mean."
            )


@dataclass(frozen=True)
class TimeReader:
    bound: BoundTable
    tally: Tally

    def read(
        self,
        cells: pl.DataFrame,
        name: str,
        time: Time,
        skipped: pl.Series,
        families: pl.Series | None = None,
    ) -> pl.DataFrame:
        """The columns of `times.PARSED`, and whether a cell was filled (`given`) and is `sampled`.

        `families` of codes are given where one table holds events of several kinds.
        """
        if time.year:
            parts = _from_parts(cells.schema, time, is_birth=name == "birth")
            cells = cells.with_columns(parts.alias(_PARTS))
        keys = [_PARTS] if time.year else [k for k in map(column_key, time.column) if k in cells]
        sampled = [column_key(column) for column in time.sampled] or keys
        parsed = no_times(len(cells)).with_columns(given=False, sampled=False)
        for rank, key in enumerate(keys):
            column = cells[key]
            is_twin = rank > 0 and _is_its_date(key, keys[rank - 1])
            needed = ~skipped & (~parsed["given"] | is_twin)
            more = self._column(blanked(column, ~needed), name, time)
            more = self._on_local_clock(more, key, name, time, families)
            more = more.with_columns(given=column.is_not_null(), sampled=key in sampled)
            keep = (
                parsed["given"] & ~self._contradicted(parsed, more) if is_twin else parsed["given"]
            )
            parsed = choose(keep, parsed, more) if rank else more
        if time.year and time.column:
            parsed = self._with_whole_date(parsed, cells, name, time, skipped)
        return self._meant(parsed, name)

    def _with_whole_date(
        self, parts: pl.DataFrame, cells: pl.DataFrame, name: str, time: Time, skipped: pl.Series
    ) -> pl.DataFrame:
        """The column fills in what the parts leave open, unless it contradicts them."""
        whole = self.read(cells, name, replace(time, year=(), month=(), day=()), skipped)
        no_month, no_day = (
            cells.with_columns(PART=_part(cells.schema, columns))["PART"].is_null()
            for columns in (time.month, time.day)
        )
        stated, found = parts["time"].dt, whole["time"].dt
        agrees = (stated.year() == found.year()) & (no_month | (stated.month() == found.month()))
        is_better = (agrees & (no_month | no_day)).fill_null(False) | ~parts["given"]
        return choose(is_better, whole, parts)

    def _on_local_clock(
        self, parsed: pl.DataFrame, key: str, name: str, time: Time, families: pl.Series | None
    ) -> pl.DataFrame:
        """In the stated zone, and with a midnight as a date where it stands for one."""
        zone = self.bound.conventions.time_zone
        local = in_zone(parsed, zone) if zone else parsed
        at_midnight = _is_midnight(parsed["time"])
        is_date = at_midnight | _is_midnight(local["time"]) if zone else at_midnight
        if not (time.midnight_is_date or name == "birth"):
            is_date = self._dates_among(
                blanked(is_date, parsed["is_date"].fill_null(True)), key, families
            )
        is_date = is_date.fill_null(False)
        if not is_date.any():
            return local
        # A date that was stored as midnight UTC must not move to the day before.
        dates = choose(at_midnight.fill_null(False), parsed, local).with_columns(
            is_date=True, offset=pl.lit(None, pl.Int16)
        )
        return choose(is_date, dates, local)

    def _dates_among(self, midnights: pl.Series, key: str, families: pl.Series | None) -> pl.Series:
        """A column, or a family of codes, that has no other time of day holds dates."""

        def holds_dates(voter: str, at_midnight: int, all_cells: int) -> bool:
            votes = {"date": at_midnight, "time": all_cells - at_midnight}
            return self.tally.survey.ask(voter, "midnight", votes) == "date"

        if not midnights.count():
            return midnights
        if families is None:
            return midnights & holds_dates(key, int(midnights.sum()), midnights.count())
        families = families.fill_null("")
        rows = pl.DataFrame({"family": families, "midnight": midnights}).drop_nulls()
        counts = rows.group_by("family").agg(pl.sum("midnight"), pl.len()).rows()
        dated = [family for family, *votes in counts if holds_dates(f"{key}|{family}", *votes)]
        return midnights & families.is_in(dated)

    def _contradicted(self, times: pl.DataFrame, dates: pl.DataFrame) -> pl.Series:
        """Where the date outranks the datetime beside it, which may be a clock on 1970-01-01."""
        day, stated = times["time"].dt.date(), dates["time"].dt.date()
        self.tally.counts["twin_times"] += (day - stated).count()
        self.tally.counts["contradicted_times"] += int((day != stated).sum())
        if isinstance(self.bound.table, Events):  # by the later one, nothing is known too early
            return ((day < stated) | ((day != stated) & (day >= FAR_FUTURE.date()))).fill_null(
                False
            )
        return (day != stated).fill_null(False)

    def _column(self, column: pl.Series, name: str, time: Time) -> pl.DataFrame:
        if column.dtype.is_temporal():
            return typed_times(column)
        key, column = column.name, exact_text(column)
        formats = () if time.year else time.time_format or self.bound.table.time_format
        partial_dates = (*_MONTHS, _YEAR) if name in ("birth", "death") else ()
        try:
            parsed = parse_times(
                column,
                formats,
                partial(self._day_order, key, formats),
                partial(self._century, key, name, time),
                (_MONTH, _YEAR) if time.year else partial_dates,
            )
        except pl.exceptions.ComputeError:
            if not formats:
                raise
            raise UsageError(
                f"{self.bound.column_place(key)}: its time_format does not give a whole time of "
                "day. Write both hour and minute, with %H for 24 hours, or with %I and %p for 12."
            ) from None
        self.tally.filled_times[key] += column.count()
        if parsed["time"].null_count() > column.null_count():
            unread = column.filter(parsed["time"].is_null())
            self.tally.short_years[key] += int(unread.str.contains(_SHORT_YEAR).sum())
        return parsed

    def _day_order(self, key: str, formats: Sequence[str], votes: Mapping[str, int]) -> str:
        return stated_order(formats) or self.tally.survey.ask(key, "day_order", votes)

    def _century(self, key: str, name: str, time: Time, times: pl.Series) -> pl.Series:
        """Polars reads two digits as 1970 to 2069. That stands only where nothing else can."""
        years, this_year = times.dt.year(), date.today().year
        first = time.century_from or self.bound.conventions.century_from
        if first is None and name == "birth":
            # Nobody is born in the future, but a birth in 15 may be a child's or a centenarian's.
            first, in_doubt = this_year - 99, years.is_between(2000, this_year)
        elif first is None:
            first, in_doubt = 1970, (years > this_year + 1) & (not self._ends_follow_up(name))
        else:
            in_doubt = pl.Series([False])
        if in_doubt.any():
            raise UsageError(
                f"{self.bound.column_place(key)}: the years have two digits, and some could be of "
                "either century. Set source.century_from to the earliest year that they can mean, "
                "such as 1925, or export four digits."
            )
        shift = first + (years - first) % 100 - years
        return times.dt.offset_by(shift.cast(pl.String) + "y")

    def _ends_follow_up(self, name: str) -> bool:
        return name == "follow_up" or (name == "end" and isinstance(self.bound.table, Periods))

    def _meant(self, parsed: pl.DataFrame, name: str) -> pl.DataFrame:
        parsed = self._without_placeholders(parsed, name)
        if name not in ("birth", "start") and parsed["span"].count():
            # Like a date, a month means its close: nothing in it is taken to be known earlier.
            parsed = parsed.with_columns(_TIME + pl.duration(days=pl.col("span").fill_null(0)))
        return parsed

    def _without_placeholders(self, parsed: pl.DataFrame, name: str) -> pl.DataFrame:
        """9999-12-31 means "not yet" for a death or an end. Else it is a fault."""
        if self._ends_follow_up(name):
            return parsed.with_columns(_TIME.clip(upper_bound=FAR_FUTURE))
        is_far = (_TIME >= FAR_FUTURE).fill_null(False)
        if name not in ("death", "end"):
            return parsed.with_columns(time=pl.when(~is_far).then(_TIME))
        is_far |= (_TIME < _FAR_PAST).fill_null(False)
        return parsed.with_columns(
            time=pl.when(~is_far).then(_TIME), given=pl.col("given") & ~is_far
        )
