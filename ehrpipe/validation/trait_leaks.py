"""Whether a trait gives the outcome away. It has no time, so no audit of times would show it."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrpipe.tensors.shards import Shard
from ehrpipe.validation import leaks
from ehrpipe.validation.checks import Measure

# Values are normal scores. Counted in steps this fine, they add up over partitions and keep
# their AUC to about two places.
_STEPS_PER_SCORE = 20
TRAIT_KEY = ("outcome", "trait_id", "level")


def trait_usage(shard: Shard, labels: pl.DataFrame, horizon_days: int) -> pl.DataFrame:
    """Per outcome, trait and level of its value: the cases and controls that have it."""
    scores = pl.Series(np.ascontiguousarray(shard.trait_values), nan_to_null=True)
    traits = pl.DataFrame(
        {
            "subject_index": np.repeat(np.arange(len(shard.sex)), np.diff(shard.trait_offsets)),
            "trait_id": np.ascontiguousarray(shard.trait_codes),
            "level": (scores * _STEPS_PER_SCORE).round(),
        }
    ).cast(pl.Int32, strict=False)
    is_case = pl.col("is_case")

    def usage(outcome: int, days: str, event: str) -> pl.DataFrame:
        marks = labels.select("subject_id", "subject_index", duration_days=days, event=event)
        return (
            traits.lazy()
            .join(marks.lazy().with_columns(leaks.is_case(horizon_days)), "subject_index")
            .with_columns(outcome=outcome)
            .group_by(TRAIT_KEY)
            .agg(
                cases=is_case.sum(),
                controls=(~is_case).sum(),
                case_subjects=pl.col("subject_id").filter(is_case).n_unique(),
            )
            .collect()
        )

    outcomes = enumerate(leaks.outcomes_of(labels))
    return pl.concat(usage(number, *columns) for number, columns in outcomes).sort(TRAIT_KEY)


def _leaking(usage: pl.DataFrame, known: pl.Series) -> set[int]:
    """A trait leaks as a code does, by its presence, or by how its value ranks the cases."""
    cases, controls = pl.col("cases"), pl.col("controls")
    enough = pl.col("case_subjects") >= leaks.LEAST_SUBJECTS
    by_trait = usage.drop("outcome", "level").group_by("trait_id").sum()
    present = by_trait.filter(enough, leaks.presence_leaks(cases, controls, known))
    outranked = (cases * (controls.cum_sum() - controls / 2)).sum()
    valued = (
        usage.drop_nulls("level")
        .sort("level")
        .group_by("trait_id")
        .agg(
            pl.col("case_subjects", "controls").sum(),
            auc=outranked / cases.sum() / controls.sum(),
        )
        .filter(enough, controls >= leaks.LEAST_CASES)
        .filter(pl.max_horizontal("auc", 1 - pl.col("auc")) >= leaks.LEAKING_AUC)
    )
    return {*present["trait_id"], *valued["trait_id"]}


def leaking_traits(
    usage: pl.DataFrame, by_outcome: Sequence[pl.DataFrame], traits: Sequence[str]
) -> Measure:
    found = [
        _leaking(usage.filter(outcome=number), rows["is_case"])
        for number, rows in enumerate(by_outcome)
        if leaks.has_enough_of_both(rows["is_case"])
    ]
    names = [traits[trait] for trait in sorted(set[int]().union(*found))]
    return Measure("telling_trait", len(names), len(traits) if found else 0, ", ".join(names))
