"""What the linear and boosted families know of a landmark: one sparse row, from its past alone.

The columns follow from the vocabulary, so nothing here is fitted. In order, they are `PERSON`,
`RECORD`, two for each kind of visit, two for each trait, `PER_CODE` for each code, and then each of
`TRENDS` for all codes. Stored models index them, so a new column goes at the end. Values are the
shard's normal scores, so an absent one reads as 0, which is the median.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse, special

from ehrpipe.durations import in_words
from ehrpipe.indices import Indices, offsets_of, opens_run, spans
from ehrpipe.model.tabular.chains import SECONDS_PER_DAY, Chains, Numbers, Steps
from ehrpipe.tensors.shards import SEXES, SUMMARIES, Shard
from ehrpipe.tensors.vocabulary import PAD, Vocabulary

AGE_KNOTS_YEARS = (18, 50, 65, 80)
PERSON = (
    *("age", *(f"age past {knot}" for knot in AGE_KNOTS_YEARS), "female", "male"),
    *("first visit", "earlier visits", "visits in the past year", "days since the last visit"),
)
RECORD = ("days of record", "length of stay", "codes so far", "codes in this visit")
PER_KIND = ("this visit", "visits so far")
PER_TRAIT = ("present", "value")
PRESENCE = ("seen", "count", "in this visit", "in the first visit", "early onset", "recency")
VALUES = ("last", "first", "mean", "lowest", "highest", "recent", "spread", "change", "extremity")
PER_CODE = (*PRESENCE, *VALUES)

# In a trend, a result's weight falls by a factor of e over one of these times.
TREND_DAYS = (0.25, 1, 4, 14, 60, 365, 1460)
PER_TREND = ("mean", "change", "results")
TRENDS = (
    "freshness",
    *(f"{name} over {in_words(days)}" for days in TREND_DAYS for name in PER_TREND),
)

# How each measure is worked out, for `run.coefficients()`. A score is a value's normal score.
MEANINGS = {
    "age": "(age in whole years - 60) / 10",
    **{f"age past {k}": f"max(age in whole years - {k}, 0) / 10" for k in AGE_KNOTS_YEARS},
    **{sex: f"1 if {sex}" for sex in ("female", "male")},
    "first visit": "1 in the first visit",
    "earlier visits": "ln(1 + earlier visits)",
    "visits in the past year": "ln(1 + earlier visits that ended in the past 365 days)",
    "days since the last visit": "ln(1 + days since the last visit ended) / 2",
    "days of record": "ln(1 + days since the first step ended / 365)",
    "length of stay": "ln(1 + days of this stay so far)",
    "codes so far": "ln(tokens so far)",
    "codes in this visit": "ln(tokens in this visit)",
    "this visit": "1 if this visit is of that kind",
    "visits so far": "ln(1 + visits of that kind so far)",
    "present": "1 if the subject has the trait",
    "value": "the trait's normal score",
    "seen": "1 if it was ever recorded",
    "count": "ln(its rows so far), or 0 with none",
    "in this visit": "1 if it was recorded in this visit",
    "in the first visit": "1 if it was recorded in the first visit",
    "early onset": "0.5 ^ (visits before its first record), or 0 if there were none",
    "recency": "(1 + days since it was last recorded) ^ -0.25",
    **{name: f"its {name} normal score" for name in ("last", "first", "lowest", "highest")},
    "mean": "the mean over steps of each step's mean normal score",
    "recent": "the mean of the steps' recent normal scores, each weighing half the next",
    "spread": "the spread of its normal scores in its latest step",
    "change": "its last normal score - its first",
    "extremity": "the absolute value of the recent normal score in its latest step",
    "freshness": "(1 + hours since its last result) ^ -0.25",
    **{
        f"{name} over {in_words(days)}": f"{how}, where a step weighs exp(-days ago / {days})"
        for days in TREND_DAYS
        for name, how in (
            ("mean", "the mean of the steps' recent normal scores"),
            ("change", "its last normal score - the mean of the steps' recent ones"),
            ("results", "ln(1 + the steps with a result), to 3 decimals"),
        )
    },
}

PAIRS_PER_BLOCK = 100_000  # of a landmark and a code, which bounds the memory in use

Matrix: TypeAlias = sparse.csr_array  # of float32, with a row for each landmark


class Entries(NamedTuple):
    """Groups of columns, such as those of one code, in the order of their rows."""

    rows: Indices  # (groups,)
    columns: Numbers  # (groups, measures)
    values: Numbers  # (groups, measures)


@dataclass(frozen=True, eq=False)
class Features:
    vocabulary: Vocabulary
    person_only: bool = False  # rows hold `PERSON` and nothing else
    trend_days: tuple[float, ...] = ()  # those of `TREND_DAYS` whose columns are filled

    @property
    def first_kind(self) -> int:
        return len(PERSON) + len(RECORD)

    @property
    def first_trait(self) -> int:
        return self.first_kind + len(PER_KIND) * len(self.vocabulary.visit_kinds)

    @property
    def first_code(self) -> int:
        return self.first_trait + len(PER_TRAIT) * len(self.vocabulary.traits)

    @property
    def first_trend(self) -> int:
        return self.first_code + len(PER_CODE) * len(self.vocabulary.base_codes)

    @property
    def width(self) -> int:
        trends = len(TRENDS) if self.trend_days else 0
        return self.first_trend + trends * len(self.vocabulary.base_codes)

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        """By column: what it is about, and which measure of that it holds."""
        codes = self.vocabulary.base_codes
        return [
            *(("", name) for name in (*PERSON, *RECORD)),
            *((kind, name) for kind in self.vocabulary.visit_kinds for name in PER_KIND),
            *((trait, name) for trait in self.vocabulary.traits for name in PER_TRAIT),
            *((code, name) for code in codes for name in PER_CODE),
            *((code, name) for name in TRENDS if self.trend_days for code in codes),
        ]

    def filling(self, columns: Numbers) -> Self:
        """Fills these columns, and no trend that they do not need."""
        after = np.unique(columns[columns >= self.first_trend] - self.first_trend)
        scales = np.unique((after // len(self.vocabulary.base_codes) - 1) // len(PER_TREND))
        needed = scales[scales >= 0] if scales.max(initial=-1) >= 0 else scales + 1
        return replace(
            self,
            person_only=bool((columns < len(PERSON)).all()),
            trend_days=tuple(TREND_DAYS[scale] for scale in needed),
        )

    def blocks(self, shard: Shard, visit_index: Indices) -> Iterator[tuple[Indices, Matrix]]:
        """The rows of these visits, some at a time, each block with its places in `visit_index`."""
        order = np.argsort(visit_index, kind="stable")
        visits = np.asarray(visit_index, np.int64)[order]
        steps = Steps(shard, visits)
        tokens = (steps.before(steps.tokens) + steps.tokens)[steps.own]
        codes = np.minimum(tokens * self.vocabulary.lineage.shape[1], len(self.vocabulary.codes))
        # Few landmarks on long records cost what their tokens do.
        work = np.cumsum(codes) + offsets_of(steps.tokens)[steps.own + 1]
        starts = np.flatnonzero(opens_run(work // PAIRS_PER_BLOCK))
        for start, stop in zip(starts, [*starts[1:], len(order)], strict=False):
            yield order[start:stop], self._rows(Steps(shard, visits[start:stop]))

    def stacked(self, blocks: Sequence[Matrix]) -> Matrix:
        return sparse.vstack([Matrix((0, self.width), dtype=np.float32), *blocks], "csr")

    def _rows(self, steps: Steps) -> Matrix:
        """A row's columns are in no rising order, but in one that no other row can change."""
        count, general = len(steps.own), _general(steps)
        general = general[:, : len(PERSON)] if self.person_only else general
        parts = [_entries(np.arange(count), np.zeros(count), general)]
        if not self.person_only:
            parts += [self._kinds(steps), self._traits(steps), *self._codes(steps)]
        sizes = [np.bincount(p.rows, minlength=count) * p.values.shape[1] for p in parts]
        by_part = Matrix(
            (
                np.concatenate([part.values.ravel() for part in parts]),
                np.concatenate([part.columns.ravel() for part in parts]),
                offsets_of(np.concatenate(sizes)).astype(np.int32),
            ),
            (count * len(parts), self.width),
        )
        by_part.eliminate_zeros()
        by_row = by_part[np.arange(count * len(parts)).reshape(-1, count).T.ravel()]
        arrays = by_row.data, by_row.indices, by_row.indptr[:: len(parts)].copy()
        return Matrix(arrays, (count, self.width))

    def _kinds(self, steps: Steps) -> Entries:
        """The earlier steps of a stay are not visits."""
        step, kinds = np.arange(len(steps.index)), steps.shard.visit_kinds[steps.index]
        chains = Chains(steps, step, kinds, ~steps.ends_visit)
        is_own = chains.step[chains.latest] == steps.own[chains.rows]
        values = _table(is_own, np.log1p(chains.position + 1)[chains.latest])
        column = self.first_kind + len(PER_KIND) * chains.key[chains.latest]
        return _entries(chains.rows, column, values)

    def _traits(self, steps: Steps) -> Entries:
        shard, subject = steps.shard, steps.subject[steps.own]
        counts = shard.trait_offsets[subject + 1] - shard.trait_offsets[subject]
        traits = spans(shard.trait_offsets[subject], counts)
        rows = np.repeat(np.arange(len(counts)), counts)
        column = self.first_trait + len(PER_TRAIT) * shard.trait_codes[traits].astype(np.int64)
        values = _table(np.ones(len(rows)), np.nan_to_num(shard.trait_values[traits]))
        return _entries(rows, column, values)

    def _codes(self, steps: Steps) -> Iterator[Entries]:
        shard = steps.shard
        tokens = spans(shard.visit_offsets[steps.index], steps.tokens)
        step = np.repeat(np.arange(len(steps.index)), steps.tokens)
        code = self.vocabulary.base_ids[shard.codes[tokens]]

        lineage = self.vocabulary.lineage[code]
        token, depth = np.nonzero(lineage != PAD)
        chains = Chains(steps, step[token], lineage[token, depth], steps.is_partial)
        column = self.first_code + len(PER_CODE) * chains.key[chains.latest]
        values = _presence(steps, chains, tokens[token[chains.order]], lineage.shape[1] > 1)
        yield _entries(chains.rows, column, values)

        scores = self._scores(shard, tokens)
        valued = np.flatnonzero(~np.isnan(scores[:, 0]))
        chains = Chains(steps, step[valued], code[valued], steps.is_partial)
        valued, code = valued[chains.order], chains.key[chains.latest]
        own = dict(zip(SUMMARIES, np.nan_to_num(scores[valued].astype(np.float64)).T, strict=True))
        column = self.first_code + len(PER_CODE) * code + len(PRESENCE)
        yield _entries(chains.rows, column, _values(chains, own).take(chains.latest, axis=0))

        if self.trend_days:
            scales = np.array([TREND_DAYS.index(days) for days in self.trend_days])
            measures = 1 + scales * len(PER_TREND) + np.arange(len(PER_TREND))[:, None]
            offsets = np.append(0, measures) * len(self.vocabulary.base_codes)
            values = _trends(steps, chains, tokens[valued], own, self.trend_days)
            yield _entries(chains.rows, self.first_trend + code, values, offsets)

    def _scores(self, shard: Shard, tokens: Indices) -> Numbers:
        """(tokens, SUMMARIES). Where shards hold bins alone, a bin stands for its middle."""
        if not self.vocabulary.bins_only:
            return shard.values[tokens]
        is_level = np.array(SUMMARIES) != "spread"
        return np.asarray(self._bin_scores[shard.codes[tokens], None] * is_level)

    @cached_property
    def _bin_scores(self) -> Numbers:
        vocabulary, scores = self.vocabulary, np.full(len(self.vocabulary), np.nan, np.float32)
        for code_id, code in enumerate(vocabulary.codes):
            base = vocabulary.base_codes[vocabulary.base_ids[code_id]]
            if base != code:
                number, bins = int(code.rpartition("Q")[2]), len(vocabulary.bins[base]) + 1
                scores[code_id] = special.ndtri((np.clip(number, 1, bins) - 0.5) / bins)
        return scores


