"""Writes a cohort with a known hazard in MIMIC-IV's layout."""

import gzip
import io
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pyarrow.parquet as pq
from isal import igzip

from ehrpipe.durations import risk_column
from ehrpipe.errors import UsageError
from ehrpipe.simulation import ward
from ehrpipe.simulation.patients import (
    RISK_CODES,
    DrawnEvents,
    DrawnSubjects,
    DrawnVisits,
    Integers,
    draw_background,
    draw_cohort,
    draw_diagnoses,
)
from ehrpipe.simulation.scenarios import AGES_YEARS, SCENARIOS, Scenario, ScenarioName, true_risk
from ehrpipe.store.entries import file_digest

TRUTH = "truth.parquet"
# The digests of what a simulation wrote. Only files listed there are ever replaced.
RECEIPT = ".simulated.json"


def simulate(
    folder: Path, subjects: int, *, seed: int = 0, scenario: ScenarioName = "signal"
) -> dict[str, int]:
    """Write `hosp/*.csv.gz`, and the true risk at every landmark; return the rows per table."""
    if subjects < 1:
        raise UsageError(f"Cannot simulate {subjects} subjects. Ask for at least 1.")
    if seed < 0:
        raise UsageError(f"The seed is {seed}. Give a whole number of 0 or more.")
    if scenario not in (names := get_args(ScenarioName)):
        raise UsageError(f'There is no scenario "{scenario}". Use one of: {", ".join(names)}.')
    if scenario == "ward":
        tables, chunks = WARD_TABLES, _ward_chunks(subjects, seed)
    else:
        tables, chunks = TABLES, draw_chunks(SCENARIOS[scenario], subjects, seed)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _refuse_foreign_files(folder)
        with tempfile.TemporaryDirectory(prefix=".simulating-", dir=folder) as scratch:
            rows = _write(Path(scratch), tables, chunks)
            _publish(Path(scratch), tables, folder)
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot write the cohort ({error.strerror}). Choose another folder."
        ) from None
    return rows


def _write(
    scratch: Path, tables: Sequence[str], chunks: Iterable[dict[str, pl.DataFrame]]
) -> dict[str, int]:
    """Files bear no table's name yet, so that what a killed run leaves is never read as data."""
    rows = dict.fromkeys(tables, 0)
    with ExitStack() as stack:
        files = {table: stack.enter_context(_gzip(_partial(scratch, table))) for table in tables}
        truth_file = None
        for index, chunk in enumerate(chunks):
            for table, file in files.items():
                text = io.BytesIO()
                chunk[table].write_csv(
                    text, include_header=index == 0, datetime_format="%Y-%m-%d %H:%M:%S"
                )
                file.write(text.getbuffer())
                rows[table] += len(chunk[table])
            truth = chunk["truth"].to_arrow()
            if truth_file is None:
                truth_file = stack.enter_context(
                    pq.ParquetWriter(_partial(scratch, TRUTH), truth.schema)
                )
            truth_file.write_table(truth)
    return rows


def _publish(scratch: Path, names: Sequence[str], folder: Path) -> None:
    """The tables arrive in one rename, and a truth file never lies beside other tables."""
    tables = scratch / "tables"
    tables.mkdir()
    receipt = {TRUTH: file_digest(_partial(scratch, TRUTH))}
    for table in names:
        name = f"{table}.csv.gz"
        receipt[name] = file_digest(_partial(scratch, table))
        _partial(scratch, table).rename(tables / name)
    (tables / RECEIPT).write_text(json.dumps(receipt, indent=2))

    (folder / TRUTH).unlink(missing_ok=True)
    if (folder / "hosp").exists():
        (folder / "hosp").rename(scratch / "replaced")
    tables.rename(folder / "hosp")
    _partial(scratch, TRUTH).rename(folder / TRUTH)


