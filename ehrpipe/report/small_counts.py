"""`report.min_count`: the summary with no small count in it, and none to be had by subtraction.

A count below the limit is hidden, and every other is rounded to a multiple of the limit. So any
sum or difference of counts is 0 or at least the limit, in whichever tables they stand. A share, a
curve or a bar is a count in disguise, and moves in the same steps.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from ehrpipe.report.bins import Histogram
from ehrpipe.report.formatting import Facts, Few
from ehrpipe.results.summary import Json, Summary

WITHHELD = "The reason may hold small counts, so it is given in the summary file alone."
TOO_FEW = "Too few subjects to show."

_TOTALS = (
    "subjects",
    "deaths",
    "visits",
    "tokens",
    "landmarks",
    "outcomes",
    "day_visits",
    "scored",
)
# Under these keys, at any depth, a whole number counts patients or what belongs to them.
_COUNTS = {
    *("subjects", "landmarks", "subjects_removed", "landmarks_removed", "female", "available"),
    *("outcomes", "competing", "censored_early", "events", "alerts", "missing", "unreadable"),
    *("at_risk", "held_out_seen", "learnt_from"),
}
# What these checks count has nothing to do with patients.
_STRUCTURE = ("tables", "columns", "files", "splits", "tasks", "partitions")
_OTHER_UNITS = (*_STRUCTURE, "codes", "traits", "measures", "deliveries")
_COUNT_IN_WORDS = re.compile(r"(?<!than )\b\d+(?:,\d{3})*(?= (?:of|subjects?|landmarks?)\b)")


def notice(limit: int) -> str:
    return (
        f"Counts below {limit:,} are hidden. Every other count is rounded to a multiple of "
        f"{limit:,}, and shares and curves move in the same steps, so totals may not add up."
    )


def coarse(number: int, limit: int) -> int:
    if isinstance(number, Few) or 0 < number < limit:
        return Few(limit)
    return (2 * number + limit) // (2 * limit) * limit


def _is_small(limit: int, *numbers: float) -> bool:
    return any(0 < round(number) < limit for number in numbers)


def _has_small_side(group: Facts, limit: int) -> bool:
    """Its results would tell how many had the outcome, or how many had not."""
    events = group["events"]
    return _is_small(limit, events, group["landmarks"] - events, group.get("subjects", 0))


def _rounded(part: Any, limit: int, key: str = "") -> Any:
    if isinstance(part, dict):
        return {name: _rounded(value, limit, name) for name, value in part.items()}
    if isinstance(part, list):
        return [_rounded(value, limit, key) for value in part]
    if isinstance(part, str) and key in ("note", "reason", "warnings"):
        return _COUNT_IN_WORDS.sub(
            lambda found: f"{coarse(int(found[0].replace(',', '')), limit):,}", part
        )
    return coarse(part, limit) if isinstance(part, int) and key in _COUNTS else part


def _step(share: float, whole: float, limit: int, to: Callable[[float], int] = round) -> float:
    """The share as one rounded count over another."""
    return min(to(share * whole / limit) / max(round(whole / limit), 1), 1)


def _share(found: Facts | None, whole: float, limit: int) -> Json | None:
    ends: dict[str, Callable[[float], int]] = {"value": round, "low": math.floor, "high": math.ceil}
    return {end: _step(found[end], whole, limit, to) for end, to in ends.items()} if found else None


def _histogram(histogram: Histogram, limit: int) -> list[tuple[int, int]]:
    """Each run of `limit` values is moved to its middle one, so no extreme is left."""
    running = list(accumulate(count for _, count in histogram))
    blocks = [min((seen + limit // 2) // limit, running[-1] // limit) for seen in running]
    gained = (now - before for before, now in zip([0, *blocks], blocks, strict=False))
    return [(value, n * limit) for (value, _), n in zip(histogram, gained, strict=True) if n]


def _incidence(curves: Json | None, limit: int) -> Json | None:
    if not curves or "outcome" not in curves:
        return None
    whole = curves["at_risk"][0]
    shown: Json = {
        cause: [_step(risk, whole, limit) for risk in curves[cause]]
        for cause in ("outcome", "competing")
        if cause in curves and curves[cause][-1] * whole >= limit
    }
    return {"days": curves["days"], "at_risk": curves["at_risk"], **shown}


def _cohort(splits: Json | None, limit: int) -> Json | None:
    medians = dict.fromkeys(("median_age", "median_visits_so_far"))
    return splits and {
        name: split | medians if split["subjects"] < limit else split
        for name, split in splits.items()
    }


def _check(check: Json, limit: int) -> Json:
    """A detail can give counts, rare codes or a stray year."""
    if check["unit"] in _STRUCTURE or check["name"] == "outcome_found":
        return check
    if check["unit"] in _OTHER_UNITS:
        return check | {"detail": ""}
    return check | {key: coarse(check[key], limit) for key in ("failed", "total")} | {"detail": ""}


def _without_results(group: Json) -> Json:
    """Every estimate is a dict with a value."""
    estimates = [key for key, part in group.items() if isinstance(part, dict) and "value" in part]
    return group | dict.fromkeys([*estimates, "verdict"]) | {"note": group.get("note") or TOO_FEW}


def _group(group: Json, limit: int) -> Json:
    return _without_results(group) if _has_small_side(group, limit) else group


def _calibration(points: Sequence[Facts], limit: int) -> list[Json]:
    """Neighbours are joined until each has enough with the outcome, and enough without."""
    joined: list[list[Facts]] = []

    def total(run: Sequence[Facts], key: str | None = None) -> float:
        return float(sum(point["landmarks"] * (point[key] if key else 1) for point in run))

    def is_enough(run: Sequence[Facts]) -> bool:
        return min(total(run, "observed"), total(run) - total(run, "observed")) >= limit

    for point in points:
        if not joined or is_enough(joined[-1]):
            joined.append([])
        joined[-1].append(point)
    if len(joined) > 1 and not is_enough(joined[-1]):
        joined[-2:] = [joined[-2] + joined[-1]]
    return [
        {
            "landmarks": round(total(run)),
            "predicted": total(run, "predicted") / total(run),
            "observed": _step(total(run, "observed") / total(run), total(run), limit),
        }
        for run in joined
    ]


def _threshold(row: Json, events: int, landmarks: int, limit: int) -> Json:
    found, alerts = row["events"], row["alerts"]
    others = landmarks - events
    if _is_small(limit, found, alerts - found, events - found, others - alerts + found):
        return _without_results(row)
    wholes = {"alerted": landmarks, "sensitivity": events, "specificity": others, "ppv": alerts}
    benefits = ("net_benefit", "net_benefit_of_all")
    wholes |= dict.fromkeys(benefits, landmarks)
    return row | {name: _share(row[name], whole, limit) for name, whole in wholes.items()}


def _named_groups(groups: Sequence[Json], limit: int) -> Iterator[Json]:
    """The value of an attribute that few subjects have could point to them."""
    return (_group(group, limit) for group in groups if group["subjects"] >= limit)


def _horizon(horizon: Json, landmarks: int, limit: int) -> Json:
    events = horizon["events"]
    if horizon["note"] or _has_small_side({"events": events, "landmarks": landmarks}, limit):
        rivals = {
            role: list(map(_without_results, horizon.get(role, ())))
            for role in ("members", "baselines")
        }
        return _without_results(horizon) | rivals
    lists = {
        key: [_group(group, limit) for group in horizon[key]]
        for key in ("groups", "periods", "scores")
        if key in horizon
    } | {
        key: [_threshold(row, events, landmarks, limit) for row in horizon.get(key, ())]
        for key in ("thresholds", "decision_curve")
    }
    subgroups = horizon.get("subgroups", {})
    return {
        **horizon,
        **lists,
        "calibration": _calibration(horizon["calibration"], limit),
        "subgroups": {name: list(_named_groups(each, limit)) for name, each in subgroups.items()},
    }


def _risk_group(group: Json, limit: int) -> Json:
    if _has_small_side(group, limit):
        return group | {"observed": None}
    curve = [_share(point, group["landmarks"], limit) for point in group["observed"]]
    return group | {"observed": curve}


def _terms(terms: Sequence[Json], limit: int) -> Iterator[Json]:
    def side(group: Json) -> Json:
        shown = None if _has_small_side(group, limit) else group["observed"]
        return group | {"observed": _share(shown, group["landmarks"], limit)}

    for term in terms:
        if min(term["with"]["subjects"], term["without"]["subjects"]) >= limit:
            yield term | {name: side(term[name]) for name in ("with", "without")}


def _results(results: Json, limit: int) -> Json:
    """Of all outcomes, of one, or of the subjects who are new: they have one shape."""
    shown = dict(results)
    if horizons := results.get("horizons"):
        first = next(iter(results.get("outcomes", {}).values()), results)
        shown["horizons"] = {k: _horizon(h, first["landmarks"], limit) for k, h in horizons.items()}
    if outcomes := results.get("outcomes"):
        shown["outcomes"] = {name: _results(each, limit) for name, each in outcomes.items()}
    if new := results.get("new_subjects"):
        shown["new_subjects"] = _results(new, limit)
    if curves := results.get("risk_groups"):
        groups = [_risk_group(group, limit) for group in curves["groups"]]
        shown["risk_groups"] = curves | {"groups": groups}
    if found := results.get("importance"):
        shown["importance"] = found | {"terms": list(_terms(found["terms"], limit))}
    return shown


def without_small_counts(summary: Summary) -> Summary:
    """All but the ledger, whose balance is checked on the true counts before it is rounded."""
    limit = summary.min_count
    if limit <= 1:
        return summary
    outcomes = [
        each
        | {"cohort": _cohort(each["cohort"], limit)}
        | {"incidence": _incidence(each["incidence"], limit)}
        for each in summary.by_outcome or ()
    ]
    parts = {
        "attrition": summary.attrition,
        "cohort": _cohort(summary.cohort, limit),
        "incidence": _incidence(summary.incidence, limit),
        "by_outcome": outcomes,
        "metrics": _results(summary.metrics, limit),
        "model": summary.model,
        "evaluated": summary.evaluated,
    }
    totals: Json = {n: coarse(total, limit) for n in _TOTALS if (total := getattr(summary, n))}
    return replace(
        summary,
        **_rounded(parts, limit),
        **totals,
        message=summary.message and WITHHELD,
        checks=[_check(check, limit) for check in summary.checks],
        histograms={k: _histogram(h, limit) for k, h in (summary.histograms or {}).items() if h},
        rows=None,
        # Some deliveries have a file for each patient, named after them.
        files=None,
        unread_files=None,
    )
