"""What was found in the data: the verdict, the checks that need action, and the row ledger."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ehrpipe.facts import Check, Count
from ehrpipe.report.formatting import count, counted, in_brackets, listed, share
from ehrpipe.report.small_counts import rounded
from ehrpipe.results.summary import Summary
from ehrpipe.results.wording import ENDINGS
from ehrpipe.validation.checks import REFUSING

STATUSES = {
    "fail": "Fail",
    "error": "Error",
    "warn": "Warning",
    "pass": "Pass",
    "not_applicable": "Not applicable",
}
# A warning in these makes a wrong model, and not merely a poorer one.
MISLEADING = ("leaks", "cohort", "drift")
# The reasons to set a row aside. The reader's list needs Polars, so a test compares the two.
FAULTS = (
    *("malformed_row", "unreadable_time", "missing_id", "damaged_id", "conflicting_rows"),
    *("unknown_subject", "subject_set_aside", "unknown_visit", "other_subjects_visit"),
    *("visit_set_aside", "missing_code", "missing_time", "ends_before_start", "before_birth"),
    "after_death",
)
NO_FAULTS = {
    "filtered": "left out by a filter in the mapping",
    "unmapped": "the source maps the code to no concept",
    "no_code": "the row holds no code to make a token from",
    "open_visit": "the visit has not ended, so only a landmark inside it is given its timed rows",
    "duplicate": "a row that repeats another",
}


@dataclass(frozen=True)
class Verdict:
    tone: str  # fail, warn or pass
    headline: str
    explanation: str


@dataclass(frozen=True)
class Finding:
    """Checks of one kind that share a status and a remedy. They differ in their table."""

    kind: str
    status: str
    category: str
    title: str
    remedy: str
    checks: list[Check]


@dataclass(frozen=True)
class Actions:
    failures: list[Finding]
    misleading: list[Finding]
    warnings: list[Finding]


def statuses(checks: Iterable[Check]) -> Counter[str]:
    return Counter(check["status"] for check in checks)


def counts(check: Check) -> str:
    if check["status"] == "error":
        return "could not be checked"
    return f"{count(check['failed'])} of {counted(check['total'], check['unit'])}"


def extent(check: Check) -> str:
    if check["status"] == "error":
        return counts(check)
    return f"{counts(check)}{in_brackets(check['failed'], check['total'])}"


def grouped(checks: Iterable[Check]) -> list[Finding]:
    groups: dict[tuple[str, str, str, str, str], list[Check]] = {}
    for check in checks:
        kind = check["name"].partition(":")[0]
        key = (kind, check["status"], check["category"], check["title"], check["remedy"])
        groups.setdefault(key, []).append(check)
    return [Finding(*key, members) for key, members in groups.items()]


def by_category(summary: Summary) -> dict[str, list[Finding]]:
    categories: dict[str, list[Finding]] = {}
    for finding in grouped(summary.checks):
        categories.setdefault(finding.category, []).append(finding)
    return categories


def _urgency(finding: Finding) -> tuple[bool, float]:
    """Faults in the delivery come before rates of the tensors, and larger shares first."""
    shares = (check["failed"] / max(check["total"], 1) for check in finding.checks)
    return finding.category == "tensors", -max(shares)


def actions(summary: Summary) -> Actions:
    findings = grouped(summary.checks)
    warned = sorted((f for f in findings if f.status == "warn"), key=_urgency)
    misleading = [finding for finding in warned if finding.category in MISLEADING]
    return Actions(
        failures=[finding for finding in findings if finding.status in REFUSING],
        misleading=sorted(misleading, key=lambda finding: MISLEADING.index(finding.category)),
        warnings=[finding for finding in warned if finding.category not in MISLEADING],
    )


def unexplained_failure(summary: Summary) -> str | None:
    """The run's own message, where no check says why it failed."""
    explained = any(check["status"] in REFUSING for check in summary.checks)
    return None if explained or summary.status == "passed" else summary.message


