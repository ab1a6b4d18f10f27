"""What the linear and boosted families know of a landmark: one sparse row, from its past alone.

The columns follow from the vocabulary, so nothing here is fitted. In order, they are `PERSON`,
`RECORD`, two for each kind of visit, two for each trait, and `PER_CODE` for each code. Values are
the shard's normal scores, so an absent one reads as 0, which is the median.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from ehrpipe.indices import Indices, opens_run, spans, stable_order
from ehrpipe.tensors.shards import SEXES, SUMMARIES, Shard
from ehrpipe.tensors.vocabulary import Vocabulary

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

PAIRS_PER_BLOCK = 250_000  # of a landmark and a code, which bounds the memory in use
SECONDS_PER_DAY = 86_400

Numbers = NDArray[Any]
Matrix: TypeAlias = sparse.csr_array  # of float32, with a row for each landmark
Entries = tuple[Indices, Indices, Numbers]  # rows, columns and values


@dataclass(frozen=True, eq=False)
class Features:
    vocabulary: Vocabulary
    person_only: bool = False  # rows hold `PERSON` and nothing else

    @property
    def first_kind(self) -> int:
        return len(PERSON) + len(RECORD)

    @property
    def first_trait(self) -> int:
        return self.first_kind + len(PER_KIND) * len(self.vocabulary.visit_kinds)

    @property
    def first_code(self) -> int:
        return self.first_trait + len(PER_TRAIT) * len(self.vocabulary.traits)

    @cached_property
    def names(self) -> list[tuple[str, str]]:
        """By column: what it is about, and which measure of that it holds."""
        return [
            *(("", name) for name in (*PERSON, *RECORD)),
            *((kind, name) for kind in self.vocabulary.visit_kinds for name in PER_KIND),
            *((trait, name) for trait in self.vocabulary.traits for name in PER_TRAIT),
            *((code, name) for code in self.vocabulary.base_codes for name in PER_CODE),
        ]

    def blocks(self, shard: Shard, visit_index: Indices) -> Iterator[tuple[Indices, Matrix]]:
        """The rows of these visits, some at a time, each block with its places in `visit_index`."""
        order = np.argsort(visit_index, kind="stable")
        visits = _Visits(shard, np.asarray(visit_index, np.int64)[order])
        tokens = shard.visit_offsets[visits.own + 1] - shard.visit_offsets[visits.first]
        block = np.cumsum(np.minimum(tokens, len(self.vocabulary.base_codes))) // PAIRS_PER_BLOCK
        starts = np.flatnonzero(opens_run(block))
        for start, stop in zip(starts, [*starts[1:], len(order)], strict=False):
            yield order[start:stop], self._rows(_Visits(shard, visits.own[start:stop]))

    def stacked(self, blocks: Sequence[Matrix]) -> Matrix:
        return sparse.vstack([Matrix((0, len(self.names)), dtype=np.float32), *blocks], "csr")

    def _rows(self, visits: "_Visits") -> Matrix:
        rows, columns, values = (list[NDArray[Any]]() for _ in range(3))
        entries = chain(*(f(visits) for f in (_general, self._kinds, self._traits, self._codes)))
        for row, column, value in islice(entries, len(PERSON) if self.person_only else None):
            kept = np.flatnonzero(np.nan_to_num(value))
            rows.append(row[kept].astype(np.int32))
            columns.append(column[kept].astype(np.int32))
            values.append(value[kept].astype(np.float32))
        places = np.concatenate(rows), np.concatenate(columns)
        return Matrix((np.concatenate(values), places), (len(visits.own), len(self.names)))

    def _kinds(self, visits: "_Visits") -> Iterator[Entries]:
        chains = _Chains(visits, visits.past, visits.shard.visit_kinds[visits.past])
        column = self.first_kind + len(PER_KIND) * chains.key[chains.latest]
        yield chains.rows, column, chains.is_current
        yield chains.rows, column + 1, np.log1p(chains.position + 1)[chains.latest]

    def _traits(self, visits: "_Visits") -> Iterator[Entries]:
        shard = visits.shard
        counts = np.diff(shard.trait_offsets)[visits.subject]
        traits = spans(shard.trait_offsets[visits.subject], counts)
        rows = np.repeat(np.arange(len(counts)), counts)
        column = self.first_trait + len(PER_TRAIT) * shard.trait_codes[traits].astype(np.int64)
        yield rows, column, np.ones(len(rows))
        yield rows, column + 1, shard.trait_values[traits]

    def _codes(self, visits: "_Visits") -> Iterator[Entries]:
        shard, sizes = visits.shard, np.diff(visits.shard.visit_offsets)[visits.past]
        tokens, visit = spans(shard.visit_offsets[visits.past], sizes), visits.past.repeat(sizes)
        code = self.vocabulary.base_ids[shard.codes[tokens]]
        chains = _Chains(visits, visit, code)
        column = self.first_code + len(PER_CODE) * chains.key[chains.latest]
        for number, values in enumerate(_presence(visits, chains, tokens[chains.order])):
            yield chains.rows, column + number, values

        scores = self._scores(shard, tokens)
        valued = np.flatnonzero(~np.isnan(scores[:, 0]))
        chains = _Chains(visits, visit[valued], code[valued])
        column = self.first_code + len(PER_CODE) * chains.key[chains.latest] + len(PRESENCE)
        for number, values in enumerate(_values(chains, scores[valued[chains.order]])):
            yield chains.rows, column + number, values[chains.latest]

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


class _Visits:
    """The visits of some landmarks, in rising order, and the visits that lead up to them."""

    def __init__(self, shard: Shard, own: Indices) -> None:
        self.shard, self.own = shard, own
        self.subject = np.searchsorted(shard.subject_offsets, own, "right") - 1
        self.first = shard.subject_offsets[self.subject]
        last = np.flatnonzero(np.diff(self.subject, append=-1))
        self.past = spans(self.first[last], own[last] + 1 - self.first[last])

    @cached_property
    def clock(self) -> Indices:
        """By visit. Whole seconds add up exactly, so no record's rounding depends on another."""
        gap_days = np.nan_to_num(self.shard.gap_days).astype(np.float64)
        return np.cumsum(np.rint(gap_days * SECONDS_PER_DAY).astype(np.int64))


