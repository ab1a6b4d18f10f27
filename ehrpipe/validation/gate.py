"""The checks that stand between tokens and shards. They know no task, and see no label."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.config.settings import Config, Range
from ehrpipe.engine.stage import frames_stage
from ehrpipe.facts import Histogram
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import STEPS, Frames, InMemory, read_all_frames, read_frame
from ehrpipe.tables.code_enums import count_codes
from ehrpipe.tables.hiding import without_excluded
from ehrpipe.tables.tokens import to_shard
from ehrpipe.tensors.shards import SPLITS, Shard
from ehrpipe.tensors.vocabulary import SPECIAL_CODES, UNK, Vocabulary
from ehrpipe.tensors.windows import WindowRule, Windows, length_buckets, plan_windows
from ehrpipe.validation import leaks, like_training
from ehrpipe.validation.checks import Measure, Measured, list_names
from ehrpipe.validation.row_checks import contract_measures, totals, with_counts

_OUTLIER_SPREADS = 100  # how far beyond its code's outer bin edges a value must lie
_TYPICAL_BATCH_TOKENS = 1024

Histograms = dict[str, Histogram]


@dataclass(frozen=True)
class Limits:
    """The settings that the gate reads."""

    max_age: int
    value_ranges: dict[str, Range]
    cut: datetime | None  # from which nothing may be learnt

    @classmethod
    def of(cls, config: Config) -> "Limits":
        return cls(config.validation.max_age, config.validation.value_ranges, config.splits.cut)


def loaded(vocabulary: Entry[Any] | Vocabulary) -> Vocabulary:
    return Vocabulary.load(vocabulary.folder) if isinstance(vocabulary, Entry) else vocabulary


def _histogram(values: NDArray[Any]) -> Histogram:
    levels, counts = np.unique(values, return_counts=True)
    return list(zip(levels.tolist(), counts.tolist(), strict=True))


def _histograms(shard: Shard, visits: pl.DataFrame) -> Histograms:
    return {
        "visits_per_subject": _histogram(np.diff(shard.subject_offsets)),
        "tokens_per_visit": _histogram(np.diff(shard.visit_offsets)),
        "tokens_per_subject": _histogram(np.diff(shard.visit_offsets[shard.subject_offsets])),
        # Months are counted from January of the year 0.
        "visits_per_month": _histogram(
            visits.select(pl.col("end").dt.year() * 12 + pl.col("end").dt.month() - 1).to_numpy()
        ),
    }


def _sum_histograms(partitions: Iterable[Histograms]) -> Histograms:
    totals: dict[str, Counter[int]] = {}
    for partition in partitions:
        for name, pairs in partition.items():
            totals.setdefault(name, Counter()).update({pair[0]: pair[1] for pair in pairs})
    return {name: sorted(counts.items()) for name, counts in totals.items()}


def _window_rates(shard: Shard, windows: Windows) -> list[Measure]:
    lengths = windows.costs
    buckets = length_buckets(lengths, _TYPICAL_BATCH_TOKENS)
    slots = sum(len(rows) * int(lengths[rows[0]]) for rows in buckets)
    padding = (slots - int(lengths.sum()), slots) if len(buckets) > 1 else (0, 0)
    return [
        Measure("truncation", windows.cut_tokens, len(shard.codes)),
        Measure("padding", *padding),  # a lone batch says nothing about bucketing
    ]


def shard_frames(shard: Shard, vocabulary: Vocabulary) -> dict[str, pl.DataFrame]:
    """The arrays that no token row shows, for their models. An unknown ID gets no name."""

    def named(ids: NDArray[Any], names: tuple[str, ...]) -> pl.Series:
        by_id = pl.Series([*names, None], dtype=pl.Enum(names))
        return by_id.gather(np.where((ids >= 0) & (ids < len(names)), ids, len(names)))

    def numbers(array: NDArray[Any]) -> pl.Series:
        return pl.Series(np.ascontiguousarray(array), nan_to_null=True)

    visits = {
        "gap_days": numbers(shard.gap_days),
        "stay_days": numbers(shard.stay_days),
        "kind": named(shard.visit_kinds, vocabulary.visit_kinds),
    }
    traits = {
        "trait": named(shard.trait_codes, vocabulary.traits),
        "value": numbers(shard.trait_values),
    }
    return {"shard_visits": pl.DataFrame(visits), "shard_traits": pl.DataFrame(traits)}


def _count_values(
    kept: Frames[Any], known: Vocabulary, stated: Mapping[str, Range]
) -> pl.DataFrame:
    """Per code: its values, and those outside its stated range or very far from its usual ones."""
    ranges: dict[str, tuple[float | None, float | None]] = {}
    for code, edges in known.bins.items():
        # The first unit's edges say nothing of a second unit's values.
        if len(edges) > 1 and code not in (known.other_units or ()):
            margin = _OUTLIER_SPREADS * (edges[-1] - edges[0])
            ranges[code] = (edges[0] - margin, edges[-1] + margin)
    ranges |= {code: (limit.min, limit.max) for code, limit in stated.items()}
    if not ranges:
        return pl.DataFrame(schema={"code": pl.String, "rows": pl.UInt32, "outside": pl.UInt32})
    values = read_frame(kept, "events", "code", "value")
    schema = {"code": pl.String, "low": pl.Float32, "high": pl.Float32}
    limits = pl.DataFrame([(code, *r) for code, r in ranges.items()], schema, orient="row")
    outside = (pl.col("value") < pl.col("low")) | (pl.col("value") > pl.col("high"))
    limits = limits.cast({"code": values["code"].dtype}, strict=False)  # null if it has no row
    rows = values.drop_nulls().join(limits, "code")
    counts = rows.group_by("code").agg(rows=pl.len(), outside=outside.sum())
    return counts.cast({"code": pl.String}).sort("code")


def _implausible_values(values: pl.DataFrame) -> Measure:
    odd = values.filter(pl.col("outside") > 0).sort("outside", "code", descending=[True, False])
    failed, total = int(odd["outside"].sum()), int(values["rows"].sum())
    return Measure("implausible_values", failed, total, list_names(odd["code"]))


def _code_splits(tokens: pl.DataFrame, is_learnt: pl.Series, codes: int) -> pl.DataFrame:
    """`is_learnt` says of each visit whether the model may learn from it.

    The IDs that are out of range count as one, since a suite reports them.
    """
    ids = tokens["code_id"].to_numpy().astype(np.uint32).clip(max=codes)
    learnt = np.bincount(ids[is_learnt.gather(tokens["visit_index"]).to_numpy()], None, codes + 1)
    every = np.bincount(ids, None, codes + 1)
    used = np.flatnonzero(every)
    return pl.DataFrame(
        {"code_id": used, "in_train": learnt[used], "elsewhere": (every - learnt)[used]}
    )


def _unknown_codes(usage: pl.DataFrame, rare_share: float, *, frozen: bool) -> Measure:
    """Those beyond the share that was too rare in `train`, whose own rows do not count."""
    rows = pl.col("elsewhere") + pl.col("in_train") if frozen else pl.col("elsewhere")
    unknown, total = (part.select(rows.sum()).item() for part in (usage.filter(code_id=UNK), usage))
    detail = "" if frozen else "Outside the train split. "
    detail += f"Beyond the {rare_share:.0%} that too few subjects have." if rare_share else ""
    return Measure(
        "unknown_codes", max(unknown - round(rare_share * total), 0), total, detail.strip()
    )


def _codes_by_ancestor(tokens: pl.DataFrame, known: Vocabulary) -> Iterator[Measure]:
    """Such tokens are not [UNK], so no other check tells that the coding has changed."""
    if known.hierarchy:
        counts = count_codes(tokens["code"].filter(tokens["code_id"] != UNK))
        placed = int(counts.filter(~pl.col("code").is_in(known.codes))["rows"].sum())
        usual = round(known.hierarchy.stand_in_share * len(tokens))
        yield Measure("codes_by_ancestor", max(placed - usual, 0), len(tokens))


def _vocabulary_from_train(usage: pl.DataFrame, known: Vocabulary, *, frozen: bool) -> Measure:
    """An ancestor is seen wherever one of its descendants is."""
    codes = () if frozen else known.codes
    ids = usage.filter(pl.col("in_train") > 0, pl.col("code_id").is_between(0, len(known) - 1))
    ancestors = known.lineage[known.base_ids[ids["code_id"].to_numpy()], 1:]
    seen = {*ids["code_id"], *np.flatnonzero(np.isin(known.base_ids, ancestors)).tolist()}
    foreign = [codes[i] for i in range(len(SPECIAL_CODES), len(codes)) if i not in seen]
    total = len(codes[len(SPECIAL_CODES) :])
    return Measure("vocabulary_from_train", len(foreign), total, list_names(foreign))


@frames_stage(version=15)
def gate(
    rows: Frames[Any],
    tokens: Frames[Any],
    vocabulary: Entry[Any] | Vocabulary,
    window: WindowRule,
    limits: Limits,
) -> InMemory[Measured]:
    """Of one partition."""
    from ehrpipe.validation import tensor_checks

    frames = read_all_frames(tokens)
    measures = contract_measures(frames)
    if any(measure.failed for measure in measures):
        return with_counts(Measured.of(measures))

    token_rows, known = frames["tokens"], loaded(vocabulary)
    timeline, traits = (
        read_frame(rows, "visits"),
        without_excluded(read_frame(rows, "traits"), known.excluded),
    )
    visits = frames.get(STEPS, timeline)
    shard = to_shard(token_rows, visits, frames["subjects"], traits, known)
    planned = plan_windows(shard, window)
    tested = [
        tensor_checks.check_tokens(token_rows, len(known)),
        *tensor_checks.check_windows(shard, planned, len(known), window.most_tokens),
    ]
    too_old = int((visits["age_years"] > limits.max_age).sum())
    measures += [
        *contract_measures(shard_frames(shard, known)),
        *_window_rates(shard, planned),
        *_codes_by_ancestor(token_rows, known),
        Measure("implausible_age", too_old, len(visits)),
    ]
    in_train = pl.Series(shard.split == SPLITS.index("train")).gather(visits["subject_index"])
    # With a split by date, a training subject's later visits are held out like any others.
    is_learnt = in_train & (visits["end"] < (limits.cut or datetime.max))
    counts = {
        "code_splits": _code_splits(token_rows, is_learnt, len(known)),
        "values": _count_values(rows, known, limits.value_ranges),
        "block_counts": like_training.count_tables(token_rows, traits, in_train, known),
        "tails": like_training.count_tails(token_rows, traits, known),
        "trait_levels": leaks.trait_levels(shard),
    }
    measured = Measured.of(
        [*measures, *(measure for suite in tested for measure in suite.measures)],
        [result for suite in tested for result in suite.results],
        tokens=len(token_rows),
        histograms=_histograms(shard, timeline),
    )
    return with_counts(measured, **counts)


@frames_stage(version=1, name="token-totals")
def token_totals(
    gates: Sequence[Frames[Measured]],
    vocabulary: Entry[Any] | Vocabulary,
    frozen_vocabulary: bool,
) -> InMemory[Measured]:
    """The totals of the gates' counts. A frozen vocabulary was not fitted to this delivery."""
    usage, known = totals(gates, "code_splits", "code_id"), loaded(vocabulary)
    measures = [
        _implausible_values(totals(gates, "values", "code")),
        _unknown_codes(usage, known.rare_share, frozen=frozen_vocabulary),
        _vocabulary_from_train(usage, known, frozen=frozen_vocabulary),
    ]
    measured = Measured.of(
        measures,
        tokens=sum(part.facts.summary["tokens"] for part in gates),
        vocabulary=len(known),
        histograms=_sum_histograms(part.facts.summary["histograms"] for part in gates),
    )
    return with_counts(measured)
