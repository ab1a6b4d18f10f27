"""How good the default model is: on a known hazard, and on public data beside its baselines.

python benchmarks/accuracy.py simulated
python benchmarks/accuracy.py desynpuf FOLDER
python benchmarks/accuracy.py pbc pbcseq.csv      (needs statsmodels)
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe import open_run
from ehrpipe.evaluation.metrics import estimate_metrics
from ehrpipe.evaluation.outcomes import Outcomes
from ehrpipe.evaluation.ranking import auc

EXAMPLES = Path(__file__).parents[1] / "examples"
FOLDS, FIVE_YEARS = 5, 1826
KEY = ["subject_id", "prediction_time"]


def ehrpipe(*arguments: object) -> None:
    command = [sys.executable, "-m", "ehrpipe", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def spelled(estimate: dict[str, float] | None) -> str:
    return "{value:.3f} ({low:.3f} to {high:.3f})".format(**estimate) if estimate else "none"


def print_horizon(title: str, horizon: dict[str, Any]) -> None:
    print(f"{title}, {horizon['days']} days, {horizon['events']:,} held-out events")
    print(f"  BEHRT: AUC {spelled(horizon['auc'])}, O/E {spelled(horizon['observed_expected'])}")
    for rival in horizon["baselines"]:
        difference = spelled(rival["auc_difference"])
        print(f"  {rival['name']}: AUC {spelled(rival['auc'])}; BEHRT less it {difference}")


def simulated(scratch: Path, seed: int) -> None:
    ehrpipe("simulate", scratch / "data", "--subjects", 20_000, "--seed", seed)
    started = time.monotonic()
    ehrpipe("run", scratch / "data", "--out", scratch / "out")
    print(f"The whole run took {time.monotonic() - started:.0f} s")
    run = open_run(scratch / "out")
    print_horizon("Simulated mortality", run.summary["metrics"]["horizons"]["365"])
    truth = pl.read_parquet(scratch / "data" / "truth.parquet")
    rows = run.labels().filter(split="held_out").join(truth, KEY)
    print(f"  the true hazard: AUC {auc(rows['risk_365d'], rows['event'] == 1):.3f}")


def desynpuf(scratch: Path, folder: Path) -> None:
    for task, days in (("readmission", "30"), ("mortality", "365")):
        options = ("--config", EXAMPLES / "desynpuf.yaml", "--task", task, "--no-prefect")
        ehrpipe("run", folder, "--out", scratch, *options)
        print_horizon(f"DE-SynPUF {task}", open_run(scratch).summary["metrics"]["horizons"][days])


def cox_risks(rows: pl.DataFrame) -> np.ndarray:
    """Cumulative incidence of death in `held_out`, from one Cox model per cause on the rest."""
    from statsmodels.duration.hazard_regression import PHReg

    covariates = ("age", pl.col("bili", "albumin", "protime").log(), "edema")
    fitted, held_out = rows.filter(pl.col("split") != "held_out"), rows.filter(split="held_out")
    x, new = (frame.select(covariates).to_numpy() for frame in (fitted, held_out))
    durations, events = fitted["duration_days"].to_numpy(), fitted["event"].to_numpy()
    times = np.unique(durations[events > 0])
    hazards = []  # per cause, (held-out landmarks, times), by Breslow's estimator
    for cause in (1, 2):
        weights = PHReg(durations, x, status=events == cause).fit().params
        at_risk = (durations >= times[:, None]) @ np.exp(x @ weights)
        happened = ((durations == times[:, None]) & (events == cause)).sum(axis=1)
        hazards.append(np.exp(new @ weights)[:, None] * happened / at_risk)
    total = hazards[0] + hazards[1]
    free_before = np.exp(total - total.cumsum(axis=1))
    return (free_before * -np.expm1(-total) * hazards[0] / total).sum(axis=1)


def pbc(scratch: Path, source: Path) -> None:
    """Each subject is held out once. The next fold tunes BEHRT; the Cox model trains on it too."""
    example = runpy.run_path(str(EXAMPLES / "pbc_tables.py"))
    example["write_tables"](source, scratch / "data")
    visits = pl.read_csv(source, infer_schema_length=None).with_columns(
        subject_id=pl.col("id").cast(pl.String),
        date=example["on_day"](pl.col("day")),
        age=pl.col("age") + pl.col("day") / 365.25,
    )
    ids = visits["id"].unique().sort()
    folds, scored = np.random.default_rng(0).permutation(len(ids)) % FOLDS, []
    for fold in range(FOLDS):
        names = np.array(["held_out", "tuning", *["train"] * (FOLDS - 2)])[(folds - fold) % FOLDS]
        pl.DataFrame({"id": ids, "split": names}).write_csv(scratch / "data" / "splits.csv")
        settings = ("--set", "source.splits.file=splits", "--set", "evaluation.baselines=false")
        ehrpipe("run", scratch / "data", "--out", scratch / "out", "--no-prefect", *settings)
        run = open_run(scratch / "out")
        rows = run.labels().join(run.predictions().drop("split"), KEY)
        rows = rows.with_columns(date=pl.col("prediction_time").dt.date())
        rows = rows.join(visits, ["subject_id", "date"])
        scored.append(rows.filter(split="held_out").with_columns(cox=cox_risks(rows)))
    rows = pl.concat(scored).sort("id", "date")
    ended = rows.unique("id")["status"]
    counts = run.summary
    print(
        f"PBC: {counts['subjects']} subjects, {counts['visits']:,} visits, {len(rows):,} landmarks"
    )
    print(
        f"  {counts['ledger']['deaths_in_trial']['kept']} deaths, {(ended == 1).sum()} transplants"
    )
    outcomes = Outcomes(rows["duration_days"].to_numpy(), rows["event"].to_numpy(), FIVE_YEARS)
    subjects, cox = rows["id"].rle_id().to_numpy(), rows["cox"].to_numpy()
    behrt = rows[f"risk_{FIVE_YEARS}d"].to_numpy()
    for name, risk, rivals in (("Cox", cox, {}), ("BEHRT", behrt, {"Cox": cox})):
        found = estimate_metrics(risk, outcomes, subjects, np.random.default_rng(0), rivals)
        shown = ("auc", "concordance", "brier", "observed_expected", "Cox/auc_difference")
        print(f"  {name}: " + ", ".join(f"{k} {spelled(found[k])}" for k in shown if k in found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", choices=["simulated", "desynpuf", "pbc"])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="of the simulated cohort")
    options = parser.parse_args()
    if options.data != "simulated" and options.path is None:
        parser.error(f"{options.data} needs the path of its data")
    with tempfile.TemporaryDirectory() as folder:
        if options.data == "simulated":
            simulated(Path(folder), options.seed)
        else:
            {"desynpuf": desynpuf, "pbc": pbc}[options.data](Path(folder), options.path)
