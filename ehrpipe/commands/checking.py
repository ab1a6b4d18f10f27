"""The first half of every command that is given a delivery: read it, check it, give the verdict."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path

from ehrpipe.commands.recording import Recording
from ehrpipe.engine.plan import CONFIG_NAME, Plan
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.graphs import dataset
from ehrpipe.results.wording import describe_checks
from ehrpipe.sources.binding import BoundTable
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.store.records import Record
from ehrpipe.validation import gx_host
from ehrpipe.validation.checks import REFUSING

_MOST_FILES_LISTED = 50  # of one table


def _digests(table: BoundTable) -> dict[str, str]:
    """Many files stand as one: the digest of the lines that `sha256sum` prints for them."""
    if len(table.files) <= _MOST_FILES_LISTED:
        return {file.name: file.fingerprint for file in table.files}
    files = sorted(table.files, key=lambda file: file.name)
    lines = "".join(f"{file.fingerprint}  {file.name}\n" for file in files)
    name = f"{files[0].name} to {files[-1].name} ({len(files):,} files)"
    return {name: hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()}


def _refusal(checked: dataset.Validation) -> EhrpipeError | None:
    if problems := [problem.error for problem in checked.reading.binding.problems]:
        kind = UsageError if any(isinstance(p, UsageError) for p in problems) else DataError
        return kind("\n".join(dict.fromkeys(map(str, problems))))
    if refusing := [c for c in checked.verdict.facts.checks if c["status"] in REFUSING]:
        return DataError("\n".join(["The data failed validation.", *describe_checks(refusing)]))
    if checked.outputs is None:
        return DataError("The subjects or visits table is empty. Export it again.")
    return None


def check_delivery(
    run: Recording, plan: Plan, last_good: Record | None
) -> tuple[dataset.Validation, EhrpipeError | None]:
    """The error, if there is one, says why the delivery is refused."""
    scratch = run.executor.out.workspace()
    try:
        plan = replace(plan, binding=with_extracts(plan.binding, scratch))
        checked = dataset.validation(run.executor, plan, last_good)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        gx_host.stop_second_process()  # training and scoring can use its memory
    refusal = _refusal(checked)
    tables = plan.binding.tables.values()
    run.summary = replace(
        run.summary,
        **(checked.profile.facts.summary if checked.profile else {}),
        verdict="failed" if refusal else "passed",
        checks=checked.verdict.facts.checks,
        files={name: digest for table in tables for name, digest in _digests(table).items()},
        unread_files=[name for name in plan.binding.unread if Path(name).name != CONFIG_NAME],
        queries=[table.name for table in tables if table.table.query],
        partitions=plan.partitions,
        drift_accepted=checked.baseline.accepted,
    )
    return checked, refusal
