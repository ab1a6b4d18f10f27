"""YAML whose scalars stay text, so that `0010`, `250.00` and `NO` arrive as they were written."""

from pathlib import Path
from typing import Any

import yaml

from ehrpipe.errors import UsageError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with aliases expanded


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Check the path.") from None
    return parse_config(raw, path.name)


def parse_config(raw: bytes, name: str) -> dict[str, Any]:
    if len(raw) > MAX_BYTES:
        raise UsageError(
            f"{name}: larger than the limit of {MAX_BYTES:,} bytes. "
            "Move long lists of codes into a `code_list` file."
        )
    tree = parse_yaml(raw, name)
    if tree is None:
        return {}
    if not isinstance(tree, dict):
        raise UsageError(f"{name}: expected `key: value` lines at the top level.")
    return tree


def parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        _refuse_deep_nesting(text, origin)
        node = yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{origin}, line {line}: not valid YAML ({error.problem}). "
            "Check the indentation, and quote text that holds { } : or #."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{origin}: not readable as text. Save it as UTF-8.") from None
    return None if node is None else _Builder(origin).build(node, 0)


def parse_preset(text: str) -> Any:
    """Every preset is read to detect one. They need no guards, so libyaml may read them."""
    node = yaml.compose(text, Loader=getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    return None if node is None else _Builder("a preset").build(node, 0)


def _too_deep(origin: str) -> UsageError:
    return UsageError(f"{origin}: nested more than the limit of {MAX_DEPTH} levels. Flatten it.")


def _refuse_deep_nesting(text: str | bytes, origin: str) -> None:
    depth = 0
    for event in yaml.parse(text, Loader=yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _too_deep(origin)


class _Builder:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        if depth > MAX_DEPTH:
            raise _too_deep(self.origin)
        if self.values > MAX_VALUES:
            raise UsageError(
                f"{self.origin}: expands past the limit of {MAX_VALUES:,} values. "
                "Use fewer aliases."
            )
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value in ("", "~", "null") else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        tree: dict[str, Any] = {}
        for key, value in node.value:
            place = f"{self.origin}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{place}: a key must be plain text. Quote text that holds {{ }}.")
            if key.value in tree:
                raise UsageError(f'{place}: "{key.value}" is given twice. Keep one.')
            tree[key.value] = self.build(value, depth + 1)
        return tree
