"""Where pretraining pays: ehrpipe's defaults on public data, beside rivals with the same ancestors.

python benchmarks/pretraining.py DATA --work DIR [--only PART ...] [--models NAME ...] [--set K=V]

diagnoses   MEPS: 50 first diagnoses and admission, beside one boosted model for each
revisions   MEPS: trained on ICD-9 or on ICD-10, and scored on ICD-10
tenth-2012  PhysioNet 2012, sets A and B to C, with the labels of a tenth of the stays
tenth-2019  PhysioNet 2019, sepsis at every hour, likewise
sepsis      The same with all labels
hospitals   The same from hospital A to hospital B
eicu        Death in hospital in five folds of hospitals, beside APACHE IVa

DIR keeps the output folders and the rivals' risks, so a second run fits only what has changed. The
times are those of the stages that ran. `--models` with no name fits the rivals alone.
"""

import argparse
import time
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path

import accuracy
import boosted_rivals
import cohorts
import numpy as np
import polars as pl
import yaml
from accuracy import EXAMPLES, KEY
from sklearn.metrics import roc_auc_score

import ehrpipe
from ehrpipe.durations import parse_days
from ehrpipe.tables import icd

ALONE = "evaluation.baselines=false"  # or the linear model and the trees are fitted as well
MODELS = {
    "pretrained": ["model.kind=pretrained", ALONE],
    "untaught": ["model.kind=behrt", "training.pretraining_epochs=0", ALONE],
    "behrt": ["model.kind=behrt", ALONE],
    "linear": ["model.kind=linear", ALONE],
    "default": [],
}
DIAGNOSES = 50
# Categories that mean much the same in both revisions, as ICD-9: ICD-10.
PAIRS = {
    "401": "I10", "272": "E78", "250": "E11", "719": "M25", "724": "M54", "460": "J00",
    "473": "J32", "382": "H66", "300": "F41", "311": "F32", "493": "J45", "599": "N39",
    "729": "M79", "490": "J40", "414": "I25", "486": "J18", "367": "H52", "246": "E07",
    "389": "H91", "314": "F90",
}  # fmt: skip
SECOND_YEAR = pl.col("file_year") > pl.col("panel").cast(pl.Int16) + 1995


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


@contextmanager
def timed(title):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{title}: {wall:.0f} s, and {cpu:.0f} s of CPU", flush=True)


def compare(options, name, data, config, horizon, rival, models, folder=None):
    """By model and outcome, the held-out AUC. No landmark of these cohorts is censored.

    `rival` gives risks for the held-out rows of the labels. Parts with one `folder` share stages.
    """
    path, out = options.work / f"{name}.yaml", options.work / (folder or name)
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    with timed(f"{name}, prepare"):
        prepared = ehrpipe.prepare(data, out, config=path, settings=options.set)
    key, days = ["outcome", *KEY], parse_days(horizon)
    labels = prepared.labels().select(*key, "duration_days", "event", "split").sort(key)
    labels = labels.with_columns(is_case=(pl.col("event") == 1) & (pl.col("duration_days") <= days))
    with timed(f"{name}, boosting"):
        risks = rival(labels)
    held_out = labels.filter(split="held_out")

    def aucs(rows, column):
        by_outcome = held_out.join(rows, key, "left").partition_by("outcome", as_dict=True)
        return {
            o: roc_auc_score(part["is_case"], part[column]) for (o,), part in by_outcome.items()
        }

    found = {"boosting": aucs(risks, "boosting")}
    for model in models if options.models is None else options.models:
        if model == "pretrained":
            with timed(f"{name}, pretrain"):
                ehrpipe.pretrain(data, out, config=path, settings=options.set)
        with timed(f"{name}, {model}"):
            run = ehrpipe.train(out, run=prepared.summary["run"], settings=MODELS[model])
        print(run.summary["model"]["reason"])
        found[model] = aucs(run.predictions(), f"risk_{horizon}")
        if model == "default":
            for outcome, metrics in run.summary["metrics"]["outcomes"].items():
                [figures] = (h for h in metrics["horizons"].values() if h["days"] == days)
                for member in filter(lambda member: member["auc"], figures["members"]):
                    found.setdefault(f"- {member['name']}", {})[outcome] = member["auc"]["value"]
    print(f"{name}: {held_out['is_case'].sum():,} cases among {len(held_out):,} held-out labels")
    pl.DataFrame([{"model": m} | by for m, by in found.items()]).write_csv(path.with_suffix(".csv"))
    return found


