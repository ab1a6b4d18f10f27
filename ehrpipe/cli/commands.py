"""What each command does. Libraries are imported inside, so that --help answers at once."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ehrpipe.cli.terminal import progress, show, show_run, show_summary, show_table
from ehrpipe.errors import DamagedOutputError, UsageError
from ehrpipe.report.formatting import counted
from ehrpipe.stages.request import Request

if TYPE_CHECKING:
    from ehrpipe.simulation.scenarios import ScenarioName

DEMO_SUBJECTS = 2000


def process(
    command: Any, data: Path, out: Path, overrides: list[str], no_prefect: bool, **options: Any
) -> None:
    request, say = Request(data, overrides=tuple(overrides), **options), progress()
    if no_prefect:
        from ehrpipe.stages.pipeline import process as carry_out
    else:
        from ehrpipe.flows.local import process as carry_out
    show_run(carry_out(command, request, out, say).summary, out)


def demo(out: Path, overrides: list[str], no_prefect: bool) -> None:
    """Simulate a small cohort and run everything on it."""
    from importlib.resources import files

    from ehrpipe.store.folder import Folder

    Folder.create(out)
    simulate(out / "tables", DEMO_SUBJECTS, seed=0, scenario="signal")
    in_checkout = Path(__file__).parents[2] / "data" / "demo.yaml"
    config = in_checkout if in_checkout.is_file() else files("ehrpipe.example") / "demo.yaml"
    process("run", out / "tables", out, overrides, no_prefect, config=Path(str(config)))


def init(data: Path, preset: str | None, config: Path | None) -> None:
    """Draft ehrpipe.yaml from the tables' headers."""
    from ehrpipe.sources.connectors import list_parts
    from ehrpipe.sources.detect import detect_preset
    from ehrpipe.sources.draft import UNSETTLED, draft_mapping, draft_preset
    from ehrpipe.stages.plan import CONFIG_NAME
    from ehrpipe.store.documents import write_text

    files = list_parts(data)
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


def train(out: Path, overrides: list[str], run: str | None, no_prefect: bool) -> None:
    """Train and evaluate on a prepared folder. Needs no Prefect."""
    from ehrpipe.stages.training import train_folder
    from ehrpipe.training.distributed import follow, is_follower, leading

    if is_follower():
        follow()
        return
    with leading():
        record = train_folder(out, overrides, run, say=progress())
    show_run(record.summary, out)


def predict(
    data: Path,
    model: Path,
    to: Path,
    latest: bool,
    embeddings: bool,
    overrides: list[str],
    no_prefect: bool,
    **options: Any,
) -> None:
    """Score new tables with a trained model."""
    from ehrpipe.stages.scoring import Scoring

    request, say = Request(data, overrides=tuple(overrides), **options), progress()
    scoring = Scoring(model, to, latest, embeddings)
    if no_prefect:
        from ehrpipe.stages.scoring import predict as score

        summary = score(request, scoring, say)
    else:
        from ehrpipe.flows import local

        summary = local.predict(request, scoring, say)
    places = {
        counted(summary["scored"], "predictions"): to,
        "Report": to.with_suffix(".report.html"),
    }
    show_summary(summary, places)


def serve(data: Path, out: Path, config: Path | None, port: int, deployments: Path | None) -> None:
    """Run a Prefect server, workers and the scheduled deployments."""
    from ehrpipe.flows.serve import serve as run_until_stopped

    run_until_stopped(Request(data, config=config), out, port, deployments, progress())


def inspect(out: Path, subject: str, everything: bool) -> None:
    """Trace one subject from source rows to risks. Prints patient data."""
    from ehrpipe.stages.inspection import trace

    for title, rows in trace(out, subject):
        show_table(title, rows, None if everything else 60)


def verify(out: Path) -> None:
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


def clean(out: Path, keep: int) -> None:
    """Remove what no kept run, model or pin needs."""
    from ehrpipe.store import upkeep
    from ehrpipe.store.folder import Folder

    done = upkeep.clean(Folder.open(out), keep)
    show(f"Removed {done.runs} runs and {done.entries} outputs ({done.bytes / 1e6:,.1f} MB).")


def simulate(folder: Path, subjects: int, seed: int, scenario: "ScenarioName") -> None:
    """Write a cohort with a known hazard, in MIMIC-IV's layout."""
    from ehrpipe.simulation.mimic import simulate as write

    rows = write(folder, subjects, seed=seed, scenario=scenario)
    show(f"Simulated {folder}: " + ", ".join(f"{n:,} {table}" for table, n in rows.items()))


def export_meds(out: Path, to: Path) -> None:
    """Write events, splits and labels as a MEDS data set."""
    from ehrpipe.stages.meds_export import export_meds as export

    facts = export(out, to)
    if facts["warning"]:
        show(facts["warning"], error=True)
    counts = f"{facts['subjects']:,} subjects, {facts['events']:,} events"
    show(f"Wrote {to}: {counts} (run {facts['run']})")
    for days, count in facts["censored_left_out"].items():
        show(f"  labels at {days} days leave out {count:,} censored landmarks")
