"""Settles a request: its settings, its files and its partitions. Nothing is written yet.

`make_plan` serves a delivery that is to be learnt from. `plan_scoring` serves one that is given to
a trained model, which decides most of the settings.
"""

import copy
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from ehrpipe.config.convert import from_tree
from ehrpipe.config.layers import (
    COHORT_TABLE_KEYS,
    PRESETS,
    Layer,
    combine,
    deciding_layer,
    file_layer,
    override_layer,
    preset_layer,
    task_layer,
)
from ehrpipe.config.mapping import LIMITS, FollowUp, Source
from ehrpipe.config.settings import Config, OutputSettings, ScoringSettings, SplitSettings
from ehrpipe.config.task import BUILT_IN, PRETRAINING, Task
from ehrpipe.config.yamltext import MAX_BYTES, parse_config, read_yaml
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.request import (
    LabelledRequest,
    ModelRequest,
    PredictRequest,
    PretrainRequest,
    Request,
    Worklist,
)
from ehrpipe.errors import UsageError
from ehrpipe.locations import shown
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry.withheld_ids import restore
from ehrpipe.sources.binding import Binding, bind
from ehrpipe.sources.buckets import enough_partitions
from ehrpipe.sources.code_lists import with_code_lists
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.sources.detect import detect_preset
from ehrpipe.sources.files.compression import LocalBlob, PackedFile
from ehrpipe.sources.files.object_stores import read_from_store
from ehrpipe.sources.listing import list_parts
from ehrpipe.sources.one_subject import names_one_subject
from ehrpipe.sources.parts import Part
from ehrpipe.validation.checks import refuse_unknown_thresholds

Result = TypeVar("Result")

CONFIG_NAME = "ehrpipe.yaml"
DEFAULT_TASK = "mortality"

# Sections of the config that a trained model fixes, and those that a user may still set for it.
_FROZEN = ("task", "inputs", "vocabulary", "model", "splits")
_ADJUSTABLE = ("validation", "execution", "scoring", "output", "report")
_OF_FOLLOW_UP = ("follow_up_ends", "deaths_after_follow_up")


@dataclass(frozen=True)
class Plan:
    request: Request
    config: Config
    binding: Binding
    model: Scorer | None = None  # that scores this delivery
    worklist: Worklist | None = None
    task_is_named: bool = False  # by the user, in so many words
    is_one_subject: bool = False  # is scored, so nothing can be told of a population

    @property
    def from_date(self) -> datetime | None:
        """The model's risks are held against the outcomes of all landmarks from this time on.

        None where there is no model, or where it only scores and the delivery needs no outcomes.
        """
        if isinstance(self.request, LabelledRequest):
            return self.request.from_date or datetime.min
        return None

    @property
    def has_task(self) -> bool:
        return not isinstance(self.request, PretrainRequest)

    @property
    def scorer(self) -> Scorer:
        """For a plan that `plan_scoring` made."""
        assert self.model
        return self.model

    @property
    def subject(self) -> str | None:
        """Whose rows alone are read."""
        return self.request.subject if isinstance(self.request, PredictRequest) else None

    def extracted(self, folder: Path | None) -> "Plan":
        """With what is no local file copied into `folder`, or else into memory."""
        return replace(self, binding=with_extracts(self.binding, folder, self.subject))

    @cached_property
    def partitions(self) -> int:
        if self.is_one_subject:
            return 1
        files = (bound for table in self.binding.tables.values() for bound in table.files)
        return self.config.execution.partitions or enough_partitions(files)


@dataclass(frozen=True)
class Planned(Generic[Result]):
    """A command whose request was sound. It runs alike in threads and as a Prefect flow."""

    plan: Plan
    run: Callable[[Runner], Result]


def _own_layers(request: Request) -> list[Layer]:
    """The config file, if there is one."""
    if request.config:
        return [file_layer(request.config)]
    if not isinstance(request.data, Path):
        text = read_from_store(request.data, CONFIG_NAME, MAX_BYTES + 1)
        return [Layer(CONFIG_NAME, parse_config(text, CONFIG_NAME), Path())] if text else []
    if (request.data / CONFIG_NAME).is_file():
        return [file_layer(request.data / CONFIG_NAME)]
    if not (request.data.is_file() and zipfile.is_zipfile(request.data)):
        return []
    with zipfile.ZipFile(request.data) as archive:
        names = [name for name in archive.namelist() if name.split("/")[-1] == CONFIG_NAME]
    if not names:
        return []
    with PackedFile(
        CONFIG_NAME, LocalBlob(request.data), (min(names, key=len),), 0
    ).open() as stream:
        tree = parse_config(stream.read(MAX_BYTES + 1), CONFIG_NAME)
    return [Layer(CONFIG_NAME, tree, request.data.parent)]


def _maps_subjects(layer: Layer) -> bool:
    """Then it is a whole mapping, and no adjustment to a preset."""
    file, query, birth = (
        layer.gives(("source", "subjects", k)) for k in ("file", "query", "birth")
    )
    return birth and (file or query)


