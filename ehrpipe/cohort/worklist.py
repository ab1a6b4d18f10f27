"""Who can be on a worklist: the living who are still at risk, each at their latest landmark."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule
from ehrpipe.cohort.latest_results import Records, explanations
from ehrpipe.cohort.partition import KNOWN, LANDMARK, PartitionTables, partition_tables
from ehrpipe.cohort.repeats import is_in_window
from ehrpipe.config.convert import suggestion
from ehrpipe.config.task import Task
from ehrpipe.durations import horizon_key, risk_column
from ehrpipe.engine.request import Worklist
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.progress import progress
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import PREDICTIONS
from ehrpipe.store.stage_frames import Frames, read_frame, write_frame
from ehrpipe.tables.moments import DEATH, EVENT, NEVER, START, in_days
from ehrpipe.tensors.labels import CENSORED, OCCURRED, outcome_columns
from ehrpipe.tensors.shards import open_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, UNK

EXPLAINED_ROWS = 200  # unless `top` asks for more: each takes a scoring for each of its codes
# The larger of the two is the most that is passed over. With more, the other feeds have stopped.
_STRAY_SUBJECTS, _STRAY_SHARE = 10, 0.001
_RECENT_DAYS, _DAYS_TO_KNOW_PAUSES = 100, 20  # counting only the days that have a row
_SHIFTED_DAYS = 5 * 365  # dates shifted by subject thin out, so a shorter silence is usual
_LATEST_ZONE = timedelta(hours=14)
_MAX_AGE_DAYS = 7  # of the data


@dataclass(frozen=True)
class DataEnd:
    time: datetime
    subjects: int = 0
    strays: int = 0  # the subjects with a later row
    longest_pause_days: float = math.inf  # that would be no surprise after it


def _longest_pause(days: np.ndarray, share_after: float = 0) -> float:
    """A pause must be the longer to surprise, the less went before it and the more follows."""
    steps = np.diff(days[-_RECENT_DAYS:])
    if len(steps) < 2:
        return math.inf
    usual = np.quantile(steps, 0.99, method="nearest")  # the longest, but for one odd pause
    return float(usual * (2 + 20 / len(steps) + 500 * share_after))


def find_end(rows: pl.DataFrame) -> DataEnd:
    """Of rows of `subject_id` and `time`, past those of a few subjects that follow a silence.

    What is dated after today is passed over too, unless the source shifts most dates there.
    """
    rows = rows.filter(EVENT.time < NEVER)
    if rows.is_empty():
        return DataEnd(datetime.min)
    lasts = rows.drop_nulls().group_by("subject_id").agg(EVENT.time.max())["time"].sort()
    today = (datetime.now(UTC) + _LATEST_ZONE).date()
    is_shifted = 2 * (lasts.dt.date() <= today).sum() <= len(lasts)
    if not is_shifted:
        rows = rows.filter(EVENT.day <= today)
    by_day = rows.group_by(day=EVENT.day).agg(EVENT.time.max()).sort("day")
    days = by_day["day"].to_physical().to_numpy()
    later = len(lasts) - lasts.search_sorted(by_day["time"], "right").to_numpy()
    few = (later <= max(_STRAY_SUBJECTS, _STRAY_SHARE * len(lasts))) & (2 * later < len(lasts))
    silences = (
        int(n)
        for n in np.flatnonzero(few[:-1] & (np.diff(days) > (_SHIFTED_DAYS if is_shifted else 0)))
        if days[n + 1] - days[n] > _longest_pause(days[: n + 1], later[n] / len(lasts))
    )
    last = next(silences, len(days) - 1)
    pause = _longest_pause(days[: last + 1]) if last >= _DAYS_TO_KNOW_PAUSES else math.inf
    return DataEnd(by_day["time"][last], len(lasts), int(later[last]), pause)


def _last_times(tables: PartitionTables) -> pl.DataFrame:
    """Each subject's and each day's, so that a partition's millions of events are not kept."""
    events = tables.events.group_by("visit_index", KNOWN.day).agg(time=KNOWN.latest.max()).collect()
    rows = pl.concat(
        [
            tables.stays.select("subject_id", time=START.latest),
            tables.stays.select("subject_id", time="end"),
            tables.subjects.select("subject_id", time=DEATH.latest),
            tables.withheld.select("subject_id", time=EVENT.latest),
            events.select(tables.visits["subject_id"].gather(events["visit_index"]), "time"),
        ]
    ).filter(EVENT.time < NEVER)
    of_days = rows.group_by(day=EVENT.day).agg(EVENT.time.max()).drop("day")
    return pl.concat([rows.group_by("subject_id").max(), of_days], how="diagonal")


