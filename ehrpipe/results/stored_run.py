"""What a run has stored, read and checked against its digests. It holds patient data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.cohort.latest_results import BIN, Records
from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.config.settings import Config
from ehrpipe.evaluation.censoring import Flags, Floats
from ehrpipe.evaluation.label_arrays import Landmarks, predicted_risks, read_landmarks
from ehrpipe.indices import run_offsets, spans
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.results.summary import Summary
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.stage_frames import CODE_AS_TEXT, verified_frame, visits_of_tokens
from ehrpipe.store.training_data import TrainingData, training_data
from ehrpipe.store.upgrade.old_frames import with_outcome
from ehrpipe.tensors.shards import visits_read
from ehrpipe.tensors.vocabulary import Vocabulary


@dataclass(frozen=True)
class Partition:
    """The part of a run's tables that holds some of its subjects."""

    run: "StoredRun"
    index: int

    def entry(self, stage: str) -> Entry[Any]:
        return self.run.entry(f"{stage}/{self.index:03d}")

    def frame(self, stage: str, name: str) -> pl.DataFrame:
        return verified_frame(self.entry(stage), name).with_columns(CODE_AS_TEXT)

    def steps(self) -> pl.DataFrame:
        """The visits or steps that the `visit_index` of its tokens points into."""
        return verified_frame(*visits_of_tokens(self.entry("ingest"), self.entry("tokens")))

    def records(self, subject_ids: pl.Series) -> Records:
        return Records.read(self.entry("ingest"), self.entry("tokens"), subject_ids)

    def tokens(self) -> pl.DataFrame:
        """Steps on a grid are listed once. Other landmarks inside stays each get all that they
        read, so that no row shows what came after its `prediction_time`."""
        rows, visits, config = self.frame("tokens", "tokens"), self.steps(), self.run.config
        if config.task.landmarks.kind != "visit_end" and not config.step_days:
            rows = _as_read(rows, visits, self.frame("labels", "labels"))
        owners = visits.select("subject_id", "is_day_visit", "^(is_partial)$", visit_end="end")
        return rows.hstack(owners[rows["visit_index"]]).select(
            "subject_id",
            "visit_id",
            pl.col("age").cast(pl.Int32),
            "code",
            "code_id",
            "known_at",
            "visit_end",
            "is_day_visit",
            "prediction_time" if "prediction_time" in rows.columns else "^is_partial$",
            self.run.description_of_code(),
        )


@dataclass(frozen=True)
class StoredRun:
    out: Folder
    record: Record

    @cached_property
    def config(self) -> Config:
        return history.config_of(self.record)

    @cached_property
    def summary(self) -> Summary:
        return history.summary_of(self.record)

    def entry(self, label: str) -> Entry[Any]:
        return self.record.entry(self.out, label)

    def verified(self, label: str) -> Entry[Any] | None:
        """None if the run has no such entry."""
        if entry := self.entry(label) if label in self.record.outputs else None:
            entry.verified()
        return entry

    @cached_property
    def partitions(self) -> list[Partition]:
        return [Partition(self, index) for index in range(len(self.record.of("tokens")))]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.entry("vocabulary").verified())

    @cached_property
    def model(self) -> Scorer | None:
        """The one that gave the run's risks: its own, or the one that it evaluated."""
        entry = history.scoring_model(self.out, self.record)
        return Scorer(entry.verified(), "cpu") if entry else None

    @cached_property
    def descriptions(self) -> pl.DataFrame:
        if self.record.has("describe"):
            return verified_frame(self.entry("describe"), "descriptions")
        texts = (
            self.model.descriptions if self.record.has(history.KEPT_MODEL) and self.model else {}
        )
        schema = {"code": pl.String, "description": pl.String}
        return pl.DataFrame(list(texts.items()), schema, orient="row")

    def description_of_code(self) -> pl.Expr:
        """A code with a bin has the description of the plain code."""
        described, code = self.descriptions, pl.col("code")
        found = (
            spelled.replace_strict(described["code"], described["description"], default=None)
            for spelled in (code, code.str.replace(BIN, ""))
        )
        return pl.coalesce(*found).cast(pl.String).alias("description")

    def tokens(self) -> pl.DataFrame:
        return _by_subject([partition.tokens() for partition in self.partitions])

    def label_entries(self) -> list[Entry[Any]]:
        """An evaluation leaves out the landmarks that its model learnt from."""
        return self.record.entries(self.out, "unseen" if self.record.has("unseen") else "labels")

    def labels(self) -> pl.DataFrame:
        rows = _by_subject([verified_frame(entry, "labels") for entry in self.label_entries()])
        rows = per_outcome(rows.lazy(), self.config.task.outcome_names).collect()
        return rows.select(
            *("subject_id", "prediction_time", "duration_days", "event", "split", "visit_id"),
            *("outcome", "source_visit_id"),
            pl.col(f"^{ATTRIBUTE}.*$").name.map(lambda name: name.removeprefix(ATTRIBUTE)),
        )

    def predictions(self) -> pl.DataFrame:
        rows = _by_subject([verified_frame(self.entry("predict"), "predictions")])
        return with_outcome(rows, self.record.task)

    # The same as arrays, in the order of the label files

    @cached_property
    def data(self) -> TrainingData:
        labels = tuple(self.label_entries())
        for entry in labels:
            entry.verified()
        return replace(training_data(self.out, self.record), labels=labels)

    @cached_property
    def landmarks(self) -> Landmarks:
        return read_landmarks(self.data.prepared)

    def is_judged(self) -> Flags:
        """With folds, every landmark was held out once."""
        return self.landmarks.in_split("held_out") | bool(self.config.splits.folds)

    def risks(self) -> Floats:
        (entry := self.entry("predict")).verified()
        return predicted_risks(entry, self.data.prepared, self.landmarks)


def _as_read(tokens: pl.DataFrame, visits: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    own = labels["visit_index"].to_numpy()
    is_partial = visits.get_column("is_partial", default=pl.repeat(False, len(visits), eager=True))
    first = own - visits["visit_id"].to_numpy()[own]
    read, counts = visits_read(first, own, is_partial.to_numpy())
    offsets = run_offsets(tokens["visit_index"].to_numpy())
    sizes = np.diff(offsets)[read]
    return tokens[spans(offsets[read], sizes)].with_columns(
        labels["prediction_time"].gather(np.repeat(np.arange(len(own)), counts).repeat(sizes)),
        visit_id=pl.Series(spans(np.zeros_like(counts), counts).repeat(sizes), dtype=pl.Int32),
    )


def _by_subject(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """In an order that partitions do not affect."""
    return pl.concat(frames).sort("subject_id", maintain_order=True)
