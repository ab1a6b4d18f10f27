"""Watches the current model: an evaluation on later landmarks, held against limits."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import Any

from ehrpipe.results import history
from ehrpipe.results.learnt import learnt_from
from ehrpipe.store.folder import Folder


@dataclass(frozen=True)
class Limits:
    min_auc: float
    max_auc_drop: float  # from the model's AUC on `held_out`
    min_observed_expected: float
    max_observed_expected: float
    min_events: int  # fewer would raise alarms by chance


@dataclass(frozen=True)
class Watched:
    since: datetime | None  # the day after its data's last landmark
    metrics: dict[str, Any]  # on `held_out`


def watched(root: Path, run_id: str | None) -> Watched:
    out = Folder.open(root)
    record = history.latest_passed(out, "train", run_id)
    last = learnt_from(out, record).last_landmark
    since = last and datetime.combine(last + timedelta(days=1), time.min)
    return Watched(since, history.summary_of(record).metrics)


def _by_outcome(metrics: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has one outcome, at the top."""
    outcomes: dict[str, Any] = metrics.get("outcomes") or {"": metrics}
    return outcomes


def find_breaches(
    now: dict[str, Any], held_out: dict[str, Any], limits: Limits
) -> tuple[int, list[str]]:
    """How many horizons of the outcomes had enough events to judge, and what is out of limits."""
    judged, breaches = 0, []
    pairs = zip(_by_outcome(now).items(), _by_outcome(held_out).values(), strict=True)
    for (name, found), before in pairs:
        for days, figures in found.get("horizons", {}).items():
            auc, ratio = figures["auc"], figures["observed_expected"]
            if figures["events"] < limits.min_events or not (auc and ratio):
                continue
            judged, place = judged + 1, f"{name} at {days} days"
            earlier = before["horizons"][days]["auc"]
            least = max(limits.min_auc, earlier["value"] - limits.max_auc_drop if earlier else 0)
            if auc["value"] < least:
                breaches.append(f"{place}: the AUC is {auc['value']:.3f}, below {least:.3f}.")
            low, high = limits.min_observed_expected, limits.max_observed_expected
            if not low <= ratio["value"] <= high:
                breaches.append(
                    f"{place}: observed over expected is {ratio['value']:.2f}, "
                    f"outside {low:g} to {high:g}."
                )
    return judged, breaches
