"""Who is in the cohort. A subject whose birth or death is in doubt is set aside whole."""

from dataclasses import dataclass

import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.sources.cells.times import TIME
from ehrpipe.sources.reasons import IS_KEPT, Reason, first_reason, has_reason
from ehrpipe.tables.moments import BIRTH, DEATH, FOLLOW_UP
from ehrpipe.tensors.shards import TOP_AGE

_SEXES = {"f": "female", "m": "male"}
ATTRIBUTES = pl.col(f"^{ATTRIBUTE}.*$")
_ID = pl.col("subject_id")
_AGE = pl.col("birth_age")  # where the birth was worked out from an age
_USED = ~has_reason(Reason.FILTERED)


@dataclass(frozen=True)
class Subjects:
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
) -> Subjects:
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
            conflict=pl.col("conflict") | (pl.col("listed_day") != DEATH.day),
            death=pl.coalesce("reported", "death"),
            death_is_date=pl.when(pl.col("reported").is_null())
            .then("death_is_date")
            .otherwise("reported_is_date"),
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
    return Subjects(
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
    word = pl.col("code").str.to_lowercase().str.extract(r"^(?:gender|sex)[/:_]+(f|m|female|male)$")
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
