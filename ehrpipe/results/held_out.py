"""evaluate: a model's predictions against the labels of `held_out`, beside every rival's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import INDICES, EvaluationSettings
from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.alarm_setup import clock_rival, read_stays, watch_over
from ehrpipe.evaluation.attributes import Attribute
from ehrpipe.evaluation.censoring import Floats, Integers, cumulative_incidence
from ehrpipe.evaluation.horizons import CLOCK, Extras, Rival, measure
from ehrpipe.evaluation.importance import Inputs
from ehrpipe.evaluation.label_arrays import Landmarks, predicted_risks, read_landmarks
from ehrpipe.evaluation.stays import Stays
from ehrpipe.facts import Metrics, Term, TermKind
from ehrpipe.model.families import PRIOR_USE_FIT, member_risks
from ehrpipe.model.tabular.features import PERSON, Features
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import NOT_AT_RISK, Prepared, count_labels, label_columns, read_labels
from ehrpipe.tensors.shards import open_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

NO_COVARIATES, PRIOR_USE = "no covariates", "age, sex and prior use"  # the baselines
COMMONEST_TERMS = 800  # bounds the search for what matters most

# The features that may become terms, and for each value the one that says whether it is there.
_KINDS: dict[str, TermKind] = {
    "seen": "presence",
    "present": "presence",
    "in this visit": "latest visit",
    "last": "value",
    "value": "value",
}
_PRESENCE_OF = {"last": "seen", "value": "present"}


def _read_attribute(labels: Sequence[Path], name: str) -> Attribute:
    """A delivery that a frozen model scores may lack the column."""
    column = ATTRIBUTE + name
    parts = [
        read_labels(path, [column])[column].combine_chunks().cast(pa.string())
        if column in label_columns(path)
        else pa.nulls(count_labels(path), pa.string())
        for path in labels
    ]
    coded = pa.concat_arrays(parts).dictionary_encode()
    index = pc.fill_null(coded.indices, -1).to_numpy().astype(np.int64)
    return Attribute(name, coded.dictionary.to_pylist(), index)


def _read_score(labels: Sequence[Path], indices: Entry[Any] | None, name: str) -> Attribute:
    if indices is None or name not in INDICES or ATTRIBUTE + name in label_columns(labels[0]):
        return _read_attribute(labels, name)
    scores = read_labels(indices.file("indices.parquet"), [name])[0].to_numpy()
    values, index = np.unique(scores, return_inverse=True)
    return Attribute(name, list(map(str, values)), index, is_computed=True)


def _inputs(prepared: Prepared, descriptions: Mapping[str, str], landmarks: Landmarks) -> Inputs:
    """The landmarks are in the order of the label files, and so are the blocks of their rows."""
    features, blocks = Features(Vocabulary.load(prepared.vocabulary)), []
    for number, folder in enumerate(prepared.shards):
        visits = landmarks.visit_index[landmarks.shard == number]
        blocks += [block for _, block in features.blocks(open_shard(folder), visits)]
    matrix = features.stacked(blocks)

    is_term = [code not in SPECIAL_CODES and feature in _KINDS for code, feature in features.names]
    uses = np.bincount(matrix.indices, minlength=len(is_term)) * is_term
    commonest = np.argsort(-uses, kind="stable")[: min(COMMONEST_TERMS, np.count_nonzero(uses))]
    values = matrix[:, commonest].toarray().astype(np.float64)

    # A value is never commoner than its code, and comes after it, so its code is chosen with it.
    places = {features.names[column]: place for place, column in enumerate(commonest)}
    terms = []
    for (code, feature), place in places.items():
        terms.append(Term(code=code, description=descriptions.get(code), kind=_KINDS[feature]))
        if feature in _PRESENCE_OF:
            values[values[:, places[code, _PRESENCE_OF[feature]]] == 0, place] = np.nan
    return Inputs(terms, values, matrix[:, : len(PERSON)].toarray().astype(np.float64))


def _rival(
    name: str, entry: Entry[Any], prepared: Prepared, landmarks: Landmarks, device: str
) -> Rival:
    note = None
    facts = entry.facts if isinstance(entry.facts, dict) else vars(entry.facts)
    if name != "behrt" and facts["landmarks"] < facts["available"]:
        note = "Fitted on a sample of the landmarks, to bound its memory."
    risks = member_risks(entry.folder, name, prepared, landmarks, device)
    return Rival(name, "members", risks, note)


def _crude_risks(train: Landmarks, prepared: Prepared) -> Floats:
    """(outcomes, horizons): the Aalen-Johansen risk."""
    return np.array(
        [
            cumulative_incidence(days[rows], event[rows], prepared.horizons_days)
            for days, event in zip(train.duration_days.T, train.event.T, strict=True)
            for rows in [event != NOT_AT_RISK]
        ]
    )


@dataclass(frozen=True)
class Trial:
    """A run's splits, or those of one of its folds, with the rivals that were fitted to them."""

    data: TrainingData
    models: Mapping[str, Entry[Any]]


