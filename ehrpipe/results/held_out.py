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
from ehrpipe.config.settings import EvaluationSettings
from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.attributes import Attribute
from ehrpipe.evaluation.censoring import Floats, cumulative_incidence
from ehrpipe.evaluation.horizons import Extras, Rival, measure
from ehrpipe.evaluation.importance import Inputs, Term
from ehrpipe.evaluation.label_arrays import Landmarks, predicted_risks, read_landmarks
from ehrpipe.evaluation.watching import clock_rival, read_stays, watch_over
from ehrpipe.facts import Metrics, TermKind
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
        terms.append(Term(code, descriptions.get(code), _KINDS[feature]))
        if feature in _PRESENCE_OF:
            values[values[:, places[code, _PRESENCE_OF[feature]]] == 0, place] = np.nan
    return Inputs(terms, values, matrix[:, : len(PERSON)].toarray().astype(np.float64))


def _rival(
    name: str, entry: Entry[Any], prepared: Prepared, landmarks: Landmarks, device: str
) -> Rival:
    note = None
    if name != "behrt" and entry.facts.landmarks < entry.facts.available:
        note = "Fitted on a sample of the landmarks, to bound its memory."
    return Rival(
        name, "members", member_risks(entry.folder, name, prepared, landmarks, device), note
    )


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
class EvaluateFacts:
    metrics: Metrics


@stage(version=7)
def evaluate(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    models: Mapping[str, Entry[Any]],
    left_out: Mapping[str, str],
    descriptions: Mapping[str, str],
    evaluation_settings: EvaluationSettings,
    seed: int,
    device: str,
    by_period: bool = False,
) -> EvaluateFacts:
    """`models` are the rivals that were fitted, and `left_out` says why any other was not.

    `by_period` is for a frozen model on a delivery that it was not trained on.
    """
    prepared, settings = data.prepared, evaluation_settings
    landmarks = read_landmarks(prepared)
    rows = landmarks.in_split("held_out")
    all_risks = predicted_risks(predictions, prepared, landmarks)
    held_out, risks = landmarks[rows], all_risks[rows]

    fitted = {name: _rival(name, e, prepared, held_out, device) for name, e in models.items()}
    prior_use = fitted.pop(PRIOR_USE_FIT, None)
    absent = (Rival(name, "members", None, f"Left out: {why}") for name, why in left_out.items())
    rivals = [*fitted.values(), *absent]
    if prior_use:
        crude = _crude_risks(landmarks[landmarks.in_split("train")], prepared)
        rivals += [
            Rival(NO_COVARIATES, "baselines", np.broadcast_to(crude, risks.shape)),
            replace(prior_use, name=PRIOR_USE, role="baselines"),
        ]
    watch = None
    if stays := read_stays(prepared, data.task, landmarks):
        watch = watch_over(stays, prepared, landmarks, all_risks, settings)[rows]
        if settings.baselines and (clock := clock_rival(stays, prepared, landmarks, by_period)):
            rivals.append(clock)
    extras = Extras(
        partial(_inputs, prepared, descriptions),
        settings.thresholds,
        groups=[_read_attribute(prepared.labels, name) for name in settings.groups],
        scores=[_read_attribute(prepared.labels, name) for name in settings.compare],
        times=read_labels(prepared.labels, ["prediction_time"])[0].to_numpy()
        if by_period
        else None,
    )

    task = prepared.outcomes, prepared.horizons_days
    measured = partial(measure, outcome_horizons=prepared.outcome_horizons)
    metrics: Metrics = {
        "split": "held_out",
        **measured(held_out, risks, *task, rivals, seed, extras[rows], watch=watch),
    }
    if not (new := held_out.is_new_subject).all():
        others = [rival[new] for rival in rivals]
        metrics["new_subjects"] = measured(held_out[new], risks[new], *task, others, seed)
    return EvaluateFacts(metrics)
