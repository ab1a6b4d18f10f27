"""Watches the current model: an evaluation on later landmarks, held against limits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Annotated

import polars as pl

from ehrpipe.cohort.worklist import find_end
from ehrpipe.commands import evaluate
from ehrpipe.durations import as_timedelta, in_words, risk_column
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Planned, early_settings
from ehrpipe.engine.request import EvaluateRequest, Option, first_instant
from ehrpipe.errors import DataError
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.facts import Metrics
from ehrpipe.registry import history
from ehrpipe.results.run import Run
from ehrpipe.results.summary import Summary
from ehrpipe.store.documents import read_document, write_document
from ehrpipe.store.folder import REPORT, Folder, now, task_folder

logger = logging.getLogger(__name__)

_UNJUDGED = "ehrpipe-monitor.json"  # since when; it is there only while the model is not judged
# Soon after a training there may be no later landmark or outcome yet, and that is no fault.
_TOO_EARLY = "validation.thresholds={cohort_not_empty: {fail: 1}, outcome_found: {fail: 1}}"


@dataclass(frozen=True, kw_only=True)
class MonitorRequest(EvaluateRequest):
    from_date: Annotated[
        datetime | None, Option("Default: after its training data.", read=first_instant)
    ] = None


@dataclass(frozen=True)
class Limits:
    min_auc: Annotated[float, Option("The lowest AUC that is accepted.")] = 0.5
    max_auc_drop: Annotated[float, Option("From its AUC on held_out.")] = 0.05
    min_observed_expected: Annotated[float, Option("Lower limit of the ratio.")] = 0.75
    max_observed_expected: Annotated[float, Option("Upper limit of the ratio.")] = 1.33
    # Fewer would raise alarms by chance.
    min_events: Annotated[int, Option("Observed or expected, to judge by.")] = 50
    max_unjudged_days: Annotated[int, Option("Beyond the shortest horizon.")] = 90


@dataclass(frozen=True)
class Watched:
    from_date: datetime  # the day after its data's last landmark, but for stray dates
    metrics: Metrics  # on `held_out`


def _landmarks(run: Run) -> pl.DataFrame:
    return run.labels().select("subject_id", time="prediction_time")


def watched(root: Path, run_id: str | None, task: str | None = None) -> Watched:
    out = Folder.open(root)
    record = history.latest_passed(out, "train", run_id, task)
    last = find_end(_landmarks(Run(root, history.trainer_of(out, record).id))).time
    from_date = datetime.combine(last + timedelta(days=1), time.min)
    return Watched(from_date, history.summary_of(record).metrics)


def _fewest_expected(evaluation: Run, outcome: str, days: float, *, in_episodes: bool) -> float:
    """The sum of the risks of those who reached the horizon with no event.

    It needs no censoring weights, and so is known even where outcomes are too few for any metric.
    `in_episodes` counts a risk only up to the next landmark, so that no time counts twice.
    """
    judged = {"outcome": outcome, "split": "held_out"}
    labels = evaluation.labels().filter(**judged)
    risks = evaluation.predictions().filter(**judged)[risk_column(days)].to_numpy()
    known = Outcomes(labels["duration_days"].to_numpy(), labels["event"].to_numpy(), days)
    if in_episodes:
        gap = pl.col("prediction_time").diff(-1).over("subject_id").abs() / as_timedelta(days)
        risks = risks * labels.select(gap.clip(0, 1).fill_null(1)).to_series().to_numpy()
    return float(risks[known.is_event_free].sum())


def find_breaches(evaluation: Run, held_out: Metrics, limits: Limits) -> tuple[int, list[str]]:
    """How many horizons of the outcomes had enough events to judge, and what is out of limits."""
    judged, breaches = 0, []
    low, high = limits.min_observed_expected, limits.max_observed_expected
    now = evaluation.summary["metrics"]
    pairs = zip(now["outcomes"].items(), held_out["outcomes"].values(), strict=True)
    for (name, found), before in pairs:
        for key, figures in found["horizons"].items():
            days = figures["days"]
            auc, ratio = figures["auc"], figures["observed_expected"]
            place, in_episodes = f"{name} at {in_words(days)}", "episodes" in figures
            events = figures.get("episodes", figures["events"])
            if events < limits.min_events or not (auc and ratio):
                # Where the feed of outcomes has stopped, there will never be enough of them.
                expected = _fewest_expected(evaluation, name, days, in_episodes=in_episodes)
                if expected >= limits.min_events and events < low * expected:
                    judged += 1
                    seen = "episodes occurred" if in_episodes else "landmarks have the outcome"
                    breaches.append(
                        f"{place}: {events:,} {seen}, and at least "
                        f"{expected:,.0f} were expected. Check that outcomes are still delivered."
                    )
                continue
            judged += 1
            earlier = before["horizons"][key]["auc"]
            least = max(limits.min_auc, earlier["value"] - limits.max_auc_drop if earlier else 0)
            if auc["value"] < least:
                breaches.append(f"{place}: the AUC is {auc['value']:.3f}, below {least:.3f}.")
            if not low <= ratio["value"] <= high:
                breaches.append(
                    f"{place}: observed over expected is {ratio['value']:.2f}, "
                    f"outside {low:g} to {high:g}."
                )
    return judged, breaches


def days_overdue(root: Path, evaluation: Run, *, is_judged: bool) -> int:
    """For how long the model has gone unjudged, beyond the shortest horizon.

    The clock tells of a delivery that stands still, and the landmarks of a first look that is late.
    """
    note = root / task_folder(evaluation.summary["task"]["name"]) / _UNJUDGED
    if is_judged:
        note.unlink(missing_ok=True)
        return 0
    if not note.exists():
        write_document(note, {"since": now()}, Folder.open(root).file_mode)
    waited = datetime.now(UTC) - datetime.fromisoformat(read_document(note)["since"])
    if len(landmarks := _landmarks(evaluation)):
        waited = max(waited, find_end(landmarks).time - landmarks["time"].sort()[0])
    return waited.days - int(min(evaluation.summary["task"]["horizons_days"]))


def _judge(out: Path, evaluation: Run, trained: Watched, limits: Limits) -> None:
    judged, breaches = find_breaches(evaluation, trained.metrics, limits)
    if (days := days_overdue(out, evaluation, is_judged=bool(judged))) > limits.max_unjudged_days:
        raise DataError(
            f"The model has not been judged for {days:,} days beyond its shortest horizon, as "
            f"it has fewer than {limits.min_events} outcomes since its training. Check that the "
            "delivery is refreshed and holds outcomes. Otherwise retrain less often, lower "
            "min_events or raise max_unjudged_days."
        )
    if breaches:
        remedy = f"Retrain or recalibrate it. Report: {out / REPORT}"
        raise DataError("\n".join(["The model is outside its limits.", *breaches, remedy]))
    if not judged:
        logger.warning(
            "Fewer than %d outcomes so far, so the model was not judged.", limits.min_events
        )


@contextmanager
def planned(request: MonitorRequest, limits: Limits) -> Iterator[Planned[Summary]]:
    trained = watched(request.model, early_settings(request)[1], request.task)
    from_date, overrides = request.from_date or trained.from_date, (_TOO_EARLY, *request.overrides)
    with evaluate.planned(replace(request, from_date=from_date, overrides=overrides)) as evaluating:

        def run(runner: Runner) -> Summary:
            summary = evaluating.run(runner)
            _judge(request.out, Run(request.out, summary.run), trained, limits)
            return summary

        yield Planned(evaluating.plan, run)
