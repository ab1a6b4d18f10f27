"""What was issued with a folder's models: keeping each delivery of scores, and reading it back."""

import errno
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from ehrpipe.cohort.worklist import find_end
from ehrpipe.config.convert import from_tree
from ehrpipe.config.settings import OutputSettings
from ehrpipe.config.task import Task
from ehrpipe.durations import as_timedelta, horizon_key, parse_days
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.facts import Estimate
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.registry.promotions import who
from ehrpipe.registry.unseen import learnt_until
from ehrpipe.results.summary import Summary
from ehrpipe.store.documents import write_document
from ehrpipe.store.entries import digest_of, read_sealed, sealed
from ehrpipe.store.folder import Folder
from ehrpipe.store.issue_rows import (
    GONE,
    KEY,
    add_issue,
    merged,
    of_subjects,
    remove_older,
    whole_rows,
)
from ehrpipe.store.issues import Issue, Issues, Kind, new_id
from ehrpipe.store.records import Record

logger = logging.getLogger(__name__)

# Who is listed, or asked for, depends on what has happened since the landmark. Until this share of
# the horizon has passed, that bends the figures little.
_FRESH_SHARE = 0.1
_CHOSEN = "ehrpipe_chosen"
_FIRST_RISKS: dict[str, Any] = {
    **dict(zip(KEY, (pl.String, pl.Datetime("us"), pl.String), strict=True)),
    **dict.fromkeys(("days", "risk", "held_out_auc"), pl.Float64),
    "model": pl.String,
}
_LISTING: dict[str, Any] = {
    "issue": pl.String,
    "issued": pl.Datetime("us", "UTC"),
    **dict.fromkeys(("task", "kind", "model", "as_of", "data_digest"), pl.String),
    "rows": pl.Int64,
    "to": pl.String,
    "by": pl.String,
}


@dataclass(frozen=True)
class ModelNote:
    """What the monitor must know of a model, long after `clean` has removed it."""

    task: dict[str, Any]  # as it was defined
    learnt_until: str  # the last landmark or outcome that it learnt from
    auc: dict[str, dict[str, Estimate | None]]  # on `held_out`, by outcome and horizon

    @classmethod
    def of(cls, out: Folder, record: Record) -> "ModelNote":
        trainer = history.trainer_of(out, record)
        auc = {
            name: {key: horizon["auc"] for key, horizon in outcome["horizons"].items()}
            for name, outcome in history.summary_of(record).metrics["outcomes"].items()
        }
        return cls(trainer.config["task"], learnt_until(out, trainer).isoformat(), auc)

    @classmethod
    def load(cls, issues: Issues, model: str) -> "ModelNote | None":
        try:
            return cls(**read_sealed(issues.note_path(model)))
        except DamagedOutputError:
            return None

    def save(self, issues: Issues, model: str) -> None:
        write_document(issues.note_path(model), sealed(asdict(self)), issues.out.file_mode)

    @property
    def question(self) -> dict[str, Any]:
        """A risk means the same, whichever other horizons its model had."""

        def timeless(tree: Any) -> Any:
            if not isinstance(tree, dict):
                return tree
            return {key: timeless(part) for key, part in tree.items() if key != "horizons_days"}

        task = from_tree(Task, self.task, lambda _: "an issued model's task")
        return dict(timeless(history.question(task)))


def model_name(model: Scorer) -> str:
    """As in the scores' column `model`."""
    return f"{model.about['run']}-{model.address[-8:]}"


def _last_landmark(rows: pl.DataFrame, kind: Kind) -> str | None:
    """But for mistyped dates, which one subject's rows cannot show."""
    if rows.is_empty():
        return None
    times = rows.select("subject_id", time="prediction_time")
    last: datetime = max(times["time"]) if kind == "subject" else find_end(times).time
    return last.isoformat()


def keep_issued(
    model: Scorer,
    summary: Summary,
    output: OutputSettings,
    rows: pl.DataFrame,
    kind: Kind,
    *,
    scored: pl.DataFrame | None = None,
    to: str | None = None,
) -> None:
    """Call it just before `rows` are delivered. `scored` has the risks that a list leaves out.

    A zip has no folder to keep them in, and a folder that cannot be written gets a warning.
    """
    if not (model.origin and output.keep_issued):
        return
    (out, record), name = model.origin, model_name(model)
    as_of = summary.as_of or _last_landmark(rows, kind)
    digest = digest_of(sorted(summary.files.items())) if summary.files else None
    kept = rows
    if scored is not None:
        kept = pl.concat([rows, scored.join(rows, KEY, "anti")], how="diagonal_relaxed")
    issues = Issues.of_task(out, record.task)
    try:
        with issues.locked():
            if ModelNote.load(issues, name) is None:
                with suppress(DamagedOutputError, FileNotFoundError):  # a copy may lack the labels
                    ModelNote.of(out, record).save(issues, name)
            about = record.task, kind, name, as_of, digest, len(rows), to, who()
            issue = Issue(new_id(kind), *about)
            add_issue(issues, issue, kept.drop("embedding", "model", strict=False))
            if output.keep_issued_days:
                remove_older(issues, output.keep_issued_days)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        logger.warning(
            "warning: %s cannot be written, so it keeps no record of these scores. "
            "output.keep_issued=false says that this is meant.",
            out.root,
        )


