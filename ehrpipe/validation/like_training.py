"""Whether a delivery that is to be scored looks like the data that the model was trained on.

Everything is compared as a rate, and only where the delivery is large enough to tell, so that the
records of a single patient pass.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from ehrpipe.model.training_profile import (
    OTHER_UNITS,
    UNUSUAL_UNIT,
    TableProfile,
    TrainingProfile,
    unit_shares,
)
from ehrpipe.tables.value_ranks import normal_scores
from ehrpipe.tensors.vocabulary import EMPTY, UNK, Vocabulary, unit_key
from ehrpipe.validation.checks import NEEDS_MANY, Measure, list_names

_NEARLY_ALL = 0.9  # of the subjects
_CHANCE = 1e-3  # what a sound delivery would show less often than this is taken for a fault
_ENOUGH_SUBJECTS = 10
_TAIL_SCORE = 1.6  # a normal score beyond which lie about 5% of the training values
_MOST_IN_TAIL, _SUBJECTS_IN_TAIL, _LOPSIDED = 0.8, 5, 0.3
_ENOUGH_RESULTS = 20
_CODES_OF_A_SUBJECT = 5


def count_tables(
    tokens: pl.DataFrame, traits: pl.DataFrame, in_train: pl.Series, vocabulary: Vocabulary
) -> pl.DataFrame:
    """Per block of one partition. `in_train` says of each visit whether it is in train."""
    is_trait = pl.col("code").cast(pl.String).is_in(list(vocabulary.traits))
    coded = tokens.select("block", "subject_index", "code", "code_id", "visit_index")
    coded = coded.filter(pl.col("code_id") != EMPTY)
    rows = [
        coded.select(
            "block",
            "code",
            subject="subject_index",
            is_unknown=pl.col("code_id") == UNK,
            is_new=~in_train.gather(coded["visit_index"]),
        ),
        # A trait with a result in words is known by that result, so only numbers can be looked up.
        traits.select(
            "block",
            "code",
            subject=pl.col("subject_id").rank("dense"),
            is_unknown=~is_trait & pl.col("value_text").is_null() & bool(vocabulary.traits),
            is_new=True,
        ),
    ]
    unknown, new = pl.col("is_unknown"), pl.col("is_new")
    counts = {
        "subjects": pl.col("subject").n_unique(),
        "codes": pl.col("code").n_unique(),
        "tokens": pl.len(),
        "unknown": unknown.sum(),
        "new_tokens": new.sum(),
        "new_unknown": (new & unknown).sum(),
    }
    by_block = (frame.group_by("block").agg(**counts).sort("block") for frame in rows)
    return pl.concat(by_block).cast({"block": pl.Int64})


def count_tails(tokens: pl.DataFrame, traits: pl.DataFrame, vocabulary: Vocabulary) -> pl.DataFrame:
    """Per code with a scale: its values, their subjects, and those in each tail of the scale."""
    score = pl.col("score")
    counts = {
        "values": pl.len(),
        "subjects": pl.col("subject").n_unique(),
        "low": (score <= -_TAIL_SCORE).sum(),
        "high": (score >= _TAIL_SCORE).sum(),
    }
    scores = normal_scores(traits, vocabulary.scales, vocabulary.ranked_units)
    static = traits.select(pl.col("code").cast(pl.String), subject="subject_id", score=scores)
    frames = [static.filter(score.is_not_nan()).group_by("code").agg(**counts)]
    if "mean" in tokens.columns:
        valued = tokens.select("code_id", subject="subject_index", score="mean")
        valued = valued.filter(score.is_not_nan())
        by_code = valued.group_by(code=pl.Series(vocabulary.base_ids)[valued["code_id"]]).agg(
            **counts
        )
        frames.append(by_code.with_columns(code=pl.Series(vocabulary.base_codes)[by_code["code"]]))
    return pl.concat(frames).sort("code", maintain_order=True)  # a trait may be a token too


@dataclass(frozen=True)
class DeliveryCounts:
    """What the comparison needs of a whole delivery."""

    subjects: int
    visits: int
    kept_rows: Mapping[str, int]  # of the input tables that were delivered
    static: Sequence[str]  # the tables of traits, whose rows go by subject and not by visit
    tables: Mapping[str, Mapping[str, int]]  # the sums of `count_tables`
    tails: pl.DataFrame
    units: pl.DataFrame  # code, unit, len
    counted: str = "rows were kept"
    scored_subjects: int | None = None  # with a landmark, where no others have tokens
    rows_per_visit: Mapping[str, float] = field(default_factory=dict)  # if `kept_rows` are tokens
    by_history: Sequence[str] = ()  # the tables of which a landmark may know little, if it is early

    def per(self, landmarks: int) -> "DeliveryCounts":
        """For landmarks inside stays, what they know: a stay in progress lacks its later rows."""
        whole = {table: rows / max(self.visits, 1) for table, rows in self.kept_rows.items()}
        known = {
            table: rows if table in self.static else self.count(table, "tokens")
            for table, rows in self.kept_rows.items()
        }
        return replace(
            self,
            visits=landmarks,
            kept_rows=known,
            counted="entries reach the model",
            rows_per_visit=whole,
        )

    def size(self, table: str) -> int:
        return self.subjects if table in self.static else self.visits

    def count(self, table: str, name: str) -> int:
        return self.tables.get(table, {}).get(name, 0)


def _share(part: int, whole: int) -> float:
    """Never 0 or 1, which no sample can show."""
    return (part + 1) / (whole + 2)


def _in_a_tail() -> pl.Expr:
    return pl.max_horizontal("low", "high") / pl.col("values")


def training_profile(counts: DeliveryCounts, vocabulary: Vocabulary) -> TrainingProfile:
    tables = {
        table: TableProfile(
            rows_each=rows / max(counts.size(table), 1),
            subject_share=_share(counts.count(table, "subjects"), counts.subjects),
            unknown_share=_share(*(counts.count(table, n) for n in ("new_unknown", "new_tokens"))),
            rows_per_visit=counts.rows_per_visit.get(table),
        )
        for table, rows in counts.kept_rows.items()
        if rows
    }
    holders = vocabulary.subjects.scales if vocabulary.subjects else {}
    steady = counts.tails.filter(_in_a_tail() < _LOPSIDED)["code"]
    return TrainingProfile(
        tables,
        unit_shares(counts.units.rows(), {*vocabulary.scales, *vocabulary.bins}),
        [code for code in steady if holders.get(code, 0) >= _ENOUGH_SUBJECTS],
    )


def chance_of_at_most(seen: int, trials: int, share: float) -> float:
    """Chernoff's bound on a binomial tail. It is exact where nothing was seen."""
    rate = seen / max(trials, 1)
    if rate >= share:
        return 1.0
    parts = ((rate, share), (1 - rate, 1 - share))
    return math.exp(-trials * sum(p * math.log(p / q) for p, q in parts if p))


