"""`models`, `promote` and `rollback`, and the decision whether a new model is put to use."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ehrpipe.config.convert import to_tree
from ehrpipe.config.task import Landmarks, Task
from ehrpipe.engine.executor import Executor
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.evaluation.comparison import separate_losses
from ehrpipe.graphs import serving
from ehrpipe.registry import history
from ehrpipe.registry.promotions import Action, add_events
from ehrpipe.results.summary import by_outcome
from ehrpipe.stages.compare import CompareFacts
from ehrpipe.store.entries import intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

_WAIT_SECONDS = 3600  # for a run that holds the folder, which the log line names


def _unordered(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _unordered(value) for key, value in tree.items()}
    return frozenset(tree) if isinstance(tree, list) else tree


def _question(task: Task) -> Any:
    """Less its name, the order of its lists, and the place of its cohort table."""
    landmarks = task.landmarks
    if landmarks.kind == "table":
        landmarks = Landmarks(file=("cohort",), time=landmarks.time)
    return _unordered(to_tree(replace(task, name="", landmarks=landmarks)))


def _by_comparison(run: Executor, new: Record, rival: Record) -> tuple[Action, str]:
    settings, name = history.config_of(new).scoring, f"run {history.trained_in(rival)}"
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
    ours = by_outcome(new.entry(run.out, "evaluate").facts["metrics"])
    if losses := separate_losses(ours, by_outcome(rival.summary["metrics"]), margin):
        basis = "each on its own held-out landmarks"
        return "refused", f"It is clearly worse than {name}, {basis}: {'; '.join(losses)}."
    if found is None:
        return in_doubt, f"The files to compare it with {name} are missing or damaged."
    basis = "on the landmarks that both have and neither learnt from"
    return in_doubt, f"There are too few events to compare it with {name} {basis}."


def _told(found: CompareFacts, name: str, *, strict: bool) -> str:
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
    out, rule = run.out, history.config_of(new).scoring.promotion
    in_use = [record for record in reversed(history.runs_in_use(out).values()) if record]
    is_current = bool(in_use) and history.model_address(in_use[0]) == history.model_address(new)
    by_hand = f"`ehrpipe promote OUT {new.id}` uses it."
    if not is_current and (undone := history.rollback_of(out, new)):
        return "refused", f"It is the model of run {undone.run}, which was rolled back. {by_hand}"
    if rule == "always":
        return "promoted", "scoring.promotion is always."
    if rule == "manual":
        return "waiting", f"scoring.promotion is manual. {by_hand}"
    if is_current:
        return "promoted", f"It is the same model as that of run {history.trained_in(in_use[0])}."
    question = _question(history.config_of(new).task)
    for rival in in_use:
        if _question(history.config_of(history.trainer_of(out, rival)).task) != question:
            if rule == "if_not_worse":
                return "refused", f"It is for another task than the current model. {by_hand}"
        elif intact_entry(out.root / "store" / history.model_address(rival)):
            action, reason = _by_comparison(run, new, rival)
            return action, f"{reason} {by_hand}" if action == "refused" else reason
    return "promoted", "It is the first model for this task, or the only one that is intact."


@dataclass(frozen=True)
class ModelLine:
    run: str
    state: str  # current, damaged, replaced, or the last thing that was decided
    trained: str | None  # these three are None once `clean` has removed the model
    task: str | None
    auc: float | None  # on `held_out`, for the first outcome at the longest horizon
    reason: str


def models(root: Path) -> list[ModelLine]:
    out, lines = Folder.open(root), {}
    stored, current = history.stored_models(out), list(history.runs_in_use(out))[-1:]
    for event in history.model_events(out, stored):
        state: str = "replaced" if event.action == "promoted" else event.action
        if event.run in current:
            state = "current" if event.run in stored else "damaged"
        line = ModelLine(event.run, state, None, None, None, event.reason)
        if event.run in stored:
            summary = history.summary_of(stored[event.run])
            horizons = list(summary.metrics.get("horizons", {}).values())
            auc = horizons[-1]["auc"]["value"] if horizons and horizons[-1]["auc"] else None
            line = ModelLine(
                event.run, state, summary.finished, summary.task["name"], auc, event.reason
            )
        lines[event.run] = line
    return [lines[run] for run in sorted(lines)]


def _require_intact(out: Folder, record: Record) -> None:
    record.entry(out, history.model_label(record) or "").verified()


def promote(root: Path, run_id: str) -> str:
    """Gives the ID of the run that trained the model, which a later run may only have carried."""
    out = Folder.open(root)
    with out.locked("promote", _WAIT_SECONDS):
        record = history.latest_passed(out, "train", run_id)
        _require_intact(out, record)
        weights = {history.trained_in(record): history.weights_digest(out, record)}
        add_events(out, weights, "promoted", "Promoted by hand.")
    return history.trained_in(record)


def rollback(root: Path) -> str:
    """Gives the ID of the run whose model is current again."""
    out = Folder.open(root)
    with out.locked("rollback", _WAIT_SECONDS):
        earlier = history.rollback_model(out)
        if earlier is None:
            raise UsageError(
                f"{root} has no earlier model to go back to. `ehrpipe models` lists those it has."
            )
        _require_intact(out, earlier)
        in_use, run_id = history.runs_in_use(out), history.trained_in(earlier)
        *_, current = in_use.values()
        later = list(in_use)[list(in_use).index(run_id) + 1 :]
        address = current and history.model_address(current)
        given_up = {
            run: history.weights_digest(out, record) if record else None
            for run, record in in_use.items()
            if run in later or (record and history.model_address(record) == address)
        }
        add_events(out, given_up, "rolled back", f"Rolled back to run {run_id}.")
    return run_id
