"""Anyone's risks for a run's landmarks, judged as the run's own model is and beside it."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ehrpipe.durations import risk_column
from ehrpipe.errors import UsageError
from ehrpipe.evaluation.censoring import Flags, Floats
from ehrpipe.evaluation.horizons import Rival
from ehrpipe.model.families import PRIOR_USE_FIT
from ehrpipe.results.held_out import Trial, judge
from ehrpipe.results.stored_run import StoredRun
from ehrpipe.results.summary import Summary
from ehrpipe.tensors.labels import NOT_AT_RISK, Prepared, read_labels

_KEYS: dict[str, Any] = {
    "subject_id": pl.String,
    "prediction_time": pl.Datetime("us"),
    "outcome": pl.String,
}


def _typed(frame: Any, prepared: Prepared) -> pl.DataFrame:
    if type(frame).__module__.startswith("pandas"):
        frame = pl.from_pandas(frame)
    if not isinstance(frame, pl.DataFrame):
        raise UsageError("frame: give a Polars or pandas frame, laid out like `run.predictions()`.")
    if len(prepared.outcomes) == 1 and "outcome" not in frame.columns:
        frame = frame.with_columns(outcome=pl.lit(prepared.outcomes[0]))
    kinds = _KEYS | dict.fromkeys(map(risk_column, prepared.horizons_days), pl.Float64)
    columns = []
    for name, kind in kinds.items():
        if name not in frame.columns:
            raise UsageError(f'frame: has no column "{name}". It needs {", ".join(kinds)}.')
        try:
            columns.append(frame[name].cast(kind))
        except pl.exceptions.PolarsError:
            raise UsageError(
                f"frame, {name}: cannot be read as {kind}. Type it as `run.predictions()` does."
            ) from None
    rows = pl.DataFrame(columns).fill_nan(None)
    if repeated := len(rows) - rows.select(*_KEYS).n_unique():
        raise UsageError(
            f"frame: {repeated:,} rows repeat the {', '.join(_KEYS)} of another. Give each once."
        )
    return rows


def _risks(frame: Any, prepared: Prepared, needed: Flags) -> Floats:
    """(landmarks, outcomes, horizons), and NaN where the frame has none.

    `needed` is (landmarks, outcomes).
    """
    rows = _typed(frame, prepared)
    landmarks = pl.DataFrame(read_labels(prepared.labels, ["subject_id", "prediction_time"]))
    risks = np.full((*needed.shape, len(prepared.horizons_days)), np.nan)
    for number, outcome in enumerate(prepared.outcomes):
        own = landmarks.with_columns(outcome=pl.lit(outcome)).cast(pl.Schema(_KEYS))
        own = own.join(rows, list(_KEYS), "left", maintain_order="left")
        for days in prepared.horizons_of(number):
            column, wanted = risk_column(days), needed[:, number]
            risk = own[column].to_numpy()
            if outside := np.count_nonzero((risk < 0) | (risk > 1)):
                raise UsageError(
                    f"frame, {column}: {outside:,} risks lie outside 0 to 1. Give probabilities, "
                    "so 0.2 for 20%."
                )
            if missing := np.count_nonzero(np.isnan(risk[wanted])):
                raise UsageError(
                    f"frame, {column}: {missing:,} of the {wanted.sum():,} held-out landmarks of "
                    f'"{outcome}" have no risk. Give one for each, with the subject_id and '
                    "prediction_time of `run.labels()`."
                )
            risks[:, number, prepared.horizons_days.index(days)] = risk
    return risks


def _trial(run: StoredRun) -> Trial:
    fit = run.verified(f"fit/{PRIOR_USE_FIT}")
    return Trial(run.data, {PRIOR_USE_FIT: fit} if fit else {})


def evaluate_outside(run: StoredRun, frame: Any, name: str) -> Summary:
    record, landmarks, is_judged = run.record, run.landmarks, run.is_judged()
    folds = [StoredRun(run.out, record.fold(n)) for n in range(run.config.splits.folds or 0)]
    trials = [_trial(each) for each in folds or [run]]
    risks = _risks(frame, run.data.prepared, is_judged[:, None] & (landmarks.event != NOT_AT_RISK))
    rivals, texts = [], dict[str, str]()
    if run.model:
        texts, ours = run.model.descriptions, run.risks()[is_judged]
        rivals.append(Rival(f"the model of run {record.trained_in}", "baselines", ours))
    rest = texts, run.config.evaluation, "cpu", run.verified("comorbidity")
    metrics = judge(run.data, landmarks, risks, trials, rivals, *rest, record.command == "evaluate")
    told = (
        f'These are the risks of "{name}", which were made outside ehrpipe. Nothing here can tell '
        "whether it learnt from the held-out landmarks or from their future."
    )
    return replace(run.summary, metrics=metrics, model=None, evaluated=None, validation=told)
