"""Run records, the log of promotions, and the marks of ehrpipe's own files, in formats 1 and 2."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ehrpipe.store.upgrade.old_summaries import upgraded_summary

Json = dict[str, Any]

UNFROZEN_MODEL = "train"  # format 1 has no `freeze`, and this entry is its model
_NOW_EVALUATE = ("decisions", "periods")  # stages whose results the summary holds
_FORMAT_1_DECISION = {"action": "promoted", "reason": "Every new model was used at that time."}
_EXPORTED = re.compile(
    r"data/(train|tuning|held_out)/\d+\.parquet"
    r"|metadata/((codes|subject_splits|subject_ids)\.parquet|(dataset|task)\.json)"
)


def _is_of_format_3(summary: Json) -> bool:
    return bool(summary["format_version"] >= 3)


def upgraded_record(record: Json) -> Json:
    summary, scoring = record["summary"], record["config"]["scoring"]
    if _is_of_format_3(summary):
        return record
    if summary["format_version"] == 2 and scoring["promotion"] == "always":
        scoring["promotion"] = "unless_worse"  # it was the default, so nobody need have chosen it
    outputs = {label: at for label, at in record["outputs"].items() if label not in _NOW_EVALUATE}
    return record | {"summary": upgraded_summary(summary), "outputs": outputs}


def decision_of(summary: Json) -> Json:
    """As the log of that time would have it. Format 1 had no log, and decided nothing."""
    decision: Json = summary["model"].get("promotion") or _FORMAT_1_DECISION
    return decision | {"task": summary["task"]["name"]} if _is_of_format_3(summary) else decision


def with_tasks(events: Sequence[Json], tasks: Mapping[str, str], otherwise: str) -> list[Json]:
    """An older folder had one current model, and so has one task: the task of that model.

    `tasks` has that of each run whose model is stored. A model for any other counts as replaced.
    """
    promoted: list[str] = []
    for event in events:
        if "task" not in event and event["run"] in tasks:
            promoted = [run for run in promoted if run != event["run"]]
            if event["action"] == "promoted":
                promoted.append(event["run"])
    only_task = tasks[promoted[-1]] if promoted else otherwise

    def upgraded(event: Json) -> Json:
        task = tasks.get(event["run"], only_task)
        is_replaced = task != only_task and event["action"] == "promoted"
        return event | {"task": task, "action": "replaced" if is_replaced else event["action"]}

    return [event if "task" in event else upgraded(event) for event in events]


def task_names(summaries: Sequence[Json], in_use: Collection[str]) -> set[str]:
    """Newest first. Older runs give one task: that of their model in use, or else the latest."""
    names = {summary["task"]["name"] for summary in summaries if _is_of_format_3(summary)}
    older = [summary["task"]["name"] for summary in summaries if not _is_of_format_3(summary)]
    return names | set([name for name in older if name in in_use][:1] or older[:1])


def upgraded_copies(files: Json) -> dict[str, list[str]]:
    """Each had one digest, or none while it was being written."""
    return {name: [one] if isinstance(one, str) else one or [] for name, one in files.items()}


def exported_files(folder: Path) -> list[str]:
    """A MEDS export of format 1 kept no list of its files, but they follow from its task."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((folder / "metadata/dataset.json").read_bytes())["etl_name"] == "ehrpipe":
            horizons = json.loads((folder / "metadata/task.json").read_bytes())["horizons_days"]
            labels = {f"labels/{days}d.parquet" for days in horizons}
            names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
            return [name for name in names if name in labels or _EXPORTED.fullmatch(name)]
    return []


def holds_scores(path: Path) -> bool:
    """The summary of format 1 has no digest of its scores, so they are told by their columns."""
    with suppress(OSError, pa.ArrowException), path.open("rb") as file:
        if path.suffix.lower() == ".csv":
            header = file.read(100).decode(errors="replace")
        else:
            header = ",".join(pq.read_schema(file).names)
        return header.startswith("subject_id,prediction_time,risk_")
    return False
