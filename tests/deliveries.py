"""Small deliveries written as text, and the pipeline run on them."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import polars as pl
import pytest

from ehrpipe import api
from ehrpipe.errors import DataError

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"
QUICK_MODEL = (
    "model.size=tiny",
    "training.epochs=1",
    "training.cross_validate=false",
    "evaluation.baselines=false",
)
LINEAR = ("model.kind=linear", "evaluation.baselines=false", "splits.held_out=0.4")

# The start of a script, which hides what a bare GPU image lacks.
WITH_ONLY_TRAINING_LIBRARIES = """
import sys
class NoPandas:  # pyarrow's compiled import would take the None below for the module
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
import pyarrow
pyarrow.array([0])
sys.meta_path.remove(NoPandas)
absent = "polars pandera great_expectations prefect pydantic pandas sklearn isal rich"
absent += " pytest lightgbm duckdb"
sys.modules.update(dict.fromkeys(absent.split()))
"""

MAPPING = """
source:
  subject_id: id
  visit_id: visit?
  subjects: {file: subjects, birth: birth, death: death, sex: "sex?"}
  visits: {file: visits, start: start, end: end, kind: "kind?"}
  events:
    events: {file: events, code: code, time: "time?", value: "value?", unit: "unit?"}
  follow_up_ends: 2025-12-31
vocabulary: {min_subjects: 1}
validation:
  max_faulty_share: 1
  thresholds: {outcome_found: {fail: 1}, cohort_not_empty: {fail: 1}}
"""
DEFAULT_TABLES = {
    "subjects": "id,birth,death\na,1950-06-15,",
    "visits": "id,visit,start,end\na,v1,2020-01-01,2020-01-05",
    "events": "id,visit,code\na,v1,X",
}


def deliver(folder, mapping=MAPPING, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ehrpipe.yaml").write_text(dedent(mapping))
    for name, text in (DEFAULT_TABLES | tables).items():
        content = text if isinstance(text, bytes) else (dedent(text).strip() + "\n").encode()
        (folder / f"{name}.csv").write_bytes(content)
    return folder


def hospital(folder, subjects=1200, year=2020, death_rates=(0.7, 0.1)):
    """Half of the subjects have the code SICK and the first of these rates, and half are WELL."""
    draw = np.random.default_rng(0)
    sick, chance = (draw.random(1200)[:subjects] for _ in range(2))
    ids, dies = [f"s{n}" for n in range(subjects)], chance < np.where(sick < 0.5, *death_rates)
    tables = {
        "subjects": {"birth": "1950-01-01", "death": np.where(dies, f"{year}-04-01", "")},
        "visits": {"visit": ids, "start": f"{year}-01-01", "end": f"{year}-01-05"},
        "events": {"visit": ids, "code": np.where(sick < 0.5, "SICK", "WELL")},
    }
    texts = {name: pl.DataFrame({"id": ids} | rest).write_csv() for name, rest in tables.items()}
    return deliver(folder, **texts)


def run(command, data, out, *overrides, **options):
    return getattr(api, command)(data, out, settings=overrides, **options)


def predicted(data, model, to, *overrides, **options):
    """The summary that `predict` leaves beside its scores."""
    api.predict(data, model, to, settings=overrides, **options)
    return json.loads(to.with_suffix(".summary.json").read_text())


def validate(data, out, *overrides, **options):
    return run("validate", data, out, *overrides, **options)


def refused(data, out, *overrides, error=DataError, command="prepare", **options):
    """The message with which the run was refused."""
    with pytest.raises(error) as caught:
        run(command, data, out, *overrides, **options)
    return str(caught.value)


def checks(summary):
    return {c["name"]: (c["status"], c["failed"], c["total"]) for c in summary["checks"]}


def raised(summary):
    """The failing count of each check that did not pass."""
    quiet = ("pass", "not_applicable")
    return {c["name"]: c["failed"] for c in summary["checks"] if c["status"] not in quiet}


def visit_codes(result):
    visits = result.tokens().group_by("subject_id", "visit_id", maintain_order=True).agg("code")
    return visits["code"].to_list()


def outcomes(result):
    labels = result.labels().with_columns(pl.col("prediction_time").dt.strftime("%F"))
    return labels.select("subject_id", "prediction_time", "duration_days", "event").rows()


def copy_tables(source, target):
    return Path(shutil.copytree(source, target))


def edit_table(folder, name, change):
    """Rewrites one table of a cohort in MIMIC-IV's layout."""
    path = folder / "hosp" / f"{name}.csv.gz"
    rows = change(pl.read_csv(path, infer_schema=False))
    path.write_bytes(gzip.compress(rows.write_csv().encode(), 1, mtime=0))
    return rows


def command_line(*arguments):
    return [sys.executable, "-m", "ehrpipe", *map(str, arguments)]


def ehrpipe(*arguments, **options):
    return subprocess.run(
        command_line(*arguments), capture_output=True, text=True, timeout=600, **options
    )