def _entries(
    rows: Indices, first_column: Numbers, values: Numbers, offsets: Indices | None = None
) -> Entries:
    offsets = np.arange(values.shape[1]) if offsets is None else offsets
    return Entries(rows, first_column.astype(np.int32)[:, None] + offsets.astype(np.int32), values)


def _table(*columns: Numbers) -> Numbers:
    return np.stack(columns, axis=1, dtype=np.float32)


def _general(steps: Steps) -> Numbers:
    """`PERSON` and `RECORD`, each scaled so that a step of 1 is a sizeable difference."""
    shard, own, clock, visit = steps.shard, steps.own, steps.clock, steps.visit[steps.own]
    index, subject = steps.index[own], steps.subject[own]
    age_decades = shard.ages[shard.visit_offsets[index]] / 10

    # The visits that ended, on a clock on which no two records overlap.
    ended = np.flatnonzero(steps.ends_visit)
    apart = clock + np.cumsum(opens_run(steps.subject)) * (clock.max() - clock.min() + 1)
    earlier = np.searchsorted(ended, own)
    year_start = np.searchsorted(apart[ended], apart[own] - 365 * SECONDS_PER_DAY)
    last = np.append(0, ended)[earlier]

    tokens_before = steps.before(steps.tokens)
    tokens = (tokens_before + steps.tokens)[own]
    in_earlier_visits = (tokens_before + steps.tokens)[last] * (visit > 0)
    # The stored gap is finer than the clock, but counts from the last step of any kind.
    gap_days = np.where(
        tokens_before[own] == in_earlier_visits,
        np.log1p(shard.gap_days[index].clip(0)),
        np.log1p(((clock[own] - clock[last]) * (visit > 0)).clip(0) / SECONDS_PER_DAY),
    )
    table = _table(
        age_decades - 6,
        *(np.maximum(age_decades - knot / 10, 0) for knot in AGE_KNOTS_YEARS),
        *(shard.sex[subject] == SEXES.index(sex) for sex in ("female", "male")),
        visit == 0,
        np.log1p(visit),
        np.log1p((earlier - year_start).clip(0, visit)),
        gap_days / 2,
        np.log1p(clock[own] / SECONDS_PER_DAY / 365),
        np.log1p(shard.stay_days[index].clip(0)),
        np.log(tokens),
        np.log(tokens - in_earlier_visits),
    )
    return np.nan_to_num(table)


