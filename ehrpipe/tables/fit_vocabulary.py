"""Fits the vocabulary, with its bins and scales. It sees `train` alone, and never row order."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.config.settings import VocabularySettings
from ehrpipe.engine.stage import Digested, stage
from ehrpipe.progress import progress
from ehrpipe.sources.hierarchies import Hierarchies
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, read_frame
from ehrpipe.tables.code_enums import concat_coded
from ehrpipe.tables.code_runs import code_runs
from ehrpipe.tables.fit_hierarchy import Ancestry, with_ancestors
from ehrpipe.tables.hiding import without_excluded
from ehrpipe.tables.splits import SplitRule
from ehrpipe.tables.tokens import RUN_COLUMNS
from ehrpipe.tables.value_ranks import (
    Units,
    count_levels,
    fit_bins,
    fit_scale,
    inner_levels,
    levels_by_code,
    scale_names,
    settle_results,
    token_codes,
)
from ehrpipe.tensors.vocabulary import (
    DELIVERED_FILE,
    MIN_SUBJECTS,
    SPECIAL_CODES,
    SPECIAL_KINDS,
    SubjectCounts,
    Vocabulary,
    scale_name,
    unit_key,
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
    schema={
        "part": pl.String,
        "code": pl.String,
        "text": pl.String,
        "level": pl.Float64,
        "rows": pl.Int64,
    }
)


@dataclass(frozen=True)
class TrainRows:
    """What one partition gives to the vocabulary. No subject is in two partitions."""

    visits: pl.DataFrame
    events: pl.DataFrame  # with their `subject_index`
    traits: pl.DataFrame  # likewise

    @classmethod
    def of(
        cls, visits: pl.DataFrame, events: pl.DataFrame, traits: pl.DataFrame, in_train: pl.Series
    ) -> "TrainRows":
        """`in_train` says of each visit whether a model may learn from it, as it may from all of
        `traits`. A subject who has traits and no such visit gets an index below 0.
        """
        events = events.filter(in_train.gather(events["visit_index"]))
        events = events.with_columns(visits["subject_index"].gather(events["visit_index"]))
        visits = visits.filter(in_train)
        owners = visits.select("subject_id", "subject_index").unique()
        index = pl.col("subject_index").fill_null(
            -pl.col("subject_id").rank("dense").cast(pl.Int32)
        )
        return cls(visits, events, traits.join(owners, "subject_id", "left").with_columns(index))

    def settled(self, free_text: dict[str, tuple[str, ...]]) -> "TrainRows":
        events, traits = (settle_results(rows, free_text) for rows in (self.events, self.traits))
        return replace(self, events=events, traits=traits)

    def holders(self, column: str, filled: str) -> pl.DataFrame:
        """Each code, subject and `text` in this column once, of the rows that have `filled`."""
        found = (
            rows.select("code", "subject_index", filled, text=column).drop_nulls().drop(filled)
            for rows in (self.events, self.traits)
        )
        return concat_coded([rows.unique().cast({"text": pl.String}) for rows in found])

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
    for_units: Iterable[TrainRows],
    for_values: Iterable[TrainRows],
    for_codes: Iterable[TrainRows],
    settings: VocabularySettings,
    ancestry: Ancestry,
) -> Vocabulary:
    """In three passes over the partitions. The first two may skip those with no unit or result."""
    values = _fit_values(for_values, _fit_units(for_units, settings.min_subjects), settings)
    assert values.subjects
    settled = (rows.settled(values.free_text) for rows in for_codes)
    counts = tally((_count_entries(rows, values, ancestry) for rows in settled), "part", "code")
    # A bin says nothing that its code and edges do not, so it counts as many subjects as they do.
    binned = pl.col("code").str.replace(r"//Q\d+$", "")
    of_bins = binned.replace_strict(values.subjects.bins, default=0, return_dtype=pl.Int64)
    is_token = pl.col("part") == "codes"
    counts = counts.with_columns(
        subjects=pl.max_horizontal("subjects", pl.when(is_token).then(of_bins))
    )
    common = counts.filter(
        pl.col("rows") >= settings.min_count, pl.col("subjects") >= settings.min_subjects
    ).sort("rows", "code", descending=[True, False])
    tokens, kept = (int(frame.filter(is_token)["rows"].sum()) for frame in (counts, common))

    def subjects_of(part: str, special: tuple[str, ...] = ()) -> dict[str, int]:
        entries = common.filter(pl.col("part") == part, ~pl.col("code").is_in(list(special)))
        return dict(entries.select("code", "subjects").rows())

    codes, traits = subjects_of("codes", SPECIAL_CODES), subjects_of("traits")
    # A kind that only one subject has may be a stray cell, which must not be stored in a model.
    shared = [kind for kind in subjects_of("visit_kinds", SPECIAL_KINDS).items() if kind[1] > 1]
    kinds = dict(shared[:MAX_VISIT_KINDS])
    fitted = replace(
        values,
        codes=(*SPECIAL_CODES, *codes),
        traits=tuple(traits),
        visit_kinds=(*SPECIAL_KINDS, *kinds),
        subjects=replace(values.subjects, codes=codes, traits=traits, visit_kinds=kinds),
        min_subjects=settings.min_subjects,
        rare_share=round((tokens - kept) / max(tokens, 1), 2),
    )
    if not ancestry:
        return fitted
    rows = dict(counts.filter(is_token).select("code", "rows").rows())
    return with_ancestors(fitted, ancestry, rows, subjects_of("ancestors", SPECIAL_CODES))


def _count_entries(rows: TrainRows, values: Vocabulary, ancestry: Ancestry) -> pl.DataFrame:
    """Per `part` of the vocabulary and `code`: its `rows` and `subjects`."""
    chosen = rows.chosen_events()
    tokens = chosen.select(
        "subject_index", code=token_codes(chosen, values.bins, values.ranked_units)
    )
    entries = {
        "codes": tokens,
        "traits": rows.traits,
        "visit_kinds": rows.visits.drop_nulls("kind").with_columns(code="kind"),
    }
    counts = [
        frame.group_by("code")
        .agg(rows=pl.len(), subjects=pl.col("subject_index").n_unique())
        .with_columns(_CODE, part=pl.lit(part))
        for part, frame in entries.items()
    ]
    if ancestry:
        counts.append(ancestry.holders(chosen).with_columns(part=pl.lit("ancestors")))
    return pl.concat(counts, how="vertical_relaxed")


def _subjects(results: pl.DataFrame, *besides_code: str) -> pl.DataFrame:
    counts = results.group_by("code", *besides_code).agg(rows=pl.col("subject_index").n_unique())
    return counts.with_columns(_CODE)


def _fit_units(partitions: Iterable[TrainRows], min_subjects: int) -> dict[str, tuple[str, ...]]:
    """By code, the units that enough subjects have, commonest first.

    A code with only rare ones has the unit "", so that they are not ranked together. If it has
    just one, it is left out: its results are all alike, and the unit's name must not be stored.
    """

    def counted(rows: TrainRows) -> pl.DataFrame:
        results = rows.holders("unit", filled="value")
        keys = {unit: unit_key(unit) for unit in results["text"].unique()}
        return _subjects(results.with_columns(pl.col("text").replace(keys)), "text")

    counts = tally(
        chain([_NO_COUNTS.drop("part", "level")], map(counted, partitions)), "code", "text"
    )
    stated = counts.filter(pl.col("text") != "").sort("rows", "text", descending=[True, False])
    by_code = stated.group_by("code").agg(
        pl.col("text").filter(pl.col("rows") >= min_subjects), pl.len()
    )
    return {code: tuple(common or [""]) for code, common, n in by_code.rows() if common or n > 1}


def _fit_values(
    partitions: Iterable[TrainRows], units: Units, settings: VocabularySettings
) -> Vocabulary:
    """One with no codes yet. Bins go by the result that names a token, and scales by all."""
    extremes = _Extremes(settings.min_subjects)
    counted = (_count_values(rows, units, extremes) for rows in partitions)
    counts = tally(chain([_NO_COUNTS], counted), "part", "code", "text", "level")

    def part(name: str) -> pl.DataFrame:
        return counts.filter(pl.col("part") == name)

    def enough(name: str) -> dict[str, int]:
        kept = part(name).filter(pl.col("rows") >= settings.min_subjects)
        return dict(kept.select("code", "rows").rows())

    bin_subjects, scale_subjects = enough("bin_subjects"), enough("scale_subjects")
    mixed = {
        scale_name(code, unit, known): code
        for code, known in units.items()
        for unit in ("", *known)
        if len(known) > 1
    }
    # Tokens are known to be bins by their code, so a further unit has bins only if the first has.
    bin_subjects = {
        n: count for n, count in bin_subjects.items() if mixed.get(n, n) in bin_subjects
    }
    limits = extremes.limits()
    bins = {
        name: fit_bins(
            levels,
            rows,
            settings.value_bins,
            inner_levels(levels, *limits[name]),
            numbered_alike=name in mixed,
        )
        for name, levels, rows in levels_by_code(part("bin_levels"))
        if name in bin_subjects
    }
    scales = {
        name: fit_scale(levels, rows, inner_levels(levels, *limits[name]))
        for name, levels, rows in levels_by_code(part("scale_levels"))
        if name in scale_subjects
    }

    shared = pl.col("text").filter(pl.col("rows") >= max(settings.min_subjects, 2))
    is_note = (pl.col("text").str.len_chars() > MAX_CATEGORY_CHARACTERS) & (pl.col("rows") == 1)
    texts = part("categories").sort("rows", "text", descending=[True, False])
    wordy = texts.filter(((pl.len() > MAX_CATEGORIES) | is_note.any()).over("code"))
    usual_texts = wordy.group_by("code").agg(shared.head(MAX_CATEGORIES))
    common = enough("text_subjects") | scale_subjects
    return Vocabulary(
        SPECIAL_CODES,
        bins,
        scales,
        units={code: known[0] for code, known in units.items() if code in scales},
        free_text={code: tuple(texts) for code, texts in usual_texts.rows() if code in common},
        subjects=SubjectCounts(bins=bin_subjects, scales=scale_subjects),
        other_units={code: tuple(known[1:]) for code, known in units.items() if known[1:]},
    )


class _Extremes:
    """The lowest and highest results could single someone out, so no edge or point lies among them.

    They are counted in subjects, since one subject may have a hundred of them.
    """

    def __init__(self, min_subjects: int) -> None:
        self._rank = (min_subjects + 1) // 2  # the most that leaves a result between the two ends
        self._found = pl.DataFrame(
            schema={"code": pl.String, "low": pl.Float32, "high": pl.Float32}
        )

    def add(self, results: pl.DataFrame) -> None:
        value, rank = pl.col("value"), self._rank
        own = results.group_by("code", "subject_index").agg(low=value.min(), high=value.max())
        both = pl.concat([self._found, own.select(_CODE, "low", "high")])
        ends = both.group_by("code").agg(pl.col("low").bottom_k(rank), pl.col("high").top_k(rank))
        self._found = ends.explode("low", "high")

    def limits(self) -> dict[str, tuple[float, float]]:
        ends = self._found.group_by("code").agg(pl.col("low").max(), pl.col("high").min())
        return {code: (low, high) for code, low, high in ends.rows()}


def _count_values(rows: TrainRows, units: Units, extremes: _Extremes) -> pl.DataFrame:
    """One partition's counts, by `part`. Its values are also added to the extremes."""
    worded = rows.holders("value_text", filled="value_text")
    measured = pl.col("code").is_in(rows.events.drop_nulls("value")["code"].unique().implode())
    rows = replace(rows, events=rows.events.filter(measured, pl.col("value_text").is_null()))
    rows = rows.settled({})

    def by_unit(frame: pl.DataFrame) -> pl.DataFrame:
        frame = frame.select("code", "subject_index", "value", "unit").drop_nulls("value")
        return frame.select("subject_index", "value", code=scale_names(frame, units))

    chosen = by_unit(rows.chosen_events())
    values = concat_coded([by_unit(rows.events), by_unit(rows.traits)])
    extremes.add(values)

    parts = {
        "bin_levels": count_levels(chosen),
        "scale_levels": count_levels(values),
        "bin_subjects": _subjects(chosen),
        "scale_subjects": _subjects(values),
        "text_subjects": _subjects(worded),
        "categories": _subjects(worded, "text"),
    }
    named = (frame.with_columns(part=pl.lit(part)) for part, frame in parts.items())
    return pl.concat(named, how="diagonal")


