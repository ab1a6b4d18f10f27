"""`models`, `promote` and `rollback`, and the decision whether a new model is put to use."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.config.convert import to_tree
from ehrpipe.config.settings import Config
from ehrpipe.engine.executor import Executor
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.facts import Estimate
from ehrpipe.registry import history
from ehrpipe.registry.promotions import Action, Event, Standings
from ehrpipe.store.entries import intact_entry
from ehrpipe.store.folder import WAIT_SECONDS, Folder
from ehrpipe.store.records import Record

# What compares models is imported where it is used, so that `promote` and `rollback` start at once.
if TYPE_CHECKING:
    from ehrpipe.registry.comparison import CompareFacts

logger = logging.getLogger(__name__)

_OF_THE_MODEL = ("splits", "inputs", "vocabulary", "model", "training")


def _by_comparison(run: Executor, new: Record, rival: Record) -> tuple[Action, str]:
    from ehrpipe.graphs import serving
    from ehrpipe.registry.comparison import separate_losses

    settings, name = history.config_of(new).scoring, f"run {rival.trained_in}"
    found, margin = None, settings.promotion_margin
    with suppress(DamagedOutputError):  # a copy for a GPU may lack the files
        found = serving.comparison(run, new, rival, margin).facts
    in_doubt: Action = "promoted" if settings.promotion == "unless_worse" else "refused"
    if found and found.gains:
        action: Action = "promoted" if found.result == "not worse" else in_doubt
        reason = _told(found, name, strict=in_doubt == "refused")
        if found.by_stored_risks:
            reason += " Each was scored on the records of its own run."
        return "refused" if found.result == "clearly worse" else action, reason
    ours = new.entry(run.out, "evaluate").facts["metrics"]["outcomes"]
    if losses := separate_losses(ours, rival.summary["metrics"]["outcomes"], margin):
        basis = "each on its own held-out landmarks"
        return "refused", f"It is clearly worse than {name}, {basis}: {'; '.join(losses)}."
    if found is None:
        return in_doubt, f"The files to compare it with {name} are missing or damaged."
    basis = "on the landmarks that both have and neither learnt from"
    if any(history.config_of(run).splits.folds for run in (new, rival)):
        return in_doubt, f"It cannot be paired with {name}, since splits.folds fits a model to all."
    return in_doubt, f"There are too few events to compare it with {name} {basis}."


def _told(found: "CompareFacts", name: str, *, strict: bool) -> str:
    opening = f"It is {found.result} than"
    if found.result in ("worse", "cannot tell") and not strict:
        opening = "It is not clearly worse than"
    elif found.result == "cannot tell":
        opening = "There are too few events to compare it with"
    return (
        f"{opening} {name} on {found.landmarks:,} landmarks that neither learnt from. "
        f"Gains, with 95% intervals: {'; '.join(found.gains)}."
    )


def decide(run: Executor, new: Record) -> tuple[Action, str]:
    """By the rule in `scoring.promotion`, for a run that has just trained."""
    out, config, standings = run.out, history.config_of(new), Standings.read(run.out)
    rule, by_hand = config.scoring.promotion, f"`ehrpipe promote OUT {new.id}` uses it."
    in_use = [record for record in reversed(standings.in_use(new.task).values()) if record]
    is_current = bool(in_use) and in_use[0].model_address == new.model_address
    if not is_current and (undone := standings.rollback_of(new)):
        return "refused", f"It is the model of run {undone.run}, which was rolled back. {by_hand}"
    if rule == "always":
        return "promoted", "scoring.promotion is always."
    if rule == "manual":
        return "waiting", f"scoring.promotion is manual. {by_hand}"
    if is_current:
        return "promoted", f"It is the same model as that of run {in_use[0].trained_in}."
    alike = [
        rival
        for rival in in_use
        if history.question(history.config_of(history.trainer_of(out, rival)).task)
        == history.question(config.task)
    ]
    if in_use and in_use[0] not in alike:
        changed = f'The task "{new.task}" was defined otherwise in run {in_use[0].trained_in}.'
        if rule == "if_not_worse":
            return "refused", f"{changed} So it is for another task than that model. {by_hand}"
        logger.warning("warning: %s To keep a model for each, give each a task.name.", changed)
    for rival in alike:
        if intact_entry(out.root / "store" / rival.model_address):
            action, reason = _by_comparison(run, new, rival)
            return action, f"{reason} {by_hand}" if action == "refused" else reason
    return "promoted", "It is the first model for this task as defined, or the only intact one."


@dataclass(frozen=True)
class ModelLine:
    run: str
    state: str  # current, damaged, replaced, or the last thing that was decided
    trained: str | None  # None once `clean` has removed the model, as is `auc`
    task: str
    auc: float | None  # on `held_out`, for the first outcome at the longest horizon
    reason: str
    by: str | None = None  # who made that decision
    # Against the task's current model
    differs: dict[str, Any] = field(default_factory=dict)  # this one's settings, by dotted key
    tuning_gain: Estimate | None = None  # in AUC, for the same outcome and horizon as `auc`


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _differences(config: Config, other: Config) -> dict[str, Any]:
    """Of what can change a model. A mapping or a task may list patients, and is only named."""
    ours, theirs = to_tree(config), to_tree(other)
    found = {name: "another" for name in ("source", "task") if ours[name] != theirs[name]}
    ours, theirs = (dict(_flat({n: tree[n] for n in _OF_THE_MODEL})) for tree in (ours, theirs))
    return found | {k: ours.get(k) for k in ours | theirs if ours.get(k) != theirs.get(k)}


def _against(out: Folder, line: ModelLine, record: Record, current: Record) -> ModelLine:
    from ehrpipe.registry.tuning import auc_gain

    config, other = (history.config_of(history.trainer_of(out, run)) for run in (record, current))
    gain = None
    is_alike = history.question(config.task) == history.question(other.task) and (
        config.task.outcome_names[0] == other.task.outcome_names[0]
    )
    if is_alike and record.has("tuning") and current.has("tuning"):
        with suppress(DamagedOutputError):  # `verify` reports it
            entries = record.entry(out, "tuning"), current.entry(out, "tuning")
            gain = auc_gain(*entries, max(config.task.outcome_horizons[0]))
    return replace(line, differs=_differences(config, other), tuning_gain=gain)


def models(root: Path, task: str | None = None) -> list[ModelLine]:
    out = Folder.open(root)
    standings, task, lines = Standings.read(out), history.named_task(out, task), {}
    current = {name: list(standings.in_use(name))[-1] for name in standings.tasks_in_use}
    for event in (event for event in standings.events if task in (None, event.task)):
        record, trained, auc = standings.models.get(event.run), None, None
        state: str = "replaced" if event.action == "promoted" else event.action
        if event.run in current.values():
            state = "current" if record else "damaged"
        if record:
            trained = record.summary["finished"]
            horizons = list(record.summary["metrics"].get("horizons", {}).values())
            auc = horizons[-1]["auc"]["value"] if horizons and horizons[-1]["auc"] else None
        told = event.reason, event.by
        lines[event.run] = ModelLine(event.run, state, trained, event.task, auc, *told)
    for run, line in lines.items():
        record, rival = (standings.models.get(one) for one in (run, current.get(line.task, "")))
        if record and rival and line.state != "current":
            lines[run] = _against(out, line, record, rival)
    return [lines[run] for run in sorted(lines)]


def promotions(root: Path, task: str | None = None) -> list[Event]:
    """Every decision about a model, oldest first."""
    out = Folder.open(root)
    name = history.named_task(out, task)
    return [event for event in Standings.read(out).events if name in (None, event.task)]


def _require_intact(out: Folder, record: Record) -> None:
    record.entry(out, record.model_label or "").verified()


def promote(root: Path, run_id: str, task: str | None = None) -> str:
    """Gives the ID of the run that trained the model, which a later run may only have carried."""
    out = Folder.open(root)
    with out.locked("promote", WAIT_SECONDS):
        record = history.latest_passed(out, "train", run_id, task)
        _require_intact(out, record)
        trained = {record.trained_in: record}
        Standings.read(out).add(record.task, trained, "promoted", "Promoted by hand.")
    return record.trained_in


def rollback(root: Path, task: str | None = None) -> str:
    """Gives the ID of the run whose model is current again."""
    out = Folder.open(root)
    with out.locked("rollback", WAIT_SECONDS):
        standings = Standings.read(out)
        task = history.task_to_serve(standings, task)
        if task is None or (earlier := standings.previous(task)) is None:
            raise UsageError(
                f"{root} has no earlier model to go back to. `ehrpipe models` lists those it has."
            )
        _require_intact(out, earlier)
        in_use, run_id = standings.in_use(task), earlier.trained_in
        *_, current = in_use.values()
        later = list(in_use)[list(in_use).index(run_id) + 1 :]
        address = current and current.model_address
        given_up = {
            run: record
            for run, record in in_use.items()
            if run in later or (record and record.model_address == address)
        }
        standings.add(task, given_up, "rolled back", f"Rolled back to run {run_id}.")
    return run_id