def _rivals(
    data: TrainingData,
    landmarks: Landmarks,
    trials: Sequence[Trial],
    stays: Stays | None,
    device: str,
    by_period: bool,
) -> tuple[Integers, dict[str, Rival]]:
    """The trial that holds each landmark out, or -1, and each rival's risks for those held out.

    The trials have the same landmarks as `data`, and no two hold out the same one.
    """
    fold, by_trial = np.full(len(landmarks), -1), []
    for number, trial in enumerate(trials):
        prepared = trial.data.prepared
        split = landmarks if trial.data is data else read_landmarks(prepared)
        rows = split.in_split("held_out")
        own = {n: _rival(n, e, prepared, split[rows], device) for n, e in trial.models.items()}
        if stays and (clock := clock_rival(stays, prepared, split, by_period)):
            own[CLOCK] = clock
        fold[rows] = number
        by_trial.append(own)
    places, pooled = np.argsort(np.argsort(fold[fold >= 0], kind="stable")), {}
    for name, rival in by_trial[0].items():
        risks = [own[name].risks for own in by_trial if name in own]
        if len(risks) == len(trials):
            pooled[name] = replace(rival, risks=np.concatenate(risks)[places])  # type: ignore[arg-type]
    return fold, pooled


def judge(
    data: TrainingData,
    landmarks: Landmarks,
    all_risks: Floats,
    trials: Sequence[Trial],
    more_rivals: Sequence[Rival],
    descriptions: Mapping[str, str],
    settings: EvaluationSettings,
    device: str,
    indices: Entry[Any] | None,
    by_period: bool,
) -> Metrics:
    """`all_risks` are for every landmark, and `more_rivals` for those that are held out."""
    prepared = data.prepared
    stays = read_stays(prepared, data.task, landmarks)
    clocked = stays if settings.baselines else None
    fold, fitted = _rivals(data, landmarks, trials, clocked, device, by_period)
    rows = fold >= 0
    held_out, risks = landmarks[rows], all_risks[rows]

    prior_use, clock = fitted.pop(PRIOR_USE_FIT, None), fitted.pop(CLOCK, None)
    rivals = [*fitted.values(), *more_rivals]
    if prior_use:
        # One risk for all folds. Each fold's own would be lowest where most outcomes are held out.
        crude = _crude_risks(landmarks[landmarks.in_split("train")], prepared)
        rivals += [
            Rival(NO_COVARIATES, "baselines", np.broadcast_to(crude, risks.shape)),
            replace(prior_use, name=PRIOR_USE, role="baselines"),
        ]
    rivals += [clock] if clock else []
    watch = watch_over(stays, prepared, landmarks, all_risks, settings)[rows] if stays else None
    extras = Extras(
        partial(_inputs, prepared, descriptions),
        settings.thresholds,
        groups=[_read_attribute(prepared.labels, name) for name in settings.groups],
        scores=[_read_score(prepared.labels, indices, name) for name in settings.compare],
        times=read_labels(prepared.labels, ["prediction_time"])[0].to_numpy()
        if by_period
        else None,
    )

    task = prepared.outcomes, prepared.horizons_days
    measured = partial(measure, outcome_horizons=prepared.outcome_horizons)
    pooled = fold[rows] if trials[1:] else None
    metrics: Metrics = {
        "split": "held_out",
        **measured(held_out, risks, *task, rivals, extras[rows], watch=watch, fold=pooled),
    }
    if not (new := held_out.is_new_subject).all():
        others = [rival[new] for rival in rivals]
        metrics["new_subjects"] = measured(held_out[new], risks[new], *task, others)
    return metrics


@dataclass(frozen=True)
class EvaluateFacts:
    metrics: Metrics


@stage(version=11)
def evaluate(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    trials: Sequence[Trial],
    left_out: Mapping[str, str],
    descriptions: Mapping[str, str],
    evaluation_settings: EvaluationSettings,
    device: str,
    indices: Entry[Any] | None,
    by_period: bool = False,
) -> EvaluateFacts:
    """`left_out` says why any rival was not fitted.

    `by_period` is for a frozen model on a delivery that it was not trained on.
    """
    landmarks = read_landmarks(data.prepared)
    risks = predicted_risks(predictions, data.prepared, landmarks)
    absent = [Rival(name, "members", None, f"Left out: {why}") for name, why in left_out.items()]
    rest = descriptions, evaluation_settings, device, indices, by_period
    return EvaluateFacts(judge(data, landmarks, risks, trials, absent, *rest))
