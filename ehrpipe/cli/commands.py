"""What each command does. Libraries are imported inside, so that --help answers at once."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from ehrpipe import api
from ehrpipe.cli.terminal import show, show_run, show_summary, show_table, show_zip
from ehrpipe.engine.request import Evaluating, Request, Scoring, asked_worklist, start_of
from ehrpipe.errors import DamagedOutputError
from ehrpipe.locations import Data, shown
from ehrpipe.report.formatting import counted
from ehrpipe.validation import gx_host

if TYPE_CHECKING:
    from ehrpipe.results.run import Run
    from ehrpipe.simulation.scenarios import ScenarioName

SIMULATED_SUBJECTS = 2000
# Enough for the model to come near the true risk, and for `tuning` alone to judge BEHRT.
DEMO_SUBJECTS = 6000


def _show(run: "Run", out: Path) -> None:
    from ehrpipe.results.summary import Summary

    show_run(Summary.from_dict(run.summary), out)


def on_delivery(
    function: Callable[..., "Run"], out: Path, no_prefect: bool, **options: Any
) -> None:
    """`function` is `validate`, `prepare` or `run`."""
    # In a new folder nothing is cached. The second core is free unless a Prefect server must start.
    if not out.exists() and (no_prefect or os.environ.get("PREFECT_API_URL")):
        gx_host.start_second_process()
    run = function(out=out, prefect=not no_prefect, **options)
    _show(run, out)


def demo(out: Path, settings: list[str], no_prefect: bool) -> None:
    """Simulate a small cohort and run everything on it."""
    from importlib.resources import files

    from ehrpipe.store.folder import Folder

    Folder.create(out)
    simulate(out / "tables", DEMO_SUBJECTS, seed=0, scenario="signal")
    in_checkout = Path(__file__).parents[2] / "data" / "demo.yaml"
    config = in_checkout if in_checkout.is_file() else files("ehrpipe.example") / "demo.yaml"
    on_delivery(
        api.run, out, no_prefect, data=out / "tables", settings=settings, config=str(config)
    )


def init(data: Data, preset: str | None, config: Path | None) -> None:
    """Draft ehrpipe.yaml from the tables' headers."""
    from ehrpipe.commands.init import write_draft

    draft = write_draft(data, preset, config)
    show(f"Wrote {draft.path}" + (f" for the preset {draft.preset}" if draft.preset else ""))
    for number, line in draft.unsettled.items():
        show(f"  line {number}: {line}")
    flag = "" if draft.is_beside_data else f" --config {draft.path}"
    show(f"Check it, then run: ehrpipe validate {shown(data)}{flag} --out OUT")


def train(out: Path, settings: list[str], run: str | None, no_prefect: bool) -> None:
    """Train and evaluate on a prepared folder. Needs no Prefect."""
    from ehrpipe.model.behrt.distributed import follow, is_follower, leading

    if is_follower():
        follow()
        return
    with leading():
        trained = api.train(out, run=run, settings=settings)
    _show(trained, out)


def predict(
    data: Data,
    model: Path,
    to: Path,
    latest: bool,
    embeddings: bool,
    no_prefect: bool,
    **options: Any,
) -> None:
    """Score new tables with a trained model."""
    names = ("worklist", "as_of", "top", "reasons", "outcome", "horizon")
    worklist = asked_worklist(*map(options.pop, names))
    given = cast(api.DeliveryOptions, options | {"prefect": not no_prefect})
    scores = api.score_delivery(
        data, Scoring(model, to, latest, embeddings, worklist=worklist), given
    )
    places = {
        counted(len(scores.rows), "subjects" if worklist else "predictions"): to,
        "Report": to.with_suffix(".report.html"),
    }
    show_summary(scores.summary, places)


def models(out: Path) -> None:
    """List the models of a folder, and why each is in use or is not."""
    lines = api.models(out)
    for line in lines:
        auc = "" if line.auc is None else f", held-out AUC {line.auc:.3f}"
        about = f"{line.task}, trained {line.trained[:10]}{auc}" if line.trained else "not stored"
        show(f"{line.run}  {line.state:<11}  {about}\n        {line.reason}")
    if not lines:
        show(f"{out} has no model yet. Run `ehrpipe train`.")


def promote(out: Path, run: str) -> None:
    """Make a run's model the one that scoring uses."""
    show(f"The model of run {api.promote(out, run)} is now current.")


def rollback(out: Path) -> None:
    """Go back to the model that was in use before."""
    show(f"The model of run {api.rollback(out)} is current again.")


def evaluate(
    data: Data, model: Path, out: Path, since: str | None, no_prefect: bool, **options: Any
) -> None:
    """Hold a trained model's risks against the outcomes of labelled tables."""
    given = cast(api.DeliveryOptions, options | {"prefect": not no_prefect})
    asked = Evaluating(model, out, start_of(since))
    show_run(api.on_labelled_delivery("evaluate", data, asked, given), out)


def recalibrate(
    data: Data,
    model: Path,
    to: Path,
    since: str | None,
    allow_rare: bool,
    no_prefect: bool,
    **options: Any,
) -> None:
    """Write a model that ranks as before, and has the rates of labelled tables."""
    given = cast(api.DeliveryOptions, options | {"prefect": not no_prefect})
    asked = Evaluating(model, to, start_of(since), allow_rare)
    summary = api.on_labelled_delivery("recalibrate", data, asked, given)
    show_summary(summary, {})
    show_zip(summary.model or {}, to, (summary.evaluated or {})["warnings"])


def export_model(out: Path, to: Path, run: str | None, allow_rare: bool) -> None:
    """Write a model as one zip, with a model card and no patient's rows."""
    from ehrpipe.commands.share import export_model as export

    show_zip(export(out, to, run, allow_rare=allow_rare), to)


def serve(data: Data, out: Path, config: Path | None, port: int, deployments: Path | None) -> None:
    """Run a Prefect server, workers and the scheduled deployments."""
    from ehrpipe.flows.server.serve import serve as run_until_stopped

    run_until_stopped(Request(data, config=config), out, port, deployments)


def inspect(out: Path, subject: str, everything: bool) -> None:
    """Trace one subject from source rows to risks. Prints patient data."""
    from ehrpipe.commands.inspect import trace

    for title, rows in trace(out, subject):
        show_table(title, rows, None if everything else 60)


def verify(out: Path) -> None:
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


def clean(out: Path, keep: int) -> None:
    """Remove what no kept run, model or pin needs."""
    from ehrpipe.commands import upkeep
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
    from ehrpipe.commands.export_meds import export_meds as export

    facts = export(out, to)
    if facts["warning"]:
        show(facts["warning"], error=True)
    counts = f"{facts['subjects']:,} subjects, {facts['events']:,} events"
    show(f"Wrote {to}: {counts} (run {facts['run']})")
    for name, count in facts["censored_left_out"].items():
        outcome, _, days = name.rpartition("/")
        labels = f"labels of {outcome}" if outcome else "labels"
        show(f"  {labels} at {days} days leave out {count:,} landmarks, for lack of follow-up")
    if later := facts["later_left_out"]:
        show(f"  {later:,} held-out labels are left out, since their subjects were learnt from")
