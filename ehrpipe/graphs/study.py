"""A task and its splits on a data set: labels and tokens, their checks, and then the shards.

At visits' ends and with whole subjects held out, the vocabulary and the tokens need no labels. All
such tasks then share them, their checks and their shards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.cohort import landmark_records
from ehrpipe.cohort.follow_up import FollowUpRule, follow_up_rule
from ehrpipe.cohort.labelling import LabelFacts, labels
from ehrpipe.cohort.landmarks import cohort_table
from ehrpipe.cohort.worklist import Shortlist, settle_shortlist
from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.stage import Digested, Job
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.facts import Check
from ehrpipe.graphs.dataset import DataSet
from ehrpipe.registry import history
from ehrpipe.results.wording import describe_checks
from ehrpipe.sources.binding import Binding
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import only_frames
from ehrpipe.tables import fit_vocabulary
from ehrpipe.tables.ledger import rejects
from ehrpipe.tables.splits import SplitRule
from ehrpipe.tables.tokens import TokenFacts, shards, tokens
from ehrpipe.validation import custom, feeds, gate, leaks, profile, row_checks, verdict
from ehrpipe.validation.checks import REFUSING, Measured
from ehrpipe.validation.drift import COHORT_TABLE, Baseline


@dataclass(frozen=True)
class Study:
    """A list goes by partition."""

    data: DataSet
    cohort_tables: list[Entry[Any]]  # none, unless the task has such a table
    follow_up: FollowUpRule
    shortlist: Shortlist | None  # for a worklist
    labels: list[Entry[LabelFacts]]
    vocabulary: Entry[fit_vocabulary.VocabularyFacts]
    tokens: list[Entry[TokenFacts]]


@dataclass(frozen=True)
class Measuring:
    """What the stages that measure have found, as far as the frames kept their contracts."""

    partitions: list[Entry[Measured]]
    totals: list[Entry[Measured]]  # over all partitions; they hold the fields of the summary
    profile: Entry[Measured] | None = None


@dataclass(frozen=True)
class Checked:
    """A delivery with its verdict."""

    study: Study | None  # None where the rows allowed none, and the delivery is then refused
    verdict: Entry[verdict.Verdict]
    baseline: Baseline

    def shards(self, run: Executor) -> list[Entry[Any]]:
        """Only for data that has passed."""
        assert self.study
        parts = enumerate(zip(self.study.data.kept, self.study.tokens, strict=True))
        codes = self.study.vocabulary
        return run.all(shards(*part, codes).of(p).after(self.verdict) for p, part in parts)


def _cohort_tables(run: Executor, data: DataSet) -> list[Entry[Any]]:
    reading = data.reading
    if COHORT_TABLE not in reading.entries:
        return []
    return run.all(
        cohort_table(ingested, reading.partition(p)[COHORT_TABLE], reading.file_names, p).of(p)
        for p, ingested in enumerate(data.ingests)
    )


def labelled(run: Executor, plan: Plan, data: DataSet) -> Study:
    config, reads, kept = plan.config, data.reading.entries, data.kept
    task, parts, listed = config.task, range(len(kept)), _cohort_tables(run, data)
    supplied = any(entry.facts.may_train for entry in data.ingests)
    splits = SplitRule(config.splits, supplied, plan.from_date)
    only_scores = plan.model is not None and plan.from_date is None
    follow_up = follow_up_rule(config, reads, kept, scoring=only_scores)
    shortlist = settle_shortlist(plan.worklist, task, kept) if plan.worklist else None
    at_visit_ends = task.landmarks.kind == "visit_end"

    needs_no_labels: list[Job[Any]] = []
    if config.vocabulary.from_:
        frozen = history.stored_vocabulary(Path(config.vocabulary.from_))
        needs_no_labels = [fit_vocabulary.reuse(Digested(frozen.digest, frozen))]
    elif at_visit_ends and not config.splits.cut:
        needs_no_labels = [fit_vocabulary.fit(kept, config.vocabulary, splits)]
    times = [only_frames(listed[p], "cohort_table") if listed else None for p in parts]
    labelling = [
        labels(kept[p], task, follow_up, splits, "visits" in reads, shortlist, times[p]).of(p)
        for p in parts
    ]
    rejecting = rejects([only_frames(entry, "set_aside") for entry in (*data.ingests, *listed)])
    side_by_side = run.all([*needs_no_labels, rejecting, *labelling])
    made = side_by_side[-len(parts) :]
    landmarks = [only_frames(entry, "labels") for entry in made]
    if needs_no_labels:
        codes = side_by_side[0]
    else:
        job = landmark_records.fit_to_landmarks(kept, config.vocabulary, landmarks, at_visit_ends)
        codes = run.one(job)
    tokenised = run.all(
        tokens(kept[p], codes, splits, landmarks[p] if shortlist else None).of(p)
        if at_visit_ends
        else landmark_records.landmark_tokens(kept[p], codes, splits, landmarks[p]).of(p)
        for p in parts
    )
    return Study(data, listed, follow_up, shortlist, made, codes, tokenised)


def measuring(run: Executor, plan: Plan, data: DataSet, study: Study | None) -> Measuring:
    """First the tokens, with no task in any key, and then the labels against them."""
    if not (study and data.ledger):
        return Measuring(data.checked, [])
    config, kept, codes = plan.config, data.kept, study.vocabulary
    parts, window, limits = range(len(kept)), config.model.window, gate.Limits.of(config)
    gates = run.all(gate.gate(kept[p], study.tokens[p], codes, window, limits).of(p) for p in parts)
    if not all(entry.facts.keeps_contracts for entry in gates):
        return Measuring([*data.checked, *gates], [data.ledger])

    blocks, shortlist = data.ingests[0].facts.counts["blocks"], study.shortlist
    traits, cut = [only_frames(entry, "trait_levels") for entry in gates], config.splits.cut
    jobs: list[Job[Any]] = [
        gate.windows(gates, codes, window, config.vocabulary.from_ is not None),
        feeds.feeds(kept, blocks, shortlist.cut if shortlist else None),
        *(
            leaks.audit(kept[p], study.tokens[p], traits[p], study.labels[p], config.task, cut).of(
                p
            )
            for p in parts
        ),
    ]
    windows, fed, *audits = run.all(jobs)
    partitions, totals = [*data.checked, *gates, *audits], [data.ledger, windows]
    if not all(entry.facts.keeps_contracts for entry in audits):
        return Measuring(partitions, totals)

    built = profile.Built(
        data.reading.entries,
        data.ingests,
        study.cohort_tables,
        study.tokens,
        study.labels,
        study.follow_up,
        shortlist,
    )
    counted = profile.Counted(data.ledger, fed, gates, audits)
    usual = plan.model.profile if plan.model else None
    profiled = run.one(profile.profile(built, counted, profile.Design.of(config), codes, usual))
    return Measuring(partitions, [*totals, profiled], profiled)


def _expectations(run: Executor, plan: Plan, study: Study) -> list[Entry[custom.Expected]]:
    """Each is keyed by the one table that it names, so only those on labels know the task."""
    jobs = []
    for number, spec in enumerate(plan.config.validation.expectations, start=1):
        holders = custom.holders(spec.table, study.data.ingests, study.tokens, study.labels)
        rows = [only_frames(entry, spec.table) for entry in holders]
        outcomes = plan.config.task.outcome_names if spec.table == "labels" else ()
        jobs.append(custom.expect(spec, number, rows, outcomes).of(number))
    return run.all(jobs)


def judging(
    run: Executor,
    plan: Plan,
    data: DataSet,
    study: Study | None,
    found: Measuring,
    baseline: Baseline,
) -> Entry[verdict.Verdict]:
    config, reading = plan.config, data.reading
    tables = row_checks.structure_measures(reading.binding, reading.entries, config.source.tables)
    own = _expectations(run, plan, study) if study else []
    results = [*found.partitions, *found.totals]
    judged = run.one(
        verdict.validate(list(tables), results, found.profile, baseline, own, config.validation)
    )
    if plan.request.data_docs:
        run.one(verdict.data_docs(judged))
    return judged


def refusal(binding: Binding, checks: Sequence[Check], is_built: bool) -> EhrpipeError | None:
    """Why the delivery is refused, if it is."""
    if problems := [problem.error for problem in binding.problems]:
        kind = UsageError if any(isinstance(p, UsageError) for p in problems) else DataError
        return kind("\n".join(dict.fromkeys(map(str, problems))))
    if refusing := [check for check in checks if check["status"] in REFUSING]:
        return DataError("\n".join(["The data failed validation.", *describe_checks(refusing)]))
    if not is_built:
        return DataError("The subjects or visits table is empty. Export it again.")
    return None
