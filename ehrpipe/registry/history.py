"""Chooses among the runs of an output folder: which task, which data and which model are meant.

A run belongs to the task that its settings name. Where `task` is None, runs of any task count.
"""

import unicodedata
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import from_tree, suggestion, to_tree
from ehrpipe.config.layers import task_layer
from ehrpipe.config.settings import Config
from ehrpipe.config.task import Landmarks, Task
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.registry.promotions import Standings, read_log
from ehrpipe.results.summary import Summary
from ehrpipe.store import records
from ehrpipe.store.entries import FORGOTTEN, Entry
from ehrpipe.store.folder import Folder, task_folder
from ehrpipe.store.records import Record
from ehrpipe.tensors.vocabulary import FILE_NAME, Vocabulary

KEPT_MODEL = "model"  # the stage in which an evaluation keeps the model that it was given
_UNNAMED = "custom"  # what a task is called that a config writes out without a name

_MADE_BY = {
    "vocabulary": ("validated data", "validate"),
    "shards": ("shards for a task", "prepare"),
    "futures": ("data that is prepared for pretraining", "prepare"),
    "train": ("model", "train"),
}


def summary_of(record: Record) -> Summary:
    return Summary.from_dict(record.summary)


def config_of(record: Record) -> Config:
    return from_tree(Config, record.config, lambda _: f"run {record.id}")


def tasks_in_use(out: Folder) -> list[str]:
    """Those that have a current model."""
    return Standings.read(out).tasks_in_use


def tasks(out: Folder) -> list[str]:
    try:
        return Standings.read(out).tasks
    except DamagedOutputError:  # whoever needs the log reports it
        return sorted({run.task for run in records.newest_first(out, skip_damaged=True)})


def _name_meant(task: str, known: Collection[str]) -> str:
    """`--task` takes the path of a task file as well as a name."""
    if task not in known and Path(task).is_file():
        return str(task_layer(task).tree["task"]["name"])
    return task


def _predicted(task: Task) -> set[str]:
    """Each event and code of the outcomes."""
    parts = [part for name in task.outcome_names for part in task.parts(name)]
    return {one for part in parts for one in (*part.codes, *part.prefixes) or [part.event]}


def _unordered(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _unordered(tree[key]) for key in sorted(tree)}
    if isinstance(tree, list):
        return list({repr(one): one for one in sorted(map(_unordered, tree), key=repr)}.values())
    return tree


def question(task: Task) -> dict[str, Any]:
    """Less the order of its lists, the names of its sets and the place of its cohort table."""
    task = task.with_changed_sets(lambda _, __: {"name": None})
    if task.landmarks.kind == "table":
        task = replace(task, landmarks=Landmarks(file=("cohort",), time=task.landmarks.time))
    return dict(_unordered(to_tree(task)))


def _refuse_namesake(file: str, found: dict[str, Any], holder: str) -> None:
    """Task files in two folders can have one name."""
    try:
        asked = from_tree(Task, task_layer(file).tree["task"], lambda _: file)
    except UsageError:
        return  # it was whole only with further settings
    # A code list is read only where tables are, so its codes are not known here.
    if any(part.code_list for name in asked.outcome_names for part in asked.parts(name)):
        return
    if _predicted(asked).isdisjoint(_predicted(from_tree(Task, found, lambda _: holder))):
        raise UsageError(
            f'--task: {file} has no outcome in common with the task "{asked.name}" of {holder}. '
            "Give the file that it was run with, or the task's name."
        )


def named_task(out: Folder, task: str | None) -> str | None:
    """The name of the folder's task that the user means."""
    if task is None:
        return None
    known = tasks(out)
    if (name := _name_meant(task, known)) not in known:
        remedy = suggestion(Path(name).stem, known) or "`ehrpipe run --task` adds one."
        has = ", ".join(known) or "none"
        raise UsageError(f'{out.root} has no task "{name}". Its tasks: {has}. {remedy}')
    if name != task and (run := latest_trained(out, name) or latest_run(out, name)):
        _refuse_namesake(task, run.config["task"], str(out.root))
    return name


def refuse_other_task(task: str | None, found: dict[str, Any], holder: str) -> None:
    """For a run or a zip, which is of one task. `found` is that section of its settings."""
    if task is None or task == found["name"]:
        return
    if (name := _name_meant(task, ())) != found["name"]:
        raise UsageError(
            f'--task: {holder} is for the task "{found["name"]}", and not for "{name}". '
            "Leave out --task, or choose another."
        )
    _refuse_namesake(task, found, holder)


