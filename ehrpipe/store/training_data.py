"""The shards, labels and vocabulary that a prepared run hands to training. It needs no Polars."""

from dataclasses import dataclass
from typing import Any

from ehrpipe.config.convert import from_tree
from ehrpipe.config.task import Task
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import Prepared


@dataclass(frozen=True)
class TrainingData:
    shards: tuple[Entry[Any], ...]
    labels: tuple[Entry[Any], ...]
    vocabulary: Entry[Any]
    task: Task

    @property
    def prepared(self) -> Prepared:
        return Prepared(
            shards=tuple(entry.folder for entry in self.shards),
            labels=tuple(entry.file("labels.parquet") for entry in self.labels),
            vocabulary=self.vocabulary.folder,
            task=self.task.name,
            horizons_days=self.task.all_horizons,
            outcomes=self.task.outcome_names,
            outcome_causes=self.task.outcome_causes,
            cause_names=self.task.cause_names,
            outcome_horizons=self.task.outcome_horizons,
        )


def training_data(out: Folder, record: Record) -> TrainingData:
    """Every file is hashed first, so that a damaged shard never reaches a model."""
    data = TrainingData(
        tuple(record.entries(out, "shards")),
        tuple(entry.only("labels.parquet") for entry in record.entries(out, "labels")),
        record.entry(out, "vocabulary"),
        from_tree(Task, record.config["task"], lambda _: f"run {record.id}"),
    )
    for entry in (*data.shards, *data.labels, data.vocabulary):
        entry.verified()
    return data
