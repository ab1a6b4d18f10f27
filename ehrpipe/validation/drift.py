"""How this delivery differs from the last good one in the same folder."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ehrpipe.facts import Check
from ehrpipe.store.entries import Entry
from ehrpipe.store.stage_frames import Frames, InMemory
from ehrpipe.validation.checks import Measure, list_names

SNAPSHOT = "snapshot.json"  # in the entry of `profile`
COHORT_TABLE = "landmarks"  # its name among the tables

# rows: {table: read}; codes: {code: events}; task: a digest; landmarks and outcomes: counts
Snapshot = Mapping[str, Any]

_COMMON = 20  # a rarer code, or a rate from fewer outcomes, comes and goes by chance
_NO_BASELINE: Snapshot = {"rows": {}, "codes": {}, "task": None}


@dataclass(frozen=True)
class Baseline:
    """What drift is measured against."""

    profile: Entry[Any] | None = None  # of the last good delivery
    accepted: bool = False


def _only_in(codes: Mapping[str, int], other: Mapping[str, int], name: str) -> Measure:
    # Common means that it would be expected often in a delivery of the other's size too.
    scale = min(1, sum(other.values()) / max(sum(codes.values()), 1))
    common = [code for code, count in codes.items() if count * scale >= _COMMON]
    alone = sorted((code for code in common if code not in other), key=lambda code: -codes[code])
    return Measure(name, len(alone), len(common), list_names(alone))


def _shifted_tokens(now: Mapping[str, int], before: Mapping[str, int]) -> Measure:
    """How many tokens would have to change their code to restore the old frequencies."""
    total, old_total = sum(now.values()), sum(before.values())
    if not old_total:
        return Measure("code_frequencies", 0, 0)
    excess = {code: n - before.get(code, 0) * total / old_total for code, n in now.items()}
    risen = sorted(
        (c for c in now if now[c] >= _COMMON and excess[c] > 0), key=lambda c: -excess[c]
    )
    shifted = round(sum(excess[code] for code in risen))
    detail = f"Up most: {list_names(risen[:3])}" if shifted else ""
    return Measure("code_frequencies", shifted, total, detail)


def _event_rate(now: Snapshot, before: Snapshot) -> Measure:
    if now["task"] != before["task"] or before["outcomes"] < _COMMON or not now["landmarks"]:
        return Measure("event_rate", 0, 0)
    rate, old_rate = (s["outcomes"] / s["landmarks"] for s in (now, before))
    expected = round(old_rate * now["landmarks"])
    detail = f"{rate:.1%} of landmarks now, {old_rate:.1%} before."
    change = abs(now["outcomes"] - expected)
    # Outcomes that have gone missing are wrong labels. A fall within chance, or a rise, is not.
    has_fallen = expected - now["outcomes"] > 4 * math.sqrt(expected)
    return Measure("event_rate", change, max(expected, change), detail, advisory=not has_fallen)


def _measures(now: Snapshot, before: Snapshot) -> Iterator[Measure]:
    for table, rows in now["rows"].items():
        is_alike = table != COHORT_TABLE or now["task"] == before["task"]
        old = before["rows"].get(table, 0) if is_alike else 0
        detail = f"{rows:,} rows now, {old:,} before." if old else ""
        yield Measure(f"rows_lost:{table}", max(old - rows, 0), old, detail)
        gained, total = (max(rows - old, 0), rows) if old else (0, 0)
        yield Measure(f"rows_gained:{table}", gained, total, detail)
    yield _shifted_tokens(now["codes"], before["codes"])
    yield _only_in(now["codes"], before["codes"], "new_codes")
    yield _only_in(before["codes"], now["codes"], "vanished_codes")
    yield _event_rate(now, before)


def drift_measures(now: Snapshot, before: Snapshot | None) -> list[Measure]:
    measures = list(_measures(now, before or _NO_BASELINE))
    if before is None:
        return [replace(m, detail="No earlier good run to compare with.") for m in measures]
    return measures


def read_snapshot(profile: Frames[Any] | None) -> Snapshot | None:
    snapshot: Snapshot | None = None
    if isinstance(profile, InMemory):
        snapshot = json.loads(profile.texts[SNAPSHOT])
    elif profile and SNAPSHOT in profile.files:
        snapshot = json.loads(profile.file(SNAPSHOT).read_bytes())
    return snapshot


def accepting(checks: Sequence[Check]) -> list[Check]:
    """With --accept-drift, the checks of drift only warn."""
    return [
        check | {"status": "warn", "remedy": "Accepted with --accept-drift."}
        if check["category"] == "drift" and check["status"] in ("warn", "fail")
        else check
        for check in checks
    ]
