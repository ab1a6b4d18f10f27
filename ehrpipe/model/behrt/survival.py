"""Fits BEHRT's networks to a task's landmarks: their folds, their loss and how they start.

A large cohort has one network, which learns from `train` and is judged on `tuning`. A small one has
a network for each fold of the two, and stops early by their losses together.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ehrpipe.evaluation.label_arrays import read_landmarks
from ehrpipe.indices import Indices
from ehrpipe.model.behrt.borrowing import Source
from ehrpipe.model.behrt.devices import choose_device, compiled, full_batch_tokens, window_rule
from ehrpipe.model.behrt.distributed import TrainingSpec, World
from ehrpipe.model.behrt.epochs import (
    STEPS_PER_EPOCH,
    Phase,
    PhaseState,
    batch_size,
    fit_phase,
    learning_rate,
    seeded,
)
from ehrpipe.model.behrt.network import Behrt, at_landmarks
from ehrpipe.model.behrt.predictor import save_networks
from ehrpipe.model.behrt.step_encoder import StepEncoder
from ehrpipe.model.hazards import crude_logits, event_cells, exposure, hazard_loss
from ehrpipe.model.pretrained.heads import ValueHead, value_loss
from ehrpipe.model.pretrained.task_heads import (
    copy_heads,
    read_targets,
    refuse_uncovered,
    scale_scores,
)
from ehrpipe.model.risks import time_bins
from ehrpipe.model.tabular.examples import nothing_to_learn
from ehrpipe.tensors.batch import Batch
from ehrpipe.tensors.folds import ENOUGH_TUNING_CASES, assign_folds
from ehrpipe.tensors.labels import OCCURRED, Prepared
from ehrpipe.tensors.loader import Item, Loader, ShardGroup, ShardGroups
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.tensors.windows import WindowRule

# Five networks take four times as long as one. Past this many tokens, that is worth it only where
# `tuning` has very few subjects with an outcome.
SMALL_COHORT_TOKENS = 150_000
VERY_FEW_TUNING_CASES = 50

EPOCHS, TUNED_EPOCHS = 6, 3
# On small batches a step's cost hardly follows their size, and the mean of several networks does
# as well with fewer, larger ones.
FOLD_EPOCHS, FOLD_STEPS_PER_EPOCH = 5, 60
# Over steps, one task's labels want a lower rate than pretraining's many targets do. A cohort that
# gives few batches an epoch keeps the full rate, or training would end before it had learnt.
STEP_RATE_SHARE, FEW_BATCHES = 0.4, 100
VALUE_LOSS_SHARE = 0.02


def landmark_loss(network: Behrt, values: ValueHead | None, batch: Batch) -> Tensor:
    """With `values`, a pretrained encoder goes on predicting them, which keeps it general."""
    at, by_step = (batch.landmark_rows, batch.landmark_visits), network.encoder(batch).visits
    logits = network.logits(at_landmarks(by_step, *at), batch, *at).flatten(0, 1)
    duration_days, event = batch.outcome_duration_days.flatten(), batch.outcome_event.flatten()
    loss = hazard_loss(logits, duration_days, event, network.edges).sum()
    if values is None:
        return loss
    assert isinstance(network.encoder, StepEncoder)
    with torch.autocast(by_step.device.type, enabled=False):
        losses = at_landmarks(value_loss(values, network.encoder, by_step, batch), *at)
    return loss + VALUE_LOSS_SHARE * (losses * (batch.label_index >= 0)).sum()


class SurvivalLoss(nn.Module):
    """Gives the loss summed over networks, landmarks and outcomes, and the landmarks counted."""

    def __init__(self, networks: Sequence[Behrt], values: ValueHead | None = None) -> None:
        super().__init__()
        self.networks, self.values = nn.ModuleList(networks), values

    def forward(self, shares: tuple[Batch, ...]) -> tuple[Tensor, int]:
        """Each network reads its own share of a batch."""
        device = next(self.parameters()).device
        loss_of, values = compiled(landmark_loss, device), self.values if self.training else None
        losses = [
            loss_of(network, values, share.to(device))
            for network, share in zip(self.networks, shares, strict=True)
        ]
        return torch.stack(losses).sum(), sum(int((s.label_index >= 0).sum()) for s in shares)


@dataclass(frozen=True, eq=False)
class Folds:
    count: int  # of networks; network k never learns from fold k
    by_label: Indices  # by row of the label files, laid end to end; -1 in `held_out`

    @property
    def learning_splits(self) -> tuple[str, ...]:
        return ("train",) if self.count == 1 else ("train", "tuning")

    @property
    def judging_splits(self) -> tuple[str, ...]:
        return ("tuning",) if self.count == 1 else ("train", "tuning")

    def learnt(self, label_index: Indices) -> NDArray[np.bool_]:
        """(networks, landmarks) bool"""
        if self.count == 1:
            return np.ones((1, len(label_index)), dtype=bool)
        return np.not_equal(self.by_label[label_index], np.arange(self.count)[:, None])

    def to_learn(self, group: ShardGroup, rows: Indices) -> tuple[Batch, ...]:
        return self._shares(group.batch(rows), learnt=True)

    def to_judge(self, group: ShardGroup, rows: Indices) -> tuple[Batch, ...]:
        return self._shares(group.batch(rows), learnt=False)

    def _shares(self, batch: Batch, *, learnt: bool) -> tuple[Batch, ...]:
        if self.count == 1:
            return (batch,)
        counted = self.learnt(batch.label_index.numpy()) == learnt
        return tuple(batch.at_landmarks(torch.from_numpy(own)) for own in counted)


def plan_folds(prepared: Prepared, rule: WindowRule, wanted: bool | None) -> Folds:
    one_network = Folds(1, np.empty(0, np.int64))
    if wanted is False:
        return one_network
    landmarks = read_landmarks(prepared)
    used, is_tuning = ~landmarks.in_split("held_out"), landmarks.in_split("tuning")
    if wanted is None:
        groups = ShardGroups(prepared, ("train", "tuning"), rule, landmarks_only=True)
        tokens = sum(int(group.windows.lengths[group.rows].sum()) for group in groups)
        is_small = tokens <= SMALL_COHORT_TOKENS
        # Any outcome counts, as the loss is that of all together.
        is_case = (landmarks.event == OCCURRED).any(axis=1)
        cases = len(np.unique(landmarks.person[is_tuning & is_case]))
        if cases >= (ENOUGH_TUNING_CASES if is_small else VERY_FEW_TUNING_CASES):
            return one_network
    no_cases = np.zeros((int(used.sum()), 1), np.int8)  # so that every fold has its turn
    by_label = np.full(len(landmarks), -1)
    by_label[used], count = assign_folds(landmarks.person[used], is_tuning[used], no_cases)
    return Folds(max(count, 1), by_label)


class Trainer:
    """Every rank makes one alike.

    Making it raises whatever is wrong with the spec, before any other process is involved.
    """

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        prepared, training = spec.prepared, spec.training
        self.device = choose_device(training.device)
        self.vocabulary = vocabulary = Vocabulary.load(prepared.vocabulary)
        source = Source.load(spec.start) if spec.start else None
        settings = source.adopted(spec.model) if source else spec.model
        self._rule = rule = window_rule(settings, self.device)
        if not (places := sum(int(group.lengths.sum()) for group in self._groups(("train",)))):
            raise nothing_to_learn(prepared)
        self.settings = settings = settings.settled(places, on_gpu=self.device.type == "cuda")

        with seeded(training.seed):
            self._pretrained = pretrained = source.on(vocabulary, settings) if source else None
            # Pretraining has seen the futures of `train`, so no fold of it can judge a network.
            wanted = training.cross_validate
            self._folds = folds = plan_folds(prepared, rule, bool(wanted) if pretrained else wanted)
            self.networks = self._networks(source)
        self._learning = self._groups(folds.learning_splits)
        landmarks, places = self._start_at_crude_rates()
        if self.networks[0].reading is not None:
            tuning = self._to_judge(("tuning",), ShardGroup.batch)
            batches = tuning if len(tuning) else self._to_judge(("train",), ShardGroup.batch)
            for network in self.networks:
                scale_scores(network.to(self.device), batches.epoch(0))
        self.phase = self._phase(landmarks, places)

    def _groups(self, splits: tuple[str, ...]) -> ShardGroups:
        return ShardGroups(self._spec.prepared, splits, self._rule, landmarks_only=True)

    def _to_judge(
        self, splits: tuple[str, ...], build: Callable[[ShardGroup, Indices], Item]
    ) -> Loader[Item]:
        """Small batches serve only to get more steps, and judging takes none."""
        tokens = self._spec.training.batch_tokens or full_batch_tokens(self.settings, self.device)
        return Loader(self._groups(splits), build, batch_tokens=tokens)

    def _phase(self, landmarks: int, places: int) -> Phase:
        training, settings, folds = self._spec.training, self.settings, self._folds
        tuned = None if training.freeze_encoder else self._pretrained
        epochs, steps = TUNED_EPOCHS if tuned else EPOCHS, STEPS_PER_EPOCH
        if folds.count > 1 and settings.encoder == "steps" and not tuned:
            epochs, steps = FOLD_EPOCHS, FOLD_STEPS_PER_EPOCH
        rate, full = learning_rate(training, settings), full_batch_tokens(settings, self.device)
        tokens = batch_size(training, settings, places, full, steps)
        keeps_rate = (
            training.learning_rate or training.freeze_encoder or places < FEW_BATCHES * tokens
        )
        if settings.encoder == "steps" and not keeps_rate:
            rate *= STEP_RATE_SHARE
        return Phase(
            name="survival",
            objective=SurvivalLoss(self.networks, copy.deepcopy(tuned.values) if tuned else None),
            train=Loader(self._learning, folds.to_learn, batch_tokens=tokens, seed=training.seed),
            tuning=self._to_judge(folds.judging_splits, folds.to_judge),
            terms=landmarks,
            epochs=0 if settings.kind == "pretrained" else training.epochs or epochs,
            learning_rate=rate,
            is_fitted=self.networks[0].reading is not None,
        )

    def fit(self, world: World) -> PhaseState:
        if not self.phase.epochs:
            return PhaseState(steps_per_epoch=0)
        for network in self.networks:
            network.train().encoder.train(not self._spec.training.freeze_encoder)
        return fit_phase(self.phase, self._spec, world, self.device)

    def save(self, state: PhaseState, folder: Path) -> None:
        history = {
            "device": self.device.type,
            "parameters": sum(weight.numel() for weight in self.networks[0].parameters()),
            "best_epoch": state.best_epoch,
            "networks": len(self.networks),
            "epochs": state.history,
            "settings": asdict(self.settings),
            "pretrained": self._pretrained is not None,
        }
        settled = replace(
            self._spec.training,
            epochs=self.phase.epochs or None,
            learning_rate=self.phase.learning_rate,
            batch_tokens=self.phase.train.batch_tokens,
            cross_validate=len(self.networks) > 1,
            device="cuda" if self.device.type == "cuda" else "cpu",
        )
        save_networks(self.networks, self.settings, self.vocabulary, settled, history, folder)
        if self._pretrained is not None:
            self._pretrained.save(folder)

    def _networks(self, source: Source | None) -> list[Behrt]:
        spec, pretrained, read = self._spec, self._pretrained, []
        if pretrained and spec.task:
            read = read_targets(spec.task, pretrained)
        if spec.model.kind == "pretrained" and spec.task:
            refuse_uncovered(spec.task, read)
        shape = time_bins(spec.prepared.horizons_days), spec.prepared.outcome_causes
        networks = [
            Behrt(self.settings, self.vocabulary, *shape, read) for _ in range(self._folds.count)
        ]
        for network in networks:
            gained = source.lend_encoder(network.encoder, self.vocabulary) if source else set()
            if pretrained and read:
                copy_heads(network, pretrained)
            if spec.training.freeze_encoder:
                # Frozen at 0, an embedding that it gained would hide its input for good.
                for name, weight in network.encoder.named_parameters():
                    weight.requires_grad_(name in gained)
        return [network.eval() for network in networks]

    def _start_at_crude_rates(self) -> tuple[int, int]:
        """Sets each head's baseline. Returns the landmarks that all networks learn from together,
        and the places of one pass."""
        edges, causes = self.networks[0].edges.double(), max(self._spec.prepared.outcome_causes)
        shape = (len(self.networks), len(self._spec.prepared.outcomes), len(edges) - 1)
        events = torch.zeros(*shape, causes, dtype=torch.float64)
        at_risk = torch.zeros(shape, dtype=torch.float64)
        landmarks = places = 0
        for group in self._learning:
            labels, _ = group.labels_of(group.rows)
            learnt = self._folds.learnt(group.label_index[labels])
            for place in np.ndindex(shape[:2]):
                own = labels[learnt[place[0]]], place[1]
                duration_days = torch.from_numpy(group.duration_days[own])
                event = torch.from_numpy(group.event[own])
                events[place] += event_cells(duration_days, event, edges, causes).sum(0)
                at_risk[place] += exposure(duration_days, edges).sum(0)
            landmarks += int(learnt.sum())
            places += int(group.lengths.sum())
        for network, counts, times in zip(self.networks, events, at_risk, strict=True):
            logits = [crude_logits(*own, edges) for own in zip(counts, times, strict=True)]
            network.head.baseline.data.copy_(torch.cat(logits, dim=1))
        return landmarks, places
