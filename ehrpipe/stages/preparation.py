"""The order of the stages from raw tables to shards. It does not know who executes them."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from ehrpipe.cohort.labels import FollowUpRule
from ehrpipe.config.mapping import Events
from ehrpipe.errors import DataError, EhrpipeError, UsageError
from ehrpipe.report.findings import REFUSING
from ehrpipe.sources.binding import Problem
from ehrpipe.stages import judging, partitions, reading
from ehrpipe.stages.builder import Builder
from ehrpipe.stages.gate import Partition, gate_job
from ehrpipe.stages.imports import preload_validators
from ehrpipe.stages.plan import Plan
from ehrpipe.stages.profile import SNAPSHOT, Built, profile_job
from ehrpipe.stages.wording import describe_checks, describe_follow_up
from ehrpipe.store.entries import Entry, intact_entry
from ehrpipe.store.records import Record


@dataclass(frozen=True)
class Judged:
    summary: dict[str, Any]
    built: Built | None
    baseline: str | None
    error: EhrpipeError | None


def _read(plan: Plan, builder: Builder, digests: reading.FileDigests) -> dict[str, Entry]:
    """The tables that could be read. Each of the others adds a problem to the binding."""
    binding, reads = plan.binding, dict[str, Entry]()
    tables = sorted(binding.tables.values(), key=lambda t: -sum(f.file.size for f in t.files))
    for linked in (False, True):
        visits = reads.get("visits") if linked else None
        wave = [
            t
            for t in tables
            if (isinstance(t.table, Events) and t.table.subject_from_visit) == linked
        ]
        if linked and visits is None:
            break
        jobs = [
            reading.read_job(table, plan.config.source, plan.partitions, digests, visits)
            for table in wave
        ]
        for job, outcome in zip(jobs, builder.attempt(jobs, preload_validators), strict=True):
            if isinstance(outcome, Entry):
                reads[job.part] = outcome
            elif isinstance(outcome, DataError | UsageError):
                binding.problems.append(Problem("file_readable", job.part, outcome))
            else:
                raise outcome
    for name in reads:
        for file in binding.tables[name].files:
            file.ensure_unchanged()  # the tables must all be of one delivery
    return {name: reads[name] for name in binding.tables if name in reads}


def _follow_up_rule(plan: Plan, reads: dict[str, Entry], ingests: list[Entry]) -> FollowUpRule:
    source = plan.config.source
    rule, last = "unknown" if plan.scoring else source.follow_up_ends.rule, None
    if rule == "periods" and not ("follow_up" in reads and reads["follow_up"].facts["rows"]):
        rule = "last_record"  # for a preset's table that was not delivered; two checks warn of it
    if rule == "date":
        last = date.fromisoformat(str(source.follow_up_ends.at))
    if rule == "end_of_data":
        last = partitions.last_day(ingests)
    return FollowUpRule(rule, last, source.deaths_after_follow_up == "count")


def _build(plan: Plan, builder: Builder, reads: dict[str, Entry]) -> tuple[Built, FollowUpRule]:
    config, count = plan.config, plan.partitions
    ingests = builder.all([partitions.ingest_job(config.source, reads, p) for p in range(count)])
    supplied, rule = partitions.uses_supplied_splits(ingests), _follow_up_rule(plan, reads, ingests)
    vocabulary, _, *labels = builder.all(
        [
            partitions.vocabulary_job(ingests, config),
            judging.rejects_job(ingests),
            *(partitions.labels_job(e, config, rule, supplied, p) for p, e in enumerate(ingests)),
        ]
    )
    tokens = builder.all(
        [
            partitions.tokens_job(e, vocabulary, config.splits, supplied, p)
            for p, e in enumerate(ingests)
        ]
    )
    parts = [Partition(*entries) for entries in zip(ingests, tokens, labels, strict=True)]
    gates = builder.all([gate_job(part, vocabulary, config, p) for p, part in enumerate(parts)])
    return Built(reads, vocabulary, parts, gates), rule


def _with_baseline(
    evidence: judging.Evidence, builder: Builder, good: Record | None
) -> judging.Evidence:
    """A delivery that is run again keeps its baseline, so that its verdict does not change."""
    if good is None or evidence.profile is None:
        return evidence
    address: str | None = good.outputs["profile"]
    last = intact_entry(builder.out.root / "store" / good.outputs["profile"])
    if last and last.files.get(SNAPSHOT) == evidence.profile.files.get(SNAPSHOT):
        address = good.baseline
        accepted = evidence.drift_accepted or good.summary["drift_accepted"]
        evidence = replace(evidence, drift_accepted=accepted)
    baseline = intact_entry(builder.out.root / "store" / address) if address else None
    return replace(evidence, baseline=baseline)


def _error(plan: Plan, checks: list[dict[str, Any]]) -> EhrpipeError | None:
    if problems := [problem.error for problem in plan.binding.problems]:
        kind = UsageError if any(isinstance(p, UsageError) for p in problems) else DataError
        return kind("\n".join(dict.fromkeys(map(str, problems))))
    if refusing := [check for check in checks if check["status"] in REFUSING]:
        return DataError("\n".join(["The data failed validation.", *describe_checks(refusing)]))
    return None


def judge_delivery(
    plan: Plan, builder: Builder, good: Record | None, *, accept_drift: bool, data_docs: bool
) -> Judged:
    """Reads, builds and checks all it can, so that one run reports every problem."""
    config, binding, digests = plan.config, plan.binding, reading.FileDigests()
    reads = _read(plan, builder, digests)
    structure = list(judging.structure_measures(binding, reads, list(config.source.tables)))
    evidence = judging.Evidence(structure, drift_accepted=accept_drift)
    summary: dict[str, Any] = {}
    lacks_rows = any(not reads[n].facts["rows"] for n in ("subjects", "visits") if n in reads)
    if not lacks_rows and all(p.table in config.source.events for p in binding.problems):
        built, rule = _build(plan, builder, reads)
        profile = builder.one(profile_job(built, config, scoring=plan.scoring))
        evidence = replace(evidence, built=built, profile=profile)
        evidence = _with_baseline(evidence, builder, good)
        summary = profile.facts["summary"] | {
            "follow_up": None
            if plan.scoring
            else describe_follow_up(config, rule.rule, rule.last_day)
        }
    jobs = [judging.validate_job(evidence, config.validation)]
    if evidence.profile and SNAPSHOT in evidence.profile.files and not plan.scoring:
        tables = [binding.tables[name] for name in reads]
        jobs.append(reading.describe_job(tables, config.source, digests, evidence.profile))
    validated = builder.all(jobs)[0]
    if data_docs:
        builder.one(judging.data_docs_job(validated))
    files = dict(digests.of([file for table in binding.tables.values() for file in table.files]))
    summary |= {
        "checks": validated.facts["checks"],
        "files": files,
        "partitions": plan.partitions,
        "drift_accepted": evidence.drift_accepted,
    }
    error = _error(plan, summary["checks"])
    if error is None and evidence.built is None:
        error = DataError("The subjects or visits table is empty. Export it again.")
    baseline = evidence.baseline.address if evidence.baseline else None
    return Judged(summary, evidence.built, baseline, error)


def write_shards(built: Built, builder: Builder) -> list[Entry]:
    return builder.all(
        [
            partitions.shards_job(p.ingested, p.tokens, built.vocabulary, i)
            for i, p in enumerate(built.partitions)
        ]
    )