def end_of_delivery(partitions: Iterable[PartitionTables]) -> DataEnd:
    return find_end(pl.concat(map(_last_times, partitions)))


@dataclass(frozen=True)
class Shortlist:
    as_of: datetime  # nothing later is read
    outcome: int  # a position among the task's outcomes
    horizon_days: float
    is_now: bool  # no time was asked for, so `as_of` is where the data ends
    data_end: DataEnd
    day: date  # that the list is said to be of
    max_age_days: float

    @property
    def cut(self) -> datetime:
        return self.as_of + timedelta(microseconds=1)

    @property
    def age_days(self) -> pl.Expr:
        """Of a landmark."""
        return in_days(pl.lit(self.as_of, TIME) - LANDMARK.time)

    def follow_up(self, rule: FollowUpRule) -> FollowUpRule:
        return replace(rule.before(self.cut), last_of_each_stay=True)

    def days_after(self, time: datetime) -> float:
        """How much later the list is. Days of the calendar, unless its limit is in hours."""
        if not self.max_age_days % 1:
            return (max(self.day, self.as_of.date()) - time.date()).days
        opening = datetime.combine(self.day, datetime.min.time())
        return (max(opening, self.as_of) - time) / timedelta(days=1)


def still_at_risk(tables: PartitionTables, task: Task, shortlist: Shortlist) -> pl.Expr:
    """A condition on landmarks that were labelled from these tables as they stood at the cut."""
    event = pl.col(outcome_columns(shortlist.outcome)[1])
    recurs = all(part.recurrent for part in task.parts(task.outcome_names[shortlist.outcome]))
    # The data's end passes over a death that lies long after all else. That subject is dead too.
    excluded = tables.subjects.filter(DEATH.time.is_not_null() & shortlist.is_now)["subject_id"]
    for codes in task.eligibility.without_codes:  # also where the code came after the landmark
        coded = tables.before(shortlist.cut).occurrences(codes)
        coded = coded.filter(is_in_window(codes, pl.lit(shortlist.as_of, TIME)))
        excluded = pl.concat([excluded, coded["subject_id"]])
    is_latest = pl.col("subject_id").is_last_distinct()
    is_recent = shortlist.age_days <= shortlist.horizon_days
    if step := task.landmarks.every_days:  # the stay goes on, and has had no later landmark
        is_recent = (pl.col("discharge") == NEVER) & (shortlist.age_days < step)
        is_latest = pl.struct("subject_id", is_recent).is_last_distinct()
    return pl.all_horizontal(
        is_latest,
        is_recent,
        (shortlist.as_of < DEATH.latest).fill_null(True),
        event.is_in([CENSORED, OCCURRED] if recurs else [CENSORED]),
        ~pl.col("subject_id").is_in(excluded.implode()),
    )


def ranked_by(asked: Worklist, task: Task) -> tuple[int, float]:
    """The outcome's position and the horizon."""
    names = task.outcome_names
    if asked.outcome not in (None, *names):
        remedy = suggestion(str(asked.outcome), names) or f"It has: {', '.join(names)}."
        raise UsageError(f'--outcome: the model has no outcome "{asked.outcome}". {remedy}')
    name = asked.outcome or names[0]
    horizons = task.horizons_of(name)
    if asked.horizon_days not in (None, *horizons):
        whose = "the model's" if horizons == task.all_horizons else f'those of "{name}"'
        choices = ", ".join(map(horizon_key, horizons))
        raise UsageError(f"--horizon: choose one of {whose}: {choices}.")
    return names.index(name), asked.horizon_days or horizons[-1]


