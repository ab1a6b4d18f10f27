"""Sentences that the terminal, the report and Prefect's records share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ehrpipe.config.code_sets import CodeSet
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import SplitSettings
from ehrpipe.config.task import Landmarks, Task
from ehrpipe.durations import in_words
from ehrpipe.facts import Check

if TYPE_CHECKING:
    from ehrpipe.cohort.follow_up import FollowUpRule

ENDINGS = {"failed": "failed", "interrupted": "was interrupted", "unfinished": "has not finished"}


def describe_checks(checks: Iterable[Check]) -> list[str]:
    lines = []
    for check in checks:
        counts = f"{check['failed']:,} of {check['total']:,} {check['unit']}"
        if check["status"] == "error":
            counts = "could not be checked"
        detail = f" ({check['detail'].removesuffix('.')})" if check["detail"] else ""
        lines.append(f"{check['name']}: {counts}{detail}. {check['remedy']}")
    return lines


def describe_overlap(learnt_from: int | None, landmarks: int, *, borrowed: bool) -> list[str]:
    """The warnings about landmarks that a frozen model is evaluated on, and may have seen."""
    warnings = []
    if learnt_from:
        some = f"{learnt_from:,} of these {landmarks:,} landmarks"
        warnings.append(f"The model learnt from {some}, so the figures leave them out.")
    if learnt_from is None or borrowed:
        unlisted = learnt_from is None
        why = "The model comes with no list of IDs" if unlisted else "It began as another model"
        warnings.append(
            f"{why}, so ehrpipe cannot tell whether it learnt from any of these landmarks. "
            "If it did, the figures are too good."
        )
    return warnings


def _some(names: Sequence[str], joint: str) -> str:
    more = f" {joint} {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more


def _how_often(codes: CodeSet) -> str:
    often = f" at least {codes.at_least} times" if codes.at_least > 1 else ""
    return f"{often} ({in_words(codes.apart_days)} or more apart)" if codes.apart_days else often


def _codes(codes: CodeSet) -> str:
    window = f" within {in_words(codes.window_days)}" if codes.window_days else ""
    return _rows(codes) + _how_often(codes) + window


def describe_condition(codes: CodeSet, *, is_required: bool) -> str:
    """A step of the cohort flow."""
    window = f" in the last {in_words(codes.window_days)}" if codes.window_days else ""
    if is_required:
        return f"has had {_rows(codes)}{_how_often(codes)}{window}"
    none = "not had" if codes.at_least > 1 or (codes.tests_values and not codes.name) else "had no"
    return f"has {none} {_rows(codes)}{_how_often(codes)}{window}"


def describe_eligibility(task: Task) -> list[str]:
    """The rules on age and on codes."""
    rules = task.eligibility
    ages = {"more": rules.min_age, "less": rules.max_age}
    return [
        *(f"aged {age} or {side}" for side, age in ages.items() if age is not None),
        *(describe_condition(codes, is_required=True) for codes in rules.with_codes),
        *(describe_condition(codes, is_required=False) for codes in rules.without_codes),
    ]


def _rows(codes: CodeSet) -> str:
    names = codes.in_words
    if codes.name or not codes.tests_values:
        return names
    limits = {"above": codes.above, "below": codes.below}
    unit = f" {codes.unit}" if codes.unit else ""
    beyond = " and ".join(f"{side} {at:g}" for side, at in limits.items() if at is not None)
    if not (codes.tests_change and codes.within_days):
        return f"a result of {names} {beyond}{unit}"
    if codes.rises_times:
        change = f"a rise of {names} to at least {codes.rises_times:g} times its lowest"
    else:
        way, amount = ("rise", codes.rises_by) if codes.rises_by else ("fall", codes.falls_by)
        change = f"a {way} of {names} by at least {amount:g}{unit}"
    change += f" within {in_words(codes.within_days)}"
    return f"{change}, ending {beyond}{unit}" if beyond else change


def describe_landmarks(landmarks: Landmarks) -> str:
    if landmarks.every_days:
        step = in_words(landmarks.every_days).removeprefix("1 ")
        return f"Every {step} through each visit, for those alive and still there."
    if landmarks.after_visit_start:
        times = _some(landmarks.after_visit_start, "and")
        return f"{times} into each visit, for those alive and still there."
    if landmarks.first:
        days = landmarks.washout_days
        washout = f", after at least {in_words(days)} of observation" if days else ""
        return f"When {_codes(landmarks.first)} first becomes known{washout}."
    return "At the times of the cohort table." if landmarks.time else "At the end of each visit."


def describe_competing(task: Task, name: str) -> str | None:
    parts = task.parts(name)
    if all(part.until for part in parts):
        counts_death = any(part.event == "death" for part in parts)
        return "leaving alive" if counts_death else "discharge or death"
    return "death" if task.outcome_causes[task.outcome_names.index(name)] > 1 else None


def describe_outcome(task: Task, name: str) -> str:
    outcome = task.all_outcomes[name]
    if outcome.any:
        what = f"The first of {' and '.join(outcome.any)}"
    elif outcome.event == "death":
        what = "Death from any cause"
    elif outcome.event == "next_visit":
        kinds = f" of kind {' or '.join(outcome.visit_kinds)}" if outcome.visit_kinds else ""
        what = f"The start of the next visit{kinds}"
    else:
        what = f"The {'next' if outcome.recurrent else 'first'} occurrence of {_codes(outcome)}"
    competing = describe_competing(task, name)
    until = " before discharge" if outcome.until else ""
    what += f"{' in each stay' if outcome.once_per else ''}{until}"
    if outcome.horizons_days:
        what += f", within {' or '.join(map(in_words, outcome.horizons_days))}"
    return f"{what}, with {competing} competing." if competing else f"{what}."


def describe_task(task: Task) -> str:
    if task.outcome:
        return describe_outcome(task, task.name)
    return " ".join(f"{name}: {describe_outcome(task, name)}" for name in task.outcomes)


def describe_follow_up(source: Source, task: Task, follow_up: "FollowUpRule") -> str:
    rule, last_day = follow_up.rule, follow_up.last_day
    ends = source.follow_up_ends
    open_end = f"on {ends.until}" if ends.until else "with the data"
    sentence = {
        "date": f"Follow-up ends on {ends.at}.",
        "column": f'Follow-up ends at each subject\'s "{ends.at}".',
        "periods": "Follow-up ends with the period that holds the landmark. Periods that touch or "
        f"overlap are one, and open ones end {open_end}.",
        "days_after_landmark": f"Every landmark is followed for {ends.days_after_landmark} days."
        if task.landmarks.kind == "visit_end" or source.visits is None
        else f"Follow-up ends {ends.days_after_landmark} days after the discharge of the current "
        "or latest earlier visit.",
        # The day itself is a patient's cell, so only its month is told.
        "end_of_data": "Follow-up ends with the data, inferred from the last visit or death"
        + (f" ({last_day:%B %Y})." if last_day else "."),
        "last_record": "Follow-up ends at each subject's last record, which overstates risks.",
    }[rule]
    if rule == "days_after_landmark":
        assumed = " For outcomes other than death this is an assumption."
        return sentence + assumed * any(o.event != "death" for o in task.all_outcomes.values())
    if source.deaths_after_follow_up == "count":
        return f"{sentence} A later death extends it and counts."
    return f"{sentence} Later deaths are censored."


def describe_split(splits: SplitSettings, *, shifted_dates: bool = False) -> str:
    """What the figures on `held_out` are a test of."""
    if splits.folds:
        whole = f", which keep each {splits.by} whole" if splits.by else ""
        return (
            f"Cross-validation in {splits.folds} folds{whole}: each subject was held out once, and "
            "scored by a model that was fitted anew without its fold. The figures are pooled over "
            "the folds, but the AUC and concordance compare only landmarks of one fold. The model "
            "that is stored was fitted to all subjects."
        )
    if splits.held_out_from and shifted_dates:
        return (
            f"Internal validation: the landmarks from {splits.held_out_from} on are held out, but "
            "each subject's dates were shifted, so they come from the same period as the others. "
            "A subject may have landmarks on both sides."
        )
    if splits.held_out_from:
        return (
            f"Temporal validation: the landmarks from {splits.held_out_from} on are held out, "
            "and nothing from that date on was learnt from. A subject may have landmarks on "
            "both sides."
        )
    if splits.held_out_where:
        return (
            f"External validation by {' and '.join(splits.held_out_where)}: the chosen site's "
            "landmarks are held out, and none of its subjects was learnt from."
        )
    if splits.by:
        return (
            f"Internal validation, grouped by {splits.by}: whole groups are held out at random, "
            "from the same source and period."
        )
    return (
        "Internal validation: the held-out subjects come from the same source and period, so "
        "the figures may be better than at another site or a later time."
    )
