"""A task's profile: its cohort over all partitions, and how like the training data it is.

It adds up what earlier stages have counted, and judges nothing.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule
from ehrpipe.cohort.labelling import LabelFacts
from ehrpipe.cohort.spelling import coded_rows
from ehrpipe.cohort.worklist import Shortlist
from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import Config, SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import frames_stage
from ehrpipe.model.training_profile import TRAINING_PROFILE, TrainingProfile
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.stage_frames import Frames, InMemory, read_frame, scan_frame
from ehrpipe.tables.ingest import IngestFacts
from ehrpipe.tables.ledger import with_cohort_table
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import cohort_checks, gate, leaks, like_training, row_checks
from ehrpipe.validation.checks import Counts, Measure, Measured
from ehrpipe.validation.drift import COHORT_TABLE, SNAPSHOT, Snapshot
from ehrpipe.validation.feeds import Feeds, feed_measures
from ehrpipe.validation.row_checks import totals
from ehrpipe.validation.task_codes import (
    count_matches,
    hidden_input_measures,
    task_code_measures,
    unmatched_values,
)

_SHIFTED_FROM_YEAR = 2090


@dataclass(frozen=True)
class Built:
    """What was made of a delivery for a task, stored or in memory. A list goes by partition."""

    reads: Mapping[str, Frames[ReadFacts]]
    ingests: Sequence[Frames[IngestFacts]]
    cohort_tables: Sequence[Frames[Any]]  # none, unless the task has such a table
    vocabulary: Entry[Any] | Vocabulary
    tokens: Sequence[Frames[Any]]
    labels: Sequence[Frames[LabelFacts]]
    follow_up: FollowUpRule
    shortlist: Shortlist | None  # for a worklist
    task: Task  # with its sets of codes matched to the delivery


@dataclass(frozen=True)
class Counted:
    """What the earlier stages that measure have found."""

    ledger: Frames[Measured]
    feeds: Frames[Feeds]
    gates: Sequence[Frames[Any]]
    audits: Sequence[Frames[Measured]]


@dataclass(frozen=True)
class Design:
    """The settings that the profile reads."""

    source: Source
    splits: SplitSettings
    preset: str | None

    @classmethod
    def of(cls, config: Config) -> "Design":
        return cls(config.source, config.splits, config.preset)


def _landmarks(audits: Sequence[Frames[Measured]]) -> pl.DataFrame:
    """`subject` counts from 0 in each partition, and is made unique here."""
    subject = pl.col("subject").cast(pl.Int64) * len(audits)
    return pl.concat(
        read_frame(part, "landmarks").with_columns(subject + n) for n, part in enumerate(audits)
    )


def _has_shifted_dates(preset: str | None, ingested: Sequence[Frames[Any]]) -> bool:
    """These sources move each subject's dates, which also shows in years that are yet to come."""
    ends = pl.concat(scan_frame(entry, "visits", "end") for entry in ingested)
    typical_year = ends.select(pl.col("end").dt.year().median()).collect().item() or 0
    return (preset or "").startswith(("mimic", "eicu")) or typical_year >= _SHIFTED_FROM_YEAR


def _cohort_table_measures(built: Built, source: Source) -> Measured:
    """The task's own table, which joins the delivery's ledger here."""
    listed = sum(len(read_frame(part, "cohort_table")) > 0 for part in built.cohort_tables)
    contract = Measure("contract:cohort_table", 0, listed)  # a broken one stops its stage
    if not built.cohort_tables:
        return Measured.of([contract])
    pairs = zip(built.ingests, built.cohort_tables, strict=True)
    counts = [with_cohort_table(rows.facts.counts, own.facts.counts) for rows, own in pairs]
    ledger = row_checks.build_ledger(built.reads, counts)
    measures = row_checks.table_measures([COHORT_TABLE], ledger, source, built.reads, counts)
    rows = row_checks.count_rows_once(ledger, counts)
    return Measured.of([contract, *measures], ledger=ledger, rows=rows)


def _outcome_measures(
    built: Built, counted: Counted, by_outcome: Sequence[pl.DataFrame], known: Vocabulary
) -> Iterator[Measure]:
    """Whether the labels are sound, and whether anything gives them away."""
    task, labelled = built.task, [part.facts.counts for part in built.labels]
    codes = read_frame(counted.ledger, "codes")
    commonest = codes.sort("rows", descending=True, maintain_order=True)["code"].first()
    deaths = sum(part.facts.counts["deaths_recorded"] for part in built.ingests)
    yield cohort_checks.outcomes_found(task, labelled, by_outcome, str(commonest or ""), deaths)
    yield from cohort_checks.hour_measures(task, built.ingests)
    yield from cohort_checks.exclusion_measures(task, labelled)
    yield from cohort_checks.follow_up_measures(task, built.follow_up, labelled)
    usage = totals(counted.audits, "usage", "outcome", "code_id")
    yield from leaks.audit_outcomes(task.outcome_names, by_outcome, usage, known.codes)
    traits = totals(counted.audits, "trait_usage", *leaks.TRAIT_KEY)
    yield leaks.leaking_traits(traits, by_outcome, known.traits)


