"""`ehrpipe demo`. Libraries are imported inside, so that --help answers at once."""

import shlex
from pathlib import Path
from typing import Annotated

from ehrpipe import api
from ehrpipe.cli.terminal import show, show_run, show_table
from ehrpipe.engine.request import NoPrefect, Option, Overrides, RunRequest

DEMO_SUBJECTS = 3000
LISTED = 10


def demo(
    out: Annotated[Path, Option("Default: ehrpipe-demo.", read=Path)] = Path("ehrpipe-demo"),
    overrides: Overrides = (),
    no_prefect: NoPrefect = False,
) -> None:
    """Simulate a hospital, pretrain once, answer three questions, and list who is at risk."""
    from importlib.resources import files

    from ehrpipe.results.summary import Summary
    from ehrpipe.simulation.mimic import simulate
    from ehrpipe.store.folder import Folder

    Folder.create(out)
    tables, worklist = out / "tables", out / "worklist.csv"
    simulate(tables, DEMO_SUBJECTS, scenario="hospital")
    show(f"Simulated {DEMO_SUBJECTS:,} patients in {tables}. As in MIMIC, their dates are shifted.")

    in_checkout = Path(__file__).parents[2] / "data" / "demo.yaml"
    config = in_checkout if in_checkout.is_file() else files("ehrpipe.example") / "demo.yaml"
    request = RunRequest(tables, out, config=Path(str(config)), overrides=overrides)
    summary = Summary.from_dict(api.process(request, prefect=not no_prefect).summary)
    show_run(summary, out)

    model = api.load_model(out, summary.run)
    listed = model.predict(tables, worklist, worklist=True, top=LISTED, reasons=1)
    shown = listed.select("rank", "subject_id", "outcome", "^risk_.*$", "reasons")
    show_table(f"\nThe patients at highest risk, in {worklist}", shown, None)
    another = ["ehrpipe", "run", str(tables), "--out", str(out), "--task", "mortality"]
    another += ["--set", "source.events.labs=null"]  # as in demo.yaml, so no row is checked again
    show(f"Another question starts from the same pretraining:\n  {shlex.join(another)}")
