"""profile: everything that is measured over all partitions. It judges nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.follow_up import FollowUpRule
from ehrpipe.cohort.partition import partition_tables
from ehrpipe.cohort.worklist import Shortlist
from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import stage
from ehrpipe.model.training_profile import TrainingProfile
from ehrpipe.registry.scoring_setup import TRAINING_PROFILE
from ehrpipe.results.wording import (
    describe_competing,
    describe_follow_up,
    describe_outcome,
    describe_split,
)
from ehrpipe.sources.reading import ReadFacts
from ehrpipe.stages.gate import GateFacts, Partition, unknown_codes
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.frames import read_frame, scan_frame, write_frame
from ehrpipe.tables.fit_vocabulary import VocabularyFacts, tally
from ehrpipe.tables.ingest import IngestFacts
from ehrpipe.tables.ledger import with_cohort_table
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import cohort, delivery, leaks, like_training, shapes
from ehrpipe.validation.checks import Measure, sum_measures
from ehrpipe.validation.feeds import count_feeds, feed_measures
from ehrpipe.validation.task_codes import task_code_measures
from ehrpipe.validation.trait_leaks import TRAIT_KEY, leaking_traits
from ehrpipe.validation.unmatched_values import unmatched_values

SNAPSHOT = "snapshot.json"
_SHIFTED_FROM_YEAR = 2090
_OF_FROZEN_MODEL = "The model was trained elsewhere or earlier, and nothing was fitted here."


@dataclass(frozen=True)
class StageOutputs:
    """The entries that a run has made by the time it is judged."""

    reads: Mapping[str, Entry[ReadFacts]]
    ingests: list[Entry[IngestFacts]]
    vocabulary: Entry[VocabularyFacts]
    follow_up: FollowUpRule
    partitions: list[Partition]
    gates: list[Entry[GateFacts]]
    shortlist: Shortlist | None  # for a worklist
    cohort_tables: list[Entry[Any]]


@dataclass(frozen=True)
class ProfileFacts:
    summary: dict[str, Any]  # fields of `Summary`
    measures: list[dict[str, Any]]
    sound: bool  # every partition kept its contracts


def _totals(entries: Sequence[Entry[Any]], name: str, *key: str) -> pl.DataFrame:
    return tally((read_frame(entry, name) for entry in entries), *key)


def _split_measures(ingests: Sequence[IngestFacts], subjects: int) -> Iterator[Measure]:
    if "splits" in ingests[0].counts["ledger"]:
        usable = any(facts.may_train for facts in ingests)
        covered = sum(facts.supplied for facts in ingests) if usable else 0
        detail = "" if usable else "They leave train empty, so only their held_out stands."
        yield Measure("supplied_splits", subjects - covered, subjects, detail)


def _all_results(ingested: Sequence[Entry[Any]]) -> list[pl.LazyFrame]:
    """Every row that a task's codes can match."""
    names = ("events", "unrolled", "traits", "withheld")
    rows = [scan_frame(entry, name) for entry in ingested for name in names]
    return rows + [scan_frame(e, "withheld").with_columns(code="source_code") for e in ingested]


def _landmarks(gates: Sequence[Entry[GateFacts]]) -> pl.DataFrame:
    """`subject` counts from 0 in each partition, and is made unique here."""
    subject = pl.col("subject").cast(pl.Int64) * len(gates)
    return pl.concat(
        read_frame(gate, "landmarks").with_columns(subject + n) for n, gate in enumerate(gates)
    )


def _has_shifted_dates(preset: str | None, ingested: Sequence[Entry[Any]]) -> bool:
    """These sources move each subject's dates, which also shows in years that are yet to come."""
    ends = pl.concat(scan_frame(entry, "visits", "end") for entry in ingested)
    typical_year = ends.select(pl.col("end").dt.year().median()).collect().item() or 0
    return (preset or "").startswith(("mimic", "eicu")) or typical_year >= _SHIFTED_FROM_YEAR


def _describe_outcomes(
    task: Task, labelled: Sequence[dict[str, Any]], by_outcome: Sequence[pl.DataFrame]
) -> list[dict[str, Any]]:
    """With one outcome, its exclusions are the last steps of the whole cohort's attrition."""
    return [
        {
            "name": name,
            "description": describe_outcome(task, name),
            "competing": describe_competing(task, name),
            "attrition": cohort.total_attrition(
                facts["outcome_attrition"].get(name, ()) for facts in labelled
            ),
            "cohort": cohort.cohort_table(rows, [rows]),
            "incidence": cohort.incidence_curves(rows, max(task.horizons_days), causes),
        }
        for name, causes, rows in zip(
            task.outcome_names, task.outcome_causes, by_outcome, strict=True
        )
    ]


def _delivery_counts(
    results: StageOutputs, mapping: Source, task: Task, summary: dict[str, Any], scored: int
) -> like_training.DeliveryCounts:
    tables = _totals(results.gates, "block_counts", "block")
    blocks = results.ingests[0].facts.counts["blocks"]
    at_visit_ends, shortlist = task.landmarks.kind == "visit_end", results.shortlist
    is_backdated = shortlist and not shortlist.is_now
    counts = like_training.DeliveryCounts(
        subjects=summary["subjects"],
        visits=summary["visits"],
        kept_rows={n: summary["ledger"][n]["kept"] for n in blocks if mapping.events[n].input},
        static=[name for name in blocks if mapping.events[name].static],
        tables={blocks[row["block"]]: row for row in tables.rows(named=True)},
        tails=_totals(results.gates, "tails", "code"),
        units=_totals(results.ingests, "units", "code", "unit"),
        scored_subjects=scored if shortlist or not at_visit_ends else None,
        by_history=[name for name in blocks if is_backdated or not mapping.events[name].time],
    )
    return counts if at_visit_ends else counts.per(summary["landmarks"])


