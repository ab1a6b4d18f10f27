"""LightGBM on the raw tables of MEPS and of PhysioNet 2019. Nothing here imports ehrpipe.

A model learns from every landmark that is not held out. The loss on `tuning` first chooses the size
and the number of its trees.
"""

import lightgbm
import numpy as np
import polars as pl
from scipy import sparse

LEAVES = (4, 16)
FEWEST_PEOPLE = 10  # that hold a code
WINDOW_HOURS = (6, 24)


def boosted_risks(x, is_case, split, fewest_in_leaf):
    """Of the rows of `x` whose `split` is held_out. A row with no split is left out."""
    settings = {
        "objective": "binary",
        "learning_rate": 0.05,
        "min_data_in_leaf": fewest_in_leaf,
        "lambda_l2": 10,
        "feature_fraction": 0.3,
        "max_bin": 63,
        "force_row_wise": True,
        "deterministic": True,
        "verbose": -1,
    }
    known = np.flatnonzero(np.isin(split, ["train", "tuning"]))
    both = lightgbm.Dataset(x[known], is_case[known], params=settings).construct()
    train, tuning = (both.subset(np.flatnonzero(split[known] == s)) for s in ("train", "tuning"))
    tried = []
    for leaves in LEAVES:
        own, stop = settings | {"num_leaves": leaves}, lightgbm.early_stopping(40, verbose=False)
        model = lightgbm.train(own, train, 2000, [tuning], callbacks=[stop])
        tried.append((model.best_score["valid_0"]["binary_logloss"], leaves, model.best_iteration))
    _, leaves, trees = min(tried)
    model = lightgbm.train(settings | {"num_leaves": leaves}, both, int(1.1 * trees))
    return model.predict(x[np.flatnonzero(split == "held_out")])


def first_year(folder, people, names_of):
    """A row for each of `people`: the count and the latest month of each code, and their totals.

    `names_of` gives the names under which a diagnosis counts, which include its ancestors.
    """
    visits = pl.read_parquet(folder / "visits.parquet").join(people.with_row_index("row"), "person")
    visits = visits.filter(pl.col("file_year") == pl.col("panel").cast(pl.Int16) + 1995)
    visits = visits.with_columns(month=pl.coalesce("end_month", "month", 12))

    def named(*columns):
        return pl.coalesce(
            *(pl.format(f"{name}//{{}}", name) for name in columns), pl.lit(columns[0])
        )

    diagnoses = pl.read_parquet(folder / "diagnoses.parquet").join(visits, "visit")
    diagnoses = diagnoses.select("row", "month", own=named("icd9", "icd10"))
    lines = [(own, name) for own in diagnoses["own"].unique() for name in names_of(own)]
    events = pl.concat([
        diagnoses.join(pl.DataFrame(lines, ["own", "code"], orient="row"), "own").drop("own"),
        diagnoses.select("row", "month", code=pl.lit("any diagnosis")),
        diagnoses.group_by("row", "own").agg(pl.min("month"), code=pl.lit("new")).drop("own"),
        visits.select("row", "month", code=named("kind")),
        visits.select("row", "month", code=named("specialty", "provider")),
        visits.select("row", "month", code=pl.lit("any visit")),
        visits.unique(["row", "month"]).select("row", "month", code=pl.lit("any month")),
    ])  # fmt: skip
    cells = events.group_by("row", "code").agg(count=pl.len(), latest=pl.max("month"))
    cells = cells.filter(pl.len().over("code") >= FEWEST_PEOPLE)
    place = cells["row"].to_numpy(), cells["code"].rank("dense").to_numpy() - 1
    shape = len(people), place[1].max() + 1
    parts = [sparse.coo_matrix((cells[name], place), shape) for name in ("count", "latest")]
    return sparse.hstack(parts, format="csr", dtype=np.float32)


def hours_so_far(folder, hours):
    """A row for each of `hours` (patient, ICULOS), from what was measured up to that hour."""
    rows = pl.read_parquet(sorted(folder.glob("training_set*.parquet"))).sort("patient", "ICULOS")
    hour, traits = pl.col("ICULOS"), ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime", "ICULOS"]
    wanted = rows.with_row_index().select("index", "patient", hour.cast(pl.Int64))
    index = hours.join(wanted, ["patient", "ICULOS"], "left", maintain_order="left")["index"]
    columns = [rows.select(traits)[index].cast(pl.Float32)]
    for name in rows.drop("patient", "SepsisLabel", *traits).columns:
        value = pl.col(name)
        last, total, count = value.forward_fill(), value.fill_null(0).cum_sum(), value.cum_count()
        summaries = [
            last,
            hour - pl.when(value.is_not_null()).then(hour).forward_fill(),
            count / hour.cum_count(),
            value.cum_min().forward_fill(),
            value.cum_max().forward_fill(),
            total / count,
            last - last.shift(WINDOW_HOURS[0]),
        ]
        for window in WINDOW_HOURS:
            lately = count - count.shift(window, fill_value=0)
            summaries += [lately, (total - total.shift(window, fill_value=0)) / lately]
        named = (s.over("patient").alias(f"{name} {n}") for n, s in enumerate(summaries))
        columns.append(rows.select(named)[index].cast(pl.Float32))
    return pl.concat(columns, how="horizontal").to_numpy(order="c")
