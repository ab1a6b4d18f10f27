"""The commands as Python functions.

Libraries are imported inside, so that `import ehrpipe` is quick and works on a bare GPU image.
"""

import json
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

from ehrpipe.engine.request import (
    EvaluateRequest,
    Limits,
    MonitorRequest,
    PredictRequest,
    PrepareRequest,
    PretrainRequest,
    RecalibrateRequest,
    Request,
    RunRequest,
    TrainRequest,
    ValidateRequest,
    Worklist,
    with_options,
)
from ehrpipe.errors import UsageError

if TYPE_CHECKING:
    import polars as pl

    from ehrpipe.commands.promote import ModelLine
    from ehrpipe.engine.plan import Planned
    from ehrpipe.model.scoring import Scorer
    from ehrpipe.registry.forgotten import Forgotten
    from ehrpipe.registry.promotions import Event
    from ehrpipe.results.run import Run
    from ehrpipe.results.summary import Summary

logger = logging.getLogger(__name__)

Asked = TypeVar("Asked")
Result = TypeVar("Result")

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


def _overrides(settings: Settings | None) -> tuple[str, ...]:
    if isinstance(settings, Mapping):
        texts = (json.dumps(value, default=str, ensure_ascii=False) for value in settings.values())
        return tuple(f"{key}={text}" for key, text in zip(settings, texts, strict=True))
    return (settings,) if isinstance(settings, str) else tuple(settings or ())


def _text(given: Location | int | None) -> str | None:
    return None if given is None else str(given)


def _request(kind: type[Asked], arguments: Mapping[str, Any]) -> Asked:
    """`arguments` are a function's `locals()`, so each is spelled only in its signature."""
    options = arguments.get("options", {})
    for name in options.keys() - DeliveryOptions.__optional_keys__:
        known = ", ".join(DeliveryOptions.__annotations__)
        raise TypeError(f'There is no argument "{name}". The options are: {known}.')
    given = {**arguments, **options}
    return with_options(kind, given | {"overrides": _overrides(given.get("settings"))})


def carry_out(planning: AbstractContextManager["Planned[Result]"], *, prefect: bool) -> Result:
    """Plans a command, and only then starts what it runs on."""
    from ehrpipe.engine.executor import Runner

    with planning as job:
        if not prefect:
            if job.plan.config.execution.dask_address:
                raise UsageError(
                    "execution.dask_address: jobs reach Dask through Prefect. Leave out "
                    "--no-prefect (in Python, give prefect=True), or remove the setting."
                )
            return job.run(Runner())
        from ehrpipe.flows.serve import server_for_command

        with server_for_command(job.plan.config.execution):
            from ehrpipe.flows.pipelines import run_as_flow

            return run_as_flow(job)


def open_run(out: Location, run: str | int | None = None, *, task: Location | None = None) -> "Run":
    """Open the latest run of an output folder or of one of its tasks, or the run that is named."""
    from ehrpipe.results.run import Run

    return Run(Path(out), _text(run), _text(task))


def process(request: ValidateRequest, *, prefect: bool) -> "Run":
    """`validate`, `prepare`, `pretrain` or `run`."""
    from ehrpipe.commands.prepare import planned

    return open_run(request.out, carry_out(planned(request), prefect=prefect).id)


def validate(
    data: DataSource, out: Location, *, prefect: bool = False, **options: Unpack[DeliveryOptions]
) -> "Run":
    """Check a delivery and write the report. Raises `DataError` if the data fails."""
    return process(_request(ValidateRequest, locals()), prefect=prefect)


def prepare(
    data: DataSource, out: Location, *, prefect: bool = False, **options: Unpack[DeliveryOptions]
) -> "Run":
    """Validate, then write shards and labels."""
    return process(_request(PrepareRequest, locals()), prefect=prefect)


def run(
    data: DataSource, out: Location, *, prefect: bool = False, **options: Unpack[DeliveryOptions]
) -> "Run":
    """Validate, prepare, train and evaluate."""
    return process(_request(RunRequest, locals()), prefect=prefect)


def train(
    out: Location,
    *,
    run: str | int | None = None,
    settings: Settings = (),
    task: Location | None = None,
) -> "Run":
    """Train and evaluate on the latest prepared run of a folder, or on the one that is named."""
    return train_on(_request(TrainRequest, locals()))


def train_on(request: TrainRequest) -> "Run":
    from ehrpipe.commands.train import train as train_folder
    from ehrpipe.engine.executor import Runner

    return open_run(request.out, train_folder(request, Runner()).id)


