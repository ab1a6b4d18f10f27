"""Great Expectations holds each measured share against its thresholds, which gives the checks."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ehrpipe.cohort.partition import partition_tables
from ehrpipe.config.settings import Config, ValidationSettings
from ehrpipe.engine.stage import stage
from ehrpipe.facts import Check
from ehrpipe.model.training_profile import TrainingProfile
from ehrpipe.sources.binding import Binding
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import custom, drift, feeds, gate, gx_host, leaks, profile, row_checks
from ehrpipe.validation.checks import (
    Measure,
    Measured,
    SuiteResult,
    as_check,
    catalogue,
    limits,
    sum_measures,
)
from ehrpipe.validation.tensor_checks import merged


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]


def _run_on_shares(shares: Sequence[tuple[float, ...]], names: Sequence[str]) -> SuiteResult:
    import pandas as pd

    from ehrpipe.schemas import suites

    rows = pd.DataFrame(shares, columns=["share", "warn_above", "fail_above"], index=names)
    return suites.run_checkpoint(suites.delivery(), rows, patient_data=False)


def apply_thresholds(
    found: Sequence[Measure], settings: ValidationSettings
) -> tuple[list[Check], SuiteResult]:
    """One check a name, in the order of checks.yaml."""
    order = list(catalogue())
    measures = sorted(sum_measures(found), key=lambda measure: order.index(measure.kind))
    shares = [(m.failed / max(m.total, 1), *limits(m, settings)) for m in measures]
    result = gx_host.call(_run_on_shares, shares, [measure.name for measure in measures])
    warned, failed = (set(one["result"]["unexpected_index_list"]) for one in result["results"])
    checks = []
    for measure, (_, warn, fail) in zip(measures, shares, strict=True):
        status = "fail" if measure.name in failed else "warn" if measure.name in warned else "pass"
        checks.append(as_check(measure, status) | {"warn_above": warn, "fail_above": fail})
    return checks, result
    return checks, result


def _measure_in_memory(
    config: Config, built: profile.Built, known: Vocabulary, usual: TrainingProfile | None
) -> list[Measured]:
    """In the order of graphs/study.py, and only as far as the frames keep their contracts."""
    (rows,), (tokens,), (labels,) = built.ingests, built.tokens, built.labels
    source, window, shortlist = config.source, config.model.window, built.shortlist
    checked = row_checks.measure_rows(rows)
    if not checked.facts.keeps_contracts:
        return [checked.facts]
    reads = {name: table for name, table in built.reads.items() if name != drift.COHORT_TABLE}
    ledger = row_checks.measure_delivery(reads, [rows], [checked], source)
    gated = gate.measure_tokens(rows, tokens, known, window, gate.Limits.of(config))
    found = [checked.facts, ledger.facts, gated.facts]
    if not gated.facts.keeps_contracts:
        return found
    frozen = bool(usual or config.vocabulary.from_)
    audited = leaks.audit_labels(rows, tokens, gated, labels, config.task, config.splits.cut)
    found += [gate.measure_windows([gated], known, window, frozen=frozen), audited.facts]
    if not audited.facts.keeps_contracts:
        return found
    until = shortlist.cut if shortlist else None
    fed = feeds.count_feeds([partition_tables(rows)], rows.facts.counts["blocks"], until)
    counted = profile.Counted(ledger, InMemory({}, fed), [gated], [audited])
    design = profile.Design.of(config)
    studied, _ = profile.measure_study(built, counted, design, known, usual)
    drifted = drift.drift_measures(profile.snapshot(ledger, studied, design), None)
    return [*found, studied, Measured.of(drifted)]


def check_in_memory(
    config: Config,
    binding: Binding,
    reads: Mapping[str, Frames[ReadFacts]],
    built: profile.Built | None,
    vocabulary: Vocabulary | None,
    *,
    usual: TrainingProfile | None = None,
    accept_drift: bool = False,
) -> list[Check]:
    """The checks of a delivery of one partition, with no store and so with no earlier delivery.

    `built` is None where the subjects or visits could not be read.
    """
    measures = list(row_checks.structure_measures(binding, reads, config.source.tables))
    own = []
    if built and vocabulary:
        for measured in _measure_in_memory(config, built, vocabulary, usual):
            measures += measured.found
        for number, spec in enumerate(config.validation.expectations, start=1):
            outcomes = config.task.outcome_names if spec.table == "labels" else ()
            rows = custom.holders(spec.table, built.ingests, built.tokens, built.labels)
            own.append(gx_host.call(custom.check_expectation, spec, number, rows, outcomes).check)
    checks, _ = apply_thresholds(measures, config.validation)
    return [*(drift.accepting(checks) if accept_drift else checks), *own]


def _save(result: SuiteResult, folder: Path) -> None:
    (folder / "gx").mkdir(exist_ok=True)
    path = folder / "gx" / f"{result['suite_name']}.json"
    path.write_text(json.dumps(result, indent=1), encoding="utf-8")


@stage(version=6)
def validate(
    folder: Path,
    tables_found: Sequence[Measure],
    results: Sequence[Entry[Measured]],
    profile: Entry[Measured] | None,
    baseline: drift.Baseline,
    expectations: Sequence[Entry[custom.Expected]],
    validation_settings: ValidationSettings,
) -> Verdict:
    found = [measure for entry in results for measure in entry.facts.found]
    if now := drift.read_snapshot(profile):
        found += drift.drift_measures(now, drift.read_snapshot(baseline.profile))
    checks, of_shares = apply_thresholds([*tables_found, *found], validation_settings)
    checks = drift.accepting(checks) if baseline.accepted else checks
    by_suite = defaultdict(list)
    for result in (result for entry in results for result in entry.facts.suites):
        by_suite[result["suite_name"]].append(result)
    own = [entry.facts for entry in expectations]
    for result in (of_shares, *map(merged, by_suite.values()), *(one.result for one in own)):
        _save(result, folder)
    return Verdict([*checks, *(one.check for one in own)])


def _build_data_docs(results: Sequence[Path], folder: Path) -> None:
    from ehrpipe.schemas.suites import build_data_docs

    build_data_docs(results, folder)


@stage(version=1, name="data-docs")
def data_docs(folder: Path, results: Entry[Verdict]) -> None:
    gx_host.call(_build_data_docs, [results.file(name) for name in results.files], folder)