def task_to_serve(standings: Standings, task: str | None) -> str | None:
    """The named task, or else the only one that has a current model."""
    in_use = standings.tasks_in_use
    if task is None and len(in_use) > 1:
        raise UsageError(
            f"{standings.out.root} has a model for each of these tasks: {', '.join(in_use)}. "
            "Choose one with --task (in Python, task=)."
        )
    return named_task(standings.out, task) or next(iter(in_use), None)


def refuse_taken_name(
    out: Folder, config: Config, known: Collection[str], *, is_named: bool
) -> None:
    """A run under a task's name replaces that task's report, and may replace its model."""

    def folded(name: str) -> str:
        return unicodedata.normalize("NFKC", name).casefold()

    name = config.task.name
    if name not in known and (twins := [other for other in known if folded(other) == folded(name)]):
        raise UsageError(
            f'task.name: {out.root} has the task "{twins[0]}", and some disks cannot tell the '
            f'folder of "{name}" from its. Use that spelling, or choose another name.'
        )
    is_chosen = is_named and name != _UNNAMED
    if is_chosen or config.scoring.promotion == "always" or not (run := latest_trained(out, name)):
        return
    # A task that is being edited keeps its kind of landmark, and some of what it predicts.
    old, new = config_of(run).task, config.task
    if old.landmarks.kind != new.landmarks.kind or _predicted(old).isdisjoint(_predicted(new)):
        raise UsageError(
            f"task.name: this task has none of its own, and run {run.id} in {out.root} trained a "
            f'model for other outcomes or landmarks. Both would be "{name}". Name this one, as '
            "with --set task.name=NAME. To replace the other, give --set scoring.promotion=always."
        )


def run_to_read(
    out: Folder, task: str | None, wanted: Callable[[Record], bool] = lambda _: True
) -> Record | None:
    """The newest of the task, as the user wrote it. No damaged record is passed over in silence,
    unless the log says that it is another task's.
    """
    name, of_others = named_task(out, task), set()
    with suppress(DamagedOutputError):  # whoever needs the log reports it
        of_others = {e["run"] for e in read_log(out) if name and e.get("task", name) != name}
    ids = (run_id for run_id in reversed(records.run_ids(out)) if run_id not in of_others)
    runs = (records.read_record(out, run_id) for run_id in ids)
    return next((run for run in runs if name in (None, run.task) and wanted(run)), None)


def latest_run(
    out: Folder, task: str | None, wanted: Callable[[Record], bool] = lambda _: True
) -> Record | None:
    return records.latest(
        out, lambda run: task in (None, run.task) and wanted(run), skip_damaged=True
    )


def has_sound_data(record: Record) -> bool:
    """A `run` whose training died has still validated its delivery and written the shards."""
    validated = record.command in ("run", "pretrain") and record.summary["verdict"] == "passed"
    return record.passed or (validated and record.has("shards"))


def latest_sound(out: Folder, task: str | None = None) -> Record | None:
    return latest_run(out, task, has_sound_data)


def _offers(run: Record, stage: str) -> bool:
    """A pretraining has no labels, so its data serves only another pretraining."""
    is_whole = run.command != "pretrain" or stage == "futures"
    return is_whole and has_sound_data(run) and run.has(stage)


def _read_a_delivery(run: Record) -> bool:
    return "read" in run.summary["stages"] if run.command == "pretrain" else run.command != "train"


def last_delivery(out: Folder, stage: str, task: str | None = None) -> Record | None:
    """The newest sound data that has this stage. A later `train` may be of older data."""
    delivered = latest_run(out, task, lambda run: _offers(run, stage) and _read_a_delivery(run))
    return delivered or latest_run(out, task, lambda run: _offers(run, stage))


def latest_trained(out: Folder, task: str | None = None) -> Record | None:
    return latest_run(out, task, lambda run: run.has_model)


def trainer_of(out: Folder, record: Record) -> Record:
    """The run that trained a record's model. Later runs on the same data only carry it along."""
    run_id = record.trained_in
    return (run_id in records.run_ids(out) and records.intact_record(out, run_id)) or record


