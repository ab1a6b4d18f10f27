"""The plan for a delivery that a frozen model is to score. The model decides most settings."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ehrpipe.config.convert import from_tree
from ehrpipe.config.layers import COHORT_TABLE_KEYS, Layer, override_layer, preset_layer
from ehrpipe.config.settings import OutputSettings, ScoringSettings
from ehrpipe.engine.plan import Plan, own_layers, plan_from
from ehrpipe.engine.request import Request
from ehrpipe.errors import UsageError
from ehrpipe.model.frozen import FrozenModel
from ehrpipe.sources.connectors import list_parts

_FROZEN = ("task", "vocabulary", "model", "splits")
_ADJUSTABLE = ("validation", "execution", "scoring", "output")


def _names_cohort_table(overrides: Layer, section: str) -> bool:
    """A new delivery comes with prediction times of its own."""
    if section != "task" or not overrides.gives(("task", "landmarks")):
        return False
    task = overrides.tree["task"]
    keys = task["landmarks"] if isinstance(task["landmarks"], dict) else ["at"]
    return len(task) == 1 and set(keys) <= set(COHORT_TABLE_KEYS)


def scoring_layers(request: Request) -> list[Layer]:
    """What the user may still set."""
    overrides = override_layer(request.overrides)
    fixed = [s for s in _FROZEN if s in overrides.tree and not _names_cohort_table(overrides, s)]
    for section in (*fixed, *["task"] * bool(request.task)):
        raise UsageError(f"{section}: this is fixed by the model. Train another to change it.")
    # Of a config that merely lies with the data, the mapping gives way to the model's.
    usable = (*_ADJUSTABLE, "source") if request.config else _ADJUSTABLE
    own = [
        replace(layer, tree={key: value for key, value in layer.tree.items() if key in usable})
        for layer in own_layers(request)
    ]
    return [*own, overrides]


def early_settings(layers: Sequence[Layer]) -> tuple[OutputSettings, str | None]:
    """Needed before the model is opened: how to take the lock, and the run that is named."""

    def section(name: str) -> dict[str, Any]:
        trees = (layer.tree.get(name) for layer in layers)
        return {k: v for tree in trees if isinstance(tree, dict) for k, v in tree.items()}

    output = from_tree(OutputSettings, section("output"), lambda _: "output")
    return output, from_tree(ScoringSettings, section("scoring"), lambda _: "scoring").model


def _without_outcomes(source: dict[str, Any], task: dict[str, Any]) -> dict[str, Any]:
    """Deaths are read where they are given, so that the dead are not scored, but are not needed."""
    for table in filter(None, (source["subjects"], source["visits"])):
        table["attributes"] = [f"{c.removesuffix('?')}?" for c in table.get("attributes", ())]
        if table["death"]:
            table["death"]["column"] = [f"{c.removesuffix('?')}?" for c in table["death"]["column"]]
    if task.get("landmarks", {}).get("washout_days") and source["follow_up_ends"]["periods"]:
        return source  # the periods also say who was observed for long enough
    return source | {"follow_up_ends": {"days_after_landmark": max(task["horizons_days"])}}


def _frozen_layer(model: FrozenModel) -> Layer:
    tree = copy.deepcopy(model.setup.settings)
    source = _without_outcomes(tree["source"], tree["task"])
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
    tree |= {"source": source, "validation": validation, "vocabulary": {"from": str(model.folder)}}
    return Layer("the model", tree)


def plan_scoring(request: Request, layers: Sequence[Layer], model: FrozenModel) -> Plan:
    frozen = _frozen_layer(model)
    if request.preset and request.preset != frozen.tree["preset"]:
        mapping = {k: v for k, v in preset_layer(request.preset).tree.items() if k not in _FROZEN}
        frozen = replace(frozen, tree=frozen.tree | mapping)
    has_table = frozen.tree["task"].get("landmarks", {}).get("time")
    if any("task" in layer.tree for layer in layers) and not has_table:
        raise UsageError("task: this is fixed by the model. Train another to change it.")
    return plan_from(request, [frozen, *layers], list_parts(request.data), model)
