"""The cohort: its attrition, its table by split, its curves, and whether it can be modelled.

That takes outcomes, follow-up, filled splits and, inside a stay, times that are exact enough.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule
from ehrpipe.cohort.partition import (
    LANDMARK,
    PartitionTables,
    holding,
    is_of_kind,
    partition_tables,
)
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Outcome, Task
from ehrpipe.durations import in_words
from ehrpipe.evaluation.censoring import cumulative_incidence
from ehrpipe.evaluation.stays import find_episodes
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.stage_frames import Frames, read_frame
from ehrpipe.tables.moments import DEATH, END, START
from ehrpipe.tensors.labels import COMPETING, NOT_AT_RISK, OCCURRED, outcome_columns
from ehrpipe.tensors.shards import SPLITS
from ehrpipe.validation.checks import Counts, Measure, list_names, summed
from ehrpipe.validation.feeds import deaths_with_discharge
from ehrpipe.validation.leaks import is_case

_CURVE_POINTS = 120
_FEWEST_ALIKE = 3  # subjects who must fare alike before that is taken for more than chance


def total_attrition(partitions: Iterable[Sequence[Counts]]) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    for parts in zip(*partitions, strict=True):
        left = {key: sum(part[key] for part in parts) for key in ("subjects", "landmarks")}
        before = steps[-1] if steps else left
        removed = {f"{key}_removed": before[key] - count for key, count in left.items()}
        steps.append({"rule": parts[0]["rule"], **left, **removed})
    return steps


def at_risk_of(landmarks: pl.DataFrame, task: Task, outcome: int) -> pl.DataFrame:
    """The landmarks at risk of one outcome, with its `duration_days`, `event` and `is_case`."""
    duration, event = outcome_columns(outcome)
    rows = landmarks.with_columns(duration_days=duration, event=event)
    rows = rows.filter(pl.col("event") != NOT_AT_RISK)
    if task.landmarks.every:  # many landmarks then lead up to one occurrence
        labels = rows.select("subject", LANDMARK.time.to_physical(), "duration_days", "event")
        episode = pl.Series(find_episodes(*(column.to_numpy() for column in labels)))
        rows = rows.with_columns(opens_episode=(episode >= 0) & episode.is_first_distinct())
    return rows.with_columns(is_case(task.outcome_horizons[outcome][-1]))


def cohort_table(
    landmarks: pl.DataFrame, by_outcome: Sequence[pl.DataFrame]
) -> dict[str, dict[str, Any]]:
    """A column for each split and one for all. Events are summed over the outcomes."""
    first = pl.col("subject").is_first_distinct()
    followed = pl.concat(by_outcome)

    def column(wanted: pl.Expr) -> dict[str, Any]:
        who = landmarks.filter(wanted).select(
            subjects=first.sum(),
            landmarks=pl.len(),
            female=(first & pl.col("is_female")).sum(),
            median_age=pl.col("age").median(),
            median_visits_so_far=pl.col("visits_so_far").median(),
        )
        fates = followed.filter(wanted).select(
            outcomes=(pl.col("event") == OCCURRED).sum(),
            competing=(pl.col("event") == COMPETING).sum(),
            censored_early=pl.col("is_case").null_count(),
        )
        if "opens_episode" in followed.columns:
            stays = landmarks.filter(wanted).select(stays=pl.struct("subject", "stay").n_unique())
            fates = fates.hstack(stays).with_columns(
                episodes=followed.filter(wanted)["opens_episode"].sum()
            )
        return who.hstack(fates).row(0, named=True)

    splits = {split: pl.col("split") == split for split in SPLITS}
    return {name: column(wanted) for name, wanted in (splits | {"all": pl.lit(True)}).items()}


def incidence_curves(landmarks: pl.DataFrame, horizon_days: float, causes: int) -> dict[str, Any]:
    days = np.linspace(0, horizon_days, _CURVE_POINTS + 1)
    durations, events = landmarks["duration_days"].to_numpy(), landmarks["event"].to_numpy()
    curves = {
        name: np.round(cumulative_incidence(durations, events, days, cause), 5).tolist()
        for cause, name in enumerate(("outcome", "competing")[:causes], start=1)
        if len(landmarks)
    }
    at_risk = len(durations) - np.searchsorted(np.sort(durations), days)
    return {"days": days.round(6).tolist(), "at_risk": at_risk.tolist(), **curves}


def empty_cohort(attrition: Sequence[Counts]) -> Measure:
    emptied = [step["rule"] for step in attrition if not step["subjects"]]
    detail = f'No landmark is left after the rule "{emptied[0]}".' if emptied else ""
    return Measure("cohort_not_empty", len(emptied[:1]), 1, detail)


def _never_recorded(task: Task, name: str, example_code: str, deaths_recorded: int) -> str:
    events = {part.event for part in task.parts(name)}
    if any(part.tests_change for part in task.parts(name)):
        return "No result of these codes changes by so much within that time."
    if any(part.tests_values for part in task.parts(name)):
        return "No result of these codes lies beyond the limit."
    if any(part.at_least > 1 for part in task.parts(name)):
        return "No subject has these codes so often."
    if any(part.block for part in task.parts(name)):
        return "The outcome matches no code of its block. Write codes as the source does."
    if "code" in events:
        example = f', such as "{example_code}"' if example_code else ""
        return (
            f"The outcome matches no code. Write codes whole, as they are in the tokens{example}."
        )
    if "next_visit" in events:
        kinds = [kind for part in task.parts(name) for kind in part.visit_kinds]
        return f"No visit is of a kind that the task counts ({list_names(kinds)})."
    if deaths_recorded:
        return "Every subject who died was set aside: see lost_deaths."
    return "No death is recorded: the death table or column is absent or empty."


def outcomes_found(
    task: Task,
    partitions: Sequence[Counts],
    by_outcome: Sequence[pl.DataFrame],
    example_code: str,
    deaths_recorded: int,
) -> Measure:
    """A model of an outcome that no landmark has would be confident, and wrong."""
    counts = summed(partitions, "counts")
    causes = []
    for name, rows in zip(task.outcome_names, by_outcome, strict=True):
        if not summed(partitions, "occurrences")[name]:
            cause = _never_recorded(task, name, example_code, deaths_recorded)
        elif (rows["event"] == OCCURRED).any() or not any(map(len, by_outcome)):
            continue  # an empty cohort has a check of its own
        elif rows.is_empty():
            cause = "No landmark is at risk of it. With `recurrent: true`, those who had it count."
        elif counts["unfollowed"] == counts["eligible"] or not (rows["duration_days"] > 0).any():
            cause = "No landmark has any follow-up. Check source.follow_up_ends."
        else:
            cause = (
                "It occurs in the data, but never after a landmark, within follow-up and within "
                f"{in_words(task.horizons_of(name)[-1])}."
            )
        causes.append(f"{name}: {cause}" if task.outcomes else cause)
    return Measure("outcome_found", len(causes), len(by_outcome), " ".join(causes))


def exclusion_measures(task: Task, partitions: Sequence[Counts]) -> Iterator[Measure]:
    """A misspelt required code empties the cohort, but a misspelt excluded one shows nowhere."""
    if task.eligibility.without_codes:
        found = list(map(any, zip(*(facts["excluded_codes"] for facts in partitions), strict=True)))
        yield Measure("excluded_codes_found", found.count(False), len(found))


def split_measures(
    task: Task,
    splits: SplitSettings,
    table: Counts,
    by_outcome: Sequence[pl.DataFrame],
    *,
    shifted_dates: bool,
) -> Iterator[Measure]:
    used = [split for split in SPLITS if not (splits.folds and split == "held_out")]
    without = [
        f"{split} ({name})" if task.outcomes else split
        for name, rows in zip(task.outcome_names, by_outcome, strict=True)
        for split in used
        if rows.filter(split=split, event=OCCURRED).is_empty()
    ]
    cases = (rows.filter(event=OCCURRED).unique(["subject", "split"]) for rows in by_outcome)
    unlearnt = any(len(own) == len(own.filter(split="held_out")) >= _FEWEST_ALIKE for own in cases)
    total = len(used) * len(by_outcome)
    yield Measure("events_in_splits", len(without), total, ", ".join(without), not unlearnt)
    if splits.is_random or (splits.folds and not splits.by) or not table["all"]["landmarks"]:
        return
    if splits.cut:
        rule = f"splits.held_out_from is {splits.held_out_from}"
        yield Measure("dates_not_shifted", int(shifted_dates), 1)
    elif splits.held_out_where:
        rule = f"splits.held_out_where goes by {' and '.join(splits.held_out_where)}"
    else:
        rule = f"splits.by keeps each {splits.by} together, and there may be too few of them"
    is_hashed = not (splits.cut or splits.held_out_where)
    holds_out = not splits.folds and (splits.held_out > 0 or not is_hashed)
    needed = ["train", "held_out"] if holds_out else ["train"]
    empty = [split for split in needed if not table[split]["landmarks"]]
    detail = f"The {' and '.join(empty)} split is empty: {rule}." if empty else ""
    yield Measure("splits_not_empty", len(empty), len(needed), detail)


def _commonest_lag(partitions: Sequence[Counts]) -> tuple[int, int]:
    """The number of days by which follow-up most often outlasts the last record, and how often."""
    lags = pl.DataFrame(
        [row for facts in partitions for row in facts["lags"]],
        dict.fromkeys(("days", "survivors", "first", "last"), pl.Int64),
        orient="row",
    )
    # Follow-up that ends on one day for all of them was not derived from their records.
    alike = (
        lags.group_by("days")
        .agg(pl.sum("survivors"), pl.min("first"), pl.max("last"))
        .filter(pl.col("first") < pl.col("last"), pl.col("survivors") >= _FEWEST_ALIKE)
        .sort("survivors", "days")
    )
    return (alike["days"][-1], alike["survivors"][-1]) if len(alike) else (0, 0)


def follow_up_measures(
    task: Task, rule: FollowUpRule, partitions: Sequence[Counts]
) -> Iterator[Measure]:
    """Labels that are biased by a rule which nobody chose fail. A stated rule draws a warning."""
    counts = summed(partitions, "counts")
    # The dead are followed to their death even where the column is empty, and survivors are not.
    only_dead_followed = rule.rule == "column" and counts["survivors_without_end"] > 0
    if all(part.until for name in task.outcome_names for part in task.parts(name)):
        # What happens after discharge is not asked, so it need not be known.
        counts = Counter({key: counts[key] for key in ("unfollowed", "eligible")})
    # Sites derive their observation periods from the records, which a user may not know.
    survivors, is_stated = counts["survivors"], rule.rule != "periods"
    at_last_visit = counts["followed_to_last_visit"]
    yield Measure("follow_up_at_last_visit", at_last_visit, survivors, advisory=is_stated)
    if rule.is_per_subject and survivors:
        days, alike = _commonest_lag(partitions)
        detail = f"Their follow-up ends {days:,} days after their last record." if alike else ""
        yield Measure("follow_up_after_last_record", alike, survivors, detail, is_stated)
    if rule.is_inferred:
        detail = (
            f"{rule.strays:,} of the visits and deaths lie long after the rest, up to the year "
            f"{rule.stray_year}. The data is taken to end in {rule.last_day:%B %Y}."
            if rule.strays
            else ""
        )
        yield Measure("stray_future_dates", int(rule.strays > 0), 1, detail)
    detail = (
        "The column of follow-up is empty for some of the living." if only_dead_followed else ""
    )
    unfollowed, eligible = counts["unfollowed"], counts["eligible"]
    yield Measure(
        "landmarks_without_follow_up", unfollowed, eligible, detail, not only_dead_followed
    )
    late = counts["deaths_after_follow_up"]
    handling = (
        "They extend follow-up and count." if rule.count_later_deaths else "They are censored."
    )
    undecided = rule.is_per_subject and not rule.later_deaths and counts["missed_deaths"] > 0
    detail = handling if late else ""
    yield Measure("deaths_after_follow_up", late, counts["dead"], detail, advisory=not undecided)


def _reach_into_stays(labelled: Frames[Any], ingested: Frames[Any]) -> bool:
    """Whether some landmark lies in a stay, and after its first day."""
    stays = read_frame(ingested, "stays").select(
        "subject_id",
        since=START.time.dt.truncate("1d") + timedelta(days=1),
        until=pl.min_horizontal("end", "stale_at"),
    )
    landmarks = read_frame(labelled, "labels", "subject_id", LANDMARK.name)
    return bool(holding(landmarks, stays)["since"].count())


def timing_measures(
    task: Task,
    reads: Mapping[str, Frames[ReadFacts]],
    labels: Sequence[Frames[Any]],
    ingests: Sequence[Frames[Any]],
) -> Iterator[Measure]:
    """Rows that may have been coded at discharge matter only to a prediction during their stay.

    An index date on the day of admission stands for the admission and what it was for.
    """
    unknown = {table: read.facts.counts.get("unknown_timing") for table, read in reads.items()}
    if task.landmarks.kind == "visit_end" or not any(unknown.values()):
        return
    if task.landmarks.count_from_visit_start or any(map(_reach_into_stays, labels, ingests)):
        for table, rows in unknown.items():
            if rows:
                yield Measure(f"timing_known:{table}", rows, reads[table].facts.rows)


def _lack_an_hour(tables: PartitionTables, part: Outcome) -> pl.Series:
    """For each time at which a plain outcome is recorded, whether it is only a date."""
    if part.event == "death":
        # A registry gives the later deaths by date alone, and `until` does not count those.
        dead = deaths_with_discharge(tables)
        return (dead.filter(DEATH.day <= END.day) if part.until else dead)["death_is_date"]
    if part.event == "next_visit":
        return tables.stays.filter(is_of_kind(part.visit_kinds))["start_is_date"]
    return tables.occurrences(part)["time_is_date"]


def hour_measures(task: Task, ingests: Sequence[Frames[Any]]) -> Iterator[Measure]:
    """A date cannot say which of a day's landmarks an outcome followed within hours."""
    in_hours, undated = [n for n in task.outcome_names if task.horizons_of(n)[0] < 1], []
    for name in in_hours:
        dates = pl.concat(
            _lack_an_hour(tables, part)
            for tables in map(partition_tables, ingests)
            for part in task.parts(name)
        )
        if 2 * dates.sum() > len(dates):
            undated.append(name)
    if in_hours:
        yield Measure("outcome_has_hour", len(undated), len(in_hours), list_names(undated))
