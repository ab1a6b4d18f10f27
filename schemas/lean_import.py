"""Imports Great Expectations in 0.5 CPU seconds and not 1.3, which is a third of a small command.

It changes `sys.modules` and pydantic while it does, so it acts only in the command line's process.
"""

import copy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# Set by the command line. Another program may want all of the library, and its modules untouched.
in_own_process = threading.Event()

_SELDOM_USED = ("altair", "jsonschema", "scipy.stats")
_OPTIONAL = ("boto3", "botocore", "sqlalchemy")


class _Late(ModuleType):
    """Stands for a library of charts or statistics until something of it is used. Saves 0.4 s."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        return getattr(import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


class _Hider:
    """Hides the optional libraries from one thread, since others may be using them. Saves 0.2 s."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: Any) -> None:
        if name in _OPTIONAL and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(name)


def _inherited(fields: dict[str, Any]) -> dict[str, Any]:
    """In place of pydantic's deep copy, all that a subclass changes of a field. Saves 0.2 s."""
    copies = {name: copy.copy(field) for name, field in fields.items()}
    for field in copies.values():
        field.field_info = copy.copy(field.field_info)
        field.field_info.extra = dict(field.field_info.extra)
        field.class_validators = dict(field.class_validators)
    return copies


@contextmanager
def lean_import() -> Iterator[None]:
    if not in_own_process.is_set():
        yield
        return
    models: Any = import_module("pydantic.v1.main")
    late, hider, deep_copy = list(map(_Late, _SELDOM_USED)), _Hider(), models.smart_deepcopy
    for module in late:
        sys.modules.setdefault(module.__name__, module)
    # A new list, since other threads may be walking the old one.
    sys.meta_path, models.smart_deepcopy = [hider, *sys.meta_path], _inherited
    try:
        yield
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]
        models.smart_deepcopy = deep_copy
        for module in late:
            module.withdraw()
