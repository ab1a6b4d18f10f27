"""Sentences that the terminal, the report and Prefect's records share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ehrpipe.config.mapping import Source
from ehrpipe.config.task import Task

if TYPE_CHECKING:
    from ehrpipe.cohort.labels import FollowUpRule


def describe_checks(checks: Iterable[dict[str, Any]]) -> list[str]:
    lines = []
    for check in checks:
        counts = f"{check['failed']:,} of {check['total']:,} {check['unit']}"
        if check["status"] == "error":
            counts = "could not be checked"
        detail = f" ({check['detail'].removesuffix('.')})" if check["detail"] else ""
        lines.append(f"{check['name']}: {counts}{detail}. {check['remedy']}")
    return lines


def describe_task(task: Task) -> str:
    outcome = task.outcome
    if outcome.event == "death":
        return "Death from any cause."
    if outcome.event == "next_visit":
        kinds = f" of kind {' or '.join(outcome.visit_kinds)}" if outcome.visit_kinds else ""
        return f"The start of the next visit{kinds}, with death competing."
    listed = [*outcome.codes, *(f"{prefix}*" for prefix in outcome.prefixes)]
    more = f" or {len(listed) - 5:,} more" if len(listed) > 5 else ""
    return f"The first occurrence of {', '.join(listed[:5])}{more}, with death competing."


def describe_follow_up(source: Source, task: Task, follow_up: "FollowUpRule") -> str:
    rule, last_day = follow_up.rule, follow_up.last_day
    ends = source.follow_up_ends
    sentence = {
        "date": f"Follow-up ends on {ends.at}.",
        "column": f'Follow-up ends at each subject\'s "{ends.at}".',
        "periods": "Follow-up ends with the period that holds the landmark.",
        "days_after_landmark": f"Every landmark is followed for {ends.days_after_landmark} days.",
        # The day itself is a patient's cell, so only its month is told.
        "end_of_data": "Follow-up ends with the data, inferred from the last visit or death"
        + (f" ({last_day:%B %Y})." if last_day else "."),
        "last_record": "Follow-up ends at each subject's last record, which overstates risks.",
    }[rule]
    if rule == "days_after_landmark":
        assumed = " For outcomes other than death this is an assumption."
        return sentence + assumed * (task.causes > 1)
    if source.deaths_after_follow_up == "count":
        return f"{sentence} A later death extends it and counts."
    return f"{sentence} Later deaths are censored."
