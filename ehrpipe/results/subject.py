"""One subject's record, risks and their explanation, as `run.subject` gives them."""

from datetime import date, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.cohort.latest_results import explanations
from ehrpipe.durations import in_words
from ehrpipe.engine.request import last_instant, length_in_days
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.model.stored_files import PRETRAINED
from ehrpipe.results.stored_run import StoredRun
from ehrpipe.sources.buckets import partition_of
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

    def __init__(self, run: StoredRun, subject_id: str) -> None:
        self._run, self._subject_id = run, subject_id
        self._partition = run.partitions[partition_of(subject_id, len(run.partitions))]
        self._is_subject = pl.col("subject_id") == subject_id
        if self._rows("tokens", "subjects").is_empty():
            raise UsageError(
                f"No subject of run {run.record.id} has this ID. Spell it as the source does, with "
                "any leading zeros. `ehrpipe inspect` also shows a subject who was set aside."
            )

    def __repr__(self) -> str:
        return f"<Subject of run {self._run.record.id}>"

    def _repr_html_(self) -> str:
        from ehrpipe.report.notebook import subject_html

        return subject_html(self.timeline(), self._risks_over_time())

    def _risks_over_time(self) -> dict[str, pl.DataFrame]:
        """By title: each outcome's risk at its longest horizon, at every landmark."""
        if not (self._run.record.has("shards") and self._run.model):
            return {}
        scorer, found = self._scorer, {}
        rows = self._rows("labels", "labels")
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
        visits = self._partition.frame("ingest", "visits").with_row_index("visit_index")
        own = visits.filter(self._is_subject).select("visit_index", "visit_id")
        events = self._partition.frame("ingest", "events").join(
            own, "visit_index", maintain_order="left"
        )
        parts = [pl.DataFrame(schema=_TIMELINE), events.rename({"known_at": "time"})]
        parts += [self._rows("ingest", name) for name in ("traits", "withheld")]
        rows = pl.concat(
            (
                part.select(pl.col(n).cast(kind) for n, kind in _TIMELINE.items() if n in part)
                for part in parts
            ),
            how="diagonal",
        )
        described = rows.with_columns(
            pl.col("is_input").fill_null(True), self._run.description_of_code()
        )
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
        records = self._partition.records(pl.Series([self._subject_id]))
        [rows] = explanations(self._scorer, self._shard, records, [visit_index], number)
        return rows.head(top).with_columns(self._run.description_of_code())

    def outlook(
        self, days: float | str = 365, at: Instant = None, prefix: str | None = None, top: int = 10
    ) -> pl.DataFrame:
        """The likeliest codes that the subject has not had, from the last step that ends by `at`.

        They start with `prefix`: by default `DX//`, or anything where no code starts so.
        """
        from ehrpipe.model.pretrained.outlook import first_code_risks

        folder = self._pretrained()
        steps = self._partition.steps().with_row_index()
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
        return rows.head(top).select(
            "code", self._run.description_of_code(), "risk", prediction_time=end
        )

    def _pretrained(self) -> Path:
        """The folder of the network that the run's model started from, or of the run's own."""
        model = self._run.model
        if model and (model.folder / PRETRAINED).is_file():
            return model.folder
        if (own := self._run.verified("pretrain")) and PRETRAINED in own.files:
            return own.folder
        raise UsageError(
            f"Run {self._run.record.id} has no pretrained network. Run `ehrpipe pretrain`, and "
            "open that run."
        )

    def _rows(self, stage: str, name: str) -> pl.DataFrame:
        return self._partition.frame(stage, name).filter(self._is_subject)

    @property
    def _scorer(self) -> Scorer:
        if self._run.model is None:
            raise UsageError(f"Run {self._run.record.id} has no model. Run `ehrpipe train`.")
        return self._run.model

    @cached_property
    def _shard(self) -> Shard:
        return open_shard(self._partition.entry("shards").verified())

    def _outcome(self, name: str | None) -> int:
        names = self._scorer.outcomes
        if name is not None and name not in names:
            raise UsageError(f'outcome: there is no "{name}". Choose from {", ".join(names)}.')
        return 0 if name is None else names.index(name)

    def _landmark(self, at: Instant, outcome: int) -> pl.DataFrame:
        rows = self._rows("labels", "labels").filter(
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
