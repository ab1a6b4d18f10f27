"""Deaths that come without a day, known by month or year or from a flag, and fatal stays."""

from collections.abc import Mapping
from datetime import datetime

import polars as pl

from ehrpipe.config.mapping import FollowUp
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.tables.moments import DEATH, END, FOLLOW_UP, START, Moment
from ehrpipe.tables.visits import LONGEST_STAY

Tables = dict[str, pl.DataFrame]

_TABLES_WITH_DEATHS = ("subjects", "visits", "deaths")
_ID = pl.col("subject_id")
_IS_VAGUE = pl.col("death_span_days").fill_null(0) > 0
_IS_FLAGGED = pl.col("died") & ~has_reason(Reason.MALFORMED_ROW)


def with_death_days(
    tables: Mapping[str, pl.DataFrame], follow_up: FollowUp
) -> tuple[Tables, dict[str, int]]:
    """The tables with a day for each death that can be given one, and counts of such deaths."""
    reports = {name: rows for name, rows in tables.items() if name in _TABLES_WITH_DEATHS}
    if "deaths" in reports:
        reports["deaths"] = reports["deaths"].with_columns(died=False)  # it has no flag
    # A filtered row of visits still counts, as it may be the only record of a death.
    told = pl.concat(
        rows.filter(~has_reason(Reason.FILTERED) | (name == "visits")).select(
            _ID, "death", "death_is_date", "death_given", vague=_IS_VAGUE, flagged=_IS_FLAGGED
        )
        for name, rows in reports.items()
    )
    has_no_date = ~_is_among(told.filter("death_given"))
    undated = _IS_FLAGGED & has_no_date
    flagged = told.filter("flagged")
    counts = {
        "death_flags": flagged["subject_id"].n_unique(),
        "undated_death_flags": flagged.filter(has_no_date)["subject_id"].n_unique(),
        "vague_deaths": told.filter("vague")["subject_id"].n_unique(),
    }
    if counts["vague_deaths"]:
        ends = _follow_up_ends(tables, follow_up)
        reports = {name: _narrowed(rows, told, ends) for name, rows in reports.items()}
    if "visits" in reports:
        counts["early_death_flags"] = _flags_before_death(reports["visits"], told)
        reports["visits"] = _ended_by_death(_dead_at_end(reports["visits"], undated), told)
        undated &= ~_is_among(reports["visits"].filter("death_given"))
    # A flag beside a subject says nothing of the day, and such a subject is no survivor.
    dayless = undated & ~has_reason(Reason.FILTERED)
    reports["subjects"] = reports["subjects"].with_columns(
        first_reason("reason", Reason.MISSING_TIME.where(dayless)),
        death_given=pl.col("death_given") | dayless.fill_null(False),
    )
    return {**tables, **reports}, counts


def _is_among(rows: pl.DataFrame) -> pl.Expr:
    return _ID.is_in(rows["subject_id"].implode())


def _dead_at_end(visits: pl.DataFrame, fatal: pl.Expr) -> pl.DataFrame:
    """Who died during a stay died at its end. If it has none, the subject will be in doubt."""
    return visits.with_columns(
        death=pl.when(fatal).then(END.time).otherwise(DEATH.time),
        death_is_date=pl.when(fatal).then(END.is_date).otherwise(DEATH.is_date),
        death_given=pl.col("death_given") | fatal.fill_null(False),
    )


def _ended_by_death(visits: pl.DataFrame, told: pl.DataFrame) -> pl.DataFrame:
    """A fatal stay that was never closed ended with the death, by which its codes are known."""
    deaths = told.group_by("subject_id").agg(DEATH.first_in_group())
    known, death = deaths.select(_ID, *DEATH.renamed("known")), Moment("known")
    in_stay = START.by(death) & (death.time - START.time <= LONGEST_STAY)
    ends = (_IS_FLAGGED | pl.col("death_given")) & END.time.is_null() & in_stay
    return (
        visits.join(known, "subject_id", "left", maintain_order="left")
        .with_columns(
            end=pl.when(ends).then(death.time).otherwise(END.time),
            end_is_date=pl.when(ends).then(death.is_date).otherwise(END.is_date),
        )
        .select(visits.columns)
    )


def _flags_before_death(visits: pl.DataFrame, told: pl.DataFrame) -> int:
    """Subjects whose date of death, which is believed, lies over a day after a fatal stay."""
    deaths = told.group_by("subject_id").agg(DEATH.time.min())
    fatal = visits.filter(_IS_FLAGGED).select(_ID, "end").join(deaths, "subject_id")
    return fatal.filter((DEATH.day - END.day).dt.total_days() > 1)["subject_id"].n_unique()


def _follow_up_ends(tables: Mapping[str, pl.DataFrame], follow_up: FollowUp) -> pl.DataFrame:
    if follow_up.rule == "date":
        last_day = datetime.fromisoformat(str(follow_up.at))
        return tables["subjects"].select(_ID.unique()).with_columns(followed=last_day)
    ends = [tables["subjects"].filter(IS_KEPT).select(_ID, followed=FOLLOW_UP.time)]
    if "follow_up" in tables:
        ends.append(tables["follow_up"].filter(IS_KEPT).select(_ID, followed=END.time))
    return pl.concat(ends).group_by("subject_id").max()


def _narrowed(rows: pl.DataFrame, told: pl.DataFrame, ends: pl.DataFrame) -> pl.DataFrame:
    """A death known by month or year stands on the last day, so that no stay seems to follow it.

    It moves to a day in that period on which another row has the death or, failing that, on which
    follow-up ends. Otherwise it would contradict that row, or be censored.
    """

    def fits(column: str) -> pl.Expr:
        days_earlier = (DEATH.day - pl.col(column).dt.date()).dt.total_days()
        return _IS_VAGUE & days_earlier.is_between(0, pl.col("death_span_days"))

    def earliest(reports: pl.DataFrame, name: str) -> pl.DataFrame:
        return reports.group_by("subject_id").agg(DEATH.time.min().alias(name))

    for known in (earliest(told.filter(~pl.col("vague")), "exact"), ends, earliest(told, "other")):
        rows = rows.join(known, "subject_id", "left", maintain_order="left")
    days = [pl.when(fits(column)).then(column) for column in ("exact", "followed", "other")]
    narrowed = pl.when(_IS_VAGUE).then(pl.coalesce(*days, "death").dt.truncate("1d"))
    return rows.with_columns(death=narrowed.otherwise("death")).drop("exact", "followed", "other")
