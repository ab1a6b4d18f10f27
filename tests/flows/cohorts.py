"""Small deliveries in which a subject ID and a bad cell carry a marker that must never be shown."""

import json

import polars as pl

from ehrpipe.simulation.mimic import simulate
from tests.deliveries import edit_table

MARKER = "Zq7Confidential"
CONFIG = """
model: {size: tiny, max_length: 64}
training: {epochs: 1, device: cpu, cross_validate: false}
evaluation: {baselines: false}
"""
ENDLESS = ("training.epochs=100000", "training.patience=100000")


def as_options(settings):
    return [f"--set={setting}" for setting in settings]


def deliver(folder, unreadable_visits):
    simulate(folder, 150, seed=2)
    (folder / "ehrpipe.yaml").write_text(CONFIG)
    for path in folder.glob("hosp/*.csv.gz"):
        if "subject_id" in pl.read_csv(path, infer_schema=False).columns:
            name = path.name.removesuffix(".csv.gz")
            edit_table(folder, name, lambda t: t.with_columns(pl.col("subject_id") + MARKER))
    spoiled = pl.when(pl.int_range(pl.len()) < unreadable_visits).then(pl.lit(MARKER))
    time = spoiled.otherwise("admittime").alias("admittime")
    edit_table(folder, "admissions", lambda rows: rows.with_columns(time))
    return folder


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def files_with_marker(*places):
    files = [path for place in places for path in (place, *place.rglob("*")) if path.is_file()]
    assert files
    return [path for path in files if MARKER.encode() in path.read_bytes()]
