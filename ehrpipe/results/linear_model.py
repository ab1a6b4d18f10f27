"""The linear model and its features, in a form that anyone can work out by hand or fit anew."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl
from scipy import sparse

from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.tabular.features import MEANINGS, TREND_DAYS, Features
from ehrpipe.model.tabular.linear import Coefficients, with_orders
from ehrpipe.model.tabular.proportional import LOG_HAZARD_RANGE, ProportionalHazards
from ehrpipe.results.stored_run import StoredRun
from ehrpipe.store.training_data import training_data
from ehrpipe.tables.hiding import AGE
from ehrpipe.tensors.labels import read_labels
from ehrpipe.tensors.shards import open_shard

_HIDDEN_AGE = -6  # the feature of everyone, as if aged 0, and so a part of the intercept
_ORDER = "1 if it was first seen in an earlier visit than the other, -1 if in a later one, else 0"


@dataclass(frozen=True, eq=False)
class LinearModel:
    """docs/families.md has the formula that turns these into a risk."""

    terms: pl.DataFrame  # a row for each score and term
    baseline: pl.DataFrame  # a row for each outcome, cause and time bin


@dataclass(frozen=True, eq=False)
class FeatureMatrix:
    matrix: sparse.csr_array
    names: list[str]  # of its columns, which are the `term`s of the linear model
    keys: pl.DataFrame  # of its rows: `subject_id`, `prediction_time` and `split`


def _linear(scorer: Scorer | None) -> tuple[ProportionalHazards, Coefficients] | None:
    member = scorer.member("linear") if scorer and "linear" in scorer.weights else None
    if isinstance(member, ProportionalHazards) and isinstance(member.terms, Coefficients):
        return member, member.terms
    return None


def _name(code: str, measure: str) -> str:
    return f"{code}: {measure}" if code else measure


def _orders(features: Features, fit: Coefficients) -> list[tuple[str, str]]:
    codes = [features.names[column][0] for column in fit.columns[fit.ordered[:, 0]]]
    return [(first, f"before {second}") for first, second in combinations(codes, 2)]


def coefficients(run: StoredRun) -> LinearModel:
    if not (scorer := run.model) or not (found := _linear(scorer)):
        raise UsageError(
            f"Run {run.record.id} has no linear model. Train with model.kind=linear or blend."
        )
    member, fit = found
    features = Features(scorer.vocabulary, trend_days=TREND_DAYS)
    named = [("", "intercept"), *(features.names[c] for c in fit.columns), *_orders(features, fit)]
    by_score = np.column_stack([fit.intercepts, fit.weights])
    if AGE in scorer.vocabulary.excluded and ("", AGE) in named:
        place = named.index(("", AGE))
        by_score[:, 0] += _HIDDEN_AGE * by_score[:, place]
        by_score = np.delete(by_score, place, axis=1)
        del named[place]
    terms = pl.DataFrame(
        [
            (score, _name(code, measure), code or None, scorer.descriptions.get(code), how, weight)
            for score, weights in enumerate(by_score)
            for (code, measure), weight in zip(named, weights.tolist(), strict=True)
            for how in ["1" if measure == "intercept" else MEANINGS.get(measure, _ORDER)]
        ],
        {"score": pl.Int64}
        | dict.fromkeys(["term", "code", "description", "transform"], pl.String)
        | {"coefficient": pl.Float64},
        orient="row",
    )
    is_term = pl.col("term") != "intercept"
    terms = terms.with_columns(hazard_ratio=pl.when(is_term).then(pl.col("coefficient").exp()))

    # A blend's calibration is for the mean of its members.
    offsets = scorer.calibration.offsets * (len(scorer.weights) == 1)
    offsets = np.broadcast_to(offsets, member.log_baseline[:, 0].shape)
    edges, rows = scorer.bin_edges_days, []
    for (outcome, step, cause), log_hazard in np.ndenumerate(member.log_baseline):
        can_occur = not cause or member.log_baseline[outcome, :, cause].max() > LOG_HAZARD_RANGE[0]
        if can_occur and edges[step + 1] <= max(scorer.outcome_horizons[outcome]):
            slopes = member.slopes[:, outcome, :, cause]
            score = next(iter(np.flatnonzero(slopes.any(axis=1)).tolist()), None)
            rows.append(
                {
                    "outcome": scorer.outcomes[outcome],
                    "cause": "competing" if cause else "outcome",
                    "from_days": float(edges[step]),
                    "to_days": float(edges[step + 1]),
                    "log_hazard": float(log_hazard),
                    "score": score,
                    "slope": float(slopes[:, step].sum()),
                    "offset": float(offsets[outcome, cause]),
                }
            )
    return LinearModel(terms, pl.DataFrame(rows, schema_overrides={"score": pl.Int64}))


def features(run: StoredRun) -> FeatureMatrix:
    prepared = training_data(run.out, run.record).prepared
    columns = Features(run.vocabulary, trend_days=TREND_DAYS)
    blocks = []
    for folder, labels in zip(prepared.shards, prepared.labels, strict=True):
        visits = read_labels(labels, ["visit_index"])[0].to_numpy()
        parts = list(columns.blocks(open_shard(folder), visits))
        places = np.concatenate([np.empty(0, np.int64), *(own for own, _ in parts)])
        blocks.append(columns.stacked([block for _, block in parts])[np.argsort(places)])
    matrix, names = columns.stacked(blocks), columns.names
    if found := _linear(run.model):
        fit = found[1]
        orders = with_orders(matrix[:, fit.columns], fit.ordered)[:, len(fit.columns) :]
        matrix, names = sparse.hstack([matrix, orders], "csr"), names + _orders(columns, fit)
    keys = pl.DataFrame(read_labels(prepared.labels, ["subject_id", "prediction_time", "split"]))
    keys = keys.with_row_index().sort("subject_id", maintain_order=True)
    matrix = matrix[keys["index"].to_numpy()].sorted_indices()
    return FeatureMatrix(matrix, [_name(*name) for name in names], keys.drop("index"))
