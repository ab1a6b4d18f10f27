"""Who is in the cohort. A subject whose birth or death is in doubt is set aside whole.

A death may come without a day: by month or year, or as a flag. `with_death_days` first dates those.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE, FollowUp
from ehrpipe.schemas.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.sources.cells.times import TIME
from ehrpipe.tables.moments import BIRTH, DEATH, END, FOLLOW_UP, LONGEST_STAY, START, Moment
from ehrpipe.tensors.shards import TOP_AGE

SEX_CODE = r"^(?:gender|sex)[/:_]+(f|m|female|male)$"
_SEXES = {"f": "female", "m": "male"}
ATTRIBUTES = pl.col(f"^{ATTRIBUTE}.*$")
_ID = pl.col("subject_id")
_AGE = pl.col("birth_age")  # where the birth was worked out from an age
_USED = ~has_reason(Reason.FILTERED)


@dataclass(frozen=True)
class SettledSubjects:
    rows: pl.DataFrame  # the table's rows, each with its reason
    kept: pl.DataFrame  # one row a subject, sorted
    states: pl.DataFrame  # every subject named: `subject_reason`, `birth_day`, `death_day`
    deaths_recorded: int


def _distinct(value: pl.Expr) -> pl.Expr:
    return value.drop_nulls().n_unique()


def _births_differ() -> pl.Expr:
    """A year less an age gives the year of birth or the one after. A top age gives only a limit."""
    year = BIRTH.time.dt.year()
    is_exact = (_AGE < TOP_AGE) & ~pl.col("is_top_age")
    by_age = year.filter(is_exact).max() - year.filter(_AGE.is_not_null()).min() > 1
    return (_distinct(BIRTH.day.filter(_AGE.is_null())) > 1) | by_age.fill_null(False)


def _reported_deaths(deaths: pl.DataFrame | None, visits: pl.DataFrame | None) -> pl.DataFrame:
    """Per subject, the earliest death that other tables give, and any doubt about it."""
    reports = [pl.DataFrame(schema={"subject_id": pl.String, "death": TIME})]
    reports[0] = reports[0].with_columns(death_is_date=False, listed=False, hint=False)
    columns = ["subject_id", "death", "death_is_date"]
    if deaths is not None:
        # Here any broken row may be a death.
        reports.append(deaths.filter(_USED).select(*columns, listed=True, hint=False))
    if visits is not None:
        # A malformed row only hints at a death, and matters if nothing else records one.
        hint = has_reason(Reason.MALFORMED_ROW)
        reports.append(visits.filter("death_given").select(*columns, listed=False, hint=hint))
    listed_day = DEATH.day.filter("listed")
    return (
        pl.concat(reports)
        .group_by("subject_id")
        .agg(
            *DEATH.first_in_group(),
            reports=pl.len(),
            listed_day=listed_day.min(),
            hinted=pl.col("hint").any(),
            doubt=pl.coalesce(
                Reason.UNREADABLE_TIME.where((DEATH.time.is_null() & ~pl.col("hint")).any()),
                Reason.CONFLICTING_ROWS.where(_distinct(listed_day) > 1),
            ),
        )
        .rename({"death": "reported", "death_is_date": "reported_is_date"})
    )


def settle_subjects(
    rows: pl.DataFrame,
    deaths: pl.DataFrame | None,
    visits: pl.DataFrame | None,
    *,
    filter_is_cohort: bool,
) -> SettledSubjects:
    """`filter_is_cohort`: a filtered row leaves its subject out, and is not just another event."""
    rows = rows.with_columns(first_reason("reason", Reason.MISSING_ID.where(_ID.is_null())))
    reported = _reported_deaths(deaths, visits)
    sex = pl.col("sex").str.to_lowercase().replace_strict(_SEXES, default=None)
    merged = (
        rows.filter(_USED, _ID.is_not_null())
        .with_columns(sex=sex.cast(pl.String), follow_up=FOLLOW_UP.latest)
        .sort("subject_id", "follow_up", nulls_last=False)
        .group_by("subject_id", maintain_order=True)
        .agg(
            # The earliest statement of an age decides, so that later ones change no past age.
            BIRTH.time.sort_by(BIRTH.time.dt.year() + _AGE, BIRTH.time, nulls_last=True).first(),
            *DEATH.first_in_group(),
            FOLLOW_UP.time.last(),
            FOLLOW_UP.is_date.last(),
            pl.col("death_given").any(),
            ATTRIBUTES.min(),  # where rows differ, the choice must not hang on their order
            sex=pl.when(_distinct(pl.col("sex")) == 1).then(pl.col("sex").drop_nulls().first()),
            conflict=_births_differ() | (_distinct(DEATH.day) > 1),
            broken=(~IS_KEPT).any(),
        )
        .join(reported, "subject_id", "left", maintain_order="left")
        .with_columns(
            pl.col("sex").fill_null("unknown"),
            *DEATH.moved_to(Moment("reported"), where=pl.col("reported").is_not_null()),
            conflict=pl.col("conflict") | (pl.col("listed_day") != DEATH.day),
        )
        .with_columns(
            doubt=pl.min_horizontal(
                "doubt",
                Reason.CONFLICTING_ROWS.where(pl.col("conflict")),
                Reason.SUBJECT_SET_ASIDE.where(pl.col("broken")),
                Reason.UNREADABLE_TIME.where(pl.col("hinted") & DEATH.time.is_null()),
                Reason.MISSING_TIME.where(BIRTH.time.is_null()),
                Reason.BEFORE_BIRTH.where(DEATH.day < BIRTH.day),
            )
        )
    )
    rows = rows.join(
        merged.select("subject_id", "doubt"), "subject_id", "left", maintain_order="left"
    ).with_columns(first_reason("reason", "doubt"))
    states = merged.select(
        "subject_id",
        subject_reason=Reason.SUBJECT_SET_ASIDE.where(pl.col("doubt").is_not_null()),
        birth_day=BIRTH.day,
        death_day=DEATH.day,
    )
    left_out = rows.filter(~_USED, filter_is_cohort).join(merged, "subject_id", "anti")
    filtered = left_out.select(_ID.drop_nulls().unique()).with_columns(
        subject_reason=pl.lit(Reason.FILTERED.value, pl.UInt8)
    )
    named = pl.concat([merged.filter("death_given").select(_ID), reported.select(_ID)])
    nameless = len(rows.filter(_USED, _ID.is_null(), "death_given"))
    nameless += int(reported.filter(_ID.is_null())["reports"].sum())
    kept = merged.filter(pl.col("doubt").is_null())
    return SettledSubjects(
        rows=mark_repeats(rows, "subject_id"),
        kept=kept.select(
            "subject_id", "sex", "birth", "^(death|follow_up)(_is_date)?$", ATTRIBUTES
        ),
        states=pl.concat([states, filtered], how="diagonal"),
        deaths_recorded=len(named.drop_nulls().unique().join(filtered, "subject_id", "anti"))
        + nameless,
    )


def with_sex_from_traits(subjects: pl.DataFrame, traits: pl.DataFrame) -> pl.DataFrame:
    """For sources such as MEDS, where sex is a static code like `GENDER//F` and no column."""
    word = pl.col("code").str.to_lowercase().str.extract(SEX_CODE)
    stated = (
        traits.select(
            _ID,
            stated=word.str.head(1).replace_strict(_SEXES, default=None, return_dtype=pl.String),
        )
        .drop_nulls()
        .unique()
        .filter(_ID.is_unique())
    )
    return (
        subjects.join(stated, "subject_id", "left", maintain_order="left")
        .with_columns(sex=pl.coalesce("stated", "sex"))
        .drop("stated")
    )


def mark_repeats(rows: pl.DataFrame, *key: str | pl.Expr) -> pl.DataFrame:
    """Of the sound rows that share a key, the first is kept."""
    repeat = ~pl.struct(*key, sound=IS_KEPT).is_first_distinct()
    return rows.with_columns(first_reason("reason", Reason.DUPLICATE.where(repeat)))


def with_subject(rows: pl.DataFrame, states: pl.DataFrame) -> pl.DataFrame:
    """Adds the subject's days of birth and death, and sets aside rows of no kept subject."""
    known = states.with_columns(known=True)
    unknown = Reason.UNKNOWN_SUBJECT.where(pl.col("known").is_null())
    # A row whose subject was to come from its visit already says that the visit is unknown.
    unknown = pl.when(~has_reason(Reason.UNKNOWN_VISIT)).then(unknown)
    return (
        rows.join(known, "subject_id", "left", maintain_order="left")
        .with_columns(first_reason("reason", "subject_reason", unknown))
        .drop("known", "subject_reason")
    )


def outside_life(day: pl.Expr) -> list[pl.Expr]:
    return [
        Reason.BEFORE_BIRTH.where(day < pl.col("birth_day")),
        Reason.AFTER_DEATH.where(day > pl.col("death_day")),
    ]


Tables = dict[str, pl.DataFrame]

_TABLES_WITH_DEATHS = ("subjects", "visits", "deaths")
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
        *DEATH.moved_to(END, where=fatal),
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
        .with_columns(END.moved_to(death, where=ends))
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