@stage(version=8)
def profile(
    folder: Path,
    results: StageOutputs,
    mapping: Source,
    task: Task,
    splits: SplitSettings,
    preset: str | None,
    frozen_vocabulary: bool,
    model_profile: TrainingProfile | None,
) -> ProfileFacts:
    scoring = results.follow_up.rule == "unknown"
    ingested, gates = results.ingests, results.gates
    ingests = [entry.facts.counts for entry in ingested]
    for p, listed in enumerate(results.cohort_tables):
        ingests[p] = with_cohort_table(ingests[p], listed.facts.counts)
    labelled = [part.labels.facts.counts for part in results.partitions]
    reads = {name: vars(entry.facts) for name, entry in results.reads.items()}
    ledger = delivery.build_ledger(reads, ingests)
    measures = [
        *delivery.ledger_measures(ledger, mapping, reads, ingests),
        *sum_measures(Measure(**measure) for gate in gates for measure in gate.facts.measures),
        *_split_measures([entry.facts for entry in ingested], ledger["subjects"]["kept"]),
        delivery.shared_visit_ids(pl.concat(scan_frame(entry, "stays") for entry in ingested)),
    ]
    attrition = cohort.total_attrition(facts["attrition"] for facts in labelled)
    summary = {
        "subjects": ledger["subjects"]["kept"],
        "deaths": sum(facts["deaths"] for facts in ingests),
        "tokens": sum(part.tokens.facts.tokens for part in results.partitions),
        "vocabulary": results.vocabulary.facts.size,
        "ledger": ledger,
        "rows": delivery.count_rows_once(ledger, ingests),
        "attrition": attrition,
        "follow_up": None if scoring else describe_follow_up(mapping, task, results.follow_up),
    }
    sound = all(gate.facts.sound for gate in gates)
    if sound:
        known = Vocabulary.load(results.vocabulary.folder)
        vocabulary = known.codes
        usage, codes = (
            _totals(gates, "usage", "outcome", "code_id"),
            _totals(gates, "codes", "code"),
        )
        landmarks = _landmarks(gates)
        by_outcome = [cohort.at_risk_of(landmarks, task, n) for n in range(len(task.outcome_names))]
        table = cohort.cohort_table(landmarks, by_outcome)
        commonest = codes.sort("rows", descending=True, maintain_order=True)["code"].first()
        measures += [
            *delivery.value_measures(
                _totals(gates, "values", "code"), _totals(ingested, "units", "code", "unit")
            ),
            cohort.empty_cohort(attrition),
            *task_code_measures(
                task, _all_results(ingested), scoring=scoring, trained=bool(model_profile)
            ),
            *delivery.timing_measures(task, reads),
            unknown_codes(usage.filter(outcome=0), known.rare_share, frozen=frozen_vocabulary),
            leaks.vocabulary_from_train(usage, () if frozen_vocabulary else vocabulary),
        ]
        if not scoring:
            deaths = sum(facts["deaths_recorded"] for facts in ingests)
            shifted = splits.cut is not None and _has_shifted_dates(preset, ingested)
            of_splits = cohort.split_measures(
                task, splits, table, by_outcome, shifted_dates=shifted
            )
            named = [scan_frame(one, name) for one in ingested for name in ("subjects", "stays")]
            measures += [
                cohort.outcomes_found(task, labelled, by_outcome, str(commonest or ""), deaths),
                *cohort.exclusion_measures(task, labelled),
                *(() if model_profile else of_splits),
                *(() if model_profile else unmatched_values(mapping, task, splits, preset, named)),
                *cohort.follow_up_measures(task, results.follow_up, labelled),
                *leaks.audit_outcomes(task.outcome_names, by_outcome, usage, vocabulary),
                leaking_traits(
                    _totals(gates, "trait_usage", *TRAIT_KEY),
                    by_outcome,
                    known.traits,
                ),
            ]
            outcomes = _describe_outcomes(task, labelled, by_outcome)
            summary |= {
                "cohort": table,
                "incidence": outcomes[0]["incidence"],
                "by_outcome": outcomes,
                "validation": _OF_FROZEN_MODEL
                if model_profile
                else describe_split(splits, shifted_dates=shifted),
            }
        counts = {key: table["all"][key] for key in ("landmarks", "outcomes")}
        day_visits = sum(gate.facts.day_visits for gate in gates)
        summary |= counts | {
            "visits": ledger["visits"]["kept"] if "visits" in ledger else day_visits,
            "day_visits": day_visits,
            "histograms": shapes.sum_histograms(gate.facts.histograms for gate in gates),
        }
        snapshot = counts | {
            "rows": {name: ledger.get(name, {}).get("read", 0) for name in mapping.tables},
            "codes": dict(codes.rows()),
            "task": digest_of(to_tree(task)),
        }
        rates = _delivery_counts(results, mapping, task, summary, landmarks["subject"].n_unique())
        tables = (partition_tables(part.records) for part in results.partitions)
        feeds = count_feeds(tables, ingests[0]["blocks"], task, results.shortlist)
        if model_profile:
            measures += feed_measures(
                feeds, model_profile.feeds, mapping, needs_outcomes=not scoring
            )
            measures += like_training.familiarity_measures(
                model_profile, rates, list(mapping.events)
            )
        else:
            usual = replace(
                like_training.training_profile(rates, known), feeds=feeds.profile(mapping)
            )
            (folder / TRAINING_PROFILE).write_text(json.dumps(asdict(usual)), encoding="utf-8")
        write_frame(codes, folder, "codes")
        (folder / SNAPSHOT).write_text(json.dumps(snapshot), encoding="utf-8")
    return ProfileFacts(summary, [asdict(measure) for measure in measures], sound)