def _each_outcome(
    built: Built, task: Task, by_outcome: Sequence[pl.DataFrame]
) -> list[dict[str, Any]]:
    """With one outcome, its exclusions are the last steps of the whole cohort's attrition."""
    return [
        {
            "name": name,
            "attrition": cohort_checks.total_attrition(
                part.facts.counts["outcome_attrition"].get(name, ()) for part in built.labels
            ),
            "cohort": cohort_checks.cohort_table(rows, [rows]),
            "incidence": cohort_checks.incidence_curves(rows, task.horizons_of(name)[-1], causes),
        }
        for name, causes, rows in zip(
            task.outcome_names, task.outcome_causes, by_outcome, strict=True
        )
    ]


def _delivery_counts(
    built: Built, counted: Counted, design: Design, landmarks: pl.DataFrame
) -> like_training.DeliveryCounts:
    tables, summary = totals(counted.gates, "block_counts", "block"), counted.ledger.facts.summary
    blocks, events = counted.feeds.facts.blocks, design.source.events
    at_visit_ends, shortlist = built.task.landmarks.kind == "visit_end", built.shortlist
    is_backdated = shortlist and not shortlist.is_now
    scored = landmarks["subject"].n_unique()
    counts = like_training.DeliveryCounts(
        subjects=summary["subjects"],
        visits=summary["visits"],
        kept_rows={name: summary["ledger"][name]["kept"] for name in blocks if events[name].input},
        static=[name for name in blocks if events[name].static],
        tables={blocks[row["block"]]: row for row in tables.rows(named=True)},
        tails=totals(counted.gates, "tails", "code"),
        units=totals(built.ingests, "units", "code", "unit"),
        scored_subjects=scored if shortlist or not at_visit_ends else None,
        by_history=[name for name in blocks if is_backdated or not events[name].time],
    )
    return counts if at_visit_ends else counts.per(len(landmarks))


def _snapshot(ledger: Frames[Measured], found: Counts, source: Source, task: Task) -> Snapshot:
    """The delivery, as drift compares it with the next."""
    summary = {**ledger.facts.summary, **found}
    return {
        "landmarks": summary["landmarks"],
        "outcomes": summary["outcomes"],
        "rows": {name: summary["ledger"].get(name, {}).get("read", 0) for name in source.tables},
        "codes": dict(read_frame(ledger, "codes").rows()),
        "task": digest_of(to_tree(task)),
    }


@frames_stage(version=14)
def profile(
    results: Built, counts: Counted, settings: Design, model_profile: TrainingProfile | None
) -> InMemory[Measured]:
    """The delivery is held against a model's profile, or else gives one of its own."""
    source, task, splits, preset = settings.source, results.task, settings.splits, settings.preset
    scoring, ingested = results.follow_up.rule == "unknown", results.ingests
    known = gate.loaded(results.vocabulary)
    attrition = cohort_checks.total_attrition(
        part.facts.counts["attrition"] for part in results.labels
    )
    landmarks = _landmarks(counts.audits)
    listed = _cohort_table_measures(results, source)
    summary: dict[str, Any] = {"attrition": attrition, "landmarks": len(landmarks), "outcomes": 0}
    summary |= listed.summary
    coded = [rows for partition in ingested for rows in coded_rows(partition)]
    summary["code_sets"] = count_matches(task, ingested)
    measures = [
        *listed.found,
        cohort_checks.empty_cohort(attrition),
        *task_code_measures(task, coded, scoring=scoring, trained=bool(model_profile)),
        *cohort_checks.timing_measures(task, results.reads, results.labels, ingested),
    ]
    if not scoring:
        by_outcome = [
            cohort_checks.at_risk_of(landmarks, task, n) for n in range(len(task.outcome_names))
        ]
        table = cohort_checks.cohort_table(landmarks, by_outcome)
        summary["outcomes"] = table["all"].get("episodes", table["all"]["outcomes"])
        measures += _outcome_measures(results, counts, by_outcome, known)
        summary |= {"cohort": table, "by_outcome": _each_outcome(results, task, by_outcome)}
        if not model_profile:
            shifted = splits.cut is not None and _has_shifted_dates(preset, ingested)
            measures += cohort_checks.split_measures(
                task, splits, table, by_outcome, shifted_dates=shifted
            )

    rates = _delivery_counts(results, counts, settings, landmarks)
    feeds = counts.feeds.facts.seen_by(task)
    texts = {SNAPSHOT: json.dumps(_snapshot(counts.ledger, summary, source, task))}
    if model_profile:
        measures += feed_measures(
            feeds, model_profile.feeds, source, task, results.shortlist, needs_outcomes=not scoring
        )
        measures += like_training.familiarity_measures(model_profile, rates, list(source.events))
    else:
        named = [scan_frame(part, name) for part in ingested for name in ("subjects", "stays")]
        groups = known.hierarchy.groups if known.hierarchy else ()
        measures += hidden_input_measures(known.excluded, groups, ingested)
        measures += unmatched_values(source, task, splits, preset, named)
        own = replace(like_training.training_profile(rates, known), feeds=feeds.profile(source))
        texts[TRAINING_PROFILE] = json.dumps(asdict(own))
    return InMemory({}, Measured.of(measures, **summary), texts)