def _listed_parts(request: Request, layers: Sequence[Layer]) -> Sequence[Part]:
    """A database is asked for its tables before the settings are combined, and may not answer."""
    for layer in reversed(layers):
        try:
            minutes = float(layer.tree["source"]["timeout_minutes"])
        except (KeyError, TypeError, ValueError):
            continue  # if it is stated wrongly, `combine` says so
        if 0 < minutes < math.inf:
            return list_parts(request.data, minutes)
    return list_parts(request.data)


def _layers(
    request: Request, own: list[Layer], overrides: Layer, files: Sequence[Part]
) -> list[Layer]:
    stated = {key: value for layer in (*own, overrides) for key, value in layer.tree.items()}
    preset = request.preset or stated.get("preset")
    if not preset and not any(map(_maps_subjects, own)):
        preset = detect_preset(files)
        if preset is None and not any("source" in layer.tree for layer in own):
            raise UsageError(
                f"{shown(request.data)}: its tables fit no preset "
                f"({', '.join(PRESETS)}). Name one with --preset or `preset:`, "
                "or draft a mapping with `ehrpipe init`."
            )
    base = [preset_layer(str(preset))] if preset else []
    chosen = [Layer("--preset", {"preset": preset})] if preset else []
    return [*_with_task([*base, *own], overrides, request.task), *chosen]


def _with_task(own: list[Layer], overrides: Layer, flag: str | None) -> list[Layer]:
    """A task is named or written out. One that is named takes the place of any below it."""
    layers = [task_layer(DEFAULT_TASK)]
    for layer in (*own, Layer("--task", {"task": flag} if flag else {}, Path()), overrides):
        task = layer.tree.get("task")
        if isinstance(task, str) or (_has_outcome(layer) and layer is not overrides):
            layers = [replace(below, tree=_without_task(below)) for below in layers]
        if isinstance(task, str):
            named = task_layer(task, layer.folder or Path())
            layers.append(named)
            if named.folder and "name" not in read_yaml(named.folder / named.origin):
                layers.append(Layer(named.origin, {"task": {"name": Path(task).stem}}))
            layers.append(replace(layer, tree=_without_task(layer)))
        elif _has_outcome(layer) and not _names_task(layers):
            layers += [Layer(layer.origin, {"task": {"name": "custom"}}), layer]
        else:
            layers.append(layer)
    return layers


def _names_task(layers: Sequence[Layer]) -> bool:
    """Whether the user wrote the name. One that is implied comes in a layer with no folder."""
    layer = deciding_layer(layers, ("task", "name"))
    return layer.gives(("task", "name")) and layer.folder is not None


def configured_task(request: Request) -> str | None:
    """The name of the task that the config states, if it states one."""
    _, *layers = _with_task(_own_layers(request), override_layer(()), None)
    naming = [layer for layer in layers if layer.gives(("task", "name"))]
    return str(naming[-1].tree["task"]["name"]) if naming else None


def _has_outcome(layer: Layer) -> bool:
    return layer.gives(("task", "outcome")) or layer.gives(("task", "outcomes"))


def _without_task(layer: Layer) -> dict[str, Any]:
    return {key: value for key, value in layer.tree.items() if key != "task"}


def _between_inpatient_stays(task: Task, source: Source, layers: Sequence[Layer]) -> Task:
    """Where a source lists every kind of visit, the built-in readmission counts inpatient ones."""
    kinds = source.visits.inpatient_kinds if source.visits else ()
    is_built_in = (
        deciding_layer(layers, ("task", "outcome")).tree.get("task") is BUILT_IN["readmission"]
    )
    if not (kinds and is_built_in and task.outcome):
        return task
    eligibility = replace(task.eligibility, visit_kinds=task.eligibility.visit_kinds or kinds)
    return replace(task, outcome=replace(task.outcome, visit_kinds=kinds), eligibility=eligibility)


def _plan_from(
    request: Request,
    layers: Sequence[Layer],
    files: Sequence[Part],
    model: Scorer | None = None,
) -> Plan:
    config = combine(layers)
    task = with_code_lists(config.task, config.source, layers).within(config.source.follow_up_ends)
    config = replace(config, task=_between_inpatient_stays(task, config.source, layers))
    refuse_unknown_thresholds(config.validation, list(config.source.tables))
    if isinstance(request, PretrainRequest):
        config = config.for_pretraining()
    elif config.task.name.casefold() == PRETRAINING and not model:
        raise UsageError(f'task.name: "{PRETRAINING}" is for `ehrpipe pretrain`. Choose another.')
    dialects = model.dialects if model else {}
    binding = bind(config.source, files, partial(deciding_layer, layers), dialects)
    return Plan(request, config, binding, model, task_is_named=_names_task(layers))


def make_plan(request: Request) -> Plan:
    own, overrides = _own_layers(request), override_layer(request.overrides)
    files = _listed_parts(request, [*own, overrides])
    return _plan_from(request, _layers(request, own, overrides, files), files)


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
    own = (replace(layer, tree=_usable(layer, request)) for layer in _own_layers(request))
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
    if not (_maps_subjects(layer) and layer.gives(("source", "follow_up_ends"))):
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

    restore(tree, [*_own_layers(request), overrides])
    layers = [*below, Layer("the model", tree), *files, overrides]
    plan = _plan_from(request, layers, _listed_parts(request, layers), model)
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
