"""Rewrites a simulated cohort in the other layouts that have a preset.

Subject IDs, stays, deaths and the codes of each stay are the same in all of them. Only the spelling
of a code differs, and what a layout cannot hold: old Synthea has no time of day and no admission.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

LAYOUTS = ("mimic-iii", "omop-5.3", "omop-5.4", "synthea", "synthea-old", "meds")

SUBJECT, VISIT = pl.col("subject_id"), pl.col("hadm_id")
ADMITTED, DISCHARGED = pl.col("admittime"), pl.col("dischtime")
ROW_NUMBER = pl.int_range(1, pl.len() + 1)
EHR_RECORD = 32817  # OMOP's type concept


@dataclass(frozen=True)
class Cohort:
    """Event tables carry their stay's times, and a `concept`: one number per distinct code."""

    patients: pl.DataFrame
    admissions: pl.DataFrame
    diagnoses: pl.DataFrame
    procedures: pl.DataFrame
    prescriptions: pl.DataFrame


def write_layout(mimic_folder: Path, layout: str, to: Path) -> None:
    writers = {
        "mimic-iii": _write_mimic_iii,
        "omop-5.3": partial(_write_omop, version="5.3"),
        "omop-5.4": partial(_write_omop, version="5.4"),
        "synthea": _write_synthea,
        "synthea-old": _write_old_synthea,
        "meds": _write_meds,
    }
    to.mkdir(parents=True, exist_ok=True)
    writers[layout](_read(mimic_folder), to)


def _read(folder: Path) -> Cohort:
    def table(name: str, *times: str) -> pl.DataFrame:
        frame = pl.read_csv(folder / "hosp" / f"{name}.csv.gz", infer_schema=False)
        return frame.with_columns(
            pl.col(time).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us") for time in times
        )

    def events(frame: pl.DataFrame, code: str, first_concept: int) -> pl.DataFrame:
        stays = admissions.select("hadm_id", "admittime", "dischtime")
        return frame.join(stays, on="hadm_id", maintain_order="left").with_columns(
            concept=pl.col(code).rank("dense").cast(pl.Int64) + first_concept
        )

    admissions = table("admissions", "admittime", "dischtime", "deathtime")
    course = admissions.group_by("subject_id").agg(
        pl.col("deathtime").min(), first_admitted=ADMITTED.min(), last_discharged=DISCHARGED.max()
    )
    patients = table("patients").join(course, on="subject_id", maintain_order="left")
    birth_year = pl.col("anchor_year").cast(pl.Int32) - pl.col("anchor_age").cast(pl.Int32)
    procedures = table("procedures_icd").with_columns(pl.col("chartdate").str.to_date("%Y-%m-%d"))
    return Cohort(
        patients.with_columns(
            pl.col("dod").str.to_date("%Y-%m-%d"), born=pl.date(birth_year, 1, 1)
        ),
        admissions,
        events(table("diagnoses_icd"), "icd_code", 1_000_000),
        events(procedures, "icd_code", 2_000_000),
        events(table("prescriptions", "starttime", "stoptime"), "drug", 3_000_000),
    )


def _write_csv(
    path: Path,
    frame: pl.DataFrame,
    header: str,
    time_format: str = "%Y-%m-%d %H:%M:%S",
    /,
    **columns: object,
) -> None:
    """A column of the header that is neither given nor in the frame is left empty."""
    frame = frame.with_columns(**columns)
    names = header.split()
    frame = frame.with_columns(pl.lit(None).alias(name) for name in names if name not in frame)
    frame.select(names).write_csv(path, datetime_format=time_format)


def _midnight(column: str) -> pl.Expr:
    return pl.col(column).dt.date().cast(pl.Datetime("us"))


