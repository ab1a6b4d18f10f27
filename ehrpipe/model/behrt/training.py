"""Sets up one training and takes it through its phases. Every rank runs this alike."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ehrpipe.errors import UsageError
from ehrpipe.model.behrt.cross_validation import plan_folds
from ehrpipe.model.behrt.devices import (
    advice_when_out_of_memory,
    choose_device,
    full_batch_tokens,
    window_rule,
)
from ehrpipe.model.behrt.epochs import EpochLoop, Phase
from ehrpipe.model.behrt.losses import SurvivalLoss
from ehrpipe.model.behrt.network import Behrt
from ehrpipe.model.behrt.pretraining import HIDDEN_SHARE, MaskedCodeLoss
from ehrpipe.model.behrt.resuming import Checkpoint, PhaseState, load_checkpoint
from ehrpipe.model.behrt.spec import TrainingSpec, World
from ehrpipe.model.behrt.storage import load_model
from ehrpipe.model.hazards import crude_logits, event_cells, exposure, time_bins
from ehrpipe.model.tabular.examples import nothing_to_learn
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from ehrpipe.tensors.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# A small cohort needs small batches to get enough steps; a large one fills the device.
STEPS_PER_EPOCH = 300
MIN_BATCH_TOKENS = 512
LEARNING_RATE_TIMES_WIDTH = 0.128


class Trainer:
    """Making one raises whatever is wrong with the spec, before any other process is involved."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        prepared, training = spec.prepared, spec.training
        self.device = choose_device(training.device)
        self._rule = rule = window_rule(spec.model, self.device)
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
            phases = [self._pretraining()] if self._spec.training.pretraining_epochs else []
            phases.append(self._survival())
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

    def _pretraining(self) -> Phase:
        # It needs no labels, so it reads every training subject, and not once per landmark.
        rule = replace(self._rule, cut_at_landmark=False)
        train, tuning = (ShardGroups(self._spec.prepared, s, rule) for s in ("train", "tuning"))
        return Phase(
            name="pretraining",
            objective=self._masked_code_loss.to(self.device),
            train=Loader(
                train,
                ShardGroup.batch,
                batch_tokens=self.batch_tokens,
                seed=self._spec.training.seed,
            ),
            tuning=Loader(tuning, ShardGroup.batch, batch_tokens=self.batch_tokens),
            terms=HIDDEN_SHARE * sum(int(group.lengths.sum()) for group in train),
            epochs=self._spec.training.pretraining_epochs,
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
        source = load_model(folder)
        if source.vocabulary.digest != self.vocabulary.digest:
            raise UsageError(
                f"training.pretrained_from: the model in {folder} has another vocabulary. "
                "Point vocabulary.from at that model too."
            )
        ours = asdict(self._spec.model)
        for name, theirs in asdict(source.settings).items():
            # An encoder may gain embeddings that the other lacked, as release 1's did by default.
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
