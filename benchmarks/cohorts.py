"""The public cohorts of the accuracy benchmark, read straight from their published tables.

Each reader gives people (subject_id, age, male) and events (subject_id, day, code, value). Days and
ages count from the cohort's `day_zero`, which is the date that its file in examples/ invents.
"""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

FOLDS = 5


@dataclass(frozen=True)
class Cohort:
    folder: str
    example: str
    horizon_days: int
    read: Callable[[Path], tuple[pl.DataFrame, pl.DataFrame]] | None = None
    day_zero: datetime | None = None
    task: str | None = None
    # The settings of each run. With several runs, every subject is held out in exactly one.
    runs: tuple[dict, ...] = ({},)
    score: str | None = None  # an attribute that holds an existing risk score


def table(path):
    return pl.read_csv(path, infer_schema_length=None, null_values="NA")


def people(rows, subject_id, age, male):
    return rows.select(subject_id=subject_id.cast(pl.String), age=age * 1.0, male=male * 1.0)


def events(rows, subject_id, day, code, value=None):
    value = pl.lit(None) if value is None else value
    columns = {"day": day.cast(pl.Float64), "code": code, "value": value.cast(pl.Float64)}
    return rows.select(subject_id=subject_id.cast(pl.String), **columns)


def measured(rows, subject_id, day, names):
    """Events from a table with a column for each measurement."""
    parts = [events(rows, subject_id, day, pl.lit(name), pl.col(name)) for name in names]
    return pl.concat(parts).drop_nulls("value")


def physionet(folder):
    rows = pl.concat(table(folder / f"set-{name}.csv.gz") for name in "ab")
    rows = rows.filter(pl.col("Parameter") != "", pl.col("Value") != -1)
    stay, name, value = pl.col("RecordID"), pl.col("Parameter"), pl.col("Value")
    first = rows.group_by(stay).agg(
        age=value.filter(name == "Age").first(), male=value.filter(name == "Gender").first()
    )
    clock = pl.col("Time").str.split(":").cast(pl.List(pl.Int64))
    day = (clock.list.first() * 60 + clock.list.last()) / 1440
    results = rows.filter(~name.is_in(["RecordID", "Age", "Gender", "ICUType"]))
    unit = events(rows.filter(name == "ICUType"), stay, day, name + value.cast(pl.String))
    return (
        people(first, stay, pl.col("age"), pl.col("male").fill_null(0.5)),
        pl.concat([events(results, stay, day, name, value), unit]),
    )


def nafld(folder):
    subjects, tests, diagnoses = (table(folder / f"nafld{part}.csv.gz") for part in (1, 2, 3))
    who, day = pl.col("id"), pl.col("days")
    parts = [
        measured(subjects, who, pl.lit(0), ("weight", "height", "bmi")),
        events(tests, who, day, pl.col("test"), pl.col("value")),
        events(diagnoses, who, day, pl.col("event")),
    ]
    return people(subjects, who, pl.col("age"), pl.col("male")), pl.concat(parts)


def rotterdam_gbsg(folder):
    names, size = ("meno", "size", "grade", "nodes", "pgr", "er", "hormon"), pl.col("size")
    classes = {
        "rotterdam": size.replace_strict({"<=20": 0, "20-50": 1, ">50": 2}),
        "gbsg": (size > 20).cast(pl.Int64) + (size > 50),
    }
    rows = pl.concat(
        table(folder / f"{name}.csv.gz")
        .with_columns(size=size_class)
        .select("age", *names, id=pl.format(name + "-{}", "pid"))
        for name, size_class in classes.items()
    )
    who = pl.col("id")
    return people(rows, who, pl.col("age"), pl.lit(0)), measured(rows, who, pl.lit(0), names)


def pbc(folder):
    rows, who = table(folder / "pbcseq.csv"), pl.col("id")
    names = rows.columns[rows.columns.index("ascites") :]
    subjects = people(rows.unique("id"), who, pl.col("age"), pl.col("sex") == "m")
    return subjects, measured(rows, who, pl.col("day"), names)


def desynpuf(folder):
    def unzipped(pattern):
        for path in sorted(folder.glob(pattern)):
            with zipfile.ZipFile(path) as archive:
                yield pl.read_csv(archive.read(archive.namelist()[0]), infer_schema=False)

    def day(column):
        return (pl.col(column).str.to_date("%Y%m%d") - pl.date(2008, 1, 1)).dt.total_days()

    who, left = pl.col("DESYNPUF_ID"), day("NCH_BENE_DSCHRG_DT")
    subjects = pl.concat(unzipped("*Beneficiary*"), how="diagonal").unique("DESYNPUF_ID")
    claims = next(unzipped("*Inpatient*")).filter(SEGMENT="1").sort(who, left)
    claims = claims.with_columns(stay=left - day("CLM_ADMSN_DT"), gap=left.diff().over(who))
    parts = [
        events(claims, who, left, name.rpartition("_")[0] + pl.col(name)).drop_nulls("code")
        for name in claims.columns
        if name.startswith("ICD9_")
    ]
    return (
        people(subjects, who, -day("BENE_BIRTH_DT") / 365.25, pl.col("BENE_SEX_IDENT_CD") == "1"),
        pl.concat([*parts, measured(claims, who, left, ("stay", "gap"))]),
    )


def in_folds(subject_id, group, source):
    """Settings that hold out each fifth of the groups in turn, and tune on a sixth of the rest."""
    return tuple(
        {
            "source.splits.query": (
                f"SELECT DISTINCT {subject_id}, CASE "
                f"WHEN {group}::INTEGER % {FOLDS} = {fold} THEN 'held_out' "
                f"WHEN {group}::INTEGER // {FOLDS} % 6 = 0 THEN 'tuning' "
                f"ELSE 'train' END AS split FROM {source}"
            )
        }
        for fold in range(FOLDS)
    )


COHORTS = {
    "physionet": Cohort("physionet2012", "physionet2012", 180, physionet, datetime(2000, 1, 1, 12)),
    "nafld": Cohort(
        "nafld", "nafld", 1826, nafld, datetime(2000, 7, 1), runs=({"splits.held_out": 0.35},)
    ),
    "gbsg": Cohort("rotterdam-gbsg", "rotterdam-gbsg", 1826, rotterdam_gbsg, datetime(1990, 7, 1)),
    "pbc": Cohort(
        "pbc", "pbc", 1826, pbc, datetime(1980, 1, 1), runs=in_folds("id", "id", "pbcseq")
    ),
    "desynpuf": Cohort("desynpuf", "desynpuf", 30, desynpuf, datetime(2008, 1, 1), "readmission"),
    "eicu": Cohort(
        "eicu-demo",
        "eicu",
        365,
        runs=in_folds("patientunitstayid", "hospitalid", "patient"),
        score="apache",
    ),
}
