"""decisions: the metrics again, with what one needs to decide whether and how to use the model."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import EvaluationSettings
from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.attributes import Attribute, against_score, by_attribute
from ehrpipe.evaluation.importance import Inputs, Kind, Term, importance
from ehrpipe.evaluation.landmarks import Landmarks, read_landmarks
from ehrpipe.evaluation.outcomes import Floats, Integers
from ehrpipe.evaluation.risk_groups import risk_groups
from ehrpipe.evaluation.thresholds import at_thresholds, curve_thresholds, default_thresholds
from ehrpipe.model.tabular.features import PERSON, Features
from ehrpipe.model.tabular.sparse import SparseRows
from ehrpipe.stages.evaluate import EvaluateFacts, predicted_risks, with_first_outcome_on_top
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import Prepared, count_labels, label_columns, read_labels
from ehrpipe.tensors.shards import open_shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, Vocabulary

# These bound the search for what matters most, whatever the size of the cohort.
SAMPLED_LANDMARKS = 5_000
COMMONEST_TERMS = 800

# The features that may become terms, and for each value the one that says whether it is there.
_KINDS: dict[str, Kind] = {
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


def _sample(landmarks: Landmarks) -> Integers:
    """Evenly spaced in the order of the subjects' hashes, so the partitions play no part."""
    places = np.linspace(0, len(landmarks) - 1, min(SAMPLED_LANDMARKS, len(landmarks)))
    return np.sort(np.argsort(landmarks.subject, kind="stable")[places.round().astype(np.int64)])


def _inputs(prepared: Prepared, landmarks: Landmarks, descriptions: Mapping[str, str]) -> Inputs:
    features = Features(Vocabulary.load(prepared.vocabulary))
    names = {name: column for column, name in enumerate(features.names)}
    is_wanted = np.array(
        [code not in SPECIAL_CODES and measure in _KINDS for code, measure in features.names]
    )
    is_wanted[: len(PERSON)] = True
    places, blocks = [], []
    for number, folder in enumerate(prepared.shards):
        own = np.flatnonzero(landmarks.shard == number)
        for some, block in features.blocks(open_shard(folder), landmarks.visit_index[own]):
            kept, rows = is_wanted[block.columns], np.repeat(np.arange(len(block)), block.sizes)
            entries = rows[kept], block.columns[kept], block.values[kept]
            blocks.append(SparseRows.of(len(block), *entries))
            places.append(own[some])
    found = SparseRows.stacked(blocks)
    rows = np.repeat(np.concatenate(places), found.sizes)

    # A value is never commoner than its code, and comes after it, so its code is chosen with it.
    uses = np.bincount(found.columns, minlength=len(is_wanted))
    uses[: len(PERSON)] = 0
    commonest = np.argsort(-uses, kind="stable")[: min(COMMONEST_TERMS, np.count_nonzero(uses))]
    place = np.full(len(uses), -1)  # the last column takes what is not wanted
    place[commonest] = np.arange(len(commonest))
    place[: len(PERSON)] = len(commonest) + np.arange(len(PERSON))
    table = np.zeros((len(landmarks), len(commonest) + len(PERSON) + 1))
    table[rows, place[found.columns]] = found.values

    terms = []
    for column in commonest:
        code, measure = features.names[column]
        terms.append(Term(code, descriptions.get(code), _KINDS[measure]))
        if measure in _PRESENCE_OF:
            table[table[:, place[names[code, _PRESENCE_OF[measure]]]] == 0, place[column]] = np.nan
    return Inputs(terms, table[:, : len(terms)], table[:, len(terms) : -1])


def _at_horizon(
    landmarks: Landmarks,
    outcome: int,
    horizon: Mapping[str, Any],
    risk: Floats,
    attributes: Mapping[str, Attribute],
    settings: EvaluationSettings,
    seed: int,
) -> dict[str, Any]:
    known, subject = landmarks.outcomes(outcome, horizon["days"]), landmarks.person
    chosen = sorted(set(settings.thresholds)) or default_thresholds(risk)
    results = at_thresholds(risk, known, subject, [*chosen, *curve_thresholds(risk)], seed)
    groups = (by_attribute(attributes[n], landmarks, known, risk, seed) for n in settings.groups)
    return {
        "thresholds": results[: len(chosen)],
        "decision_curve": results[len(chosen) :],
        "subgroups": dict(zip(settings.groups, groups, strict=True)),
        "scores": [
            against_score(attributes[name], known, subject, risk, seed) for name in settings.compare
        ],
    }


@stage(version=4)
def decisions(
    folder: Path,
    data: TrainingData,
    predictions: Entry[Any],
    evaluation: Entry[EvaluateFacts],
    descriptions: Mapping[str, str],
    evaluation_settings: EvaluationSettings,
    seed: int,
) -> EvaluateFacts:
    """Only a horizon that has metrics gains any. The longest of them stands for its outcome."""
    prepared, settings = data.prepared, evaluation_settings
    landmarks, metrics = read_landmarks(prepared), copy.deepcopy(evaluation.facts.metrics)
    risks = predicted_risks(predictions, prepared, landmarks)
    named = {*settings.groups, *settings.compare}
    attributes = {name: _read_attribute(prepared.labels, name) for name in named}
    for outcome, name in enumerate(prepared.outcomes):
        result, rows = metrics["outcomes"][name], landmarks.at_risk(outcome)
        rows &= landmarks.in_split("held_out")
        at_risk, own = landmarks[rows], {key: each[rows] for key, each in attributes.items()}
        scored = {
            days: risks[rows, outcome, column]
            for column, days in enumerate(prepared.horizons_days)
            if not result["horizons"][str(days)]["note"]
        }
        for days, risk in scored.items():
            horizon = result["horizons"][str(days)]
            horizon |= _at_horizon(at_risk, outcome, horizon, risk, own, settings, seed)
        if scored:
            risk, known = scored[max(scored)], at_risk.outcomes(outcome, max(scored))
            some, subject = _sample(at_risk), at_risk.person
            inputs = _inputs(prepared, at_risk[some], descriptions)
            result["risk_groups"] = risk_groups(risk, known, subject, seed)
            result["importance"] = importance(inputs, risk[some], known[some], subject[some], seed)
    return with_first_outcome_on_top(metrics, prepared)