class _Chains:
    """Items of visits, such as tokens, put in order of key and time. A chain is one subject's
    items with one key. Each pair of a landmark and a key so far gets the latest such item.
    """

    def __init__(self, visits: _Visits, visit: Indices, key: Numbers) -> None:
        self.order = stable_order(key.astype(np.int64))
        self.key, self.visit = key[self.order].astype(np.int64), visit[self.order]
        subject = np.searchsorted(visits.shard.subject_offsets, self.visit, "right") - 1
        opens = opens_run(self.key) | opens_run(subject)
        self.start = np.flatnonzero(opens)[np.cumsum(opens) - 1]
        self.position = np.arange(len(opens)) - self.start

        record_end = visits.shard.subject_offsets[subject + 1]
        replaced_at = np.where(np.roll(opens, -1), record_end, np.roll(self.visit, -1))
        low, high = (np.searchsorted(visits.own, bound) for bound in (self.visit, replaced_at))
        self.rows = spans(low, high - low)  # by pair, its landmark
        self.latest = np.repeat(np.arange(len(low)), high - low)  # by pair, its item
        self.is_current = self.visit[self.latest] == visits.own[self.rows]

    def running(self, combine: Callable[..., Numbers], values: Numbers, fade: float = 1) -> Numbers:
        """Each item combined with those before it in its chain, which fade with every step back.

        The reach doubles in each pass. Unlike a cumulative sum over all chains, the result does
        not depend on other chains, not even in its rounding.
        """
        values, reach = values.astype(np.float64), 1
        while len(later := np.flatnonzero(self.position >= reach)):
            values[later] = combine(values[later], values[later - reach] * fade**reach)
            reach *= 2
        return values


def _general(visits: _Visits) -> Iterator[Entries]:
    """`PERSON` and `RECORD`, each scaled so that a step of 1 is a sizeable difference."""
    shard, own, first, clock = visits.shard, visits.own, visits.first, visits.clock
    record_start, visit_start, visit_end = shard.visit_offsets[[first, own, own + 1]]
    age_decades = shard.ages[visit_start] / 10
    year_start = np.maximum(np.searchsorted(clock, clock[own] - 365 * SECONDS_PER_DAY), first)
    columns = (
        age_decades - 6,
        *(np.maximum(age_decades - knot / 10, 0) for knot in AGE_KNOTS_YEARS),
        *(shard.sex[visits.subject] == SEXES.index(sex) for sex in ("female", "male")),
        own == first,
        np.log1p(own - first),
        np.log1p(own - year_start),
        np.log1p(shard.gap_days[own].clip(0)) / 2,
        np.log1p((clock[own] - clock[first]) / SECONDS_PER_DAY / 365),
        np.log1p(shard.stay_days[own].clip(0)),
        np.log(visit_end - record_start),
        np.log(visit_end - visit_start),
    )
    for number, values in enumerate(columns):
        yield np.arange(len(own)), np.full(len(own), number), values


def _presence(visits: _Visits, chains: _Chains, tokens: Indices) -> tuple[Numbers, ...]:
    """`PRESENCE`, by pair."""
    shard, latest, own = visits.shard, chains.latest, visits.own[chains.rows]
    days_ago = (visits.clock[own] - visits.clock[chains.visit[latest]]) / SECONDS_PER_DAY
    onset = chains.visit[chains.start][latest] - visits.first[chains.rows]
    days_ago += np.nan_to_num(shard.elapsed_days[tokens][latest]).clip(0)
    return (
        np.ones(len(latest)),
        np.log(chains.running(np.add, shard.counts[tokens].clip(1)))[latest],
        chains.is_current,
        # A condition that came with the subject is not one that arose under observation.
        onset == 0,
        np.where(onset > 0, 0.5 ** onset.clip(max=30), 0),
        (1 + days_ago) ** -0.25,
    )


def _values(chains: _Chains, scores: Numbers) -> tuple[Numbers, ...]:
    """`VALUES`, by item, over its chain so far. Every visit weighs the same in a mean."""
    own = dict(zip(SUMMARIES, scores.astype(np.float64).T, strict=True))
    first, ones = own["first"][chains.start], np.ones(len(scores))
    return (
        own["last"],
        first,
        chains.running(np.add, own["mean"]) / (chains.position + 1),
        chains.running(np.minimum, own["lowest"]),
        chains.running(np.maximum, own["highest"]),
        chains.running(np.add, own["recent"], 0.5) / chains.running(np.add, ones, 0.5),
        own["spread"],
        own["last"] - first,
        np.abs(own["recent"]),  # both too high and too low are bad signs, for most results
    )
