"""Reshapes the Mayo Clinic's PBC trial (pbcseq.csv, from R's survival package) into plain tables.

    python examples/pbc_tables.py pbcseq.csv FOLDER
    ehrpipe run FOLDER --out OUT

The task is death within five years, with a liver transplant competing. ehrpipe lets the
subjects' `death` compete with any coded outcome, so that column holds whatever ended the trial
for a subject, and the deaths among those are the outcome's code. An outcome wins the tie.
"""

import sys
from datetime import date
from pathlib import Path

import polars as pl

MEASUREMENTS = ("bili", "albumin", "protime", "chol", "alk.phos", "ast", "platelet")
FINDINGS = ("edema", "ascites", "hepato", "spiders", "stage")

CONFIG = """\
source:
  subject_id: id
  subjects: {file: subjects, birth: birth, sex: sex, death: left_trial}
  visits: {file: visits, end: date}
  events:
    deaths_in_trial: {file: deaths, code: OUTCOME//death, time: date}
    findings: {file: findings, code: "{name}//{value}", time: date}
    labs: {file: labs, code: "LAB//{name}", value: value, time: date}
  follow_up_ends: last_seen
task:
  name: death in five years
  outcome: {codes: OUTCOME//death}
  horizons_days: 1826
"""


def on_day(days: pl.Expr) -> pl.Expr:
    """The trial counts days from enrolment, so everyone enrols on one invented date."""
    return pl.lit(date(1980, 1, 1)) + pl.duration(days=days.round().cast(pl.Int64))


def write_tables(source: Path, folder: Path) -> None:
    rows = pl.read_csv(source, infer_schema_length=None, null_values="NA")
    rows = rows.with_columns(date=on_day(pl.col("day")), last_seen=on_day(pl.col("futime")))
    people = rows.unique("id", keep="first", maintain_order=True)

    def long(columns: tuple[str, ...]) -> pl.DataFrame:
        cells = rows.select("id", "date", pl.col(columns).cast(pl.String))
        return cells.unpivot(index=["id", "date"], variable_name="name").drop_nulls()

    tables = {
        "subjects": people.select(
            "id",
            "sex",
            "last_seen",
            birth=on_day(-365.25 * pl.col("age")),
            left_trial=pl.when(pl.col("status") > 0).then("last_seen"),
        ),
        "visits": rows.select("id", "date"),
        "deaths": people.filter(status=2).select("id", date="last_seen"),
        "findings": long(FINDINGS),
        "labs": long(MEASUREMENTS),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        table.write_csv(folder / f"{name}.csv")
    (folder / "ehrpipe.yaml").write_text(CONFIG)


if __name__ == "__main__":
    write_tables(*map(Path, sys.argv[1:]))
