"""The first half of every command that is given a delivery: read it, check it, give the verdict."""

import shutil
from dataclasses import replace
from pathlib import Path

from ehrpipe.commands.recording import Recording
from ehrpipe.engine.plan import CONFIG_NAME, Plan
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.report.findings import REFUSING
from ehrpipe.results.wording import describe_checks
from ehrpipe.sources.extraction import with_extracts
from ehrpipe.stages import graph
from ehrpipe.store.records import Record


def _refusal(checked: graph.Validation) -> EhrpipeError | None:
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
) -> tuple[graph.Validation, EhrpipeError | None]:
    """The error, if there is one, says why the delivery is refused."""
    scratch = run.executor.out.workspace()
    try:
        plan = replace(plan, binding=with_extracts(plan.binding, scratch))
        checked = graph.validation(run.executor, plan, last_good)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    refusal = _refusal(checked)
    tables = plan.binding.tables.values()
    run.summary = replace(
        run.summary,
        **(checked.profile.facts.summary if checked.profile else {}),
        verdict="failed" if refusal else "passed",
        checks=checked.verdict.facts.checks,
        files={file.name: file.fingerprint for table in tables for file in table.files},
        unread_files=[name for name in plan.binding.unread if Path(name).name != CONFIG_NAME],
        queries=[table.name for table in tables if table.table.query],
        partitions=plan.partitions,
        drift_accepted=checked.baseline.accepted,
    )
    return checked, refusal
