"""The public cohorts of the accuracy benchmark, read straight from their published tables.

Each reader gives people (subject_id, age, male) and events (subject_id, day, code, value). Days and
ages count from the cohort's `day_zero`, which is the date that its file in examples/ invents.
Where ehrpipe's models get the ancestors of ICD codes, these events have them too.
"""

import shutil
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import polars as pl

from ehrpipe.tables.icd import GROUP, icd_ancestors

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
    gather: Callable[[Path, Path], None] | None = None  # fills a folder from several published ones

    def tables(self, root, work):
        if self.gather is None:
            return root / self.folder
        made = work / f"{self.folder}-tables"
        made.mkdir(exist_ok=True)
        self.gather(root, made)
        return made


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


def with_ancestors(rows, family, *, is_procedure=False):
    """The events again under each ancestor of their ICD-9 code, but for one that repeats it."""
    lines = [
        (code, name)
        for code in rows["code"].unique()
        for name in (family + code, *icd_ancestors(family, code, is_procedure=is_procedure))
        if name != GROUP + code.replace(".", "")
    ]
    names = pl.DataFrame(lines, ["code", "name"], orient="row")
    return rows.join(names, "code").with_columns(code="name").drop("name")


def set_c_as_b(root, made):
    """The example fits on set A and tests on set B. Here its A is both of those, and its B is C."""
    for kind in ("set", "Outcomes"):
        paths = sorted(root.glob(f"physionet2012*/{kind}-?.csv.gz"), key=lambda path: path.name)
        a, b, c = (pl.read_csv(path, infer_schema=False) for path in paths)
        pl.concat([a, b]).write_csv(made / f"{kind}-a.csv")
        c.write_csv(made / f"{kind}-b.csv")


def with_hourly_values(root, made):
    for path in (*(root / "eicu-demo").glob("*.csv.gz"), root / "eicu-demo-hourly" / "dyn.parquet"):
        shutil.copyfile(path, made / path.name)


def physionet(folder):
    rows = pl.concat(map(table, sorted(folder.glob("set-?.csv*"))))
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
    parts = []
    for kind in ("ICD9_DGNS", "ICD9_PRCDR"):
        columns = (pl.col(name) for name in claims.columns if name.startswith(kind))
        coded = pl.concat(events(claims, who, left, column) for column in columns).drop_nulls(
            "code"
        )
        parts.append(with_ancestors(coded, kind, is_procedure=kind == "ICD9_PRCDR"))
    return (
        people(subjects, who, -day("BENE_BIRTH_DT") / 365.25, pl.col("BENE_SEX_IDENT_CD") == "1"),
        pl.concat([*parts, measured(claims, who, left, ("stay", "gap"))]),
    )


def flchain(folder):
    rows, who = table(folder / "flchain.csv.gz").with_row_index("id", 1), pl.col("id")
    names = ("kappa", "lambda", "flc.grp", "creatinine", "mgus")
    subjects = people(rows, who, pl.col("age"), pl.col("sex") == "M")
    return subjects, measured(rows, who, pl.lit(0), names)


def mgus2(folder):
    rows, who = table(folder / "mgus2.csv.gz"), pl.col("id")
    subjects = people(rows, who, pl.col("age"), pl.col("sex") == "M")
    return subjects, measured(rows, who, pl.lit(0), ("hgb", "creat", "mspike"))


def diabetes130(folder):
    rows = pl.read_csv(folder / "diabetic_data.csv.gz", infer_schema=False, null_values="?")
    rows = rows.filter(
        ~pl.col("discharge_disposition_id").cast(int).is_in([11, 13, 14, 19, 20, 21])
    )
    who = pl.col("patient_nbr")
    rows = rows.sort(pl.col("encounter_id").cast(int))
    rows, day = rows.with_columns(day=pl.int_range(pl.len()).over(who) * 45), pl.col("day")
    counts = [name for name in rows.columns if name.startswith(("num", "time_in"))]
    drugs = rows.columns[rows.columns.index("max_glu_serum") : rows.columns.index("readmitted")]
    facts = ["admission_type_id", "discharge_disposition_id", "admission_source_id", "payer_code"]
    parts = [
        events(rows.filter(~pl.col(name).is_in(["No", "None"])), who, day, name + pl.col(name))
        for name in (*facts, "medical_specialty", *drugs)
    ]
    coded = pl.concat(events(rows, who, day, pl.col(f"diag_{n}").str.zfill(3)) for n in (1, 2, 3))
    parts += [with_ancestors(coded.drop_nulls("code"), "ICD9//"), measured(rows, who, day, counts)]
    age = pl.col("age").str.extract(r"(\d+)").cast(int) + 5
    first = rows.unique("patient_nbr", keep="first")
    return people(first, who, age, pl.col("gender") == "Male"), pl.concat(parts)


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
    "physionet-c": Cohort(
        "physionet2012-c",
        "physionet2012",
        180,
        physionet,
        datetime(2000, 1, 1, 12),
        gather=set_c_as_b,
    ),
    "nafld": Cohort(
        "nafld", "nafld", 1826, nafld, datetime(2000, 7, 1), runs=({"splits.held_out": 0.35},)
    ),
    "gbsg": Cohort("rotterdam-gbsg", "rotterdam-gbsg", 1826, rotterdam_gbsg, datetime(1990, 7, 1)),
    "pbc": Cohort(
        "pbc", "pbc", 1826, pbc, datetime(1980, 1, 1), runs=in_folds("id", "id", "pbcseq")
    ),
    "flchain": Cohort(
        "flchain", "flchain", 3652, flchain, datetime(2000, 7, 1), runs=({"splits.held_out": 0.35},)
    ),
    "mgus2": Cohort(
        "mgus2", "mgus2", 3652, mgus2, datetime(1980, 7, 1), runs=in_folds("id", "id", "mgus2")
    ),
    "diabetes130": Cohort("diabetes130", "diabetes130", 30, diabetes130, datetime(2000, 7, 1)),
    "desynpuf": Cohort("desynpuf", "desynpuf", 30, desynpuf, datetime(2008, 1, 1), "readmission"),
    "eicu": Cohort(
        "eicu-demo",
        "eicu",
        365,
        runs=in_folds("patientunitstayid", "hospitalid", "patient"),
        score="apache",
        gather=with_hourly_values,
    ),
}