def _refuse_foreign_files(folder: Path) -> None:
    hosp = folder / "hosp"
    try:
        receipt = dict(json.loads((hosp / RECEIPT).read_bytes()))
    except (OSError, TypeError, ValueError):
        receipt = {}
    found = sorted(hosp.iterdir()) if hosp.is_dir() else [hosp]
    for path in [*found, folder / TRUTH]:
        if path.name == RECEIPT or not path.exists():
            continue
        is_listed = path.is_file() and path.name in receipt
        if not (is_listed and receipt[path.name] == file_digest(path)):
            raise UsageError(
                f"{path} was not written by the simulator, or has changed since, so it will not "
                "be replaced. Choose an empty folder."
            )


@contextmanager
def _gzip(path: Path) -> Iterator[gzip.GzipFile]:
    """With no name and no time in the header, so that the same rows give the same bytes."""
    with (
        path.open("wb") as raw,
        igzip.IGzipFile("", "wb", 1, raw, mtime=0) as file,  # type: ignore[no-untyped-call]
    ):
        yield file


def _partial(scratch: Path, name: str) -> Path:
    return scratch / f"partial-{name}.tmp"


TABLES: Sequence[str] = (
    "patients",
    "admissions",
    "diagnoses_icd",
    "procedures_icd",
    "prescriptions",
)
WARD_TABLES: Sequence[str] = ("patients", "admissions", "labevents")
HORIZONS_DAYS = (30, 90, 365)
SUBJECTS_PER_CHUNK = 5_000

_ADMISSION_TYPES = ("EW EMER.", "URGENT", "ELECTIVE", "OBSERVATION ADMIT", "DIRECT EMER.")
_ORIGINS = ("EMERGENCY ROOM", "PHYSICIAN REFERRAL", "TRANSFER FROM HOSPITAL", "CLINIC REFERRAL")
_DESTINATIONS = ("HOME", "HOME HEALTH CARE", "SKILLED NURSING FACILITY", "REHAB")
_RACES = ("WHITE", "BLACK/AFRICAN AMERICAN", "HISPANIC/LATINO - PUERTO RICAN", "ASIAN", "UNKNOWN")
_DRUG_STEMS = ("Alvoprazine", "Berotinol Sodium", "Cedramycin", "Dolafenac (Oral)", "Evastatin")
_DRUG_FORMS = (  # strength, unit of the dose, unit dispensed, route
    ("25mg Tablet", "mg", "TAB", "PO/NG"),
    ("100 Units / mL - 10 mL Vial", "UNIT", "VIAL", "SC"),
    ("1000mL Bag", "mL", "BAG", "IV"),
    ("5,000 Units / mL Syringe", "UNIT", "SYR", "IV DRIP"),
)


@dataclass(frozen=True)
class _Dictionaries:
    """One row per code, in the order that `DrawnEvents.code` indexes."""

    diagnoses: pl.DataFrame
    procedures: pl.DataFrame
    drugs: pl.DataFrame


def draw_chunks(scenario: Scenario, subjects: int, seed: int) -> Iterator[dict[str, pl.DataFrame]]:
    """Yields the rows of `TABLES`, and of `truth`, for a few thousand subjects at a time."""
    dictionaries = _dictionaries(scenario)
    risks = {f"risk_{days}d": true_risk(scenario, days) for days in HORIZONS_DAYS}
    next_visit_id = 20_000_000
    for first in range(0, subjects, SUBJECTS_PER_CHUNK):
        rng = np.random.default_rng([seed, first])
        size = min(SUBJECTS_PER_CHUNK, subjects - first)
        people, visits = draw_cohort(scenario, size, rng)
        count = len(visits.subject)
        subject_id = 10_000_000 + first + np.arange(size)
        keys = pl.DataFrame(
            {
                "subject_id": subject_id[visits.subject],
                "hadm_id": next_visit_id + rng.permutation(count),
            }
        )
        next_visit_id += count

        diagnoses = draw_diagnoses(scenario.diagnoses, people, visits, rng)
        procedures = draw_background(scenario.procedures, count, rng)
        orders = draw_background(scenario.prescriptions, count, rng)
        state = (
            people.age_years[visits.subject] - AGES_YEARS.start,
            people.chronic.sum(axis=1)[visits.subject],
            visits.order,
            visits.acute.astype(np.int64),
        )
        yield {
            "patients": _patients(subject_id, people, rng),
            "admissions": _admissions(keys, visits, rng),
            "diagnoses_icd": keys[diagnoses.visit]
            .with_columns(seq_num=diagnoses.position())
            .hstack(dictionaries.diagnoses[diagnoses.code]),
            "procedures_icd": keys[procedures.visit]
            .with_columns(
                seq_num=procedures.position(),
                chartdate=_timestamps(_minute_in_stay(visits, procedures, rng)).dt.date(),
            )
            .hstack(dictionaries.procedures[procedures.code]),
            "prescriptions": _prescriptions(keys, visits, orders, dictionaries.drugs, rng),
            "truth": keys.select(pl.col("subject_id").cast(pl.String))
            .with_columns(
                prediction_time=_timestamps(visits.end_minute),
                **{name: risk[state] for name, risk in risks.items()},
            )
            .filter(~visits.fatal),
        }


