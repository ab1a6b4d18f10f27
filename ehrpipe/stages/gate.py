"""The gate stage: one partition's contracts, tensor invariants and leak audit."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import polars as pl

from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import Config
from ehrpipe.stages.frames import CODE_AS_TEXT, frames_digest, read_frame, write_frame
from ehrpipe.store.entries import Entry, Facts, Job
from ehrpipe.tables.codes import count_codes
from ehrpipe.tables.tokens import to_shard
from ehrpipe.tensors.shards import SPLITS
from ehrpipe.tensors.vocabulary import UNK, Vocabulary
from ehrpipe.tensors.windows import plan_windows
from ehrpipe.validation import leaks, shapes
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.delivery import implausible_values

VERSION = 1


@dataclass(frozen=True)
class Partition:
    ingested: Entry
    tokens: Entry
    labels: Entry


def _gate(part: Partition, vocabulary_entry: Entry, config: Config, folder: Path) -> Facts:
    from ehrpipe.validation import gate  # slow to import, and not needed by a cached run

    vocabulary = Vocabulary.load(vocabulary_entry.folder)
    subjects, tokens = read_frame(part.tokens, "subjects"), read_frame(part.tokens, "tokens")
    visits, labels = read_frame(part.ingested, "visits"), read_frame(part.labels, "labels")
    frames = {"subjects": subjects, "visits": visits, "tokens": tokens, "labels": labels}
    measures = gate.check_contracts(frames)
    if any(measure.failed for measure in measures):
        return {"measures": [asdict(measure) for measure in measures], "sound": False}

    shard = to_shard(tokens, visits, subjects, read_frame(part.ingested, "traits"), vocabulary)
    windows = plan_windows(shard, config.model.window)
    too_old = int((visits["age_years"] > config.validation.max_age).sum())
    measures += [
        *gate.check_tokens(tokens, len(vocabulary), folder),
        *gate.check_windows(shard, windows, len(vocabulary), folder),
        *shapes.window_rates(shard, windows),
        *leaks.audit_times(subjects, visits, tokens, labels),
        Measure("implausible_age", too_old, len(visits)),
        Measure("subjects_without_visit", len(subjects) - len(shard.split), len(subjects)),
    ]

    horizon = max(config.task.horizons_days)
    in_train = pl.Series(shard.split == SPLITS.index("train")).gather(visits["subject_index"])
    usage = leaks.code_usage(visits.with_columns(in_train=in_train), tokens, labels, horizon)
    events = read_frame(part.ingested, "events", "code", "value")
    landmarks = labels.select(
        pl.col("split").cast(pl.Enum(SPLITS)),
        "duration_days",
        "event",
        "age",
        leaks.is_case(horizon),
        is_first=pl.col("subject_index").is_first_distinct(),
        is_female=pl.col("sex") == "female",
    ).hstack(leaks.history_measures(visits, labels))
    odd = implausible_values(
        events.drop_nulls().with_columns(CODE_AS_TEXT), vocabulary.bins, config.validation
    )
    write_frame(usage, folder, "usage")
    write_frame(count_codes(events["code"]), folder, "codes")
    write_frame(odd.sort("code"), folder, "values")
    write_frame(landmarks, folder, "landmarks")
    return {
        "measures": [asdict(measure) for measure in measures],
        "sound": True,
        "histograms": shapes.histograms(shard, visits),
        "day_visits": int(visits["is_day_visit"].sum()),
    }


def unknown_codes(usage: pl.DataFrame, *, frozen: bool) -> Measure:
    """A vocabulary knows the rows that it was fitted on, so only the others count."""
    rows = pl.col("elsewhere") + pl.col("in_train") * frozen
    unknown, total = usage.select(u=rows.filter(pl.col("code_id") == UNK).sum(), t=rows.sum()).row(
        0
    )
    return Measure("unknown_codes", unknown, total, "" if frozen else "Outside the train split.")


def gate_job(part: Partition, vocabulary: Entry, config: Config, partition: int) -> Job:
    inputs = {
        "stage version": VERSION,
        "tokens": [part.tokens.digest(), frames_digest(part.ingested, "visits", "events")],
        "vocabulary": vocabulary.digest(),
        "labels": [part.labels.digest(), config.task.horizons_days],
        "window": to_tree(config.model.window),
        "limits": [config.validation.max_age, to_tree(config.validation.value_ranges)],
    }
    return Job("gate", f"{partition:03d}", inputs, partial(_gate, part, vocabulary, config))