def print_aucs(found):
    """Admission stands alone, and the other outcomes are averaged."""
    for title, is_admission in (("AUC", False), ("AUC of admission", True)):
        chosen = {
            model: [
                auc for outcome, auc in aucs.items() if (outcome == "admission") == is_admission
            ]
            for model, aucs in found.items()
        }
        if rivals := chosen["boosting"]:
            print(f"{title}, the mean of {len(rivals)}" if rivals[1:] else title)
            for model, aucs in chosen.items():
                print(f"  {model:20}{np.mean(aucs):.4f}  {np.mean(aucs) - np.mean(rivals):+.4f}")


# MEPS


def names_of(code):
    """An ICD-9 code counts as its group, which is the same thing and which ICD-10 can reach."""
    revision, _, bare = code.partition("//")
    ancestors = icd.icd_ancestors(f"{revision}//", bare)
    return ancestors if revision == "icd9" and ancestors else [code, *ancestors]


def on_meps(options, name, config, outcomes, models):
    data = options.data / "meps"
    first = {f"icd9 {nine}": {"codes": codes} for nine, codes in outcomes.items()}
    config["task"]["outcomes"] = {"admission": config["task"]["outcomes"]["admission"]} | first

    def fit(labels):
        people = labels.select(person=pl.col("subject_id").unique().sort())
        x, risks = boosted_rivals.first_year(data, people, names_of), []
        for rows in labels.partition_by("outcome"):
            at_risk = x[people["person"].search_sorted(rows["subject_id"]).to_numpy()]
            is_case, split = rows["is_case"].to_numpy(), rows["split"].to_numpy()
            found = boosted_rivals.boosted_risks(at_risk, is_case, split, fewest_in_leaf=50)
            risks.append(rows.filter(split="held_out").with_columns(boosting=found))
        return pl.concat(risks)

    rival = partial(accuracy.kept, options.work, [boosted_rivals, icd], fit)
    found = compare(options, name, data, config, "365d", rival, models)
    print_aucs(found)
    return found


def diagnoses(options):
    """The commonest in the panels that are learnt from. MEPS dropped some codes in 2013."""
    config, data = example("meps"), options.data / "meps"
    visits = pl.read_parquet(data / "visits.parquet").select("visit", "panel", "file_year")
    rows = pl.read_parquet(data / "diagnoses.parquet").join(visits, "visit")
    rows = rows.filter(pl.col("icd9").str.contains(r"^\d"))  # V and E codes name no disease
    rows = rows.filter(pl.col("file_year").max().over("icd9") == pl.col("file_year").max())
    learnt = rows.filter(pl.col("panel").is_in([12, 15, 16, 17]))
    new = learnt.group_by("person", "icd9").agg(is_new=SECOND_YEAR.all()).filter("is_new")
    codes = new.group_by("icd9").len().sort("len", "icd9", descending=True)["icd9"][:DIAGNOSES]
    outcomes = {code: [f"ICD9CM//{code}"] for code in codes}
    on_meps(options, "diagnoses", config, outcomes, ["pretrained", "default"])


def revisions(options):
    """Panel 19 has 12,434 people with a landmark and panel 21 has 12,311. Panel 22 is held out."""
    outcomes = {nine: [f"ICD9CM//{nine}", f"ICD10CM//{ten}"] for nine, ten in PAIRS.items()}
    found = {}
    for name, panel in (("from-icd9", 19), ("from-icd10", 21)):
        config = example("meps")
        config["source"]["subjects"]["where"]["panel"] = [panel, 22]
        config["splits"]["held_out_where"]["panel"] = [22]
        found[name] = on_meps(options, name, config, outcomes, ["default"])
    print("The mean AUC of all outcomes from ICD-9, less that from ICD-10")
    for model, aucs in found["from-icd9"].items():
        nine, ten = (np.mean([*by.values()]) for by in (aucs, found["from-icd10"][model]))
        print(f"  {model:20}{nine - ten:+.4f}")