def _ward_chunks(subjects: int, seed: int) -> Iterator[dict[str, pl.DataFrame]]:
    """The rows of `WARD_TABLES`, and of `truth` at every whole hour of a stay."""
    risks = {risk_column(days): ward.ward_risk(days) for days in ward.HORIZONS_DAYS}
    for first in range(0, subjects, SUBJECTS_PER_CHUNK):
        rng = np.random.default_rng([seed, first])
        people, visits, hours = ward.draw_ward(min(SUBJECTS_PER_CHUNK, subjects - first), rng)
        subject_id = 10_000_000 + first + visits.subject
        keys = pl.DataFrame({"subject_id": subject_id, "hadm_id": subject_id + 10_000_000})
        rows, time = keys[hours.visit], _timestamps(hours.minute)
        yield {
            "patients": _patients(subject_id, people, rng),
            "admissions": _admissions(keys, visits, rng),
            "labevents": pl.concat(
                rows.with_columns(
                    itemid=item,
                    charttime=time,
                    storetime=time,
                    value=values,
                    valuenum=values,
                    valueuom=pl.lit(unit),
                )
                for (item, (_, unit)), values in zip(
                    ward.ITEMS.items(), hours.values.T, strict=True
                )
            ),
            "truth": rows.select(pl.col("subject_id").cast(pl.String)).with_columns(
                prediction_time=time, **risks
            ),
        }


def _patients(
    subject_id: Integers, people: DrawnSubjects, rng: np.random.Generator
) -> pl.DataFrame:
    groups = [f"{year} - {year + 2}" for year in range(2008, 2020, 3)]
    return pl.select(
        subject_id=pl.Series(subject_id),
        gender=pl.Series(["M", "F"]).gather(people.female.astype(np.int64)),
        anchor_age=pl.Series(people.age_years),
        anchor_year=pl.Series(people.first_year),
        anchor_year_group=_pick(groups, len(subject_id), rng),
        dod=pl.when(pl.Series(people.died)).then(pl.Series(people.death_day).cast(pl.Date)),
    )


def _admissions(keys: pl.DataFrame, visits: DrawnVisits, rng: np.random.Generator) -> pl.DataFrame:
    count = len(keys)
    fatal = pl.Series(visits.fatal)
    by_emergency = pl.Series(rng.random(count) < 0.6)
    return keys.with_columns(
        admittime=_timestamps(visits.start_minute),
        dischtime=_timestamps(visits.end_minute),
        deathtime=pl.when(fatal).then(_timestamps(visits.end_minute)),
        admission_type=_pick(_ADMISSION_TYPES, count, rng),
        admit_provider_id=_providers(count, rng),
        admission_location=_pick(_ORIGINS, count, rng),
        discharge_location=pl.when(fatal)
        .then(pl.lit("DIED"))
        .otherwise(_pick(_DESTINATIONS, count, rng)),
        insurance=_pick(("Medicare", "Medicaid", "Other"), count, rng),
        language=pl.lit("ENGLISH"),
        marital_status=_pick(("MARRIED", "SINGLE", "WIDOWED", "DIVORCED"), count, rng),
        race=pl.Series(_RACES).gather(visits.subject % len(_RACES)),
        edregtime=pl.when(by_emergency).then(
            _timestamps(visits.start_minute - rng.integers(30, 300, count))
        ),
        edouttime=pl.when(by_emergency).then(
            _timestamps(visits.start_minute + rng.integers(10, 120, count))
        ),
        hospital_expire_flag=fatal.cast(pl.Int8),
    )


