"""The validate stage, which turns measures into checks, and the files of rows set aside."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import ValidationSettings
from ehrpipe.sources.binding import Binding
from ehrpipe.sources.reasons import FAULTS
from ehrpipe.stages.frames import CODE_AS_TEXT, frames_digest, scan_frame
from ehrpipe.stages.profile import SNAPSHOT, Built
from ehrpipe.store.entries import Entry, Facts, Job
from ehrpipe.validation.checks import Measure, catalogue
from ehrpipe.validation.drift import drift_measures

VERSION = 1
REJECTS, FAULTY_ROWS = "rejects.parquet", "faulty_rows.csv"
FORMULA_START = r"^([=+\-@\t\r])"


@dataclass(frozen=True)
class Evidence:
    structure: Sequence[Measure]
    built: Built | None = None  # None where the subjects or visits could not be read
    profile: Entry | None = None
    baseline: Entry | None = None  # the profile of the last good run
    drift_accepted: bool = False


def structure_measures(
    binding: Binding, reads: Mapping[str, Entry], tables: Sequence[str]
) -> Iterator[Measure]:
    for table in tables:
        found = {
            kind: [str(p.error) for p in binding.problems if (p.table, p.check) == (table, kind)]
            for kind in ("table_present", "file_readable", "columns_present")
        }
        absent = table in binding.absent
        if absent and table == "splits":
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
        empty = table in reads and not reads[table].facts["rows"]
        names = ", ".join(reads[table].facts["files"][:3]) if empty else ""
        optional = empty and binding.tables[table].optional
        yield Measure(f"table_has_rows:{table}", int(empty), int(table in reads), names, optional)


def _users_table(built: Built, name: str) -> pl.LazyFrame:
    """What the user's own expectations can see."""
    stage, columns = {
        "subjects": ("tokens", ["sex", "birth", "death", "split"]),
        "visits": ("ingested", ["visit_id", "start", "end", "age_years", "is_day_visit"]),
        "events": ("ingested", ["code", "value", "known_at"]),
        "tokens": ("tokens", ["visit_id", "age", "code", "code_id"]),
        "labels": ("labels", ["prediction_time", "duration_days", "event", "split", "age", "sex"]),
    }[name]
    parts = (scan_frame(getattr(part, stage), name) for part in built.partitions)
    return pl.concat(rows.select(columns).with_columns(CODE_AS_TEXT) for rows in parts)


def _snapshot(profile: Entry | None) -> Facts | None:
    if profile is None or SNAPSHOT not in profile.files:
        return None
    snapshot: Facts = json.loads((profile.folder / SNAPSHOT).read_bytes())
    return snapshot


def _validate(evidence: Evidence, settings: ValidationSettings, folder: Path) -> Facts:
    # Slow to import, and not needed by a cached run.
    from ehrpipe.validation import custom, expectations, verdict

    measures = list(evidence.structure)
    if evidence.profile:
        measures += [Measure(**measure) for measure in evidence.profile.facts["measures"]]
    if snapshot := _snapshot(evidence.profile):
        measures += drift_measures(snapshot, _snapshot(evidence.baseline))
    order = list(catalogue())
    checks = verdict.judge(sorted(measures, key=lambda m: order.index(m.kind)), settings, folder)
    for check in checks if evidence.drift_accepted else ():
        if check["category"] == "drift" and check["status"] in ("warn", "fail"):
            check |= {"status": "warn", "remedy": "Accepted: this delivery is the new baseline."}
    if built := evidence.built:
        for name in ("gx/tokens.json", "gx/windows.json"):
            paths = [gate.folder / name for gate in built.gates if name in gate.files]
            if results := [json.loads(path.read_bytes()) for path in paths]:
                expectations.save_result(expectations.merged(results), folder)
        checks += custom.run_custom(settings.expectations, partial(_users_table, built), folder)
    return {"checks": checks}


def validate_job(evidence: Evidence, settings: ValidationSettings) -> Job:
    inputs = {
        "stage version": [VERSION, catalogue()],
        "tables found": [asdict(measure) for measure in evidence.structure],
        "profile": evidence.profile and evidence.profile.address,
        "baseline": [evidence.baseline and evidence.baseline.address, evidence.drift_accepted],
        "validation settings": to_tree(settings),
    }
    return Job("validate", "", inputs, partial(_validate, evidence, settings))


def _rejects(ingests: Sequence[Entry], folder: Path) -> Facts:
    rows = pl.concat(scan_frame(entry, "set_aside") for entry in ingests)
    rows.sink_parquet(folder / REJECTS, row_group_size=2**18)
    faulty = rows.filter(pl.col("reason").is_in(FAULTS)).sort("table", "file", "line")
    # A spreadsheet would run a cell that starts like a formula.
    as_text = pl.col("table", "file").str.replace(FORMULA_START, "'$1")
    faulty.with_columns(as_text).sink_csv(folder / FAULTY_ROWS)
    return {}


def rejects_job(ingests: Sequence[Entry]) -> Job:
    inputs = {
        "stage version": VERSION,
        "rows set aside": [frames_digest(entry, "set_aside") for entry in ingests],
    }
    return Job("rejects", "", inputs, partial(_rejects, ingests))


def _data_docs(validated: Entry, folder: Path) -> Facts:
    from ehrpipe.validation.data_docs import build_data_docs

    build_data_docs([validated.folder / name for name in validated.files], folder)
    return {}


def data_docs_job(validated: Entry) -> Job:
    inputs = {"stage version": VERSION, "results": validated.digest()}
    return Job("data-docs", "", inputs, partial(_data_docs, validated))
