"""The stages that work on one partition of subjects, and the vocabulary that joins them."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.cohort.labels import FollowUpRule, build_labels
from ehrpipe.cohort.landmarks import PartitionTables
from ehrpipe.config.convert import to_tree
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import Config, SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.sources.buckets import part_name
from ehrpipe.sources.row_groups import earliest_starts
from ehrpipe.stages.frames import frames_digest, read_frame, scan_frame, write_frame
from ehrpipe.stages.reading import load_part, scan_ids
from ehrpipe.stages.stored import stored_vocabulary
from ehrpipe.store.entries import Entry, Facts, Job
from ehrpipe.tables.ingest import ingest
from ehrpipe.tables.splits import with_splits
from ehrpipe.tables.tokens import to_shard, token_rows
from ehrpipe.tables.vocabulary import TrainRows, fit_vocabulary
from ehrpipe.tensors.shards import Shard, write_shard
from ehrpipe.tensors.vocabulary import FILE_NAME, Vocabulary

VERSIONS = {"ingest": 2, "vocabulary": 2, "tokens": 2, "labels": 1, "shards": 2}


def partition_job(stage: str, partition: int, inputs: Facts, build: "partial[Facts]") -> Job:
    return Job(stage, f"{partition:03d}", {"stage version": VERSIONS[stage], **inputs}, build)


def _ingest(source: Source, reads: Mapping[str, Entry], partition: int, folder: Path) -> Facts:
    def first_starts(ids: pl.Series) -> pl.DataFrame:
        return earliest_starts(scan_ids(reads["visits"], "visit_id", "own"), ids)

    files = {name: entry.facts["files"] for name, entry in reads.items()}
    ingested = ingest(source, lambda name: load_part(reads[name], partition), files, first_starts)
    for name, frame in ingested.frames.items():
        write_frame(frame, folder, name)
    supplied = ingested.frames["subjects"]["supplied_split"]
    return ingested.facts | {
        "supplied": supplied.count(),
        "supplied_train": int((supplied == "train").sum()),
    }


def ingest_job(source: Source, reads: Mapping[str, Entry], partition: int) -> Job:
    rows = {
        name: [entry.digest(part_name(partition)), entry.facts["files"]]
        for name, entry in reads.items()
    }
    blocks = [
        (b.untimed_is_static, b.static, b.input, bool(b.each or b.crosswalk))
        for name, b in source.events.items()
        if name in reads
    ]
    # An event can name the visit of a subject in another partition.
    inputs = {
        "rows": [rows, "visits" in reads and reads["visits"].digest()],
        "mapping": [blocks, source.filter_is_cohort],
    }
    return partition_job("ingest", partition, inputs, partial(_ingest, source, reads, partition))


def last_day(ingests: Sequence[Entry]) -> date | None:
    """The last day on which a kept visit starts or a kept subject dies.

    A visit's end can be one that was only planned, so ends are left out.
    """
    visits = "stays" if "visits" in ingests[0].facts["ledger"] else "visits"
    columns = [
        scan_frame(entry, name).select(day=pl.col(column).dt.date())
        for entry in ingests
        for name, column in ((visits, "start"), ("subjects", "death"))
    ]
    day: date | None = pl.concat(columns).max().collect().item()
    return day


def uses_supplied_splits(ingests: Sequence[Entry]) -> bool:
    return any(entry.facts["supplied_train"] for entry in ingests)


def _subjects(ingested: Entry, splits: SplitSettings, supplied: bool) -> pl.DataFrame:
    return with_splits(read_frame(ingested, "subjects"), splits, supplied=supplied)


def _fit(ingests: Sequence[Entry], config: Config, folder: Path) -> Facts:
    def train_rows() -> Iterator[TrainRows]:
        for entry in ingests:
            subjects = _subjects(entry, config.splits, uses_supplied_splits(ingests))
            train = subjects.filter(pl.col("split") == "train")["subject_id"]
            visits, events, traits = (read_frame(entry, n) for n in ("visits", "events", "traits"))
            yield TrainRows.of(visits, events, traits, visits["subject_id"].is_in(train.implode()))

    return _saved(fit_vocabulary(train_rows, config.vocabulary), folder)


def _saved(vocabulary: Vocabulary, folder: Path) -> Facts:
    vocabulary.save(folder)
    return {"size": len(vocabulary), "digest": vocabulary.digest}


def _records_digest(ingested: Entry, *more: str) -> str:
    """Leaves out the rows set aside, whose line numbers shift when other subjects change."""
    return frames_digest(ingested, "subjects", "visits", "events", "traits", *more)


def vocabulary_job(ingests: Sequence[Entry], config: Config) -> Job:
    version = {"stage version": VERSIONS["vocabulary"]}
    if config.vocabulary.from_:
        frozen = stored_vocabulary(Path(config.vocabulary.from_))
        inputs: Facts = {"frozen vocabulary": frozen.digest}
        return Job("vocabulary", "", version | inputs, partial(_saved, frozen))
    inputs = {
        "records": [_records_digest(entry) for entry in ingests],
        "settings": [to_tree(config.vocabulary), to_tree(config.splits)],
    }
    return Job("vocabulary", "", version | inputs, partial(_fit, ingests, config))


def _tokens(
    ingested: Entry, vocabulary: Entry, splits: SplitSettings, supplied: bool, folder: Path
) -> Facts:
    events = read_frame(ingested, "events")
    tokens = token_rows(read_frame(ingested, "visits"), events, Vocabulary.load(vocabulary.folder))
    write_frame(tokens, folder, "tokens")
    write_frame(_subjects(ingested, splits, supplied), folder, "subjects")
    return {"tokens": len(tokens)}


def tokens_job(
    ingested: Entry, vocabulary: Entry, splits: SplitSettings, supplied: bool, partition: int
) -> Job:
    inputs = {
        "records": _records_digest(ingested),
        "vocabulary": vocabulary.digest(FILE_NAME),
        "splits": [to_tree(splits), supplied],
    }
    build = partial(_tokens, ingested, vocabulary, splits, supplied)
    return partition_job("tokens", partition, inputs, build)


def _labels(
    ingested: Entry,
    task: Task,
    rule: FollowUpRule,
    splits: SplitSettings,
    supplied: bool,
    folder: Path,
) -> Facts:
    records = PartitionTables(
        _subjects(ingested, splits, supplied),
        stays=read_frame(ingested, "stays"),
        visits=read_frame(ingested, "visits"),
        periods=read_frame(ingested, "periods"),
        withheld=read_frame(ingested, "withheld"),
        events=scan_frame(ingested, "events"),
        has_visit_table="visits" in ingested.facts["ledger"],
    )
    labels, facts = build_labels(records, task, rule)
    write_frame(labels, folder, "labels")
    return facts


def labels_job(
    ingested: Entry, config: Config, rule: FollowUpRule, supplied: bool, partition: int
) -> Job:
    inputs = {
        "records": [
            _records_digest(ingested, "stays", "periods", "withheld"),
            list(ingested.facts["ledger"]),
        ],
        "task": to_tree(config.task),
        "follow-up": [
            rule.rule,
            rule.last_day and date.isoformat(rule.last_day),
            rule.count_later_deaths,
        ],
        "splits": [to_tree(config.splits), supplied],
    }
    build = partial(_labels, ingested, config.task, rule, config.splits, supplied)
    return partition_job("labels", partition, inputs, build)


def shard_of(ingested: Entry, tokens: Entry, vocabulary: Entry) -> Shard:
    rows, subjects = read_frame(tokens, "tokens"), read_frame(tokens, "subjects")
    visits, traits = read_frame(ingested, "visits"), read_frame(ingested, "traits")
    return to_shard(rows, visits, subjects, traits, Vocabulary.load(vocabulary.folder))


def _shards(ingested: Entry, tokens: Entry, vocabulary: Entry, folder: Path) -> Facts:
    shard = shard_of(ingested, tokens, vocabulary)
    write_shard(shard, folder)
    return {"subjects": len(shard.split), "visits": len(shard.gap_days), "tokens": len(shard.codes)}


def shards_job(ingested: Entry, tokens: Entry, vocabulary: Entry, partition: int) -> Job:
    inputs = {
        "tokens": [
            tokens.digest(),
            vocabulary.digest(),
            frames_digest(ingested, "visits", "traits"),
        ]
    }
    return partition_job(
        "shards", partition, inputs, partial(_shards, ingested, tokens, vocabulary)
    )