def _prescriptions(
    keys: pl.DataFrame,
    visits: DrawnVisits,
    orders: DrawnEvents,
    drugs: pl.DataFrame,
    rng: np.random.Generator,
) -> pl.DataFrame:
    count = len(orders.visit)
    start_minute = _minute_in_stay(visits, orders, rng)
    stop_minute = start_minute + 60 * rng.integers(1, 96, count)
    sequence = pl.Series(visits.number[orders.visit] * 200 + orders.position())
    return (
        keys[orders.visit]
        .with_columns(
            pharmacy_id=rng.integers(10_000_000, 100_000_000, count),
            poe_id=pl.concat_str("subject_id", sequence, separator="-"),
            poe_seq=sequence,
            order_provider_id=_providers(len(keys), rng).gather(orders.visit),
            starttime=_timestamps(start_minute),
            stoptime=_timestamps(np.minimum(stop_minute, visits.end_minute[orders.visit])),
        )
        .hstack(drugs[orders.code])
    )


def _dictionaries(scenario: Scenario) -> _Dictionaries:
    """Invented codes. Every third is ICD-9, whose leading zeros a careless reader would lose."""
    diagnoses = [(code, 10) for code in RISK_CODES] + [
        (f"{index:05d}", 9)
        if index % 3 == 0
        else (f"{'DFGHLMRSTZ'[index % 10]}{index // 10:04d}", 10)
        for index in range(scenario.diagnoses.codes)
    ]
    procedures = [
        (f"{index:04d}", 9) if index % 3 == 0 else (f"0{index:04X}ZZ", 10)
        for index in range(scenario.procedures.codes)
    ]
    schema = ["icd_code", "icd_version"]
    return _Dictionaries(
        pl.DataFrame(diagnoses, schema=schema, orient="row"),
        pl.DataFrame(procedures, schema=schema, orient="row"),
        pl.DataFrame([_drug(index) for index in range(scenario.prescriptions.codes)]),
    )


def _drug(index: int) -> dict[str, str | None]:
    stem = _DRUG_STEMS[index % len(_DRUG_STEMS)]
    strength, dose_unit, form_unit, route = _DRUG_FORMS[index % len(_DRUG_FORMS)]
    return {
        "drug_type": "BASE" if index % 6 == 5 else "MAIN",
        "drug": f"{stem} {index}",
        "formulary_drug_cd": f"{stem[:4].upper()}{index}",
        "gsn": f"{1000 + 7 * index:06d}",
        "ndc": f"{338_000_000 + 104_729 * index:011d}",
        "prod_strength": strength,
        "form_rx": None,
        "dose_val_rx": str(25 * (1 + index % 8)),
        "dose_unit_rx": dose_unit,
        "form_val_disp": str(1 + index % 2),
        "form_unit_disp": form_unit,
        "doses_per_24_hrs": str(index % 4) if index % 4 else None,
        "route": route,
    }


def _minute_in_stay(visits: DrawnVisits, events: DrawnEvents, rng: np.random.Generator) -> Integers:
    """On the hour, as orders are; every stay spans at least three hours."""
    first_hour = visits.start_minute[events.visit] // 60 + 1
    return 60 * rng.integers(first_hour, visits.end_minute[events.visit] // 60)


def _timestamps(minutes: Integers) -> pl.Series:
    return pl.Series(minutes * 60_000_000).cast(pl.Datetime("us"))


def _providers(count: int, rng: np.random.Generator) -> pl.Series:
    return "P" + pl.Series(rng.integers(10_000, 100_000, count)).cast(pl.String)


def _pick(choices: Sequence[str], count: int, rng: np.random.Generator) -> pl.Series:
    return pl.Series(choices).gather(rng.integers(0, len(choices), count))
