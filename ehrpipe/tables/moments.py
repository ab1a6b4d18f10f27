"""Times that may be only dates. Where either side is a date, calendar days decide."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from ehrpipe.sources.cells.times import TIME

NEVER = pl.lit(datetime.max, TIME)
# A stay that was never closed must not swallow the years after it. While a stay is open nobody
# can tell whether it will be closed, so the limit holds for every stay alike.
LONGEST_STAY = timedelta(days=365)
_MICROSECONDS_A_DAY = timedelta(days=1) // timedelta(microseconds=1)


def start_of_day(time: pl.Expr) -> pl.Expr:
    return time.dt.truncate("1d")


def close_of_day(time: pl.Expr) -> pl.Expr:
    return start_of_day(time) + timedelta(days=1, microseconds=-1)


def in_days(duration: pl.Expr) -> pl.Expr:
    """Rounded as a horizon is, so that an event exactly five hours on is at a horizon of 5h."""
    microseconds = duration.dt.total_microseconds()
    # Polars multiplies by the reciprocal of a constant, but truly divides by a column.
    return microseconds / (microseconds * 0 + _MICROSECONDS_A_DAY)


@dataclass(frozen=True)
class Moment:
    """The columns `name` and `name_is_date`."""

    name: str

    @property
    def time(self) -> pl.Expr:
        return pl.col(self.name)

    @property
    def is_date(self) -> pl.Expr:
        return pl.col(f"{self.name}_is_date")

    @property
    def day(self) -> pl.Expr:
        return self.time.dt.date()

    @property
    def earliest(self) -> pl.Expr:
        return pl.when(self.is_date).then(start_of_day(self.time)).otherwise(self.time)

    @property
    def latest(self) -> pl.Expr:
        return pl.when(self.is_date).then(close_of_day(self.time)).otherwise(self.time)

    def by(self, other: "Moment") -> pl.Expr:
        """At or before the other."""
        return self.earliest <= other.latest

    def days_until(self, other: "Moment") -> pl.Expr:
        return (
            pl.when(self.is_date | other.is_date)
            .then((other.day - self.day).dt.total_days())
            .otherwise(in_days(other.time - self.time))
        )

    def renamed(self, name: str) -> list[pl.Expr]:
        return [self.time.alias(name), self.is_date.alias(f"{name}_is_date")]

    def at_latest(self, name: str) -> list[pl.Expr]:
        """As the moment `name`, with a date at the close of its day."""
        return [self.latest.alias(name), self.is_date.alias(f"{name}_is_date")]

    def moved_to(self, other: "Moment", where: pl.Expr) -> list[pl.Expr]:
        """The other where the condition holds, and itself elsewhere."""
        return [
            pl.when(where).then(other.time).otherwise(self.time).alias(self.name),
            pl.when(where)
            .then(other.is_date)
            .otherwise(self.is_date)
            .alias(f"{self.name}_is_date"),
        ]

    def or_else(self, other: "Moment") -> list[pl.Expr]:
        return self.moved_to(other, where=self.time.is_null())

    def first_in_group(self) -> list[pl.Expr]:
        """The earliest. On one day, a time of day says more than a date does."""
        order = [self.latest, self.is_date]
        return [c.sort_by(order, nulls_last=True).first() for c in (self.time, self.is_date)]


BIRTH, DEATH, FOLLOW_UP = Moment("birth"), Moment("death"), Moment("follow_up")
START, END, EVENT = Moment("start"), Moment("end"), Moment("time")


def age_years(at: pl.Expr) -> pl.Expr:
    def day_of_year(time: pl.Expr) -> pl.Expr:
        return time.dt.month().cast(pl.Int32) * 100 + time.dt.day()

    before_birthday = day_of_year(at) < day_of_year(BIRTH.time)
    return at.dt.year() - BIRTH.time.dt.year() - before_birthday.cast(pl.Int32)


def position_in(group: str) -> pl.Expr:
    """Each row's place in its group, from 0. A group's rows must be neighbours."""
    row, opens = pl.int_range(pl.len()), pl.col(group).ne_missing(pl.col(group).shift())
    return row - (row * opens).cum_max()
