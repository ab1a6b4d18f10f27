"""`models`, `promote` and `rollback`, and the decision whether a new model is put to use."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ehrpipe.config.convert import to_tree
from ehrpipe.engine.executor import Executor
from ehrpipe.errors import UsageError
from ehrpipe.results import history
from ehrpipe.results.promotions import Action, add_events
from ehrpipe.stages import graph
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record

_WAIT_SECONDS = 3600  # for a run that holds the folder, which the log line names


def _why_not_comparable(current: Record, new: Record) -> str | None:
    ours, theirs = history.config_of(new), history.config_of(current)
    if to_tree(ours.task) | {"name": ""} != to_tree(theirs.task) | {"name": ""}:
        return "It is for another task than the current model."
    codes = {name: block.code for name, block in ours.source.events.items()}
    if any(codes.get(name, b.code) != b.code for name, b in theirs.source.events.items()):
        return "Its mapping spells codes otherwise, which would be unfair to the current model."
    if find_spec("polars") is None:
        return "Comparing it with the current model needs Polars, which is not installed here."
    return None


def decide(run: Executor, new: Record) -> tuple[Action, str]:
    """By the rule in `scoring.promotion`, for a run that has just trained."""
    settings = history.config_of(new).scoring
    if settings.promotion == "always":
        return "promoted", "scoring.promotion is always."
    if settings.promotion == "manual":
        return "waiting", f"scoring.promotion is manual. `ehrpipe promote OUT {new.id}` uses it."
    current = history.current_model(run.out)
    if current is None:
        return "promoted", "It is the first model."
    if history.model_address(current) == history.model_address(new):
        return "promoted", f"It is the same model as that of run {history.trained_in(current)}."
    if reason := _why_not_comparable(history.trainer_of(run.out, current), new):
        return "refused", reason
    found = graph.comparison(run, new, current, settings.promotion_margin).facts
    rival = history.trained_in(current)
    basis = f"run {rival} on {found.landmarks:,} landmarks that neither learnt from"
    gains = f" Gains, with 95% intervals: {'; '.join(found.gains)}." if found.gains else ""
    if found.result == "cannot tell":
        return "refused", f"There are too few events to compare it with {basis}.{gains}"
    action: Action = "refused" if found.result == "worse" else "promoted"
    return action, f"It is {found.result} than {basis}.{gains}"


@dataclass(frozen=True)
class ModelLine:
    run: str
    state: str  # current, replaced, or the last thing that was decided
    trained: str | None  # these three are None once `clean` has removed the model
    task: str | None
    auc: float | None  # on `held_out`, for the first outcome at the longest horizon
    reason: str


def models(root: Path) -> list[ModelLine]:
    out, lines = Folder.open(root), {}
    stored, current = history.stored_models(out), history.current_model(out)
    for event in history.model_events(out, stored):
        state: str = "replaced" if event.action == "promoted" else event.action
        if current and event.run == history.trained_in(current):
            state = "current"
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
        add_events(out, [history.trained_in(record)], "promoted", "Promoted by hand.")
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
        in_use, run_id = history.models_in_use(out), history.trained_in(earlier)
        address = history.model_address(in_use[-1])
        given_up = [history.trained_in(r) for r in in_use if history.model_address(r) == address]
        add_events(out, given_up, "rolled back", f"Rolled back to run {run_id}.")
    return run_id
