"""What pretraining learnt, in words and rows for the report, the terminal and Prefect."""

from ehrpipe.durations import in_words
from ehrpipe.facts import GroupSkill, Pretraining
from ehrpipe.report.formatting import counted, decimal
from ehrpipe.results.summary import Summary

MOST_GROUPS = 30
_NAMES = {"[VISIT]": "Kinds of visit", "[DEATH]": "Death"}


def facts_of(summary: Summary) -> Pretraining | None:
    """Of a pretraining, or of the model that this folder trained."""
    if summary.evaluated or summary.command == "predict":
        return None
    return summary.pretraining or (summary.model or {}).get("pretraining")


def groups(facts: Pretraining) -> list[GroupSkill]:
    """The largest first, under names for a reader."""
    largest = sorted(facts.get("groups", ()), key=lambda group: -group["targets"])[:MOST_GROUPS]
    return [{**group, "group": _NAMES.get(group["group"], group["group"])} for group in largest]


def described(facts: Pretraining) -> str:
    what = "masked codes"
    if "targets" in facts:
        what = f"the time to each of {counted(facts['targets'], 'targets')}"
    return (
        f"A {facts['size']} network of {counted(facts['parameters'], 'parameters')} was pretrained "
        f"on {what}, for {counted(len(facts['epochs']), 'epochs')} (device: {facts['device']})."
    )


def skill(facts: Pretraining) -> str:
    if not (judged := facts.get("groups")):
        return "There is no AUC to show for it."
    total = sum(group["targets"] for group in judged)
    auc = sum(group["targets"] * group["auc"] for group in judged) / total
    prior_use = sum(group["targets"] * group["prior_use_auc"] for group in judged) / total
    return (
        f"For a first occurrence within {in_words(facts['horizon_days'])}, its mean AUC on tuning "
        f"over {counted(total, 'targets')} is {decimal(auc)}, against {decimal(prior_use)} for "
        "age, sex and prior use."
    )
