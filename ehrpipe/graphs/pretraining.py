"""From shards to the network that every task of a folder starts from, where that pays."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ehrpipe.config.model import TrainingSettings
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested
from ehrpipe.errors import UsageError
from ehrpipe.facts import Pretraining
from ehrpipe.model.behrt.training import Machine, PretrainFacts, checkpoints, pretrain
from ehrpipe.model.pretrained.corpus import corpus
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry
from ehrpipe.store.records import Record

FEWEST_LATER_STEPS = 5_000  # that follow another of their subject's, in `train` and `tuning`


def pretraining(
    run: Executor, prepared: Record, start: Digested[Path] | None
) -> Entry[PretrainFacts]:
    """Its key holds nothing of the task, so another task finds it stored."""
    config, out = history.config_of(prepared), run.out
    if not prepared.has("futures"):
        raise UsageError(
            f"{out.root} was prepared by an earlier release, without what pretraining needs. "
            "Run `ehrpipe prepare` again, or set training.pretraining_epochs=0."
        )
    shards, futures = prepared.entries(out, "shards"), prepared.entry(out, "futures")
    codes = prepared.entry(out, "vocabulary").only("vocabulary.json")
    for entry in (*shards, futures, codes):
        entry.verified()
    model, training = (
        replace(config.network, kind="behrt"),
        config.training,
    )
    idle_steps = model.encoder == "steps" and config.step_days is None  # a grid has its own
    steps = run.one(corpus(shards, futures, idle_steps))
    shared = ("patience", "learning_rate", "batch_tokens", "pretraining_epochs", "seed", "device")
    settings = TrainingSettings(**{name: getattr(training, name) for name in shared})
    job = partial(pretrain, steps, codes, model, settings, start)
    with checkpoints(out, job(Machine()).key, [*shards, futures]) as folder:
        return run.one(job(Machine(folder, config.execution.gpus)))


@dataclass(frozen=True)
class Beginning:
    """What a task's network starts from."""

    weights: Entry[PretrainFacts] | Digested[Path] | None
    note: str
    pretraining: Pretraining | None = None


def _why_not(config: Config, futures: Entry[Any] | None) -> str | None:
    if config.training.pretraining_epochs == 0:
        return "training.pretraining_epochs is 0"
    if config.model.encoder != "steps":
        return "its tokens attend to each other"
    if futures is None:
        return "an earlier release prepared the data"
    later, steps = futures.facts["later_steps"], futures.facts["steps"]
    if later < max(FEWEST_LATER_STEPS, steps / 3):
        return "the records hold too few visits in sequence to learn from"
    return None


def _beats_prior_use(facts: Pretraining) -> bool:
    return sum(g["targets"] * (g["auc"] - g["prior_use_auc"]) for g in facts["groups"]) > 0


def beginning(run: Executor, prepared: Record, start: Digested[Path] | None) -> Beginning:
    config = history.config_of(prepared)
    is_asked = config.training.must_pretrain or (config.model.kind == "pretrained" and not start)
    if not is_asked:
        if start:
            return Beginning(start, "BEHRT started from the model in training.pretrained_from.")
        futures = prepared.entry(run.out, "futures") if prepared.has("futures") else None
        if why := _why_not(config, futures):
            return Beginning(None, f"BEHRT was not pretrained, because {why}.")
    entry = pretraining(run, prepared, start)
    facts = entry.facts.pretraining
    if is_asked or _beats_prior_use(facts):
        return Beginning(entry, "BEHRT started from the pretrained network.", facts)
    worse = "pretraining foretold the codes of tuning no better than age and prior use"
    return Beginning(None, f"BEHRT started from nothing, because {worse}.", facts)
