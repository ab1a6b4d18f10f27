"""The first half of every command that is given a delivery: read it, check it, give the verdict."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ehrpipe.commands.recording import Recording
from ehrpipe.engine.plan import CONFIG_NAME, Plan
from ehrpipe.errors import DamagedOutputError, EhrpipeError
from ehrpipe.facts import Check
from ehrpipe.graphs import study
from ehrpipe.registry import history
from ehrpipe.results.summary import Json
from ehrpipe.results.wording import (
    describe_competing,
    describe_follow_up,
    describe_outcome,
    describe_split,
)
from ehrpipe.sources.binding import BoundTable
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record, damaged_ids
from ehrpipe.validation.checks import Measured
from ehrpipe.validation.drift import SNAPSHOT, Baseline

_MOST_FILES_LISTED = 50  # of one table
_OF_FROZEN_MODEL = "The model was trained elsewhere or earlier, and nothing was fitted here."


def _digests(table: BoundTable) -> dict[str, str]:
    """Many files stand as one: the digest of the lines that `sha256sum` prints for them."""
    if len(table.files) <= _MOST_FILES_LISTED:
        return {file.name: file.fingerprint for file in table.files}
    files = sorted(table.files, key=lambda file: file.name)
    lines = "".join(f"{file.fingerprint}  {file.name}\n" for file in files)
    name = f"{files[0].name} to {files[-1].name} ({len(files):,} files)"
    return {name: hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()}


def _stored_profile(out: Folder, address: str) -> Entry[Any] | None:
    """Drift reads only its snapshot, so damage to another of its files does no harm."""
    with suppress(DamagedOutputError):
        entry = Entry.open(out.root / "store" / address)
        if SNAPSHOT not in entry.files or not entry.damaged_files(SNAPSHOT):
            return entry
    return None


def _choose_baseline(
    out: Folder, plan: Plan, last_good: Record | None, profile: Entry[Measured] | None
) -> Baseline:
    """A delivery that is run again keeps its baseline, so that its verdict does not change."""
    accepted = plan.request.accept_drift
    if profile is None or plan.model:
        return Baseline(accepted=accepted)
    if last_good is None:
        # The record of the last good delivery may be among the damaged ones.
        others = set(out.keyed_folders("store/profile/*")) - {profile.folder}
        last, is_lost = None, bool(others and damaged_ids(out))
    else:
        last = _stored_profile(out, last_good.outputs["profile"])
        is_lost = last is None
        if last and last.files.get(SNAPSHOT) == profile.files.get(SNAPSHOT):
            accepted = accepted or bool(history.summary_of(last_good).drift_accepted)
            last = _stored_profile(out, last_good.baseline) if last_good.baseline else None
    if is_lost and not accepted:
        raise DamagedOutputError(
            f"{out.root}: what was stored of the last good delivery is missing or damaged, so "
            "drift cannot be measured. Run that delivery again, or give --accept-drift."
        )
    return Baseline(last, accepted)


def _in_words(plan: Plan, made: study.Study, found: Json, checks: Sequence[Check]) -> Json:
    """The fields of the summary that say how the cohort was followed and split."""
    if "by_outcome" not in found:
        return {}
    config, task = plan.config, plan.config.task
    shifted = any(check["name"] == "dates_not_shifted" and check["failed"] for check in checks)
    outcomes = [
        one
        | {
            "description": describe_outcome(task, one["name"]),
            "competing": describe_competing(task, one["name"]),
        }
        for one in found["by_outcome"]
    ]
    return {
        "follow_up": describe_follow_up(config.source, task, made.follow_up),
        "by_outcome": outcomes,
        "validation": _OF_FROZEN_MODEL
        if plan.model
        else describe_split(config.splits, shifted_dates=shifted),
    }


def check_delivery(
    run: Recording, plan: Plan, last_good: Record | None
) -> tuple[study.Checked, EhrpipeError | None]:
    """The error, if there is one, says why the delivery is refused."""
    executor, scratch = run.executor, run.executor.out.workspace()
    try:
        plan = plan.extracted(scratch)
        choose_baseline = partial(_choose_baseline, executor.out, plan, last_good)
        checked = study.checked(executor, plan, choose_baseline)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    made, checks, refusal = checked.study, checked.verdict.facts.checks, checked.refusal
    found = dict(checked.summary)
    found |= _in_words(plan, made, found, checks) if made else {}
    tables = plan.binding.tables.values()
    run.summary = replace(
        run.summary,
        **found,
        verdict="failed" if refusal else "passed",
        checks=checks,
        files={name: digest for table in tables for name, digest in _digests(table).items()},
        unread_files=[name for name in plan.binding.unread if Path(name).name != CONFIG_NAME],
        queries=[table.name for table in tables if table.table.query],
        partitions=plan.partitions,
        drift_accepted=checked.baseline.accepted,
    )
    return checked, refusal
