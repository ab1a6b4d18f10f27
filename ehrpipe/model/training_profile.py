"""What a model's training data looked like, in rates. Deliveries to score are held against it."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from ehrpipe.tensors.vocabulary import unit_key

TRAINING_PROFILE = "training-profile.json"  # its file, in the entry of the stage `profile`
UNUSUAL_UNIT = 0.05  # below this share of a code's results, a unit counts as one that it never had
OTHER_UNITS = "other units"  # stands for those that too few subjects had to be named


@dataclass(frozen=True)
class TableProfile:
    rows_each: float  # kept rows per visit, or per subject in a table of traits
    subject_share: float  # of subjects, those with a row
    unknown_share: float  # of the tokens outside `train`, those that the vocabulary lacks
    rows_per_visit: float | None = None  # for landmarks in stays, where `rows_each` is per landmark


@dataclass(frozen=True)
class FeedProfile:
    shares: dict[str, float]  # of subjects, those who died or have a row that is no input
    silent_days: dict[str, int]  # of the feeds that had stopped before the data ended


@dataclass(frozen=True)
class TrainingProfile:
    tables: dict[str, TableProfile]  # the tables of inputs that had rows
    units: dict[str, dict[str, float]]  # by code, each unit's share of the results
    scaled_codes: list[str]  # those whose usual values are known well enough to see a shift
    feeds: FeedProfile | None = None  # None where they were not counted

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "TrainingProfile":
        tables = {name: TableProfile(**rates) for name, rates in document["tables"].items()}
        feeds = FeedProfile(**document["feeds"]) if document.get("feeds") else None
        return cls(tables, document["units"], document["scaled_codes"], feeds)


def unit_shares(
    counts: Iterable[tuple[Any, ...]], codes: Container[str]
) -> dict[str, dict[str, float]]:
    """From rows of code, unit and number of results."""
    by_code: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for code, unit, results in counts:
        if unit and code in codes:
            by_code[code][unit_key(unit)] += results
    return {
        code: {unit: round(results / units.total(), 2) for unit, results in sorted(units.items())}
        for code, units in sorted(by_code.items())
    }


def without_unusual_names(shares: dict[str, float]) -> dict[str, float]:
    """A stray cell may hold any text. Checks need only know that the code had other units too."""
    usual = {unit: share for unit, share in shares.items() if share >= UNUSUAL_UNIT}
    return usual if usual == shares else usual | {OTHER_UNITS: 0.0}
