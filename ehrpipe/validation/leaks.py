"""The leak audit. It works from the stored rows, apart from the code that made them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.config.task import Task
from ehrpipe.engine.stage import frames_stage
from ehrpipe.evaluation.ranking import auc
from ehrpipe.indices import Indices, opens_run, sorted_pairs
from ehrpipe.store.stage_frames import Frames, InMemory, read_frame, visits_of_tokens
from ehrpipe.tables.moments import NEVER
from ehrpipe.tensors.labels import outcome_columns
from ehrpipe.tensors.shards import SPLITS, Shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES
from ehrpipe.validation.checks import Measure, Measured, list_names, sum_measures
from ehrpipe.validation.row_checks import contract_measures, with_counts

# Below these, chance alone would raise warnings.
LEAST_CASES = 10
LEAST_SUBJECTS = 10
LEAKING_AUC = 0.85
_LEAKING_PRECISION = 0.95
_ROUNDING_DAYS = 1e-9
# Traits' values are normal scores. Counted in steps this fine, they add up over partitions and keep
# their AUC to about two places.
_STEPS_PER_SCORE = 20
TRAIT_KEY = ("outcome", "trait_id", "level")

_PER_VISIT = ("cases", "controls")
_PER_RECORD = ("cases_since", "controls_since")
_HISTORY = {
    "visits_so_far": "the number of visits so far",
    "history_days": "the length of history",
    "history_start": "the start of history",
}


def is_case(horizon_days: float) -> pl.Expr:
    """Null where follow-up is too short to tell."""
    known = (pl.col("event") > 0) | (pl.col("duration_days") >= horizon_days)
    return pl.when(known).then(pl.col("event") == 1).alias("is_case")


def audit_times(
    subjects: pl.DataFrame,
    visits: pl.DataFrame,
    tokens: pl.DataFrame,
    labels: pl.DataFrame,
    *,
    at_instants: bool = False,
) -> list[Measure]:
    landmarks = visits.with_row_index("visit_index").join(
        labels.select(pl.col("visit_index").cast(pl.UInt32), "prediction_time"),
        "visit_index",
        "left",
        maintain_order="left",
    )
    # A token is seen by its own visit's landmark and by all later ones.
    soonest = pl.col("prediction_time").fill_null(NEVER).cum_min(reverse=True).over("subject_index")
    landmarks = landmarks.select("end", soonest=soonest)
    # A visit's end and length are input too, so if it ends after a landmark that sees it, all its
    # tokens are late. The tokens of a visit that no landmark sees are never due.
    deadline = pl.when(pl.col("end") > pl.col("soonest")).then(datetime.min).otherwise("soonest")
    deadlines = landmarks.select(deadline).to_series()
    due = pl.lit(deadlines.gather(tokens["visit_index"]))
    is_late = (pl.col("known_at") > due) | (pl.col("last_known_at") > due)
    late, seen = tokens.select(late=is_late.sum(), seen=(due < NEVER).sum()).row(0)

    fates = labels.join(subjects.select("subject_id", "death", "death_is_date"), "subject_id")
    dead = pl.col("death").dt.date() <= pl.col("prediction_time").dt.date()
    if at_instants:  # the clock may tell
        dead &= pl.col("death_is_date") | (pl.col("death") <= pl.col("prediction_time"))
    already = ((pl.col(event) > 0) & (pl.col(days) <= 0) for days, event in outcomes_of(labels))
    not_at_risk = fates.filter(pl.any_horizontal(dead, *already))
    return [
        Measure("token_after_landmark", late, seen),
        Measure("at_risk_at_landmark", len(not_at_risk), len(labels)),
    ]


def outcomes_of(labels: pl.DataFrame) -> list[tuple[str, str]]:
    columns = map(outcome_columns, range(labels.width))
    return [(days, event) for days, event in columns if event in labels.columns]


def audit_splits(
    subjects: pl.DataFrame, labels: pl.DataFrame, cut: datetime | None
) -> Iterator[Measure]:
    """From a `cut` on, a subject's landmarks are held out whatever its earlier ones are."""
    is_later = pl.col("prediction_time") >= (cut or datetime.max)
    named = (subjects, labels.filter(~is_later))
    splits = pl.concat([frame.select("subject_id", "split") for frame in named])
    twice = splits.unique().group_by("subject_id").len().filter(pl.col("len") > 1)
    yield Measure("subject_in_two_splits", len(twice), len(subjects))
    if cut:
        learnt = labels.filter(pl.col("split") != "held_out")
        days_left = (cut - pl.col("prediction_time")).dt.total_microseconds() / 86_400e6
        longest = pl.max_horizontal(days for days, _ in outcomes_of(labels))
        too_late = learnt.filter(is_later | (longest > days_left + _ROUNDING_DAYS))
        yield Measure("learnt_after_cut", len(too_late), len(learnt))


