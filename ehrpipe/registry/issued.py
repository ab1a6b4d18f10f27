"""What was issued with a folder's models: keeping each delivery of scores, and reading it back."""

import errno
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.settings import OutputSettings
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
from ehrpipe.store.issues import KEY, Issue, Issues, Kind, merged, new_id
from ehrpipe.store.records import Record

logger = logging.getLogger(__name__)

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
    learnt_until: str  # the last landmark or outcome of its training data
    auc: dict[str, dict[str, Estimate | None]]  # on `held_out`, by outcome and horizon

    @classmethod
    def of(cls, out: Folder, record: Record) -> "ModelNote":
        trainer = history.trainer_of(out, record)
        auc = {
            name: {key: horizon["auc"] for key, horizon in outcome["horizons"].items()}
            for name, outcome in history.summary_of(record).metrics["outcomes"].items()
        }
        task = history.question(history.config_of(trainer).task)
        return cls(task, learnt_until(out, trainer).isoformat(), auc)


def model_name(model: Scorer) -> str:
    """As in the scores' column `model`."""
    return f"{model.about['run']}-{model.address[-8:]}"


def _note_path(issues: Issues, model: str) -> Path:
    return issues.root / f"model-{model}.json"


def model_note(issues: Issues, model: str) -> ModelNote | None:
    try:
        return ModelNote(**read_sealed(_note_path(issues, model)))
    except DamagedOutputError:
        return None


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
    last = rows["prediction_time"].max()
    as_of = summary.as_of or (str(last).replace(" ", "T") if last else None)
    digest = digest_of(sorted(summary.files.items())) if summary.files else None
    kept = rows
    if scored is not None:
        kept = pl.concat([rows, scored.join(rows, KEY, "anti")], how="diagonal_relaxed")
    issues = Issues.of_task(out, record.task)
    try:
        with issues.locked():
            if model_note(issues, name) is None:
                with suppress(DamagedOutputError, FileNotFoundError):  # a copy may lack the labels
                    note = sealed(asdict(ModelNote.of(out, record)))
                    write_document(_note_path(issues, name), note, out.file_mode)
            issue = Issue(new_id(), record.task, kind, name, as_of, digest, len(rows), to, who())
            issues.add(issue, kept.drop("embedding", "model", strict=False))
            if output.keep_issued_days:
                issues.remove_older(output.keep_issued_days)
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
    found = [own.describe(issue_id) for own in _of_tasks(root, task) for issue_id in own.ids()]
    rows = [asdict(issue) | {"issue": issue.id, "issued": issue.issued} for issue in found]
    as_of = pl.col("as_of").str.to_datetime("%FT%T%.f", time_unit="us")
    return pl.DataFrame(rows, _LISTING).with_columns(as_of).sort("issue")


def _as_delivered(issue: Issue, rows: pl.DataFrame) -> pl.DataFrame:
    order = ["rank"] if issue.kind == "worklist" else []
    return rows.sort(*order, *KEY, nulls_last=True).with_columns(
        model=pl.lit(issue.model), issue=pl.lit(issue.id)
    )


def read_issued(
    root: Path, issue_id: str | None = None, subject: str | None = None, task: str | None = None
) -> pl.DataFrame:
    """The rows of one issue, or a subject's rows in every issue, or else the newest issue."""
    found = {one: own for own in _of_tasks(root, task) for one in own.ids()}
    if issue_id not in (None, *found) or not found:
        problem = "no such issue" if issue_id else "no issued scores"
        raise UsageError(f"{root} has {problem}. `ehrpipe.issued` lists those that it has.")
    if subject is None:
        issue_id = issue_id or max(found)
        issue = found[issue_id].describe(issue_id)
        return _as_delivered(issue, found[issue_id].rows(issue))
    chains: dict[str | None, list[pl.DataFrame]] = {None: []}
    parts = []
    for one, own in sorted(found.items()):
        issue = own.describe(one)
        if issue.base not in chains:
            own.chain(issue)  # names the file that is missing
        chains[one] = [*chains[issue.base], own.stored(one).filter(subject_id=subject.strip())]
        if issue_id in (None, one):
            parts.append(_as_delivered(issue, merged(chains[one])))
    return pl.concat(parts, how="diagonal_relaxed")
