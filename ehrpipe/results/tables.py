"""A run's stored tables as users see them: whole, or for one subject. They hold patient data."""

from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.labelling import per_outcome
from ehrpipe.cohort.latest_results import BIN, Records, explanation
from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.durations import in_words
from ehrpipe.engine.request import last_instant, length_in_days
from ehrpipe.errors import UsageError
from ehrpipe.indices import run_offsets, spans
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import PRETRAINED
from ehrpipe.registry import history
from ehrpipe.sources.buckets import partition_of
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.stage_frames import CODE_AS_TEXT, verified_frame, visits_of_tokens
from ehrpipe.store.upgrade.old_frames import with_outcome
from ehrpipe.tensors.labels import NOT_AT_RISK, outcome_columns
from ehrpipe.tensors.shards import Shard, open_shard, visits_read
from ehrpipe.tensors.vocabulary import Vocabulary

_DIAGNOSIS = "DX//"  # as the presets spell them


def partition_entry(out: Folder, record: Record, stage: str, index: int) -> Entry[Any]:
    return record.entry(out, f"{stage}/{index:03d}")


def partition_frame(out: Folder, record: Record, stage: str, name: str, index: int) -> pl.DataFrame:
    rows = verified_frame(partition_entry(out, record, stage, index), name)
    return rows.with_columns(CODE_AS_TEXT)


def input_visits(out: Folder, record: Record, index: int) -> pl.DataFrame:
    """The visits that the `visit_index` of a partition's tokens points into."""
    entries = (partition_entry(out, record, stage, index) for stage in ("ingest", "tokens"))
    return verified_frame(*visits_of_tokens(*entries))


def descriptions(out: Folder, record: Record) -> pl.DataFrame:
    if record.has("describe"):
        return verified_frame(record.entry(out, "describe"), "descriptions")
    texts = {}
    if record.has(history.KEPT_MODEL):
        kept = record.entry(out, history.KEPT_MODEL).verified()
        texts = Scorer(kept).descriptions
    schema = {"code": pl.String, "description": pl.String}
    return pl.DataFrame(list(texts.items()), schema, orient="row")


def description_of_code(out: Folder, record: Record) -> pl.Expr:
    """A code with a bin has the description of the plain code."""
    described, code = descriptions(out, record), pl.col("code")
    found = (
        spelled.replace_strict(described["code"], described["description"], default=None)
        for spelled in (code, code.str.replace(BIN, ""))
    )
    return pl.coalesce(*found).cast(pl.String).alias("description")


def partition_tokens(out: Folder, record: Record, index: int) -> pl.DataFrame:
    """Steps on a grid are listed once. Other landmarks inside stays each get all that they read,
    so that no row shows what came after its `prediction_time`."""
    rows = partition_frame(out, record, "tokens", "tokens", index)
    visits, config = input_visits(out, record, index), history.config_of(record)
    if config.task.landmarks.kind != "visit_end" and not config.step_days:
        rows = _as_read(rows, visits, partition_frame(out, record, "labels", "labels", index))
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
        description=description_of_code(out, record),
    )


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


def tokens(out: Folder, record: Record) -> pl.DataFrame:
    return _by_subject([partition_tokens(out, record, p) for p in range(len(record.of("tokens")))])


def label_entries(out: Folder, record: Record) -> Sequence[Entry[Any]]:
    return record.entries(out, "unseen" if record.has("unseen") else "labels")


def labels(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(entry, "labels") for entry in label_entries(out, record)])
    rows = per_outcome(rows.lazy(), history.config_of(record).task.outcome_names).collect()
    return rows.select(
        *("subject_id", "prediction_time", "duration_days", "event", "split", "visit_id"),
        *("outcome", "source_visit_id"),
        pl.col(f"^{ATTRIBUTE}.*$").name.map(lambda name: name.removeprefix(ATTRIBUTE)),
    )


