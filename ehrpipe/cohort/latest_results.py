"""What a landmark knew of each test and diagnosis, in the source's own values and never in bins.

It goes by the tokens that the landmark reads, so it shows nothing that the model could not see.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from ehrpipe.model.explaining import Reason
from ehrpipe.model.scoring import Scorer
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import CODE_AS_TEXT, verified_frame, visits_of_tokens
from ehrpipe.tensors.shards import Shard
from ehrpipe.tensors.vocabulary import EMPTY, UNK, Vocabulary

BIN = r"//Q\d+$"
_RESULT = (
    "subject_id",
    pl.col("code", "value_text", "unit").cast(pl.String),
    pl.col("value", "value_bound"),
)
# A result in words is a code of its own to the model, as in `LAB//NITRITE//positive`.
_WITH_WORDS = pl.concat_str("code", "value_text", separator="//", ignore_nulls=True)
# Of a test's rows, the latest that has a result comes last.
_BY_RECENCY = (pl.col("value").is_not_null() | pl.col("value_text").is_not_null(), "time")


@dataclass(frozen=True)
class Records:
    """Some subjects of one partition."""

    steps: pl.DataFrame
    tokens: pl.DataFrame
    results: pl.DataFrame  # the rows that have a number or words
    traits: pl.DataFrame

    @classmethod
    def read(cls, kept: Entry[Any], tokens: Entry[Any], subjects: pl.Series) -> Self:
        is_wanted = pl.col("subject_id").is_in(subjects.implode())

        def owners(visits: pl.DataFrame, *columns: str) -> pl.DataFrame:
            numbered = visits.with_row_index("visit_index").filter(is_wanted)
            return numbered.select("visit_index", "subject_id", *columns)

        steps = verified_frame(*visits_of_tokens(kept, tokens))
        steps = steps.with_columns(is_partial=pl.coalesce("^is_partial$", False))
        steps = owners(steps, "subject_index", "is_partial")
        own = verified_frame(tokens, "tokens").join(steps, "visit_index", maintain_order="left")
        visits = owners(verified_frame(kept, "visits"))
        events = verified_frame(kept, "events").join(visits, "visit_index", maintain_order="left")
        in_open_stays = verified_frame(kept, "withheld").filter(is_wanted, "is_input")
        results = pl.concat(
            [events.select(*_RESULT, time="known_at"), in_open_stays.select(*_RESULT, "time")]
        )
        traits = verified_frame(kept, "traits").filter(is_wanted).select(*_RESULT)
        return cls(steps, own.with_columns(CODE_AS_TEXT), results.filter(_BY_RECENCY[0]), traits)

    def latest(self, visit_index: pl.Series, vocabulary: Vocabulary) -> pl.DataFrame:
        """A row for each of these landmarks and each `entry` of the vocabulary that it reads.

        `code` is the entry without any result in words. Traits have no `time`. An entry
        `stands_in` for a code that the vocabulary lacks, as its ancestor or equivalent.
        """
        landmarks = self.steps.filter(pl.col("visit_index").is_in(visit_index.implode()))
        landmarks = landmarks.select("subject_id", "subject_index", landmark="visit_index")
        step, landmark = pl.col("visit_index"), pl.col("landmark")
        entries = pl.Series(vocabulary.base_codes).gather(vocabulary.base_ids)
        has_value = pl.col("value").is_not_null()
        tokens = (
            self.tokens.join(landmarks.drop("subject_id"), "subject_index", maintain_order="left")
            .filter((step == landmark) | ((step < landmark) & ~pl.col("is_partial")))
            .filter(~pl.col("code_id").is_in([EMPTY, UNK]))
            .select(
                "landmark",
                "subject_id",
                entry=pl.lit(entries).gather("code_id"),
                spelled=pl.col("code").str.replace(BIN, ""),
                token_value="value",
                time=pl.when(has_value)
                .then("known_at")
                .otherwise(pl.coalesce("^last_known_at$", "known_at")),
            )
            .sort(pl.col("token_value").is_not_null(), "time", maintain_order=True)
            .unique(["landmark", "entry"], keep="last", maintain_order=True)
        )
        # A token has lost its unit and its words, and `>50` has become a number just above 50.
        distance = (pl.col("value") - pl.col("token_value")).abs()
        timed = (
            tokens.join(
                self.results.with_columns(spelled=_WITH_WORDS),
                ["subject_id", "spelled", "time"],
                "left",
                maintain_order="left_right",
            )
            .sort(distance, nulls_last=True, maintain_order=True)
            .unique(["landmark", "entry"], keep="first", maintain_order=True)
        )
        known = pl.Series(vocabulary.traits, dtype=pl.String).implode()
        traits = self.traits.with_columns(entry=_WITH_WORDS).filter(pl.col("entry").is_in(known))
        traits = traits.unique(["subject_id", "entry"], keep="last", maintain_order=True)
        rows = pl.concat([timed, traits.join(landmarks, "subject_id")], how="diagonal")
        # Where the entry is an ancestor, the number is that of another code.
        is_own = pl.col("entry") == _WITH_WORDS
        return rows.select(
            "landmark",
            "entry",
            pl.when(is_own).then("code").otherwise("entry").alias("code"),
            pl.when(is_own).then(pl.col("value", "value_bound", "value_text", "unit")),
            "time",
            stands_in=pl.col("spelled") != pl.col("entry"),
        )


def explanations(
    scorer: Scorer, shard: Shard, records: Records, visit_index: Sequence[int], outcome: int
) -> Iterator[pl.DataFrame]:
    """For each visit, a row for each test, diagnosis or trait, by how much it moves the risk."""
    latest = records.latest(pl.Series(visit_index, dtype=pl.UInt32), scorer.vocabulary)
    by_landmark = latest.partition_by("landmark", as_dict=True)
    each = [by_landmark.get((visit,), latest.clear()) for visit in visit_index]
    tests = [dict(own["entry", "code"].rows()) for own in each]
    return map(_with_results, scorer.reasons_of_each(shard, visit_index, outcome, tests), each)


def _with_results(reasons: list[Reason], latest: pl.DataFrame) -> pl.DataFrame:
    moves = pl.DataFrame(
        [(reason.code, reason.description, reason.risk_added) for reason in reasons],
        {"code": pl.String, "description": pl.String, "risk_added": pl.Float64},
        orient="row",
    )
    sign = pl.col("value_bound").replace_strict({1: ">", -1: "<"}, default=None)
    bounded = sign + pl.col("value").cast(pl.String).str.strip_suffix(".0")
    results = (
        latest.sort(*_BY_RECENCY, "entry")
        .unique("code", keep="last")
        .select("code", "value", pl.coalesce("value_text", bounded), "unit", "time")
    )
    return moves.join(results, "code", "left", maintain_order="left")
