"""The floor for preparation: MIMIC-IV tables to flat arrays, in memory, trusting every row.

    python benchmarks/bare_polars.py DATA OUT

It has no checks, no ledger, no splits, no labels and no store.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl


def main(data: Path, out: Path) -> None:
    def table(name: str) -> pl.LazyFrame:
        whole_numbers = ("subject_id", "hadm_id", "anchor_age", "anchor_year")
        if (parquet := data / "hosp" / f"{name}.parquet").exists():
            frame = pl.scan_parquet(parquet)
        else:
            frame = pl.scan_csv(data / "hosp" / f"{name}.csv.gz", infer_schema=False)
        return frame.with_columns(pl.col(f"^({'|'.join(whole_numbers)})$").cast(pl.Int32))

    def coded(name: str, template: str, *columns: str) -> pl.LazyFrame:
        return table(name).select(
            "hadm_id", code=pl.format(template, *columns).cast(pl.Categorical)
        )

    discharged = pl.col("dischtime")
    is_text = not (data / "hosp" / "admissions.parquet").exists()
    parsed = discharged.str.to_datetime("%Y-%m-%d %H:%M:%S") if is_text else discharged
    visits = (
        table("admissions")
        .select("subject_id", "hadm_id", parsed)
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
    out.mkdir(parents=True, exist_ok=True)
    np.save(out / "codes.npy", key.astype(np.int32))
    np.save(out / "ages.npy", visits["age"].clip(0, 90).cast(pl.UInt8).to_numpy()[visit])
    np.save(out / "visit_ids.npy", visit_ids[visit])
    first_visits = np.append(np.flatnonzero(visit_ids == 0), len(visits))
    np.save(out / "subject_offsets.npy", np.searchsorted(visit, first_visits))
    vocabulary.write_parquet(out / "vocabulary.parquet")
    print(f"{len(first_visits) - 1} subjects, {len(key)} tokens, {len(vocabulary)} codes")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