def code_usage(
    visits: pl.DataFrame, tokens: pl.DataFrame, labels: pl.DataFrame, horizons_days: Sequence[float]
) -> pl.DataFrame:
    """Per outcome and code: the cases and controls that have it in the landmark's visit, or in any
    visit so far. `horizons_days` has each outcome's longest."""
    # Sorted by code and then visit, a record's first visit with a code opens a run.
    code, visit = sorted_pairs(tokens["code_id"].to_numpy(), tokens["visit_index"].to_numpy())
    is_new_code, visit = opens_run(code), visit.astype(np.intp)
    subject_of = visits["subject_index"].to_numpy()
    is_first = is_new_code | opens_run(subject_of.take(visit))
    starts = np.flatnonzero(is_new_code)

    def total(of_tokens: NDArray[Any]) -> Indices:
        return np.add.reduceat(of_tokens, starts, dtype=np.int64)

    def since(name: str) -> pl.Expr:
        """From the running total, the count in this visit and its record's later ones."""
        running = pl.col(f"{name}_so_far")
        later = running.last().over("subject_index") - running
        return (later + pl.col(name)).alias(f"{name}_since")

    def usage(outcome: int) -> pl.DataFrame:
        days, event = outcome_columns(outcome)
        marks = labels.select(
            pl.col("visit_index").cast(pl.UInt32), duration_days=days, event=event
        ).select("visit_index", is_case(horizons_days[outcome]))
        counts = pl.col("cases", "controls")
        per_visit = (
            visits.select("subject_index")
            .with_row_index("visit_index")
            .join(marks, "visit_index", "left", maintain_order="left")
            .with_columns(cases=pl.col("is_case"), controls=~pl.col("is_case"))
            .with_columns(counts.fill_null(False).cast(pl.UInt8))
            .with_columns(counts.cast(pl.Int32).cum_sum().name.suffix("_so_far"))
            .with_columns(since(name) for name in ("cases", "controls"))
        )
        found = {name: per_visit[name].to_numpy().take(visit) for name in _PER_VISIT + _PER_RECORD}
        for name in _PER_RECORD:
            found[name] *= is_first
        rows = np.flatnonzero(found["cases_since"])
        is_holder = np.zeros(len(code), bool)
        is_holder[rows] = opens_run(code[rows]) | opens_run(subject_of[visit[rows]])
        return pl.DataFrame(
            {
                "outcome": np.full(len(starts), outcome),
                "code_id": code[starts].astype(np.int64),
                **{name: total(values) for name, values in found.items()},
                "case_subjects": total(is_holder),
            }
        )

    return pl.concat(map(usage, range(len(outcomes_of(labels)))))


def has_enough_of_both(known: pl.Series) -> bool:
    """`known` is each landmark's `is_case`."""
    return min(int(known.sum()), int((~known).sum())) >= LEAST_CASES


def presence_leaks(with_case: pl.Expr, with_control: pl.Expr, known: pl.Series) -> pl.Expr:
    """A code leaks if it alone ranks cases very well, or if nearly all who have it are cases."""
    cases, controls = int(known.sum()), int((~known).sum())
    area = 0.5 + (with_case / cases - with_control / controls).abs() / 2
    precise = with_case >= _LEAKING_PRECISION * (with_case + with_control)
    surprising = with_case * pl.lit(cases / (cases + controls)).log10() < -9
    return (area >= LEAKING_AUC) | (precise & surprising)


