"""`Scorer`: a trained model of any kind, which loads, saves, scores and explains its risks.

A model is one folder with all that scoring needs, and nothing about any patient. It refers to no
run, so nothing that happens later in its output folder can change its risks. Opening one imports no
torch: a member is built when it first scores.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ehrpipe.config.convert import from_tree
from ehrpipe.config.task import Task
from ehrpipe.errors import UsageError
from ehrpipe.facts import ModelFacts
from ehrpipe.indices import Indices
from ehrpipe.model.calibration import Calibration
from ehrpipe.model.explaining import Reason, find_reasons
from ehrpipe.model.families import Member, logits_by_member, open_member
from ehrpipe.model.risks import Logits, Risks, as_one_cause, contained_outcomes, time_bins
from ehrpipe.model.stored_files import BLEND, SETUP, crosswalk_file, damage_in, read_model_files
from ehrpipe.model.training_profile import TrainingProfile
from ehrpipe.store.documents import read_document, versioned
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.shards import (
    Shard,
    record_at,
)
from ehrpipe.tensors.vocabulary import Vocabulary


class Scorer:
    """`visit_index` counts a shard's visits, and may come in any order.

    An `outcome` is a position in `outcomes`.
    """

    # How the training tables were read and judged. A model has these once it is frozen.
    settings: dict[str, Any]  # the sections of the config that a delivery is read by
    dialects: dict[str, Any]  # by table, as they were settled
    profile: TrainingProfile  # rates and units, against which new deliveries are checked
    descriptions: dict[str, str]  # of the vocabulary's codes

    # Where it came from. `take_model` sets these.
    address: str  # tells it from every other model, and is the same in its folder and its zip
    about: ModelFacts  # what a summary says under `model`
    origin: tuple[Folder, Record] | None  # the run that holds it; None for a zip

    def __init__(self, folder: Path | str, device: str = "auto") -> None:
        self.folder, self.device = Path(folder), device
        self.settings, self.descriptions = {}, {}
        with damage_in(self.folder):
            self._files = files = read_model_files(self.folder)
            blend = json.loads(files[BLEND])
            self.outcomes: tuple[str, ...] = tuple(blend["outcomes"])
            self.horizons_days: tuple[float, ...] = tuple(blend["horizons_days"])
            # By outcome. Its risk at any other of `horizons_days` is NaN.
            self.outcome_horizons = tuple(map(tuple, blend["outcome_horizons"]))
            self.bin_edges_days: tuple[float, ...] = tuple(blend["bin_edges_days"])
            self.weights: dict[str, float] = dict(blend["weights"])  # 0 for a member not in use
            # For the outcomes that have weights of their own.
            self.outcome_weights: dict[str, dict[str, float]] = blend.get("outcome_weights", {})
            self.calibration = Calibration.from_files(files, self.horizons_days)
            self.vocabulary = Vocabulary.load(self.folder)
            if self.vocabulary.digest != blend["vocabulary_digest"]:
                raise ValueError("the model was trained with another vocabulary")
            if SETUP in files:
                setup = read_document(self.folder / SETUP)
                self.settings, self.dialects = setup["settings"], setup["dialects"]
                self.profile = TrainingProfile.from_dict(setup["profile"])
                self.descriptions = setup.get("descriptions", {})

    @classmethod
    def of_members(
        cls,
        folder: Path,
        outcomes: Sequence[str],
        horizons_days: Sequence[float],
        weights: Mapping[str, float],
        device: str = "auto",
        outcome_horizons: Sequence[Sequence[float]] = (),
        outcome_weights: Mapping[str, Mapping[str, float]] | None = None,
    ) -> Self:
        """Makes an uncalibrated model of a folder that has the members' files and a vocabulary."""
        blend = {
            "outcomes": outcomes,
            "horizons_days": horizons_days,
            "outcome_horizons": outcome_horizons or [horizons_days] * len(outcomes),
            "bin_edges_days": time_bins(horizons_days),
            "vocabulary_digest": Vocabulary.load(folder).digest,
            "weights": weights,
            "outcome_weights": outcome_weights or {},
        }
        (folder / BLEND).write_text(versioned(blend), encoding="utf-8")
        Calibration(tuple(horizons_days), np.zeros((len(outcomes), 1))).save(folder)
        return cls(folder, device)

    def save(self, folder: Path) -> None:
        """In today's format, with any change to its vocabulary, calibration or settings."""
        for name, content in self._files.items():
            (folder / name).write_bytes(content)
        self.vocabulary.save(folder)
        self.calibration.save(folder)
        if self.settings:
            write_setup(folder, self.settings, self.dialects, self.profile, self.descriptions)

    def crosswalk(self, table: str) -> Path:
        return self.folder / crosswalk_file(table)

    def member(self, name: str) -> Member:
        with damage_in(self.folder):
            return open_member(name, self._files, self.vocabulary, self.device)

    @cached_property
    def in_use(self) -> dict[str, Member]:
        """Those with a weight. Without BEHRT among them, scoring does not import torch."""
        return {name: self.member(name) for name, weight in self.weights.items() if weight}

    @cached_property
    def members(self) -> dict[str, Member]:
        return {name: self.in_use.get(name) or self.member(name) for name in self.weights}

    @cached_property
    def _contained(self) -> dict[int, list[int]]:
        task = self.settings.get("task")
        return contained_outcomes(from_tree(Task, task, lambda _: SETUP)) if task else {}

    def logits(self, shard: Shard, visit_index: ArrayLike) -> Logits:
        """The members' weighted mean, before calibration. If one has a single cause, so has it."""
        logits = logits_by_member(self.in_use, shard, _visits(shard, visit_index))
        if any(own.shape[-1] == 1 for own in logits.values()):
            logits = {name: as_one_cause(own) for name, own in logits.items()}
        by_outcome = [self.outcome_weights.get(outcome, self.weights) for outcome in self.outcomes]
        for name, own in logits.items():
            weights = np.array([weights[name] for weights in by_outcome], own.dtype)[:, None, None]
            logits[name] = weights * own
        return np.asarray(sum(logits.values()))

    def all_risks(self, shard: Shard, visit_index: ArrayLike) -> Risks:
        """(visits, outcomes, horizons): each outcome's cumulative incidence, calibrated."""
        is_own = [np.isin(self.horizons_days, own) for own in self.outcome_horizons]
        return np.where(is_own, self._risks_at(shard, visit_index, self.horizons_days), np.nan)

    def curves(self, shard: Shard, visit_index: ArrayLike) -> Risks:
        """As `all_risks`, at the end of every time bin up to the outcome's longest horizon."""
        risks = self._risks_at(shard, visit_index, self.bin_edges_days[1:])
        return np.where(self._is_learnt, risks, np.nan)

    @cached_property
    def _is_learnt(self) -> NDArray[np.bool_]:
        """(outcomes, bins). No label follows an outcome beyond its longest horizon."""
        ends = np.array(self.bin_edges_days[1:])
        return np.array([ends <= max(own) for own in self.outcome_horizons])

    def _risks_at(self, shard: Shard, visit_index: ArrayLike, days: Sequence[float]) -> Risks:
        logits = np.where(self._is_learnt[..., None], self.logits(shard, visit_index), -np.inf)
        return self.calibration.risks(logits, self.bin_edges_days, days, self._contained)

    def risks(self, shard: Shard, visit_index: ArrayLike, outcome: int = 0) -> NDArray[np.float64]:
        """(visits, horizons)."""
        return self.all_risks(shard, visit_index)[:, outcome]

    def embeddings(self, shard: Shard, visit_index: ArrayLike) -> NDArray[np.float32]:
        """(visits, width): what BEHRT's hazard head reads, whether or not BEHRT is in use."""
        from ehrpipe.model.behrt.predictor import BehrtPredictor  # imports torch

        behrt = self.members.get("behrt")
        if not isinstance(behrt, BehrtPredictor):
            raise UsageError(
                f"A model of the kind {next(iter(self.weights))} has no embeddings. "
                "Train with model.kind=blend or model.kind=behrt."
            )
        return behrt.embeddings(shard, _visits(shard, visit_index))

    def reasons(
        self,
        shard: Shard,
        visit_index: int,
        outcome: int = 0,
        tests: Mapping[str, str] | None = None,
    ) -> list[Reason]:
        """Every code and trait of the record so far, with those that move the risk most first.

        A code's bins are one reason. So are its results in words, if `tests` gives the code of
        each. It describes the model, and says nothing of cause and effect.
        """
        return next(self.reasons_of_each(shard, [visit_index], outcome, [tests or {}]))

    def reasons_of_each(
        self, shard: Shard, visit_index: ArrayLike, outcome: int, tests: Sequence[Mapping[str, str]]
    ) -> Iterator[list[Reason]]:
        """As `reasons`, for several visits. Scored together they take far less time."""
        longest = self.horizons_days.index(max(self.outcome_horizons[outcome]))

        def risks(records: Shard) -> NDArray[np.float64]:
            return self.risks(records, records.subject_offsets[1:] - 1, outcome)[:, longest]

        records = [record_at(shard, visit) for visit in _visits(shard, visit_index)[:, None]]
        return find_reasons(records, tests, risks, self.vocabulary, self.descriptions)

    def explain(
        self, shard: Shard, visit_index: int, top: int = 5, outcome: int = 0
    ) -> list[tuple[int, float]]:
        """The first codes of `reasons`, as (code ID, risk added)."""
        found = self.reasons(shard, visit_index, outcome)
        return [(one.index, one.risk_added) for one in found if not one.is_trait][:top]

    def explain_traits(
        self, shard: Shard, visit_index: int, top: int = 5, outcome: int = 0
    ) -> list[tuple[int, float]]:
        """As `explain`, for static traits. Their IDs are positions in `vocabulary.traits`."""
        found = self.reasons(shard, visit_index, outcome)
        return [(one.index, one.risk_added) for one in found if one.is_trait][:top]


def write_setup(
    folder: Path,
    settings: dict[str, Any],
    dialects: dict[str, Any],
    profile: TrainingProfile,
    descriptions: dict[str, str],
) -> None:
    setup = {
        "settings": settings,
        "dialects": dialects,
        "profile": asdict(profile),
        "descriptions": descriptions,
    }
    (folder / SETUP).write_text(versioned(setup), encoding="utf-8")


def _visits(shard: Shard, visit_index: ArrayLike) -> Indices:
    visits = np.asarray(visit_index, dtype=np.int64)
    if ((visits < 0) | (visits >= len(shard.gap_days))).any():
        raise IndexError(f"visit_index must lie among the shard's {len(shard.gap_days)} visits")
    return visits
