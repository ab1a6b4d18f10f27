"""A stage is a function that fills a folder. Its key is derived from all that it is given.

So a stage cannot read a setting that its key forgets. Give it only what it reads, and it runs
again only when that changes.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import date, timedelta
from functools import update_wrapper
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

import ehrpipe
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder

Arguments = ParamSpec("Arguments")
Facts = TypeVar("Facts")
Value = TypeVar("Value")

PACKAGE_VERSION = "ehrpipe's version"


@dataclass(frozen=True)
class Digested(Generic[Value]):
    """An argument that has no key of its own, such as a path, with a digest of its contents."""

    digest: str
    value: Value = field(compare=False)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    """A dataclass counts by the fields that it is compared by, so `compare=False` hides one."""
    if is_dataclass(value):
        return ((f.name, getattr(value, f.name)) for f in fields(value) if f.compare)
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, tuple | list):
        return enumerate(value)
    raise TypeError(f"A {type(value).__name__} says nothing of its contents. Wrap it in Digested.")


def _content(value: Any, upstream: set[str]) -> Any:
    """The value as JSON. The labels of the entries in it are added to `upstream`."""
    if isinstance(value, Entry):
        upstream.add(value.label)
        return value.digest()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, date | timedelta):
        return str(value)
    return [[str(name), _content(part, upstream)] for name, part in _parts(value)]


@dataclass(frozen=True)
class Job(Generic[Facts]):
    """A stage with its arguments: one node of the graph. It pickles, to reach a cluster."""

    stage: "Stage[Any, Facts]"
    arguments: dict[str, Any]
    inputs: dict[str, str]  # the digest of each argument, and of the versions
    upstream: frozenset[str]  # the labels of the jobs whose entries it is given
    part: str = ""  # a table or a partition; empty for a stage of one piece

    def of(self, part: str | int) -> "Job[Facts]":
        return replace(self, part=part if isinstance(part, str) else f"{part:03d}")

    def after(self, entry: Entry[Any]) -> "Job[Facts]":
        """Waits for an entry that is no part of its key, as shards wait for the verdict."""
        return replace(self, upstream=self.upstream | {entry.label})

    @property
    def label(self) -> str:
        return f"{self.stage.name}/{self.part}" if self.part else self.stage.name

    @property
    def key(self) -> str:
        return digest_of([self.stage.name, self.inputs])[:24]

    def location(self, out: Folder) -> Path:
        return out.root / "store" / self.stage.name / self.key

    def fill(self, folder: Path) -> dict[str, Any]:
        facts = self.stage.function(folder, **self.arguments)
        return {} if facts is None else vars(facts)

    def typed(self, entry: Entry[Any]) -> Entry[Facts]:
        """A stored entry, with its facts as the dataclass that the stage returned."""
        kind = get_type_hints(self.stage.function)["return"]
        return replace(entry, facts=kind(**entry.facts), label=self.label)


class Stage(Generic[Arguments, Facts]):
    """Calling it does no work. It gives a job, which an executor runs or finds already stored."""

    def __init__(
        self,
        function: Callable[Concatenate[Path, Arguments], Facts],
        name: str,
        version: int,
        outlives_releases: bool,
    ) -> None:
        update_wrapper(self, function)
        self.function: Callable[..., Facts] = function
        self.name, self.version, self.outlives_releases = name, version, outlives_releases

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Job[Facts]:
        _, *given = inspect.signature(self.function).bind(None, *args, **kwargs).arguments.items()
        inputs = {"stage version": digest_of(self.version)}
        if not self.outlives_releases:
            inputs[PACKAGE_VERSION] = digest_of(ehrpipe.__version__)
        upstream: set[str] = set()
        for name, value in given:
            inputs[name.replace("_", " ")] = digest_of(_content(value, upstream))
        return Job(self, dict(given), inputs, frozenset(upstream))

    def __reduce__(self) -> str:
        return self.function.__name__  # a Dask worker imports it by this name


def stage(
    version: int, *, name: str | None = None, outlives_releases: bool = False
) -> Callable[[Callable[Concatenate[Path, Arguments], Facts]], Stage[Arguments, Facts]]:
    """The function takes an empty folder first, and returns a dataclass of JSON facts or None.

    Raise `version` when its results change. Every release of ehrpipe runs a stage again anyway,
    unless it `outlives_releases`, as training does: that can take days.
    """

    def declare(function: Callable[Concatenate[Path, Arguments], Facts]) -> Stage[Arguments, Facts]:
        return Stage(function, name or function.__name__, version, outlives_releases)

    return declare