def pretrain(
    data: DataSource,
    out: Location | None = None,
    *,
    prefect: bool = False,
    **options: Unpack[DeliveryOptions],
) -> "Run":
    """Prepare and pretrain, with no task. Without `out`, `data` is a prepared output folder."""
    return pretrain_on(_request(Request, locals()), out, prefect=prefect)


def pretrain_on(request: Request, out: Location | None, *, prefect: bool) -> "Run":
    from ehrpipe.commands.pretrain import pretrain as pretrain_folder
    from ehrpipe.engine.executor import Runner
    from ehrpipe.store.folder import MARKER

    if out is not None:
        return process(PretrainRequest(**vars(request), out=Path(out)), prefect=prefect)
    folder = request.data
    if not (isinstance(folder, Path) and (folder / MARKER).exists()):
        raise UsageError("Give the tables with --out OUT, or else a prepared output folder.")
    if request.preset or request.config or request.accept_drift or request.data_docs:
        raise UsageError("A prepared folder takes only --task and --set. Leave out the rest.")
    asked = TrainRequest(folder, None, request.overrides, request.task)
    return open_run(folder, pretrain_folder(asked, Runner()).id)


def _log_warnings(summary: "Summary") -> None:
    """A frame or a model says nothing of them, and there may be no report either."""
    from ehrpipe.results.wording import describe_checks

    lines = describe_checks(check for check in summary.checks if check["status"] == "warn")
    for line in (*lines, *(summary.evaluated["warnings"] if summary.evaluated else ())):
        logger.warning("%s", line)


def predict(
    data: DataSource,
    model: "Location | Model",
    to: Location | None = None,
    *,
    subject: str | int | None = None,
    latest: bool = False,
    embeddings: bool = False,
    worklist: bool = False,
    as_of: str | date | None = None,
    top: int | None = None,
    reasons: int | None = None,
    outcome: str | None = None,
    horizon: float | str | None = None,
    prefect: bool = False,
    **options: Unpack[DeliveryOptions],
) -> "pl.DataFrame":
    """Score new tables. With `to`, the scores are also written there, with their report."""
    from ehrpipe.commands.predict import planned

    asked = _request(Worklist, locals()).if_wanted(worklist)
    path = model._path if isinstance(model, Model) else model
    request = _request(PredictRequest, locals() | {"model": path, "latest_only": latest})
    if isinstance(model, Model):
        request = model._as_loaded(request, prefect=prefect)
    request = replace(request, worklist=asked, subject=_text(subject))
    scores = carry_out(planned(request), prefect=prefect)
    _log_warnings(scores.summary)
    return scores.rows


def models(out: Location, *, task: Location | None = None) -> list["ModelLine"]:
    """Every model that was trained in a folder, oldest first, with what became of it."""
    from ehrpipe.commands import promote as command

    return command.models(Path(out), _text(task))


def promote(out: Location, run: str | int, *, task: Location | None = None) -> str:
    """Make the model of this run the current one. Gives the ID of the run that trained it."""
    from ehrpipe.commands import promote as command

    return command.promote(Path(out), str(run), _text(task))


def rollback(out: Location, *, task: Location | None = None) -> str:
    """Go back to the model that was in use before the current one. Gives its run's ID."""
    from ehrpipe.commands import promote as command

    return command.rollback(Path(out), _text(task))


def promotions(out: Location, *, task: Location | None = None) -> list["Event"]:
    """Every promotion, refusal and rollback, oldest first, with who made it."""
    from ehrpipe.commands import promote as command

    return command.promotions(Path(out), _text(task))


def issued(out: Location, *, task: Location | None = None) -> "pl.DataFrame":
    """A row for each time that scores or a worklist were issued."""
    from ehrpipe.registry.issued import list_issued

    return list_issued(Path(out), _text(task))


def issued_scores(
    out: Location,
    issue: str | None = None,
    *,
    subject: str | int | None = None,
    task: Location | None = None,
) -> "pl.DataFrame":
    """The rows of one issue, by default the newest, or else a subject's rows in every issue."""
    from ehrpipe.registry.issued import read_issued

    return read_issued(Path(out), issue, _text(subject), _text(task))


def forget(out: Location, subject: str | int | Iterable[str | int]) -> "Forgotten":
    """Remove one subject, or several, from every stored row, score and list. Models stay."""
    from ehrpipe.commands.forget import forget as remove

    if isinstance(subject, str) or not isinstance(subject, Iterable):
        subject = [subject]
    return remove(Path(out), [str(one) for one in subject])


