"""What was known of each subject at their first landmark, for Table 1. It holds patient data."""

from dataclasses import dataclass

import polars as pl

from ehrpipe.cohort.latest_results import Records
from ehrpipe.config.mapping import ATTRIBUTE
from ehrpipe.registry import history
from ehrpipe.results import tables
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.store.stage_frames import verified_frame
from ehrpipe.tensors.vocabulary import Vocabulary, scale_name

MOST_CODES = 20  # with values, and as many without
_CANDIDATES = 500  # the vocabulary's commonest codes, which bounds the memory


@dataclass(frozen=True)
class Characteristics:
    landmarks: pl.DataFrame  # a label row for each subject of each split, numbered by `row`
    results: pl.DataFrame  # `row`, `code`, `name`, `value` and `unit`; the commonest codes first
    attributes: dict[str, str]  # by name, the columns of `landmarks` that a report may show
    predictors: int  # the vocabulary's codes and traits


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


def _commonest(results: pl.DataFrame) -> pl.DataFrame:
    codes = results.group_by("code").agg(
        pl.len(), has_values=pl.col("value").is_not_null().mean() >= 0.5
    )
    codes = codes.sort("has_values", "len", "code", descending=[True, True, False])
    chosen = codes.filter(pl.int_range(pl.len()).over("has_values") < MOST_CODES)
    rows = chosen.drop("len").join(results, "code", maintain_order="left")
    return rows.with_columns(pl.when("has_values").then("value")).drop("has_values")


def characteristics(out: Folder, record: Record) -> Characteristics:
    vocabulary = Vocabulary.load(record.entry(out, "vocabulary").verified())
    candidates = pl.Series([*vocabulary.base_codes[:_CANDIDATES], *vocabulary.traits]).implode()
    firsts: list[pl.DataFrame] = []
    found: list[pl.DataFrame] = []
    for index, entry in enumerate(tables.label_entries(out, record)):
        labels = verified_frame(entry, "labels")
        labels = labels.filter(pl.struct("subject_id", "split").is_first_distinct())
        labels = labels.with_row_index("row", sum(map(len, firsts)))
        kept, tokens = (tables.partition_entry(out, record, s, index) for s in ("ingest", "tokens"))
        places = labels.select("row", landmark=pl.col("visit_index").cast(pl.UInt32))
        records = Records.read(kept, tokens, labels["subject_id"])
        latest = records.latest(places["landmark"], vocabulary)
        latest = latest.filter(pl.col("entry").is_in(candidates)).join(places, "landmark")
        found.append(latest.drop("landmark", "time").rename({"code": "test", "entry": "code"}))
        firsts.append(labels)
    results = _commonest(_in_usual_unit(pl.concat(found), vocabulary))
    described = results.select(code="test").select(tables.description_of_code(out, record))
    name = pl.concat_str(
        pl.coalesce(described.to_series(), "test"), "value_text", separator=": ", ignore_nulls=True
    )
    stands_in = pl.col("stands_in").any().over("code")
    name += pl.when(stands_in).then(pl.lit(", with rarer codes read as it")).otherwise(pl.lit(""))
    landmarks, groups = pl.concat(firsts), history.config_of(record).evaluation.groups
    return Characteristics(
        landmarks,
        results.select("row", "code", "value", "unit", name=name),
        {name: ATTRIBUTE + name for name in groups if ATTRIBUTE + name in landmarks},
        sum(not code.startswith("[") for code in vocabulary.base_codes) + len(vocabulary.traits),
    )