def latest_passed(
    out: Folder, stage: str, run_id: str | None = None, task: str | None = None
) -> Record:
    """The named run, or the latest whose output of this stage can be used.

    For `train`, that is the run of the current model. `task` is as the user wrote it.
    """

    def usable(run: Record) -> bool:
        return run.has_model if stage == "train" else _offers(run, stage)

    record: Record | None
    if run_id:
        record = records.named_record(out, run_id)
        refuse_other_task(task, record.config["task"], f"run {record.id}")
    elif stage == "train":
        standings = Standings.read(out)
        task = task_to_serve(standings, task)
        record = None if task is None else standings.current(task)
    else:
        task = named_task(out, task)
        record = last_delivery(out, stage, task)
    newest = record or records.latest(out, skip_damaged=True)
    if stage != "vocabulary" and newest and newest.command == "evaluate":
        raise UsageError(
            f"{out.root} holds an evaluation. Give the output folder of `ehrpipe prepare` or "
            "`ehrpipe run`."
        )
    if record and usable(record):
        if record.is_erased and stage != "train":
            raise UsageError(f"Run {record.id} in {out.root}: {FORGOTTEN}")
        return record
    where = f'The task "{task}" in {out.root}' if task else str(out.root)
    if record is None and stage == "train" and latest_trained(out, task):
        raise UsageError(
            f"{where} has no model in use. `ehrpipe models` lists those that it has, "
            "and `ehrpipe promote` chooses one."
        )
    what, command = _MADE_BY[stage]
    where = f"Run {run_id} in {out.root}" if run_id else where
    raise UsageError(f"{where} has no {what}. Run `ehrpipe {command}` first.")


def _folder_and_task(path: Path) -> tuple[Folder, str | None]:
    """A setting has no --task beside it, so it chooses a task by the path OUT/tasks/NAME."""
    if out := Folder.around_task(path):
        names = {out.root / task_folder(name): name for name in tasks(out)}
        return out, names.get(path.resolve(), path.name)
    out = Folder.open(path)
    if len(in_use := tasks_in_use(out)) > 1:
        choices = ", ".join(str(path / task_folder(name)) for name in in_use)
        raise UsageError(f"{path} has models for several tasks. Give one of {choices}.")
    return out, None


def model_at(path: Path) -> tuple[Folder, Record]:
    """The current model of an output folder, or of one task's folder in it."""
    out, task = _folder_and_task(path)
    return out, latest_passed(out, "train", task=task)


def stored_vocabulary(path: Path) -> Vocabulary:
    """From a vocabulary file, a model's folder, or as `model_at` (or the latest, if no model)."""
    if path.name == FILE_NAME or (path / FILE_NAME).is_file():
        return Vocabulary.load(path.parent if path.name == FILE_NAME else path)
    out, task = _folder_and_task(path)
    has_model = any(task in (None, name) for name in tasks_in_use(out))
    record = latest_passed(out, "train" if has_model else "vocabulary", task=task)
    return Vocabulary.load(record.entry(out, "vocabulary").verified())


def staleness(out: Folder, record: Record) -> str | None:
    """A warning, if a later delivery for this run's task has failed."""
    last = latest_run(out, record.task, _read_a_delivery)
    if last is None or has_sound_data(last):
        return None
    return f"warning: run {last.id} failed. This is the data of run {record.id}, which passed."


def kept_runs(out: Folder, keep: int, only_of: str | None = None) -> list[Record]:
    """Each task's newest runs, those that hold its current data and model, and the pinned ones.

    With `only_of`, every run of any other task is kept too.
    """
    standings = Standings.read(out)
    runs = standings.runs
    needed: list[Record | None] = [run for run in runs if only_of not in (None, run.task)]
    for task in (None, *standings.tasks):
        needed += [run for run in runs if task in (None, run.task)][:keep]
        needed += [latest_sound(out, task), latest_trained(out, task)]
        needed += [last_delivery(out, stage, task) for stage in ("profile", "shards")]
    # A pretraining is of use for as long as its data is some task's latest.
    pretrained = {r.outputs.get("futures"): r for r in runs[::-1] if r.passed and r.has("pretrain")}
    latest = filter(None, (last_delivery(out, "futures", task) for task in standings.tasks))
    needed += [pretrained.get(run.outputs["futures"]) for run in latest]
    for task in standings.tasks_in_use:
        needed += [standings.current(task), standings.previous(task)]
    ids = records.pinned_runs(out) | {run.id for run in needed if run}
    for run in [run for run in runs if run.id in ids]:
        if model := run.config["scoring"]["model"]:
            ids.add(records.full_run_id(model))
    # Only the run that trained a model says what it learnt from.
    ids |= {run.trained_in for run in runs if run.id in ids and run.has_model}
    return [run for run in runs if run.id in ids]


def scoring_model(out: Folder, record: Record) -> Entry[Any] | None:
    """The model that gave this run's risks: its own, or the one that it evaluated."""
    label = record.model_label or KEPT_MODEL
    return record.entry(out, label) if record.has(label) else None