def _volume(table: str, usual: TableProfile, counts: DeliveryCounts) -> Measure:
    """Rows come in bunches, so it is the number of subjects that decides whether we can tell."""
    rows, expected = counts.kept_rows[table], round(usual.rows_each * counts.size(table))
    if counts.subjects == 1:
        is_unusual = not rows and usual.subject_share >= _NEARLY_ALL
        detail = f"This subject has no row, and {usual.subject_share:.0%} of training's had some."
        measure = Measure(f"training_volume:{table}", 1, 1, detail, advisory=True, unit="tables")
        return measure if is_unusual else Measure(measure.name, 0, 0, NEEDS_MANY)
    is_whole = counts.scored_subjects is None or table in counts.static
    with_tokens = counts.subjects if is_whole else counts.scored_subjects or 0
    with_rows = with_tokens if counts.rows_per_visit else counts.subjects
    chance = chance_of_at_most(counts.count(table, "subjects"), with_tokens, usual.subject_share)
    if usual.subject_share * with_rows < _ENOUGH_SUBJECTS and chance > _CHANCE:
        return Measure(f"training_volume:{table}", 0, 0, "Too few subjects to tell.")
    detail = f"{rows:,} {counts.counted}, where the training data would have {expected:,}."
    # If the table itself is full, these landmarks merely have few visits behind them.
    is_full = counts.rows_per_visit.get(table, 0) > (usual.rows_per_visit or 0) / 2
    missing, is_early = max(expected - rows, 0), is_full and table in counts.by_history
    return Measure(f"training_volume:{table}", missing, expected, detail, advisory=is_early)


