"""The model that a command was given, as a private copy, whether from an output folder or a zip."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.model import archive
from ehrpipe.model.frozen import SECTIONS, FrozenModel, write_frozen
from ehrpipe.registry import history
from ehrpipe.registry.scoring_setup import scoring_setup
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.records import Record

ModelSource = Folder | Path  # an output folder, or a zip


@dataclass(frozen=True)
class ModelCopy:
    frozen: FrozenModel
    address: str  # tells it from every other model, and is the same in its folder and its zip
    about: dict[str, Any]  # what a summary says under `model`
    origin: tuple[Folder, Record] | None  # the run that holds it; None for a zip


def find_model(path: Path) -> ModelSource:
    if path.is_file():
        return path
    if (path / archive.MANIFEST).is_file():
        raise UsageError(f"{path} is a model's zip, unpacked. Give the zip itself.")
    if path.suffix.lower() == ".zip" and not (path / MARKER).exists():
        raise UsageError(f"{path}: there is no such file. Correct the path.")
    return Folder.open(path)


def _write_copy(out: Folder, record: Record, folder: Path) -> None:
    if record.has("freeze"):
        entry = record.entry(out, "freeze")
        setup = FrozenModel.open(entry.verified()).setup
        write_frozen(folder, entry, setup, {})
    else:  # format 1
        setup, crosswalks = scoring_setup(out, history.trainer_of(out, record))
        setup.settings["model"] = (history.summary_of(record).model or {})["settings"]
        write_frozen(folder, record.entry(out, "train"), setup, crosswalks)


def _copy_from_run(out: Folder, run_id: str | None, folder: Path) -> tuple[FrozenModel, Record]:
    """The model of the named run, or else the current one."""
    record = history.latest_passed(out, "train", run_id)
    try:
        _write_copy(out, record, folder)
    except (DamagedOutputError, FileNotFoundError):
        if history.latest_passed(out, "train", run_id).id == record.id:
            raise
        # It was replaced and cleaned at this very moment.
        return _copy_from_run(out, run_id, folder)
    return FrozenModel.open(folder), record


def take_model(source: ModelSource, run_id: str | None, folder: Path) -> ModelCopy:
    """Into an empty folder, where no `train` or `clean` can change it under us."""
    if isinstance(source, Folder):
        frozen, record = _copy_from_run(source, run_id, folder)
        about = history.summary_of(record).model or {}
        return ModelCopy(frozen, history.model_address(record), about, (source, record))
    facts = archive.unpack_archive(source, folder)
    try:
        frozen = FrozenModel.open(folder)
        # A stranger's zip must name no file on this machine, and no cluster to send data to.
        settings = without_paths({name: frozen.setup.settings[name] for name in SECTIONS})
        settings["validation"]["expectations"] = []  # no export writes any
        frozen = replace(frozen, setup=replace(frozen.setup, settings=settings))
        address, about = str(facts["address"]), facts["model"] | {"folder": source.name}
    except (DamagedOutputError, KeyError, TypeError, AttributeError, RecursionError):
        raise archive.damaged(source) from None
    if run_id and records.full_run_id(run_id) != about["run"]:
        raise UsageError(
            f"scoring.model: names run {run_id}, but {source} holds the model of run "
            f"{about['run']}. Remove the setting, or give the output folder."
        )
    return ModelCopy(frozen, address, about, None)


def keep_from_clean(model: ModelCopy) -> None:
    """For a model that is named by its run, since `clean` sees no config."""
    if model.origin:
        out, record = model.origin
        with suppress(OSError):  # a model's folder may be read-only
            records.pin(out, f"scoring-{record.id}", record.id)


def mapped_tables(
    settings: dict[str, Any], above: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Every part of a frozen model's settings that has a `file` or a `query`, with its keys."""
    for key, part in settings.items():
        if isinstance(part, dict):
            if isinstance(part.get("file"), list | tuple):
                yield (*above, key), part
            yield from mapped_tables(part, (*above, key))


def without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """In place. A file outside the delivery keeps its name alone, and is looked for inside it."""

    def inside(pattern: str) -> str:
        path = PureWindowsPath(pattern)  # which knows both separators
        return path.name if path.anchor or ".." in path.parts else pattern

    for _, table in mapped_tables(settings):
        table["file"] = [inside(pattern) for pattern in table["file"]]
    return settings
