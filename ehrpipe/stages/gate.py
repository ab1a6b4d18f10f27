"""gate: one partition's contracts, tensor invariants and leak audit."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.labelling import LabelFacts
from ehrpipe.config.settings import Range
from ehrpipe.config.task import Task
from ehrpipe.engine.stage import stage
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import RECORD_VISITS, read_all_frames, write_frame
from ehrpipe.tables.code_enums import count_codes
from ehrpipe.tables.fit_vocabulary import VocabularyFacts
from ehrpipe.tables.tokens import TokenFacts, to_shard
from ehrpipe.tensors.shards import SPLITS, Shard
from ehrpipe.tensors.vocabulary import UNK, Vocabulary
from ehrpipe.tensors.windows import WindowRule, plan_windows
from ehrpipe.validation import leaks, like_training, shapes, tensor_checks
from ehrpipe.validation.checks import Measure
from ehrpipe.validation.contracts import check_contracts, shard_frames, validated
from ehrpipe.validation.delivery import implausible_values
from ehrpipe.validation.trait_leaks import trait_usage


@dataclass(frozen=True)
class Partition:
    records: Entry[None]  # what `ingest` kept
    tokens: Entry[TokenFacts]
    labels: Entry[LabelFacts]


@dataclass(frozen=True)
class Limits:
    max_age: int
    value_ranges: dict[str, Range]
    cut: datetime | None  # from which nothing may be learnt


@dataclass(frozen=True)
class GateFacts:
    measures: list[dict[str, Any]]
    sound: bool  # the frames keep their contracts, so the rest could be measured
    histograms: dict[str, Any] = field(default_factory=dict)
    day_visits: int = 0


@stage(version=10)
def gate(
    folder: Path,
    rows: Partition,
    vocabulary: Entry[VocabularyFacts],
    task: Task,
    window: WindowRule,
    limits: Limits,
) -> GateFacts:
    known = Vocabulary.load(vocabulary.folder)
    frames = read_all_frames(rows.tokens)
    tokens = frames["tokens"]
    with ThreadPoolExecutor(2) as threads:  # Great Expectations may be in another process
        # It is the slowest part, so it starts first. Its answer counts only for sound frames.
        of_tokens = threads.submit(tensor_checks.check_tokens, tokens, len(known), folder)
        ingested = read_all_frames(rows.records)
        ingested["ingested_subjects"] = ingested.pop("subjects")  # `tokens` adds their split
        frames = ingested | frames | read_all_frames(rows.labels)
        measures = check_contracts(frames)
        if any(measure.failed for measure in measures):
            return GateFacts([asdict(measure) for measure in measures], sound=False)

        subjects, timeline, labels = frames["subjects"], frames["visits"], frames["labels"]
        visits = frames.setdefault(RECORD_VISITS, timeline)
        shard = to_shard(tokens, visits, subjects, frames["traits"], known)
        windows = plan_windows(shard, window)
        of_slots = threads.submit(tensor_checks.check_slots, shard, windows, len(known), folder)
        measures += check_contracts(shard_frames(shard, known))
        too_old = int((visits["age_years"] > limits.max_age).sum())
        audits = [
            *shapes.window_rates(shard, windows),
            *leaks.audit_times(subjects, visits, tokens, labels),
            *leaks.audit_splits(subjects, labels, limits.cut),
            Measure("implausible_age", too_old, len(visits)),
        ]
        for name, frame in _counts(frames, shard, known, max(task.horizons_days), limits).items():
            write_frame(validated(name, frame), folder, name)
        for name, columns in of_slots.result().other_rows.items():  # for the stage `windows`
            write_frame(validated(name, pl.DataFrame(columns)), folder, name)
    measures += [*of_tokens.result(), *of_slots.result().measures, *audits]
    if task.landmarks.kind != "table":  # a listed subject is scored from age, sex and traits alone
        seen = pl.concat([timeline["subject_id"], visits["subject_id"]]).n_unique()
        measures.append(Measure("subjects_without_visit", len(subjects) - seen, len(subjects)))
    return GateFacts(
        [asdict(measure) for measure in measures],
        sound=True,
        histograms=shapes.histograms(shard, timeline),
        day_visits=int(timeline["is_day_visit"].sum()),
    )


def _counts(
    frames: dict[str, pl.DataFrame], shard: Shard, known: Vocabulary, horizon: int, limits: Limits
) -> dict[str, pl.DataFrame]:
    """What `profile` adds up over the partitions."""
    visits, tokens, labels = frames[RECORD_VISITS], frames["tokens"], frames["labels"]
    in_train = pl.Series(shard.split == SPLITS.index("train")).gather(visits["subject_index"])
    # With a split by date, a training subject's later visits are held out like any others.
    is_learnt = in_train & (visits["end"] < (limits.cut or datetime.max))
    owners = visits["subject_id"].rle_id().gather(tokens["visit_index"])
    owned = tokens.with_columns(subject_index=owners)  # a subject may have several records
    events = frames["events"].select("code", "value")
    # The first unit's edges say nothing of a second unit's values.
    bins = {
        code: edges for code, edges in known.bins.items() if code not in (known.other_units or ())
    }
    landmarks = labels.select(
        pl.col("split").cast(pl.Enum(SPLITS)),
        r"^(duration_days|event)(_\d+)?$",
        "age",
        subject=pl.col("subject_id").rle_id(),
        is_female=pl.col("sex") == "female",
    )
    return {
        "usage": leaks.code_usage(visits.with_columns(in_train=is_learnt), tokens, labels, horizon),
        "codes": count_codes(events["code"]),
        "values": implausible_values(events, bins, limits.value_ranges),
        "landmarks": landmarks.hstack(leaks.history_measures(visits, labels)),
        "trait_usage": trait_usage(shard, labels, horizon),
        "block_counts": like_training.count_tables(owned, frames["traits"], in_train, known),
        "tails": like_training.count_tails(owned, frames["traits"], known),
    }


def unknown_codes(usage: pl.DataFrame, rare_share: float, *, frozen: bool) -> Measure:
    """Those beyond the share that was too rare in `train`, whose own rows do not count."""
    rows = pl.col("elsewhere") + pl.col("in_train") * frozen
    unknown, total = usage.select(u=rows.filter(pl.col("code_id") == UNK).sum(), t=rows.sum()).row(
        0
    )
    detail = "" if frozen else "Outside the train split. "
    detail += f"Beyond the {rare_share:.0%} that too few subjects have." if rare_share else ""
    return Measure(
        "unknown_codes", max(unknown - round(rare_share * total), 0), total, detail.strip()
    )
