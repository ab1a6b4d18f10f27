"""How good the default model is: on public data beside reference models, and on a known hazard.

python benchmarks/accuracy.py public DATA --work DIR [--only pbc nafld] [--seeds 3] [--set K=V]
python benchmarks/accuracy.py simulated --work DIR [--cohorts 11 12] [--subjects 20000]

DATA holds the folders that cohorts.py names. DIR keeps the output folders and the references, so a
second run fits only what has changed.
"""

import argparse
import hashlib
import time
from pathlib import Path

import cohorts
import numpy as np
import polars as pl
import reference_models

import ehrpipe
from ehrpipe.evaluation.censoring import Outcomes
from ehrpipe.evaluation.metrics import estimate_metrics
from ehrpipe.model.risks import risks_of
from ehrpipe.model.scoring import Scorer
from ehrpipe.simulation.mimic import simulate
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.tables import icd
from ehrpipe.tensors.shards import open_shard

EXAMPLES = Path(__file__).parents[1] / "examples"
KEY = ["subject_id", "prediction_time"]


def held_out_risks(run, out, days):
    """The held-out labels, with the risk of the model in use ("default") and of each member."""
    scorer, folder = Scorer(out / run.summary["model"]["folder"]), Folder.open(out)
    record, parts = records.named_record(folder, run.summary["run"]), []
    for shard, labels in zip(
        *(record.entries(folder, s) for s in ("shards", "labels")), strict=True
    ):
        rows = pl.read_parquet(labels.path("labels.parquet")).filter(split="held_out")
        visits, risks = rows["visit_index"].to_numpy(), {}
        for name, member in scorer.members.items():
            logits = member.logits(open_shard(shard.folder), visits)
            risks[name] = risks_of(logits, scorer.bin_edges_days, [days]).ravel()
        parts.append(rows.select(KEY).with_columns(**risks))
    default = run.predictions().select(*KEY, default=f"risk_{days}d")
    return run.labels().join(default, KEY).join(pl.concat(parts), KEY).sort(KEY)


def kept(work, modules, fit, labels):
    """What `fit` gives for the labels, stored under a digest of them and of the modules' code."""
    sources = (Path(module.__file__).read_text() for module in modules)
    digest = hashlib.sha256("".join([labels.write_csv(), *sources]).encode()).hexdigest()
    path = work / f"references-{digest[:16]}.parquet"
    if not path.exists():
        fit(labels).write_parquet(path)
    return pl.read_parquet(path)


def references(cohort, data, labels, work):
    """The reference models' risks for the held-out landmarks."""

    def fit(labels):
        people, events = cohort.read(data)
        # A date's landmark is at its last instant, and this rounds it down to that date.
        day = (pl.col("prediction_time") - cohort.day_zero).dt.total_days()
        landmarks = labels.join(people, "subject_id", maintain_order="left").with_columns(
            day=day * 1.0, age=pl.col("age") + day / 365.25
        )
        risks = reference_models.reference_risks(events, landmarks, cohort.horizon_days)
        return labels.filter(split="held_out").select(KEY).with_columns(**risks)

    labels = labels.select(*KEY, "duration_days", "event", "split").sort(KEY)
    return kept(work, [cohorts, reference_models, icd], fit, labels)


def print_table(title, by_seed, days, models, rivals):
    """Each figure is the mean over the seeds, and so is each end of an interval."""
    first = by_seed[0]
    outcomes = Outcomes(first["duration_days"].to_numpy(), first["event"].to_numpy(), days)
    subjects = first["subject_id"].rle_id().to_numpy()

    def measured(name, others=()):
        found = [
            estimate_metrics(
                rows[name].to_numpy(),
                outcomes,
                subjects,
                rivals={other: rows[other].to_numpy() for other in others},
            )
            for rows in (by_seed if name in models else [first])
        ]
        return lambda metric, end="value": np.mean([each[metric][end] for each in found])

    figures = {name: measured(name) for name in rivals}
    best = max(rivals, key=lambda name: figures[name]("auc"))
    figures |= {name: measured(name, [best]) for name in models}
    cases = f"{outcomes.is_case.sum():,} cases among {len(first):,} held-out landmarks"
    print(f"\n{title}, {days} days: {cases}, {len(by_seed)} seeds")
    print(f"{'':10}{'AUC':>8}{'Brier':>9}{'O/E':>6}  AUC less that of {best}")
    for name, figure in figures.items():
        line = f"{name:10}{figure('auc'):8.4f}{figure('brier'):9.4f}"
        line += f"{figure('observed_expected'):6.2f}"
        if name in models:
            gain = (figure(f"{best}/auc_difference", end) for end in ("value", "low", "high"))
            line += "  {:+.4f} ({:+.3f} to {:+.3f})".format(*gain)
        print(line, flush=True)


def public(root, work, names, seeds, of_model):
    work.mkdir(parents=True, exist_ok=True)
    for name in names:
        cohort, by_seed = cohorts.COHORTS[name], [[] for _ in range(seeds)]
        data, days = cohort.tables(root, work), cohort.horizon_days
        for number, settings in enumerate(cohort.runs):
            out, config = work / f"{name}-{number}", EXAMPLES / f"{cohort.example}.yaml"
            prepared = ehrpipe.prepare(
                data, out, config=config, task=cohort.task, settings=settings
            )
            for seed, parts in enumerate(by_seed):
                run = ehrpipe.train(out, settings=[f"training.seed={seed}", *of_model])
                print(f"{out.name}, seed {seed}: {run.summary['model']['reason']}", flush=True)
                rows = held_out_risks(run, out, days)
                if cohort.score:
                    rows = rows.with_columns(pl.col(cohort.score).cast(pl.Float64))
                    parts.append(rows.drop_nulls(cohort.score))
                else:
                    theirs = references(cohort, data, prepared.labels(), work)
                    parts.append(rows.join(theirs, KEY))
        models = ["default", *run.summary["model"]["members"]]
        rivals = [cohort.score] if cohort.score else ["logistic", "Cox", "boosting"]
        print_table(name, [pl.concat(parts).sort(KEY) for parts in by_seed], days, models, rivals)


def simulated(options):
    for number in options.cohorts:
        folder = options.work / f"simulated-{options.subjects}-{number}"
        if not (folder / "data" / "truth.parquet").exists():
            simulate(folder / "data", options.subjects, seed=number)
        started = time.process_time()
        run = ehrpipe.run(folder / "data", folder / "out", settings=options.set)
        print(f"{time.process_time() - started:.0f} s of CPU. {run.summary['model']['reason']}")
        truth = pl.read_parquet(folder / "data" / "truth.parquet").select(*KEY, truth="risk_365d")
        rows = held_out_risks(run, folder / "out", 365).join(truth, KEY).sort(KEY)
        models = ["default", *run.summary["model"]["members"]]
        print_table(folder.name, [rows], 365, models, ["truth"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=["public", "simulated"])
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=cohorts.COHORTS, default=cohorts.COHORTS)
    parser.add_argument("--seeds", type=int, default=3, help="of the training")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[11, 12], help="their seeds")
    parser.add_argument("--subjects", type=int, default=20_000)
    parser.add_argument("--set", action="append", default=[], help="a setting of the model")
    options = parser.parse_args()
    if options.benchmark == "simulated":
        simulated(options)
    elif options.data is None:
        parser.error("public needs the folder of the data")
    else:
        public(options.data, options.work, options.only, options.seeds, options.set)
