"""Sets up one training and takes it through its phases. Every rank runs this alike."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ehrpipe.errors import DataError, UsageError
from ehrpipe.model.behrt import Behrt
from ehrpipe.model.devices import advice_when_out_of_memory, choose_device
from ehrpipe.model.hazards import crude_logits, event_cells, exposure, time_bins
from ehrpipe.model.recalibration import Recalibration, recalibrate
from ehrpipe.model.storage import load_model
from ehrpipe.tensors.groups import ShardGroups
from ehrpipe.tensors.loader import Loader
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.training.checkpoints import Checkpoint, PhaseState, load_checkpoint
from ehrpipe.training.epochs import EpochLoop, Phase
from ehrpipe.training.losses import SurvivalLoss
from ehrpipe.training.pretraining import HIDDEN_SHARE, MaskedCodeLoss
from ehrpipe.training.spec import TrainingSpec, World

logger = logging.getLogger(__name__)

# A small cohort needs small batches to get enough steps; a large one fills the device.
STEPS_PER_EPOCH = 300
MIN_BATCH_TOKENS = 512
MAX_BATCH_TOKENS = {"cpu": 4096, "cuda": 32768}
LEARNING_RATE_TIMES_WIDTH = 0.128


class Trainer:
    """Making one raises whatever is wrong with the spec, before any other process is involved."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec = spec
        prepared, training, rule = spec.prepared, spec.training, spec.model.window
        self.device = choose_device(training.device)
        self.vocabulary = Vocabulary.load(prepared.vocabulary)
        self._train = ShardGroups(prepared, "train", rule, landmarks_only=True)
        self._tuning = ShardGroups(prepared, "tuning", rule, landmarks_only=True)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(training.seed)
            edges = time_bins(prepared.horizons_days)
            self.model = Behrt(spec.model, len(self.vocabulary), edges, prepared.causes)
            self._masked_code_loss = MaskedCodeLoss(self.model.encoder)
        self._landmarks, tokens = self._start_at_crude_rates()
        if not self._landmarks:
            raise DataError(
                f'The train split has no landmark for the task "{prepared.task}", so there is '
                "nothing to learn from. See the report's exclusions, or supply more subjects."
            )
        if training.pretrained_from is not None:
            self._take_encoder(Path(training.pretrained_from))
        self.batch_tokens = training.batch_tokens or min(
            max(tokens // STEPS_PER_EPOCH, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS[self.device.type]
        )
        self.learning_rate = (
            training.learning_rate or LEARNING_RATE_TIMES_WIDTH / spec.model.dimensions.width
        )

    def fit(self, world: World) -> PhaseState:
        gpus = [self.device] if self.device.type == "cuda" else []
        if gpus:
            torch.cuda.set_device(self.device)
        with torch.random.fork_rng(gpus), advice_when_out_of_memory(self.batch_tokens):
            self.model.to(self.device)
            phases = [self._pretraining()] if self._spec.training.pretraining_epochs else []
            phases.append(self._survival())
            checkpoint = self._usable_checkpoint(phases, world)
            if checkpoint is not None and checkpoint.state.phase == "survival":
                del phases[:-1]
            history: list[dict[str, Any]] = []
            for phase in phases:
                if phase.name == "survival" and self._spec.training.freeze_encoder:
                    self.model.encoder.requires_grad_(False).eval()
                loop = EpochLoop(phase, self._spec, world)
                loop.state.history = history
                if checkpoint is not None and checkpoint.state.phase == phase.name:
                    loop.resume(checkpoint)
                loop.run()
                history = loop.state.history
        self.model.eval()
        return loop.state

    @torch.no_grad()
    def recalibration(self) -> Recalibration:
        parts = [(torch.empty(0, *self.model.head.baseline.shape), torch.empty(0), torch.empty(0))]
        with advice_when_out_of_memory(self.batch_tokens):
            for batch in Loader(self._tuning, batch_tokens=self.batch_tokens):
                sent = batch.to(self.device)
                logits = self.model(sent.inputs, sent.landmark_rows, sent.landmark_visits)
                parts.append((logits.cpu(), batch.duration_days, batch.event))
        logits, duration_days, event = (torch.cat(part) for part in zip(*parts, strict=True))
        return recalibrate(logits, duration_days, event, self.model.edges.cpu())

    def _survival(self) -> Phase:
        return Phase(
            name="survival",
            objective=SurvivalLoss(self.model),
            train=Loader(
                self._train, batch_tokens=self.batch_tokens, seed=self._spec.training.seed
            ),
            tuning=Loader(self._tuning, batch_tokens=self.batch_tokens),
            terms=self._landmarks,
            epochs=self._spec.training.epochs,
            learning_rate=self.learning_rate,
        )

    def _pretraining(self) -> Phase:
        # It needs no labels, so it reads every training subject, and not once per landmark.
        rule = replace(self._spec.model.window, cut_at_landmark=False)
        train, tuning = (ShardGroups(self._spec.prepared, s, rule) for s in ("train", "tuning"))
        return Phase(
            name="pretraining",
            objective=self._masked_code_loss.to(self.device),
            train=Loader(train, batch_tokens=self.batch_tokens, seed=self._spec.training.seed),
            tuning=Loader(tuning, batch_tokens=self.batch_tokens),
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
        """Sets the head's baseline. Returns the landmarks and tokens that this pass met."""
        baseline, edges = self.model.head.baseline, self.model.edges.double()
        events = torch.zeros(baseline.shape, dtype=torch.float64)
        at_risk = torch.zeros(len(baseline), dtype=torch.float64)
        landmarks = tokens = 0
        for group in self._train:
            labels, _ = group.labels_of(group.rows)
            duration_days = torch.from_numpy(group.duration_days[labels])
            event = torch.from_numpy(group.event[labels])
            events += event_cells(duration_days, event, edges, baseline.shape[1]).sum(0)
            at_risk += exposure(duration_days, edges).sum(0)
            landmarks += len(labels)
            tokens += int(group.lengths.sum())
        baseline.data.copy_(crude_logits(events, at_risk, edges))
        return landmarks, tokens

    def _take_encoder(self, folder: Path) -> None:
        source = load_model(folder)
        if source.vocabulary.digest != self.vocabulary.digest:
            raise UsageError(
                f"training.pretrained_from: the model in {folder} has another vocabulary. "
                "Point vocabulary.from at that model too."
            )
        ours = asdict(self._spec.model)
        for name, theirs in asdict(source.settings).items():
            if name != "dropout" and theirs != ours[name]:
                raise UsageError(
                    f"training.pretrained_from: the model in {folder} was built with another "
                    f"model.{name}. Set model.{name}={str(theirs).lower()}."
                )
        self.model.encoder.load_state_dict(source.model.encoder.state_dict())
