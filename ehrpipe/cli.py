"""The command line. Heavy libraries are imported inside the commands, so that --help is quick."""

import errno
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from ehrpipe import __version__
from ehrpipe.errors import DamagedOutputError, EhrpipeError, UsageError
from ehrpipe.stages.launch import under_torchrun
from ehrpipe.stages.request import Request
from ehrpipe.terminal import progress, show, show_run, show_summary, show_table

if TYPE_CHECKING:
    from ehrpipe.stages.pipeline import Command
    from ehrpipe.stages.plan import Plan

DEMO_SUBJECTS = 2000

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[Path, Argument(metavar="DATA", help="A folder or zip of tables.")]
OutFolder = Annotated[Path, Argument(metavar="OUT", help="An output folder.")]
Out = Annotated[Path, Option("--out", help="The output folder.")]
Preset = Annotated[
    str | None, Option(help="mimic-iv, mimic-iii, omop, synthea or meds. Detected if not given.")
]
ConfigFile = Annotated[Path | None, Option("--config", help="Default: DATA/ehrpipe.yaml.")]
Task = Annotated[str | None, Option(help="mortality (the default), readmission or a task file.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")
]
NoPrefect = Annotated[bool, Option("--no-prefect", help="Run the same stages without Prefect.")]


def _version(asked: bool) -> None:
    if asked:
        show(f"ehrpipe {__version__}")
        raise typer.Exit


