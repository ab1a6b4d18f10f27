"""Which visits' ends are prediction times. Every rule here looks at the past alone."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from ehrpipe.config.task import CodeSet, Eligibility, Task
from ehrpipe.sources.times import TIME
from ehrpipe.tables.moments import DEATH, END, EVENT, START, Moment

OUTCOME = Moment("outcome")


@dataclass(frozen=True)
class PartitionTables:
    """One partition, as ingest leaves it. `subjects` has gained `split`."""

    subjects: pl.DataFrame
    stays: pl.DataFrame
    visits: pl.DataFrame
    periods: pl.DataFrame
    withheld: pl.DataFrame
    events: pl.LazyFrame
    has_visit_table: bool


@dataclass
class Cohort:
    """Landmarks, and how many subjects and landmarks were left after each rule."""

    rows: pl.DataFrame
    attrition: list[dict[str, Any]] = field(default_factory=list)

    def keep(self, rule: str, condition: pl.Expr) -> None:
        self.rows = self.rows.filter(condition)
        subjects = self.rows["subject_index"].n_unique()
        self.attrition.append({"rule": rule, "subjects": subjects, "landmarks": len(self.rows)})


def _of_kind(stays: pl.DataFrame, kinds: tuple[str, ...]) -> pl.DataFrame:
    wanted = [kind.lower() for kind in kinds]
    return stays.filter(pl.col("kind").str.to_lowercase().is_in(wanted)) if kinds else stays


def _is_among(codes: CodeSet) -> pl.Expr:
    code = pl.col("code").cast(pl.String)
    prefixes = (code.str.starts_with(prefix) for prefix in codes.prefixes)
    return pl.any_horizontal(code.is_in(codes.codes), *prefixes)


def _occurrences(records: PartitionTables, codes: CodeSet) -> pl.DataFrame:
    found = records.events.filter(_is_among(codes)).collect()
    owners = records.visits.select("subject_id", "subject_index", "visit_id")
    return found.hstack(owners[found["visit_index"]])


def _seen(cohort: Cohort, records: PartitionTables, codes: CodeSet) -> pl.Expr:
    first = _occurrences(records, codes).group_by("subject_index").agg(seen=pl.min("visit_id"))
    seen = cohort.rows.join(first, "subject_index", "left", maintain_order="left")["seen"]
    return pl.lit(seen <= cohort.rows["visit_id"]).fill_null(False)


def _apply_eligibility(cohort: Cohort, records: PartitionTables, rules: Eligibility) -> None:
    if rules.min_age is not None:
        cohort.keep(f"aged {rules.min_age} or more", pl.col("age_years") >= rules.min_age)
    if rules.max_age is not None:
        cohort.keep(f"aged {rules.max_age} or less", pl.col("age_years") <= rules.max_age)
    if rules.visit_kinds:
        stays = _of_kind(records.stays, rules.visit_kinds)
        ends = stays.select("subject_id", "end", fits=True).unique()
        fits = cohort.rows.join(ends, ["subject_id", "end"], "left", maintain_order="left")["fits"]
        cohort.keep("a visit of an eligible kind", pl.lit(fits).fill_null(False))
    if rules.nth_visit is not None:
        cohort.keep(f"visit number {rules.nth_visit}", pl.col("number") == rules.nth_visit)
    if rules.from_visit is not None:
        cohort.keep(
            f"visit number {rules.from_visit} or later", pl.col("number") >= rules.from_visit
        )
    if rules.with_codes:
        cohort.keep("has had a required code", _seen(cohort, records, rules.with_codes))
    if rules.without_codes:
        cohort.keep("has had no excluded code", ~_seen(cohort, records, rules.without_codes))


def _with_next_start(landmarks: pl.DataFrame, stays: pl.DataFrame) -> pl.DataFrame:
    """Adds as `outcome` the earliest start among the stays that end after the landmark."""
    # Twice the instant, plus one for a time of day, carries the flag through the minimum.
    packed = START.time.cast(pl.Int64) * 2 + ~START.is_date
    soonest = (
        stays.group_by("subject_id", "end")
        .agg(packed=packed.min())
        .sort("end")
        .with_columns(pl.col("packed").cum_min(reverse=True).over("subject_id"))
    )
    return (
        landmarks.sort("end")
        .join_asof(
            soonest,
            on="end",
            by="subject_id",
            strategy="forward",
            allow_exact_matches=False,
            check_sortedness=False,
        )
        .with_columns(
            outcome=(pl.col("packed") // 2).cast(TIME),
            outcome_is_date=pl.col("packed") % 2 == 0,
        )
        .sort("visit_index")
    )


def find_landmarks(records: PartitionTables, task: Task) -> tuple[Cohort, int]:
    """Landmarks with their next `outcome`, and how often the outcome occurs in the records."""
    visits = records.visits.with_row_index("visit_index")
    if records.has_visit_table:
        visits = visits.filter(~pl.col("is_day_visit"))
    rows = visits.with_columns(number=pl.int_range(1, pl.len() + 1).over("subject_index")).join(
        records.subjects, "subject_id", maintain_order="left"
    )
    everyone = {"rule": "subjects kept", "subjects": len(records.subjects), "landmarks": len(rows)}
    cohort = Cohort(rows, [everyone])
    cohort.keep("has a visit that has ended", pl.lit(True))
    cohort.keep("alive on the day after", DEATH.time.is_null() | (END.day < DEATH.day))
    _apply_eligibility(cohort, records, task.eligibility)

    not_yet = OUTCOME.time.is_null() | ~OUTCOME.by(END)
    if task.outcome.event == "death":
        cohort.rows = cohort.rows.with_columns(DEATH.renamed("outcome"))
        return cohort, records.subjects["death"].count()
    if task.outcome.event == "next_visit":
        stays = _of_kind(records.stays, task.outcome.visit_kinds)
        if not records.has_visit_table:
            stays = records.visits.with_columns(start_is_date=True)
        cohort.rows = _with_next_start(cohort.rows, stays)
        cohort.keep("no other visit under way", not_yet)
        return cohort, len(stays)
    visible = _occurrences(records, task.outcome).select(
        "subject_id", outcome="known_at", outcome_is_date="known_at_is_date"
    )
    withheld = records.withheld.filter(_is_among(task.outcome))
    found = pl.concat([visible, withheld.select("subject_id", *EVENT.renamed("outcome"))])
    first = found.group_by("subject_id").agg(OUTCOME.first_in_group())
    cohort.rows = cohort.rows.join(first, "subject_id", "left", maintain_order="left")
    cohort.keep("outcome has not yet occurred", not_yet)
    return cohort, len(found)
