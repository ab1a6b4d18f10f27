"""The leak audit. It works from the stored rows, apart from the code that made them."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.evaluation.ranking import auc
from ehrpipe.tensors.vocabulary import SPECIAL_CODES
from ehrpipe.validation.checks import Measure, list_names

# Below these, chance alone would raise warnings.
_LEAST_CASES = 10
_LEAST_SUBJECTS = 10
_LEAKING_AUC = 0.85
_LEAKING_PRECISION = 0.95

_PER_VISIT = ("in_train", "elsewhere", "cases", "controls")
_PER_SUBJECT = ("cases_since", "controls_since", "case_subjects")
_HISTORY = {
    "visits_so_far": "the number of visits so far",
    "history_days": "the length of history",
    "history_start": "the start of history",
}


def is_case(horizon_days: int) -> pl.Expr:
    """Null where follow-up is too short to tell."""
    known = (pl.col("event") > 0) | (pl.col("duration_days") >= horizon_days)
    return pl.when(known).then(pl.col("event") == 1).alias("is_case")


def audit_times(
    subjects: pl.DataFrame, visits: pl.DataFrame, tokens: pl.DataFrame, labels: pl.DataFrame
) -> list[Measure]:
    landmarks = visits.with_row_index("visit_index").join(
        labels.select(pl.col("visit_index").cast(pl.UInt32), "prediction_time"),
        "visit_index",
        "left",
        maintain_order="left",
    )
    # A token is seen by its own visit's landmark and by all later ones.
    soonest = pl.col("prediction_time").backward_fill().cum_min(reverse=True).over("subject_index")
    first_seen = landmarks.select(soonest).to_series().gather(tokens["visit_index"])
    fates = labels.join(subjects.select("subject_id", "death"), "subject_id", "left")
    dead = pl.col("death").dt.date() <= pl.col("prediction_time").dt.date()
    already = (pl.col("event") > 0) & (pl.col("duration_days") <= 0)
    splits = pl.concat([frame.select("subject_id", "split") for frame in (subjects, labels)])
    twice = splits.unique().group_by("subject_id").len().filter(pl.col("len") > 1)
    known_at = tokens.select(pl.max_horizontal("known_at", "last_known_at")).to_series()
    late = int((known_at > first_seen).sum())
    return [
        Measure("token_after_landmark", late, first_seen.count()),
        Measure("at_risk_at_landmark", len(fates.filter(dead | already)), len(labels)),
        Measure("subject_in_two_splits", len(twice), len(subjects)),
    ]


def code_usage(
    visits: pl.DataFrame, tokens: pl.DataFrame, labels: pl.DataFrame, horizon_days: int
) -> pl.DataFrame:
    """Per code: its tokens inside and outside train (`visits` has `in_train`), and the cases and
    controls that have it in the landmark's visit, or in any visit so far."""
    marks = labels.select(pl.col("visit_index").cast(pl.UInt32), is_case(horizon_days))
    counts = pl.col("cases", "controls")
    per_visit = (
        visits.with_row_index("visit_index")
        .join(marks, "visit_index", "left", maintain_order="left")
        .with_columns(cases=pl.col("is_case"), controls=~pl.col("is_case"))
        .with_columns(counts.fill_null(False).cast(pl.Int32), elsewhere=~pl.col("in_train"))
        .with_columns(counts.cum_sum(reverse=True).over("subject_index").name.suffix("_since"))
        .with_columns(case_subjects=pl.col("cases_since") > 0)
    )
    visit, code = tokens["visit_index"].to_numpy(), tokens["code_id"].to_numpy()
    # Sorted by code and then visit, a subject's first visit with a code opens a run.
    pairs = np.sort(code.astype(np.int64) << 32 | visit)
    code, visit = pairs >> 32, pairs & 0xFFFFFFFF
    owner = visits["subject_index"].to_numpy()[visit]
    first = (np.diff(code, prepend=-1) != 0) | (np.diff(owner, prepend=-1) != 0)
    starts = np.flatnonzero(np.diff(code[first], prepend=-1))
    all_starts, first_visit = np.flatnonzero(first)[starts], visit[first]

    def total(
        column: str, rows: NDArray[np.int64], offsets: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        return np.add.reduceat(per_visit[column].to_numpy()[rows], offsets, dtype=np.int64)

    return pl.DataFrame(
        {
            "code_id": code[all_starts],
            **{name: total(name, visit, all_starts) for name in _PER_VISIT},
            **{name: total(name, first_visit, starts) for name in _PER_SUBJECT},
        }
    )


def leaking_codes(usage: pl.DataFrame, known: pl.Series, codes: Sequence[str]) -> Measure:
    """A code leaks if it alone ranks cases very well, or if nearly all who have it are cases."""
    cases = int(known.sum())
    controls = known.count() - cases
    if min(cases, controls) < _LEAST_CASES:
        return Measure("telling_code", 0, 0)

    def leaks(suffix: str) -> pl.Expr:
        with_case, with_control = pl.col(f"cases{suffix}"), pl.col(f"controls{suffix}")
        area = 0.5 + (with_case / cases - with_control / controls).abs() / 2
        precise = with_case >= _LEAKING_PRECISION * (with_case + with_control)
        surprising = with_case * pl.lit(cases / (cases + controls)).log10() < -9
        return (area >= _LEAKING_AUC) | (precise & surprising)

    real = usage.filter(pl.col("code_id").is_between(len(SPECIAL_CODES), len(codes) - 1))
    enough = pl.col("case_subjects") >= _LEAST_SUBJECTS
    found = real.filter(enough, leaks("") | leaks("_since")).sort(
        "cases", "code_id", descending=True
    )
    # Each of them must be dealt with before the model can be trusted, so all are named.
    names = ", ".join(codes[i] for i in found["code_id"])
    return Measure("telling_code", len(found), len(real), names)


def history_measures(visits: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    start = pl.col("end").first().over("subject_index")
    history = visits.select(
        visits_so_far=pl.col("visit_id") + 1,
        history_days=(pl.col("end") - start).dt.total_days().cast(pl.Int32),
        history_start=start.dt.date().cast(pl.Int32),
    )
    return history[labels["visit_index"]]


def leaking_history(landmarks: pl.DataFrame) -> Measure:
    known = landmarks.drop_nulls("is_case")
    cases = known["is_case"].to_numpy()
    if min(cases.sum(), (~cases).sum()) < _LEAST_CASES:
        return Measure("telling_history", 0, 0)
    areas = {words: auc(known[name].to_numpy(), cases) for name, words in _HISTORY.items()}
    found = [
        f"{words} (AUC {max(area, 1 - area):.2f})"
        for words, area in areas.items()
        if max(area, 1 - area) >= _LEAKING_AUC
    ]
    return Measure("telling_history", len(found), len(areas), list_names(found))


def vocabulary_from_train(usage: pl.DataFrame, codes: Sequence[str]) -> Measure:
    seen = set(usage.filter(pl.col("in_train") > 0)["code_id"])
    foreign = [codes[i] for i in range(len(SPECIAL_CODES), len(codes)) if i not in seen]
    total = len(codes[len(SPECIAL_CODES) :])
    return Measure("vocabulary_from_train", len(foreign), total, list_names(foreign))
