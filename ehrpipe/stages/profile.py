"""The profile stage: everything that is measured over all partitions. It judges nothing."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import Config
from ehrpipe.stages.frames import read_frame, scan_frame, write_frame
from ehrpipe.stages.gate import Partition, unknown_codes
from ehrpipe.store.entries import Entry, Facts, Job, digest_of
from ehrpipe.tables.vocabulary import tally
from ehrpipe.tensors.vocabulary import Vocabulary
from ehrpipe.validation import cohort, delivery, leaks, shapes
from ehrpipe.validation.checks import Measure, summed

VERSION = 1
SNAPSHOT = "snapshot.json"


@dataclass(frozen=True)
class Built:
    """The entries that a run has made by the time it is judged."""

    reads: Mapping[str, Entry]
    vocabulary: Entry
    partitions: Sequence[Partition]
    gates: Sequence[Entry]


def _totals(entries: Sequence[Entry], name: str, *key: str) -> pl.DataFrame:
    return tally((read_frame(entry, name) for entry in entries), *key)


def _split_measures(ingests: Sequence[Facts], subjects: int) -> Iterator[Measure]:
    if "splits" in ingests[0]["ledger"]:
        usable = any(facts["supplied_train"] for facts in ingests)
        covered = sum(facts["supplied"] for facts in ingests) if usable else 0
        detail = "" if usable else "They leave train empty, so the hash splits are used."
        yield Measure("supplied_splits", subjects - covered, subjects, detail)


def _profile(built: Built, config: Config, scoring: bool, folder: Path) -> Facts:
    ingested = [part.ingested for part in built.partitions]
    ingests = [entry.facts for entry in ingested]
    labelled = [part.labels.facts for part in built.partitions]
    reads = {name: entry.facts for name, entry in built.reads.items()}
    ledger = delivery.build_ledger(reads, ingests)
    measures = [
        *delivery.ledger_measures(ledger, config.source, reads, ingests),
        *summed(Measure(**measure) for gate in built.gates for measure in gate.facts["measures"]),
        *_split_measures(ingests, ledger["subjects"]["kept"]),
        delivery.shared_visit_ids(pl.concat(scan_frame(entry, "stays") for entry in ingested)),
    ]
    summary = {
        "subjects": ledger["subjects"]["kept"],
        "deaths": sum(facts["deaths"] for facts in ingests),
        "tokens": sum(part.tokens.facts["tokens"] for part in built.partitions),
        "vocabulary": built.vocabulary.facts["size"],
        "ledger": ledger,
        "attrition": cohort.total_attrition(labelled),
    }
    if all(gate.facts["sound"] for gate in built.gates):
        vocabulary = Vocabulary.load(built.vocabulary.folder).codes
        usage, codes = (
            _totals(built.gates, "usage", "code_id"),
            _totals(built.gates, "codes", "code"),
        )
        landmarks = pl.concat(read_frame(gate, "landmarks") for gate in built.gates)
        table = cohort.cohort_table(landmarks)
        frozen = config.vocabulary.from_ is not None
        commonest = codes.sort("rows", descending=True, maintain_order=True)["code"].first()
        measures += [
            *delivery.value_measures(
                _totals(built.gates, "values", "code"), _totals(ingested, "units", "code", "unit")
            ),
            *cohort.cohort_measures(
                config.task, config.source, labelled, table, str(commonest or ""), scoring=scoring
            ),
            unknown_codes(usage, frozen=frozen),
            leaks.vocabulary_from_train(usage, () if frozen else vocabulary),
        ]
        if not scoring:
            measures += [
                leaks.leaking_codes(usage, landmarks["is_case"], vocabulary),
                leaks.leaking_history(landmarks),
            ]
            summary |= {
                "cohort": table,
                "incidence": cohort.incidence_curves(landmarks, config.task),
            }
        counts = {key: table["all"][key] for key in ("landmarks", "outcomes")}
        day_visits = sum(gate.facts["day_visits"] for gate in built.gates)
        summary |= counts | {
            "visits": ledger["visits"]["kept"] if "visits" in ledger else day_visits,
            "day_visits": day_visits,
            "histograms": shapes.added(gate.facts["histograms"] for gate in built.gates),
        }
        snapshot = counts | {
            "rows": {name: ledger.get(name, {}).get("read", 0) for name in config.source.tables},
            "codes": dict(codes.rows()),
            "task": digest_of(to_tree(config.task)),
        }
        write_frame(codes, folder, "codes")
        (folder / SNAPSHOT).write_text(json.dumps(snapshot), encoding="utf-8")
    return {"summary": summary, "measures": [asdict(measure) for measure in measures]}


def profile_job(built: Built, config: Config, *, scoring: bool) -> Job:
    entries = [e for p in built.partitions for e in (p.ingested, p.tokens, p.labels)]
    inputs = {
        "stage version": VERSION,
        "partitions' results": [
            e.digest() for e in (*built.reads.values(), *entries, *built.gates)
        ],
        "settings": [
            to_tree(config.source),
            to_tree(config.task),
            bool(config.vocabulary.from_),
            scoring,
        ],
    }
    return Job("profile", "", inputs, partial(_profile, built, config, scoring))