@app.callback()
def _ehrpipe(
    _: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """From raw hospital records to validated tensors and a BEHRT survival model."""


def _without_cluster(plan: "Plan") -> "Plan":
    if plan.config.execution.dask_address:
        raise UsageError(
            "execution.dask_address: jobs reach Dask through Prefect. "
            "Leave out --no-prefect, or remove the setting."
        )
    return plan


def _process(command: "Command", request: Request, out: Path, no_prefect: bool) -> None:
    say = progress()
    if no_prefect:
        from ehrpipe.stages.pipeline import process_plan
        from ehrpipe.stages.plan import make_plan

        record = process_plan(command, _without_cluster(make_plan(request)), request, out, say=say)
    else:
        from ehrpipe.flows.local import process

        record = process(command, request, out, say)
    show_run(record.summary, out)


@app.command()
def demo(
    out: Out = Path("ehrpipe-demo"), overrides: Overrides = None, no_prefect: NoPrefect = False
) -> None:
    """Simulate a small cohort and run everything on it."""
    from importlib.resources import files

    from ehrpipe.simulate.mimic import simulate
    from ehrpipe.store.folder import Folder

    Folder.create(out)
    show(f"Simulating {DEMO_SUBJECTS:,} subjects in {out / 'tables'}", error=True)
    simulate(out / "tables", DEMO_SUBJECTS)
    in_checkout = Path(__file__).parents[1] / "data" / "demo.yaml"
    config = in_checkout if in_checkout.is_file() else files("ehrpipe.example") / "demo.yaml"
    request = Request(out / "tables", config=Path(str(config)), overrides=tuple(overrides or ()))
    _process("run", request, out, no_prefect)


@app.command()
def init(
    data: Data,
    preset: Preset = None,
    config: Annotated[
        Path | None, Option(help="Where to write. Default: DATA/ehrpipe.yaml.")
    ] = None,
) -> None:
    """Draft ehrpipe.yaml from the tables' headers."""
    from ehrpipe.sources.detect import detect_preset
    from ehrpipe.sources.draft import UNSETTLED, draft_mapping, draft_preset
    from ehrpipe.sources.files import list_files
    from ehrpipe.stages.plan import CONFIG_NAME
    from ehrpipe.stages.publishing import write_text

    files = list_files(data)
    path = config or (data if data.is_dir() else Path()) / CONFIG_NAME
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
    flag = "" if path == data / CONFIG_NAME else f" --config {path}"
    show(f"Check it, then run: ehrpipe validate {data}{flag} --out OUT")


def _add_processing(command: "Command", description: str) -> None:
    @app.command(command, help=description)
    def _(
        data: Data,
        out: Out,
        preset: Preset = None,
        config: ConfigFile = None,
        task: Task = None,
        overrides: Overrides = None,
        no_prefect: NoPrefect = False,
        accept_drift: Annotated[
            bool, Option("--accept-drift", help="Make this delivery the new baseline for drift.")
        ] = False,
        data_docs: Annotated[
            bool, Option("--data-docs", help="Also build Great Expectations' Data Docs.")
        ] = False,
    ) -> None:
        request = Request(
            data, preset, config, task, tuple(overrides or ()), accept_drift, data_docs
        )
        _process(command, request, out, no_prefect)


_add_processing("validate", "Check a delivery and write the report.")
_add_processing("prepare", "Validate, then write shards and labels.")
_add_processing("run", "Validate, prepare, train and evaluate.")


@app.command()
def train(
    out: OutFolder,
    overrides: Overrides = None,
    run: Annotated[str | None, Option(help="The prepared run to use. Default: the latest.")] = None,
    _: Annotated[bool, Option("--no-prefect", hidden=True)] = False,
) -> None:
    """Train and evaluate on a prepared folder. Needs no Prefect."""
    from ehrpipe.model.distributed import follow, is_follower, leading
    from ehrpipe.stages.training import train_folder

    if is_follower():
        follow()
        return
    with leading():
        record = train_folder(out, overrides or (), run, say=progress())
    show_run(record.summary, out)


@app.command()
def predict(
    data: Data,
    model: Annotated[Path, Option(metavar="OUT", help="The output folder that holds the model.")],
    to: Annotated[Path, Option(help="The .parquet or .csv file to write.")],
    latest: Annotated[
        bool, Option("--latest", help="Only each subject's latest landmark.")
    ] = False,
    embeddings: Annotated[bool, Option("--embeddings", help="Add the visit embeddings.")] = False,
    preset: Annotated[str | None, Option(help="Only if the layout is not the model's.")] = None,
    config: ConfigFile = None,
    task: Annotated[str | None, Option(hidden=True)] = None,
    overrides: Overrides = None,
    no_prefect: NoPrefect = False,
) -> None:
    """Score new tables with a trained model."""
    from ehrpipe.stages import scoring

    request = Request(data, preset, config, task, tuple(overrides or ()))
    asked = scoring.Scoring(model, to, latest, embeddings)
    if no_prefect:
        _without_cluster(scoring._plan(request, asked)[0])
        summary = scoring.predict(request, asked, progress())
    else:
        from ehrpipe.flows import local

        summary = local.predict(request, asked, progress())
    places = {f"{summary['scored']:,} predictions": to, "Report": to.with_suffix(".report.html")}
    show_summary(summary, places)


@app.command()
def serve(
    data: Annotated[Path, Option(help="The folder or zip where deliveries arrive.")],
    out: Out,
    config: ConfigFile = None,
    port: Annotated[int, Option(min=0, max=65535, help="On 127.0.0.1; 0 is any free one.")] = 4200,
    deployments: Annotated[Path | None, Option(help="Your own copy of prefect.yaml.")] = None,
) -> None:
    """Run a Prefect server, workers and the scheduled deployments."""
    from ehrpipe.flows.serve import serve as run_until_stopped

    run_until_stopped(Request(data, config=config), out, port, deployments, progress())


@app.command()
def inspect(
    out: OutFolder,
    subject: Annotated[str, Option(help="The subject's ID, as in the source.")],
    everything: Annotated[bool, Option("--all", help="Show every row of long tables.")] = False,
) -> None:
    """Trace one subject from source rows to risks. Prints patient data."""
    from ehrpipe.stages.inspection import trace

    for title, rows in trace(out, subject):
        show_table(title, rows, None if everything else 60)


@app.command()
def verify(out: OutFolder) -> None:
    """Hash every stored file again."""
    from ehrpipe.store import upkeep
    from ehrpipe.store.folder import Folder

    count, damaged = upkeep.verify(Folder.open(out))
    if damaged:
        raise DamagedOutputError(
            "\n".join([f"{out}: {len(damaged):,} of {count:,} files are damaged.", *damaged[:20]])
            + "\nRun the command that made them again, which repairs them. "
            "`ehrpipe clean` removes those of older runs."
        )
    show(f"All {count:,} files are whole.")


@app.command()
def clean(
    out: OutFolder,
    keep: Annotated[int, Option(min=1, help="How many of the newest runs to keep.")] = 1,
) -> None:
    """Remove what no kept run, model or pin needs."""
    from ehrpipe.store import upkeep
    from ehrpipe.store.folder import Folder

    done = upkeep.clean(Folder.open(out), keep)
    show(f"Removed {done.runs} runs and {done.entries} outputs ({done.bytes / 1e6:,.1f} MB).")


@app.command()
def simulate(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the tables.")],
    subjects: Annotated[int, Option(min=1, help="How many subjects.")] = DEMO_SUBJECTS,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same bytes.")] = 0,
    scenario: Annotated[
        Literal["signal", "noise", "benchmark"],
        Option(help="A hazard to learn, none at all, or a hospital's volume of codes."),
    ] = "signal",
) -> None:
    """Write a cohort with a known hazard, in MIMIC-IV's layout."""
    from ehrpipe.simulate.mimic import simulate as write

    rows = write(folder, subjects, seed=seed, scenario=scenario)
    show(f"Wrote {folder}: " + ", ".join(f"{count:,} {table}" for table, count in rows.items()))


@app.command("export-meds")
def export_meds(out: OutFolder, to: Annotated[Path, Option(help="The folder to write.")]) -> None:
    """Write events, splits and labels as a MEDS data set."""
    from ehrpipe.stages.meds_export import export_meds as export

    facts = export(out, to)
    counts = f"{facts['subjects']:,} subjects, {facts['events']:,} events"
    show(f"Wrote {to}: {counts} (run {facts['run']})")
    for days, count in facts["censored_left_out"].items():
        show(f"  labels at {days} days leave out {count:,} censored landmarks")


def _explain(error: Exception) -> tuple[str, int]:
    from ehrpipe.stages.builder import without_values

    safe = without_values(error, "ehrpipe")
    if isinstance(safe, EhrpipeError):
        return str(safe), safe.exit_code
    if not isinstance(safe, OSError):
        raise safe
    if safe.errno == errno.ENOSPC:
        problem = "The disk is full. Free some space (`ehrpipe clean` may help)"
    else:
        problem = f"{safe.filename or 'A file'}: {safe.strerror}. Correct that"
    return f"{problem} and run the same command again.", UsageError.exit_code


def main() -> None:
    # A rank that waits for its peers runs no Python, so torchrun could not stop it with a handler.
    if not under_torchrun():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="ehrpipe")
    except Exception as error:
        message, code = _explain(error)
        show(f"error: {message}", error=True)
        sys.exit(code)
    except SystemExit as end:
        if end.code == 130:
            show("Interrupted. The same command carries on from here.", error=True)
            os._exit(130)  # stages still running in threads have committed nothing
        raise