def leaking_codes(usage: pl.DataFrame, known: pl.Series, codes: Sequence[str]) -> Measure:
    if not has_enough_of_both(known):
        return Measure("telling_code", 0, 0)

    def leaks(suffix: str) -> pl.Expr:
        return presence_leaks(pl.col(f"cases{suffix}"), pl.col(f"controls{suffix}"), known)

    real = usage.filter(pl.col("code_id").is_between(len(SPECIAL_CODES), len(codes) - 1))
    enough = pl.col("case_subjects") >= LEAST_SUBJECTS
    found = real.filter(enough, leaks("") | leaks("_since")).sort(
        "cases", "code_id", descending=True
    )
    # Each of them must be dealt with before the model can be trusted, so all are named.
    names = ", ".join(codes[i] for i in found["code_id"])
    return Measure("telling_code", len(found), len(real), names)


def audit_outcomes(
    names: Sequence[str],
    by_outcome: Sequence[pl.DataFrame],
    usage: pl.DataFrame,
    codes: Sequence[str],
) -> Iterator[Measure]:
    """Whether a code or the history gives any outcome away. With several, it says which."""
    by_code = [
        leaking_codes(usage.filter(outcome=number), rows["is_case"], codes)
        for number, rows in enumerate(by_outcome)
    ]
    for measures in (by_code, [leaking_history(rows) for rows in by_outcome]):
        found = [
            f"for {name}: {m.detail}" for name, m in zip(names, measures, strict=True) if m.detail
        ]
        total = sum_measures(measures)[0]
        yield replace(total, detail="; ".join(found)) if len(names) > 1 else total


def history_measures(visits: pl.DataFrame, labels: pl.DataFrame) -> pl.DataFrame:
    start = pl.col("end").first().over("subject_index")
    # Steps inside a stay count as one visit. The time in the stay is a baseline of its own.
    has_ended = ~pl.col("is_open") if "is_open" in visits.columns else pl.repeat(True, pl.len())
    history = visits.select(
        visits_so_far=(has_ended.cum_sum().over("subject_index") + ~has_ended).cast(pl.Int32),
        history_days=(pl.col("end") - start).dt.total_days().cast(pl.Int32),
        history_start=start.dt.date().cast(pl.Int32),
    )
    return history[labels["visit_index"]]


def leaking_history(landmarks: pl.DataFrame) -> Measure:
    known = landmarks.drop_nulls("is_case")
    cases = known["is_case"].to_numpy()
    if not has_enough_of_both(known["is_case"]):
        return Measure("telling_history", 0, 0)
    areas = {words: auc(known[name].to_numpy(), cases) for name, words in _HISTORY.items()}
    found = [
        f"{words} (AUC {max(area, 1 - area):.2f})"
        for words, area in areas.items()
        if max(area, 1 - area) >= LEAKING_AUC
    ]
    return Measure("telling_history", len(found), len(areas), list_names(found))


def trait_levels(shard: Shard) -> pl.DataFrame:
    scores = pl.Series(np.ascontiguousarray(shard.trait_values), nan_to_null=True)
    return pl.DataFrame(
        {
            "subject_index": np.repeat(np.arange(len(shard.sex)), np.diff(shard.trait_offsets)),
            "trait_id": np.ascontiguousarray(shard.trait_codes),
            "level": (scores * _STEPS_PER_SCORE).round(),
        }
    ).cast(pl.Int32, strict=False)


def trait_usage(
    traits: pl.DataFrame, labels: pl.DataFrame, horizons_days: Sequence[float]
) -> pl.DataFrame:
    """Per outcome, trait and level of its value: the cases and controls that have it."""
    case = pl.col("is_case")

    def usage(outcome: int, days: str, event: str) -> pl.DataFrame:
        marks = labels.select("subject_id", "subject_index", duration_days=days, event=event)
        return (
            traits.lazy()
            .join(marks.lazy().with_columns(is_case(horizons_days[outcome])), "subject_index")
            .with_columns(outcome=outcome)
            .group_by(TRAIT_KEY)
            .agg(
                cases=case.sum(),
                controls=(~case).sum(),
                case_subjects=pl.col("subject_id").filter(case).n_unique(),
            )
            .collect()
        )

    outcomes = enumerate(outcomes_of(labels))
    return pl.concat(usage(number, *columns) for number, columns in outcomes).sort(TRAIT_KEY)


