"""The Charlson and Elixhauser indices of each landmark, from the diagnoses known by then.

`pycomorb` has the code lists, the weights and the rules of precedence.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from ehrpipe.cohort.partition import LANDMARK, VISIBLE_AT, at_landmarks, partition_tables
from ehrpipe.engine.stage import stage
from ehrpipe.errors import UsageError
from ehrpipe.sources.cells.times import TIME
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import read_frame
from ehrpipe.tables.icd import diagnosis_revisions

_CODE = pl.col("code").cast(pl.String)
_COLUMNS: dict[str, Any] = {
    "code_col": "icd",
    "icd_version": "icd9_10",
    "icd_version_col": "version",
}


def _coded(kept: Entry[None]) -> pl.LazyFrame:
    """Each code with the time at which it was known: before and after any roll-up, input or not."""
    tables = partition_tables(kept)
    visits = tables.visits.lazy().select("subject_id", visit_start="start", visit_end="end")
    placed = (
        rows.select("visit_index", _CODE, time="known_at", time_is_date="known_at_is_date").join(
            visits.with_row_index("visit_index"), "visit_index"
        )
        for rows in (tables.events, tables.unrolled)
    )
    withheld = tables.withheld.lazy().with_columns(visit_end=pl.lit(None, TIME))
    timed = (*placed, withheld, withheld.with_columns(code="source_code"))
    return pl.concat(
        [
            *(rows.select("subject_id", _CODE, since=VISIBLE_AT) for rows in timed),
            tables.traits.lazy().select("subject_id", _CODE, since=pl.datetime(1, 1, 1)),
        ]
    ).drop_nulls()


def _scores(rows: pl.DataFrame, *, with_categories: bool = False) -> pl.DataFrame:
    """By `id`. The rows also have `icd`, `version` and `age`."""
    from pycomorb import CharlsonComorbidityIndex, ElixhauserComorbidityIndex

    charlson = CharlsonComorbidityIndex(rows, **_COLUMNS, return_categories=with_categories)
    elixhauser = ElixhauserComorbidityIndex(rows, **_COLUMNS, return_categories=with_categories)
    scores: pl.DataFrame = charlson.join(elixhauser, "id")
    return scores


def _diagnoses(codes: Sequence[str]) -> pl.DataFrame:
    """Of these codes, those that count towards an index."""
    revisions = diagnosis_revisions(codes)
    if not revisions:
        raise UsageError(
            "evaluation.compare: a comorbidity index needs ICD-9 or ICD-10 diagnoses, and no code "
            'is one. Spell them as in "DX//ICD10//{code}", or leave the index out.'
        )
    rows = pl.DataFrame({"id": list(revisions), "version": list(revisions.values())}).with_columns(
        icd=pl.col("id").str.split("//").list.last(), version="ICD-" + pl.col("version"), age=0
    )
    counted = _scores(rows, with_categories=True).filter(pl.any_horizontal(pl.exclude("id") != 0))
    return rows.join(counted, "id", "semi").select("icd", "version", code="id")


def _indices(landmarks: pl.DataFrame, coded: pl.LazyFrame, diagnoses: pl.DataFrame) -> pl.DataFrame:
    """A score changes only with a new diagnosis or age, so each such state is scored once."""
    firsts = coded.join(diagnoses.lazy(), "code").group_by("subject_id", "icd", "version")
    known = firsts.agg(pl.min("since")).collect()
    changes = known.select("subject_id", changed="since").unique()
    state = ["subject_id", "changed", "age"]
    landmarks = at_landmarks(landmarks, changes, "changed")
    states = landmarks.select(state).unique().with_row_index("id")
    had = states.join(known, "subject_id").filter(pl.col("since") <= pl.col("changed"))
    blank = states.with_columns(version=pl.lit("ICD-10"))  # so a state with no code is scored too
    scores = _scores(pl.concat([had, blank], how="diagonal"))
    scored = states.join(scores, "id")
    return landmarks.join(scored, state, "left", nulls_equal=True, maintain_order="left").select(
        charlson="Charlson Comorbidity Index",
        charlson_age="Charlson Age-Comorbidity Score",
        elixhauser="Elixhauser Comorbidity Index",
    )


@stage(version=1)
def comorbidity(
    folder: Path, kept_rows: Sequence[Entry[None]], labels: Sequence[Entry[None]]
) -> None:
    """A row for each row of the label files, laid end to end."""
    codes = pl.concat(_coded(kept).select("code").unique().collect() for kept in kept_rows)
    diagnoses = _diagnoses(codes["code"].unique().sort().to_list())
    landmarks = (read_frame(own, "labels")["subject_id", LANDMARK.name, "age"] for own in labels)
    parts = zip(landmarks, map(_coded, kept_rows), strict=True)
    indices = pl.concat(_indices(*part, diagnoses).cast(pl.Int32) for part in parts)
    indices.write_parquet(folder / "indices.parquet")
