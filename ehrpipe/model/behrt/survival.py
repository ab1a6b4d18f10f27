"""Fits BEHRT's networks to a task's landmarks: their folds, their loss, and the phases in order.

A large cohort has one network, which learns from `train` and is judged on `tuning`. A small one has
a network for each fold of the two, and stops early by their losses together.
"""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ehrpipe.errors import UsageError
from ehrpipe.evaluation.label_arrays import read_landmarks
from ehrpipe.indices import Indices
from ehrpipe.model.behrt.devices import (
    advice_when_out_of_memory,
    choose_device,
    full_batch_tokens,
    window_rule,
)
from ehrpipe.model.behrt.distributed import TrainingSpec, World, start_workers
from ehrpipe.model.behrt.epochs import Checkpoint, EpochLoop, Phase, PhaseState, load_checkpoint
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.behrt.predictor import BehrtPredictor, save_networks
from ehrpipe.model.behrt.pretraining import MaskedCodeLoss, pretraining
from ehrpipe.model.hazards import crude_logits, event_cells, exposure, hazard_loss
from ehrpipe.model.risks import time_bins
from ehrpipe.model.tabular.examples import nothing_to_learn
from ehrpipe.tensors.batch import Batch, send
from ehrpipe.tensors.folds import ENOUGH_TUNING_CASES, assign_folds
from ehrpipe.tensors.labels import OCCURRED, Prepared
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.tensors.windows import WindowRule

logger = logging.getLogger(__name__)

# Five networks take four times as long as one. Past this many tokens, that is worth it only where
# `tuning` has very few subjects with an outcome.
SMALL_COHORT_TOKENS = 150_000
VERY_FEW_TUNING_CASES = 50
# A small cohort needs small batches to get enough steps; a large one fills the device.
STEPS_PER_EPOCH = 300
MIN_BATCH_TOKENS = 512
LEARNING_RATE_TIMES_WIDTH = 0.128


class Share(NamedTuple):
    """The part of a batch that one network reads."""

    windows: Tensor  # into B
    landmarks: Tensor  # into N
    rows: Tensor  # of those landmarks, into `windows`


class SurvivalBatch(NamedTuple):
    batch: Batch
    shares: tuple[Share, ...]  # by network


class SurvivalLoss(nn.Module):
    """Gives the loss summed over networks, landmarks and outcomes, and the landmarks counted."""

    def __init__(self, networks: Sequence[Behrt]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, item: SurvivalBatch) -> tuple[Tensor, int]:
        device = next(self.parameters()).device
        batch = item.batch.to(device)
        losses = []
        for network, share in zip(self.networks, item.shares, strict=True):
            assert isinstance(network, Behrt)
            windows, landmarks, rows = (send(index, device) for index in share)
            inputs = batch.inputs.map(itemgetter(windows))
            logits = network(inputs, rows, batch.landmark_visits[landmarks]).flatten(0, 1)
            duration_days = batch.outcome_duration_days[landmarks].flatten()
            event = batch.outcome_event[landmarks].flatten()
            losses.append(hazard_loss(logits, duration_days, event, network.edges).sum())
        return torch.stack(losses).sum(), sum(len(share.landmarks) for share in item.shares)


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

    def to_learn(self, group: ShardGroup, rows: Indices) -> SurvivalBatch:
        batch = group.batch(rows)
        return _shared(batch, self.learnt(batch.label_index.numpy()))

    def to_judge(self, group: ShardGroup, rows: Indices) -> SurvivalBatch:
        batch = group.batch(rows)
        learnt = self.learnt(batch.label_index.numpy())
        return _shared(batch, learnt if self.count == 1 else ~learnt)


def _shared(batch: Batch, counted: NDArray[np.bool_]) -> SurvivalBatch:
    """`counted`, (networks, landmarks), says which landmarks each network reads."""
    shares = []
    for landmarks in map(np.flatnonzero, counted):
        windows, rows = np.unique(batch.landmark_rows.numpy()[landmarks], return_inverse=True)
        if not len(windows):
            # The network still reads a window, so that each of its weights gets a gradient, of 0.
            windows = np.zeros(1, np.int64)
        shares.append(Share(*map(torch.from_numpy, (windows, landmarks, rows))))
    return SurvivalBatch(batch, tuple(shares))


