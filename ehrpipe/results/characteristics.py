"""What was known of each subject at their first landmark, for Table 1. It holds patient data."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.model.tabular.examples import FEWEST_LANDMARKS
from ehrpipe.results.stored_run import StoredRun
from ehrpipe.store.stage_frames import verified_frame
from ehrpipe.tensors.vocabulary import Vocabulary, scale_name

MOST_CODES = 20  # with values, and as many without


@dataclass(frozen=True)
class Characteristics:
    landmarks: pl.DataFrame  # a label row for each subject of each split
    results: pl.DataFrame  # `row` of those, `code`, `name`, `value` and `unit`; commonest first
    attributes: dict[str, str]  # by name, the columns of `landmarks` that a report may show
    indices: list[str]  # its columns that hold a comorbidity index
    predictors: int  # the codes and traits that enough of them have to be fitted


def _in_usual_unit(results: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    """A value in another unit cannot be averaged with the rest, and counts as missing."""
    pairs = results.select("code", "unit").unique()
    is_usual = [
        scale_name(code, unit, vocabulary.ranked_units.get(code, ())) == code
        for code, unit in pairs.rows()
    ]
    usual = pairs.with_columns(is_usual=pl.Series(is_usual, dtype=pl.Boolean))
    results = results.join(usual, ["code", "unit"], nulls_equal=True)
    return results.filter(pl.col("is_usual") | pl.col("value").is_null()).drop("is_usual")


def _first_landmarks(run: StoredRun) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """For each partition, those labels and their latest results. `row` counts all label rows."""
    start = 0
    for partition, entry in zip(run.partitions, run.label_entries(), strict=True):
        labels = verified_frame(entry, "labels").with_row_index("row", start)
        start += len(labels)
        if run.record.has("unseen"):  # an evaluation leaves out what its model learnt from
            labels = labels.filter(split="held_out")
        labels = labels.filter(pl.struct("subject_id", "split").is_first_distinct())
        places = labels.select("row", landmark=pl.col("visit_index").cast(pl.UInt32))
        records = partition.records(labels["subject_id"])
        latest = records.latest(places["landmark"], run.vocabulary).join(places, "landmark")
        yield labels, _in_usual_unit(latest, run.vocabulary)


def _count_entries(run: StoredRun) -> pl.DataFrame:
    """Commonest first. It is a pass of its own, so that only the chosen entries need memory."""
    counts = pl.concat(
        latest.group_by("entry").agg(subjects=pl.len(), values=pl.col("value").count())
        for _, latest in _first_landmarks(run)
    )
    counts = counts.group_by("entry").sum()
    counts = counts.with_columns(has_values=2 * pl.col("values") >= pl.col("subjects"))
    return counts.sort("has_values", "subjects", "entry", descending=[True, True, False])


def characteristics(run: StoredRun) -> Characteristics:
    counts, settings = _count_entries(run), run.config.evaluation
    chosen = counts.filter(pl.int_range(pl.len()).over("has_values") < MOST_CODES)
    parts = [
        (labels, latest.join(chosen, "entry", "semi")) for labels, latest in _first_landmarks(run)
    ]
    landmarks, results = (pl.concat(frames) for frames in zip(*parts, strict=True))
    indices = pl.DataFrame()
    if comorbidity := run.verified("comorbidity"):
        stored = pl.read_parquet(comorbidity.file("indices.parquet"))
        indices = stored[landmarks["row"]].select(n for n in settings.compare if n in stored)
    stands_in = pl.col("stands_in").any().over("entry")
    test = pl.coalesce(run.description_of_code(), "code")
    results = chosen.join(results, "entry", maintain_order="left").select(
        "unit",
        row=pl.lit(landmarks["row"]).search_sorted(pl.col("row")),
        code="entry",
        value=pl.when("has_values").then("value"),
        name=pl.concat_str(test, "value_text", separator=": ", ignore_nulls=True)
        + pl.when(stands_in).then(pl.lit(", with rarer codes read as it")).otherwise(pl.lit("")),
    )
    return Characteristics(
        landmarks.with_columns(indices),
        results,
        {name: ATTRIBUTE + name for name in settings.groups if ATTRIBUTE + name in landmarks},
        indices.columns,
        len(counts.filter(pl.col("subjects") >= FEWEST_LANDMARKS)),
    )
