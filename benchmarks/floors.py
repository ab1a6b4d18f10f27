"""What commands.py holds ehrpipe against: bare libraries that trust every row, and meds-etl."""

import gzip
import hashlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

# meds-etl opens each of these, so it is given them with no rows.
UNSIMULATED = {
    "hosp": "drgcodes hcpcsevents labevents microbiologyevents omr services transfers",
    "icu": "chartevents datetimeevents ingredientevents inputevents outputevents procedureevents",
}


def read(data: str) -> dict[str, pl.DataFrame]:
    texts = {
        path.name.partition(".")[0]: pl.read_csv(
            path, infer_schema=False, truncate_ragged_lines=True
        )
        for path in Path(data).rglob("*.csv*")
    }
    paths = (path for path in Path(data).glob("*.parquet") if path.stem != "truth")
    return texts | {path.stem: pl.read_parquet(path) for path in paths}


def fetch(url: str) -> None:
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        for (name,) in cursor.fetchall():
            cursor.execute(f"SELECT * FROM {name}")
            cursor.fetch_arrow_table()


def digest(out: str) -> None:
    for path in Path(out).rglob("*"):
        if path.is_file():
            hashlib.sha256(path.read_bytes())


def one_subject(data: str, subject: str) -> dict[str, pl.DataFrame]:
    tables = read(data).items()
    return {name: rows.filter(subject_id=subject) for name, rows in tables if "subject_id" in rows}


def in_order(frames: dict[str, pl.DataFrame]) -> None:
    for name in frames.keys() - {"patients", "admissions"}:
        frames[name].join(frames["admissions"], "hadm_id").sort("dischtime")


def tensors(data: str, to: str) -> None:
    """MIMIC-IV's tables to flat arrays, in memory, with no checks, ledger, splits or labels."""

    def table(name: str) -> pl.LazyFrame:
        frame = pl.scan_csv(Path(data, "hosp", f"{name}.csv.gz"), infer_schema=False)
        return frame.with_columns(pl.col("^(subject_id|hadm_id|anchor_(age|year))$").cast(pl.Int32))

    def coded(name: str, template: str, *columns: str) -> pl.LazyFrame:
        return table(name).select(
            "hadm_id", code=pl.format(template, *columns).cast(pl.Categorical)
        )

    discharged = pl.col("dischtime")
    visits = (
        table("admissions")
        .select("subject_id", "hadm_id", discharged.str.to_datetime("%Y-%m-%d %H:%M:%S"))
        .join(table("patients"), on="subject_id")
        .sort("subject_id", "dischtime", "hadm_id")
        .select(
            "hadm_id",
            visit_id=pl.int_range(pl.len(), dtype=pl.Int32).over("subject_id"),
            age=pl.col("anchor_age") + discharged.dt.year() - pl.col("anchor_year"),
        )
        .with_row_index("visit")
        .collect()
    )
    events = pl.concat(
        [
            coded("diagnoses_icd", "DX//ICD{}//{}", "icd_version", "icd_code"),
            coded("procedures_icd", "PR//ICD{}//{}", "icd_version", "icd_code"),
            coded("prescriptions", "RX//{}", "drug"),
        ]
    ).collect()
    vocabulary = (
        events.group_by("code")
        .len()
        .sort("len", pl.col("code").cast(pl.String), descending=[True, False])
        .with_row_index("code_id", offset=1)
    )
    # A visit and a code packed in one integer: a single sort orders the tokens and finds repeats.
    key = (
        events.lazy()
        .join(visits.lazy(), on="hadm_id")
        .join(vocabulary.lazy(), on="code")
        .select((pl.col("visit").cast(pl.Int64) * 2**32 + pl.col("code_id")).sort())
        .collect()
        .to_series()
        .to_numpy()
    )
    key = key[np.diff(key, prepend=-1) != 0]

    visit = key >> 32
    visit_ids = visits["visit_id"].to_numpy()
    out = Path(to)
    out.mkdir()
    np.save(out / "codes.npy", key.astype(np.int32))
    np.save(out / "ages.npy", visits["age"].clip(0, 90).cast(pl.UInt8).to_numpy()[visit])
    np.save(out / "visit_ids.npy", visit_ids[visit])
    first_visits = np.append(np.flatnonzero(visit_ids == 0), len(visits))
    np.save(out / "subject_offsets.npy", np.searchsorted(visit, first_visits))
    vocabulary.write_parquet(out / "vocabulary.parquet")


def meds_etl(data: str, peers: str) -> None:
    """It stops at MEDS, with no checks, labels or tensors."""
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as scratch:
        tables = Path(scratch, "tables", "2.2")
        for folder, names in UNSIMULATED.items():
            (tables / folder).mkdir(parents=True)
            for name in names.split():
                (tables / folder / f"{name}.csv.gz").write_bytes(gzip.compress(b"subject_id\n"))
        for path in Path(data).glob("hosp/*.csv.gz"):
            (tables / "hosp" / path.name).symlink_to(path)
        program, options = Path(peers, "meds-etl/bin/meds_etl_mimic"), ["--backend", "cpp"]
        options += ["--num_proc", str(os.cpu_count())]
        subprocess.run([program, tables.parent, Path(scratch, "meds"), *options], check=True)


def boosting_data(out: str) -> list[tuple]:
    """For each outcome, the rows of `train` in ehrpipe's own features, and who had it."""
    import ehrpipe

    run = ehrpipe.open_run(out)
    features, labels = run.features(), run.labels().filter(split="train")
    labels = labels.join(features.keys.with_row_index(), ["subject_id", "prediction_time"])
    return [
        (features.matrix[rows["index"].to_numpy()], (rows["event"] == 1).to_numpy())
        for rows in labels.partition_by("outcome")
    ]


def boost(outcomes: list[tuple]) -> None:
    """LightGBM's defaults, which are 100 trees, with no tuning, calibration or evaluation."""
    import lightgbm
    from scipy import sparse

    for matrix, is_case in outcomes:
        rows = lightgbm.Dataset(sparse.csr_matrix(matrix), is_case)
        lightgbm.train({"objective": "binary", "verbose": -1}, rows)


def matmul(out: str) -> None:
    """As many operations as a pretraining must do: six for each weight, visit and epoch."""
    summary = json.loads(Path(out, "summary.json").read_text())
    facts, side = summary["pretraining"], 1024
    operations = 6 * facts["parameters"] * summary["visits"] * len(facts["epochs"])
    square = np.ones((side, side), np.float32)
    for _ in range(1 + operations // (2 * side**3)):
        square @ square