def predictions(out: Folder, record: Record) -> pl.DataFrame:
    rows = _by_subject([verified_frame(record.entry(out, "predict"), "predictions")])
    return with_outcome(rows, record.task)


Instant = str | date | datetime | None

_TIMELINE: dict[str, Any] = {
    "time": pl.Datetime("us"),
    "visit_id": pl.Int32,
    "code": pl.String,
    "description": pl.String,
    "value": pl.Float32,
    "value_text": pl.String,
    "unit": pl.String,
    "is_input": pl.Boolean,
}


class Subject:
    """`at` picks the latest landmark up to that time, and `outcome` defaults to the first."""

    def __init__(self, out: Folder, record: Record, subject_id: str) -> None:
        self._out, self._record, self._subject_id = out, record, subject_id
        self._partition = partition_of(subject_id, len(record.of("tokens")))
        self._is_subject = pl.col("subject_id") == subject_id
        if self._frame("tokens", "subjects").filter(self._is_subject).is_empty():
            raise UsageError(
                f"No subject of run {record.id} has this ID. Spell it as the source does, with any "
                "leading zeros. `ehrpipe inspect` also shows a subject who was set aside."
            )

    def __repr__(self) -> str:
        return f"<Subject of run {self._record.id}>"

    def _repr_html_(self) -> str:
        from ehrpipe.report.notebook import subject_html

        return subject_html(self.timeline(), self._risks_over_time())

    def _risks_over_time(self) -> dict[str, pl.DataFrame]:
        """By title: each outcome's risk at its longest horizon, at every landmark."""
        if not (self._record.has("shards") and history.scoring_model(self._out, self._record)):
            return {}
        scorer, found = self._scorer, {}
        rows = self._frame("labels", "labels").filter(self._is_subject)
        risks = scorer.all_risks(self._shard, rows["visit_index"].to_numpy())
        for number, name in enumerate(scorer.outcomes):
            days = max(scorer.outcome_horizons[number])
            risk = pl.Series(risks[:, number, scorer.horizons_days.index(days)])
            at_risk = rows[outcome_columns(number)[1]] != NOT_AT_RISK
            own = rows.select("prediction_time", risk=risk).filter(at_risk)
            found[f"Risk of {name} within {in_words(days)}"] = own
        return found

    def timeline(self) -> pl.DataFrame:
        """Every event that was kept, by the time it became known. Traits have none, and lead."""
        visits = self._frame("ingest", "visits").with_row_index("visit_index")
        own = visits.filter(self._is_subject).select("visit_index", "visit_id")
        events = self._frame("ingest", "events").join(own, "visit_index", maintain_order="left")
        parts = [pl.DataFrame(schema=_TIMELINE), events.rename({"known_at": "time"})]
        for name in ("traits", "withheld"):
            parts.append(self._frame("ingest", name).filter(self._is_subject))
        rows = pl.concat(
            (
                part.select(pl.col(n).cast(kind) for n, kind in _TIMELINE.items() if n in part)
                for part in parts
            ),
            how="diagonal",
        )
        described = rows.with_columns(pl.col("is_input").fill_null(True), self._description())
        return described.sort("time", maintain_order=True)

    def survival_curve(self, at: Instant = None, outcome: str | None = None) -> pl.DataFrame:
        """The risk by each day that ends a time bin. `survival` is 1 less that risk."""
        number = self._outcome(outcome)
        landmark = self._landmark(at, number)
        risks = self._scorer.curves(self._shard, landmark["visit_index"].to_numpy())[0, number]
        curve = pl.DataFrame({"days": self._scorer.bin_edges_days, "risk": np.r_[0, risks]})
        return curve.with_columns(
            survival=1 - pl.col("risk"),
            prediction_time=landmark["prediction_time"].item(),
            outcome=pl.lit(self._scorer.outcomes[number]),
        )

    def explain(
        self, at: Instant = None, outcome: str | None = None, top: int = 10
    ) -> pl.DataFrame:
        """The tests, diagnoses and traits that move the risk at the longest horizon most.

        `risk_added` is the risk less that without any row of the code. It says nothing of cause
        and effect. The other columns give the code's latest result that was known by then.
        """
        number = self._outcome(outcome)
        visit_index = self._landmark(at, number)["visit_index"].item()
        entries = self._entry("ingest"), self._entry("tokens")
        records = Records.read(*entries, pl.Series([self._subject_id]))
        rows = explanation(self._scorer, self._shard, records, visit_index, number)
        return rows.head(top).with_columns(self._description())

    def outlook(
        self, days: float | str = 365, at: Instant = None, prefix: str | None = None, top: int = 10
    ) -> pl.DataFrame:
        """The likeliest codes that the subject has not had, from the last step that ends by `at`.

        They start with `prefix`: by default `DX//`, or anything where no code starts so.
        """
        from ehrpipe.model.pretrained.outlook import first_code_risks

        folder = self._pretrained()
        steps = input_visits(self._out, self._record, self._partition).with_row_index()
        steps = steps.filter(
            self._is_subject,
            ~pl.coalesce("^is_partial$", False),
            pl.col("end") <= last_instant(at, "at") if at else True,
        )
        if steps.is_empty():
            raise UsageError(f"No visit of this subject has ended{' by that time' if at else ''}.")
        index, end = steps.select("index", "end").row(-1)
        risks = first_code_risks(folder, self._shard, index, length_in_days(days, "days"))
        if prefix is None:
            has_diagnoses = any(c.startswith(_DIAGNOSIS) for c in Vocabulary.load(folder).codes)
            prefix = _DIAGNOSIS if has_diagnoses else ""
        rows = pl.DataFrame([*risks.items()], {"code": pl.String, "risk": pl.Float64}, orient="row")
        rows = rows.filter(pl.col("code").str.starts_with(prefix)).sort("risk", descending=True)
        return rows.head(top).select("code", self._description(), "risk", prediction_time=end)

    def _pretrained(self) -> Path:
        """The folder of the network that the run's model started from, or of the run's own."""
        entries = [history.scoring_model(self._out, self._record)]
        if self._record.has("pretrain"):
            entries.append(self._record.entry(self._out, "pretrain"))
        for entry in entries:
            if entry and PRETRAINED in entry.files:
                return entry.verified()
        raise UsageError(
            f"Run {self._record.id} has no pretrained network. Run `ehrpipe pretrain`, and open "
            "that run."
        )

    def _entry(self, stage: str) -> Entry[Any]:
        return partition_entry(self._out, self._record, stage, self._partition)

    def _frame(self, stage: str, name: str) -> pl.DataFrame:
        return partition_frame(self._out, self._record, stage, name, self._partition)

    def _description(self) -> pl.Expr:
        return description_of_code(self._out, self._record)

    @cached_property
    def _scorer(self) -> Scorer:
        model = history.scoring_model(self._out, self._record)
        if model is None:
            raise UsageError(f"Run {self._record.id} has no model. Run `ehrpipe train`.")
        return Scorer(model.verified(), "cpu")

    @cached_property
    def _shard(self) -> Shard:
        return open_shard(self._entry("shards").verified())

    def _outcome(self, name: str | None) -> int:
        names = self._scorer.outcomes
        if name is not None and name not in names:
            raise UsageError(f'outcome: there is no "{name}". Choose from {", ".join(names)}.')
        return 0 if name is None else names.index(name)

    def _landmark(self, at: Instant, outcome: int) -> pl.DataFrame:
        rows = self._frame("labels", "labels").filter(
            self._is_subject,
            pl.col(outcome_columns(outcome)[1]) != NOT_AT_RISK,
            pl.col("prediction_time") <= last_instant(at, "at") if at else True,
        )
        if rows.is_empty():
            by_then = " by that time" if at else ""
            raise UsageError(
                f"This subject has no landmark{by_then} that is at risk of the "
                "outcome. `run.labels()` lists the landmarks."
            )
        return rows.sort("prediction_time").tail(1)
