"""tokens: one partition's events as token rows, in sequence order."""

from dataclasses import dataclass
from pathlib import Path

from ehrpipe.cohort.records import record_tokens
from ehrpipe.engine.stage import stage
from ehrpipe.stages.labels import Splits, partition_tables
from ehrpipe.stages.vocabulary import VocabularyFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import RECORD_VISITS, read_frame, write_frame
from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenFacts:
    tokens: int


@stage(version=2)
def tokens(
    folder: Path,
    records: Entry[None],
    vocabulary: Entry[VocabularyFacts],
    splits: Splits,
    landmarks: Entry[None] | None,
) -> TokenFacts:
    """`landmarks` are given where they are no visits' ends. Each then gets a record of its own."""
    known = Vocabulary.load(vocabulary.folder)
    if landmarks:
        times = read_frame(landmarks, "labels")
        visits, rows = record_tokens(partition_tables(records), times, known)
        write_frame(visits, folder, RECORD_VISITS)
    else:
        rows = token_rows(read_frame(records, "visits"), read_frame(records, "events"), known)
    write_frame(rows, folder, "tokens")
    write_frame(splits.subjects(records), folder, "subjects")
    return TokenFacts(len(rows))
