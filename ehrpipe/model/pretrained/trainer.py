"""Fits the pretrained network to the corpus, by either objective."""

import itertools
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ehrpipe.errors import DataError
from ehrpipe.facts import Pretraining
from ehrpipe.model.behrt.borrowing import Source
from ehrpipe.model.behrt.devices import (
    choose_device,
    compiled,
    full_batch_tokens,
    moved,
    window_rule,
)
from ehrpipe.model.behrt.distributed import TrainingSpec, World
from ehrpipe.model.behrt.epochs import (
    Phase,
    PhaseState,
    batch_size,
    fit_phase,
    learning_rate,
    seeded,
)
from ehrpipe.model.behrt.masked_codes import HIDDEN_SHARE, MaskedCodeLoss
from ehrpipe.model.behrt.token_encoder import TokenEncoder
from ehrpipe.model.pretrained.heads import Pretrained
from ehrpipe.model.pretrained.judging import horizon_days, judge
from ehrpipe.model.pretrained.targets import Future, Futures, choose_targets
from ehrpipe.model.stored_files import HISTORY, PRETRAINED, PRETRAINED_WEIGHTS
from ehrpipe.store.documents import to_json, versioned
from ehrpipe.tensors.labels import count_labels
from ehrpipe.tensors.loader import Loader, ShardGroup, ShardGroups
from ehrpipe.tensors.vocabulary import Vocabulary

EPOCHS = 5
# With fewer targets, later epochs no longer help the network to tell who will have them.
FEW_TARGETS, EPOCHS_FOR_FEW = 25, 2
BATCHES_FOR_RATES = 100


class TimeToEventLoss(nn.Module):
    """Gives the loss summed over a batch's steps, and their number."""

    def __init__(self, network: Pretrained) -> None:
        super().__init__()
        self.network = network

    def forward(self, future: Future) -> tuple[Tensor, int]:
        device, steps = self.network.baseline.device, int((future.followed_days > 0).sum())
        return compiled(Pretrained.forward, device)(self.network, moved(future, device)), steps


def start_at_crude_rates(network: Pretrained, batches: Loader[Future]) -> None:
    """With all weights at 0, the likelihood's gradients are the days at risk and the events."""
    totals = [torch.zeros_like(network.baseline) for _ in range(2)]
    for future in itertools.islice(batches.epoch(0), BATCHES_FOR_RATES):
        vectors = torch.zeros(*future.dies.shape, network.settings.dimensions.width)
        for total, part in zip(totals, network.likelihood(vectors, future), strict=True):
            total += torch.autograd.grad(part, network.baseline, retain_graph=True)[0]
    days, events = totals
    days = days.clamp(min=0)
    overall = (events.sum(2, keepdim=True) + 0.5) / (days.sum(2, keepdim=True) + network.edges[-1])
    network.baseline.data.copy_(((events + 1) / (days + 1 / overall)).log())


def _count_steps(groups: ShardGroups) -> int:
    return sum(len(group.labels_of(group.rows)[0]) for group in groups)


class Pretrainer:
    """Every rank makes one alike."""

    def __init__(self, spec: TrainingSpec) -> None:
        self._spec, corpus, training = spec, spec.prepared, spec.training
        self.device = choose_device(training.device)
        self.vocabulary = vocabulary = Vocabulary.load(corpus.vocabulary)
        source = Source.load(spec.start) if spec.start else None
        settings = source.adopted(spec.model) if source else spec.model
        steps = sum(map(count_labels, corpus.labels))
        self.settings = settings = settings.settled(steps, on_gpu=self.device.type == "cuda")
        # It reads every step once, and not once for each landmark.
        rule = replace(window_rule(settings, self.device), cut_at_landmark=False)
        train, self._tuning = (ShardGroups(corpus, split, rule) for split in ("train", "tuning"))
        places = sum(int(group.lengths.sum()) for group in train)
        if not places:
            raise DataError(
                "No subject of train has a finished visit, so there is nothing to pretrain on. "
                "Check `splits`, or set training.pretraining_epochs=0."
            )
        full = full_batch_tokens(settings, self.device)
        self.batch_tokens = batch_size(training, settings, places, full)

        objective: TimeToEventLoss | MaskedCodeLoss
        build: Callable[[ShardGroup, Any], Any]
        epochs = EPOCHS
        with seeded(training.seed):
            if settings.encoder == "steps":
                network = Pretrained(settings, vocabulary, choose_targets(train, vocabulary))
                objective, build = TimeToEventLoss(network), Futures(network.targets, vocabulary)
                terms = _count_steps(train)
                if len(network.targets.names) < FEW_TARGETS:
                    epochs = EPOCHS_FOR_FEW
            else:
                objective, build = (
                    MaskedCodeLoss(TokenEncoder(settings, vocabulary)),
                    ShardGroup.batch,
                )
                terms = round(HIDDEN_SHARE * places) or 1
        batches: Loader[Any] = Loader(
            train, build, batch_tokens=self.batch_tokens, seed=training.seed
        )
        if isinstance(objective, TimeToEventLoss):
            start_at_crude_rates(objective.network, batches)
            if source:
                source.lend_to(objective.network)
        elif source:
            source.lend_encoder(objective.encoder, vocabulary)
        self.phase = Phase(
            name="pretraining",
            objective=objective,
            train=batches,
            tuning=Loader(self._tuning, build, batch_tokens=training.batch_tokens or full, seed=0),
            terms=terms,
            epochs=training.pretraining_epochs or epochs,
            learning_rate=learning_rate(training, settings),
        )

    def fit(self, world: World) -> PhaseState:
        return fit_phase(self.phase, self._spec, world, self.device)

    def save(self, state: PhaseState, folder: Path) -> None:
        objective = self.phase.objective
        facts = Pretraining(
            objective="time_to_event" if isinstance(objective, TimeToEventLoss) else "masked_codes",
            device=self.device.type,
            size=self.settings.size,
            parameters=sum(weight.numel() for weight in objective.parameters()),
            epochs=state.history,
            best_epoch=state.best_epoch,
            from_another_model=self._spec.start is not None,
        )
        if isinstance(objective, TimeToEventLoss):
            network = objective.network
            steps = self.phase.terms, _count_steps(self._tuning)
            splits = zip((self.phase.train, self.phase.tuning), steps, strict=True)
            facts["groups"] = judge(network, list(splits))
            facts["horizon_days"] = horizon_days(network)
            facts["targets"] = len(network.targets.names) - (not network.targets.has_deaths)
            network.save(folder)
        else:
            weights = {name: tensor.cpu() for name, tensor in objective.state_dict().items()}
            (folder / PRETRAINED_WEIGHTS).write_bytes(safetensors.torch.save(weights))
            document = {"model": asdict(self.settings)}
            (folder / PRETRAINED).write_text(versioned(document), encoding="utf-8")
        self.vocabulary.save(folder)
        (folder / HISTORY).write_text(to_json(dict(facts)), encoding="utf-8")
