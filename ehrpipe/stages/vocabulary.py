"""vocabulary: the codes and value bins, fitted on `train` alone or taken from another run."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from ehrpipe.cohort.landmark_records import rows_learnt_from
from ehrpipe.config.settings import VocabularySettings
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.stages.labels import Splits, partition_tables
from ehrpipe.store.entries import Entry
from ehrpipe.store.frames import read_frame
from ehrpipe.tables.vocabulary import TrainRows, fit_vocabulary
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS, Vocabulary
from ehrpipe.threads import one_ahead


@dataclass(frozen=True)
class VocabularyFacts:
    size: int
    digest: str


def _saved(vocabulary: Vocabulary, folder: Path) -> VocabularyFacts:
    vocabulary.save(folder)
    return VocabularyFacts(len(vocabulary), vocabulary.digest)


def _events(records: Entry[None]) -> pl.DataFrame:
    """Their times only say which of a code's values counts, so with no values they stay packed."""
    events = read_frame(records, "events", without=["known_at"])
    if events["value"].count():
        return events.hstack(read_frame(records, "events", "known_at"))
    return events.with_columns(known_at=pl.lit(None, pl.Datetime("us")))


def _has_any(records: Entry[None], *columns: str) -> bool:
    frames = (read_frame(records, name, *columns) for name in ("events", "traits"))
    return any(column.count() for frame in frames for column in frame)


def _attainable(settings: VocabularySettings, splits: Iterable[pl.DataFrame]) -> VocabularySettings:
    """A handful of subjects would keep no code, and their model is unfit to share anyway."""
    subjects = sum(rows.filter(split="train")["subject_id"].n_unique() for rows in splits)
    return settings if subjects >= MIN_SUBJECTS else replace(settings, min_subjects=1)


@stage(version=3, name="vocabulary")
def fit(
    folder: Path,
    records: Sequence[Entry[None]],
    settings: VocabularySettings,
    splits: Splits,
) -> VocabularyFacts:
    def train_rows(entries: Sequence[Entry[None]]) -> Iterator[TrainRows]:
        for entry in entries:
            train = splits.subjects(entry).filter(pl.col("split") == "train")["subject_id"]
            visits, traits = read_frame(entry, "visits"), read_frame(entry, "traits")
            in_train = visits["subject_id"].is_in(train.implode())
            yield TrainRows.of(visits, _events(entry), traits, in_train)

    settings = _attainable(settings, map(splits.subjects, records))
    with_units = [entry for entry in records if _has_any(entry, "unit")]
    with_results = [entry for entry in records if _has_any(entry, "value", "value_text")]
    units, values, codes = (one_ahead(train_rows(e)) for e in (with_units, with_results, records))
    return _saved(fit_vocabulary(units, values, codes, settings), folder)


@stage(version=3, name="vocabulary")
def fit_to_landmarks(
    folder: Path,
    records: Sequence[Entry[None]],
    settings: VocabularySettings,
    labels: Sequence[Entry[None]],
    at_visit_ends: bool,
) -> VocabularyFacts:
    """Where `train` is not whole subjects at their visits' ends, only what its landmarks know."""

    def train_rows() -> Iterator[TrainRows]:
        for entry, labelled in zip(records, labels, strict=True):
            landmarks, traits = read_frame(labelled, "labels"), read_frame(entry, "traits")
            tables = partition_tables(entry)
            yield rows_learnt_from(tables, landmarks, traits, at_visit_ends=at_visit_ends)

    splits = (read_frame(entry, "labels", "subject_id", "split") for entry in labels)
    settings = _attainable(settings, splits)
    return _saved(fit_vocabulary(train_rows(), train_rows(), train_rows(), settings), folder)


@stage(version=1, name="vocabulary")
def reuse(folder: Path, frozen_vocabulary: Digested[Vocabulary]) -> VocabularyFacts:
    return _saved(frozen_vocabulary.value, folder)
