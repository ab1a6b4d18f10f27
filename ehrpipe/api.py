"""The commands as Python functions. The command line only parses for them and prints.

Libraries are imported inside, so that `import ehrpipe` is quick and works on a bare GPU image.
"""

import json
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from ehrpipe.engine.request import Request, Scoring, asked_worklist
from ehrpipe.locations import as_data

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.commands.predict import Scores
    from ehrpipe.commands.prepare import Command
    from ehrpipe.commands.promote import ModelLine
    from ehrpipe.results.run import Run

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
DataSource = Location | Mapping[str, Any]  # a path, a URL, or Polars or pandas frames by name
Settings = Mapping[str, Any] | Sequence[str]  # {"model.size": "tiny"}, or ["model.size=tiny"]


class DeliveryOptions(TypedDict, total=False):
    """The keywords of every function that is given `data`. Each is a flag of the command too."""

    preset: str | None
    config: Location | None
    task: Location | None
    settings: Settings
    accept_drift: bool
    data_docs: bool
    prefect: bool  # run as a Prefect flow; False by default


def _overrides(settings: Settings | None) -> tuple[str, ...]:
    if isinstance(settings, Mapping):
        texts = (json.dumps(value, default=str, ensure_ascii=False) for value in settings.values())
        return tuple(f"{key}={text}" for key, text in zip(settings, texts, strict=True))
    return (settings,) if isinstance(settings, str) else tuple(settings or ())


def _request(data: DataSource, options: DeliveryOptions) -> Request:
    for name in options.keys() - DeliveryOptions.__optional_keys__:
        known = ", ".join(DeliveryOptions.__annotations__)
        raise TypeError(f'There is no argument "{name}". The options are: {known}.')
    config, task = options.get("config"), options.get("task")
    return Request(
        as_data(data),
        options.get("preset"),
        Path(config) if config else None,
        os.fspath(task) if task else None,
        _overrides(options.get("settings")),
        options.get("accept_drift", False),
        options.get("data_docs", False),
    )


def open_run(out: Location, run: str | int | None = None) -> "Run":
    """Open the latest run in an output folder, or the one that is named."""
    from ehrpipe.results.run import Run

    return Run(Path(out), None if run is None else str(run))


def _run_pipeline(
    command: "Command", data: DataSource, out: Location, options: DeliveryOptions
) -> "Run":
    from ehrpipe.commands.prepare import run_pipeline
    from ehrpipe.engine.executor import Runner
    from ehrpipe.engine.plan import make_plan

    plan = make_plan(_request(data, options))
    if options.get("prefect"):
        from ehrpipe.flows.server.local import run_pipeline_flow

        return open_run(out, run_pipeline_flow(command, plan, Path(out)).id)
    return open_run(out, run_pipeline(command, plan, Path(out), Runner()).id)


def validate(data: DataSource, out: Location, **options: Unpack[DeliveryOptions]) -> "Run":
    """Check a delivery and write the report. Raises `DataError` if the data fails."""
    return _run_pipeline("validate", data, out, options)


def prepare(data: DataSource, out: Location, **options: Unpack[DeliveryOptions]) -> "Run":
    """Validate, then write shards and labels."""
    return _run_pipeline("prepare", data, out, options)


def run(data: DataSource, out: Location, **options: Unpack[DeliveryOptions]) -> "Run":
    """Validate, prepare, train and evaluate."""
    return _run_pipeline("run", data, out, options)


def train(out: Location, *, run: str | int | None = None, settings: Settings = ()) -> "Run":
    """Train and evaluate on the latest prepared run of a folder, or on the one that is named."""
    from ehrpipe.commands.train import train as train_folder
    from ehrpipe.engine.executor import Runner

    run_id = None if run is None else str(run)
    return open_run(out, train_folder(Path(out), _overrides(settings), run_id, Runner()).id)


def score_delivery(data: DataSource, scoring: Scoring, options: DeliveryOptions) -> "Scores":
    from ehrpipe.commands.predict import planned, predict
    from ehrpipe.engine.executor import Runner

    with planned(_request(data, options), scoring) as job:
        if options.get("prefect"):
            from ehrpipe.flows.server.local import run_score_flow

            return run_score_flow(job)
        return predict(job, Runner())


def predict(
    data: DataSource,
    model: Location,
    to: Location | None = None,
    *,
    latest: bool = False,
    embeddings: bool = False,
    worklist: bool = False,
    as_of: str | date | None = None,
    top: int | None = None,
    reasons: int | None = None,
    outcome: str | None = None,
    horizon: int | None = None,
    **options: Unpack[DeliveryOptions],
) -> "pl.DataFrame":
    """Score new tables. With `to`, the scores are also written there, with their report."""
    from ehrpipe.results.wording import describe_checks

    asked = asked_worklist(worklist, as_of, top, reasons, outcome, horizon)
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(to or Path(scratch, "scores.parquet"))
        scoring = Scoring(
            Path(model), target, latest, embeddings, keeps_files=to is not None, worklist=asked
        )
        scores = score_delivery(data, scoring, options)
    # The frame says nothing of them, and without `to` there is no report either.
    for line in describe_checks(c for c in scores.summary.checks if c["status"] == "warn"):
        logger.warning("%s", line)
    return scores.rows


def models(out: Location) -> list["ModelLine"]:
    """Every model that was trained in a folder, oldest first, with what became of it."""
    from ehrpipe.commands import promote as command

    return command.models(Path(out))


def promote(out: Location, run: str | int) -> str:
    """Make the model of this run the current one. Gives the ID of the run that trained it."""
    from ehrpipe.commands import promote as command

    return command.promote(Path(out), str(run))


def rollback(out: Location) -> str:
    """Go back to the model that was in use before the current one. Gives its run's ID."""
    from ehrpipe.commands import promote as command

    return command.rollback(Path(out))
