"""From shards and labels to a model and its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from ehrpipe.config.model import ModelSettings
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.label_arrays import read_landmarks
from ehrpipe.facts import Metrics
from ehrpipe.graphs.pretraining import Beginning, beginning
from ehrpipe.model.behrt.training import Machine, checkpoints, train
from ehrpipe.model.blend import BlendFacts, blend
from ehrpipe.model.families import FAMILIES, fit_jobs
from ehrpipe.model.predictions import ScoreFacts, Wanted, out_of_fold, predict
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import SETUP
from ehrpipe.model.training_set import count_shards, earlier, refuse_unreached
from ehrpipe.registry import history
from ehrpipe.registry.scoring_setup import freezing
from ehrpipe.registry.transfer import Start
from ehrpipe.registry.tuning import tuning
from ehrpipe.results.held_out import Trial, evaluate
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.records import FOLD_DATA, FOLD_MODELS, Record
from ehrpipe.store.training_data import TrainingData, training_data
from ehrpipe.tensors.vocabulary import Vocabulary

MODEL_STAGES = (
    "corpus",
    "pretrain",
    "earlier",
    "train",
    "fit",
    "blend",
    "freeze",
    "predict",
    "tuning",
    "evaluate",
    FOLD_MODELS,
)
WITH_SPLITS = Wanted(("subject_id", "prediction_time", "split"))


@dataclass(frozen=True)
class Learnt:
    model: Entry[BlendFacts]
    frozen: Entry[None]
    members: dict[str, Entry[Any]]
    trial: Trial
    left_out: dict[str, str]  # why a family could not be fitted here
    beginning: Beginning | None  # of BEHRT, if the model has one


def _to_learn_from(run: Executor, data: TrainingData, config: Config) -> TrainingData:
    task = config.task
    refuse_unreached(read_landmarks(data.prepared), task.outcome_names, task.outcome_horizons)
    if not config.splits.cut:
        return data
    count = count_shards(data)
    parts = run.all(earlier(data, number, count).of(number) for number in range(count))
    return replace(data, shards=tuple(parts), labels=tuple(p.only("labels.parquet") for p in parts))


def fitting(
    run: Executor, prepared: Record, data: TrainingData | None = None
) -> tuple[dict[str, Entry[Any]], dict[str, str]]:
    """The models that need no GPU, and why any is left out.

    It needs no lock on the output folder, so a CPU pool can run it while a GPU pool has that lock
    to train BEHRT. Whichever comes second waits here, and then finds the entries stored.
    """
    config = history.config_of(prepared)
    with run.out.fitting():
        data = data or _to_learn_from(run, training_data(run.out, prepared), config)
        jobs, left_out = fit_jobs(run.out, data, config)
        # One at a time, since each may hold a gigabyte of features.
        return {name: run.one(job) for name, job in jobs.items()}, left_out


def _behrt(run: Executor, data: TrainingData, config: Config, begun: Beginning) -> Entry[Any]:
    kind = config.model.kind
    model = replace(config.network, kind=kind if kind == "pretrained" else "behrt")
    if model.attention is None and Vocabulary.load(data.vocabulary.folder).bins_only:
        model = replace(model, attention="visit_causal")  # steps would read no value from a bin
    # What it starts from counts by its contents.
    settings = replace(config.training, pretrained_from=None, pretraining_epochs=None)
    job = partial(train, data, model, settings, begun.weights)
    with checkpoints(run.out, job(Machine()).key, [*data.shards, *data.labels]) as folder:
        return run.one(job(Machine(folder, config.execution.gpus)))


def scores(
    model: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: Wanted,
    device: str,
) -> Job[ScoreFacts]:
    # Of the way in which its tables were read, only the task can change the risk of a step.
    deciding = [model.without(SETUP).digest(), Scorer(model.folder).settings.get("task")]
    predictor = Digested(digest_of(deciding), model.folder)
    return predict(predictor, shards, labels, columns, device).after(model)


def _learning(run: Executor, prepared: Record, start: Start) -> Learnt:
    config, data = history.config_of(prepared), training_data(run.out, prepared)
    kind, device = config.model.kind, config.training.device
    learnt = _to_learn_from(run, data, config)
    family = "behrt" if kind == "pretrained" else kind
    begun = beginning(run, prepared, start.weights) if family in ("behrt", "blend") else None
    models = {"behrt": _behrt(run, learnt, config, begun)} if begun else {}
    fitted, left_out = fitting(run, prepared, learnt)
    models |= fitted
    members = {
        name: models[name] for name in FAMILIES if name in models and family in (name, "blend")
    }
    # With the size and attention that the network was given, where those were left open.
    built = ModelSettings(**models["behrt"].facts.model["settings"]) if begun else config.network
    model = run.one(blend(learnt, replace(built, kind=kind), members, device))
    frozen = run.one(freezing(run.out, prepared, model))
    compared = models if config.evaluation.baselines else members
    return Learnt(model, frozen, members, Trial(data, compared), left_out, begun)


def _predicting(run: Executor, learnt: Learnt, device: str) -> Entry[ScoreFacts]:
    data = learnt.trial.data
    return run.one(scores(learnt.frozen, data.shards, data.labels, WITH_SPLITS, device))


def indices(run: Executor, prepared: Record) -> Entry[Any] | None:
    """The comorbidity indices, if the model is to be compared with any."""
    if not history.config_of(prepared).compares_indices:
        return None
    if not find_spec("polars"):
        if not prepared.has("comorbidity"):
            raise UsageError(
                "evaluation.compare: a comorbidity index is worked out with Polars, which is not "
                "installed here. Give this setting to `ehrpipe prepare`."
            )
        entry = prepared.entry(run.out, "comorbidity")
        entry.verified()
        return entry
    from ehrpipe.cohort.comorbidity import comorbidity
    from ehrpipe.tables.ingest import kept_rows

    kept = [kept_rows(entry) for entry in prepared.entries(run.out, "ingest")]
    labels = [entry.only("labels.parquet") for entry in prepared.entries(run.out, "labels")]
    for rows in (*kept, *labels):
        rows.verified()
    return run.one(comorbidity(kept, labels))


def training(run: Executor, prepared: Record, start: Start) -> tuple[Learnt, Metrics]:
    """With `splits.folds`, the risks and metrics are those of the folds' own models."""
    config = history.config_of(prepared)
    device, scored = config.training.device, indices(run, prepared)
    trials, by_fold = [], []
    if (
        config.splits.folds
        and f"{FOLD_DATA}/{config.splits.folds - 1}/futures" not in prepared.outputs
    ):
        raise UsageError(
            f"splits.folds: the folds in {run.out.root} were not all prepared. "
            "Run `ehrpipe prepare` again."
        )
    for number in range(config.splits.folds or 0):
        with run.in_fold(FOLD_MODELS, number) as within:
            fold = _learning(within, prepared.fold(number), start)
            by_fold.append(_predicting(within, fold, device))
        trials.append(fold.trial)
    learnt = _learning(run, prepared, start)
    data = learnt.trial.data
    predictions = run.one(out_of_fold(by_fold)) if by_fold else _predicting(run, learnt, device)
    in_use = {name: learnt.members[name] for name in learnt.model.facts.model["in_use"]}
    run.one(tuning(data, learnt.model, in_use, device))

    texts, trials = Scorer(learnt.frozen.folder).descriptions, trials or [learnt.trial]
    settings = config.evaluation, device
    job = evaluate(data, predictions, trials, learnt.left_out, texts, *settings, scored)
    return learnt, run.one(job).facts.metrics
