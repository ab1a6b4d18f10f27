"""One subject's record, risks and their explanation, as `run.subject` gives them."""

from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.latest_results import Records, explanations
from ehrpipe.durations import in_words
from ehrpipe.engine.request import last_instant, length_in_days
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import PRETRAINED
from ehrpipe.registry import history
from ehrpipe.results.tables import (
    description_of_code,
    input_visits,
    partition_entry,
    partition_frame,
)
from ehrpipe.sources.buckets import partition_of
from ehrpipe.store.entries import Entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.labels import NOT_AT_RISK, outcome_columns
from ehrpipe.tensors.shards import Shard, open_shard
from ehrpipe.tensors.vocabulary import Vocabulary

_DIAGNOSIS = "DX//"  # as the presets spell them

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
        [rows] = explanations(self._scorer, self._shard, records, [visit_index], number)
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
