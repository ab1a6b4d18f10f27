"""Makes one model of fitted members: it weighs them, and calibrates their mean.

It scores no landmark of `held_out`, which chooses nothing.
"""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from ehrpipe.config.convert import to_tree
from ehrpipe.config.model import ModelSettings
from ehrpipe.engine.stage import stage
from ehrpipe.evaluation.censoring import Floats, censoring_weights
from ehrpipe.evaluation.label_arrays import Landmarks, read_landmarks
from ehrpipe.facts import ModelFacts
from ehrpipe.model.calibration import Calibration, calibrate, worth_scoring
from ehrpipe.model.families import FAMILIES, logits_at, member_file, member_risks
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import HISTORY
from ehrpipe.store.documents import to_json
from ehrpipe.store.entries import Entry
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import OCCURRED, Prepared
from ehrpipe.tensors.vocabulary import Vocabulary

FEWEST_TO_CHOOSE = 50  # subjects of `tuning` with an outcome; fewer tell no member from another
CLEAR_ERRORS = 2  # standard errors of the paired difference in loss


@dataclass(frozen=True)
class Choice:
    weights: dict[str, float]  # of every member, adding up to 1
    why: str

    @property
    def in_use(self) -> list[str]:
        return [name for name, weight in self.weights.items() if weight]

    @property
    def reason(self) -> str:
        """One sentence: which model is in use, and why."""
        parts = [f"{FAMILIES[name].title} ({self.weights[name]:.0%})" for name in self.in_use]
        alone = f"{FAMILIES[self.in_use[0]].title} alone"
        model = f"a blend of {_listed(parts)}" if len(parts) > 1 else alone
        return f"The model in use is {model}, because {self.why}."


def weigh_members(
    risks: Mapping[str, Floats], tuning: Landmarks, outcome_horizons: Sequence[Sequence[float]]
) -> Choice:
    """Those that `tuning` cannot tell from the best get their families' shares.

    On real cohorts, weights fitted to `tuning` did no better than fixed ones. `risks` are
    (landmarks, outcomes, horizons), from models that did not learn from `tuning`.
    """
    worse, why = [], "tuning cannot tell them apart"
    if len(np.unique(tuning.person[(tuning.event == OCCURRED).any(axis=1)])) < FEWEST_TO_CHOOSE:
        few = f"fewer than {FEWEST_TO_CHOOSE} subjects of tuning have an outcome"
        why = f"{few}, too few to choose by"
    else:
        losses = {
            name: _loss_by_subject(own, tuning, outcome_horizons) for name, own in risks.items()
        }
        best = min(losses.values(), key=np.sum)
        if worse := [name for name in risks if _clearly_above_zero(losses[name] - best)]:
            why = f"{_listed([FAMILIES[name].title for name in worse])} did clearly worse on tuning"
    shares = {name: 0 if name in worse else FAMILIES[name].share for name in risks}
    return Choice({name: share / sum(shares.values()) for name, share in shares.items()}, why)


def _loss_by_subject(
    risk: Floats, tuning: Landmarks, outcome_horizons: Sequence[Sequence[float]]
) -> Floats:
    """The log loss of the risks that users get, weighted for censoring, over all horizons."""
    loss, risk = np.zeros(len(tuning)), risk.clip(1e-9, 1 - 1e-9)
    horizons_days = sorted(set().union(*outcome_horizons))
    for outcome in range(risk.shape[1]):
        rows = tuning.at_risk(outcome)
        for days in outcome_horizons[outcome]:
            own = risk[rows, outcome, horizons_days.index(days)]
            known = tuning[rows].outcomes(outcome, days)
            weights = censoring_weights(known, known.once())[0]
            loss[rows] -= weights * np.log(np.where(known.is_case, own, 1 - own))
    return np.bincount(np.unique(tuning.person, return_inverse=True)[1], loss).astype(np.float64)


def _clearly_above_zero(differences: Floats) -> bool:
    return bool(differences.mean() > CLEAR_ERRORS * differences.std() / np.sqrt(len(differences)))


def _listed(words: Sequence[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def _horizons(prepared: Prepared) -> list[tuple[float, ...]]:
    return [prepared.horizons_of(outcome) for outcome in range(len(prepared.outcomes))]


def _chosen(
    members: Mapping[str, Entry[Any]], prepared: Prepared, tuning: Landmarks, device: str
) -> Choice:
    order = np.argsort(tuning.subject, kind="stable")  # no sum may depend on the partitions
    risks = {
        name: member_risks(entry.folder, name, prepared, tuning, device, without_tuning=True)[order]
        for name, entry in members.items()
    }
    return weigh_members(risks, tuning[order], _horizons(prepared))


def _calibration(model: Scorer, prepared: Prepared, known: Landmarks) -> Calibration:
    scored = known[worth_scoring(known)]
    logits, order = logits_at(model, prepared, scored), np.argsort(scored.subject, kind="stable")
    return calibrate(
        known, scored[order], logits[order], model.bin_edges_days, model.outcome_horizons
    )


@dataclass(frozen=True)
class BlendFacts:
    model: ModelFacts  # what the summary says of it


@stage(version=5, outlives_releases=True)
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
    )
    model.calibration = _calibration(model, prepared, landmarks[~landmarks.in_split("held_out")])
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
