"""The inputs of commands.py. Each is made when it is first asked for, and is then kept."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import duckdb
import polars as pl
import pyarrow.parquet as pq
import yaml
from isal import igzip

from ehrpipe.simulation.mimic import simulate
from tests.servers import postgres_server

ROOT = Path(__file__).resolve().parents[1]
PUBLIC_DATA = Path(os.environ.get("EHRPIPE_PUBLIC_DATA", ROOT.parent / "shared" / "data"))
SIZES = ("tiny", "small", "large")


@dataclass(frozen=True)
class Input:
    name: str
    make: Callable[[Path, int], object]  # fills a folder for so many subjects
    subjects: tuple[int, ...]  # for each of SIZES. A public cohort has one size.

    def count(self, size: str) -> int:
        return self.subjects[min(SIZES.index(size), len(self.subjects) - 1)]

    def folder(self, kept_in: Path, size: str) -> Path:
        path = kept_in / f"{self.name}-{self.count(size)}"
        if not path.exists():
            aside = path.with_suffix(".unfinished")
            shutil.rmtree(aside, ignore_errors=True)
            aside.mkdir(parents=True)
            self.make(aside, self.count(size))
            aside.rename(path)
        return path


def public(cohort: str, subjects: int) -> Input:
    def make(folder: Path, _: int) -> None:
        shutil.copytree(PUBLIC_DATA / cohort, folder, dirs_exist_ok=True)
        folder.chmod(0o755)
        shutil.copyfile(ROOT / "examples" / f"{cohort}.yaml", folder / "ehrpipe.yaml")

    return Input(cohort, make, (subjects,))


def mimic(folder: Path, subjects: int) -> None:
    """About 100 rows a subject, with 37,000 codes, in a gzipped file for each table."""
    simulate(folder, subjects, scenario="benchmark")


def in_many_files(folder: Path, subjects: int) -> None:
    """The prescriptions, which are two thirds of the rows, in files of 1,000 rows."""
    mimic(folder, subjects)
    whole, parts = folder / "hosp" / "prescriptions.csv.gz", folder / "hosp" / "prescriptions"
    parts.mkdir()
    with igzip.open(whole) as lines:
        header = next(lines)
        for number, rows in enumerate(iter(lambda: b"".join(islice(lines, 1000)), b"")):
            (parts / f"part-{number:05d}.csv.gz").write_bytes(igzip.compress(header + rows))
    whole.unlink()


def with_faults(folder: Path, subjects: int) -> None:
    """No prescription can be used, for its subject, its time or its number of cells."""
    mimic(folder, subjects)
    table, row = folder / "hosp" / "prescriptions.csv.gz", pl.int_range(pl.len())
    rows = pl.read_csv(table, infer_schema=False).select(pl.all().str.replace_all('[,"]', " "))
    faults = {"subject_id": "x{}", "starttime": "soon {}", "drug": "{},too many"}
    rows.with_columns(
        pl.when(row % 3 == number).then(pl.format(text, row)).otherwise(column).alias(column)
        for number, (column, text) in enumerate(faults.items())
    ).write_csv(table.with_suffix(""), quote_style="never")
    table.unlink()


def write_parquet(folder: Path, **queries: str) -> None:
    for name, query in queries.items():
        duckdb.sql(query).write_parquet(str(folder / f"{name}.parquet"))


def stays(
    folder: Path, subjects: int, *, visits: int, days: int, rows: int, codes: int, task: dict
) -> None:
    """Each subject has so many stays of so many days, each with so many results.

    The frail have higher values and rarer codes, and more often die as their last stay ends.
    """
    start = f"TIMESTAMP '2015-01-01 08:00' + to_days((id % 700 + visit * {days + 90})::INT)"
    people = f"""(SELECT id, hash(id) % 1000 / 1000 AS frailty,
        hash(id, 'death') % 1000 / 1000 < frailty ** 3 AS dies FROM range({subjects}) t(id))"""
    admitted = f"""(SELECT *, {start} AS start, start + to_days({days}) AS "end"
        FROM {people}, range({visits}) t(visit))"""
    write_parquet(
        folder,
        people=f"""SELECT id, make_date(1930 + id % 60, 1, 1) AS birth,
            if(dies, "end", NULL) AS death FROM {admitted} WHERE visit = {visits - 1}""",
        stays=f'SELECT id, start, "end" FROM {admitted}',
        results=f"""SELECT id, start + to_minutes(n * {days * 1440} // {rows}) AS time,
            floor({codes + 1} ** (draw ** (1.2 - 0.4 * frailty)))::INT AS code,
            round(frailty + hash(n, visit, id) % 1000 / 100, 2) AS value
            FROM (SELECT *, hash(id, visit, n) % 1000000 / 1e6 AS draw
                FROM {admitted}, range({rows}) t(n))""",
    )
    results = {"file": "results", "code": "LAB//{code}", "value": "value", "time": "time"}
    source = {
        "subject_id": "id",
        "subjects": {"file": "people", "birth": "birth", "death": "death"},
        "visits": {"file": "stays", "start": "start", "end": "end"},
        "events": {"results": results},
        "follow_up_ends": "2020-12-31",
    }
    config = {"source": source, "task": task, "splits": {"held_out": 0.3}}
    (folder / "ehrpipe.yaml").write_text(yaml.safe_dump(config))


def omop(folder: Path, subjects: int) -> None:
    """Five visits a subject, each with 20 measurements. Every column is mapped."""
    people = f"range({subjects}) t(person_id)"
    link = "visit // 5 AS person_id, visit AS visit_occurrence_id"
    start = "TIMESTAMP '2015-01-01 08:00' + to_days((visit % 5 * 200)::INT)"
    write_parquet(
        folder,
        person=f"""SELECT person_id, 1930 + person_id % 60 AS year_of_birth,
            if(person_id % 2 = 0, 8507, 8532) AS gender_concept_id FROM {people}""",
        death=f"""SELECT person_id, DATE '2017-06-01' + (person_id % 300)::INT AS death_date
            FROM {people} WHERE hash(person_id) % 10 = 0""",
        observation_period=f"""SELECT person_id,
            DATE '2015-01-01' AS observation_period_start_date,
            DATE '2019-12-31' AS observation_period_end_date FROM {people}""",
        visit_occurrence=f"""SELECT {link}, 9201 AS visit_concept_id,
            {start} AS visit_start_datetime, {start} + INTERVAL 3 DAY AS visit_end_datetime
            FROM range({5 * subjects}) t(visit)""",
        measurement=f"""SELECT {link}, (3000000 + hash(n) % 500)::INT AS measurement_concept_id,
            {start} + to_minutes((hash(n, 1) % 4000)::INT) AS measurement_datetime,
            (hash(n, 2) % 20000 / 100)::DOUBLE AS value_as_number, 8840 AS unit_concept_id
            FROM (SELECT n, n // 20 AS visit FROM range({100 * subjects}) t(n))""",
    )


@contextmanager
def in_postgres(folder: Path) -> Iterator[str]:
    """The URL of a server of our own on 127.0.0.1, which holds the folder's tables."""
    from adbc_driver_postgresql import dbapi

    with postgres_server() as server:
        url = f"{server}/postgres"
        with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
            for path in folder.glob("*.parquet"):
                for number, batch in enumerate(pq.ParquetFile(path).iter_batches(1_000_000)):
                    cursor.adbc_ingest(path.stem, batch, mode="append" if number else "create")
            cursor.executescript("VACUUM ANALYZE")
        yield url


DEATH = {"name": "death", "outcome": "death", "horizons_days": [365]}
DAILY = {
    "name": "death in the stay",
    "landmarks": {"after_visit_start": [f"{day}d" for day in range(1, 30)]},
    "outcome": {"event": "death", "until": "discharge"},
    "horizons_days": [30],
}
FIRST_CODES = {
    "name": "first codes",
    "outcomes": {f"code_{code}": {"codes": [f"LAB//{code}"]} for code in range(20, 40)},
    "horizons_days": [365],
}

SIMULATED = Input("simulated", simulate, (300, 3_000, 30_000))
FEW = Input("simulated", simulate, (300, 500, 5_000))
# Other patients than the models learnt from, with many who can be on a worklist.
NEW = Input("hospital", partial(simulate, seed=1, scenario="hospital"), SIMULATED.subjects)
MIMIC = Input("mimic", mimic, (300, 50_000, 500_000))
MANY_FILES = Input("many-files", in_many_files, (300, 5_000, 50_000))
FAULTY = Input("faulty", with_faults, (300, 1_500, 15_000))
OMOP = Input("omop", omop, (300, 10_000, 100_000))
MANY_CODES = Input(
    "many-codes",
    partial(stays, visits=4, days=3, rows=60, codes=200_000, task=DEATH),
    (200, 1_000, 10_000),
)
LONG_STAYS = Input(
    "long-stays",
    partial(stays, visits=1, days=30, rows=7_200, codes=30, task=DAILY),
    (60, 200, 2_000),
)
MANY_OUTCOMES = Input(
    "many-outcomes",
    partial(stays, visits=4, days=3, rows=10, codes=300, task=FIRST_CODES),
    (200, 1_000, 10_000),
)
PBC, NAFLD = public("pbc", 312), public("nafld", 17_549)
PHYSIONET = public("physionet2012", 8_000)