def _leaking_traits(usage: pl.DataFrame, known: pl.Series) -> set[int]:
    """A trait leaks as a code does, by its presence, or by how its value ranks the cases."""
    cases, controls = pl.col("cases"), pl.col("controls")
    enough = pl.col("case_subjects") >= LEAST_SUBJECTS
    by_trait = usage.drop("outcome", "level").group_by("trait_id").sum()
    present = by_trait.filter(enough, presence_leaks(cases, controls, known))
    outranked = (cases * (controls.cum_sum() - controls / 2)).sum()
    valued = (
        usage.drop_nulls("level")
        .sort("level")
        .group_by("trait_id")
        .agg(
            pl.col("case_subjects", "controls").sum(),
            auc=outranked / cases.sum() / controls.sum(),
        )
        .filter(enough, controls >= LEAST_CASES)
        .filter(pl.max_horizontal("auc", 1 - pl.col("auc")) >= LEAKING_AUC)
    )
    return {*present["trait_id"], *valued["trait_id"]}


def leaking_traits(
    usage: pl.DataFrame, by_outcome: Sequence[pl.DataFrame], traits: Sequence[str]
) -> Measure:
    """A trait has no time, so no audit of times would show that it gives the outcome away."""
    found = [
        _leaking_traits(usage.filter(outcome=number), rows["is_case"])
        for number, rows in enumerate(by_outcome)
        if has_enough_of_both(rows["is_case"])
    ]
    names = [traits[trait] for trait in sorted(set[int]().union(*found))]
    return Measure("telling_trait", len(names), len(traits) if found else 0, ", ".join(names))


@frames_stage(version=3)
def audit(
    kept_rows: Frames[Any],
    tokenised: Frames[Any],
    traits: Frames[Any],
    labelled: Frames[Any],
    task: Task,
    cut: datetime | None,
    has_outcomes: bool,
) -> InMemory[Measured]:
    """Of one partition: its labels, held against tokens that have passed the gate.

    A delivery that is only scored has no outcomes that anything could give away.
    """
    labels = read_frame(labelled, "labels")
    measures = contract_measures({"labels": labels})
    if any(measure.failed for measure in measures):
        return with_counts(Measured.of(measures))
    subjects = read_frame(tokenised, "subjects")
    visits = read_frame(*visits_of_tokens(kept_rows, tokenised))
    tokens = read_frame(tokenised, "tokens", "visit_index", "code_id", "known_at", "last_known_at")
    measures += [
        *audit_times(
            subjects, visits, tokens, labels, at_instants=task.landmarks.kind != "visit_end"
        ),
        *audit_splits(subjects, labels, cut),
    ]
    if task.landmarks.kind != "table":  # a listed subject is scored from age, sex and traits alone
        seen = pl.concat(
            [read_frame(kept_rows, "visits", "subject_id"), visits.select("subject_id")]
        )
        measures.append(
            Measure("subjects_without_visit", len(subjects) - seen.n_unique(), len(subjects))
        )
    landmarks = labels.select(
        pl.col("split").cast(pl.Enum(SPLITS)),
        r"^(duration_days|event)(_\d+)?$",
        "age",
        "prediction_time",
        subject=pl.col("subject_id").rle_id(),
        stay=pl.struct("subject_id", visits["start"].gather(labels["visit_index"])).rle_id(),
        is_female=pl.col("sex") == "female",
    )
    landmarks = landmarks.hstack(history_measures(visits, labels))
    if not has_outcomes:
        return with_counts(Measured.of(measures), landmarks=landmarks)
    horizons = [own[-1] for own in task.outcome_horizons]
    return with_counts(
        Measured.of(measures),
        usage=code_usage(visits, tokens, labels, horizons),
        trait_usage=trait_usage(read_frame(traits, "trait_levels"), labels, horizons),
        landmarks=landmarks,
    )
