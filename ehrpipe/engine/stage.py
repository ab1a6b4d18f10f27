"""A stage is a function that fills a folder. Its key is derived from all that it is given.

So a stage cannot read a setting that its key forgets. Give it only what it reads, and it runs
again only when that changes.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import date, timedelta
from functools import cached_property, update_wrapper
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    TypeVar,
    get_args,
    get_type_hints,
)

import ehrpipe
from ehrpipe.store.entries import Entry, digest_of
from ehrpipe.store.folder import Folder

if TYPE_CHECKING:
    from ehrpipe.store.stage_frames import InMemory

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
    awaited: frozenset[str] = frozenset()  # labels
    part: str = ""  # a table or a partition; empty for a stage of one piece

    def of(self, part: str | int) -> "Job[Facts]":
        return replace(self, part=part if isinstance(part, str) else f"{part:03d}")

    def after(self, entry: Entry[Any]) -> "Job[Facts]":
        """Waits for an entry that is no part of its key, as shards wait for the verdict."""
        return replace(self, awaited=self.awaited | {entry.label})

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The digest of each argument, and of the versions. A job in memory is never asked."""
        inputs = {"stage version": digest_of(self.stage.version)}
        if not self.stage.outlives_releases:
            inputs[PACKAGE_VERSION] = digest_of(ehrpipe.__version__)
        for name, value in self.arguments.items():
            inputs[name.replace("_", " ")] = digest_of(_content(value, set()))
        return inputs

    @cached_property
    def upstream(self) -> frozenset[str]:
        """The labels of the jobs whose entries it is given, or waits for."""
        labels = set(self.awaited)
        _content(self.arguments, labels)
        return frozenset(labels)

    @property
    def label(self) -> str:
        return f"{self.stage.name}/{self.part}" if self.part else self.stage.name

    @property
    def key(self) -> str:
        return digest_of([self.stage.name, self.inputs])[:24]

    def location(self, out: Folder) -> Path:
        return out.root / "store" / self.stage.name / self.key

    def fill(self, folder: Path) -> dict[str, Any]:
        if self.stage.gives_frames:
            facts = self.stage.function(**self.arguments).store(folder)
        else:
            facts = self.stage.function(folder, **self.arguments)
        return {} if facts is None else vars(facts)

    def typed(self, entry: Entry[Any]) -> Entry[Facts]:
        """A stored entry, with its facts as the dataclass that the stage returned."""
        kind = get_type_hints(self.stage.function)["return"]
        kind = get_args(kind)[0] if self.stage.gives_frames else kind
        return replace(entry, facts=kind(**entry.facts), label=self.label)


class Stage(Generic[Arguments, Facts]):
    """Calling it does no work. It gives a job, which an executor runs or finds already stored."""

    def __init__(
        self, function: Callable[..., Any], name: str | None, version: int, outlives_releases: bool
    ) -> None:
        update_wrapper(self, function)
        self.function, self.name = function, name or function.__name__
        self.version, self.outlives_releases = version, outlives_releases
        parameters = dict(inspect.signature(function).parameters)
        self.gives_frames = parameters.pop("folder", None) is None
        self._signature = inspect.Signature(list(parameters.values()))

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Job[Facts]:
        return Job(self, dict(self._signature.bind(*args, **kwargs).arguments))

    def __reduce__(self) -> str:
        return self.function.__name__  # a Dask worker imports it by this name


def stage(
    version: int, *, name: str | None = None, outlives_releases: bool = False
) -> Callable[[Callable[Concatenate[Path, Arguments], Facts]], Stage[Arguments, Facts]]:
    """The function takes an empty `folder` first, and returns a dataclass of JSON facts or None.

    Raise `version` when its results change. Every release of ehrpipe runs a stage again anyway,
    unless it `outlives_releases`, as training does: that can take days.
    """
    return lambda function: Stage(function, name, version, outlives_releases)


def frames_stage(
    version: int, *, name: str | None = None
) -> Callable[[Callable[Arguments, "InMemory[Facts]"]], Stage[Arguments, Facts]]:
    """The function takes no folder and returns what is to be stored, so it also runs in memory."""
    return lambda function: Stage(function, name, version, outlives_releases=False)
