"""A finished run, as `ehrpipe.open_run` gives it."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.errors import UsageError
from ehrpipe.facts import Metrics
from ehrpipe.registry import history
from ehrpipe.results.wording import ENDINGS
from ehrpipe.store import records
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.training_data import training_data

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.results.linear_model import FeatureMatrix, LinearModel
    from ehrpipe.results.stored_run import StoredRun
    from ehrpipe.results.subject import Subject
    from ehrpipe.tensors.batch import KeyedBatch

_LACKS = {
    "tokens": "no tokens: its tables could not be read",
    "labels": "no labels: its tables could not be read",
    "shards": "no shards. They are written by `ehrpipe prepare`, if validation passes",
    "predict": "no predictions. Run `ehrpipe train`",
}


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics = field(repr=False)  # as a summary's
    report: str = field(repr=False)  # a whole HTML page


def find_run(
    out: Folder, run_id: str | None, task: str | None, wanted: Callable[[Record], bool]
) -> Record | None:
    """The one that is named, or else the task's latest of those that are wanted."""
    if not run_id:
        return history.run_to_read(out, task, wanted)
    record = records.named_record(out, run_id)
    history.refuse_other_task(task, record.config["task"], f"run {record.id}")
    return record


class Run:
    """A run in an output folder. Every file is checked against its digest when read.

    Where the latest run failed, `summary` describes the failure and the data members give the
    task's last data that passed, with a warning. A run that is named gives its own data.
    """

    def __init__(self, out: Path, run_id: str | None = None, task: str | None = None) -> None:
        self._out = Folder.open(out)
        record = find_run(self._out, run_id, task, lambda _: True)
        if record is None:
            raise UsageError(f"{out}: no run has finished here yet. Run the command again.")
        self._latest = record
        self._data = record if run_id else history.latest_sound(self._out, record.task) or record
        self.summary: dict[str, Any] = record.summary

    def __repr__(self) -> str:
        return f"<Run {self._latest.id} in {self._out.root}: {self.summary['status']}>"

    def _repr_html_(self) -> str:
        from ehrpipe.report.notebook import run_html

        return run_html(history.summary_of(self._latest))

    def _with(self, stage: str) -> Record:
        if self._data.command == "pretrain" and stage != "tokens":
            raise UsageError(
                f"Run {self._data.id} in {self._out.root} is a pretraining, which has no labels. "
                "Open a task's run, with `open_run(out, task=NAME)`."
            )
        if not self._data.has(stage):
            raise UsageError(f"Run {self._data.id} in {self._out.root} has {_LACKS[stage]}.")
        if self._data.id != self._latest.id:
            warnings.warn(
                f"Run {self._latest.id} {ENDINGS[self.summary['status']]}. "
                f"This data is from run {self._data.id}, "
                "the last that passed.",
                stacklevel=3,
            )
        elif stage == "predict" and not self._data.passed:
            warnings.warn(
                f"Run {self._data.id} {ENDINGS[self.summary['status']]}. "
                "These predictions are those of an earlier run's model.",
                stacklevel=3,
            )
        return self._data

    def _stored(self, record: Record) -> "StoredRun":
        from ehrpipe.results.stored_run import StoredRun  # `summary` needs no Polars

        return StoredRun(self._out, record)

    def tokens(self) -> "pl.DataFrame":
        """Uncapped, in sequence order. `code` is kept where `code_id` is that of [UNK]."""
        return self._stored(self._with("tokens")).tokens()

    def labels(self) -> "pl.DataFrame":
        """A row a landmark and outcome. `event` is 0 for censored, 1 occurred and 2 competing."""
        return self._stored(self._with("labels")).labels()

    def predictions(self) -> "pl.DataFrame":
        """The risk at each horizon, row for row with `labels`."""
        return self._stored(self._with("predict")).predictions()

    def coefficients(self) -> "LinearModel":
        """The linear model whole: its `terms`, and its `baseline` hazard."""
        from ehrpipe.results.linear_model import coefficients

        return coefficients(self._stored(self._with("predict")))

    def features(self) -> "FeatureMatrix":
        """What the linear and boosted families read: a sparse row for each landmark."""
        from ehrpipe.results.linear_model import features

        return features(self._stored(self._with("shards")))

    def evaluate(self, frame: Any, *, name: str = "outside risks") -> "Evaluation":
        """Judges risks that are laid out like `predictions`, beside the run's own model."""
        from ehrpipe.report.page import render_report
        from ehrpipe.results.outside import evaluate_outside

        summary = evaluate_outside(self._stored(self._with("shards")), frame, name)
        return Evaluation(summary.metrics, render_report(summary))

    def subject(self, subject_id: str | int) -> "Subject":
        """One subject's record and risks. The ID is spelled as in the source."""
        from ehrpipe.results.subject import Subject

        return Subject(self._stored(self._with("tokens")), str(subject_id))

    def batches(
        self, split: str, *, batch_size: int | None = None, shuffle: bool = False, seed: int = 0
    ) -> Iterable["KeyedBatch"]:
        """Right-padded windows. Without `batch_size`, a batch holds windows of like length."""
        from ehrpipe.tensors.loader import batches

        record = self._with("shards")
        prepared = training_data(self._out, record).prepared
        rule = history.config_of(record).network.token_window
        return batches(prepared, split, rule, batch_size=batch_size, shuffle=shuffle, seed=seed)
