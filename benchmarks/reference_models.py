"""Logistic, Cox and boosted models on raw tables. Nothing here imports ehrpipe.

All three see age, sex and, for each code, its count, the time since it was last seen, and its last,
first, lowest, highest, mean and recency-weighted value. They learn from every landmark that is not
held out, and choose their penalty or number of trees by cross-validation over subjects.
"""

import numpy as np
import polars as pl
from scipy import optimize, sparse, special
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import SplineTransformer

VALUES = ("last", "first", "lowest", "highest", "mean", "recent")
PENALTIES = (3000, 1000, 300, 100, 30, 10, 3, 1)
FEWEST_LANDMARKS = 10  # that hold a code
BOOSTED_CODES = 200  # the commonest, as scikit-learn's trees need a dense matrix


def summaries(events, landmarks):
    """A row per landmark and code, from the events (subject_id, day, code, value) up to it."""
    known = landmarks.select("row", "subject_id", at="day").join(events, "subject_id")
    known = known.filter(pl.col("day") <= pl.col("at")).sort("row", "code", "day", "value")
    ago, value = pl.col("at") - pl.col("day"), pl.col("value")
    half_life = max(known.select(ago.median()).item() / 2, 0.01)
    weight = pl.when(value.is_not_null()).then(0.5 ** (ago / half_life).clip(upper_bound=50))
    return known.group_by("row", "code", maintain_order=True).agg(
        count=pl.len(),
        since=ago.min(),
        fresh=(0.5 ** (ago / half_life)).max(),
        last=value.drop_nulls().last(),
        first=value.drop_nulls().first(),
        lowest=value.min(),
        highest=value.max(),
        mean=value.mean(),
        recent=((weight * value).sum() / weight.sum()).fill_nan(None),
    )


def matrices(events, landmarks):
    """A sparse matrix for the ridge models, and a dense one with missing values for the trees."""
    fitted = (landmarks["split"] != "held_out").to_numpy()
    age, male = landmarks["age"].to_numpy()[:, None], landmarks["male"].to_numpy()[:, None]
    spline = SplineTransformer(n_knots=4).fit(age[fitted]).transform(age)
    # Scaled up, age is hardly penalised.
    ridge = [sparse.csc_array(np.hstack([(age - 60) / 5, 3 * spline, 2 * male]))]
    dense = [age[:, 0], male[:, 0]]

    def add(rows, values):
        place = (rows, np.zeros_like(rows))
        ridge.append(sparse.csc_array((values, place), shape=(len(landmarks), 1)))

    by_code = summaries(events, landmarks).partition_by("code")
    by_code.sort(key=lambda part: (-fitted[part["row"]].sum(), part["code"][0]))
    for rank, part in enumerate(by_code):
        rows = part["row"].to_numpy().astype(np.int64)
        if fitted[rows].sum() < FEWEST_LANDMARKS:
            break
        add(rows, np.log1p(part["count"].to_numpy()))
        add(rows, part["fresh"].to_numpy())
        measured = VALUES if part["last"].filter(fitted[rows]).count() else ()
        for name in measured:
            values = part[name].to_numpy()
            given = np.isfinite(values)
            add(rows[given], normal_scores(values[given], values[given & fitted[rows]]))
        for name in ("count", "since", *measured) if rank < BOOSTED_CODES else ():
            dense.append(np.full(len(landmarks), 0 if name == "count" else np.nan))
            dense[-1][rows] = part[name].to_numpy()
    return sparse.hstack(ridge, format="csr"), np.column_stack(dense).astype(np.float32)


def normal_scores(values, reference):
    ordered = np.sort(reference)
    ranks = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")
    return special.ndtri((ranks / 2 + 0.5) / (len(ordered) + 1))


def censoring_weights(days, event, horizon):
    """Inverse Kaplan-Meier weights; 0 for a landmark that was censored before the horizon."""
    lost = (event == 0) & (days < horizon)
    times, leaving = np.unique(days[lost], return_counts=True)
    at_risk = len(days) - np.searchsorted(np.sort(days), times)
    uncensored = np.append(1, np.cumprod(1 - leaving / at_risk))
    return ~lost / np.maximum(uncensored[np.searchsorted(times, np.minimum(days, horizon))], 1e-6)


