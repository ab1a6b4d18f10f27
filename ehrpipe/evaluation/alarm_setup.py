"""What judging an alarm needs of a prepared task: its stays, thresholds and the clock's risks."""

from collections.abc import Sequence

import numpy as np

from ehrpipe.config.settings import EvaluationSettings
from ehrpipe.config.task import Task
from ehrpipe.evaluation.alarms import alarm_thresholds
from ehrpipe.evaluation.censoring import Floats, Integers, Outcomes
from ehrpipe.evaluation.horizons import CLOCK, Rival, Watch
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.evaluation.stays import Stays, find_stays
from ehrpipe.tensors.labels import Prepared, read_labels
from ehrpipe.tensors.shards import open_shard
from ehrpipe.tensors.vocabulary import IN_PROGRESS

MOST_CELLS = 512
FOLDS = 5
WIDTHS = (0.003, 0.01, 0.03, 0.1, 0.3)  # as shares of the landmarks
_FITTED_HERE = "It was fitted to these same landmarks, which flatters it a little."


def read_stays(prepared: Prepared, task: Task, landmarks: Landmarks) -> Stays | None:
    """For all landmarks of the label files. None if none of them lies inside a stay."""
    if task.landmarks.kind == "visit_end":
        return None
    stay_days = np.empty(len(landmarks))
    for number, folder in enumerate(prepared.shards):
        shard, rows = open_shard(folder), landmarks.shard == number
        visits = landmarks.visit_index[rows]
        days = shard.stay_days[visits]
        is_inside = (shard.visit_kinds[visits] == IN_PROGRESS) & (days > 0)
        stay_days[rows] = np.where(is_inside | task.landmarks.count_from_visit_start, days, np.nan)
    if np.isnan(stay_days).all():
        return None
    times = read_labels(prepared.labels, ["prediction_time"])[0].to_numpy()
    time = times.astype("datetime64[us]").astype(np.int64)
    return find_stays(landmarks.subject, time, stay_days, task.landmarks.every_days)


def watch_over(
    stays: Stays,
    prepared: Prepared,
    landmarks: Landmarks,
    risks: Floats,
    settings: EvaluationSettings,
) -> Watch:
    """Default thresholds come from `tuning`, or else `train`. A frozen model may have neither."""
    thresholds: dict[tuple[int, float], Sequence[float]] = {}
    for outcome in range(len(prepared.outcomes)):
        # Risks from outside may be for `held_out` alone.
        watched = landmarks.at_risk(outcome) & (stays.stay >= 0)
        watched &= ~np.isnan(risks[:, outcome]).all(axis=1)
        choices = (watched & landmarks.in_split(name) for name in ("tuning", "train", "held_out"))
        rows = next((rows for rows in choices if rows.any()), None)
        for days in prepared.horizons_of(outcome) if rows is not None else ():
            risk = np.nan_to_num(risks[rows, outcome, prepared.horizons_days.index(days)])
            chosen = sorted(set(settings.thresholds))
            thresholds[outcome, days] = chosen or alarm_thresholds(risk, stays.stay[rows])
    return Watch(stays, thresholds, settings.silence_days)


def clock_risks(stay_days: Floats, known: Outcomes, person: Integers, at_days: Floats) -> Floats:
    """The baseline that knows only how long the stay has lasted, read at `at_days` into a stay.

    It is a kernel smoother over the ranks of that time, so it can follow any rise and fall, and is
    finest where most landmarks are. Its width is chosen by cross-validation over subjects.
    """
    weights = known.weights
    if not weights.any():
        return np.zeros(len(at_days))
    edges = np.quantile(stay_days, np.arange(MOST_CELLS) / MOST_CELLS, method="lower")
    cell = np.searchsorted(np.unique(edges), stay_days, side="right") - 1
    sizes = np.bincount(cell)
    ranks = (np.cumsum(sizes) - sizes / 2) / len(cell)
    everyone, cases = (  # (folds, cells)
        np.bincount(person % FOLDS * len(sizes) + cell, own, FOLDS * len(sizes)).reshape(FOLDS, -1)
        for own in (weights, weights * known.is_case)
    )
    crude = cases.sum() / everyone.sum()

    def smoothed(cases: Floats, everyone: Floats, width: float) -> Floats:
        kernel = np.exp(-0.5 * (np.subtract.outer(ranks, ranks) / width) ** 2)
        return np.asarray((cases @ kernel + crude) / (everyone @ kernel + 1))

    def loss(width: float) -> float:
        others = cases.sum(axis=0) - cases, everyone.sum(axis=0) - everyone
        risks = smoothed(*others, width).clip(1e-9, 1 - 1e-9)
        return -float((cases * np.log(risks) + (everyone - cases) * np.log1p(-risks)).sum())

    risks = smoothed(cases.sum(axis=0), everyone.sum(axis=0), min(WIDTHS, key=loss))
    return np.interp(at_days, np.bincount(cell, stay_days) / sizes, risks)


def clock_rival(
    stays: Stays, prepared: Prepared, landmarks: Landmarks, is_frozen: bool
) -> Rival | None:
    """Its risks are for `held_out`. None if every landmark is equally far into its stay.

    It learns from `train` and `tuning`. A frozen model's delivery has no such splits of its own.
    """
    held_out = landmarks.in_split("held_out")
    at_days = stays.stay_days[held_out]
    if not len(at_days) or at_days.min() == at_days.max():
        return None
    risks = np.full((len(at_days), len(prepared.outcomes), len(prepared.horizons_days)), np.nan)
    for outcome in range(len(prepared.outcomes)):
        rows = landmarks.at_risk(outcome) & (held_out if is_frozen else ~held_out)
        learnt, stay_days = landmarks[rows], stays.stay_days[rows]
        for days in prepared.horizons_of(outcome):
            fitted = clock_risks(stay_days, learnt.outcomes(outcome, days), learnt.person, at_days)
            risks[:, outcome, prepared.horizons_days.index(days)] = fitted
    return Rival(CLOCK, "baselines", risks, _FITTED_HERE if is_frozen else None)
