"""The cohort: its attrition, its table by split, its curves, and whether it can be modelled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.config.mapping import Source
from ehrpipe.config.task import Task
from ehrpipe.evaluation.incidence import cumulative_incidence
from ehrpipe.tensors.shards import SPLITS
from ehrpipe.validation.checks import Measure

Facts = Mapping[str, Any]

_CURVE_POINTS = 120


def total_attrition(partitions: Sequence[Facts]) -> list[dict[str, Any]]:
    steps: list[dict[str, Any]] = []
    for parts in zip(*(facts["attrition"] for facts in partitions), strict=True):
        left = {key: sum(part[key] for part in parts) for key in ("subjects", "landmarks")}
        before = steps[-1] if steps else left
        removed = {f"{key}_removed": before[key] - count for key, count in left.items()}
        steps.append({"rule": parts[0]["rule"], **left, **removed})
    return steps


def cohort_table(landmarks: pl.DataFrame) -> dict[str, dict[str, Any]]:
    first = pl.col("is_first")
    columns = {
        "subjects": first.sum(),
        "landmarks": pl.len(),
        "outcomes": (pl.col("event") == 1).sum(),
        "competing": (pl.col("event") == 2).sum(),
        "censored_early": pl.col("is_case").null_count(),
        "female": (first & pl.col("is_female")).sum(),
        "median_age": pl.col("age").median(),
        "median_visits_so_far": pl.col("visits_so_far").median(),
    }
    groups = {split: landmarks.filter(pl.col("split") == split) for split in SPLITS}
    return {
        name: rows.select(**columns).row(0, named=True)
        for name, rows in (groups | {"all": landmarks}).items()
    }


def incidence_curves(landmarks: pl.DataFrame, task: Task) -> dict[str, Any]:
    days = np.linspace(0, max(task.horizons_days), _CURVE_POINTS + 1)
    durations, events = landmarks["duration_days"].to_numpy(), landmarks["event"].to_numpy()
    curves = {
        name: np.round(cumulative_incidence(durations, events, days, cause), 5).tolist()
        for cause, name in enumerate(("outcome", "competing")[: task.causes], start=1)
        if len(landmarks)
    }
    at_risk = len(durations) - np.searchsorted(np.sort(durations), days)
    return {"days": days.round(2).tolist(), "at_risk": at_risk.tolist(), **curves}


def _no_outcome(task: Task, example_code: str | None) -> str:
    if task.outcome.event == "death":
        return "No death is recorded: the death table or column is absent or empty."
    if task.outcome.event == "next_visit":
        return "No visit is of a kind that the task counts."
    example = f', such as "{example_code}"' if example_code else ""
    return f"The outcome matches no code. Write codes whole, as they are in the tokens{example}."


def cohort_measures(
    task: Task,
    source: Source,
    partitions: Sequence[Facts],
    table: Facts,
    example_code: str | None,
    *,
    scoring: bool,
) -> Iterator[Measure]:
    counts: Counter[str] = sum((Counter(facts["counts"]) for facts in partitions), Counter())
    emptied = [step["rule"] for step in total_attrition(partitions) if not step["subjects"]]
    detail = f'No landmark is left after the rule "{emptied[0]}".' if emptied else ""
    yield Measure("cohort_not_empty", len(emptied[:1]), 1, detail)
    if scoring:
        return
    nothing = not counts["occurrences"]
    yield Measure("outcome_found", int(nothing), 1, _no_outcome(task, example_code) * nothing)
    without = [split for split in SPLITS if not table[split]["outcomes"]]
    yield Measure("events_in_splits", len(without), len(SPLITS), ", ".join(without))
    yield Measure("follow_up_at_last_visit", counts["followed_to_last_visit"], counts["survivors"])
    yield Measure("landmarks_without_follow_up", counts["unfollowed"], counts["eligible"])
    late = counts["deaths_after_follow_up"]
    handling = {"censor": "They are censored.", "count": "They extend follow-up and count."}
    detail = handling[source.deaths_after_follow_up] if late else ""
    yield Measure("deaths_after_follow_up", late, counts["dead"], detail)