def _write_mimic_iii(cohort: Cohort, to: Path) -> None:
    def write(name: str, frame: pl.DataFrame, header: str, **columns: object) -> None:
        frame = frame.with_columns(row_id=ROW_NUMBER, **columns).rename(str.upper)
        _write_csv(to / f"{name}.csv", frame, f"row_id subject_id {header}".upper())

    write(
        "PATIENTS",
        cohort.patients,
        "gender dob dod dod_hosp dod_ssn expire_flag",
        dob=_midnight("born"),
        dod=_midnight("dod"),
        dod_hosp=_midnight("deathtime"),
        dod_ssn=_midnight("dod"),
        expire_flag=pl.col("dod").is_not_null().cast(pl.Int8),
    )
    write(
        "ADMISSIONS",
        cohort.admissions,
        "hadm_id admittime dischtime deathtime admission_type admission_location "
        "discharge_location insurance language religion marital_status ethnicity edregtime "
        "edouttime diagnosis hospital_expire_flag has_chartevents_data",
        ethnicity="race",
        has_chartevents_data=1,
    )
    write("DIAGNOSES_ICD", cohort.diagnoses, "hadm_id seq_num icd9_code", icd9_code="icd_code")
    write("PROCEDURES_ICD", cohort.procedures, "hadm_id seq_num icd9_code", icd9_code="icd_code")
    write(
        "PRESCRIPTIONS",
        cohort.prescriptions,
        "hadm_id icustay_id startdate enddate drug_type drug drug_name_poe drug_name_generic "
        "formulary_drug_cd gsn ndc prod_strength dose_val_rx dose_unit_rx form_val_disp "
        "form_unit_disp route",
        startdate=_midnight("starttime"),
        enddate=_midnight("stoptime"),
    )


def _write_omop(cohort: Cohort, to: Path, version: str) -> None:
    """Version 5.4 renames four visit columns and adds two to procedures. Its files are capitals."""
    newer = version == "5.4"

    def write(name: str, frame: pl.DataFrame, header: str, **columns: object) -> None:
        keys = {f"{name}_id": ROW_NUMBER, "person_id": SUBJECT}
        if "hadm_id" in frame:
            keys["visit_occurrence_id"] = VISIT
        _write_csv(to / f"{name.upper() if newer else name}.csv", frame, header, **keys, **columns)

    write(
        "person",
        cohort.patients,
        "person_id gender_concept_id year_of_birth month_of_birth day_of_birth birth_datetime "
        "race_concept_id ethnicity_concept_id location_id provider_id care_site_id "
        "person_source_value gender_source_value gender_source_concept_id race_source_value "
        "race_source_concept_id ethnicity_source_value ethnicity_source_concept_id",
        gender_concept_id=pl.col("gender").replace_strict({"M": 8507, "F": 8532}),
        year_of_birth=pl.col("born").dt.year(),
        race_concept_id=0,
        ethnicity_concept_id=0,
        gender_source_value="gender",
    )
    write(
        "death",
        cohort.patients.drop_nulls("dod"),
        "person_id death_date death_datetime death_type_concept_id cause_concept_id "
        "cause_source_value cause_source_concept_id",
        death_date="dod",
        death_datetime="deathtime",
        death_type_concept_id=EHR_RECORD,
    )
    write(
        "observation_period",
        cohort.patients,
        "observation_period_id person_id observation_period_start_date "
        "observation_period_end_date period_type_concept_id",
        observation_period_start_date=pl.col("first_admitted").dt.date(),
        observation_period_end_date=pl.col("last_discharged").dt.date().dt.offset_by("365d"),
        period_type_concept_id=EHR_RECORD,
    )
    origin, destination = (
        ("admitted_from", "discharged_to") if newer else ("admitting_source", "discharge_to")
    )
    write(
        "visit_occurrence",
        cohort.admissions,
        "visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime "
        "visit_end_date visit_end_datetime visit_type_concept_id provider_id care_site_id "
        f"visit_source_value visit_source_concept_id {origin}_concept_id "
        f"{origin.removesuffix('_source')}_source_value {destination}_concept_id "
        f"{destination}_source_value preceding_visit_occurrence_id",
        visit_concept_id=9201,
        visit_start_date=ADMITTED.dt.date(),
        visit_start_datetime=ADMITTED,
        visit_end_date=DISCHARGED.dt.date(),
        visit_end_datetime=DISCHARGED,
        visit_type_concept_id=EHR_RECORD,
    )
    write(
        "condition_occurrence",
        cohort.diagnoses,
        "condition_occurrence_id person_id condition_concept_id condition_start_date "
        "condition_start_datetime condition_end_date condition_end_datetime "
        "condition_type_concept_id condition_status_concept_id stop_reason provider_id "
        "visit_occurrence_id visit_detail_id condition_source_value condition_source_concept_id "
        "condition_status_source_value",
        condition_concept_id="concept",
        condition_start_date=DISCHARGED.dt.date(),
        condition_start_datetime=DISCHARGED,
        condition_type_concept_id=EHR_RECORD,
        condition_source_value="icd_code",
    )
    write(
        "procedure_occurrence",
        cohort.procedures,
        "procedure_occurrence_id person_id procedure_concept_id procedure_date procedure_datetime "
        f"{'procedure_end_date procedure_end_datetime' if newer else ''} "
        "procedure_type_concept_id modifier_concept_id quantity provider_id visit_occurrence_id "
        "visit_detail_id procedure_source_value procedure_source_concept_id modifier_source_value",
        procedure_concept_id="concept",
        procedure_date="chartdate",
        procedure_type_concept_id=EHR_RECORD,
        procedure_source_value="icd_code",
    )
    write(
        "drug_exposure",
        cohort.prescriptions,
        "drug_exposure_id person_id drug_concept_id drug_exposure_start_date "
        "drug_exposure_start_datetime drug_exposure_end_date drug_exposure_end_datetime "
        "verbatim_end_date drug_type_concept_id stop_reason refills quantity days_supply sig "
        "route_concept_id lot_number provider_id visit_occurrence_id visit_detail_id "
        "drug_source_value drug_source_concept_id route_source_value dose_unit_source_value",
        drug_concept_id="concept",
        drug_exposure_start_date=pl.col("starttime").dt.date(),
        drug_exposure_start_datetime="starttime",
        drug_exposure_end_date=pl.col("stoptime").dt.date(),
        drug_exposure_end_datetime="stoptime",
        drug_type_concept_id=EHR_RECORD,
        drug_source_value="ndc",
    )


