"""`report.min_count`: the summary with no small count in it, and none to be had by subtraction.

A count below the limit is hidden, and every other is rounded to a multiple of the limit. So any
sum or difference of counts is 0 or at least the limit, in whichever tables they stand. A share, a
curve or a bar is a count in disguise, and moves in the same steps.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from functools import cache, partial
from itertools import accumulate
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    NotRequired,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from ehrpipe import facts
from ehrpipe.facts import Count, Estimate, Private
from ehrpipe.report.formatting import Few
from ehrpipe.results.summary import Summary
from ehrpipe.results.wording import describe_overlap

SUBJECTS_OF_A_TARGET = 25  # the fewest with which pretraining takes a code

WITHHELD = "The reason may hold small counts, so it is given in the summary file alone."
TOO_FEW = "Too few subjects to show."

# What these checks count has nothing to do with patients.
_STRUCTURE = ("tables", "columns", "files", "splits", "tasks", "partitions")
_OTHER_UNITS = (*_STRUCTURE, "codes", "traits", "measures", "deliveries")

Part = TypeVar("Part")
Results = TypeVar(
    "Results", bound=facts.Scored | facts.Compared | facts.Threshold | facts.AlarmFigures
)
Rung = TypeVar("Rung", facts.Alarm, facts.AlarmFigures)

_fields_of: Callable[[Any], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def notice(limit: int) -> str | None:
    if limit <= 1:
        return None
    return (
        f"Counts below {limit:,} are hidden. Every other count is rounded to a multiple of "
        f"{limit:,}, and shares and curves move in the same steps, so totals may not add up."
    )


def coarse(number: int, limit: int) -> int:
    if 0 < number < limit:
        return Few(limit)
    return (2 * number + limit) // (2 * limit) * limit


def rounded(part: Part, kind: type[Part], limit: int) -> Part:
    """Goes by the declared types. A key that has none is dropped, and an unknown type refused.

    A part whose type is in `_IN_STEPS` goes through that function first, wherever it stands.
    """

    def walk(value: Any, kind: Any) -> Any:
        outer, inner = get_origin(kind), get_args(kind)
        if value is None or outer is Literal or kind in (int, float, bool, str, Any):
            return value
        if kind == Count:
            return coarse(value, limit)
        if kind == Private:
            return value and WITHHELD
        if outer in (NotRequired, Union, UnionType):
            (present,) = set(inner) - {NoneType}
            return walk(value, present)
        if outer in (list, Sequence):
            return [walk(item, inner[0]) for item in value]
        if outer is dict:
            return {key: walk(item, inner[1]) for key, item in value.items()}
        if is_typeddict(kind):
            value = _IN_STEPS[kind](value, limit) if kind in _IN_STEPS else value
            return {k: walk(value[k], own) for k, own in _fields_of(kind).items() if k in value}
        if is_dataclass(kind):
            own = {k: walk(getattr(value, k), own) for k, own in _fields_of(kind).items()}
            return replace(value, **own)
        raise TypeError(f"It is unknown where a {kind} has its counts.")

    return cast(Part, walk(part, kind))


# Counts in disguise. These functions are given the true counts.


def _is_small(limit: int, *numbers: float) -> bool:
    return any(0 < round(number) < limit for number in numbers)


def _has_small_side(group: facts.Group | facts.ComparedScore | facts.Followed, limit: int) -> bool:
    """Its results would tell how many had the outcome, or how many had not."""
    events, subjects = group["events"], cast(int, group.get("subjects", 0))
    sides = events, group["landmarks"] - events
    return _is_small(limit, *sides, subjects, group.get("stays", 0), group.get("episodes", 0))


def _step(share: float, whole: float, limit: int, to: Callable[[float], int] = round) -> float:
    """The share as one rounded count over another."""
    return min(to(share * whole / limit) / max(round(whole / limit), 1), 1)


def _share(found: Estimate | None, whole: float, limit: int) -> Estimate | None:
    return found and Estimate(
        value=_step(found["value"], whole, limit),
        low=_step(found["low"], whole, limit, math.floor),
        high=_step(found["high"], whole, limit, math.ceil),
    )


def _histogram(histogram: facts.Histogram, limit: int) -> facts.Histogram:
    """Each run of `limit` values is moved to its middle one, so no extreme is left."""
    running = list(accumulate(count for _, count in histogram))
    blocks = [min((seen + limit // 2) // limit, running[-1] // limit) for seen in running]
    gained = (now - before for before, now in zip([0, *blocks], blocks, strict=False))
    return [(value, n * limit) for (value, _), n in zip(histogram, gained, strict=True) if n]


def _split(split: facts.Split, limit: int) -> facts.Split:
    if split["subjects"] >= limit:
        return split
    return {**split, "median_age": None, "median_visits_so_far": None}


def _incidence(curves: facts.Incidence, limit: int) -> facts.Incidence:
    shown: facts.Incidence = {"days": curves["days"], "at_risk": curves["at_risk"]}
    whole = curves["at_risk"][0]
    for cause in ("outcome", "competing"):
        if cause in curves and curves[cause][-1] * whole >= limit:
            shown[cause] = [_step(risk, whole, limit) for risk in curves[cause]]
    return shown


def _check(check: facts.Check, limit: int) -> facts.Check:
    if check["unit"] in _STRUCTURE or check["name"] == "outcome_found":
        return check
    shown = check if check["unit"] in _OTHER_UNITS else rounded(check, facts.Check, limit)
    return {**shown, "detail": ""}


def _without_results(part: Results) -> Results:
    estimates = [key for key, own in part.items() if isinstance(own, dict) and "value" in own]
    nothing = dict.fromkeys([*estimates, "verdict"])
    return cast(Results, {**part, **nothing, "note": part.get("note") or TOO_FEW})


def _group(group: facts.Group, limit: int) -> facts.Group:
    return _without_results(group) if _has_small_side(group, limit) else group


def _calibration(points: list[facts.CalibrationPoint], limit: int) -> list[facts.CalibrationPoint]:
    """Neighbours are joined until each has enough with the outcome, and enough without."""
    joined: list[tuple[int, float, float]] = []  # the landmarks, and the outcomes expected and seen

    def last_is_small() -> bool:
        size, _, seen = joined[-1]
        return min(seen, size - seen) < limit

    def add(size: int, expected: float, seen: float, *, to_last: bool) -> None:
        last = joined.pop() if to_last else (0, 0, 0)
        joined.append((last[0] + size, last[1] + expected, last[2] + seen))

    for point in points:
        size, to_last = point["landmarks"], bool(joined) and last_is_small()
        add(size, size * point["predicted"], size * point["observed"], to_last=to_last)
    if joined[1:] and last_is_small():
        add(*joined.pop(), to_last=True)
    return [
        {"landmarks": n, "predicted": expected / n, "observed": _step(seen / n, n, limit)}
        for n, expected, seen in joined
    ]


def _threshold(row: facts.Threshold, events: int, landmarks: int, limit: int) -> facts.Threshold:
    found, alerts, others = row["events"], row["alerts"], landmarks - events
    if _is_small(limit, found, alerts - found, events - found, others - alerts + found):
        return _without_results(row)
    return {
        **row,
        "alerted": _share(row["alerted"], landmarks, limit),
        "sensitivity": _share(row["sensitivity"], events, limit),
        "specificity": _share(row["specificity"], others, limit),
        "ppv": _share(row["ppv"], alerts, limit),
        "net_benefit": _share(row["net_benefit"], landmarks, limit),
        "net_benefit_of_all": _share(row["net_benefit_of_all"], landmarks, limit),
    }


def _alarm(row: Rung, size: facts.Alarms, limit: int) -> Rung:
    alerts, right = row["alerts"], row["right_alerts"]
    alerted, caught = row["stays_alerted"], row["episodes_caught"]
    sides = (right, alerts - right, alerted, size["stays"] - alerted)
    if _is_small(limit, *sides, caught, size["episodes"] - caught):
        return _without_results(row)
    shown = row.copy()
    shown["caught"] = _share(row["caught"], size["episodes"], limit)
    shown["right"] = _share(row["right"], alerts, limit)
    if (rate := row["alerts_per_100_days"]) and rate["value"]:
        step = rate["value"] * limit / alerts  # of so many alerts
        shown["alerts_per_100_days"] = Estimate(
            value=step * round(rate["value"] / step),
            low=step * math.floor(rate["low"] / step),
            high=step * math.ceil(rate["high"] / step),
        )
    return shown


def _alarms(alarms: facts.Alarms, limit: int) -> facts.Alarms:
    rows = []
    for row in alarms["thresholds"]:
        shown = _alarm(row, alarms, limit).copy()
        clock = shown["clock"] = row["clock"] and _alarm(row["clock"], alarms, limit)
        gain = shown["caught_difference"] if clock and clock["caught"] else None
        shown["caught_difference"] = _share(gain, alarms["episodes"], limit)
        rows.append(shown)
    return {**alarms, "thresholds": rows}


def _score(score: facts.ComparedScore, limit: int) -> facts.ComparedScore:
    if _has_small_side(score, limit):
        hidden = _without_results(score)
        return {**hidden, "calibration": [], "decision_curve": [], "model_decision_curve": []}
    shown, size = score.copy(), (score["events"], score["landmarks"])
    if "calibration" in score:
        shown["calibration"] = _calibration(score["calibration"], limit)
        for curve in ("decision_curve", "model_decision_curve"):
            shown[curve] = [_threshold(row, *size, limit) for row in score[curve]]
    return shown


def _horizon(horizon: facts.Horizon, landmarks: int, limit: int) -> facts.Horizon:
    events, shown = horizon["events"], horizon.copy()
    # The value of an attribute that few subjects have could point to them.
    shown["subgroups"] = {
        name: [group for group in own if group["subjects"] >= limit]
        for name, own in horizon.get("subgroups", {}).items()
    }
    if horizon["note"] or _is_small(limit, events, landmarks - events, horizon.get("episodes", 0)):
        shown.pop("alarms", None)
        for role in ("members", "baselines"):
            shown[role] = list(map(_without_results, horizon[role]))
        return _without_results(shown)
    shown["calibration"] = _calibration(horizon["calibration"], limit)
    for rows in ("thresholds", "decision_curve"):
        if rows in horizon:
            shown[rows] = [_threshold(row, events, landmarks, limit) for row in horizon[rows]]
    return shown


def _risk_group(group: facts.RiskGroup, limit: int) -> facts.RiskGroup:
    curve = [] if _has_small_side(group, limit) else group["observed"]
    return {**group, "observed": [_share(point, group["landmarks"], limit) for point in curve]}


def _side(side: facts.Side, limit: int) -> facts.Side:
    risk = None if _has_small_side(side, limit) else side["observed"]
    return {**side, "observed": _share(risk, side["landmarks"], limit)}


def _importance(found: facts.Importance, limit: int) -> facts.Importance:
    def is_common(term: facts.ImportantTerm) -> bool:
        return min(term["with"]["subjects"], term["without"]["subjects"]) >= limit

    return {**found, "terms": list(filter(is_common, found["terms"]))}


def _outcome(found: facts.OutcomeMetrics, limit: int) -> facts.OutcomeMetrics:
    horizons, size = found["horizons"].items(), found["landmarks"]
    return {**found, "horizons": {days: _horizon(own, size, limit) for days, own in horizons}}


def _metrics(metrics: facts.Metrics, limit: int) -> facts.Metrics:
    """Its `horizons` are those of the first outcome."""
    first = next(iter(metrics.get("outcomes", {}).values()), None)
    return {**metrics, "horizons": _outcome(first, limit)["horizons"]} if first else metrics


def _pretraining(found: facts.Pretraining, limit: int) -> facts.Pretraining:
    """A group of targets can be a single code."""
    return {**found, "groups": []} if found and limit > SUBJECTS_OF_A_TARGET else found


_IN_STEPS: dict[type, Callable[[Any, int], Any]] = {
    facts.Split: _split,
    facts.Incidence: _incidence,
    facts.Metrics: _metrics,
    facts.OutcomeMetrics: _outcome,
    facts.Group: _group,
    facts.Subgroup: _group,
    facts.ComparedScore: _score,
    facts.Alarms: _alarms,
    facts.RiskGroup: _risk_group,
    facts.Importance: _importance,
    facts.Side: _side,
    facts.Pretraining: _pretraining,
}


def without_small_counts(summary: Summary) -> Summary:
    limit = summary.min_count
    if limit <= 1:
        return summary
    shown = rounded(summary, Summary, limit)
    if shown.evaluated and shown.model:  # its warnings are worded again, with the rounded counts
        seen, borrowed = shown.evaluated["learnt_from"], shown.model["from_another_model"]
        shown.evaluated["warnings"] = describe_overlap(
            seen, shown.landmarks or 0, borrowed=borrowed
        )
    return replace(
        shown,
        checks=[_check(check, limit) for check in summary.checks],
        histograms={k: _histogram(h, limit) for k, h in (summary.histograms or {}).items() if h},
        # Some deliveries have a file for each patient, named after them.
        files=None,
        unread_files=None,
    )
