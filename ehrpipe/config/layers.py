"""Settings come in layers: a preset, the config file, the task, then each --set."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import Keys, from_tree, suggestion
from ehrpipe.config.settings import Config
from ehrpipe.config.task import BUILT_IN
from ehrpipe.config.yamltext import parse_preset, parse_yaml, read_yaml
from ehrpipe.errors import UsageError
from ehrpipe.tensors.windows import MAX_LENGTH

_PRESET_FOLDER = Path(__file__).parent / "presets"
PRESETS = tuple(sorted(path.stem for path in _PRESET_FOLDER.glob("*.yaml")))

# Each of these is one choice among several forms, so a later layer replaces it whole.
_REPLACED = frozenset({"follow_up_ends", "birth", "death", "start", "end", "time", "outcome"})
COHORT_TABLE_KEYS = ("file", "query", "time", "subject_id", "where")
# A later layer that gives one of these keys removes its alternatives from the layers below.
_DISPLACES = {
    "file": ("query", "every", "after_visit_start", "first", "washout_days", "at"),
    "query": ("file", "every", "after_visit_start", "first", "washout_days", "at"),
    "every": (*COHORT_TABLE_KEYS, "after_visit_start", "first", "washout_days", "at"),
    "after_visit_start": (*COHORT_TABLE_KEYS, "every", "first", "washout_days", "at"),
    "first": (*COHORT_TABLE_KEYS, "every", "after_visit_start", "at"),
    "outcome": ("outcomes",),
    "outcomes": ("outcome",),
    "held_out_from": ("held_out_where",),
    "held_out_where": ("held_out_from",),
}
# The keys under these are the user's own names, so the two rules above do not apply to them.
_TESTS = ("where", "died", "in_progress", "ended", "known_at_discharge", "not_input")
_HOLD_NAMES = frozenset({"events", "outcomes", "held_out_where", "value_ranges", *_TESTS})


@dataclass(frozen=True)
class Layer:
    origin: str
    tree: dict[str, Any]
    folder: Path | None = None  # what its relative paths start from; None if not the user's own

    def depth(self, keys: Keys) -> int:
        """How many of these nested keys the layer has."""
        tree: Any = self.tree
        for count, key in enumerate(keys):
            if not isinstance(tree, dict) or key not in tree:
                return count
            tree = tree[key]
        return len(keys)

    def gives(self, keys: Keys) -> bool:
        return self.depth(keys) == len(keys)


def preset_text(name: str) -> str:
    if name not in PRESETS:
        remedy = suggestion(name, PRESETS) or f"The presets are: {', '.join(PRESETS)}."
        raise UsageError(f'There is no preset "{name}". {remedy}')
    return (_PRESET_FOLDER / f"{name}.yaml").read_text(encoding="utf-8")


def preset_layer(name: str) -> Layer:
    return Layer(f"preset {name}", parse_preset(preset_text(name)) | {"preset": name})


def file_layer(path: Path) -> Layer:
    return Layer(path.name, read_yaml(path), path.parent)


def task_layer(task: str, folder: Path = Path()) -> Layer:
    if task in BUILT_IN:
        return Layer(f"task {task}", {"task": BUILT_IN[task]})
    path = folder / task
    if not path.is_file():
        remedy = suggestion(task, BUILT_IN) or "Give mortality, readmission or a task file's path."
        raise UsageError(f'There is no task "{task}". {remedy}')
    return Layer(path.name, {"task": {"name": path.stem} | read_yaml(path)}, path.parent)


def override_layer(assignments: Sequence[str]) -> Layer:
    tree: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise UsageError(f"--set {assignment}: write key=value, as in training.epochs=3.")
        # Only lists, mappings and quotes are YAML here: %d/%m/%Y and a#b are plain text.
        is_yaml = text.startswith(("[", "{", "'", '"')) or text in ("", "null")
        is_yaml &= not (key.endswith(".code") and text.startswith("{"))
        value = parse_yaml(text, f"--set {key}") if is_yaml else text
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        tree = _merge(tree, value, frozenset())
    return Layer("--set", tree, Path())


def _merge(below: Any, above: Any, replaced: frozenset[str], *, names: bool = False) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if names:
        return below | {key: _merge(below.get(key), above[key], replaced) for key in above}
    displaced = {key for given in above if above[given] for key in _DISPLACES.get(given, ())}
    below = {key: value for key, value in below.items() if key not in displaced}
    return below | {
        key: _merge(
            None if key in replaced else below.get(key), value, replaced, names=key in _HOLD_NAMES
        )
        for key, value in above.items()
    }


def deciding_layer(layers: Sequence[Layer], keys: Keys) -> Layer:
    """The last of the layers that say most about these keys."""
    return max(reversed(layers), key=lambda layer: layer.depth(keys))


def _anchored(layer: Layer) -> dict[str, Any]:
    """Paths to other output folders start where they were written, and outlive the command."""
    tree = layer.tree
    for section, key in (("vocabulary", "from"), ("training", "pretrained_from")):
        if layer.folder and layer.gives((section, key)) and isinstance(tree[section][key], str):
            path = str((layer.folder / tree[section][key]).resolve())
            tree = tree | {section: tree[section] | {key: path}}
    return tree


def combine(layers: Sequence[Layer]) -> Config:
    tree: dict[str, Any] = {}
    for layer in layers:
        tree = _merge(tree, _anchored(layer), _REPLACED)
    config = from_tree(Config, tree, lambda keys: deciding_layer(layers, keys).origin)
    layer = deciding_layer(layers, ("model", "max_length"))
    if layer.folder and config.model.max_length > MAX_LENGTH:
        raise UsageError(
            f"{layer.origin}, model.max_length: is {config.model.max_length:,}. The limit is "
            f"{MAX_LENGTH:,}. A record that is longer is read in several windows."
        )
    return config