def _codes(table: str, usual: TableProfile, counts: DeliveryCounts) -> Measure:
    """Of the tokens that the model would usually know, those that it does not."""
    tokens, known_share = counts.count(table, "tokens"), 1 - usual.unknown_share
    known, expected = tokens - counts.count(table, "unknown"), round(known_share * tokens)
    # A subject's codes repeat, so a few of them say as much as all.
    trials = min(tokens, _CODES_OF_A_SUBJECT * counts.count(table, "subjects"))
    clear = chance_of_at_most(known * trials // max(tokens, 1), trials, known_share) <= _CHANCE
    if counts.subjects == 1:  # whose rare disease may well fill most of a table with rare codes
        clear &= not known and counts.count(table, "codes") >= _CODES_OF_A_SUBJECT
    detail = f"The model knows {known:,} of {tokens:,} tokens, and usually {known_share:.0%}."
    missing = max(expected - known, 0)
    return Measure(f"training_codes:{table}", missing, expected, detail, advisory=not clear)


def _units(profile: TrainingProfile, units: pl.DataFrame) -> Measure:
    """A code has changed where most of its results are in a unit that training hardly had."""
    usual = profile.units
    now = units.drop_nulls().filter(pl.col("code").is_in(list(usual))).sort("len", descending=True)
    changed, clear = [], False
    for (code,), rows in now.partition_by("code", as_dict=True).items():
        # An older model may have stored two spellings of one unit. The commoner one counts.
        rising = sorted(usual[code].items(), key=lambda item: item[1])
        had, other = {unit_key(u): share for u, share in rising}, usual[code].get(OTHER_UNITS, 0)
        shares = np.array([had.get(unit_key(unit), other) for unit in rows["unit"]])
        odd = rows.filter(shares < UNUSUAL_UNIT)
        if 2 * odd["len"].sum() > rows["len"].sum():
            before = max(usual[code], key=lambda unit: usual[code][unit])
            changed.append(f"{code} in {odd['unit'][0]}, not {before}")
            always_one = len(usual[code]) == 1 and code in profile.scaled_codes
            clear |= always_one or odd["len"].sum() >= _ENOUGH_RESULTS
    total = now["code"].n_unique()
    return Measure("training_units", len(changed), total, list_names(changed), advisory=not clear)


def _values(scaled: Sequence[str], tails: pl.DataFrame) -> Measure:
    """Finds a change of unit that no column tells of."""
    enough = tails.filter(pl.col("code").is_in(scaled), pl.col("subjects") >= _SUBJECTS_IN_TAIL)
    shifted = enough.filter(_in_a_tail() >= _MOST_IN_TAIL)
    names = (
        f"{code} ({'lower' if low > high else 'higher'})"
        for code, low, high in shifted.select("code", "low", "high").rows()
    )
    return Measure("training_values", len(shifted), len(enough), list_names(names))


def familiarity_measures(
    usual: TrainingProfile, counts: DeliveryCounts, mapped: Sequence[str]
) -> Iterator[Measure]:
    """`mapped` names this delivery's blocks. Another site's mapping may name them otherwise."""
    for table, rates in usual.tables.items():
        absent = table not in counts.kept_rows
        unmapped = table not in mapped
        why = "The mapping has no block of this name." if unmapped else "It is missing."
        detail = why if absent else ""
        yield Measure(f"training_table:{table}", int(absent), 1, detail, advisory=unmapped)
        if not absent:
            yield _volume(table, rates, counts)
            yield _codes(table, rates, counts)
    for table in sorted(counts.kept_rows.keys() - usual.tables.keys()):
        yield _codes(table, TableProfile(0, 0, unknown_share=0.5), counts)
    yield _units(usual, counts.units)
    yield _values(usual.scaled_codes, counts.tails)
