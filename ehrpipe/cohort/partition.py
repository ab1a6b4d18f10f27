"""One partition's tables as the cohort rules read them, whole or as they stood on a date."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import polars as pl

from ehrpipe.cohort.lab_values import changed_results, is_beyond_limits, is_in_unit
from ehrpipe.cohort.repeats import completing
from ehrpipe.config.code_sets import CodeSet
from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.stage_frames import Frames, read_frame, scan_frame
from ehrpipe.tables.moments import BIRTH, DEATH, END, EVENT, NEVER, START, Moment

LANDMARK = Moment("prediction_time")  # a date is stored as the close of its day
KNOWN = Moment("known_at")
_NO_TIME = pl.lit(None, TIME)

# An event's columns: its own `time`, and `visit_start` and `visit_end` where it has a visit.
# A date has passed at the close of its day, or at discharge if that comes first.
OCCURRED_AT = pl.min_horizontal(EVENT.latest, "visit_end")
# A row that is dated before its visit may have been backdated, so it waits for the visit.
VISIBLE_AT = pl.max_horizontal(OCCURRED_AT, "visit_start")
_OCCURRENCE = (
    *("subject_id", "time", "time_is_date", "occurred_at"),
    *("visit_start", "visit_end", "is_input"),
)
_RESULT = (pl.col("code", "unit").cast(pl.String), pl.col("value", "value_bound"))

NO_COHORT_TABLE = pl.DataFrame(
    schema={"subject_id": pl.String, "time": TIME, "time_is_date": pl.Boolean}
)

MAX_RECORD_ROWS = 30_000_000  # of one partition; a token row takes about 100 bytes in memory


@dataclass(frozen=True)
class PartitionTables:
    """As ingest leaves them. For labels, `subjects` gains `split` and `cohort_table` its rows."""

    subjects: pl.DataFrame
    stays: pl.DataFrame
    visits: pl.DataFrame
    periods: pl.DataFrame
    withheld: pl.DataFrame
    cohort_table: pl.DataFrame  # the user's own prediction times
    traits: pl.DataFrame
    events: pl.LazyFrame
    unrolled: pl.LazyFrame  # events under the codes that they had before any roll-up
    has_visit_table: bool
    cut: datetime = datetime.max  # nothing from this instant on is read

    def before(self, cut: datetime) -> "PartitionTables":
        """What an export made at that instant would have held."""
        return replace(
            self,
            subjects=self.subjects.with_columns(death=pl.when(DEATH.time < cut).then(DEATH.time)),
            stays=self.stays.filter(START.time < cut).with_columns(
                end=pl.when(END.time < cut).then(END.time).otherwise(NEVER),
                ends_in_death=pl.col("ends_in_death") & (END.time < cut),
            ),
            periods=self.periods.filter((START.time < cut).fill_null(True)).with_columns(
                end=pl.when(END.time < cut).then(END.time)
            ),
            cut=cut,
        )

    @property
    def ended_visits(self) -> pl.DataFrame:
        return self.visits.with_row_index("visit_index").filter(END.time < self.cut)

    def occurrences(self, codes: CodeSet) -> pl.DataFrame:
        """Every event that these codes match, before or after any roll-up, input or not.

        A trait is known from birth, and waits for no visit's end as other inputs do. With
        `at_least`, only the last of so many counts, and `since` is when the first became known.
        """
        # A change may start from a result that is within the limits.
        passes = is_in_unit(codes) & (
            pl.lit(True) if codes.tests_change else is_beyond_limits(codes)
        )
        wanted, result = is_among(codes) & passes, _RESULT if codes.tests_change else ()
        columns = [pl.col("visit_index", "occurred_at"), *KNOWN.renamed("time"), *result]
        sources = (self.events, self.unrolled)
        rows = pl.concat(source.filter(wanted).select(columns) for source in sources).collect()
        owners = self.visits.select("subject_id", visit_start="start", visit_end="end")
        placed = rows.hstack(owners[rows["visit_index"]]).with_columns(is_input=True)
        unrolled = self.withheld.drop_nulls("source_code").with_columns(code="source_code")
        withheld = pl.concat(part.filter(wanted) for part in (self.withheld, unrolled))
        withheld = withheld.with_columns(visit_end=_NO_TIME)
        births = self.subjects.select("subject_id", time=BIRTH.time.dt.truncate("1d"))
        traits = self.traits.filter(wanted).join(births, "subject_id")
        traits = traits.with_columns(
            **dict.fromkeys(("occurred_at", "visit_start", "visit_end"), _NO_TIME),
            time_is_date=True,
            is_input=False,
        )
        every = pl.concat(part.select(*_OCCURRENCE, *result) for part in (placed, withheld, traits))
        known = every.filter(VISIBLE_AT.lt(self.cut))
        if codes.tests_change:
            known = changed_results(known.with_columns(visible_at=VISIBLE_AT), codes)
        known = known.select(*_OCCURRENCE, since=VISIBLE_AT)
        if codes.at_least == 1:
            return known
        # A row that was backdated must not meet the rule before the others were known.
        is_backdated = VISIBLE_AT > OCCURRED_AT
        return completing(known, codes).with_columns(
            time=pl.when(is_backdated).then(VISIBLE_AT).otherwise(EVENT.time),
            time_is_date=EVENT.is_date & ~is_backdated,
            occurred_at=_NO_TIME,
        )


def partition_tables(kept: Frames[Any], *, has_visit_table: bool = True) -> PartitionTables:
    small = ("subjects", "stays", "visits", "periods", "withheld", "traits")
    frames: dict[str, Any] = {name: read_frame(kept, name) for name in small}
    frames |= {name: scan_frame(kept, name) for name in ("events", "unrolled")}
    return PartitionTables(**frames, cohort_table=NO_COHORT_TABLE, has_visit_table=has_visit_table)


def refuse_too_many(rows: int, what: str) -> None:
    """Steps and partial steps grow with the task, so a small delivery can outgrow memory."""
    if rows > MAX_RECORD_ROWS:
        raise UsageError(
            f"task.landmarks: this task needs {rows:,} {what} in one partition, and the limit is "
            f"{MAX_RECORD_ROWS:,}. Raise execution.partitions, or use fewer landmarks or a longer "
            "inputs.step_days."
        )


def is_among(codes: CodeSet) -> pl.Expr:
    code = pl.col("code").cast(pl.String)
    if codes.block:
        assert codes.matches, "`with_matches` comes first"
        found = pl.Series([whole for _, whole in codes.matches.pairs], dtype=pl.String)
        return pl.col("block").is_in(codes.matches.blocks) & code.is_in(found.implode())
    prefixes = (code.str.starts_with(prefix) for prefix in codes.prefixes)
    return pl.any_horizontal(code.is_in(codes.codes), *prefixes)


def is_of_kind(kinds: tuple[str, ...]) -> pl.Expr:
    """True for every stay where no kind is named."""
    if not kinds:
        return pl.lit(True)
    return pl.col("kind").str.to_lowercase().is_in([k.lower() for k in kinds]).fill_null(False)


def at_landmarks(landmarks: pl.DataFrame, rows: pl.DataFrame, on: str) -> pl.DataFrame:
    """Adds to each landmark its subject's last row whose time `on` is at or before it."""
    return _nearest(landmarks, rows, on, after=False)


