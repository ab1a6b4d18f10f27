"""Fits the vocabulary, with its bins and scales. It sees `train` alone, and never row order."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrpipe.config.settings import VocabularySettings
from ehrpipe.indices import opens_run, sorted_pairs
from ehrpipe.tables.codes import code_names, concat_coded
from ehrpipe.tables.tokens import RUN_COLUMNS, code_runs
from ehrpipe.tables.values import (
    Bins,
    LevelCounts,
    fit_bins,
    fit_scale,
    settle_results,
    token_codes,
)
from ehrpipe.tensors.vocabulary import (
    SPECIAL_CODES,
    SPECIAL_KINDS,
    Scale,
    SubjectCounts,
    Vocabulary,
)

# Past this, the column of kinds holds something else, such as free text. The commonest are kept.
MAX_VISIT_KINDS = 250
# Likewise for the results in words of one code. The others count as the plain code.
MAX_CATEGORIES = 32
# A longer result that only one subject has is a note, which must not be stored in a model.
MAX_CATEGORY_CHARACTERS = 20

_TALLIED_AT_ONCE = 8
_CODE = pl.col("code").cast(pl.String)
_NO_COUNTS = pl.DataFrame(
    schema={"part": pl.String, "code": pl.String, "text": pl.String, "rows": pl.Int64}
)


@dataclass(frozen=True)
class TrainRows:
    """What one partition gives to the vocabulary. No subject is in two partitions."""

    visits: pl.DataFrame
    events: pl.DataFrame  # with their `subject_index`
    traits: pl.DataFrame

    @classmethod
    def of(
        cls, visits: pl.DataFrame, events: pl.DataFrame, traits: pl.DataFrame, in_train: pl.Series
    ) -> "TrainRows":
        """`in_train` says of each visit whether a model may learn from it."""
        events = events.filter(in_train.gather(events["visit_index"]))
        events = events.with_columns(visits["subject_index"].gather(events["visit_index"]))
        visits = visits.filter(in_train)
        return cls(visits, events, traits.join(visits, "subject_id", "semi"))

    def settled(self, free_text: dict[str, tuple[str, ...]]) -> "TrainRows":
        events, traits = (settle_results(rows, free_text) for rows in (self.events, self.traits))
        return replace(self, events=events, traits=traits)

    def chosen_events(self) -> pl.DataFrame:
        """A row per token."""
        runs = code_runs(self.events.select(*RUN_COLUMNS, "subject_index"))
        return runs.rows[runs.chosen]


def tally(frames: Iterable[pl.DataFrame], *key: str) -> pl.DataFrame:
    """Sums the other columns by key, a few frames at a time. There must be at least one."""
    counts = (frame.with_columns(pl.exclude(key).cast(pl.Int64)) for frame in frames)
    total: list[pl.DataFrame] = []
    while some := list(islice(counts, _TALLIED_AT_ONCE)):
        total = [pl.concat([*total, *some], how="diagonal").group_by(key).sum()]
    return total[0].sort(key)


def fit_vocabulary(
    for_values: Iterable[TrainRows], for_codes: Iterable[TrainRows], settings: VocabularySettings
) -> Vocabulary:
    """In two passes over the partitions. The first may skip those that have no result."""
    values = _fit_values(for_values, settings)
    settled = (rows.settled(values.free_text) for rows in for_codes)
    counts = tally((_count_entries(rows, values.bins) for rows in settled), "part", "code")
    common = counts.filter(
        pl.col("rows") >= settings.min_count, pl.col("subjects") >= settings.min_subjects
    ).sort("rows", "code", descending=[True, False])

    def subjects_of(part: str, special: tuple[str, ...] = ()) -> dict[str, int]:
        entries = common.filter(pl.col("part") == part, ~pl.col("code").is_in(list(special)))
        return dict(entries.select("code", "subjects").rows())

    codes, traits = subjects_of("codes", SPECIAL_CODES), subjects_of("traits")
    # A kind that only one subject has may be a stray cell, which must not be stored in a model.
    shared = [kind for kind in subjects_of("visit_kinds", SPECIAL_KINDS).items() if kind[1] > 1]
    kinds = dict(shared[:MAX_VISIT_KINDS])
    return Vocabulary(
        (*SPECIAL_CODES, *codes),
        values.bins,
        values.scales,
        values.units,
        values.free_text,
        traits=tuple(traits),
        visit_kinds=(*SPECIAL_KINDS, *kinds),
        subjects=SubjectCounts(codes, traits, kinds, values.bin_subjects, values.scale_subjects),
    )


def _distinct(codes: NDArray[Any], places: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each pair once, in order. It is several times as quick as `np.unique`."""
    codes, places = sorted_pairs(codes, places)
    is_first = opens_run(codes) | opens_run(places)
    return codes[is_first], places[is_first]


