"""A drawn cohort as the rows of MIMIC-IV's tables."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import numpy as np
import polars as pl
from numpy.random import default_rng

from ehrpipe.durations import risk_column
from ehrpipe.simulation import ward
from ehrpipe.simulation.patients import (
    COMPLICATION_CODES,
    RISK_CODES,
    DrawnEvents,
    DrawnSubjects,
    DrawnVisits,
    Integers,
    draw_background,
    draw_cohort,
    draw_complications,
    draw_diagnoses,
    ending_together,
    made_typical,
)
from ehrpipe.simulation.scenarios import AGES_YEARS, SCENARIOS, Scenario, ScenarioName, true_risk

Chunk = tuple[dict[str, pl.DataFrame], pl.DataFrame]  # tables by name, and the true risks

HORIZONS_DAYS = (30, 90, 365)
SUBJECTS_PER_CHUNK = 5_000
FIRST_SUBJECT_ID = 10_000_000

_ICD = ("icd_code", "icd_version")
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


def draw_chunks(scenario: ScenarioName, subjects: int, seed: int) -> Iterator[Chunk]:
    """A few thousand subjects at a time."""
    numbers = (
        (range(first, min(first + SUBJECTS_PER_CHUNK, subjects)), default_rng([seed, first]))
        for first in range(0, subjects, SUBJECTS_PER_CHUNK)
    )
    if scenario == "ward":
        return starmap(_ward_chunk, numbers)
    return _discharge_chunks(SCENARIOS[scenario], numbers)


def _discharge_chunks(
    scenario: Scenario, chunks: Iterable[tuple[range, np.random.Generator]]
) -> Iterator[Chunk]:
    diagnosis_codes, procedure_codes, drugs = _dictionaries(scenario)
    risks = {risk_column(days): true_risk(scenario, days) for days in HORIZONS_DAYS}
    next_visit_id = 20_000_000
    for numbers, rng in chunks:
        people, visits = draw_cohort(scenario, len(numbers), rng)
        count = len(visits.subject)
        subject_id = FIRST_SUBJECT_ID + np.array(numbers)
        visit_id = next_visit_id + rng.permutation(count)
        keys = pl.DataFrame({"subject_id": subject_id[visits.subject], "hadm_id": visit_id})
        next_visit_id += count

        diagnoses = draw_diagnoses(scenario.diagnoses, people, visits, rng)
        procedures = draw_background(scenario.procedures, count, rng)
        orders = draw_background(scenario.prescriptions, count, rng)
        if scenario.is_one_hospital:
            (apart,) = rng.spawn(1)  # so that the patients are those of `signal`
            people, visits = ending_together(people, visits, apart)
            chronic = people.chronic[visits.subject]
            background = range(len(RISK_CODES), len(diagnosis_codes) - len(COMPLICATION_CODES))
            diagnoses = made_typical(diagnoses, background, chronic, apart)
            diagnoses = diagnoses.joined(
                draw_complications(chronic, visits, apart), background.stop
            )
            procedures = made_typical(procedures, range(len(procedure_codes)), chronic, apart)
            orders = made_typical(orders, range(len(drugs)), chronic, apart)
        tables = {
            "patients": _patients(subject_id, people, rng),
            "admissions": _admissions(keys, visits, rng),
            "diagnoses_icd": keys[diagnoses.visit]
            .with_columns(seq_num=diagnoses.position())
            .hstack(diagnosis_codes[diagnoses.code]),
            "procedures_icd": keys[procedures.visit]
            .with_columns(
                seq_num=procedures.position(),
                chartdate=_timestamps(_minute_in_stay(visits, procedures, rng)).dt.date(),
            )
            .hstack(procedure_codes[procedures.code]),
            "prescriptions": _prescriptions(keys, visits, orders, drugs, rng),
        }
        if scenario.is_one_hospital and numbers.start == 0:
            titles = [(code, 10, text) for code, text in (RISK_CODES | COMPLICATION_CODES).items()]
            tables["d_icd_diagnoses"] = pl.DataFrame(titles, [*_ICD, "long_title"], orient="row")
        state = (
            people.age_years[visits.subject] - AGES_YEARS.start,
            people.chronic.sum(axis=1)[visits.subject],
            visits.order,
            visits.acute.astype(np.int64),
        )
        truth = keys.select(pl.col("subject_id").cast(pl.String)).with_columns(
            prediction_time=_timestamps(visits.end_minute),
            **{name: risk[state] for name, risk in risks.items()},
        )
        yield tables, truth.filter(~visits.fatal)


def _ward_chunk(numbers: range, rng: np.random.Generator) -> Chunk:
    """Its truth is for every whole hour of a stay."""
    people, visits, hours = ward.draw_ward(len(numbers), rng)
    subject_id = FIRST_SUBJECT_ID + np.array(numbers)
    keys = pl.DataFrame({"subject_id": subject_id, "hadm_id": subject_id + 10_000_000})
    rows, time = keys[hours.visit], _timestamps(hours.minute)
    tables = {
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
            for (item, (_, unit)), values in zip(ward.ITEMS.items(), hours.values.T, strict=True)
        ),
    }
    risks = {risk_column(days): ward.ward_risk(days) for days in ward.HORIZONS_DAYS}
    truth = rows.select(pl.col("subject_id").cast(pl.String), prediction_time=time, **risks)
    return tables, truth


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
        dod=pl.when(pl.Series(people.died)).then(pl.Series(people.last_day).cast(pl.Date)),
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


def _dictionaries(scenario: Scenario) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Diagnoses, procedures and drugs, in the order that `DrawnEvents.code` indexes.

    Every third invented code is ICD-9, whose leading zeros a careless reader would lose.
    """
    diagnoses = [(code, 10) for code in RISK_CODES] + [
        (f"{index:05d}", 9)
        if index % 3 == 0
        else (f"{'DFGHLMRSTZ'[index % 10]}{index // 10:04d}", 10)
        for index in range(scenario.diagnoses.codes)
    ]
    diagnoses += [(code, 10) for code in COMPLICATION_CODES]
    procedures = [
        (f"{index:04d}", 9) if index % 3 == 0 else (f"0{index:04X}ZZ", 10)
        for index in range(scenario.procedures.codes)
    ]
    return (
        pl.DataFrame(diagnoses, _ICD, orient="row"),
        pl.DataFrame(procedures, _ICD, orient="row"),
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
