"""The first page, for a clinical board: what was studied, and how far the model can be trusted.

It says "patient" and "prediction", and never "subject", "landmark" or "token".
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ehrpipe.facts import Horizon, Standing
from ehrpipe.model.tabular.proportional import FEWEST_TO_FIT
from ehrpipe.report import findings, performance
from ehrpipe.report.findings import Verdict
from ehrpipe.report.formatting import counted, days, estimate, listed
from ehrpipe.report.small_counts import without_small_counts
from ehrpipe.results.held_out import NO_COVARIATES
from ehrpipe.results.summary import Summary

_PLAIN = {"landmark": "prediction", "subject": "patient"}
# What can be said of one outcome, gravest first: its tone, and the headline that it gives.
_FINDINGS = {
    "chance": ("fail", "The model is not shown to predict {} better than chance"),
    "no model": ("fail", "No model could be learnt for {}"),
    "unmeasured": ("warn", "How well the model predicts {} is unknown"),
    "doubts": ("warn", "The model predicts {} better than chance, with reservations"),
    "sound": ("pass", "The model predicts {} better than chance"),
}
_CANNOT = (
    "It is for research. It is not validated for care, and must not guide a decision about a "
    "patient.",
    "It cannot say what causes an outcome, or what a change in care would do.",
    "It knows only what was recorded, so it misses care elsewhere and repeats any inequity in "
    "the records.",
    "It may do worse in another hospital, at a later time, or for patients unlike these.",
)


@dataclass(frozen=True)
class FirstPage:
    question: str | None  # who, what and when
    data: Verdict
    model: Verdict | None  # None where no model was measured
    counts: dict[str, int]
    results: list[str]  # for each outcome
    cautions: list[str]
    cannot: Sequence[str]


def plain(text: str) -> str:
    """For sentences that the rest of the report shares."""
    return re.sub(rf"\b({'|'.join(_PLAIN)})(?=s?\b)", lambda found: _PLAIN[found[0]], text)


def _as_clause(sentence: str) -> str:
    return sentence[:1].lower() + sentence[1:].removesuffix(".")


def question(summary: Summary) -> str:
    task = summary.task
    names = task["outcomes"]
    if len(names) == 1:
        what = re.split(r", within |, with [\w ]+ competing", _as_clause(task["outcome"]))[0]
        what += f" within {days(task['horizons_days'])}"
    elif own := task.get("outcome_horizons"):
        what = listed([f"{name} within {days(own[name])}" for name in names])
    else:
        what = f"{listed(names)}, each within {days(task['horizons_days'])}"
    rules = [rule if rule.startswith("has ") else f"is {rule}" for rule in task.get("who", ())]
    who, when = f" who {listed(rules)}" if rules else "", _as_clause(task["landmarks"])
    return f"For each patient{who}, the study predicts the risk of {what}, as estimated {when}."


def _counts(summary: Summary) -> dict[str, int]:
    """The study's own, or the delivery's where there is no study."""
    if not summary.cohort:
        found = {"Patients": summary.subjects, "Visits": summary.visits, "Scored": summary.scored}
        return {name: number for name, number in found.items() if number is not None}
    everyone, outcomes = summary.cohort["all"], summary.by_outcome or []
    counts = {"Patients in the study": everyone["subjects"], "Predictions": everyone["landmarks"]}
    splits = {each["name"]: each["cohort"]["all"] for each in outcomes if outcomes[1:]}
    for name, split in list((splits or {"the outcome": everyone}).items())[:3]:
        if "episodes" in split:
            counts[f"Episodes of {name}"] = split["episodes"]
        else:
            counts[f"Predictions followed by {name}"] = split["outcomes"]
    if summary.metrics:
        counts["Patients in the test"] = summary.metrics["subjects"]
    return counts


def without_model(summary: Summary) -> list[str]:
    """The outcomes that too few had to learn from. `summary` has the true counts."""
    names = list((summary.model or {}).get("no_model", ()))
    for outcome in (summary.by_outcome or ()) if summary.model and not summary.evaluated else ():
        learnt = [outcome["cohort"][s] for s in ("train", "tuning") if s in outcome["cohort"]]
        if learnt and sum(s.get("episodes", s["outcomes"]) for s in learnt) < FEWEST_TO_FIT:
            names.append(outcome["name"])
    return names


def _beats_chance(horizon: Horizon) -> bool:
    return bool(horizon["auc"] and horizon["auc"]["low"] > 0.5)


def _rivals(horizon: Horizon, verdict: Standing) -> str:
    """One risk for all is chance by another name."""
    rivals = (*horizon["baselines"], *horizon.get("scores", ()))
    names = [rival["name"] for rival in rivals if rival["verdict"] == verdict]
    return listed([f"“{name}”" for name in names if name != NO_COVARIATES])


def _doubts(scored: Sequence[Horizon], *, is_frozen: bool) -> Iterator[str]:
    horizon = scored[-1]
    if error := performance.calibration_error(horizon):
        ratio = estimate(horizon["observed_expected"], 2)
        yield f"Its risks are {error}: observed / expected is {ratio}."
        if is_frozen:
            yield "The command “ehrpipe recalibrate” can correct that."
    slope = horizon["calibration_slope"]
    if slope and not slope["low"] <= 1 <= slope["high"]:
        way = "extreme" if slope["high"] < 1 else "close to the average"
        yield f"Its highest and lowest risks are too {way}."
    if weak := [each["days"] for each in scored if not _beats_chance(each)]:
        yield f"At {days(weak)} it is not shown to be better than chance."
    if ahead := _rivals(horizon, "worse"):
        yield f"It is worse than {ahead}."
    if level := _rivals(horizon, "no clear difference"):
        yield f"It is not clearly better than {level}."


def _judged(own: Sequence[Horizon], *, is_frozen: bool) -> tuple[str, str]:
    """A key of `_FINDINGS` and its grounds, at the longest horizon that has metrics."""
    scored = [horizon for horizon in own if horizon["auc"]]
    if not (scored and (auc := scored[-1]["auc"])):
        return "unmeasured", "The test had too few outcomes, or too little follow-up, to tell."
    horizon = scored[-1]
    grounds = (
        f"At {days([horizon['days']])}, a patient with the outcome gets a higher risk than one "
        f"without it {100 * auc['value']:.0f} times in 100, where chance gives 50. "
        f"This is the AUC, {estimate(auc, 2)}."
    )
    if not _beats_chance(horizon):
        return "chance", f"{grounds} Do not use these risks."
    doubts = list(_doubts(scored, is_frozen=is_frozen))
    if beaten := _rivals(horizon, "better"):
        grounds += f" It is better than {beaten}."
    return "doubts" if doubts else "sound", " ".join([grounds, *doubts])


def _model_verdict(summary: Summary, kinds: dict[str, str], *, is_in_doubt: bool) -> Verdict:
    """The gravest finding heads it, so a good outcome cannot hide a bad one."""
    if is_in_doubt:
        kinds = {name: "doubts" if kind == "sound" else kind for name, kind in kinds.items()}
    gravest = min(kinds.values(), key=list(_FINDINGS).index)
    names = [name or "the outcome" for name, kind in kinds.items() if kind == gravest]
    tone, headline = _FINDINGS[gravest]
    joint = "or" if tone == "fail" else "and"

    def in_words(some: list[str]) -> str:
        return counted(len(some), "outcomes") if some[3:] else listed(some, joint)

    if gravest == "doubts" and "sound" in kinds.values():
        good = [name for name, kind in kinds.items() if kind in ("doubts", "sound")]
        headline = f"{headline.format(in_words(good))} for {in_words(names)}"
    else:
        headline = headline.format(in_words(names))
    tested = f"It was tested on {counted(summary.metrics['subjects'], 'patients')}."
    return Verdict(tone, headline, f"{tested} {plain(summary.validation or '')}".strip())


def _cautions(summary: Summary) -> list[str]:
    found = [performance.contamination(summary), performance.not_in_use(summary)]
    if any(finding.category == "leaks" for finding in findings.actions(summary).misleading):
        found.append("A check suspects that the data gives the outcome away, to the model's gain.")
    return [plain(text) for text in found if text]


def first_page(summary: Summary) -> FirstPage:
    """`summary` has the true counts, and the page has those that may be shown."""
    unlearnt, shown = without_model(summary), without_small_counts(summary)
    kinds, results = {}, []
    for name, own in performance.outcomes(shown.metrics).items():
        kinds[name], grounds = _judged(own, is_frozen=bool(shown.evaluated))
        if (name or shown.task["outcomes"][0]) in unlearnt:
            kinds[name] = "no model"
            grounds = "Too few patients had it to learn from, so it got no model. Ignore its risks."
        results.append(f"For {name}: {grounds}" if name else grounds)
    cautions = _cautions(shown) if kinds else []
    return FirstPage(
        question=None if shown.command == "pretrain" else question(shown),
        data=findings.verdict(shown),
        model=_model_verdict(shown, kinds, is_in_doubt=bool(cautions)) if kinds else None,
        counts=_counts(shown),
        results=results,
        cautions=cautions,
        cannot=_CANNOT if kinds or shown.model else (),
    )