def plan_folds(prepared: Prepared, rule: WindowRule, wanted: bool | None) -> Folds:
    one_network = Folds(1, np.empty(0, np.int64))
    if wanted is False:
        return one_network
    landmarks = read_landmarks(prepared)
    used, is_tuning = ~landmarks.in_split("held_out"), landmarks.in_split("tuning")
    if wanted is None:
        groups = ShardGroups(prepared, ("train", "tuning"), rule, landmarks_only=True)
        is_small = sum(int(group.lengths.sum()) for group in groups) <= SMALL_COHORT_TOKENS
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
        rule = window_rule(spec.model, self.device)
        self._full_batch = full_batch_tokens(spec.model, self.device)
        self.vocabulary = Vocabulary.load(prepared.vocabulary)
        if not any(len(g.rows) for g in ShardGroups(prepared, "train", rule, landmarks_only=True)):
            raise nothing_to_learn(prepared)
        self._folds = folds = plan_folds(prepared, rule, training.cross_validate)
        self._learning = ShardGroups(prepared, folds.learning_splits, rule, landmarks_only=True)
        self._judging = ShardGroups(prepared, folds.judging_splits, rule, landmarks_only=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(training.seed)
            edges = time_bins(prepared.horizons_days)
            self.networks = [
                Behrt(spec.model, self.vocabulary, edges, prepared.outcome_causes)
                for _ in range(folds.count)
            ]
            self._masked_code_loss = MaskedCodeLoss(self.networks[0].encoder)
        borrowed = training.pretrained_from
        self._gained = set() if borrowed is None else self._take_encoder(Path(borrowed))
        self._landmarks, tokens = self._start_at_crude_rates()
        self.batch_tokens = training.batch_tokens or min(
            max(tokens // STEPS_PER_EPOCH, MIN_BATCH_TOKENS), self._full_batch
        )
        self.learning_rate = (
            training.learning_rate or LEARNING_RATE_TIMES_WIDTH / spec.model.dimensions.width
        )

    def fit(self, world: World) -> PhaseState:
        gpus = [self.device] if self.device.type == "cuda" else []
        if gpus:
            torch.cuda.set_device(self.device)
        with torch.random.fork_rng(gpus), advice_when_out_of_memory(self.batch_tokens):
            for network in self.networks:
                network.to(self.device)
            phases = [self._survival()]
            if self._spec.training.pretraining_epochs:
                loss, rate = self._masked_code_loss.to(self.device), self.learning_rate
                phases.insert(0, pretraining(loss, self._spec, self.batch_tokens, rate))
            checkpoint = self._usable_checkpoint(phases, world)
            if checkpoint is not None and checkpoint.state.phase == "survival":
                del phases[:-1]
            history: list[dict[str, Any]] = []
            for phase in phases:
                if phase.name == "survival":
                    self._ready_encoders()
                loop = EpochLoop(phase, self._spec, world)
                loop.state.history = history
                if checkpoint is not None and checkpoint.state.phase == phase.name:
                    loop.resume(checkpoint)
                loop.run()
                history = loop.state.history
        for network in self.networks:
            network.eval()
        return loop.state

    def lead(self, folder: Path) -> None:
        """Rank 0's part: it hands the training to any followers, and writes the networks."""
        spec, device, count = self._spec, self.device, len(self.networks)
        # With these settled, no follower can decide otherwise.
        settled = replace(
            spec.training,
            device="cuda" if device.type == "cuda" else "cpu",
            learning_rate=self.learning_rate,
            cross_validate=count > 1,
        )
        # The batch size follows from them. A follower that was given it would judge in batches of
        # that size, and the processes would then not share out the same batches of `tuning`.
        world = start_workers(replace(spec, training=settled))

        parameters = sum(weight.numel() for weight in self.networks[0].parameters())
        on_gpu = device.type == "cuda"
        where = f"cuda ({torch.cuda.get_device_name(device)})" if on_gpu else "the CPU"
        why = " (no GPU found)" if spec.training.device == "auto" and not on_gpu else ""
        processes = f" in {world.size} processes" if world.size > 1 else ""
        logger.info("Training %s parameters on %s%s%s", f"{parameters:,}", where, why, processes)
        if count > 1:
            logger.info("Cross-validating: a network for each of %s folds", count)
        state = self.fit(world)

        history = {
            "device": device.type,
            "parameters": parameters,
            "best_epoch": state.best_epoch,
            "networks": count,
            "epochs": state.history,
        }
        settled = replace(settled, batch_tokens=self.batch_tokens)
        save_networks(self.networks, spec.model, self.vocabulary, settled, history, folder)

    def _ready_encoders(self) -> None:
        """Every network starts from the encoder that was pretrained or borrowed, if one was."""
        training, first = self._spec.training, self.networks[0].encoder
        for network in self.networks:
            if training.pretraining_epochs or training.pretrained_from:
                network.encoder.load_state_dict(first.state_dict())
            if training.freeze_encoder:
                # Frozen at 0, an embedding that it gained would hide its input for good.
                for name, weight in network.encoder.eval().named_parameters():
                    weight.requires_grad_(name in self._gained)

    def _survival(self) -> Phase:
        folds, seed = self._folds, self._spec.training.seed
        # Small batches serve only to get more steps, and judging takes none.
        judged_tokens = self._spec.training.batch_tokens or self._full_batch
        return Phase(
            name="survival",
            objective=SurvivalLoss(self.networks),
            train=Loader(self._learning, folds.to_learn, batch_tokens=self.batch_tokens, seed=seed),
            tuning=Loader(self._judging, folds.to_judge, batch_tokens=judged_tokens),
            terms=self._landmarks,
            epochs=self._spec.training.epochs,
            learning_rate=self.learning_rate,
        )

    def _usable_checkpoint(self, phases: list[Phase], world: World) -> Checkpoint | None:
        """Another number of processes or kind of device changes the steps, and so the schedule."""
        checkpoint = load_checkpoint(self._spec.checkpoints)
        if checkpoint is None:
            return None
        steps = {phase.name: phase.steps_per_epoch(world) for phase in phases}
        if steps.get(checkpoint.state.phase) == checkpoint.state.steps_per_epoch:
            return checkpoint
        if world.rank == 0:
            logger.info("The checkpoint was made on other hardware, so training starts again")
        return None

    def _start_at_crude_rates(self) -> tuple[int, int]:
        """Sets each head's baseline. Returns the landmarks that all networks learn from together,
        and the tokens of one pass."""
        edges, causes = self.networks[0].edges.double(), max(self._spec.prepared.outcome_causes)
        shape = (len(self.networks), len(self._spec.prepared.outcomes), len(edges) - 1)
        events = torch.zeros(*shape, causes, dtype=torch.float64)
        at_risk = torch.zeros(shape, dtype=torch.float64)
        landmarks = tokens = 0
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
            tokens += int(group.lengths.sum())
        for network, counts, times in zip(self.networks, events, at_risk, strict=True):
            logits = [crude_logits(*own, edges) for own in zip(counts, times, strict=True)]
            network.head.baseline.data.copy_(torch.cat(logits, dim=1))
        return landmarks, tokens

    def _take_encoder(self, folder: Path) -> set[str]:
        """Returns the names of the weights that the other model lacked."""
        source = BehrtPredictor.load(folder, "cpu")
        if source.vocabulary.digest != self.vocabulary.digest:
            raise UsageError(
                f"training.pretrained_from: the model in {folder} has another vocabulary. "
                "Point vocabulary.from at that model too."
            )
        ours = asdict(self._spec.model)
        for name, theirs in asdict(source.settings).items():
            # An encoder may gain embeddings that the other lacked.
            gains = theirs is False and ours[name] is True
            if name not in ("dropout", "kind") and theirs != ours[name] and not gains:
                raise UsageError(
                    f"training.pretrained_from: the model in {folder} was built with another "
                    f"model.{name}. Set model.{name}={str(theirs).lower()}."
                )
        encoder = self.networks[0].encoder
        # What it gains starts at 0, so that it starts out as the other model's encoder.
        nothing = {name: torch.zeros_like(w) for name, w in encoder.state_dict().items()}
        borrowed = source.networks[0].encoder.state_dict()
        encoder.load_state_dict(nothing | borrowed)
        return nothing.keys() - borrowed.keys()