def log_loss(risk, is_case, weights):
    risk = np.clip(risk, 1e-9, 1 - 1e-9)
    return -np.sum(weights * np.log(np.where(is_case, risk, 1 - risk)))


def logistic(x, is_case, weights, penalty):
    model = LogisticRegression(C=1 / penalty, max_iter=300)
    model.fit(x, is_case, sample_weight=weights)
    return lambda new: model.predict_proba(new)[:, 1]


def cox(x, days, event, horizon, penalty):
    """The cumulative incidence of cause 1, from a model per cause with Breslow's ties."""
    event = np.where(days <= horizon, event, 0)
    step = np.unique(np.minimum(days, horizon), return_inverse=True)[1]
    causes = [_cox_cause(x, step, event == cause, penalty) for cause in np.unique(event[event > 0])]

    def risk(new):
        hazards = [np.exp(new @ weights)[:, None] * baseline for weights, baseline in causes]
        total = np.maximum(sum(hazards), 1e-300)
        return (np.exp(total - total.cumsum(1)) * -np.expm1(-total) * hazards[0] / total).sum(1)

    return risk


def _cox_cause(x, step, happened, penalty):
    events = np.bincount(step, happened)

    def at_risk(relative):
        return np.bincount(step, relative)[::-1].cumsum()[::-1]

    def loss(weights):
        score = x @ weights
        relative = np.exp(score - score.max())
        total = at_risk(relative) + 1e-300
        value = events @ (np.log(total) + score.max()) - score[happened].sum()
        slope = x.T @ (relative * np.cumsum(events / total)[step] - happened)
        return value + penalty / 2 * weights @ weights, slope + penalty * weights

    start, options = np.zeros(x.shape[1]), {"ftol": 1e-7}
    weights = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options).x
    return weights, events / at_risk(np.exp(x @ weights))


def boosting(x, is_case, weights, trees, **validation):
    model = HistGradientBoostingClassifier(
        max_iter=trees,
        learning_rate=0.04,
        max_leaf_nodes=8,
        max_features=0.3,
        min_samples_leaf=30,
        l2_regularization=10,
        early_stopping=bool(validation),
        n_iter_no_change=30,
        random_state=0,
    )
    return model.fit(x, is_case, sample_weight=weights, **validation)


def reference_risks(events, landmarks, horizon):
    """By model, the risks of the held-out rows of `landmarks`.

    Its columns are subject_id, day, age, male, duration_days, event and split.
    """
    landmarks = landmarks.with_row_index("row")
    ridge, dense = matrices(events, landmarks)
    held_out = (landmarks["split"] == "held_out").to_numpy()
    known = landmarks.filter(~held_out)
    days, event = known["duration_days"].to_numpy(), known["event"].to_numpy()
    is_case, weights = (event == 1) & (days <= horizon), censoring_weights(days, event, horizon)
    folds = list(GroupKFold(5).split(days, groups=known["subject_id"].rank("dense")))
    x, risks = ridge[~held_out], {}

    fitters = {
        "logistic": lambda rows, penalty: logistic(x[rows], is_case[rows], weights[rows], penalty),
        "Cox": lambda rows, penalty: cox(x[rows], days[rows], event[rows], horizon, penalty),
    }
    for name, fit in fitters.items():
        losses = {}
        for penalty in PENALTIES:
            losses[penalty] = sum(
                log_loss(fit(rest, penalty)(x[fold]), is_case[fold], weights[fold])
                for rest, fold in folds
            )
            if losses[penalty] > min(losses.values()):
                break
        risks[name] = fit(np.arange(len(days)), min(losses, key=losses.get))(ridge[held_out])

    x, stops = dense[~held_out], []
    for rest, fold in folds:
        check = {"X_val": x[fold], "y_val": is_case[fold], "sample_weight_val": weights[fold]}
        model = boosting(x[rest], is_case[rest], weights[rest], 1000, **check)
        stops.append(np.argmax(model.validation_score_))
    model = boosting(x, is_case, weights, max(int(1.1 * np.median(stops)), 1))
    return risks | {"boosting": model.predict_proba(dense[held_out])[:, 1]}