def _days_ago(steps: Steps, chains: Chains, elapsed_days: Numbers) -> Numbers:
    """By pair, since its item's last row."""
    seconds = steps.clock[steps.own][chains.rows] - steps.clock[chains.step][chains.latest]
    return np.asarray(seconds / SECONDS_PER_DAY + elapsed_days[chains.latest])


def _elapsed_days(steps: Steps, tokens: Indices) -> Numbers:
    return np.nan_to_num(steps.shard.elapsed_days[tokens].astype(np.float64)).clip(0)


def _presence(steps: Steps, chains: Chains, tokens: Indices, has_ancestors: bool) -> Numbers:
    """`PRESENCE`, by pair."""
    visit, elapsed_days = steps.visit[chains.step], _elapsed_days(steps, tokens)
    if has_ancestors and len(tokens):  # each is as recent as the latest of its tokens in a step
        opens = opens_run(chains.key) | opens_run(chains.step)
        elapsed_days = np.minimum.reduceat(elapsed_days, np.flatnonzero(opens))[opens.cumsum() - 1]
    onset, blank = visit[chains.start], np.zeros(len(tokens))
    table = _table(
        blank + 1,
        np.log(chains.running(np.add, steps.shard.counts[tokens].clip(1).astype(np.int64))),
        blank,
        # A condition that came with the subject is not one that arose under observation.
        onset == 0,
        np.where(onset > 0, 0.5 ** onset.clip(max=30), 0),
        blank,
    ).take(chains.latest, axis=0)
    is_current = visit[chains.latest] == steps.visit[steps.own][chains.rows]
    table[:, PRESENCE.index("in this visit")] = is_current
    table[:, PRESENCE.index("recency")] = (1 + _days_ago(steps, chains, elapsed_days)) ** -0.25
    return table


