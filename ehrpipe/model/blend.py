"""Makes one model of fitted members: it weighs them, and calibrates their mean.

It scores no landmark of `held_out`, which chooses nothing.
"""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from ehrpipe.config.convert import to_tree
from ehrpipe.config.model import ModelSettings
from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.label_arrays import Landmarks, read_landmarks
from ehrpipe.facts import ModelFacts
from ehrpipe.model.calibration import Calibration, calibrate, worth_scoring
from ehrpipe.model.families import FAMILIES, logits_at, member_file, member_risks
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import HISTORY
from ehrpipe.model.weighing import Choice, weigh_members
from ehrpipe.store.documents import to_json
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.vocabulary import Vocabulary


def _horizons(prepared: Prepared) -> list[tuple[float, ...]]:
    return [prepared.horizons_of(outcome) for outcome in range(len(prepared.outcomes))]


def _is_pretrained(members: Mapping[str, Entry[Any]]) -> bool:
    return "behrt" in members and bool(members["behrt"].facts.model.get("pretrained"))


def _chosen(
    members: Mapping[str, Entry[Any]], prepared: Prepared, tuning: Landmarks, device: str
) -> Choice:
    order = np.argsort(tuning.subject, kind="stable")  # no sum may depend on the partitions
    risks = {
        name: member_risks(entry.folder, name, prepared, tuning, device, without_tuning=True)[order]
        for name, entry in members.items()
    }
    shares = {name: 1 if _is_pretrained(members) else FAMILIES[name].share for name in members}
    horizons = dict(zip(prepared.outcomes, _horizons(prepared), strict=True))
    return weigh_members(risks, shares, tuning[order], horizons)


def _calibration(
    model: Scorer, prepared: Prepared, landmarks: Landmarks, splits: tuple[str, ...]
) -> Calibration:
    known = landmarks[np.any([landmarks.in_split(name) for name in splits], axis=0)]
    scored = known[worth_scoring(known)]
    logits, order = logits_at(model, prepared, scored), np.argsort(scored.subject, kind="stable")
    edges, horizons = model.bin_edges_days, model.outcome_horizons
    return calibrate(known, scored[order], logits[order], edges, horizons, " and ".join(splits))


@dataclass(frozen=True)
class BlendFacts:
    model: ModelFacts  # what the summary says of it


@stage(version=8, outlives_releases=True)
def blend(
    folder: Path,
    data: TrainingData,
    model_settings: ModelSettings,
    members: Mapping[str, Entry[Any]],
    device: str,
) -> BlendFacts:
    prepared, kind = data.prepared, model_settings.kind
    landmarks = read_landmarks(prepared)
    if kind == "blend":
        choice = _chosen(members, prepared, landmarks[landmarks.in_split("tuning")], device)
    else:
        choice = Choice(dict.fromkeys(members, 1.0), f"model.kind is {kind}")

    for member, entry in members.items():
        for name in entry.files.keys() - {member_file(member, without_tuning=True)}:
            shutil.copyfile(entry.file(name), folder / name)
    Vocabulary.load(prepared.vocabulary).save(folder)
    model = Scorer.of_members(
        folder,
        prepared.outcomes,
        prepared.horizons_days,
        choice.weights,
        device,
        _horizons(prepared),
        choice.by_outcome,
    )
    # Pretraining has seen the futures of `train`.
    splits = ("tuning",) if _is_pretrained(members) else ("train", "tuning")
    model.calibration = _calibration(model, prepared, landmarks, splits)
    model.calibration.save(folder)

    fitted = {name: vars(entry.facts) for name, entry in members.items() if name != "behrt"}
    without_behrt: dict[str, Any] = {
        "device": "cpu",
        "parameters": sum(facts["parameters"] for facts in fitted.values()),
        "best_epoch": None,
        "epochs": [],
        "from_another_model": False,
        "frozen_encoder": False,
    }
    about = (members["behrt"].facts.model if "behrt" in members else without_behrt) | {
        "settings": to_tree(model_settings),
        "members": list(members),
        "in_use": choice.in_use,
        "weights": choice.weights,
        "outcome_weights": choice.by_outcome,
        "reason": choice.reason,
        "fitted": fitted,
        "recalibration": {
            "by_outcome": dict(
                zip(model.outcomes, model.calibration.offsets.tolist(), strict=True)
            ),
            "note": model.calibration.note,
        },
    }
    (folder / HISTORY).write_text(to_json(about), encoding="utf-8")
    return BlendFacts(cast(ModelFacts, about))
