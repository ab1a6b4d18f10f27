"""tokens: one partition's events as token rows, in sequence order."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.cohort.landmark_records import record_tokens
from ehrpipe.engine.stage import stage
from ehrpipe.stages.labels import Splits, partition_tables
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import RECORD_VISITS, read_frame, write_frame
from ehrpipe.tables.tokens import token_rows
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class TokenFacts:
    tokens: int


@stage(version=4)
def tokens(
    folder: Path,
    records: Entry[None],
    vocabulary: Entry[Any],
    splits: Splits,
    landmarks: Entry[None] | None,
    shortlisted: Entry[None] | None = None,
) -> TokenFacts:
    """`landmarks` are given where they are no visits' ends. Each then gets a record of its own.

    With the labels of a worklist as `shortlisted`, other subjects' events are left out.
    """
    known = Vocabulary.load(vocabulary.folder)
    if landmarks:
        times = read_frame(landmarks, "labels")
        visits, rows = record_tokens(partition_tables(records), times, known)
        write_frame(visits, folder, RECORD_VISITS)
    else:
        visits, events = read_frame(records, "visits"), read_frame(records, "events")
        if shortlisted:
            listed = read_frame(shortlisted, "labels")["subject_id"].implode()
            events = events.filter(visits["subject_id"].is_in(listed).gather(events["visit_index"]))
        rows = token_rows(visits, events, known)
    write_frame(rows, folder, "tokens")
    write_frame(splits.subjects(records), folder, "subjects")
    return TokenFacts(len(rows))
