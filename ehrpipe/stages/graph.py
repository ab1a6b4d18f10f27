"""The order of the stages, from raw tables to metrics. It does not know who runs them.

                                               .-> windows --.
    read -> ingest -> vocabulary -> tokens -> gate -> profile -> validate -> shards
               |--> labels -------------------^          '--> describe
               '--> rejects

    shards, labels -> train (BEHRT) ---------> blend -> freeze -> predict -> evaluate -> decisions
                 '--> fit (linear, boosted) ---^

    With a frozen model: labels -> unseen -> predict -> evaluate -> periods -> decisions
                          model, shards ------^   '-> recalibrate

Landmarks that are no visits' ends put `labels` before the vocabulary. So does a split by date,
which also puts `earlier` between the shards and all that learns from them.

A job depends on the entries that it is given. That is all that its key, and Prefect's graph, are
made from. Data stages are imported inside the functions, since a GPU image has no Polars.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.evaluation.landmarks import read_landmarks
from ehrpipe.model.archive import list_files
from ehrpipe.model.training_profile import TrainingProfile
from ehrpipe.results import history
from ehrpipe.results.learnt import learnt_from
from ehrpipe.results.scoring_setup import scoring_setup
from ehrpipe.results.training_data import TrainingData, training_data
from ehrpipe.results.transfer import Start
from ehrpipe.stages import (
    blend,
    compare,
    decisions,
    earlier,
    evaluate,
    fit,
    freeze,
    periods,
    recalibrate,
    score,
    train,
)
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.records import Record
from ehrpipe.training.reach import refuse_unreached

if TYPE_CHECKING:
    from ehrpipe.engine.plan import Plan
    from ehrpipe.stages.profile import ProfileFacts, StageOutputs
    from ehrpipe.stages.read import Reading
    from ehrpipe.stages.validate import Baseline, ValidateFacts
    from ehrpipe.stages.windows import WindowFacts

MODEL_STAGES = ("earlier", "train", "fit", "blend", "freeze", "predict", "evaluate", "decisions")
_WITH_SPLITS = score.Wanted(("subject_id", "prediction_time", "split"))


@dataclass(frozen=True)
class Validation:
    """A delivery, built and checked as far as its tables allowed."""

    reading: "Reading"
    outputs: "StageOutputs | None"  # None where the subjects or visits could not be read
    profile: "Entry[ProfileFacts] | None"
    baseline: "Baseline"
    verdict: "Entry[ValidateFacts]"


@dataclass(frozen=True)
class Training:
    model: Entry[blend.BlendFacts]
    frozen: Entry[None]
    evaluation: Entry[evaluate.EvaluateFacts]
    left_out: dict[str, str]  # why a family could not be fitted here


@dataclass(frozen=True)
class Labelled:
    """A frozen model's risks for a delivery whose outcomes are known."""

    model: Entry[None]
    data: TrainingData
    predictions: Entry[score.ScoreFacts]
    learnt_from: int | None  # landmarks, which are not `held_out`; None if the model cannot tell


def validation(run: Executor, plan: "Plan", last_good: Record | None) -> Validation:
    """Reads, builds and checks all that it can, so that one run reports every problem."""
    from ehrpipe.stages import describe, read, validate
    from ehrpipe.store.frames import only_frames

    config, reading = plan.config, read.read_tables(run, plan)
    outputs = _tokens_and_labels(run, plan, reading) if reading.can_be_built else None
    profiled, tested = _over_all_partitions(run, plan, outputs) if outputs else (None, None)
    baseline = validate.choose_baseline(run.out, plan, profiled, last_good)
    structure = list(validate.structure_measures(reading, config.source.tables))
    verdict = run.one(
        validate.validate(structure, outputs, profiled, tested, baseline, config.validation)
    )
    if plan.request.data_docs:
        run.one(validate.data_docs(verdict))
    if profiled and profiled.facts.sound and plan.model is None:
        codes = only_frames(profiled, "codes")
        run.one(describe.describe(reading.dictionaries, config.source.missing_values, codes))
    return Validation(reading, outputs, profiled, baseline, verdict)


