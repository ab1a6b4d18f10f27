"""From a delivery to checked tokens, labels and shards."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.model.training_profile import TrainingProfile
from ehrpipe.registry import history
from ehrpipe.store.entries import Entry
from ehrpipe.store.records import Record

if TYPE_CHECKING:
    from ehrpipe.engine.plan import Plan
    from ehrpipe.sources.reading import Reading
    from ehrpipe.stages.profile import ProfileFacts, StageOutputs
    from ehrpipe.stages.validate import Baseline, ValidateFacts
    from ehrpipe.stages.windows import WindowFacts


@dataclass(frozen=True)
class Validation:
    """A delivery, built and checked as far as its tables allowed."""

    reading: "Reading"
    outputs: "StageOutputs | None"  # None where the subjects or visits could not be read
    profile: "Entry[ProfileFacts] | None"
    baseline: "Baseline"
    verdict: "Entry[ValidateFacts]"


def validation(run: Executor, plan: "Plan", last_good: Record | None) -> Validation:
    """Reads, builds and checks all that it can, so that one run reports every problem."""
    from ehrpipe.sources import descriptions
    from ehrpipe.sources import reading as read
    from ehrpipe.stages import validate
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
        run.one(descriptions.describe(reading.dictionaries, config.source.missing_values, codes))
    return Validation(reading, outputs, profiled, baseline, verdict)


def _tokens_and_labels(run: Executor, plan: "Plan", reading: "Reading") -> "StageOutputs":
    from ehrpipe.cohort import follow_up as following
    from ehrpipe.cohort import labelling as labels
    from ehrpipe.cohort import landmark_records, worklist
    from ehrpipe.cohort.landmarks import cohort_table
    from ehrpipe.stages import gate, profile
    from ehrpipe.tables import fit_vocabulary, ingest, ledger, tokens
    from ehrpipe.tables.splits import SplitRule

    config, reads, parts = plan.config, reading.entries, range(plan.partitions)
    source, rows = replace(config.source, landmarks=None), [reading.partition(p) for p in parts]
    files = {name: names for name, names in reading.file_names.items() if name != "landmarks"}
    ingests = run.all(
        ingest.ingest(source, {n: rows[p][n] for n in files}, files, reads.get("visits"), p).of(p)
        for p in parts
    )
    listed = run.all(
        cohort_table(ingests[p], rows[p]["landmarks"], reading.file_names, p).of(p)
        for p in parts
        if "landmarks" in reads
    )
    records = [ingest.kept_rows(entry) for entry in ingests]
    supplied = any(entry.facts.may_train for entry in ingests)
    splits = SplitRule(config.splits, supplied, plan.evaluated_from)
    only_scores = plan.model is not None and plan.evaluated_from is None
    follow_up = following.follow_up_rule(config, reads, records, scoring=only_scores)
    asked = plan.worklist
    shortlist = worklist.settle_shortlist(asked, config.task, records) if asked else None
    # At visits' ends and with whole subjects held out, tokens and shards serve every task.
    at_visit_ends = config.task.landmarks.kind == "visit_end"
    needs_no_labels: list[Job[Any]] = []
    if config.vocabulary.from_:
        frozen = history.stored_vocabulary(Path(config.vocabulary.from_))
        needs_no_labels = [fit_vocabulary.reuse(Digested(frozen.digest, frozen))]
    elif at_visit_ends and not config.splits.cut:
        needs_no_labels = [fit_vocabulary.fit(records, config.vocabulary, splits)]
    labelling = [
        labels.labels(
            records[p],
            config.task,
            follow_up,
            splits,
            "visits" in reads,
            shortlist,
            listed[p].only("cohort_table.arrow") if listed else None,
        ).of(p)
        for p in parts
    ]
    rejecting = ledger.rejects([entry.only("set_aside.arrow") for entry in (*ingests, *listed)])
    side_by_side = run.all([*needs_no_labels, rejecting, *labelling])
    labelled = side_by_side[-len(parts) :]
    landmarks = [entry.only("labels.parquet") for entry in labelled]
    if needs_no_labels:
        codes = side_by_side[0]
    else:
        job = landmark_records.fit_to_landmarks(
            records, config.vocabulary, landmarks, at_visit_ends
        )
        codes = run.one(job)
    tokenised = run.all(
        tokens.tokens(records[p], codes, splits, landmarks[p] if shortlist else None).of(p)
        if at_visit_ends
        else landmark_records.landmark_tokens(records[p], codes, splits, landmarks[p]).of(p)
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
    return profile.StageOutputs(
        reads, ingests, codes, follow_up, partitions, gates, shortlist, listed
    )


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
    from ehrpipe.tables.tokens import shards

    assert checked.outputs
    return run.all(
        shards(part.records, part.tokens, checked.outputs.vocabulary).of(p).after(checked.verdict)
        for p, part in enumerate(checked.outputs.partitions)
    )
