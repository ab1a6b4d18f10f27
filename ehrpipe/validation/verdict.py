"""Great Expectations holds each measured share against its thresholds, which gives the checks."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ehrpipe.config.settings import ValidationSettings
from ehrpipe.engine.stage import frames_stage, stage
from ehrpipe.facts import Check
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory
from ehrpipe.validation import custom, drift
from ehrpipe.validation.checks import (
    Measure,
    Measured,
    SuiteResult,
    as_check,
    catalogue,
    limits,
    limits_of_one_subject,
    of_one_subject,
    sum_measures,
)


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]


def apply_thresholds(
    found: Sequence[Measure], settings: ValidationSettings, *, is_one_subject: bool = False
) -> tuple[list[Check], SuiteResult]:
    """One check a name, in the order of checks.yaml."""
    import pandas as pd

    from ehrpipe.schemas import suites

    order = list(catalogue())
    measures = sorted(sum_measures(found), key=lambda measure: order.index(measure.kind))
    if is_one_subject:
        measures = list(map(of_one_subject, measures))
        bounds = limits_of_one_subject(measures, settings)
    else:
        bounds = [limits(measure, settings) for measure in measures]
    shares = [(m.failed / max(m.total, 1), *own) for m, own in zip(measures, bounds, strict=True)]
    columns, names = ["share", "warn_above", "fail_above"], [measure.name for measure in measures]
    result = suites.delivery().run(pd.DataFrame(shares, names, columns))
    warned, failed = (set(one["result"]["unexpected_index_list"]) for one in result["results"])
    checks = []
    for measure, (_, warn, fail) in zip(measures, shares, strict=True):
        status = "fail" if measure.name in failed else "warn" if measure.name in warned else "pass"
        checks.append(as_check(measure, status) | {"warn_above": warn, "fail_above": fail})
    return checks, result


@frames_stage(version=8)
def validate(
    tables_found: Sequence[Measure],
    results: Sequence[Frames[Measured]],
    profile: Frames[Measured] | None,
    baseline: drift.Baseline,
    expectations: Sequence[Frames[custom.Expected]],
    validation_settings: ValidationSettings,
    is_one_subject: bool,
) -> InMemory[Verdict]:
    from ehrpipe.validation.tensor_checks import merged

    found = [*tables_found, *(measure for entry in results for measure in entry.facts.found)]
    if now := drift.read_snapshot(profile):
        found += drift.drift_measures(now, drift.read_snapshot(baseline.profile))
    checks, of_shares = apply_thresholds(found, validation_settings, is_one_subject=is_one_subject)
    checks = drift.accepting(checks) if baseline.accepted else checks
    by_suite = defaultdict(list)
    for result in (result for entry in results for result in entry.facts.suites):
        by_suite[result["suite_name"]].append(result)
    own = [entry.facts for entry in expectations]
    suites = (of_shares, *map(merged, by_suite.values()), *(one.result for one in own))
    texts = {f"gx/{result['suite_name']}.json": json.dumps(result) for result in suites}
    checks += [one.of_one_subject if is_one_subject else one.check for one in own]
    return InMemory({}, Verdict(checks), texts)


@stage(version=1, name="data-docs")
def data_docs(folder: Path, results: Entry[Verdict]) -> None:
    from ehrpipe.schemas.suites import build_data_docs

    build_data_docs(map(results.file, results.files), folder)
