"""The families that can be members of a blend, and the stage that fits those that need no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ehrpipe.config.settings import Config
from ehrpipe.engine.stage import Job, stage
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.label_arrays import Landmarks
from ehrpipe.indices import Indices
from ehrpipe.model.risks import Logits, Risks, risks_of, time_bins
from ehrpipe.model.tabular.features import Features
from ehrpipe.model.tabular.linear import Coefficients, fit_linear
from ehrpipe.model.tabular.proportional import (
    Fit,
    FittedFamily,
    ProportionalHazards,
    Scores,
    learn,
    logits_of_each,
)
from ehrpipe.model.tabular.trees import NO_LIGHTGBM, Trees, can_boost, fit_boosted
from ehrpipe.store.entries import intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.training_data import TrainingData
from ehrpipe.tensors.labels import Prepared
from ehrpipe.tensors.shards import Shard, open_shard
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class Family:
    title: str
    method: str
    share: int  # of a blend, before any evidence. Beside a pretrained network all are equal
    # A tabular family has these two. BEHRT has a stage of its own.
    fit: Fit | None = None
    scores: type[Scores] | None = None


# A network that starts from nothing is the weakest of these on small cohorts, and there `tuning`
# has too few events to show it.
FAMILIES = {
    "behrt": Family("BEHRT", "A transformer over the visits", 1),
    "linear": Family(
        "the linear model", "Penalised proportional hazards", 2, fit_linear, Coefficients
    ),
    "boosted": Family(
        "the boosted trees",
        "Proportional hazards from gradient-boosted trees",
        2,
        fit_boosted,
        Trees,
    ),
}
PRIOR_USE_FIT = "prior-use"  # a baseline: the linear family on age, sex and earlier visits alone


class Member(Protocol):
    """All that a family must do. Its logits may depend on nothing after each visit."""

    def logits(self, shard: Shard, visit_index: Indices) -> Logits: ...


def open_member(
    name: str,
    files: Mapping[str, bytes],
    vocabulary: Vocabulary,
    device: str,
    *,
    without_tuning: bool = False,
) -> Member:
    """`without_tuning` gives the first fold's fit, from the files of the member's own stage."""
    if name == "behrt":
        from ehrpipe.model.behrt.predictor import BehrtPredictor  # imports torch

        behrt = BehrtPredictor.from_files(files, vocabulary, device)
        return behrt.of_fold(0) if without_tuning else behrt
    kinds = (family.scores for family in FAMILIES.values() if family.scores)
    stored = files[member_file(name, without_tuning=without_tuning)]
    return ProportionalHazards.from_bytes(stored, Features(vocabulary), kinds)


def logits_by_member(
    members: Mapping[str, Member], shard: Shard, visit_index: Indices
) -> dict[str, Logits]:
    tabular = {name: m for name, m in members.items() if isinstance(m, ProportionalHazards)}
    shared = dict(
        zip(tabular, logits_of_each([*tabular.values()], shard, visit_index), strict=True)
    )
    return {
        n: shared[n] if n in shared else m.logits(shard, visit_index) for n, m in members.items()
    }


def member_file(name: str, *, without_tuning: bool = False) -> str:
    return f"{name}-without-tuning.safetensors" if without_tuning else f"{name}.safetensors"


def logits_at(member: Member, prepared: Prepared, landmarks: Landmarks) -> Logits:
    """For some landmarks of the label files, in their order."""
    return np.concatenate(
        [
            member.logits(open_shard(folder), landmarks.visit_index[landmarks.shard == number])
            for number, folder in enumerate(prepared.shards)
        ]
    )


def stored_member(
    folder: Path, name: str, prepared: Prepared, device: str, *, without_tuning: bool = False
) -> Member:
    """From the folder of its own stage."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    vocabulary = Vocabulary.load(prepared.vocabulary)
    return open_member(name, files, vocabulary, device, without_tuning=without_tuning)


def member_risks(
    folder: Path,
    name: str,
    prepared: Prepared,
    landmarks: Landmarks,
    device: str,
    *,
    without_tuning: bool = False,
) -> Risks:
    """Of one member alone, as its own stage stored it, and so without calibration."""
    member = stored_member(folder, name, prepared, device, without_tuning=without_tuning)
    horizons = prepared.horizons_days
    return risks_of(logits_at(member, prepared, landmarks), time_bins(horizons), horizons)


def fit_family(name: str, prepared: Prepared, seed: int = 0) -> FittedFamily:
    features = Features(Vocabulary.load(prepared.vocabulary), person_only=name == PRIOR_USE_FIT)
    method = fit_linear if name == PRIOR_USE_FIT else FAMILIES[name].fit
    assert method
    return learn(method, prepared, features, seed)


@dataclass(frozen=True)
class FitFacts:
    folds: int
    landmarks: int  # that it learnt from
    available: int  # more, where memory held only a sample
    parameters: int


@stage(version=9, outlives_releases=True)
def fit(folder: Path, data: TrainingData, family: str, seed: int) -> FitFacts:
    fitted = fit_family(family, data.prepared, seed)
    (folder / member_file(family)).write_bytes(fitted.model.to_bytes())
    (folder / member_file(family, without_tuning=True)).write_bytes(
        fitted.without_tuning.to_bytes()
    )
    return FitFacts(fitted.folds, fitted.landmarks, fitted.available, fitted.model.parameters)


def fit_jobs(
    out: Folder, data: TrainingData, config: Config
) -> tuple[dict[str, Job[FitFacts]], dict[str, str]]:
    """By family: the jobs that the model and its baselines need, and why any is left out."""
    kind, compared = config.model.kind, config.evaluation.baselines
    names = [
        n for n, family in FAMILIES.items() if family.fit and (compared or kind in (n, "blend"))
    ]
    if compared:
        names.append(PRIOR_USE_FIT)
    # A linear fit draws nothing at random, so another seed need not repeat it.
    seeds = {n: 0 if n in ("linear", PRIOR_USE_FIT) else config.training.seed for n in names}
    jobs = {name: fit(data, name, seed).of(name) for name, seed in seeds.items()}
    if "boosted" not in jobs or intact_entry(jobs["boosted"].location(out)) or can_boost():
        return jobs, {}
    if kind == "boosted":
        raise UsageError(f"model.kind: is boosted, but {NO_LIGHTGBM}")
    del jobs["boosted"]
    return jobs, {"boosted": NO_LIGHTGBM}