def _has_any(kept: Frames[Any], *columns: str) -> bool:
    frames = (read_frame(kept, name, *columns) for name in ("events", "traits"))
    return any(column.count() for frame in frames for column in frame)


def vocabulary_of_subjects(
    kept: Sequence[Frames[Any]],
    settings: VocabularySettings,
    splits: SplitRule,
    hierarchies: Hierarchies,
    excluded: tuple[str, ...],
) -> Vocabulary:
    """From the subjects in `train`: their traits, and their visits before any `held_out_from`.

    Whoever has no visit before that date is not known yet, unless nobody ever has a visit.
    """
    cut = splits.settings.cut
    needs_a_visit = cut and any(len(read_frame(rows, "visits", "end")) for rows in kept)

    trained = [splits.subjects(rows).filter(split="train")["subject_id"] for rows in kept]

    def train_rows(*columns: str) -> Iterator[TrainRows]:
        """Of the partitions that have anything in these columns, or else of all."""
        for rows, train in zip(kept, trained, strict=True):
            advance(1)
            if columns and not _has_any(rows, *columns):
                continue
            visits, traits = read_frame(rows, "visits"), read_frame(rows, "traits")
            in_train = visits["subject_id"].is_in(train.implode())
            in_train &= visits["end"] < (cut or datetime.max)
            known = visits["subject_id"].filter(in_train) if needs_a_visit else train
            traits = traits.filter(pl.col("subject_id").is_in(known.implode()))
            events = read_frame(rows, "events", without=["occurred_at"])
            events, traits = (without_excluded(some, excluded) for some in (events, traits))
            yield TrainRows.of(visits, events, traits, in_train)

    ancestry = Ancestry(hierarchies, kept)
    ancestry.refuse_unfit_tables()
    # A handful of subjects would keep no code, and their model is unfit to share anyway.
    if sum(map(len, trained)) < MIN_SUBJECTS:
        settings = replace(settings, min_subjects=1)
    passes = train_rows("unit"), train_rows("value", "value_text"), train_rows()
    with progress("vocabulary", "parts", len(passes) * len(kept)) as advance:
        return replace(fit_vocabulary(*passes, settings, ancestry), excluded=excluded)


