"""A function for each command, whose parameters become its flags and whose docstring is its help.

Libraries are imported inside, so that --help answers at once.
"""

import json
import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from ehrpipe import api
from ehrpipe.cli.demo import demo
from ehrpipe.cli.terminal import show, show_run, show_summary, show_table, show_zip
from ehrpipe.durations import in_words, parse_days
from ehrpipe.engine.request import (
    POSITIONAL,
    AllowRare,
    Delivery,
    EvaluateRequest,
    ExistingOut,
    Limits,
    MonitorRequest,
    NoPrefect,
    Option,
    PredictRequest,
    PrepareRequest,
    Preset,
    RecalibrateRequest,
    Request,
    RunRequest,
    ServeRequest,
    TaskName,
    TrainRequest,
    ValidateRequest,
    Worklist,
)
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.locations import shown
from ehrpipe.report.formatting import counted

if TYPE_CHECKING:
    from ehrpipe.results.run import Run


def _show(run: "Run", out: Path) -> None:
    from ehrpipe.results.summary import Summary

    show_run(Summary.from_dict(run.summary), out)


def _process(request: ValidateRequest, no_prefect: bool) -> None:
    _show(api.process(request, prefect=not no_prefect), request.out)


def validate(request: ValidateRequest, no_prefect: NoPrefect = False) -> None:
    """Check a delivery and write the report."""
    _process(request, no_prefect)


def prepare(request: PrepareRequest, no_prefect: NoPrefect = False) -> None:
    """Validate, then write shards and labels."""
    _process(request, no_prefect)


def run(request: RunRequest, no_prefect: NoPrefect = False) -> None:
    """Validate, prepare, train and evaluate."""
    _process(request, no_prefect)


def init(
    data: Delivery,
    preset: Preset = None,
    config: Annotated[
        Path | None, Option("Where to write. Default: DATA/ehrpipe.yaml.", "FILE", Path)
    ] = None,
) -> None:
    """Draft ehrpipe.yaml from the tables' headers."""
    from ehrpipe.engine.plan import CONFIG_NAME
    from ehrpipe.sources.detect import detect_preset
    from ehrpipe.sources.draft import UNSETTLED, draft_mapping, draft_preset
    from ehrpipe.sources.listing import list_parts
    from ehrpipe.store.documents import write_text

    files = list_parts(data)
    beside = data / CONFIG_NAME if isinstance(data, Path) and data.is_dir() else None
    path = config or beside or Path(CONFIG_NAME)
    if path.exists():
        raise UsageError(f"{path} exists and was left as it is. Write elsewhere with --config.")
    preset = preset or detect_preset(files)
    text = draft_preset(preset) if preset else draft_mapping(files)
    try:
        write_text(path, text, 0o644)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Write elsewhere with --config.") from None
    show(f"Wrote {path}" + (f" for the preset {preset}" if preset else ""))
    for number, line in enumerate(text.splitlines(), start=1):
        if UNSETTLED in line:
            show(f"  line {number}: {line.strip()}")
    flag = "" if path == beside else f" --config {path}"
    show(f"Check it, then run: ehrpipe validate {shown(data)}{flag} --out OUT")


def _on_every_rank(lead: Callable[[], "Run"], out: Path) -> None:
    """Under torchrun, rank 0 keeps the record, and the others only take part in its trainings."""
    from ehrpipe.model.behrt.distributed import is_follower, leading, under_torchrun
    from ehrpipe.model.behrt.training import follow

    if under_torchrun():
        # A rank that waits for its peers runs no Python, so no handler could let torchrun stop it.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if is_follower():
        follow()
        return
    with leading():
        trained = lead()
    _show(trained, out)


def pretrain(
    request: Request,
    out: Annotated[
        Path | None, Option("The output folder. Without it, DATA is a prepared one.", "OUT", Path)
    ] = None,
    no_prefect: NoPrefect = False,
) -> None:
    """Pretrain the network that a folder's tasks start from. It needs no task."""
    lead = partial(api.pretrain_on, request, out, prefect=not no_prefect)
    _on_every_rank(lead, out or Path(shown(request.data)))


def train(
    request: TrainRequest, no_prefect: Annotated[bool, Option("It never uses Prefect.")] = False
) -> None:
    """Train and evaluate on a prepared folder. Needs no Prefect."""
    _on_every_rank(partial(api.train_on, request), request.out)


