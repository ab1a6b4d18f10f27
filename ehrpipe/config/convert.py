"""Trees of text to frozen dataclasses and back, by the types of the fields.

A dataclass with a `SHORTHAND` may be written as that one field's value. `__post_init__` refuses
a value with `ValueError("field: problem and remedy")`.
"""

import dataclasses
import difflib
import math
import re
import types
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from ehrpipe.durations import parse_days
from ehrpipe.errors import UsageError

T = TypeVar("T")
Keys = tuple[str, ...]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_type_hints = cache(get_type_hints)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "Did you mean" sentence, or nothing where no name is close."""
    folded = {candidate.casefold(): candidate for candidate in known}
    close = difflib.get_close_matches(name.casefold(), folded, n=1)
    return f'Did you mean "{folded[close[0]]}"?' if close else ""


def require_at_least(least: int, section: object, *names: str) -> None:
    """For a `__post_init__`. A field that is None passes."""
    for name in names:
        if (value := getattr(section, name)) is not None and value < least:
            raise ValueError(f"{name}: must be at least {least}.")


def _keys(section: Any) -> dict[str, "dataclasses.Field[Any]"]:
    """A section's fields by their keys. One that is derived from other settings has none."""
    fields = dataclasses.fields(section)
    return {field.name.rstrip("_"): field for field in fields if "derived" not in field.metadata}


def to_tree(value: Any) -> Any:
    """The JSON form of a settings object, which `from_tree` reads back.

    It is stored and compared, so it leaves out the fields that a stage's key leaves out.
    """
    if dataclasses.is_dataclass(value):
        fields = _keys(value).items()
        return {key: to_tree(getattr(value, field.name)) for key, field in fields if field.compare}
    if isinstance(value, dict):
        return {key: to_tree(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_tree(item) for item in value]
    return value


def from_tree(kind: type[T], tree: Any, origin: Callable[[Keys], str]) -> T:
    """`origin` names the file or flag that gave the value under some keys."""
    return cast(T, _Converter(origin).convert(kind, tree, ()))


@dataclasses.dataclass(frozen=True)
class _Converter:
    origin: Callable[[Keys], str]

    def refuse(self, keys: Keys, problem: str) -> UsageError:
        place = ", ".join(filter(None, [self.origin(keys), ".".join(keys)]))
        return UsageError(f"{place}: {problem}")

    def convert(self, kind: Any, value: Any, keys: Keys) -> Any:
        outer, inner = get_origin(kind), get_args(kind)
        if kind is Any:
            return value
        if outer in (Union, types.UnionType):
            return None if value is None else self.convert(inner[0], value, keys)
        if outer is tuple:
            items = [] if value is None else value if isinstance(value, list) else [value]
            if hasattr(inner[0], "SHORTHAND") and not all(isinstance(i, dict) for i in items):
                items = [value]  # a list of plain values is the shorthand of one section
            return tuple(self.convert(inner[0], item, keys) for item in items)
        if outer is dict:
            return {
                key: self.convert(inner[1], item, (*keys, key))
                for key, item in self.mapping(value, keys).items()
                if item is not None  # null removes an entry that a preset gave
            }
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self.section(kind, value, keys)
        return self.scalar(kind, value, keys)

    def mapping(self, value: Any, keys: Keys) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            raise self.refuse(keys, "expected `key: value` pairs here.")
        return value or {}

    def section(self, kind: type, value: Any, keys: Keys) -> Any:
        if not isinstance(value, dict | None) and hasattr(kind, "SHORTHAND"):
            value = {kind.SHORTHAND: value}
        given = self.mapping(value, keys)
        fields = _keys(kind)
        for key in given:
            if key not in fields:
                remedy = suggestion(key, fields) or f"The keys here are: {', '.join(fields)}."
                raise self.refuse((*keys, key), f"unknown key. {remedy}")
        hints = _type_hints(kind)
        arguments = {}
        for key, field in fields.items():
            if key in given:
                arguments[field.name] = self.convert(hints[field.name], given[key], (*keys, key))
            elif field.default is field.default_factory is dataclasses.MISSING:
                raise self.refuse((*keys, key), "this key is required. Add it.")
        try:
            return kind(**arguments)
        except ValueError as error:
            name, _, problem = str(error).partition(": ")
            if name in fields:
                raise self.refuse((*keys, name), problem) from None
            raise self.refuse(keys, str(error)) from None

    def scalar(self, kind: Any, value: Any, keys: Keys) -> Any:
        if value is None:
            raise self.refuse(keys, "this key has no value. Fill it in.")
        if isinstance(value, dict | list):
            raise self.refuse(keys, "expected a single value. Quote text that holds { } or [ ].")
        text = str(value)
        if get_origin(kind) is Literal:
            choices = {str(choice): choice for choice in get_args(kind)}
            if text not in choices:
                raise self.refuse(keys, f'"{text}" is not one of: {", ".join(choices)}.')
            return choices[text]
        if kind is str:
            return text
        if kind is float and keys[-1].endswith("_days"):
            if re.fullmatch(r"[\d. ]+m", text.lower()):
                raise self.refuse(
                    keys, f'"{text}" could be months or minutes. Write days, or `min`.'
                )
            try:
                return parse_days(text)
            except ValueError as error:
                raise self.refuse(keys, str(error)) from None
        try:
            converted = _TRUTH[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            converted = math.nan
        if not math.isfinite(converted):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise self.refuse(keys, f'expected {wanted}, not "{text}".')
        return converted
