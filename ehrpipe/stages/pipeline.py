"""`validate`, `prepare` and `run`: the stages under the folder's lock, ending in a record."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Literal

from ehrpipe.config.convert import to_tree
from ehrpipe.errors import EhrpipeError
from ehrpipe.stages import training
from ehrpipe.stages.builder import Builder, Execute, Say, refuse_unused_cluster, run_here
from ehrpipe.stages.plan import Plan, make_plan
from ehrpipe.stages.preparation import judge_delivery, write_shards
from ehrpipe.stages.publishing import commit
from ehrpipe.stages.request import Request
from ehrpipe.stages.summary import Summary, finished, new_summary
from ehrpipe.store import records
from ehrpipe.store.entries import intact_entry
from ehrpipe.store.folder import Folder
from ehrpipe.store.records import Record
from ehrpipe.validation.checks import Check, Measure, as_check

Command = Literal["validate", "prepare", "run"]

_MODEL_STAGES = ("train", "predict", "evaluate")


def _carry_over(out: Folder, record: Record, good: Record) -> None:
    """Shards and a model stay current for as long as the data they were made from is unchanged."""

    def of(run: Record, *stages: str) -> dict[str, str]:
        return {k: v for k, v in run.outputs.items() if k.partition("/")[0] in stages}

    if of(record, "tokens", "vocabulary") != of(good, "tokens", "vocabulary"):
        return
    if not record.has("shards"):
        record.outputs |= of(good, "shards")
    addresses = of(good, *_MODEL_STAGES).values()
    whole = all(intact_entry(out.root / "store" / address) for address in addresses)
    if whole and of(record, "labels", "shards") == of(good, "labels", "shards"):
        record.outputs |= of(good, *_MODEL_STAGES)
        record.summary |= {key: good.summary[key] for key in ("metrics", "model")}


def _shard_check(out: Folder, record: Record, builder: Builder) -> Check:
    """Outside the cached verdict, since a disk can fail on any day."""
    if "shards" in builder.reruns:
        total = sum(len(entry.files) for entry in record.entries(out, "shards"))
        measure = Measure("shard_digests", builder.repaired.get("shards", 0), total)
    else:
        measure = Measure("shard_digests", *records.damage(out, record, "shards"))
    return as_check(measure, "warn" if measure.failed else "pass")


def _failed_training(out: Folder, record: Record, builder: Builder, error: Exception) -> Record:
    run_id = records.next_run_id(out)
    summary: Summary = record.summary | {"run": run_id, "metrics": {}, "model": None}
    return replace(record, id=run_id, summary=finished(summary, builder, error))


def process_plan(
    command: Command,
    plan: Plan,
    request: Request,
    out: Path,
    execute: Execute = run_here,
    say: Say = lambda _: None,
    on_record: Callable[[Folder, Record], None] = lambda *_: None,
) -> Record:
    """`on_record` is called for each committed record, passed or failed, while the lock is held."""
    config = plan.config
    refuse_unused_cluster(execute, config.execution)
    folder = Folder.create(out, shared=config.output.shared_with_group)
    with folder.locked(command, config.output.wait_seconds, say):
        records.repair_index(folder)
        earlier = list(islice(records.newest_first(folder, skip_damaged=True), 10))
        good = records.latest(folder, lambda record: record.passed, skip_damaged=True)
        builder = Builder(folder, execute, say, earlier, config.execution.workers)
        judged = judge_delivery(
            plan,
            builder,
            records.last_delivery(folder),
            accept_drift=request.accept_drift,
            data_docs=request.data_docs,
        )
        if judged.built and not judged.error and command != "validate":
            write_shards(judged.built, builder)
        run_id = records.next_run_id(folder)
        summary = finished(
            new_summary(run_id, command, config) | judged.summary, builder, judged.error
        )
        record = Record(run_id, to_tree(config), summary, dict(builder.outputs), judged.baseline)
        if good and not judged.error:
            _carry_over(folder, record, good)
        summary["checks"] = [*summary["checks"], _shard_check(folder, record, builder)]
        # Committed before training too, so that a training that fails leaves the shards usable.
        commit(folder, record)
        if command == "run" and not judged.error:
            try:
                record = training.train_stages(builder, record, config)
            except EhrpipeError as error:
                commit(folder, _failed_training(folder, record, builder, error))
                raise
            commit(folder, record)
        on_record(folder, record)
    if judged.error:
        raise type(judged.error)(f"{judged.error}\nReport: {out / 'report.html'}")
    return record


def process(command: Command, request: Request, out: Path, say: Say = lambda _: None) -> Record:
    """In this process, with no Prefect."""
    return process_plan(command, make_plan(request), request, out, say=say)