def _synthea_patients(cohort: Cohort) -> pl.DataFrame:
    return cohort.patients.select(
        Id=SUBJECT, ID=SUBJECT, BIRTHDATE="born", DEATHDATE="dod", GENDER="gender"
    )


def _synthea_encounters(cohort: Cohort) -> pl.DataFrame:
    """The stays, and the certification that Synthea files some days after each death."""
    stays = cohort.admissions.select(
        Id=VISIT,
        START=ADMITTED,
        STOP=DISCHARGED,
        PATIENT=SUBJECT,
        ENCOUNTERCLASS=pl.lit("inpatient"),
        CODE=pl.lit("32485007"),
        DESCRIPTION=pl.lit("Hospital admission (procedure)"),
    )
    certified = _midnight("dod").dt.offset_by("3d")
    certifications = cohort.patients.drop_nulls("dod").select(
        Id="certification-" + SUBJECT,
        START=certified,
        STOP=certified.dt.offset_by("15m"),
        PATIENT=SUBJECT,
        ENCOUNTERCLASS=pl.lit("wellness"),
        CODE=pl.lit("308646001"),
        DESCRIPTION=pl.lit("Death Certification"),
    )
    return pl.concat([stays, certifications])


def _write_synthea_events(path: Path, frame: pl.DataFrame, header: str, **columns: object) -> None:
    shared = {"PATIENT": SUBJECT, "ENCOUNTER": VISIT, "CODE": "concept"}
    _write_csv(path, frame, header, "%Y-%m-%dT%H:%M:%SZ", **shared, **columns)


