"""The night: one read of the delivery, and from it a worklist and scores for each task.

All tasks work in one store, so each finds there the rows that an earlier one has checked.
"""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from ehrpipe.commands import predict
from ehrpipe.commands.retrying import retried
from ehrpipe.commands.score_files import ScoreFiles
from ehrpipe.config.mapping import CROSSWALK, MAX_DAYS, Events
from ehrpipe.destinations.urls import check_destination, for_task
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan
from ehrpipe.engine.request import ModelRequest, Option, PredictRequest, Worklist, as_destination
from ehrpipe.engine.scoring_plan import early_settings
from ehrpipe.errors import (
    ConnectionLostError,
    DataError,
    EhrpipeError,
    UsageError,
    explain,
    without_values,
)
from ehrpipe.registry import history
from ehrpipe.registry.promotions import Standings
from ehrpipe.results.summary import Summary
from ehrpipe.sources.databases.extraction import with_extracts
from ehrpipe.store import records
from ehrpipe.store.folder import Folder, task_folder
from ehrpipe.validation.checks import REFUSING

logger = logging.getLogger(__name__)

Asked = TypeVar("Asked", bound=ModelRequest)
Runners = Callable[[Plan], AbstractContextManager[Runner]]

_TASK = "{task}"
_END_OF_NAME = re.compile(r"[?&]table=[^&]*|(?=\.(csv|parquet)(\?|$))", re.IGNORECASE)


@dataclass(frozen=True)
class NightRequest(ModelRequest):
    to: Annotated[
        Path | str | None,
        Option("A file, table or object. Default: MODEL/scores.parquet.", read=as_destination),
    ] = field(default=None, repr=False)
    folder: Annotated[
        Path | None, Option("For each day's list. Default: MODEL/worklists.", read=Path)
    ] = None
    latest_only: Annotated[bool, Option("Score only each subject's latest landmark.")] = False


class Failures(dict[str, list[EhrpipeError]]):
    """By task. One task's failure, of whatever kind, costs no other task anything."""

    @contextmanager
    def noted(self, task: str, *unless: type[Exception]) -> Iterator[None]:
        try:
            yield
        except unless:
            raise
        except Exception as error:
            self.setdefault(task, []).append(explain(without_values(error, task)))

    def as_error(self) -> EhrpipeError:
        kinds = {type(error) for errors in self.values() for error in errors}
        lines = (f'The task "{task}" failed. {error}' for task in self for error in self[task])
        return (kinds.pop() if len(kinds) == 1 else EhrpipeError)("\n".join(lines))


@dataclass(frozen=True)
class Night:
    """What became of each task."""

    lists: dict[str, Summary] = field(default_factory=dict)
    scores: dict[str, Summary] = field(default_factory=dict)
    failures: Failures = field(default_factory=Failures)


def for_each_task(request: Asked) -> dict[str, Asked]:
    """For the named task, or else for all that have a current model."""
    out, named_run = Folder.open(request.model), early_settings(request)[1]
    if request.task or not (tasks := history.tasks_in_use(out)):
        return {history.latest_passed(out, "train", named_run, request.task).task: request}
    # A run is of one task, so `scoring.model` says nothing of the others.
    pinned = named_run and records.named_record(out, named_run).task
    unpinned = replace(request, overrides=(*request.overrides, "scoring.model=null"))
    return {task: replace(request if task == pinned else unpinned, task=task) for task in tasks}


def first_task(out: Folder) -> str | None:
    """That ever had a model here."""
    return next((e.task for e in Standings.read(out).events if e.action == "promoted"), None)


def places(request: NightRequest, task: str, first: str | None) -> tuple[Path | str, Path]:
    """Of a task's scores and lists.

    The folder's first task keeps the plain names, so that a second leaves no stale file behind.
    """
    to = str(request.to or request.model / "scores.parquet")
    folder = str(request.folder or request.model / "worklists")
    if first not in (None, task):
        to = to if _TASK in to else _END_OF_NAME.sub(rf"\g<0>_{_TASK}", to, count=1)
        folder = folder if _TASK in folder else f"{folder}/{_TASK}"
    name = Path(task_folder(task)).name
    scores = for_task(to, name) if isinstance(request.to, str) else Path(to.replace(_TASK, name))
    return scores, Path(folder.replace(_TASK, name))


def refuse_place(to: Path | str, timeout_minutes: float) -> None:
    """If no night could write its scores there."""
    if isinstance(to, str):
        check_destination(for_task(to, "task"), timeout_minutes)
    else:
        ScoreFiles(to.resolve()).refuse_files_of_others()


