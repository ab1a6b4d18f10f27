"""Measures (what was counted) and checks (what that means under the thresholds)."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from ehrpipe.config.convert import suggestion
from ehrpipe.config.settings import ValidationSettings
from ehrpipe.errors import UsageError
from ehrpipe.facts import Check

Counts = Mapping[str, Any]  # what a stage counted, as it is stored in JSON
SuiteResult = dict[str, Any]  # what a suite of Great Expectations found, in its own JSON

REFUSING = ("fail", "error")  # a check with such a status refuses the delivery
NEEDS_MANY = "One subject cannot tell."
_LIMITED_BY_FAULTY_SHARE = ("faulty_rows", "lost_deaths", "changing_traits")
_MOST, _FEW_FAULTS = 0.5, 4  # of one subject's rows


@dataclass(frozen=True)
class Measure:
    name: str  # a kind from the catalogue, then `:table` where there is one for each
    failed: int
    total: int
    detail: str = ""  # may name files, columns, codes and units, and no other value
    advisory: bool = False  # warns where its kind would fail
    error: bool = False  # could not be measured
    unit: str = ""  # what was counted, where checks.yaml does not say

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


@dataclass(frozen=True)
class Measured:
    """The facts of every stage that measures. `validate` adds up the measures of one name."""

    measures: list[dict[str, Any]]
    summary: dict[str, Any]  # fields of the command's summary, or one partition's part of them
    suites: list[SuiteResult]

    @classmethod
    def of(
        cls, measures: Iterable[Measure], suites: Sequence[SuiteResult] = (), **summary: Any
    ) -> "Measured":
        return cls([dict(vars(measure)) for measure in measures], summary, list(suites))

    @property
    def found(self) -> list[Measure]:
        return [Measure(**measure) for measure in self.measures]

    @property
    def keeps_contracts(self) -> bool:
        """Nothing more is measured on frames that do not."""
        return not any(measure.failed for measure in self.found if measure.kind == "contract")


@cache
def catalogue() -> dict[str, dict[str, Any]]:
    text = (files("ehrpipe.schemas") / "checks.yaml").read_text(encoding="utf-8")
    return {
        kind: entry | {"category": category}
        for category, kinds in yaml.load(
            text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)
        ).items()
        for kind, entry in kinds.items()
    }


def refuse_unknown_thresholds(settings: ValidationSettings, tables: Iterable[str]) -> None:
    for name in settings.thresholds:
        kind, _, table = name.partition(":")
        place = f"validation.thresholds.{name}"
        if kind not in catalogue():
            remedy = suggestion(kind, catalogue()) or "summary.json lists the names of checks."
            raise UsageError(f"{place}: there is no such check. {remedy}")
        if catalogue()[kind].get("fixed") or kind == "expectation":
            raise UsageError(f"{place}: this check has no threshold to change. Remove the entry.")
        if table and table not in tables:
            raise UsageError(f'{place}: no table "{table}" is mapped. {suggestion(table, tables)}')


def limits(measure: Measure, settings: ValidationSettings) -> tuple[float, float]:
    """The shares above which it warns and fails."""
    entry = catalogue()[measure.kind]
    warn, fail = entry.get("warn", 0), entry.get("fail", 0 if entry.get("fixed") else 1)
    if measure.kind in _LIMITED_BY_FAULTY_SHARE:
        fail = settings.max_faulty_share
    if measure.advisory:
        fail = 1
    for name in (measure.kind, measure.name):
        if threshold := settings.thresholds.get(name):
            warn = warn if threshold.warn is None else threshold.warn
            fail = fail if threshold.fail is None else threshold.fail
    return float(warn), float(fail)


def limits_of_one_subject(
    measures: Sequence[Measure], settings: ValidationSettings
) -> list[tuple[float, float]]:
    """The small share of faults that a delivery may have can be a large one of a subject's rows.

    Such a check then fails only if most of what it looked at is wrong, and that is more than a few.
    A subject with as many faulty rows as sound ones, or whose death is lost, gets no such grace.
    """
    rows = [measure for measure in measures if measure.kind == "faulty_rows"]
    is_ordinary = sum(m.failed for m in rows) < _MOST * sum(m.total for m in rows)

    def own(measure: Measure) -> tuple[float, float]:
        warn, fail = limits(measure, settings)
        if is_ordinary and 0 < fail < _MOST and measure.kind != "lost_deaths":
            return min(warn, fail), _MOST if measure.failed > _FEW_FAULTS else 1
        return warn, fail

    return list(map(own, measures))


def of_one_subject(measure: Measure) -> Measure:
    alone = catalogue()[measure.kind].get("alone")
    if alone == "skip":
        return Measure(measure.name, 0, 0, NEEDS_MANY)
    return replace(measure, advisory=True) if alone == "warn" else measure


def as_check(measure: Measure, status: str) -> Check:
    """Nothing passes on zero rows, whatever the thresholds say."""
    entry, table = catalogue()[measure.kind], measure.name.partition(":")[2]
    return {
        "name": measure.name,
        "status": "error" if measure.error else status if measure.total else "not_applicable",
        "failed": measure.failed,
        "total": measure.total,
        "unit": measure.unit or entry.get("unit", table),
        "category": entry["category"],
        "table": table or None,
        "title": entry["title"],
        "detail": measure.detail,
        "remedy": entry["remedy"],
        "warn_above": None,
        "fail_above": None,
    }


def sum_measures(measures: Iterable[Measure]) -> list[Measure]:
    """One measure a name, over all partitions."""
    totals: dict[str, Measure] = {}
    for measure in measures:
        before = totals.get(measure.name)
        if before is None:
            totals[measure.name] = measure
            continue
        totals[measure.name] = replace(
            before,
            failed=before.failed + measure.failed,
            total=before.total + measure.total,
            detail=before.detail or measure.detail,
            error=before.error or measure.error,
        )
    return list(totals.values())


def summed(partitions: Iterable[Counts], key: str) -> Counter[str]:
    """The counts that each partition has under this key, added up by name."""
    return sum((Counter(counts.get(key)) for counts in partitions), Counter())


def list_names(names: Iterable[str], most: int = 25) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
