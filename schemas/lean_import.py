"""Imports Great Expectations and Pandera with less waste, which is half of a small command.

The first loads libraries for charts and statistics that few expectations use, and pydantic
deep-copies every inherited field of its 370 models.
"""

import copy
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_SELDOM_USED = ("altair", "jsonschema", "scipy.stats")
_unused: set[str] = set()


def in_own_process() -> None:
    """The two libraries then do without their optional parts. In another program's process, that
    program may want them."""
    _unused.update(("boto3", "botocore", "sqlalchemy"))
    sys.modules.setdefault("hypothesis", None)  # type: ignore[arg-type]  # Pandera's, for tests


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
        if name in _unused and threading.get_ident() == self._thread:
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
    # A new list, since other threads may be walking the old one.
    sys.meta_path, models.smart_deepcopy = [hider, *sys.meta_path], _inherited
    if _unused:  # the process is ours. The import makes a million objects, and none is garbage
        gc.disable()
    try:
        yield
    finally:
        if _unused:
            gc.freeze()
            gc.enable()
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]
        models.smart_deepcopy = deep_copy
        for module in late:
            module.withdraw()