def predict(
    request: PredictRequest,
    asked: Worklist,
    worklist: Annotated[
        bool, Option("Rank the living who are still at risk, with reasons.")
    ] = False,
    subject: Annotated[
        str | None, Option("Score only this subject. Without --to, the risks are printed.", "ID")
    ] = None,
    no_prefect: NoPrefect = False,
) -> None:
    """Score new tables with a trained model."""
    from ehrpipe.commands.predict import files_of, planned

    if request.to is None and subject is None:
        raise UsageError("Say where the scores go with --to, or name one --subject.")
    request = replace(request, worklist=asked.if_wanted(worklist), subject=subject)
    scores = api.carry_out(planned(request), prefect=not no_prefect)
    if request.to is None:
        show_summary(scores.summary, {})
        show_table("Risks", scores.rows, None)
        return
    written = counted(len(scores.rows), "subjects" if worklist else "predictions")
    show_summary(scores.summary, {written: shown(request.to), "Report": files_of(request).report})


def models(out: ExistingOut, task: TaskName = None) -> None:
    """List the models of a folder, and why each is in use or is not."""
    lines = api.models(out, task=task)
    for line in lines:
        auc = "" if line.auc is None else f", held-out AUC {line.auc:.3f}"
        about = f"{line.task}, trained {line.trained[:10]}{auc}" if line.trained else "not stored"
        by = f" (by {line.by})" if line.by else ""
        show(f"{line.run}  {line.state:<11}  {about}\n        {line.reason}{by}")
        if line.differs:
            settings = (f"{key}={json.dumps(value)}" for key, value in line.differs.items())
            show(f"        Unlike the current model: {', '.join(settings)}")
        if gain := line.tuning_gain:
            difference = "{value:+.3f} ({low:+.3f} to {high:+.3f})".format(**gain)
            show(f"        AUC on tuning, less that of the current model: {difference}")
    if not lines:
        show(f"{out} has no model yet. Run `ehrpipe train`.")


def promote(
    out: ExistingOut,
    run: Annotated[str, Option("As `ehrpipe models` lists it.", "RUN", flag=POSITIONAL)],
    task: TaskName = None,
) -> None:
    """Make a run's model the one that scoring uses."""
    show(f"The model of run {api.promote(out, run, task=task)} is now current.")


def rollback(out: ExistingOut, task: TaskName = None) -> None:
    """Go back to the model that was in use before."""
    show(f"The model of run {api.rollback(out, task=task)} is current again.")


def evaluate(request: EvaluateRequest, no_prefect: NoPrefect = False) -> None:
    """Hold a trained model's risks against the outcomes of labelled tables."""
    from ehrpipe.commands.evaluate import planned

    show_run(api.carry_out(planned(request), prefect=not no_prefect), request.out)


def monitor(request: MonitorRequest, limits: Limits, no_prefect: NoPrefect = False) -> None:
    """Judge the risks that were issued, and fail if they lie outside the limits."""
    from ehrpipe.commands.monitor import planned

    show("\n".join(api.carry_out(planned(request, limits), prefect=not no_prefect).lines()))


def recalibrate(request: RecalibrateRequest, no_prefect: NoPrefect = False) -> None:
    """Write a model that ranks as before, and has the rates of labelled tables."""
    from ehrpipe.commands.recalibrate import planned

    summary = api.carry_out(planned(request), prefect=not no_prefect)
    show_summary(summary, {})
    assert summary.model and summary.evaluated
    show_zip(summary.model, request.to, summary.evaluated["warnings"])


def export_model(
    out: ExistingOut,
    to: Annotated[Path, Option("The file to write.", "ZIP", Path)],
    run: Annotated[str | None, Option("Whose model it is. Default: the current one.", "ID")] = None,
    allow_rare: AllowRare = False,
    task: TaskName = None,
) -> None:
    """Write a model as one zip, with a model card and no patient's rows."""
    from ehrpipe.commands.share import export_model as export

    show_zip(export(out, to, run, allow_rare=allow_rare, task=task), to)


def serve(request: ServeRequest) -> None:
    """Run a Prefect server, workers and the scheduled deployments."""
    from ehrpipe.flows.serve import serve as run_until_stopped

    run_until_stopped(request)


