"""`validate` and `prepare`, and `pretrain` and `run`, which go on from a prepared delivery."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from ehrpipe.commands.checking import check_delivery
from ehrpipe.commands.pretrain import pretrain_network
from ehrpipe.commands.recording import RunRecording, recording
from ehrpipe.commands.train import train_model
from ehrpipe.engine.executor import Runner
from ehrpipe.engine.plan import Plan, Planned, make_plan
from ehrpipe.engine.request import ValidateRequest
from ehrpipe.errors import DamagedOutputError
from ehrpipe.graphs import learning
from ehrpipe.graphs.cross_validation import prepare_folds
from ehrpipe.registry import history
from ehrpipe.store import records
from ehrpipe.store.entries import Entry, intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.tables.ingest import kept_rows
from ehrpipe.validation.checks import Measure, as_check


def _same(out: Folder, record: Record, other: Record, *stages: str) -> bool:
    """By their files, less the rows set aside. Another release stores them under other keys."""

    def files(run: Record) -> dict[str, object]:
        found = {label: out.root / "store" / at for label, at in run.of(*stages).items()}
        try:
            return {label: kept_rows(Entry.open(at)).files for label, at in found.items()}
        except DamagedOutputError:
            return {"damaged": run.id}

    return record.of(*stages) == other.of(*stages) or files(record) == files(other)


def _last_delivery(run: RunRecording, stage: str) -> Record | None:
    """The task's own, which no other task can move. A task's first run takes the folder's."""
    out = run.executor.out
    own = history.last_delivery(out, stage, run.config.task.name)
    return own or history.last_delivery(out, stage)


def _inherit(run: RunRecording, *, with_metrics: bool) -> None:
    """Shards and a model stay current for as long as the data they were made from is unchanged."""
    out = run.executor.out
    sharded = _last_delivery(run, "shards")
    if sharded and not run.record().has("shards"):
        same = _same(out, run.record(), sharded, "ingest", "tokens", "vocabulary")
        run.inherited |= sharded.of("shards") if same else {}
    trained = history.latest_trained(out, run.config.task.name)
    if trained is None or history.config_of(trained).task != run.config.task:
        return  # the labels alone do not tell, since they are the same for all horizons
    splits = history.config_of(trained).splits
    if (splits.folds or run.config.splits.folds) and splits != run.config.splits:
        return  # the run's own labels are the same for any number of folds
    if not _same(out, run.record(), trained, "vocabulary", "labels", "shards"):
        return
    model = trained.of(*learning.MODEL_STAGES)
    if all(intact_entry(out.root / "store" / address) for address in model.values()):
        run.inherited |= model
        if with_metrics:
            earlier = history.summary_of(trained)
            run.summary = replace(run.summary, metrics=earlier.metrics, model=earlier.model)


def _check_shards(run: RunRecording) -> None:
    """Outside the cached verdict, since a disk can fail on any day."""
    executor, record = run.executor, run.record()
    if "shards" in executor.tallies:
        total = sum(len(entry.files) for entry in record.entries(executor.out, "shards"))
        measure = Measure("shard_digests", executor.repaired.get("shards", 0), total)
    else:
        measure = Measure("shard_digests", *records.damage(executor.out, record, "shards"))
    check = as_check(measure, "warn" if measure.failed else "pass")
    run.summary = replace(run.summary, checks=[*run.summary.checks, check])


def _process(run: RunRecording, plan: Plan, command: str) -> None:
    checked, refusal = check_delivery(run, plan, _last_delivery(run, "profile"))
    run.baseline = checked.baseline.profile.address if checked.baseline.profile else None
    if not refusal:
        if command != "validate":
            checked.shards(run.executor)
        _inherit(run, with_metrics=command != "run")
        if run.record().has("shards"):
            checked.futures(run.executor)
            prepare_folds(run.executor, plan, checked)
        if plan.has_task:
            learning.indices(run.executor, run.record())  # here, where Polars is
    _check_shards(run)
    if refusal:
        raise refusal
    if command == "run":
        train_model(run)
    elif command == "pretrain":
        pretrain_network(run)


@contextmanager
def planned(
    request: ValidateRequest, on_passed: Callable[[Record], None] = lambda _: None
) -> Iterator[Planned[Record]]:
    """`on_passed` is called while the folder is still locked."""
    plan, command = make_plan(request), request.command

    def record(runner: Runner) -> Record:
        out = Folder.create(request.out, shared=plan.config.output.shared_with_group)
        with out.locked(command, plan.config.output.wait_seconds):
            with recording(
                out, command, plan.config, runner, request.out, task_is_named=plan.task_is_named
            ) as run:
                _process(run, plan, command)
            on_passed(run.record())
        return run.record()

    yield Planned(plan, record)
