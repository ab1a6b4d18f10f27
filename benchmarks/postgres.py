"""Times `prepare` from PostgreSQL against the same rows as Parquet plus the server's own COPY.

    python -m benchmarks.postgres --rows 20000000 --rounds 3

It starts a server of its own on 127.0.0.1, and fills it with simulated OMOP tables.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
from adbc_driver_postgresql import dbapi

from benchmarks.measuring import Measure, run
from tests.servers import postgres_server

VISITS_PER_SUBJECT, ROWS_PER_VISIT = 5, 20
_START = f"TIMESTAMP '2015-01-01 08:00' + to_days((visit % {VISITS_PER_SUBJECT} * 200)::INT)"


def tables(rows: int) -> dict[str, str]:
    """Every column is mapped, so that COPY moves exactly what ehrpipe reads."""
    visits = rows // ROWS_PER_VISIT
    subjects = f"range({visits // VISITS_PER_SUBJECT}) t(person_id)"
    link = f"visit // {VISITS_PER_SUBJECT} AS person_id, visit AS visit_occurrence_id"
    return {
        "person": f"""SELECT person_id, 1930 + person_id % 60 AS year_of_birth,
            if(person_id % 2 = 0, 8507, 8532) AS gender_concept_id FROM {subjects}""",
        "death": f"""SELECT person_id, DATE '2017-06-01' + (person_id % 300)::INT AS death_date
            FROM {subjects} WHERE hash(person_id) % 10 = 0""",
        "observation_period": f"""SELECT person_id,
            DATE '2015-01-01' AS observation_period_start_date,
            DATE '2019-12-31' AS observation_period_end_date FROM {subjects}""",
        "visit_occurrence": f"""SELECT {link}, 9201 AS visit_concept_id,
            {_START} AS visit_start_datetime, {_START} + INTERVAL 3 DAY AS visit_end_datetime
            FROM range({visits}) t(visit)""",
        "measurement": f"""SELECT {link}, (3000000 + hash(n) % 500)::INT AS measurement_concept_id,
            {_START} + to_minutes((hash(n, 1) % 4000)::INT) AS measurement_datetime,
            (hash(n, 2) % 20000 / 100)::DOUBLE AS value_as_number, 8840 AS unit_concept_id
            FROM (SELECT n, n // {ROWS_PER_VISIT} AS visit FROM range({rows}) t(n))""",
    }


def fill(url: str, folder: Path, rows: int) -> None:
    folder.mkdir()
    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        for name, select in tables(rows).items():
            path = folder / f"{name}.parquet"
            duckdb.sql(select).write_parquet(str(path))
            for number, batch in enumerate(pq.ParquetFile(path).iter_batches(1_000_000)):
                cursor.adbc_ingest(name, batch, mode="append" if number else "create")
        cursor.executescript("VACUUM ANALYZE")


def copy_seconds(url: str, names: list[str]) -> float:
    """In the server's fastest form, and with no client to wait for."""
    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        start = time.perf_counter()
        for name in names:
            cursor.executescript(f"COPY {name} TO '/dev/null' (FORMAT binary)")
        return time.perf_counter() - start


def prepare(data: str | Path, work: Path) -> tuple[Measure, object]:
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    command = [sys.executable, "-m", "ehrpipe", "prepare", data, "--out", out, "--no-prefect"]
    return run(command, work), json.loads((out / "summary.json").read_text())["ledger"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ratios, peaks = [], []
    with tempfile.TemporaryDirectory() as name, postgres_server() as server:
        work, url = Path(name), f"{server}/postgres"
        fill(url, work / "parquet", options.rows)
        for _ in range(options.rounds):
            files, expected = prepare(work / "parquet", work)
            copy = copy_seconds(url, list(tables(options.rows)))
            database, ledger = prepare(url, work)
            if ledger != expected:
                sys.exit("PostgreSQL and Parquet gave different ledgers.")
            ratios.append(database.seconds / (files.seconds + copy))
            peaks.append(database.peak_bytes)
            print(
                f"Parquet {files.seconds:.1f} s, {files.peak_bytes / 1e9:.2f} GB; "
                f"COPY {copy:.1f} s; "
                f"PostgreSQL {database.seconds:.1f} s, {database.peak_bytes / 1e9:.2f} GB",
                flush=True,
            )
    print(
        f"PostgreSQL / (Parquet + COPY): {statistics.median(ratios):.2f}; "
        f"peak {max(peaks) / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
