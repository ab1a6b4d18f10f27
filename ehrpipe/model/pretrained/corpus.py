"""What pretraining reads: the finished steps of `train` and `tuning`, each with its follow-up.

These shards hold no partial step, and their number and order follow from their own content. So
they are the same bytes for every task and whatever is held out, and one pretraining serves all.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ehrpipe.engine.stage import stage
from ehrpipe.indices import Indices, offsets_of, places_in_runs, run_offsets, spans
from ehrpipe.model.training_set import SHARD_TOKENS
from ehrpipe.store.entries import Entry
from ehrpipe.tensors.folds import subject_hashes
from ehrpipe.tensors.labels import Prepared, integers, read_labels
from ehrpipe.tensors.shards import (
    DEFAULTS,
    TOKEN_ARRAYS,
    TOP_AGE,
    Shard,
    join_shards,
    open_shard,
    subjects_of,
    take_records,
    take_visits,
    write_shard,
)
from ehrpipe.tensors.vocabulary import EMPTY, IN_PROGRESS

LABELS = "labels.parquet"
IDLE_SHARE = 0.3  # idle steps for each real one


def futures_file(partition: int) -> str:
    return f"{partition:03d}.parquet"


def as_prepared(corpus: Path, vocabulary: Path) -> Prepared:
    """Every step is a landmark, whose one outcome is death."""
    shards = tuple(sorted(path for path in corpus.iterdir() if path.is_dir()))
    labels = tuple(shard / LABELS for shard in shards)
    return Prepared(shards, labels, vocabulary, "pretraining", (), ("death",), (1,))


@dataclass(frozen=True, eq=False)
class Followed:
    shard: Shard
    duration_days: NDArray[np.float32]  # by step
    event: NDArray[np.int8]


def with_idle_steps(records: Followed, random: np.random.Generator) -> Followed:
    """Adds steps with no event on random days outside stays, so that a risk can be asked on any.

    The days are those of a Poisson process, and so say nothing of when the next visit comes.
    """
    shard, followed = records.shard, records.duration_days.astype(np.float64)
    gaps = shard.gap_days.astype(np.float64)
    next_start = np.append((gaps - shard.stay_days)[1:], np.nan)
    quiet = np.fmin(next_start, followed).clip(0)
    counts = random.poisson(quiet * IDLE_SHARE * len(quiet) / max(quiet.sum(), 1))
    after = np.repeat(np.arange(len(quiet)), counts)
    days = np.ceil(random.random(len(after)) * quiet[after])
    after, days = np.unique(np.stack([after, days])[:, days < quiet[after]], axis=1)
    after = after.astype(np.int64)

    def inserted(by_step: NDArray[Any], values: Any) -> NDArray[Any]:
        return np.insert(by_step, after + 1, values)

    since = inserted(np.zeros(len(gaps)), days)  # the last real step
    sizes = inserted(np.diff(shard.visit_offsets), 1)
    subjects = subjects_of(shard, np.arange(len(gaps)))
    subjects = inserted(subjects, subjects[after])
    age = shard.ages[shard.visit_offsets[after]] + np.round(days / 365.25)
    blank = DEFAULTS | {"codes": EMPTY, "ages": age.clip(max=TOP_AGE), "blocks": 0, "visit_ids": 0}
    tokens = {
        name: np.insert(getattr(shard, name), shard.visit_offsets[after + 1], blank[name], axis=0)
        for name in filter(shard.holds, TOKEN_ARRAYS)
    }
    tokens["visit_ids"] = np.repeat(places_in_runs(subjects), sizes).astype(np.int32)
    shard = replace(
        shard,
        **tokens,
        gap_days=(inserted(gaps, days) - np.roll(since, 1)).astype(np.float32),
        stay_days=inserted(shard.stay_days, 0),
        visit_kinds=inserted(shard.visit_kinds, IN_PROGRESS),
        is_partial=np.empty(0, bool),
        visit_offsets=offsets_of(sizes),
        subject_offsets=run_offsets(subjects),
    )
    duration_days = inserted(records.duration_days, followed[after] - days)
    return Followed(shard, duration_days, inserted(records.event, records.event[after]))


def _parts(
    shards: Sequence[Entry[Any]], futures: Entry[Any]
) -> Iterator[tuple[Shard, Indices, pa.Table]]:
    """By partition: its shard, the steps of it that are learnt from, and a row for each."""
    for number, entry in enumerate(shards):
        shard = open_shard(entry.folder)
        columns = ["subject_id", "visit_index", "duration_days", "event"]
        rows = read_labels(futures.file(futures_file(number)), columns)
        yield shard, np.flatnonzero(~shard.is_partial)[integers(rows, "visit_index")], rows


def _gathered(
    parts: Iterator[tuple[Shard, Indices, pa.Table]], number: int, count: int
) -> Followed:
    """A share of the subjects, by their hashes and in the order of those."""
    pieces, tables, hashes = [], [], []
    for shard, steps, rows in parts:
        subject = subject_hashes(rows["subject_id"])
        own = np.flatnonzero((subject >> 32) % count == number)
        offsets = run_offsets(subject[own])
        pieces.append(take_visits(shard, steps[own], np.diff(offsets)))
        tables.append(rows.take(own))
        hashes.append(subject[own][offsets[:-1]])
    joined, order = join_shards(pieces), np.argsort(np.concatenate(hashes), kind="stable")
    first, end = joined.subject_offsets[order], joined.subject_offsets[order + 1]
    rows = pa.concat_tables(tables).take(spans(first, end - first))
    shard = take_records(joined, first, end)
    # Whether an array is stored must not follow from subjects or steps that were left behind.
    unused: dict[str, Any] = {
        name: np.empty(0)
        for name, default in DEFAULTS.items()
        if np.array_equal(own := getattr(shard, name), np.full_like(own, default), equal_nan=True)
    }
    return Followed(
        replace(shard, **unused), rows["duration_days"].to_numpy(), rows["event"].to_numpy()
    )


@stage(version=1)
def corpus(
    folder: Path, shards: Sequence[Entry[Any]], futures: Entry[Any], idle_steps: bool
) -> None:
    tokens = sum(
        np.diff(shard.visit_offsets)[steps].sum() for shard, steps, _ in _parts(shards, futures)
    )
    count = int(tokens) // SHARD_TOKENS + 1
    for number in range(count):
        records = _gathered(_parts(shards, futures), number, count)
        if idle_steps:
            records = with_idle_steps(records, np.random.default_rng(number))
        write_shard(records.shard, folder / f"{number:04d}")
        columns = {
            "visit_index": np.arange(len(records.event)),
            "duration_days": records.duration_days,
            "event": records.event,
        }
        pq.write_table(pa.table(columns), folder / f"{number:04d}" / LABELS)