def _tokens_and_labels(run: Executor, plan: "Plan", reading: "Reading") -> "StageOutputs":
    from ehrpipe.stages import gate, ingest, labels, profile, rejects, tokens, vocabulary, worklist

    config, reads, parts = plan.config, reading.entries, range(plan.partitions)
    ingests = run.all(
        ingest.ingest(
            config.source, reading.partition(p), reading.file_names, reads.get("visits"), p
        ).of(p)
        for p in parts
    )
    records = [ingest.kept_rows(entry) for entry in ingests]
    supplied = any(entry.facts.may_train for entry in ingests)
    splits = labels.Splits(config.splits, supplied, plan.evaluated_from)
    only_scores = plan.model is not None and plan.evaluated_from is None
    follow_up = labels.follow_up_rule(config, reads, records, scoring=only_scores)
    asked = plan.worklist
    shortlist = worklist.settle_shortlist(asked, config.task, records) if asked else None
    # At visits' ends and with whole subjects held out, tokens and shards serve every task.
    at_visit_ends = config.task.landmarks.kind == "visit_end"
    needs_no_labels: list[Job[Any]] = []
    if config.vocabulary.from_:
        frozen = history.stored_vocabulary(Path(config.vocabulary.from_))
        needs_no_labels = [vocabulary.reuse(Digested(frozen.digest, frozen))]
    elif at_visit_ends and not config.splits.cut:
        needs_no_labels = [vocabulary.fit(records, config.vocabulary, splits)]
    labelling = [
        labels.labels(records[p], config.task, follow_up, splits, "visits" in reads, shortlist).of(
            p
        )
        for p in parts
    ]
    rejecting = rejects.rejects([entry.only("set_aside.arrow") for entry in ingests])
    side_by_side = run.all([*needs_no_labels, rejecting, *labelling])
    labelled = side_by_side[-len(parts) :]
    landmarks = [entry.only("labels.parquet") for entry in labelled]
    if needs_no_labels:
        codes = side_by_side[0]
    else:
        job = vocabulary.fit_to_landmarks(records, config.vocabulary, landmarks, at_visit_ends)
        codes = run.one(job)
    tokenised = run.all(
        tokens.tokens(
            records[p],
            codes,
            splits,
            None if at_visit_ends else landmarks[p],
            landmarks[p] if shortlist else None,
        ).of(p)
        for p in parts
    )

    partitions = [gate.Partition(*each) for each in zip(records, tokenised, labelled, strict=True)]
    limits = gate.Limits(
        config.validation.max_age, config.validation.value_ranges, config.splits.cut
    )
    gates = run.all(
        gate.gate(partitions[p], codes, config.task, config.model.window, limits).of(p)
        for p in parts
    )
    return profile.StageOutputs(reads, ingests, codes, follow_up, partitions, gates, shortlist)


def _over_all_partitions(
    run: Executor, plan: "Plan", outputs: "StageOutputs"
) -> "tuple[Entry[ProfileFacts], Entry[WindowFacts]]":
    from ehrpipe.stages import profile, windows

    config = plan.config
    frozen_vocabulary = config.vocabulary.from_ is not None
    usual = TrainingProfile.from_dict(plan.model.setup.profile) if plan.model else None
    profiling = profile.profile(
        outputs, config.source, config.task, config.splits, config.preset, frozen_vocabulary, usual
    )
    testing = windows.windows(list(map(windows.rows_of, outputs.gates)), config.model.window)
    jobs: list[Job[Any]] = [profiling, testing]
    profiled, tested = run.all(jobs)
    return profiled, tested


def sharding(run: Executor, checked: Validation) -> list[Entry[Any]]:
    """Only for data that has passed."""
    from ehrpipe.stages.shards import shards

    assert checked.outputs
    return run.all(
        shards(part.records, part.tokens, checked.outputs.vocabulary).of(p).after(checked.verdict)
        for p, part in enumerate(checked.outputs.partitions)
    )


def _to_learn_from(run: Executor, data: TrainingData, config: Config) -> TrainingData:
    task = config.task
    refuse_unreached(read_landmarks(data.prepared), task.outcome_names, max(task.horizons_days))
    if not config.splits.cut:
        return data
    count = earlier.count_shards(data)
    parts = run.all(earlier.earlier(data, number, count).of(number) for number in range(count))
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
        jobs, left_out = fit.fit_jobs(run.out, data, config)
        # One at a time, since each may hold a gigabyte of features.
        return {name: run.one(job) for name, job in jobs.items()}, left_out


def _behrt(run: Executor, data: TrainingData, config: Config, start: Start) -> Entry[Any]:
    settings = replace(config.training, pretrained_from=start.digest or None)  # and not its path
    weights = Digested(start.digest, start.folder) if start.folder else None
    job = partial(train.train, data, replace(config.model, kind="behrt"), settings, weights)
    with train.checkpoints(run.out, job(train.Machine()).key, data) as checkpoints:
        return run.one(job(train.Machine(checkpoints, config.execution.gpus)))


def _scores(
    model: Entry[Any],
    shards: Sequence[Entry[Any]],
    labels: Sequence[Entry[Any]],
    columns: score.Wanted,
    device: str,
) -> Job[score.ScoreFacts]:
    predictor = Digested(model.digest(), model.folder)
    return score.score(predictor, shards, labels, columns, device).after(model)