def _of_tasks(root: Path, task: str | None) -> list[Issues]:
    out = Folder.open(root)
    name = history.named_task(out, task)
    return [Issues.of_task(out, name)] if name else Issues.of_all_tasks(out)


def list_issued(root: Path, task: str | None = None) -> pl.DataFrame:
    found = [issue for own in _of_tasks(root, task) for issue, _ in own.each([])]
    rows = [asdict(issue) | {"issue": issue.id, "issued": issue.issued} for issue in found]
    as_of = pl.col("as_of").str.to_datetime("%FT%T%.f", time_unit="us")
    return pl.DataFrame(rows, _LISTING).with_columns(as_of).sort("issue")


def _as_delivered(issue: Issue, rows: pl.DataFrame) -> pl.DataFrame:
    order = ["rank"] if issue.kind == "worklist" else []
    return (
        rows.drop(GONE)
        .sort(*order, *KEY, nulls_last=True)
        .with_columns(model=pl.lit(issue.model), issue=pl.lit(issue.id))
    )


def read_issued(
    root: Path, issue_id: str | None = None, subject: str | None = None, task: str | None = None
) -> pl.DataFrame:
    """The rows of one issue, or a subject's rows in every issue, or else the newest issue."""
    tasks = _of_tasks(root, task)
    found = {one: own for own in tasks for one in own.ids()}
    if issue_id not in (None, *found) or not found:
        problem = "no such issue" if issue_id else "no issued scores"
        raise UsageError(f"{root} has {problem}. `ehrpipe.issued` lists those that it has.")
    if issue_id or subject is None:
        issue_id = issue_id or max(found)
        issue = found[issue_id].describe(issue_id)
        rows = _as_delivered(issue, whole_rows(found[issue_id], issue))
        return rows if subject is None else rows.filter(subject_id=subject.strip())
    chains = (chain for own in tasks for chain in of_subjects(own, [subject.strip()]))
    parts = [_as_delivered(issue, merged(chain)) for issue, chain in chains]
    if not parts:
        return read_issued(root, max(found), subject, task)  # for its columns
    return pl.concat(parts, how="diagonal_relaxed").sort("issue", maintain_order=True)


def by_horizon(rows: pl.DataFrame, model: str, note: ModelNote) -> Iterator[pl.DataFrame]:
    """As the monitor takes them. `held_out_auc` is the lower end of that AUC's interval."""
    for column in rows.select(r"^risk_\d+(d|h|min)$").columns:
        days = parse_days(column.removeprefix("risk_"))
        aucs = {name: own.get(horizon_key(days)) for name, own in note.auc.items()}
        lows = {name: auc["low"] for name, auc in aucs.items() if auc}
        yield rows.drop_nulls(column).select(
            *KEY,
            pl.col(f"^{_CHOSEN}$"),
            days=pl.lit(days, pl.Float64),
            risk=column,
            held_out_auc=pl.col("outcome").replace_strict(
                lows, default=None, return_dtype=pl.Float64
            ),
            model=pl.lit(model),
        )


def _chosen_at(issue: Issue) -> datetime | None:
    """When its landmarks were picked from the others. None if it has them all."""
    if issue.kind == "subject":  # one subject's records do not tell how far the data has come
        return issue.issued.astimezone().replace(tzinfo=None)
    return datetime.fromisoformat(issue.as_of) if issue.as_of and issue.kind != "scores" else None


def _together(stored: list[tuple[Issue, pa.Table]]) -> pl.DataFrame:
    """In Arrow, since a frame for each of a day's requests would take ten times as long."""
    tables = []
    for issue, table in stored:
        names = [name for name in table.column_names if name.startswith("risk_")]
        chosen = pa.repeat(pa.scalar(_chosen_at(issue), pa.timestamp("us")), len(table))
        tables.append(table.select([*KEY, GONE, *names]).append_column(_CHOSEN, chosen))
    return pl.DataFrame(pa.concat_tables(tables, promote_options="permissive").combine_chunks())


def first_risks(issues: Issues, current: ModelNote) -> pl.DataFrame:
    """For each landmark, outcome and horizon, the first risk that was issued and is a fair test.

    It is none if its model's training data reached that landmark, or if the task was then another.
    """

    @cache
    def note_of(model: str) -> ModelNote | None:
        if (note := ModelNote.load(issues, model)) is None:
            logger.warning(
                "warning: %s is missing or damaged, so that model's risks are not judged. "
                "Restore it from a backup.",
                issues.note_path(model),
            )
        return note if note and note.question == current.question else None

    age_days = (pl.col(_CHOSEN) - pl.col("prediction_time")) / as_timedelta(1)
    is_fresh = (age_days <= _FRESH_SHARE * pl.col("days")).fill_null(True)
    found = [pl.DataFrame(schema=_FIRST_RISKS)]
    by_day = groupby(issues.each(), lambda stored: (stored[0].issued.date(), stored[0].model))
    for (_, model), stored in by_day:
        if note := note_of(model):
            is_later = pl.col("prediction_time") > datetime.fromisoformat(note.learnt_until)
            rows = _together(list(stored)).filter(is_later, ~pl.col(GONE))
            found += (own.filter(is_fresh).drop(_CHOSEN) for own in by_horizon(rows, model, note))
    return pl.concat(found).unique([*KEY, "days"], keep="first", maintain_order=True)