def inspect(
    out: ExistingOut,
    subject: Annotated[str, Option("As it is spelled in the source.", "ID")],
    everything: Annotated[bool, Option("Show long tables whole.", flag="--all")] = False,
    task: TaskName = None,
) -> None:
    """Trace one subject from source rows to risks. Prints patient data."""
    from ehrpipe.commands.inspect import trace

    for title, rows in trace(out, subject, task):
        show_table(title, rows, None if everything else 60)


def forget(
    out: ExistingOut,
    subject: Annotated[
        tuple[str, ...], Option("As it is spelled in the source. It may be repeated.", "ID", tuple)
    ],
) -> None:
    """Remove a subject from every stored row, score and list. Models stay."""
    show("\n".join(api.forget(out, subject).lines()))


def verify(out: ExistingOut) -> None:
    """Hash every stored file again."""
    from ehrpipe.commands import upkeep
    from ehrpipe.store.folder import Folder

    count, damaged = upkeep.verify(Folder.open(out))
    if damaged:
        raise DamagedOutputError(
            "\n".join([f"{out}: {len(damaged):,} of {count:,} files are damaged.", *damaged[:20]])
            + "\nRun the command that made them again, which repairs them. "
            "`ehrpipe clean` removes those of older runs."
        )
    show(f"All {count:,} files are whole.")


def clean(out: ExistingOut, keep: Annotated[int, Option("The newest runs.", least=1)] = 1) -> None:
    """Remove what no kept run, model or pin needs."""
    from ehrpipe.commands import upkeep
    from ehrpipe.store.folder import Folder

    done = upkeep.clean(Folder.open(out), keep)
    show(f"Removed {done.runs} runs and {done.entries} outputs ({done.bytes / 1e6:,.1f} MB).")


def simulate(
    folder: Annotated[Path, Option("Where to write the tables.", "DIR", Path, flag=POSITIONAL)],
    subjects: Annotated[int, Option("How many.", least=1)] = 2000,
    seed: Annotated[int, Option("The same seed gives the same bytes.", least=0)] = 0,
    scenario: Annotated[
        Literal["hospital", "signal", "noise", "benchmark", "ward"],
        Option("A hospital (the default), its bare hazard, none, a large volume, or hourly noise."),
    ] = "hospital",
) -> None:
    """Write a cohort with a known hazard, in MIMIC-IV's layout."""
    from ehrpipe.simulation.mimic import simulate as write

    rows = write(folder, subjects, seed=seed, scenario=scenario)
    show(f"Simulated {folder}: " + ", ".join(f"{n:,} {table}" for table, n in rows.items()))


def export_study(
    out: ExistingOut,
    to: Annotated[Path, Option("The folder to write.", "DIR", Path)],
    run: Annotated[str | None, Option("Default: the latest that has metrics.", "ID")] = None,
    min_count: Annotated[int | None, Option("Raises report.min_count.")] = None,
    task: TaskName = None,
) -> None:
    """Write Table 1, the figures, the coefficients and a TRIPOD+AI list, for a manuscript."""
    files = api.export_study(out, to, run=run, min_count=min_count, task=task)
    show(f"Wrote {len(files)} files. Start with {files[-1]}")


def export_meds(
    out: ExistingOut,
    to: Annotated[Path, Option("The folder to write.", "DIR", Path)],
    task: TaskName = None,
) -> None:
    """Write events, splits and labels as a MEDS data set."""
    from ehrpipe.commands.export_meds import export_meds as export

    facts = export(out, to, task)
    if facts["warning"]:
        show(facts["warning"], error=True)
    counts = f"{facts['subjects']:,} subjects, {facts['events']:,} events"
    show(f"Wrote {to}: {counts} (run {facts['run']})")
    for name, count in facts["censored_left_out"].items():
        outcome, _, days = name.rpartition("/")
        labels = f"labels of {outcome}" if outcome else "labels"
        horizon = in_words(parse_days(days))
        show(f"  {labels} at {horizon} leave out {count:,} landmarks, for lack of follow-up")
    if later := facts["later_left_out"]:
        show(f"  {later:,} held-out labels are left out, since their subjects were learnt from")


# In the order in which --help lists them.
COMMANDS = (
    demo,
    init,
    validate,
    prepare,
    pretrain,
    run,
    train,
    predict,
    evaluate,
    monitor,
    recalibrate,
    export_model,
    models,
    promote,
    rollback,
    inspect,
    forget,
    verify,
    clean,
    simulate,
    export_study,
    export_meds,
    serve,
)
