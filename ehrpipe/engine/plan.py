"""Settles a request: its settings, its files and its partitions. Nothing is written yet."""

import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from ehrpipe.config import layers as config_layers
from ehrpipe.config.convert import Keys
from ehrpipe.config.layers import Layer, combine, deciding_layer
from ehrpipe.config.mapping import Source
from ehrpipe.config.settings import Config
from ehrpipe.config.task import BUILT_IN, CodeSet, Task
from ehrpipe.config.yamltext import MAX_BYTES, parse_config
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.request import LabelledRequest, Request, Worklist
from ehrpipe.errors import UsageError
from ehrpipe.locations import shown
from ehrpipe.model.frozen import FrozenModel
from ehrpipe.sources.binding import Binding, bind, bind_whole
from ehrpipe.sources.buckets import enough_partitions
from ehrpipe.sources.cells.code_templates import read_list
from ehrpipe.sources.detect import detect_preset
from ehrpipe.sources.files.compression import LocalBlob, PackedFile
from ehrpipe.sources.files.decoding import line_blocks
from ehrpipe.sources.files.folders import is_parquet, loose_file
from ehrpipe.sources.files.object_stores import read_from_store
from ehrpipe.sources.listing import list_parts
from ehrpipe.sources.parts import Part
from ehrpipe.validation.checks import refuse_unknown_thresholds

Result = TypeVar("Result")

CONFIG_NAME = "ehrpipe.yaml"


@dataclass(frozen=True)
class Plan:
    request: Request
    config: Config
    binding: Binding
    model: FrozenModel | None = None  # that scores this delivery
    worklist: Worklist | None = None

    @property
    def from_date(self) -> datetime | None:
        """The model's risks are held against the outcomes of all landmarks from this time on.

        None where there is no model, or where it only scores and the delivery needs no outcomes.
        """
        if isinstance(self.request, LabelledRequest):
            return self.request.from_date or datetime.min
        return None

    evaluated_from = from_date

    @cached_property
    def partitions(self) -> int:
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
        return [config_layers.file_layer(request.config)]
    if not isinstance(request.data, Path):
        text = read_from_store(request.data, CONFIG_NAME, MAX_BYTES + 1)
        return [Layer(CONFIG_NAME, parse_config(text, CONFIG_NAME), Path())] if text else []
    if (request.data / CONFIG_NAME).is_file():
        return [config_layers.file_layer(request.data / CONFIG_NAME)]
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


def _layers(request: Request, files: Sequence[Part]) -> list[Layer]:
    own, overrides = own_layers(request), config_layers.override_layer(request.overrides)
    stated = {key: value for layer in (*own, overrides) for key, value in layer.tree.items()}
    preset = request.preset or stated.get("preset")
    if not preset and not any(map(maps_subjects, own)):
        preset = detect_preset(files)
        if preset is None and not any("source" in layer.tree for layer in own):
            raise UsageError(
                f"{shown(request.data)}: its tables fit no preset "
                f"({', '.join(config_layers.PRESETS)}). Name one with --preset or `preset:`, "
                "or draft a mapping with `ehrpipe init`."
            )
    base = [config_layers.preset_layer(str(preset))] if preset else []
    chosen = [Layer("--preset", {"preset": preset})] if preset else []
    return [*_with_task([*base, *own], overrides, request.task), *chosen]


def _with_task(own: list[Layer], overrides: Layer, flag: str | None) -> list[Layer]:
    """A task is named or written out. One that is named takes the place of any below it."""
    layers = [config_layers.task_layer("mortality")]
    for layer in (*own, Layer("--task", {"task": flag} if flag else {}, Path()), overrides):
        task = layer.tree.get("task")
        if isinstance(task, str) or (_has_outcome(layer) and layer is not overrides):
            layers = [replace(below, tree=_without_task(below)) for below in layers]
        if isinstance(task, str):
            named = config_layers.task_layer(task, layer.folder or Path())
            layers += [named, replace(layer, tree=_without_task(layer))]
        elif _has_outcome(layer):
            layers += [Layer(layer.origin, {"task": {"name": "custom"}}), layer]
        else:
            layers.append(layer)
    return layers


def _has_outcome(layer: Layer) -> bool:
    return layer.gives(("task", "outcome")) or layer.gives(("task", "outcomes"))


def _without_task(layer: Layer) -> dict[str, Any]:
    return {key: value for key, value in layer.tree.items() if key != "task"}


def _listed_codes(path: Path, place: str) -> list[str]:
    """A table with a `code` column, or one code a line."""
    if not path.is_file():
        raise UsageError(f"{place}: there is no file {path}. Correct the path.")
    bound = bind_whole(loose_file(path), ["code"])
    if "code" not in bound.keys and not is_parquet(bound.name):
        lines = b"".join(line_blocks(loose_file(path))).decode().splitlines()
        if not any(re.search("[,;\t]", line) for line in lines):
            return [line.strip() for line in lines if line.strip()]
    return read_list(bound, ["code"], "a code list")["code"].to_list()


def _with_code_lists(section: Any, keys: Keys, layers: Sequence[Layer]) -> Any:
    if isinstance(section, CodeSet) and section.code_list:
        keys = (*keys, "code_list")
        layer = deciding_layer(layers, keys)
        path = (layer.folder or Path()) / section.code_list
        listed = _listed_codes(path, f"{layer.origin}, {'.'.join(keys)}")
        return replace(section, codes=(*section.codes, *listed), code_list=None)
    if isinstance(section, dict):
        return {key: _with_code_lists(item, (*keys, key), layers) for key, item in section.items()}
    if not is_dataclass(section) or isinstance(section, type):
        return section
    names = [field.name for field in fields(section)]
    return replace(
        section, **{n: _with_code_lists(getattr(section, n), (*keys, n), layers) for n in names}
    )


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
    model: FrozenModel | None = None,
) -> Plan:
    config = combine(layers)
    task = _with_code_lists(config.task, ("task",), layers).within(config.source.follow_up_ends)
    config = replace(config, task=_between_inpatient_stays(task, config.source, layers))
    refuse_unknown_thresholds(config.validation, list(config.source.tables))
    dialects = model.setup.dialects if model else {}
    binding = bind(config.source, files, partial(deciding_layer, layers), dialects)
    return Plan(request, config, binding, model)


def make_plan(request: Request) -> Plan:
    files = list_parts(request.data)
    return plan_from(request, _layers(request, files), files)
