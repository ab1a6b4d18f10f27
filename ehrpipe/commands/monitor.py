"""Watches the current model: an evaluation on later landmarks, held against limits."""

from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.worklist import find_end
from ehrpipe.evaluation.outcomes import Outcomes
from ehrpipe.registry import history
from ehrpipe.results.run import Run
from ehrpipe.results.summary import by_outcome
from ehrpipe.store.documents import read_document, write_document
from ehrpipe.store.folder import Folder, now

_UNJUDGED = "ehrpipe-monitor.json"  # since when; it is there only while the model is not judged


@dataclass(frozen=True)
class Limits:
    min_auc: float
    max_auc_drop: float  # from the model's AUC on `held_out`
    min_observed_expected: float
    max_observed_expected: float
    min_events: int  # fewer would raise alarms by chance


@dataclass(frozen=True)
class Watched:
    since: datetime  # the day after its data's last landmark, but for stray dates
    metrics: dict[str, Any]  # on `held_out`


def _landmarks(run: Run) -> pl.DataFrame:
    return run.labels().select("subject_id", time="prediction_time")


def watched(root: Path, run_id: str | None) -> Watched:
    out = Folder.open(root)
    record = history.latest_passed(out, "train", run_id)
    last = find_end(_landmarks(Run(root, history.trainer_of(out, record).id))).time
    since = datetime.combine(last + timedelta(days=1), time.min)
    return Watched(since, history.summary_of(record).metrics)


def _fewest_expected(evaluation: Run, outcome: str, days: int) -> float:
    """The sum of the risks of those who reached the horizon with no event.

    It needs no censoring weights, and so is known even where outcomes are too few for any metric.
    """
    judged = {"outcome": outcome, "split": "held_out"}
    labels = evaluation.labels().filter(**judged)
    risks = evaluation.predictions().filter(**judged)[f"risk_{days}d"].to_numpy()
    known = Outcomes(labels["duration_days"].to_numpy(), labels["event"].to_numpy(), days)
    return float(risks[known.is_event_free].sum())


def find_breaches(
    evaluation: Run, held_out: dict[str, Any], limits: Limits
) -> tuple[int, list[str]]:
    """How many horizons of the outcomes had enough events to judge, and what is out of limits."""
    judged, breaches = 0, []
    low, high = limits.min_observed_expected, limits.max_observed_expected
    now = evaluation.summary["metrics"]
    pairs = zip(by_outcome(now).items(), by_outcome(held_out).values(), strict=True)
    for (name, found), before in pairs:
        for days, figures in found.get("horizons", {}).items():
            auc, ratio = figures["auc"], figures["observed_expected"]
            place, events = f"{name} at {days} days", figures["events"]
            if events < limits.min_events or not (auc and ratio):
                # Where the feed of outcomes has stopped, there will never be enough of them.
                expected = _fewest_expected(evaluation, name, int(days))
                if expected >= limits.min_events and events < low * expected:
                    judged += 1
                    breaches.append(
                        f"{place}: {events:,} landmarks have the outcome, and at least "
                        f"{expected:,.0f} were expected. Check that outcomes are still delivered."
                    )
                continue
            judged += 1
            earlier = before["horizons"][days]["auc"]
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
    note = root / _UNJUDGED
    if is_judged:
        note.unlink(missing_ok=True)
        return 0
    if not note.exists():
        write_document(note, {"since": now()}, Folder.open(root).file_mode)
    waited = datetime.now(UTC) - datetime.fromisoformat(read_document(note)["since"])
    if len(landmarks := _landmarks(evaluation)):
        waited = max(waited, find_end(landmarks).time - landmarks["time"].sort()[0])
    return waited.days - int(min(evaluation.summary["task"]["horizons_days"]))
