"""The order of the checks, which is the same for stored entries and for frames in memory.

Nothing more is measured once a frame has broken its contract.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ehrpipe.engine.executor import Executor
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.stage import Facts, Job
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.facts import Check
from ehrpipe.results.wording import describe_checks
from ehrpipe.sources.binding import Binding
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory, only_frames
from ehrpipe.tables.ingest import IngestFacts, kept_rows
from ehrpipe.validation import custom, feeds, gate, leaks, row_checks
from ehrpipe.validation.checks import REFUSING, Measured
from ehrpipe.validation.drift import Baseline
from ehrpipe.validation.profile import Built, Counted, Design, profile
from ehrpipe.validation.verdict import Verdict, validate


class WithoutStore:
    """In place of an executor, for the jobs of a `frames_stage`."""

    def one(self, job: Job[Facts]) -> InMemory[Facts]:
        result: InMemory[Facts] = job.stage.function(**job.arguments)
        return result

    def all(self, jobs: Iterable[Job[Facts]]) -> list[InMemory[Facts]]:
        return [self.one(job) for job in jobs]


@dataclass(frozen=True)
class Found:
    """What the stages that measure have found so far."""

    partitions: Sequence[Frames[Measured]] = ()
    ledger: Frames[Measured] | None = None  # None where no study can be built on the rows
    tokens: Frames[Measured] | None = None
    profile: Frames[Measured] | None = None

    @property
    def totals(self) -> list[Frames[Measured]]:
        """Over all partitions. They hold the fields of the summary."""
        return [total for total in (self.ledger, self.tokens, self.profile) if total]

    @property
    def keeps_contracts(self) -> bool:
        return all(part.facts.keeps_contracts for part in self.partitions)


# A job's key must hold no more of an entry than the job reads. In memory there are no keys.
def _kept(ingests: Sequence[Frames[Any]]) -> list[Frames[Any]]:
    return [kept_rows(rows) if isinstance(rows, Entry) else rows for rows in ingests]


def _only(parts: Sequence[Frames[Any]], *names: str) -> list[Frames[Any]]:
    return [only_frames(part, *names) if isinstance(part, Entry) else part for part in parts]


def of_rows(
    run: Executor | WithoutStore,
    plan: Plan,
    reads: Mapping[str, Frames[ReadFacts]],
    ingests: Sequence[Frames[IngestFacts]],
) -> Found:
    """No key here holds anything of a task, and so nothing of its cohort table."""
    source = replace(plan.config.source, landmarks=None)
    shared = {name: table for name, table in reads.items() if name in source.tables}
    found = Found(
        run.all(row_checks.check_rows(rows).of(p) for p, rows in enumerate(_kept(ingests)))
    )
    if not found.keeps_contracts:
        return found
    return replace(
        found, ledger=run.one(row_checks.ledger(shared, ingests, found.partitions, source))
    )


def of_study(run: Executor | WithoutStore, plan: Plan, found: Found, built: Built) -> Found:
    """Adds to what was `found` in the rows: first the tokens, with no task in any key, and then the
    labels against them."""
    config, kept, tokens, codes = plan.config, _kept(built.ingests), built.tokens, built.vocabulary
    parts, window, limits = range(len(kept)), config.network.window, gate.Limits.of(config)
    gates = run.all(gate.gate(kept[p], tokens[p], codes, window, limits).of(p) for p in parts)
    found = replace(found, partitions=[*found.partitions, *gates])
    if not found.keeps_contracts:
        return found

    totalling = gate.token_totals(gates, codes, config.vocabulary.from_ is not None)
    if not plan.has_task:
        return replace(found, tokens=run.one(totalling))

    traits = _only(gates, "trait_levels")
    rules = config.task, config.splits.cut, built.follow_up.rule != "unknown"
    until = built.shortlist.cut if built.shortlist else None
    jobs: list[Job[Any]] = [
        totalling,
        feeds.feeds(kept, built.ingests[0].facts.counts["blocks"], until),
        *(leaks.audit(kept[p], tokens[p], traits[p], built.labels[p], *rules).of(p) for p in parts),
    ]
    total, fed, *audits = run.all(jobs)
    found = replace(found, partitions=[*found.partitions, *audits], tokens=total)
    if not (found.ledger and found.keeps_contracts):
        return found

    counted = Counted(found.ledger, fed, _only(gates, "block_counts", "tails"), audits)
    usual = plan.model.profile if plan.model else None
    return replace(found, profile=run.one(profile(built, counted, Design.of(config), usual)))


def _expectations(plan: Plan, built: Built) -> Iterable[Job[custom.Expected]]:
    """Each is keyed by the one table that it names, so only those on labels know the task."""
    holders = {"subjects": built.tokens, "tokens": built.tokens, "labels": built.labels}
    for number, spec in enumerate(plan.config.validation.expectations, start=1):
        rows = _only(holders.get(spec.table, built.ingests), spec.table)
        outcomes = plan.config.task.outcome_names if spec.table == "labels" else ()
        if rows:  # pretraining has no labels
            yield custom.expect(spec, number, rows, outcomes).of(number)


def judging(
    run: Executor | WithoutStore,
    plan: Plan,
    reads: Mapping[str, Frames[ReadFacts]],
    found: Found,
    built: Built | None,
    baseline: Baseline,
) -> Job[Verdict]:
    """Runs the user's expectations, and gives the last job. The plan's binding has all problems."""
    config = plan.config
    tables = list(row_checks.structure_measures(plan.binding, reads, config.source.tables))
    own = run.all(_expectations(plan, built)) if built else []
    results = [*found.partitions, *found.totals]
    return validate(
        tables, results, found.profile, baseline, own, config.validation, plan.is_one_subject
    )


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