def after_landmarks(landmarks: pl.DataFrame, rows: pl.DataFrame, on: str) -> pl.DataFrame:
    """Adds to each landmark its subject's first row whose time `on` is strictly after it."""
    return _nearest(landmarks, rows, on, after=True)


def _nearest(landmarks: pl.DataFrame, rows: pl.DataFrame, on: str, *, after: bool) -> pl.DataFrame:
    # Landmarks are in order of subject and time, which is all that an as-of join by subject needs.
    return landmarks.join_asof(
        rows.sort("subject_id", on, maintain_order=True),
        left_on=LANDMARK.name,
        right_on=on,
        by="subject_id",
        strategy="forward" if after else "backward",
        allow_exact_matches=not after,
        check_sortedness=False,
    )


def holding(landmarks: pl.DataFrame, spans: pl.DataFrame) -> pl.DataFrame:
    """For each landmark, the span with `since` <= landmark < `until` that began first.

    The result has a row for each landmark, which is null where no span holds it.
    """
    # A span that ends no later than one begun before it is never the first to hold anything.
    outlasts = pl.col("until") > pl.col("until").cum_max().shift().over("subject_id")
    spans = spans.sort("subject_id", "since", maintain_order=True).filter(outlasts.fill_null(True))
    times = landmarks.select("subject_id", LANDMARK.name)
    found = after_landmarks(times, spans, "until")
    begun = pl.col("since") <= LANDMARK.time
    return found.select(pl.when(begun).then(pl.exclude(times.columns)).name.keep())
