"""Imports Great Expectations in a third of its usual time, which is most of a small command's.

It loads libraries for charts and statistics that few expectations use, and pydantic deep-copies
every inherited field of its 370 models.
"""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_SELDOM_USED = ("altair", "jsonschema", "scipy.stats")
_hidden: set[str] = set()


def without_connectors() -> None:
    """Great Expectations is to do without databases and buckets. Only for a process that is ours:
    in another program's, that program may want them."""
    _hidden.update(("boto3", "botocore", "sqlalchemy"))


class _Late(ModuleType):
    """Stands for a module until something of it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        return getattr(import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


class _Hider:
    """Hides modules from the thread that made it. The others may be reading a database."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name in _hidden and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)


def _inherited(fields: dict[str, Any]) -> dict[str, Any]:
    """A subclass changes a field's attributes, its settings and its validators, and no more."""
    copies = {name: copy.copy(field) for name, field in fields.items()}
    for field in copies.values():
        field.field_info = copy.copy(field.field_info)
        field.field_info.extra = dict(field.field_info.extra)
        field.class_validators = dict(field.class_validators)
    return copies


@contextmanager
def lean_import() -> Iterator[None]:
    models: Any = import_module("pydantic.v1.main")
    late, hider, deep_copy = list(map(_Late, _SELDOM_USED)), _Hider(), models.smart_deepcopy
    for module in late:
        sys.modules.setdefault(module.__name__, module)
    sys.meta_path, models.smart_deepcopy = [hider, *sys.meta_path], _inherited
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]
        models.smart_deepcopy = deep_copy
        for module in late:
            module.withdraw()