def _keyed_alike(plan: Plan) -> Plan:
    """Two models' mappings differ in what changes no row, and the stages' keys must not.

    That is where each model keeps its crosswalks, and a follow-up that scoring does not use.
    """

    def alike(table: Any) -> Any:
        has_crosswalk = isinstance(table, Events) and table.crosswalk
        return replace(table, crosswalk=CROSSWALK) if has_crosswalk else table

    source, ends = plan.config.source, plan.config.source.follow_up_ends
    source = replace(
        source,
        events={name: alike(block) for name, block in source.events.items()},
        follow_up_ends=replace(ends, days_after_landmark=ends.days_after_landmark and MAX_DAYS),
    )
    tables = {name: replace(t, table=alike(t.table)) for name, t in plan.binding.tables.items()}
    binding = replace(plan.binding, tables=tables)
    return replace(plan, config=replace(plan.config, source=source), binding=binding)


def _extracted(plans: Mapping[str, Plan], folder: Path) -> dict[str, Plan]:
    """From one snapshot. A table that several tasks map is fetched once, with all their columns."""
    together = {
        f"{task}/{name}": table
        for task, plan in plans.items()
        for name, table in plan.binding.tables.items()
    }
    if not plans:
        return {}
    any_binding = next(iter(plans.values())).binding  # for the limits on reading
    found = with_extracts(replace(any_binding, tables=together, unread=[]), folder)

    def own(task: str, plan: Plan) -> Plan:
        tables = {name: found.tables[f"{task}/{name}"] for name in plan.binding.tables}
        binding = replace(plan.binding, tables=tables, unread=plan.binding.unread + found.unread)
        return _keyed_alike(replace(plan, binding=binding))

    return {task: own(task, plan) for task, plan in plans.items()}


def _parts(plan: Plan) -> frozenset[object]:
    return frozenset(one.file for table in plan.binding.tables.values() for one in table.all_files)


def _read(requests: Mapping[str, PredictRequest], work: Folder) -> tuple[dict[str, Plan], Failures]:
    """A lost connection ends it for all, since what was read until then is of another snapshot."""
    plans, failures = {}, Failures()
    for task, request in requests.items():
        with failures.noted(task, ConnectionLostError):
            plans[task] = predict.plan_with_model(request, work, work.workspace())
    try:
        return _extracted(plans, work.workspace()), failures
    except (DataError, UsageError):
        if len(set(map(_parts, plans.values()))) == 1:
            raise
    # The fault may lie in a table that not every task needs, such as one's cohort table.
    sound: dict[str, Plan] = {}
    for task, plan in plans.items():
        with failures.noted(task, ConnectionLostError):
            sound |= _extracted({task: plan}, work.workspace())
    return sound, failures


def _spoils_scores(listed: Summary) -> bool:
    """A feed that has stopped makes the newest risks wrong. Data that is merely old does not."""
    refusing = {check["name"] for check in listed.checks if check["status"] in REFUSING}
    return bool(refusing - {"worklist_current"})


def night(request: NightRequest, asked: Worklist, day: date, runners: Runners) -> Night:
    """The lists are named for `day`. They all come first: a write-back may have to wait."""
    scoring, listing, first = {}, {}, first_task(Folder.open(request.model))
    for task, own in for_each_task(request).items():
        to, folder = places(own, task, first)
        shared = {part.name: getattr(own, part.name) for part in fields(ModelRequest)}
        scoring[task] = PredictRequest(**shared, to=to, latest_only=own.latest_only)
        listing[task] = PredictRequest(**shared, to=folder / f"{day:%Y-%m-%d}.csv", worklist=asked)

    among_lists = predict.files_of(next(iter(listing.values()))).scores.with_name("night")
    with predict.work_folder(among_lists, request, "night") as work:
        plans, failures = retried(partial(_read, scoring, work))
        done = Night(failures=failures)

        def deliver(task: str, request: PredictRequest, summaries: dict[str, Summary]) -> None:
            logger.info("The %s of %s", "worklist" if request.worklist else "scores", task)
            # Another folder, for its lock alone: a `predict` may be writing to the same place.
            with predict.work_folder(predict.files_of(request).scores, request, "predict"):
                plan = predict.addressed(plans[task], request)
                with runners(plan) as runner:
                    run = predict.begin(plan, work, runner)
                    try:
                        predict.deliver(run, request, plan, until=asked.as_of)
                    finally:
                        summaries[task] = run.summary

        for task in plans:
            with failures.noted(task):
                deliver(task, listing[task], done.lists)
        for task in plans:
            if task in done.lists and _spoils_scores(done.lists[task]):
                logger.warning("warning: the scores of %s stay as they were.", task)
                continue
            with failures.noted(task):
                retried(partial(deliver, task, scoring[task], done.scores))
    return done
