"""The model card: what was trained, on what, and what it must not be taken for."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from ehrpipe.facts import Fit, ModelFacts, Privacy, Recalibration, TaskInWords
from ehrpipe.model.families import FAMILIES
from ehrpipe.report import findings, performance
from ehrpipe.report.formatting import count, counted, days, decimal, estimate, listed, task_horizons
from ehrpipe.report.markdown import markdown_text, metrics_table, paragraphs
from ehrpipe.report.small_counts import without_small_counts
from ehrpipe.results.summary import Summary
from ehrpipe.tensors.vocabulary import MIN_SUBJECTS

_ENCODERS = {
    "steps": "Tokens are summed into steps, and a step sees the earlier ones in real time.",
    "visit_causal": "A token sees its own visit and earlier ones.",
    "full": "Tokens see each other freely, in samples cut at the landmark.",
    "hierarchical": "Codes are encoded within their visit, and a visit sees only earlier ones.",
}
_FEATURES = (
    *("age", "sex", "the times, kinds and lengths of visits", "traits"),
    "the history and values of codes",
)
_STANDING_LIMITS = (
    "Performance is unknown for any hospital, coding practice or time but those held out.",
    "Codes record care and billing as well as health, so the model learns any inequity in those. "
    "It may do worse in groups that were not examined.",
    "A risk is an association. It does not say what a change in care would do.",
    "Risks and metrics assume that the end of follow-up is unrelated to the outcome.",
)
_RECALIBRATED = "## Recalibration at another site"
_PARTS = {
    "codes": "codes",
    "traits": "traits",
    "visit_kinds": "kinds of visit",
    "bins": "sets of bin edges",
    "scales": "value scales",
}


def _data(summary: Summary, model: ModelFacts) -> str:
    cohort = summary.cohort
    if not cohort or summary.evaluated:
        return f"See the report of run {model['run']}, which trained the model."
    train, tuning, held_out = (cohort[split] for split in ("train", "tuning", "held_out"))
    learnt = counted(train["landmarks"], "landmarks")
    outcomes = counted(train["outcomes"], "outcomes")
    if "stays" in train:
        learnt += f" in {counted(train['stays'], 'stays')}"
        outcomes = counted(train["episodes"], "episodes")
    judged = f"on the held-out landmarks of {counted(held_out['subjects'], 'subjects')}"
    if summary.folds:
        judged = f"by the models of {summary.folds} folds"
    return (
        f"Trained on {learnt} of {counted(train['subjects'], 'subjects')}, with {outcomes}. "
        f"Tuned on {counted(tuning['subjects'], 'other subjects')}, and evaluated {judged}. "
        f"The vocabulary has {count(summary.vocabulary)} entries. "
        f"Tables read: {listed(list(summary.ledger))}."
    )


def _read(inputs: Iterable[str], task: TaskInWords) -> str:
    return listed([name for name in inputs if name not in task.get("excluded", ())])


def _architecture(model: ModelFacts, task: TaskInWords) -> str:
    settings = model["settings"]
    optional = {
        "sex": settings["sex_embedding"],
        "the time between visits": settings["gap_embedding"],
        **dict.fromkeys(("exact values", "stays", "traits"), settings["whole_record"]),
    }
    pooling = "" if settings["attention"] == "steps" else f", {settings['pooling']} pooling"
    inputs = ["codes", "age", "the order of visits", *filter(optional.get, optional)]
    return (
        f"Size {settings['size']}, with {count(model['parameters'])} parameters{pooling} "
        "and a hazard for each time bin. "
        f"{_ENCODERS[settings['attention']]} The network reads {_read(inputs, task)}."
    )


def _training(model: ModelFacts) -> str:
    survival = sum(epoch["phase"] == "survival" for epoch in model["epochs"])
    before = len(model["epochs"]) - survival
    pretraining = f", after {before} of masked-code pretraining" if before else ""
    text = (
        f"{counted(survival, 'epochs')} in run {model['run']} (device: {model['device']})"
        f"{pretraining}. The weights are those of epoch {model['best_epoch']}."
    )
    if model.get("pretrained") and not model["best_epoch"]:
        why = ", since training did no better on tuning" if survival else ""
        text = f"Its risks are read from the pretrained heads and scaled on tuning{why}."
    text = f"{model.get('pretraining_note', '')} {text}".lstrip()
    if model["from_another_model"]:
        text += " The encoder started from that of another model."
    if model["frozen_encoder"]:
        text += " The pretrained weights of the encoder were left unchanged."
    return text


def _family(name: str, fit: Fit, task: TaskInWords) -> str:
    text = f"{FAMILIES[name].method}, on {_read(_FEATURES, task)}."
    if fit["folds"] > 1:
        text += f" It is the mean of {fit['folds']} fits, cross-validated over train and tuning."
    if fit["landmarks"] < fit["available"]:
        text += f" It learnt from a sample of {counted(fit['landmarks'], 'landmarks')}."
    return text


def _recalibration(found: Recalibration) -> str:
    outcomes = found["by_outcome"]
    if len(outcomes) == 1:
        outcomes = {"the outcome": next(iter(outcomes.values()))}
    offsets = [
        f"{decimal(offset, signed=True)} for {cause}"
        for name, by_cause in outcomes.items()
        for offset, cause in zip(by_cause, (name, f"what competes with {name}"), strict=False)
        if offset
    ]
    return f"{found['note']} Logit offset: {listed(offsets)}." if offsets else found["note"]


def site_rates(model: ModelFacts) -> Iterator[str]:
    """What `recalibrate` did and gained. Each subject was judged by factors fitted to others."""
    by_outcome = model.get("site_rates", {})
    for name, horizons in by_outcome.items():
        of = f" ({name})" if len(by_outcome) > 1 else ""
        if not horizons:
            yield f"The risks of {name} are unchanged, as it had too few events."
        for found in horizons:
            factor = decimal(found["factor"], 2)
            line = f"At {days([found['days']])}{of}, the hazard is multiplied by {factor}"
            if found["fitted_at_days"] != found["days"]:
                line += f", as at {days([found['fitted_at_days']])}, for want of events"
            if found["brier_difference"]:
                line += (
                    ". On subjects that it was not fitted on, observed / expected goes from "
                    f"{estimate(found['observed_expected_before'], 2)} to "
                    f"{estimate(found['observed_expected_after'], 2)}, and the Brier score changes "
                    f"by {estimate(found['brier_difference'], 4, signed=True)}"
                )
            yield f"{line}."


def entries(summary: Summary) -> dict[str, str]:
    model, task = summary.model or {}, summary.task
    weights = [f"{FAMILIES[name].title} {weight:.0%}" for name, weight in model["weights"].items()]
    found = {
        "Data": _data(summary, model),
        "Task": f"{task['outcome']} The risk is given within {task_horizons(task)} of a landmark.",
        "Landmarks": task["landmarks"],
        "Censoring rule": summary.follow_up or f"See the report of run {model['run']}.",
        "In use": model["reason"],
        "Weights of the members": f"{listed(weights)}.",
    }
    if "behrt" in model["members"]:
        found |= {"BEHRT": _architecture(model, task), "BEHRT's training": _training(model)}
    for name, fit in model["fitted"].items():
        found[FAMILIES[name].title.capitalize()] = _family(name, fit, task)
    if hidden := listed(task.get("excluded", ())):
        found["Hidden from the model"] = f"{hidden}, also from the baselines."
    found["Recalibration"] = _recalibration(model["recalibration"])
    if "site_rates" in model:
        found["Another site's rates"] = " ".join(site_rates(model))
    return found


def limits(summary: Summary) -> Iterator[str]:
    """Those that this run found come before those of every run."""
    horizons = performance.horizons(summary)
    for finding in findings.actions(summary).misleading:
        yield f"The check “{finding.title}” did not hold on this data."
    if unscored := [horizon["title"] for horizon in horizons if horizon["note"]]:
        yield f"Performance at {listed(unscored)} could not be measured."
    for horizon in horizons:
        if error := performance.calibration_error(horizon):
            yield (
                f"Risks at {horizon['title']} are {error} on average: "
                f"observed / expected is {estimate(horizon['observed_expected'], 2)}."
            )
    if doubt := performance.contamination(summary):
        yield doubt
    yield from performance.left_out(summary)
    model = summary.model or {}
    settings = model["settings"]
    if model["epochs"] and not settings["whole_record"]:
        yield f"BEHRT sees at most {settings['max_length']:,} tokens, so it can miss older visits."
    yield from _STANDING_LIMITS


# The card in a model's zip. It leaves the hospital, so it gives no small count.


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


def _data_in_zip(summary: Summary) -> str:
    """No total and no count of outcomes is given, so nothing hidden follows by subtraction."""
    train, tuning, held_out = (
        _hidden_if_small((summary.cohort or {})[split]["subjects"])
        for split in ("train", "tuning", "held_out")
    )
    if summary.folds:
        return f"Subjects: {train} to train and {tuning} to tune."
    return f"Subjects: {train} to train, {tuning} to tune and {held_out} held out."


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(line)}" for line in lines)


def _performance(summary: Summary) -> list[str]:
    """A note would tell how few events there were, so the card says only that they were few."""
    scored = [
        horizon
        for horizon in performance.horizons(summary)
        if not horizon["note"] and horizon.get("episodes", horizon["events"]) >= MIN_SUBJECTS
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
    shown = entries(rounded) | {"Data": _data_in_zip(summary)}
    nothing_rare = (
        f"No code, text, unit, bin edge or scale in it rests on fewer than {MIN_SUBJECTS} subjects."
    )
    reassurance = [] if describe_rare(privacy["rare"]) else [nothing_rare]
    return paragraphs(
        f"# Model card: {markdown_text(summary.task['name'])}",
        "This model is for research. It is not validated for care, and must not guide a decision "
        f"about a patient. It was trained with ehrpipe {summary.ehrpipe}.",
        "## The model",
        _bullets(f"{name}: {text}" for name, text in shown.items()),
        "## Inputs",
        _bullets(_inputs(settings)),
        "## Performance",
        *_performance(summary),
        "## Limits",
        _bullets(limits(rounded)),
        "## Privacy",
        "The zip holds no row and no ID of any patient. Like any model's weights, these were "
        "learnt from patients, and carry no formal guarantee of privacy.",
        _bullets([*reassurance, *privacy_warnings(privacy)]),
    )


def with_site_rates(text: str, model: ModelFacts) -> str:
    """The card, with the latest recalibration in the place of any earlier one."""
    if "site_rates" not in model:
        return text
    return paragraphs(
        text.partition(f"\n{_RECALIBRATED}\n")[0].rstrip(),
        _RECALIBRATED,
        "The risks now have another site's rates. The figures above are from before that.",
        _bullets(site_rates(model)),
    )