def _stopped(summary: Summary) -> Verdict:
    """The command did not end well, and the data is not to blame."""
    if summary.verdict is None:
        explanation = "It stopped before the data was judged, so this says nothing about the data."
    elif summary.command == "predict":
        explanation = "The data passed validation, but the scores may not be this delivery's."
    elif summary.command in ("evaluate", "recalibrate"):
        explanation = "The data passed validation, and this run gave no result."
    else:
        explanation = "The data passed validation, and this run gave no model."
    tone = "fail" if summary.status == "failed" else "warn"
    return Verdict(tone, f"The command {ENDINGS[summary.status]}", explanation)


def verdict(summary: Summary) -> Verdict:
    found, scoring = statuses(summary.checks), summary.command == "predict"
    if summary.status != "passed" and summary.verdict != "failed":
        return _stopped(summary)
    if summary.status != "passed":
        causes = [
            f"{counted(found[status], 'checks')} {words}"
            for status, words in (("fail", "failed"), ("error", "could not be made"))
            if found[status]
        ]
        result = (
            "Nothing was scored" if scoring else "Do not model this data until that is resolved"
        )
        explanation = f"{listed(causes) or 'The run stopped early'}. {result}."
        if summary.subjects is None:
            explanation += " Only the files were checked so far, and not their rows."
        return Verdict("fail", "The data failed validation", explanation)
    sentences = [f"None of the {count(found['pass'] + found['warn'])} checks that apply failed."]
    serious = sum(c["status"] == "warn" and c["category"] in MISLEADING for c in summary.checks)
    if serious:
        sentences.append(f"{counted(serious, 'warnings')} could make the risks misleading.")
    if scoring:
        sentences.append(f"Scored: {counted(summary.scored or 0, 'predictions')}.")
    if summary.as_of_in_words:
        sentences.append(summary.as_of_in_words)
    if summary.drift_accepted:
        result = "it was scored as it is" if scoring else "this delivery is the new baseline"
        sentences.append(f"Drift was accepted, so {result}.")
    if not found["warn"]:
        tone = "warn" if summary.evaluated and summary.evaluated["warnings"] else "pass"
        return Verdict(tone, "The data passed validation", " ".join(sentences))
    headline = f"The data passed validation with {counted(found['warn'], 'warnings')}"
    return Verdict("warn", headline, " ".join(sentences))


@dataclass(frozen=True)
class Account:
    table: str
    read: Count
    kept: Count
    faults: dict[str, Count]
    others: dict[str, Count]
    faulty: Count
    not_faulty: Count
    balances: bool

    @property
    def faulty_share(self) -> str:
        """Of the rows that pass the filter, as in the check on faulty rows."""
        return share(self.faulty, max(self.read - self.others.get("filtered", 0), self.faulty))


def _account(table: str, read: int, kept: int, set_aside: Mapping[str, int], limit: int) -> Account:
    """Sums are made of the true counts, and only then rounded to `report.min_count`."""
    faults = {why: n for why, n in set_aside.items() if why in FAULTS}
    others = {why: n for why, n in set_aside.items() if why not in FAULTS}
    balances = read == kept + sum(set_aside.values())
    sums = sum(faults.values()), sum(others.values())
    return rounded(Account(table, read, kept, faults, others, *sums, balances), Account, limit)


def accounts(summary: Summary) -> list[Account]:
    return [
        _account(table, rows["read"], rows["kept"], rows["set_aside"], summary.min_count)
        for table, rows in summary.ledger.items()
    ]


def total_account(summary: Summary) -> Account:
    tables = summary.ledger.values()
    read, kept = sum(rows["read"] for rows in tables), sum(rows["kept"] for rows in tables)
    set_aside = sum((Counter(rows["set_aside"]) for rows in tables), Counter[str]())
    return _account("All tables", read, kept, set_aside, summary.min_count)