def _write_synthea(cohort: Cohort, to: Path) -> None:
    _write_csv(
        to / "patients.csv",
        _synthea_patients(cohort),
        "Id BIRTHDATE DEATHDATE SSN DRIVERS PASSPORT PREFIX FIRST LAST SUFFIX MAIDEN MARITAL RACE "
        "ETHNICITY GENDER BIRTHPLACE ADDRESS CITY STATE COUNTY FIPS ZIP LAT LON "
        "HEALTHCARE_EXPENSES HEALTHCARE_COVERAGE INCOME",
    )
    _write_csv(
        to / "encounters.csv",
        _synthea_encounters(cohort),
        "Id START STOP PATIENT ORGANIZATION PROVIDER PAYER ENCOUNTERCLASS CODE DESCRIPTION "
        "BASE_ENCOUNTER_COST TOTAL_CLAIM_COST PAYER_COVERAGE REASONCODE REASONDESCRIPTION",
        "%Y-%m-%dT%H:%M:%SZ",
    )
    _write_synthea_events(
        to / "conditions.csv",
        cohort.diagnoses,
        "START STOP PATIENT ENCOUNTER CODE DESCRIPTION",
        START=ADMITTED.dt.date(),
    )
    _write_synthea_events(
        to / "procedures.csv",
        cohort.procedures,
        "START STOP PATIENT ENCOUNTER CODE DESCRIPTION BASE_COST REASONCODE REASONDESCRIPTION",
        START=ADMITTED,
        STOP=ADMITTED.dt.offset_by("30m"),
    )
    _write_synthea_events(
        to / "medications.csv",
        cohort.prescriptions,
        "START STOP PATIENT PAYER ENCOUNTER CODE DESCRIPTION BASE_COST PAYER_COVERAGE DISPENSES "
        "TOTALCOST REASONCODE REASONDESCRIPTION",
        START="starttime",
        STOP="stoptime",
        DESCRIPTION="drug",
    )


def _write_old_synthea(cohort: Cohort, to: Path) -> None:
    """An encounter is one date, the day of discharge, and its events bear that date."""
    day = DISCHARGED.dt.date()
    _write_csv(
        to / "patients.csv",
        _synthea_patients(cohort),
        "ID BIRTHDATE DEATHDATE SSN DRIVERS PASSPORT PREFIX FIRST LAST SUFFIX MAIDEN MARITAL RACE "
        "ETHNICITY GENDER BIRTHPLACE ADDRESS",
    )
    _write_csv(
        to / "encounters.csv",
        _synthea_encounters(cohort),
        "ID DATE PATIENT CODE DESCRIPTION REASONCODE REASONDESCRIPTION",
        ID="Id",
        DATE=pl.col("STOP").dt.date(),
    )
    coded = "PATIENT ENCOUNTER CODE DESCRIPTION"
    reasoned = f"{coded} REASONCODE REASONDESCRIPTION"
    _write_synthea_events(to / "conditions.csv", cohort.diagnoses, f"START STOP {coded}", START=day)
    _write_synthea_events(to / "procedures.csv", cohort.procedures, f"DATE {reasoned}", DATE=day)
    _write_synthea_events(
        to / "medications.csv", cohort.prescriptions, f"START STOP {reasoned}", START=day
    )


def _write_meds(cohort: Cohort, to: Path) -> None:
    """MEDS has no visits. Every event bears its stay's discharge time, so a day is a stay."""

    def events(frame: pl.DataFrame, time: pl.Expr, code: pl.Expr) -> pl.DataFrame:
        return frame.select(
            SUBJECT.cast(pl.Int64),
            time=time.cast(pl.Datetime("us")),
            code=code,
            numeric_value=pl.lit(None, pl.Float32),
        )

    icd = pl.format("//ICD//{}//{}", "icd_version", "icd_code")
    dead = cohort.patients.drop_nulls("dod")
    data = pl.concat(
        [
            events(cohort.patients, pl.lit(None), "GENDER//" + pl.col("gender")),
            events(cohort.patients, pl.col("born"), pl.lit("MEDS_BIRTH")),
            events(cohort.diagnoses, DISCHARGED, "DIAGNOSIS" + icd),
            events(cohort.procedures, DISCHARGED, "PROCEDURE" + icd),
            events(cohort.prescriptions, DISCHARGED, "MEDICATION//" + pl.col("drug")),
            events(dead, pl.coalesce("deathtime", _midnight("dod")), pl.lit("MEDS_DEATH")),
        ]
    ).sort("subject_id", "time", maintain_order=True)

    (to / "data").mkdir()
    (to / "metadata").mkdir()
    for shard in range(2):
        data.filter(SUBJECT.mod(2) == shard).write_parquet(to / "data" / f"{shard}.parquet")
    data.select(pl.col("code").unique().sort()).with_columns(
        description=pl.lit(None, pl.String), parent_codes=pl.lit(None, pl.List(pl.String))
    ).write_parquet(to / "metadata" / "codes.parquet")
    about = {"dataset_name": "simulated", "meds_version": "0.4.0"}
    (to / "metadata" / "dataset.json").write_text(json.dumps(about))