def _values(chains: Chains, own: dict[str, Numbers]) -> Numbers:
    """`VALUES`, by item, over its chain so far. Every step weighs the same in a mean."""
    first, steps = own["first"][chains.start], chains.position + 1
    halved = chains.running(lambda new, earlier: new + earlier / 2, own["recent"])
    return _table(
        own["last"],
        first,
        chains.running(np.add, own["mean"]) / steps,
        chains.running(np.minimum, own["lowest"]),
        chains.running(np.maximum, own["highest"]),
        halved / (2 - np.ldexp(2.0, -steps.clip(max=64))),
        own["spread"],
        own["last"] - first,
        np.abs(own["recent"]),  # both too high and too low are bad signs, for most results
    )


def _trends(
    steps: Steps,
    chains: Chains,
    tokens: Indices,
    own: dict[str, Numbers],
    trend_days: Sequence[float],
) -> Numbers:
    """By pair: the last value's freshness, and then each of `PER_TREND` over each of these times.

    A change is the last value less the mean. `results` counts the steps that had one, as they fade.
    """
    elapsed_days, clock = _elapsed_days(steps, tokens), steps.clock[chains.step]
    gap_days = (clock - clock[chains.previous]) / SECONDS_PER_DAY
    gap_days += elapsed_days[chains.previous] - elapsed_days
    kept = np.exp(-gap_days.clip(0)[:, None] / trend_days)
    ones = np.ones_like(kept)
    both = np.hstack([ones * own["recent"][:, None], ones])
    sums, weights = np.hsplit(chains.running(np.add, both, np.tile(kept, 2)), 2)
    means = sums / weights
    by_item = _table(ones[:, 0], *means.T, *(own["last"] - means.T), *weights.T)

    table = by_item.take(chains.latest, axis=0)
    days_ago = _days_ago(steps, chains, elapsed_days).astype(np.float32)
    table[:, 0] = (1 + 24 * days_ago) ** -0.25
    for place, days in enumerate(trend_days, -len(trend_days)):
        table[:, place] = np.log1p(table[:, place] * np.exp(-days_ago / days)).round(3)
    return table