def _count_entries(rows: TrainRows, bins: Bins) -> pl.DataFrame:
    """Per `part` of the vocabulary and `code`: its `rows` and `subjects`."""
    # Only where a code has bins does it matter which of its rows in a visit names the token.
    has_bins = code_names(rows.events["code"]).is_in(list(bins))
    has_bins = has_bins.gather(rows.events["code"].to_physical())
    chosen = replace(rows, events=rows.events.filter(has_bins)).chosen_events()
    binned = token_codes(chosen, bins)
    plain = rows.events.select("code", "visit_index", "subject_index").filter(~has_bins)
    visit, subject = plain["visit_index"].to_numpy(), plain["subject_index"].to_numpy()
    subject_of = np.zeros(visit.max(initial=0) + 1, subject.dtype)
    subject_of[visit] = subject
    positions, visit = _distinct(plain["code"].to_physical().to_numpy(), visit)
    names = code_names(binned)  # the plain codes keep their positions among these
    positions = np.concatenate([positions, binned.to_physical().to_numpy()])
    owners = np.concatenate([subject_of.take(visit), chosen["subject_index"].to_numpy()])
    holders, _ = _distinct(positions, owners)
    tokens = pl.DataFrame(
        {
            "code": names,
            "rows": np.bincount(positions, minlength=len(names)),
            "subjects": np.bincount(holders, minlength=len(names)),
        }
    )
    counts = (pl.len().alias("rows"), pl.col("subject_id").n_unique().alias("subjects"))
    kinds = rows.visits.drop_nulls("kind").group_by(code=pl.col("kind").cast(pl.String))
    parts = {
        "codes": tokens.filter(pl.col("rows") > 0),
        "traits": rows.traits.group_by(_CODE).agg(counts),
        "visit_kinds": kinds.agg(counts),
    }
    named = (frame.with_columns(part=pl.lit(part)) for part, frame in parts.items())
    return pl.concat(named, how="vertical_relaxed")


@dataclass(frozen=True)
class _FittedValues:
    bins: dict[str, tuple[float, ...]]
    scales: dict[str, Scale]
    units: dict[str, str]
    free_text: dict[str, tuple[str, ...]]
    bin_subjects: dict[str, int]
    scale_subjects: dict[str, int]


def _fit_values(partitions: Iterable[TrainRows], settings: VocabularySettings) -> _FittedValues:
    """Bins go by the one result that names a token, and scales by all results."""
    chosen, results = LevelCounts(), LevelCounts()
    counted = (_count_values(rows, chosen, results) for rows in partitions)
    counts = tally(chain([_NO_COUNTS], counted), "part", "code", "text")

    def part(name: str) -> pl.DataFrame:
        return counts.filter(pl.col("part") == name)

    def enough(name: str) -> dict[str, int]:
        kept = part(name).filter(pl.col("rows") >= settings.min_subjects)
        return dict(kept.select("code", "rows").rows())

    bin_subjects, scale_subjects = enough("bin_subjects"), enough("scale_subjects")
    bins = {
        code: fit_bins(levels, rows, settings.value_bins)
        for code, levels, rows in chosen.by_code()
        if code in bin_subjects
    }
    scales = {
        # The most extreme results are those that could single someone out.
        code: fit_scale(levels, rows, tail=(settings.min_subjects - 1) / (2 * scale_subjects[code]))
        for code, levels, rows in results.by_code()
        if code in scale_subjects
    }

    def by_use(name: str) -> pl.DataFrame:
        return part(name).sort("rows", "text", descending=[True, False])

    usual_units = by_use("units").group_by("code").agg(pl.col("text").first())
    units = {code: unit for code, unit in usual_units.rows() if code in scales}
    shared = pl.col("text").filter(pl.col("rows") >= max(settings.min_subjects, 2))
    is_note = (pl.col("text").str.len_chars() > MAX_CATEGORY_CHARACTERS) & (pl.col("rows") == 1)
    wordy = by_use("categories").filter(((pl.len() > MAX_CATEGORIES) | is_note.any()).over("code"))
    usual_texts = wordy.group_by("code").agg(shared.head(MAX_CATEGORIES))
    free_text = {code: tuple(texts) for code, texts in usual_texts.rows()}
    return _FittedValues(bins, scales, units, free_text, bin_subjects, scale_subjects)


def _count_values(rows: TrainRows, for_bins: LevelCounts, for_scales: LevelCounts) -> pl.DataFrame:
    """Adds one partition's values to the two tallies, and returns its smaller counts."""
    worded = pl.concat(
        frame.drop_nulls("value_text")
        .group_by(_CODE, text=pl.col("value_text").cast(pl.String))
        .agg(rows=pl.col(subject).n_unique())
        for frame, subject in ((rows.events, "subject_index"), (rows.traits, "subject_id"))
    )
    measured = pl.col("code").is_in(rows.events.drop_nulls("value")["code"].unique().implode())
    rows = replace(rows, events=rows.events.filter(measured, pl.col("value_text").is_null()))
    rows = rows.settled({})
    chosen = rows.chosen_events().drop_nulls("value")
    results = rows.events.drop_nulls("value")
    traits = rows.traits.drop_nulls("value").join(
        rows.visits.select("subject_id", "subject_index").unique(), "subject_id"
    )

    for_bins.add(chosen)
    for_scales.add(results)
    for_scales.add(traits)

    def subjects(*frames: pl.DataFrame) -> pl.DataFrame:
        codes, owners = concat_coded([frame.select("code", "subject_index") for frame in frames])
        holders, _ = _distinct(codes.to_physical().to_numpy(), owners.to_numpy())
        counts = pl.Series("rows", np.bincount(holders), pl.UInt32)
        return pl.DataFrame([code_names(codes), counts])

    def units(frame: pl.DataFrame) -> pl.DataFrame:
        counts = frame.drop_nulls("unit").group_by("code", text="unit").len("rows")
        return counts.with_columns(_CODE, pl.col("text").cast(pl.String))

    parts = {
        "bin_subjects": subjects(chosen),
        "scale_subjects": subjects(results, traits),
        "categories": worded,
        "units": pl.concat(map(units, (results, traits))),
    }
    named = (frame.with_columns(part=pl.lit(part)) for part, frame in parts.items())
    return pl.concat(named, how="diagonal")
