"""validate: the measures against their thresholds, which gives the checks and the verdict."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.mapping import Table
from ehrpipe.config.settings import Expectation, ValidationSettings
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.stage import stage
from ehrpipe.errors import DamagedOutputError
from ehrpipe.registry import history
from ehrpipe.results.tables import per_outcome
from ehrpipe.sources.reading import Reading
from ehrpipe.stages.profile import SNAPSHOT, ProfileFacts, StageOutputs
from ehrpipe.stages.windows import WindowFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.frames import scan_frame
from ehrpipe.store.records import Record, damaged_ids
from ehrpipe.validation import gx_host
from ehrpipe.validation.checks import Check, Measure, catalogue, sum_measures
from ehrpipe.validation.drift import drift_measures
from ehrpipe.validation.gx_results import save_merged
from ehrpipe.validation.reading import reading_measures
from ehrpipe.validation.verdict import apply_thresholds


@dataclass(frozen=True)
class Baseline:
    """What drift is measured against."""

    profile: Entry[Any] | None = None  # of the last good delivery
    accepted: bool = False


@dataclass(frozen=True)
class ValidateFacts:
    checks: list[Check]


def _stored_profile(out: Folder, address: str) -> Entry[Any] | None:
    """Drift reads only its snapshot, so damage to another of its files does no harm."""
    with suppress(DamagedOutputError):
        entry = Entry.open(out.root / "store" / address)
        if SNAPSHOT not in entry.files or not entry.damaged_files(SNAPSHOT):
            return entry
    return None


def choose_baseline(
    out: Folder, plan: Plan, profile: Entry[ProfileFacts] | None, last_good: Record | None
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


def structure_measures(reading: Reading, tables: Mapping[str, Table]) -> Iterator[Measure]:
    binding, reads = reading.binding, reading.entries
    for table in tables:
        found = {
            kind: [str(p.error) for p in binding.problems if (p.table, p.check) == (table, kind)]
            for kind in ("table_present", "file_readable", "columns_present")
        }
        absent = table in binding.absent
        if absent and getattr(tables[table], "optional", False):
            continue
        present = not (absent or found["table_present"])
        totals = {
            "table_present": 1,
            "file_readable": int(present),
            "columns_present": binding.columns_needed.get(table, 0),
        }
        for kind, problems in found.items():
            failed = len(problems) or int(absent and kind == "table_present")
            yield Measure(f"{kind}:{table}", failed, totals[kind], " ".join(problems), absent)
        empty = table in reads and not reads[table].facts.rows
        names = ", ".join(reads[table].facts.files[:3]) if empty else ""
        optional = empty and binding.tables[table].optional
        yield Measure(f"table_has_rows:{table}", int(empty), int(table in reads), names, optional)
        if table in reads:
            bound, facts = binding.tables[table], reads[table].facts
            unread = binding.unread_parts[table]
            yield from reading_measures(bound, unread, facts.counts, facts.dialects)


def _users_table(results: StageOutputs, name: str) -> pl.LazyFrame:
    """What the user's own expectations can see."""
    stage, columns = {
        "subjects": ("tokens", ["sex", "birth", "death", "split"]),
        "visits": ("records", ["visit_id", "start", "end", "age_years", "is_day_visit", "kind"]),
        "events": ("records", ["code", "value", "value_text", "unit", "known_at"]),
        "tokens": ("tokens", ["visit_id", "age", "code", "code_id"]),
        "labels": (
            "labels",
            ["outcome", "prediction_time", "duration_days", "event", "split", "age", "sex"],
        ),
    }[name]
    parts = [scan_frame(getattr(part, stage), name) for part in results.partitions]
    if name == "labels":
        outcomes = results.partitions[0].labels.facts.outcomes
        parts = [per_outcome(rows.collect(), outcomes).lazy() for rows in parts]
    as_text = pl.selectors.enum().cast(pl.String)  # each partition has its own categories
    return pl.concat(rows.select(columns).with_columns(as_text) for rows in parts)


def _snapshot(profile: Entry[Any] | None) -> dict[str, Any] | None:
    if profile is None or SNAPSHOT not in profile.files:
        return None
    snapshot: dict[str, Any] = json.loads((profile.folder / SNAPSHOT).read_bytes())
    return snapshot


def _run_custom(specs: Sequence[Expectation], results: StageOutputs, folder: Path) -> list[Check]:
    from ehrpipe.validation.custom import run_custom

    return run_custom(specs, partial(_users_table, results), folder)


@stage(version=5)
def validate(
    folder: Path,
    tables_found: Sequence[Measure],
    results: StageOutputs | None,
    profile: Entry[ProfileFacts] | None,
    windows: Entry[WindowFacts] | None,
    baseline: Baseline,
    validation_settings: ValidationSettings,
) -> ValidateFacts:
    measures = list(tables_found)
    if profile and windows:  # a check of the mask has a part in each
        found = (*profile.facts.measures, *windows.facts.measures)
        measures += sum_measures(Measure(**measure) for measure in found)
    if snapshot := _snapshot(profile):
        measures += drift_measures(snapshot, _snapshot(baseline.profile))
    order = list(catalogue())
    measures.sort(key=lambda measure: order.index(measure.kind))
    checks = apply_thresholds(measures, validation_settings, folder)
    if results and windows:
        tested: list[Entry[Any]] = [*(g for g in results.gates if g.facts.sound), windows]
        save_merged([entry.file(name) for entry in tested for name in entry.files], folder)
    if results and validation_settings.expectations:
        checks += gx_host.call(_run_custom, validation_settings.expectations, results, folder)
    for check in checks if baseline.accepted else ():
        if check["category"] == "drift" and check["status"] in ("warn", "fail"):
            check |= {"status": "warn", "remedy": "Accepted with --accept-drift."}
    return ValidateFacts(checks)


def _build_data_docs(results: Sequence[Path], folder: Path) -> None:
    from ehrpipe.validation.data_docs import build_data_docs

    build_data_docs(results, folder)


@stage(version=1, name="data-docs")
def data_docs(folder: Path, results: Entry[ValidateFacts]) -> None:
    gx_host.call(_build_data_docs, [results.file(name) for name in results.files], folder)
