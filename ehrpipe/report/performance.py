"""What the metrics mean, and whether the model beats its baselines, in words."""

from dataclasses import dataclass

from ehrpipe.report.formatting import Facts, counted, days, listed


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

_OUTCOMES = {
    "worse": "is worse",
    "no clear difference": "shows no clear difference",
    "better": "is better",
    None: "could not be compared",
}


@dataclass(frozen=True)
class Comparison:
    baseline: str
    sentence: str


def contamination(summary: Facts) -> str | None:
    """What stands against the held-out subjects being new to the model."""
    seen = summary["model"]["held_out_seen"] if summary["model"] else 0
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


def horizons(summary: Facts) -> list[Facts]:
    found = (summary.get("metrics") or {}).get("horizons", {})
    return sorted(found.values(), key=lambda horizon: horizon["days"])


def _verdicts(summary: Facts) -> dict[str, dict[str | None, list[int]]]:
    """By baseline and verdict, the horizons."""
    found: dict[str, dict[str | None, list[int]]] = {}
    for horizon in horizons(summary):
        for baseline in horizon["baselines"]:
            by_verdict = found.setdefault(baseline["name"], {})
            by_verdict.setdefault(baseline["verdict"], []).append(horizon["days"])
    return found


def comparisons(summary: Facts) -> list[Comparison]:
    return [
        Comparison(
            baseline,
            "BEHRT "
            + "; it ".join(f"{words} at {days(at[v])}" for v, words in _OUTCOMES.items() if v in at)
            + ".",
        )
        for baseline, at in _verdicts(summary).items()
    ]


def headline(summary: Facts) -> str:
    """A baseline counts as beaten only if it is at every horizon where the two were compared."""
    if all(horizon["note"] for horizon in horizons(summary)):
        return "The held-out subjects support no metric, so how well BEHRT predicts is unknown."
    verdicts = {f"“{name}”": set(at) - {None} for name, at in _verdicts(summary).items()}
    if not any(verdicts.values()):
        return "BEHRT was compared with no baseline."
    groups: dict[str, list[str]] = {}
    for name, found in verdicts.items():
        groups.setdefault(_standing(found), []).append(name)
    clauses = (
        clause.format(listed(names, "or" if " not " in clause else "and"))
        for clause, names in groups.items()
    )
    return f"Against the baselines, BEHRT {'; it '.join(clauses)}."


def _standing(verdicts: set[str | None]) -> str:
    if not verdicts:
        return "was not compared with {}"
    if verdicts == {"better"}:
        return "beats {}"
    if "better" in verdicts:
        return "beats {} at some horizons only"
    return "loses to {}" if verdicts == {"worse"} else "does not beat {}"
