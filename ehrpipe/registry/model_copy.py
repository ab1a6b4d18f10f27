"""The model that a command was given, as a private copy, whether from an output folder or a zip."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, cast

from ehrpipe.engine.stage import Digested, stage
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.facts import ModelFacts
from ehrpipe.model import archive
from ehrpipe.model.scoring import Scorer
from ehrpipe.registry import history
from ehrpipe.registry.scoring_setup import SECTIONS, freezing
from ehrpipe.store import records
from ehrpipe.store.folder import MARKER, Folder
from ehrpipe.store.records import Record
from ehrpipe.store.upgrade.old_summaries import upgraded_about

ModelSource = Folder | Path  # an output folder, or a zip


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
        for name in entry.files:
            shutil.copyfile(entry.path(name), folder / name)
    else:  # a model that its run did not freeze
        freezing(out, history.trainer_of(out, record), record.entry(out, "train")).fill(folder)


def _from_run(out: Folder, run_id: str | None, folder: Path, task: str | None) -> Scorer:
    """The model of the named run, or else the task's current one."""
    record = history.latest_passed(out, "train", run_id, task)
    try:
        _write_copy(out, record, folder)
    except (DamagedOutputError, FileNotFoundError):
        if history.latest_passed(out, "train", run_id, task).id == record.id:
            raise
        # It was replaced and cleaned at this very moment.
        for path in list(folder.iterdir()):
            path.unlink()
        return _from_run(out, run_id, folder, task)
    model = Scorer(folder)
    model.address, model.origin = record.model_address, (out, record)
    model.about = history.summary_of(record).model or {}
    model.settings["model"] = model.about["settings"]
    return model


def _from_zip(path: Path, run_id: str | None, folder: Path) -> Scorer:
    facts = archive.unpack_archive(path, folder)
    try:
        model = Scorer(folder)
        # A stranger's zip must name no file on this machine, and no cluster to send data to.
        sections = {name: part for name, part in model.settings.items() if name in SECTIONS}
        model.settings = without_paths(sections)
        model.settings["validation"]["expectations"] = []  # no export writes any
        model.address, model.origin = str(facts["address"]), None
        model.about = cast(ModelFacts, upgraded_about(facts["model"]) | {"folder": path.name})
    except (DamagedOutputError, KeyError, TypeError, AttributeError, RecursionError):
        raise archive.damaged(path) from None
    if run_id and records.full_run_id(run_id) != model.about["run"]:
        raise UsageError(
            f"scoring.model: names run {run_id}, but {path} holds the model of run "
            f"{model.about['run']}. Remove the setting, or give the output folder."
        )
    return model


def take_model(
    source: ModelSource, run_id: str | None, folder: Path, task: str | None = None
) -> Scorer:
    """Into an empty folder, where no `train` or `clean` can change it under us."""
    if isinstance(source, Folder):
        return _from_run(source, run_id, folder, task)
    model = _from_zip(source, run_id, folder)
    history.refuse_other_task(task, model.settings["task"], str(source))
    return model


def keep_from_clean(model: Scorer) -> None:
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


@stage(version=1, name=history.KEPT_MODEL)
def keep(folder: Path, frozen_model: Digested[Path]) -> None:
    """A model from elsewhere, so that an evaluation's folder can explain its own risks."""
    shutil.copytree(frozen_model.value, folder, dirs_exist_ok=True)
