"""shards: one partition's token rows as the arrays that a model reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.engine.stage import stage
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame, visits_of_tokens
from ehrpipe.tables.tokens import NOT_IN_SHARDS, to_shard
from ehrpipe.tensors.shards import Shard, write_shard
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class ShardFacts:
    subjects: int
    visits: int
    tokens: int


def shard_of(records: Entry[Any], tokens: Entry[Any], vocabulary: Entry[Any]) -> Shard:
    rows = read_frame(tokens, "tokens", without=NOT_IN_SHARDS)
    subjects = read_frame(tokens, "subjects")
    fitted = Vocabulary.load(vocabulary.folder)
    # A format 1 folder, which `inspect` may be reading, has no traits.
    traits = pl.DataFrame() if fitted.bins_only else read_frame(records, "traits")
    visits = read_frame(*visits_of_tokens(records, tokens))
    return to_shard(rows, visits, subjects, traits, fitted)


@stage(version=2)
def shards(
    folder: Path, records: Entry[None], tokens: Entry[Any], vocabulary: Entry[Any]
) -> ShardFacts:
    shard = shard_of(records, tokens, vocabulary)
    write_shard(shard, folder)
    return ShardFacts(len(shard.split), len(shard.gap_days), len(shard.codes))
