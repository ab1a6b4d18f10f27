"""What the metrics mean, and how the model stands against its members and baselines, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from ehrpipe.durations import in_words
from ehrpipe.facts import (
    Alarms,
    ComparedModel,
    Estimate,
    Group,
    Horizon,
    MetricKey,
    Metrics,
    OutcomeMetrics,
    Standing,
)
from ehrpipe.model.families import FAMILIES
from ehrpipe.report.formatting import counted, days, listed
from ehrpipe.results.summary import Summary


@dataclass(frozen=True)
class Metric:
    key: MetricKey
    name: str
    places: int
    meaning: str


METRICS = (
    Metric("auc", "AUC", 3, "Ranks outcomes above the rest. 0.5 is chance."),
    Metric("concordance", "Concordance", 3, "Ranks earlier outcomes higher. 0.5 is chance."),
    Metric("brier", "Brier score", 4, "Mean squared error of the risk. Lower is better."),
    Metric("brier_skill", "Brier skill", 3, "Gain over one risk for all. 0 is none."),
    Metric(
        "observed_expected", "Observed / expected", 2, "1 is right. Above 1, risks are too low."
    ),
    Metric(
        "calibration_slope", "Calibration slope", 2, "1 is right. Below 1, risks are too extreme."
    ),
)

_VERDICTS: dict[Standing | None, str] = {
    "worse": "is worse",
    "no clear difference": "shows no clear difference",
    "better": "is better",
    None: "could not be compared",
}


@dataclass(frozen=True)
class Comparison:
    title: str
    sentence: str
    by_days: dict[float, ComparedModel]


class TitledHorizon(Horizon):
    title: str  # tells it from those of the other outcomes too


def contamination(summary: Summary) -> str | None:
    """What stands against the held-out subjects being new to the model."""
    if summary.evaluated:
        return " ".join(summary.evaluated["warnings"]) or None
    seen = summary.model["held_out_seen"] if summary.model else 0
    if seen is None:
        return (
            "It is unknown whom the model in training.pretrained_from learnt from. "
            "If any of them is held out here, the metrics are too good."
        )
    if not seen:
        return None
    return (
        f"The model in training.pretrained_from learnt from {counted(seen, 'subjects')} held out "
        "here, going by their IDs, so the metrics are too good. Use the same splits in both runs."
    )


def title(summary: Summary) -> str:
    return "Performance on this delivery" if summary.evaluated else "Held-out performance"


def results(metrics: Metrics) -> dict[str, OutcomeMetrics]:
    """By outcome. A task's only outcome has no name."""
    found = metrics.get("outcomes", {})
    return {name if len(found) > 1 else "": result for name, result in found.items()}


def _in_order(result: OutcomeMetrics) -> list[Horizon]:
    return sorted(result["horizons"].values(), key=lambda horizon: horizon["days"])


def outcomes(metrics: Metrics) -> dict[str, list[Horizon]]:
    """Each outcome's horizons, shortest first."""
    return {name: _in_order(result) for name, result in results(metrics).items()}


def with_thresholds(result: OutcomeMetrics) -> list[Horizon]:
    return [each for each in _in_order(result) if not each["note"] and each.get("thresholds")]


def with_alarms(own: Sequence[Horizon]) -> list[Horizon]:
    return [each for each in own if not each["note"] and "alarms" in each]


def alarm_rule(alarms: Alarms) -> str:
    if silence := alarms["silence_days"]:
        return f"After an alert, the alarm is silent in that stay for {in_words(silence)}."
    return "A stay gets at most one alert."


def lead_unit(horizon_days: float) -> tuple[str, int]:
    """Its name, and how many of it make a day."""
    return ("hours", 24) if horizon_days <= 3 else ("days", 1)


def lead_time(found: Estimate | None, horizon_days: float) -> Estimate | None:
    scale = lead_unit(horizon_days)[1]
    return found and Estimate(
        value=scale * found["value"], low=scale * found["low"], high=scale * found["high"]
    )


def group_tables(scored: Sequence[Horizon]) -> dict[str, dict[float, Sequence[Group]]]:
    """By title, the groups of each horizon."""
    tables: dict[str, dict[float, Sequence[Group]]] = {}
    for horizon in scored:
        parts: dict[str, Sequence[Group] | None] = {
            "By first landmark, sex and age": horizon["groups"],
            "By calendar period": horizon.get("periods"),
            **{f"By “{name}”": groups for name, groups in horizon.get("subgroups", {}).items()},
        }
        for title, groups in parts.items():
            if groups:
                tables.setdefault(title, {})[horizon["days"]] = groups
    return tables


