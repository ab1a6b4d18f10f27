"""profile: everything that is measured over all partitions. It judges nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.labels import FollowUpRule
from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import Source
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import stage
from ehrpipe.results.wording import describe_follow_up
from ehrpipe.stages.gate import GateFacts, Partition, unknown_codes
from ehrpipe.stages.ingest import IngestFacts
from ehrpipe.stages.read import ReadFacts
from ehrpipe.stages.vocabulary import VocabularyFacts
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.frames import read_frame, scan_frame, write_frame
from ehrpipe.tables.vocabulary import tally
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import cohort, delivery, leaks, shapes
from ehrpipe.validation.checks import Measure, sum_measures

SNAPSHOT = "snapshot.json"


@dataclass(frozen=True)
class StageOutputs:
    """The entries that a run has made by the time it is judged."""

    reads: Mapping[str, Entry[ReadFacts]]
    ingests: list[Entry[IngestFacts]]
    vocabulary: Entry[VocabularyFacts]
    follow_up: FollowUpRule
    partitions: list[Partition]
    gates: list[Entry[GateFacts]]


@dataclass(frozen=True)
class ProfileFacts:
    summary: dict[str, Any]  # fields of `Summary`
    measures: list[dict[str, Any]]
    sound: bool  # every partition kept its contracts


def _totals(entries: Sequence[Entry[Any]], name: str, *key: str) -> pl.DataFrame:
    return tally((read_frame(entry, name) for entry in entries), *key)


def _split_measures(ingests: Sequence[IngestFacts], subjects: int) -> Iterator[Measure]:
    if "splits" in ingests[0].counts["ledger"]:
        usable = any(facts.supplied_train for facts in ingests)
        covered = sum(facts.supplied for facts in ingests) if usable else 0
        detail = "" if usable else "They leave train empty, so the hash splits are used."
        yield Measure("supplied_splits", subjects - covered, subjects, detail)


@stage(version=2)
def profile(
    folder: Path,
    results: StageOutputs,
    mapping: Source,
    task: Task,
    frozen_vocabulary: bool,
    scoring: bool,
) -> ProfileFacts:
    ingested, gates = results.ingests, results.gates
    ingests = [entry.facts.counts for entry in ingested]
    labelled = [part.labels.facts.counts for part in results.partitions]
    reads = {name: vars(entry.facts) for name, entry in results.reads.items()}
    ledger = delivery.build_ledger(reads, ingests)
    measures = [
        *delivery.ledger_measures(ledger, mapping, reads, ingests),
        *sum_measures(Measure(**measure) for gate in gates for measure in gate.facts.measures),
        *_split_measures([entry.facts for entry in ingested], ledger["subjects"]["kept"]),
        delivery.shared_visit_ids(pl.concat(scan_frame(entry, "stays") for entry in ingested)),
    ]
    summary = {
        "subjects": ledger["subjects"]["kept"],
        "deaths": sum(facts["deaths"] for facts in ingests),
        "tokens": sum(part.tokens.facts.tokens for part in results.partitions),
        "vocabulary": results.vocabulary.facts.size,
        "ledger": ledger,
        "rows": delivery.count_rows_once(ledger, ingests),
        "attrition": cohort.total_attrition(labelled),
        "follow_up": None if scoring else describe_follow_up(mapping, task, results.follow_up),
    }
    sound = all(gate.facts.sound for gate in gates)
    if sound:
        vocabulary = Vocabulary.load(results.vocabulary.folder).codes
        usage, codes = (
            _totals(gates, "usage", "code_id"),
            _totals(gates, "codes", "code"),
        )
        landmarks = pl.concat(read_frame(gate, "landmarks") for gate in gates)
        table = cohort.cohort_table(landmarks)
        commonest = codes.sort("rows", descending=True, maintain_order=True)["code"].first()
        measures += [
            *delivery.value_measures(
                _totals(gates, "values", "code"), _totals(ingested, "units", "code", "unit")
            ),
            *cohort.cohort_measures(
                task, mapping, labelled, table, str(commonest or ""), scoring=scoring
            ),
            unknown_codes(usage, frozen=frozen_vocabulary),
            leaks.vocabulary_from_train(usage, () if frozen_vocabulary else vocabulary),
        ]
        if not scoring:
            measures += [
                leaks.leaking_codes(usage, landmarks["is_case"], vocabulary),
                leaks.leaking_history(landmarks),
            ]
            summary |= {
                "cohort": table,
                "incidence": cohort.incidence_curves(landmarks, task),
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
        write_frame(codes, folder, "codes")
        (folder / SNAPSHOT).write_text(json.dumps(snapshot), encoding="utf-8")
    return ProfileFacts(summary, [asdict(measure) for measure in measures], sound)