def reused_vocabulary(
    frozen: Vocabulary,
    kept: Sequence[Frames[Any]],
    hierarchies: Hierarchies,
    excluded: tuple[str, ...],
) -> Vocabulary:
    """One that was fitted without ancestors stays without them, so its models keep their risks."""
    if frozen.excluded != excluded:  # a copy would have to index its codes anew
        frozen = replace(frozen, excluded=excluded)
    return Ancestry(hierarchies, kept).for_delivery(frozen) if frozen.hierarchy else frozen


@dataclass(frozen=True)
class VocabularyFacts:
    size: int
    digest: str


def store_vocabulary(vocabulary: Vocabulary, folder: Path) -> VocabularyFacts:
    vocabulary.save(folder)
    if vocabulary.delivered:
        (folder / DELIVERED_FILE).write_text(json.dumps(vocabulary.delivered), encoding="utf-8")
    return VocabularyFacts(len(vocabulary), vocabulary.digest)


@stage(version=7, name="vocabulary")
def fit(
    folder: Path,
    kept_rows: Sequence[Entry[None]],
    settings: VocabularySettings,
    splits: SplitRule,
    ancestors: Hierarchies,
    excluded_inputs: tuple[str, ...],
) -> VocabularyFacts:
    fitted = vocabulary_of_subjects(kept_rows, settings, splits, ancestors, excluded_inputs)
    return store_vocabulary(fitted, folder)


@stage(version=4, name="vocabulary")
def reuse(
    folder: Path,
    frozen_vocabulary: Digested[Vocabulary],
    kept_rows: Sequence[Entry[None]],
    ancestors: Hierarchies,
    excluded_inputs: tuple[str, ...],
) -> VocabularyFacts:
    """It needs the rows only where there are tables of ancestors."""
    reused = reused_vocabulary(frozen_vocabulary.value, kept_rows, ancestors, excluded_inputs)
    return store_vocabulary(reused, folder)