def evaluate(
    data: DataSource,
    model: Location,
    out: Location,
    *,
    from_date: str | date | None = None,
    prefect: bool = False,
    **options: Unpack[DeliveryOptions],
) -> "Run":
    """Hold a trained model's risks against the outcomes of labelled tables."""
    from ehrpipe.commands.evaluate import planned

    summary = carry_out(planned(_request(EvaluateRequest, locals())), prefect=prefect)
    _log_warnings(summary)
    return open_run(out, summary.run)


def monitor(
    data: DataSource,
    model: Location,
    out: Location,
    *,
    from_date: str | date | None = None,
    prefect: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Judge the risks that were issued. Raises `DataError` if they lie outside the limits.

    `options` are those of `evaluate`, and the limits, such as `min_auc`.
    """
    from ehrpipe.commands.monitor import planned

    limits = {one.name: options.pop(one.name) for one in fields(Limits) if one.name in options}
    planning = planned(_request(MonitorRequest, locals()), with_options(Limits, limits))
    return carry_out(planning, prefect=prefect).to_dict()


def recalibrate(
    data: DataSource,
    model: Location,
    to: Location,
    *,
    from_date: str | date | None = None,
    allow_rare: bool = False,
    prefect: bool = False,
    **options: Unpack[DeliveryOptions],
) -> "Model":
    """Write a zip whose model ranks as before, and has the rates of these tables."""
    from ehrpipe.commands.recalibrate import planned

    _log_warnings(carry_out(planned(_request(RecalibrateRequest, locals())), prefect=prefect))
    return load_model(to)


def export_model(
    out: Location,
    to: Location,
    *,
    run: str | int | None = None,
    allow_rare: bool = False,
    task: Location | None = None,
) -> "Model":
    """Write an output folder's current model, or that of the named run, as one zip."""
    from ehrpipe.commands.share import export_model as export
    from ehrpipe.report.card import privacy_warnings

    about = export(Path(out), Path(to), _text(run), allow_rare=allow_rare, task=_text(task))
    for line in privacy_warnings(about["privacy"]):
        logger.warning("%s", line)
    return load_model(to)


def export_study(
    out: Location,
    to: Location,
    *,
    run: str | int | None = None,
    min_count: int | None = None,
    task: Location | None = None,
) -> list[Path]:
    """Write the tables, figures and checklist of a manuscript into a folder. Gives the files."""
    from ehrpipe.commands.export_study import export_study as export

    return export(Path(out), Path(to), _text(run), _text(task), min_count)


class Model:
    """The model as it was when it was loaded, whatever then happens to its zip or folder.

    `card` is its model card in Markdown, and `summary` what a run's summary says under `model`.
    """

    def __init__(self, path: Path, run_id: str | None, task: str | None) -> None:
        from ehrpipe.commands.share import describe_model

        self.summary, self.card, self._run = describe_model(path, run_id, task)
        self._path = path.absolute()
        if self._run is None:
            self._path = Path(shutil.copy(path, self._new_folder()))

    def __repr__(self) -> str:
        return f"<Model of run {self.summary['run']} in {self._path.name}>"

    def _repr_markdown_(self) -> str:
        return self.card

    def predict(
        self, data: DataSource, to: Location | None = None, **options: Any
    ) -> "pl.DataFrame":
        """As `ehrpipe.predict`, with the same keywords."""
        return predict(data, self, to, **options)

    def _new_folder(self) -> Path:
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    @cached_property
    def _scorer(self) -> "Scorer":
        from ehrpipe.registry.model_copy import find_model, keep_from_clean, take_model

        scorer = take_model(find_model(self._path), self._run, self._new_folder())
        keep_from_clean(scorer)
        return scorer

    def _as_loaded(self, request: PredictRequest, *, prefect: bool) -> PredictRequest:
        if self._run:
            request = replace(request, overrides=(*request.overrides, f"scoring.model={self._run}"))
        # A cluster's workers need a copy of their own, and a task that is named must be checked.
        return request if prefect or request.task else replace(request, opened=self._scorer)


def load_model(
    model: Location, run: str | int | None = None, *, task: Location | None = None
) -> Model:
    """From a model's zip, or from an output folder: its current model, or the named run's."""
    return Model(Path(model), _text(run), _text(task))
