"""`export-study`: a run's tables, figures and checklist, as the files that a manuscript needs."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from ehrpipe.errors import UsageError
from ehrpipe.evaluation.calibration_fit import Curve, smooth_calibration
from ehrpipe.evaluation.intervals import Sample
from ehrpipe.registry import history
from ehrpipe.report.manuscript.study_files import Study, manuscript
from ehrpipe.results.characteristics import characteristics
from ehrpipe.results.linear_model import coefficients
from ehrpipe.results.run import find_run
from ehrpipe.results.stored_run import StoredRun
from ehrpipe.store.documents import write_text
from ehrpipe.store.folder import Folder, hidden_folder
from ehrpipe.store.publish import Written, publish
from ehrpipe.store.records import Record

logger = logging.getLogger(__name__)

_WRITTEN = ".ehrpipe-study.json"  # each file that an export wrote, with its digests


def _has_metrics(record: Record) -> bool:
    return record.passed and record.has("predict") and bool(record.summary.get("metrics"))


def _curves(run: StoredRun, fewest: int) -> Iterator[tuple[tuple[str, float], Curve]]:
    """On the landmarks of the run's metrics, with the clusters of its intervals."""
    task, risks = run.config.task, run.risks()
    for number, outcome in enumerate(task.outcome_names):
        rows = run.is_judged() & run.landmarks.at_risk(number)
        own, horizons = run.landmarks[rows], run.summary.metrics["outcomes"][outcome]["horizons"]
        for days in (each["days"] for each in horizons.values() if not each["note"]):
            risk = risks[rows, number, task.all_horizons.index(days)]
            sample = Sample(own.outcomes(number, days), own.person)
            yield (outcome, days), smooth_calibration(risk, sample, fewest)


def _linear_model(run: StoredRun, limit: int) -> dict[str, pl.DataFrame]:
    """Whole or not at all, since a formula with terms left out would give wrong risks."""
    try:
        model = coefficients(run)
    except UsageError:  # it has no linear member
        return {}
    rare = run.vocabulary.count_rare(limit)
    if limit > 1 and (rare is None or rare["codes"] or rare["traits"]):
        logger.warning(
            "warning: the coefficients are left out, since they may name codes of fewer than %d "
            "subjects. To get them, run again with vocabulary.min_subjects=%d.",
            *(limit, limit),
        )
        return {}
    return {"coefficients": model.terms, "baseline_hazard": model.baseline}


def _earlier_export(to: Path) -> Written:
    if not (to / _WRITTEN).exists():
        return {}
    with suppress(OSError, ValueError, AttributeError):
        listed = json.loads((to / _WRITTEN).read_bytes())
        present = (path.relative_to(to).as_posix() for path in (*to.glob("*"), *to.glob("*/*")))
        return {name: list(listed[name]) for name in sorted(listed.keys() & present)}
    raise UsageError(f"{to / _WRITTEN}: is not as ehrpipe wrote it. Give a new folder with --to.")


def export_study(
    root: Path, to: Path, run_id: str | None, task: str | None, min_count: int | None
) -> list[Path]:
    out, to = Folder.open(root), to.resolve()
    if min_count is not None and min_count < 1:
        raise UsageError("--min-count: must be at least 1.")
    if to.exists() and not to.is_dir():
        raise UsageError(f"--to {to}: is a file. Give a folder.")
    record = find_run(out, run_id, task, _has_metrics)
    if not (record and _has_metrics(record)):
        where = f"Run {run_id} in {out.root}" if run_id else out.root
        raise UsageError(f"{where} has no measured model. Run `ehrpipe train` first.")
    if not run_id and (warning := history.staleness(out, record)):
        logger.warning("%s", warning)
    run = StoredRun(out, record)
    limit = max(run.summary.min_count, min_count or 1)
    summary, curves = replace(run.summary, min_count=limit), dict(_curves(run, limit))
    files = manuscript(Study(summary, characteristics(run), curves, _linear_model(run, limit)))
    target = Folder(to, out.shared)

    def note(written: Written) -> None:
        write_text(to / _WRITTEN, json.dumps(written, indent=1), target.file_mode)

    with hidden_folder(to, "export-study", shared=out.shared):  # two exports take turns
        Folder(to.parent, out.shared).subfolder(to.name)
        publish(target, files, _earlier_export(to), note, as_a_set=True)
    return [to / name for name in files]
