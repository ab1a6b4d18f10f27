"""Settles a request: its settings, its files and its partitions. Nothing is written yet."""

import math
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from ehrpipe.config.layers import (
    PRESETS,
    Layer,
    combine,
    deciding_layer,
    file_layer,
    override_layer,
    preset_layer,
    task_layer,
)
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import Config
from ehrpipe.config.task import BUILT_IN, PRETRAINING, Task
from ehrpipe.config.yamltext import MAX_BYTES, parse_config, read_yaml
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.request import (
    LabelledRequest,
    PredictRequest,
    PretrainRequest,
    Request,
    Worklist,
)
from ehrpipe.errors import UsageError
from ehrpipe.locations import shown
from ehrpipe.model.scoring import Scorer
from ehrpipe.sources.binding import Binding, bind
from ehrpipe.sources.buckets import enough_partitions
from ehrpipe.sources.code_lists import with_code_lists
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.sources.detect import detect_preset
from ehrpipe.sources.files.compression import LocalBlob, PackedFile
from ehrpipe.sources.files.object_stores import read_from_store
from ehrpipe.sources.listing import list_parts
from ehrpipe.sources.parts import Part
from ehrpipe.validation.checks import refuse_unknown_thresholds

Result = TypeVar("Result")

CONFIG_NAME = "ehrpipe.yaml"
DEFAULT_TASK = "mortality"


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


def own_layers(request: Request) -> list[Layer]:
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


def maps_subjects(layer: Layer) -> bool:
    """Then it is a whole mapping, and no adjustment to a preset."""
    file, query, birth = (
        layer.gives(("source", "subjects", k)) for k in ("file", "query", "birth")
    )
    return birth and (file or query)


def listed_parts(request: Request, layers: Sequence[Layer]) -> Sequence[Part]:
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
    if not preset and not any(map(maps_subjects, own)):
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
    _, *layers = _with_task(own_layers(request), override_layer(()), None)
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


def plan_from(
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
    own, overrides = own_layers(request), override_layer(request.overrides)
    files = listed_parts(request, [*own, overrides])
    return plan_from(request, _layers(request, own, overrides, files), files)
