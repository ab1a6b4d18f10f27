"""`monitor`: the risks that were issued, held against the outcomes of a later delivery.

An evaluation of the current model reads, checks and labels that delivery. Its own risks stand in
for as long as too few were issued.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.worklist import find_end
from ehrpipe.commands import evaluate
from ehrpipe.config.mapping import FollowUp
from ehrpipe.durations import as_timedelta
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan, Planned
from ehrpipe.engine.request import Limits, MonitorRequest
from ehrpipe.engine.scoring_plan import early_settings
from ehrpipe.errors import DamagedOutputError, DataError
from ehrpipe.evaluation.monitoring import Monitored, Watched, watch
from ehrpipe.registry import history
from ehrpipe.registry.issued import ModelNote, by_horizon, first_risks, model_name
from ehrpipe.registry.unseen import end_of_labels
from ehrpipe.report.monitor_page import render_monitor
from ehrpipe.results.run import Run
from ehrpipe.results.summary import Summary
from ehrpipe.store.documents import read_document, write_document, write_text
from ehrpipe.store.folder import Folder, now, task_folder
from ehrpipe.store.issue_rows import KEY
from ehrpipe.store.issues import Issues
from ehrpipe.store.publish import refuse_files_of_others

logger = logging.getLogger(__name__)

_REPORT, _FINDINGS = "monitor.html", "ehrpipe-monitor.json"
_TIME = pl.col("prediction_time")
# Soon after a training there may be no later landmark or outcome yet, and that is no fault.
_TOO_EARLY = "validation.thresholds={cohort_not_empty: {fail: 1}, outcome_found: {fail: 1}}"


@dataclass(frozen=True)
class Look:
    evaluation: Summary
    found: Monitored
    report: Path

    def to_dict(self) -> dict[str, Any]:
        """The evaluation's summary, with the findings under `monitor`."""
        return self.evaluation.to_dict() | {"monitor": _as_json(self.found)}

    def lines(self) -> list[str]:
        return [self.found.headline, f"Report: {self.report}"]


def _as_json(found: Monitored) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(found), default=str)), failure=found.failure)


def day_after_training(root: Path, trainer: str) -> datetime:
    """After its data's last landmark, but for stray dates."""
    last = find_end(Run(root, trainer).labels().select("subject_id", time=_TIME)).time
    return datetime.combine(last + timedelta(days=1), time.min)


def data_end(labels: pl.DataFrame, ends: FollowUp, delay_days: int) -> datetime | None:
    """A rule such as `days_after_landmark` follows the newest landmarks into the future."""
    if labels.is_empty():
        return None
    end = end_of_labels(labels)
    stated = ends.at if ends.rule == "date" else ends.until
    if stated and date.fromisoformat(stated) <= date.today():
        end = datetime.combine(date.fromisoformat(stated), time.max)
    followed = _TIME + pl.duration(seconds=(pl.col("duration_days") * 86_400).round())
    if last := labels.filter(pl.col("duration_days") > 0).select(followed.max()).item():
        end = min(end, last)
    return end - timedelta(days=delay_days)


def _judged_until(watched: list[Watched]) -> datetime | None:
    return max((one.judged_until for one in watched if one.judged_until), default=None)


def _since(folder: Path, judged_until: datetime | None) -> str:
    """When the monitor last had something new to judge, or else first looked."""
    with suppress(DamagedOutputError):
        last = read_document(folder / _FINDINGS)
        if judged_until is None or str(judged_until) == last.get("judged_until"):
            return str(last["since"])
    return now()


def _models(rows: pl.DataFrame) -> list[tuple[str, date, date, int]]:
    day, landmarks = _TIME.dt.date(), rows.unique(["model", "subject_id", "prediction_time"])
    counted = landmarks.group_by("model").agg(first=day.min(), last=day.max(), landmarks=pl.len())
    return counted.sort("first", "model").rows()


def _look(
    out: Path, plan: Plan, summary: Summary, issued: pl.DataFrame, own: pl.DataFrame, limits: Limits
) -> Look:
    """`own` are the current model's risks."""
    labels = Run(out, summary.run).labels().select(*KEY, "duration_days", "event", "split")
    end = data_end(labels, plan.config.source.follow_up_ends, limits.outcome_delay_days)
    shortest = as_timedelta(min(plan.config.task.all_horizons))

    def judged(risks: pl.DataFrame) -> tuple[pl.DataFrame, list[Watched], timedelta]:
        """With how long the oldest landmark has waited that is newer than all that were judged."""
        rows = risks.join(labels, KEY)
        watched = watch(rows, end, limits) if end else []
        waiting = labels.filter((_judged_until(watched) or datetime.min) < _TIME, split="held_out")
        oldest = waiting.select(_TIME.min()).item()
        return rows, watched, end - oldest if end and oldest else timedelta()

    rows, watched, unjudged = judged(issued)
    is_of_issued = True
    if not _judged_until(watched) or (unjudged - shortest).days > limits.max_unjudged_days:
        instead = judged(own)
        if _judged_until(instead[1]) or rows.is_empty():
            (rows, watched, unjudged), is_of_issued = instead, False

    folder, until = out / task_folder(summary.task["name"]), _judged_until(watched)
    since = _since(folder, until)
    # The clock tells of a delivery that stands still, and the landmarks of a late first look.
    waited = max(unjudged, datetime.now(UTC) - datetime.fromisoformat(since))
    lacking = issued.join(labels, KEY, "anti").n_unique(["subject_id", "prediction_time"])
    found = Monitored(
        task=summary.task["name"],
        run=summary.run,
        at=now(),
        limits=limits,
        data_end=end,
        is_of_issued=is_of_issued,
        not_delivered=lacking,
        models=_models(rows),
        watched=watched,
        overdue_days=max((waited - shortest).days, 0),
    )
    ours = {_REPORT: None} if (folder / _FINDINGS).exists() else {}
    refuse_files_of_others(folder, [_REPORT], ours)
    state = {"since": since, "judged_until": until and str(until)}
    mode = Folder.open(out).file_mode
    write_document(folder / _FINDINGS, state | _as_json(found), mode)
    write_text(folder / _REPORT, render_monitor(found, summary.min_count), mode)
    return Look(summary, found, folder / _REPORT)


@contextmanager
def planned(request: MonitorRequest, limits: Limits) -> Iterator[Planned[Look]]:
    home = Folder.open(request.model)
    record = history.latest_passed(home, "train", early_settings(request)[1], request.task)
    note = ModelNote.of(home, record)
    start = request.from_date or day_after_training(home.root, history.trainer_of(home, record).id)
    issued = first_risks(Issues.of_task(home, record.task), note)
    issued = issued.filter(start <= _TIME) if request.from_date else issued
    earliest = min(start, issued.select(_TIME.min().dt.truncate("1d")).item() or start)
    overrides = (_TOO_EARLY, *request.overrides)
    with evaluate.planned(replace(request, from_date=earliest, overrides=overrides)) as evaluating:

        def run(runner: Runner) -> Look:
            summary, plan = evaluating.run(runner), evaluating.plan
            new = Run(request.out, summary.run).predictions()
            new = new.filter(start <= _TIME, split="held_out")
            own = pl.concat(by_horizon(new, model_name(plan.scorer), note))
            look = _look(request.out, plan, summary, issued, own, limits)
            if look.found.failure:
                raise DataError("\n".join([*look.found.failure, f"Report: {look.report}"]))
            if not look.found.is_judged:
                logger.warning("%s", look.found.headline)
            return look

        yield Planned(evaluating.plan, run)
