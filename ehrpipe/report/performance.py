"""What the metrics mean, and how the model stands against its members and baselines, in words."""

from collections.abc import Sequence
from dataclasses import dataclass

from ehrpipe.evaluation.names import BOOSTING, MEMBERS
from ehrpipe.report.formatting import Facts, counted, days, estimate, listed
from ehrpipe.results.summary import Summary, by_outcome


@dataclass(frozen=True)
class Metric:
    key: str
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

_VERDICTS = {
    "worse": "is worse",
    "no clear difference": "shows no clear difference",
    "better": "is better",
    None: "could not be compared",
}


@dataclass(frozen=True)
class Comparison:
    title: str
    sentence: str
    by_days: dict[int, Facts]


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


def validation(summary: Summary) -> str:
    """Format 1 does not say, and had one kind."""
    random = "The held-out subjects come from the same source and period as the others."
    return summary.validation or random


def results(metrics: Facts) -> dict[str, Facts]:
    """By outcome. A task's only outcome has no name."""
    found = by_outcome(metrics)
    return {name * (len(found) > 1): result for name, result in found.items()}


def _in_order(result: Facts) -> list[Facts]:
    return sorted(result.get("horizons", {}).values(), key=lambda horizon: horizon["days"])


def outcomes(metrics: Facts) -> dict[str, list[Facts]]:
    """Each outcome's horizons, shortest first."""
    return {name: _in_order(result) for name, result in results(metrics).items()}


def with_thresholds(result: Facts) -> list[Facts]:
    return [each for each in _in_order(result) if not each["note"] and each.get("thresholds")]


def group_tables(scored: Sequence[Facts]) -> dict[str, dict[int, list[Facts]]]:
    """By title, the groups of each horizon."""
    tables: dict[str, dict[int, list[Facts]]] = {}
    for horizon in scored:
        parts = {
            "By first landmark, sex and age": horizon["groups"],
            "By calendar period": horizon.get("periods"),
            **{f"By “{name}”": groups for name, groups in horizon.get("subgroups", {}).items()},
        }
        for title, groups in parts.items():
            if groups is not None:
                tables.setdefault(title, {})[horizon["days"]] = groups
    return tables


def horizons(summary: Summary) -> list[Facts]:
    """Of all outcomes, each with a `title` that tells it from the others."""
    return [
        {**horizon, "title": days([horizon["days"]]) + f" ({name})" * bool(name)}
        for name, own in outcomes(summary.metrics).items()
        for horizon in own
    ]


def rivals(horizon: Facts) -> dict[str, Facts]:
    """The members and then the baselines, by the words for them. No model appears twice."""
    members = {f"{MEMBERS[each['name']]} alone": each for each in horizon.get("members", ())}
    baselines = (b for b in horizon["baselines"] if not (members and b["name"] == BOOSTING))
    return members | {f"“{baseline['name']}”": baseline for baseline in baselines}


def comparisons(summary: Summary, scored: Sequence[Facts]) -> list[Comparison]:
    """Over the horizons of one outcome."""
    found, in_use = [], (summary.model or {}).get("in_use", ())
    for name in rivals(scored[0]) if scored else ():
        if list(in_use) == [rivals(scored[0])[name]["name"]]:
            continue  # it is the model in use
        by_days = {horizon["days"]: rivals(horizon)[name] for horizon in scored}
        clauses = [
            f"{words} at {days(at)}"
            for verdict, words in _VERDICTS.items()
            if (at := [day for day, rival in by_days.items() if rival["verdict"] == verdict])
        ]
        rival, sentence = rivals(scored[0])[name], f"The model {'; it '.join(clauses)}."
        if rival["verdict"] and rival["note"]:
            sentence += f" {rival['note']}"
        found.append(Comparison(f"Against {name}", sentence, by_days))
    return found


def calibration_error(horizon: Facts) -> str | None:
    ratio = horizon["observed_expected"]
    if not ratio or ratio["low"] <= 1 <= ratio["high"]:
        return None
    return "too low" if ratio["low"] > 1 else "too high"


def key_results(summary: Summary) -> list[str]:
    """A line for each outcome, at its longest horizon that has metrics."""
    lines = []
    for name, own in outcomes(summary.metrics).items():
        for horizon in [each for each in own if not each["note"]][-1:]:
            error = calibration_error(horizon)
            lines.append(
                f"{f'For {name} at' if name else 'At'} {days([horizon['days']])}, the AUC is "
                f"{estimate(horizon['auc'], 2)} and observed / expected is "
                f"{estimate(horizon['observed_expected'], 2)}"
                + (f", so the risks are {error}." if error else ".")
                + " `ehrpipe recalibrate` can correct that." * bool(error and summary.evaluated)
                + "".join(
                    f" Against “{score['name']}”, the model {_VERDICTS[score['verdict']]}."
                    for score in horizon.get("scores", ())
                )
            )
    return lines


def headline(summary: Summary) -> str:
    """Which model is in use and why, and how it stands against the others."""
    model = summary.model or {}
    if summary.evaluated:
        frozen = f"This is the model of run {model['run']}, as it was frozen."
        return " ".join([frozen, *_unmeasured(summary)])
    standings = _unmeasured(summary) or _standings(summary)
    return " ".join(filter(None, (model.get("reason"), *standings, *left_out(summary))))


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
    return [unknown] * all(horizon["note"] for horizon in horizons(summary))


def left_out(summary: Summary) -> list[str]:
    return [
        f"This run left out {MEMBERS[name]}: {why}"
        for name, why in (summary.model or {}).get("left_out", {}).items()
    ]


def _standings(summary: Summary) -> list[str]:
    """A baseline counts as beaten only if it is wherever the two were compared."""
    baselines: dict[str, set[str | None]] = {}
    ahead: dict[str, list[str]] = {}
    in_use = list((summary.model or {}).get("in_use", ()))
    for horizon in horizons(summary):
        for name, rival in rivals(horizon).items():
            if rival["name"] not in MEMBERS:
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


def _standing(verdicts: set[str | None]) -> str:
    if not verdicts:
        return "was not compared with {}"
    if verdicts == {"better"}:
        return "beats {}"
    if "better" in verdicts:
        return "beats {} at some horizons only"
    return "loses to {}" if verdicts == {"worse"} else "does not beat {}"
