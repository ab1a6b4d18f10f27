"""The plan for a delivery that is given to a trained model, which decides most of the settings."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ehrpipe.config.convert import from_tree
from ehrpipe.config.layers import (
    COHORT_TABLE_KEYS,
    Layer,
    override_layer,
    preset_layer,
    task_layer,
)
from ehrpipe.config.mapping import LIMITS, FollowUp
from ehrpipe.config.settings import Config, OutputSettings, ScoringSettings, SplitSettings
from ehrpipe.config.task import Task
from ehrpipe.engine.plan import (
    Plan,
    listed_parts,
    maps_subjects,
    own_layers,
    plan_from,
)
from ehrpipe.engine.request import (
    LabelledRequest,
    ModelRequest,
    PredictRequest,
)
from ehrpipe.errors import UsageError
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry.withheld_ids import restore
from ehrpipe.sources.binding import Binding
from ehrpipe.sources.one_subject import names_one_subject

# Sections of the config that a trained model fixes, and those that a user may still set for it.
_FROZEN = ("task", "inputs", "vocabulary", "model", "splits")
_ADJUSTABLE = ("validation", "execution", "scoring", "output", "report")
_OF_FOLLOW_UP = ("follow_up_ends", "deaths_after_follow_up")


def _names_cohort_table(overrides: Layer, section: str) -> bool:
    """A new delivery comes with prediction times of its own."""
    if section != "task" or not overrides.gives(("task", "landmarks")):
        return False
    task = overrides.tree["task"]
    keys = task["landmarks"] if isinstance(task["landmarks"], dict) else ["at"]
    return len(task) == 1 and set(keys) <= set(COHORT_TABLE_KEYS)


def _scoring_layers(request: ModelRequest) -> list[Layer]:
    """What the user may still set."""
    overrides = override_layer(request.overrides)
    fixed = [s for s in _FROZEN if s in overrides.tree and not _names_cohort_table(overrides, s)]
    if fixed:
        raise UsageError(f"{fixed[0]}: this is fixed by the model. Train another to change it.")
    own = (replace(layer, tree=_usable(layer, request)) for layer in own_layers(request))
    return [*own, overrides]


def _usable(layer: Layer, request: ModelRequest) -> dict[str, Any]:
    """Of a config that merely lies with the data, the mapping gives way to the model's.

    Until when outcomes are known is a fact of the delivery, though, and not of the model.
    """
    is_named, labelled = bool(request.config), isinstance(request, LabelledRequest)
    sections = list(_ADJUSTABLE)
    if labelled:
        sections.append("evaluation")
    if is_named:
        sections += ["source", "preset"]
    tree = {key: value for key, value in layer.tree.items() if key in sections}
    if is_named and layer.gives(("task", "landmarks", "time")):
        tree["task"] = {"landmarks": layer.tree["task"]["landmarks"]}
    keys = (*LIMITS, *_OF_FOLLOW_UP) if labelled else LIMITS
    own = {key: layer.tree["source"][key] for key in keys if layer.gives(("source", key))}
    if own and not is_named:
        tree["source"] = own
    return tree


def early_settings(request: ModelRequest) -> tuple[OutputSettings, str | None]:
    """Needed before the model is opened: how to take the lock, and the run that is named."""
    layers = _scoring_layers(request)

    def section(name: str) -> dict[str, Any]:
        trees = (layer.tree.get(name) for layer in layers)
        return {k: v for tree in trees if isinstance(tree, dict) for k, v in tree.items()}

    output = from_tree(OutputSettings, section("output"), lambda _: "output")
    return output, from_tree(ScoringSettings, section("scoring"), lambda _: "scoring").model


def _without_outcomes(source: dict[str, Any], task: Task) -> dict[str, Any]:
    """Deaths are read where they are given, so that the dead are not scored, but are not needed."""
    for table in filter(None, (source["subjects"], source["visits"])):
        if table["death"]:
            table["death"]["column"] = [f"{c.removesuffix('?')}?" for c in table["death"]["column"]]
    if task.landmarks.washout_days and source["follow_up_ends"]["periods"]:
        return source  # the periods also say who was observed for long enough
    return source | {"follow_up_ends": {"days_after_landmark": math.ceil(max(task.all_horizons))}}


def _frozen_tree(model: Scorer, *, with_outcomes: bool) -> dict[str, Any]:
    tree = copy.deepcopy(model.settings)
    # A date on which the training data ended says nothing of another delivery.
    ends = tree["source"]["follow_up_ends"]
    ends["until"] = None
    if ends["at"] and FollowUp(ends["at"]).rule == "date":
        ends["at"] = "end_of_data"
    task = from_tree(Task, tree["task"], lambda _: "the model's task")
    source = tree["source"] if with_outcomes else _without_outcomes(tree["source"], task)
    for table in filter(None, (source["subjects"], source["visits"])):
        table["attributes"] = [f"{c.removesuffix('?')}?" for c in table.get("attributes", ())]
    for name, block in source["events"].items():
        block["crosswalk"] = block["crosswalk"] and str(model.crosswalk(name))
    # Thresholds and expectations may name tables and outcomes that scoring does not have.
    validation = tree["validation"] | {
        "thresholds": {
            name: limits
            for name, limits in tree["validation"]["thresholds"].items()
            if name.partition(":")[2] in ("", "subjects", "visits", *source["events"])
        },
        "expectations": [e for e in tree["validation"]["expectations"] if e["table"] != "labels"],
    }
    return tree | {
        "source": source,
        "validation": validation,
        "vocabulary": {"from": str(model.folder)},
    }


def _is_another_mapping(layer: Layer, source: dict[str, Any]) -> bool:
    """It is whole, and no mere change to the model's. Merged, it would need the model's tables."""
    if not (maps_subjects(layer) and layer.gives(("source", "follow_up_ends"))):
        return False
    own, frozen = layer.tree["source"], source["subjects"]
    file = own["subjects"].get("file", [])
    origin = ([file] if isinstance(file, str) else file, own["subjects"].get("query"))
    tables = {"visits", "deaths"} & {name for name, table in source.items() if table}
    blocks = own["events"] if isinstance(own.get("events"), dict) else {}
    has_all = tables <= own.keys() and source["events"].keys() <= blocks.keys()
    return not (has_all and origin == (list(frozen["file"]), frozen.get("query")))


def _forget_mapping(tree: dict[str, Any]) -> list[Layer]:
    """Takes out all that names the training site's tables. Gives layers to put below the rest."""
    kinds = list((tree["source"]["visits"] or {}).get("inpatient_kinds", ()))
    tree |= {"source": {}, "preset": None}
    limits = tree["validation"]["thresholds"]
    tree["validation"]["thresholds"] = {name: v for name, v in limits.items() if ":" not in name}
    task, outcome = tree["task"], tree["task"].get("outcome") or {}
    found = (task["name"], outcome.get("event"), list(outcome.get("visit_kinds", ())))
    if found != ("readmission", "next_visit", kinds) or outcome.get("until"):
        return []
    # The built-in task counts inpatient stays, for which each site has its own words.
    del task["outcome"]
    if list(task["eligibility"]["visit_kinds"]) == kinds:
        task["eligibility"]["visit_kinds"] = []
    return [task_layer("readmission")]