def settle_shortlist(asked: Worklist, task: Task, kept: Iterable[Frames[Any]]) -> Shortlist:
    end = end_of_delivery(map(partition_tables, kept))
    as_of, is_now = asked.as_of or end.time, asked.as_of is None
    day = asked.named_day or as_of.date()
    outcome, horizon = ranked_by(asked, task)
    # An open stay gets landmarks up to `as_of`, even if no row has arrived for them.
    usual = min(horizon, _MAX_AGE_DAYS) if task.landmarks.every else _MAX_AGE_DAYS
    max_age = usual if asked.max_age_days is None else asked.max_age_days
    return Shortlist(as_of, outcome, horizon, is_now, end, day, max_age)


def _in_words(reasons: pl.DataFrame, most: int) -> str:
    """As in `Creatinine (LAB//50912) +0.123: 2.1 mg/dL on 2021-06-20`."""
    raising = reasons.filter(pl.col("risk_added") > 0, pl.col("code") != SPECIAL_CODES[UNK])
    number = pl.col("value").cast(pl.String).str.strip_suffix(".0")
    result = pl.coalesce("value_text", number) + (" " + pl.col("unit")).fill_null("")
    day = pl.col("time").dt.strftime("on %F")
    lines = raising.head(most).select(
        pl.coalesce(pl.format("{} ({})", "description", "code"), "code"),
        "risk_added",
        latest=pl.concat_str(result, day, separator=" ", ignore_nulls=True),
    )
    return "; ".join(
        f"{name} {added:+.3f}{f': {latest}' if latest else ''}"
        for name, added, latest in lines.rows()
    )


@dataclass(frozen=True)
class WorklistFacts:
    rows: int


@stage(version=4)
def worklist(
    folder: Path,
    model: Digested[Path],
    risks: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    kept_rows: Sequence[Entry[Any]],
    tokens: Sequence[Entry[Any]],
    shortlist: Shortlist,
    asked: Worklist,
    device: str,
) -> WorklistFacts:
    """The scored landmarks in order of risk, with what raises the highest risks most."""
    scorer = Scorer(model.value, device)
    rows = (
        read_frame(risks, PREDICTIONS.removesuffix(".parquet"))
        .filter(outcome=scorer.outcomes[shortlist.outcome])
        .sort(risk_column(shortlist.horizon_days), "subject_id", descending=[True, False])
        .slice(0, asked.top)
    )
    places = pl.concat(
        read_frame(entry, "labels", "subject_id", "visit_index").with_columns(shard=number)
        for number, entry in enumerate(labels)
    )
    explained = rows.select("subject_id").head(asked.top or EXPLAINED_ROWS)
    if not asked.reasons:
        explained = explained.clear()
    reasons = {}
    with progress("worklist", "subjects explained", len(explained)) as advance:
        for (number,), own in explained.join(places, "subject_id").group_by("shard"):
            shard = open_shard(shards[number].folder)
            records = Records.read(kept_rows[number], tokens[number], own["subject_id"])
            visits = own["visit_index"].to_list()
            each = explanations(scorer, shard, records, visits, shortlist.outcome)
            for subject, found in zip(own["subject_id"], each, strict=True):
                reasons[subject] = _in_words(found, asked.reasons)
                advance(1)
    listed = rows.select(
        pl.int_range(1, pl.len() + 1).alias("rank"),
        pl.all(),
        as_of=pl.lit(shortlist.as_of, TIME),
        landmark_age_days=shortlist.age_days.round(3 if shortlist.horizon_days % 1 else 2),
        reasons=pl.Series(
            [reasons.get(subject) for subject in rows["subject_id"]], dtype=pl.String
        ),
    )
    write_frame(listed, folder, PREDICTIONS.removesuffix(".parquet"))
    return WorklistFacts(len(listed))