def training(run: Executor, prepared: Record, start: Start) -> Training:
    config, data = history.config_of(prepared), training_data(run.out, prepared)
    kind, device = config.model.kind, config.training.device
    learnt = _to_learn_from(run, data, config)
    models = {"behrt": _behrt(run, learnt, config, start)} if kind in ("behrt", "blend") else {}
    fitted, left_out = fitting(run, prepared, learnt)
    models |= fitted
    wanted = ("behrt", "linear", "boosted") if kind == "blend" else (kind,)
    members = {name: models[name] for name in wanted if name in models}
    linear_path = fitted["linear"] if config.model.has_linear_path else None
    model = run.one(blend.blend(learnt, config.model, members, linear_path, device))
    setup, crosswalks = scoring_setup(run.out, prepared)
    frozen = run.one(freeze.freeze(model, setup, crosswalks))

    predictions = run.one(_scores(frozen, data.shards, data.labels, _WITH_SPLITS, device))
    texts, seed = setup.descriptions, config.training.seed
    compared = models if config.evaluation.baselines else members
    # BEHRT has its linear path only in the blend's folder.
    compared = {name: model if name == "behrt" else entry for name, entry in compared.items()}
    evaluation = run.one(evaluate.evaluate(data, predictions, compared, left_out, seed, device))
    job = decisions.decisions(data, predictions, evaluation, texts, config.evaluation, seed)
    return Training(model, frozen, run.one(job), left_out)


def scoring(
    run: Executor, plan: "Plan", checked: Validation, model: Digested[Path], wanted: score.Wanted
) -> Entry[score.ScoreFacts]:
    assert checked.outputs
    shards, labels = sharding(run, checked), [part.labels for part in checked.outputs.partitions]
    device, shortlist = plan.config.training.device, checked.outputs.shortlist
    risks = run.one(score.score(model, shards, labels, wanted, device))
    if not (plan.model and plan.worklist and shortlist):
        return risks
    from ehrpipe.stages.worklist import worklist

    texts = plan.model.setup.descriptions
    return run.one(worklist(model, texts, risks, shards, labels, shortlist, plan.worklist, device))


def comparison(
    run: Executor, new: Record, current: Record, margin: float
) -> Entry[compare.CompareFacts]:
    """The current model scores the new run's records, tokenised with its own vocabulary.

    Where they were read by another mapping, or without Polars, its stored risks stand in.
    """
    out, config = run.out, history.config_of(new)
    data, new_risks = training_data(out, new), new.entry(out, "predict")
    learnt = Digested(history.trainer_of(out, current).id, learnt_from(out, current))
    if not (find_spec("polars") and compare.reads_alike(out, new, current)):
        stored, its_data = current.entry(out, "predict"), training_data(out, current)
        stored.verified()
        return run.one(compare.compare(data, new_risks, stored, learnt, margin, its_data))
    from ehrpipe.stages import ingest, labels, shards, tokens

    codes = current.entry(out, "vocabulary")
    records = [ingest.kept_rows(entry) for entry in new.entries(out, "ingest")]
    model = current.entry(out, history.model_label(current) or "")
    for entry in (*records, codes, model):
        entry.verified()
    splits, parts = labels.Splits(config.splits, supplied=False), range(len(records))
    own_records = config.task.landmarks.kind != "visit_end"
    tokenised = run.all(
        tokens.tokens(records[p], codes, splits, data.labels[p] if own_records else None).of(p)
        for p in parts
    )
    sharded = run.all(shards.shards(records[p], tokenised[p], codes).of(p) for p in parts)
    risks = run.one(_scores(model, sharded, data.labels, score.Wanted(()), config.training.device))
    return run.one(compare.compare(data, new_risks, risks, learnt, margin))


def scoring_with_outcomes(
    run: Executor, plan: "Plan", checked: Validation, learnt: Digested[Any] | None
) -> Labelled:
    from ehrpipe.stages.unseen import unseen

    assert plan.model and checked.outputs
    folder, outputs = plan.model.folder, checked.outputs
    model = run.one(freeze.keep(Digested(digest_of(list_files(folder)), folder)))
    labels = tuple(part.labels.only("labels.parquet") for part in outputs.partitions)
    seen = None
    if learnt:
        parts = enumerate(outputs.partitions)
        marked = run.all(unseen(labels[p], part.records, learnt).of(p) for p, part in parts)
        labels = tuple(entry.only("labels.parquet") for entry in marked)
        seen = sum(entry.facts.learnt_from for entry in marked)
    data = TrainingData(tuple(sharding(run, checked)), labels, outputs.vocabulary, plan.config.task)
    risks = run.one(_scores(model, data.shards, labels, _WITH_SPLITS, plan.config.training.device))
    return Labelled(model, data, risks, seen)


def evaluating(run: Executor, plan: "Plan", labelled: Labelled) -> dict[str, Any]:
    """What is new to the model is `held_out` here, so training's own evaluation serves."""
    data, risks, training = labelled.data, labelled.predictions, plan.config.training
    overall = run.one(evaluate.evaluate(data, risks, {}, {}, training.seed, training.device))
    by_period = run.one(periods.periods(data, risks, overall, training.seed))
    assert plan.model
    texts, settings = plan.model.setup.descriptions, plan.config.evaluation
    job = decisions.decisions(data, risks, by_period, texts, settings, training.seed)
    return run.one(job).facts.metrics


def recalibrating(run: Executor, plan: "Plan", labelled: Labelled) -> recalibrate.RecalibrateFacts:
    seed = plan.config.training.seed
    return run.one(recalibrate.recalibrate(labelled.data, labelled.predictions, seed)).facts