def _with_patients(config: Config) -> Config:
    """A preset's `splits.by` says which subjects are one patient, whom intervals count once."""
    by = preset_layer(config.preset).tree.get("splits", {}).get("by") if config.preset else None
    return (
        replace(config, splits=SplitSettings(by=by)) if by in config.source.attributes else config
    )


def plan_scoring(request: ModelRequest, model: Scorer) -> Plan:
    labelled = isinstance(request, LabelledRequest)
    tree = _frozen_tree(model, with_outcomes=labelled)
    *files, overrides = _scoring_layers(request)
    has_table = tree["task"].get("landmarks", {}).get("time")
    if "task" in overrides.tree and not has_table:
        raise UsageError("task: this is fixed by the model. Train another to change it.")

    preset = request.preset or next((layer.tree.get("preset") for layer in files), None)
    below = []
    if preset and preset != tree["preset"]:
        below = _forget_mapping(tree)
        tree |= {k: v for k, v in preset_layer(str(preset)).tree.items() if k not in _FROZEN}
    elif not preset and any(_is_another_mapping(layer, tree["source"]) for layer in files):
        below = _forget_mapping(tree)
    if has_table and any("task" in layer.tree for layer in files):
        del tree["task"]["landmarks"]  # the config names this site's table of prediction times
    unused = ("preset",) if has_table else ("preset", "task")
    files = [replace(f, tree={k: v for k, v in f.tree.items() if k not in unused}) for f in files]

    restore(tree, [*own_layers(request), overrides])
    layers = [*below, Layer("the model", tree), *files, overrides]
    plan = plan_from(request, layers, listed_parts(request, layers), model)
    if labelled:
        return replace(plan, config=_with_patients(plan.config))
    return _for_one_subject(plan) if _is_for_one_subject(request, plan.binding) else plan


def _is_for_one_subject(request: ModelRequest, binding: Binding) -> bool:
    """By `--subject`, or by frames of one subject. Files of one are taken for a whole delivery."""
    if not isinstance(request, PredictRequest):
        return False
    lacks_time = request.worklist is not None and request.worklist.as_of is None
    if request.subject is not None and lacks_time:
        raise UsageError("--subject: one subject does not show when the data ends. Give --as-of.")
    if request.subject is not None:
        return True
    subjects = binding.tables.get("subjects") if isinstance(request.data, Mapping) else None
    return not lacks_time and subjects is not None and names_one_subject(subjects)


def _for_one_subject(plan: Plan) -> Plan:
    tables = {name: replace(t, is_one_subject=True) for name, t in plan.binding.tables.items()}
    return replace(plan, binding=replace(plan.binding, tables=tables), is_one_subject=True)
