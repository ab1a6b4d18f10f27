"""tokens: one partition's events as token rows, in sequence order."""

from dataclasses import dataclass
from pathlib import Path

from ehrpipe.engine.stage import stage
from ehrpipe.stages.vocabulary import Splits, VocabularyFacts
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame, write_frame
from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenFacts:
    tokens: int


@stage(version=1)
def tokens(
    folder: Path, records: Entry[None], vocabulary: Entry[VocabularyFacts], splits: Splits
) -> TokenFacts:
    events = read_frame(records, "events")
    rows = token_rows(read_frame(records, "visits"), events, Vocabulary.load(vocabulary.folder))
    write_frame(rows, folder, "tokens")
    write_frame(splits.subjects(records), folder, "subjects")
    return TokenFacts(len(rows))