# Intensive care


def in_tenths(config, stays):
    """Marks each of `stays` (number, admitted) with a tenth, by a code that no model sees."""
    query = f"SELECT *, number::INTEGER % 10 AS tenth FROM ({stays})"
    block = {"query": query, "input": False, "code": "TENTH//{tenth}", "time": "admitted"}
    config["source"]["events"]["tenths"] = block
    return config


def with_one_tenth(config, tenth):
    """The other stays leave the task. They stay in `train`, so pretraining reads them."""
    task = config["task"]
    rules = task.setdefault("eligibility", {})
    others = [f"TENTH//{other}" for other in range(10) if other != tenth]
    rules["without_codes"] = {"codes": [*others, *filter(None, [rules.get("without_codes")])]}
    task["name"] += f" in tenth {tenth}"
    return config


def tenth_2012(options):
    cohort = cohorts.COHORTS["physionet-c"]
    data = cohort.tables(options.data, options.work)
    stays = """SELECT RecordID, RecordID AS number, TIMESTAMP '2000-01-01 12:00:00' AS admitted
        FROM "Outcomes-a" """
    config = with_one_tenth(in_tenths(example(cohort.example), stays), options.tenth)

    def rival(labels):
        risks = accuracy.references(cohort, data, labels, options.work)
        return labels.join(risks, KEY)

    models = ["untaught", "behrt", "default"]
    print_aucs(compare(options, "tenth-2012", data, config, "180d", rival, models))


def on_2019(options, name, config, models, folder=None):
    data = options.data / "physionet2019"

    def fit(labels):
        hour = (pl.col("prediction_time") - datetime(2000, 1, 1, 0, 30)).dt.total_hours()
        x = boosted_rivals.hours_so_far(data, labels.select(patient="subject_id", ICULOS=hour))
        is_case, split = labels["is_case"].to_numpy(), labels["split"].to_numpy()
        found = boosted_rivals.boosted_risks(x, is_case, split, fewest_in_leaf=500)
        return labels.filter(split="held_out").with_columns(boosting=found)

    rival = partial(accuracy.kept, options.work, [boosted_rivals], fit)
    print_aucs(compare(options, name, data, config, "12h", rival, models, folder))


def split_by_number():
    """The last digit of a stay's number gives its split, and the one before that its tenth."""
    config = example("physionet2019")
    stays = """SELECT DISTINCT patient, patient[2:-2] AS number,
        TIMESTAMP '2000-01-01 00:30:00' AS admitted,
        CASE WHEN patient[-1] < '6' THEN 'train' WHEN patient[-1] = '6' THEN 'tuning'
        ELSE 'held_out' END AS split FROM (FROM training_setA UNION ALL FROM training_setB)"""
    config["source"]["splits"] = {"query": stays}
    del config["splits"]
    return in_tenths(config, f"FROM ({stays}) WHERE split != 'held_out'")


def tenth_2019(options):
    config = with_one_tenth(split_by_number(), options.tenth)
    on_2019(options, "tenth-2019", config, ["untaught", "behrt", "default"], "sepsis")


def sepsis(options):
    on_2019(options, "sepsis", split_by_number(), ["default"])


def hospitals(options):
    config = example("physionet2019") | {"splits": {"held_out_where": {"hospital": ["B"]}}}
    on_2019(options, "hospitals", config, ["default"])


def eicu(options):
    for model in ["default"] if options.models is None else options.models:
        accuracy.public(options.data, options.work, ["eicu"], 1, [*MODELS[model], *options.set])


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (diagnoses, revisions, tenth_2012, tenth_2019, sepsis, hospitals, eicu)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="*", choices=MODELS, help="in place of each part's own")
    parser.add_argument("--tenth", type=int, choices=range(10), default=0, help="that has labels")
    parser.add_argument("--set", action="append", default=[], help="a setting of ehrpipe")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.only:
        PARTS[part](options)
