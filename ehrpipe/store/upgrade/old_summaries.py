"""The summaries of formats 1 and 2, as today's."""

import re
from typing import Any

Json = dict[str, Any]

_ONLY_VALIDATION = "The held-out subjects come from the same source and period as the others."
_BOOSTED_AS_BASELINE = "gradient boosting on code counts"
_PATH_SHARE = 0.5  # of BEHRT's logits in format 2, which came from a linear path beside it
_WITH_PATH = "These figures are of the network together with its linear path."
# Notes held counts, which a report could not hide.
_COUNTS_IN_NOTES = {
    r"\b\d+ of the subjects(.*), and (\d+) are needed": r"fewer than \2 subjects\1",
    r"a sample of [\d,]+ landmarks": "a sample of the landmarks",
    r"on [\d,]+ train landmarks": "on train landmarks",
}


def _without_counts(part: Json) -> Json:
    note = part["note"]
    for pattern, replacement in _COUNTS_IN_NOTES.items():
        note = note and re.sub(pattern, replacement, note)
    return part | {"note": note}


def _horizon(horizon: Json, behrt_note: str | None) -> Json:
    """In format 1 the trees were no member, so there they remain a baseline."""
    members = [
        member | {"note": member["note"] or behrt_note} if member["name"] == "behrt" else member
        for member in horizon.get("members", [])
    ]
    lacking = ("observed_expected", "brier_difference")
    baselines = [
        dict.fromkeys(lacking) | baseline
        for baseline in horizon["baselines"]
        if not (members and baseline["name"] == _BOOSTED_AS_BASELINE)
    ]
    horizon = _without_counts(horizon) | {"members": members, "baselines": baselines}
    for key in horizon.keys() & {"groups", "periods", "members", "baselines"}:
        horizon[key] = list(map(_without_counts, horizon[key]))
    if "scores" in horizon:
        horizon["scores"] = [{"placeholders": []} | _without_counts(s) for s in horizon["scores"]]
        subgroups = horizon["subgroups"].items()
        horizon["subgroups"] = {name: list(map(_without_counts, own)) for name, own in subgroups}
    return horizon


def _metrics(metrics: Json, task: str, behrt_note: str | None) -> Json:
    """Format 1 has one outcome, and its metrics stand at the top."""
    only = {task: {key: metrics[key] for key in ("landmarks", "subjects", "horizons")}}
    outcomes = {
        name: found
        | {"horizons": {days: _horizon(h, behrt_note) for days, h in found["horizons"].items()}}
        for name, found in metrics.get("outcomes", only).items()
    }
    new = metrics.get("new_subjects")
    return {
        **metrics,
        "horizons": next(iter(outcomes.values()))["horizons"],
        "outcomes": outcomes,
        **({"new_subjects": _metrics(new, task, behrt_note)} if new else {}),
    }


def member_weights(blend: Json, paths: list[str]) -> dict[str, float]:
    """The members in use weighed the same. `paths` share the weight of BEHRT's linear path."""
    in_use = blend["in_use"]
    weights = {name: 1 / len(in_use) if name in in_use else 0.0 for name in blend["members"]}
    moved = weights["behrt"] * _PATH_SHARE if paths else 0
    for name in paths:
        weights["behrt"] -= moved / len(paths)
        weights[name] = weights.get(name, 0) + moved / len(paths)
    return weights


def _has_linear_path(about: Json) -> bool:
    return "behrt" in about["members"] and bool(about["settings"]["whole_record"])


def upgraded_about(about: Json) -> Json:
    """What a summary or a zip says of a model. Its linear path counts as the linear model."""
    if "weights" in about:
        return about
    alone = {"members": ["behrt"], "in_use": ["behrt"], "reason": "The model in use is BEHRT."}
    about = alone | {"fitted": {}} | about
    about["settings"] = {"whole_record": False} | about["settings"]
    found = about["recalibration"]
    by_outcome = found.get("by_outcome") or {"the outcome": found["offsets"] or [0.0]}
    return about | {
        "weights": member_weights(about, ["linear"] if _has_linear_path(about) else []),
        "recalibration": {"by_outcome": by_outcome, "note": found["note"]},
    }


def _format_1(summary: Json) -> Json:
    """It had one kind of task and of validation, and a run passed only if its data did."""
    task = summary["task"]
    kind = {"outcomes": [task["name"]], "landmarks": "At the end of each visit."}
    lacking: Json = {"verdict": "passed" if summary["status"] == "passed" else None}
    if incidence := summary.get("incidence"):
        outcome = {
            "name": task["name"],
            "description": task["outcome"],
            "competing": "death" if "competing" in incidence else None,
            "attrition": [],
            "cohort": summary["cohort"],
            "incidence": incidence,
        }
        lacking |= {"by_outcome": [outcome], "validation": _ONLY_VALIDATION}
    return lacking | summary | {"task": kind | {"at_visit_ends": True} | task}


def upgraded_summary(summary: Json) -> Json:
    """It keeps its `format_version`. Upgrading it again changes nothing."""
    if summary["format_version"] >= 3:
        return summary
    if summary["format_version"] == 1:
        summary = _format_1(summary)
    summary = {key: part for key, part in summary.items() if key != "incidence"}
    model = summary["model"] = summary["model"] and upgraded_about(summary["model"])
    if summary["metrics"]:
        note = _WITH_PATH if model and _has_linear_path(model) else None
        summary["metrics"] = _metrics(summary["metrics"], summary["task"]["name"], note)
    return summary