def horizons(summary: Summary) -> list[TitledHorizon]:
    """Of all outcomes."""
    return [
        {**horizon, "title": days([horizon["days"]]) + (f" ({name})" if name else "")}
        for name, own in outcomes(summary.metrics).items()
        for horizon in own
    ]


def rivals(horizon: Horizon) -> dict[str, ComparedModel]:
    """The members and then the baselines, by the words for them."""
    members = {f"{FAMILIES[each['name']].title} alone": each for each in horizon["members"]}
    return members | {f"“{baseline['name']}”": baseline for baseline in horizon["baselines"]}


def comparisons(summary: Summary, scored: Sequence[Horizon]) -> list[Comparison]:
    """Over the horizons of one outcome."""
    found, model = [], summary.model or {}
    for name, rival in rivals(scored[0]).items() if scored else ():
        if list(model.get("in_use", ())) == [rival["name"]]:
            continue  # it is the model in use
        by_days = {horizon["days"]: rivals(horizon)[name] for horizon in scored}
        clauses = [
            f"{words} at {days(at)}"
            for verdict, words in _VERDICTS.items()
            if (at := [day for day, own in by_days.items() if own["verdict"] == verdict])
        ]
        title, sentence = f"Against {name}", f"The model {'; it '.join(clauses)}."
        if rival["name"] in FAMILIES:
            title += f" (its weight is {model['weights'].get(rival['name'], 0):.0%})"
        if rival["verdict"] and rival["note"]:
            sentence += f" {rival['note']}"
        found.append(Comparison(title, sentence, by_days))
    return found


def calibration_error(horizon: Horizon) -> str | None:
    ratio = horizon["observed_expected"]
    if not ratio or ratio["low"] <= 1 <= ratio["high"]:
        return None
    return "too low" if ratio["low"] > 1 else "too high"


def headline(summary: Summary) -> str:
    """Which model is in use and why, and how it stands against the others."""
    model = summary.model or {}
    if summary.evaluated:
        frozen = f"This is the model of run {model['run']}, as it was frozen."
        return " ".join([frozen, *_unmeasured(summary)])
    standings = _unmeasured(summary) or _standings(summary)
    return " ".join([model.get("reason", ""), *standings, *left_out(summary)]).strip()


def not_in_use(summary: Summary) -> str | None:
    """Why scoring keeps an earlier model, where this run trained one that was not promoted."""
    model = summary.model or {}
    decision = model.get("promotion")
    if summary.command not in ("run", "train") or not decision or decision["action"] == "promoted":
        return None
    return f"Scoring does not use this model. {decision['reason']}"


def _unmeasured(summary: Summary) -> list[str]:
    whose = "These" if summary.evaluated else "The held-out"
    unknown = f"{whose} subjects support no metric, so how well it predicts is unknown."
    return [unknown] if all(horizon["note"] for horizon in horizons(summary)) else []


def left_out(summary: Summary) -> list[str]:
    return [
        f"This run left out {FAMILIES[name].title}: {why}"
        for name, why in (summary.model or {}).get("left_out", {}).items()
    ]


def _standings(summary: Summary) -> list[str]:
    """A baseline counts as beaten only if it is wherever the two were compared."""
    baselines: dict[str, set[Standing]] = {}
    ahead: dict[str, list[str]] = {}
    in_use = list((summary.model or {}).get("in_use", ()))
    for horizon in horizons(summary):
        for name, rival in rivals(horizon).items():
            if rival["name"] not in FAMILIES:
                baselines.setdefault(name, set()).update(filter(None, [rival["verdict"]]))
            elif rival["verdict"] == "worse" and in_use != [rival["name"]]:
                ahead.setdefault(name, []).append(horizon["title"])
    groups: dict[str, list[str]] = {}
    for name, verdicts in baselines.items():
        groups.setdefault(_standing(verdicts), []).append(name)
    clauses = "; it ".join(
        clause.format(listed(names, "or" if " not " in clause else "and"))
        for clause, names in groups.items()
    )
    return [
        f"Against the baselines, the model {clauses}."
        if any(baselines.values())
        else "The model was compared with no baseline.",
        *(f"On held-out data it loses to {name} at {listed(at)}." for name, at in ahead.items()),
    ]


def _standing(verdicts: set[Standing]) -> str:
    if not verdicts:
        return "was not compared with {}"
    if verdicts == {"better"}:
        return "beats {}"
    if "better" in verdicts:
        return "beats {} at some horizons only"
    return "loses to {}" if verdicts == {"worse"} else "does not beat {}"
