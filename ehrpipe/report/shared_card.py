"""The model card in a model's zip. It leaves the hospital, so it gives no small count."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ehrpipe.facts import ModelFacts, Privacy
from ehrpipe.report import card, performance
from ehrpipe.report.formatting import count, listed
from ehrpipe.report.markdown import markdown_text, metrics_table
from ehrpipe.report.small_counts import without_small_counts
from ehrpipe.results.summary import Summary
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS

_RECALIBRATED = "## Recalibration at another site"
_PARTS = {
    "codes": "codes",
    "traits": "traits",
    "visit_kinds": "kinds of visit",
    "bins": "sets of bin edges",
    "scales": "value scales",
}


def describe_rare(rare: dict[str, int] | None) -> str | None:
    few = f"fewer than {MIN_SUBJECTS} subjects, and could single someone out"
    if rare is None:
        return (
            "This model's vocabulary does not count subjects, so ehrpipe cannot tell whether a "
            f"code or bin edge rests on {few}."
        )
    counts = ", ".join(f"{_PARTS[part]}: {n:,}" for part, n in rare.items() if n)
    return f"Some parts of the model rest on {few} ({counts})." if counts else None


def privacy_warnings(privacy: Privacy) -> list[str]:
    withheld = (
        f"{key} lists patients, and was left out. Whoever scores with the zip must give their own."
        for key in privacy["withheld"]
    )
    return [*filter(None, [describe_rare(privacy["rare"])]), *withheld]


def _hidden_if_small(number: int) -> str:
    return count(number) if number >= MIN_SUBJECTS else f"fewer than {MIN_SUBJECTS}"


def _data(summary: Summary) -> str:
    """No total and no count of outcomes is given, so nothing hidden follows by subtraction."""
    train, tuning, held_out = (
        _hidden_if_small((summary.cohort or {})[split]["subjects"])
        for split in ("train", "tuning", "held_out")
    )
    return f"Subjects: {train} to train, {tuning} to tune and {held_out} held out."


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _performance(summary: Summary) -> list[str]:
    """A note would tell how few events there were, so the card says only that they were few."""
    scored = [
        horizon
        for horizon in performance.horizons(summary)
        if not horizon["note"] and horizon["events"] >= MIN_SUBJECTS
    ]
    if not scored:
        return ["The held-out subjects had too few outcomes to measure it."]
    validation = markdown_text(summary.validation or "")
    return [validation, metrics_table(scored, with_counts=False)]


def _inputs(settings: Mapping[str, Any]) -> list[str]:
    blocks = settings["source"]["events"].items()
    lines = [
        f"It was trained on a {settings['preset'] or 'custom'} mapping, which is in frozen.json. "
        "Another site's mapping must spell its codes alike."
    ]
    for name, block in sorted(blocks, key=lambda item: not item[1].get("input", True)):
        role = "" if block.get("input", True) else " is no input, and serves the task alone"
        lines.append(f"{name}{role}: {listed(block['code'], 'or')}")
    return lines


def training_card(summary: Summary, settings: Mapping[str, Any], privacy: Privacy) -> str:
    """`summary` is that of the run that trained the model."""
    rounded = without_small_counts(replace(summary, min_count=MIN_SUBJECTS))
    entries = card.entries(rounded) | {"Data": _data(summary)}
    nothing_rare = (
        f"No code, text, unit, bin edge or scale in it rests on fewer than {MIN_SUBJECTS} subjects."
    )
    findings = [] if describe_rare(privacy["rare"]) else [nothing_rare]
    parts = [
        f"# Model card: {markdown_text(summary.task['name'])}",
        "This model is for research. It is not validated for care, and must not guide a decision "
        f"about a patient. It was trained with ehrpipe {summary.ehrpipe}.",
        "## The model",
        _bullets(f"{name}: {text}" for name, text in entries.items()),
        "## Inputs",
        _bullets(_inputs(settings)),
        "## Performance",
        *_performance(summary),
        "## Limits",
        _bullets(card.limits(rounded)),
        "## Privacy",
        "The zip holds no row and no ID of any patient. Like any model's weights, these were "
        "learnt from patients, and carry no formal guarantee of privacy.",
        _bullets([*findings, *privacy_warnings(privacy)]),
    ]
    return "\n\n".join(parts) + "\n"


def with_site_rates(text: str, model: ModelFacts) -> str:
    """The card, with the latest recalibration in the place of any earlier one."""
    if "site_rates" not in model:
        return text
    parts = [
        text.partition(f"\n{_RECALIBRATED}\n")[0].rstrip(),
        _RECALIBRATED,
        "The risks now have another site's rates. The figures above are from before that.",
        _bullets(card.site_rates(model)),
    ]
    return "\n\n".join(parts) + "\n"
