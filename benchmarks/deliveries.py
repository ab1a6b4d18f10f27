"""The inputs of prepare.py: one simulated cohort, delivered in several ways."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
from isal import igzip

from ehrpipe.simulation.mimic import simulate

HUGE_VISITS, HUGE_CODES = 2_000, 500
SMALL_FILES = 4_000
# meds-etl opens each of these, so it is given them with no rows.
UNSIMULATED = {
    "hosp": "drgcodes hcpcsevents labevents microbiologyevents omr services transfers",
    "icu": "chartevents datetimeevents ingredientevents inputevents outputevents procedureevents",
}
PARQUET_TYPES = {
    **dict.fromkeys(["subject_id", "hadm_id", "anchor_age", "anchor_year"], pa.int64()),
    **dict.fromkeys(["admittime", "dischtime", "starttime", "stoptime"], pa.timestamp("us")),
    **dict.fromkeys(["chartdate", "dod"], pa.date32()),
}


@dataclass(frozen=True)
class Cohort:
    """Each delivery is made when it is first asked for, and is then kept in `folder`."""

    folder: Path
    subjects: int
    huge_subject: bool = False

    def _made(self, kind: str, make: Callable[[Path], object]) -> Path:
        path = self.folder / f"{kind}-{self.subjects}{'-huge' * self.huge_subject}"
        if not path.exists():
            aside = path.with_suffix(".unfinished")
            shutil.rmtree(aside, ignore_errors=True)
            (aside / "hosp").mkdir(parents=True)
            make(aside)
            aside.rename(path)
        return path

    def _tables(self) -> Iterator[tuple[str, Path]]:
        return ((path.name.partition(".")[0], path) for path in self.csv().glob("hosp/*.csv.gz"))

    def csv(self) -> Path:
        """A gzipped file for each table, as MIMIC-IV comes."""

        def make(data: Path) -> None:
            simulate(data, self.subjects, scenario="benchmark")
            if self.huge_subject:
                add_huge_subject(data)

        return self._made("csv", make)

    def in_folders(self) -> Path:
        """The same files, each in a folder to which a later night can add."""
        return self._made("folders", self._link_in_folders)

    def _link_in_folders(self, data: Path) -> None:
        for table, path in self._tables():
            (data / "hosp" / table).mkdir()
            os.link(path, data / "hosp" / table / "1.csv.gz")

    def next_night(self) -> Path:
        """Every table has gained a file, with the rows of 1% more subjects."""

        def make(data: Path) -> None:
            self._link_in_folders(data)
            simulate(data / "new", self.subjects // 100, seed=1, scenario="benchmark")
            for table, path in self._tables():
                rows = pl.read_csv(data / "new" / "hosp" / path.name, infer_schema=False)
                rows = rows.with_columns(pl.col("^(subject|hadm)_id$").str.replace("^", "9"))
                text = igzip.compress(rows.write_csv().encode())
                (data / "hosp" / table / "2.csv.gz").write_bytes(text)
            shutil.rmtree(data / "new")

        return self._made("night", make)

    def small_files(self) -> Path:
        """The prescriptions, which are two thirds of the rows, are cut into 4,000 files."""

        def make(data: Path) -> None:
            self._link_in_folders(data)
            whole = data / "hosp" / "prescriptions" / "1.csv.gz"
            with igzip.open(whole) as lines:
                count = sum(1 for _ in lines) - 1
            with igzip.open(whole) as lines:
                header = next(lines)
                for n in range(SMALL_FILES):
                    size = count * (n + 1) // SMALL_FILES - count * n // SMALL_FILES
                    text = igzip.compress(b"".join([header, *islice(lines, size)]))
                    whole.with_name(f"part-{n:04d}.csv.gz").write_bytes(text)
            whole.unlink()

        return self._made("small", make)

    def parquet(self) -> Path:
        """With the types that a warehouse would give its IDs and times."""

        def make(data: Path) -> None:
            for table, path in self._tables():
                with igzip.open(path, "rt") as lines:
                    names = next(lines).strip().split(",")
                types = {name: PARQUET_TYPES.get(name, pa.string()) for name in names}
                batches = arrow_csv.open_csv(
                    path,
                    arrow_csv.ReadOptions(block_size=2**25),
                    convert_options=arrow_csv.ConvertOptions(
                        column_types=types, strings_can_be_null=True, null_values=[""]
                    ),
                )
                with pq.ParquetWriter(data / "hosp" / f"{table}.parquet", batches.schema) as writer:
                    for batch in batches:
                        writer.write_batch(batch)

        return self._made("parquet", make)

    def for_meds_etl(self) -> Path:
        def make(data: Path) -> None:
            for folder, tables in UNSIMULATED.items():
                (data / "2.2" / folder).mkdir(parents=True)
                for table in tables.split():
                    empty = igzip.compress(b"subject_id\n")
                    (data / "2.2" / folder / f"{table}.csv.gz").write_bytes(empty)
            for _, path in self._tables():
                os.link(path, data / "2.2" / "hosp" / path.name)

        return self._made("meds-etl", make)


def add_huge_subject(data: Path) -> None:
    """Adds a subject with a million prescriptions, none repeated within a visit."""

    def first_row(table: str) -> pl.DataFrame:
        with igzip.open(data / "hosp" / f"{table}.csv.gz") as file:
            return pl.read_csv(file.readline() + file.readline(), infer_schema=False)

    def times(hours: int) -> list[str]:
        first = datetime(2120, 1, 1, hours)
        return [str(first + timedelta(days=3 * index)) for index in range(HUGE_VISITS)]

    subject = pl.DataFrame({"subject_id": [9_999_999]})
    stays = pl.DataFrame({"hadm_id": range(1, HUGE_VISITS + 1)}).join(subject, how="cross")
    drugs = pl.DataFrame({"drug": [f"Drug {index}" for index in range(HUGE_CODES)]})
    empty = dict.fromkeys(("deathtime", "edregtime", "edouttime"))
    additions = {
        "patients": subject.with_columns(anchor_age=40, anchor_year=2120, dod=None),
        "admissions": stays.with_columns(
            admittime=pl.Series(times(6)), dischtime=pl.Series(times(20)), **empty
        ),
        "prescriptions": stays.with_columns(
            starttime=pl.Series(times(8)), stoptime=pl.Series(times(12))
        ).join(drugs, how="cross"),
    }
    for table, rows in additions.items():
        template = first_row(table)
        rows = rows.join(template.drop(rows.columns), how="cross").select(template.columns)
        path = data / "hosp" / f"{table}.csv.gz"
        longer = path.with_suffix(".longer")
        with igzip.open(path) as source, igzip.open(longer, "wb", compresslevel=1) as target:
            shutil.copyfileobj(source, target)
            target.write(rows.write_csv(include_header=False).encode())
        longer.replace(path)
